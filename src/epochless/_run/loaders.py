"""The program keeps its loader and its dataset, as torch made them. Only the iterator comes from a loader of ours.

    the program's loader ─▶ StandIn ─▶ Served ─▶ Use

Nothing here holds the first two, so they go when the program lets go, and their workers with them.
"""

import collections
import functools
import json
import os
import sys
import time
import types
import weakref
from collections.abc import Callable
from multiprocessing import util
from typing import Any

from torch.utils import data

from epochless._api.dataset import CachedDataset, cached
from epochless._code.bytecode import codes_within
from epochless._code.code import methods
from epochless._codec.batch import in_memory
from epochless._loader.dataloader import DataLoader
from epochless._loader.iterator import LoaderIterator
from epochless._run import summary
from epochless._run.launch import SETTINGS
from epochless._run.summary import Use
from epochless._system import torch_compat
from epochless._system.signals import ignoring_failure, pass_on_interruption
from epochless._system.warnings import forward_warnings
from epochless._watch import kinds
from epochless._watch.paths import Roots
from epochless._watch.walk import Graph

_SPARE = 4  # caches that outlast their loaders, for programs that make new ones in each epoch
_NEAR = 16  # objects among which the program's own cache is looked for
_STAND_IN = "_epochless_stand_in"  # an attribute of the program's loader


class Served:
    """A dataset, and what is read in its place."""

    def __init__(self, dataset: Any, loader: str) -> None:
        self.dataset, (self.cache, why_uncached) = dataset, _with_a_cache(dataset)
        self.use = Use(f"{loader} over {dataset.__class__.__name__}", why_uncached)
        is_indexed = self.cache is not dataset and issubclass(type(self.cache), CachedDataset)
        if is_indexed and (owner := self.cache._epochless_.owner):
            owner.scans_before_each_read = True  # without workers, the plain program sees an edit in place at once

    def settle(self) -> None:
        with ignoring_failure():
            if self.cache is not self.dataset:
                self.use.note_cache(self.cache)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.settle()


class StandIn:
    """For one of the program's loaders."""

    def __init__(self, loader: Any, served: Served) -> None:
        self.address, self.pid, self.served = id(loader), os.getpid(), served
        self.ours: DataLoader[Any] | None = None

    def source_for(self, loader: Any) -> Any:
        """A `worker_init_fn` may test what it finds in `get_worker_info().dataset`, and make each worker's another."""
        if loader.num_workers and loader.worker_init_fn is not None:
            code = Graph(Roots(worker_init_fn=loader.worker_init_fn)).code
            if "dataset" in code.names | code.library_names:
                _note(f"{self.served.use.label} is read without the cache, since its worker_init_fn uses the dataset.")
                return self.served.dataset
        return self.served.cache

    def settle(self) -> None:
        ours, self.ours = self.ours, None
        with ignoring_failure():
            if ours is not None:
                self.served.use.note_loader(stats := ours.stats())
                if stats.updates:
                    _note("Edits were sent to persistent workers, which under plain Python do not get them.")

    __del__ = Served.__del__

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # a pickle of the loader needs nothing of ours


_uses: list[Use] = []
_by_dataset: "weakref.WeakValueDictionary[int, Served]" = weakref.WeakValueDictionary()
_latest: "collections.deque[Served]" = collections.deque(maxlen=_SPARE)
_stand_ins: "weakref.WeakSet[StandIn]" = weakref.WeakSet()
_notes: list[str] = []
_pid = 0  # of the process that those belong to


def iterator_for(loader: Any, caller: types.CodeType) -> Any:
    """None if torch's is to run."""
    if _is_left_alone(loader) or relies_on_torchs_insides(type(loader)) or "_get_iterator" in vars(loader):
        return None
    if _looks_into_iterators(caller) or torch_compat.has_patched_loading():
        return None
    stand_in = _stand_in_for(loader)
    if (ours := stand_in.ours) is None:
        ours = stand_in.ours = DataLoader([])  # type: ignore[arg-type]
    elif loader._iterator is None and ours.persistent_workers:  # which is how Lightning ends the workers
        ours.close()
    vars(ours).update({name: getattr(loader, name) for name in torch_compat.LOADERS_STATE if hasattr(loader, name)})
    vars(ours)["dataset"] = stand_in.source_for(loader)
    iterator = iter(ours)
    if ours.persistent_workers:
        loader._iterator = iterator
    else:
        vars(iterator)[_STAND_IN] = stand_in  # the program may keep only the iterator
    return iterator


def give_a_cache(iterator: Any, loader: Any) -> None:
    """To one of torch's, before it starts its workers."""
    if not _is_left_alone(loader):
        stand_in = _stand_in_for(loader)
        use = iterator._epochless_use = stand_in.served.use
        use.keeps_torchs_loader = True
        torch_compat.replace_dataset(iterator, stand_in.source_for(loader))


def timed(iterator: Any, advance: Callable[[Any], Any]) -> Any:
    use, started = vars(iterator).get("_epochless_use"), time.perf_counter()
    batch = advance(iterator)
    if use is not None:
        use.batches, use.waited = use.batches + 1, use.waited + time.perf_counter() - started
    return batch


def _is_left_alone(loader: Any) -> bool:
    is_a_pipe = isinstance(loader.dataset, data.IterDataPipe | data.MapDataPipe)
    is_for_the_program = SETTINGS in os.environ and data.get_worker_info() is None
    return isinstance(loader, DataLoader) or is_a_pipe or not is_for_the_program


@kinds.per_class
def relies_on_torchs_insides(cls: type) -> bool:
    own = [base for base in cls.__mro__ if base not in data.DataLoader.__mro__]
    named = {name for function in methods(cls) for code in codes_within(function.__code__) for name in code.co_names}
    return not torch_compat.private_names().isdisjoint(named.union(*map(vars, own)))


@functools.lru_cache(256)
def _looks_into_iterators(caller: types.CodeType) -> bool:
    lacking = torch_compat.private_names() - {"_iterator", *dir(LoaderIterator), *dir(DataLoader)}
    return any(not lacking.isdisjoint(code.co_names) for code in codes_within(caller))


def _stand_in_for(loader: Any) -> StandIn:
    _begin()
    dataset, stand_in = loader.dataset, vars(loader).get(_STAND_IN)
    if (served := _by_dataset.get(id(dataset))) is None:
        served = _by_dataset[id(dataset)] = Served(dataset, type(loader).__name__)
        _uses.append(served.use)
    if served in _latest:
        _latest.remove(served)
    _latest.append(served)
    if type(stand_in) is not StandIn or (stand_in.address, stand_in.pid) != (id(loader), _pid):  # or it is a copy's
        stand_in = vars(loader)[_STAND_IN] = StandIn(loader, served)
        _stand_ins.add(stand_in)
    stand_in.served = served
    return stand_in


def _with_a_cache(dataset: Any) -> tuple[Any, str]:
    """What to read in its place, and why if that is the dataset itself."""
    inner = dataset
    while type(inner) is data.Subset:
        inner = inner.dataset
    if type(inner) in in_memory.KINDS:
        return dataset, "it is in memory already"
    options = json.loads(os.environ[SETTINGS]) | ({"threads": 0} if isinstance(dataset, data.IterableDataset) else {})
    try:
        if Graph(Roots(dataset=dataset), follows_code=False, limit=_NEAR).caches or hasattr(
            type(dataset), "_epochless_parts_"
        ):
            return dataset, "the program has a cache of its own"
        return _on_disk_if_possible(dataset, options), ""
    except Exception as error:
        pass_on_interruption(error)
        return dataset, str(error).partition(". ")[0] or type(error).__name__


def _on_disk_if_possible(dataset: Any, options: dict[str, Any]) -> Any:
    try:
        return cached(dataset, **options)
    except (TypeError, ValueError, OSError) as error:
        if not options.get("directory"):
            raise
        _notes.append(f"--directory is not used: {error}")
        del options["directory"]
        return cached(dataset, **options)


def _begin() -> None:
    """Once in each process that runs a loader."""
    global _pid
    if _pid != os.getpid():
        if not _pid:
            os.register_at_fork(after_in_child=lambda: forward_warnings(_notes.append))
        _pid = os.getpid()
        for each in _uses, _by_dataset, _stand_ins, _notes:
            each.clear()
        forward_warnings(_note)
        util.Finalize(None, _end, exitpriority=200)  # also where atexit does not run


def _end() -> None:
    for stand_in in list(_stand_ins):
        stand_in.settle()
    for served in list(_by_dataset.values()):
        served.settle()
    summary.show(_uses, _notes)


def _note(message: str) -> None:
    """Never one of Python's warnings, which the program may turn into errors. Only a worker's trouble cannot wait."""
    if message.startswith(("DataLoader worker", "A forked worker")):
        print(f"epochless: {message}", file=sys.stderr)
    elif message not in _notes:
        _notes.append(message)
