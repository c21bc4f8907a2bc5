"""Running a sampler or a dataset on random states of its own, and leaving the program's as they were.

With one thread, the global generators are saved, used and put back. That would mix two threads' draws, so beside a
thread that may draw, this thread gets stand-ins. Only a generator that cannot be stood in for is *borrowed*: it
takes over its stand-in's state until the block ends. If another thread ran meanwhile, that earns a warning.
"""

import contextlib
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from epochless import _rng as rng
from epochless._loader import diagnostics
from epochless._loader.randomness import threads
from epochless._loader.randomness.interception import OtherDraws, TorchDraws
from epochless._warnings import warn

_NAMES = {id(torch.default_generator): "torch", id(random): "random", id(np.random): "numpy.random"}


class Isolation:
    """For one sampler or one dataset."""

    def __init__(self, user: Any, is_sampler: bool, is_torchs: bool = False) -> None:
        """`is_torchs`: it is known to draw only from torch's generator, and through torch's functions."""
        self._user, self._is_sampler, self._is_torchs = type(user).__name__, is_sampler, is_torchs
        self._stand_ins: dict[int, Any] = {}
        self._borrowed: list[tuple[Any, Any, Any]] = []  # each generator, the program's state, and ours at that time
        self._other_draws = OtherDraws(self._borrow)
        self._draws_unseen = self._warned = False

    def notice_edits(self) -> None:
        self._other_draws = OtherDraws(self._borrow)

    def apart(self) -> contextlib.AbstractContextManager[None]:
        """In the block, the global generators are this thread's to use. It must seed or restore them first."""
        generators = [torch.default_generator] if self._is_torchs else [*rng.GLOBAL]
        generators += rng.of_cuda()
        if not rng.thread.stand_ins:  # or this loader is read by another's dataset, which has seen to it
            if self._is_torchs and threading.active_count() > 1:
                return self._beside([], generators)
            if rivals := threads.rivals():
                return self._beside(rivals, generators)
        return rng.preserved(generators)

    @contextlib.contextmanager
    def _beside(self, rivals: list[threading.Thread], generators: list[Any]) -> Iterator[None]:
        for generator in generators:
            if id(generator) not in self._stand_ins:
                self._stand_ins[id(generator)] = _one_like(generator)
        before = list(map(threads.progress, rivals))
        # Those that compiled code can draw from without our seeing it.
        watched = [] if self._is_torchs else [torch.default_generator, np.random]
        marks, profiles = rng.mark(watched), not self._is_torchs and sys.getprofile() is None
        try:
            rng.thread.stand_ins = {id(generator): self._stand_ins[id(generator)] for generator in generators}
            for generator in generators if self._draws_unseen or not (profiles or self._is_torchs) else ():
                self._borrow(generator)
            with TorchDraws(self._borrow):
                if profiles:
                    sys.setprofile(self._other_draws)
                try:
                    yield
                finally:
                    if profiles:
                        sys.setprofile(None)
        finally:
            rng.thread.stand_ins = {}
            used = self._give_back()
        ran = [thread for thread, old in zip(rivals, before, strict=True) if threads.progress(thread) != old]
        if ran and used:
            names = [_NAMES.get(id(generator), "torch.cuda") for generator in used]
            self._warn(diagnostics.shares_generators(self._user, self._is_sampler, names, ran[0].name))
        elif not ran and rng.mark(watched) != marks and before == list(map(threads.progress, rivals)):
            self._draws_unseen = True
            self._warn(diagnostics.drew_unseen(self._user, self._is_sampler))

    def _borrow(self, generator: Any) -> None:
        if (stand_in := rng.thread.stand_ins.pop(id(generator), None)) is not None:
            programs, ours = rng.mark([generator, stand_in])
            self._borrowed.append((generator, programs, ours))
            rng.rewind([generator], [ours])

    def _give_back(self) -> list[Any]:
        """Returns those that have moved."""
        used = []
        while self._borrowed:
            generator, programs, ours = self._borrowed[-1]
            if rng.mark([generator]) != [ours]:
                used.append(generator)
            rng.rewind([generator], [programs])
            self._borrowed.pop()
        return used

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warn(message)


def _one_like(generator: Any) -> Any:
    if generator is np.random:
        return np.random.RandomState(type(np.random.get_bit_generator())())
    return random.Random() if generator is random else torch.Generator(generator.device)
