"""The program keeps its loader and its dataset, as torch made them. Only the iterator comes from a loader of ours."""

import json
import os
import sys
import time
import weakref
from collections.abc import Callable
from multiprocessing import util
from typing import Any

from torch.utils import data

from epochless._api.dataset import cached
from epochless._code.bytecode import codes_within
from epochless._code.code import methods
from epochless._codec.batch import in_memory
from epochless._loader.dataloader import DataLoader
from epochless._run import summary
from epochless._run.launch import SETTINGS
from epochless._run.summary import Use
from epochless._system import torch_compat
from epochless._system.signals import pass_on_interruption
from epochless._system.warnings import forward_warnings
from epochless._watch import kinds
from epochless._watch.paths import Roots
from epochless._watch.walk import Graph

_SPARE = 4  # caches that outlast their loaders, for programs that make new ones in each epoch
_NEAR = 16  # objects among which the program's own cache is looked for

_uses: list[Use] = []
_by_dataset: dict[int, Use] = {}  # the latest last. Each keeps its dataset, and so that address, alive
_stand_ins: dict[int, DataLoader[Any]] = {}  # by the address of the program's loader
_notes: list[str] = []
_pid = 0  # of the process that those belong to


def iterator_for(loader: Any) -> Any:
    """None if torch's is to run."""
    if _is_left_alone(loader) or relies_on_torchs_insides(type(loader)) or "_get_iterator" in vars(loader):
        return None
    use = _use_of(loader)
    if (ours := _stand_ins.get(id(loader))) is None:
        ours = _stand_ins[id(loader)] = DataLoader([])  # type: ignore[arg-type]
        weakref.finalize(loader, _let_go, use, id(loader)).atexit = False
        use.add(ours)
    elif loader._iterator is None and ours.persistent_workers:  # which is how Lightning ends the workers
        ours.close()
    vars(ours).update({name: value for name, value in vars(loader).items() if name in torch_compat.LOADERS_STATE})
    vars(ours)["dataset"] = use.served
    iterator = iter(ours)
    if ours.persistent_workers:
        loader._iterator = iterator
    return iterator


def _let_go(use: Use, address: int) -> None:
    use.settle(_stand_ins.pop(address))


def give_a_cache(iterator: Any, loader: Any) -> None:
    """To one of torch's, before it starts its workers."""
    if not _is_left_alone(loader):
        use = iterator._epochless_use = _use_of(loader)
        use.keeps_torchs_loader = True
        torch_compat.replace_dataset(iterator, use.served)


def timed(iterator: Any, advance: Callable[[Any], Any]) -> Any:
    use, started = vars(iterator).get("_epochless_use"), time.perf_counter()
    batch = advance(iterator)
    if use is not None:
        use.batches, use.waited = use.batches + 1, use.waited + time.perf_counter() - started
    return batch


def _is_left_alone(loader: Any) -> bool:
    is_a_pipe = isinstance(loader.dataset, data.IterDataPipe | data.MapDataPipe)
    return isinstance(loader, DataLoader) or is_a_pipe or data.get_worker_info() is not None


@kinds.per_class
def relies_on_torchs_insides(cls: type) -> bool:
    own = [base for base in cls.__mro__ if base not in data.DataLoader.__mro__]
    named = {name for function in methods(cls) for code in codes_within(function.__code__) for name in code.co_names}
    return not torch_compat.private_names().isdisjoint(named.union(*map(vars, own)))


def _use_of(loader: Any) -> Use:
    _begin()
    dataset = loader.dataset
    if (use := _by_dataset.pop(id(dataset), None)) is None:
        use = Use(dataset, *_with_a_cache(dataset), type(loader).__name__)
        _uses.append(use)
    _by_dataset[id(dataset)] = use
    use.loaders.add(loader)
    for key in [key for key, each in _by_dataset.items() if not each.loaders][:-_SPARE]:
        _by_dataset.pop(key).retire()
    return use


def _with_a_cache(dataset: Any) -> tuple[Any, str]:
    """What to read in its place, and why if that is the dataset itself."""
    inner = dataset
    while type(inner) is data.Subset:
        inner = inner.dataset
    if type(inner) in in_memory.KINDS:
        return dataset, "it is in memory already"
    options = json.loads(os.environ.get(SETTINGS, "{}")) | (
        {"threads": 0} if isinstance(dataset, data.IterableDataset) else {}
    )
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
        _notes.append(f"--directory is not used. {error}")
        del options["directory"]
        return cached(dataset, **options)


def _begin() -> None:
    """Once in each process that runs a loader."""
    global _pid
    if _pid != os.getpid():
        _pid = os.getpid()
        for each in _uses, _by_dataset, _notes:
            each.clear()
        forward_warnings(_note)
        util.Finalize(None, lambda: summary.show(_uses, _notes), exitpriority=200)  # also where atexit does not run


def _note(message: str) -> None:
    """Never one of Python's warnings, which the program may turn into errors. Only a worker's trouble cannot wait."""
    if message.startswith(("DataLoader worker", "A forked worker")):
        print(f"epochless: {message}", file=sys.stderr)
    elif message not in _notes:
        _notes.append(message)


os.register_at_fork(after_in_child=lambda: forward_warnings(_notes.append))
