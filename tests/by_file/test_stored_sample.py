"""Format 1 of decoded files, as `python test_stored_sample.py` has written it into the samples."""

import pickle
import random
import shutil
import sys
from pathlib import Path

import numpy as np

from epochless import cached

SAMPLE = Path(__file__).parents[1] / "samples" / "decoded-1"


class Whole:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return np.load("lent.npy")


class Drawn(Whole):
    def __init__(self, name):
        self.name = name

    def __getitem__(self, index):
        return np.load(random.choice([self.name]))


def test_decoded_files_and_notes_are_found_by_contents(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLE, tmp_path / "copy", copy_function=shutil.copy))
    monkeypatch.setattr("epochless._cache.decoded._version_of", lambda package: "1")
    for name, start in ("own.npy", 0), ("lent.npy", 9):
        cache = cached(Drawn(name), directory="folder")
        assert cache[0].tolist() == list(range(start, start + 99))
        assert (cache.stats().hits, cache.stats().misses) == (1, 0)


def test_a_pickled_stream():
    stream = pickle.loads((SAMPLE / "stream.pickle").read_bytes())
    assert (list(stream), stream.stats().misses) == ([], 0)


if __name__ == "__main__":
    import os

    from torch.utils.data import ChainDataset

    SAMPLE.mkdir()
    os.chdir(SAMPLE)
    sys.modules["epochless._cache.decoded"]._version_of = lambda package: "1"
    np.save("own.npy", np.arange(99)), np.save("lent.npy", np.arange(9, 108))
    for dataset in Drawn("own.npy"), Whole():
        cached(dataset, directory="folder")[0]
    Path("stream.pickle").write_bytes(pickle.dumps(cached(ChainDataset([]))))
