"""The system calls behind shared memory: nameless files, mappings, holes and locks.

Mappings are made through libc, not Python's mmap, which keeps a second descriptor of the file.
Closing that one would drop every POSIX lock that the process holds on the file.
"""

import ctypes
import errno
import fcntl
import functools
import mmap
import os
import tempfile
import time
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Buffer = bytes | bytearray | memoryview

PAGE = mmap.PAGESIZE
PREFIX = "epochless-"
# A copy is up to a quarter faster from the start of a cache line, which is worth padding for from some size on.
LINE, ALIGNED_FROM = 64, 2**14

mappings: dict[int, int] = {}  # the size of each mapping made here, by address

_IOV_MAX = 1024
_PUNCH_HOLE = 0x01 | 0x02  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE
_IS_LINUX = os.uname().sysname == "Linux"
_MAP_NORESERVE = 0x4000 if _IS_LINUX else 0
_MFD_CLOEXEC = 1
_MEMFD_CALLS = {"x86_64": 319, "aarch64": 279, "ppc64le": 360, "s390x": 350}  # for a glibc before 2.27

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def _memfd_create(name: str) -> int:
    """A Python that was built against an old libc, as conda's is, lacks the function whatever the kernel can do."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    if hasattr(_libc, "memfd_create"):
        fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    elif _IS_LINUX and ctypes.sizeof(ctypes.c_void_p) == 8 and (number := _MEMFD_CALLS.get(os.uname().machine)):
        fd = _libc.syscall(ctypes.c_long(number), name.encode(), ctypes.c_long(_MFD_CLOEXEC))
    else:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if fd < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return fd


def _has_memfd_and_proc() -> bool:
    try:
        fd = _memfd_create(PREFIX + "probe")
    except OSError:
        return False
    try:
        os.close(os.open(f"/proc/{os.getpid()}/fd/{fd}", os.O_RDWR))
    except OSError:
        return False
    finally:
        os.close(fd)
    return True


FALLBACK = os.environ.get("EPOCHLESS_FALLBACK", "0") not in ("", "0") or not _has_memfd_and_proc()


def nameless_file(name: str) -> int:
    """A file in no directory, which the kernel frees with its last descriptor or mapping."""
    if FALLBACK:
        with tempfile.TemporaryFile(prefix=PREFIX) as file:
            return os.dup(file.fileno())
    fd = _memfd_create(PREFIX + name)
    os.fchmod(fd, 0o600)
    return fd


def grow(fd: int, size: int, *, claim_from: int | None = None) -> None:
    """Make the file at least `size` long.

    A write through a mapping to a full disk is a SIGBUS, so a temporary file's blocks from `claim_from`
    on are allocated here, where the failure is an OSError.
    """
    if os.fstat(fd).st_size < size:
        os.ftruncate(fd, size)
    if FALLBACK and claim_from is not None and hasattr(os, "posix_fallocate"):
        os.posix_fallocate(fd, claim_from, size - claim_from)


def map_file(fd: int, size: int, *, private: bool = False, offset: int = 0) -> Bytes:
    """Map `size` bytes, which may reach past the file's end. The mapping lives as long as any view of it."""
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE if private else mmap.MAP_SHARED
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)
    if address == ctypes.c_void_p(-1).value:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot map {size} bytes of shared memory: {os.strerror(code)}")
    region = (ctypes.c_ubyte * size).from_address(address)
    mappings[address] = size
    weakref.finalize(region, _unmap, address).atexit = False
    return np.frombuffer(memoryview(region), np.uint8)


def _unmap(address: int) -> None:
    _libc.munmap(address, mappings.pop(address))


def file_id(fd: int) -> tuple[int, int]:
    """The same for every descriptor of one file, in any process."""
    status = os.fstat(fd)
    return status.st_dev, status.st_ino


def punch(fd: int, start: int, end: int) -> bool:
    """Give a range back to the system, after which it reads as zeros. False where that is not supported."""
    if end <= start:
        return True
    if not hasattr(_libc, "fallocate"):
        return False
    while _libc.fallocate(fd, _PUNCH_HOLE, ctypes.c_int64(start), ctypes.c_int64(end - start)):
        if ctypes.get_errno() != errno.EINTR:
            return False
    return True


def write_at(fd: int, parts: Sequence[Buffer], offset: int) -> None:
    """Write all the parts, which are flat bytes, end to end."""
    for first in range(0, len(parts), _IOV_MAX):
        group = parts[first : first + _IOV_MAX]
        written = os.pwritev(fd, group, offset)
        size = sum(map(len, group))
        if written < size:  # one call moves 2 GB at most
            position = 0
            for part in group:
                while written < position + len(part):
                    written += os.pwrite(fd, memoryview(part)[written - position :], offset + written)
                position += len(part)
        offset += size


def read_at(fd: int, size: int, offset: int) -> Buffer:
    if size < 2**30:
        return os.pread(fd, size, offset)
    view, done = memoryview(bytearray(size)), 0
    while done < size and (count := os.preadv(fd, [view[done:]], offset + done)):
        done += count
    return view[:done]


@functools.cache
def keep_freed_memory() -> None:
    """Let glibc reuse one batch's memory for the next, instead of having the kernel clear new pages.

    Its limits adapt to the largest block freed so far, up to 32 MiB. This one is never touched, so it is free.
    """
    bytes(31 << 20)


def lock(fd: int, byte: int, *, shared: bool = False) -> None:
    while True:
        try:
            fcntl.lockf(fd, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, 1, byte)
            return
        except OSError as error:
            # The kernel sees processes, not threads, so it reports cycles that are none.
            if error.errno != errno.EDEADLK:
                raise
            time.sleep(0.0002)


def try_lock(fd: int, byte: int) -> bool:
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    return True


# Called as `lockf(fd, UNLOCK, 1, byte)`. A wrapper written in Python would give Ctrl-C a chance to
# land between a `finally:` and the system call.
lockf = fcntl.lockf
UNLOCK = fcntl.LOCK_UN
