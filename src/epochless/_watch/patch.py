"""Carrying the changes between two snapshots to another process's copy of the graph.

A patch is a list of (object, attribute, new value), and one of assignments to variables. Whatever the copy
already has, the objects to edit included, is named by its path in the earlier snapshot. So it is not sent again,
it keeps what the worker has put on it, and two references to one object stay two references to one object.
"""

import contextvars
import sys
import types
from collections.abc import Iterable
from typing import Any

import torch

from epochless._code import code
from epochless._code.authors import package_of
from epochless._codec import classes
from epochless._transfer import payload, pickler
from epochless._transfer.payload import PayloadSpans
from epochless._transfer.pickler import Pickled, Unsendable, WorkerPickler
from epochless._watch import buffers, kinds
from epochless._watch.assignments import Assignment
from epochless._watch.buffers import Place
from epochless._watch.compare import Changes
from epochless._watch.kinds import MISSING, Kind
from epochless._watch.paths import Path, Roots, Step
from epochless._watch.variables import Anchor
from epochless._watch.walk import Graph, Node, follow

_PICKLING_HOOKS = "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"
_target: contextvars.ContextVar[Roots] = contextvars.ContextVar("target")  # pickle passes no argument to `_existing`


class PatchPickler(WorkerPickler):
    """Pickles for a worker that is already running, whose code may be older than ours."""

    def __init__(self, forked: bool, known: dict[int, Path] | None = None, classes: Iterable[type] = ()) -> None:
        """The worker has the values at the paths in `known`, and these classes."""
        super().__init__()
        self._forked, self._known, self._classes = forked, known or {}, set(map(id, classes))
        self._locator = buffers.Locator()

    def by_name(self, definition: Any) -> bool:
        return self._forked or super().by_name(definition)

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._known:
            return _existing, (self._known[id(value)].steps(), type(value).__qualname__)
        if isinstance(value, type | types.FunctionType) and self._may_differ(value):
            return _same_code, (value.__module__, value.__qualname__, code.code_digest(value))
        if id(value) in self._classes and "<locals>" in value.__qualname__:
            return classes.reduce(value)
        if self._forked and kinds.kind_of(type(value)) is Kind.ARRAY:
            place = self._locator.locate(buffers.as_array(value)).place
            if place is Place.SHARED or (place is Place.FILE and not pickler.travels_by_handle(value)):
                raise Unsendable("an array in shared or mapped memory")
        return super().reducer_override(value)

    def _may_differ(self, definition: Any) -> bool:
        if not pickler.has_name(definition) or package_of(definition) in code.PACKAGES_TAKEN_AS_FIXED:
            return False
        return definition.__module__ not in classes.MAIN or self.by_name(definition)


def make(changes: Changes, earlier: Graph, now: Graph, forked: bool) -> Pickled:
    """A patch, with the roots whole where attributes cannot simply be assigned. Raises if neither can be made."""
    anchors = [now.anchors[id(each.anchor)] for each in changes.variables if each.kind is Anchor.OBJECT]
    if not all(node.addressable and earlier.anchors[id(node.value)].addressable for node in anchors):
        raise Unsendable("an attribute of an object that a worker cannot find by its path")
    owners = [change.node for change in changes.attributes] + anchors
    if any(change.name == "__class__" for change in changes.attributes) or (
        not forked and _rebuilt_by_pickle([node.path for node in owners], now)
    ):
        assignments = [Assignment.of(each) for each in changes.variables if each.kind is not Anchor.OBJECT]
        return PatchPickler(forked, {}, earlier.code.classes).ship((now.roots, [], assignments))
    known = {key: old.path for key, old in earlier.nodes.items() if _is_kept(old, now.nodes.get(key))}
    edits = [
        (change.node.value, change.name, change.node.held.get(change.name, MISSING)) for change in changes.attributes
    ]
    assignments = list(map(Assignment.of, changes.variables))
    return PatchPickler(forked, known, earlier.code.classes).ship((None, edits, assignments))


def apply(graph: Graph, fd: int, spans: PayloadSpans) -> Roots:
    """Returns the roots. All is looked up before anything is set, since the paths describe the graph as it was."""
    token = _target.set(graph.roots)
    try:
        roots, edits, assignments = payload.unpack(fd, spans)
    finally:
        _target.reset(token)
    for target, name, value in edits:
        kinds.put_attribute(target, name, value)
    for assignment in assignments:
        assignment.apply(graph.code.functions)
    return graph.roots if roots is None else roots


def _is_kept(old: Node, new: Node | None) -> bool:
    """Whether the worker's copy of a value will do, once the patch has been applied."""
    if new is None or not (old.addressable and new.addressable) or old.kind in (Kind.COMPOSITE, Kind.CODE):
        return False
    return old.kind is new.kind and (old.kind is Kind.OBJECT or (not old.items and old.form == new.form))


def _rebuilt_by_pickle(paths: list[Path], graph: Graph) -> bool:
    """Whether an object at one of these paths, or one around it, reached the worker through pickling code of its
    own, which may have dropped attributes or derived others from them."""
    around: set[Path] = set()
    for path in paths:
        while path.parent is not None and path not in around:
            around.add(path)
            path = path.parent
    nodes = (*graph.objects, *graph.anchors.values())
    return any(node.path in around and _pickles_itself(type(node.value)) for node in nodes)


def _pickles_itself(cls: type) -> bool:
    own = (base for base in cls.__mro__ if base not in (object, torch.nn.Module, types.SimpleNamespace))
    return not hasattr(cls, "_epochless_parts_") and any(hook in vars(base) for base in own for hook in _PICKLING_HOOKS)


def _existing(steps: list[Step], type_name: str) -> Any:
    value = follow(_target.get(), steps)
    if type(value).__qualname__ != type_name:
        raise LookupError(f"expected a {type_name} at {steps}, found a {type(value).__qualname__}")
    return value


def _same_code(module: str, qualname: str, digest: bytes) -> Any:
    if module not in sys.modules:
        __import__(module)
    definition = classes.by_name(module, qualname)
    if definition is None or code.code_digest(definition) != digest:
        raise LookupError(f"{qualname} has been defined or changed since this worker started")
    return definition
