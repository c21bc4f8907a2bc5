"""The loader's side of change detection: a scan at each pass's first batch, at `sync()`, and for new workers."""

from epochless._loader import diagnostics
from epochless._loader.cached import access_to
from epochless._loader.config import LoaderConfig
from epochless._loader.execution.executor import Executor
from epochless._system.warnings import warn
from epochless._watch import tracker
from epochless._watch.compare import Changes, Verdict, worker_changes
from epochless._watch.hooks import HANDLE
from epochless._watch.kinds import Kind
from epochless._watch.paths import Roots, name_to_exclude
from epochless._watch.snapshot import Viewer

_SLOW = 1.0  # seconds of scanning in one pass; with the share below, the cost that earns a warning
_SLOW_SHARE = 0.05


class Edits:
    """Finds a loader's edits and hands them to an executor. It outlives iterators and workers."""

    def __init__(self) -> None:
        self._tracker, self._roots = tracker.Tracker(), Roots()
        self._seconds = 0.0
        self._warned: set[str] = set()

    def sync(self, executor: Executor, config: LoaderConfig, new_pass: bool, keep_seed: bool) -> Changes:
        """Bring the caches and the workers to the dataset as it is now."""
        roots = self._roots
        vars(roots).update(dataset=config.dataset, collate_fn=config.collate_fn, worker_init_fn=config.worker_init_fn)
        if executor.is_inline:
            tracker.scan_for_caches(roots, config.unwatched, new_pass)
            executor.apply(config, None, Changes(), keep_seed)
            return Changes()
        viewer = Viewer.FORKED if config.forks else Viewer.SPAWNED
        earlier = executor.snapshot
        now = self._tracker.scan(roots, config.unwatched, viewer, new_pass, has_workers=earlier is not None)
        self._seconds += now.seconds
        changes = Changes() if earlier is None else worker_changes(now, earlier)
        if earlier is not None:
            changes.needs_new_workers |= _hides_an_edit_of_a_cache(changes, config)
        if changes.verdict is Verdict.UNKNOWN:
            # New workers that are not forked get only what can be pickled, so only for that are they any use.
            changes.needs_new_workers |= config.forks or any(node.kind is Kind.ARRAY for node in changes.unknown)
            for node in changes.unknown:
                self._warn_once(name_to_exclude(node.path), diagnostics.unreadable(node, changes.needs_new_workers))
        executor.apply(config, now, changes, keep_seed)
        return changes

    def end_pass(self, duration: float) -> None:
        seconds, self._seconds = self._seconds, 0.0
        latest = self._tracker.latest
        if latest is not None and seconds > max(_SLOW, _SLOW_SHARE * duration) and "" not in self._warned:
            self._warn_once("", diagnostics.slow_scans(seconds, duration, latest.costliest()))

    def forget(self) -> None:
        self._tracker.latest = None

    def _warn_once(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warn(message)


def _hides_an_edit_of_a_cache(changes: Changes, config: LoaderConfig) -> bool:
    """Whether a cache has moved to a new store for what may be an edit to something in `unwatched=`.
    Workers that lack the edit would fill the new store with old samples."""
    names = config.unwatched.names
    moved = (change.node.value for change in changes.attributes if change.name == HANDLE)
    return any(cache is not None and not names <= cache.ignore.names for cache in map(access_to, moved))
