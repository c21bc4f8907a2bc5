"""The one line of `stats()` that says what to do next."""

import importlib.util
import math
from dataclasses import dataclass

from torch.utils.data import Subset

from epochless._codec.batch import in_memory
from epochless._loader.cached import access_to
from epochless._loader.config import LoaderConfig
from epochless._loader.speed.account import Account
from epochless._loader.speed.auto import Auto
from epochless._loader.speed.worker_count import HARDLY, most_useful
from epochless._loader.stats import duration
from epochless._system.cores import usable_cores

_CHEAP = 0.001  # seconds a batch
_STANDS_OUT = 3  # times as long as a whole batch of the others


@dataclass(frozen=True)
class Setup:
    """What the advice depends on, beside the times."""

    workers: int
    cores: int
    keeps_workers: bool = False
    stream: bool = False
    threads: int | None = None  # of the cache, if the loader reads that directly
    in_memory: bool = False
    is_automatic: bool = False  # the number of workers
    is_plain: bool = False  # its cache saves nothing
    is_by_file: bool = False  # or only decoding
    is_cached: bool = False

    @classmethod
    def of(cls, config: LoaderConfig, workers: int, by_steps: bool) -> "Setup":
        dataset = config.dataset
        while type(dataset) is Subset:
            dataset = dataset.dataset
        threads = None if (cache := access_to(dataset)) is None else cache.threads
        kinds: tuple[bool, ...] = (
            type(dataset) in in_memory.KINDS,
            type(config.workers) is Auto,
            bool(cache and cache.saves_nothing()),
            bool(cache and cache.saves_only_decoding()),
        )
        kinds += (hasattr(type(dataset), "_epochless_parts_"),)
        return cls(workers, usable_cores(), config.persistent or by_steps, config.stream, threads, *kinds)


def advise(epoch: Account, setup: Setup) -> str:
    if not epoch.batches:
        return ""
    if epoch.wait_share < HARDLY:
        return (
            f"The loop hardly waits for data: no change to the loader can save more than {epoch.wait_share:.0%}. "
            "Look at the training step."
        )
    found = _on_starting(epoch, setup) or _on_slow_samples(epoch, setup) or _on_cheap_batches(epoch, setup)
    return found or _on_the_costliest_stage(epoch, setup)


def _on_starting(epoch: Account, setup: Setup) -> str | None:
    set_up = max((seconds for seconds, _, is_first in _outliers(epoch) if is_first), default=0.0)
    if epoch.starting + set_up < epoch.waited / 2:
        return None
    what = "the sampler and the workers" if setup.workers else "the epoch"
    found = f"Most of the waiting ({duration(epoch.starting + set_up)}) is for {what} to start."
    if setup.workers and not setup.keeps_workers:
        return f"{found} Pass persistent_workers=True, so that workers are set up only once."
    return f"{found} If later epochs show it too, name large attributes that you never edit in unwatched=."


def _on_slow_samples(epoch: Account, setup: Setup) -> str | None:
    slow = [(seconds, index) for seconds, index, _ in _outliers(epoch)]
    slow = [(seconds, index) for seconds, index in slow if seconds > slow[0][0] / 4]
    if sum(seconds for seconds, _ in slow) < epoch.waited / 2:
        return None
    (seconds, index), others = slow[0], ", ".join(str(index) for _, index in slow[1:])
    once = "" if epoch.cache or setup.is_cached else ", or load it only once with cached(dataset)"
    return (
        f"Sample {index} takes {duration(seconds)}, and the loop waits for it{f' (and for {others})' * bool(others)}. "
        f"Mend it or leave it out{once}."
    )


def _on_cheap_batches(epoch: Account, setup: Setup) -> str | None:
    """No stage is to blame if they take next to nothing, or far less than the loop waits."""
    found = f"Making all the batches takes only {duration(epoch.making)}."
    if (epoch.waited - epoch.starting - epoch.making) / epoch.batches > max(_CHEAP, 2 * epoch.making / epoch.batches):
        return f"{found} The rest of the waiting is for your sampler, or for a core on a busy machine."
    if setup.in_memory or epoch.making / epoch.batches < _CHEAP:
        fewer = ", or num_workers=0" * bool(setup.workers and not setup.is_automatic)
        return f"{found} What is left is the cost of each step: use larger batches{fewer}."
    return None


def _outliers(epoch: Account) -> list[tuple[float, int | str, bool]]:
    """The slowest samples that stand out from the rest."""
    for count in range(min(len(epoch.slowest), epoch.batches - 1), 0, -1):
        slow = epoch.slowest[:count]
        usual = (epoch.making - sum(seconds for seconds, _, _ in slow)) / epoch.batches
        if slow[-1][0] > _STANDS_OUT * usual and count <= max(1, epoch.batches // 4):
            return slow
    return []


def _on_the_costliest_stage(epoch: Account, setup: Setup) -> str:
    stages = epoch.loading, epoch.cache, epoch.transforms, epoch.collating, epoch.transport
    most = max(stages)
    share, more = f"{most / (epoch.making or 1):.0%} of the work", _more_workers(epoch, setup)
    if most == epoch.loading:
        return _on_loading(epoch, setup, share, more)
    if most == epoch.transforms:
        fast = "" if importlib.util.find_spec("numba") else ", or install epochless[fast] for torchvision's"
        busy = f"The cores are all in use: move the costliest to the GPU or before the first random one{fast}."
        return f"Transforms are {share}. {more or busy}"
    if most == epoch.collating:
        return f"Collating is {share}. {more or 'Return a few arrays from each sample, not many small values.'}"
    if most == epoch.transport:
        return f"Sending batches is {share}. Return arrays or tensors, not lists of objects, and images as uint8."
    smaller = "Cache smaller samples, such as uint8 images at the size that you train on."
    return f"Reading the cache is {share}. {more or smaller}"


def _on_loading(epoch: Account, setup: Setup, share: str, more: str | None) -> str:
    sleeps = epoch.computing_share < 0.5
    found = f"Loading is {share}" + (", and mostly waits for storage." if sleeps else ".")
    if setup.stream:
        if setup.is_cached:
            return f"{found} {more or 'If that is not decoding, put @memoize on the function that makes one item.'}"
        return f"{found} {more or 'Use cached(dataset), or put @memoize on the function that makes one item.'}"
    if setup.is_plain:
        return f"{found} The cache saves none of it, and dataset.explain() says why. {more or ''}".rstrip()
    if sleeps and setup.threads is None and epoch.cache:
        return (
            f"{found} Put cached(..., threads=32) around the whole dataset: inside another it gets one index at a time."
        )
    if sleeps and (setup.threads or 0) <= 1:
        return f"{found} Use cached(dataset, threads=32), which loads many samples at once."
    if setup.is_by_file:
        return (
            f"{found} That includes its transforms: the cache saves only decoding, once per file. {more or ''}".rstrip()
        )
    if not epoch.cache:
        return f"{found} Use cached(dataset), so that later epochs repeat only the random transforms."
    return (
        f"{found} That ends once the cache is filled, and directory= keeps it for the next run. "
        "If it goes on, dataset.explain() says why."
    )


def _more_workers(epoch: Account, setup: Setup) -> str | None:
    """As many as would keep up with the loop, if there are cores for them."""
    step = epoch.seconds - epoch.waited
    enough = math.ceil(epoch.making / step) if step > 0 else epoch.batches
    count = min(max(enough, setup.workers + 1), most_useful(epoch, setup.cores), epoch.batches)
    if count <= setup.workers:
        return None
    if setup.is_automatic and not setup.stream:
        return 'num_workers="auto" adds workers where that saves a tenth of the time or more.'
    split = ", and let each worker read its own part of the stream" * setup.stream
    return f"Pass num_workers={count}{split}."
