"""Round trips to a Valkey or Redis server, each within a bounded time, and with no password in any error.

Socket timeouts bound neither a name lookup nor a server that answers a byte at a time. So each round
trip runs in a thread of its own, which the caller leaves behind when the time is up.
"""

import contextlib
import encodings.idna  # noqa: F401  Sockets import it on first use, and a fork during an import can hang the child.
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qs, urlsplit

Command = Sequence[bytes | str | int]

TIMEOUT = 2.0  # seconds of silence; `?socket_timeout=` in the URL overrides it
_SLOWEST_RATE = 1e6  # bytes a second: low enough for hundreds of workers behind one network link
_PIECE = 1 << 18  # A socket's timeout covers a whole `sendall`, so large values go out in pieces.
_SCHEMES = ("redis", "rediss", "valkey", "valkeys")
_OPTIONS = ("db", "username", "password", "socket_timeout")
_EXAMPLE = '"redis://host:6379/0" or, with TLS and a password, "rediss://:password@host:6379/0"'


class Unreachable(Exception):
    """A round trip failed as a whole."""


@dataclass(frozen=True)
class Refusal:
    """The server's error in answer to one command."""

    text: str


@dataclass(frozen=True)
class Address:
    """A server's URL, and a form of it without the password."""

    shown: str
    url: str = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> "Address":
        """No error quotes the URL: in a malformed one, any part may be the password."""
        if not isinstance(url, str):
            raise TypeError(f"remote= takes a URL as text, not {type(url).__name__}, such as {_EXAMPLE}.")
        url = url.strip()
        if url.partition("://")[0] not in _SCHEMES:
            raise ValueError(f"remote= must start with redis://, rediss://, valkey:// or valkeys://, as in {_EXAMPLE}.")
        shown = None
        with contextlib.suppress(ValueError):
            parts = urlsplit(url)
            database = parts.path.strip("/")
            if parts.hostname and (database.isdecimal() or not database) and "#" not in url and "@" not in parts.query:
                host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
                shown = f"{parts.scheme}://{host}:{parts.port or 6379}"
        if shown is None:
            raise ValueError(
                f"remote= is not a URL of the form {_EXAMPLE}. "
                "Write special characters in a password with urllib.parse.quote(password, safe='')."
            )
        address = cls(shown, url)
        valid = False
        with contextlib.suppress(TypeError, ValueError, _library().ValkeyError):
            known = all(name in _OPTIONS or name.startswith("ssl_") for name in parse_qs(parts.query))
            kind, settings = address.settings()
            kind(**settings)
            valid = known and 0 < settings["socket_timeout"] < math.inf
        if not valid:
            raise ValueError(
                f"remote= has an unknown or invalid option after its '?'. It takes {', '.join(_OPTIONS)} and, "
                "with rediss://, the client's ssl_ options such as ssl_ca_certs."
            )
        return address

    def settings(self) -> tuple[Any, dict[str, Any]]:
        """The client's connection class and its arguments."""
        pool = _library().ConnectionPool.from_url(self.url)
        settings = {"socket_timeout": TIMEOUT, "lib_name": None, "lib_version": None}
        secure = {"ssl_check_hostname": True} if self.url.startswith(("rediss:", "valkeys:")) else {}
        return pool.connection_class, {**settings, **secure, **pool.connection_kwargs}


def _library() -> Any:
    try:
        import valkey
    except ImportError as error:
        raise ImportError(
            'remote= needs the Valkey client. Install it with: pip install valkey (the extra "remote")'
        ) from error
    return valkey


@dataclass
class _Request:
    """One round trip, as its caller and its thread share it."""

    deadline: float
    connection: Any = None
    replies: list[Any] | None = None
    failure: str = "it did not answer in time"
    abandoned: bool = False


class Client:
    """Sends commands to one server, with a deadline.

    Safe for threads and across forks: a connection serves one round trip at a time, in one process.
    """

    def __init__(self, address: Address) -> None:
        self._errors = _library().exceptions
        self._kind, self._settings = address.settings()
        self._idle: list[Any] = []

    def exchange(self, commands: Sequence[Command], announced: Callable[[Any], int] | None = None) -> list[Any]:
        """Send the commands together and return a reply or a `Refusal` for each. They must bear repeating.

        `announced` tells from the first reply how many bytes will follow, which earns them more time.
        """
        size = sum(len(part) for command in commands for part in command if isinstance(part, bytes))
        request = _Request(time.monotonic() + 2 * self._settings["socket_timeout"] + size / _SLOWEST_RATE)
        thread = threading.Thread(target=self._run, args=(request, commands, announced), name="epochless", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            raise Unreachable(str(error)) from None
        while thread.is_alive() and (left := request.deadline - time.monotonic()) > 0:
            thread.join(left)
        if request.replies is not None:
            self._idle.append(request.connection)
            return request.replies
        failure, request.abandoned = request.failure, True
        _hang_up(request.connection)
        raise Unreachable(failure)

    def _run(self, request: _Request, commands: Sequence[Command], announced: Callable[[Any], int] | None) -> None:
        try:
            if (connection := self._take_idle()) is not None:
                # The server may have restarted, or closed a connection that lay idle.
                with contextlib.suppress(self._errors.ConnectionError):
                    return self._send(request, connection, commands, announced)
            if not request.abandoned:
                self._send(request, self._kind(**self._settings), commands, announced)
        except Exception as error:
            request.failure = self._describe(error)
        finally:
            if request.abandoned:
                _hang_up(request.connection)

    def _send(
        self, request: _Request, connection: Any, commands: Sequence[Command], announced: Callable[[Any], int] | None
    ) -> None:
        request.connection = connection
        connection.connect()
        if request.abandoned:  # A late write could undo a later `forget`.
            return
        connection.send_packed_command(_pieces(connection.pack_commands(commands)))
        replies: list[Any] = []
        for _ in commands:
            try:
                replies.append(connection.read_response())
            except self._errors.ResponseError as error:
                replies.append(Refusal(self._describe(error)))
            if announced and len(replies) == 1:
                request.deadline += announced(replies[0]) / _SLOWEST_RATE
        request.replies = replies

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
        return text.rstrip(". ")


def _pieces(buffers: Sequence[bytes]) -> Iterator[memoryview]:
    for buffer in buffers:
        for at in range(0, len(buffer), _PIECE):
            yield memoryview(buffer)[at : at + _PIECE]


def _hang_up(connection: Any) -> None:
    if connection is not None:
        with contextlib.suppress(Exception):
            connection.disconnect()
