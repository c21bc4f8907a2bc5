"""Which function a call or a subscript really runs."""

import types
from collections.abc import Callable
from typing import Any

import torch

from epochless._system.torch_compat import has_hooks
from epochless._watch import kinds


class Indexed:
    """Its items come from a function, which Python then calls without a frame in between."""

    __slots__ = ("__getitem__",)

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self.__getitem__ = read


def method(cls: type, name: str) -> Any:
    """None unless it is a plain function. It is looked up each time, since a program may replace it."""
    if type(found := getattr(cls, name, None)) is not types.FunctionType:
        return None
    return found if next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None) is found else None


def behind(callee: Any) -> tuple[Any, Any]:
    """The Python function, or None, and the object that it is given first, or None."""
    cls = type(callee)
    if cls is types.FunctionType:
        return callee, None
    if cls is types.MethodType:
        return callee.__func__ if type(callee.__func__) is types.FunctionType else None, callee.__self__
    if issubclass(cls, torch.nn.Module) and cls.__call__ is torch.nn.Module.__call__:
        return (None, None) if has_hooks(callee) else behind(callee.forward)
    return method(cls, "__call__"), callee


@kinds.per_class
def is_a_dataset(cls: type) -> bool:
    return issubclass(cls, torch.utils.data.Dataset)
