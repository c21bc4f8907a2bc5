"""Watching a process's first few loads, to learn what the source does while it loads.

Does it draw random numbers that change the sample? That is refused. Does it rebind attributes, or write to
shared memory, as a counter does? That is flagged for the owner, which must not take it for an edit.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

from epochless import _codec as codec
from epochless import _rng as rng
from epochless._signals import pass_on_interruption
from epochless._store.shm.segment import Segment
from epochless._watch import buffers
from epochless._watch.bindings import Bindings
from epochless._watch.buffers import Place
from epochless._watch.kinds import Kind
from epochless._watch.paths import Path, Roots
from epochless._watch.walk import Graph

Fetch = Callable[[list[Any]], list[Any]]

STARTED, FINISHED = "probe started", "probe finished"

_LOADS = 8  # watched in each process
_RELOADS = 16  # at most; a coin flip gives the same result that often once in 65,536 times
_LARGEST_COUNTER = 2**26  # bytes of shared memory that are worth hashing around a load


def self_written(path: Path) -> str:
    return f"the source writes {path}"


def self_rebound(path: Path) -> str:
    return f"the source rebinds {path}"


class Probes:
    """Runs those first loads of one cache in one process."""

    def __init__(self, allow_random: bool) -> None:
        self._allow_random = allow_random
        self._for: tuple[int, str] | None = None
        self._left = self._reloads_left = 0
        self._draws = self._refused = False

    def active(self, segment: Segment) -> bool:
        """They start again in each process, and after each edit."""
        if self._for != (os.getpid(), segment.name):
            self._for, self._left, self._reloads_left = (os.getpid(), segment.name), _LOADS, _RELOADS
            self._draws = self._refused = False
        return self._left > 0 or self._draws

    def fetch(self, source: Any, fetch: Fetch, indices: list[Any], segment: Segment) -> list[Any]:
        if self._refused:
            raise _refusal(source)
        if self._left > 0:
            return self._watch(source, fetch, indices, segment)
        # A retry's jitter must not shift the augmentation that follows, or a miss would differ from a hit.
        with rng.preserved(_rewindable()):
            return fetch(indices)

    def _watch(self, source: Any, fetch: Fetch, indices: list[Any], segment: Segment) -> list[Any]:
        graph = Graph(Roots(dataset=source))
        bindings, code = Bindings(graph), graph.code
        watched = [] if self._allow_random else [*rng.GLOBAL, *graph.generators().values()]
        states, contents = rng.states(watched), _shared_contents(graph)
        segment.set_flag(STARTED)
        try:
            samples = fetch(indices)
        finally:  # the user may have made an edit at this very moment, so the source's code must agree
            for path, content in _shared_contents(graph).items():
                if content != contents.get(path) and not code.writes.filled.isdisjoint(path.names()):
                    segment.set_flag(self_written(path))
            for node, name, _ in bindings.accept()[0]:
                if name in code.writes.assigned | code.writes.perhaps_assigned or name in code.library_stores():
                    segment.set_flag(self_rebound(Path(node.path, name)))
            segment.set_flag(FINISHED)
        if rng.same(states, rng.states(watched)):
            self._left -= 1
            return samples
        first = _encoded(samples[:_RELOADS])
        again = _encoded(fetch(indices))[:_RELOADS] if len(indices) <= _RELOADS else _encoded(fetch(indices[:_RELOADS]))
        if first != again:
            self._refused = self._draws = True
            raise _refusal(source)
        rewindable = _rewindable()
        rng.restore(rewindable, states[: len(rewindable)])
        self._draws = True
        self._reloads_left -= len(first)
        self._left = self._left if self._reloads_left > 0 else 0
        return samples


def _rewindable() -> tuple[Any, ...]:
    """A thread must not rewind the generators that the main thread is drawing from."""
    return rng.GLOBAL if threading.current_thread() is threading.main_thread() else ()


def _encoded(samples: list[Any]) -> list[bytes | None]:
    encoded: list[bytes | None] = []
    for sample in samples:
        try:
            encoded.append(codec.encode(sample))
        except Exception as error:  # it will be served uncached, so it may be as random as it likes
            pass_on_interruption(error)
            encoded.append(None)
    return encoded


def _shared_contents(graph: Graph) -> dict[Path, Any]:
    locator, contents = buffers.Locator(), {}
    for node in graph.nodes.values():
        path, value = node.path, node.value
        if node.kind is Kind.ARRAY:
            array = buffers.as_array(value)
            if locator.locate(array).place is Place.SHARED and array.nbytes <= _LARGEST_COUNTER:
                contents[path] = buffers.content_hash(array)
        elif hasattr(type(value), "_epochless_contents_"):
            contents[path] = value._epochless_contents_()
    return contents


class RandomSourceError(ValueError):
    """Caching the source would freeze its augmentation."""


def _refusal(source: Any) -> ValueError:
    name = type(source).__name__
    return RandomSourceError(
        f"{name} draws random numbers and gave two different samples for one index. Caching it would freeze "
        "its augmentation. Let it return the plain sample, and move the random part to after=, which runs on "
        f"every read:\n\n    cached({name}(...), after=augment)    # augment(sample) -> sample\n\n"
        "To keep one random draw of each sample on purpose, pass allow_random=True."
    )
