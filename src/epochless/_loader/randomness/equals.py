"""Generators that the program has made equal, as for an image and its mask. They get one seed, and so stay in step.

What counts is the state in which each was first seen, since seeding and drawing leave nothing of that.
"""

import collections
import weakref
from collections.abc import Hashable
from typing import Any

import xxhash
from torch.utils.data import get_worker_info

from epochless._system import rng
from epochless._system.signals import ignoring_failure
from epochless._watch import kinds
from epochless._watch.kinds import Kind

Origin = tuple[Hashable, Hashable]  # a state, and which generators were in it

# Both by address. The trainer's generators are put back after each batch, but neither a worker's nor a transform's.
_in_this_worker: dict[int, tuple[Any, Origin]] = {}
_of_transforms: dict[int, Origin] = {}


class Equals:
    """Gives each seedable thing the name from which its seed is derived: its own, or that of its first equal."""

    def __init__(self) -> None:
        self._seen = {} if get_worker_info() is None else _in_this_worker

    def of_generators(self, generators: dict[str, Any]) -> dict[str, str]:
        seen = {id(each): self._seen.get(id(each)) or (each, _origin([each])) for each in generators.values()}
        self._seen.update(seen)
        for key in self._seen.keys() - seen.keys() if len(self._seen) > 2 * len(seen) + 64 else ():
            del self._seen[key]  # loads may make new ones without end
        return _names({name: seen[id(each)][1] for name, each in generators.items()})

    def of_transforms(self, transforms: dict[str, Any]) -> dict[str, str]:
        """In the order in which they are nested."""
        origins, outer = dict[str, Origin](), list[str]()
        for name, transform in transforms.items():
            origin = _origin_of_a_transform(transform)
            outer = [each for each in outer if name.startswith((f"{each}.", f"{each}["))]
            # A pipeline that hands its own seed to each step has not been asked to keep them in step.
            origins[name] = next((origins[each] for each in outer if origins[each][0] == origin[0]), origin)
            outer.append(name)
        return _names(origins)


def _names(origins: dict[str, Origin]) -> dict[str, str]:
    """The steps of one pipeline may share a generator. They are then no equals, but each has one in another's."""
    users, first, names = collections.Counter[Origin](), dict[Hashable, str](), {}
    for name, origin in origins.items():
        names[name] = first.setdefault((origin[0], users[origin]), name)
        users[origin] += 1
    return names


def _origin(generators: list[Any]) -> Origin:
    which = tuple(map(id, generators))
    if any(rng.is_global(each) or rng.get_state(each) is None for each in generators):
        return which, which
    return xxhash.xxh3_128_digest(repr([type(each) for each in generators]).encode() + _spelled(generators)), which


def _spelled(generators: list[Any]) -> bytes:
    return b"".join(mark if type(mark) is bytes else repr(mark).encode() for mark in rng.mark(generators))


def _origin_of_a_transform(transform: Any) -> Origin:
    if (found := _of_transforms.get(key := id(transform))) is None:
        held = kinds.attributes(transform)
        if generators := [held[name] for name in sorted(held) if kinds.kind_of(type(held[name])) is Kind.GENERATOR]:
            found = _origin(generators)
        else:  # it may make them on its first call
            found = ("seed", held["seed"]) if type(held.get("seed")) is int else key, key
        with ignoring_failure():
            weakref.finalize(transform, _of_transforms.pop, key, None).atexit = False
            _of_transforms[key] = found
    return found
