"""Where the time goes: a timer looks at the stack, and charges the time since its last look to the innermost step."""

import collections
import contextlib
import linecache
import signal
import time
import types
from collections.abc import Iterator
from typing import Any

from epochless._code.authors import is_users_module

_EVERY = 0.001  # seconds
_LONGEST_LINE = 60
_OURS = {
    "epochless._codec.batch": "collating, with the steps that write into the batch",
    "torch.utils.data._utils.collate": "collating",
    "epochless._cache.loads": "loading",
    "epochless._cache.rounds": "reading the cache",
    "epochless._cache.scope": "reading the cache",
    "epochless._codec": "reading the cache",
}


@contextlib.contextmanager
def timing() -> Iterator["collections.Counter[str]"]:
    """In the main thread of a process that is ours."""
    seconds, last = collections.Counter[str](), [time.perf_counter()]

    def look(number: int, frame: types.FrameType | None) -> None:
        seconds[_step_of(frame)] += time.perf_counter() - last[0]  # type: ignore[assignment]
        last[0] = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, _EVERY)

    signal.signal(signal.SIGALRM, look)
    signal.setitimer(signal.ITIMER_REAL, _EVERY)
    try:
        yield seconds
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)


def _step_of(frame: types.FrameType | None) -> str:
    line = None  # of the user's, if no transform is around it
    while frame is not None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        step: Any = None
        if module == "epochless._fast.pipeline" and code.co_name == "begin":
            step = frame.f_locals.get("step")
        elif code.co_name in ("__call__", "forward") and not module.startswith("epochless"):
            step = frame.f_locals.get("self")
        elif code.co_name == "__getitem__" and not module.startswith("epochless") and is_users_module(module):
            line = line or linecache.getline(code.co_filename, frame.f_lineno).strip()[:_LONGEST_LINE]
        if step is not None:
            return str(getattr(step, "__name__", type(step).__name__))
        if line or (line := next((label for start, label in _OURS.items() if module.startswith(start)), None)):
            return line
        frame = frame.f_back
    return "the rest"
