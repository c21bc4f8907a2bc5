"""Round trips to a Valkey or Redis server, each within a bounded time, and with no password in any error.

Socket timeouts bound neither a name lookup nor a server that answers a byte at a time. So each round
trip runs in a thread of its own, which the caller leaves behind when the time is up.
"""

import contextlib
import encodings.idna  # noqa: F401  Sockets import it on first use, and a fork during an import can hang the child.
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from epochless._store.remote.address import Address, Endpoint, library

Command = Sequence[bytes | str | int]
Announced = Callable[[Any], int]  # tells from a reply how many bytes it says will follow

_SLOWEST_RATE = 1e6  # bytes a second: low enough for hundreds of workers behind one network link
_DEMOTED = "READONLY"
_PIECE = 1 << 18  # A socket's timeout covers a whole `sendall`, so large values go out in pieces.
_UNANNOUNCED = 30_000_000  # bytes: a full server refuses to announce its values, which deserve time all the same


class Unreachable(Exception):
    """A round trip failed as a whole."""


@dataclass(frozen=True)
class Refusal:
    """A server's error in answer to one command."""

    text: str
    server: Endpoint
    code: str = ""  # its first word, such as MOVED
    target: Endpoint | None = None  # the node of a cluster that it says to ask instead

    @property
    def is_passing(self) -> bool:
        """Whether it only says that a cluster is moving the name to another node."""
        return self.code in ("MOVED", "ASK", "TRYAGAIN")


@dataclass
class Trip:
    """One round trip, as its caller and its thread share it."""

    commands: Sequence[Command]
    announced: Announced | None
    deadline: float
    thread: threading.Thread | None = None
    connection: Any = None
    replies: list[Any] | None = None
    failure: str = "it did not answer in time"
    abandoned: bool = False


class Client:
    """Sends commands to one server, with a deadline.

    Safe for threads and across forks: a connection serves one round trip at a time, in one process.
    """

    def __init__(self, address: Address, endpoint: Endpoint) -> None:
        self._errors = library().exceptions
        self._endpoint = endpoint
        self._kind, self._settings = address.settings()
        self._settings.update(host=endpoint.host, port=endpoint.port)
        self._idle: list[Any] = []

    def start(self, commands: Sequence[Command], announced: Announced | None = None) -> Trip:
        """Send the commands together. They must bear repeating. Bytes that are announced earn more time."""
        size = sum(len(part) for command in commands for part in command if isinstance(part, bytes))
        trip = Trip(commands, announced, time.monotonic() + 2 * self._settings["socket_timeout"] + size / _SLOWEST_RATE)
        thread = threading.Thread(target=self._run, args=(trip,), name="epochless", daemon=True)
        try:
            thread.start()
            trip.thread = thread
        except RuntimeError as error:
            trip.failure = str(error)
        return trip

    def finish(self, trip: Trip) -> list[Any]:
        """Wait for a reply or a `Refusal` to each command."""
        while trip.thread and trip.thread.is_alive() and (left := trip.deadline - time.monotonic()) > 0:
            trip.thread.join(left)
        if trip.replies is not None:
            self._idle.append(trip.connection)
            return trip.replies
        failure, trip.abandoned = trip.failure, True
        _hang_up(trip.connection)
        raise Unreachable(failure)

    def _run(self, trip: Trip) -> None:
        try:
            if (connection := self._take_idle()) is not None:
                # The server may have restarted, or closed a connection that lay idle.
                with contextlib.suppress(self._errors.ConnectionError):
                    replies = self._send(trip, connection)
                    if not any(isinstance(reply, Refusal) and reply.code == _DEMOTED for reply in replies or ()):
                        trip.replies = replies
                        return
                    while connection is not None:  # after a failover, the address leads to another server
                        _hang_up(connection)
                        connection = self._take_idle()
            if not trip.abandoned:
                trip.replies = self._send(trip, self._kind(**self._settings))
        except Exception as error:
            trip.failure = self._describe(error)
        finally:
            if trip.abandoned:
                _hang_up(trip.connection)

    def _send(self, trip: Trip, connection: Any) -> list[Any] | None:
        trip.connection = connection
        connection.connect()
        if trip.abandoned:  # A late write could undo a later `forget`.
            return None
        connection.send_packed_command(_pieces(connection.pack_commands(trip.commands)))
        replies: list[Any] = []
        unannounced = _UNANNOUNCED if trip.announced else 0
        for _ in trip.commands:
            try:
                replies.append(connection.read_response())
                coming = trip.announced(replies[-1]) if trip.announced else 0
            except self._errors.ResponseError as error:
                replies.append(self._refusal(error))
                coming, unannounced = unannounced, 0
            trip.deadline += coming / _SLOWEST_RATE
        return replies

    def _refusal(self, error: Exception) -> Refusal:
        code, target = str(error).partition(" ")[0], None
        if isinstance(error, self._errors.ReadOnlyError) or _DEMOTED in str(error):  # the second from a script
            code = _DEMOTED
        if code in ("MOVED", "ASK"):  # MOVED 3999 host:port, where no host means this server's
            host, _, port = str(error).rpartition(" ")[2].rpartition(":")
            target = Endpoint(host.strip("[]?") or self._endpoint.host, int(port))
        return Refusal(self._describe(error), self._endpoint, code if code.isupper() else "", target)

    def _take_idle(self) -> Any:
        with contextlib.suppress(IndexError):
            while True:
                # Dropping a parent's connection closes only this process's descriptor.
                if (connection := self._idle.pop()).pid == os.getpid():
                    return connection
        return None

    def _describe(self, error: Exception) -> str:
        # A server that does not know a command quotes its arguments, those of AUTH too, perhaps cut short.
        text = str(error).partition(", with args")[0] or type(error).__name__
        for name in ("password", "ssl_password"):
            if password := self._settings.get(name):
                text = text.replace(password, "***")
        if text.startswith("SELECT is not allowed in cluster mode"):
            return "this cluster has only database 0, so leave the database's number out of the URL"
        return text.rstrip(". ")


def _pieces(buffers: Sequence[bytes]) -> Iterator[memoryview]:
    for buffer in buffers:
        for at in range(0, len(buffer), _PIECE):
            yield memoryview(buffer)[at : at + _PIECE]


def _hang_up(connection: Any) -> None:
    if connection is not None:
        with contextlib.suppress(Exception):
            connection.disconnect()
