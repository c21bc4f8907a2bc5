"""The loader's longer messages."""

import json

from epochless._loader.config import LoaderConfig, length_of
from epochless._loader.execution.executor import WorkerExit
from epochless._watch.paths import Path, name_to_exclude
from epochless._watch.snapshot import why_unreadable
from epochless._watch.walk import Node

SET_UP_EARLY = (
    "Lightning set up this loader before it had read the checkpoint, as trainer.estimated_stepping_batches makes it "
    "do, so this epoch does not go on exactly where it stopped. Work out the number of steps without that property, "
    "as from len(dataset) or trainer.max_steps."
)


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
        f"{exit_.headline} {_death(exit_)}, and max_restarts={config.max_restarts} is used up for this pass. If the "
        "same samples kill it each time, load them with num_workers=0 to see why, or skip them with max_errors=."
    )


def fewer_workers(wanted: int, count: int, cause: str) -> str:
    return f"The DataLoader cannot start {wanted} workers ({cause}), so it goes on with num_workers={count}."


def pins_late(cause: str) -> str:
    return f"No thread can be started for pin_memory=True ({cause}), so batches are pinned while the loop waits."


def edit_too_large(cause: str) -> str:
    return f"An edit cannot be sent to the running workers ({cause}), so new ones are started, which is slower."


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
    elif config.max_errors and length_of(config.sampler):
        cause = "every sample has failed. loader.errors has the causes"
    else:
        cause = f"the {'stream' if config.stream else 'sampler'} yields nothing"
        cause += ". It may be an iterator that can be read only once" if had_batches else ""
    return f"steps() cannot go on, because a pass has no batches: {cause}."


def longer_than_reported(config: LoaderConfig, batches: int) -> str:
    return (
        f"Length of IterableDataset {config.dataset} was reported to be {config.reported_length}, but it has "
        f"given {batches} batches. With workers, each must yield only its own share: see get_worker_info()."
    )


def shares_generators(user: str, is_sampler: bool, generators: list[str], thread: str) -> str:
    return (
        f"{_who(user, is_sampler)} draws from the global generator of {' and '.join(sorted(set(generators)))} while "
        f"the thread {thread!r} runs. If that thread draws from it too, the batches cannot be repeated or resumed "
        f"exactly, and the thread may get the same numbers twice. {_keep_apart(is_sampler)}"
    )


def drew_unseen(user: str, is_sampler: bool) -> str:
    return (
        f"{_who(user, is_sampler)} drew random numbers in compiled code or in a thread of its own, which cannot be "
        f"followed beside the program's other threads. So one batch was not seeded. {_keep_apart(is_sampler)}"
    )


def _who(user: str, is_sampler: bool) -> str:
    return f"The sampler {user}" if is_sampler else f"Loading a batch of {user}"


def _keep_apart(is_sampler: bool) -> str:
    if is_sampler:
        return "Give the sampler a generator of its own, such as self.rng = np.random.default_rng(0)."
    return "Pass num_workers=1 or more, so that loading has a process of its own."


def same_batches(config: LoaderConfig) -> str:
    apart = f"If each rank has data of its own or should draw for itself, pass seed={config.seed} + rank."
    if config.stream:
        return (
            f"Two ranks got the same first batch from {type(config.dataset).__name__}. It reads its rank, so "
            f"seed={config.seed} gives it the same random numbers on all ranks, for each to keep its share of one "
            f"order, as shard=True does for a map-style dataset. {apart}"
        )
    return (
        f"seed={config.seed} gives every rank the same order, so data-parallel ranks would train on the same batches. "
        "Pass shard=True to give each rank its part of that order, or shard=(rank, world) with the data-parallel "
        f"rank and size if a tensor-parallel group must share its batches. {apart}"
    )
