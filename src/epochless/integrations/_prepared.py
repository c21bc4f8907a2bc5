"""Our loader underneath Accelerate's wrapper, which shards, places batches and tracks the end of a pass.

    PreparedLoader -> Accelerate's adapter -> _Source -> DataLoader

The adapter reads one batch ahead, so the DataLoader's position is not the user's. `_Source` notes the position
before each read, and whatever must take effect at the very next batch goes back to that note.
"""

import math
from collections.abc import Generator, Iterator
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, IterableDatasetShard
from accelerate.utils import synchronize_rng_states
from torch.utils import data
from torch.utils.data import IterableDataset

from epochless._loader import checkpoint
from epochless._loader.arguments import as_int
from epochless._loader.dataloader import DataLoader
from epochless._loader.ranks import Part
from epochless._loader.steps import CountedSteps, Steps, StepsUntil
from epochless._system import rng

_END: Any = object()


def share_of(accelerator: Any) -> Part:
    """Those in one tensor-parallel or context-parallel group have the same."""
    mesh = getattr(accelerator, "_prepare_device_mesh", lambda: None)()
    alike = math.prod(mesh[name].size() for name in ("tp", "cp") if name in (mesh.mesh_dim_names or ())) if mesh else 1
    return Part(accelerator.process_index // alike, accelerator.num_processes // alike)


def share_seeds(accelerator: Any, loader: DataLoader[Any]) -> None:
    """Give one rank number to the processes that Accelerate gives the same samples."""
    reads_all = isinstance(loader.dataset, IterableDatasetShard)  # and keeps its slice
    loader._given_rank = 0 if reads_all else share_of(accelerator).rank


class _Source:
    """What the adapter takes for its torch loader."""

    def __init__(self, loader: DataLoader[Any], reads_per_batch: int) -> None:
        self.loader, self._reads_per_batch = loader, reads_per_batch
        self.keeps_workers = self.was_empty = False
        self.before_latest: dict[str, Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        """A generator, so that ranks which only receive dispatched batches start no workers."""
        if self.keeps_workers:
            batches = self.loader._persistent_iterator()
            batches.begin()
        else:
            batches = iter(self.loader)
        count = 0
        for count, batch in enumerate(batches, 1):
            yield batch
            if count % self._reads_per_batch == 0:
                self.before_latest = self.loader.state_dict()
        self.was_empty = not count

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        if name in ("loader", "state_dict"):  # the adapter would take a second copy of the state at every read
            raise AttributeError(name)
        return getattr(self.loader, name)


class PreparedLoader(data.DataLoader[Any]):
    """Has the methods of `DataLoader`, and the attributes of a loader that Accelerate has prepared.

    It runs one pass at a time. Every rank must make the same calls on it. It is one of torch's loaders only for those
    who ask, as Accelerate does to find DeepSpeed's batch size.
    """

    _is_accelerate_prepared = True
    multiprocessing_context = property(lambda self: self._loader.multiprocessing_context)

    def __init__(self, adapter: Any, loader: DataLoader[Any]) -> None:
        dispatches = self.dispatches(adapter)
        joined = dispatches and not (adapter.split_batches or getattr(adapter, "submesh_tp", None))
        self._adapter, self._loader = adapter, loader
        self._source = adapter.base_dataloader = _Source(loader, adapter.state.num_processes if joined else 1)
        # Both would happen again in the middle of a pass that is taken up again, so they are done from here.
        self._rng_types, adapter.rng_types = vars(adapter).get("rng_types"), None
        adapter.set_epoch = lambda epoch: None
        self._batches: Generator[Any, None, None] | None = None
        self._loop: object | None = None  # stands for the `for` loop that owns the pass
        self._position: dict[str, Any] | None = None  # after the last delivered batch, unless that ended its pass
        self._resumes = False  # the loader has been put back to `_position`
        self._loaded = False  # from a checkpoint, and nothing has been delivered since
        self._ended: int | None = None  # the epoch of such a checkpoint, if it has nothing left
        self._step = self._epoch = self._next_epoch = self._to_skip = 0

    @staticmethod
    def dispatches(adapter: Any) -> bool:
        """Whether rank 0 loads for all ranks."""
        if not isinstance(adapter, DataLoaderShard | DataLoaderDispatcher):
            raise TypeError(
                f"Accelerate made a {type(adapter).__name__} of this loader, which epochless cannot run under. "
                "Use accelerator.prepare(loader), without persistent workers if the dataset is edited."
            )
        return isinstance(adapter, DataLoaderDispatcher)

    def __iter__(self) -> Any:
        self._abandon()
        loop = self._loop = object()
        self._source.keeps_workers = False
        try:
            if self._pass_over_ended_epoch():
                return
            while (batch := self._next_of_pass()) is not _END:
                yield batch
                if self._loop is not loop:
                    raise RuntimeError("A prepared loader runs one pass at a time, and another has been started.")
        finally:
            if self._loop is loop:
                self._abandon()

    def __len__(self) -> int:
        return len(self._adapter)

    def steps(self, n: int | None = None, *, until: int | None = None) -> Iterator[Any]:
        """As `DataLoader.steps`, but nothing is prefetched across the end of a pass."""
        self._loader.steps(n, until=until)  # checks the arguments
        if n is not None:
            return CountedSteps(self, int(n))
        return Steps(self) if until is None else StepsUntil(self, int(until), lambda: self._step)

    def peek(self) -> Any:
        """The batch that comes next, which will still come. A stream without state is read again up to it."""
        if self._batches is not None and self._adapter.end_of_dataloader and self._loop is not None:
            raise ValueError("peek() has no batch to show, because the loop is at its last one.")
        state, kept = self.state_dict(), (self._loop, self._loaded, self._ended)
        self._pass_over_ended_epoch()
        with rng.preserved(rng.GLOBAL):
            batches = (self._next_of_pass() for _ in range(2))
            batch = next((batch for batch in batches if batch is not _END), _END)
        self.load_state_dict(state)
        self._loop, self._loaded, self._ended = kept
        if batch is _END:
            raise ValueError("peek() has no batch to show, because the next epoch has none.")
        return batch

    @property
    def step(self) -> int:
        """How many batches this rank has been given."""
        return self._step

    @property
    def epoch(self) -> int:
        """The number of the latest pass that has delivered a batch, from 0."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Number the next pass. After a load, any number but that of the saved pass gives up its rest."""
        epoch = as_int(epoch, "epoch")
        if self._loaded:
            if epoch == self._epoch:
                return
            self.reset()
        self._next_epoch = epoch

    def reset(self) -> None:
        """Give up the rest of the pass, so that the next batch opens a new one."""
        self._leave()
        self._loader.reset()
        self._position, self._resumes, self._loaded, self._ended = None, False, False, None

    def sync(self) -> None:
        """Apply edits from the next batch on. A stream without state is read again up to its position."""
        if self._batches is not None and not self._adapter.end_of_dataloader:
            self._loader.sync()  # refuses a changed length
            self._go_back()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch. Rank 0's serves every rank."""
        return {
            "loader": self._position or self._loader.state_dict(),
            "mid_pass": self._position is not None,
            "step": self._step,
            "epoch": self._epoch,
            "next_epoch": self._next_epoch,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from that position with the next `for` loop or step. `{}` starts afresh."""
        if state and state.keys() != self.state_dict().keys():
            raise ValueError("This is not the state of a prepared loader. Pass what its state_dict() returned.")
        self._loader.load_state_dict(state.get("loader", {}))
        self._leave()
        self._resumes = self._loaded = state.get("mid_pass", False)
        self._position = state["loader"] if self._resumes else None
        self._step, self._epoch, self._next_epoch = (state.get(key, 0) for key in ("step", "epoch", "next_epoch"))
        cursor = self._loader._runtime.state.position.cursor
        is_over = self._step > 0 and not self._resumes and self._next_epoch == self._epoch + 1
        self._ended = self._epoch if is_over and not checkpoint.is_pinned(cursor, self._loader.step) else None

    def close(self) -> None:
        """End the workers now. The position stays, and using the loader again starts new ones."""
        self._loader.close()

    def __enter__(self) -> "PreparedLoader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Accelerate's helpers tell sharding from dispatching by `isinstance`."""
        return type(self._adapter)

    def __getattr__(self, name: str) -> Any:
        if name == "_adapter":
            raise AttributeError(name)
        return getattr(self._adapter, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            vars(self)[name] = value
        else:
            setattr(self._adapter if name in vars(self._adapter) else self._loader, name, value)

    def _skip(self, batches: int) -> None:
        """Let the next pass begin that many batches in."""
        self._to_skip = batches

    def _persistent_iterator(self) -> "PreparedLoader":
        """With `advance`, what `Steps` needs of a loader."""
        return self

    def advance(self, endless: bool) -> Any:
        """For `Steps`: the next batch of this pass or the one after."""
        if self._loop is not None:
            self._abandon()
        self._source.keeps_workers = True
        self._pass_over_ended_epoch()
        for _ in range(2):
            if (batch := self._next_of_pass()) is not _END:
                return batch
        raise ValueError("steps() found a pass without a batch. Is the dataset empty, or smaller than drop_last needs?")

    def _pass_over_ended_epoch(self) -> bool:
        """If `set_epoch` has asked for the saved epoch and nothing is left of it, the one after it comes next."""
        if self._next_epoch != self._ended:
            return False
        self._next_epoch, self._ended = self._next_epoch + 1, None
        return True

    def _next_of_pass(self) -> Any:
        skip, self._to_skip = self._to_skip, 0
        if skip and self._read() is not _END:
            if self._position and not (isinstance(self.dataset, IterableDataset) or self.dispatches(self._adapter)):
                self._position = checkpoint.moved_to(self._position, skip)
                self._step += skip - 1
                self._go_back()
            elif any(self._read() is _END for _ in range(skip - 1)):
                return _END
        return self._read()

    def _read(self) -> Any:
        opens, adapter = self._batches is None and not self._resumes, self._adapter
        if self._batches is None:
            if opens:
                self.reset()
                self._source.before_latest = None
                synchronize_rng_states(self._rng_types or [], vars(adapter).get("synchronized_generator"))
            self._loader.set_epoch(self._next_epoch if opens else self._epoch)
            self._source.was_empty = False
            self._batches = type(adapter).__iter__(adapter)
        try:
            batch = next(self._batches, _END)
        except BaseException:  # the adapter's generator is dead, and took the batch that it held with it
            self._go_back()
            raise
        self._resumes = self._loaded = False
        if batch is None and self._source.was_empty:  # what older versions of Accelerate make of an empty pass
            self._leave()
            batch = _END
        if batch is _END:
            self._batches = self._position = None
            return _END
        if opens:
            self._epoch, self._next_epoch = self._next_epoch, self._next_epoch + 1
        self._step += 1
        # A rank that only receives batches has no note.
        self._position = None if adapter.end_of_dataloader else self._source.before_latest or self._loader.state_dict()
        return batch

    def _go_back(self) -> None:
        self._leave()
        if self._position is not None:
            self._loader.load_state_dict(self._position)
            self._resumes = True

    def _abandon(self) -> None:
        """The position stays, for a checkpoint that is taken after a `break`."""
        self._leave()
        self._loop, self._resumes = None, self._loaded

    def _leave(self) -> None:
        batches, self._batches = self._batches, None
        if batches is not None:
            batches.close()
            self._adapter.end()
