"""Every name of torch's that is not public. A test fails when torch moves one."""

import functools
import inspect
from typing import Any

import torch
from torch._C._autograd import _profiler_enabled as is_profiling
from torch.utils.data._utils import fetch as _fetch
from torch.utils.data._utils import worker as _worker
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _BaseDataLoaderIter as BaseIterator  # Lightning will not pickle these

__all__ = [
    "BaseIterator",
    "collate_tensor_fn",
    "default_collate_fn_map",
    "default_store",
    "is_profiling",
    "loaded_by",
    "pin_memory",
    "reported_length",
    "set_worker_info",
    "shared_descriptor",
    "shared_name",
]


def set_worker_info(id: int, num_workers: int, seed: int, dataset: Any) -> None:
    """What `get_worker_info()` returns from now on."""
    _worker._worker_info = _worker.WorkerInfo(id=id, num_workers=num_workers, seed=seed, dataset=dataset)


def loaded_by(iterator: Any) -> dict[str, Any]:
    """The dataset and the functions of an iterator of torch's that is starting its workers."""
    return {name: vars(iterator).get(f"_{name}") for name in ("dataset", "collate_fn", "worker_init_fn")}


def replace_dataset(iterator: Any, dataset: Any) -> None:
    iterator._dataset = dataset


LOADERS_STATE = frozenset(vars(torch.utils.data.DataLoader([]))) - {"_iterator"}  # type: ignore[arg-type]


@functools.cache
def private_names() -> frozenset[str]:
    """Of the attributes and methods of torch's loader and its iterators."""
    classes = (
        torch.utils.data.DataLoader,
        BaseIterator,
        *(each for each in BaseIterator.__subclasses__() if each.__module__ == BaseIterator.__module__),
    )
    members = (inspect.unwrap(each) for cls in classes for each in vars(cls).values() if inspect.isfunction(each))
    names = {name for each in members for name in each.__code__.co_names}.union(*map(vars, classes))
    return frozenset(name for name in names if name.startswith("_") and not name.endswith("__") and name != "_abc_impl")


def has_patched_loading() -> bool:
    """Whether the program has replaced code that torch's iterators run, and ours would not."""
    modules = _fetch, torch.utils.data.dataloader
    classes = [each for module in modules for each in vars(module).values() if inspect.isclass(each)]
    private = [cls for cls in classes if cls.__name__[0] == "_" and cls.__module__.startswith("torch.")]
    members = [each for cls in private for each in vars(cls).values()]
    members += [torch.utils.data.DataLoader._get_iterator, _worker._worker_loop]
    homes = {str(each.__globals__.get("__name__")).partition(".")[0] for each in members if inspect.isfunction(each)}
    return not homes <= {"torch", "sitecustomize"}


def shared_descriptor(storage: torch.UntypedStorage) -> int | None:
    """The open file behind a storage in shared memory, if it has one."""
    try:
        fd: int = storage._get_shared_fd()  # type: ignore[attr-defined]
    except RuntimeError:
        return None
    return fd if fd >= 0 else None


def shared_name(storage: torch.UntypedStorage) -> str | None:
    """Its name instead, under the sharing strategy "file_system". It has the id of the process that made it."""
    if torch.multiprocessing.get_sharing_strategy() != "file_system" or storage.filename is not None:
        return None
    return bytes(storage._share_filename_cpu_()[1]).decode()


def reported_length(loader: Any) -> int | None:
    """The length that a stream claimed when `len(loader)` was last asked for."""
    return loader._IterableDataset_len_called  # type: ignore[no-any-return]


def default_store() -> Any:
    """The keys and values that the ranks of the process group share."""
    return torch.distributed.distributed_c10d._get_default_store()


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling it does more than call `forward`. It does if it is compiled, too."""
    held, shared = vars(module), vars(torch.nn.modules.module)
    is_hooked = any(map(held.get, _HOOKS)) or any(map(shared.get, _GLOBAL_HOOKS))
    return is_hooked or held.get("_compiled_call_impl") is not None


_HOOKS, _GLOBAL_HOOKS = (
    [name for name in names if name.endswith("_hooks") and "ward" in name]
    for names in (vars(torch.nn.Module()), vars(torch.nn.modules.module))
)
