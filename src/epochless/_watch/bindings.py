"""The cheap check between scans: whether an attribute or a variable has been bound to another object."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from epochless._watch import kinds
from epochless._watch.kinds import MISSING
from epochless._watch.paths import Path
from epochless._watch.traits import traits_of
from epochless._watch.variables import Filled, Use, Variable
from epochless._watch.walk import Graph, Node

NEAREST = 128  # objects that are checked, so that the check costs the same for any dataset
_CROWD = 16  # position in a container from which an object gives way to others

_CALL = operator.methodcaller("__call__")


class Bindings:
    """Covers a graph's variables, and the objects and closures nearest to its roots."""

    def __init__(self, graph: Graph, nodes: list[Node] | None = None, with_lists: bool = False) -> None:
        """`with_lists` adds the lists and dicts that hold functions or objects, for `have_the_same_settings`."""
        containers = (node for node in graph.nodes.values() if with_lists and type(node.value) in (list, dict))
        self._lists = [(node.value, [*node.items]) for node in containers if any(map(_is_an_object, node.items))]
        self._has_other_settings = False
        self.nodes = _nearest(graph.objects if nodes is None else nodes)
        self._dicts = [kinds.instance_dict(node.value) for node in self.nodes]
        self._slotted = [node.value for node in self.nodes if kinds.has_slots(node.value)]
        self._variables = [each for each in graph.variables.values() if not _is_a_counter(each.watched, each.value)]
        self._closures = [getter for node in graph.functions[:NEAREST] for getter in _closure_getters(node)]
        self._getters = [getter for variable in self._variables for getter in variable.getters] + self._closures
        self._values: list[Any] | None = self._current()
        self._attributes = [node.held or {} for node in self.nodes]
        self._bound = [[*map(_CALL, each.getters[:-1]), each.value][: len(each.getters)] for each in self._variables]
        self._captured = list(map(_CALL, self._closures))
        # What another thread has rebound since the walk is no part of the graph.
        moved = any(each.getters and each.getters[-1]() is not each.value for each in self._variables)
        if moved or any(self._differing([kinds.attributes(node.value) for node in self.nodes])):
            self._values = None

    def accept(self) -> tuple[list[tuple[Node, str, Any]], list[Variable], bool]:
        """Take things as they are now for unchanged. Returns the attributes that were rebound, each with what it
        was, the variables, and whether any closure was. Nothing that another thread does meanwhile is lost."""
        values = self._current()
        attributes = [kinds.attributes(node.value) for node in self.nodes]
        bound = [list(map(_CALL, variable.getters)) for variable in self._variables]
        captured = list(map(_CALL, self._closures))
        rebound = (
            list(self._differing(attributes)),
            [
                each
                for each, old, new in zip(self._variables, self._bound, bound, strict=True)
                if not kinds.same_objects(old, new)
            ],
            not kinds.same_objects(self._captured, captured),
        )
        self._values, self._attributes, self._bound, self._captured = values, attributes, bound, captured
        return rebound

    def unchanged(self) -> bool:
        return self._values is not None and kinds.same_objects(self._values, self._current())

    def have_the_same_settings(self) -> bool:
        """Like `unchanged`, but for the inner state that a library's object rebinds when it is used."""
        if not (self._has_other_settings or self.unchanged()):
            attributes, variables, closures = self.accept()
            is_inner = all(name in traits_of(type(node.value)).inner_state for node, name, _ in attributes)
            self._has_other_settings = bool(variables or closures or not is_inner)
        are_alike = all(kinds.same_objects(kinds.children(value), items) for value, items in self._lists)
        return are_alike and not self._has_other_settings

    def _differing(self, attributes: list[dict[str, Any]]) -> Iterator[tuple[Node, str, Any]]:
        for node, before, now in zip(self.nodes, self._attributes, attributes, strict=True):
            for name in kinds.differing(before, now) if node.held is not None else ():
                yield node, name, before.get(name, MISSING)

    def _current(self) -> list[Any]:
        dicts = self._dicts + list(map(kinds.attributes, self._slotted)) if self._slotted else self._dicts
        return [*itertools.chain.from_iterable(map(dict.values, dicts)), *map(_CALL, self._getters)]


def _is_an_object(value: Any) -> bool:
    return callable(value) or kinds.kind_of(type(value)) is kinds.Kind.OBJECT


def _is_a_counter(watched: Any, value: Any) -> bool:
    is_ignored = type(watched) is Filled and watched.use is Use.IGNORED
    return is_ignored and isinstance(value, int | float) and isinstance(watched.value, int | float)


def _closure_getters(node: Node) -> Iterator[Callable[[], Any]]:
    function = node.value
    for cell, watched in zip(function.__closure__ or (), node.items, strict=False):
        if not _is_a_counter(watched, kinds.cell_value(cell)):
            yield functools.partial(kinds.cell_value, cell)
    for name in "__defaults__", "__kwdefaults__":
        if getattr(function, name):
            yield functools.partial(getattr, function, name)


def _nearest(objects: list[Node]) -> list[Node]:
    """They come breadth first. One long list of them must not push out a setting that lies deeper."""
    if len(objects) <= NEAREST:
        return objects
    crowded: dict[Path, bool] = {}

    def in_a_crowd(node: Node) -> bool:
        path, found = node.path, False
        while path.parent is not None and not found:
            found, path = isinstance(path.step, int) and path.step >= _CROWD, path.parent
            if path in crowded:
                found = found or crowded[path]
                break
        crowded[node.path] = found
        return found

    return sorted(objects, key=in_a_crowd)[:NEAREST]
