"""The limits that `ulimit` sets on a process: how much they leave, and how to name the one that was met."""

import errno
import os
import resource
import tempfile
import threading

import psutil

from epochless._system.sizes import format_size

_MAPPED_SHARE = 0.25  # of the address space that is left; the rest is the program's


def soft_limit(kind: int) -> int | None:
    limit, _ = resource.getrlimit(kind)
    return None if limit == resource.RLIM_INFINITY else limit


def largest_file() -> int:
    """It holds for nameless files in memory too."""
    limit = soft_limit(resource.RLIMIT_FSIZE)
    return 2**63 if limit is None else limit


def largest_mapping() -> int:
    """What one mapping of ours may take, so that the program does not run out of addresses because of it."""
    limit = soft_limit(resource.RLIMIT_AS)
    return 2**63 if limit is None else int((limit - psutil.Process().memory_info().vms) * _MAPPED_SHARE)


def can_start_threads(count: int) -> bool:
    """Threads count against the same limits as processes."""
    done, threads = threading.Event(), []
    try:
        for _ in range(count):
            thread = threading.Thread(target=done.wait)
            thread.start()
            threads.append(thread)
    except RuntimeError:
        return False
    finally:
        done.set()
        for thread in threads:
            thread.join()
    return True


def cause_of(code: int | None) -> str:
    """What an error number means, when it comes from making, growing or mapping a nameless file, or from a fork."""
    if code == errno.EFBIG and (limit := soft_limit(resource.RLIMIT_FSIZE)) is not None:
        return f"the file size limit, ulimit -f, is {format_size(limit)}"
    if code == errno.ENOMEM and (limit := soft_limit(resource.RLIMIT_AS)) is not None:
        return f"the address space limit, ulimit -v, is {format_size(limit)}"
    if code == errno.EMFILE:
        return f"the limit on open files, ulimit -n, is {soft_limit(resource.RLIMIT_NOFILE)}"
    if code == errno.EAGAIN:
        limit = soft_limit(resource.RLIMIT_NPROC)
        own = "" if limit is None else f"ulimit -u, which is {limit}, or "
        return f"the limit on processes and threads is reached: {own}a container's pids limit"
    if code in (errno.ENOSPC, errno.EDQUOT):
        return f"there is no room in {tempfile.gettempdir()}, the folder that TMPDIR names"
    return "an unknown error" if code is None else os.strerror(code)


def cause_of_no_thread() -> str:
    """Python does not tell why a thread could not start. Its stack takes address space too."""
    return cause_of(errno.ENOMEM if largest_mapping() < 2**23 else errno.EAGAIN)
