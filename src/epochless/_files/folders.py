"""Asking the kernel whether anything in some folders has been written to, in place of asking about each file."""

import contextlib
import ctypes
import os
import stat
import weakref

from epochless._files.stamps import file_system_of

_LOCAL = "ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "tmpfs", "overlay"  # no other machine writes to these
_WRITES = 0x2 | 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200  # inotify's modify, attrib, close after writing, and entries
_MOST = 2048  # folders; the user's other programs share one limit with us

_libc = ctypes.CDLL(None)


class WatchedFolders:
    """Its methods raise OSError where the system would not report every write."""

    def __init__(self) -> None:
        self._fd = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if hasattr(_libc, "inotify_init1") else -1
        if self._fd < 0:
            raise OSError("no inotify")
        weakref.finalize(self, os.close, self._fd)
        self._inodes: dict[str, tuple[int, int]] = {}
        self._real: set[str] = set()

    def __len__(self) -> int:
        return len(self._inodes)

    def add(self, path: str) -> None:
        """The folder of this file, which need not exist."""
        if (folder := os.path.dirname(path) or ".") not in self._inodes:
            status = os.stat(folder)
            is_allowed = len(self._inodes) < _MOST and file_system_of(status.st_dev) in _LOCAL
            if not is_allowed or _libc.inotify_add_watch(self._fd, os.fsencode(folder), _WRITES) < 0:
                raise OSError(f"{folder} cannot be watched")
            self._inodes[folder] = status.st_dev, status.st_ino
            self._real.add(os.path.realpath(folder))
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_nlink > 1):
                raise OSError(f"{path} can be written to under another name")

    def are_quiet(self) -> bool:
        """Since they were added. Once it has said no, make a new one."""
        with contextlib.suppress(BlockingIOError):
            return not os.read(self._fd, 4096)
        with contextlib.suppress(OSError):  # a folder has gone, or its path leads elsewhere now
            found = ((status.st_dev, status.st_ino) for status in map(os.stat, self._inodes))
            return list(found) == list(self._inodes.values()) and self._real.isdisjoint(_mapped_for_writing())
        return False


def _mapped_for_writing() -> set[str]:
    """The folders of such files in this process. A write through a mapping is reported only when that is closed."""
    found = set()
    for name in os.listdir("/proc/self/fd"):  # Python keeps a descriptor for each of its mappings
        with contextlib.suppress(OSError):
            if os.lstat(link := f"/proc/self/fd/{name}").st_mode & 0o600 == 0o600:
                found.add(os.path.dirname(os.readlink(link)))
    return found
