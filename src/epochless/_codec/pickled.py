"""The general form of a value: pickle walks the structure, and bulk data travels beside it.

| 0, u16 | number of buffers, u32 | length of the pickle and of each buffer, u64 | pickle | buffers |
"""

import io
import pickle
import struct
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from epochless._codec import arrays, classes, images
from epochless._system.posix import Bytes

_START = struct.Struct("<HI")
_PICKLING_HOOKS = "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__"


class Bulk:
    """The buffers that one pickler has taken out of band, and the reducers that do it."""

    def __init__(self) -> None:
        self.buffers: list[memoryview] = []
        self._pending: dict[int, tuple[pickle.PickleBuffer, memoryview]] = {}

    def take(self, buffer: pickle.PickleBuffer) -> bool:
        """Pickle's `buffer_callback`. Other libraries' buffers stay in band: they would alias what they are given."""
        ours = self._pending.pop(id(buffer), None)
        if ours is not None:
            self.buffers.append(ours[1])
        return ours is None

    def reduce(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._reduce_tensor(value)
        if isinstance(value, np.ndarray):
            return self._reduce_array(value)
        if type(value) in (np.longlong, np.ulonglong):  # NumPy's own pickle turns these into int64 and uint64
            return type(value), (int(value),)
        if images.is_image(value):
            return images.reduce(value, self._out_of_band)
        return NotImplemented

    def _out_of_band(self, view: memoryview) -> pickle.PickleBuffer:
        buffer = pickle.PickleBuffer(view)
        self._pending[id(buffer)] = buffer, view
        return buffer

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        cls = type(tensor)
        if cls is not torch.Tensor and _differs(cls, torch.Tensor, (*_PICKLING_HOOKS, "__torch_dispatch__")):
            return NotImplemented
        plain = tensor if cls is torch.Tensor else torch.Tensor.as_subclass(tensor, torch.Tensor)
        if not arrays.is_dense(plain):
            return NotImplemented
        if cls is not torch.Tensor or plain.requires_grad or vars(tensor):
            return arrays.rebuild_tensor_as, (plain.detach(), cls, plain.requires_grad, vars(tensor))
        packed, order = arrays.pack_tensor(plain)
        data = self._out_of_band(arrays.bytes_of(packed))
        return arrays.rebuild_tensor, (data, arrays.dtype_name(plain.dtype), tuple(plain.shape), order)

    def _reduce_array(self, array: "np.ndarray[Any, Any]") -> Any:
        cls = type(array)
        if cls is not np.ndarray:
            if _differs(cls, np.ndarray, _PICKLING_HOOKS):
                return NotImplemented
            attributes = {} if isinstance(array, np.memmap) else getattr(array, "__dict__", {})
            return arrays.rebuild_array_as, (array.view(np.ndarray), cls, attributes)
        dtype = array.dtype
        if dtype.hasobject or not dtype.itemsize:
            return NotImplemented
        packed, order = arrays.pack_array(array)
        described = dtype.str if dtype.kind in "biufc" and dtype.metadata is None else dtype
        return arrays.rebuild_array, (self._out_of_band(arrays.bytes_of(packed)), described, array.shape, order)


def _differs(cls: type, base: type, names: Iterable[str]) -> bool:
    return any(getattr(cls, name, None) is not getattr(base, name, None) for name in names)


class _Pickler(pickle.Pickler):
    """Takes tensors, arrays and images out of band."""

    bulk: Bulk
    refer: Any

    def reducer_override(self, value: Any) -> Any:
        return classes.reduce(value) if isinstance(value, type) else self.bulk.reduce(value)


class _Referring(_Pickler):
    def persistent_id(self, value: Any) -> Any:
        return self.refer(value)


class _Resolving(pickle.Unpickler):
    resolve: Any

    def persistent_load(self, reference: Any) -> Any:
        return self.resolve(reference)


def dumps(value: Any, refer: Callable[[Any], Any] | None = None) -> tuple[bytes, list[memoryview]]:
    """A pickle, and views of the value's own memory. `pickle.loads(..., buffers=)` copies a buffer that it
    is given as a memoryview, and adopts one that it is given as an array. `refer` is its `persistent_id`."""
    file, bulk = io.BytesIO(), Bulk()
    pickler = (_Pickler if refer is None else _Referring)(file, 5, buffer_callback=bulk.take)
    pickler.refer = refer
    pickler.bulk = bulk
    pickler.dump(value)
    return file.getvalue(), bulk.buffers


def loads(stream: bytes | memoryview, buffers: Iterable[Bytes | memoryview], resolve: Any = None) -> Any:
    if resolve is None:
        return pickle.loads(stream, buffers=buffers)
    unpickler = _Resolving(io.BytesIO(stream), buffers=buffers)
    unpickler.resolve = resolve
    return unpickler.load()


def encode(value: Any) -> bytes:
    stream, buffers = dumps(value)
    lengths = struct.pack(f"<{len(buffers) + 1}Q", len(stream), *map(len, buffers))
    return b"".join([_START.pack(0, len(buffers)), lengths, stream, *buffers])


def decode(view: memoryview) -> Any:
    count = _START.unpack_from(view)[1] + 1
    parts, start = [], _START.size + 8 * count
    for length in struct.unpack_from(f"<{count}Q", view, _START.size):
        parts.append(view[start : start + length])
        start += length
    return loads(parts[0], parts[1:])
