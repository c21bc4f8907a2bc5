"""A `TensorDataset`, a tensor or an array is indexed once for each batch, and gives torch's batches."""

import numpy as np
import pytest
import torch
from support import assert_same
from torch.utils.data import Subset, TensorDataset

from epochless import DataLoader


def numbers(*shape):
    return torch.arange(int(np.prod(shape))).reshape(shape)


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return [field * 2 for field in super().__getitem__(index)]


DATASETS = {
    "pairs": lambda: TensorDataset(numbers(10, 3, 40, 40).float(), numbers(10), numbers(10, 0), numbers(10) > 4),
    "channels last": lambda: TensorDataset(numbers(10, 4, 5, 3).permute(0, 3, 1, 2)),
    "clips with channels last": lambda: numbers(10, 2, 4, 5, 3).permute(0, 1, 4, 2, 3),
    "every other row": lambda: numbers(20, 3).bfloat16()[::2],
    "expanded": lambda: numbers(1, 3).expand(10, 3),
    "uint16": lambda: numbers(10, 3).to(torch.uint16),
    "array": lambda: numbers(10, 3).numpy().astype(np.float16),
    "scalars": lambda: np.arange(10, dtype=np.int32),
    "flags": lambda: np.arange(10) > 4,
    "Fortran": lambda: np.asfortranarray(numbers(10, 3).numpy()),
    "subsets": lambda: Subset(Subset(TensorDataset(numbers(20, 3)), np.arange(20)[::-1]), [-1, *range(9)]),
    "tensor of indices": lambda: Subset(TensorDataset(numbers(20, 3)), torch.arange(10)),
    "subclass": lambda: Doubled(numbers(10, 3)),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("make", DATASETS.values(), ids=DATASETS)
def test_batches_equal_torchs(make, workers):
    def epoch(loader):
        torch.manual_seed(0)
        return list(loader(make(), 4, shuffle=True, num_workers=workers))

    assert_same(epoch(DataLoader), epoch(torch.utils.data.DataLoader))


def test_no_sample_is_made():
    with torch.profiler.profile() as profile:
        list(DataLoader(TensorDataset(numbers(64, 3)), 32))
    assert "aten::stack" not in {event.name for event in profile.events()}


def test_an_index_out_of_range_raises_as_in_torch():
    with pytest.raises(IndexError, match="index 12 is out of bounds"):
        list(DataLoader(np.arange(10), batch_sampler=[[1, 12]]))


def test_gradients_reach_the_dataset():
    weights = torch.ones(4, 2, requires_grad=True)
    next(iter(DataLoader(weights, 2))).sum().backward()
    assert weights.grad.sum() == 4
