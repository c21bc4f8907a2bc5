"""Whether a pass has batches left, told from its cursor. A loop that counts its batches never asks for the end."""

from epochless._loader.config import LoaderConfig, length_of
from epochless._loader.schedule.batching import rules_for
from epochless._loader.schedule.cursor import Cursor
from epochless._loader.schedule.sampler_chain import SamplerChain


def has_more(config: LoaderConfig, chain: SamplerChain, cursor: Cursor) -> bool:
    """True if there is no telling. It may ask the sampler for its length."""
    if cursor.finished:
        return False
    if config.stream:
        length, size = config.dataset_length(), config.batch_size or 1
        left = size if length is None else length - cursor.position * size
        return left >= (size if config.drop_last else 1) and not all(shard.ended for shard in cursor.shards)
    if cursor.upcoming is not None:
        return True
    rules, samples = rules_for(config, chain, cursor), cursor.opening.whole_order or chain.samples(config.batched)
    world, drop_last = rules.part.world if rules else 1, config.batched and chain.drops_last()
    if samples is not None and cursor.tally is not None:
        return samples - cursor.tally.samples >= ((chain.batch_size() or 1) * world if drop_last else 1)
    batches = length_of(config.sampler)
    return batches is None or batches - cursor.position * world >= (world if drop_last else 1)
