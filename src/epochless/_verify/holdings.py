"""What a source holds on to from one load to the next: open files, and whatever its own code has cached.

A file behind any of that serves samples whose loads never open it. This looks at all of the source, `ignore=` or not.
"""

import functools
import gc
import io
import itertools
import mmap
import numbers
import os
import types
from collections.abc import Iterable, Iterator
from multiprocessing import managers, sharedctypes
from typing import Any, NamedTuple

import numpy as np

from epochless._code.authors import is_users, package_of
from epochless._code.bytecode import codes_within
from epochless._plan.plan import Plan
from epochless._system.signals import ignoring_failure
from epochless._watch import buffers, kinds
from epochless._watch.bindings import Bindings
from epochless._watch.buffers import Place
from epochless._watch.kinds import Kind
from epochless._watch.paths import AttributeFilter, Path, Roots
from epochless._watch.traits import files_behind, traits_of
from epochless._watch.variables import Anchor, Filled, Use
from epochless._watch.walk import MOST_WALKED, Graph, Node

_DEEPEST = 3  # containers in which a path is looked for
_MOST_NAMES = 4 * MOST_WALKED
_SHARED_ARRAY = sharedctypes.SynchronizedArray
_LISTS, _MOST_STEPS = (list, tuple, dict), 64  # as in a Compose, or a table of readers
_FUNCTIONS = types.FunctionType, types.BuiltinFunctionType
_LATEST = 16  # calls, more than one load is likely to make


class _CachedPart(AttributeFilter):
    """Leaves out the attributes and the code that run on every read."""

    def __init__(self, plan: Plan | None) -> None:
        self.heads, self._left_out = (plan.heads, plan.left_out) if plan else ({}, {})

    def attributes(self, owner: Any, path: Path, found: dict[str, Any]) -> dict[str, Any]:
        return {name: item for name, item in found.items() if name not in self._left_out.get(id(owner), ())}


class SharedStore(NamedTuple):
    """A container that other processes see too."""

    name: str
    is_filled: bool  # by loading code, under this name
    length: int | None  # None for an array, which is as long when it is empty


class Holdings:
    """Of one source in one process. A *store* is a place in which its loading code may keep what it has read."""

    def __init__(self, source: Any, plan: Plan | None) -> None:
        graph = self._graph = Graph(Roots(dataset=source), _CachedPart(plan))
        self._bindings = Bindings(graph)
        self._memos = [node.value for node in graph.nodes.values() if _is_a_memo(node.value)]
        self._containers: list[Any] = []  # which code may fill under another name
        self._stores: list[Any] = []
        self.assigned: list[tuple[str, Any]] = []  # of those, the ones that loading rebinds, by name
        self._candidates: list[tuple[str, Any, bool]] = []  # for stores that are shared
        self.fills = False  # a store that is changed in place, so that any load may have done it
        for name, value, watched, is_assigned in self._places():
            use = watched.use if isinstance(watched, Filled) else None
            is_written = use in (Use.MEMO, Use.TABLE) or name in graph.code.writes.filled
            if _is_a_shared_container(value) or (is_written and _is_an_array(value)):
                self._candidates.append((name, value, is_written or graph.code.writes_to(value)))
            if use is Use.IGNORED and not (is_assigned and self._is_read(name)):
                continue
            is_filled = use in (Use.MEMO, Use.TABLE) or (use is None and name in graph.code.writes.filled)
            is_filled = is_filled and _can_be_filled(value)
            self.fills |= is_filled
            if is_filled or (is_assigned and self._is_read(name)):
                self._stores.append(value)
            if is_assigned and self._is_read(name):
                self.assigned.append((name, value))
            if kinds.mutable_base(value):
                self._containers.append(value)
        self.generators = list(graph.generators().values())
        self._sizes = self._measure()

    def have_changed(self) -> bool:
        """Whether something has been stored since the last call, apart from what `fills` stands for."""
        before, self._sizes = self._sizes, self._measure()
        if self._bindings.unchanged():
            return before != self._sizes
        attributes, variables, closures = self._bindings.accept()
        rebound = [(each.steps[-1], each.current()) for each in variables if self._is_read(each.steps[-1])]
        for node, name, old in attributes:
            traits = traits_of(type(node.value))
            if self._is_read(name) if traits.users else kinds.is_placeholder(old) and name not in traits.inner_state:
                rebound.append((name, kinds.attributes(node.value).get(name)))
        return before != self._sizes or closures or any(_is_data(each) or _is_a_number(each) for _, each in rebound)

    def are_warm(self) -> bool:
        """Whether a store of this process holds something already, or is about to."""
        stores = [each for each in self._stores if not _is_a_shared_container(each)]
        has_a_number = any(_is_a_number(each) and each not in (0, -1) for each in stores)
        return has_a_number or any(map(_is_data, stores)) or any(memo.cache_info().misses for memo in self._memos)

    def code_names(self) -> set[str]:
        """Those in its loading code, and the true names of the functions that it holds under any other."""
        code = self._graph.code
        codes = [each for function in code.functions for each in codes_within(function.__code__)]
        held = [value for _, value, _, _ in self._places()] + [each.value for each in self._graph.variables.values()]
        for node in self._graph.nodes.values():
            held += (
                [node.value, *kinds.children(node.value)[:_MOST_STEPS]] if type(node.value) in _LISTS else [node.value]
            )
        held = [each.func if type(each) is functools.partial else each for each in held]
        functions = {each.__name__ for each in held if type(each) in _FUNCTIONS}
        return functions.union(code.names, *(each.co_names for each in codes))

    def shared_stores(self) -> list[SharedStore]:
        found, locator = [], buffers.Locator()
        for name, value, is_filled in self._candidates:
            with ignoring_failure():  # a Manager may have ended
                if _is_a_shared_container(value):
                    found.append(SharedStore(name, is_filled, len(value)))
                elif isinstance(value, _SHARED_ARRAY) or locator.locate(buffers.as_array(value)).place is Place.SHARED:
                    found.append(SharedStore(name, is_filled, None))
        return found

    def nodes(self) -> list[Node]:
        """All that it holds, also inside its stores."""
        filled = [node.value.value for node in self._graph.nodes.values() if isinstance(node.value, Filled)]
        hidden = Graph(Roots(values=[*filled, *self._in_memos()]), follows_code=False)
        return [*self._graph.nodes.values(), *hidden.nodes.values()]

    def named_values(self) -> list[tuple[str, Any]]:
        """The user's attributes, variables and closure values, and what a variable such as `QUERY["id"]` is part of."""
        parts = [each for each in self._graph.variables.values() if each.kind is not Anchor.CODE]
        wholes = [pair for each in parts for pair in zip(each.steps, each.holders[1:], strict=False)]
        return [(name, value) for name, value, _, _ in self._places()] + wholes

    def filled_names(self) -> set[str]:
        return self._graph.code.writes.filled

    def open_files(self) -> list[str]:
        """The files behind its handles and mapped arrays."""
        locator = buffers.Locator()
        return [path for node in self.nodes() for path in _files_behind(node.value, locator)]

    def names(self) -> list[str]:
        """The text and paths that it holds, any of which may name a file."""
        values = [value for _, value, _, _ in self._places()] + self._in_memos()
        return list(itertools.islice(_names_in(values, _DEEPEST), _MOST_NAMES))

    def likely_names(self) -> list[str]:
        """Those that stand alone, as `self.path` does, and the latest arguments under `lru_cache`."""
        tables = [item for item in self._in_memos() if type(item) is dict]
        arguments = [key for table in tables for key in list(itertools.islice(reversed(table), _LATEST))]
        return [*_names_in([value for _, value, _, _ in self._places()], 0), *_names_in(arguments, 1)]

    def _places(self) -> Iterator[tuple[str, Any, Any, bool]]:
        """The user's attributes, variables and closure values: the name, the value, what a scan takes it for, and
        whether loading assigns it."""
        graph, code = self._graph, self._graph.code
        for node in self._bindings.nodes:
            for name in (node.attributes or ()) if traits_of(type(node.value)).users else ():
                value = node.held[name]
                yield name, value, code.as_watched(node.value, name, value), code.assigns(node.value, name)
        for each in graph.variables.values():
            if each.kind is not Anchor.CODE:
                yield each.steps[-1], each.value, each.watched, code.assigns(each.holders[-1], each.steps[-1])
        for node in graph.functions:
            function = node.value
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            held = [(name, cell, kinds.cell_value(cell)) for name, cell in cells]
            for name, holder, value in held + [
                (name, function, item) for name, item in kinds.defaults(function).items()
            ]:
                yield name, value, code.as_watched(holder, name, value), code.assigns(holder, name)

    def _is_read(self, name: str) -> bool:
        code = self._graph.code
        return name not in code.writes.counted and code.reads(name)

    def _measure(self) -> list[int]:
        sizes = [kinds.mutable_base(container).__len__(container) for container in self._containers]
        return sizes + [memo.cache_info().misses for memo in self._memos]

    def _in_memos(self) -> list[Any]:
        """Their arguments and results, which `lru_cache` tells only the garbage collector."""
        return [item for memo in self._memos for item in gc.get_referents(memo) if not callable(item)]


def _is_a_memo(value: Any) -> bool:
    """Whether it is a function under `lru_cache`, or under a decorator that imitates it."""
    attributes = kinds.instance_dict(value) if callable(value) else {}
    has_info = callable(attributes.get("cache_info") or getattr(type(value), "cache_info", None))
    return has_info and "__wrapped__" in attributes and kinds.kind_of(type(value)) is not Kind.HANDLE


def _can_be_filled(value: Any) -> bool:
    """An object of the user's is no store itself, though its attributes may be."""
    kind = kinds.kind_of(type(value))
    users = kind is Kind.OBJECT and all(map(is_users, type(value).__mro__[:-1]))
    return not users and kind not in (Kind.ATOM, Kind.GENERATOR, Kind.HANDLE)


def _is_a_shared_container(value: Any) -> bool:
    cls = type(value)
    return hasattr(cls, "_epochless_contents_") or (issubclass(cls, managers.BaseProxy) and hasattr(cls, "__len__"))


def _is_an_array(value: Any) -> bool:
    return kinds.kind_of(type(value)) is Kind.ARRAY or issubclass(type(value), _SHARED_ARRAY)


def _is_a_number(value: Any) -> bool:
    return issubclass(type(value), numbers.Number)


def _is_data(value: Any) -> bool:
    if kinds.mutable_base(value):
        return any(
            item is not None for item in itertools.islice(kinds.mutable_base(value).__iter__(value), MOST_WALKED)
        )
    if value is None or value is kinds.MISSING or isinstance(value, numbers.Number):
        return False
    return bool(value) if type(value) in (str, bytes, tuple) else kinds.kind_of(type(value)) is not Kind.GENERATOR


def _files_behind(value: Any, locator: buffers.Locator) -> list[str]:
    cls = type(value)
    with ignoring_failure():  # it may be closed
        if kinds.kind_of(cls) is Kind.ARRAY or issubclass(cls, mmap.mmap):
            array = np.frombuffer(value, np.uint8) if issubclass(cls, mmap.mmap) else buffers.as_array(value)
            return [locator.locate(array).path]
        if package_of(cls) == "h5py":
            return [value.file.filename]
        if issubclass(cls, io.IOBase):
            return [os.fsdecode(value.name)] if value.readable() else []
        return files_behind(value) or []
    return []


def _names_in(values: Iterable[Any], depth: int) -> Iterator[str]:
    for value in values:
        if issubclass(type(value), str | os.PathLike):
            yield str(value)
        elif depth and issubclass(type(value), kinds.CONTAINERS):
            yield from _names_in(kinds.children(value)[:MOST_WALKED], depth - 1)
