"""How a cache learns what is going on where our loader does not tell it: under torch's loader, or under none.

torch's loader offers no hook, so the call stack is inspected, here and nowhere else in the cache:

    it starts workers    one scan before the first fork or pickle, for all that its dataset reaches
    it reads a pass      through a new fetcher, which marks an epoch. Without workers, one scan for each
    `len(cache)`         a loop over the indices may follow, unless a loader or a `__getitem__` is asking
"""

import sys
import threading
import weakref
from collections.abc import Hashable, Iterator
from types import FrameType
from typing import Any

from torch.utils.data import get_worker_info

from epochless._system.torch_compat import BaseIterator, loaded_by
from epochless._system.warnings import warn
from epochless._watch import tracker
from epochless._watch.hooks import Cache
from epochless._watch.paths import EVERYTHING, Roots
from epochless._watch.readings import Scan

_FETCH = "torch.utils.data._utils.fetch"
_LOADERS = (
    "torch.utils.data.dataloader",
    "torch.utils.data.sampler",
    "torch.utils.data.distributed",
    "epochless._loader",
)
_DEEPEST_NEST = 14  # frames between a fetcher and a cache; every read pays for this many
_DEEPEST_START = 100

_scanned_for: "weakref.WeakKeyDictionary[Any, set[int]]" = weakref.WeakKeyDictionary()  # by iterator or fetcher
_fork = threading.local()  # the child goes on in the thread that forked


def before_reading(cache: Cache) -> None:
    """Scan if this is the first read of a pass, and the pass's own scan did not come by this cache."""
    scanned = tracker.current.scanned
    if scanned is None and (fetcher := _fetcher()) is not None:
        scanned = _scan_once(fetcher, {"dataset": fetcher.dataset, "collate_fn": fetcher.collate_fn})
    if scanned is not None and id(cache) not in scanned:
        tracker.advance(cache, Scan())
        scanned.add(id(cache))


def epoch() -> tuple[Hashable | None, bool]:
    """What tells this pass from others, or None without a loader. Also whether the loader is ours."""
    if (ours := tracker.current.epoch) is not None:
        return ours, True
    fetcher = _fetcher()
    return None if fetcher is None else vars(fetcher).setdefault("_epochless_epoch", object()), False


def _fetcher() -> Any:
    frame: FrameType | None = sys._getframe(3)
    for _ in range(_DEEPEST_NEST):
        if frame is None:
            break
        if frame.f_code.co_name == "fetch" and frame.f_globals.get("__name__") == _FETCH:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def before_copying(cache: Cache) -> None:
    """A pickle or a copy shares the entries, so they must be those of the source as it is."""
    if id(cache) not in _scanned_for_new_workers():
        tracker.advance(cache, Scan())


def is_starting_workers() -> bool:
    return bool(_scanned_for_new_workers())


def a_loop_may_follow() -> bool:
    """Whether the program itself is asking for a cache's length."""
    if tracker.current.scanned is not None:
        return False
    is_direct = True  # only the `__len__` of wrappers has come in between
    for frame in _callers(sys._getframe(2), _DEEPEST_NEST):
        name, module = frame.f_code.co_name, str(frame.f_globals.get("__name__"))
        if name in ("__getitem__", "__getitems__") or module == _FETCH or (is_direct and module.startswith(_LOADERS)):
            return False
        is_direct &= name == "__len__"
    return True


def is_asked_for_by_name(name: str) -> bool:
    """Whether the code that gets this attribute of a cache spells it out. A wrapper's `__getattr__` does not."""
    code = sys._getframe(2).f_code
    return not code.co_name.startswith("__getattr") and (name in code.co_names or name in code.co_consts)


def before_fork() -> None:
    _fork.scanned = set()
    if tracker.caches and get_worker_info() is None:
        try:
            _fork.scanned = _scanned_for_new_workers()
        except Exception as error:  # nothing can be raised through a fork; the next read raises it again
            warn(str(error))


def after_fork() -> None:
    for key, cache in list(tracker.caches.items()):
        cache._epochless_after_fork_(key in getattr(_fork, "scanned", ()))


def _scanned_for_new_workers() -> set[int]:
    """Nothing, unless a loader is starting some."""
    for frame in _callers(sys._getframe(), _DEEPEST_START):
        if frame.f_code.co_name == "__init__" and issubclass(type(owner := frame.f_locals.get("self")), BaseIterator):
            return _scan_once(owner, loaded_by(owner))
    return tracker.current.scanned or set()


def _scan_once(reader: Any, roots: dict[str, Any]) -> set[int]:
    if reader not in _scanned_for:
        _scanned_for[reader] = tracker.scan_for_caches(Roots(**roots), EVERYTHING, new_pass=True).advanced
    return _scanned_for[reader]


def _callers(frame: FrameType | None, depth: int) -> Iterator[FrameType]:
    for _ in range(depth):
        if frame is None:
            return
        yield frame
        frame = frame.f_back
