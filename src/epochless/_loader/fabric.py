"""Fabric tells the sampler how many loops it has run, and starts that count from 0 again after a resume."""

from epochless._loader.config import LoaderConfig, length_of
from epochless._loader.schedule.sampler_chain import SamplerChain
from epochless._loader.schedule.state import LoaderState


def correct_epoch(config: LoaderConfig, state: LoaderState) -> None:
    """Set the sampler to the epoch that follows from the checkpoint instead."""
    if state.resume.saved_with is None:
        return
    if state.resume.queue:
        cursor = state.resume.queue[0]
        epoch = cursor.epoch + (not config.stream and cursor.position == length_of(config.sampler))
    else:
        epoch = 0 if state.position.cursor is None else state.position.cursor.epoch + 1
    SamplerChain(config.sampler, config.dataset).set_epoch(epoch)
