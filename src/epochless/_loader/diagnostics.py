"""The loader's longer messages."""

from epochless._loader.config import LoaderConfig, length_of
from epochless._loader.execution.executor import WorkerExit


def replaced(exit_: WorkerExit, count: int, config: LoaderConfig) -> str:
    return (
        f"{_death(exit_)}. It is being replaced and its batches redone "
        f"({count} of max_restarts={config.max_restarts} in this pass)."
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
