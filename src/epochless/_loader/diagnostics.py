"""The loader's longer messages."""

from epochless._loader.config import Settings, length_of
from epochless._loader.execution.executor import Loss


def replaced(loss: Loss, count: int, settings: Settings) -> str:
    return (
        f"{_death(loss)}. It is being replaced and its batches redone "
        f"({count} of max_restarts={settings.max_restarts} in this pass)."
    )


def too_many_deaths(loss: Loss, settings: Settings) -> str:
    return (
        f"{_death(loss)}, and max_restarts={settings.max_restarts} is used up for this pass. If the same samples "
        "kill it each time, load them with num_workers=0 to see why."
    )


def _death(loss: Loss) -> str:
    doing = ""
    if loss.loading is not None:
        indices = loss.loading.indices
        doing = " while reading its stream" if indices is None else f" while loading the samples {indices}"
    return f"DataLoader worker {loss.worker} {loss.cause}{doing}"


def empty_pass(settings: Settings, had_batches: bool) -> str:
    length = settings.dataset_length()
    available = length if settings.stream else length_of(getattr(settings.sampler, "sampler", None))
    if length == 0:
        cause = "the dataset is empty"
    elif settings.drop_last and settings.stream:
        cause = f"with drop_last=True, no worker's stream filled a batch of {settings.batch_size}"
    elif getattr(settings.sampler, "drop_last", False) and available:
        size = getattr(settings.sampler, "batch_size", None)
        cause = f"drop_last=True drops the only batch, since {available} samples are fewer than batch_size={size}"
    else:
        cause = f"the {'stream' if settings.stream else 'sampler'} yields nothing"
        cause += ". It may be an iterator that can be read only once" if had_batches else ""
    return f"steps() cannot go on, because a pass has no batches: {cause}."


def longer_than_reported(settings: Settings, batches: int) -> str:
    return (
        f"Length of IterableDataset {settings.dataset} was reported to be {settings.reported_length}, but it has "
        f"given {batches} batches. With workers, each must yield only its own share: see get_worker_info()."
    )
