"""The iterator behind both `for batch in loader` and `steps()`: it opens passes and delivers their batches."""

import contextlib
import os
import time
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from epochless._loader import diagnostics
from epochless._loader.config import LoaderConfig
from epochless._loader.execution import updates
from epochless._loader.execution.executor import Executor, Job, WorkerExit
from epochless._loader.execution.inline import InlineExecutor
from epochless._loader.execution.multiprocess import ProcessExecutor
from epochless._loader.execution.pool import leave_if_exiting
from epochless._loader.schedule.dispatch import MapDispatcher
from epochless._loader.schedule.plan import EpochPlan
from epochless._loader.schedule.state import LoaderState
from epochless._loader.seeding import derive_seed
from epochless._signals import is_interruption
from epochless._torch_compat import BaseIterator
from epochless._warnings import warn

_DONE: Any = object()


class LoaderIterator(BaseIterator):
    """Holds its loader only weakly, so that dropping either one ends the workers at once."""

    def __init__(self, loader: Any, state: LoaderState, keeps_workers: bool) -> None:
        self._loader, self._state, self._keeps_workers = weakref.ref(loader), state, keeps_workers
        self._config = LoaderConfig.of(loader)
        self._pid = os.getpid()
        self._executor: Executor | None = None
        self._executor_config = self._config
        self._lasting_seed: int | None = None  # of persistent workers, drawn once
        self._plan: EpochPlan | None = None
        self._ahead: EpochPlan | None = None
        self._may_look_ahead: bool | None = None
        self._opened_at: float | None = None
        self._looked = False  # for the pass in `_plan`
        self._finished = False
        self._interrupted = False
        self._out_of_sync: set[int] = set()  # workers whose jobs are void until they have caught up
        state.iterators.add(self)

    def serves(self, loader: Any) -> bool:
        """A copy of a loader, or a forked one, may have been handed this object."""
        return self._loader() is loader and self._pid == os.getpid()

    def __iter__(self) -> "LoaderIterator":
        return self

    def __len__(self) -> int:
        with self.measuring():
            return len(self._config.sampler)

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Around `len(sampler)`: a sampler that remembers its length has not been edited."""
        plan = self._plan
        due = plan is not None and not plan.active and not plan.chain.built_in and plan.sampler_unchanged()
        yield
        if due and plan is not None:
            plan.accept_sampler()

    def __next__(self) -> Any:
        return self.advance(False)

    def begin(self) -> None:
        """Open a pass for a `for` loop, and start prefetching."""
        self.drop()
        self._finished = False
        self._guarded(self._begin)

    def advance(self, endless: bool) -> Any:
        """The next batch. An interruption at any point loses nothing: the cursor moves in the last lines,
        which hold no call at which Python could run a signal handler."""
        state = self._state
        delivery = self._guarded(self._next, endless)
        if delivery is _DONE:
            raise StopIteration
        dispatcher, cursor, job = delivery
        batch, error = job.batch, job.error
        job.batch, job.error, job.pinned, job.delivered = None, None, None, True
        dispatcher.cursor = state.cursor = cursor
        if error is not None:
            try:
                raise error
            finally:
                del error  # no cycle through the traceback, which would keep the workers alive
        state.step += 1
        state.batches += 1
        return batch

    def sync(self) -> None:
        plan = self._plan
        if plan is not None and plan.active and self._pid == os.getpid():
            self._guarded(self._settle)

    def drop(self) -> None:
        """Abandon the pass. The workers stay."""
        self._drop_ahead()
        plan, self._plan = self._plan, None
        if plan is not None and not plan.committed:
            self._state.ahead, self._state.rng_before_open = None, {}
        if plan is not None and self._executor is not None and self._pid == os.getpid() and not self._interrupted:
            self._executor.cancel(plan.dispatcher.jobs)

    def close(self) -> None:
        """End the workers. If another batch is asked for, new ones carry on with the pass."""
        if isinstance(self._executor, InlineExecutor) and self._plan is not None:
            return  # there are none, and its stream could not simply be opened again
        self._drop_ahead()
        executor, self._executor = self._executor, None
        if executor is not None:
            self._out_of_sync, self._lasting_seed = set(range(executor.size)), None
            if self._pid == os.getpid():
                executor.close()

    def _guarded(self, action: Any, *arguments: Any) -> Any:
        state, started = self._state, time.perf_counter()
        state.first_asked = state.first_asked or started
        if self._pid != os.getpid():
            raise RuntimeError(
                "A DataLoader's iterator cannot be used across a fork. Call iter(loader) in this process."
            )
        try:
            if self._plan is not None:
                self._plan.dispatcher.drop_delivered()
            if self._interrupted:
                self._recover()
            self._interrupted = True
            if state.resumed_rng:
                state.settle_continuation()
                with state.continued():
                    result = action(*arguments)
            else:
                result = action(*arguments)
            self._interrupted = False
        except BaseException as error:
            leave_if_exiting()
            self._interrupted = is_interruption(error) or isinstance(error, OSError | MemoryError)
            if (
                self._plan is not None
                and isinstance(self._plan.dispatcher, MapDispatcher)
                and not is_interruption(error)
            ):
                self._plan.dispatcher.drawing = False  # the sampler raised it, and would again
            if self._executor is not None:
                self._out_of_sync |= self._executor.missing()
            raise
        finally:
            state.last_delivered = time.perf_counter()
            state.waited += state.last_delivered - started
        return result

    def _recover(self) -> None:
        executor, plan = self._executor, self._plan
        if executor is not None and executor.recover():
            self._out_of_sync = set(range(executor.size))
            self._drop_ahead()
        if plan is not None and isinstance(plan.dispatcher, MapDispatcher) and plan.dispatcher.drawing:
            plan.redraw()

    def _begin(self) -> None:
        plan = self._open(endless=False)
        executor = self._executor
        assert executor is not None
        if isinstance(plan.dispatcher, MapDispatcher):
            plan.dispatcher.draw(executor.prefetch_per_worker * executor.size)
        if not executor.prefetch_per_worker:
            plan.dispatcher.fill(executor, 0)  # opens a stream, as torch does here
        # If looks are costly, the one that the first batch needs anyway must do.
        elif not (self._state.looks.costly and plan.chain.built_in):
            self._sync_workers(plan)
            plan.dispatcher.fill(executor, executor.prefetch_per_worker)
        plan.remember_sampler()
        plan.record_for_checkpoint()

    def _open(self, endless: bool) -> EpochPlan:
        config = self._read_config()
        config.check()
        self._end_of_pass()
        if self._executor is not None and not config.same_workers(self._executor_config):
            self.close()
        updates.before_drawing(config)
        plan = self._plan = self._new_plan(endless)
        self._looked, self._may_look_ahead, self._opened_at = False, None, time.perf_counter()
        if plan.saved is None:
            self._state.abandon_pass()
        self._ensure_executor(plan)
        return plan

    def _new_plan(self, endless: bool) -> EpochPlan:
        config, state = self._config, self._state
        persistent, _ = state.draws_as(config)
        if self._lasting_seed is None and state.resumed_persistent and state.cursor is not None:
            self._lasting_seed = derive_seed(state.cursor.opening.base_seed, state.step, config.rank)
        plan = EpochPlan(config, state, endless, self._lasting_seed if persistent else None)
        self._lasting_seed = plan.dispatcher.cursor.opening.base_seed
        return plan

    def _ensure_executor(self, plan: EpochPlan) -> Executor:
        if self._executor is None:
            config = self._executor_config = plan.config
            seed = plan.worker_seed()
            self._executor = (
                ProcessExecutor(config, seed, self._state) if config.workers else InlineExecutor(config, seed)
            )
        return self._executor

    def _read_config(self) -> LoaderConfig:
        if (loader := self._loader()) is not None:
            self._config = LoaderConfig.of(loader)
        return self._config

    def _sync_workers(self, plan: EpochPlan) -> bool:
        executor = self._ensure_executor(plan)
        everyone = set(range(executor.size))
        known = (self._out_of_sync | executor.missing()) & everyone
        self._out_of_sync = everyone  # if this fails, no job can be trusted
        keep_seed = plan.config.seed is not None or plan.dispatcher.replays
        edited = executor.sync_workers(self._read_config(), not self._looked, keep_seed)
        self._looked = True
        if void := everyone if edited else known:
            self._drop_ahead()
            plan.dispatcher.redo(executor, void)
        self._out_of_sync = set()
        return edited

    def _settle(self) -> None:
        plan = self._plan
        assert plan is not None
        if not plan.fully_delivered:
            plan.check_length()
            self._sync_workers(plan)
            assert self._executor is not None
            plan.dispatcher.fill(self._executor, self._executor.prefetch_per_worker)

    def _activate(self, endless: bool) -> EpochPlan:
        """The pass that the next batch belongs to, made from things as they are now."""
        plan = self._plan
        if plan is None and self._ahead is not None and self._read_config().same_workers(self._executor_config):
            self._end_of_pass()
            plan, self._ahead = self._ahead, None
            self._plan, self._looked, self._may_look_ahead, self._opened_at = plan, False, None, time.perf_counter()
        if plan is not None and not plan.is_still_valid(self._sync_workers(plan)):
            plan.rewind()
            self.drop()
            plan = None
        if plan is None:
            self._drop_ahead()
            plan = self._open(endless)
            self._sync_workers(plan)
        assert self._executor is not None
        plan.dispatcher.cursor.opening.worker_seed = self._executor.seed
        plan.count_batches()
        plan.active = True
        return plan

    def _next(self, endless: bool) -> Any:
        if endless and self._plan is not None and not self._plan.endless:
            self.drop()
        elif self._finished and not endless:
            return _DONE
        while True:
            plan = self._plan
            if plan is None or not plan.active:
                plan = self._activate(endless)
            job = self._await_job(plan)
            if job is None:
                if self._finish(plan, endless):
                    return _DONE
            elif job.ended:
                plan.dispatcher.cursor, job.delivered = plan.dispatcher.after(job), True
                plan.dispatcher.drop_delivered()
            else:
                return self._prepare(plan, job)

    def _await_job(self, plan: EpochPlan) -> Job | None:
        """None if the pass is over."""
        timeout = plan.config.timeout
        deadline = time.monotonic() + timeout if timeout else None
        eager = isinstance(self._executor, ProcessExecutor) and (
            self._executor.pins or (plan.endless and plan.config.stream)
        )
        while True:
            if self._out_of_sync and not plan.dispatcher.over:
                plan.check_length()
                self._sync_workers(plan)
            executor, dispatcher = self._executor, plan.dispatcher
            if dispatcher.over:
                return None
            assert executor is not None
            if not eager and (job := dispatcher.ready()) is not None:
                return job
            dispatcher.fill(executor, executor.prefetch_per_worker or 1)
            if dispatcher.over:
                return None
            if not plan.committed:
                plan.record_for_checkpoint()
            self._look_ahead(plan, executor)
            # Results that are pinned, or that tell of a stream's end, are worth taking in before their turn.
            wait = 0.0 if dispatcher.ready() is not None else None if deadline is None else deadline - time.monotonic()
            exits, eager = executor.poll(wait), False
            if exits:
                self._replace(plan, exits)
            if exits is not None and timeout:
                deadline = time.monotonic() + timeout
            elif exits is None and dispatcher.ready() is None:
                assert isinstance(executor, ProcessExecutor)
                stuck = [job.worker for job in dispatcher.jobs if not job.done]
                raise RuntimeError(f"DataLoader timed out after {timeout} seconds. {executor.stacks(stuck)}")

    def _prepare(self, plan: EpochPlan, job: Job) -> tuple[Any, ...]:
        executor, dispatcher = self._executor, plan.dispatcher
        assert executor is not None
        if isinstance(executor, ProcessExecutor):
            executor.give_warnings()
        if job.pinned is not None:
            job.error = job.pinned.exception()
            job.batch = None if job.error else job.pinned.result()
        reported = plan.config.reported_length
        if reported is not None and dispatcher.cursor.position >= reported:
            warnings.warn(diagnostics.longer_than_reported(plan.config, dispatcher.cursor.position + 1), stacklevel=5)
        if not plan.committed:
            plan.commit()
        if executor.prefetch_per_worker:
            dispatcher.fill(executor, executor.prefetch_per_worker, leaving=job)
            self._look_ahead(plan, executor, leaving=1)
        return dispatcher, dispatcher.after(job), job

    def _look_ahead(self, plan: EpochPlan, executor: Executor, leaving: int = 0) -> None:
        if not (plan.endless and executor.prefetch_per_worker and plan.committed and plan.dispatcher.all_handed_out):
            return
        if self._ahead is None:
            if self._may_look_ahead is None:
                self._may_look_ahead = plan.may_look_ahead()
            if (
                not self._may_look_ahead
                or len(plan.dispatcher.jobs) - leaving >= executor.prefetch_per_worker * executor.size
            ):
                return
        try:
            ahead = self._ahead = self._ahead or self._new_plan(endless=True)
            ahead.dispatcher.fill(executor, executor.prefetch_per_worker, elsewhere=len(plan.dispatcher.jobs) - leaving)
            ahead.remember_sampler()
            ahead.record_for_checkpoint()
        except BaseException as error:
            self._may_look_ahead = False
            self._drop_ahead()
            if is_interruption(error):  # any other is the next pass's to raise
                raise

    def _drop_ahead(self) -> None:
        ahead, self._ahead = self._ahead, None
        if ahead is not None:
            self._state.ahead = None
            ahead.rewind()
            if self._executor is not None and self._pid == os.getpid():
                self._executor.cancel(ahead.dispatcher.jobs)

    def _replace(self, plan: EpochPlan, exits: list[WorkerExit]) -> None:
        self._out_of_sync |= {exit_.worker for exit_ in exits}
        deaths = [exit_ for exit_ in exits if exit_.cause is not None]
        plan.restarts += len(deaths)
        if deaths and plan.restarts > plan.config.max_restarts:
            self.close()
            raise RuntimeError(diagnostics.too_many_deaths(deaths[-1], plan.config))
        self._state.restarts += len(deaths)
        for exit_ in deaths:
            warn(diagnostics.replaced(exit_, plan.restarts, plan.config))

    def _finish(self, plan: EpochPlan, endless: bool) -> bool:
        """True if the iteration ends with this pass."""
        state, empty = self._state, not plan.committed
        if empty and plan.saved is not None:
            plan.commit()
        elif empty:
            state.ahead, state.rng_before_open = None, {}
        if plan.committed and state.cursor is not None and state.cursor.opening is plan.dispatcher.cursor.opening:
            state.cursor = plan.dispatcher.cursor._replace(finished=True)
        self._plan = None
        if empty and plan.saved is not None and (endless or not plan.explicitly_resumed):
            if not (endless or self._keeps_workers):
                self.close()
            return False
        if endless and empty:
            raise ValueError(diagnostics.empty_pass(plan.config, state.cursor is not None))
        if endless:
            return False
        self._finished = True
        if not self._keeps_workers:
            self.close()
        self._end_of_pass()
        return True

    def _end_of_pass(self) -> None:
        opened, self._opened_at = self._opened_at, None
        if opened is not None:
            self._state.looks.end_pass(time.perf_counter() - opened)
