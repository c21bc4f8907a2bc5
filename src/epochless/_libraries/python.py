"""Python's own ways to read a file's bytes.

Those are kept only where opening is most of the cost, or storage is slow: the system's page cache has the others.
"""

import io
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from epochless._libraries.decoding import LARGEST_WHOLE, Decodes, Source, is_a_path
from epochless._libraries.library import Library

BYTES = ("", "bytes")
# Other recipes whose entries start with a file's first bytes, which is all that its reader will ask for.
WITH_A_HEAD: list[Callable[[], Any]] = []

_SMALL = 2**14
_SLOW = 0.002  # seconds of waiting


class Unopened(io.RawIOBase):
    """A file whose first bytes are known. It is opened when any others are asked for."""

    mode = "rb"

    def __init__(self, name: Any, source: Source, head: bytes) -> None:
        self.name, self.source, self._head, self._file = os.fspath(name), source, io.BytesIO(head), io.RawIOBase()
        self._known = len(head)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return False

    def readinto(self, buffer: Any) -> Any:
        is_known = self._head.tell() < self._known or self._known == self.source.size
        return (self._head if is_known else self._opened()).readinto(buffer)

    def readall(self) -> bytes:
        return self._head.read() if self._known == self.source.size else self._opened().readall()

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        place = offset + (0, self._head.tell(), self.source.size)[whence] if whence in (0, 1, 2) else -1
        return self._head.seek(place) if place >= 0 else self._opened().seek(offset, whence)

    def tell(self) -> int:
        return self._head.tell()

    def fileno(self) -> int:
        return int(self._opened().fileno())

    def close(self) -> None:
        super().close()
        self._file.close()

    def _opened(self) -> Any:
        self._file = file = self.source.opened()
        file.seek(self._head.tell())
        vars(self).update({name: getattr(file, name) for name in ("readinto", "readall", "seek", "tell", "fileno")})
        return file


def contents(files: Decodes, file: Any, real: Callable[[], Any], convert: Callable[[Any], Any]) -> Any:
    """`real` gives all of a file's bytes in some form, which `convert` makes of an array."""
    if (source := files.source(file)) is None:
        return NotImplemented
    if (found := files.find(source, BYTES, lambda meta, array: convert(array))) is not NotImplemented:
        return found
    return _kept(files, source, real)


def _kept(files: Decodes, source: Source, real: Callable[[], Any], waited: float = 0.0) -> Any:
    started, computed = time.perf_counter(), time.thread_time()
    data = real()
    seconds = time.perf_counter() - started + waited
    is_slow = seconds - (time.thread_time() - computed) >= _SLOW
    if (is_slow or source.size <= _SMALL) and len(data) == source.size <= LARGEST_WHOLE:
        files.keep(
            source, BYTES, (None, np.frombuffer(np.asarray(data) if hasattr(data, "numpy") else data, "u1")), seconds
        )
    return data


def opener(files: Decodes, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """By itself it saves nothing: the file may only be mapped."""
    given = (real.__self__, *args) if real.__qualname__ != "open" else args
    modes = [*given[1:], *kwargs.values()]
    if not (given and is_a_path(given[0]) and modes == ["rb"] and kwargs.keys() <= {"mode"}):
        return NotImplemented
    if (source := files.source(given[0])) is None:
        return NotImplemented
    head = files.find(source, BYTES, lambda meta, array: array.tobytes())
    for recipe in WITH_A_HEAD:
        head = files.find(source, recipe(), lambda meta, array: meta[0], False) if head is NotImplemented else head
    if head is not NotImplemented:
        return io.BufferedReader(Unopened(given[0], source, head))
    started = time.perf_counter()
    file = real(*args, **kwargs)
    vars(file)["_epochless_opening"] = time.perf_counter() - started
    return file


def _read(files: Decodes, real: Any, /, *args: Any) -> Any:
    file = real.__self__
    if args or "_epochless_opening" not in vars(file) or (source := files.source(file)) is None:
        return NotImplemented
    return _kept(files, source, real, file._epochless_opening)


def _read_bytes(files: Decodes, real: Any, /, *args: Any) -> Any:
    return NotImplemented if args else contents(files, real.__self__, real, np.ndarray.tobytes)


_PATHS = "pathlib", "pathlib._local", "pathlib._abc"

LIBRARIES = [
    Library("io", readers={"io.open": opener}),
    Library("_io", readers={"_io.open": opener, "_io.BufferedReader.read": _read}),
    Library(
        "pathlib",
        readers={
            f"{module}.{cls}.{name}": reader
            for module in _PATHS
            for cls in ("Path", "PathBase")
            for name, reader in (("open", opener), ("read_bytes", _read_bytes))
        },
    ),
]
