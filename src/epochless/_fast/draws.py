"""The random numbers of crops and flips.

A small `randint` and a float32 `rand` each take one 32-bit word from torch's generator, and keep its remainder by
their range. So the words of a whole batch can be taken in one call.
"""

import math
from typing import Any

import numpy as np
import torch

_FRACTIONS = 2**24  # that `rand` chooses among
_TRIES = 10  # at a box that fits, after which the largest one in the middle is taken


class Draws:
    """For one sample, from torch's generator."""

    def below(self, limit: int) -> Any:
        return torch.randint(limit, ()).item()

    def chance(self, probability: float) -> Any:
        """`probability` is rounded to float32."""
        return self.below(_FRACTIONS) < probability * _FRACTIONS


class Boxes:
    """Draws the box of torchvision's RandomResizedCrop, with a third of its calls into torch."""

    def __init__(self, scale: Any, ratio: Any) -> None:
        self._scale, self._ratio = (scale[0], scale[1]), (min(ratio), max(ratio))
        self.log_ratio = torch.tensor(ratio).log().tolist()[:2]

    def draw(self, height: int, width: int, draws: Draws) -> tuple[int, int, int, int]:
        """The top, left, height and width."""
        number = torch.empty(1)
        for _ in range(_TRIES):
            area = height * width * number.uniform_(*self._scale).item()
            ratio = number.uniform_(*self.log_ratio).exp_().item()
            down, across = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < down <= height and 0 < across <= width:
                return draws.below(height - down + 1), draws.below(width - across + 1), down, across
        narrowest, widest = self._ratio
        down = round(width / narrowest) if width / height < narrowest else height
        across = round(height * widest) if width / height > widest else width
        return (height - down) // 2, (width - across) // 2, down, across


class Rehearsal(Draws):
    """Notes the ranges that one sample asks for, and draws nothing."""

    def __init__(self) -> None:
        self.limits: list[int] = []

    def below(self, limit: int) -> Any:
        self.limits.append(limit)
        return np.zeros(1, np.int64)


class BatchDraws(Draws):
    """For each of `count` samples in turn, the draws that a rehearsal has noted."""

    def __init__(self, limits: list[int], count: int, generator: torch.Generator | None = None) -> None:
        total = len(limits) * count
        pairs = torch.empty(total // 2, dtype=torch.int64).random_(-(2**63), None, generator=generator).numpy()
        words = np.empty(total, np.int64)
        words[0 : total - 1 : 2], words[1::2] = (pairs >> 32) & 0xFFFFFFFF, pairs & 0xFFFFFFFF
        if total % 2:
            words[-1] = torch.randint(limits[-1], (), generator=generator).item()
        self._columns = iter((words.reshape(count, len(limits)) % np.array(limits, np.int64)).T)

    def below(self, limit: int) -> Any:
        return next(self._columns)


def can_be_batched() -> bool:
    """Whether this version of torch draws as `BatchDraws` takes it to."""
    ours, theirs = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
    limits = [9, _FRACTIONS, 1000]
    draws = BatchDraws(limits, 5, ours)
    found = np.stack([draws.below(limit) for limit in limits], 1).ravel().tolist()
    expected = [torch.randint(limit, (), generator=theirs).item() for limit in limits * 5]
    return found == expected and torch.equal(ours.get_state(), theirs.get_state())
