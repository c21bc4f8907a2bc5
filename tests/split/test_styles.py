"""`cached(dataset)` finds the costly, fixed part of the datasets that people write."""

import collections
import contextlib

import cv2
import numpy as np
import pytest
import styles
import together
import torch
from PIL import Image
from styles import COUNT, STYLES
from support import assert_same, with_workers
from together import hidden, listed, seed_all

from epochless import DataLoader, cached

every_style = pytest.mark.parametrize("style", STYLES)


def train(dataset, style, loader_class, after_the_first, **options):
    """Three epochs, and a fourth with another transform."""
    _, name, _, other = STYLES[style]
    seed_all(0)
    loader = loader_class(dataset, 4, shuffle=True, collate_fn=listed, **options)
    epochs = [list(loader)]
    with after_the_first, pytest.MonkeyPatch.context() as patch:
        epochs += list(loader), list(loader)
        patch.setattr(styles if name == "script_transform" else dataset, name, other())
        return [*epochs, list(loader)]


def check(style, root, loader_class, **options):
    make, _, first, _ = STYLES[style]
    oracle = options | ({"multiprocessing_context": "fork"} if options.get("num_workers") else {})
    expected = train(make(root, first()), style, torch.utils.data.DataLoader, contextlib.nullcontext(), **oracle)
    cache = cached(make(root, first()))
    assert_same(train(cache, style, loader_class, hidden(root), **options), expected)
    assert (cache.stats().misses, cache.stats().hits) == (COUNT, 3 * COUNT)


@pytest.mark.parametrize("loader_class", [DataLoader, torch.utils.data.DataLoader], ids=["ours", "torch"])
@pytest.mark.parametrize("workers", [0, 2])
@every_style
def test_epochs_equal_the_plain_datasets_and_need_the_files_once(style, workers, loader_class, root):
    check(style, root, loader_class, **with_workers(workers))


@pytest.mark.timeout(300)
def test_every_style_in_spawned_workers(root):
    together.check(root, styles, "spawn")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_running_workers_follow_a_new_transform_and_keep_the_cache(method, root):
    cache = cached(styles.Frame(root, styles.flips()))
    with DataLoader(cache, 4, **with_workers(2, method, persistent=True)) as loader:
        assert {images.shape[-1] for images, _ in loader} == {16}
        cache.tfms = styles.jitters()
        with hidden(root):
            assert {images.shape[-1] for images, _ in loader} == {12}
        assert loader.stats().restarts == 0


@every_style
def test_each_file_is_decoded_once_but_for_checks(style, root, monkeypatch):
    reads = collections.Counter()

    def counted(read):
        return lambda file, *args, **kwargs: reads.update([getattr(file, "name", file)]) or read(file, *args, **kwargs)

    for module, name in (Image, "open"), (cv2, "imread"), (np, "load"):
        monkeypatch.setattr(module, name, counted(getattr(module, name)))
    make, _, first, _ = STYLES[style]
    cache = cached(make(root, first()))
    reads.clear()
    for _ in range(3):
        list(DataLoader(cache, 4, collate_fn=listed))
    files = len(reads) // COUNT  # for each sample
    assert files and sum(reads.values()) == (COUNT + cache.stats().checks) * files
