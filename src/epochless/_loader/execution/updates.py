"""Packing edits for running workers."""

from epochless._system.signals import ignoring_failure
from epochless._transfer.payload import PayloadSpans, SharedPayload
from epochless._transfer.pickler import can_ship
from epochless._watch import patch
from epochless._watch.compare import Changes
from epochless._watch.hooks import HANDLE
from epochless._watch.paths import Path
from epochless._watch.snapshot import Snapshot
from epochless._watch.variables import Anchor

_MOST_NAMED = 3


def pack(changes: Changes, earlier: Snapshot, now: Snapshot, forked: bool) -> tuple[SharedPayload, PayloadSpans] | None:
    """None if only new workers can have these changes. Raises OSError if they do not fit in shared memory."""
    shipped = None
    if not changes.needs_new_workers:
        with ignoring_failure():
            shipped = patch.make(changes, earlier.graph, now.graph, forked)
    if shipped is None:
        return None
    payload = SharedPayload()
    spans = payload.add(*shipped)
    payload.seal()
    return payload, spans


def edited_names(changes: Changes) -> list[str]:
    """For a message to the user."""
    return [path.attribute().shown() for path in changes.paths() if path.step != HANDLE][:_MOST_NAMED]


def unsendable_variables(changes: Changes) -> list[Path]:
    """Those that even a new worker gets only through a fork."""
    variables = (variable for variable in changes.variables if variable.kind in (Anchor.GLOBALS, Anchor.CLASS))
    return [variable.path for variable in variables if not can_ship(variable.value, at_start=True)]
