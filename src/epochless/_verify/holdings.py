"""What a source holds on to from one load to the next: open files, and whatever its own code has cached.

A file behind any of that serves samples whose loads never open it. This looks at all of the source, `ignore=` or not.
"""

import functools
import gc
import inspect
import io
import itertools
import mmap
import numbers
import os
import types
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import managers, sharedctypes
from typing import Any

import numpy as np
import torch

from epochless._code.authors import is_users
from epochless._code.bytecode import KEY, Access, accesses_of
from epochless._code.code import full_name
from epochless._codec.classes import MAIN
from epochless._files.kept import OpenFile, SharedStore
from epochless._libraries import library_of
from epochless._plan import draws
from epochless._plan.plan import Plan
from epochless._system import rng
from epochless._system.signals import ignoring_failure
from epochless._verify.state import Reference, Root, Watch, follow
from epochless._watch import buffers, kinds
from epochless._watch.bindings import NEAREST
from epochless._watch.buffers import Place
from epochless._watch.kinds import Kind
from epochless._watch.paths import AttributeFilter, Path, Roots
from epochless._watch.traits import files_behind, traits_of
from epochless._watch.variables import Anchor, Filled, Use
from epochless._watch.walk import MOST_WALKED, Graph, Node

_DEEPEST = 3  # containers in which a path is looked for
_MOST_NAMES = 4 * MOST_WALKED
_SHARED_ARRAY = sharedctypes.SynchronizedArray
_REMEMBER = Access.STORES, Access.REMEMBERS
_LATEST = 16  # calls, more than one load is likely to make


class _CachedPart(AttributeFilter):
    """Leaves out the attributes and the code that run on every read."""

    def __init__(self, plan: Plan | None) -> None:
        self.heads = plan.heads if plan else {}
        self._left_out = plan.left_out if plan else {}

    def attributes(self, owner: Any, path: Path, found: dict[str, Any]) -> dict[str, Any]:
        return {name: item for name, item in found.items() if name not in self._left_out.get(id(owner), ())}


class Holdings:
    """Of one source in one process. A *store* is a place in which its loading code may keep what it has read."""

    def __init__(self, source: Any, plan: Plan | None) -> None:
        graph = self.graph = Graph(Roots(dataset=source), _CachedPart(plan))
        self._memos = [node.value for node in graph.nodes.values() if _is_a_memo(node.value)]
        self._stores: list[Any] = []
        self.stores = set(map(id, self._memos))
        self.assigned: list[tuple[str, Any]] = []  # of those, the ones that loading rebinds, by name
        self._candidates: list[tuple[str, Any, bool]] = []  # for stores that are shared
        accesses = [accesses_of(function.__code__) for function in graph.code.functions]
        self._used = frozenset[str]().union(*(each.used for each in accesses), plan.named_by_tail if plan else ())
        self._reflects = any(each.reflects for each in accesses)
        self.written = {*graph.code.writes.assigned, *graph.code.writes.filled}
        for name, value, holder, watched in self._places():
            use, is_assigned = watched.use if isinstance(watched, Filled) else None, graph.code.assigns(holder, name)
            is_written = use in (Use.MEMO, Use.TABLE) or name in graph.code.writes.filled
            self.written.update([name] * (is_written or is_assigned))
            if _is_a_shared_container(value) or (is_written and _is_an_array(value)):
                self._candidates.append((name, value, is_written or graph.code.writes_to(value)))
            is_filled = is_written and use is not Use.IGNORED and _can_be_filled(value)
            if (is_filled or is_assigned) and self.is_used(name):
                self._stores.append(value)
                self.stores.add(id(holder if is_assigned else value))
                self.assigned += [(name, value)] * is_assigned
        self.generators = list(graph.generators().values())
        self._tracers: list[Callable[[], Any]] = []
        self._roots = {root.key: root for root in self._find_roots()}
        chains = [
            (each, function) for function in graph.code.functions for each in accesses_of(function.__code__).chains
        ]
        memos = {
            name for each, function in chains if each.access in _REMEMBER for name in each.names(function.__code__)
        }
        self.watch = Watch(self._attributes_of, memos)
        self.watch.add_memos(self._memos)
        self.watch.start([(source, ("",), "")], self._roots.values())
        both = plan.used_by_head & plan.used_by_tail & plan.filled_first if plan else frozenset()
        watched = self.watch.values.values()
        self.shared_with_the_tail = [name for value, _, name in watched if name in both and draws.has_a_place(value)]

    def tracers(self) -> list[Callable[[], Any]]:
        """Of every generator that a load in this thread may draw from."""
        if rng.thread.stand_ins or torch.cuda.is_initialized():
            return rng.tracers([*rng.GLOBAL, *rng.of_cuda(), *self.generators])
        self._tracers = self._tracers or rng.tracers([*rng.GLOBAL, *self.generators])
        return self._tracers

    def is_used(self, name: str) -> bool:
        """Whether loading code may use the value of an attribute or a variable of that name."""
        return name in self._used or (self._reflects and name not in self.graph.code.writes.counted)

    def find(self, source: Any, reference: Reference) -> Any:
        return follow(self._roots[reference[0]].current() if reference[0] else source, reference[1:])

    def are_warm(self) -> bool:
        """Whether a store of this process holds something already, or is about to."""
        stores = [each for each in self._stores if not _is_a_shared_container(each)]
        has_a_number = any(_is_a_number(each) and each not in (0, -1) for each in stores)
        return has_a_number or any(map(_is_data, stores)) or any(memo.cache_info().misses for memo in self._memos)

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
        filled = [node.value.value for node in self.graph.nodes.values() if isinstance(node.value, Filled)]
        hidden = Graph(Roots(values=[*filled, *self._in_memos()]), follows_code=False)
        return [*self.graph.nodes.values(), *hidden.nodes.values()]

    def named_values(self) -> list[tuple[str, Any]]:
        """The user's attributes, variables and closure values, and what a variable such as `QUERY["id"]` is part of."""
        parts = [each for each in self.graph.variables.values() if each.kind is not Anchor.CODE]
        wholes = [pair for each in parts for pair in zip(each.steps, each.holders[1:], strict=False)]
        return [(name, value) for name, value, _, _ in self._places()] + wholes

    def filled_names(self) -> set[str]:
        return self.graph.code.writes.filled

    def open_files(self) -> list[OpenFile]:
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

    def _places(self) -> Iterator[tuple[str, Any, Any, Any]]:
        """The user's attributes, variables and closure values: the name, the value, what holds it, and what a scan
        takes it for."""
        graph, code = self.graph, self.graph.code
        for node in graph.objects[:NEAREST]:
            for name in (node.attributes or ()) if traits_of(type(node.value)).users else ():
                yield name, node.held[name], node.value, code.as_watched(node.value, name, node.held[name])
        for each in graph.variables.values():
            if each.kind is not Anchor.CODE:
                yield each.steps[-1], each.value, each.holders[-1], each.watched
        for function in (node.value for node in graph.functions):
            held: list[Any] = [(name, kinds.cell_value(cell), cell) for name, cell in _cells(function)]
            for name, value, holder in held + [(*pair, function) for pair in kinds.defaults(function).items()]:
                yield name, value, holder, code.as_watched(holder, name, value)

    def _find_roots(self) -> Iterator[Root]:
        for each in self.graph.variables.values():
            if each.kind is not Anchor.CODE and not inspect.isroutine(each.value) and not inspect.ismodule(each.value):
                module = each.anchor.get("__name__") if each.kind is Anchor.GLOBALS else ""
                name = next(step for step in reversed((str(each.path), *each.steps)) if not step.startswith(KEY))
                yield Root(f"{each.path} in {MAIN[0] if module in MAIN else module}", name, each.getter())
        for function in (node.value for node in self.graph.functions):
            for name, cell in _cells(function):
                yield Root(f"{name} of {full_name(function)}", name, functools.partial(kinds.cell_value, cell))
            for name, value in kinds.defaults(function).items():
                if kinds.kind_of(type(value)) is not Kind.ATOM:
                    yield Root(f"{name} of {full_name(function)}", name, functools.partial(_itself, value))

    def _attributes_of(self, value: Any) -> dict[str, Any]:
        node = self.graph.nodes.get(id(value))
        held = traits_of(type(value)).visible(kinds.attributes(value))
        return (
            held
            if node is None or node.attributes is None
            else {name: item for name, item in held.items() if name in node.attributes}
        )

    def _in_memos(self) -> list[Any]:
        """Their arguments and results, which `lru_cache` tells only the garbage collector."""
        return [item for memo in self._memos for item in gc.get_referents(memo) if not callable(item)]


def _cells(function: types.FunctionType) -> list[tuple[str, types.CellType]]:
    return list(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _itself(value: Any) -> Any:
    return value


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


def _files_behind(value: Any, locator: buffers.Locator) -> list[OpenFile]:
    cls = type(value)
    with ignoring_failure():  # it may be closed
        if kinds.kind_of(cls) is Kind.ARRAY or issubclass(cls, mmap.mmap):
            array = np.frombuffer(value, np.uint8) if issubclass(cls, mmap.mmap) else buffers.as_array(value)
            return [OpenFile(path, is_mapped=True) for path in [locator.locate(array).path] if path]
        if (files_of := library_of(cls).files_behind) is not None:
            return list(map(OpenFile, files_of(value)))
        if issubclass(cls, io.IOBase):
            return [OpenFile(os.fsdecode(value.name))] if value.readable() else []
        return [OpenFile(path, is_a_database=True) for path in files_behind(value) or () if path]
    return []


def _names_in(values: Iterable[Any], depth: int) -> Iterator[str]:
    for value in values:
        if issubclass(type(value), str | os.PathLike):
            yield str(value)
        elif depth and issubclass(type(value), kinds.CONTAINERS):
            yield from _names_in(kinds.children(value)[:MOST_WALKED], depth - 1)
