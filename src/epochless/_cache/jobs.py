"""The name under which the ranks of one job share their caches, with no `name=`."""

import contextlib
import os
import re
import secrets
from typing import Any

import torch
import xxhash

from epochless._system.signals import ignoring_failure
from epochless._system.torch_compat import default_store
from epochless._watch.paths import Roots
from epochless._watch.walk import Graph

_TELLS_RANKS_APART = re.compile(
    r"(^|_)(rank|process_index|procid)$|^(environ|getenv|getpid|current_device)$", re.IGNORECASE
)
_REACHES_LOADING = {"dataset", "environ", "putenv", "chdir", "setattr"}

_agreed: list[str | None] = []  # which outlasts the process group


def leave() -> None:
    """For a process that is forked from a rank, and is none itself."""
    _agreed[:] = [None]


def name_of_the_job() -> str | None:
    """None outside one. Ask again later: Lightning's first rank makes its datasets before it knows of any other."""
    if _agreed:
        return _agreed[0]
    variables = os.environ
    if variables.get("TORCHELASTIC_RUN_ID") and variables.get("LOCAL_WORLD_SIZE", "1") != "1":
        # Two jobs that run at once cannot both have this port.
        parts = [variables.get(name) for name in ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")]
        with contextlib.suppress(OSError):
            parts.append(os.readlink("/proc/self/ns/net"))
        return f"job {xxhash.xxh3_64_hexdigest(repr(parts).encode())}"
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        with ignoring_failure():  # not every kind of store can do this
            _agreed.append(f"job {default_store().compare_set('epochless/job', '', secrets.token_hex(8)).decode()}")
    return _agreed[0] if _agreed else None


def may_ask_for_the_rank(graph: Graph) -> bool:
    """Whether loading may give another sample on another rank, though the datasets are equal."""
    names = (
        graph.code.names
        | graph.code.library_names
        | {str(step) for variable in graph.variables.values() for step in variable.steps}
    )
    return any(map(_TELLS_RANKS_APART.search, names))


def may_edit_the_dataset(worker_init_fn: Any) -> bool:
    """The ranks compare their datasets before it has run."""
    graph = Graph(Roots(worker_init_fn=worker_init_fn))
    code, writes = graph.code, graph.code.writes
    stores = writes.assigned or writes.filled or writes.perhaps_assigned or writes.sets_any
    variables = [each for each in graph.variables.values() if each.holders]
    assigns = any(code.writes_to(each.value) or code.assigns(each.holders[-1], each.steps[-1]) for each in variables)
    return bool(stores or assigns or _REACHES_LOADING & (code.names | code.library_names))
