"""Fabric tells the sampler how many loops it has run, and starts that count from 0 again after a resume."""

from epochless.loader.progress import Progress
from epochless.loader.samplers import Chain
from epochless.loader.settings import Settings, length_of


def correct_epoch(settings: Settings, progress: Progress) -> None:
    """Set the sampler to the epoch that follows from the checkpoint instead."""
    if progress.resumed_persistent is None:
        return
    if progress.pending:
        cursor = progress.pending[0]
        epoch = cursor.epoch + (not settings.stream and cursor.position == length_of(settings.sampler))
    else:
        epoch = 0 if progress.cursor is None else progress.cursor.epoch + 1
    Chain(settings.sampler, settings.dataset).set_epoch(epoch)
