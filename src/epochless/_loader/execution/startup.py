"""How the dataset reaches a new worker: inherited through a fork, or pickled while the process starts."""

import functools
import os
import re
import types
from dataclasses import dataclass
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from typing import Any, Protocol

from epochless._code import code
from epochless._code.authors import is_users
from epochless._store.shm import segment
from epochless._system import ulimits
from epochless._system.signals import pass_on_interruption
from epochless._system.warnings import warn
from epochless._transfer import payload
from epochless._transfer.payload import PayloadSpans, SharedPayload
from epochless._transfer.pickler import Pickled, WorkerPickler, can_ship
from epochless._watch import assignments, kinds
from epochless._watch.baseline import WorkerBaseline
from epochless._watch.paths import AttributeFilter, Path, Roots
from epochless._watch.snapshot import Snapshot
from epochless._watch.walk import Graph

_OF_CHANCE = re.compile("rand|seed|rng|spawn|generator", re.IGNORECASE)
_DEEPEST_CULPRIT = 16  # steps


class Arrival(Protocol):
    """A `StartupPayload` as a worker receives it."""

    def load(self, keep: AttributeFilter) -> WorkerBaseline: ...


class StartupPayload:
    """One for all the workers that start together, so that they share one copy of its large buffers."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._payload: SharedPayload | None = None
        self._for_all: list[PayloadSpans] | None = None  # unless each worker needs a pickle of its own
        self._segments: list[Any] = []

    def load(self, keep: AttributeFilter) -> WorkerBaseline:
        return WorkerBaseline(self._snapshot, keep)

    def __reduce__(self) -> tuple[Any, ...]:
        """Called by multiprocessing at the one moment when its locks and shared values can be pickled."""
        starting = vars(get_spawning_popen())
        if self._payload is not None and (spans := self._for_all) is not None:
            starting[segment.KEPT_FOR_A_CHILD] = self._segments
            return _Shipped, (reduction.DupFd(self._payload.fd), spans[-1], spans[:-1])
        graph, descriptors = self._snapshot.graph, len(starting.get("_fds", ()))
        try:
            roots = WorkerPickler().ship(graph.roots)
        except Exception as error:
            pass_on_interruption(error)
            raise TypeError(
                f"{_culprit(graph.roots)} cannot be pickled, so it cannot reach a worker that is not forked: {error}. "
                'Create it in the worker (lazily, or in worker_init_fn), or pass multiprocessing_context="fork".'
            ) from error
        pickles = [*assignments.for_new_process(graph), roots]
        try:
            shared = self._payload = self._payload or SharedPayload()
            spans = [shared.add(*shipped) for shipped in pickles]
        except OSError as error:
            warn(
                f"The dataset does not fit in shared memory ({ulimits.cause_of(error.errno)}), so each worker gets a "
                "copy of its own, which takes more time and memory."
            )
            return _Copied, ([(stream, list(map(bytes, buffers))) for stream, buffers in pickles],)
        # Descriptors are passed to one child, and torch may count the references to shared memory as it pickles it.
        is_alike = descriptors == len(starting.get("_fds", ())) and not any(map(_may_be_counted, pickles))
        if is_alike and not any(map(_draws_as_it_is_pickled, {type(node.value) for node in graph.objects})):
            self._for_all, self._segments = spans, starting.get(segment.KEPT_FOR_A_CHILD, [])
        return _Shipped, (reduction.DupFd(shared.fd), spans[-1], spans[:-1])


def _draws_as_it_is_pickled(cls: type) -> bool:
    """As it may, to give each worker a generator of its own."""
    hooks = (getattr(cls, name, None) for name in ("__getstate__", "__reduce__", "__reduce_ex__"))
    own = (hook for hook in hooks if isinstance(hook, types.FunctionType) and is_users(hook))
    return any(_OF_CHANCE.search(name) for hook in own for name in code.names_in(hook))


def _may_be_counted(pickled: Pickled) -> bool:
    return b"torch.multiprocessing.reductions" in pickled[0]


def _culprit(roots: Roots) -> str:
    culprit = ""
    for node in Graph(roots, follows_code=False).objects:  # outermost first
        if len(node.path.names(_DEEPEST_CULPRIT)) == _DEEPEST_CULPRIT:
            break
        for name, value in node.held.items():
            path = str(Path(node.path, name))
            inside = not culprit or path.startswith((culprit + ".", culprit + "["))
            if inside and kinds.kind_of(type(value)) is not kinds.Kind.ATOM and not can_ship(value):
                culprit = path
    return culprit or "The dataset"


@dataclass
class _Shipped:
    """What is left of a `StartupPayload` after pickling."""

    descriptor: Any
    roots: PayloadSpans
    variables: list[PayloadSpans]

    def load(self, keep: AttributeFilter) -> WorkerBaseline:
        fd = self.descriptor.detach()
        try:
            for spans in self.variables:  # first, since unpickling may read them too
                assignments.take_on_start(functools.partial(payload.unpack, fd, spans))
            return WorkerBaseline.take(payload.unpack(fd, self.roots), keep)
        finally:
            os.close(fd)


@dataclass
class _Copied:
    """The same, sent through multiprocessing's pipe: the variables, and last the roots."""

    pickles: list[tuple[bytes, list[bytes]]]

    def load(self, keep: AttributeFilter) -> WorkerBaseline:
        *variables, roots = ((stream, [memoryview(data) for data in buffers]) for stream, buffers in self.pickles)
        self.pickles = []
        for shipped in variables:
            assignments.take_on_start(functools.partial(payload.load, *shipped))
        return WorkerBaseline.take(payload.load(*roots), keep)
