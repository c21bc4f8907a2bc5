"""The public MixedSampler.

Each part's samples stand on a ring, in a random order that depends only on the seed. An epoch takes the next
stretch of each ring and shuffles it. So how far each ring has been read is all that one epoch hands to the next.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils import data

from epochless._loader.arguments import as_int
from epochless._loader.schedule.samplers import HearsEpochs
from epochless._loader.seeding import derive_seed

_Mix = tuple[int, list[int], list[int]]  # an epoch, and for each part the draws before that epoch and in it


class MixedSampler(HearsEpochs, data.Sampler[int]):
    """Draws from the parts of a ConcatDataset by weight, each part without repeats until it is used up.

    A part that one epoch does not use up goes on in the next.

    Args:
        weights: each part's share of an epoch, whatever its size. They need not add up to 1.
        num_samples: in one epoch, over all ranks. By default, as many as the dataset has.
        seed: decides the order, together with the epoch.
    """

    def __init__(
        self,
        concat_dataset: data.ConcatDataset[Any],
        weights: Iterable[float],
        *,
        num_samples: int | None = None,
        seed: int = 0,
    ) -> None:
        if not hasattr(concat_dataset, "cumulative_sizes"):
            raise TypeError(
                f"MixedSampler takes a ConcatDataset, not a {type(concat_dataset).__name__}. "
                "Pass ConcatDataset([first, second]), and give the same object to the DataLoader."
            )
        self.data_source = concat_dataset
        self.num_samples = None if num_samples is None else as_int(num_samples, "num_samples")
        self.seed = as_int(seed, "seed", negative=True)
        self.weights = weights
        self._first_weights = list(self._weights)
        self._latest: _Mix | None = None
        self._resumed: _Mix | None = None  # a checkpoint's epoch, to be drawn next as it was drawn then
        self._times_set_at_latest = -1

    @property
    def weights(self) -> list[float]:
        """One for each part. Assign it or edit it in place, and the next epoch follows."""
        return self._weights

    @weights.setter
    def weights(self, weights: Iterable[float]) -> None:
        self._weights = self._checked(weights)

    def __len__(self) -> int:
        return len(self.data_source) if self.num_samples is None else self.num_samples

    def __iter__(self) -> Iterator[int]:
        resumed, self._resumed = self._resumed, None
        epoch, before, counts = self._latest = resumed if resumed and resumed[0] == self.epoch else self._next_mix()
        self._times_set_at_latest = self.times_set
        chance = self._generator("order", epoch)
        parts = chance.permutation(np.repeat(np.arange(len(counts)), counts))
        order, first = np.empty(len(parts), np.int64), 0
        for part, size in enumerate(self._sizes()):
            if counts[part]:
                ring = self._generator("ring", part).permutation(size)
                order[parts == part] = first + ring[_stretch(before[part], counts[part], size, chance)]
            first += size
        yield from order.tolist()

    def _next_mix(self) -> _Mix:
        weights = self._checked(self._weights)
        if self._times_set_at_latest == self.times_set:  # nobody has told it the epoch, as under torch's loader
            self.epoch += 1
        epoch, before = 0, [0] * len(weights)
        if self._latest is not None and self._latest[0] <= self.epoch and len(self._latest[1]) == len(weights):
            epoch, before, counts = self._latest
            if epoch < self.epoch:
                epoch, before = epoch + 1, np.add(before, counts).tolist()
        for skipped in range(epoch, self.epoch):
            before = np.add(before, self._counts(weights, skipped)).tolist()
        return self.epoch, before, self._counts(weights, self.epoch)

    def _counts(self, weights: list[float], epoch: int) -> list[int]:
        """Each is its exact share rounded up or down, by chance, so that a share of under one sample is not lost."""
        shares = np.cumsum(weights)
        ends = np.floor(shares / shares[-1] * len(self) + self._generator("counts", epoch).random()).astype(np.int64)
        return list(map(int, np.diff(np.minimum(ends, len(self)), prepend=0)))

    def _generator(self, purpose: str, number: int) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.seed, purpose, int(number)))

    def _sizes(self) -> list[int]:
        return list(map(int, np.diff(self.data_source.cumulative_sizes, prepend=0)))

    def _checked(self, weights: Iterable[float]) -> list[float]:
        sizes = self._sizes()
        try:
            if isinstance(weights, str | dict):
                raise TypeError
            values = [float(weight) for weight in weights]
        except (TypeError, ValueError):
            raise TypeError(f"weights must be a list of numbers, one for each part, not {weights!r}.") from None
        if len(values) != len(sizes):
            raise ValueError(f"The dataset has {len(sizes)} parts, but there are {len(values)} weights. Give one each.")
        if not all(0 <= value < math.inf for value in values) or not any(values):
            raise ValueError(f"weights must be finite and not negative, and one must be above 0, but are {values}.")
        for part, (value, size) in enumerate(zip(values, sizes, strict=True)):
            if value and not size:
                raise ValueError(f"Part {part} of the dataset is empty, so its weight must be 0, not {value}.")
        return values

    def _epochless_remembers_(self, this_pass: bool) -> dict[str, Any]:
        """The attributes that a checkpoint sets: to draw the latest epoch again, or to draw those after it."""
        if this_pass:
            return {"_resumed": self._latest}
        edited = {} if self._weights == self._first_weights else {"weights": self._checked(self._weights)}
        return {"_latest": self._latest, **edited}


def _stretch(start: int, count: int, size: int, chance: np.random.Generator) -> NDArray[np.int64]:
    """Places on a ring, shuffled, but never across a full turn, counted from the ring's start or from `start`."""
    steps = np.arange(count)
    places = start % size + steps
    shuffled: NDArray[np.int64] = places[np.argsort(places // size + steps // size + chance.random(count))] % size
    return shuffled
