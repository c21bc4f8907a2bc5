"""A loader's position as a dict that `torch.load(weights_only=True)` reads. docs/storage-format.md lists its keys."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from epochless import _codec as codec
from epochless._loader.config import LoaderConfig
from epochless._loader.schedule.cursor import Cursor, EpochStart, ShardState
from epochless._loader.schedule.index_stream import (
    GLOBALS,
    globals_used,
    own_generators,
    read_states,
    shuffling_generators,
    write_states,
)
from epochless._loader.schedule.sampler_chain import SamplerChain, is_stateful
from epochless._loader.schedule.state import LoaderState, Position, Resume

FORMAT = 1

_NUMPY = "__epochless_numpy__"
_MUST_MATCH = {"kind": "kind of dataset", "length": "dataset length", "batch_size": "batch size", "seed": "seed="}


def save(config: LoaderConfig, state: LoaderState) -> dict[str, Any]:
    chain, position, resume = SamplerChain(config.sampler, config.dataset), state.position, state.resume
    current = position.cursor
    coming = [cursor for cursor in (resume.queue or (position.ahead,)) if cursor and cursor is not current]
    used = set().union(*(globals_used(cursor.opening) for cursor in (current, *coming) if cursor is not None))
    random = read_states({name: GLOBALS[name] for name in used} | shuffling_generators(config, chain))
    between_passes = (current is None or current.finished) and not coming
    samplers = [member.state_dict() if is_stateful(member) else None for member in chain.members if between_passes]
    return {
        "format": FORMAT,
        **_describe(config, chain),
        "draws_as": list(resume.draws_as(config)),
        "step": position.step,
        "next_epoch": resume.next_epoch if resume.queue else position.chosen_epoch,
        "current": current and _save_cursor(current),
        "coming": _save_cursor(coming[0]) if coming else None,
        "samplers": [None if saved is None else _decode_state(codec.encode(saved)) for saved in samplers],
        "random": random | resume.rng | position.rng_before_open,
    }


class Checkpoint:
    """A state that has been read whole and found to fit. An empty dict means a fresh start."""

    def __init__(self, state: Any, config: LoaderConfig) -> None:
        self._config, self._chain = config, SamplerChain(config.sampler, config.dataset)
        self._current = self._coming = self._next_epoch = None
        self._saved_with: tuple[bool, bool] | None = None
        self._step, self._random, self._samplers = 0, {}, []
        if isinstance(state, Mapping) and not state:
            return
        _check(state, _describe(config, self._chain))
        try:
            self._current, self._coming = (
                state[key] and _load_cursor(state[key], state["rank"] == config.rank, max(1, config.workers))
                for key in ("current", "coming")
            )
            self._step, self._random, self._samplers = state["step"], state["random"], _with_numpy(state["samplers"])
            (persistent, with_workers), self._next_epoch = state["draws_as"], state["next_epoch"]
            self._saved_with = persistent, with_workers
        except (KeyError, TypeError) as error:
            raise ValueError(
                f"This loader state is incomplete ({error!r}). Pass all that state_dict() returned."
            ) from None

    def restore(self, loader_state: LoaderState) -> None:
        chain, current = self._chain, self._current
        write_states(own_generators(self._config, chain), self._random)
        for member, state in zip(chain.members, self._samplers, strict=False):
            if state is not None:
                member.load_state_dict(state)
        first = current or self._coming
        if first is not None and first.opening.sampler_epoch is not None:
            chain.set_epoch(first.opening.sampler_epoch)
        # Persistent workers get a finished stream's last state back too: it may hold the stream's own epoch.
        resumes = current is not None and (not current.finished or any(shard.state for shard in current.shards))
        queue = [cursor for cursor in (current if resumes else None, self._coming) if cursor is not None]
        chosen_now, chosen_later = (None, self._next_epoch) if resumes else (self._next_epoch, None)
        stamp = (0, 0) if first is None else chain.epoch_stamp()
        global_rng = {name: self._random[name] for name in GLOBALS.keys() & self._random.keys()}
        loader_state.restore(
            Position(self._step, 0, current, chosen_now, stamp),
            Resume(queue, chosen_later, self._saved_with, global_rng),
        )


def _describe(config: LoaderConfig, chain: SamplerChain) -> dict[str, Any]:
    return {
        "kind": "stream" if config.stream else "map-style",
        "length": config.dataset_length(),
        "batch_size": config.batch_size or chain.batch_size(),
        "batches": None if config.stream else chain.length(),
        "seed": config.seed,
        "workers": config.workers,
        "rank": config.rank,
    }


def _check(state: Any, ours: dict[str, Any]) -> None:
    found = state.get("format") if isinstance(state, Mapping) else None
    if not isinstance(found, int):
        raise ValueError(
            "This is not the state of an epochless DataLoader. "
            "Pass what its state_dict() returned, or {} to start afresh."
        )
    if found > FORMAT:
        raise ValueError(
            f"This loader state has format {found}, and this epochless reads up to {FORMAT}. Upgrade epochless."
        )
    must_match = dict(_MUST_MATCH)
    if state.get("coming") or (state.get("current") and not state["current"].get("finished")):
        must_match["batches"] = "number of batches in a pass"
        if ours["kind"] == "stream" and max(1, state.get("workers", 0)) != max(1, ours["workers"]):
            must_match["workers"] = "number of workers (a stream is split among them)"
    for key, what in must_match.items():
        if state.get(key) != ours[key]:
            raise ValueError(
                f"This loader state was saved with another {what}: {state.get(key)} then, {ours[key]} now. Build the "
                "loader as it was, with any edits to the dataset applied before loading, or start without the state."
            )


def _save_cursor(cursor: Cursor) -> dict[str, Any]:
    """The keys are the stored format, whatever the fields are called."""
    opening = cursor.opening
    return {
        "epoch": cursor.epoch,
        "opening": {
            "base_seed": opening.base_seed,
            "worker_seed": opening.worker_seed,
            "announced": opening.announced,
            "sampler_epoch": opening.sampler_epoch,
            "at_iter": dict(opening.at_iter),
            "at_draw": dict(opening.at_draw),
            "sampler_state": _decode_state(opening.sampler_state),
        },
        "position": cursor.position,
        "early": list(cursor.early),
        "sampler_state": _decode_state(cursor.sampler_state),
        "lanes": [
            {"taken": shard.taken, "ended": shard.ended, "state": _decode_state(shard.state), "random": shard.random}
            for shard in cursor.shards
        ],
        "turn": cursor.turn,
        "finished": cursor.finished,
    }


def _load_cursor(saved: dict[str, Any], own_rank: bool, workers: int) -> Cursor:
    keys = "base_seed", "worker_seed", "announced", "sampler_epoch", "at_iter", "at_draw", "sampler_state"
    opening = EpochStart(*(saved["opening"][key] for key in keys))
    opening.sampler_state = _encode_state(opening.sampler_state)
    # Another rank's stream was at another place, but after as many batches: replaying gets this rank there.
    shards = [
        ShardState(shard["taken"], shard["ended"], _encode_state(shard["state"]), shard["random"])
        if own_rank
        else ShardState(shard["taken"], saved["finished"])
        for shard in saved["lanes"]
    ]
    if len(shards) != workers and saved["finished"]:
        shards = []
    position, early, state = saved["position"], tuple(saved["early"]), _encode_state(saved["sampler_state"])
    return Cursor(saved["epoch"], opening, position, early, state, tuple(shards), saved["turn"], saved["finished"])


def _decode_state(encoded: bytes | None) -> Any:
    """A user's state goes into the checkpoint as data. Hidden in bytes, it would get past `weights_only`."""
    return None if encoded is None else _without_numpy(codec.decode(encoded))


def _encode_state(state: Any) -> bytes | None:
    return None if state is None else codec.encode(_with_numpy(state))


def _without_numpy(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject and value.dtype.names is None:
        data = torch.from_numpy(np.frombuffer(bytearray(value.tobytes()), np.uint8))
        return {
            _NUMPY: value.dtype.str,
            "shape": list(value.shape),
            "scalar": isinstance(value, np.generic),
            "data": data,
        }
    return _map_items(_without_numpy, value)


def _with_numpy(value: Any) -> Any:
    if type(value) is dict and _NUMPY in value:
        array = value["data"].cpu().numpy().view(value[_NUMPY]).reshape(value["shape"])
        return array[()] if value["scalar"] else array
    return _map_items(_with_numpy, value)


def _map_items(function: Any, value: Any) -> Any:
    if type(value) is dict:
        return {key: function(item) for key, item in value.items()}
    if type(value) in (list, tuple) and not set(map(type, value)) <= {int, float, str}:
        return type(value)(map(function, value))
    return value
