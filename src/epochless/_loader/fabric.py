"""Fabric tells the sampler how many loops it has run, and starts that count from 0 again after a resume."""

from epochless._loader.config import Settings, length_of
from epochless._loader.schedule.sampler_chain import Chain
from epochless._loader.schedule.state import Progress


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
