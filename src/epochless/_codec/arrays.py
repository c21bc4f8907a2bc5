"""Tensors and NumPy arrays as a description and raw bytes.

A view costs its own bytes, not its storage's, and keeps the order of its dimensions in memory, so
channels-last and Fortran order survive. Stored pickles name the `rebuild_` functions: keep their names.
"""

import ctypes
import functools
import math
import operator
import sys
from typing import Any

import numpy as np
import torch

from epochless._system.posix import Bytes

Shape = tuple[int, ...]
DimensionOrder = tuple[int, ...] | None  # the dimensions from outermost to innermost, or None for C order

CPU = torch.device("cpu")

# One call tells whether a tensor is dense and needs no gradient.
traits_of = operator.attrgetter("is_cpu", "layout", "is_quantized", "is_nested", "requires_grad")
PLAIN = True, torch.strided, False, False, False

_SHARED_NAMES = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
TORCH_DTYPES: "dict[np.dtype[Any], torch.dtype]" = {
    np.dtype(name): getattr(torch, name) for name in _SHARED_NAMES.split()
}
NUMPY_DTYPES = {dtype: described for described, dtype in TORCH_DTYPES.items()}


class _Region(ctypes.c_ubyte * (sys.maxsize // 2)):  # type: ignore[misc]
    """Memory from some address on. Tensor.numpy() is no way to it: it is slower, knows no bfloat16,
    and leaves the user's tensor unable to grow."""

    owner: object


_MEMORY = memoryview(_Region.from_address(1)).cast("B")


def borrow(address: int, size: int) -> memoryview:
    """The bytes at an address, valid only while the caller keeps their owner alive."""
    return _MEMORY[address - 1 : address - 1 + size] if size else _MEMORY[:0]


def bytes_of(packed: "torch.Tensor | np.ndarray[Any, Any]") -> memoryview:
    """The bytes of a contiguous tensor or array, which the view keeps alive."""
    if not packed.nbytes:
        return memoryview(bytearray())
    region = _Region.from_address(address_of(packed))
    region.owner = packed
    return memoryview(region).cast("B")[: packed.nbytes]


def elements_of(tensor: torch.Tensor) -> "np.ndarray[Any, Any]":
    """A dense tensor's elements as raw bytes in NumPy, valid only while the caller keeps the tensor alive."""
    shape = tensor.shape
    dtype, steps, extent = _in_bytes(shape, tensor.stride(), tensor.itemsize)
    return np.ndarray(shape, dtype, borrow(tensor.data_ptr(), extent), 0, steps)


@functools.lru_cache(4096)
def _in_bytes(shape: Shape, strides: Shape, unit: int) -> "tuple[np.dtype[Any], Shape, int]":
    steps = tuple(stride * unit for stride in strides)
    extent = unit + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
    return np.dtype(f"u{unit}" if unit <= 8 else f"V{unit}"), steps, extent


def address_of(array: "torch.Tensor | np.ndarray[Any, Any]") -> int:
    return array.data_ptr() if isinstance(array, torch.Tensor) else int(array.__array_interface__["data"][0])


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are simply bytes in this process's memory."""
    return tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def pack_tensor(tensor: torch.Tensor) -> tuple[torch.Tensor, DimensionOrder]:
    """A contiguous tensor with the same values, copied only if it must be."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    if tensor.is_contiguous():
        return tensor, None
    order = _order(tensor.stride())
    return (tensor if order is None else tensor.permute(order)).contiguous(), order


def pack_array(array: "np.ndarray[Any, Any]") -> "tuple[np.ndarray[Any, Any], DimensionOrder]":
    if array.flags.c_contiguous:
        return array, None
    order = _order(array.strides)
    return np.ascontiguousarray(array.transpose(order) if order else array), order


def _order(strides: tuple[int, ...]) -> DimensionOrder:
    order = sorted(range(len(strides)), key=lambda dimension: -abs(strides[dimension]))
    return None if 0 in strides or order == sorted(order) else tuple(order)


def strides_of(shape: Shape, order: DimensionOrder) -> tuple[int, ...]:
    """In elements."""
    strides, step = [0] * len(shape), 1
    for dimension in reversed(order or range(len(shape))):
        strides[dimension] = step
        step *= max(shape[dimension], 1)
    return tuple(strides)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tensor_over(memory: Bytes, dtype: torch.dtype, shape: Shape, order: DimensionOrder = None) -> torch.Tensor:
    """A tensor on these very bytes, which stay alive as long as its storage."""
    if order is None and dtype in NUMPY_DTYPES:  # one call into torch, not two
        return torch.from_numpy(np.ndarray(shape, NUMPY_DTYPES[dtype], memory))
    return torch.frombuffer(memory, dtype=dtype, count=math.prod(shape)).as_strided_(shape, strides_of(shape, order))


def rebuild_tensor(data: Bytes | memoryview, dtype: str, shape: Shape, order: DimensionOrder) -> torch.Tensor:
    """Adopts an array of bytes, and copies a memoryview."""
    if isinstance(data, np.ndarray):
        tensor = tensor_over(data, getattr(torch, dtype), shape, order)
        vars(tensor.untyped_storage())["memory"] = data  # share_memory_() moves the data from under older NumPy views
        return tensor
    tensor = torch.empty_strided(shape, strides_of(shape, order), dtype=getattr(torch, dtype), device=CPU)
    borrow(tensor.data_ptr(), tensor.nbytes)[:] = data
    return tensor


def rebuild_array(data: Bytes | memoryview, dtype: Any, shape: Shape, order: DimensionOrder) -> "np.ndarray[Any, Any]":
    """Adopts an array of bytes, and copies a memoryview."""
    dtype = np.dtype(dtype)
    strides = None if order is None else [stride * dtype.itemsize for stride in strides_of(shape, order)]
    if isinstance(data, np.ndarray):
        return np.ndarray(shape, dtype, data, 0, strides)
    return np.ndarray(shape, dtype, bytearray(data), 0, strides)


def rebuild_tensor_as(tensor: torch.Tensor, cls: type, requires_grad: bool, attributes: dict[str, Any]) -> Any:
    if cls is not torch.Tensor:
        tensor = tensor.as_subclass(cls)
    vars(tensor).update(attributes)
    return tensor.requires_grad_() if requires_grad else tensor


def rebuild_array_as(array: "np.ndarray[Any, Any]", cls: type, attributes: dict[str, Any]) -> Any:
    array = array.view(cls)
    if attributes:
        vars(array).update(attributes)
    return array
