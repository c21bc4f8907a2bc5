"""A stored folder with records of files and values from a cut opens as hits, and its records are understood."""

import json
import shutil

import numpy as np
import pytest
import samples_with_files as programs
from released_programs import environment, read_all
from samples_with_files import COUNT, SOURCES
from support import ROOT, assert_same

from epochless import cached

STORED = ROOT / "tests" / "samples" / "files-v1"


@pytest.fixture(autouse=True)
def sample(tmp_path, monkeypatch):
    """At another path and with new times, as after `git clone`."""
    if json.loads((STORED / "environment.json").read_text()) != environment():
        pytest.skip("an identity holds bytecode, and the sample is of another Python or torchvision")
    folder = shutil.copytree(STORED, tmp_path / "sample", copy_function=shutil.copy)
    for path in folder, *folder.rglob("*"):
        path.chmod(0o700)
    monkeypatch.chdir(folder)


def loads(name):
    expected, cache = read_all(SOURCES[name]()), cached(SOURCES[name](), directory="folder")
    assert_same(read_all(cache), expected)
    return cache.stats().misses


@pytest.mark.parametrize("name", SOURCES)
def test_every_entry_hits(name):
    assert loads(name) == 0


@pytest.mark.parametrize("name", SOURCES)
def test_the_entries_of_a_replaced_file_do_not(name):
    programs.write_photo(1, seed=99)
    np.save("table.npy", np.arange(COUNT) + 1)
    assert loads(name) == (COUNT if name == "keeps a file" else 1)
