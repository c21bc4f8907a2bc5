"""Where an array's bytes live, and a hash of them."""

import bisect
import contextlib
import ctypes
import enum
import functools
import os
import threading
from dataclasses import dataclass
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any, TypeAlias

import numpy as np
import torch
import xxhash

from epochless._codec import arrays
from epochless._system import posix as system
from epochless._transfer.pickler import is_shared, memmap_behind

_BLOCK = 2**24  # bytes; the unit of hashing in threads, and of copying a strided array to hash it
_MOST_THREADS = 8  # more do not help: memory bandwidth is the limit
_REMEMBERED_FROM = 2**20  # bytes of a transposed array
_MOST_REMEMBERED = 1024

_hashes_in_order: dict[tuple[Any, ...], bytes] = {}  # by the layout, and the hash of the bytes as they lie


Array: TypeAlias = "torch.Tensor | np.ndarray[Any, Any]"


class Place(enum.Enum):
    """Where an array's bytes are."""

    PRIVATE = enum.auto()
    SHARED = enum.auto()  # other processes see writes to it
    FILE = enum.auto()  # a mapped file, which is never read to look for edits
    DEVICE = enum.auto()


@dataclass(frozen=True)
class Location:
    """A place and, for a mapped file, where in which file."""

    place: Place
    path: str = ""
    offset: int = 0
    copy_on_write: bool = False
    writable: bool = False  # and writes go to the file


_PRIVATE, _SHARED = Location(Place.PRIVATE), Location(Place.SHARED)


def as_array(value: Any) -> Array:
    """Any value of the kind ARRAY, as a plain tensor or NumPy array on the same memory."""
    if isinstance(value, torch.Tensor):
        return value if type(value) is torch.Tensor else torch.Tensor.as_subclass(value, torch.Tensor)
    if isinstance(value, np.ndarray):
        return value if type(value) is np.ndarray else value.view(np.ndarray)
    if isinstance(value, SynchronizedBase):
        value = value.get_obj()
    if isinstance(value, ctypes.Array | ctypes._SimpleCData | ctypes.Structure):
        return np.frombuffer(memoryview(value), np.uint8)
    return np.asarray(memoryview(value))


def describe(array: Array) -> tuple[Any, ...]:
    if isinstance(array, torch.Tensor):
        return array.dtype, () if array.is_nested else tuple(array.shape), array.requires_grad
    return str(array.dtype) if array.dtype.names else array.dtype.str, array.shape


def size_of(array: Array) -> int:
    """In bytes, for any layout."""
    return array.nbytes if isinstance(array, np.ndarray) else array.numel() * array.itemsize


def strides(array: Array) -> tuple[int, ...]:
    return array.stride() if isinstance(array, torch.Tensor) else array.strides


class Locator:
    """Reads the process's memory map at most once, so use one per walk."""

    def locate(self, array: Array) -> Location:
        if isinstance(array, torch.Tensor):
            if not array.is_cpu:
                return Location(Place.DEVICE)
            if not arrays.is_dense(array) or array.untyped_storage().resizable():
                return _SHARED if is_shared(array) else _PRIVATE
        else:
            owner = array
            while isinstance(owner.base, np.ndarray):
                owner = owner.base
            if owner.base is None:
                return _PRIVATE
            if (whole := memmap_behind(array)) is not None and whole.filename:
                offset = whole.offset + arrays.address_of(array) - arrays.address_of(whole)
                return Location(
                    Place.FILE, os.fspath(whole.filename), offset, whole.mode == "c", whole.mode in ("r+", "w+")
                )
        address = arrays.address_of(array)
        starts, regions = self._mapped_files
        index = bisect.bisect_right(starts, address) - 1
        if index < 0 or address >= regions[index][0] or not array.nbytes:
            return _SHARED if isinstance(array, torch.Tensor) and is_shared(array) else _PRIVATE
        _, offset, permissions, path = regions[index]
        if _place_of(permissions, path) is Place.SHARED:
            return _SHARED
        mode = permissions[1::2]
        return Location(Place.FILE, path, offset + address - starts[index], mode == "wp", mode == "ws")

    def places(self, addresses: list[int]) -> set[Place] | None:
        """Those of the addresses that lie in mapped files. None where the memory map cannot be read."""
        starts, regions = self._mapped_files
        if not starts and not os.path.exists("/proc/self/maps"):
            return None
        edges = [edge for start, region in zip(starts, regions, strict=True) for edge in (start, region[0])]
        passed = np.unique(np.searchsorted(np.array(edges, np.uint64), np.array(addresses, np.uint64), "right"))
        return {_place_of(*regions[count // 2][2:]) for count in passed.tolist() if count % 2}

    @functools.cached_property
    def _mapped_files(self) -> tuple[list[int], list[tuple[int, int, str, str]]]:
        starts, regions = [], []
        try:
            with open("/proc/self/maps", errors="replace") as file:
                lines = [line for line in file if "/" in line and not line.rstrip("0123456789.\n").endswith(".so")]
        except OSError:
            lines = []
        for line in lines:
            span, permissions, offset, _, _, path = line.rstrip("\n").split(maxsplit=5)
            start, end = (int(part, 16) for part in span.split("-"))
            # A batch or a payload is its holder's own memory.
            if start not in system.mappings and not path.startswith("/memfd:" + system.PREFIX):
                starts.append(start)
                regions.append((end, int(offset, 16), permissions, path))
        return starts, regions


def _place_of(permissions: str, path: str) -> Place:
    shared = permissions[3] == "s" and (path.startswith("/dev/") or path.endswith("(deleted)"))
    return Place.SHARED if shared else Place.FILE


def file_print(array: Array, location: Location) -> tuple[Any, ...]:
    """What stands for a mapped array: its place in its file, and whatever this process has written over it."""
    return location.path, location.offset, strides(array), _written_pages(array) if location.copy_on_write else b""


def _written_pages(array: Array) -> bytes:
    """The page table tells which pages no longer belong to the file, so the file itself is never read."""
    unit = array.itemsize if isinstance(array, torch.Tensor) else 1
    reaches = [(size - 1) * step * unit for size, step in zip(array.shape, strides(array), strict=True)]
    start = arrays.address_of(array) + sum(reach for reach in reaches if reach < 0)
    end = start + sum(map(abs, reaches)) + array.itemsize
    first, state = start // system.PAGE, xxhash.xxh3_128()
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            entries = system.read_at(file.fileno(), (-(-end // system.PAGE) - first) * 8, first * 8)
    except OSError:
        return b""
    flags = np.frombuffer(entries, np.uint64) >> np.uint64(61)  # present, swapped, backed by the file
    for page in np.flatnonzero((flags == 0b100) | (flags == 0b010)).tolist():
        low = max(start, (first + page) * system.PAGE)
        state.update(page.to_bytes(8, "little"))
        state.update(arrays.borrow(low, min(end, (first + page + 1) * system.PAGE) - low))
    return state.digest()


def content_hash(array: Array) -> bytes:
    """Of the values in C order. Not for arrays of objects."""
    if isinstance(array, torch.Tensor):
        if not array.is_cpu and array.layout is torch.strided and not (array.is_nested or array.is_quantized):
            flat = array.detach().reshape(-1)  # copied a block at a time, for the same hash as on the CPU
            return b"".join(content_hash(block.cpu()) for block in flat.split(_BLOCK // array.itemsize))
        if not arrays.is_dense(array):
            return b"".join(map(content_hash, _dense_parts(array.detach())))
        array = array.detach().resolve_conj().resolve_neg() if array.is_conj() or array.is_neg() else array
        if not array.is_contiguous():  # through NumPy: torch's threads must not start just before a fork
            return content_hash(arrays.elements_of(array))
        return _hash(array)
    if array.flags.c_contiguous:
        return _hash(array)
    as_it_lies = array.transpose(np.argsort(array.strides)[::-1])
    if array.nbytes < _REMEMBERED_FROM or not as_it_lies.flags.c_contiguous:
        return _hash_in_order(array)
    # Putting it in order costs ten times as much as hashing it, and CIFAR10 holds its images so.
    key = array.shape, array.strides, array.itemsize, _hash(as_it_lies)
    if (known := _hashes_in_order.get(key)) is None:
        known = _hash_in_order(array)
        if len(_hashes_in_order) >= _MOST_REMEMBERED:
            _hashes_in_order.clear()
        if _hash(as_it_lies) == key[-1]:  # or another thread has edited it meanwhile
            _hashes_in_order[key] = known
    return known


def _hash_in_order(array: "np.ndarray[Any, Any]") -> bytes:
    count = max(1, _BLOCK // array.itemsize)
    if array.size <= count:
        return _hash(np.ascontiguousarray(array))
    return b"".join(_hash(_in_order(array, start, start + count)) for start in range(0, array.size, count))


def _in_order(array: "np.ndarray[Any, Any]", start: int, end: int) -> "np.ndarray[Any, Any]":
    """`array.flat[start:end]`, which is slow, through a copy of the rows that it lies in."""
    row = array.size // len(array)
    if row > end - start:
        return array.flat[start:end]
    first = start // row
    return np.ascontiguousarray(array[first : -(-end // row)]).ravel()[start - first * row : end - first * row]


def _dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.is_nested:
        return [part for row in tensor.unbind() for part in (torch.tensor(row.shape), row.cpu())]
    if tensor.is_quantized:
        return [tensor.dequantize().cpu()]
    if tensor.layout is not torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return [sparse.indices().cpu(), sparse.values().cpu()]
    return [tensor.cpu()]


def _hash(packed: Array) -> bytes:
    if packed.nbytes <= _BLOCK:
        return xxhash.xxh3_128_digest(arrays.borrow(arrays.address_of(packed), packed.nbytes))
    return b"".join(hash_all(blocks(packed)))


def blocks(packed: Array) -> list[memoryview]:
    data = arrays.bytes_of(packed)
    return [data[start : start + _BLOCK] for start in range(0, len(data), _BLOCK)]


def hash_all(blocks: list[memoryview]) -> list[bytes]:
    """In threads if that is worth starting them. They are gone on return, as a fork may follow."""
    count = min(_MOST_THREADS, os.cpu_count() or 1, 1 + sum(map(len, blocks)) // _BLOCK)
    hashes = [b""] * len(blocks)

    def work(first: int) -> None:
        for index in range(first, len(blocks), count):
            state = xxhash.xxh3_128()
            state.update(blocks[index])  # unlike the one-shot functions, this lets other threads run
            hashes[index] = state.digest()

    threads = [threading.Thread(target=work, args=(first,), name="epochless-hash") for first in range(1, count)]
    try:
        with contextlib.suppress(RuntimeError):  # no more threads are allowed, so this one does their shares
            for thread in threads:
                thread.start()
        for first in [0, *(first for first, thread in enumerate(threads, 1) if thread.ident is None)]:
            work(first)
    finally:
        for thread in threads:
            if thread.ident is not None:
                thread.join()
    return hashes
