"""Carrying the changes between two snapshots to another process's copy of the graph.

A patch is a list of (object, attribute, new value). Whatever the copy already has, the objects to edit
included, is named by its path in the earlier snapshot. So it is not sent again, it keeps what the worker
has put on it, and two references to one object stay two references to one object.
"""

import sys
import types
from typing import Any

import torch

from epochless._codec import classes
from epochless._transfer import payload, pickler
from epochless._transfer.payload import PayloadSpans
from epochless._transfer.pickler import Unsendable, WorkerPickler
from epochless._watch import buffers, code, kinds
from epochless._watch.buffers import Place
from epochless._watch.kinds import MISSING, Kind
from epochless._watch.snapshot import Change, Snapshot
from epochless._watch.walk import Node, Path, Roots, Step, follow

_PICKLING_HOOKS = "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"
_root: Roots | None = None  # of the copy that a patch is being loaded for


class PatchPickler(WorkerPickler):
    """Pickles for a worker that is already running, whose code may be older than ours."""

    def __init__(self, forked: bool, known: dict[int, Path] | None = None) -> None:
        super().__init__()
        self._forked, self._known = forked, known or {}
        self._locator = buffers.Locator()

    def by_name(self, definition: Any) -> bool:
        return self._forked or super().by_name(definition)

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._known:
            return _existing, (self._known[id(value)].steps(), type(value).__qualname__)
        if isinstance(value, type | types.FunctionType) and self._may_differ(value):
            return _same_code, (value.__module__, value.__qualname__, code.code_digest(value))
        if self._forked and kinds.kind_of(type(value)) is Kind.ARRAY:
            array = buffers.as_array(value)
            place = self._locator.locate(array).place
            by_path = not isinstance(array, torch.Tensor) and pickler.memmap_behind(array) is not None
            if place is Place.SHARED or (place is Place.FILE and not by_path):
                raise Unsendable("an array in shared or mapped memory")
        return super().reducer_override(value)

    def _may_differ(self, definition: Any) -> bool:
        if not pickler.has_name(definition) or kinds.package_of(definition) in code.PACKAGES_TAKEN_AS_FIXED:
            return False
        return definition.__module__ not in classes.MAIN or self.by_name(definition)


def make(
    changes: list[Change], earlier: Snapshot, now: Snapshot, forked: bool
) -> tuple[bytes, list[memoryview]] | None:
    """None if the changes cannot be expressed as a patch. Raises if a value cannot be pickled."""
    if any(change.name == "__class__" for change in changes):
        return None
    if not forked and any(_rebuilt_by_pickle(change.node, now) for change in changes):
        return None
    known = {key: node.path for key, node in earlier.nodes.items() if key in now.nodes}
    for key, (value, path, printed) in earlier.leaves.items():
        if key in now.leaves and now.leaves[key][2] == printed and kinds.kind_of(type(value)) is not Kind.CODE:
            known[key] = path
    edits = [(change.node.value, change.name, change.node.attributes.get(change.name, MISSING)) for change in changes]
    return PatchPickler(forked, known).ship(edits)


def apply(root: Roots, fd: int, label: PayloadSpans) -> None:
    """Everything is looked up before anything is set, since the paths describe the graph as it was."""
    global _root
    _root = root
    try:
        edits = payload.unpack(fd, label)
    finally:
        _root = None
    for target, name, value in edits:
        kinds.put_attribute(target, name, value)


def _rebuilt_by_pickle(node: Node, snapshot: Snapshot) -> bool:
    """Whether the object, or one around it, reached the worker through pickling code of its own, which may
    have dropped attributes or derived others from them."""
    paths, path = set(), node.path
    while path.parent is not None:
        paths.add(id(path))
        path = path.parent
    return any(id(other.path) in paths and _pickles_itself(type(other.value)) for other in snapshot.nodes.values())


def _pickles_itself(cls: type) -> bool:
    own = (base for base in cls.__mro__ if base not in (object, torch.nn.Module, types.SimpleNamespace))
    return not hasattr(cls, "_epochless_parts_") and any(hook in vars(base) for base in own for hook in _PICKLING_HOOKS)


def _existing(steps: list[Step], type_name: str) -> Any:
    assert _root is not None
    value = follow(_root, steps)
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
