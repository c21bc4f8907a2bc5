"""What the loader needs to know about a sampler, which may be wrapped in batch samplers and shards."""

from typing import Any

from torch.utils import data

from epochless._loader.config import length_of
from epochless._loader.ranks import Part
from epochless._loader.schedule.mixed import MixedSampler
from epochless._loader.schedule.samplers import HearsEpochs, RandomSampler, SequentialSampler
from epochless._watch.paths import ROOT, AttributeFilter, Path, Roots
from epochless._watch.readings import Scan
from epochless._watch.snapshot import Snapshot, Viewer
from epochless._watch.variables import Filled
from epochless._watch.walk import Graph

# These draw from no global generator but torch's, and only up to their first index.
_BUILT_IN = {
    *(data.RandomSampler, data.SequentialSampler, data.WeightedRandomSampler, data.SubsetRandomSampler),
    *(data.DistributedSampler, data.BatchSampler, RandomSampler, SequentialSampler, MixedSampler, list, tuple, range),
}
_WORLD_NAMES = "num_replicas", "num_processes", "world_size"  # torch's, Accelerate's, and many people's
_RANK_NAMES = "rank", "process_index", "global_rank"


def is_built_in(sampler: Any) -> bool:
    return type(sampler) in _BUILT_IN


def is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


class SamplerChain:
    """A sampler and those inside it, outermost first."""

    def __init__(self, sampler: Any, dataset: Any) -> None:
        self.members, self._keep = [sampler], _WithoutDatasets(dataset)
        for member in self.members:
            for name in "batch_sampler", "sampler":
                inner = getattr(member, name, None)
                if inner is not None and not any(inner is known for known in self.members):
                    self.members.append(inner)
        self.built_in = all(map(is_built_in, self.members))
        self._roots = Roots(sampler=sampler)

    def set_epoch(self, epoch: int) -> None:
        for member in self.members:
            if callable(getattr(member, "set_epoch", None)):
                member.set_epoch(epoch)

    def epoch_stamp(self) -> tuple[int, int] | None:
        """The sampler's own epoch, with something that tells whether it has been set again."""
        for member in reversed(self.members):
            if hasattr(member, "set_epoch") and isinstance(getattr(member, "epoch", None), int):
                return member.epoch, member.times_set if isinstance(member, HearsEpochs) else 0
        return None

    def counts_unless_told(self) -> bool:
        return any(isinstance(member, MixedSampler) for member in self.members)

    def batch_size(self) -> int | None:
        sizes = (getattr(member, "batch_size", None) for member in self.members)
        return next((size for size in sizes if isinstance(size, int)), None)

    def length(self) -> int | None:
        """Only a built-in one is asked: some samplers shuffle in `__len__`, and this may be in mid-pass."""
        return length_of(self.members[0]) if self.built_in else None

    def samples(self, batched: bool) -> int | None:
        """In a pass, unless only a batch sampler of the user's knows."""
        outer = self.members[0]
        if not batched:
            return length_of(outer)
        return length_of(outer.sampler) if type(outer) is data.BatchSampler else None

    def drops_last(self) -> bool:
        return getattr(self.members[0], "drop_last", False) is True

    def splitter(self) -> Any:
        """The member that gives each of several ranks a share of its own, if there is one."""
        return next((member for member in self.members if (_number(member, _WORLD_NAMES) or 1) > 1), None)

    def part(self, default: Part) -> Part:
        """Whose share the sampler gives, as far as it says."""
        for member in self.members:
            if (world := _number(member, _WORLD_NAMES)) is not None:
                rank = _number(member, _RANK_NAMES)
                return Part(default.rank if rank is None else rank, world)
        return default

    def distributed(self) -> Any:
        """The DistributedSampler whose indices are used as they come, if there is one."""
        outer = self.members[0]
        inner = outer.sampler if type(outer) is data.BatchSampler else outer
        return inner if getattr(type(inner), "__iter__", None) is data.DistributedSampler.__iter__ else None

    def is_its_own(self, name: str, value: Any) -> bool:
        """Whether a member's attribute is something other than the dataset."""
        return name != "data_source" and self._keep.watches(ROOT, value)

    def generators(self) -> dict[str, Any]:
        return Graph(self._roots, self._keep, follows_code=False).generators()

    def snapshot(self, earlier: Snapshot | None = None) -> Snapshot:
        scan, before = Scan(), earlier.graph if earlier else None
        return Snapshot(
            Graph(self._roots, self._keep, scan, before, follows_code=not self.built_in), scan, Viewer.FORKED
        )


def _number(sampler: Any, names: tuple[str, ...]) -> int | None:
    values = (getattr(sampler, name, None) for name in names)
    return next((value for value in values if isinstance(value, int)), None)


class _WithoutDatasets(AttributeFilter):
    """Their edits are looked for anyway."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def attributes(self, owner: Any, path: Path, found: dict[str, Any]) -> dict[str, Any]:
        if path is ROOT:
            return found
        return {name: item for name, item in found.items() if name != "data_source" and self.watches(path, item)}

    def watches(self, path: Path, value: Any) -> bool:
        return value is not self._dataset and not isinstance(value, data.Dataset)


def can_draw_again(snapshot: Snapshot) -> bool:
    """Not if the sampler holds an iterator, which drawing uses up, or anything that cannot be read."""
    held = (
        node.value.value if isinstance(node.value, Filled) else node.value for node in snapshot.graph.nodes.values()
    )
    return not snapshot.unreadable and not any(hasattr(type(value), "__next__") for value in held)
