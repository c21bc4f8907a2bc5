"""The flat form of a value: a head that describes it, then its fields at fixed offsets.

    | length of the head, u16 | head, JSON | fixed fields | text and bytes |

The head holds all that is not data: the nesting, dict keys, dtypes and shapes. Samples of one shape have
the same head, so it is parsed once, and a batch of them can be gathered field by field.
"""

import functools
import json
import math
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from epochless._codec import arrays
from epochless._system.posix import ALIGNED_FROM, LINE, Buffer

Spec = Any  # a kind's letter, or a tuple that starts with one
Reader = Callable[[memoryview], Any]

TUPLE, LIST, DICT, TENSOR, ARRAY, SCALAR, INT, FLOAT, BOOL, NONE, TEXT, BYTES = "tldTASifbnsy"
CONTAINERS = TUPLE, LIST, DICT
NUMBERS = {INT: struct.Struct("<q"), FLOAT: struct.Struct("<d"), BOOL: struct.Struct("<?")}

_MOST_PARTS = 48  # beyond this, pickle's walk in C beats ours in Python
_LONGEST_STRING = 2**24  # so that 32 bits hold any offset
_LONGEST_KEY = 100  # so that 16 bits hold any head's length
_SPAN = struct.Struct("<II")  # start and length of a string, among the text and bytes
_LAYOUTS = 2**14  # kept parsed; samples of many shapes have a layout each


class _NotFlat(Exception):
    """The value must be pickled."""


class _Writer:
    """Collects one value's fields, and describes them."""

    __slots__ = ("fixed", "kept", "room", "strings", "strings_size")

    def __init__(self) -> None:
        self.fixed: list[Buffer] = [b""]
        self.strings: list[bytes] = []
        self.strings_size = 0
        self.room = _MOST_PARTS
        self.kept: dict[int, object] = {}

    def write(self, value: Any) -> Spec:
        kind = type(value)
        if kind is int:
            self.fixed.append(value.to_bytes(8, "little", signed=True))
            return INT
        if kind is torch.Tensor:
            if arrays.traits_of(value) != arrays.PLAIN or value.__dict__:
                raise _NotFlat
            packed, order = arrays.pack_tensor(value)
            self._keep(value, packed)
            self.fixed.append(arrays.borrow(packed.data_ptr(), packed.nbytes))
            return TENSOR, value.dtype, value.shape, order
        if kind is tuple or kind is list or kind is dict:
            self.room -= len(value)
            if self.room < 0:
                raise _NotFlat
            if kind is tuple:
                return TUPLE, *map(self.write, value)
            self._keep(value, value)
            if kind is list:
                return LIST, *map(self.write, value)
            if not all(type(key) is str and len(key) <= _LONGEST_KEY for key in value):
                raise _NotFlat
            return DICT, *zip(value, map(self.write, value.values()), strict=True)
        return self._write_rarer(value, kind)

    def _write_rarer(self, value: Any, kind: type) -> Spec:
        if kind is float or kind is bool:
            letter = FLOAT if kind is float else BOOL
            self.fixed.append(NUMBERS[letter].pack(value))
            return letter
        if (kind is str or kind is bytes) and len(value) <= _LONGEST_STRING:
            data = value.encode("utf-8", "surrogatepass") if kind is str else value
            self.fixed.append(_SPAN.pack(self.strings_size, len(data)))
            self.strings.append(data)
            self.strings_size += len(data)
            return TEXT if kind is str else BYTES
        if value is None:
            return NONE
        if kind is np.ndarray and value.dtype.kind in "biufc" and value.dtype.metadata is None:
            packed, order = arrays.pack_array(value)
            self._keep(value, packed)
            self.fixed.append(packed.data.cast("B") if packed.size else b"")
            return ARRAY, value.dtype.str, value.shape, order
        if isinstance(value, np.generic) and value.dtype.kind in "biufc" and np.dtype(value.dtype.str).type is kind:
            self.fixed.append(value.tobytes())
            return SCALAR, value.dtype.str
        raise _NotFlat

    def _keep(self, value: object, packed: object) -> None:
        if id(value) in self.kept:  # one mutable object in two places: pickle keeps that
            raise _NotFlat
        self.kept[id(value)] = packed


def encode(value: Any) -> bytes | None:
    """None if the value has no flat form."""
    writer = _Writer()
    try:
        spec = writer.write(value)
        writer.fixed[0] = _head(spec, _before_large(writer.fixed))
    except (_NotFlat, OverflowError):
        return None
    return b"".join(writer.fixed + writer.strings if writer.strings else writer.fixed)


def _before_large(fields: list[Buffer]) -> int | None:
    size = 0
    for field in fields:
        if len(field) >= ALIGNED_FROM:
            return size
        size += len(field)
    return None


@functools.lru_cache(_LAYOUTS)
def _head(spec: Spec, before_large: int | None) -> bytes:
    """Spaces put the first large field at the start of a cache line, given the 8 bytes that a store puts first."""
    text = json.dumps(spec, separators=(",", ":"), default=arrays.dtype_name).encode()
    if before_large is not None:
        text += b" " * (-(8 + 2 + len(text) + before_large) % LINE)
    return len(text).to_bytes(2, "little") + text


@dataclass(frozen=True, slots=True)
class Field:
    """One node of a layout. A container has `children`, and anything else `size` bytes at `offset`."""

    kind: str
    read: Reader
    offset: int = 0
    size: int = 0
    dtype: str = ""
    shape: arrays.Shape = ()
    order: arrays.DimensionOrder = None
    children: tuple["Field", ...] = ()
    keys: tuple[str, ...] = ()


class Layout:
    """A parsed head, which reads the values that have it."""

    __slots__ = ("end", "head", "read", "root", "skeleton")

    def __init__(self, head: bytes) -> None:
        self.head = head
        self.end = len(head)  # of the fixed fields
        self.root = self._field(json.loads(head[2:]))
        self.read = self.root.read
        self.skeleton = sys.intern(repr(_skeleton(self.root)))  # the same for layouts that differ only in sizes

    def _field(self, spec: Spec) -> Field:
        kind, start = spec[0], self.end
        if kind in CONTAINERS:
            keys = tuple(key for key, _ in spec[1:]) if kind == DICT else ()
            children = tuple(self._field(child[1] if kind == DICT else child) for child in spec[1:])
            return Field(kind, _container_reader(kind, keys, children), children=children, keys=keys)
        if kind in (TENSOR, ARRAY):
            dtype, shape, order = spec[1], tuple(spec[2]), spec[3] and tuple(spec[3])
            size = math.prod(shape) * (getattr(torch, dtype) if kind == TENSOR else np.dtype(dtype)).itemsize
            self.end += size
            reader = _tensor_reader if kind == TENSOR else _array_reader
            return Field(kind, reader(start, size, dtype, shape, order), start, size, dtype, shape, order)
        if kind == SCALAR:
            scalar = np.dtype(spec[1])
            self.end += scalar.itemsize
            return Field(kind, lambda view: np.ndarray((), scalar, view, start)[()], start, scalar.itemsize, spec[1])
        if kind in NUMBERS:
            number = NUMBERS[kind]
            self.end += number.size
            return Field(kind, lambda view: number.unpack_from(view, start)[0], start, number.size, number.format)
        if kind == NONE:
            return Field(kind, lambda view: None)
        self.end += _SPAN.size
        return Field(kind, functools.partial(self._string, start, kind == TEXT))

    def _string(self, at: int, text: bool, view: memoryview) -> str | bytes:
        start, size = _SPAN.unpack_from(view, at)
        data = view[self.end + start : self.end + start + size]
        return str(data, "utf-8", "surrogatepass") if text else bytes(data)


def _skeleton(field: Field) -> tuple[Any, ...]:
    return field.kind, field.dtype, len(field.shape), field.keys, *map(_skeleton, field.children)


def _container_reader(kind: str, keys: tuple[str, ...], children: tuple[Field, ...]) -> Reader:
    readers = [child.read for child in children]
    if kind == DICT:
        pairs = list(zip(keys, readers, strict=True))
        return lambda view: {key: read(view) for key, read in pairs}
    if kind == LIST:
        return lambda view: [read(view) for read in readers]
    if len(readers) == 2:  # by far the most common sample
        first, second = readers
        return lambda view: (first(view), second(view))
    return lambda view: tuple([read(view) for read in readers])


def _tensor_reader(start: int, size: int, name: str, shape: arrays.Shape, order: arrays.DimensionOrder) -> Reader:
    dtype, strides, end = getattr(torch, name), arrays.strides_of(shape, order), start + size
    empty, borrow, cpu = torch.empty_strided, arrays.borrow, arrays.CPU

    def read(view: memoryview) -> torch.Tensor:
        tensor = empty(shape, strides, dtype=dtype, device=cpu)
        borrow(tensor.data_ptr(), size)[:] = view[start:end]
        return tensor

    return read


def _array_reader(start: int, size: int, name: str, shape: arrays.Shape, order: arrays.DimensionOrder) -> Reader:
    dtype = np.dtype(name)
    strides = [stride * dtype.itemsize for stride in arrays.strides_of(shape, order)]
    return lambda view: np.ndarray(shape, dtype, view, start, strides).copy("K")


layout_with = functools.lru_cache(_LAYOUTS)(Layout)


def head_of(view: memoryview) -> bytes:
    """With its length. Empty if the value is pickled."""
    size = view[0] | view[1] << 8
    return view[: size + 2].tobytes() if size else b""


def layout_of(view: memoryview) -> Layout | None:
    """None if the value is pickled."""
    head = head_of(view)
    return layout_with(head) if head else None
