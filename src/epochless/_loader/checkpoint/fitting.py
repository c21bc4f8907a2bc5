"""Whether a state fits a loader, and what becomes of its position on other ranks or with another batch size."""

from dataclasses import dataclass
from typing import Any

from torch.utils import data

from epochless._loader.config import LoaderConfig
from epochless._loader.schedule.cursor import Cursor, States, Tally
from epochless._loader.schedule.sampler_chain import SamplerChain
from epochless._loader.schedule.sampler_memory import Record
from epochless._system.warnings import warn

_ALWAYS = {"kind": "kind of dataset", "length": "dataset length", "seed": "seed="}
_AS_IT_WAS = "Build the loader as it was, with any edits to the dataset applied before loading"
_WHO_MAY_CHANGE_RANKS = (
    "In mid-epoch that needs shard= or a DistributedSampler in both runs, and a loader that Accelerate has not prepared"
)
_BETWEEN_EPOCHS = "Resume as it was saved, or from a state saved after the end of an epoch"


@dataclass
class Saved:
    """A state on its way into a loader. All but `details` are copies, and are changed to suit that loader."""

    details: dict[str, Any]
    current: Cursor | None
    coming: Cursor | None
    samplers: list[Any]
    random: States
    attributes: Record

    @property
    def cursors(self) -> list[Cursor]:
        return [cursor for cursor in (self.current, self.coming) if cursor is not None]

    @property
    def under_way(self) -> bool:
        return self.current is not None and not self.current.finished


def fit(saved: Saved, ours: dict[str, Any], config: LoaderConfig, chain: SamplerChain) -> None:
    """Raise ValueError unless the loader can go on with exactly what was left."""
    then = saved.details

    def require(key: str, what: str, remedy: str = _AS_IT_WAS) -> None:
        if then[key] != ours[key]:
            whose = f", by another rank ({then['rank']})" if then["rank"] != ours["rank"] and key in _ALWAYS else ""
            raise ValueError(
                f"This loader state was saved with another {what}: {then[key]} then, {ours[key]} now{whose}. "
                f"{remedy}, or start without the state."
            )

    for key, what in _ALWAYS.items():
        require(key, what)
    if config.stream:
        _fit_stream(saved, ours, require)
        return
    if not saved.under_way and then["sampler"] != ours["sampler"]:
        _forget_the_sampler(saved, ours)
    elif saved.under_way:
        _fit_order(saved, ours, config, chain, require)


def _fit_stream(saved: Saved, ours: dict[str, Any], require: Any) -> None:
    then, workers = saved.details, max(1, ours["workers"])
    if saved.current is not None and saved.under_way:
        require("world", "number of ranks", f"A stream splits itself among them. {_BETWEEN_EPOCHS}")
        if max(1, then["workers"]) != workers:
            require("workers", "number of workers (a stream is split among them)")
        if then["rank"] != ours["rank"] or any(lane.taken and lane.state is None for lane in saved.current.shards):
            require("batch_size", "batch size", f"The stream has to be read again to find its place. {_BETWEEN_EPOCHS}")
    if then["world"] != ours["world"] or max(1, then["workers"]) != workers:
        saved.current, saved.coming = saved.current and saved.current._replace(shards=(), turn=0), None


def _forget_the_sampler(saved: Saved, ours: dict[str, Any]) -> None:
    if saved.current is not None:
        warn(
            f"This loader state was saved between epochs with another kind of sampler: {saved.details['sampler']} "
            f"then, {ours['sampler']} now. The step and the epoch carry on, in the new sampler's order."
        )
        saved.current.opening.attributes = {}
    saved.coming, saved.samplers, saved.attributes = None, [], {}
    saved.random = {name: state for name, state in saved.random.items() if not name.startswith("sampler")}


def _fit_order(saved: Saved, ours: dict[str, Any], config: LoaderConfig, chain: SamplerChain, require: Any) -> None:
    then, cursor = saved.details, saved.current
    assert cursor is not None
    plain, stateful = type(config.sampler) is data.BatchSampler, cursor.opening.sampler_state is not None
    one_order = all(each["sharded"] or each["world"] == 1 for each in (then, ours))
    is_distributed = chain.distributed() is not None and not (stateful or then["sharded"] or ours["sharded"])
    if not (one_order or is_distributed):
        require("world", "number of ranks", f"{_WHO_MAY_CHANGE_RANKS}. {_BETWEEN_EPOCHS}")
        require("sharded", "shard= setting")
    require("sampler", "kind of sampler")
    require("sampler_settings", "kind of sampler")
    if then.get("format") == 1:
        require("batch_size", "batch size")
        require("batches", "number of batches in a pass")
    elif not is_distributed or then["world"] == ours["world"]:
        require("samples", "number of samples in a pass")
    if all(then[key] == ours[key] for key in ("world", "batch_size")):
        return
    tally = cursor.tally or (Tally(cursor.position * then["batch_size"], None) if plain else None)
    reason = None
    if cursor.early or (not then["in_order"] and then["world"] > 1):
        reason = "With in_order=False, the batches that are left are not the end of one order"
    elif tally is None or (config.batched and not plain and not one_order):
        reason = f"{ours['sampler']} would not make its batches from the same order"
    elif config.batched and not plain and stateful and then["batch_size"] != ours["batch_size"]:
        reason = f"The state of {ours['sampler']} may count batches"
    if reason is not None or tally is None:
        require("world", "number of ranks", f"{reason}. {_BETWEEN_EPOCHS}")
        require("batch_size", "batch size", f"{reason}. {_BETWEEN_EPOCHS}")
        return
    opening = cursor.opening
    if not one_order and then["world"] != ours["world"] and opening.whole_order is None:
        # The ranks have taken as many samples each, and together those are the start of the sampler's whole order.
        sampler = chain.distributed()
        opening.whole_order = len(sampler.dataset) - (len(sampler.dataset) % then["world"] if sampler.drop_last else 0)
        tally = Tally(min(tally.samples * then["world"], opening.whole_order), None)
    opening.regrouped = True
    saved.current = cursor._replace(tally=tally, upcoming=None)
