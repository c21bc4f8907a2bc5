"""The loader's longer messages."""

import json

from epochless._loader.config import LoaderConfig, length_of
from epochless._loader.execution.executor import WorkerExit
from epochless._watch.paths import Path, name_to_exclude
from epochless._watch.snapshot import why_unreadable
from epochless._watch.walk import Node


def replaced(exit_: WorkerExit, count: int, config: LoaderConfig) -> str:
    return (
        f"{_death(exit_)}. It is being replaced and its batches redone "
        f"({count} of max_restarts={config.max_restarts} in this pass)."
    )


def unreadable(node: Node, restarts: bool) -> str:
    effect = "So new workers are started for every pass and sync()" if restarts else "Workers have their own"
    return (
        f"{node.path.attribute().shown()} {why_unreadable(node)}. {effect}. "
        f'If you never change it, pass unwatched=["{name_to_exclude(node.path)}"] to the DataLoader.'
    )


def slow_scans(seconds: float, duration: float, path: Path) -> str:
    return (
        f"Looking for edits took {seconds:.1f} s of a pass of {duration:.1f} s, most of it in {path.shown()}. If you "
        f'never edit that, pass unwatched=["{name_to_exclude(path)}"] to the DataLoader.'
    )


def wiped(edited: list[str], lost: list[Path]) -> str:
    names = sorted(set(map(name_to_exclude, lost)))
    return (
        f"Editing {', '.join(edited)} made the workers drop what they had stored in "
        f"{', '.join(sorted({path.shown() for path in lost}))}, as new workers would not have it. If that does not "
        f"depend on the edit, pass unwatched={json.dumps(names)} to the DataLoader to keep it. cached(dataset) or "
        "@memoize on the function that loads can also take its place, with one copy for all workers."
    )


def unsendable(paths: list[Path]) -> str:
    return (
        f"{', '.join(path.shown() for path in paths)} has changed and cannot be pickled, so workers that are not "
        'forked keep the value that it has on import. Set it in worker_init_fn, or pass multiprocessing_context="fork".'
    )


def too_many_deaths(exit_: WorkerExit, config: LoaderConfig) -> str:
    return (
        f"{_death(exit_)}, and max_restarts={config.max_restarts} is used up for this pass. If the same samples "
        "kill it each time, load them with num_workers=0 to see why."
    )


def _death(exit_: WorkerExit) -> str:
    doing = ""
    if exit_.loading is not None:
        indices = exit_.loading.indices
        doing = " while reading its stream" if indices is None else f" while loading the samples {indices}"
    return f"DataLoader worker {exit_.worker} {exit_.cause}{doing}"


def empty_pass(config: LoaderConfig, had_batches: bool) -> str:
    length = config.dataset_length()
    available = length if config.stream else length_of(getattr(config.sampler, "sampler", None))
    if length == 0:
        cause = "the dataset is empty"
    elif config.drop_last and config.stream:
        cause = f"with drop_last=True, no worker's stream filled a batch of {config.batch_size}"
    elif getattr(config.sampler, "drop_last", False) and available:
        size = getattr(config.sampler, "batch_size", None)
        cause = f"drop_last=True drops the only batch, since {available} samples are fewer than batch_size={size}"
    else:
        cause = f"the {'stream' if config.stream else 'sampler'} yields nothing"
        cause += ". It may be an iterator that can be read only once" if had_batches else ""
    return f"steps() cannot go on, because a pass has no batches: {cause}."


def longer_than_reported(config: LoaderConfig, batches: int) -> str:
    return (
        f"Length of IterableDataset {config.dataset} was reported to be {config.reported_length}, but it has "
        f"given {batches} batches. With workers, each must yield only its own share: see get_worker_info()."
    )
