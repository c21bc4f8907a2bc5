"""Looking for edits to the dataset and the collate function, and packing them for running workers."""

import functools
from typing import Any

from epochless._cache import torch_hooks
from epochless._loader.config import LoaderConfig
from epochless._loader.schedule.sampler_chain import SamplerChain
from epochless._signals import pass_on_interruption
from epochless._transfer.payload import PayloadSpans, SharedPayload
from epochless._warnings import warn
from epochless._watch import patch
from epochless._watch.snapshot import Change, Snapshot
from epochless._watch.walk import Excluded, Path, Roots, Walker, name_to_exclude

_NOTICEABLE = 0.01  # seconds; with the share below, the cost from which a pass gets one look, not two
_NOTICEABLE_SHARE = 0.02
_SLOW = 1.0  # seconds; with the share below, the cost that earns a warning
_SLOW_SHARE = 0.05


def _refreshing(unwatched: Excluded, new_pass: bool, value: Any, path: Path) -> dict[str, Any]:
    """A view that lets each cache look for edits first, so that its new shelf travels with them."""
    if hasattr(type(value), "_epochless_refresh_"):
        value._epochless_refresh_(new_pass)
    return unwatched(value, path)


def refresh_caches(roots: Roots, unwatched: Excluded, new_pass: bool) -> None:
    if torch_hooks.caches:
        Walker(functools.partial(_refreshing, unwatched, new_pass)).walk(roots)


def before_drawing(config: LoaderConfig) -> None:
    """A sampler of the user's may choose by what it reads from a cache, before the workers are brought up to date."""
    if not SamplerChain(config.sampler, config.dataset).built_in and not config.stream:
        refresh_caches(Roots(dataset=config.dataset, sampler=config.sampler), config.unwatched, new_pass=False)


class Looks:
    """Takes a loader's snapshots, and keeps track of what they cost."""

    def __init__(self) -> None:
        self.costly = False
        self._last: Snapshot | None = None
        self._seconds = 0.0
        self._warned = False

    def take(self, roots: Roots, unwatched: Excluded, new_pass: bool) -> Snapshot:
        self._last = Snapshot(roots, functools.partial(_refreshing, unwatched, new_pass), self._last)
        self._seconds += self._last.seconds
        return self._last

    def end_pass(self, duration: float) -> None:
        seconds, self._seconds = self._seconds, 0.0
        if self._last is None:
            return
        self.costly = self._last.seconds > max(_NOTICEABLE, _NOTICEABLE_SHARE * duration)
        if seconds > max(_SLOW, _SLOW_SHARE * duration) and not self._warned:
            self._warned = True
            path = self._last.costliest()
            warn(
                f"Looking for edits took {seconds:.1f} s of a pass of {duration:.1f} s, most of it in {path}. If you "
                f'never edit that, pass unwatched=["{name_to_exclude(path)}"] to the DataLoader.'
            )

    def forget(self) -> None:
        self._last = None


def pack(
    changes: list[Change], earlier: Snapshot, now: Snapshot, roots: Roots, config: LoaderConfig
) -> tuple[SharedPayload, PayloadSpans, bool] | None:
    """A patch, or failing that the whole dataset, and which of the two it is. None if workers must restart."""
    if any(_hidden_from_workers(change, earlier, now) for change in changes):
        return None
    forked = config.context.get_start_method() == "fork"
    try:
        shipped = patch.make(changes, earlier, now, forked)
        whole = shipped is None
        payload = SharedPayload()
        label = payload.add(*(shipped or patch.PatchPickler(forked).ship((roots, config.worker_init_fn))))
    except Exception as error:
        pass_on_interruption(error)
        return None
    payload.seal()
    return payload, label, whole


def _hidden_from_workers(change: Change, earlier: Snapshot, now: Snapshot) -> bool:
    """Whether a cache has seen an edit that no update carries, to an unwatched attribute or to code.
    Workers that lack it would fill the new cache with old samples."""
    if change.name != "_epochless_edits":
        return False
    known = earlier.nodes[id(change.node.value)].attributes[change.name]
    return not all(
        any(owner in snapshot.nodes and name in snapshot.prints[owner] for snapshot in (now, earlier))
        for owner, name, _ in set(change.node.attributes[change.name]) - set(known)
    )
