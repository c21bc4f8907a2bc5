"""Under `seed=`: which ranks must draw alike, and noticing ranks that were meant to differ and get the same batches."""

import re
from typing import Any

import torch
import xxhash

from epochless import _codec as codec
from epochless._loader import diagnostics
from epochless._loader.config import LoaderConfig
from epochless._loader.schedule.sampler_chain import SamplerChain
from epochless._loader.seeding import names_read
from epochless._loader.traps import repeats_the_stream
from epochless._system.signals import ignoring_failure
from epochless._system.torch_compat import default_store
from epochless._system.warnings import warn
from epochless._watch.paths import Roots
from epochless._watch.walk import Graph

_RANK = re.compile(r"(^|_)(rank|process_index|procid)$", re.IGNORECASE)
_SHARES = ("rank", "num_replicas"), ("process_index", "num_processes")  # as torch's and Accelerate's samplers say it


def rank_in_seeds(config: LoaderConfig) -> int:
    """Ranks that load the same samples on purpose have the same one."""
    if config.seed is None or config.shard is not None or config.world == 1:
        return config.rank
    if config.stream:
        return 0 if _takes_its_share(config.dataset) else config.rank
    share = _share_of(config)
    return share[0] if share is not None and share[1] < config.world else config.rank


def _takes_its_share(stream: Any) -> bool:
    """A stream that reads its rank may shuffle first and keep its part, which works only if all ranks shuffle alike."""
    return any(map(_RANK.search, names_read(Graph(Roots(dataset=stream)))))


def _share_of(config: LoaderConfig) -> tuple[int, int] | None:
    """A wrapper that deals out nothing may leave that to a sampler inside it, whatever that calls its world."""
    members = SamplerChain(config.sampler, config.dataset).members
    pairs = ([getattr(member, name, None) for name in names] for member in members for names in _SHARES)
    shares = [(index, count) for index, count in pairs if isinstance(index, int) and isinstance(count, int)]
    if (share := next((each for each in shares if each[1] > 1), None)) is not None:
        return share
    ranks = (value for each in members for name, value in getattr(each, "__dict__", {}).items() if _RANK.search(name))
    return next(((rank, 0) for rank in ranks if type(rank) is int and rank > 0), shares[0]) if shares else None


def _has_a_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class Twins:
    """Warns if the seed, or a stream that does not split itself, has given two ranks the same first batch.

    Each rank leaves a digest of that batch in the process group's store. That is no collective call, so a loader
    that only one rank runs waits for nobody. The second to arrive warns, and leaves word for the first.
    """

    def __init__(self) -> None:
        self.waiting = False  # for that word
        self._has_looked = False
        self._key = self._message = ""
        self._batches = 0

    def look(self, config: LoaderConfig, seed_shuffled: bool, indices: Any, batch: Any) -> None:
        """With each pass's first batch. Only the loader's first counts."""
        if self._has_looked or config.world == 1:
            return
        self._has_looked = True
        if config.rank_was_given or not (config.stream or seed_shuffled):
            return
        is_the_seeds = config.seed is not None and (not config.stream or _takes_its_share(config.dataset))
        self._message = (
            diagnostics.same_batches(config) if is_the_seeds else repeats_the_stream(config.dataset, "ranks")
        )
        if _has_a_group():
            self._announce(config, batch if config.stream else indices)
        elif not config.stream and not _knows_its_rank(config):
            warn(self._message)

    def ask(self) -> None:
        """With each batch, while `waiting`. It goes to the store at batches 1, 2, 4, 8 and so on."""
        self._batches += 1
        if self._batches & (self._batches - 1):
            return
        found = self.waiting = False
        with ignoring_failure():
            found = default_store().add(f"{self._key}/twice", 0) > 0
            self.waiting = not found
        if found:
            warn(self._message)

    def _announce(self, config: LoaderConfig, first: Any) -> None:
        ours = str(torch.distributed.get_rank() if config.stream else rank_in_seeds(config))
        with ignoring_failure():
            digest = xxhash.xxh3_64_hexdigest(codec.encode((config.seed, config.dataset_length(), first)))
            self._key, store = f"epochless/first batch/{digest}", default_store()
            if store.compare_set(self._key, "", ours).decode() != ours:
                store.add(f"{self._key}/twice", 1)
            self.waiting = True


def _knows_its_rank(config: LoaderConfig) -> bool:
    members = SamplerChain(config.sampler, config.dataset).members
    return any(_RANK.search(name) for member in members for name in getattr(member, "__dict__", ()))
