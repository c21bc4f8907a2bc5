"""Whether using a value may draw random numbers, as far as can be told without running it."""

import functools
import inspect
import random
import re
import types
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from epochless._code import code
from epochless._code.authors import is_users, package_of
from epochless._code.bytecode import KEY, Scope, accesses_of
from epochless._plan import pipelines
from epochless._watch import kinds
from epochless._watch.kinds import MISSING, Kind

METHODS = frozenset({"uniform_", "normal_", "bernoulli_", "random_", "exponential_"})
GENERATOR_MAKERS = frozenset({"default_rng", "RandomState", "Random", "Generator"})

_FUNCTIONS = re.compile(
    r"rand(n|int|perm)?(_like)?|random_.*|bernoulli|multinomial|poisson|normal|dropout.*|urandom"
    r"|[gs]et_rng_state|(initial_|manual_)?seed"
)
_PRIMITIVES = METHODS | {"rand", "randn", "randint", "randperm", "random"}
_RANDOM_NAMES = re.compile(r"Rand|Mask|Jitter|Aug|OneOf|SomeOf|Noise|Shuffle|Drop|Sampl|Perturb")
_FIXED_BY_EXCEPTION = frozenset({"torchvision", "albumentations", "imgaug", "audiomentations"})  # most of these draw
_RANDOM_BY_NAME = frozenset({"torchaudio", "torch_geometric", "timm", "kornia", "torchio"})
_LONGEST_LIST = 64


def attribute_of(owner: Any, name: str, start: type | None = None) -> Any:
    """Without running any code. A property comes as a method. With `start`, as `super()` in that class finds it."""
    if isinstance(owner, types.ModuleType):
        return getattr(owner, name, MISSING) if name == "random" else vars(owner).get(name, MISSING)
    cls = owner if isinstance(owner, type) else type(owner)
    if start is not None:
        bases = cls.__mro__[cls.__mro__.index(start) + 1 :] if start in cls.__mro__ else ()
        member = next((vars(base)[name] for base in bases if name in vars(base)), MISSING)
    elif name in (held := kinds.attributes(owner) if cls is not owner else {}):
        return held[name]
    elif name in (modules := held.get("_modules") or {}):
        return modules[name]
    else:
        member = inspect.getattr_static(cls, name, MISSING)
    function = code.without_descriptor(member)
    if not isinstance(function, types.FunctionType) or isinstance(member, staticmethod):
        return function
    if isinstance(member, classmethod):
        return types.MethodType(function, cls)
    return function if owner is cls else types.MethodType(function, owner)


def is_a_source(value: Any) -> bool:
    """Whether all that is taken from it draws."""
    return value is random or value is np.random or kinds.kind_of(type(value)) is Kind.GENERATOR


def is_a_dataset(value: Any) -> bool:
    cls = type(value)
    reads = isinstance(getattr(cls, "__getitem__", None), types.FunctionType) and not callable(value)
    return reads and (is_users(cls) or any(base.__name__ == "Dataset" for base in cls.__mro__[1:]))


@dataclass
class _Search:
    """The state of one question."""

    pipelines_too: bool
    seen: set[Any] = field(default_factory=set)
    reached: list[tuple[types.FunctionType, Any]] | None = None  # if they are wanted, the search never ends early


def may_draw(value: Any, pipelines_too: bool = False) -> bool:
    """With `pipelines_too`, also whether it may apply a `Compose` that starts with fixed steps."""
    return _draws(value, _Search(pipelines_too))


def functions_behind(value: Any) -> list[tuple[types.FunctionType, Any]]:
    """Those of the user's that calling it may run, each with its `self`."""
    search = _Search(False, reached=[])
    _draws(value, search)
    return search.reached or []


def _draws(value: Any, search: _Search) -> bool:
    return _value_draws(value, search) and search.reached is None


def _value_draws(value: Any, search: _Search) -> bool:
    key = (id(value.__func__), id(value.__self__)) if isinstance(value, types.MethodType) else id(value)
    if kinds.kind_of(type(value)) is Kind.ATOM or key in search.seen:
        return False
    search.seen.add(key)
    if is_a_source(value) or (
        isinstance(value, types.MethodType | types.BuiltinMethodType) and is_a_source(value.__self__)
    ):
        return True
    if type(value) in (list, tuple, dict):
        items = list(value.values() if type(value) is dict else value) if len(value) <= _LONGEST_LIST else []
        return any(_draws(item, search) for item in items if callable(item) or type(item) in (list, tuple, dict))
    if isinstance(value, functools.partial):
        return _draws([value.func, *value.args, *value.keywords.values()], search)
    if isinstance(value, types.MethodType):
        return _method_draws(value.__func__, value.__self__, search)
    if isinstance(value, type):
        return _is_of_a_library_that_draws(value) or _calls_draw(value, None, search)
    if isinstance(value, types.FunctionType) and any(map(is_users, code.functions_in(value))):
        return any(_function_draws(function, None, search) for function in code.functions_in(value))
    if isinstance(value, types.FunctionType) and not _PRIMITIVES.isdisjoint(value.__code__.co_names):
        return True  # a library's, such as `RandomCrop.get_params`
    if inspect.isroutine(value) or hasattr(value, "__self__"):
        return is_a_source(getattr(value, "__self__", None)) or bool(
            _FUNCTIONS.fullmatch(getattr(value, "__name__", ""))
        )
    return callable(value) and _object_draws(value, search)


def _method_draws(function: Any, receiver: Any, search: _Search) -> bool:
    if not isinstance(function, types.FunctionType):
        return False  # a memoized one, whose result is kept anyway
    if not is_users(function) and not is_a_dataset(receiver):
        return _is_of_a_library_that_draws(receiver if isinstance(receiver, type) else type(receiver))
    return any(_function_draws(inner, receiver, search) for inner in code.functions_in(function))


def _object_draws(value: Any, search: _Search) -> bool:
    cls = type(value)
    if hasattr(cls, "_epochless_handle_"):
        return False
    if (inside := pipelines.steps_inside(value)) is not None:
        wanted = search.pipelines_too and bool(pipelines.fixed_start(value))
        return wanted or any(_draws(step, search) for step in inside)
    if pipelines.is_fixed(value):
        return False
    if (wrapped := kinds.instance_dict(value).get("__wrapped__")) is not None:
        return _draws(wrapped, search)
    return _is_of_a_library_that_draws(cls) or _calls_draw(cls, value, search)


def _calls_draw(cls: type, instance: Any, search: _Search) -> bool:
    methods = (inspect.getattr_static(cls, name, None) for name in ("__call__", "forward"))
    functions = (function for method in methods for function in code.functions_in(method))
    return any(is_users(function) and _function_draws(function, instance, search) for function in functions)


def _is_of_a_library_that_draws(cls: type) -> bool:
    if pipelines.is_fixed_class(cls):
        return False
    for base in cls.__mro__:
        package, module = package_of(base), base.__module__
        if package in _FIXED_BY_EXCEPTION and (package != "torchvision" or ".transforms" in module):
            return base.__name__ not in ("Compose", "ToTensorV2", "InterpolationMode", "StandardTransform")
        if package == "monai" and base.__name__ == "RandomizableTrait":
            return True
        if package in _RANDOM_BY_NAME and _RANDOM_NAMES.search(base.__name__):
            return True
    return cls.__name__ in (*GENERATOR_MAKERS, "SystemRandom") and not is_users(cls)


def _function_draws(function: types.FunctionType, receiver: Any, search: _Search) -> bool:
    parts, accesses = function.__code__, accesses_of(function.__code__)
    if search.reached is not None:
        search.reached.append((function, receiver))
    known = dict(zip(parts.co_freevars, map(kinds.cell_value, function.__closure__ or ()), strict=True))
    known |= kinds.defaults(function) | (
        {parts.co_varnames[0]: receiver} if receiver is not None and parts.co_argcount else {}
    )
    if accesses.uses_super and "__class__" in known and receiver is not None:
        inherited = [attribute_of(receiver, name, known["__class__"]) for name in sorted(accesses.names)]
        if any(_draws(method, search) for method in inherited if isinstance(method, types.MethodType)):
            return True
    for chain in accesses.chains:
        value = (function.__globals__ if chain.scope is Scope.GLOBAL else known).get(chain.name, MISSING)
        if chain.scope is Scope.IMPORT:
            value = random if "random" in (chain.name, *chain.steps) else MISSING
        for step in chain.steps:
            if value is MISSING or is_a_source(value) or step.startswith(KEY):
                break
            value = attribute_of(value, step)
        if value is MISSING or chain.name == "__class__" or value is receiver:
            continue
        if _draws(attribute_of(value, "__getitem__") if is_a_dataset(value) else value, search):
            return True
    return not METHODS.isdisjoint(accesses.names)
