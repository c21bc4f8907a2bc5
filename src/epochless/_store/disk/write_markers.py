"""Telling that a writer was killed: each write holds a locked file, which only a death leaves behind unlocked.

A mark gets its one byte once it is locked, so an empty one proves nothing. Marks only serve a warning, and a
file system that cannot make or lock them goes without.
"""

import contextlib
import fcntl
import os
import re
import secrets
from collections.abc import Iterator

NAME = re.compile(r"[0-9a-f]{16}\.writing")


@contextlib.contextmanager
def writing(folder: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            parent = os.open(folder, os.O_RDONLY)  # the folder may be renamed meanwhile
            stack.callback(os.close, parent)
            name = f"{secrets.token_hex(8)}.writing"
            mark = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
            stack.callback(os.close, mark)
            stack.callback(_remove, name, parent)
            fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.ftruncate(mark, 1)
        yield


def take_abandoned(folder: str) -> bool:
    """Remove the marks of dead writers. Of all who ask, one gets True for each."""
    found = False
    with contextlib.suppress(OSError):
        for name in filter(NAME.fullmatch, os.listdir(folder)):
            with contextlib.suppress(OSError), open(os.path.join(folder, name), "rb") as mark:
                fcntl.flock(mark, fcntl.LOCK_SH | fcntl.LOCK_NB)
                os.unlink(mark.name)
                found |= os.fstat(mark.fileno()).st_size > 0
    return found


def _remove(name: str, parent: int) -> None:
    with contextlib.suppress(OSError):
        os.unlink(name, dir_fd=parent)
