"""Messages and descriptors over one socket pair.

    | length, u32 | has a descriptor, u8 | pickle |

A worker's sends block. The trainer's never do: what the socket will not take waits in an outbox, which
drains while the trainer waits for batches. So the two ends cannot both be stuck on a full socket.
macOS ignores MSG_DONTWAIT on a send, so it is the trainer's socket itself that is set not to block.
"""

import array
import collections
import errno
import os
import pickle
import socket
import struct
from typing import Any

from epochless._loader.ipc.messages import MESSAGES

_HEAD = struct.Struct("<I?")
_CHUNK = 2**16
_FD = struct.Struct("i")
_ANCILLARY = socket.CMSG_SPACE(_FD.size)
_NO_WAIT = int(socket.MSG_DONTWAIT)  # plain numbers: combining enum flags takes microseconds
_TRUNCATED = int(socket.MSG_CTRUNC)
_NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))
_CLOEXEC = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_NO_ROOM = errno.EMSGSIZE, errno.ENOBUFS  # what macOS says when a descriptor does not fit in a full socket


class Channel:
    """One end of the socket between the trainer and a worker."""

    def __init__(self, end: socket.socket, blocking: bool) -> None:
        end.setblocking(blocking)  # whatever default time-out the program has set
        self.socket = end
        self.closed = False  # by the other end
        self.outbox: collections.deque[tuple[memoryview, int | None, object]] = collections.deque()
        self._inbox = bytearray()
        self._fds: collections.deque[int] = collections.deque()

    def post(self, message: Any, fd: int | None = None, owner: object = None) -> None:
        """Queue a message. `owner` keeps the descriptor open until it is sent."""
        data = pickle.dumps((MESSAGES.index(type(message)), *message), 5)
        data = _HEAD.pack(len(data), fd is not None) + data
        if fd is None and self.outbox and len(self.outbox[-1][0]) < _CHUNK:  # one send, and one wake-up, for several
            earlier, fd, owner = self.outbox[-1]
            self.outbox[-1] = memoryview(earlier.tobytes() + data), fd, owner
        else:
            self.outbox.append((memoryview(data), fd, owner))

    def flush(self, block: bool) -> None:
        flags = _NO_SIGNAL if block else _NO_SIGNAL | _NO_WAIT
        while self.outbox:
            data, fd, _ = self.outbox[0]
            try:
                if fd is None:
                    sent = self.socket.send(data, flags)
                else:
                    sent = self.socket.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _FD.pack(fd))], flags)
            except BlockingIOError:
                return
            except ConnectionError:  # reading tells that the other end has gone
                self.outbox.clear()
                return
            except OSError as error:
                if block or error.errno not in _NO_ROOM:
                    raise
                return
            if sent < len(data):
                self.outbox[0] = data[sent:], None, None
            else:
                self.outbox.popleft()

    def receive(self, block: bool) -> list[tuple[Any, int | None]] | None:
        """The messages that one read completes, with their descriptors. None if there was nothing to read."""
        try:
            data, ancillary, flags, _ = self.socket.recvmsg(_CHUNK, _ANCILLARY, _CLOEXEC | (0 if block else _NO_WAIT))
        except BlockingIOError:
            return None
        except ConnectionError:
            data, ancillary, flags = b"", [], 0
        if not data:
            self.closed = True
            return None
        for _, _, fds in ancillary:
            self._fds += array.array("i", fds)
        if flags & _TRUNCATED:
            raise OSError(24, "Too many open files: a batch's shared memory could not be received. Raise ulimit -n.")
        inbox, messages = self._inbox, []
        inbox += data
        while len(inbox) >= _HEAD.size:
            size, has_fd = _HEAD.unpack_from(inbox)
            if len(inbox) < _HEAD.size + size:
                break
            kind, *fields = pickle.loads(inbox[_HEAD.size : _HEAD.size + size])
            messages.append((MESSAGES[kind]._make(fields), self._fds.popleft() if has_fd else None))
            del inbox[: _HEAD.size + size]
        return messages

    def close(self) -> None:
        self.socket.close()
        self.outbox.clear()
        while self._fds:
            os.close(self._fds.pop())
