"""What is known about installed libraries: which code is theirs, and which of their state is no edit.

Classes are known by package and name, so nothing here imports a library.
"""

import functools
import io
import sys
import sysconfig
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from epochless._codec.classes import MAIN
from epochless._system.signals import ignoring_failure

# Attributes that a library fills or changes as it is used.
_INNER_STATE = {
    "albumentations.BasicTransform": {"params", "applied_config"},
    "http.CookieJar": {"_now"},  # the second of the latest request
    "http.CookiePolicy": {"_now"},
    "monai.TraceableTransform": {"_tracing"},
    "requests.HTTPAdapter": {"poolmanager", "proxy_manager"},
    "torch_geometric.InMemoryDataset": {"_data_list"},
    "torch_geometric.BaseStorage": {"_parent", "_cached_attr"},
    "transformers.PreTrainedTokenizerBase": {"deprecation_warnings"},
    "xarray.AbstractDataStore": {"lock"},
    "xarray.BackendArray": {"lock"},
    "xarray.CachingFileManager": {"_lock", "_cache", "_manager_id", "_key", "_ref_counter"},
    "xarray.DataArray": {"_cache", "_close"},
    "xarray.Dataset": {"_cache", "_close"},
    "xarray.DataTree": {"_cache", "_close"},
    "zipfile.ZipFile": {"_fileRefCnt"},
}
# Of those, the ones that hold copies of the data: a worker drops them at an edit.
_DERIVED = {"torch_geometric.InMemoryDataset": {"_data_list"}}
# Attributes that turn from None into an empty dict when they are first read.
_MADE_ON_DEMAND = {"xarray": ("_attrs", "_encoding")}
# Attributes that workers must be told of, and that do not decide what a sample is.
_NO_PART_OF_A_SAMPLE = {"requests.Session": {"cookies"}}
# Attributes that hold a way to some data until the first read, and the data from then on.
_LOADED_LAZILY = {"xarray.MemoryCachedArray": {"array"}}
# Clients of servers: their pools, tokens and statistics change with every request.
_CLIENTS = frozenset(
    "aiohttp azure botocore gcsfs httpcore httpx minio pymongo redis s3fs sqlalchemy urllib3 valkey".split()  # noqa: SIM905
)


def is_users_module(name: Any) -> bool:
    """Whether a module is the program's own, and not Python's or an installed package's."""
    if name in MAIN or not isinstance(name, str):
        return True
    package = name.partition(".")[0]
    module = sys.modules.get(name) or sys.modules.get(package)
    if module is None or package == "epochless":
        return module is None and package not in sys.stdlib_module_names
    file = getattr(module, "__dict__", {}).get("__file__")
    if file is None and package != name:
        return is_users_module(package)
    file = file or next(iter(getattr(module, "__dict__", {}).get("__path__") or ()), None)
    return package not in sys.stdlib_module_names if file is None else not _is_installed(str(file))


@functools.lru_cache(4096)
def _is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file or file.startswith(sysconfig.get_path("stdlib"))


def is_users(definition: type | types.FunctionType) -> bool:
    """A function belongs where it was written, whatever name a decorator has given it."""
    if isinstance(definition, types.FunctionType):
        return is_users_module(definition.__globals__.get("__name__"))
    return is_users_module(definition.__module__)


def _tags(cls: type) -> list[str]:
    return [f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__ if not is_users(base)]


def _listed(table: dict[str, set[str]], cls: type) -> frozenset[str]:
    return frozenset().union(*(table.get(tag, ()) for tag in _tags(cls)))


class StandIn:
    """Counts in the place of an attribute's value, by what `describe` says of that value."""

    __slots__ = "describe", "value"

    def __init__(self, value: Any, describe: Callable[[Any], Any]) -> None:
        self.value, self.describe = value, describe


class Traits:
    """What the tables say of one class."""

    def __init__(self, cls: type) -> None:
        tags = _tags(cls)
        packages = {tag.partition(".")[0] for tag in tags}
        lazy = (
            name
            for base in cls.__mro__
            if not is_users(base) and base.__module__.partition(".")[0] not in ("torch", "epochless")
            for name, member in vars(base).items()
            if isinstance(member, functools.cached_property)
        )
        self.users = is_users(cls) or cls.__name__ in ("Roots", "Namespace", "SimpleNamespace")  # the user fills it
        self.inner_state = _listed(_INNER_STATE, cls).union(lazy)
        self.derived = _listed(_DERIVED, cls)
        self.no_part_of_a_sample = _listed(_NO_PART_OF_A_SAMPLE, cls)
        self.loaded_lazily = _listed(_LOADED_LAZILY, cls)
        self.is_client = not self.users and bool(packages & _CLIENTS)
        self._made_on_demand = [name for package in packages for name in _MADE_ON_DEMAND.get(package, ())]
        self._is_tokenizer = "transformers.PreTrainedTokenizerBase" in tags
        self.adapted = bool(self.inner_state or self._made_on_demand or self.no_part_of_a_sample)
        self.describe: Callable[[Any, bool], Any] | None = next(filter(None, map(_DESCRIPTIONS.get, tags)), None)

    def visible(self, found: dict[str, Any]) -> dict[str, Any]:
        """An object's attributes without its inner state."""
        if not self.adapted:
            return found
        found = {name: value for name, value in found.items() if name not in self.inner_state}
        for name in self._made_on_demand:
            if found.get(name) is None or (type(found[name]) is dict and not found[name]):
                found.pop(name, None)
        if self._is_tokenizer and hasattr(found.get("_tokenizer"), "to_str"):
            found["_tokenizer"] = StandIn(found["_tokenizer"], _describe_tokenizer)
        return found


traits_of: Callable[[type], Traits] = functools.lru_cache(4096)(Traits)


def files_behind(handle: Any) -> list[str] | None:
    """Those that an open file or an SQLite connection reads. None for anything else."""
    with ignoring_failure():  # it may be closed, or another thread's
        if issubclass(type(handle), io.IOBase) and hasattr(handle, "name"):
            return [str(handle.name)] if "r" in getattr(handle, "mode", "r") else []
        if type(handle).__module__ == "sqlite3" and type(handle).__name__ in ("Connection", "Cursor"):
            return [row[2] for row in getattr(handle, "connection", handle).execute("PRAGMA database_list")]
    return None


def _describe_tokenizer(backend: Any) -> Any:
    """The wrapper sets padding and truncation anew in every call. They come first in a text of many megabytes."""
    with ignoring_failure():  # a step that is written in Python cannot be described, and pickling reports that
        text = backend.to_str()
        return text[text.index('"added_tokens"') :]
    return backend


def _describe_hdf5(item: Any, portable: bool) -> Any:
    """By name, like any file: its contents are not read."""
    return ("hdf5", item.file.filename, item.name) if item else ("hdf5", None, None)


def _describe_table(table: Any, portable: bool) -> Any:
    """By its values. pandas keeps caches, and joins columns into blocks when it sees fit."""
    extra = table.attrs, [getattr(table, name, None) for name in table._metadata]
    if table.ndim == 1:
        return table.index, _describe_column(table, portable), extra
    dtypes = set(table.dtypes)
    if len(dtypes) == 1 and isinstance(dtype := dtypes.pop(), np.dtype) and not dtype.hasobject:
        return table.index, table.columns, table.to_numpy().T, extra
    return table.index, table.columns, [_describe_column(column, portable) for _, column in table.items()], extra


def _describe_index(index: Any, portable: bool) -> Any:
    if type(index).__name__ == "RangeIndex":
        return list(index.names), index.start, index.stop, index.step
    if type(index).__name__ == "MultiIndex":
        return list(index.names), list(index.levels), [np.asarray(codes) for codes in index.codes]
    return list(index.names), _describe_column(index, portable)


def _describe_column(column: Any, portable: bool) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else _describe_values(column.array, portable)


def _describe_values(values: Any, portable: bool) -> Any:
    dtype = str(values.dtype)
    if dtype == "category":
        return values.codes, values.categories, values.ordered
    if hasattr(values, "asi8"):
        return dtype, values.asi8
    if not portable and hasattr(values, "_pa_array"):  # which cannot change, so it need not be read
        return dtype, values._pa_array
    if getattr(values.dtype, "numpy_dtype", np.dtype(object)).kind in "biuf":
        return dtype, values.isna(), values.to_numpy(values.dtype.numpy_dtype, na_value=0)
    return dtype, values.to_numpy(object)


def _describe_groups(groups: Any, portable: bool) -> Any:
    return sorted((name, value) for name, value in vars(groups).items() if name[0] != "_" or name == "_selection")


# Plain values that stand for an object. `portable` asks for ones that mean the same to another run.
_DESCRIPTIONS: dict[str, Callable[[Any, bool], Any]] = {
    "h5py.HLObject": _describe_hdf5,
    "pandas.NDFrame": _describe_table,
    "pandas.Index": _describe_index,
    "pandas.ExtensionArray": _describe_values,
    "pandas.GroupBy": _describe_groups,
}
