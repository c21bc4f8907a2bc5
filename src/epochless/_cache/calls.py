"""The origin of a memoized function's values. Its results are kept whatever it draws, so only files are followed."""

import contextlib
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from epochless import _codec as codec
from epochless._cache.function_tracker import FunctionTracker
from epochless._cache.origin import Loaded, Origin
from epochless._cache.tiered import TieredCache
from epochless._calls import hook, observation, serving
from epochless._codec import images
from epochless._files.kept import KeptFiles
from epochless._plan.reasons import Reason, Refusal
from epochless._store.shm.cache_store import Key
from epochless._system.posix import Buffer
from epochless._system.signals import ignoring_failure, pass_on_interruption
from epochless._verify import equality
from epochless._verify.observer import Observer
from epochless._watch import tracker


class Observers:
    """One for a function. A method's objects keep their own files, and are observed one at a time."""

    def __init__(self, hashes: bool) -> None:
        self._hashes, self._latest = hashes, dict[int, Observer]()
        self._kept: dict[int, KeptFiles] = {}

    def of(self, source: Any, tiered: TieredCache) -> Observer:
        owner = source.__self__ if isinstance(source, types.MethodType) else source
        with tracker.lock:
            if (key := id(owner)) not in self._kept:
                self._kept[key] = KeptFiles(self._hashes)
                with contextlib.suppress(TypeError):  # then it stays, and more files count than need to
                    weakref.finalize(owner, self._kept.pop, key, None).atexit = False
            observer = self._latest.get(key) or Observer(
                source, None, self._kept[key], None, tiered.label, tiered.warn_once
            )
            self._latest = {key: observer}
            return observer

    def renew(self) -> None:
        with tracker.lock:
            for kept in list(self._kept.values()):
                kept.renew()


class Call(Origin):
    """For one call."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        observer: Callable[[], Observer],
        watched: FunctionTracker,
    ) -> None:
        self._function, self._args, self._kwargs, self._observer, self._watched = (
            function,
            args,
            kwargs,
            observer,
            watched,
        )

    def load(self, key: Key, later: Sequence[Key]) -> Loaded:
        observer = self._observer()
        with self._watched.source.loading(), observer.trial() as trial:
            trial.begin()
            observation.note_given((*self._args, *self._kwargs.values()))
            token = serving.scope.set(None)  # its files would be held twice
            try:
                value = hook.call(self._function, *self._args, **self._kwargs)
            finally:
                serving.scope.reset(token)
        loaded = Loaded(value, refusal=trial.refusal, files=trial.files)
        if not all(map(images.can_be_loaded, images.unloaded_in(value))):
            loaded.refusal = Refusal(Reason.FAILED)
        try:
            loaded.data = None if loaded.refusal else codec.encode(value)
        except Exception as error:
            pass_on_interruption(error)
            loaded.refusal = Refusal(Reason.UNSTORABLE)
            observer.warn_once(
                "unstorable",
                f"A {type(value).__name__} from {observer.label} cannot be stored and is served uncached: {error}",
            )
        return loaded

    def check(self, key: Key, later: Sequence[Key], entry: Buffer) -> Loaded | None:
        return self.load(key, later)

    def difference(self, key: Key, entry: Buffer, fresh: bytes) -> str | None:
        with ignoring_failure():
            if equality.are_equal(codec.decode(entry), codec.decode(fresh)):
                return None
        return "a result is not what it was"
