"""Following images through calls, to the operations that have exact forms.

A call that is given an image runs as a copy whose own calls come by here too. A function that has led to no operation
in many calls is left alone.
"""

import collections
import functools
import math
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from epochless._calls import callees, observation
from epochless._code.authors import is_users, package_of
from epochless._codec import images
from epochless._fast import by_name, loading, operations
from epochless._fast import pipeline as fast

Copy = Callable[[types.FunctionType], types.FunctionType | None]

_LEAST_PIXELS = 64 * 64  # below which following costs more than it saves
_PATIENCE, _ROUGHLY = 200, 20  # calls
_WIDEST, _MOST_KNOWN = 16, 4096
_NOTHING, _IMAGE, _TENSOR, _ENHANCER, _SEQUENCE, _DICT = range(6)

progress = 0  # rises with all that `record_of` and `operations.checked` may show

_kinds: dict[type, int] = {}
_forms: dict[Any, Any] = {}  # by function
_tries = collections.Counter[int]()  # by the address of a copy's code, which is kept for good
_fruitful: set[int] = set()
_on_trial: set[int] = set()  # since the last operation
_hopeless: set[Any] = set()  # functions


def _kind_of(cls: type) -> int:
    if len(_kinds) >= _MOST_KNOWN:
        _kinds.clear()
    if cls.__module__.startswith("PIL."):
        kind = _IMAGE if hasattr(cls, "getbands") else _ENHANCER if hasattr(cls, "enhance") else _NOTHING
    elif issubclass(cls, torch.Tensor):
        kind = _TENSOR if cls is torch.Tensor or cls.__module__.startswith("torchvision.") else _NOTHING
    else:
        kind = _SEQUENCE if cls in (list, tuple) else _DICT if cls is dict else _NOTHING
    return _kinds.setdefault(cls, kind)


def has_an_image(values: Any, depth: int = 2) -> bool:
    for value in values:
        if (kind := _kinds.get(type(value))) is None:
            kind = _kind_of(type(value))
        if not kind:
            continue
        if kind == _IMAGE:
            found = math.prod(vars(value).get("_size", (0,))) >= _LEAST_PIXELS  # one that is being copied has none
        elif kind == _TENSOR:
            with torch._C.DisableTorchFunctionSubclass():
                found = value.ndim == 3 and len(value) in (1, 3) and value.numel() >= _LEAST_PIXELS
        elif kind == _SEQUENCE:
            found = depth > 0 and has_an_image(value[:2], depth - 1)
        else:
            found = kind == _ENHANCER or (
                depth > 0 and len(value) <= _WIDEST and has_an_image(value.values(), depth - 1)
            )
        if found:
            return True
    return False


def is_worth_it(code: types.CodeType) -> bool:
    """Whether to run a copy, this time."""
    global progress
    if id(code) in _fruitful:
        return True
    _tries[id(code)] += 1
    if is_on_trial := _tries[id(code)] <= _PATIENCE:
        _on_trial.add(id(code))
        progress += 1
    return is_on_trial


def record_of(code: types.CodeType) -> int | None:
    """Roughly how often a copy has run to no avail. None if it has led to an operation."""
    return None if id(code) in _fruitful else min(_tries[id(code)], _PATIENCE) // _ROUGHLY * _ROUGHLY


def adopt(code: types.CodeType, record: int | None) -> None:
    """That of another process."""
    _tries[id(code)] = max(_tries[id(code)], record or 0)
    if record is None:
        _fruitful.add(id(code))


def prepared(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any], copy_of: Copy, is_a_step: bool = False) -> Any:
    """What makes the call, or None if it is made as it is. An operation has already run. `is_a_step`: of a pipeline,
    which has found no fast form for it."""
    global progress
    while type(callee) is functools.partial:
        callee, args, kwargs = callee.func, (*callee.args, *args), callee.keywords | kwargs
    function, given = images.unbound(callee, args) if type(callee) is types.MethodType else (callee, args)
    if type(function) is types.FunctionType:
        if function in _hopeless:
            return None
        if function.__name__ in operations.WITHOUT_AN_IMAGE and (form := operations.remembered(function)) is not None:
            return functools.partial(form, *given, **kwargs)
    is_by_name = by_name.IMAGE in kwargs and not args and observation.current() is None
    if is_by_name and (rest := by_name.rest_of(callee, 0, False)) is not None:
        _note_the_stack()
        return functools.partial(fast.follow, rest, kwargs)
    if not (has_an_image(given) or (kwargs and has_an_image(kwargs.values()))):
        return None
    if observation.current() is not None or not loading.has_kernels():  # a cached part runs once, and as it is
        return None
    if type(function) in _ROUTINES:
        if (form := _forms.get(function, _forms)) is _forms:
            form = operations.form_of(function)
            progress += form is not None
            _forms.update(
                {function: form} if function.__name__ in operations.NAMES and len(_forms) < _MOST_KNOWN else {}
            )
        if form is not None and (result := form(given, kwargs)) is not NotImplemented:
            _note_the_stack()
            return lambda: result
    elif not is_a_step and len(args) == 1 and not kwargs and fast.takes(callee, args[0]):
        _note_the_stack()
        return functools.partial(fast.call, callee, args[0], waits=True)
    function, owner = callees.behind(callee)
    if function is None or function in _hopeless or function.__globals__.get("__package__") == "epochless._fast":
        return None
    # Pillow's own functions, and any other that touches its pixels, lead to no operation.
    is_a_leaf = "im" in function.__code__.co_names and not is_users(function)
    is_pythons = package_of(function) in sys.stdlib_module_names and not is_users(function)
    if not (is_a_leaf or is_pythons) and (twin := copy_of(function)) is not None and is_worth_it(twin.__code__):
        return functools.partial(twin, *(() if owner is None else (owner,)), *args, **kwargs)
    if is_a_leaf or is_users(function):
        images.load_waiting((*given, *kwargs.values()))
    elif function.__name__ not in operations.NAMES and len(_hopeless) < _MOST_KNOWN:
        _hopeless.add(function)
    return None


def _note_the_stack() -> None:
    global progress
    progress += bool(_on_trial)
    frame = sys._getframe(2) if _on_trial else None
    while frame is not None:
        if id(frame.f_code) in _tries:
            _fruitful.add(id(frame.f_code))
        frame = frame.f_back
    _on_trial.clear()


_ROUTINES = types.FunctionType, types.BuiltinFunctionType, type
