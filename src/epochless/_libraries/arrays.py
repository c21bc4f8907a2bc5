"""The file readers of NumPy, torch and pyarrow, and those of imageio, scikit-image and tifffile, which give arrays."""

import sys
from typing import Any

import numpy as np

from epochless._libraries import pillow, python
from epochless._libraries.decoding import Decodes, Made, by_key, encoder, is_a_path, is_data, whole
from epochless._libraries.library import Library


def _is_a_file_or_bytes(value: Any) -> bool:
    return is_a_path(value) or type(value) is bytes


def _is_one_array(path: Any, mmap_mode: Any = None, *args: Any, **kwargs: Any) -> bool:
    return mmap_mode is None and not str(path).endswith(".npz")


def _from_file(files: Decodes, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    rest = [*args[1:], *kwargs.values()]
    if not (args and is_a_path(args[0]) and len(rest) == 1 and kwargs.keys() <= {"dtype"}):
        return NotImplemented
    is_bytes = rest[0] is np.uint8 or (isinstance(rest[0], str | np.dtype) and rest[0] in ("uint8", "u1"))
    return (
        python.contents(files, args[0], lambda: real(*args, **kwargs), np.ndarray.copy) if is_bytes else NotImplemented
    )


@by_key
def _from_an_archive(files: Decodes, real: Any, key: Any, /) -> Any:
    archive = real.__self__.zip
    if type(key) is not str or archive is None or (source := files.source(archive.fp, anywhere=True)) is None:
        return NotImplemented

    def decode() -> Made:
        array = real(key)
        is_simple = type(array) is np.ndarray and is_data(array) and array.dtype.kind in "biufc"
        is_fortran = is_simple and not array.flags.c_contiguous
        return Made(array, 0, lambda: (is_fortran, array.T if is_fortran else array) if is_simple else None)

    return files.read(
        source, ("numpy", "npz", key), lambda flip, array: array.copy().T if flip else array.copy(), decode
    )


def _loads_into_memory(path: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> bool:
    config = sys.modules.get("torch.utils.serialization.config")
    return str(map_location) in ("None", "cpu") and not (kwargs.get("mmap") or (config and config.load.mmap))


def _names_no_file(*args: Any, **kwargs: Any) -> bool:
    return kwargs.get("out") is None


_LOAD, _TEXT = whole(allows=_is_one_array), whole()
_IMAGE = whole(_is_a_file_or_bytes, settings=pillow.settings)
_TABLE = whole(gives=lambda table: type(table).__name__ == "Table")

LIBRARIES = [
    Library(
        "numpy",
        readers={
            **{"numpy.load": _LOAD, "numpy.loadtxt": _TEXT, "numpy.genfromtxt": _TEXT, "numpy.fromfile": _from_file},
            **{f"numpy.lib.{name}.NpzFile.__getitem__": _from_an_archive for name in ("npyio", "_npyio_impl")},
        },
    ),
    Library(
        "torch",
        drawing_methods=("uniform_", "normal_", "bernoulli_", "random_", "exponential_"),
        readers={"torch.serialization.load": whole(allows=_loads_into_memory)},
    ),
    Library(
        "pyarrow",
        readers={
            f"pyarrow.{name}": _TABLE
            for name in ("parquet.core.read_table", "feather.read_table", "_csv.read_csv", "_json.read_json")
        },
    ),
    Library(
        "imageio",
        readers={
            **{f"imageio{name}.imread": _IMAGE for name in ("", ".v2", ".v3")},
            **{f"imageio.{name}.imwrite": encoder for name in ("v2", "v3")},
        },
    ),
    Library("skimage", readers={"skimage.io._io.imread": whole(settings=pillow.settings)}),
    Library(
        "tifffile",
        readers={f"tifffile{name}.imread": whole(allows=_names_no_file) for name in ("", ".tifffile")},
    ),
]
