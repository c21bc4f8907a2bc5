"""Reading a state, and putting a loader where it says."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from epochless._loader.checkpoint import fitting, layout, other_ranks
from epochless._loader.checkpoint.saving import describe
from epochless._loader.config import LoaderConfig
from epochless._loader.schedule import sampler_memory, storable
from epochless._loader.schedule.cursor import Cursor
from epochless._loader.schedule.index_stream import GLOBALS, own_generators, write_states
from epochless._loader.schedule.sampler_chain import SamplerChain, is_stateful
from epochless._loader.schedule.state import LoaderState, Position, Resume
from epochless._system import rng
from epochless._system.signals import pass_on_interruption


class Checkpoint:
    """A state that has been read whole and found to fit. An empty dict means a fresh start."""

    def __init__(self, state: Any, config: LoaderConfig, latest: Cursor | None) -> None:
        """`latest` is the loader's own cursor. Nothing is changed here, so a refusal leaves the loader as it was."""
        self._config, self._chain = config, SamplerChain(config.sampler, config.dataset)
        self._saved: fitting.Saved | None = None
        if isinstance(state, Mapping) and not state:
            return
        details, ours = layout.unwrap(state), describe(config, self._chain)
        if "world" not in details:  # format 1 says less about the loader
            own_rank = details["rank"] == config.rank
            assumed: dict[str, Any] = {
                "world": 1 if ours["sharded"] else ours["world"],
                "sharded": False,
                "attributes": {},
            }
            details = ours | assumed | details | ({"rank": ours["rank"]} if own_rank else {}) | {"format": 1}
        saved = fitting.Saved(
            details,
            current=details["current"] and layout.read_cursor(details["current"]),
            coming=details["coming"] and layout.read_cursor(details["coming"]),
            samplers=storable.restored(list(details["samplers"])),
            random=dict(details["random"]),
            attributes={key: dict(entry) for key, entry in details["attributes"].items()},
        )
        fitting.fit(saved, ours, config, self._chain)
        self._check_ranges(saved)
        if details["rank"] != ours["rank"]:
            other_ranks.adopt(saved, config, self._chain, latest)
        self._saved = saved

    def restore(self, loader_state: LoaderState) -> None:
        chain, saved = self._chain, self._saved
        if saved is None:
            loader_state.restore(Position(), Resume())
            return
        current, details = saved.current, saved.details
        write_states(own_generators(self._config, chain), saved.random)
        for member, state in zip(chain.members, saved.samplers, strict=False):
            if state is not None and is_stateful(member):
                member.load_state_dict(state)
        first = current or saved.coming
        if details.get("format") != 1:
            covered = saved.attributes.keys() | (first.opening.attributes if first else ())
            originals = loader_state.position.sampler_originals
            sampler_memory.restore(chain, {key: originals[key] for key in originals.keys() - covered})
        if first is not None and first.opening.sampler_epoch is not None:
            chain.set_epoch(first.opening.sampler_epoch)
        sampler_memory.restore(chain, saved.attributes)
        # Persistent workers get a finished stream's last state back too: it may hold the stream's own epoch.
        resumes = current is not None and (not current.finished or any(shard.state for shard in current.shards))
        queue = [cursor for cursor in (current if resumes else None, saved.coming) if cursor is not None]
        chosen_now, chosen_later = (None, details["next_epoch"]) if resumes else (details["next_epoch"], None)
        stamp = (0, 0) if first is None else chain.epoch_stamp()
        global_rng = {name: saved.random[name] for name in GLOBALS.keys() & saved.random.keys()}
        persistent, with_workers = map(bool, details["draws_as"])
        ended = None if resumes else _ended_epoch(saved)
        loader_state.restore(
            Position(details["step"], 0, current, chosen_now, stamp),
            Resume(queue, chosen_later, (persistent, with_workers), global_rng, ended=ended),
        )

    def _check_ranges(self, saved: fitting.Saved) -> None:
        generators = GLOBALS | own_generators(self._config, self._chain)
        states = [("random", name, state) for name, state in saved.random.items()]
        for cursor in saved.cursors:
            most = None if cursor.opening.regrouped or cursor.finished else saved.details["batches"]
            if most is not None and max(cursor.position, *cursor.early, 0) > most:
                raise layout.damaged("position", cursor.position, f"at most the {most} batches of a pass")
            if cursor.turn >= max(1, len(cursor.shards)):
                raise layout.damaged("turn", cursor.turn, "the number of a worker")
            for field in "at_iter", "at_draw":
                states += [(field, name, state) for name, state in getattr(cursor.opening, field).items()]
            for shard in cursor.shards:
                states += [("random", name, state) for name, state in zip(GLOBALS, shard.random or (), strict=False)]
        for record in saved.attributes, *(cursor.opening.attributes for cursor in saved.cursors):
            if (key := sampler_memory.misfit(self._chain, record)) is not None:
                raise layout.damaged(f"attributes[{key!r}]", record[key]["value"], "what the sampler holds there")
        for field, name, state in states:
            if name in generators and not _is_state_of(generators[name], state):
                raise layout.damaged(f"{field}[{name!r}]", state, "the state of a random generator")


def _ended_epoch(saved: fitting.Saved) -> int | None:
    """The latest epoch, unless the saved program was about to run that number again."""
    current, details = saved.current, saved.details
    if current is None or current.epoch in (details["next_epoch"], saved.coming and saved.coming.epoch):
        return None
    return None if is_pinned(current, details["step"]) else current.epoch


def is_pinned(cursor: Cursor | None, step: int) -> bool:
    """Whether the program numbers every pass 0, as it may to evaluate in the same way each time."""
    return cursor is not None and cursor.epoch == 0 and step >= 2 * cursor.position


def _is_state_of(generator: Any, state: Any) -> bool:
    """It is tried on a copy, since another thread may be drawing from the generator."""
    try:
        if isinstance(generator, torch.Generator):
            rng.set_state(torch.Generator(generator.device), state)
        elif generator is GLOBALS["python"]:
            rng.set_state(generator.Random(), state)
        elif generator is GLOBALS["numpy"]:
            rng.set_state(generator.RandomState(type(generator.get_bit_generator())()), state)
        elif state is not None:
            rng.set_state(copy.deepcopy(generator), state)
    except Exception as error:
        pass_on_interruption(error)
        return False
    return True
