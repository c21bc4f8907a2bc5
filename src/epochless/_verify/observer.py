"""One verdict on each load. It may be stored if, from its start to the cut,

    it moved no generator, made none without a seed, seeded none for good, and read no clock       else RANDOM
    it left nothing that later loading code can read, and read nothing that such code changes      else STATE
    no read failed                                                                                 else FAILED
    a copy of the variables at the cut behaves as they do                                          else UNSTORABLE

Nothing is ever rewound or run again: a load that is refused has simply run as it does without the cache.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from epochless._calls import observation
from epochless._calls.observation import Observation
from epochless._files import recording, stamps
from epochless._files.kept import KeptFiles
from epochless._files.shared import SharedFiles
from epochless._files.stamps import Files
from epochless._plan.plan import Plan
from epochless._plan.reasons import Reason, Refusal
from epochless._store.backoff import WarnOnce
from epochless._verify import variables
from epochless._verify.holdings import Holdings
from epochless._verify.state import Change
from epochless._watch import kinds, tracker
from epochless._watch.kinds import Kind


class Observer:
    """Watches one process's loads of one source. Without a plan it follows only their files."""

    def __init__(
        self, source: Any, plan: Plan | None, kept: KeptFiles, shared: SharedFiles | None, label: str, warn: WarnOnce
    ) -> None:
        self.source, self.plan, self.kept = source, plan, kept
        self._shared, self.label, self.warn_once = shared, label, warn
        self.ignored: frozenset[str] = frozenset()
        self.lazy: set[str] = set()  # the attributes and variables that loads were seen to fill
        self._holdings: Holdings | None = None
        self.may_draw = plan is None  # the user's word that one result of each load will do
        self.under_way: set[Trial] = set()
        self._had_company = False  # other threads, when the latest began

    def follow(self, plan: Plan) -> None:
        """The source has been planned again, for the same entries."""
        if self.plan is None or (plan.used_by_head, plan.used_by_tail) != (
            self.plan.used_by_head,
            self.plan.used_by_tail,
        ):
            self._holdings = None
        self.plan = plan

    @property
    def holdings(self) -> Holdings:
        with tracker.lock:
            if self._holdings is None:
                holdings = Holdings(self.source, self.plan)
                self.kept.survey(holdings, self._shared, self.label, self.warn_once)
                self._holdings = holdings
            return self._holdings

    @contextlib.contextmanager
    def trial(self, is_a_check: bool = False, is_alone: bool = True) -> Iterator["Trial"]:
        """Around a load. A check ends at a failure, with `Unreachable`. Unless it `is_alone`, another draws too."""
        trial = Trial(self, is_a_check, is_alone)
        try:
            with observation.observing(trial.observation):
                yield trial
        finally:
            try:
                trial.end()
            finally:  # whatever has interrupted it
                self.under_way.discard(trial)
                self.kept.abandon(trial.observation.files)

    def begin(self) -> Refusal | None:
        """What has changed since the last load was changed by none, unless another is under way."""
        if self.under_way:
            refusal, has_stored = self.judge(self.holdings.watch.changes(), True)
            if has_stored:
                self.kept.note_stored()
        else:
            refusal, changes = None, self.holdings.watch.changes()
            if any(self._keeps(change) for change in changes):
                self.kept.suspect(self.holdings)
            if any(change.is_direct and _can_change(change.value) for change in changes):
                self._holdings = None
        self._had_company = threading.active_count() > 1
        return refusal

    def judge(self, changes: list[Change], in_the_head: bool) -> tuple[Refusal | None, bool]:
        """Also whether something has been stored for later loads."""
        holdings, plan, harmful = self.holdings, self.plan, None
        for change in changes:
            name, is_kept = change.name, self._keeps(change)
            if is_kept:
                self.lazy.add(name)
                is_new = kinds.is_handle(change.value) or (change.is_direct and _can_change(change.value))
                self._holdings = None if is_new else self._holdings
            if plan is None or name in self.ignored:
                continue
            if not in_the_head:
                is_harmful = name in plan.used_by_head and not is_kept
            else:
                is_read = holdings.is_used(name) or not change.is_users
                reaches_the_tail = name in plan.used_by_tail and not (is_kept and name in plan.filled_first)
                is_harmful = reaches_the_tail or (is_read and not (is_kept or change.is_a_fill or name in plan.scratch))
            harmful = harmful or (name if is_harmful else None)
        refusal = None if harmful is None else Refusal(Reason.STATE, f"its loads change `{harmful}` and read it", True)
        is_rebound = any(each.is_direct and each.name == harmful for each in changes)
        if is_rebound and harmful not in holdings.written | holdings.filled_names() and self._had_company:
            # If another thread has edited it, the next scan starts a new store, and there is nothing to warn of.
            refusal = Refusal(Reason.CHANGED, f"`{harmful}` has changed during a load", True)
        unjudged = (each.name for each in changes if plan is None or each.name in self.ignored)
        return refusal, any(map(self._keeps, changes)) or any(map(holdings.is_used, unjudged))

    def _keeps(self, change: Change) -> bool:
        if self.plan is not None and change.name in self.plan.scratch:
            return False
        is_a_memo = change.is_a_fill or (self.plan is not None and change.name in self.plan.memos)
        return is_a_memo and (not change.is_users or self.holdings.is_used(change.name))


class Trial:
    """One load, from `begin` to `end`."""

    def __init__(self, observer: Observer, is_a_check: bool, is_alone: bool) -> None:
        self._observer, self._is_alone, self._outer = observer, is_alone, observation.current()
        self.observation = Observation(recording.Recording(), observer.holdings.watch, is_a_check)
        self.observation.is_open = self.observation.files.is_open = False
        self.refusal: Refusal | None = None
        self.files, self.started, self.computed = Files(), 0.0, 0.0
        self._is_under_way, self._holdings = False, observer.holdings
        self._edited: list[tuple[Any, Change]] = []

    def begin(self) -> None:
        observer, load = self._observer, self.observation
        with tracker.lock:
            self.refusal = observer.begin()
            observer.under_way.add(self)
            self._holdings = observer.holdings
            observer.kept.start(load.files)
        load.held, load.is_open, load.files.is_open = self._holdings.watch, True, True
        self._tracers = self._holdings.tracers() if self._is_alone and observer.plan is not None else []
        self._traces = [trace() for trace in self._tracers]
        self._is_under_way, self.started, self.computed = True, time.perf_counter(), time.thread_time()

    def end(self, has_a_tail: bool = False) -> None:
        """At the cut, or wherever the load has ended without reaching it."""
        if not self._is_under_way:
            return
        self._is_under_way, observer, load = False, self._observer, self.observation
        load.end()
        has_drawn = [trace() for trace in self._tracers] != self._traces
        with tracker.lock:
            observer.under_way.discard(self)
            watch = self._holdings.watch
            changes = [each for table in load.stored_into if (each := watch.stored_into(table))]
            self._edited = [(each, change) for each in load.taken for change in each.changes()]
            changes += [*watch.changes(), *(change for _, change in self._edited)]
            refusal, has_stored = observer.judge(changes, True)
            is_known = observer.kept.finish(load.files, observer.holdings, has_stored)
            self.files = Files(list(map(stamps.settled, load.files.stamps())), observer.kept.link)
        refusal = self.refusal or refusal or self._refusal(has_drawn, has_a_tail)
        self.refusal = refusal or (None if is_known else Refusal(Reason.FULL))
        if self._outer is not None:
            self._outer.take_over(load, self.files, observer.may_draw)

    def entry_of(self, state: dict[str, Any]) -> Any:
        """Of the variables at a cut. Raises CannotKeep."""
        unedited = [each for each in self.observation.taken if all(each is not edited for edited, _ in self._edited)]
        return variables.pack(state, [self._holdings.watch, *unedited], self._observer.lazy | self._holdings.written)

    def judge_the_tail(self) -> None:
        with tracker.lock:
            refusal = self._observer.judge(self._observer.holdings.watch.changes(), False)[0]
        edited = (change.name for each in self.observation.taken for change in each.changes() if not change.is_a_fill)
        if refusal is None and (name := next(edited, None)) is not None:
            refusal = Refusal(Reason.STATE, f"its loads change `{name}` in place and read it", True)
        self.refusal = refusal or self.refusal

    def _refusal(self, has_drawn: bool, has_a_tail: bool) -> Refusal | None:
        load, plan = self.observation, self._observer.plan
        if load.has_failed:
            return Refusal(Reason.FAILED)
        if plan is None:
            return None
        if has_drawn or load.draw is not None:
            return Refusal(Reason.RANDOM, load.draw or "")
        moved = [load.position, *(name for name in self._holdings.watch.iterators if name in plan.used_by_head)]
        if name := next((each for each in moved if each and each not in self._observer.ignored), None):
            return Refusal(Reason.STATE, f"its loads go on reading `{name}` from where the last one stopped", True)
        if self._holdings.shared_with_the_tail and has_a_tail:
            name = self._holdings.shared_with_the_tail[0]
            return Refusal(Reason.STATE, f"it uses `{name}`, which has a position, on both sides of the cut", True)
        left = load.files.rewritten or (load.files.written if has_a_tail else ())
        if path := next(filter(os.path.exists, left), None):
            return Refusal(Reason.STATE, f"it writes {path}, which later loading code may read")
        if load.context is not None:
            return Refusal(Reason.UNSTORABLE, f"the cut lies inside a `with` of a {load.context}")
        return None


def _can_change(value: Any) -> bool:
    return kinds.kind_of(type(value)) is not Kind.ATOM
