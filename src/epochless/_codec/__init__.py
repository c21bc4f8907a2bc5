"""Values to bytes and back, with tensors, arrays and images out of band.

A value made only of tuples, lists, dicts, arrays and scalars gets a flat layout, which decodes in a few
microseconds and can be gathered field by field. Anything else goes through pickle. Both forms are
specified in docs/storage-format.md: the bytes are stored on disk, so they must stay readable.
"""

from typing import Any

from epochless._codec import flat, pickled
from epochless._system.posix import Buffer

FORMAT = 1  # part of every identity, so that a release never meets values in a form that it does not know


def encode(value: Any) -> bytes:
    return flat.encode(value) or pickled.encode(value)


def decode(data: Buffer) -> Any:
    """A value that shares no memory with `data`."""
    view = memoryview(data)
    layout = flat.layout_of(view)
    return pickled.decode(view) if layout is None else layout.read(view)
