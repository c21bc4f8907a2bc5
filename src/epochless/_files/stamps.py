"""What a load found at a path, and whether it is still so.

As in git's index, a file whose size, times and inode are the same is not read again. Any other is hashed, and counts as
changed only if its contents differ.
"""

import contextlib
import fnmatch
import functools
import os
import stat
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import xxhash

READ, OPTIONAL, PROBED, LISTED, LOGGED = "read", "optional", "probed", "listed", "logged"

_LARGEST_HASHED = 2**28  # bytes; of a larger file only some blocks are hashed
_BLOCKS, _BLOCK = 32, 4096
_PARTLY = "~"  # starts a hash of such blocks
TOO_RECENT = 50_000_000  # nanoseconds in which a second write may leave a file's times as they are
_MOUNTS = "/proc/self/mountinfo"
_INVENT_INODES = "fuse", "cifs", "smb", "vfat", "exfat"  # anew for each mount


class Stamp(NamedTuple):
    """A path as a load found it. It is stored as a list, so new fields go last."""

    path: str  # of a listing: its folder, and a pattern for the names that count
    size: int
    modified: int  # -1 if that was too recent to rely on
    contents: str | None = None  # a hash, or what a probe found
    changed: int = -1  # the time at which its inode last changed, likewise
    inode: int = 0
    use: str = READ  # OPTIONAL is READ by code that goes on without the file

    @property
    def is_settled(self) -> bool:
        return self.modified >= 0 and self.changed >= 0


@dataclass(eq=False)
class Link:
    """Files that serve many entries, after those that were listed earlier. Each is thus stored once."""

    earlier: "Link | None"
    stamps: list[Stamp]

    def chain(self, known: Container["Link"] = ()) -> list["Link"]:
        """Oldest first, from behind the newest that is known."""
        links, link = [], cast("Link | None", self)
        while link is not None and link not in known:
            links.append(link)
            link = link.earlier
        return links[::-1]


class Files(NamedTuple):
    """Those behind one entry."""

    own: Sequence[Stamp] = ()
    shared: Link | None = None


def absolute(path: str) -> str:
    """Behind a link, `..` leads to the target's parent."""
    return os.path.realpath(path) if f"{os.sep}.." in path else os.path.abspath(path)


def version_of(status: os.stat_result) -> tuple[int, int, int, int]:
    """What tells one file from another at the same path: its size, its two times and its inode."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, _inode(status)


def of_file(path: str) -> Stamp | None:
    """Without its contents. None unless it is an ordinary file."""
    status = _status(path)
    return _stamp(path, status) if status and stat.S_ISREG(status.st_mode) else None


def of_probe(path: str) -> Stamp:
    """Only what is there: a file, a folder or nothing."""
    status = _status(path)
    return Stamp(path, 0, 0, status and ("folder" if stat.S_ISDIR(status.st_mode) else "file"), 0, 0, PROBED)


def of_log(database: str) -> Stamp:
    """Of the write-ahead log of an SQLite database. An empty one, which any reader makes, counts as none."""
    log = of_file(database + "-wal")
    if log is None or not log.size:
        return Stamp(database, 0, 0, None, 0, 0, LOGGED)
    return Stamp(database, log.size, 0, with_contents(log).contents or "", 0, 0, LOGGED)


def of_listing(pattern: str) -> Stamp:
    """It has no contents if the folder is missing."""
    folder, wanted = os.path.split(pattern)
    if (status := _status(folder or ".")) is None:
        return Stamp(pattern, 0, 0, None, 0, 0, LISTED)
    stamp = _stamp(folder or ".", status)
    names = _known_names(stamp) if stamp.is_settled else _names(stamp)
    contents = xxhash.xxh3_128_hexdigest(os.fsencode("/".join(fnmatch.filter(names, wanted))))
    return stamp._replace(path=pattern, contents=contents, use=LISTED)


def some_with_contents(stamps: Iterable[Stamp]) -> Iterator[Stamp]:
    """For files that no load has read whole, and that may be a whole dataset: no more is hashed than of one file."""
    left = _LARGEST_HASHED
    for stamp in stamps:
        fits = stamp.size <= left
        left -= stamp.size * fits
        yield with_contents(stamp, whole=fits)


def settled(stamp: Stamp) -> Stamp:
    """With its contents, if its times are too recent to tell a second write."""
    return stamp if stamp.is_settled else with_contents(stamp)


def with_contents(stamp: Stamp, whole: bool | None = None) -> Stamp:
    """None are recorded if the file has changed since, so that it then counts as changed."""
    if stamp.use in (PROBED, LISTED, LOGGED) or stamp.contents is not None:
        return stamp
    whole = stamp.size <= _LARGEST_HASHED if whole is None else whole
    contents = (_known_hash if stamp.is_settled else _hash)(stamp, whole)
    now = of_file(stamp.path)
    is_same = now is None or (
        (now.size, now.inode) == (stamp.size, stamp.inode)
        and stamp.modified in (-1, now.modified)
        and stamp.changed in (-1, now.changed)
    )
    return stamp._replace(contents=contents if is_same else None)


def refreshed(stamp: Stamp) -> Stamp | None:
    """The stamp as it would be now, or None if a load would find something else. A file that it needs, and that is
    gone, has not changed."""
    if stamp.use in (PROBED, LOGGED):
        return stamp if (of_probe if stamp.use == PROBED else of_log)(stamp.path) == stamp else None
    if stamp.use == LISTED:
        status = _status(os.path.dirname(stamp.path) or ".")
        if status and _is_untouched(stamp, _stamp(stamp.path, status)):
            return stamp
        return listing if (listing := of_listing(stamp.path)).contents == stamp.contents else None
    if (now := of_file(stamp.path)) is None:
        return None if stamp.use == OPTIONAL else stamp
    if _is_untouched(stamp, now):
        return stamp
    has_its_time = now.modified == stamp.modified >= 0
    if now.size != stamp.size or stamp.contents is None:
        return None
    whole = not stamp.contents.startswith(_PARTLY)
    is_same = (whole or has_its_time) and (now := with_contents(now, whole)).contents == stamp.contents
    return now._replace(use=stamp.use) if is_same else None


def _is_untouched(then: Stamp, now: Stamp) -> bool:
    return then.is_settled and then._replace(contents=None, use=now.use) == now


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (OSError, ValueError):
        return None


def _stamp(path: str, status: os.stat_result) -> Stamp:
    now = time.time_ns()
    modified, changed = (each if now - each > TOO_RECENT else -1 for each in (status.st_mtime_ns, status.st_ctime_ns))
    return Stamp(path, status.st_size, modified, None, changed, _inode(status))


def _inode(status: os.stat_result) -> int:
    return status.st_ino if _keeps_inodes(status.st_dev) else 1


@functools.cache
def _keeps_inodes(device: int) -> bool:
    """Or each run would read all the files of a mounted bucket again."""
    return not file_system_of(device).startswith(_INVENT_INODES)


@functools.cache
def file_system_of(device: int) -> str:
    """Its type, or nothing."""
    with contextlib.suppress(OSError), open(_MOUNTS, errors="replace") as mounts:
        for line in mounts:
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].partition(" ")[0]
    return ""


def _hash(stamp: Stamp, whole: bool) -> str | None:
    state = xxhash.xxh3_128()
    try:
        with open(stamp.path, "rb", buffering=0) as file:
            if whole:
                blocks: Iterable[bytes] = iter(functools.partial(file.read, 2**20), b"")
            else:
                starts = {max(0, stamp.size - _BLOCK) * at // (_BLOCKS - 1) for at in range(_BLOCKS)}
                blocks = (os.pread(file.fileno(), _BLOCK, start) for start in sorted(starts))
            for block in blocks:
                state.update(block)
    except OSError:
        return None
    return ("" if whole else _PARTLY) + state.hexdigest()


def _names(folder: Stamp) -> list[str]:
    try:
        return sorted(os.listdir(folder.path))
    except OSError:
        return []


# Many samples may come from one file or folder.
_known_hash = functools.lru_cache(256)(_hash)
_known_names = functools.lru_cache(8)(_names)
