"""The fixed steps at the start of a `Compose`, which are cached as far as they save enough time for their bytes.

A step is fixed only if its exact class is known to be: a subclass, a lambda or anything else may depend on more than
its attributes. Each entry records how many steps it has been through.
"""

import contextlib
import contextvars
import copy
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch

from epochless._calls import observation, serving
from epochless._calls.rewrite import OURS
from epochless._code.authors import is_users, package_of
from epochless._codec.batch.chunked_collate import Deferred
from epochless._fast import by_name, catalogue, pixels, presets
from epochless._fast import pipeline as fast
from epochless._libraries import library_of
from epochless._libraries.library import Compose
from epochless._watch import kinds
from epochless._watch.compare import Verdict, same_value, source_changes
from epochless._watch.digest import Digester
from epochless._watch.paths import Roots
from epochless._watch.readings import Scan
from epochless._watch.snapshot import Snapshot, Viewer
from epochless._watch.traits import traits_of
from epochless._watch.walk import Graph

Call = tuple[int, tuple[Any, ...], dict[str, Any]]  # the steps that are done, and the arguments for the rest

# The key of a library's dataset's entry that has been through some steps. Any other has been through none.
STEPS = "epochless: fixed steps"

_WORTH_A_BYTE = 4e-9  # seconds that steps must save for each byte that they add: over ten times what reading it takes
_LEAST_SAVED = 0.002

_pays: dict[tuple[bytes, ...], bool] = {}  # by the digests of the steps from one that has made a sample larger
_count = contextvars.ContextVar[int | None]("count", default=None)


class Outdated(Exception):
    """An entry has been through steps that the pipeline no longer starts with."""


def is_fixed(step: Any) -> bool:
    library = library_of(type(step))
    return library.is_fixed_class(type(step)) and library.is_fixed_step(step)


def steps_inside(value: Any) -> list[Any] | None:
    """Of a library's container that only applies them in turn."""
    cls = type(value)
    if is_users(cls):
        return None
    if cls is torch.nn.Sequential:
        return list(value)
    if cls.__name__ == "Lambda" and package_of(cls) == "torchvision":
        return [value.lambd]
    if cls.__name__ == "Compose" and isinstance(steps := kinds.attributes(value).get("transforms"), list | tuple):
        return list(steps) if getattr(value, "p", 1) >= 1 else None
    return None


def fixed_start(pipeline: Any) -> list[Any]:
    """Nothing, unless it is a `Compose` that can be resumed after them."""
    pipeline = presets.opened(pipeline)
    compose, steps = library_of(type(pipeline)).compose, steps_inside(pipeline)
    if type(pipeline).__name__ != "Compose" or steps is None or compose is None or not compose.can_be_split(pipeline):
        return []
    count = next((at for at, step in enumerate(steps) if not is_fixed(step)), len(steps))
    return steps[:count]


class FixedSteps:
    """Some steps at the start of one pipeline."""

    def __init__(self, pipeline: Any, name: str, earlier: Sequence[bytes] | None) -> None:
        """With `earlier`, the digests of the steps that entries have been through, only as far as they are the same."""
        self.is_in_a_preset, pipeline = presets.opened(pipeline) is not pipeline, presets.opened(pipeline)
        steps = fixed_start(pipeline)
        digests = [_digest_of(step) for step in steps]
        count = len(steps)
        if earlier is not None:
            count = next(
                (at for at, pair in enumerate(zip(digests, earlier, strict=False)) if pair[0] != pair[1]),
                min(count, len(earlier)),
            )
        self.pipeline, self.name, self.steps, self.digests = pipeline, name, steps[:count], digests[:count]
        self._snapshot = _snapshot_of(self.steps)
        self.latest_count = count  # of the steps that the latest sample went through
        self._compose = cast(Compose, library_of(type(pipeline)).compose)
        self._has_fast_forms = catalogue.is_a_compose(type(pipeline))
        self._equal: list[Any] = self.steps  # a later pipeline's, which were found to be

    def run(self, turn: Any, pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The whole pipeline, on a miss."""
        if not self.starts(pipeline):
            return pipeline(*args, **kwargs)
        call = serving.call(self.head, *args, **kwargs)
        turn.reach(call)
        return serving.call(self.resume, pipeline, call if call[0] else (0, args, kwargs))

    def head(self, /, *args: Any, **kwargs: Any) -> Call:
        observation.note_given((*args, *kwargs.values()))  # a step may read a file
        done, size, is_fast = 0, size_of((args, kwargs)), self._is_fast(args, kwargs)
        count = _count.get()
        for at in range(len(self.steps))[:count] if self._compose.takes(self.pipeline, args, kwargs) else ():
            if is_fast:
                given = copy.copy(args[0]) if isinstance(args[0], Deferred) else args[0]
                further = (fast.begin([self.steps[at]], given),), kwargs
            else:
                further = self._compose.step(self.pipeline, at, args, kwargs)
            if count is None and 0 < size < size_of(further) and (is_fast or not self._pays_from(at, args, kwargs)):
                break
            (args, kwargs), done, size = further, done + 1, size_of(further)
        self.latest_count = done
        return done, (fast.pack(*args),) if is_fast else args, kwargs

    def resume(self, pipeline: Any, call: Call, defer: bool | str = False) -> Any:
        """`defer` may be a name: then only that item of the result goes nowhere but into a default batch."""
        done, args, kwargs = call
        if pipeline is None or (done and not self.starts(pipeline)):
            raise Outdated
        inner = presets.opened(pipeline) if done else pipeline
        if self._is_fast(args, kwargs):
            return fast.run(inner.transforms[done:] if done else [pipeline], pixels.unpack(*args), defer is True)
        if not args and (rest := by_name.rest_of(inner, done, defer == by_name.IMAGE)) is not None:
            return fast.follow(rest, kwargs)
        if not done:
            return serving.call(pipeline, *args, **kwargs)
        return serving.call(self._compose.resume, inner, done, args, kwargs)

    def starts(self, pipeline: Any) -> bool:
        """Whether a pipeline begins with these steps."""
        if type(pipeline := presets.opened(pipeline)) is not type(self.pipeline):
            return False
        steps = list(pipeline.transforms[: len(self.steps)])
        if not kinds.same_objects(steps, self._equal):
            if len(fixed_start(pipeline)) < len(self.steps) or not same_value(steps, self.steps):
                return False
            self._equal = steps
        return True

    def were_edited(self) -> bool:
        return source_changes(_snapshot_of(self.steps), self._snapshot).verdict is not Verdict.SAME

    def _pays_from(self, at: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether a later place is no larger, or saves enough. One sample is tried in each process, on a copy."""
        if (key := tuple(self.digests[at:])) not in _pays:
            size, seconds, given = size_of((args, kwargs)), 0.0, copy.deepcopy((args, kwargs))
            for later in range(at, len(self.steps)):
                started, computed = time.perf_counter(), time.process_time()
                given = self._compose.step(self.pipeline, later, *given)
                seconds += min(time.perf_counter() - started, time.process_time() - computed)
                added = size_of(given) - size
                if pays := added <= size // 100 or seconds >= max(_LEAST_SAVED, added * _WORTH_A_BYTE):
                    break
            _pays[key] = pays
        return _pays[key]

    def _is_fast(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return self._has_fast_forms and len(args) == 1 and not kwargs


@contextlib.contextmanager
def as_far_as(entry: Any) -> Iterator[None]:
    """For a check, which goes through the steps that its entry has been through. Where to stop depends on times."""
    token = _count.set(_count_in(entry))
    try:
        yield
    finally:
        _count.reset(token)


def _count_in(entry: Any) -> int | None:
    if type(entry) is tuple and tuple(map(type, entry)) == (int, tuple, dict):
        return int(entry[0])
    if type(entry) is not dict:
        return None
    inner = (_count_in(item) for name, item in entry.items() if str(name).startswith(OURS))
    return entry.get(STEPS) or next((count for count in inner if count is not None), None)


def _digest_of(step: Any) -> bytes:
    def visible(value: Any, path: Any) -> dict[str, Any]:
        return traits_of(type(value)).visible(kinds.attributes(value))

    return Digester(visible, lenient=True, settled=True).digest(step)


def _snapshot_of(steps: list[Any]) -> Snapshot:
    return Snapshot(Graph(Roots(steps=steps), scan=(scan := Scan()), follows_code=False), scan, Viewer.CACHE)


def size_of(value: Any) -> int:
    """The bytes of the arrays and images in a sample."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return int(value.nbytes) if getattr(value, "layout", torch.strided) is torch.strided else 0
    if isinstance(value, Deferred):
        return math.prod(value.shape) * value.dtype.itemsize
    if isinstance(value, list | tuple | Mapping):
        return sum(map(size_of, value.values() if isinstance(value, Mapping) else value))
    if hasattr(value, "getbands"):
        depth = {"I": 4, "F": 4, "I;16": 2}.get(value.mode, 1)
        return int(value.width * value.height * len(value.getbands()) * depth)
    return 0
