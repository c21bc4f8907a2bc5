"""Mistakes that torch's loader lets pass in silence. The batches stay torch's, and each is named once."""

import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from epochless._loader.schedule import fingerprint
from epochless._loader.seeding import names_read
from epochless._system import rng
from epochless._system.signals import ignoring_failure
from epochless._system.warnings import warn
from epochless._watch.kinds import Kind
from epochless._watch.walk import Graph

_MOST_SAMPLES = 20_000  # that a worker sums up
_CONVINCING = 8  # samples
_SEEDS = re.compile("seed|set_(random_)?state|setstate", re.IGNORECASE)
_LOOKS = 8  # batches after which generators are looked at

FROZEN_AFTER = 60.0  # seconds


_SHARE_OF = {
    "workers": (
        "if worker := torch.utils.data.get_worker_info():\n"
        "        samples = itertools.islice(samples, worker.id, None, worker.num_workers)"
    ),
    "ranks": (
        "rank, world = torch.distributed.get_rank(), torch.distributed.get_world_size()\n"
        "    samples = itertools.islice(samples, rank, None, world)"
    ),
}


def repeats_the_stream(stream: Any, who: str) -> str:
    return (
        f"Several {who} yield the same samples of {stream.__class__.__name__}, so each comes more than once. "
        "Let __iter__ keep its share of the samples, or better of the files, before any shuffling:\n\n"
        f"    import itertools, torch\n    {_SHARE_OF[who]}"
    )


class Yielded(NamedTuple):
    """What a worker's stream has given in its first pass, in any order."""

    samples: int = 0
    total: int = 0  # of their fingerprints
    last: int | None = None
    changes: int = 0  # from one sample to the next. Shares of a few values, such as sorted labels, may agree by chance

    def after(self, samples: Iterable[Any]) -> "Yielded | None":
        """None once there is no more to be learned."""
        count, total, last, changes = self
        for sample in samples:
            if count >= _MOST_SAMPLES or (found := fingerprint.of_samples([sample], 0)) is None:
                return None
            count, total, last, changes = count + 1, total + found, found, changes + (last not in (None, found))
        return Yielded(count, total, last, changes)


class RepeatedStream:
    """Compares those, after each batch. Workers that shuffle on their own agree only at the end."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, int], int] | None = {}

    def message(self, worker: int, yielded: Yielded, has_ended: bool, stream: Any) -> str | None:
        is_varied = yielded.changes >= max(1, yielded.samples / 2)
        if self._seen is None or not is_varied or not (has_ended or yielded.samples >= _CONVINCING):
            return None
        if self._seen.setdefault(yielded[:2], worker) == worker:
            return None
        self._seen = None
        return repeats_the_stream(stream, "workers")


class RepeatedGenerators:
    """In one worker, without `seed=`. Make it before `worker_init_fn`."""

    def __init__(self, graph: Graph) -> None:
        seeds_them = any(map(_SEEDS.search, _names_in_loading(graph)))
        found = {} if seeds_them else graph.generators()
        self._held = {name: (each, rng.mark([each])) for name, each in found.items() if not rng.is_global(each)}
        self._looks = _LOOKS

    def started(self) -> None:
        """Those that `worker_init_fn` has seeded are in order."""
        self._held = {name: pair for name, pair in self._held.items() if rng.mark(pair[:1]) == pair[1]}

    def after_batch(self) -> None:
        if moved := [name for name, pair in self._held.items() if rng.mark(pair[:1]) != pair[1]]:
            name = re.sub(r"^(dataset\.)+", "dataset.", moved[0])
            warn(
                f"{name} is a random generator that each new worker gets a copy of, so all workers draw the same "
                "numbers from it, and new workers do so again in every epoch. Pass seed=0 to epochless.DataLoader, "
                "which seeds it for each batch."
            )
        self._looks -= 1
        self._held = self._held if self._looks and not moved else {}


def _names_in_loading(graph: Graph) -> set[str]:
    """Without those of `worker_init_fn`, which most often seeds only the global generators."""
    roots = type(graph.roots)(dataset=graph.roots.dataset, collate_fn=graph.roots.collate_fn)
    has_init = graph.roots.worker_init_fn is not None and any(graph.leaves(Kind.GENERATOR))
    return names_read(Graph(roots) if has_init else graph)


class Frozen:
    """Tells a worker that waits at a lock, with no thread at work, from one that computes or waits for input."""

    def __init__(self) -> None:
        self._since: dict[int, tuple[Any, float]] = {}  # by process: what it had done, and when

    def is_frozen(self, pid: int) -> bool:
        done = None
        with ignoring_failure():
            process = psutil.Process(pid)
            waits = [(task / "wchan").read_text() for task in Path(f"/proc/{pid}/task").iterdir()]
            if all("futex" in wait for wait in waits) and not process.children():
                done = sum(process.cpu_times()[:2])
        then, since = self._since.get(pid, (None, 0.0))
        if done is None or then is None or done > then + 0.1:
            self._since[pid] = done, time.monotonic()
            return False
        return time.monotonic() - since >= FROZEN_AFTER


def frozen_after_fork(stack: str) -> str:
    return (
        f"A forked worker has neither computed nor waited for input for {FROZEN_AFTER:.0f} s. Most often it waits for "
        'threads that only its parent has, as those of polars or OpenMP. Pass multiprocessing_context="spawn" to the '
        f'DataLoader, and keep the training under `if __name__ == "__main__":`. {stack}'
    )
