"""`epochless doctor`: what matters about this machine, with advice where it is a problem."""

import multiprocessing
import platform
import resource
import shutil
import tempfile
from collections.abc import Iterator
from importlib import metadata

from epochless._store.disk import index
from epochless._store.shm.budget import Budget, memory_limits
from epochless._system import posix as system
from epochless._system import ulimits
from epochless._system.sizes import format_size

_SMALL_SHM = 2**30
_FEW_DESCRIPTORS = 1024
_FEW_PROCESSES = 1024  # threads count too, and torch starts one for each core

Finding = tuple[str, str, str | None]  # subject, fact, advice


def report() -> str:
    findings = [*_software(), *_memory(), *_limits()]
    width = max(len(subject) for subject, _, _ in findings)
    lines = []
    for subject, fact, advice in findings:
        lines.append(f"{subject:{width}}  {fact}")
        if advice:
            lines.append(f"{'':{width}}  -> {advice}")
    return "\n".join(lines)


def _software() -> Iterator[Finding]:
    untested = "Only Linux is tested." if platform.system() != "Linux" else None
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}", untested
    for package in "epochless", "torch", "numpy":
        version = metadata.version(package)
        old = package == "torch" and tuple(map(int, version.split(".")[:2])) < (2, 6)
        yield package, version, "Upgrade to torch 2.6 or later." if old else None
    if not index.AVAILABLE:
        yield "sqlite3", "missing", "directory= needs it. Build Python with SQLite's headers installed."
    method = multiprocessing.get_start_method()
    slow = "Each new worker imports your program again: use persistent_workers=True or steps()."
    yield "start method", method, None if method == "fork" else slow


def _memory() -> Iterator[Finding]:
    machine, *containers = memory_limits()
    for subject, memory in ("memory", machine), *(("container limit", limit) for limit in containers):
        room = memory.available - memory.total // 4
        fact = f"{format_size(memory.total)}, {format_size(max(0, memory.available))} available"
        tight = "Less than a quarter is available, so a cache admits nothing. Free some, or use memory= or directory=."
        yield (
            subject,
            fact + (f"; a cache may take {format_size(room)}" if room > 0 else ""),
            None if room > 0 else tight,
        )
    if not containers:
        yield "container limit", "none", None
    if system.FALLBACK:
        fact = (
            f"temporary files in {tempfile.gettempdir()}; a cache may take {format_size(max(0, Budget(None).room()))}"
        )
        yield "shared memory", fact, "Caches live in temporary files. Point TMPDIR at a fast disk with room."
    else:
        yield "shared memory", "memfd", None


def _limits() -> Iterator[Finding]:
    try:
        size = shutil.disk_usage("/dev/shm").total
    except OSError:
        size = 0
    small = "epochless does not use it, but torch's own DataLoader does. For that one, raise it (docker --shm-size)."
    yield "/dev/shm", format_size(size) if size else "missing", small if size < _SMALL_SHM else None
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    unlimited = files == resource.RLIM_INFINITY
    few = "Each worker takes 6 and each cache 2. With many workers, run `ulimit -n 4096`."
    yield (
        "descriptor limit",
        "none" if unlimited else str(files),
        few if not unlimited and files < _FEW_DESCRIPTORS else None,
    )
    if (limit := ulimits.soft_limit(resource.RLIMIT_FSIZE)) is not None:
        yield "file size limit", format_size(limit), "No cache grows past it, in memory either. Raise `ulimit -f`."
    if (limit := ulimits.soft_limit(resource.RLIMIT_AS)) is not None:
        yield "address space limit", format_size(limit), "A large cache is read more slowly. Raise `ulimit -v`."
    if (limit := ulimits.soft_limit(resource.RLIMIT_NPROC)) is not None and limit < _FEW_PROCESSES:
        yield "process limit", str(limit), "A loader may get fewer workers than it asks for. Raise `ulimit -u`."
