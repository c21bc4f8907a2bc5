"""Exact forms of the operations that all transforms end in, whoever calls them.

    def form(real, *args, **kwargs)

gives what `real(*args, **kwargs)` would, or NotImplemented. It changes nothing, so one that raises has only declined.
Adding one takes a function under `@operation`, whose trials are compared with the installed library before it is used.
"""

import dis
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from epochless._code.authors import is_users
from epochless._codec import images
from epochless._system.signals import ignoring_failure, pass_on_interruption

Form = Callable[..., Any]
Trials = Callable[[Any], Iterable[tuple[Any, ...]]]  # arguments, given an image


class Operation(NamedTuple):
    """One entry."""

    form: Form
    trials: Trials
    for_tensors: bool


_MOST_TABLES = 64

_BY_NAME: dict[str, Operation] = {}
NAMES: set[str] = set()  # the last part of each
_agrees: dict[Any, bool] = {}  # by the real function


def operation(name: str, trials: Trials, for_tensors: bool = False) -> Callable[[Form], Form]:
    def register(form: Form) -> Form:
        _BY_NAME[name] = Operation(form, trials, for_tensors)
        NAMES.add(name.rpartition(".")[2])
        return form

    return register


def form_of(function: Any) -> Callable[[tuple[Any, ...], dict[str, Any]], Any] | None:
    """By where it was defined, whatever name it has here."""
    if getattr(function, "__name__", None) not in NAMES:
        return None
    if hasattr(function, "__code__") and (is_users(function) or function.__code__.co_name != function.__name__):
        return None  # a wrapper only bears the name
    entry = _BY_NAME.get(f"{function.__module__}.{function.__qualname__}")
    return functools.partial(_attempt, entry.form, function) if entry and _is_exact(function, entry) else None


WITHOUT_AN_IMAGE = frozenset({"_augmentation_space"})


@functools.cache
def remembered(function: Any) -> Form | None:
    """For the table of magnitudes that torchvision's RandAugment and its kin build anew for each image."""
    if not function.__module__.startswith("torchvision.") or is_users(function):
        return None
    tables: dict[Any, Any] = {}

    def table_of(step: Any, *args: Any, **kwargs: Any) -> Any:
        caller = str(sys._getframe(1).f_globals.get("__name__"))  # any other might change the table
        if kwargs or not caller.startswith("torchvision.") or len(tables) > _MOST_TABLES:
            return function(step, *args, **kwargs)
        if (key := (type(step), repr(args), torch.get_default_dtype())) not in tables:
            tables[key] = function(step, *args)
        return tables[key]

    reads_the_step = any("self" in str(each.argval) for each in dis.get_instructions(function))
    return None if reads_the_step else table_of


def checked() -> list[str]:
    return [f"{function.__module__}.{function.__qualname__}" for function in list(_agrees)]


def check(name: str) -> bool:
    """Whether the operation of that name will be used. Its library has been imported."""
    module = next(each for each in (name.rsplit(".", 1)[0], name.rsplit(".", 2)[0]) if each in sys.modules)
    return form_of(functools.reduce(getattr, name[len(module) + 1 :].split("."), sys.modules[module])) is not None


def _attempt(form: Form, real: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return form(real, *args, **kwargs)
    except Exception as error:  # the real one will raise in its own words
        pass_on_interruption(error)
        return NotImplemented


def _is_exact(real: Any, entry: Operation) -> bool:
    if real not in _agrees:
        verdicts = {False}
        with ignoring_failure():
            verdicts = {
                _seen(found) == _seen(real(*theirs))
                for ours, theirs in _pairs_of_images(entry.for_tensors)
                for ours, theirs in zip(entry.trials(ours), entry.trials(theirs), strict=True)
                if (found := _attempt(entry.form, real, ours, {})) is not NotImplemented
            }
        _agrees[real] = verdicts == {True}
    return _agrees[real]


def _pairs_of_images(as_tensors: bool) -> Iterable[tuple[Any, Any]]:
    """Noise, and noise of little contrast."""
    for mode, size, least, span in ("RGB", (67, 45), 0, 256), ("RGB", (32, 40), 90, 37), ("L", (41, 53), 3, 201):
        array = np.random.default_rng(0).integers(least, least + span, (*size[::-1], len(mode)), np.uint8)
        if as_tensors:
            tensor = torch.from_numpy(array).permute(2, 0, 1)
            yield from ((each, each) for each in (tensor, tensor.contiguous()))
        else:
            attributes = {"info": {"dpi": (72, 72), "icc_profile": b"none", "exif": b""}}
            real = images.rebuild_image(array, mode, size, None, attributes, None, None)
            yield images.waiting_image(images.Array(array), mode, size, dict(real.info)), real


def _seen(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return type(value), value.stride(), _seen(value.numpy())
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.strides, value.flags.writeable, value.tobytes()
    if images.is_image(value):
        return type(value), value.mode, value.size, value.info, value.format, value.tobytes()
    return (
        (type(value), {name: _seen(item) for name, item in vars(value).items()})
        if hasattr(value, "__dict__")
        else value
    )
