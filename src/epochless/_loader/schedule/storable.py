"""A user's values in a form that `torch.load(weights_only=True)` reads, which has no NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_NUMPY = "__epochless_numpy__"


def without_numpy(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject and value.dtype.names is None:
        data = torch.from_numpy(np.frombuffer(bytearray(value.tobytes()), np.uint8))
        return {
            _NUMPY: value.dtype.str,
            "shape": list(value.shape),
            "scalar": isinstance(value, np.generic),
            "data": data,
        }
    if type(value) is list and value and isinstance(value[0], np.number) and len(set(map(type, value))) == 1:
        return without_numpy(np.array(value)) | {"list": True}
    return _map_items(without_numpy, value)


def restored(value: Any) -> Any:
    """It shares no container, array or tensor with the stored value."""
    if type(value) is dict and _NUMPY in value:
        array = value["data"].cpu().numpy().copy().view(value[_NUMPY]).reshape(value["shape"])
        return list(array) if value.get("list") else array[()] if value["scalar"] else array
    return value.detach().cpu().clone() if type(value) is torch.Tensor else _map_items(restored, value)


def same(this: Any, that: Any) -> bool:
    if isinstance(this, torch.Tensor | np.ndarray) or isinstance(that, torch.Tensor | np.ndarray):
        return type(this) is type(that) and this.tolist() == that.tolist()
    if isinstance(this, dict) and isinstance(that, dict):
        return this.keys() == that.keys() and all(same(this[key], that[key]) for key in this)
    if isinstance(this, list | tuple) and isinstance(that, list | tuple):
        return len(this) == len(that) and all(map(same, this, that))
    return bool(this == that)


def _map_items(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: function(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(value if set(map(type, value)) <= {int, float, str} else map(function, value))
    return value
