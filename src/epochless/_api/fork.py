"""All that epochless does around a fork, in the order in which it happens."""

import os
from collections.abc import Callable

from epochless._cache import torch_hooks
from epochless._calls import serving
from epochless._fast import loading
from epochless._loader.execution import pool, worker
from epochless._loader.ipc import slots
from epochless._store.disk import index
from epochless._store.remote import tier as remote
from epochless._store.shm import discovery, election, fd_server, segment
from epochless._system.warnings import forward_warnings
from epochless._watch import tracker

Hook = Callable[[], object]

BEFORE: tuple[Hook, ...] = (
    torch_hooks.before_fork,  # first, since a scan may use anything below
    slots.count_fork,
    worker.before_fork,
    index.before_fork,  # last: it closes SQLite's connections, and keeps others from opening one
)
IN_PARENT: tuple[Hook, ...] = index.after_fork_in_parent, slots.count_fork, worker.after_fork_in_parent
IN_CHILD: tuple[Hook, ...] = (
    # First new locks, for those that another thread held and will never release here,
    discovery.after_fork,
    fd_server.after_fork,
    segment.after_fork,
    index.after_fork,
    remote.after_fork,
    tracker.after_fork,
    torch_hooks.after_fork,
    loading.after_fork,
    serving.after_fork,
    # and then what belongs to the parent alone is let go, which takes those locks.
    election.after_fork,
    pool.after_fork,
    worker.after_fork,
    lambda: forward_warnings(None),
)


def register() -> None:
    """Each on its own, so that one that fails does not skip the others."""
    for hook in reversed(BEFORE):  # Python runs these from the last registered to the first
        os.register_at_fork(before=hook)
    for hook in IN_PARENT:
        os.register_at_fork(after_in_parent=hook)
    for hook in IN_CHILD:
        os.register_at_fork(after_in_child=hook)
