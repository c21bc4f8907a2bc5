"""The samplers that a loader with `seed=` makes for itself."""

from torch.utils import data


class HearsEpochs:
    """Frameworks tell the epoch to the sampler and to nothing else, and with `seed=` the loader needs it."""

    epoch = 0
    times_set = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self.times_set += 1


class RandomSampler(HearsEpochs, data.RandomSampler):
    """What `shuffle=True` becomes under `seed=`."""


class SequentialSampler(HearsEpochs, data.SequentialSampler):
    """What `shuffle=False` becomes under `seed=`."""
