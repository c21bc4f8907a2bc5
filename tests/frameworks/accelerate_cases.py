"""Run by test_with_accelerate.py."""

import functools
import itertools
import os
import random
import warnings

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, PartialState, skip_first_batches
from orders import ORDERS
from ranks import everyones, same
from torch.distributed.device_mesh import init_device_mesh
from toys import DRAW, INDEX, LABEL, PROCESS, Rows, Stream, column, content

from epochless import DataLoader, EpochlessWarning
from epochless.integrations.accelerate import prepare

CONFIGS = {
    "map": {},
    "map, seedable": {"use_seedable_sampler": True, "use_stateful_dataloader": True},
    "map, dispatched": {"dispatch_batches": True},
    "stream": {},
    "stream, split": {"split_batches": True},
    "stream, sharded": {"dispatch_batches": False},
}


def build(kind, seed=7, length=24, fatal=None, **options):
    warnings.filterwarnings("ignore", ".* is read again up to where it was", EpochlessWarning)
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**CONFIGS[kind]))
    same(accelerator.num_processes, int(os.environ.get("WORLD_SIZE", 1)))
    dataset = (Rows if "map" in kind else Stream)(length, fatal)
    options = {"shuffle": "map" in kind, "num_workers": 1, "persistent_workers": True} | options
    return accelerator, dataset, prepare(accelerator, DataLoader(dataset, batch_size=2, seed=seed, **options))


def all_indices(batches):
    return sorted(itertools.chain(*everyones(column(batches, INDEX))))


def edits(folder, kind):
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    accelerator, dataset, loader = build(kind, seed=None if kind != "map, seedable" else 7, length=23)
    passes = []
    for label in 1, 2:
        dataset.label = label
        batches, gathered = [], []
        for batch in loader:
            batches.append(batch)
            gathered.append(accelerator.gather_for_metrics(batch))
        same(set(column(batches, LABEL)), {label})
        same(set(all_indices(batches)), set(range(23)))
        if "sharded" not in kind:  # Accelerate cannot tell the padding of a sharded stream without a length
            same(sorted(column(gathered, INDEX)), list(range(23)))
        passes.append(batches)
    same(set(column(passes[0], PROCESS)), set(column(passes[1], PROCESS)))
    same(column(passes[0], INDEX) != column(passes[1], INDEX), "map" in kind)

    dataset.length, batches = 24, []
    for batch in loader:
        batches.append(batch)
        dataset.label = 2 + len(batches)
        loader.sync()
    same([set(column([batch], LABEL)) for batch in batches], [{2 + at} for at in range(len(batches))])
    same(all_indices(batches), list(range(24)))
    assert not accelerator.gradient_state.in_dataloader


def recovery(folder, kind):
    expected = content(build(kind)[2])
    loader = build(kind, fatal=13)[2]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", EpochlessWarning)
        same(content(loader), expected)
    assert sum(everyones(loader.stats().restarts)) >= 1


def resume(folder, kind, seed):
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    accelerator, _, loader = build(kind, seed, length=12)
    whole = []
    for _ in range(3):
        for batch in loader:
            whole.append(batch)
            accelerator.save_state(folder / str(len(whole)))
    accelerator.wait_for_everyone()
    per_pass = len(whole) // 3
    for step in 1, per_pass, 2 * per_pass - 1:
        accelerator, _, loader = build(kind, seed, length=12)
        accelerator.load_state(folder / str(step))
        same((loader.step, loader.epoch), (step, (step - 1) // per_pass))
        rest = [batch for _ in range(step // per_pass, 3) for batch in loader]
        same(content(rest, seed is not None), content(whole[step:], seed is not None))
        if step == per_pass:  # a loop that numbers its epochs finds nothing left of the saved one
            accelerator.load_state(folder / str(step))
            rest = []
            for epoch in range(loader.epoch, 3):
                loader.set_epoch(epoch)
                rest += loader
            same(content(rest, seed is not None), content(whole[step:], seed is not None))
        loader.close()


def steps(folder, kind):
    loader = build(kind, length=12)[2]
    expected = [batch for _ in range(3) for batch in loader]
    accelerator, _, loader = build(kind, length=12, persistent_workers=False)
    found = list(loader.steps(4))
    accelerator.save_state(folder / "state")
    same(len(loader.steps(until=len(expected))), len(expected) - 4)
    found += loader.steps(until=len(expected))
    same(content(found), content(expected))
    same(len(set(column(found, PROCESS))), 1)
    accelerator.wait_for_everyone()
    accelerator.load_state(folder / "state")
    same(content(loader.steps(until=len(expected))), content(expected[4:]))
    next(loader.steps())
    loader.reset()
    next(loader.steps())
    same(loader.epoch, 4)


def placement(folder, kind):
    """The meta device stands for an accelerator: nothing else would put a batch there."""
    accelerator = Accelerator(cpu=True)
    accelerator.state.device = PartialState().device = torch.device("meta")
    loader = prepare(accelerator, DataLoader((Rows if kind == "map" else Stream)(4), batch_size=2, num_workers=1))
    same([batch.device.type for batch in loader.steps(5)], ["meta"] * 5)


def seeded_order(folder):
    """The ranks share out the order that the loader has without Accelerate."""
    loader = build("map")[2]
    plain = DataLoader(Rows(), batch_size=2, shuffle=True, seed=7)
    warnings.filterwarnings("ignore", "seed=7 gives every rank the same order", EpochlessWarning)
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    for _ in range(2):
        same(content(loader, draws=False), content(plain, draws=False)[rank::world])
    loader.set_epoch(0)
    plain.set_epoch(0)
    same(content(loader, draws=False), content(plain, draws=False)[rank::world])


class Shuffled(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(24), 24))


def shared_seeds(folder):
    accelerator, _, loader = build("map", num_workers=0, persistent_workers=False)
    ours, theirs = everyones(column(loader, DRAW))
    assert not set(ours) & set(theirs)

    accelerator.dataloader_config.dispatch_batches = False  # each rank reads the whole stream, and keeps its slices
    for workers in 0, 1:
        loader = prepare(accelerator, DataLoader(Shuffled(), 4, seed=0, num_workers=workers))
        same(sorted(itertools.chain(*everyones(torch.cat(list(loader)).tolist()))), list(range(24)))

    if hasattr(accelerator, "_prepare_device_mesh"):  # ParallelismConfig(tp_size=2) makes this, but only on GPUs
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
        accelerator._prepare_device_mesh = lambda: mesh
        same(*everyones(content(prepare(accelerator, DataLoader(Rows(), 2, shuffle=True, seed=0)))))


def sharded_once(folder):
    accelerator = Accelerator(cpu=True)
    for order in "shuffle", "weighted", "mixed", "Counting":
        for wrap in functools.partial(prepare, accelerator), accelerator.prepare:
            torch.manual_seed(0)
            loader = wrap(DataLoader(Rows(), **ORDERS[order](24, 2), seed=7, shard=True))
            epochs = [list(loader), list(loader)]
            same((order, list(map(all_indices, epochs))), (order, [list(range(24))] * 2))
            assert column(epochs[0], INDEX) != column(epochs[1], INDEX), order
    assert len(prepare(accelerator, DataLoader(Rows(), 2, shard=(accelerator.process_index, 2)))) == 6
    with pytest.raises(ValueError, match="Accelerate would give this process the share"):
        prepare(accelerator, DataLoader(Rows(), 2, shard=(0, 1)))


class OneIsBroken(Rows):
    def __getitem__(self, index):
        if index == 5:
            raise OSError("truncated")
        return self.sample(index)


def bad_sample(folder):
    loader = prepare(Accelerator(cpu=True), DataLoader(OneIsBroken(), 2, max_errors=1))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Loading sample 5", EpochlessWarning)
        same(all_indices(list(loader)), [index for index in range(24) if index != 5])
    same(everyones([error.index for error in loader.errors]), [[5], []])


def misuse(folder):
    accelerator, dataset, loader = build("map")
    assert prepare(accelerator, loader) is loader and accelerator.prepare(loader) is loader
    with pytest.raises(ValueError, match="already prepared"):
        prepare(accelerator, accelerator.prepare(DataLoader(dataset)))
    with pytest.raises(ValueError, match="not the state of a prepared loader"):
        loader.load_state_dict(DataLoader(dataset).state_dict())
    with pytest.raises(RuntimeError, match="one pass at a time"):
        list(zip(loader, loader, strict=True))
    for _ in loader:
        loader.sync()
        break
    same(len(list(loader)), 12)
    same(len(list(skip_first_batches(loader, 5))), 7)
    loader.collate_fn = len
    same(list(loader), [2] * 12)
    with pytest.raises(ValueError, match="without a batch"):
        next(build("map", length=1, drop_last=True)[2].steps())


def is_a_torch_loader(folder):
    accelerator = Accelerator(cpu=True)
    loader = prepare(accelerator, DataLoader(Rows(), 4, seed=0))
    same((isinstance(loader, torch.utils.data.DataLoader), loader.batch_size), (True, 4))
    same(accelerator.prepare(loader) is loader, True)
    accelerator.save_state(folder / "state")
    accelerator.load_state(folder / "state")
    same(column(loader, INDEX), list(range(len(Rows()))))
