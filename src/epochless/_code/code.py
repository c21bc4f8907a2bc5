"""Digests of code. Moving it within a file, or to another path, changes nothing."""

import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

import xxhash

from epochless._code.authors import package_of
from epochless._code.bytecode import codes_within
from epochless._codec.classes import MAIN

PACKAGES_TAKEN_AS_FIXED = frozenset({"torch", "numpy", "epochless", *sys.stdlib_module_names}) - {"__main__", "test"}


# Stored identities hash these names, which our classes had in format 1, wherever the classes are now.
_TAGS = {
    "Roots": "epochless.watch.walk.Roots",
    "CachedDataset": "epochless.cache.dataset.CachedDataset",
    "_OfOneSource": "builtins.type",
    "Memoized": "epochless.cache.memoize.Memoized",
    "SharedList": "epochless.cache.containers.SharedList",
    "DataLoader": "epochless.loader.loader.DataLoader",
    "RandomSampler": "epochless.loader.samplers.RandomSampler",
    "SequentialSampler": "epochless.loader.samplers.SequentialSampler",
}


def full_name(definition: Any) -> str:
    if package_of(definition) == "epochless":
        return _TAGS.get(name := getattr(definition, "__qualname__", ""), f"epochless.{name}")
    module = getattr(definition, "__module__", None)
    return f"{'__main__' if module in MAIN else module}.{getattr(definition, '__qualname__', '')}"


def code_digest(definition: type | types.FunctionType) -> bytes:
    state = xxhash.xxh3_128(full_name(definition).encode())
    for function in functions_of(definition):
        defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        state.update(function.__name__.encode() + _read(function.__code__)[0] + spelled(defaults).encode())
    return state.digest()


def functions_of(definition: type | types.FunctionType) -> list[types.FunctionType]:
    """A function or all of a class's methods, and the functions of their own modules that they name."""
    found = list(methods(definition)) if isinstance(definition, type) else [definition]
    seen = set(found)
    for function in found:
        for name in _read(function.__code__)[1]:
            for helper in functions_in(function.__globals__.get(name)):
                if helper.__globals__ is function.__globals__ and helper not in seen:
                    seen.add(helper)
                    found.append(helper)
    return found


def methods(cls: type) -> Iterator[types.FunctionType]:
    for base in cls.__mro__:
        if package_of(base) not in PACKAGES_TAKEN_AS_FIXED:
            for name, member in sorted(vars(base).items()):
                if not name.startswith("__annotate"):
                    yield from functions_in(member)


def functions_in(member: Any) -> Iterator[types.FunctionType]:
    """Through properties and decorators, outermost first."""
    for _ in range(20):  # a chain of wrappers may be a loop
        member = without_descriptor(member)
        if isinstance(member, type) or not callable(member):
            return
        if isinstance(member, types.FunctionType):
            yield member
        member = getattr(member, "__dict__", {}).get("__wrapped__")


def without_descriptor(member: Any) -> Any:
    while isinstance(member, property | functools.cached_property | staticmethod | classmethod):
        if isinstance(member, property):
            member = member.fget
        else:
            member = member.func if isinstance(member, functools.cached_property) else member.__func__
    return member


def names_in(function: types.FunctionType) -> tuple[str, ...]:
    """The globals and attributes that its code mentions."""
    return _read(function.__code__)[1]


def own_digest(function: types.FunctionType) -> bytes:
    """Of its name and its own code, without the functions that it calls."""
    return full_name(function).encode() + _read(function.__code__)[0]


@functools.lru_cache(4096)
def _read(code: types.CodeType) -> tuple[bytes, tuple[str, ...]]:
    """The digest, and the global and attribute names used."""
    state = xxhash.xxh3_128()
    names: list[str] = []
    for part in codes_within(code):
        shape = part.co_argcount, part.co_kwonlyargcount, part.co_names, part.co_varnames, part.co_consts
        state.update(part.co_code + getattr(part, "co_exceptiontable", b"") + spelled(shape).encode())
        names += part.co_names
    return state.digest(), tuple(names)


def spelled(value: Any) -> str:
    """A constant in code, alike in every run."""
    if isinstance(value, tuple):
        return f"({','.join(map(spelled, value))})"
    if isinstance(value, frozenset):
        return f"{{{','.join(sorted(map(spelled, value)))}}}"
    if value is None or isinstance(value, str | bytes | int | float | complex | slice):
        return ascii(value)
    return type(value).__name__
