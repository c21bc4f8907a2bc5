"""Loading what another rank saved. Usually only rank 0 saves, but not all of its state is every rank's."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from epochless import _codec as codec
from epochless._loader.checkpoint.fitting import Saved
from epochless._loader.config import LoaderConfig
from epochless._loader.schedule import sampler_memory, storable
from epochless._loader.schedule.cursor import Cursor, ShardState
from epochless._loader.schedule.index_stream import GLOBALS
from epochless._loader.schedule.sampler_chain import SamplerChain, is_stateful
from epochless._system import rng


def adopt(saved: Saved, config: LoaderConfig, chain: SamplerChain, latest: Cursor | None) -> None:
    """Make the state this rank's, or raise ValueError."""
    if saved.under_way and not saved.details["in_order"]:
        raise _refusal(saved, "with in_order=False each rank has other batches left")
    if config.stream:
        saved.current, saved.coming = (cursor and _by_count(cursor) for cursor in (saved.current, saved.coming))
        return
    if config.shard is not None or saved.details["sharded"]:
        return  # all ranks draw one order
    own = latest.opening.attributes if latest else {}
    for record in saved.attributes, *(cursor.opening.attributes for cursor in saved.cursors):
        if (name := sampler_memory.adopt_from_another_rank(chain, record, own)) is not None:
            raise _refusal(saved, f"its {name} is not this rank's")
    shares_draws = config.rank_was_given or chain.splitter() is not None or saved.details["world"] > config.world
    for member, state in _states_of_samplers(saved, chain):
        if _is_only_that_ranks(state, member.state_dict() if is_stateful(member) else None, shares_draws):
            raise _refusal(saved, f"the state of its {type(member).__name__} may be that rank's alone")
    if not shares_draws:
        _adopt_generators(saved, config, chain)
    cursor = saved.current
    if cursor is not None and cursor.tally is not None and cursor.opening.whole_order is None:
        saved.current = cursor._replace(tally=cursor.tally._replace(fingerprint=None), upcoming=None)


def _refusal(saved: Saved, reason: str) -> ValueError:
    return ValueError(
        f"This loader state was saved by another rank ({saved.details['rank']}), and {reason}. Let each rank save and "
        "load its own state, or pass shard=True and one seed=, with which any rank's state serves all."
    )


def _by_count(cursor: Cursor) -> Cursor:
    """That rank's stream was at another place, but after as many batches: replaying gets this rank there."""
    return cursor._replace(shards=tuple(ShardState(shard.taken, cursor.finished) for shard in cursor.shards))


def _states_of_samplers(saved: Saved, chain: SamplerChain) -> Iterator[tuple[Any, Any]]:
    yield from zip(chain.members, saved.samplers, strict=False)
    for cursor in saved.cursors:
        if not cursor.finished and (encoded := cursor.sampler_state or cursor.opening.sampler_state) is not None:
            state = codec.decode(encoded)
            yield from zip(chain.members, state["members"], strict=False)
            yield chain.members[-1], state["iterator"]


def _is_only_that_ranks(state: Any, own: Any, shares_draws: bool, key: str = "") -> bool:
    """Counts are every rank's. Indices are not, nor a rank or a seed that differs from this sampler's."""
    if isinstance(state, dict):
        ours = own if isinstance(own, dict) else {}
        return any(_is_only_that_ranks(item, ours.get(name), shares_draws, str(name)) for name, item in state.items())
    if storable.same(state, own):
        return False
    if isinstance(state, torch.Tensor) and state.dtype is torch.uint8:  # a generator's
        return not shares_draws
    if isinstance(state, list | np.ndarray | torch.Tensor):
        return bool(getattr(state, "ndim", 1)) and len(state) > 1
    return own is not None and ("rank" in key or ("seed" in key and not shares_draws))


def _adopt_generators(saved: Saved, config: LoaderConfig, chain: SamplerChain) -> None:
    """Nothing splits the order here, so ranks that drew from one state would get the same batches."""
    drawing = chain.generators() | (GLOBALS if config.seed is None else {})
    apart = [
        name
        for name in sorted(drawing.keys() & saved.random.keys())
        if not _seeded_alike(drawing[name], saved.random[name])
    ]
    if apart and not (len(apart) == 1 and _catch_up(saved, config, chain, apart[0], drawing[apart[0]])):
        name = f"{apart[0]}'s global generator" if apart[0] in GLOBALS else apart[0]
        raise _refusal(saved, f"its order comes from {name}, so this rank would get that rank's batches")


def _seeded_alike(generator: Any, state: Any) -> bool:
    if not isinstance(generator, torch.Generator):
        return rng.same(rng.get_state(generator), state)
    return _seed_of(generator, state) == generator.initial_seed()


def _seed_of(generator: torch.Generator, state: Any) -> int:
    scratch = torch.Generator(generator.device)
    rng.set_state(scratch, state)
    return scratch.initial_seed()


def _catch_up(saved: Saved, config: LoaderConfig, chain: SamplerChain, name: str, generator: Any) -> bool:
    """If whole passes took that rank's generator from its seed to its state, as many bring this rank's to its own."""
    if name in GLOBALS or not chain.built_in or not isinstance(generator, torch.Generator):
        return False
    if generator is config.generator and config.seed is None:  # the workers' seeds come from it too
        return False
    first = saved.current if saved.under_way else saved.coming
    target = saved.random[name] if first is None else first.opening.at_iter.get(name)
    seeds = _seed_of(generator, saved.random[name]), generator.initial_seed()
    with rng.preserved([generator]):
        states = [generator.manual_seed(seed).get_state() for seed in seeds]
        for _ in range(0 if saved.current is None else saved.current.epoch + 1):
            if rng.same(states[0], target):
                break
            states = [_after_a_pass(config.sampler, generator, state) for state in states]
    if not rng.same(states[0], target):
        return False
    names = [name, "generator"] if generator is config.generator else [name]
    for record in saved.random, *((first.opening.at_iter, first.opening.at_draw) if first else ()):
        record.update(dict.fromkeys(names, states[1]))
    if first is not saved.coming:
        saved.coming = None
    return True


def _after_a_pass(sampler: Any, generator: torch.Generator, state: torch.Tensor) -> torch.Tensor:
    generator.set_state(state)
    for _ in sampler:
        pass
    return generator.get_state()
