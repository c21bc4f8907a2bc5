"""torchvision's containers that draw which of their steps run, such as `RandomApply`.

Their own code does the drawing, on a twin whose steps are ours. So it must only pass the image on, which is told by the
names that it uses.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from epochless._code.authors import is_users, package_of
from epochless._system.torch_compat import has_hooks

_LOOK_AT_NO_IMAGE = frozenset(
    "p transforms len int list range torch rand randperm multinomial tensor random shuffle choices".split()  # noqa: SIM905
)


def is_one(step: Any) -> bool:
    method = _method_of(cls := type(step))
    if type(method) is not types.FunctionType or not _only_passes_on(method) or is_users(cls):
        return False
    is_hooked = isinstance(step, torch.nn.Module) and (has_hooks(step) or "forward" in vars(step))
    return not is_hooked and type(getattr(step, "transforms", None)) in (list, tuple, torch.nn.ModuleList)


def through(step: Any, value: Any, run: Callable[[Any, Any], Any]) -> Any:
    """`step(value)`, with `run(inner, value)` for each call of a step inside."""
    twin = object.__new__(type(step))
    vars(twin).update(vars(step), transforms=[functools.partial(run, each) for each in step.transforms])
    return _method_of(type(step))(twin, value)


def _method_of(cls: Any) -> Any:
    return cls.forward if cls.__call__ is torch.nn.Module.__call__ else cls.__call__


@functools.lru_cache(1024)
def _only_passes_on(method: types.FunctionType) -> bool:
    code = method.__code__
    is_flat = not any(type(each) is types.CodeType for each in code.co_consts)
    is_stock = package_of(method) == "torchvision" and not is_users(method)
    return is_stock and is_flat and "transforms" in code.co_names and _LOOK_AT_NO_IMAGE.issuperset(code.co_names)
