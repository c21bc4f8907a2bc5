"""Reading, restoring and seeding random generators of every kind."""

import _random
import contextlib
import ctypes
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

# The modules stand for their global generators, whose methods they have.
GLOBAL: tuple[Any, ...] = torch.default_generator, random, np.random
_MODULES = {id(module.random.__self__): module for module in GLOBAL[1:]}
_HEAD = object.__basicsize__


class _Thread(threading.local):
    """What takes the global generators' places in this thread, by their ids. All functions here follow it."""

    def __init__(self) -> None:
        self.stand_ins: dict[int, Any] = {}


thread = _Thread()


def in_this_thread(generator: Any) -> Any:
    return thread.stand_ins.get(id(module_of(generator)), generator)


def module_of(generator: Any) -> Any:
    """`random` or `np.random` for the object behind its functions. Any other generator as it is."""
    return _MODULES.get(id(generator), generator)


def of_cuda() -> tuple[torch.Generator, ...]:
    """Each device's global generator, if this process uses CUDA. Asking starts nothing."""
    return tuple(torch.cuda.default_generators) if torch.cuda.is_initialized() else ()


def is_global(generator: Any) -> bool:
    """Also for the objects behind the modules' functions, which `from random import choice` refers to."""
    return generator is torch.default_generator or id(generator) in _MODULES


def get_state(generator: Any) -> Any:
    """Made of tensors, numbers, text, lists and dicts, so that `torch.load(weights_only=True)` reads it."""
    generator = in_this_thread(generator)
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.SystemRandom):
        return None
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _storable(generator.get_state(legacy=False))
    return _storable(_bits(generator).state)


def set_state(generator: Any, state: Any) -> None:
    generator = in_this_thread(generator)
    if isinstance(generator, torch.Generator):
        generator.set_state(state.cpu())
    elif generator is random or isinstance(generator, random.Random):
        if state is not None:
            generator.setstate((state[0], tuple(state[1]), state[2]))
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(_from_storable(state))
    else:
        _bits(generator).state = _from_storable(state)


def seed(generator: Any, value: int) -> None:
    """`value` is below 2**63."""
    generator = in_this_thread(generator)
    if isinstance(generator, torch.Generator):
        generator.manual_seed(value)
    elif generator is random or isinstance(generator, random.Random):
        generator.seed(value)
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.seed([value & 0xFFFFFFFF, value >> 32])
    else:
        _bits(generator).state = type(_bits(generator))(value).state


def states(generators: Iterable[Any]) -> list[Any]:
    return [get_state(generator) for generator in generators]


def restore(generators: Iterable[Any], saved: Iterable[Any]) -> None:
    for generator, state in zip(generators, saved, strict=True):
        set_state(generator, state)


@contextlib.contextmanager
def preserved(generators: Iterable[Any]) -> Iterator[None]:
    generators = list(generators)
    saved = states(generators)
    try:
        yield
    finally:
        restore(generators, saved)


def mark(generators: Iterable[Any]) -> list[Any]:
    """Their states in a form that is quick to take and to compare with `==`, and that `rewind` takes."""
    return list(map(_mark_of, generators))


def tracers(generators: Iterable[Any]) -> list[Callable[[], Any]]:
    """Functions whose results change when these generators move, in this thread. Several times as quick as `mark`."""
    return [tracer for generator in generators for tracer in _tracers_of(in_this_thread(generator))]


def _tracers_of(generator: Any) -> list[Callable[[], Any]]:
    if isinstance(generator, torch.Generator):
        return [lambda: ctypes.string_at((state := generator.get_state()).data_ptr(), state.numel())]
    if generator is random or generator is np.random:
        generator = generator.random.__self__
    if type(generator) is random.Random:
        return [_words_of(generator, _random.Random), lambda: generator.gauss_next]  # type: ignore[attr-defined]
    if type(generator) is np.random.RandomState and type(bits := generator._bit_generator) is np.random.MT19937:
        # The first may hold a normal value that is waiting to be used.
        return [_words_of(generator, type(generator)), _words_of(bits, type(bits)), lambda: id(bits)]
    return [lambda: get_state(generator)]


def _words_of(generator: Any, cls: type) -> Callable[[], bytes]:
    """They lie in the object itself, behind the count of references. The caller keeps it alive."""
    return memoryview((ctypes.c_char * (cls.__basicsize__ - _HEAD)).from_address(id(generator) + _HEAD)).tobytes


def rewind(generators: Iterable[Any], marks: Iterable[Any]) -> None:
    for generator, saved in zip(generators, marks, strict=True):
        if isinstance(generator, torch.Generator):
            set_state(generator, torch.frombuffer(bytearray(saved), dtype=torch.uint8))
        else:
            set_state(generator, saved)


def _mark_of(generator: Any) -> Any:
    state = get_state(generator)
    return state.numpy().tobytes() if isinstance(generator, torch.Generator) else state


def same(this: Any, that: Any) -> bool:
    """Whether two states, or lists of them, are equal."""
    if isinstance(this, torch.Tensor):
        return isinstance(that, torch.Tensor) and torch.equal(this.cpu(), that.cpu())
    if isinstance(this, dict):
        return this.keys() == that.keys() and all(same(this[key], that[key]) for key in this)
    if isinstance(this, list):
        return len(this) == len(that) and all(map(same, this, that))
    return bool(this == that)


def _bits(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def _storable(state: Any) -> Any:
    if isinstance(state, np.ndarray):
        return {"dtype": state.dtype.str, "hex": state.tobytes().hex()}
    return {key: _storable(value) for key, value in state.items()} if isinstance(state, dict) else state


def _from_storable(state: Any) -> Any:
    if not isinstance(state, dict):
        return state
    if "hex" in state:
        return np.frombuffer(bytearray.fromhex(state["hex"]), state["dtype"])
    return {key: _from_storable(value) for key, value in state.items()}
