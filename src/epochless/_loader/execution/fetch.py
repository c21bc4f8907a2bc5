"""Making one batch, in a worker or in the trainer: what all kinds share, and the kind that reads a stream."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import default_collate, get_worker_info

from epochless import _codec as codec
from epochless._loader.execution import loaded_states
from epochless._loader.execution.memoryless import Probe
from epochless._loader.ipc.messages import BatchRequest, OpenStream
from epochless._loader.schedule import fingerprint, notices
from epochless._loader.schedule.cursor import ShardState
from epochless._loader.schedule.sampler_chain import is_stateful
from epochless._loader.seeding import CollateSeeder, Seeder, derive_seed
from epochless._loader.traps import Yielded
from epochless._system import rng
from epochless._system.signals import ignoring_failure
from epochless._system.stopwatch import COLLATING
from epochless._system.warnings import warn
from epochless._watch.paths import Roots
from epochless._watch.walk import Graph

END: Any = object()  # in place of a batch, when a stream has no more or every sample is left out


class Fetcher:
    """Makes batches. `roots` holds the dataset and the collate function. `shard` tells where a stream stands."""

    shard: ShardState | None = None
    copy_only = False  # the last batch was only copied from memory
    yielded: Yielded | None = None

    def __init__(self, roots: Roots) -> None:
        self._roots = roots
        self._seeder: Seeder | None = None

    @property
    def seeder(self) -> Seeder:
        if self._seeder is None:
            self._seeder = Seeder(self._roots)
        return self._seeder

    def notice_edits(self) -> None:
        self._seeder = None

    def expect(self, request: BatchRequest, later: Callable[[], list[Any]]) -> None:
        """Before `fetch`, in a worker. `later` gives the indices of the batches that are waiting."""

    def take_failed(self) -> tuple[tuple[int, Exception], ...]:
        """After `fetch`: the places in the batch whose samples raised, and were left out."""
        return ()

    def open(self, message: OpenStream) -> None:
        raise NotImplementedError

    def fetch(self, load: BatchRequest) -> Any:
        raise NotImplementedError


class StreamFetcher(Fetcher):
    """For an IterableDataset."""

    def __init__(self, roots: Roots, batch_size: int | None, drop_last: bool) -> None:
        super().__init__(roots)
        self._batch_size, self._drop_last = batch_size, drop_last
        self._iterator: Iterator[Any] = iter(())
        self._seed: int | None = None
        self._stateful = self._exhausted = self._was_opened = False
        self._replays = False  # it has no state, and is yet to be read up to its place
        self._fingerprint: int | None = None
        self._reads = self._restarted_at = 0  # batches since it was opened; and see ShardState
        self._memoryless = False
        self._probe: Probe | None = None
        self._starts: dict[int, bytes] = {}  # the dataset's state when each of the latest passes was first opened
        self._random: list[Any] | None = None  # reported with the first batch
        self._collate_seeder: CollateSeeder | None = None

    def notice_edits(self) -> None:
        super().notice_edits()
        self._collate_seeder = None

    def open(self, message: OpenStream) -> None:
        """Follows torchdata's protocol. A stream without state is replayed from the same random states."""
        dataset, shard = self._roots.dataset, message.shard
        self.shard, self._iterator, self._seed = shard, iter(()), message.seed
        self._exhausted, self._replays, self._stateful, self._random = shard.ended, False, False, None
        self._fingerprint, self._reads, self._probe = 0, 0, None
        worker = get_worker_info()
        self.yielded = (
            Yielded() if worker and worker.num_workers > 1 and not (self._was_opened or shard.taken) else None
        )
        self._was_opened = True
        self._memoryless, self._restarted_at = shard.memoryless, shard.restarted_at
        state = None if shard.state is None else codec.decode(shard.state)
        if state is None and shard.taken and len(shard.random or ()) > len(self._in_use()):
            self._make_generators()
        if message.seed is not None:
            # Not the dataset's own generators: every worker may be relying on them to shuffle alike.
            self.seeder.seed(message.seed, held=False)
            if get_worker_info() is not None and not rng.of_cuda():  # takes effect if the stream starts CUDA
                first = derive_seed(message.seed, shard.taken) if is_stateful(dataset) else message.seed
                torch.cuda.manual_seed_all(derive_seed(first, "cuda"))
        if state is None:
            self._return_to_start(message.serial)
            loaded_states.forget(dataset)
            in_use = self._in_use()
            if shard.random is not None and len(shard.random) <= len(in_use):
                rng.restore(in_use[: len(shard.random)], shard.random)  # an older state lacks those in globals
            self._random = rng.states(in_use)
        elif state["dataset"] is not None:
            loaded_states.load(dataset, state["dataset"])
        if shard.ended:
            return
        self._iterator = iter(dataset)
        self._stateful = is_stateful(dataset) or is_stateful(self._iterator)
        if state is None:
            self._replays = shard.taken > 0
        elif state["iterator"] is not None:
            self._iterator.load_state_dict(state["iterator"])

    def fetch(self, load: BatchRequest) -> Any:
        assert self.shard is not None
        if self._replays:
            self._replay(self.shard)
        shard, batch = self.shard, None
        try:
            batch = self._read(shard.taken)
        except StopIteration as error:
            raise RuntimeError("collate_fn raised StopIteration") from error
        finally:
            ended = batch is END
            state = self._state() if self._stateful else shard.state
            random, self._random = None if state else self._random, None
            place = None if state else self._fingerprint, self._memoryless, self._restarted_at
            self.shard = ShardState(shard.taken + (not ended), ended or self._exhausted, state, random, *place)
        return batch

    def _replay(self, shard: ShardState) -> None:
        while (number := self._reads and self._reads + max(0, self._restarted_at - 1)) < shard.taken:
            reads = self._reads
            # It was raised at this position the first time too. In a worker, any signal handler is the stream's own.
            with ignoring_failure() if get_worker_info() is None else contextlib.suppress(Exception):
                self._read(number)
            self._reads = reads + 1
        self._replays, dataset = False, self._roots.dataset
        if shard.fingerprint is None or self._fingerprint is None:
            warn(notices.replayed_unchecked(dataset))
        elif shard.fingerprint != self._fingerprint:
            warn(notices.replay_did_not_match(dataset))

    def _note(self, items: list[Any]) -> None:
        """What a replay needs to know of a batch."""
        if items and self._fingerprint is not None:
            before, self._fingerprint = self._fingerprint, None
            with ignoring_failure():
                self._fingerprint = fingerprint.of_samples(items, before)
        self._reads += 1
        if self._reads == 1 and (self._memoryless or get_worker_info() is not None):
            probe = Probe(self._roots.dataset, self._iterator)
            if not probe.is_endless_loop:
                self._memoryless, self._restarted_at = False, 0
            elif self._restarted_at:  # only now do the generators exist that the stream makes for itself
                probe.reseed(self._restarted_at)
                self._fingerprint = 0
            elif not self._memoryless:
                probe.watch()
                self._probe = probe
        elif self._probe is not None:
            self._memoryless, self._probe = self._probe.stays_the_same(), None

    def _in_use(self) -> list[Any]:
        return [*rng.GLOBAL, *Graph(self._roots).generators().values()]

    def _make_generators(self) -> None:
        """The saved run had made some in an earlier pass, and they must exist to be given their states."""
        with ignoring_failure():
            items = list(itertools.islice(self._roots.dataset, self._batch_size or 1))
            self._roots.collate_fn(items if self._batch_size else items[0])

    def _return_to_start(self, serial: int) -> None:
        """Batches that were made and never delivered must not move a stateful dataset on."""
        dataset = self._roots.dataset
        if serial in self._starts:
            loaded_states.load(dataset, codec.decode(self._starts[serial]))
        elif is_stateful(dataset):
            self._starts = {number: state for number, state in self._starts.items() if number == serial - 1}
            with ignoring_failure():  # some have no state before their first iter()
                self._starts[serial] = codec.encode(dataset.state_dict())

    def _read(self, number: int) -> Any:
        if self._exhausted:
            return END
        if self._seed is not None and self._stateful:  # it resumes without a replay, so no batch may depend on another
            self.seeder.seed(derive_seed(self._seed, number), held=False)
        items = list(itertools.islice(self._iterator, self._batch_size or 1))
        self._exhausted = len(items) < (self._batch_size or 1)
        if (before := self.yielded) is not None:
            self.yielded = None
            with ignoring_failure():
                self.yielded = before.after(items)
        if not self._stateful:
            self._note(items)
        if not items or (self._exhausted and self._drop_last):
            return END
        collate, samples = self._roots.collate_fn, items if self._batch_size else items[0]
        with COLLATING:
            if self._seed is None or collate is default_collate:
                return collate(samples)
            if self._collate_seeder is None:
                self._collate_seeder = CollateSeeder(self._roots)
            return self._collate_seeder.run(derive_seed(self._seed, number), lambda: collate(samples))

    def _state(self) -> bytes:
        owners = {"dataset": self._roots.dataset, "iterator": self._iterator}
        return codec.encode(
            {name: owner.state_dict() if is_stateful(owner) else None for name, owner in owners.items()}
        )
