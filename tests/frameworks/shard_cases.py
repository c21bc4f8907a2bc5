"""Run by test_shards_across_ranks.py. Each case checks several loaders, since starting the ranks is what costs."""

import functools
import itertools
import types
import warnings

import pytest
import torch
from orders import ORDERS, flat, global_batches
from ranks import everyones, same
from support import StatefulStream
from torch import distributed
from torch.distributed import checkpoint as dcp
from torch.utils import data
from toys import INDEX, Rows, column, content

from epochless import DataLoader, EpochlessWarning, cached
from epochless._cache import jobs
from epochless._loader.ranks import place_in_job


def in_step(batches):
    """As a training loop that exchanges gradients: it fails unless all ranks make the same number of steps."""
    found = []
    for batch in batches:
        assert all(everyones(True)), "another rank has ended its loop"
        found.append(batch)
    assert not any(everyones(False)), "another rank has more steps"
    return found


def one_order(folder):
    rank, world = place_in_job()
    torch.manual_seed(rank)
    for order, options in ORDERS.items():
        alone = DataLoader(range(28), **options(28, 8), seed=0, shard=(0, 1))
        loader = DataLoader(range(28), **options(28, 8 // world), seed=0, shard=True)
        found = global_batches(everyones(in_step(loader) + in_step(loader)))
        same((order, found), (order, global_batches([alone.steps(8)])))


def evaluation(folder):
    for size, workers in (2, 0), (8, 1), (100, 0), (500, 0):
        loader = DataLoader(range(401), size, num_workers=workers, shard=True)
        batches = in_step(loader)
        same(sorted(flat(global_batches(everyones(batches)))), list(range(401)))
        same(len(loader), len(batches))


def seeds_that_are_missing_or_differ(folder):
    with pytest.raises(ValueError, match="needs seed="):
        DataLoader(range(40), 4, shuffle=True, shard=True)
    rank = distributed.get_rank()
    loader = DataLoader(range(40), 4, shuffle=True, seed=rank, shard=True)
    if rank == 0:
        list(loader)
    distributed.barrier()
    if rank == 1:
        with pytest.warns(EpochlessWarning, match="needs one order on all ranks"):
            list(loader)


def make(order, size, workers=0):
    if order == "distributed":
        rank, world = place_in_job()
        sampler = data.DistributedSampler(Rows(62), world, rank)
        return DataLoader(Rows(62), size, sampler=sampler, seed=0, num_workers=workers)
    return DataLoader(Rows(62), **ORDERS[order](62, size), seed=0, shard=True, num_workers=workers)


RESUMED = "shuffle", "weighted", "mixed", "batch sampler", "Counting", "OwnList", "Stateful", "distributed"


def until_preempted(folder, size):
    """Two steps into the second epoch. The run goes on, to record what it would have got."""
    for order in RESUMED:
        loader = make(order, size)
        done = in_step(loader.steps(len(loader) + 2))[-2:]
        state, step = loader.state_dict(), loader.step
        dcp.save({"loader": loader}, checkpoint_id=folder.parent / order)
        record = {"done": flat(everyones(column(done, INDEX))), "next": everyones(content(loader.steps(12)))}
        if distributed.get_rank() == 0:
            torch.save(record | {"state": state, "step": step}, folder.parent / f"{order}.pt")


def resumed(folder, size, exact):
    rank, _ = place_in_job()
    for order, by_dcp in itertools.product(RESUMED, (False, True)):
        saved, loader = torch.load(folder.parent / f"{order}.pt"), make(order, size, workers=int(order == "shuffle"))
        if by_dcp:
            dcp.load({"loader": loader}, checkpoint_id=folder.parent / order)
        else:
            loader.load_state_dict(saved["state"])
        same((loader.step, loader.epoch), (saved["step"], 1))
        with loader:
            if exact:
                same((order, content(in_step(loader.steps(12)))), (order, saved["next"][rank]))
                continue
            rest = in_step(loader)
        same((order, sorted(saved["done"] + flat(everyones(column(rest, INDEX))))), (order, list(range(62))))
        same(loader.step, saved["step"] + len(rest))


class Share(StatefulStream):
    """Each rank reads a stretch of its own, and its state says where in the whole it is."""

    def __init__(self):
        super().__init__(20)
        self.offset = 100 * distributed.get_rank()

    def state_dict(self):
        return {"next": self.offset + self.done}

    def load_state_dict(self, state):
        self.done = state["next"] - self.offset


def streams_in_a_distributed_checkpoint(folder):
    """It keeps one rank's state for each key."""
    new = functools.partial(DataLoader, batch_size=2, seed=0)
    for key in "loader", f"loader{distributed.get_rank()}":
        saver, loader = new(Share()), new(Share())
        list(saver.steps(3))
        dcp.save({key: saver}, checkpoint_id=folder / str(len(key)))
        dcp.load({key: loader}, checkpoint_id=folder / str(len(key)))
        with warnings.catch_warnings():
            if key == "loader":
                warnings.filterwarnings("ignore", "Share is read again up to where it was", EpochlessWarning)
            same(*([batch[0].tolist() for batch in each.steps(10)] for each in (loader, saver)))


class Scaled:
    def __init__(self, scale):
        self.settings = types.SimpleNamespace(scale=scale, local_rank=torch.distributed.get_rank())

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index * self.settings.scale


class AsksForItsRank(Scaled):
    def __getitem__(self, index):
        return torch.distributed.get_rank() * (index > 3)


class Labelled:
    def __init__(self):
        self.labels = [0] * 400

    def __len__(self):
        return 400

    def __getitem__(self, index):
        return self.labels[index]


def relabel(label, worker):
    torch.utils.data.get_worker_info().dataset.labels[327] = label


def edits_stay_on_their_rank(rank):
    in_the_loop, in_workers = cached(Labelled()), cached(Labelled())
    for turn in 1, 0:
        if turn == rank:
            labels = []
            for batch in DataLoader(in_the_loop, 100):
                in_the_loop.labels[327] = rank
                labels += batch.tolist()
            same(labels[327], rank)
            loader = DataLoader(in_workers, 100, num_workers=1, worker_init_fn=functools.partial(relabel, rank))
            same(int(torch.cat(list(loader))[327]), rank)
        torch.distributed.barrier()


def one_cache_for_the_job(folder):
    rank = torch.distributed.get_rank()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*starts again empty")
        edits_stay_on_their_rank(rank)
    caches = cached(Scaled(1)), cached(Scaled(2 + rank)), cached(AsksForItsRank(1))
    for cache in caches * 2:
        for turn in 0, 1:
            if turn == rank:
                same(torch.cat(list(DataLoader(cache, 4))).tolist(), [cache.__wrapped__[at] for at in range(8)])
            torch.distributed.barrier()
    same([(cache.stats().misses, cache.stats().hits) for cache in caches], [(8, 24), (8, 8), (8, 8)])
    torch.distributed.barrier()
    caches[0].settings.scale += rank
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        same(torch.cat(list(DataLoader(caches[0], 4))).tolist(), [at * (1 + rank) for at in range(8)])
    (folder / "job").write_text(jobs.name_of_the_job())
