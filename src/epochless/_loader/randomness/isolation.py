"""Running a sampler or a dataset on random states of its own, and leaving the program's as they were.

With one thread, the global generators are saved, used and put back. That would mix two threads' draws, so beside a
thread that may draw, this thread gets stand-ins. Only a generator that cannot be stood in for is *borrowed*: it
takes over its stand-in's state until the block ends. If another thread ran meanwhile, that earns a warning.
"""

import contextlib
import random
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from epochless._loader import diagnostics
from epochless._loader.randomness import threads
from epochless._loader.randomness.interception import OtherDraws, TorchDraws
from epochless._system import rng
from epochless._system.warnings import warn

_PROBATION = 2  # batches
_OPEN_TO_COMPILED_CODE = torch.default_generator, np.random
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
        self._blocks = 0  # that were profiled
        self._must_profile = False
        self.may_have_missed = False  # a draw in the latest block, which should be run again

    def notice_edits(self) -> None:
        self._other_draws, self._blocks = OtherDraws(self._borrow), 0

    def apart(self, can_repeat: bool = False, opaque: bool = False) -> contextlib.AbstractContextManager[None]:
        """In the block, the global generators are this thread's to use. It must seed or restore them first.

        With `can_repeat`, the caller looks at `may_have_missed` afterwards. `opaque` code draws where we cannot see.
        """
        if opaque:
            self._draws_unseen = self._must_profile = True
        self.may_have_missed = False
        generators = [torch.default_generator] if self._is_torchs else [*rng.GLOBAL]
        generators += rng.of_cuda()
        if not rng.thread.stand_ins:  # or this loader is read by another's dataset, which has seen to it
            if self._is_torchs and threading.active_count() > 1:
                return self._standing_in(generators)
            if rivals := threads.rivals():
                trusted = can_repeat and self._blocks >= _PROBATION and not self._must_profile
                return self._unprofiled(rivals, generators) if trusted else self._profiled(rivals, generators)
        return rng.preserved(generators)

    @contextlib.contextmanager
    def _standing_in(self, generators: list[Any], rivals: Sequence[threading.Thread] = ()) -> Iterator[None]:
        for generator in generators:
            if id(generator) not in self._stand_ins:
                self._stand_ins[id(generator)] = _one_like(generator)
        before = list(map(threads.progress, rivals))
        try:
            rng.thread.stand_ins = {id(generator): self._stand_ins[id(generator)] for generator in generators}
            with TorchDraws(self._borrow):
                yield
        finally:
            rng.thread.stand_ins = {}
            used = self._give_back()
        ran = (thread for thread, old in zip(rivals, before, strict=True) if threads.progress(thread) != old)
        if used and (thread := next(ran, None)) is not None:
            names = [_NAMES.get(id(generator), "torch.cuda") for generator in used]
            self._warn(diagnostics.shares_generators(self._user, self._is_sampler, names, thread.name))

    @contextlib.contextmanager
    def _profiled(self, rivals: list[threading.Thread], generators: list[Any]) -> Iterator[None]:
        before, marks = list(map(threads.progress, rivals)), rng.mark(_OPEN_TO_COMPILED_CODE)
        profiles = sys.getprofile() is None and not self._draws_unseen
        with self._standing_in(generators, rivals):
            for generator in () if profiles else generators:
                self._borrow(generator)
            try:
                if profiles:
                    _set_profile(self._other_draws)
                yield
            finally:
                if profiles:
                    _set_profile(None)
        self._blocks += 1
        if rng.mark(_OPEN_TO_COMPILED_CODE) != marks and before == list(map(threads.progress, rivals)):
            self._draws_unseen = self._must_profile = True
            self._warn(diagnostics.drew_unseen(self._user, self._is_sampler))

    @contextlib.contextmanager
    def _unprofiled(self, rivals: list[threading.Thread], generators: list[Any]) -> Iterator[None]:
        """Profiling can triple the time that Python code takes. It is not needed while nobody at all draws from
        `random` or NumPy, or seeds torch."""
        before = rng.mark([random, np.random]), torch.initial_seed()
        with self._standing_in(generators, rivals):
            yield
        if (rng.mark([random, np.random]), torch.initial_seed()) != before:
            self.may_have_missed = self._must_profile = True

    def _borrow(self, generator: Any) -> None:
        if (stand_in := rng.thread.stand_ins.pop(id(generator), None)) is not None:
            self._must_profile = True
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


def _set_profile(hook: Any) -> None:
    """Python 3.11 refuses, once, while another thread is in the audit hook of the same call."""
    while True:
        try:
            return sys.setprofile(hook)
        except RuntimeError as error:
            if "is being installed" not in str(error):
                raise


def _one_like(generator: Any) -> Any:
    if generator is np.random:
        return np.random.RandomState(type(np.random.get_bit_generator())())
    return random.Random() if generator is random else torch.Generator(generator.device)
