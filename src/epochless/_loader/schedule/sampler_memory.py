"""What a sampler without `state_dict` remembers from pass to pass: a counter, or a list that it shuffles in place.

An attribute counts once drawing has been seen to change it, or if `__iter__` assigns it. What the program sets, such
as the rank or the weights, does not count, so a checkpoint never overwrites it.

A record maps "<holder>.<name>" to a dict. `value` is missing if it is not plain data. `in_place` says that the
container is to be refilled, and `first` is a hash of the first value that was seen.
"""

import collections
import dis
import io
import numbers
import pickle
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from epochless._loader.schedule import storable
from epochless._loader.schedule.sampler_chain import SamplerChain, is_built_in, is_stateful
from epochless._system.signals import ignoring_failure
from epochless._watch import kinds

Record = dict[str, dict[str, Any]]

_LARGEST = 2**27  # bytes of one attribute: anything larger is the data, not an order
_MOST_INNER = 64  # samplers in one list
_SCALARS = bool, int, float, str, np.generic
_CONTAINERS = list, tuple, dict, np.ndarray, torch.Tensor


class SamplerMemory:
    """Fills a pass's record with the values that the sampler's attributes had when the pass was opened."""

    def __init__(self, chain: SamplerChain, record: Record, earlier: Record, originals: Record) -> None:
        """`originals` gets each attribute as it was before drawing first changed it."""
        self._record, self._earlier, self._originals = record, earlier, originals
        holders = _holders(chain)
        self._telling = {number: holder for number, holder in holders.items() if _tells(holder)}
        self._holders = {number: holder for number, holder in holders.items() if not _tells(holder)}
        self.watches = bool(self._holders)
        self._opening: dict[str, bytes | None] = {}
        for number, holder in self._holders.items():
            assigned = _assigned_in_iter(type(holder))
            for name in {*vars(holder), *assigned}:
                value = vars(holder).get(name, getattr(type(holder), name, _freeze))
                self._opening[f"{number}.{name}"] = _freeze(value) if chain.is_its_own(name, value) else None
            for name in assigned:
                self._note(f"{number}.{name}", in_place=False)
        for key in earlier.keys() & self._opening.keys():
            self._note(key, earlier[key]["in_place"])

    def bindings(self) -> list[dict[str, Any]]:
        return [vars(holder).copy() for holder in self._holders.values()]

    def after_draw(self, before: list[dict[str, Any]]) -> None:
        for (number, holder), bound in zip(self._holders.items(), before, strict=True):
            for name, value in vars(holder).items():
                if bound.get(name) is not value:
                    self._note(f"{number}.{name}", in_place=False)

    def after_first_draw(self) -> None:
        for key, _, _ in self._changed():
            self._note(key, in_place=True)
        for number, holder in self._telling.items():
            self._record.update(_told(number, holder, this_pass=True))

    def after_last_draw(self) -> None:
        """The program has run since the pass was opened, so only a shuffle is taken for the sampler's own doing."""
        for key, old, new in self._changed():
            if _is_rearranged(_thaw(old), _thaw(new)):
                self._note(key, in_place=True)

    def _changed(self) -> Iterator[tuple[str, bytes, bytes]]:
        for number, holder in self._holders.items():
            for name, value in list(vars(holder).items()):
                old = None if (key := f"{number}.{name}") in self._record else self._opening.get(key)
                if old is not None and (new := _freeze(value)) not in (old, None):
                    yield key, old, new

    def _note(self, key: str, in_place: bool) -> None:
        if key not in self._record:
            frozen = self._opening.get(key)
            first = self._earlier[key]["first"] if key in self._earlier else zlib.crc32(frozen or b"")
            self._record[key] = _entry(frozen, in_place, first)
            if key not in self._earlier:
                self._originals.setdefault(key, self._record[key])


def between_passes(chain: SamplerChain, latest: Record, opens_afresh: bool) -> Record:
    """What the next pass will start from. Unless it opens afresh, only what a pass's own record does not bring back."""
    record: Record = {}
    for number, holder in _holders(chain).items():
        if _tells(holder):
            record.update(_told(number, holder, this_pass=False))
        elif opens_afresh:
            for name, value in list(vars(holder).items()):
                if (known := latest.get(f"{number}.{name}")) is not None:
                    frozen = _freeze(value) if chain.is_its_own(name, value) else None
                    record[f"{number}.{name}"] = _entry(frozen, known["in_place"], known["first"])
    return record


def restore(chain: SamplerChain, record: Record) -> None:
    for holder, name, key in _places(chain, record):
        value = storable.restored(record[key]["value"])
        present: Any = getattr(holder, name, None)
        if (
            isinstance(present, dict)
            and isinstance(value, dict)
            and (record[key]["in_place"] or type(present) is not dict)
        ):
            present.clear()
            present.update(value)
        elif record[key]["in_place"] and _can_refill(present, value):
            present[:] = value
        else:
            setattr(holder, name, value)


def misfit(chain: SamplerChain, record: Record) -> str | None:
    """The key of a value that cannot be what the container to be refilled has held."""
    for holder, name, key in _places(chain, record):
        present = getattr(holder, name, None)
        if record[key]["in_place"] and isinstance(present, _CONTAINERS):
            value = storable.restored(record[key]["value"])
            if not isinstance(value, _CONTAINERS) or (
                _has_numbers(present) and _leaves(value) and not _has_numbers(value)
            ):
                return key
    return None


def adopt_from_another_rank(chain: SamplerChain, record: Record, own: Record) -> str | None:
    """Leave out what this rank works out for itself. Returns the name of an attribute that is only that rank's."""
    for holder, name, key in _places(chain, record):
        if _tells(holder):
            continue
        theirs, ours = storable.restored(record[key]["value"]), getattr(holder, name, None)
        first = own[key]["first"] if key in own else zlib.crc32(_freeze(ours) or b"")
        if theirs is None or isinstance(theirs, _SCALARS):
            if first != record[key]["first"] and isinstance(ours, _SCALARS) and name != "epoch":
                return f"{type(holder).__name__}.{name}"
        elif not _is_rearranged(theirs, ours):
            if record[key]["in_place"]:
                return f"{type(holder).__name__}.{name}"
            del record[key]["value"]
    return None


def _places(chain: SamplerChain, record: Record) -> Iterator[tuple[Any, str, str]]:
    holders = _holders(chain) if record else {}
    for key, entry in record.items():
        number, _, name = key.partition(".")
        if "value" in entry and number in holders:
            yield holders[number], name, key


def _holders(chain: SamplerChain) -> dict[str, Any]:
    """The user's samplers, and the samplers that those hold, numbered from the innermost of the chain."""
    found = [member for member in reversed(chain.members) if _may_remember(member)]
    for holder in found:
        for value in () if _tells(holder) else list(vars(holder).values()):
            few = type(value) in (list, tuple, dict) and len(value) <= _MOST_INNER
            for inner in (value.values() if type(value) is dict else value) if few else (value,):
                if isinstance(inner, data.Sampler) and _may_remember(inner) and not any(inner is x for x in found):
                    found.append(inner)
    return {str(number): holder for number, holder in enumerate(found)}


def _may_remember(sampler: Any) -> bool:
    return _tells(sampler) or (hasattr(sampler, "__dict__") and not is_built_in(sampler) and not is_stateful(sampler))


def _tells(sampler: Any) -> bool:
    return hasattr(type(sampler), "_epochless_remembers_")


def _told(number: str, sampler: Any, this_pass: bool) -> Record:
    told = sampler._epochless_remembers_(this_pass)
    return {f"{number}.{name}": _entry(_freeze(value), False, 0) for name, value in told.items()}


def _entry(frozen: bytes | None, in_place: bool, first: int) -> dict[str, Any]:
    value = {} if frozen is None else {"value": storable.without_numpy(_thaw(frozen))}
    return {"in_place": in_place, "first": first, **value}


@kinds.per_class
def _assigned_in_iter(cls: Any) -> frozenset[str]:
    """A counter that moves after the last index is not seen to move in the first pass that a loader makes."""
    code = getattr(getattr(cls, "__iter__", None), "__code__", None)
    return frozenset(op.argval for op in (dis.get_instructions(code) if code else ()) if op.opname == "STORE_ATTR")


def _can_refill(present: Any, value: Any) -> bool:
    if type(present) is not type(value):
        return False
    return type(value) is list or (isinstance(value, np.ndarray | torch.Tensor) and present.shape == value.shape != ())


def _is_rearranged(this: Any, that: Any) -> bool:
    with ignoring_failure():  # items that cannot be sorted
        return sorted(_leaves(this)) == sorted(_leaves(that))
    return sorted(map(repr, _leaves(this))) == sorted(map(repr, _leaves(that)))


def _has_numbers(value: Any) -> bool:
    return any(isinstance(leaf, numbers.Number) for leaf in _leaves(value))


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray | torch.Tensor):
        return list(value.flatten().tolist())
    if not isinstance(value, list | tuple | dict | collections.deque):
        return [value]
    items = list(value.values() if isinstance(value, dict) else value)
    return items if set(map(type, items)) <= {int, str} else [leaf for item in items for leaf in _leaves(item)]


def _freeze(value: Any) -> bytes | None:
    """A copy that is quick to take and to compare. None unless the value is plain data."""
    file = _Limited()
    pickler = _PlainPickler(file, protocol=5)
    pickler.fast = True  # no memo, so that equal values give equal bytes
    with ignoring_failure():
        pickler.dump(dict(value) if isinstance(value, dict) else value)
        return file.getvalue()
    return None


def _thaw(frozen: bytes) -> Any:
    return pickle.loads(frozen)  # made in this process, and never stored


class _Limited(io.BytesIO):
    """A file that refuses to grow large."""

    def write(self, chunk: Any) -> int:
        if self.tell() > _LARGEST:
            raise OverflowError
        return super().write(chunk)


class _PlainPickler(pickle.Pickler):
    """Pickles the built-in containers and numbers, arrays and tensors, and refuses all else."""

    def reducer_override(self, value: Any) -> Any:
        if value is _array or value is collections.deque or type(value) is collections.deque:
            return NotImplemented
        array = value.numpy() if type(value) is torch.Tensor else value
        if type(array) is not np.ndarray and not isinstance(array, np.generic):
            raise TypeError
        if array.dtype.kind not in "biufU" or array.nbytes > _LARGEST:
            raise TypeError
        kind = "tensor" if array is not value else "scalar" if isinstance(array, np.generic) else "array"
        return _array, (array.tobytes(), array.dtype.str, array.shape, kind)


def _array(content: bytes, dtype: str, shape: tuple[int, ...], kind: str) -> Any:
    array = np.frombuffer(bytearray(content), dtype).reshape(shape)
    return torch.from_numpy(array) if kind == "tensor" else array[()] if kind == "scalar" else array
