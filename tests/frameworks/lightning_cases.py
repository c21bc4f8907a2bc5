"""Run by test_with_lightning.py."""

import collections
import functools
import itertools
import os

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from orders import Counting
from ranks import everyones, same
from torch.utils import data
from toys import INDEX, LABEL, PROCESS, Rows, Stream, column, content

from epochless import DataLoader, EpochlessWarning, cached


def world():
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def placement():
    os.environ["WORLD_SIZE"] = str(world())  # Lightning deletes it after each run
    return {"accelerator": "cpu", "devices": world(), "strategy": "ddp" if world() > 1 else "auto"}


def make_loader(seed=7, workers=1):
    options = {"num_workers": workers, "persistent_workers": workers > 0, "max_restarts": 5, "unwatched": ["fatal"]}
    return DataLoader(Rows(), batch_size=2, shuffle=True, seed=seed, **options)


def check_options(loader):
    same((type(loader), loader.seed, loader.max_restarts, loader.unwatched), (DataLoader, 7, 5, ["fatal"]))


class Model(lightning.LightningModule):
    def __init__(self, edits=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.edits, self.seen = edits, collections.defaultdict(list)

    def on_train_epoch_start(self):
        self.used = self.trainer.train_dataloader
        if self.edits:
            self.used.dataset.label = self.current_epoch + 1

    def training_step(self, batch):
        self.seen[self.current_epoch].append(batch.tolist())
        return self.weight * batch[0, INDEX]

    def validation_step(self, batch):
        self.seen["validation"].append(batch.tolist())

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class CountsItsSteps(Model):
    def configure_optimizers(self):
        self.total = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


class ModelWithHook(Model):
    def train_dataloader(self):
        return make_loader()


def trainer(folder=None, **options):
    saving = [ModelCheckpoint(folder, "{step}", **options.pop("saves"), save_top_k=-1)] if folder else []
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(**placement(), **quiet, callbacks=saving, enable_checkpointing=bool(folder), **options)


def check_epochs(epochs):
    """Each has every sample once over the ranks, a new order, and the label that was set at its start."""
    for number, batches in enumerate(epochs):
        same(sorted(index for share in everyones(column(batches, INDEX)) for index in share), list(range(24)))
        same(set(column(batches, LABEL)), {number + 1})
    same(len({tuple(column(batches, INDEX)) for batches in epochs}), len(epochs))
    workers = {pid for batches in epochs for pid in column(batches, PROCESS)}
    assert len(workers) == 1 and os.getpid() not in workers, workers


def edits_and_options(folder, in_hook):
    lightning.seed_everything(0, workers=True)
    model, fitting = (ModelWithHook if in_hook else Model)(edits=True), trainer(max_epochs=3)
    fitting.fit(model, None if in_hook else make_loader(), DataLoader(Rows(), batch_size=2, num_workers=1))
    check_options(model.used)
    check_epochs([model.seen[epoch] for epoch in range(3)])
    same(len(model.seen["validation"]), 2 + 3 * 12 // world())
    predicted = fitting.predict(model, DataLoader(Rows(), batch_size=2, num_workers=1, seed=7))
    same(column(predicted, INDEX), list(range(fitting.global_rank, 24, world())))


def flat(model):
    return [batch for batches in model.seen.values() for batch in batches]


def two_runs(folder, when, limit, make, model=Model):
    """An uninterrupted run, one from its checkpoint, and the step at which that was saved."""
    per_epoch = 12 // world()
    step = per_epoch + 2 if when == "mid-epoch" else 2 * per_epoch
    saves = {"save_on_train_epoch_end": True} if when == "epoch end" else {"every_n_train_steps": step}
    length = {limit: 4 if limit == "max_epochs" else 4 * per_epoch}
    whole, resumed = model(), model()
    torch.manual_seed(0)
    trainer(folder, saves=saves, **length).fit(whole, make())
    torch.manual_seed(1)
    trainer(**length).fit(resumed, make(), ckpt_path=folder / f"step={step}.ckpt")
    same(len(flat(whole)), 4 * per_epoch)
    return whole, resumed, step


def resume(folder, when, limit, seed, workers):
    whole, resumed, step = two_runs(folder, when, limit, lambda: make_loader(seed, workers))
    same(content(flat(resumed), seed is not None), content(flat(whole)[step:], seed is not None))


def resume_with_estimated_steps(folder, *setups):
    for number, (when, seed) in enumerate(setups):
        make = functools.partial(make_loader, seed, workers=0)
        whole, resumed, step = two_runs(folder / str(number), when, "max_epochs", make, CountsItsSteps)
        same(content(flat(resumed), seed is not None), content(flat(whole)[step:], seed is not None))


def resume_where_an_epoch_cut_a_pass_short(folder):
    for model in Model, CountsItsSteps:
        whole, resumed, options = model(), model(), {"max_epochs": 3, "limit_train_batches": 5}
        trainer(folder / model.__name__, saves={"every_n_train_steps": 5}, **options).fit(whole, make_loader(7, 0))
        trainer(**options).fit(resumed, make_loader(7, 0), ckpt_path=folder / model.__name__ / "step=5.ckpt")
        same(content(flat(resumed)), content(flat(whole)[5:]))
        trainer(folder / model.__name__, saves={"every_n_train_steps": 7}, **options).fit(model(), make_loader(7, 0))
        trainer(**options).fit(resumed := model(), make_loader(7, 0), ckpt_path=folder / model.__name__ / "step=7.ckpt")
        same(content(flat(resumed)), content(flat(whole)[7:]))


def stream_with_estimated_steps(folder):
    """Lightning has taken a batch from a stream without a length before it knows that it resumes."""
    trainer(folder, saves={"every_n_train_steps": 3}, max_steps=3).fit(CountsItsSteps(), DataLoader(Stream(), 2))
    with pytest.warns(EpochlessWarning) as caught:
        trainer(max_epochs=1).fit(CountsItsSteps(), DataLoader(Stream(), 2), ckpt_path=folder / "step=3.ckpt")
    assert any("without that property" in str(warning.message) for warning in caught)


def resume_at_epoch_end_by_steps(folder):
    """Lightning ends the next epoch after one batch, with torch's loader too. The orders are still the right ones."""
    whole, resumed, _ = two_runs(folder / "ours", "epoch end", "max_steps", make_loader)
    _, stock, _ = two_runs(folder / "stock", "epoch end", "max_steps", lambda: data.DataLoader(Rows(), batch_size=2))
    same(list(map(len, resumed.seen.values())), list(map(len, stock.seen.values())))
    first, second = list(resumed.seen.values())[:2]
    same(content(first), content(whole.seen[2][: len(first)]))
    same(content(second), content(whole.seen[3]))


def fabric(folder, seed):
    fabric = lightning.Fabric(**placement())
    fabric.launch()
    loader, epochs = fabric.setup_dataloaders(make_loader(seed)), []
    if seed is not None:
        check_options(loader._dataloader)
    for epoch in range(3):
        loader.dataset.label = epoch + 1
        epochs.append([])
        for batch in loader:
            epochs[-1].append(batch)
            fabric.save(folder / f"{epoch}-{len(epochs[-1])}", {"loader": loader})
        fabric.save(folder / f"{epoch}-end", {"loader": loader})
    check_epochs(epochs)

    for name, left in [
        ("1-2", [epochs[1][2:], epochs[2]]),
        ("0-end", epochs[1:]),
        (f"0-{len(epochs[0])}", epochs[1:]),
    ]:
        loader = fabric.setup_dataloaders(make_loader(seed))
        fabric.load(folder / name, {"loader": loader})
        for label, expected in enumerate(left, 2):
            loader.dataset.label = label
            same((name, content(loader, seed is not None)), (name, content(expected, seed is not None)))


def shards():
    """Loaders with shard=True, for ranks that Lightning would give a DistributedSampler."""
    options = {"seed": 7, "shard": True}
    yield lambda: DataLoader(Rows(23), 2, shuffle=True, **options)
    yield lambda: DataLoader(Rows(23), 2, sampler=data.WeightedRandomSampler(range(1, 24), 23, False), **options)
    yield lambda: DataLoader(Rows(99), 2, sampler=data.RandomSampler(range(99), True, 23), **options)
    yield lambda: DataLoader(Rows(23), 2, sampler=Counting(23), **options)
    yield lambda: DataLoader(
        Rows(23), batch_sampler=data.BatchSampler(data.RandomSampler(range(23)), 2, False), **options
    )


def sharded_once(folder):
    """Each rank gets what it gets without Lightning: nothing is split again, and nothing is padded."""
    for number, make in enumerate(shards()):
        for replaces in True, False:
            whole, resumed, place = Model(), Model(), folder / f"{number}{replaces}"
            options = {"max_epochs": 2, "use_distributed_sampler": replaces, "num_sanity_val_steps": 0}
            trainer(place, saves={"every_n_train_steps": 8}, **options).fit(
                whole, make(), DataLoader(Rows(7), 2, shard=True)
            )
            validated = whole.seen.pop("validation")
            same(sorted(itertools.chain(*everyones(column(validated, INDEX)))), sorted([*range(7)] * 2))
            same((number, content(flat(whole))), (number, content(make().steps(12))))
            trainer(**options).fit(resumed, make(), ckpt_path=place / "step=8.ckpt")
            same(content(flat(resumed)), content(flat(whole)[8:]))
    predicted = trainer().predict(Model(), DataLoader(Rows(7), 2, shard=True))
    same(sorted(itertools.chain(*everyones(column(predicted, INDEX)))), list(range(7)))
    fabric = lightning.Fabric(**placement())
    fabric.launch()
    for make in shards():
        loader = fabric.setup_dataloaders(make())
        same(content([*loader, *loader]), content(make().steps(12)))


def resizable(size, shard):
    return DataLoader(Rows(48), size, shuffle=True, seed=7, shard=shard)


def until_preempted(folder):
    """Two steps of four samples."""
    for shard in True, False:
        model, place = Model(), folder.parent / str(shard)
        trainer(place, saves={"every_n_train_steps": 2}, max_steps=2).fit(model, resizable(2, shard))
        done = list(itertools.chain(*everyones(column(flat(model), INDEX))))
        if model.global_rank == 0:
            torch.save(done, place / "done.pt")


def resumed_on_other_ranks(folder, shard):
    """Without shard=, Lightning has put in a DistributedSampler."""
    place = folder.parent / str(shard)
    for model in Model, CountsItsSteps:
        trainer(max_epochs=1).fit(resumed := model(), resizable(1, shard), ckpt_path=place / "step=2.ckpt")
        rest = itertools.chain(*everyones(column(flat(resumed), INDEX)))
        same(sorted([*torch.load(place / "done.pt"), *rest]), list(range(48)))
        with pytest.warns(EpochlessWarning, match="Lightning counts an epoch in steps"):
            trainer(max_epochs=1).fit(model(), resizable(8 // world(), shard), ckpt_path=place / "step=2.ckpt")


class Scaled(data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 8

    def __getitem__(self, index):
        with open("loads", "a") as file:
            file.write("x")
        return self.transform(torch.tensor([float(index)]))


class OwnsItsFunctions(lightning.LightningDataModule):
    """Through `trainer` it holds the model, the optimizer and the loader's iterator."""

    def __init__(self, method):
        super().__init__()
        self.method, self.divisor = method, 8

    def scale(self, value):
        return value / self.divisor

    def gather(self, rows):
        return torch.tensor([[row, self.trainer.current_epoch, 0, os.getpid()] for row in rows], dtype=torch.float64)

    def train_dataloader(self):
        options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": self.method}
        return DataLoader(cached(Scaled(self.scale)), 4, collate_fn=self.gather, **options)


def methods_of_a_data_module(folder, method):
    model = Model()
    (fitted := trainer(max_epochs=3)).fit(model, datamodule=OwnsItsFunctions(method))
    for epoch in range(3):
        rows = [row for batch in model.seen[epoch] for row in batch]
        same([row[:2] for row in rows], [[index / 8, epoch] for index in range(8)])
    same(len({row[PROCESS] for batches in model.seen.values() for batch in batches for row in batch}), 1)
    stats = fitted.train_dataloader.dataset.stats()
    same((stats.misses, os.path.getsize("loads")), (8, 8 + stats.checks))


class WithABadRow(Rows):
    def __getitem__(self, index):
        if index == 3:
            raise OSError("image file is truncated")
        return super().__getitem__(index)


def validation_after_a_failed_batch(folder):
    model, loader = Model(), DataLoader(WithABadRow(), max_errors=1)
    with pytest.warns(EpochlessWarning):
        trainer(max_epochs=1, num_sanity_val_steps=0).fit(model, loader, DataLoader(Rows()))
    same((len(model.seen[0]), len(model.seen["validation"])), (len(loader), len(loader)))


def options_of_a_subclass(folder):
    class Project(DataLoader):
        def __init__(self, dataset, **kwargs):
            super().__init__(dataset, max_restarts=7, **kwargs)

    options = {"seed": 5, "shard": True, "max_errors": 2, "unwatched": ["log"]}
    fabric = lightning.Fabric(**placement())
    fabric.launch()
    original = Project(Rows(), batch_size=2, shuffle=True, **options)
    rebuilt = fabric.setup_dataloaders(original)._dataloader
    same((rebuilt is original, {name: getattr(rebuilt, name) for name in options}), (False, options))
    same(sorted(itertools.chain(*everyones(column(rebuilt, INDEX)))), list(range(len(Rows()))))
