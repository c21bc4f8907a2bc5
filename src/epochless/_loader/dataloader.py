"""The public DataLoader."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Literal, TypeVar

import torch
from torch.utils import data

from epochless._loader import checkpoint, fabric, lightning, peeking, pickling, ranks, sharding
from epochless._loader.arguments import as_count_or_share, as_int
from epochless._loader.config import NO_ERRORS_IN_STREAMS, LoaderConfig
from epochless._loader.errors.ledger import SampleError
from epochless._loader.iterator import LoaderIterator, Runtime
from epochless._loader.schedule import remainder, samplers
from epochless._loader.schedule.state import LoaderState
from epochless._loader.speed import advice, auto
from epochless._loader.stats import LoaderStats
from epochless._loader.steps import CountedSteps, Steps, StepsUntil
from epochless._system.forwarding import not_forwarded
from epochless._system.warnings import warn
from epochless._watch.paths import Excluded

_T_co = TypeVar("_T_co", covariant=True)
_Self = TypeVar("_Self", bound="DataLoader[Any]")

_DATAPIPES = data.IterDataPipe, data.MapDataPipe
_PLAIN_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers", "pin_memory_device", "in_order"),
)


class _Shadowable(Generic[_T_co]):
    """A property that gives way to an attribute: subclasses written for torch keep an `epoch` of their own."""

    def __init__(self, getter: Callable[[Any], _T_co]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, loader: Any, owner: type | None = None) -> _T_co:
        return self if loader is None else self._getter(loader)  # type: ignore[return-value]


class DataLoader(data.DataLoader[_T_co]):
    """torch's DataLoader, which also follows edits, runs by steps, resumes exactly and replaces dead workers.

    Each pass sees the dataset and `collate_fn` as they are when its first batch is asked for, with the globals
    and class attributes that their code reads. The contents of files are not watched. A DataPipe gets torch's
    behaviour and no more.

    Args:
        num_workers: may be "auto", which starts from this rank's cores and follows the measured waiting.
        seed: makes the order a function of the epoch, and augmentation of rank, epoch and position, whatever
            the number of workers. Without it, batches are torch's, bit for bit.
        max_restarts: how many dead workers are replaced in one pass.
        unwatched: attributes and globals that are never compared or sent to running workers.
        shard: True, or `(rank, world)`. Every rank draws the same order, and loads only its share of each step.
        max_errors: how many failing samples are left out in one epoch: a count, or a share such as 0.01.
    """

    _iterator: Any
    _shard_is_ours = False  # not a subclass's own, nor missing from an older pickle
    max_errors: int | float = 0
    _max_errors_is_ours = True
    _given_rank: int | None = None  # by a framework that deals the batches out

    def __init__(
        self,
        dataset: data.Dataset[_T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: data.Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: data.Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        max_restarts: int = 3,
        unwatched: str | Iterable[str] = (),
        shard: bool | tuple[int, int] = False,
        max_errors: int | float | str = 0,
    ) -> None:
        if (original := lightning.being_rebuilt(type(self), sys._getframe().f_back)) is not None:
            kept = original._our_options()  # it passes only torch's arguments to a subclass with `**kwargs`
            seed, max_restarts = kept.get("seed") if seed is None else seed, kept["max_restarts"]
            unwatched, shard = unwatched or kept["unwatched"], shard or kept.get("shard", False)
            max_errors = max_errors or kept.get("max_errors", 0)
        # Plain attributes under their own names, which is where Lightning finds them when it rebuilds a loader.
        self.seed = vars(self).get("seed") if seed is None else as_int(seed, "seed", negative=True)
        self._seed_is_ours = seed is not None or type(self).__init__ is DataLoader.__init__  # not a subclass's own
        self.max_restarts = as_int(max_restarts, "max_restarts")
        if max_errors or type(self).__init__ is DataLoader.__init__:
            self.max_errors = as_count_or_share(max_errors, "max_errors")
            if self.max_errors and isinstance(dataset, (data.IterableDataset, *_DATAPIPES)):
                raise ValueError(NO_ERRORS_IN_STREAMS)
        else:
            self._max_errors_is_ours = False
        self.unwatched = tuple(unwatched) if isinstance(unwatched, Iterator) else unwatched
        Excluded.parse(self.unwatched, "unwatched")
        self._runtime = Runtime(LoaderState())
        indexed = not isinstance(dataset, (data.IterableDataset, *_DATAPIPES))
        if seed is not None and indexed and sampler is None and batch_sampler is None:
            order: Any = samplers.RandomSampler if shuffle else samplers.SequentialSampler
            sampler, shuffle = order(dataset), None
        outermost = sampler if batch_sampler is None else batch_sampler
        if ranks.parse_shard(shard) and (original := sharding.split_by_lightning(outermost, dataset)) is not None:
            if sharding.tracks_predictions(batch_sampler):
                shard = False
            elif original.batch_size is None and original.batch_sampler is not None:
                sampler, batch_sampler, batch_size = None, original.batch_sampler, 1
            else:
                sampler, batch_sampler = original.sampler, None
                batch_size, drop_last = original.batch_size, original.drop_last
        if shard or (type(self).__init__ is DataLoader.__init__ and not hasattr(type(self), "shard")):
            self.shard, self._shard_is_ours = shard, True
        workers: Any = num_workers
        if auto.is_asked_for(num_workers):
            only_for_workers = timeout, worker_init_fn, multiprocessing_context, persistent_workers
            wants_workers = any(only_for_workers) or (prefetch_factor is not None and isinstance(num_workers, str))
            workers = auto.first_count(dataset, collate_fn, wants_workers)
            prefetch_factor = prefetch_factor if workers else None
        super().__init__(
            *(dataset, batch_size, shuffle, sampler, batch_sampler, workers, collate_fn, pin_memory),
            *(drop_last, timeout, worker_init_fn, multiprocessing_context, generator),
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if shard:
            sharding.check(
                dataset, self.sampler if self.batch_sampler is None else self.batch_sampler, seed is not None
            )

    @classmethod
    def from_loader(cls: type[_Self], loader: data.DataLoader[Any], **ours: Any) -> _Self:
        """Take over a loader that other code has built, with the same dataset, sampler and collate objects."""
        if not isinstance(loader, data.DataLoader):
            inner = [
                name for name, value in getattr(loader, "__dict__", {}).items() if isinstance(value, data.DataLoader)
            ]
            hint = f" Pass its .{inner[0]}, and put the result back there." if inner else ""
            raise TypeError(f"from_loader takes a torch DataLoader, not a {type(loader).__name__}.{hint}")
        if type(loader).__iter__ not in (data.DataLoader.__iter__, DataLoader.__iter__):
            warn(f"{type(loader).__name__} has an __iter__ of its own. What that adds is not taken over.")
        options = {name: getattr(loader, name) for name in _PLAIN_OPTIONS}
        if isinstance(loader, DataLoader):
            options |= {"seed": loader.seed, **loader._our_options()}
        if loader.batch_size is None and loader.batch_sampler is not None:
            return cls(loader.dataset, batch_sampler=loader.batch_sampler, **options | ours)
        options.update(batch_size=loader.batch_size, drop_last=loader.drop_last)
        if isinstance(loader.dataset, data.IterableDataset):
            return cls(loader.dataset, **options | ours)
        taken = cls(loader.dataset, sampler=loader.sampler, **options | ours)
        if not ours.keys() & {"batch_size", "drop_last"}:
            vars(taken)["batch_sampler"] = loader.batch_sampler
        return taken

    def _our_options(self) -> dict[str, Any]:
        """Without a subclass's own attributes of those names."""
        optional: dict[str, Any] = {
            "seed": self._seed_is_ours,
            "max_errors": self._max_errors_is_ours and self.max_errors,
        }
        optional["shard"] = self._shard_is_ours and self.shard
        names = "max_restarts", "unwatched", *(name for name, is_set in optional.items() if is_set)
        return {name: getattr(self, name) for name in names}

    def __iter__(self) -> Any:
        if isinstance(self.dataset, _DATAPIPES):
            return super().__iter__()
        if (caller := sys._getframe().f_back) and caller.f_globals.get("__name__", "").endswith("fabric.wrappers"):
            fabric.correct_epoch(LoaderConfig.of(self), self._runtime.state)
        if lightning.is_calling(caller):  # it ends epochs and cycles loaders as it is told to
            self._runtime.state.position.not_to_be_cut = None
        loop, is_early = lightning.loop_setting_up(caller)
        self._runtime.tolerance.is_counted |= loop is not None
        if loop is not None and not is_early:
            lightning.follow_end_of_epoch(self, loop)
        if self.persistent_workers:
            iterator = self._persistent_iterator()
        else:
            iterator = LoaderIterator(self, self._runtime, keeps_workers=False)
            if self._iterator is not None and self._iterator.serves(self):
                self._iterator.drop()
        iterator.begin()
        return lightning.AwaitsResume(self, iterator, loop) if is_early else iterator

    def __len__(self) -> int:
        with contextlib.ExitStack() as stack:
            for iterator in list(self._runtime.iterators):
                stack.enter_context(iterator.measuring())
            return remainder.steps_in_a_pass(LoaderConfig.of(self), super().__len__())

    def steps(self, n: int | None = None, *, until: int | None = None) -> Iterator[Any]:
        """The passes laid end to end: `n` more batches, those until `step` is `until`, or without end.

        Each call carries on where the last stopped. It calls `set_epoch` on the sampler and the dataset, and
        keeps its workers until `close()`.
        """
        self._refuse_datapipes("steps()")
        if n is not None and until is not None:
            raise ValueError(f"Give steps({n}) for that many more batches, or steps(until={until}), not both.")
        if n is not None:
            return CountedSteps(self, as_int(n, "n"))
        return (
            Steps(self)
            if until is None
            else StepsUntil(self, as_int(until, "until"), lambda: self._runtime.state.position.step)
        )

    def peek(self) -> Any:
        """The batch that comes next, which will still come. Unlike `next(iter(loader))`, it moves nothing.

        Between epochs it starts workers of its own. Without `seed=`, its random draws may not be those of the loop.
        """
        self._refuse_datapipes("peek()")
        return peeking.peek(self)

    @_Shadowable
    def step(self) -> int:
        """How many batches have been delivered."""
        return self._runtime.state.position.step

    @_Shadowable
    def epoch(self) -> int:
        """The number of the latest pass that has delivered a batch, from 0."""
        cursor = self._runtime.state.position.cursor
        return 0 if cursor is None else cursor.epoch

    @_Shadowable
    def errors(self) -> list[SampleError]:
        """The samples that `max_errors=` has left out so far, each once, with its `index` and latest `error`."""
        return list(self._runtime.tolerance.ledger.errors.values())

    def set_epoch(self, epoch: int) -> None:
        """Number the next pass. When it opens, the sampler and the dataset are told."""
        self._runtime.state.position.choose_epoch(as_int(epoch, "epoch"))

    def reset(self) -> None:
        """Give up the rest of the pass, so that the next batch opens a new one. The workers stay."""
        for iterator in list(self._runtime.iterators):
            iterator.drop()
        self._runtime.state.resume.give_up()
        self._runtime.state.position.finish()

    def sync(self) -> None:
        """Apply edits now: the next batch and all later ones are made from the dataset as it is.

        No sample is skipped or repeated. If the length has changed, call `reset()` instead.
        """
        for iterator in list(self._runtime.iterators):
            iterator.sync()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch. Edits to the dataset are not in it."""
        return (
            {} if isinstance(self.dataset, _DATAPIPES) else checkpoint.save(LoaderConfig.of(self), self._runtime.state)
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from that position with the next `for` loop or step, without loading what is skipped.

        The order is exact, and with `seed=` the augmentation too. The batch size may differ, and with `shard=` or a
        DistributedSampler the number of ranks. A stream needs the same number of workers and ranks.
        """
        if state:
            self._refuse_datapipes("load_state_dict()")
        saved = checkpoint.Checkpoint(state, LoaderConfig.of(self), self._runtime.state.position.cursor)
        if isinstance(self._iterator, LoaderIterator):
            self._iterator.drop()
        saved.restore(self._runtime.state)

    def stats(self) -> LoaderStats:
        """Prints as a short report: how long the training loop waited for data, on what, and what to do about it."""
        statistics, iterator = self._runtime.state.statistics, self._runtime.latest()
        by_steps = iterator is not None and iterator.runs_by_steps
        setup = advice.Setup.of(LoaderConfig.of(self), statistics.workers, by_steps)
        return statistics.report(advice.advise(statistics.seen(), setup))

    def close(self) -> None:
        """End the workers now. The position stays, and using the loader again starts new ones."""
        for iterator in list(self._runtime.iterators):
            iterator.close()
        self._runtime.edits.forget()
        if not isinstance(self._iterator, LoaderIterator):
            self._iterator = None

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @not_forwarded
    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_iterator": None, "_progress": pickling.to_data(self._runtime.state)}
        del state["_runtime"]
        if isinstance(self.num_workers, auto.Auto):
            state.update(num_workers=int(self.num_workers), _is_automatic=True)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _runtime=Runtime(pickling.from_data(state["_progress"])))
        del vars(self)["_progress"]
        if vars(self).pop("_is_automatic", False):
            vars(self)["num_workers"] = auto.Auto(self.num_workers)

    def _persistent_iterator(self) -> LoaderIterator:
        """`_iterator` owns the workers that persist, because Lightning ends them by setting it to None."""
        iterator: LoaderIterator | None = self._iterator
        if iterator is None or not iterator.serves(self):
            iterator = vars(self)["_iterator"] = LoaderIterator(self, self._runtime, keeps_workers=True)
        return iterator

    def _refuse_datapipes(self, what: str) -> None:
        if isinstance(self.dataset, _DATAPIPES):
            raise TypeError(f"{what} does not work with DataPipes. Wrap the pipe in a Dataset or an IterableDataset.")

    def _epochless_parts_(self) -> tuple[str, ...]:
        return "dataset", "batch_size"  # a dataset may refer to its loader, whose position is no edit
