"""Turning what people index with into keys."""

import inspect
import numbers
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from epochless._store.shm.cache_store import Key
from epochless._watch.digest import NotPortable, digest


def canonical(key: Any) -> Any:
    """One spelling for keys that mean the same: NumPy scalars and 0-d tensors become Python's own."""
    if type(key) in (int, str):
        return key
    if isinstance(key, np.generic) or (isinstance(key, np.ndarray | torch.Tensor) and key.ndim == 0):
        return key.item()
    if type(key) is tuple:
        return tuple(map(canonical, key))
    return key


def normalised(index: Any, source: Any) -> Any:
    """Canonical, and counted from the front."""
    index = canonical(index)
    if type(index) is int and index < 0 and hasattr(source, "__len__") and not isinstance(source, Mapping):
        return index + len(source) if -index <= len(source) else index
    return index


def key_of(index: Any, dense: int) -> Key | None:
    """None for what selects several samples, or has no digest."""
    if type(index) is int and 0 <= index < dense:
        return index
    try:
        return None if isinstance(index, slice | list | range | np.ndarray | torch.Tensor) else digest(index)
    except NotPortable:
        return None


def mapping_digest(key: Any) -> bytes:
    """Equal for keys that a dict takes as equal, such as 1, 1.0 and True."""
    hash(key)
    return digest(_as_dict_sees_it(key))


def _as_dict_sees_it(key: Any) -> Any:
    key = canonical(key)
    if isinstance(key, str):
        return str.__str__(key) + ""
    if isinstance(key, bytes):
        return bytes(key)
    if isinstance(key, int):
        return int(operator.index(key))
    if isinstance(key, numbers.Number):
        number: Any = key
        try:
            above, below = number.real.as_integer_ratio()
        except (OverflowError, ValueError):  # infinity and nan
            return complex(number)
        return complex(number) if number.imag else above if below == 1 else ["ratio", above, below]
    if isinstance(key, tuple):
        return tuple(map(_as_dict_sees_it, key))
    if isinstance(key, frozenset):
        return frozenset(map(mapping_digest, key))
    by_identity = inspect.getattr_static(type(key), "__eq__") is vars(object)["__eq__"] or isinstance(key, torch.Tensor)
    if by_identity and not (key is None or isinstance(key, type) or hasattr(type(key), "_member_map_")):
        raise TypeError(
            f"A {type(key).__name__} compares by identity, which means nothing in another process. "
            "Use a number, text or a tuple of them as the key."
        )
    return key


def listed_indices(indices: Any, dataset: Any) -> list[Any]:
    """One index or key, several, a slice, a mask, or what `nonzero` and `where` return, as a list."""
    indices = canonical(indices)
    if isinstance(indices, slice):
        return list(range(len(dataset))[indices])
    if isinstance(indices, str | bytes) or not isinstance(indices, Iterable):
        return [indices]
    if isinstance(indices, tuple) and len(indices) == 1 and isinstance(indices[0], np.ndarray | torch.Tensor):
        indices = indices[0]
    if isinstance(indices, np.ndarray | torch.Tensor):
        indices = indices.reshape(-1).tolist()
    listed = list(map(canonical, indices))
    if set(map(type, listed)) == {bool}:
        return [index for index, chosen in enumerate(listed) if chosen]
    # A tuple may be one key or several, and forgetting too much does no harm.
    return [*listed, indices] if isinstance(indices, tuple) else listed
