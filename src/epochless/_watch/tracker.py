"""The owner of change detection: one scan serves a loader's workers and every cache that its dataset reaches.

snapshot = tracker.scan(roots, ...)      walks once; each cache advances, comparing by value
worker_changes(snapshot, earlier)        compares by identity, for the executor to apply
"""

import threading
import time
from weakref import WeakValueDictionary

from epochless._watch.hooks import Cache
from epochless._watch.paths import AttributeFilter, Roots
from epochless._watch.readings import Scan
from epochless._watch.snapshot import Snapshot, Viewer
from epochless._watch.walk import Graph

caches: "WeakValueDictionary[int, Cache]" = WeakValueDictionary()  # all that are alive in this process
lock = threading.RLock()  # for every cache's scans: caches may reach each other, so one each could deadlock


def after_fork() -> None:
    global lock
    lock, current.scanned, current.epoch, current.basis = threading.RLock(), None, None, None


class Tracker:
    """Scans one loader's roots. It keeps the latest snapshot, which makes the next one cheaper."""

    def __init__(self) -> None:
        self.latest: Snapshot | None = None

    def scan(
        self, roots: Roots, keep: AttributeFilter, viewer: Viewer, new_pass: bool, has_workers: bool = False
    ) -> Snapshot:
        started, scan = time.perf_counter(), Scan(new_pass)
        scan.may_fork = viewer is Viewer.FORKED and not has_workers
        graph = Graph(roots, keep, scan, self.latest.graph if self.latest else None)
        advance_caches(graph, scan)
        self.latest = Snapshot(graph, scan, viewer, started)
        return self.latest


def scan_for_caches(roots: Roots, keep: AttributeFilter, new_pass: bool) -> Scan:
    """Where no worker needs a comparison, only the caches read any data."""
    scan = Scan(new_pass)
    if caches:
        advance_caches(Graph(roots, keep), scan)
    return scan


def advance_caches(graph: Graph, scan: Scan) -> None:
    scan.worker_init_fn = getattr(graph.roots, "worker_init_fn", None) or scan.worker_init_fn
    for cache in () if scan.alone else graph.caches:
        advance(cache, scan)


def advance(cache: Cache, scan: Scan) -> None:
    if id(cache) not in scan.advanced:
        scan.advanced.add(id(cache))
        cache._epochless_advance_(scan)
        if current.scanned is not None:
            current.scanned.add(id(cache))


class _Scope(threading.local):
    """While our loader runs in this thread, `scanned` holds the caches that are up to date for its pass."""

    scanned: set[int] | None = None
    # While it makes a batch, in a worker too:
    epoch: int | None = None  # the same for all batches of one pass
    basis: dict[str, int] | None = None  # the stores whose entries the batch holds, with their counts of outdatings


current = _Scope()


class Batch:
    """Around the making of one. Afterwards, `basis` has what it was made from."""

    __slots__ = "_epoch", "_outer", "basis"

    def __init__(self, epoch: int) -> None:
        self._epoch, self.basis = epoch, dict[str, int]()

    def __enter__(self) -> None:
        self._outer = current.epoch, current.basis
        current.epoch, current.basis = self._epoch, self.basis

    def __exit__(self, *error: object) -> None:
        current.epoch, current.basis = self._outer
