"""A *preset* is an object that only hands its arguments to the `Compose` that it holds."""

import types
from typing import Any

import torch

from epochless._code.bytecode import attribute_called
from epochless._system.torch_compat import has_hooks
from epochless._watch import kinds


def opened(value: Any) -> Any:
    """The pipeline inside a preset, and any other value as it is."""
    name = _attribute_of(cls := type(value))
    if name is None or (isinstance(value, torch.nn.Module) and (has_hooks(value) or "forward" in vars(value))):
        return value
    held = kinds.instance_dict(value)
    inner = held.get(name, held.get("_modules", {}).get(name))
    return inner if type(inner).__name__ == "Compose" and not hasattr(cls, name) else value


def _attribute_of(cls: Any) -> str | None:
    method = cls.forward if cls.__call__ is torch.nn.Module.__call__ else cls.__call__
    is_plain = type(method) is types.FunctionType and not method.__defaults__
    return attribute_called(method.__code__) if is_plain else None
