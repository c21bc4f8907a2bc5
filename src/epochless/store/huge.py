"""Huge pages for a store's data, which the kernel provides in a third of the time that it needs for small ones.

Most machines give them to shared memory only on request, which Linux takes from 6.1 on. Where free memory is
fragmented a request is slow or fails, so each such one is followed by a longer stretch without.
"""

import contextlib
import os
import time

from epochless.store import system
from epochless.store.system import HUGE_PAGE, Bytes

_SLOW = 0.0005  # seconds: about what small pages cost instead
_LONGEST_PAUSE = 1024  # huge pages


class HugePages:
    def __init__(self) -> None:
        self._pause = self._skip = 0

    def provide(self, fd: int, window: Bytes, start: int, end: int) -> None:
        """For the whole ones in a range that is the caller's alone, and that it is about to write."""
        if system.FALLBACK:
            return
        for offset in range(start + -start % HUGE_PAGE, end - HUGE_PAGE + 1, HUGE_PAGE):
            if self._skip:
                self._skip -= 1
                continue
            started, provided = time.thread_time(), False
            with contextlib.suppress(OSError):
                os.pwrite(fd, b"\0", offset)  # the kernel joins only a range that has a page
                provided = system.join_pages(window[offset : offset + HUGE_PAGE])
            quick = provided and time.thread_time() - started < _SLOW
            self._pause = self._skip = 0 if quick else min(_LONGEST_PAUSE, 2 * self._pause + 1)
