"""A Python without sqlite3, and a worker that is kept from the cache."""

import gc
import os
import pickle

import pytest
import torch
from limited import in_a_child, warnings_of_ours
from support import Values, column, run_python, send_output_to, with_workers

from epochless import DataLoader, cached
from epochless._system import posix as system


def test_only_a_folder_needs_sqlite(tmp_path):
    code = """
import sys
sys.modules["_sqlite3"] = None
from epochless import DataLoader, cached, cli
print(*map(int, DataLoader(cached([1, 2]), num_workers=1, multiprocessing_context="fork")))
try:
    cached([1], directory=sys.argv[1])
except ImportError as error:
    print(error)
cli.main(["doctor"])
print("status", cli.main(["ls", sys.argv[1]]))
"""
    cached([1], directory=tmp_path)[0]
    result = run_python("-c", code, tmp_path)
    lines = result.stdout.splitlines()
    assert (lines[0], lines[-1]) == ("1 2", "status 1")
    assert "needs the module sqlite3" in lines[1] and "needs the module sqlite3" in result.stderr
    assert ["sqlite3", "missing"] in map(str.split, lines)


@pytest.mark.skipif(os.geteuid() != 0 or system.FALLBACK, reason="needs to become another user")
@pytest.mark.parametrize("loader", [DataLoader, torch.utils.data.DataLoader], ids=["ours", "torch"])
def test_a_worker_that_cannot_reach_the_cache_says_so(loader, log):
    """As under a launcher that gives up its privileges: /proc then hides the trainer's files from the workers."""
    dataset = Behind(cached(Values([5, 6])), log.path)
    with warnings_of_ours() as given:
        assert column(loader(dataset, **with_workers(1, "forkserver"))) == [5, 6]
    said = "".join(given if loader is DataLoader else log.events())
    assert f"cannot reach the shared memory of process {os.getpid()} (/proc/{os.getpid()}/fd cannot be read" in said


class Behind(torch.utils.data.Subset):
    """Its pickle opens the cache as another user. A fork server's own stderr is that of some earlier test."""

    def __init__(self, cache, stderr):
        self.first = Calls(cached, Values([0]))  # so that no import is left for a user who may not read Python's files
        self.stderr, self.before = Calls(send_output_to, stderr), Calls(os.seteuid, 65534)
        super().__init__(cache, range(len(cache)))
        self.after = Calls(os.seteuid, 0)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_a_pickle_that_outlives_its_cache_does_not_warn():
    def check():
        assert pickle.loads(data)[1] == 2

    data = pickle.dumps(cached([1, 2]))
    gc.collect()
    in_a_child(check)
