"""The disk tier: one source's values in an append-only file, found through an index.

    put:  append the values, with no lock  ->  add their rows in one transaction
    get:  look up the rows  ->  read each value  ->  compare its checksum

A row exists only after its value does, so a writer that dies leaves unused bytes at worst. Nothing is
mapped into memory, and nothing read is believed before its checksum, which covers identity and key.
"""

import contextlib
import errno
import math
import os
import shlex
import time
from collections.abc import Iterator, Sequence

from xxhash import xxh3_64_intdigest

from epochless._store.backoff import Backoff, WarnOnce
from epochless._store.disk import layout, write_markers
from epochless._store.disk.index import Damaged, Index, Row
from epochless._system import ulimits
from epochless._system.posix import keep_freed_memory
from epochless._system.signals import pass_on_interruption
from epochless._system.sizes import format_size

# An append is atomic only as one system call, and Linux moves just under 2 GiB and 1024 buffers in one.
LARGEST_VALUE = 2_000_000_000
_BUFFERS_PER_WRITE = 1024
_MARK_EVERY = 600.0  # seconds between two records that the source is in use
_ROW_BYTES = 64  # an upper estimate of what an entry adds to the index
# What stays free, as a share of the file system and a cap on that. Without `disk=` it is room for
# checkpoints and logs. With it, it is only room for the index to record what was appended.
_DEFAULT_RESERVE = (0.10, 50_000_000_000)
_BUDGET_RESERVE = (0.02, 16_000_000)

_WORTH_ASKING = 2**10  # bytes
_NO_ROOM = "the file system has no room"
_INDEX_GROWTH = 2**16  # bytes that one transaction may add, so an index this near to ulimit -f has met it

Item = tuple[bytes, bytes]


class Disk:
    """One source's entries in a folder.

    Only `forget` raises for a fault of the folder. It holds no descriptor or lock between calls.
    """

    def __init__(self, directory: str, budget: int | None, identity: bytes, label: str, warn_once: WarnOnce) -> None:
        self._directory = directory
        self._budget = budget
        self._identity = identity
        self._label = label
        self._warn_once = warn_once
        self._path = layout.source_path(directory, identity)
        self._values = os.path.join(self._path, layout.VALUES)
        self._index = Index(os.path.join(self._path, layout.INDEX))
        self._checked = self._swept = False
        self._marked_until = -math.inf
        self._reading, self._writing = Backoff(), Backoff()
        self._credit, self._credit_until = 0, 0.0
        self._others: dict[bytes, Disk] = {}

    def of(self, identity: bytes) -> "Disk":
        """Another source's entries in the same folder."""
        if identity not in self._others:
            self._others[identity] = Disk(self._directory, self._budget, identity, self._label, self._warn_once)
        return self._others[identity]

    def read_ahead(self, keys: Sequence[bytes]) -> None:
        """Have the system fetch these values meanwhile."""
        if keys and not self._reading.active:
            with self._tolerating(self._reading), self._opened(os.O_RDONLY) as descriptor:
                if descriptor is not None:
                    _ask_for(descriptor, self._index.find(keys))

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}
        damaged = False
        if not self._reading.active:
            with self._tolerating(self._reading), self._opened(os.O_RDONLY) as descriptor:
                if descriptor is not None:
                    bad = self._read(descriptor, self._index.find(keys), found)
                    # After a concurrent `forget` the rows may describe a newer file than the open one.
                    damaged = bool(bad) and self._is_current(descriptor)
                    if damaged and not self._writing.active:
                        self._drop(bad)
        if damaged:
            self._warn_damaged("a value does not match its checksum")
        if self._checked and not self._swept:
            self._swept = True
            if write_markers.take_abandoned(self._path):
                self._warn_once(
                    "disk-interrupted",
                    f"A process was killed while it wrote to the cache of {self._label} in {self._directory}. "
                    "The samples that it was writing are loaded again. All others are whole.",
                )
        return found

    def put(self, items: Sequence[Item]) -> None:
        fitting = {key: value for key, value in items if len(value) <= LARGEST_VALUE}
        full = None
        if fitting and not self._writing.active:
            with self._tolerating(self._writing):
                full = self._write(fitting)
        if full:
            self._warn_full(full)
        if any(len(value) > LARGEST_VALUE for _, value in items):
            self._warn_once(
                "disk-too-large",
                f"Values over {format_size(LARGEST_VALUE)} are not kept in {self._directory}, "
                "so the next run loads them again. Cache smaller pieces to avoid that.",
            )

    def forget(self, keys: Sequence[bytes] | None) -> None:
        try:
            layout.check(self._directory)
            if keys is not None:
                with contextlib.suppress(Damaged, FileNotFoundError):
                    return self._index.erase(keys)
            layout.remove_source(self._directory, self._identity)
        except (OSError, ValueError) as error:
            raise OSError(
                f"The entries in {self._directory} could not be invalidated ({error}), and would be read again. "
                "Repair that and repeat the call, or change version=."
            ) from error

    def discard(self, keys: Sequence[bytes]) -> None:
        """For entries that any reader can tell are outdated, so that it does no harm if they stay."""
        if keys and not self._writing.active:
            with self._tolerating(self._writing):
                self._index.erase(keys)

    def _checksum(self, key: bytes, value: bytes) -> int:
        # One bit is dropped because SQLite's integers are signed.
        return xxh3_64_intdigest(value, xxh3_64_intdigest(self._identity + key)) >> 1

    def _read(self, descriptor: int, rows: list[Row], found: dict[bytes, bytes]) -> list[Row]:
        """Put the sound values into `found` and return the rows of the others."""
        keep_freed_memory()
        end = os.fstat(descriptor).st_size
        bad = []
        _ask_for(descriptor, rows[1:])
        for row in rows:
            key, start, size, checksum = row
            try:
                if start >= 0 and 0 <= size <= LARGEST_VALUE and start + size <= end:
                    value = os.pread(descriptor, size, start)
                    if self._checksum(key, value) == checksum:
                        found[key] = value
                        continue
            except TypeError:  # Damage can change a column's type.
                pass
            bad.append(row)
        return bad

    def _drop(self, rows: list[Row]) -> None:
        started = time.monotonic()
        try:
            self._index.drop(rows)
        except OSError:
            self._writing.failed(started)

    def _write(self, values: dict[bytes, bytes]) -> str | None:
        """Store as much as there is room for, and say what stopped the rest."""
        checksums = {key: self._checksum(key, value) for key, value in values.items()}
        with contextlib.suppress(FileNotFoundError):
            for key, _, _, checksum in self._index.find(list(values)):
                if checksums.get(key) == checksum:  # Another run was faster.
                    values.pop(key, None)
        admitted, full = self._admit(values)
        if not admitted:
            return full
        if not os.path.exists(self._path):
            layout.create_source(self._directory, self._identity, self._label)
        with self._opened(os.O_WRONLY | os.O_APPEND) as descriptor, write_markers.writing(self._path):
            if descriptor is None:
                return full
            rows: list[Row] = []
            for group in _groups(admitted):
                written = os.writev(descriptor, [value for _, value in group])
                end = os.lseek(descriptor, 0, os.SEEK_CUR)
                start = end - written
                for key, value in group:
                    if start + len(value) <= end:
                        rows.append((key, start, len(value), checksums[key]))
                    start += len(value)
                if start > end:
                    full = _NO_ROOM
                    break
            self._index.add(rows, still_valid=lambda: self._is_current(descriptor))
        return full

    def _admit(self, values: dict[bytes, bytes]) -> tuple[list[Item], str | None]:
        if not values:
            return [], None
        total, free = layout.file_system(self._directory)
        share, cap = _DEFAULT_RESERVE if self._budget is None else _BUDGET_RESERVE
        reserve = min(int(total * share), cap)
        needed = sum(map(len, values.values())) + _ROW_BYTES * len(values)
        room = free - reserve if total else needed  # Some FUSE file systems report no size.
        limit = f"the last {format_size(reserve)} of the file system are left free"
        if self._budget is not None and (left := self._budget_left(self._budget, needed)) < room:
            room, limit = left, f"it has reached disk={format_size(self._budget)}"
        admitted = []
        for key, value in values.items():
            if len(value) + _ROW_BYTES <= room:
                room -= len(value) + _ROW_BYTES
                admitted.append((key, value))
        return admitted, limit if len(admitted) < len(values) else None

    def _budget_left(self, budget: int, needed: int) -> int:
        # Measuring visits every source in the folder, so far from the limit a small credit is spent first.
        now = time.monotonic()
        if needed <= self._credit and now < self._credit_until:
            self._credit -= needed
            return needed
        left = budget - layout.used_bytes(self._directory)
        self._credit, self._credit_until = (left - needed) // 256, now + 1
        return left

    @contextlib.contextmanager
    def _opened(self, flags: int) -> Iterator[int | None]:
        """The values file, or None if the folder has nothing of this source."""
        if not self._checked:
            layout.check(self._directory)
            self._checked = True
        try:
            descriptor = os.open(self._values, flags | os.O_NONBLOCK)
        except FileNotFoundError:
            if self._is_incomplete():
                raise
            yield None
            return
        try:
            layout.check_private(self._values, os.fstat(descriptor))
            if time.monotonic() > self._marked_until:
                self._marked_until = time.monotonic() + _MARK_EVERY
                layout.mark_used(self._path)
            yield descriptor
        finally:
            os.close(descriptor)

    def _is_current(self, descriptor: int) -> bool:
        try:
            return os.path.samestat(os.fstat(descriptor), os.stat(self._values))
        except FileNotFoundError:
            return False

    def _is_incomplete(self) -> bool:
        try:
            before = os.stat(self._path)
            missing = not {layout.VALUES, layout.INDEX} <= set(os.listdir(self._path))
            return missing and os.path.samestat(before, os.stat(self._path))
        except OSError:
            return False

    @contextlib.contextmanager
    def _tolerating(self, pause: Backoff) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        except FileNotFoundError:
            if self._is_incomplete():  # Otherwise the source was cleared during the call.
                self._start_afresh("a file is missing", pause, started)
        except Damaged as error:
            self._start_afresh(f"its index: {error}", pause, started)
        except Exception as error:
            pass_on_interruption(error)
            pause.failed(started)
            is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            # SQLite reports a file that may not grow as an I/O error.
            if is_full or "is full" in str(error) or ("disk I/O error" in str(error) and self._is_at_size_limit()):
                self._warn_full(_NO_ROOM)
            else:
                self._warn_once(
                    "disk-unusable",
                    f"The cache in {self._directory} cannot be {'read' if pause is self._reading else 'written'} "
                    f"({error}). Samples are loaded from their source until it can.",
                )
        else:
            pause.succeeded()

    def _start_afresh(self, reason: str, pause: Backoff, started: float) -> None:
        try:
            layout.remove_source(self._directory, self._identity)
        except OSError:
            pause.failed(started)
        self._warn_damaged(reason)

    def _warn_damaged(self, reason: str) -> None:
        self._warn_once(
            "disk-damaged",
            f"The cache of {self._label} in {self._directory} is damaged ({reason}). The affected samples are "
            "loaded and stored again. If this recurs without a crash or a power cut, check the disk.",
        )

    def _is_at_size_limit(self) -> bool:
        largest = 0
        for name in layout.VALUES, layout.INDEX:
            with contextlib.suppress(OSError):
                largest = max(largest, os.path.getsize(os.path.join(self._path, name)))
        return largest + _INDEX_GROWTH > ulimits.largest_file()

    def _warn_full(self, reason: str) -> None:
        remedy = f"Set a larger disk=, free some space, or run `epochless clear {shlex.quote(self._directory)}`."
        if reason == _NO_ROOM and self._is_at_size_limit():
            reason, remedy = ulimits.cause_of(errno.EFBIG), "Raise that limit."
        self._warn_once(
            "disk-full",
            f"The cache in {self._directory} is full: {reason}. It serves what it holds and admits no more. {remedy}",
        )


def _ask_for(descriptor: int, rows: list[Row]) -> None:
    """All at once, since a disk is several times as fast with many requests as with one."""
    with contextlib.suppress(OSError, TypeError, OverflowError, AttributeError):  # a damaged row, or not Linux
        for _, start, size, _ in rows:
            if size >= _WORTH_ASKING:
                os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_WILLNEED)


def _groups(items: list[Item]) -> Iterator[list[Item]]:
    """Runs of items that one system call can append."""
    group: list[Item] = []
    size = 0
    for item in items:
        if len(group) == _BUFFERS_PER_WRITE or size + len(item[1]) > LARGEST_VALUE:
            yield group
            group, size = [], 0
        group.append(item)
        size += len(item[1])
    yield group
