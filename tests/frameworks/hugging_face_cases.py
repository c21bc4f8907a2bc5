"""Run by test_with_hugging_face.py."""

import random
import warnings

import datasets
import numpy as np
import psutil
import torch
from PIL import Image
from ranks import same
from torch.utils import data

from epochless import DataLoader, EpochlessWarning, cached


def words():
    return datasets.Dataset.from_dict({"n": list(range(12)), "text": ["x" * (n + 1) for n in range(12)]})


def pad(batch):
    width = max(map(len, batch["text"]))
    return {"padded": [text.ljust(width, ".") for text in batch["text"]]}


def noise(batch):
    return {"n": batch["n"], "noise": [random.random() for _ in batch["n"]]}


def batches(dataset, **options):
    return list(DataLoader(dataset, batch_size=4, collate_fn=list, **options))


def results_equal_the_plain_datasets(folder):
    wrappers = (
        lambda dataset: dataset,
        lambda dataset: data.Subset(dataset, [5, 1, 9, 2, 7]),
        lambda dataset: data.ConcatDataset([dataset, dataset]),
    )
    sources = [
        words(),
        words().shuffle(seed=1).with_transform(pad),
        words().with_transform(pad, columns=["text"]),
        words().with_transform(pad, columns=["text"], output_all_columns=True),
    ]
    for plain in (wrap(source) for source in sources for wrap in wrappers):
        ours, expected = cached(plain), list(data.DataLoader(plain, batch_size=4, collate_fn=list))
        for _ in range(2):
            same(repr(batches(ours)), repr(expected))
        same((ours[3], ours[-1]), (plain[3], plain[-1]))
        same(ours.stats().misses, len(plain))
    plain = words().with_transform(lambda batch: {"text": [text.upper() for text in batch["text"]]})
    for _ in range(2):
        same(list(cached(plain)["text"]), list(plain["text"]))

    tensors = words().with_format("torch", columns=["n"])
    ours = cached(tensors)
    for _ in range(2):
        torch.testing.assert_close(list(DataLoader(ours, batch_size=4)), list(data.DataLoader(tensors, batch_size=4)))


def images_are_decoded_once(folder):
    for number in range(4):
        Image.new("RGB", (6, 4), (number, 0, 0)).save(folder / f"{number}.png")
    plain = datasets.Dataset.from_dict({"image": [str(folder / f"{number}.png") for number in range(4)]})
    plain = plain.cast_column("image", datasets.Image())
    plain.set_transform(lambda batch: {"pixels": [np.array(image).tolist() for image in batch["image"]]})
    ours, expected = cached(plain), batches(plain)
    same(batches(ours, num_workers=1), expected)
    for path in folder.glob("*.png"):
        path.unlink()
    same(batches(ours, num_workers=1), expected)


def a_random_transform_is_never_frozen(folder, start_method):
    source = words()
    ours = cached(source)
    source.set_transform(noise)
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": start_method}
    with DataLoader(ours, batch_size=4, **options) as loader:
        draws = [value for _ in range(2) for batch in loader for value in batch["noise"].tolist()]
        same(len(set(draws)), 24)
        ours.set_transform(pad)
        same(next(iter(loader)), {"padded": ["x...", "xx..", "xxx.", "xxxx"]})
        same(ours.stats().misses, 12)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", EpochlessWarning)
            source.reset_format()
            same(set(next(iter(loader))), {"n", "text"})


ROWS, WIDTH = 512, 2**17


def write_tables(folder):
    rows = {"n": list(range(ROWS)), "blob": [bytes([n % 256]) * WIDTH for n in range(ROWS)]}
    datasets.Dataset.from_dict(rows).save_to_disk(folder / "tables")


def resident(folder):
    regions = [region for region in psutil.Process().memory_maps() if region.path.startswith(str(folder / "tables"))]
    assert regions, "the table is not mapped"
    return sum(region.rss for region in regions)


def tables_are_not_read(folder, first_run):
    """Only the worker loads rows, so any page of the table in this process was read by a look."""
    table = datasets.load_from_disk(folder / "tables")
    sources = [table, table.select([3, 1, 7, 5]).with_transform(noise), datasets.concatenate_datasets([table, table])]
    before = resident(folder)
    for source in sources:
        ours = cached(source, directory=folder / "cache")
        for dataset in source, ours:
            with DataLoader(dataset, sampler=range(4), num_workers=1, persistent_workers=True) as loader:
                for _ in range(2):
                    same([batch["n"].item() for batch in loader], [3, 1, 7, 5] if len(source) == 4 else [0, 1, 2, 3])
                    loader.sync()
                same(loader.stats().updates, 0)
        same(ours.stats().misses, 4 if first_run else 0)
        ours.close()
    assert before < ROWS * WIDTH / 4 and resident(folder) - before < 2**20, (before, resident(folder))
    other = cached(table.select([2, 1, 7, 5]).with_transform(noise), directory=folder / "cache")
    same(other[0]["n"], 2)
    table[:]
    assert resident(folder) >= ROWS * WIDTH, "reading the table does not show"


def streaming(folder):
    def stream():
        return datasets.Dataset.from_dict({"n": list(range(40))}).to_iterable_dataset(4)

    def make(cls, dataset):
        return cls(dataset, batch_size=3, num_workers=2, persistent_workers=True)

    def numbers(batches):
        return [batch["n"].tolist() for batch in batches]

    ours, stock = (make(cls, stream().shuffle(seed=1, buffer_size=4)) for cls in (DataLoader, data.DataLoader))
    passes = []
    for epoch in range(2):
        ours.dataset.set_epoch(epoch)
        stock.dataset.set_epoch(epoch)
        passes.append(numbers(ours))
        same(passes[-1], numbers(stock))
        same(sorted(n for batch in passes[-1] for n in batch), list(range(40)))
    assert passes[0] != passes[1]
    stepped = make(DataLoader, stream().shuffle(seed=1, buffer_size=4))
    same(numbers(stepped.steps(sum(map(len, passes)))), passes[0] + passes[1])

    for step in 5, 19:
        first, second = make(DataLoader, stream()), make(DataLoader, stream())
        list(first.steps(step))
        torch.save(first.state_dict(), folder / "state")
        second.load_state_dict(torch.load(folder / "state", weights_only=True))
        same(numbers(second.steps(16)), numbers(first.steps(16)))
