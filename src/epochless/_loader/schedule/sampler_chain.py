"""What the loader needs to know about a sampler, which may be wrapped in batch samplers and shards."""

from typing import Any

from torch.utils import data

from epochless._loader.config import length_of
from epochless._watch import kinds
from epochless._watch.inventory import Inventory
from epochless._watch.snapshot import Snapshot
from epochless._watch.walk import ROOT, Path, Roots


class _HearsEpochs:
    """Frameworks tell the epoch to the sampler and to nothing else, and with `seed=` the loader needs it."""

    epoch = 0
    times_set = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self.times_set += 1


class RandomSampler(_HearsEpochs, data.RandomSampler):
    pass


class SequentialSampler(_HearsEpochs, data.SequentialSampler):
    pass


# These draw from no global generator but torch's, and only up to their first index.
_BUILT_IN = {
    *(data.RandomSampler, data.SequentialSampler, data.WeightedRandomSampler, data.SubsetRandomSampler),
    *(data.DistributedSampler, data.BatchSampler, RandomSampler, SequentialSampler, list, tuple, range),
}


def is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


class SamplerChain:
    """A sampler and those inside it, outermost first."""

    def __init__(self, sampler: Any, dataset: Any) -> None:
        self.members, self._dataset = [sampler], dataset
        for member in self.members:
            for name in "batch_sampler", "sampler":
                inner = getattr(member, name, None)
                if inner is not None and not any(inner is known for known in self.members):
                    self.members.append(inner)
        self.built_in = all(type(member) in _BUILT_IN for member in self.members)
        self._roots = Roots(sampler=sampler)

    def set_epoch(self, epoch: int) -> None:
        for member in self.members:
            if callable(getattr(member, "set_epoch", None)):
                member.set_epoch(epoch)

    def epoch_stamp(self) -> tuple[int, int] | None:
        """The sampler's own epoch, with something that tells whether it has been set again."""
        for member in reversed(self.members):
            if hasattr(member, "set_epoch") and isinstance(getattr(member, "epoch", None), int):
                return member.epoch, member.times_set if isinstance(member, _HearsEpochs) else 0
        return None

    def batch_size(self) -> int | None:
        sizes = (getattr(member, "batch_size", None) for member in self.members)
        return next((size for size in sizes if isinstance(size, int)), None)

    def length(self) -> int | None:
        """Only a built-in one is asked: some samplers shuffle in `__len__`, and this may be in mid-pass."""
        return length_of(self.members[0]) if self.built_in else None

    def generators(self) -> dict[str, Any]:
        return {str(path): generator for path, generator in Inventory(self._roots, self._view).generators.values()}

    def snapshot(self, earlier: Snapshot | None = None) -> Snapshot:
        return Snapshot(self._roots, self._view, earlier)

    def _view(self, value: Any, path: Path) -> dict[str, Any]:
        """Without the dataset, whose edits are looked for anyway."""
        found = kinds.attributes(value)
        if path is ROOT:
            return found
        return {
            name: item
            for name, item in found.items()
            if item is not self._dataset and not isinstance(item, data.Dataset) and name != "data_source"
        }


def holds_an_iterator(chain: SamplerChain, snapshot: Snapshot) -> bool:
    """If so, what the sampler has drawn cannot be drawn again."""
    held = (
        *chain.members,
        *(leaf[0] for leaf in snapshot.leaves.values()),
        *(node.value for node in snapshot.nodes.values()),
    )
    return any(hasattr(type(value), "__next__") for value in held)
