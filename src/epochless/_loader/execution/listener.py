"""Taking in batches while the trainer is busy with its step, so that they can be pinned before it asks."""

import contextlib
import select
import socket
import threading
import weakref
from collections.abc import Callable
from multiprocessing import util

_LAST_BATCH = 1.0  # seconds for which closing waits: a thread that is inside torch when Python exits aborts it


class Listener:
    """A thread that calls `take_in` whenever one of the sockets that it returned last time is readable.

    It holds that method weakly, and ends with its object. Raises RuntimeError if no thread can be started.
    """

    def __init__(self, take_in: Callable[[], list[int]]) -> None:
        self._bell, heard = socket.socketpair()
        self._bell.setblocking(False)
        heard.setblocking(True)
        arguments = weakref.WeakMethod(take_in), heard
        thread = threading.Thread(target=_listen, args=arguments, name="epochless-listen", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            self._bell.close()
            heard.close()
            raise
        self.close = util.Finalize(self, _stop, (self._bell, thread), exitpriority=102)

    def wake(self) -> None:
        """The sockets have changed."""
        with contextlib.suppress(OSError):  # it has been woken already, or closed
            self._bell.send(b".")


def _listen(method: "weakref.WeakMethod[Callable[[], list[int]]]", bell: socket.socket) -> None:
    with bell:
        while (take_in := method()) is not None:
            poll = select.poll()
            for fd in bell.fileno(), *take_in():
                poll.register(fd, select.POLLIN)
            del take_in
            if bell.fileno() in dict(poll.poll()) and not bell.recv(4096):
                return


def _stop(bell: socket.socket, thread: threading.Thread) -> None:
    with bell, contextlib.suppress(OSError):
        bell.shutdown(socket.SHUT_RDWR)  # forked workers hold copies, so closing alone would not be seen
    if thread is not threading.current_thread():
        thread.join(_LAST_BATCH)
