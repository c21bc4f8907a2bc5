"""How the dataset reaches a new worker: inherited through a fork, or pickled while the process starts."""

import os
from dataclasses import dataclass
from multiprocessing import reduction
from typing import Any

from epochless._signals import pass_on_interruption
from epochless._transfer import payload
from epochless._transfer.payload import PayloadSpans, SharedPayload
from epochless._transfer.pickler import WorkerPickler
from epochless._watch import kinds
from epochless._watch.inventory import Inventory
from epochless._watch.walk import Path, Roots


class StartupPayload:
    """One for all the workers that start together, so that they share one copy of its large buffers."""

    def __init__(self, roots: Roots, init_fn: Any) -> None:
        self._contents = roots, init_fn
        self._payload: SharedPayload | None = None

    def load(self) -> tuple[Roots, Any]:
        return self._contents

    def __reduce__(self) -> tuple[Any, ...]:
        """Called by multiprocessing at the one moment when its locks and shared values can be pickled."""
        try:
            shipped = WorkerPickler().ship(self._contents)
        except Exception as error:
            pass_on_interruption(error)
            raise TypeError(
                f"{self._culprit()} cannot be pickled, so it cannot reach a worker that is not forked: {error}. "
                'Create it in the worker (lazily, or in worker_init_fn), or pass multiprocessing_context="fork".'
            ) from error
        self._payload = self._payload or SharedPayload()
        return _Shipped, (reduction.DupFd(self._payload.fd), self._payload.add(*shipped))

    def _culprit(self) -> str:
        roots, init_fn = self._contents
        inventory = Inventory(Roots(**vars(roots), worker_init_fn=init_fn))
        culprit = "The dataset"
        for node in inventory.nodes.values():  # outermost first
            for name, value in node.attributes.items():
                path = Path(node.path, name)
                inside = (
                    culprit == "The dataset"
                    or str(path).startswith(culprit + ".")
                    or str(path).startswith(culprit + "[")
                )
                if inside and kinds.kind_of(type(value)) is not kinds.Kind.ATOM and not _ships(value):
                    culprit = str(path)
        return culprit


def _ships(value: Any) -> bool:
    try:
        WorkerPickler().ship(value)
    except Exception as error:
        pass_on_interruption(error)
        return False
    return True


@dataclass
class _Shipped:
    descriptor: Any
    label: PayloadSpans

    def load(self) -> tuple[Roots, Any]:
        fd = self.descriptor.detach()
        try:
            return payload.unpack(fd, self.label)  # type: ignore[no-any-return]
        finally:
            os.close(fd)
