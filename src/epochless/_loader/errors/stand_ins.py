"""What a rank trains on when every sample of a batch has failed. The other ranks would wait for ever for its step."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils import data

from epochless._loader.config import LoaderConfig
from epochless._loader.errors import naming
from epochless._loader.schedule.sampler_chain import SamplerChain

_NEIGHBOURS = 64
_WHOLE_DATASET = data.RandomSampler, data.SequentialSampler, data.DistributedSampler


def candidates(config: LoaderConfig, failed: Any, later: Iterable[Any], earlier: Any) -> Iterator[Any]:
    """Batches of one sample, to be tried in turn. `later` are the rank's next batches, and `earlier` its last.

    Those that a resumed run also knows come first. None is outside what the sampler may give, such as a training split.
    """
    for indices in later:
        yield from _singly(config, indices)
    first, length = naming.plain(config.samples_in(failed)[0]), config.dataset_length()
    innermost = SamplerChain(config.sampler, config.dataset).members[-1]
    if type(first) is int and length and isinstance(innermost, _WHOLE_DATASET):
        for index in ((first - step) % length for step in range(1, min(length, _NEIGHBOURS + 1))):
            yield [index] if config.batched else index
    if earlier is not None:
        yield from _singly(config, earlier)


def _singly(config: LoaderConfig, indices: Any) -> Iterator[Any]:
    return ([index] if config.batched else index for index in config.samples_in(indices))
