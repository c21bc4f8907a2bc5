"""Fabric tells the sampler how many loops it has run, and starts that count from 0 again after a resume."""

from epochless._loader.config import LoaderConfig
from epochless._loader.schedule.remainder import has_more
from epochless._loader.schedule.sampler_chain import SamplerChain
from epochless._loader.schedule.state import LoaderState


def correct_epoch(config: LoaderConfig, state: LoaderState) -> None:
    """Set the sampler to the epoch that follows from the checkpoint instead."""
    if state.resume.saved_with is None:
        return
    chain = SamplerChain(config.sampler, config.dataset)
    if state.resume.queue:
        cursor = state.resume.queue[0]
        epoch = cursor.epoch + (not config.stream and not has_more(config, chain, cursor))
    else:
        epoch = 0 if state.position.cursor is None else state.position.cursor.epoch + 1
    chain.set_epoch(epoch)
