"""nibabel and SimpleITK."""

import functools
from typing import Any

import numpy as np

from epochless._libraries.decoding import (
    LARGEST_WHOLE,
    Decodes,
    Made,
    Source,
    box_of,
    is_a_path,
    key_of,
    suffix_of,
    whole,
)
from epochless._libraries.library import Library

_IN_ONE_FILE = ".nii", ".nii.gz", ".mha", ".nrrd", ".dcm", ".png", ".tif", ".tiff"  # other headers name their data


def _load(files: Decodes, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The header is read for real. A file that is not compressed is mapped, which costs nothing."""
    if len(args) != 1 or not is_a_path(args[0]) or not suffix_of(args[0]).endswith((".nii.gz", ".mgz")):
        return NotImplemented
    image = real(*args, **kwargs)
    if type(proxy := image.dataobj).__name__ == "ArrayProxy" and hasattr(proxy, "_get_unscaled"):
        proxy._get_unscaled = _Voxels(files, proxy)
    return image


class _Voxels:
    """In place of the method that reads them as they are stored. nibabel scales them itself."""

    def __init__(self, files: Decodes, proxy: Any) -> None:
        self._files, self._proxy = files, proxy

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (type(self._proxy)._get_unscaled, self._proxy)

    def __call__(self, slicer: Any) -> Any:
        files, proxy = self._files, self._proxy
        real = functools.partial(type(proxy)._get_unscaled, proxy)
        box, size = box_of(slicer, proxy.shape), int(np.prod(proxy.shape)) * proxy.dtype.itemsize
        is_known = box is not None and proxy.order == "F" and proxy.dtype.kind in "iufc" and size <= LARGEST_WHOLE
        source: Source | None = files.source(proxy.file_like) if is_known and not proxy._persist_opener else None
        if source is None or box is None:
            return real(slicer)

        def take(meta: Any, reversed_axes: Any) -> Any:
            return reversed_axes.T[key_of(box)].copy("F")

        def decode() -> Made:
            if not files.has_room(size):
                return Made(real(slicer), size)
            voxels = real(()).T
            return Made(take(None, voxels), size, lambda: (None, voxels))

        return files.read(source, ("nibabel", proxy.shape, proxy.dtype.str, proxy.offset), take, decode)


def _is_one_file(path: Any, *args: Any, **kwargs: Any) -> bool:
    return suffix_of(path).endswith(_IN_ONE_FILE)


LIBRARIES = [
    Library("nibabel", readers={"nibabel.loadsave.load": _load}),
    Library(
        "SimpleITK",
        readers={"SimpleITK.extra.ReadImage": whole(allows=_is_one_file, gives=lambda image: True)},
    ),
]
