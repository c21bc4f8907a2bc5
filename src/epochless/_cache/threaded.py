"""`threads=`: loading many misses at once.

Loads run in *waves*. The reading thread waits for the whole wave and does nothing meanwhile, so a generator that has
moved was moved by a load, and no transform's draws are disturbed. A wave that drew, or that showed a hazard, is thrown
away, and so is a load that failed: those are made again one by one, as without threads.
"""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from epochless._cache import diagnostics
from epochless._cache.origin import PLAIN, Loaded
from epochless._cache.thread_pool import ThreadPool
from epochless._cache.tiered import TieredCache
from epochless._calls.turns import Turn, Turns
from epochless._plan.plan import Plan
from epochless._system import rng
from epochless._verify import thread_safety
from epochless._verify.holdings import Holdings
from epochless._verify.observer import Observer
from epochless._verify.scratch import Scratch

_SERIAL = "no threads"
_NEEDS_MAIN_THREAD = re.compile("main thread|no current event loop")  # as `signal` and `asyncio` say it
_PROBES = 3  # loads that are made alone, to see whether they all write to one place


class ThreadedLoads:
    """One process's threads for one store."""

    def __init__(self, tiered: TieredCache, count: int) -> None:
        self._tiered, self._pool = tiered, ThreadPool(count)
        self._probes, self._scratch = 0, Scratch()
        self._holdings: Holdings | None = None
        self._guarded: dict[int, Any] = {}
        self._turns = Turns()

    @property
    def are_ready(self) -> bool:
        return self._probes >= _PROBES and not self.have_given_up

    @property
    def have_given_up(self) -> bool:
        return self._tiered.segment.has_flag(f"warned {_SERIAL}")

    def close(self) -> None:
        self._pool.close()

    @contextlib.contextmanager
    def probing(self, source: Any, plan: Plan) -> Iterator[None]:
        """Around a load that is made alone."""
        if self._probes >= _PROBES:
            yield
            return
        with self._scratch.watching(source, plan):
            yield
        if self._scratch.found is not None:
            self.give_up(source, f"its loads all write to {self._scratch.found}")
        self._probes += 1

    def wave(self, observer: Observer, indices: Sequence[Any], load: Callable[[Any], Loaded]) -> dict[int, Loaded]:
        """By position, those that need not be made again."""
        source = observer.source
        if not self._are_safe(observer):
            return {}
        generators, refusals = [*rng.GLOBAL, *observer.holdings.generators], list[str]()
        before = _mark_as_threads_see(generators)

        def load_one(index: Any) -> Loaded:
            try:
                with Turn(self._guarded, self._turns).loading() if self._guarded else contextlib.nullcontext():
                    return load(index)
            except (ValueError, RuntimeError) as error:
                if _NEEDS_MAIN_THREAD.search(str(error)):
                    refusals.append(str(error).rstrip("."))
                raise

        results = self._pool.map(load_one, indices)
        if _mark_as_threads_see(generators) != before:
            is_alone = threading.current_thread() is threading.main_thread() and not rng.thread.stand_ins
            if is_alone:
                rng.rewind(generators, before)
            who = "its loads" if is_alone else "its loads, or other threads meanwhile,"
            self.give_up(source, f"{who} draw random numbers, or seed a generator")
            return {}
        if self._turns.were_stuck:
            self.give_up(source, "its loads wait for each other at an object that hides its state")
        if refusals:
            self.give_up(source, f"its loads fail outside the main thread ({refusals[0]})")
            return {}
        if not self._are_safe(observer):
            return {}
        for loaded in results.values():  # any load may have kept a file for the others
            loaded.files = loaded.files._replace(shared=observer.kept.link)
        return {
            position: each for position, each in results.items() if each.data is not None or each.value is not PLAIN
        }

    def give_up(self, source: Any, why: str) -> None:
        self._tiered.warn_once(_SERIAL, diagnostics.no_threads(source, why))

    def _are_safe(self, observer: Observer) -> bool:
        if (holdings := observer.holdings) is not self._holdings:
            if (why := thread_safety.hazard(holdings)) is not None:
                self.give_up(observer.source, why)
                return False
            self._holdings, self._guarded = holdings, thread_safety.guarded(holdings)
        return True


def _mark_as_threads_see(generators: list[Any]) -> list[Any]:
    """The pool's threads have the real ones, also while `seed=` gives this thread stand-ins."""
    stand_ins = rng.thread.stand_ins
    try:
        rng.thread.stand_ins = {}
        return rng.mark(generators)
    finally:
        rng.thread.stand_ins = stand_ins
