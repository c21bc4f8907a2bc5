"""Memory for the large batches that the trainer makes itself. Fresh pages would cost more than filling them does."""

import weakref

import numpy as np

from epochless._system.posix import LINE, Bytes

_LARGE = 2**22  # bytes
_MOST = 6


class RecycledMemory:
    """Lends each piece again once every tensor and view on it has gone."""

    def __init__(self) -> None:
        self._pieces: list[tuple[Bytes, weakref.ref[Bytes]]] = []

    def allocate(self, size: int) -> Bytes | None:
        if size < _LARGE:
            return None
        free = (
            at
            for at, (memory, lease) in enumerate(self._pieces)
            if size <= len(memory) - LINE <= 2 * size and lease() is None
        )
        memory = np.empty(size + LINE, np.uint8) if (at := next(free, None)) is None else self._pieces.pop(at)[0]
        lease = np.frombuffer(memory.data, np.uint8, size, -memory.ctypes.data % LINE)
        self._pieces = [*self._pieces[1 - _MOST :], (memory, weakref.ref(lease))]
        return lease

    def clear(self) -> None:
        self._pieces = []
