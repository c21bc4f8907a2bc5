"""Which of the program's other threads may draw random numbers, and whether they have run."""

import functools
import gc
import sys
import threading
import time
import types
import weakref

from epochless._code.authors import is_users_module

_seen_in_users_code: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_is_users_module = functools.lru_cache(4096)(is_users_module)


def rivals() -> list[threading.Thread]:
    """The main thread, and those that run the user's code. A progress bar's or a logger's does not count."""
    if threading.active_count() == 1:
        return []
    current, main = threading.current_thread(), threading.main_thread()
    others = [thread for thread in threading.enumerate() if thread is not current]
    if unknown := [thread for thread in others if thread is not main and thread not in _seen_in_users_code]:
        frames = _frames()
        _seen_in_users_code.update(each for each in unknown if _runs_users_code(each, frames.get(each.ident or 0)))
    return [thread for thread in others if thread is main or thread in _seen_in_users_code]


def progress(thread: threading.Thread) -> object:
    """Equal in two calls only if the thread has not run between them."""
    if sys.platform == "linux" and thread.native_id is not None:
        try:  # Linux's name for a thread's CPU clock. pthread_getcpuclockid may crash if the thread has just ended.
            return time.clock_gettime_ns(~thread.native_id << 3 | 6)
        except OSError:
            pass
    return object()


def _frames() -> dict[int, types.FrameType]:
    collects = gc.isenabled()
    try:
        gc.disable()  # a collection during this call can deadlock Python 3.11
        return sys._current_frames()
    finally:
        if collects:
            gc.enable()


def _runs_users_code(thread: threading.Thread, frame: types.FrameType | None) -> bool:
    target = getattr(thread, "_target", None) or thread.run  # it may not have got there yet
    if _is_users_module(getattr(getattr(target, "func", target), "__module__", None) or "builtins"):
        return True
    while frame is not None and not _is_users_module(frame.f_globals.get("__name__", "builtins")):
        frame = frame.f_back
    return frame is not None
