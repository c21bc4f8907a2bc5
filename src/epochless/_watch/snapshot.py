"""A local record of an object graph, which tells what has changed since.

Each attribute gets a print: a small value that is equal for as long as the attribute is. Prints mention
objects by id, so a snapshot keeps those alive.
"""

import io
import math
import pickle
import time
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from epochless._codec import arrays
from epochless._codec.classes import MAIN
from epochless._signals import pass_on_interruption
from epochless._transfer.pickler import has_name
from epochless._watch import buffers, bulk_hash, code, kinds
from epochless._watch.buffers import Place
from epochless._watch.inventory import same_objects
from epochless._watch.kinds import MISSING, Kind
from epochless._watch.walk import Node, Path, Roots, View, Walker, everything

_CHUNK = 4096  # items pickled at a time, which keeps pickle's memo in the processor's cache
# What costs about as much as visiting one value
_FROZEN_ITEMS, _PICKLED_BYTES, _HASHED_BYTES = 64, 256, 2**14
_MANY_ARRAYS = 64  # in bulk data, from which they are examined together
_HASHED_LATER = 2**16  # bytes from which an array waits, to be hashed with the others in threads


@dataclass(frozen=True)
class Change:
    node: Node
    name: str

    @property
    def path(self) -> Path:
        return Path(self.node.path, self.name)


class _Frozen:
    """The print of many deeply immutable items: a shallow copy, compared by identity first."""

    __slots__ = ("items",)

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = tuple(items)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Frozen) or len(self.items) != len(other.items):
            return False
        pairs = zip(_chunks(self.items), _chunks(other.items), strict=True) if other is not self else ()
        return all(same_objects(these, those) or _spelled(these) == _spelled(those) for these, those in pairs)


def _chunks(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (items[start : start + _CHUNK] for start in range(0, len(items), _CHUNK))


def _spelled(items: Sequence[Any]) -> object:
    """Unlike ==, this tells 1 from 1.0 and True."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 5)
    pickler.fast = True
    try:
        pickler.dump(items)
    except Exception as error:
        pass_on_interruption(error)
        return object()
    return file.getvalue()


class Snapshot(Walker):
    """With `by_value`, for a cache's identity: an object equals another with the same attributes, generators
    do not count, shared memory counts by its contents, and the contents of arrays are kept apart in `contents`.
    """

    def __init__(
        self, root: Roots, view: View = everything, earlier: "Snapshot | None" = None, *, by_value: bool = False
    ) -> None:
        super().__init__(view)
        started = time.perf_counter()
        self.prints: dict[int, dict[str, Any]] = {}
        self.leaves: dict[int, tuple[Any, Path, Any]] = {}
        self.contents: dict[Path, Any] = {}
        self.shared: dict[Path, Any] = {}  # those of `contents` that other processes can write
        self.size = 0  # the work done, in values visited: unlike `seconds`, the same on a busy machine
        self._costs: dict[Path, float] = {}
        self._by_value = by_value
        self._frozen: dict[int, _Frozen] = {}
        self._frozen_earlier = {} if earlier is None else earlier._frozen
        self._kept: list[Any] = []
        self._codes: dict[int, bytes] = {}
        self._unhashed: list[tuple[list[bytes], Any, Path]] | None = []
        self._locator = buffers.Locator()
        self.walk(root)
        self._hash_arrays()
        self._frozen_earlier = {}
        self.seconds = time.perf_counter() - started

    def changes(self, earlier: "Snapshot") -> list[Change]:
        """In objects that both snapshots have. Any other is new, and so is the attribute that holds it."""
        before = {earlier._key(node): node for node in earlier.nodes.values()}
        found = []
        for node in self.nodes.values():
            if (old := before.get(self._key(node))) is not None:
                now, then = self.prints[id(node.value)], earlier.prints[id(old.value)]
                if now != then:
                    names = [name for name in {**now, **then} if now.get(name, MISSING) != then.get(name, MISSING)]
                    found += [Change(node, name) for name in names]
        return found

    def costliest(self) -> Path:
        return max(self._costs, key=self._costs.__getitem__)

    def _key(self, node: Node) -> int:
        return node.number if self._by_value else id(node.value)

    def on_node(self, node: Node) -> None:
        prints = self.prints[id(node.value)] = {"__class__": self._type_print(node.value)}
        self.size += len(node.attributes)
        for name, value in node.attributes.items():
            started, path = time.perf_counter(), Path(node.path, name)
            prints[name] = self.visit(value, path)
            self._costs[path] = 0 if id(value) in self.nodes else time.perf_counter() - started

    def on_object(self, node: Node) -> Any:
        return "object", self._key(node)

    def on_composite(self, value: Any, visited: list[Any], path: Path) -> Any:
        self.size += len(visited)
        return self._type_print(value), visited

    def on_bulk(self, value: Any, items: Sequence[Any], path: Path) -> Any:
        frozen = self._frozen.get(id(value)) or self._frozen_earlier.get(id(value))
        if frozen is None or not same_objects(frozen.items, items):
            frozen = _Frozen(items) if all(map(_immutable, _chunks(items))) else None
        if frozen is None:
            return self._type_print(value), [self._pickled(chunk, value, path) for chunk in _chunks(items)]
        self._frozen[id(value)] = frozen
        self.size += len(items) // _FROZEN_ITEMS
        return self._type_print(value), frozen

    def on_leaf(self, kind: Kind, value: Any, path: Path) -> Any:
        if kind is Kind.ATOM:
            return self._atom(value)
        printed = self._leaf(kind, value, path, top=True)
        self.leaves[id(value)] = value, path, printed
        return printed

    def _atom(self, value: Any) -> Any:
        cls = type(value)
        if cls is str or value is None:
            return value
        if isinstance(value, np.generic):
            return value.dtype.str, value.tobytes()
        # nan is unequal to itself and -0.0 equal to 0.0; Decimal and datetime compare loosely too.
        return id(cls), value if cls in (int, bool, bytes) else repr(value) if _repr_is_whole(cls) else value

    def _leaf(self, kind: Kind, value: Any, path: Path, top: bool) -> Any:
        if kind is Kind.ARRAY:
            return self._array(value, path, top)
        if kind is Kind.HANDLE:
            if self._by_value and top and hasattr(value, "_epochless_contents_"):
                self.contents[path] = value._epochless_contents_()
                self.shared[path] = value
            return "handle", value._epochless_handle_()
        if kind is Kind.GENERATOR and self._by_value:
            return ("generator",)
        if kind is Kind.FOREIGN:
            return self._pickled(value, value, path)
        return self._identity(value)

    def _array(self, value: Any, path: Path, top: bool) -> Any:
        array = buffers.as_array(value)
        location = self._locator.locate(array)
        extra = None if isinstance(value, np.memmap) or not isinstance(value, torch.Tensor | np.ndarray) else value
        metadata = self._pickled(vars(extra), value, path) if getattr(extra, "__dict__", None) else None
        printed = id(type(value)), buffers.describe(array), metadata
        if location.place is Place.FILE:
            return *printed, buffers.file_print(array, location)
        if location.place is Place.DEVICE:
            return *printed, self._identity(value), 0 if value.is_inference() else value._version
        if location.place is Place.SHARED and not self._by_value:
            self._kept.append(value)
            return *printed, arrays.address_of(array), buffers.strides(array)
        content: list[Any] = []
        self.size += math.prod(printed[1][1]) * array.itemsize // _HASHED_BYTES
        if isinstance(array, np.ndarray) and array.dtype.hasobject:
            content += [self._pickled(chunk.tolist(), value, path) for chunk in _chunks(array.ravel())]  # type: ignore[arg-type, attr-defined]
        elif top and self._unhashed is not None and _is_large_block(array):
            self._unhashed.append((content, array, path))
        else:
            content.append(buffers.content_hash(array))
        if not (self._by_value and top):
            return *printed, content
        self.contents[path] = content
        if location.place is Place.SHARED:
            self.shared[path] = value
        return printed

    def _hash_arrays(self) -> None:
        waiting, self._unhashed = self._unhashed or [], None
        started = time.perf_counter()
        pieces = [buffers.blocks(array) for _, array, _ in waiting]
        hashes = iter(buffers.hash_all([block for blocks in pieces for block in blocks]))
        per_byte = (time.perf_counter() - started) / max(1, sum(array.nbytes for _, array, _ in waiting))
        for (content, array, path), blocks in zip(waiting, pieces, strict=True):
            content.append(b"".join(next(hashes) for _ in blocks))
            self._costs[path.attribute()] += per_byte * array.nbytes

    def _pickled(self, value: Any, owner: Any, path: Path) -> Any:
        state = xxhash.xxh3_128()

        def write(data: bytes) -> None:
            state.update(data)
            self.size += memoryview(data).nbytes // _PICKLED_BYTES

        pickler = _Printer(types.SimpleNamespace(write=write), 5)
        pickler.snapshot, pickler.path, pickler.arrays = self, path, []
        try:
            pickler.dump(value)
            if pickler.arrays:
                state.update(self._arrays_within_bulk(pickler.arrays, owner, path))
        except Exception as error:  # a file, a connection: all that can be seen is whether it is the same one
            pass_on_interruption(error)
            return self._identity(owner)
        return state.digest()

    def _arrays_within_bulk(self, found: list[Any], owner: Any, path: Path) -> bytes:
        """There may be millions."""
        places = {Place.PRIVATE, Place.SHARED} if self._by_value else {Place.PRIVATE}
        if len(found) >= _MANY_ARRAYS and (hashed := bulk_hash.hash_plain(found, self._locator, places)):
            self.size += len(found) + hashed.size // _HASHED_BYTES
            return hashed.digest
        prints = [self._array(array, path, top=False) for array in found]
        return repr(self._pickled(prints, owner, path)).encode()

    def reduce_within_bulk(self, value: Any, path: Path) -> Any:
        """How `_pickled` writes a value that is no built-in container or scalar."""
        kind = kinds.kind_of(type(value))
        if kind is Kind.ATOM or value is _mark:
            return NotImplemented
        if kind is Kind.OBJECT:
            if node := self.nodes.get(id(value)):
                return _mark, self.on_object(node)
            return _mark, (id(type(value)),), kinds.attributes(value)
        if kind is Kind.COMPOSITE:
            return _mark, (self._type_print(value),), list(kinds.children(value))
        if kind is not Kind.FOREIGN:
            return _mark, (self._leaf(kind, value, path, top=False),)
        if (column := kinds.instance_dict(value).get("_pa_array")) is not None:  # pandas pickles a new copy each time
            return _mark, (str(value.dtype), self._identity(column))
        try:
            reduced = value.__reduce_ex__(4)
        except Exception as error:
            pass_on_interruption(error)
            return _mark, (self._identity(value),)
        return (_mark, (reduced,)) if isinstance(reduced, str) else (_mark, (reduced[:2],), *reduced[2:5])

    def _type_print(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType):
            return self._identity(value.__code__), has_name(value), self._code_in_main(value)
        return self._identity(type(value)), self._code_in_main(type(value))

    def _code_in_main(self, definition: Any) -> bytes | None:
        """Running a notebook's cell again replaces a function that other definitions go on calling by name."""
        if definition.__module__ not in MAIN:
            return None
        if id(definition) not in self._codes:
            self._codes[self._identity(definition)] = code.code_digest(definition)
        return self._codes[id(definition)]

    def _identity(self, value: Any) -> int:
        self._kept.append(value)
        return id(value)


def _mark(*arguments: Any) -> None:
    """Stands in pickles that are hashed and never loaded."""


class _Printer(pickle.Pickler):
    snapshot: Snapshot
    path: Path
    arrays: list[Any]  # left out of the pickle, in order

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor or type(value) is np.ndarray:
            self.arrays.append(value)
            return _mark, ()
        return self.snapshot.reduce_within_bulk(value, self.path)


def _immutable(items: Sequence[Any]) -> bool:
    found, complete = kinds.survey(items)
    return complete and all(
        kinds.kind_of(cls) is Kind.ATOM or (issubclass(cls, tuple) and kinds.is_plain_container(cls)) for cls in found
    )


def _repr_is_whole(cls: type) -> bool:
    return cls is float or cls is complex or kinds.package_of(cls) in ("decimal", "datetime")


def _is_large_block(array: "torch.Tensor | np.ndarray[Any, Any]") -> bool:
    if isinstance(array, np.ndarray):
        return array.flags.c_contiguous and array.nbytes >= _HASHED_LATER
    plain = arrays.is_dense(array) and array.is_contiguous() and not (array.is_conj() or array.is_neg())
    return plain and array.nbytes >= _HASHED_LATER
