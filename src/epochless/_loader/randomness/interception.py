"""Seeing this thread's draws from the global generators just before they happen. Other threads are not affected.

A torch function that takes `generator=` is given a stand-in. For any other draw `borrow` is called first.
"""

import functools
import random
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from epochless._code.authors import is_users_module
from epochless._code.bytecode import KEY, Scope, accesses_of
from epochless._system import rng
from epochless._system.signals import ignoring_failure
from epochless._watch import kinds
from epochless._watch.kinds import MISSING, attribute_of

Borrow = Callable[[Any], None]

_TAKE_A_GENERATOR = frozenset(
    {"rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson", "binomial"}
    | {"random_", "uniform_", "normal_", "bernoulli_", "exponential_", "geometric_", "cauchy_", "log_normal_"}
    | {"_standard_gamma", "_sample_dirichlet"}
)
if "generator" in torch.ops.aten.randn_like.overloads():  # in newer versions of torch
    _TAKE_A_GENERATOR |= {"rand_like", "randn_like", "randint_like"}
_DRAW_INSIDE = re.compile(r"dropout|gumbel|fractional|lowrank|lobpcg|attention|kaiming")  # written in Python
_SUGGESTS_DRAWS = re.compile(r"rand|rng", re.IGNORECASE)
_REPORT_CALLS = random.Random, torch.Generator
_LONGEST_LIST = 64


class TorchDraws(TorchFunctionMode):
    """Sends torch's draws to the stand-in for its generator."""

    def __init__(self, borrow: Borrow) -> None:
        super().__init__()
        self._borrow = borrow

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if _draws(name):
            given, cpu = kwargs.get("generator"), torch.default_generator
            if given is not None and given is not cpu:
                self._borrow(given)
            elif not _is_on_the_cpu(args, kwargs):
                for generator in rng.of_cuda():
                    self._borrow(generator)
            elif name in _TAKE_A_GENERATOR and not any(isinstance(each, torch.Generator) for each in args):
                kwargs = kwargs | {"generator": rng.in_this_thread(cpu)}
            else:
                self._borrow(cpu)
        return func(*args, **kwargs)


@functools.cache
def _draws(name: str) -> bool:
    name = name.partition(".")[0]  # as in torch.ops.aten.rand.default
    if name in _TAKE_A_GENERATOR or _DRAW_INSIDE.search(name):
        return True
    with ignoring_failure():
        packet = getattr(torch.ops.aten, name)
        return any(torch.Tag.nondeterministic_seeded in getattr(packet, each).tags for each in packet.overloads())
    return False


def _is_on_the_cpu(args: Any, kwargs: dict[str, Any]) -> bool:
    tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor))
    device = kwargs.get("device")
    if device is None:
        device = next((tensor.device for tensor in tensors), None) or torch.get_default_device()
    return torch.device(device).type == "cpu"


class OtherDraws:
    """A function for `sys.setprofile`. It sees calls into `random` and of a torch generator's methods.
    NumPy's functions do not report their calls, so it looks at what each Python function refers to as it starts."""

    def __init__(self, borrow: Borrow) -> None:
        self._borrow = borrow
        self._used: dict[types.CodeType, tuple[Any, ...]] = {}

    def __call__(self, frame: types.FrameType, event: str, callee: Any) -> None:
        if event == "call":
            used = self._used.get(frame.f_code)
            if used is None:
                used = self._used[frame.f_code] = tuple(_referred_to(frame))
            for generator in used:
                self._borrow(generator)
        elif event == "c_call" and type(callee.__self__) in _REPORT_CALLS and frame.f_globals is not vars(rng):
            self._borrow(rng.module_of(callee.__self__))


def _referred_to(frame: types.FrameType) -> set[Any]:
    """The global generators that a function names, or reaches from its arguments."""
    code, namespace, module = frame.f_code, frame.f_globals, frame.f_globals.get("__name__")
    if str(module).partition(".")[0] in ("epochless", "random") or code.co_name == "<module>":
        return set()
    if not is_users_module(module) and not any(map(_SUGGESTS_DRAWS.search, code.co_names)):
        # Reading the bytecode of all that a library runs would take seconds.
        named = (namespace.get(name) for name in code.co_names)
        return {generator for value in named if callable(value) for generator in _behind(value)}
    found: set[Any] = set()
    scopes = {Scope.GLOBAL: namespace, Scope.LOCAL: frame.f_locals, Scope.IMPORT: sys.modules}
    for chain in accesses_of(code).chains:
        with ignoring_failure():
            value = scopes[chain.scope].get(chain.name, MISSING)
            for step in chain.steps:
                if value is MISSING or step.startswith(KEY) or kinds.kind_of(type(value)) is kinds.Kind.GENERATOR:
                    break
                value = attribute_of(value, step)
            found.update(_behind(value))
    return found


def _behind(value: Any, depth: int = 2) -> Iterator[Any]:
    if type(value) is functools.partial:
        value = [value.func, *value.args, *value.keywords.values()]
    if type(value) in (list, tuple, dict):
        for item in (value.values() if type(value) is dict else value) if depth and len(value) <= _LONGEST_LIST else ():
            yield from _behind(item, depth - 1)
        return
    owner = value.__self__ if type(value) in (types.MethodType, types.BuiltinMethodType) else value
    if any(owner is each for each in (np.random, np.random.seed, np.random.sample, np.random.ranf)):
        yield np.random
    elif owner is not torch.default_generator and rng.is_global(owner):
        yield rng.module_of(owner)
