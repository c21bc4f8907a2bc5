"""A module as people write it, with settings in globals and classes. Spawned workers import it."""

import os
import threading

import numpy as np
import other_module
from other_module import helper, options


class CFG:
    size = 0
    width = 0
    learning_rate = 0.1


SIZE = 0
SETTINGS = {"crop": 0, "epoch": 0}
LABELS = [0, 0]
TABLE = np.zeros(2, int)
LOCK = threading.Lock()
MEMO = {}
LOADS = 0


def first():
    return 0


def second():
    return 1


READ = first


class Base:
    inherited = 0


class Configured(Base):
    """A sample shows every setting."""

    scale = 0

    def __init__(self, log=None):
        self.cfg, self.log = CFG, log

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if self.log:
            self.log.add(index)
        with LOCK:
            own = self.cfg.width, self.scale, type(self).inherited, self.through_a_method()
            return [CFG.size, *own, SETTINGS["crop"], LABELS[1], int(TABLE[1]), READ(), *helper(), other_module.OFFSET]

    def through_a_method(self):
        return SIZE

    def show(self):
        print(CFG.learning_rate, SETTINGS)


class Sharded:
    """Knows the other module's object under a name of its own too."""

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return [options.gain, other_module.options.gain, options.shard]


def with_pid(samples):
    return os.getpid(), samples


class Remembering:
    """Fills and counts globals."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        global LOADS
        LOADS += 1
        memo = MEMO
        if index not in memo:
            memo[index] = index + SIZE
        return memo[index], len(MEMO)


class OnlyRemembering(Remembering):
    """Its samples do not tell how much it remembers."""

    def __getitem__(self, index):
        return super().__getitem__(index)[0], 0
