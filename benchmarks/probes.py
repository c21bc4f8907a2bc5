"""Memory as the kernel counts it, so that no figure rests on the library's own counters. All sizes are bytes."""

import contextlib
import os
from pathlib import Path

import psutil

MIB = 2**20


def family():
    """This process and its descendants."""
    return [os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))]


def memfd_bytes():
    """What is allocated in the family's memfd files that are named after epochless, each file counted once."""
    sizes = {}
    for pid in family():
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(link).startswith("/memfd:epochless"):
                    status = link.stat()
                    sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def summed_pss():
    """Includes the server that this process was forked from, or each new worker would take over part of its share."""
    return sum(_field(f"/proc/{pid}/smaps_rollup", "Pss:") for pid in [os.getppid(), *family()])


def machine_shmem():
    """Shared memory of the whole machine: other programs move it too."""
    return _field("/proc/meminfo", "Shmem:")


def private_bytes():
    """Pages that this process wrote to in its private mappings, which includes what it copied after a fork."""
    total, private = 0, False
    with open("/proc/self/smaps") as file:
        for line in file:
            name, value = line.split()[:2]
            if not name.endswith(":"):
                private = value.endswith("p")
            elif private and name == "Private_Dirty:":
                total += int(value) * 1024
    return total


def _field(path, name):
    with open(path) as file:
        return next(int(line.split()[1]) for line in file if line.startswith(name)) * 1024
