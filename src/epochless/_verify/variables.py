"""The variables at a cut as an entry, such that after a hit they behave as the originals do.

What the source holds itself is kept as a reference, and so is a view of one of its arrays. An entry with any of those
is `{REFERENCES: (a pickle that names them, its buffers)}`. What no copy can stand for is refused.
"""

import collections
import importlib
import itertools
import pickle
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from epochless._codec import arrays, images, pickled
from epochless._fast import pixels
from epochless._plan.cut import CUT, IMAGES, REFUSAL
from epochless._plan.pipelines import Outdated
from epochless._verify.state import Reference, Watch
from epochless._watch import buffers, kinds
from epochless._watch.kinds import BASIC, Kind

REFERENCES, READ_ONLY = "epochless: references", "epochless: read-only"
_HELD, _VIEW, _MODULE = range(3)
_LARGEST_MAP = 2**16  # bytes of a mapped file, which loading has opened, that are worth a copy


class CannotKeep(Exception):
    """Its text says why, in the user's names."""


class NotWorthKeeping(CannotKeep):
    """A copy would cost more than to make it again."""


def pack(state: Any, watches: list[Watch], lazy: set[str]) -> Any:
    """`lazy` are the attributes and variables that loading fills, and that another process may therefore lack."""
    survey = _Survey(watches, lazy)
    for name, value in _variables(state):
        survey.visit(name, value)
    survey.refuse_views()
    state = survey.settled(state)
    if not survey.references:
        return state
    stream, views = pickled.dumps(state, lambda value: survey.references.get(id(value)))
    return {REFERENCES: (stream, [np.frombuffer(view, np.uint8) for view in views])}


def unpack(entry: Any, find: Callable[[Reference], Any]) -> Any:
    """Raises Outdated if the source no longer holds what it refers to."""
    if type(entry) is not dict:
        return entry
    if REFERENCES in entry:
        made: dict[int, Any] = {}
        stream, views = entry[REFERENCES]
        entry = pickled.loads(stream, views, lambda it: made.setdefault(it[0], _resolved(*it[1:], find=find)))
    for state in _states(entry):
        for name in state.pop(READ_ONLY, ()):
            state[name].flags.writeable = False
    return entry


def _states(state: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """That of each function on the way to the cut."""
    yield state
    for name, value in list(state.items()):
        if type(value) is dict and type(name) is str and name.startswith(CUT):
            yield from _states(value)


def _variables(entry: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    states = list(_states(entry))
    for state in states:
        if REFUSAL in state:
            raise CannotKeep(state[REFUSAL])
        for name, value in state.items():
            if name != IMAGES and not any(value is each for each in states):
                yield name if str(name).isidentifier() and not name.startswith(CUT) else "a value", value


class _Survey(pickle.Pickler):
    """Goes through all that a pickle would, and writes nothing."""

    def __init__(self, watches: list[Watch], lazy: set[str]) -> None:
        super().__init__(types.SimpleNamespace(write=len), 5)
        self._watches, self._lazy, self._name = watches, lazy, ""
        self.references: dict[int, Any] = {}
        self._arrays: dict[int, tuple[str, Any]] = {}
        self._counts: collections.Counter[int] = collections.Counter()

    def visit(self, name: str, value: Any) -> None:
        self._name = name
        if self.persistent_id(value) is None and type(value) not in BASIC:
            try:
                self.dump(value)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise CannotKeep(f"{name} cannot be pickled ({error})") from None

    def persistent_id(self, value: Any) -> Any:
        """Anything but None keeps the pickler from looking inside."""
        kind = kinds.kind_of(cls := type(value))
        if kind is Kind.ATOM or isinstance(value, type):
            return None if cls in BASIC else 0
        if (reference := self._reference_to(value, kind)) is not None:
            self.references.setdefault(id(value), (len(self.references), *reference))
        elif isinstance(value, np.ndarray | torch.Tensor):
            if isinstance(value, np.memmap) and value.nbytes > _LARGEST_MAP:
                raise NotWorthKeeping(f"{self._name} is a mapped file, which is not worth copying")
            self._arrays.setdefault(id(value), (self._name, value))
        elif issubclass(cls, set | frozenset) and len(value) > 1:
            raise CannotKeep(f"{self._name} holds a set, whose copy may have another order (make it a sorted list)")
        elif cls is object or cls.__name__ == "WorkerInfo" or kinds.is_handle(value):
            raise CannotKeep(f"the part that runs on every read uses {self._name}, a {cls.__name__}")
        elif not images.is_image(value):
            return None
        self._counts[id(value)] += 1
        return 0

    def refuse_views(self) -> None:
        """They would come back as copies, so that an edit of one no longer showed in the other."""
        found = [(name, _as_numpy(array)) for name, array in self._arrays.values() if _is_in_memory(array)]
        spans = sorted((*_span(array), at) for at, (_, array) in enumerate(found) if array.size)
        for at, (_, end, first) in enumerate(spans):
            for _, _, second in itertools.takewhile(lambda span: span[0] < end, spans[at + 1 :]):  # noqa: B023
                (name, this), (other, that) = found[min(first, second)], found[max(first, second)]
                if (this.flags.writeable or that.flags.writeable) and np.shares_memory(this, that):
                    both = f"{name} and {other}" if name != other else f"two arrays in {name}"
                    raise CannotKeep(f"{both} share memory, which a cache cannot keep (copy one, if they need not)")

    def settled(self, state: dict[str, Any]) -> dict[str, Any]:
        """With plain pixels for the images that go to fast steps, and a note of the arrays that are read-only."""
        packed, inner = state.get(IMAGES, ()), [id(each) for each in _states(state)]
        found = {
            name: self.settled(item) if id(item) in inner else item for name, item in state.items() if name != IMAGES
        }
        for name in packed:
            if (
                images.is_image(image := found[name])
                and self._counts[id(image)] == 1
                and id(image) not in self.references
            ):
                found[name] = pixels.pack(image)
        fixed = [name for name, item in found.items() if id(item) in self._arrays and _is_read_only(item)]
        return found | {READ_ONLY: fixed} if fixed else found

    def _reference_to(self, value: Any, kind: Kind) -> tuple[Any, ...] | None:
        if isinstance(value, types.ModuleType):
            return _MODULE, value.__name__
        for watch in self._watches:
            if (held := watch.values.get(id(value))) is not None and self._is_always_there(held[1], held[2]):
                return _HELD, held[1]
        if kind is not Kind.ARRAY or not _is_in_memory(value) or (isinstance(value, np.ndarray) and value.base is None):
            return None
        view = _as_numpy(value)
        start, end = _span(view)
        for watch in self._watches if view.size else ():
            for array in filter(_is_in_memory, watch.arrays):
                low, high = _span(whole := _as_numpy(array))
                if low <= start and end <= high and self._is_always_there(*watch.values[id(array)][1:]):
                    if not whole.flags.c_contiguous or type(value) not in (np.ndarray, np.memmap, torch.Tensor):
                        raise CannotKeep(f"{self._name} is a view of the dataset's own data")
                    place = arrays.address_of(view) - low, view.shape, view.strides, view.dtype
                    return _VIEW, watch.values[id(array)][1], type(value), getattr(value, "dtype"), *place  # noqa: B009
        return None

    def _is_always_there(self, reference: Reference, name: str) -> bool:
        keys = [step[1] for step in reference if type(step) is tuple]
        is_named = all(kinds.kind_of(type(key)) is Kind.ATOM or type(key) in (tuple, slice) for key in keys)
        return (
            is_named
            and name not in self._lazy
            and self._lazy.isdisjoint(step for step in reference if type(step) is str)
        )


def _resolved(kind: int, target: Any, *view: Any, find: Callable[[Reference], Any]) -> Any:
    if kind == _MODULE:
        return importlib.import_module(target)
    try:
        if (found := find(target)) is kinds.MISSING:
            raise Outdated
        if kind == _HELD:
            return found
        cls, dtype, offset, shape, strides, plain = view
        if cls is torch.Tensor and isinstance(found, torch.Tensor) and found.dtype is dtype:
            size = found.itemsize
            return found.as_strided(shape, [step // size for step in strides], found.storage_offset() + offset // size)
        memory = found.detach().numpy() if isinstance(found, torch.Tensor) else found
        made = np.ndarray(shape, plain, memory, offset, strides)
        return torch.from_numpy(made).view(dtype) if cls is torch.Tensor else made.view(cls)
    except (LookupError, TypeError, ValueError):
        raise Outdated from None


def _is_in_memory(array: Any) -> bool:
    if isinstance(array, torch.Tensor):
        return arrays.is_dense(array) and array.data_ptr() != 0
    return isinstance(array, np.ndarray) and not array.dtype.hasobject


def _is_read_only(array: Any) -> bool:
    return isinstance(array, np.ndarray) and not array.flags.writeable


def _as_numpy(value: Any) -> Any:
    array = buffers.as_array(value)
    if isinstance(array, np.ndarray):
        return array
    raw = arrays.elements_of(array)
    return raw.view(plain) if (plain := arrays.NUMPY_DTYPES.get(array.dtype)) is not None else raw


def _span(array: Any) -> tuple[int, int]:
    reaches = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
    start = arrays.address_of(array) + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + array.itemsize
