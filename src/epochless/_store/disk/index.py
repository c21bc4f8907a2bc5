"""Where each value of a source lies: one SQLite table. Every call into SQLite is made here.

SQLite runs with a rollback journal, because WAL mode maps a file, and a mapped file that is truncated
kills the process. Between two calls a connection then holds no lock, and one process-wide mutex, which
`fork` also takes, makes sure that a child never inherits a call in progress.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

try:
    import sqlite3
except ImportError:  # Python builds without it if SQLite's headers are missing, and only folders need it
    AVAILABLE = False
else:
    AVAILABLE = True

T = TypeVar("T")
Row = tuple[bytes, int, int, int]  # key, start, size, checksum

# Transactions take about a millisecond, so a lock that stays this long belongs to a stopped process.
LOCK_WAIT = 5.0
_TURN = 0.05  # how long a wait for another process may keep this one's threads, and `fork`, waiting
_KEYS_PER_QUERY = 512  # old builds of SQLite allow 999 parameters
_OPEN_FILES = 16

_SCHEMA = """CREATE TABLE entries (
    key BLOB PRIMARY KEY, start INTEGER NOT NULL, size INTEGER NOT NULL, checksum INTEGER NOT NULL
) WITHOUT ROWID"""
_FIND = "SELECT key, start, size, checksum FROM (VALUES {}) CROSS JOIN entries ON key = column1"
# Python 3.10 does not expose SQLite's error codes, so errors are told apart by their text.
_NOT_DAMAGE = ("disk is full", "disk I/O error", "unable to open", "permission denied", "locking protocol")

_mutex = threading.RLock()
_connections: dict[str, tuple[sqlite3.Connection, int]] = {}  # with the file's inode; least recently used first


class Damaged(Exception):
    """The index cannot be trusted, and the source's files must be replaced."""


class Index:
    """The index at `path`, whichever file has that name at the time of a call.

    Methods raise FileNotFoundError if there is none, `Damaged`, or another OSError for passing trouble.
    """

    def __init__(self, path: str) -> None:
        self._path = path

    def find(self, keys: Sequence[bytes]) -> list[Row]:
        def query(connection: sqlite3.Connection) -> list[Row]:
            rows: list[Row] = []
            for at in range(0, len(keys), _KEYS_PER_QUERY):
                # The sqlite3 module binds a bytearray at once, but first searches for an adapter for bytes.
                part = list(map(bytearray, keys[at : at + _KEYS_PER_QUERY]))
                rows += connection.execute(_FIND.format(",".join(["(?)"] * len(part))), part)
            return rows

        return self._run(query)

    def count(self) -> int:
        return self._run(
            lambda connection: int(
                connection.execute("SELECT count(*) FROM entries WHERE length(key) NOT IN (9, 17)").fetchall()[0][0]
            )
        )

    def add(self, rows: Sequence[Row], still_valid: Callable[[], bool]) -> None:
        def change(connection: sqlite3.Connection) -> None:
            if still_valid():
                _transact(connection, "INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)", rows)

        self._run(change)

    def drop(self, rows: Sequence[Row]) -> None:
        """Remove these very rows, but not one that someone has put in their place."""
        statement = "DELETE FROM entries WHERE key = ? AND start IS ? AND size IS ? AND checksum IS ?"
        self._run(lambda connection: _transact(connection, statement, rows))

    def erase(self, keys: Sequence[bytes]) -> None:
        """Remove keys so that neither a power cut nor later damage brings them back."""

        def change(connection: sqlite3.Connection) -> None:
            connection.execute("PRAGMA synchronous = EXTRA")
            _transact(connection, "DELETE FROM entries WHERE key = ?", [(key,) for key in keys])
            connection.execute("PRAGMA synchronous = OFF")

        self._run(change)

    def _run(self, action: Callable[[sqlite3.Connection], T]) -> T:
        require_sqlite()
        deadline = time.monotonic() + LOCK_WAIT
        retries = 2  # A file that is replaced during a call gives all sorts of errors, which a real fault repeats.
        while True:
            with _mutex:
                try:
                    return action(_connect(self._path))
                except BaseException as error:
                    _close(self._path)  # which also rolls back
                    if not isinstance(error, sqlite3.Error | UnicodeError):
                        raise
                    text = str(error)
            if "is locked" not in text:
                if not retries:
                    raise self._explain(text)
                retries -= 1
            elif time.monotonic() > deadline:
                raise TimeoutError(f"another process has kept its index locked for {LOCK_WAIT:g} seconds")
            time.sleep(0.001)

    def _explain(self, text: str) -> Exception:
        if "readonly" in text:  # A flipped byte in the header says so too.
            paths = (self._path, os.path.dirname(self._path))
            damaged = all(os.access(path, os.W_OK, effective_ids=True) for path in paths)
        else:
            damaged = not any(phrase in text for phrase in _NOT_DAMAGE)
        return Damaged(text) if damaged else OSError(text)


def require_sqlite() -> None:
    if not AVAILABLE:
        raise ImportError(
            "A cache folder (directory=) needs the module sqlite3, and this Python was built without it. Install "
            "SQLite's headers (libsqlite3-dev or sqlite-devel) and build Python again, or use conda's or uv's Python."
        )


def create(path: str) -> None:
    """Put the table into an empty file that nobody else knows of."""
    require_sqlite()
    with _mutex, contextlib.closing(_open(path)) as connection:
        connection.execute(_SCHEMA)


def _open(path: str) -> sqlite3.Connection:
    # With mode=rw SQLite never creates the file, which would get its mode from the umask.
    address = "file:" + "".join(f"%{byte:02x}" for byte in os.fsencode(path)) + "?mode=rw"
    connection = sqlite3.connect(address, uri=True, timeout=_TURN, isolation_level=None, check_same_thread=False)
    try:
        # Nothing waits for the disk: checksums turn what a power cut leaves into misses.
        for setting in ("synchronous = OFF", "mmap_size = 0", "cell_size_check = ON", "secure_delete = ON"):
            connection.execute(f"PRAGMA {setting}").fetchall()
    except BaseException:
        connection.close()
        raise
    return connection


def _connect(path: str) -> sqlite3.Connection:
    while True:
        inode = os.stat(path).st_ino
        if path in _connections and _connections[path][1] == inode:
            break
        _close(path)
        _connections[path] = (_open(path), inode)  # The next turn checks that this is the file that was seen.
    entry = _connections[path] = _connections.pop(path)
    if len(_connections) > _OPEN_FILES:
        _close(next(iter(_connections)))
    return entry[0]


def _transact(connection: sqlite3.Connection, statement: str, rows: Sequence[Sequence[object]]) -> None:
    connection.execute("BEGIN IMMEDIATE")
    connection.executemany(statement, rows)
    connection.execute("COMMIT")


def _close(path: str) -> None:
    if entry := _connections.pop(path, None):
        with contextlib.suppress(sqlite3.Error):
            entry[0].close()


@atexit.register
def _close_all() -> None:
    with _mutex:
        for path in list(_connections):
            _close(path)


def before_fork() -> None:
    _mutex.acquire()
    _close_all()  # SQLite forbids carrying a connection across a fork.


def after_fork_in_parent() -> None:
    _mutex.release()


def after_fork() -> None:
    global _mutex
    _mutex = threading.RLock()
