"""Taking a loader's state."""

from typing import Any

from torch.utils import data

from epochless import _codec as codec
from epochless._loader.checkpoint import layout
from epochless._loader.config import LoaderConfig
from epochless._loader.ranks import Part
from epochless._loader.schedule import sampler_memory
from epochless._loader.schedule.index_stream import GLOBALS, globals_used, read_states, shuffling_generators
from epochless._loader.schedule.mixed import MixedSampler
from epochless._loader.schedule.sampler_chain import SamplerChain, is_stateful
from epochless._loader.schedule.state import LoaderState


def save(config: LoaderConfig, state: LoaderState) -> dict[str, Any]:
    chain, position, resume = SamplerChain(config.sampler, config.dataset), state.position, state.resume
    current = position.cursor
    coming = [cursor for cursor in (resume.queue or (position.ahead,)) if cursor and cursor is not current]
    used = set().union(*(globals_used(cursor.opening) for cursor in (current, *coming) if cursor is not None))
    random = read_states({name: GLOBALS[name] for name in used} | shuffling_generators(config, chain))
    between_passes = (current is None or current.finished) and not coming
    samplers = [member.state_dict() if is_stateful(member) else None for member in chain.members if between_passes]
    details = {
        **describe(config, chain),
        "draws_as": list(resume.draws_as(config)),
        "step": position.step,
        "next_epoch": resume.next_epoch if resume.queue else position.chosen_epoch,
        "current": current and layout.store_cursor(current),
        "coming": layout.store_cursor(coming[0]) if coming else None,
        "samplers": [None if saved is None else layout.as_data(codec.encode(saved)) for saved in samplers],
        "attributes": sampler_memory.between_passes(
            chain, current.opening.attributes if current else {}, between_passes
        ),
        "random": random | resume.rng | position.rng_before_open,
    }
    return layout.wrap(details)


def moved_to(state: dict[str, Any], position: int) -> dict[str, Any]:
    """The state of a map-style dataset's pass, as if that many of its batches had been delivered."""
    details = layout.unwrap(state)
    place = {"position": position, "early": [], "sampler_state": None, "tally": None, "upcoming": None}
    return layout.wrap(details | {"current": details["current"] | place})


def describe(config: LoaderConfig, chain: SamplerChain) -> dict[str, Any]:
    """What a state is checked against."""
    rank, world = config.shard or chain.part(Part(config.rank, config.world))
    samplers = [] if config.stream else [member for member in chain.members if type(member) is not data.BatchSampler]
    size = config.batch_size or chain.batch_size()
    return {
        "kind": "stream" if config.stream else "map-style",
        "length": config.dataset_length(),
        "batch_size": None if size is None else int(size),
        "batches": None if config.stream else chain.length(),
        "samples": chain.samples(config.batched) if chain.built_in else None,
        "seed": config.seed,
        "workers": int(config.workers),
        "in_order": bool(config.in_order or config.workers < 2),
        "rank": rank,
        "world": world,
        "sharded": config.shard is not None and world > 1,
        "sampler": " around ".join(
            "list" if type(each) in (tuple, range) else type(each).__name__ for each in samplers
        ),
        "sampler_settings": ", ".join(filter(None, map(_settings, samplers))),
    }


def _settings(sampler: Any) -> str:
    """Those that decide a known sampler's order."""
    if type(sampler) is data.DistributedSampler:
        return f"seed={sampler.seed}" if sampler.shuffle else "shuffle=False"
    return f"seed={sampler.seed}" if isinstance(sampler, MixedSampler) else ""
