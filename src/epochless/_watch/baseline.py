"""A worker's objects as it received them, so that an edit can leave it as a new worker would be.

Loading and `worker_init_fn` write to the worker's copy: a private cache, a handle, a shard of a list. Attributes,
variables and short containers can be put back. A scan then proves that nothing else differs. It runs only when
there is an edit, and a forked worker compares with the snapshot that it has inherited, so starting costs it nothing.
"""

import functools
from collections.abc import Iterator
from typing import Any

from epochless._watch import buffers, kinds, variables
from epochless._watch.assignments import keep_from_finalizing
from epochless._watch.buffers import Place
from epochless._watch.compare import worker_changes
from epochless._watch.kinds import MISSING, Kind
from epochless._watch.paths import AttributeFilter, Path, Roots
from epochless._watch.readings import Scan
from epochless._watch.snapshot import Snapshot, Viewer
from epochless._watch.traits import traits_of
from epochless._watch.variables import Anchor, Filled, Use
from epochless._watch.walk import Graph, Node

_LRU_CACHE = type(functools.cache(int))


class WorkerBaseline:
    """Undoes what this process has done to the roots since a snapshot."""

    def __init__(self, snapshot: Snapshot, keep: AttributeFilter) -> None:
        self.graph = snapshot.graph
        self._snapshot, self._keep = snapshot, keep
        self._scan: Scan | None = None
        self._made_at_start: set[str] = set()

    @classmethod
    def take(cls, roots: Roots, keep: AttributeFilter, earlier: "WorkerBaseline | None" = None) -> "WorkerBaseline":
        """`earlier` has just been restored and patched, so the data that it read is not read again."""
        scan = (earlier and earlier._scan) or Scan()
        scan.forget_objects()
        graph = Graph(roots, keep, scan, earlier.graph if earlier else None)
        keep_from_finalizing(node.value for node in graph.objects)  # a forked worker's are kept by what it inherited
        return cls(Snapshot(graph, scan, Viewer.FORKED), keep)

    def started(self) -> None:
        """After `worker_init_fn`, which runs again after an edit: what it has stored is not lost."""
        self._made_at_start = set(map(str, self._stored()))

    def restore(self) -> tuple[bool, list[Path]]:
        """Whether all is as it was, and the places where loading had stored data."""
        graph, stored = self.graph, list(self._stored())
        self._put_back()
        scan = self._scan = Scan()
        changes = worker_changes(
            Snapshot(Graph(graph.roots, self._keep, scan, graph), scan, Viewer.FORKED), self._snapshot
        )
        stored += [path for path in changes.paths() if path.step in graph.code.writes.filled]
        unread = [node.path for node in graph.leaves(Kind.HANDLE) if _cannot_be_put_back(node.value, scan)]
        lost = [path for path in stored if str(path) not in self._made_at_start]
        return not (changes or unread), lost

    def _stored(self) -> Iterator[Path]:
        for node, name in self._rebound():
            traits = traits_of(type(node.value))
            is_inner = node.inner or name in traits.inner_state - traits.derived
            if _is_data(kinds.attributes(node.value).get(name)) and _is_empty(node.held.get(name)) and not is_inner:
                yield Path(node.path, name)
        for node, container, before in self._containers():
            now = kinds.contents(container)
            filled_in = len(now) == len(before) and sum(item is None for item in now) < sum(
                item is None for item in before
            )
            tallies = isinstance(node.value, Filled) and node.value.use is Use.IGNORED
            is_log = not isinstance(container, dict) and len(now) > len(before)  # nothing is looked up in it by key
            if (len(now) > len(before) or filled_in) and not (tallies or is_log or node.inner):
                yield node.path.attribute()

    def _rebound(self) -> Iterator[tuple[Node, str]]:
        for node in self.graph.objects:
            now = kinds.attributes(node.value)
            if names := kinds.differing(node.held, now):
                watched = self._keep.attributes(node.value, node.path, {**node.held, **now})
                yield from ((node, name) for name in names if name in watched)

    def _containers(self) -> Iterator[tuple[Node, Any, list[Any]]]:
        """The short containers and the filled ones, with the contents that they had."""
        for node in self.graph.nodes.values():
            if isinstance(node.value, Filled) and node.value.entries is not None:
                yield node, node.value.value, node.value.entries
            elif node.kind is Kind.COMPOSITE and node.held is not None and type(node.value) in kinds.MUTABLE:
                yield node, node.value, kinds.contents_from_children(node.value, node.held)

    def _put_back(self) -> None:
        for node, name in list(self._rebound()):
            kinds.put_attribute(node.value, name, node.held.get(name, MISSING))
        for node in self.graph.objects:
            for name in traits_of(type(node.value)).derived:
                kinds.put_attribute(node.value, name, None)
        for variable in self.graph.variables.values():
            if variable.kind is not Anchor.CODE and variable.current() is not variable.value:
                variables.put(variable.holders[-1], variable.steps[-1], variable.value)
        for _, container, before in self._containers():
            if not kinds.same_objects(before, kinds.contents(container)):
                kinds.refill(container, before)
        for node in self.graph.nodes.values():
            if isinstance(node.value, _LRU_CACHE):
                node.value.cache_clear()


def _is_data(value: Any) -> bool:
    return isinstance(value, dict | list) and len(value) > 0


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, dict | list) and not value)


def _cannot_be_put_back(value: Any, scan: Scan) -> bool:
    """A memo's array or its entries' insides were not recorded."""
    if not isinstance(value, Filled) or value.use is not Use.MEMO:
        return False
    if kinds.kind_of(type(value.value)) is not Kind.ARRAY:
        return isinstance(value.value, dict | list) and any(
            type(item) in (dict, list, set) for item in value.entries or ()
        )
    return scan.locator.locate(buffers.as_array(value.value)).place is Place.PRIVATE
