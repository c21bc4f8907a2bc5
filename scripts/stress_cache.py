"""Kill readers and writers of every shared structure at random moments.

Fails on a torn value, a hang, a wrong count, or anything left behind.
"""

import argparse
import faulthandler
import gc
import multiprocessing
import os
import random
import signal
import time

import numpy as np
import psutil

from epochless import SharedDict, cached, memoize
from epochless._cache import gains

gains._LEAST_HITS = 2**62  # these values are made as fast as they are read, and must be cached all the same

KEYS = 400
PROCESSES = 4
HANG = 60  # seconds


def value_of(key, turn=0):
    """Never zero, which is what lost memory reads as."""
    return np.full(1 + (key * 7919 + turn * 104729) % 30_000, key * 1000 + turn + 1, np.int32), turn


def check(key, value):
    assert np.array_equal(value[0], value_of(key, value[1])[0]), f"the value of {key} is torn"


class Source:
    def __len__(self):
        return KEYS

    def __getitem__(self, key):
        return value_of(key)


def work(seed, cache, function, shared, operations, slot):
    chance = random.Random(seed)
    while True:
        key, action = chance.randrange(KEYS), chance.randrange(100)
        if action < 25:
            keys = chance.sample(range(KEYS), 10)
            for one, value in zip(keys, cache.__getitems__(keys), strict=True):
                check(one, value)
        elif action < 50:
            check(key, function(key))
        elif action < 70:
            shared[key] = value_of(key, chance.randrange(1000))
        elif action < 80:
            check(key, shared.setdefault(key, value_of(key)))
        elif action < 92:
            check(key, shared.pop(key, value_of(key)))
        elif action < 98:
            cache.invalidate(chance.sample(range(KEYS), 20))
        elif chance.random() < 0.2:
            chance.choice([cache.invalidate, function.cache_clear, shared.clear])()
        operations[slot] += 1


def stress(kills, seed):
    context, chance = multiprocessing.get_context("fork"), random.Random(seed)
    cache, function, shared = cached(Source()), memoize(lambda key: value_of(key)), SharedDict()
    operations = context.RawArray("q", PROCESSES)

    def start(slot):
        process = context.Process(target=work, args=(chance.random(), cache, function, shared, operations, slot))
        process.start()
        return process

    def kill(process):
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL, "a process failed by itself"
        process.close()

    running = {slot: start(slot) for slot in range(PROCESSES)}
    try:
        for _ in range(kills):
            faulthandler.dump_traceback_later(HANG, exit=True)
            slot = chance.randrange(PROCESSES)
            before = operations[slot]
            while operations[slot] == before and running[slot].is_alive():  # it is not stuck behind a dead one
                time.sleep(0.001)
            faulthandler.cancel_dump_traceback_later()
            time.sleep(chance.random() * 0.01)
            kill(running.pop(slot))
            running[slot] = start(slot)
    finally:
        for process in running.values():
            kill(process)

    faulthandler.dump_traceback_later(HANG, exit=True)
    for key in range(KEYS):
        check(key, cache[key])
        check(key, function(key))
    for key, value in shared.items():
        check(key, value)
    assert cache.stats().entries == function.cache_info().entries == KEYS
    assert len(shared) == len(list(shared))
    faulthandler.cancel_dump_traceback_later()
    return sum(operations)


def traces():
    """This process's shared files and children, and anything of ours in the usual folders."""
    gc.collect()
    links = [os.readlink(entry.path) for entry in os.scandir("/proc/self/fd")]
    files = [name for name in os.listdir("/dev/shm") if "epochless" in name]
    return [link for link in links if "epochless" in link or "/#" in link], files, psutil.Process().children()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    before = traces()
    operations = stress(options.kills, options.seed)
    assert traces() == before, f"left behind: {traces()}"
    print(f"{options.kills:,} kills in {operations:,} operations: no torn value, no hang, nothing left behind")


if __name__ == "__main__":
    main()
