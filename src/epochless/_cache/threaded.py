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

from epochless import _codec as codec
from epochless._cache import diagnostics
from epochless._cache.thread_pool import ThreadPool
from epochless._cache.tiered import TieredCache, Unstored
from epochless._files import recording as files
from epochless._plan.plan import Plan
from epochless._system import rng
from epochless._verify import thread_safety
from epochless._verify.holdings import Holdings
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

    def wave(
        self, source: Any, plan: Plan, indices: Sequence[Any], load: Callable[[Any], Any]
    ) -> dict[int, tuple[Any, files.Opened]]:
        """By position, the values that may be used, each with the files that it was made from."""
        holdings = self._holdings
        if (holdings is None or holdings.have_changed()) and (holdings := self._inspect(source, plan)) is None:
            return {}
        generators, records = [*rng.GLOBAL, *holdings.generators], files.is_recording()
        before, refusals = _mark_as_threads_see(generators), list[str]()

        def load_one(index: Any) -> tuple[Any, files.Opened]:
            opened: files.Opened = {}
            with files.recording(opened) if records else contextlib.nullcontext():
                try:
                    value = load(index)
                except (ValueError, RuntimeError) as error:
                    if _NEEDS_MAIN_THREAD.search(str(error)):
                        refusals.append(str(error).rstrip("."))
                    raise
                if not isinstance(value, Unstored):  # this reads lazy images, and the next load may reuse the memory
                    value = codec.decode(codec.encode(value))
            return value, opened

        results = self._pool.map(load_one, indices)
        if _mark_as_threads_see(generators) != before:
            is_alone = threading.current_thread() is threading.main_thread() and not rng.thread.stand_ins
            if is_alone:
                rng.rewind(generators, before)
            who = "its loads" if is_alone else "its loads, or other threads meanwhile,"
            self.give_up(source, f"{who} draw random numbers, or seed a generator")
            return {}
        if refusals:
            self.give_up(source, f"its loads fail outside the main thread ({refusals[0]})")
            return {}
        has_stored = holdings.have_changed()
        if has_stored and self._inspect(source, plan) is None:
            return {}
        if records and (has_stored or holdings.fills):  # any load may have read a file for the others
            everything = {path: stamp for _, opened in results.values() for path, stamp in opened.items()}
            results = {position: (value, everything) for position, (value, _) in results.items()}
        return {position: result for position, result in results.items() if not isinstance(result[0], Unstored)}

    def give_up(self, source: Any, why: str) -> None:
        self._tiered.warn_once(_SERIAL, diagnostics.no_threads(source, why))

    def _inspect(self, source: Any, plan: Plan) -> Holdings | None:
        holdings = Holdings(source, plan)
        if (why := thread_safety.hazard(holdings)) is not None:
            self.give_up(source, why)
        self._holdings = None if why else holdings
        return self._holdings


def _mark_as_threads_see(generators: list[Any]) -> list[Any]:
    """The pool's threads have the real ones, also while `seed=` gives this thread stand-ins."""
    stand_ins = rng.thread.stand_ins
    try:
        rng.thread.stand_ins = {}
        return rng.mark(generators)
    finally:
        rng.thread.stand_ins = stand_ins
