"""Whether a source is still the one whose samples are in the cache.

A source changes itself as it loads: it counts, opens a file, reads a table on first use. That is no edit. Such an
attribute is known by being rebound during a load, where the loading code assigns it or nothing else could have.
"""

import contextlib
import numbers
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from epochless._cache.needs import Needs
from epochless._code.authors import package_of
from epochless._plan.plan import Plan
from epochless._verify import probes
from epochless._watch import kinds, tracker
from epochless._watch.bindings import Bindings
from epochless._watch.compare import Change, Changes, source_changes
from epochless._watch.hooks import HANDLE
from epochless._watch.kinds import MISSING, Kind
from epochless._watch.paths import AttributeFilter, Excluded, Path, Roots
from epochless._watch.readings import Scan
from epochless._watch.snapshot import Snapshot, Viewer
from epochless._watch.traits import traits_of
from epochless._watch.variables import Filled, Use, Variable, length_of
from epochless._watch.walk import Graph, Node

_SMALL_SOURCE = 1000  # a snapshot's work up to which it takes about 2 ms
_SCAN_SHARE = 0.05  # of the time, at most, for scans that nobody asked for
_GRACE = 0.25  # seconds that scans before reads may take beyond that share

HasFlag = Callable[[str], bool]  # whether some process has reported this of the source


@dataclass(frozen=True)
class Edit:
    """A change that outdates the samples."""

    path: Path
    owner: Any = None  # of the attribute
    in_place: bool = False  # so reads may have gone on for a while without noticing it
    shared: bool = False  # and so may those of other processes


@dataclass
class _LoadTimeValue:
    """An attribute or variable that the source rebinds while it loads. Scans go on seeing its `original`."""

    path: Path
    current: Callable[[], Any]
    original: Any
    last: Any  # what loading left there
    is_users: bool  # it is on an object of the user's, or in a module
    data: Snapshot | None = None  # of `last`, if that is data which the user may edit in place
    handles: dict[Any, Any] | None = None  # in `last`, if loading opens them into it


class SourceTracker(AttributeFilter):
    """Scans one source, and collects its edits. As a filter, it leaves out what is no part of the identity."""

    def __init__(self, source: Any, ignore: Excluded, scan: Scan, plan: Plan | None = None) -> None:
        self._spent_before_reads, self._made_at = 0.0, time.monotonic()
        self.edits: list[Edit] = []  # found, and not yet acted on
        self.needs_scan = False
        self.disturbances = 0  # edits during loads, whose results may belong to neither state
        self.roots, self._ignore = Roots(dataset=source), ignore
        self._load_time: dict[Any, _LoadTimeValue] = {}  # attributes by owner's id and name, variables by path
        self._load_time_names: dict[int, set[str]] = {}  # by owner's id
        self._loads: set[object] = set()  # under way
        self._has_loaded = False  # since the last scan
        self._seen_filled: dict[int, Filled] = {}  # containers that loads have changed, whatever their code shows
        self._newly_filled: list[tuple[Path, Filled]] = []  # those that the snapshot has as plain values
        self._uncached: Mapping[int, set[str]] = {}
        self._plan = plan
        if plan is not None:
            self.follow(plan)
        started = time.perf_counter()
        self._keep(Snapshot(Graph(self.roots, self, scan, for_cache=True), scan, Viewer.CACHE, started))

    def follow(self, plan: Plan) -> None:
        """From the next scan on, leave out what only the plan's uncached part reads."""
        self._plan, self._uncached, self.heads = plan, plan.left_out, plan.heads

    def needs(self, graph: Graph) -> Needs | None:
        """None with `ignore=`, where an attribute that nothing reads may be all that names the data."""
        return None if self._plan is None or self._ignore.names else Needs(graph, self._plan)

    def admits_a_scan_before_a_read(self) -> bool:
        """If it does, that scan is counted against the time for such scans."""
        if self.snapshot.work <= _SMALL_SOURCE:
            return True
        spent = self._spent_before_reads + self.snapshot.seconds
        if admits := spent < _GRACE + _SCAN_SHARE * (time.monotonic() - self._made_at):
            self._spent_before_reads = spent
        return admits

    def can_afford_a_scan(self, always_if_small: bool) -> bool:
        """For one that nobody has asked for."""
        if always_if_small and self.snapshot.work <= _SMALL_SOURCE:
            return True
        return self.snapshot.seconds < _SCAN_SHARE * (time.monotonic() - self._scanned_at)

    def rebound(self, source: Any) -> bool:
        """The cheap check before each read: whether a scan is due."""
        if self.needs_scan or source is not self.roots.dataset:
            return True
        if self._bindings.unchanged():
            return False
        with tracker.lock:
            if self._loads:
                self._record_load_writes(alone=False)
                return self.needs_scan
            return not self._bindings.unchanged()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Around the source's own code."""
        alone, token, sizes = threading.active_count() == 1, object(), []
        try:
            with tracker.lock:
                self._loads.add(token)
                self._has_loaded = True
                sizes = [(container, length_of(container)) for container in self._containers]
            yield
        finally:
            self._loads.discard(token)
            with tracker.lock:
                for container, size in sizes:
                    if length_of(container) != size:
                        self._record_growth(container, size)
                if not self._bindings.unchanged():
                    self._record_load_writes(alone and not self._loads and threading.active_count() == 1)

    def advance(self, scan: Scan, has_flag: HasFlag, source: Any) -> None:
        """Add what has changed since the last scan to `edits`. Call it under the tracker's lock."""
        started, earlier, known_source = time.perf_counter(), self.snapshot, self.roots.dataset
        if self._loads:
            self._record_load_writes(alone=False)
        else:
            self._reclaim_user_edits(scan)
        vars(self.roots)["dataset"] = source
        while True:
            graph = Graph(self.roots, self, scan, earlier.graph, for_cache=True, filled=self._seen_filled.values())
            tracker.advance_caches(graph, scan)
            now = Snapshot(graph, scan, Viewer.CACHE, started)
            shared = _edits_shared_memory(now, earlier, has_flag)
            changes = source_changes(now, earlier)
            if not [change for change in changes.attributes if self._excuse(change, has_flag, scan)]:
                break
        if changes.attributes and source is known_source and (needs := self.needs(graph)) is not None:
            changes.attributes = [
                each for each in changes.attributes if not needs.can_do_without(each.node.value, each.name)
            ]
        self.edits += _edits(changes, earlier.graph, shared)
        self.edits += [
            Edit(path, in_place=True) for path, each in self._newly_filled if each != Filled(each.value, each.use)
        ]
        self.disturbances += bool(self._loads and self.edits)
        self._keep(now)

    def after_fork(self) -> None:
        self._loads = set()

    def attributes(
        self, owner: Any, path: Path, found: dict[str, Any], with_inner_state: bool = False
    ) -> dict[str, Any]:
        found = self._ignore.attributes(owner, path, found)
        inner = () if with_inner_state else traits_of(type(owner)).no_part_of_a_sample
        left_out = (HANDLE, *self._uncached.get(id(owner), ()), *inner)
        return self._as_before_loading(owner, found, left_out)

    def watches(self, path: Path, value: Any) -> bool:
        return self._ignore.watches(path, value)

    def variable(self, path: Path, watched: Any) -> Any:
        known = self._load_time.get(str(path)) if self._load_time else None
        return watched if known is None else known.original

    def _as_before_loading(self, owner: Any, found: dict[str, Any], left_out: tuple[str, ...]) -> dict[str, Any]:
        rebound = self._load_time_names.get(id(owner), ())
        if not rebound and found.keys().isdisjoint(left_out):
            return found
        found = found | {name: self._load_time[id(owner), name].original for name in rebound}
        return {name: item for name, item in found.items() if item is not MISSING and name not in left_out}

    def _keep(self, snapshot: Snapshot) -> None:
        graph = snapshot.graph
        self.snapshot = snapshot
        self._bind()
        held = [each.watched for each in graph.variables.values()] + [
            item for node in graph.functions for item in node.items
        ]
        self._filled = {
            id(each.value): each for each in held if type(each) is Filled and each.use in (Use.MEMO, Use.TABLE)
        }
        values = [each.value for each in self._filled.values()] + held
        self._containers = [value for value in values if kinds.mutable_base(value)]
        self._newly_filled = []
        self.needs_scan = self._has_loaded = False
        self._scanned_at = time.monotonic()

    def _record_growth(self, container: Any, size_before: int) -> None:
        """A variable's container has changed its length during a load."""
        if (known := self._filled.get(id(container))) is not None:
            known.follow_a_load(size_before)
        elif (node := self.snapshot.graph.nodes.get(id(container))) is not None:
            filled = Filled(
                container, Use.TABLE if size_before or self.snapshot.graph.code.writes_to(container) else Use.MEMO
            )
            self._filled[id(container)] = self._seen_filled[id(container)] = filled
            self._newly_filled.append((node.path, filled))

    def _bind(self) -> None:
        self._bindings = Bindings(self.snapshot.graph)

    def _record_load_writes(self, alone: bool) -> None:
        """Sort what has been rebound during a load. If `alone`, no other thread can have done it."""
        code, was_due = self.snapshot.graph.code, self.needs_scan
        self.needs_scan = True  # until all is sorted, should this be interrupted
        attributes, variables, by_the_user = self._bindings.accept()
        for node, name, before in attributes:
            if (known := self._load_time.get((id(node.value), name))) is not None:
                known.last, known.data = known.current(), None
            elif not self._counts(node, name):
                continue
            elif self._loading_assigns(node, name, alone):
                self._add_attribute(node, name, before, Scan())
            else:
                by_the_user = True
        for variable in variables:
            if (known := self._load_time.get(str(variable.path))) is not None:
                known.last, known.data = known.current(), None
            elif code.assigns(variable.holders[-1], variable.steps[-1]):
                self._add(str(variable.path), variable.path, variable.current, variable.watched, True, Scan())
            else:
                by_the_user = True
        self.disturbances += by_the_user
        self.needs_scan = was_due or by_the_user

    def _counts(self, node: Node, name: str) -> bool:
        visible = traits_of(type(node.value)).visible(kinds.attributes(node.value))
        return name in (node.attributes or ()) or name in self.attributes(node.value, node.path, visible)

    def _loading_assigns(self, node: Node, name: str, alone: bool) -> bool:
        code = self.snapshot.graph.code
        if name in code.writes.assigned or code.assigns(node.value, name):
            return True
        of_a_library = not traits_of(type(node.value)).users
        if alone and (of_a_library or code.writes.sets_any or name in code.writes.perhaps_assigned):
            return True
        return (alone or of_a_library or name[:1] == "_") and name in code.library_stores()

    def _add_attribute(self, node: Node, name: str, original: Any, scan: Scan) -> None:
        owner, traits = node.value, traits_of(type(node.value))
        is_users = traits.users or name in traits.loaded_lazily

        def current() -> Any:
            return kinds.attributes(owner).get(name, MISSING)

        self._add((id(owner), name), Path(node.path, name), current, original, is_users, scan)
        self._load_time_names.setdefault(id(owner), set()).add(name)

    def _add(self, key: Any, path: Path, current: Callable[[], Any], original: Any, is_users: bool, scan: Scan) -> None:
        known = self._load_time[key] = _LoadTimeValue(path, current, original, current(), is_users)
        known.data = self._snapshot_of_data(known, scan)

    def _snapshot_of_data(self, known: _LoadTimeValue, scan: Scan) -> Snapshot | None:
        value, cls = known.last, type(known.last)
        is_data = kinds.mutable_base(value) or kinds.kind_of(cls) is Kind.ARRAY
        is_data = is_data or package_of(cls) in ("pandas", "xarray")
        if not (known.is_users and is_data) or known.path.step in self.snapshot.graph.code.writes.filled:
            return None
        return Snapshot(Graph(Roots(value=value), scan=scan, for_cache=True, follows_code=False), scan, Viewer.CACHE)

    def _reclaim_user_edits(self, scan: Scan) -> None:
        """What the user assigns or edits is an edit, even where the source would have loaded it lazily."""
        for key, known in list(self._load_time.items()):
            current, earlier = known.current(), known.data
            if current is known.last and known.handles is not None:
                held, known.handles = known.handles, _entries(current)
                edited = not _has_only_opened(held, known.handles)
            elif current is known.last:
                now = self._snapshot_of_data(known, scan)
                edited = earlier is not None and now is not None and bool(source_changes(now, earlier))
                known.data = earlier if edited else now
            else:
                edited = not self._is_bookkeeping(str(known.path.step), current, known.is_users)
            if edited:
                self.edits.append(Edit(known.path, in_place=current is known.last))
                if isinstance(key, tuple):
                    self._load_time_names[key[0]].discard(key[1])
                del self._load_time[key]

    def _is_bookkeeping(self, name: str, value: Any, is_users: bool) -> bool:
        """Whether a value that loading also assigns may change without outdating a sample."""
        if isinstance(value, numbers.Number):
            code = self.snapshot.graph.code
            return not is_users or name in code.writes.counted or not code.reads(name)
        return kinds.is_placeholder(value) or kinds.kind_of(type(value)) is Kind.GENERATOR

    def _excuse(self, change: Change, has_flag: HasFlag, scan: Scan) -> bool:
        """Whether loading has rebound this attribute unseen: too far from the roots for the check after each load,
        or in a read of the source itself, which moves its counter or opens its handle here too."""
        node, name = change.node, change.name
        if node.value is not change.earlier.value or (id(node.value), name) in self._load_time:
            return False
        if change.in_place:
            return self._excuse_handles(node, name, scan)
        before, after = change.earlier.held.get(name, MISSING), node.held.get(name, MISSING)
        traits = traits_of(type(node.value))
        bookkeeping = self._is_bookkeeping(name, after, traits.users)
        unseen = self._has_loaded and change.earlier not in self._bindings.nodes
        if not (
            name in traits.loaded_lazily
            or (bookkeeping and has_flag(probes.self_rebound(change.path)))
            or (
                unseen
                and (bookkeeping or kinds.is_placeholder(before) or not traits.users)
                and self._loading_assigns(node, name, alone=False)
            )
        ):
            return False
        self._add_attribute(node, name, before, scan)
        return True

    def _excuse_handles(self, node: Node, name: str, scan: Scan) -> bool:
        """Whether loading has only opened handles into the empty places of a list or a dict."""
        graph, value = self.snapshot.graph, node.held.get(name)
        earlier = graph.nodes.get(id(value))
        if (
            type(value) not in (list, dict)
            or name not in graph.code.writes.filled
            or not earlier
            or earlier.held is None
        ):
            return False
        items, half = list(earlier.held), len(earlier.held) // 2
        before = items if type(value) is list else dict(zip(items[half:], items[:half], strict=True))
        if (now := _entries(value)).keys() == _entries(before).keys() or not _has_only_opened(_entries(before), now):
            return False
        self._add_attribute(node, name, before, scan)
        self._load_time[id(node.value), name].handles = now
        return True


def _entries(container: Any) -> dict[Any, Any]:
    pairs = container.items() if type(container) is dict else enumerate(container)
    return {key: item for key, item in pairs if item is not None}


def _has_only_opened(before: dict[Any, Any], now: dict[Any, Any]) -> bool:
    is_kept = all(now.get(key, item) is item and (key in now or kinds.is_handle(item)) for key, item in before.items())
    return is_kept and all(kinds.is_handle(item) for key, item in now.items() if key not in before)


def _edits_shared_memory(now: Snapshot, earlier: Snapshot, has_flag: HasFlag) -> bool:
    """Shared memory that loading writes to, as to a counter, is given its earlier form."""
    edited = False
    for node in now.shared:
        before = earlier.graph.nodes.get(id(node.value))
        if before is not None and before.form != node.form:
            undecided = has_flag(probes.STARTED) and not has_flag(probes.FINISHED)  # the very first load is under way
            if undecided or has_flag(probes.self_written(node.path)):
                node.form = before.form
            else:
                edited = True
    return edited


def _edits(changes: Changes, earlier: Graph, shared: bool) -> list[Edit]:
    def is_same_object(variable: Variable) -> bool:
        before = earlier.variables.get(variable.key)
        return isinstance(variable.watched, Filled) or (before is not None and before.value is variable.value)

    edits = [Edit(change.path, change.node.value, change.in_place, shared) for change in changes.attributes]
    return edits + [Edit(variable.path, None, is_same_object(variable), shared) for variable in changes.variables]
