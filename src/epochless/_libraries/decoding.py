"""What a library's *reader* is made of: a function that stands in for one of its calls, and serves it by file.

    def reader(files: Decodes, real, *args, **kwargs)

It gives just what `real(*args, **kwargs)` would, or NotImplemented for a call that it does not know to be exact.
"""

import enum
import io
import os
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from epochless import _codec as codec
from epochless._codec import arrays
from epochless._system.signals import ignoring_failure

LARGEST_WHOLE = 2**29  # bytes up to which a file is decoded whole for the sake of a part

Recipe = tuple[Any, ...]  # a package's name, and all else that decides the result. It counts by its `repr`
Stored = tuple[Any, Any]  # anything that can be pickled, and an array
Take = Callable[[Any, Any], Any]  # makes a result of those two. It copies what it needs, and may be given torn bytes
Reader = Callable[..., Any]

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
_ENCODED = "encoded"


class Source(NamedTuple):
    """A file as it is now."""

    name: str | bytes  # its absolute path, or the digest of its bytes
    size: int
    version: tuple[int, ...] = ()  # of one with a path
    data: Any = None  # if it is in memory

    def opened(self) -> Any:
        """For an object that was made from the file's entry, and turns out to need the file."""
        if self.data is not None:
            return io.BytesIO(self.data)
        file = io.FileIO(self.name)
        if ((now := os.fstat(file.fileno())).st_size, now.st_mtime_ns) != self.version[:2]:
            file.close()
            raise OSError(f"{self.name!r} was replaced while a sample was being read from it. Read the sample again.")
        return file


class Made(NamedTuple):
    """What a real call has given."""

    value: Any
    size: int = 0  # of the whole file's decoded form
    stored: Callable[[], Stored | None] | None = None  # asked at once, or never


class Decodes(Protocol):
    """The cache of decoded files, as one sample's reading sees it."""

    has_ended: bool
    has_encoded: bool  # so the bytes that it decodes may be its own, and new each time

    def source(self, file: Any, anywhere: bool = False) -> Source | None:
        """Of a path, a descriptor, bytes, or a stream that stands at its start, or `anywhere`. None if it is not to
        be served."""

    def find(self, source: Source, recipe: Recipe, take: Take, counts: bool = True) -> Any:
        """NotImplemented if no tier has it."""

    def read(self, source: Source, recipe: Recipe, take: Take, decode: Callable[[], Made]) -> Any:
        """One process decodes it, while the others wait."""

    def keep(self, source: Source, recipe: Recipe, stored: Stored, seconds: float) -> None: ...
    def has_room(self, size: int) -> bool: ...
    def at_the_end(self, action: Callable[[bool], bool]) -> None:
        """It is told whether this is the end, since a long sample asks early too, and says whether it is done."""


def is_plain(value: Any) -> bool:
    """Whether its `repr` says all about it."""
    if type(value) in (tuple, list, dict):
        return all(map(is_plain, value.items() if type(value) is dict else value))
    if isinstance(value, type):
        return value.__module__ in ("builtins", "numpy")
    return type(value) in _ATOMS or isinstance(value, enum.Enum | np.dtype | np.number)


def is_a_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def suffix_of(path: Any) -> str:
    """Many libraries tell a format by it, as by `.nii.gz`."""
    return "".join(f".{part}" for part in os.path.basename(os.fsdecode(path)).split(".")[1:][-2:])


def whole(
    takes: Callable[[Any], bool] = is_a_path,
    allows: Callable[..., bool] = lambda *args, **kwargs: True,
    gives: Callable[[Any], bool] | None = None,
    settings: Callable[[], Any] = tuple,
    package: str = "",
) -> Reader:
    """A reader for a function of a file, whose other arguments are plain values.

    Args:
        takes: whether the first argument is a file that the call leaves as it is.
        allows: is given all the arguments.
        gives: whether a copy of this result behaves as it does. By default that holds for arrays and tensors.
        settings: whatever else in the process decides the result.
        package: for a compiled function that does not say.
    """

    def reader(files: Decodes, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (args and takes(args[0]) and is_plain((args[1:], kwargs)) and allows(*args, **kwargs)):
            return NotImplemented
        if (source := files.source(args[0])) is None:
            return NotImplemented

        def decode() -> Made:
            value = real(*args, **kwargs)
            return Made(value, size_of(value), lambda: _stored(value) if (gives or is_data)(value) else None)

        module, suffix = real.__module__ or package, suffix_of(args[0]) if is_a_path(args[0]) else ""
        recipe = module.partition(".")[0], module, real.__name__, suffix, args[1:], sorted(kwargs.items()), settings()
        return files.read(source, recipe, _taken, decode)

    return reader


def by_key(reader: Reader) -> Reader:
    """For a `__getitem__`, to which its own library may pass more than the key."""
    return lambda files, real, /, *args, **kwargs: (
        reader(files, real, *args) if len(args) == 1 and not kwargs else NotImplemented
    )


def encoder(files: Decodes, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that writes a file's bytes, as an augmentation does to add the artefacts of compression."""
    files.has_encoded = True
    return NotImplemented


def is_data(value: Any, seen: set[int] | None = None) -> bool:
    """Arrays, tensors and atoms in plain containers, none of which shares memory with another."""
    seen = set() if seen is None else seen
    if type(value) in (tuple, list, dict) or type(value).__name__ == "OrderedDict":
        if type(value) is not tuple and (id(value) in seen or seen.add(id(value))):  # type: ignore[func-returns-value]
            return False
        return all(is_data(item, seen) for item in (value.values() if isinstance(value, dict) else value))
    if type(value) is torch.Tensor and arrays.is_dense(value):
        storage = value.untyped_storage()
        address, is_whole = storage.data_ptr(), storage.nbytes() == value.nbytes
    elif isinstance(value, np.ndarray) and not isinstance(value, np.memmap):
        address, is_whole = arrays.address_of(value), not value.dtype.hasobject and value.flags.writeable
        is_whole &= min(value.strides, default=0) >= 0
    else:
        return (type(value) in _ATOMS and (bool(seen) or value is not None)) or isinstance(value, np.generic)
    is_new = address not in seen or not value.nbytes
    seen.add(address)
    return is_whole and is_new


def size_of(value: Any) -> int:
    if isinstance(value, tuple | list | dict):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value)) if len(value) < 256 else 0
    return int(value.nbytes) if isinstance(value, np.ndarray | torch.Tensor) else 0


def _stored(value: Any) -> Stored | None:
    if type(value) is np.ndarray and value.flags.c_contiguous and value.dtype.kind in "biufc":
        return None, value
    with ignoring_failure():
        return _ENCODED, np.frombuffer(codec.encode(value), np.uint8)
    return None


def _taken(form: str | None, array: Any) -> Any:
    return array.copy() if form is None else codec.decode(array.data)


def box_of(key: Any, shape: tuple[int, ...]) -> list[int | range] | None:
    """For each dimension, what a key of integers and forward slices selects. None for any other, and for no array."""
    key = list(key) if type(key) is tuple else [key]
    if (dots := [at for at, each in enumerate(key) if each is Ellipsis]) and len(key) <= len(shape) + 1:
        key[dots[0] : dots[0] + 1] = [slice(None)] * (len(shape) + 1 - len(key))
    if len(key) > len(shape):
        return None
    box: list[int | range] = []
    for each, size in zip([*key, *[slice(None)] * len(shape)], shape, strict=False):
        parts = (each.start, each.stop, each.step) if type(each) is slice else (each,)
        if each is None or not all(part is None or type(part) is int or isinstance(part, np.integer) for part in parts):
            return None
        try:
            box.append(range(size)[each])
        except (IndexError, ValueError):
            return None
    spans = [each for each in box if isinstance(each, range)]
    return box if spans and all(each and each.step > 0 for each in spans) else None


def key_of(box: list[int | range]) -> tuple[Any, ...]:
    return tuple(slice(each.start, each.stop, each.step) if isinstance(each, range) else each for each in box)
