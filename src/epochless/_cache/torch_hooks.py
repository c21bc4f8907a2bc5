"""When a cache looks for edits without being asked: when a loader starts a pass, and before it is copied."""

import os
import sys
import weakref
from types import FrameType
from typing import Any

from torch.utils.data import get_worker_info

from epochless._warnings import warn

_STARTERS = {"__init__": "torch.utils.data.dataloader", "launch": "epochless._loader.execution.pool"}
_FEED, _NOT_THE_USERS = "epochless._loader.iterator", ("epochless._loader.", "torch.utils.data.")
_FETCHERS = {"fetch": "torch.utils.data._utils.fetch"}
_DEEPEST_NEST = 14  # frames between a fetcher and a cache; every read pays for this many

caches: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_served: "weakref.WeakKeyDictionary[Any, set[int]]" = weakref.WeakKeyDictionary()


def before_copying(cache: Any) -> None:
    """Look once for a loader that starts several workers, not once for each."""
    if (starter := _caller(_STARTERS, 100)) is not None:
        _look_once(cache, starter)
    else:
        cache._epochless_refresh_(new_pass=False)


def before_reading(cache: Any) -> None:
    """Without workers, torch's loader tells nobody of a pass, but reads it all through one new fetcher."""
    if (fetcher := _caller(_FETCHERS, _DEEPEST_NEST)) is not None:
        _look_once(cache, fetcher)


def our_loader_is_asking() -> bool:
    """Whether the caller's caller is our loader, through none but its own code and torch's. That measures a
    dataset several times a pass, and looks for edits at moments of its own."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and (module := str(frame.f_globals.get("__name__"))).startswith(_NOT_THE_USERS):
        if module == _FEED:
            return True
        frame = frame.f_back
    return False


def _caller(functions: dict[str, str], depth: int) -> Any:
    """The `self` of the nearest of these methods on the stack, if there is one."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(depth):
        if frame is None:
            break
        name = frame.f_code.co_name
        if name in functions and functions[name] == frame.f_globals.get("__name__"):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def _look_once(cache: Any, caller: Any) -> None:
    served = _served.setdefault(caller, set())
    if id(cache) not in served:
        cache._epochless_refresh_(new_pass=True)
        served.add(id(cache))


def _before_fork() -> None:
    for cache in list(caches.values()) if get_worker_info() is None else ():
        try:
            before_copying(cache)
        except Exception as error:  # nothing can be raised through a fork; the owner's next read raises it again
            warn(str(error))


def _after_fork() -> None:
    for cache in caches.values():
        cache._epochless_keeper.after_fork()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
