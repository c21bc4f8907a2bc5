"""Kill workers at random moments, and check that the seeded stream is that of an undisturbed loader.

Some workers kill themselves halfway through writing a message, so that this case never depends on luck.
"""

import argparse
import collections
import faulthandler
import itertools
import os
import random
import signal
import threading
import warnings

import psutil
import torch

from epochless import DataLoader, EpochlessWarning, cached
from epochless._loader.ipc.channel import Channel

HANG = 60  # seconds


class Source:
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return torch.full((3, 64, 64), float(index)), index


def augment(sample):
    return sample[0] + torch.rand(3, 64, 64), sample[1], random.random()


def sometimes_die_while_writing(worker_id):
    chance = random.Random(os.getpid())
    doomed, flush = itertools.count(-chance.randrange(3, 60)), Channel.flush

    def flush_or_die(channel, block):
        if next(doomed) == 0:
            data = channel.outbox[0][0]
            channel.socket.send(data[: chance.randrange(1, len(data))])
            os.kill(os.getpid(), signal.SIGKILL)
        flush(channel, block)

    if chance.random() < 0.3:
        Channel.flush = flush_or_die


def kill_workers(stop, chance, loader):
    """At most three for a batch, or on a busy machine no worker would live to make one."""
    kills = collections.Counter()
    while not stop.wait(chance.random() * 0.2):
        kills[step := loader.step] += 1
        if kills[step] > 3:
            continue
        try:
            chance.choice(psutil.Process().children()).kill()
        except (IndexError, psutil.NoSuchProcess):
            continue


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore", EpochlessWarning)
    torch.set_num_threads(1)

    shared = {"batch_size": 8, "shuffle": True, "seed": options.seed}
    expected = DataLoader(cached(Source(), after=augment), **shared).steps()
    loader = DataLoader(
        cached(Source(), after=augment),
        **shared,
        num_workers=3,
        multiprocessing_context="fork",
        worker_init_fn=sometimes_die_while_writing,
        max_restarts=options.kills * 2,
    )
    stop = threading.Event()
    killer = threading.Thread(target=kill_workers, args=(stop, random.Random(options.seed), loader))
    with loader:
        killer.start()
        try:
            while loader.stats().restarts < options.kills:
                faulthandler.dump_traceback_later(HANG, exit=True)
                pairs = zip(next(loader.steps()), next(expected), strict=True)
                assert all(torch.equal(*pair) for pair in pairs), f"batch {loader.step} differs"
        finally:
            stop.set()
            killer.join()
    faulthandler.cancel_dump_traceback_later()
    assert not psutil.Process().children(), "a worker was left behind"
    print(f"{options.kills:,} kills in {loader.step:,} batches: the stream is identical to an undisturbed one")


if __name__ == "__main__":
    main()
