"""A loader's position as a dict that `torch.load(weights_only=True)` reads. docs/loader.md lists its keys."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from epochless import _codec as codec
from epochless._loader.config import Settings
from epochless._loader.schedule.cursor import Cursor, Lane, Opening
from epochless._loader.schedule.index_stream import (
    GLOBALS,
    globals_used,
    own_generators,
    read_states,
    shuffling_generators,
    write_states,
)
from epochless._loader.schedule.sampler_chain import Chain, is_stateful
from epochless._loader.schedule.state import Progress

FORMAT = 1

_NUMPY = "__epochless_numpy__"
_MUST_MATCH = {"kind": "kind of dataset", "length": "dataset length", "batch_size": "batch size", "seed": "seed="}


def save(settings: Settings, progress: Progress) -> dict[str, Any]:
    chain = Chain(settings.sampler, settings.dataset)
    current, pending = progress.cursor, progress.pending
    coming = [cursor for cursor in (*pending, progress.ahead)[: len(pending) or 1] if cursor and cursor is not current]
    used = set().union(*(globals_used(cursor.opening) for cursor in (current, *coming) if cursor is not None))
    random = read_states({name: GLOBALS[name] for name in used} | shuffling_generators(settings, chain))
    between_passes = (current is None or current.finished) and not coming
    samplers = [member.state_dict() if is_stateful(member) else None for member in chain.members if between_passes]
    return {
        "format": FORMAT,
        **_describe(settings, chain),
        "draws_as": list(progress.draws_as(settings)),
        "step": progress.step,
        "next_epoch": progress.epoch_after_resume if pending else progress.chosen_epoch,
        "current": current and _save_cursor(current),
        "coming": _save_cursor(coming[0]) if coming else None,
        "samplers": [state if state is None else _reveal(codec.encode(state)) for state in samplers],
        "random": random | progress.continuation | progress.unspent,
    }


class Checkpoint:
    """A state that has been read whole and found to fit. An empty dict means a fresh start."""

    def __init__(self, state: Any, settings: Settings) -> None:
        self._settings, self._chain = settings, Chain(settings.sampler, settings.dataset)
        self._current = self._coming = self._persistent = self._with_workers = self._next_epoch = None
        self._step, self._random, self._samplers = 0, {}, []
        if isinstance(state, Mapping) and not state:
            return
        _check(state, _describe(settings, self._chain))
        try:
            self._current, self._coming = (
                state[key] and _load_cursor(state[key], state["rank"] == settings.rank, max(1, settings.workers))
                for key in ("current", "coming")
            )
            self._step, self._random, self._samplers = state["step"], state["random"], _with_numpy(state["samplers"])
            (self._persistent, self._with_workers), self._next_epoch = state["draws_as"], state["next_epoch"]
        except (KeyError, TypeError) as error:
            raise ValueError(
                f"This loader state is incomplete ({error!r}). Pass all that state_dict() returned."
            ) from None

    def restore(self, progress: Progress) -> None:
        chain, current = self._chain, self._current
        write_states(own_generators(self._settings, chain), self._random)
        for member, state in zip(chain.members, self._samplers, strict=False):
            if state is not None:
                member.load_state_dict(state)
        first = current or self._coming
        if first is not None and first.opening.sampler_epoch is not None:
            chain.set_epoch(first.opening.sampler_epoch)
        # Persistent workers get a finished stream's last state back too: it may hold the stream's own epoch.
        resumes = current is not None and (not current.finished or any(lane.state for lane in current.lanes))
        progress.pending = [cursor for cursor in (current if resumes else None, self._coming) if cursor is not None]
        progress.step, progress.cursor, progress.ahead, progress.unspent = self._step, current, None, {}
        progress.chosen_epoch, progress.epoch_after_resume = (
            (None, self._next_epoch) if resumes else (self._next_epoch, None)
        )
        progress.sampler_mark = (0, 0) if first is None else chain.mark()
        progress.resumed_persistent, progress.resumed_with_workers = self._persistent, self._with_workers
        progress.continuation = {name: self._random[name] for name in GLOBALS.keys() & self._random.keys()}
        progress.seed_at_resume = None


def _describe(settings: Settings, chain: Chain) -> dict[str, Any]:
    return {
        "kind": "stream" if settings.stream else "map-style",
        "length": settings.dataset_length(),
        "batch_size": settings.batch_size or chain.batch_size(),
        "batches": None if settings.stream else chain.length(),
        "seed": settings.seed,
        "workers": settings.workers,
        "rank": settings.rank,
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
    opening = vars(cursor.opening) | {"sampler_state": _reveal(cursor.opening.sampler_state)}
    return {
        **cursor._asdict(),
        "opening": opening | {"at_iter": dict(opening["at_iter"]), "at_draw": dict(opening["at_draw"])},
        "early": list(cursor.early),
        "sampler_state": _reveal(cursor.sampler_state),
        "lanes": [lane._asdict() | {"state": _reveal(lane.state)} for lane in cursor.lanes],
    }


def _load_cursor(saved: dict[str, Any], own_rank: bool, workers: int) -> Cursor:
    opening = Opening(**{field.name: saved["opening"][field.name] for field in dataclasses.fields(Opening)})
    opening.sampler_state = _conceal(opening.sampler_state)
    # Another rank's stream was at another place, but after as many batches: replaying gets this rank there.
    lanes = [
        Lane(lane["taken"], lane["ended"], _conceal(lane["state"]), lane["random"])
        if own_rank
        else Lane(lane["taken"], saved["finished"])
        for lane in saved["lanes"]
    ]
    if len(lanes) != workers and saved["finished"]:
        lanes = []
    position, early, state = saved["position"], tuple(saved["early"]), _conceal(saved["sampler_state"])
    return Cursor(saved["epoch"], opening, position, early, state, tuple(lanes), saved["turn"], saved["finished"])


def _reveal(encoded: bytes | None) -> Any:
    """A user's state goes into the checkpoint as data. Hidden in bytes, it would get past `weights_only`."""
    return None if encoded is None else _without_numpy(codec.decode(encoded))


def _conceal(state: Any) -> bytes | None:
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
