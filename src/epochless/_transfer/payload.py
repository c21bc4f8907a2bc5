"""A nameless file with pickles and their large buffers.

Workers map it copy-on-write, so like forked workers they share one copy of a large array and still cannot see
each other's writes. No pipe carries it, so sending never waits for a worker.
"""

import os
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from epochless._codec import arrays, classes, pickled
from epochless._system import posix as system

_ALIGNMENT = 64
_SHARED_FROM = 4096  # a smaller buffer is copied, so that keeping it does not keep the payload


@dataclass(frozen=True)
class PayloadSpans:
    """Where one pickle and its buffers lie in a payload, as (offset, size)."""

    spans: list[tuple[int, int]]


class SharedPayload:
    """The writer's side of such a file."""

    def __init__(self) -> None:
        self.fd = system.nameless_file("payload")
        weakref.finalize(self, os.close, self.fd).atexit = False
        self._end = 0
        self._written: dict[tuple[int, int], tuple[int, memoryview]] = {}

    def add(self, stream: bytes, buffers: list[memoryview]) -> PayloadSpans:
        """A buffer that an earlier pickle has put in is not written again."""
        spans, earlier = [(self._write(stream), len(stream))], self._written.copy()
        for buffer in buffers:
            key = arrays.address_of(np.frombuffer(buffer, np.uint8)), len(buffer)
            self._written[key] = earlier.get(key) or (self._write(buffer), buffer)
            spans.append((self._written[key][0], len(buffer)))
        return PayloadSpans(spans)

    def seal(self) -> None:
        """Let go of the buffers."""
        self._written.clear()

    def _write(self, data: system.Buffer) -> int:
        offset = self._end
        system.write_at(self.fd, [data], offset)
        self._end += -(-len(data) // _ALIGNMENT) * _ALIGNMENT
        return offset


def unpack(fd: int, label: PayloadSpans) -> Any:
    memory = system.map_file(fd, max(offset + size for offset, size in label.spans), private=True)
    stream, *buffers = (memory[offset : offset + size] for offset, size in label.spans)
    return load(stream.data, [data if len(data) >= _SHARED_FROM else data.data for data in buffers])


def load(stream: bytes | memoryview, buffers: Iterable[system.Bytes | memoryview]) -> Any:
    """What a `WorkerPickler` has shipped."""
    value, by_value = pickled.loads(stream, buffers)
    for token, qualname, cls in by_value:
        if cls.__qualname__ != qualname:  # cloudpickle keeps only its last part
            cls.__qualname__ = qualname
        classes.register(token, cls)
    return value
