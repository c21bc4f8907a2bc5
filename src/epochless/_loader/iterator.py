"""The iterator behind both `for batch in loader` and `steps()`: it opens passes and delivers their batches."""

import contextlib
import copy
import itertools
import math
import os
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from epochless._loader import diagnostics, traps
from epochless._loader.config import LoaderConfig
from epochless._loader.edits import Edits
from epochless._loader.errors.tolerance import Tolerance
from epochless._loader.execution.executor import Executor, Job, WorkerExit
from epochless._loader.execution.inline import InlineExecutor
from epochless._loader.execution.multiprocess import ProcessExecutor
from epochless._loader.execution.pool import CannotStart, leave_if_exiting
from epochless._loader.randomness.across_ranks import Twins
from epochless._loader.schedule.cursor import Cursor
from epochless._loader.schedule.dispatch import Dispatcher, MapDispatcher
from epochless._loader.schedule.plan import EpochPlan, Phase, open_pass, what_is_given_up
from epochless._loader.schedule.remainder import steps_in_a_pass
from epochless._loader.schedule.state import LoaderState
from epochless._loader.seeding import derive_seed
from epochless._loader.speed import auto
from epochless._system import rng
from epochless._system.signals import is_interruption
from epochless._system.torch_compat import BaseIterator, is_profiling
from epochless._system.warnings import warn
from epochless._watch import tracker
from epochless._watch.paths import Roots
from epochless._watch.walk import Graph

if TYPE_CHECKING:
    from epochless._loader.dataloader import DataLoader

_T = TypeVar("_T")
_PROFILED = "enumerate(DataLoader)#LoaderIterator.__next__"  # the form that tools which read torch's traces look for
_Delivery = tuple[Dispatcher, Cursor, Job]  # the cursor is where the pass stands once the job is handed over


class Runtime:
    """What a loader's iterators share in one process. A pickle or a copy of the loader gets a new one."""

    def __init__(self, state: LoaderState) -> None:
        self.state, self.edits = state, Edits()
        self.iterators: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()
        self.warned: set[str] = set()  # by workers
        self.twins, self.tolerance, self.tuner = Twins(), Tolerance(), auto.Tuner()
        self.latest: Callable[[], LoaderIterator | None] = lambda: None  # the one that last opened a pass


def generators_in_use(config: LoaderConfig) -> list[Any]:
    """Those that loading in this process may move."""
    roots = Roots(dataset=config.dataset, collate_fn=config.collate_fn)
    return [*rng.GLOBAL, *(() if config.workers else Graph(roots, config.unwatched).generators().values())]


def new_executor(config: LoaderConfig, seed: int) -> Executor:
    return ProcessExecutor(config, seed) if config.workers else InlineExecutor(config, seed)


class LoaderIterator(BaseIterator):
    """Runs passes on an executor. It holds its loader only weakly, so that dropping either one ends the workers."""

    def __init__(self, loader: "DataLoader[Any]", runtime: Runtime, keeps_workers: bool) -> None:
        self._loader, self._keeps_workers = weakref.ref(loader), keeps_workers
        self._runtime, self._state = runtime, runtime.state
        self._config = self._executor_config = LoaderConfig.of(loader)
        self._pid = os.getpid()
        self._executor: Executor | None = None
        self.lasting_seed: int | None = None  # of persistent workers, drawn once
        self._out_of_sync: set[int] = set()  # workers whose jobs are void until they have the dataset as it is
        self._plan: EpochPlan | None = None
        self._ahead: EpochPlan | None = None  # the pass after it, which `steps()` prefetches
        self._may_look_ahead: bool | None = None
        self._opened_at: float | None = None
        self._scanned: set[int] = set()  # the caches that are up to date for the pass
        self.runs_by_steps = False  # its latest pass did
        self._loop_has_ended = False
        self._interrupted = False
        runtime.iterators.add(self)

    def serves(self, loader: object) -> bool:
        """A copy of a loader, or a forked one, may have been handed this object."""
        return self._loader() is loader and self._pid == os.getpid()

    def __iter__(self) -> "LoaderIterator":
        return self

    def __len__(self) -> int:
        with self.measuring():
            return steps_in_a_pass(self._config, len(self._config.sampler))

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Around `len(sampler)`: a sampler that remembers its length has not been edited."""
        plan = self._plan
        at_rest = plan is not None and plan.phase is Phase.PLANNED and plan.sampler_is_at_rest()
        yield
        if at_rest and plan is not None:
            plan.accept_sampler()

    def __next__(self) -> Any:
        return self.advance(False)

    def begin(self) -> None:
        """Plan a pass for a `for` loop."""
        self.drop()
        self._loop_has_ended = self._state.pass_over_ended_epoch()
        if not self._loop_has_ended:
            self._guarded(self._begin)

    def advance(self, endless: bool) -> Any:
        """The next batch. An interruption at any point loses nothing: the cursor moves in the last lines,
        which hold no call at which Python could run a signal handler."""
        delivery = self._guarded(self._profiled_next if is_profiling() else self._next, endless)
        if delivery is None:
            raise StopIteration
        dispatcher, cursor, job = delivery
        batch, error, state = job.batch, job.error, self._state
        job.batch, job.error, job.pinned, job.failed, job.delivered = None, None, None, (), True
        dispatcher.cursor = state.position.cursor = cursor
        if error is not None:
            try:
                raise error
            finally:
                del error  # no cycle through the traceback, which would keep the workers alive
        state.position.step += 1
        state.statistics.batches += 1
        return batch

    def peek(self) -> list[Any]:
        """A copy of the next batch of the pass that is open, in a list. An empty one if there is no such batch."""
        return [] if self._plan is None else self._guarded(self._peek, self._plan)

    def sync(self) -> None:
        plan = self._plan
        if plan is not None and plan.phase is not Phase.PLANNED and self._pid == os.getpid():
            self._guarded(self._sync_in_mid_pass, plan)

    def drop(self) -> None:
        """Abandon the pass. The workers stay."""
        self._drop_ahead()
        plan, self._plan = self._plan, None
        if plan is not None and plan.phase is not Phase.DELIVERING:
            self._state.position.expect(None)
        if plan is not None and self._executor is not None and self._pid == os.getpid() and not self._interrupted:
            self._executor.cancel(plan.dispatcher.jobs)

    def _shutdown_workers(self) -> None:
        """Scripts call torch's method of this name, though it is private."""
        self.close()

    def close(self) -> None:
        """End the workers. If another batch is asked for, new ones carry on with the pass."""
        if self._executor is not None and self._executor.is_inline and self._plan is not None:
            return  # there are none, and its stream could not simply be opened again
        self._drop_ahead()
        executor, self._executor = self._executor, None
        if executor is not None:
            self._out_of_sync, self.lasting_seed = set(range(executor.size)), None
            if self._pid == os.getpid():
                executor.close()

    def _guarded(self, action: Callable[..., _T], *arguments: Any) -> _T:
        """Every way in: times the call, and repairs what an earlier one left when it was interrupted."""
        if self._pid != os.getpid():
            raise RuntimeError(
                "A DataLoader's iterator cannot be used across a fork. Call iter(loader) in this process."
            )
        state, scope = self._state, tracker.current
        started, outer = time.perf_counter(), scope.scanned
        try:
            scope.scanned = self._scanned
            if self._plan is not None:
                self._plan.dispatcher.drop_delivered()
            if self._interrupted:
                self._recover()
            self._interrupted = True
            if state.resume.rng:
                with state.resume.saved_generators():
                    result = action(*arguments)
            else:
                result = action(*arguments)
            state.statistics.stop_waiting(started)
            self._interrupted = False
        except BaseException as error:
            leave_if_exiting()
            self._interrupted = is_interruption(error) or isinstance(error, OSError | MemoryError)
            if self._plan is not None:
                self._plan.after_error(is_interruption(error))
            if self._executor is not None:
                self._out_of_sync |= self._executor.missing()
            state.statistics.stop_waiting(started)
            raise
        finally:
            scope.scanned = outer
        return result

    def _recover(self) -> None:
        if self._executor is not None and self._executor.recover():
            self._out_of_sync = set(range(self._executor.size))
            self._drop_ahead()
        if self._plan is not None:
            self._plan.recover()

    # PLANNED

    def _begin(self) -> None:
        """The workers wait for the first batch to be asked for, so that one scan sees all edits made until then."""
        self._tune_between_passes()
        plan = self._open(endless=False)
        executor = self._ensure_executor(plan)
        plan.draw_first(executor.prefetch_per_worker * executor.size)
        if executor.is_inline:
            plan.dispatcher.fill(executor, 0)  # opens a stream, as torch does here
        plan.remember_sampler()
        plan.record_for_checkpoint()

    def _open(self, endless: bool) -> EpochPlan:
        config = self._read_config()
        config.check()
        if endless:
            self._state.pass_over_ended_epoch()
        if (given_up := what_is_given_up(config, self._state)) is not None:
            warn(given_up)
        self._end_of_pass()
        if self._executor is not None and not config.same_workers(self._executor_config):
            lasting = self.lasting_seed
            self.close()
            if lasting is not None and type(config.workers) is auto.Auto:  # a draw would depend on this rank's timing
                self.lasting_seed = derive_seed(lasting, self._state.position.step)
        config.suspects.try_all_again()
        self._scanned.clear()
        plan = self._take_up(self._new_plan(endless))
        if plan.saved is None:
            self._state.position.finish()
        self._ensure_executor(plan)
        return plan

    def _take_up(self, plan: EpochPlan) -> EpochPlan:
        self._plan, self._may_look_ahead, self._opened_at = plan, None, time.perf_counter()
        self._runtime.latest, self.runs_by_steps = weakref.ref(self), plan.endless
        return plan

    def _new_plan(self, endless: bool) -> EpochPlan:
        config, position, resume = self._config, self._state.position, self._state.resume
        persistent, _ = resume.draws_as(config)
        if self.lasting_seed is None and resume.saved_with and persistent and position.cursor is not None:
            self.lasting_seed = derive_seed(position.cursor.opening.base_seed, position.step, config.rank)
        plan = open_pass(config, self._state, endless, self.lasting_seed if persistent else None)
        self.lasting_seed = plan.dispatcher.cursor.opening.base_seed
        return plan

    def _ensure_executor(self, plan: EpochPlan) -> Executor:
        if self._executor is None:
            self._executor_config = plan.config
            self._executor = new_executor(plan.config, plan.worker_seed())
        return self._executor

    def _read_config(self) -> LoaderConfig:
        if (loader := self._loader()) is not None:
            self._config = LoaderConfig.of(loader)
        return self._config

    def _tune_between_passes(self) -> None:
        if (loader := self._loader()) is not None and auto.is_asked_for(loader.num_workers):
            self._runtime.tuner.between_epochs(loader, self._state.statistics)

    # PLANNED to STARTED

    def _start(self, endless: bool) -> EpochPlan:
        """With fewer workers, if the system does not allow as many as are asked for."""
        while True:
            try:
                return self._start_as_configured(endless)
            except CannotStart as error:
                config, count, cause = self._config, error.affordable, error.cause
                if not count and config.worker_init_fn is not None:  # samples may depend on it
                    raise
            if self._plan is not None:
                self._plan.rewind()
            self.drop()
            self.close()
            self._config = replace(config, workers=count, timeout=config.timeout if count else 0)
            if (loader := self._loader()) is not None:
                loader.num_workers, loader.timeout = count, self._config.timeout
            warn(diagnostics.fewer_workers(config.workers, count, cause))

    def _start_as_configured(self, endless: bool) -> EpochPlan:
        """The pass that the next batch belongs to, made from things as they are now."""
        plan = self._plan
        if plan is None:
            self._tune_between_passes()
        if plan is None and self._ahead is not None and self._read_config().same_workers(self._executor_config):
            self._end_of_pass()
            plan, self._ahead = self._take_up(self._ahead), None
        if plan is not None and (
            not plan.is_still_valid() or (self._sync_workers(plan) and plan.order_depends_on_edits())
        ):
            plan.rewind()
            self.drop()
            plan = None
        if plan is None:
            self._drop_ahead()
            plan = self._open(endless)
            self._sync_workers(plan)
        plan.start(self._ensure_executor(plan).seed)
        return plan

    def _sync_workers(self, plan: EpochPlan) -> bool:
        """Scan, and redo the jobs of the workers that were not up to date. True if there was an edit."""
        executor = self._ensure_executor(plan)
        everyone = set(range(executor.size))
        known = (self._out_of_sync | executor.missing()) & everyone
        self._out_of_sync = everyone  # if this fails, no job can be trusted
        self._scanned.clear()
        keep_seed = plan.config.seed is not None or plan.dispatcher.replays
        changes = self._runtime.edits.sync(executor, self._read_config(), plan.phase is Phase.PLANNED, keep_seed)
        self._state.statistics.count(updates=bool(changes.paths()))
        if changes:
            plan.dispatcher.notice_edits()
            if plan.phase is Phase.PLANNED:
                plan.config.suspects.try_all_again()
        if void := everyone if changes else known:
            self._drop_ahead()
            plan.dispatcher.redo(executor, void)
        self._out_of_sync = set()
        return bool(changes)

    def _sync_in_mid_pass(self, plan: EpochPlan) -> None:
        if not plan.fully_delivered:
            plan.check_length()
            if plan.dispatcher.jobs and self._ensure_executor(plan).is_inline:
                self._out_of_sync = {0}  # peek() has made the next batch
            self._sync_workers(plan)
            executor = self._ensure_executor(plan)
            plan.dispatcher.fill(executor, executor.prefetch_per_worker)

    # STARTED and DELIVERING

    def _profiled_next(self, endless: bool) -> _Delivery | None:
        with torch.autograd.profiler.record_function(_PROFILED):
            return self._next(endless)

    def _next(self, endless: bool) -> _Delivery | None:
        if endless and self._plan is not None and not self._plan.endless:
            self.drop()
        elif self._loop_has_ended and not endless:
            return None
        while True:
            plan = self._plan
            if plan is None or plan.phase is Phase.PLANNED:
                plan = self._start(endless)
            elif type(plan.config.workers) is auto.Auto and time.perf_counter() >= self._runtime.tuner.due:
                self._tune_within_pass(plan)
            if (job := self._await_batch(plan)) is not None:
                return self._prepare(plan, job)
            if self._finish(plan, endless):
                return None

    def _tune_within_pass(self, plan: EpochPlan) -> None:
        loader, executor, tuner = self._loader(), self._executor, self._runtime.tuner
        if loader is None or executor is None or self._out_of_sync or type(loader.num_workers) is not auto.Auto:
            return
        count = tuner.within_epoch(loader, LoaderConfig.of(loader), self._state.statistics, executor)
        if count > executor.size:
            try:
                executor.grow(count)
            except CannotStart:
                tuner.cannot_grow(loader, executor.size)
                self._out_of_sync = executor.missing()
            self._executor_config = replace(self._executor_config, workers=loader.num_workers)

    def _peek(self, plan: EpochPlan) -> list[Any]:
        if plan.phase is Phase.PLANNED:
            plan = self._start(plan.endless)
        dispatcher, executor = plan.dispatcher, self._ensure_executor(plan)
        # Without workers a map-style batch is made again when its turn comes, from the same random states.
        again = executor.is_inline and not plan.config.stream
        if again:
            plan.draw_first(1)
        with rng.preserved(generators_in_use(plan.config) if again and plan.config.seed is None else ()):
            job = self._await_batch(plan)
        if job is None:
            return []
        if again:
            dispatcher.redo(executor, {0})
        if job.error is not None:
            raise job.error
        batch = job.batch if job.pinned is None else job.pinned.result()
        return [batch if again else copy.deepcopy(batch)]

    def _await_batch(self, plan: EpochPlan) -> Job | None:
        """The next job that has a batch or an error. None if the pass is over."""
        while (job := self._await_job(plan)) is not None:
            dispatcher, tolerance = plan.dispatcher, self._runtime.tolerance
            if job.load.tolerant:
                assert isinstance(dispatcher, MapDispatcher) and self._executor is not None
                self._count_deaths(plan, tolerance.suspects.acquit(plan.config, job))
                if not tolerance.settle(dispatcher, self._executor, job):
                    continue
                tolerance.suspects.end_step()
            if not job.ended:
                break
            dispatcher.cursor, job.delivered = dispatcher.after(job), True
            dispatcher.drop_delivered()
        return job

    def _await_job(self, plan: EpochPlan) -> Job | None:
        """None if the pass is over."""
        executor = self._executor
        # Results that are pinned, or that tell of a stream's end, are worth taking in before their turn.
        eager = executor and not executor.is_inline and (executor.pins or (plan.endless and plan.config.stream))
        while True:
            if self._out_of_sync and not plan.dispatcher.over:
                plan.check_length()
                self._sync_workers(plan)
            executor, dispatcher = self._executor, plan.dispatcher
            if dispatcher.over:
                return None
            assert executor is not None
            if not eager and (job := dispatcher.ready()) is not None:
                if plan.config.stream or not job.is_outdated:
                    return job
                self._out_of_sync.add(job.worker)
                continue
            dispatcher.fill(executor, executor.prefetch_per_worker or 1)
            if dispatcher.over:
                return None
            if plan.phase is Phase.STARTED:
                plan.record_for_checkpoint()
            self._look_ahead(plan, executor)
            exits, eager = executor.poll(0.0) if dispatcher.ready() is not None else self._wait(plan, executor), False
            if exits:
                self._replace(plan, exits)
            elif exits is None and dispatcher.ready() is None:
                self._time_out(plan, executor)

    def _wait(self, plan: EpochPlan, executor: Executor) -> list[WorkerExit] | None:
        """None once `timeout=` has run out."""
        left, pause = plan.config.timeout or math.inf, traps.FROZEN_AFTER / 12
        looks = plan.config.forks and left > 2 * traps.FROZEN_AFTER  # or the time-out shows as much
        while looks and left > pause and "frozen" not in self._runtime.warned:
            if (exits := executor.poll(pause)) is not None or plan.dispatcher.ready() is not None:
                return exits
            left -= pause
            if message := executor.frozen(job.worker for job in plan.dispatcher.jobs if not job.done):
                self._runtime.warned.add("frozen")
                warn(message)
        return executor.poll(None if left == math.inf else left)

    def _time_out(self, plan: EpochPlan, executor: Executor) -> None:
        """Raises, unless `max_errors=` may put it down to a sample."""
        config, stuck = plan.config, [job.worker for job in plan.dispatcher.jobs if not job.done]
        headline = f"DataLoader timed out after {config.timeout} seconds."
        if not config.max_errors:
            raise RuntimeError(f"{headline} {executor.stacks(stuck)}")
        self._out_of_sync |= set(stuck)
        exits, event = executor.abort(stuck, headline), object()
        self._state.statistics.count(restarts=len(exits))
        if unexplained := [gone.stack for gone in exits if not config.suspects.take_up(config, gone, event)]:
            raise RuntimeError(f"{headline} " + "\n".join(unexplained))

    def _prepare(self, plan: EpochPlan, job: Job) -> _Delivery:
        executor, dispatcher = self._executor, plan.dispatcher
        assert executor is not None
        self._give_warnings(plan)  # here, where one that is raised as an error breaks nothing
        if job.pinned is not None:
            job.error = job.pinned.exception()
            job.batch = None if job.error else job.pinned.result()
        reported = plan.config.reported_length
        if reported is not None and dispatcher.cursor.position >= reported:
            warnings.warn(diagnostics.longer_than_reported(plan.config, dispatcher.cursor.position + 1), stacklevel=5)
        if plan.phase is Phase.STARTED:
            self._runtime.twins.look(plan.config, plan.seed_shuffled, job.load.indices, job.batch)
            plan.commit()
            self._state.statistics.open_epoch(dispatcher.cursor.epoch)
        self._state.statistics.add(job.timing, job.unpacking, 0 if executor.is_inline else executor.size)
        if self._runtime.twins.waiting:
            self._runtime.twins.ask()
        if executor.prefetch_per_worker:
            dispatcher.fill(executor, executor.prefetch_per_worker, leaving=job)
            self._look_ahead(plan, executor, leaving=1)
        return dispatcher, dispatcher.after(job), job

    def _give_warnings(self, plan: EpochPlan) -> None:
        for message in itertools.chain(
            self._executor.take_warnings() if self._executor else (), iter(plan.notice, None)
        ):
            if message not in self._runtime.warned:
                self._runtime.warned.add(message)
                warn(message)

    def _look_ahead(self, plan: EpochPlan, executor: Executor, leaving: int = 0) -> None:
        prefetch = executor.prefetch_per_worker
        if not (plan.endless and prefetch and plan.phase is Phase.DELIVERING and plan.dispatcher.all_handed_out):
            return
        under_way = len(plan.dispatcher.jobs) - leaving
        if self._ahead is None:
            if self._may_look_ahead is None:
                self._may_look_ahead = plan.may_look_ahead()
            if not self._may_look_ahead or under_way >= prefetch * executor.size:
                return
        try:
            ahead = self._ahead = self._ahead or self._new_plan(endless=True)
            ahead.dispatcher.fill(executor, prefetch, elsewhere=under_way)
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
            self._state.position.expect(None)
            ahead.rewind()
            if self._executor is not None and self._pid == os.getpid():
                self._executor.cancel(ahead.dispatcher.jobs)

    def _replace(self, plan: EpochPlan, exits: list[WorkerExit]) -> None:
        self._out_of_sync |= {gone.worker for gone in exits}
        deaths = [gone for gone in exits if gone.cause is not None]
        unexplained = [gone for gone in deaths if not plan.config.suspects.take_up(plan.config, gone, object())]
        self._count_deaths(plan, unexplained, len(deaths))

    def _count_deaths(self, plan: EpochPlan, deaths: list[WorkerExit], replaced: int = 0) -> None:
        """Those that no sample has caused."""
        plan.restarts += len(deaths)
        if deaths and plan.restarts > plan.config.max_restarts:
            self.close()
            raise RuntimeError(diagnostics.too_many_deaths(deaths[-1], plan.config))
        self._state.statistics.count(restarts=replaced)
        for death in deaths:
            warn(diagnostics.replaced(death, plan.restarts, plan.config))

    # The end of a pass

    def _finish(self, plan: EpochPlan, endless: bool) -> bool:
        """True if the iteration ends with this pass."""
        self._give_warnings(plan)
        position, empty = self._state.position, plan.phase is Phase.STARTED
        if empty and plan.saved is not None:
            plan.commit()
        if plan.phase is Phase.DELIVERING:
            position.finish(plan.dispatcher.cursor)
        else:
            position.expect(None)
        self._plan = None
        if empty and plan.saved is not None and (endless or not (plan.explicitly_resumed or plan.sits_out)):
            if not (plan.explicitly_resumed or self._state.resume.queue or position.chosen_epoch is not None):
                self._state.resume.ended = plan.saved.epoch
            if not (endless or self._keeps_workers):
                self.close()
            return False
        if endless and empty:
            raise ValueError(diagnostics.empty_pass(plan.config, position.cursor is not None))
        if endless:
            return False
        self._loop_has_ended = True
        if not empty:
            self._state.statistics.close_epoch()
        if not self._keeps_workers:
            self.close()
        self._end_of_pass()
        return True

    def _end_of_pass(self) -> None:
        opened, self._opened_at = self._opened_at, None
        if opened is not None:
            self._runtime.edits.end_pass(time.perf_counter() - opened)
