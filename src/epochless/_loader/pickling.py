"""A loader's state in a pickle of the loader: plain data, under the keys that format 1 gave its attributes."""

from typing import Any

from epochless._loader.schedule.cursor import Cursor, EpochStart, ShardState, Tally
from epochless._loader.schedule.state import LoaderState, Position, Resume
from epochless._loader.stats import Statistics

FORMAT = 2

_TALLIES = "tally", "upcoming"
_COUNTS = "batches", "updates", "restarts"


def to_data(state: LoaderState) -> dict[str, Any]:
    position, resume = state.position, state.resume
    persistent, with_workers = resume.saved_with or (None, None)
    cursor, total = _flatten(position.cursor), state.statistics.report()
    return {
        "format": FORMAT,
        "step": position.step,
        "passes": position.passes,
        "cursor": cursor,
        "unspent": dict(position.rng_before_open),
        "chosen_epoch": position.chosen_epoch,
        "sampler_mark": position.sampler_stamp,
        "pending": [cursor if saved is position.cursor else _flatten(saved) for saved in resume.queue],
        "epoch_after_resume": resume.next_epoch,
        "resumed_persistent": persistent,
        "resumed_with_workers": with_workers,
        "continuation": dict(resume.rng),
        "seed_at_resume": resume.initial_seed,
        "ended_epoch": resume.ended,
        **{key: getattr(total, key) for key in _COUNTS},
        "waited": total.wait_seconds,
        "first_asked": 0.0,
        "last_delivered": total.seconds,
    }


def from_data(saved: Any) -> LoaderState:
    """A dict, or an object with those attributes."""
    data = saved if isinstance(saved, dict) else vars(saved)
    if data.get("format", 1) > FORMAT:
        raise ValueError(f"This pickle of a DataLoader has format {data['format']}. Upgrade epochless to read it.")
    cursor = _rebuild(data["cursor"])
    queue = [cursor if each is data["cursor"] else _rebuild(each) for each in data["pending"]]
    persistent = data["resumed_persistent"]
    saved_with = None if persistent is None else (persistent, data["resumed_with_workers"])
    return LoaderState(
        Position(
            data["step"], data["passes"], cursor, data["chosen_epoch"], data["sampler_mark"], None, data["unspent"]
        ),
        Resume(
            queue,
            data["epoch_after_resume"],
            saved_with,
            data["continuation"],
            data["seed_at_resume"],
            data.get("ended_epoch"),
        ),
        Statistics(
            data["batches"],
            data["updates"],
            data["restarts"],
            data["waited"],
            max(0.0, data["last_delivered"] - data["first_asked"]),
        ),
    )


def _flatten(cursor: Cursor | None) -> tuple[Any, ...] | None:
    if cursor is None:
        return None
    opening = tuple(vars(cursor.opening).values())
    plain: Any = {name: tuple(tally) for name in _TALLIES if (tally := getattr(cursor, name))}
    plain.update(opening=opening, shards=tuple(map(tuple, cursor.shards)))
    return tuple(cursor._replace(**plain))


def _rebuild(saved: Any) -> Any:
    if saved is None:
        return None
    if isinstance(saved, Cursor):
        return saved._replace(opening=EpochStart(**vars(saved.opening)))  # with the fields that have come since
    cursor: Any = Cursor(*saved)
    tallies = {name: Tally(*tally) for name in _TALLIES if (tally := getattr(cursor, name))}
    shards = tuple(ShardState(*shard) for shard in cursor.shards)
    return cursor._replace(opening=EpochStart(*cursor.opening), shards=shards, **tallies)
