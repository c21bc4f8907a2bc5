"""Reading a few batches again and again, each time from the same random numbers, in a process that is then dropped."""

import collections
import contextlib
import fcntl
import itertools
import multiprocessing
import os
import random
import secrets
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
from torch.utils import data

from epochless import _codec as codec
from epochless._api.dataset import CachedDataset, cached
from epochless._cache import jobs
from epochless._cache.stats import CacheStats
from epochless._check import steps
from epochless._fast import loading
from epochless._loader.dataloader import DataLoader
from epochless._loader.seeding import Seeder
from epochless._run.launch import SETTINGS
from epochless._system import rng
from epochless._system.posix import keep_freed_memory
from epochless._system.signals import ignoring_failure
from epochless._system.stopwatch import usage
from epochless._system.warnings import forward_warnings
from epochless._watch.paths import Roots

_BATCH, _FEWEST = 8, 2
_MEASURABLE, _FIRST_PASS, _TIMED, _LONGEST = 0.05, 1.0, 0.7, 600  # seconds
_COMPARED = 2  # passes: the misses and the hits


@dataclass
class Trial:
    """What came of one."""

    count: int  # of samples in a pass
    collates: bool
    batches: list[bytes] = field(default_factory=list)  # with the generators' states after each pass
    seconds: float = 0.0  # for a sample, in the quickest pass
    computing_share: float = 1.0  # of the first pass
    steps: dict[str, float] = field(default_factory=dict)
    stats: CacheStats | None = None
    explanation: str = ""
    warnings: list[str] = field(default_factory=list)


class _Passes:
    """Over the first samples of one order."""

    def __init__(self, dataset: Any, loader_class: type, trial: Trial) -> None:
        self._dataset, self._class, self._trial = dataset, loader_class, trial
        self._seeder, self._is_a_stream = Seeder(Roots(dataset=dataset)), isinstance(dataset, data.IterableDataset)
        self._loader: Any = None

    def read(self) -> tuple[list[Any], float]:
        """The batches, and the seconds for each sample. Starting a pass is left out, as a long epoch hides it."""
        trial, dataset = self._trial, self._dataset
        size = min(_BATCH, trial.count)
        if self._loader is None:
            order = None if self._is_a_stream else _order_of(dataset, trial.count)
            order = order and order[:size] + order
            self._loader = self._class(dataset, size, sampler=order, collate_fn=None if trial.collates else list)
        self._seeder.seed(0, held=True)
        batches = itertools.islice(self._loader, 1 + -(-trial.count // size))
        found, started = list(itertools.islice(batches, 1)), time.perf_counter()
        for batch in batches:
            found[1:] = [*found[1:], batch] if len(trial.batches) < _COMPARED else []
        return found, (time.perf_counter() - started) / trial.count

    def compare_and_time(self) -> None:
        trial = self._trial
        for _ in range(_COMPARED):
            batches, trial.seconds = self.read()
            trial.batches.append(bytes(codec.encode((batches, rng.states(rng.GLOBAL)))))
        if loading.is_compiling():
            print(
                "epochless is compiling its kernels, once on this machine. That takes half a minute.", file=sys.stderr
            )
            loading.has_kernels(wait=True)
        end = time.perf_counter() + _TIMED
        while (seconds := self.read()[1]) and time.perf_counter() < end:
            trial.seconds = min(trial.seconds, seconds)
        trial.seconds = min(trial.seconds, seconds)


def _order_of(dataset: Any, count: int) -> list[int]:
    length = len(dataset)
    return random.Random(0).sample(range(length), min(length, 4096))[:count] if count <= 4096 else list(range(count))


def survey(dataset: Any, most: int) -> Trial:
    """How many samples there is time for, and whether they make a default batch."""
    is_a_stream = isinstance(dataset, data.IterableDataset)
    source = iter(dataset) if is_a_stream else map(dataset.__getitem__, _order_of(dataset, min(most, len(dataset))))
    samples, started, busy = list(itertools.islice(source, 1)), time.perf_counter(), sum(usage(True))
    for sample in itertools.islice(source, most - 1):
        samples.append(sample)
        if len(samples) >= _FEWEST and time.perf_counter() - started > _FIRST_PASS:
            break
    if not samples:
        raise ValueError("check() needs a sample, and the dataset is empty.")
    trial = Trial(len(samples), False)
    if (seconds := time.perf_counter() - started) > _MEASURABLE:
        trial.computing_share = (sum(usage(True)) - busy) / seconds
    with ignoring_failure():
        data.default_collate(samples)
        trial.collates = True
    return trial


def plainly(dataset: Any, trial: Trial) -> Trial:
    _Passes(dataset, data.DataLoader, trial).compare_and_time()
    return trial


def through_a_cache(dataset: Any, trial: Trial, options: dict[str, Any]) -> Trial:
    """Its `version=` keeps it apart from the decoded files of the program's own caches."""
    forward_warnings(trial.warnings.append)
    passes = _Passes(cache := cached(dataset, version=secrets.token_hex(8), **options), DataLoader, trial)
    passes.compare_and_time()
    with steps.timing() as seconds:
        end = time.perf_counter() + _TIMED
        while time.perf_counter() < end:
            passes.read()
    cls: type[CachedDataset] = type(cache)
    trial.steps, trial.stats, trial.explanation = (
        dict(collections.Counter(seconds)),
        cls.stats(cache),
        cls.explain(cache),
    )
    return trial


def apart(work: Callable[..., Trial], *arguments: Any) -> Trial:
    """In a fork, which ends with all that it has started."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)

    def run() -> None:
        _part_from_the_program()
        torch.set_num_threads(1)
        keep_freed_memory()
        try:
            theirs.send(work(*arguments))
        except Exception as error:
            theirs.send((f"{type(error).__name__}: {error}", traceback.format_exc()))

    (child := context.Process(target=run)).start()
    theirs.close()
    try:
        result = ours.recv() if ours.poll(_LONGEST) else (f"it gave no answer in {_LONGEST} s", "")
    except EOFError:
        result = "its process has died", ""
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # type: ignore[arg-type]
        child.kill(), child.join(), ours.close()  # type: ignore[func-returns-value]
    if not isinstance(result, Trial):
        raise RuntimeError(
            f"check() could not read the dataset in a forked process: {result[0]}\n\n{result[1]}".strip()
        )
    return result


def _part_from_the_program() -> None:
    os.setpgid(0, 0)
    os.environ.pop(SETTINGS, None)  # under `epochless run`, torch's loader is to be torch's
    jobs.leave()
    for file in psutil.Process().open_files():  # a fork shares their positions
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(file.fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            if flags in (os.O_RDONLY, os.O_RDWR) and file.fd > 2:
                os.lseek(own := os.open(file.path, flags), os.lseek(file.fd, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, file.fd)
                os.close(own)
