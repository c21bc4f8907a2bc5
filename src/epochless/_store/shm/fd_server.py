"""Handing descriptors to other processes where there is no /proc to open them through.

Each holder answers on a Unix socket in a folder that only its user can enter. The socket of a process
that was killed is an empty file, which the next process to look removes.
"""

import atexit
import contextlib
import os
import socket
import stat
import threading
from collections.abc import Callable

_PATIENCE = 10.0  # a holder whose other threads keep the interpreter busy still answers within this
_listener: socket.socket | None = None
_starting = threading.Lock()


def serve(held: Callable[[], dict[str, int]]) -> None:
    """Start answering for this process, unless it does already."""
    global _listener
    with _starting:
        if _listener is not None:
            return
        path = _path(os.getpid())
        _listener = socket.socket(socket.AF_UNIX)
        _remove(path + ".new")
        _listener.bind(path + ".new")
        _listener.listen(128)
        os.rename(path + ".new", path)  # only now, or it would look like a dead process's
        try:
            threading.Thread(target=_answer, args=(_listener, held), name="epochless-handover", daemon=True).start()
        except RuntimeError:  # whoever misses this process's files says so, and the next call tries again
            _remove(path)
            _listener.close()
            _listener = None


def processes() -> list[int]:
    return [int(entry) for entry in os.listdir(_folder()) if entry.isdigit()]


def names(pid: int) -> list[str]:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        _ask(connection, pid, "?")
        return b"".join(iter(lambda: connection.recv(65536), b"")).decode().split()
    return []


def greet(pid: int) -> None:
    """Raises OSError unless that process answers."""
    with socket.socket(socket.AF_UNIX) as connection:
        _ask(connection, pid, "?")
        connection.recv(1)


def fetch(pid: int, name: str) -> int | None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        _ask(connection, pid, name)
        for fd in socket.recv_fds(connection, 1, 1)[1]:
            os.set_inheritable(fd, False)
            return fd
    return None


def _ask(connection: socket.socket, pid: int, request: str) -> None:
    connection.settimeout(_PATIENCE)
    try:
        connection.connect(_path(pid))
    except ConnectionRefusedError:
        _remove(_path(pid))
        raise
    connection.sendall(request.encode())


def _answer(listener: socket.socket, held: Callable[[], dict[str, int]]) -> None:
    while True:
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            connection.settimeout(_PATIENCE)
            request = connection.recv(4096).decode()
            if request == "?":
                connection.sendall(" ".join(held()).encode())
            elif (fd := held().get(request)) is not None:
                socket.send_fds(connection, [b"."], [fd])
            connection.shutdown(socket.SHUT_RDWR)  # a fork may have copied the descriptor


def _folder() -> str:
    folder = f"/tmp/epochless-{os.geteuid()}"  # not TMPDIR: it differs between jobs, and socket paths are short
    os.makedirs(folder, mode=0o700, exist_ok=True)
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise RuntimeError(f"{folder} must be a folder that only you can enter. Remove it and try again.")
    return folder


def _path(pid: int) -> str:
    return f"{_folder()}/{pid}"


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


@atexit.register
def _tidy() -> None:
    if _listener is not None:
        _remove(_path(os.getpid()))
        for pid in processes():  # workers leave without running exit handlers
            names(pid)


def after_fork() -> None:
    global _listener, _starting
    if _listener is not None:
        _listener.close()
    _listener, _starting = None, threading.Lock()
