"""The keys of a stored state and the values that they may have.

Format 1 was the `details` alone. Format 2 puts them in a tuple beside a summary, so that every state has the same
keys and no tensor among them. torch.distributed.checkpoint needs that, and keeps one rank's tuple whole.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from epochless import _codec as codec
from epochless._loader.schedule import storable
from epochless._loader.schedule.cursor import Cursor, EpochStart, ShardState, Tally

FORMAT = 2


class _Value(NamedTuple):
    """What one field may hold."""

    wanted: str
    fits: Callable[[Any], bool]


class _Each(NamedTuple):
    """A list, or a dict with any keys, whose items all have one shape."""

    container: type
    shape: Any


class _OrNone(NamedTuple):
    """A shape that may be missing."""

    shape: Any


_ANY = _Value("anything", lambda value: True)
_INT = _Value("a whole number", lambda value: type(value) is int)
_COUNT = _Value("a whole number from 0", lambda value: type(value) is int and value >= 0)
_FLAG = _Value("True or False", lambda value: type(value) is bool)
_TEXT = _Value("text", lambda value: type(value) is str)
_PAIR = _Value("two flags", lambda value: isinstance(value, list | tuple) and len(value) == 2)
_STATES = _Each(dict, _ANY)
_SAMPLER_STATE = _OrNone({"members": _Each(list, _ANY), "iterator": _ANY, "ended": _FLAG})
_TALLY = _OrNone({"samples": _COUNT, "fingerprint": _OrNone(_COUNT), "past_state": _COUNT})
_ATTRIBUTES = _Each(dict, {"in_place": _FLAG, "first": _COUNT})

# Each of these has the keys of format 1, and then those that format 2 adds.
_OPENING = (
    {
        **{"base_seed": _COUNT, "worker_seed": _COUNT, "announced": _FLAG, "sampler_epoch": _OrNone(_INT)},
        **{"at_iter": _STATES, "at_draw": _STATES, "sampler_state": _SAMPLER_STATE},
    },
    {
        **{"state_before_iter": _SAMPLER_STATE, "attributes": _ATTRIBUTES},
        **{"regrouped": _FLAG, "whole_order": _OrNone(_COUNT)},
    },
)
_LANE = (
    {
        **{"taken": _COUNT, "ended": _FLAG, "state": _OrNone({"dataset": _ANY, "iterator": _ANY})},
        "random": _OrNone(_Each(list, _ANY)),
    },
    {"fingerprint": _OrNone(_COUNT), "memoryless": _FLAG, "restarted_at": _COUNT},
)
_CURSOR = (
    {
        **{"epoch": _INT, "position": _COUNT, "early": _Each(list, _COUNT), "sampler_state": _SAMPLER_STATE},
        **{"turn": _COUNT, "finished": _FLAG},
    },
    {"tally": _TALLY, "upcoming": _TALLY},
)
_DETAILS = (
    {
        **{"kind": _TEXT, "length": _OrNone(_COUNT), "batch_size": _OrNone(_COUNT), "batches": _OrNone(_COUNT)},
        **{"seed": _OrNone(_INT), "workers": _COUNT, "rank": _COUNT, "draws_as": _PAIR, "step": _COUNT},
        **{"next_epoch": _OrNone(_INT), "samplers": _Each(list, _ANY), "random": _STATES},
    },
    {
        **{"world": _COUNT, "sharded": _FLAG, "in_order": _FLAG, "sampler": _TEXT, "sampler_settings": _TEXT},
        **{"samples": _OrNone(_COUNT), "attributes": _ATTRIBUTES},
    },
)


def _shape_of_details(format_: int) -> dict[str, Any]:
    def of(parts: tuple[dict[str, Any], dict[str, Any]]) -> dict[str, Any]:
        return {key: shape for part in parts[:format_] for key, shape in part.items()}

    cursor = _OrNone(of(_CURSOR) | {"opening": of(_OPENING), "lanes": _Each(list, of(_LANE))})
    return of(_DETAILS) | {"current": cursor, "coming": cursor}


_SHAPES = {format_: _shape_of_details(format_) for format_ in (1, 2)}
_SUMMARY = {"step": _COUNT, "current": {"epoch": _OrNone(_INT), "position": _OrNone(_COUNT)}}


def wrap(details: dict[str, Any]) -> dict[str, Any]:
    current = {key: details["current"] and details["current"][key] for key in ("epoch", "position")}
    return {"format": FORMAT, "step": details["step"], "current": current, "details": (details,)}


def unwrap(state: Any) -> dict[str, Any]:
    """The details, once every field has been found to be of its type. Those of format 1 lack the newer keys."""
    found = state.get("format") if isinstance(state, Mapping) else None
    if not isinstance(found, int) or found < 1:
        raise ValueError(
            "This is not the state of an epochless DataLoader. "
            "Pass what its state_dict() returned, or {} to start afresh."
        )
    if found > FORMAT:
        raise ValueError(
            f"This loader state has format {found}, and this epochless reads up to {FORMAT}. Upgrade epochless."
        )
    if found == 1:
        _check(state, _SHAPES[1], "")
        return {key: state[key] for key in _SHAPES[1]}
    _check(state, _SUMMARY | {"details": _Each(list, _ANY)}, "")
    if len(state["details"]) != 1:
        raise damaged("details", state["details"], "a tuple of one dict")
    details: dict[str, Any] = state["details"][0]
    _check(details, _SHAPES[2], "details")
    summary = wrap(details)
    if state["step"] != summary["step"]:
        raise damaged("step", state["step"], f"{summary['step']}, as in the rest of the state")
    for key, value in summary["current"].items():
        if state["current"][key] != value:
            raise damaged(f"current.{key}", state["current"][key], f"{value}, as in the rest of the state")
    return details


def damaged(field: str, value: Any, wanted: str) -> ValueError:
    return ValueError(
        f"This loader state has a field of the wrong type or range: {field} is {value!r:.60}, but must be {wanted}. "
        "Store what state_dict() returns unchanged, as with torch.save: JSON does not keep its tensors."
    )


def _check(value: Any, shape: Any, path: str) -> None:
    if isinstance(shape, _OrNone):
        if value is not None:
            _check(value, shape.shape, path)
    elif isinstance(shape, _Value):
        if not shape.fits(value):
            raise damaged(path, value, shape.wanted)
    elif isinstance(shape, _Each):
        if not isinstance(value, Mapping if shape.container is dict else list | tuple):
            raise damaged(path, value, f"a {shape.container.__name__}")
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            _check(item, shape.shape, f"{path}[{key!r}]")
    elif not isinstance(value, Mapping):
        raise damaged(path, value, "a dict")
    else:
        for key, inner in shape.items():
            field = f"{path}.{key}".lstrip(".")
            if key not in value:
                raise ValueError(f"This loader state is incomplete: it lacks {field}. Pass all that state_dict() gave.")
            _check(value[key], inner, field)


def store_cursor(cursor: Cursor) -> dict[str, Any]:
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
            "sampler_state": as_data(opening.sampler_state),
            "state_before_iter": as_data(opening.state_before_iter),
            "attributes": {key: dict(entry) for key, entry in opening.attributes.items()},
            "regrouped": opening.regrouped,
            "whole_order": opening.whole_order,
        },
        "position": cursor.position,
        "early": list(cursor.early),
        "sampler_state": as_data(cursor.sampler_state),
        "lanes": [
            dict(zip(_LANE_KEYS, shard._replace(state=as_data(shard.state)), strict=True)) for shard in cursor.shards
        ],
        "turn": cursor.turn,
        "finished": cursor.finished,
        "tally": cursor.tally and dict(zip(_TALLY.shape, cursor.tally, strict=True)),
        "upcoming": cursor.upcoming and dict(zip(_TALLY.shape, cursor.upcoming, strict=True)),
    }


_LANE_KEYS = *_LANE[0], *_LANE[1]


def read_cursor(saved: dict[str, Any]) -> Cursor:
    """It shares nothing with `saved` that the loader changes."""
    start = saved["opening"]
    opening = EpochStart(
        base_seed=start["base_seed"],
        worker_seed=start["worker_seed"],
        announced=start["announced"],
        sampler_epoch=start["sampler_epoch"],
        at_iter=dict(start["at_iter"]),
        at_draw=dict(start["at_draw"]),
        sampler_state=_encoded(start["sampler_state"]),
        state_before_iter=_encoded(start.get("state_before_iter")),
        attributes={key: dict(entry) for key, entry in start.get("attributes", {}).items()},
        regrouped=start.get("regrouped", False),
        whole_order=start.get("whole_order"),
    )
    shards = tuple(
        ShardState(*(lane[key] for key in _LANE_KEYS if key in lane))._replace(state=_encoded(lane["state"]))
        for lane in saved["lanes"]
    )
    tally, upcoming = (
        Tally(*(saved[name][key] for key in _TALLY.shape)) if saved.get(name) else None for name in _CURSOR[1]
    )
    place = saved["position"], tuple(saved["early"]), _encoded(saved["sampler_state"]), shards, saved["turn"]
    return Cursor(saved["epoch"], opening, *place, saved["finished"], tally, upcoming)


def as_data(encoded: bytes | None) -> Any:
    """A user's state goes into the checkpoint as data. Hidden in bytes, it would get past `weights_only`."""
    return None if encoded is None else storable.without_numpy(codec.decode(encoded))


def _encoded(state: Any) -> bytes | None:
    return None if state is None else codec.encode(storable.restored(state))
