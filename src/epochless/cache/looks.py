"""When a cache looks for edits without being asked: whenever this process starts another."""

import os
import sys
import weakref
from types import FrameType
from typing import Any

from torch.utils.data import get_worker_info

from epochless._warnings import warn

_STARTERS = ("torch.utils.data.dataloader", "__init__"), ("epochless.loader.pool", "launch")

caches: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_served: "weakref.WeakKeyDictionary[Any, set[int]]" = weakref.WeakKeyDictionary()


def before_copying(cache: Any) -> None:
    """Look once for a loader that starts several workers, not once for each."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (frame.f_globals.get("__name__"), frame.f_code.co_name) not in _STARTERS:
        frame = frame.f_back
    starter = None if frame is None else frame.f_locals.get("self")
    served = set() if starter is None else _served.setdefault(starter, set())
    if id(cache) not in served:
        cache._epochless_refresh_(new_pass=starter is not None)
        served.add(id(cache))


def _before_fork() -> None:
    for cache in list(caches.values()) if get_worker_info() is None else ():
        try:
            before_copying(cache)
        except Exception as error:  # nothing can be raised through a fork; the owner's next read raises it again
            warn(str(error))


def _after_fork() -> None:
    for cache in caches.values():
        cache._epochless_keeper.identity.after_fork()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
