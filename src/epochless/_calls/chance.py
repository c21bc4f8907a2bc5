"""The functions whose results differ from call to call. They are known by object, so an alias changes nothing."""

import datetime
import enum
import functools
import os
import random
import secrets
import sys
import time
import types
import uuid
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from epochless import _libraries as libraries
from epochless._watch import kinds


class Chance(enum.Enum):
    """How a function's result may vary."""

    DRAWS = enum.auto()  # from one of torch's generators, which then shows it
    HIDDEN = enum.auto()  # with the clock, the system's entropy, or a generator that Python cannot see
    MAKES = enum.auto()  # a generator, from entropy unless it is given a seed
    SEEDS = enum.auto()  # a global generator
    SAVES = enum.auto()  # the state of one
    RESTORES = enum.auto()
    ASKS = enum.auto()  # which process this is


def _all_of(owner: Any, names: str) -> list[Any]:
    return [getattr(owner, name) for name in names.split() if hasattr(owner, name)]


_CLOCKS = " ".join(f"{name} {name}_ns" for name in ("time", "monotonic", "perf_counter", "process_time", "thread_time"))
_KNOWN = {
    Chance.DRAWS: [
        *_all_of(torch, "rand randn randint randperm rand_like randn_like randint_like bernoulli multinomial"),
        *_all_of(torch, "poisson normal dropout"),
        *_all_of(torch.nn.functional, "dropout dropout1d dropout2d dropout3d alpha_dropout gumbel_softmax"),
    ],
    Chance.HIDDEN: [
        *_all_of(time, f"{_CLOCKS} clock_gettime clock_gettime_ns"),
        *_all_of(datetime.datetime, "now utcnow today"),
        *_all_of(os, "urandom getrandom times"),
        *_all_of(secrets, "randbelow token_bytes token_hex token_urlsafe"),
        *(datetime.date.today, uuid.uuid1, uuid.uuid4, random.SystemRandom, torch.seed, torch.initial_seed),
    ],
    Chance.MAKES: [
        *_all_of(np.random, "default_rng RandomState Generator SeedSequence MT19937 PCG64 PCG64DXSM Philox SFC64"),
        *(random.Random, torch.Generator),
    ],
    Chance.SEEDS: [random.seed, np.random.seed, torch.manual_seed, torch.cuda.manual_seed, torch.cuda.manual_seed_all],
    Chance.SAVES: [random.getstate, np.random.get_state, torch.get_rng_state],
    Chance.RESTORES: [random.setstate, np.random.set_state, torch.set_rng_state, torch.random.fork_rng],
    Chance.ASKS: [get_worker_info, os.getpid],
}


@functools.lru_cache(1)
def _table(imported: int) -> dict[Any, Chance]:
    """`imported` counts the modules, since a library may come later."""
    table = {function: chance for chance, functions in _KNOWN.items() for function in functions}
    for package, library in libraries.ALL.items():
        table |= dict.fromkeys(_all_of(sys.modules.get(package), " ".join(library.random_functions)), Chance.HIDDEN)
    return table


def chance_of(callee: Any) -> Chance | None:
    """None also for the methods of generators, which `generator_of` tells."""
    is_hashable = type(callee) in _ROUTINES or issubclass(type(callee), type)
    if type(callee) is types.MethodType:
        is_hashable = type(callee.__func__) in _ROUTINES
    return _table(len(sys.modules)).get(callee) if is_hashable else None


_ROUTINES = {types.FunctionType, types.BuiltinFunctionType, type(np.random.default_rng)}  # the last is Cython's


def generator_of(callee: Any) -> Any:
    """The generator whose method it is, or None."""
    owner = callee.__self__ if type(callee) in (types.MethodType, types.BuiltinMethodType) else None
    return owner if kinds.kind_of(type(owner)) is kinds.Kind.GENERATOR else None
