"""What differs between two snapshots: for workers, which hold the objects, and for caches, which hold samples."""

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from epochless._code import code
from epochless._transfer.pickler import has_name
from epochless._watch import kinds
from epochless._watch.kinds import MISSING, Kind
from epochless._watch.paths import Path, Roots
from epochless._watch.readings import Scan
from epochless._watch.snapshot import Snapshot, Viewer
from epochless._watch.variables import Anchor, Filled, Use, Variable
from epochless._watch.walk import Graph, Node


class Verdict(enum.Enum):
    """The result of a comparison. What could not be read is never taken to be the same."""

    SAME = enum.auto()
    CHANGED = enum.auto()
    UNKNOWN = enum.auto()


class Change(NamedTuple):
    """An attribute of an object, as the object is now and as it was."""

    node: Node
    name: str
    earlier: Node

    @property
    def path(self) -> Path:
        return Path(self.node.path, self.name)

    @property
    def in_place(self) -> bool:
        """Whether the attribute is still bound to the same object."""
        return self.node.held.get(self.name, MISSING) is self.earlier.held.get(self.name, MISSING)


@dataclass
class Changes:
    """All that a comparison found."""

    attributes: list[Change] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    unknown: list[Node] = field(default_factory=list)
    needs_new_workers: bool = False  # a change that no message can carry, such as one to a method

    def __bool__(self) -> bool:
        return bool(self.attributes or self.variables or self.needs_new_workers)

    @property
    def verdict(self) -> Verdict:
        return Verdict.UNKNOWN if self.unknown else Verdict.CHANGED if self else Verdict.SAME

    def paths(self) -> list[Path]:
        return [change.path for change in self.attributes] + [variable.path for variable in self.variables]


def worker_changes(now: Snapshot, earlier: Snapshot) -> Changes:
    """By identity: the attributes to assign on the objects that a worker has, and the variables to replace."""
    ours, theirs = now.graph, earlier.graph
    changes = Changes(unknown=now.unreadable)
    comparison = _Comparison(ours, theirs, lambda old, new: old.addressable or new.addressable)
    for node in ours.objects:
        old = theirs.nodes.get(id(node.value))
        if node.addressable and old is not None and old.addressable and old.attributes is not None:
            comparison.link_attributes(old, node)
            if old.form is not node.form:
                changes.attributes.append(Change(node, "__class__", old))
    changes.attributes += comparison.run()
    # A worker's variable may hold a copy of an object that the dataset holds too, so it counts to any depth.
    deep = _Comparison(ours, theirs, lambda old, new: False)
    for key, variable in ours.variables.items():
        if (before := theirs.variables.get(key)) is not None:
            deep.link_variables(before, variable)
            changes.needs_new_workers |= _classes(before) != _classes(variable)
            if not kinds.same_objects(before.holders, variable.holders):  # what shared the old holder no longer does
                changes.variables.append(variable)
        elif variable.kind is not Anchor.CODE and not _arrives_anyway(variable, theirs):
            changes.variables.append(variable)
    changes.variables = list(dict.fromkeys(changes.variables + deep.run()))
    changes.needs_new_workers |= any(each not in changes.variables for each in _added_or_removed(ours, theirs))
    changes.needs_new_workers |= _sends_a_copy_of_what_workers_assign(ours, theirs)
    changes.needs_new_workers |= comparison.in_named_code or deep.in_named_code
    changes.needs_new_workers |= any(variable.kind is Anchor.CODE for variable in changes.variables)
    return changes


def source_changes(now: Snapshot, earlier: Snapshot) -> Changes:
    """By value: an object equals another with the same class and attributes."""
    ours, theirs = now.graph, earlier.graph
    comparison = _Comparison(ours, theirs, None)
    comparison.link(theirs.roots, ours.roots, None)
    # Another variable is read only after some other change, unless a chain now ends at another place.
    heads = {(anchor, steps[0]) for anchor, steps in theirs.variables.keys() - ours.variables.keys()}
    moved = _added_or_removed(ours, theirs)
    for key, variable in ours.variables.items():
        if key in theirs.variables:
            comparison.link_variables(theirs.variables[key], variable)
        elif (key[0], key[1][0]) in heads:
            moved.append(variable)
    found = comparison.run()
    attributes = [change for change in found if isinstance(change, Change)]
    return Changes(attributes, moved + [change for change in found if isinstance(change, Variable)], now.unreadable)


def same_value(this: Any, that: Any) -> bool:
    """Whether two values in this process could stand for each other, whatever their generators' states."""
    scan = Scan()
    ours, theirs = (
        Snapshot(Graph(Roots(value=value), scan=scan, follows_code=False), scan, Viewer.FORKED)
        for value in (this, that)
    )
    for node in (*ours.graph.leaves(Kind.GENERATOR), *theirs.graph.leaves(Kind.GENERATOR)):
        node.form = None
    return source_changes(ours, theirs).verdict is Verdict.SAME


_Pair = tuple[Node, Node]


class _Comparison:
    """Goes through two graphs side by side, each pair of nodes once, and reports what holds the pairs that differ.

    Objects for which `by_identity` holds are not entered, and all others are replaced with what holds them.
    Without it, a difference is reported at the attribute nearest to it.
    """

    def __init__(self, now: Graph, earlier: Graph, by_identity: Callable[[Node, Node], bool] | None) -> None:
        self.in_named_code = False
        self._now, self._earlier, self._by_identity = now.nodes, earlier.nodes, by_identity
        self._holders: dict[_Pair, list[Any]] = {}
        self._waiting: list[_Pair] = []
        self._differing: list[Any] = []

    def link(self, old: Any, new: Any, holder: Any) -> None:
        """Report `holder` if these two values differ."""
        if type(new) is Filled and new.value is old:  # loading has been seen to write there, and its owner keeps track
            return
        before, after = self._earlier.get(id(old)), self._now.get(id(new))
        if before is None or after is None:
            if before is not after or not kinds.same_atom(old, new):
                self._differing.append(holder)
        elif after.kind is Kind.OBJECT and self._by_identity is not None and self._by_identity(before, after):
            if old is not new or before.addressable != after.addressable:
                self._differing.append(holder)
        elif (holders := self._holders.get((before, after))) is not None:
            holders.append(holder)
        else:
            self._holders[before, after] = [holder]
            self._waiting.append((before, after))

    def link_attributes(self, old: Node, new: Node, holder: Any = None) -> None:
        before, after = old.attributes or {}, new.attributes or {}
        for name in after if after.keys() == before.keys() else {**after, **before}:
            this, that = before.get(name, MISSING), after.get(name, MISSING)
            if this is not that or id(that) in self._now:
                self.link(this, that, holder or Change(new, name, old))

    def link_variables(self, old: Variable, new: Variable) -> None:
        self.link(old.watched, new.watched, new)

    def run(self) -> list[Any]:
        while self._waiting:
            pair = old, new = self._waiting.pop()
            if old.kind is not new.kind or len(old.items) != len(new.items) or not old.form == new.form:  # noqa: SIM201
                self._differing.append(pair)
            elif new.attributes is not None:
                self.link_attributes(old, new, None if self._by_identity is None else pair)
            else:
                for this, that in zip(old.items, new.items, strict=True):
                    if this is not that or id(that) in self._now:
                        self.link(this, that, pair)
        return list(self._reported())

    def _reported(self) -> Iterator[Any]:
        seen = set()
        for holder in self._differing:  # which grows
            if holder is None or holder in seen:
                continue
            seen.add(holder)
            if type(holder) is tuple:
                self.in_named_code |= holder[1].by_name and holder[0].value is holder[1].value
                self._differing += self._holders[holder]
            else:
                yield holder


def _added_or_removed(now: Graph, earlier: Graph) -> list[Variable]:
    """The methods and attributes that loading reads, and that a class has only in one of the two."""
    found = []
    for ours, theirs in (now, earlier), (earlier, now):
        for key in ours.variables.keys() - theirs.variables.keys():
            variable, name = ours.variables[key], key[1][0]
            if isinstance(variable.anchor, type) and name not in now.code.writes.assigned:
                known = (
                    base
                    for base in variable.anchor.__mro__
                    if base in ours.code.defined and base in theirs.code.defined
                )
                if any(name in ours.code.defined[base] - theirs.code.defined[base] for base in known):
                    found.append(variable)
    return found


def _sends_a_copy_of_what_workers_assign(now: Graph, earlier: Graph) -> bool:
    """A new lambda travels with copies of its globals, which `worker_init_fn` or loading would then not reach."""
    new = (function for function in now.code.functions if function not in earlier.code.functions)
    return any(
        now.code.assigns(function.__globals__, name) and name in function.__globals__
        for function in new
        if not has_name(function)
        for name in code.names_in(function)
    )


def _classes(variable: Variable) -> list[int]:
    return [id(holder) for holder in variable.holders if isinstance(holder, type)]


def _arrives_anyway(variable: Variable, earlier: Graph) -> bool:
    """With its new anchor, or because the worker makes it itself."""
    is_new = variable.kind is Anchor.OBJECT and id(variable.anchor) not in earlier.anchors
    return is_new or (isinstance(variable.watched, Filled) and variable.watched.use is not Use.ITERATOR)
