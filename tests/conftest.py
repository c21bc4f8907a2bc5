"""What every test gets: a check for leaked processes, and the start methods."""

import gc
import multiprocessing
import os
import signal
import weakref

import psutil
import pytest

os.environ["OMP_WAIT_POLICY"] = "passive"  # torch's idle threads would spin on the cores that other tests need
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of some hundred new processes compiles the package
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job, and its children, ignore it

pytest.register_assert_rewrite("support")

import torch  # noqa: E402
from support import Log  # noqa: E402

# Workers of the fork server would otherwise each spend seconds on importing torch.
multiprocessing.set_forkserver_preload(["torch", "torchvision", "epochless"])
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks the network


def pytest_configure():
    from epochless._fast import loading

    loading.has_kernels(wait=True)  # the first time, before pytest's other processes start


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_collection_finish():
    gc.freeze()  # so that no collection goes through all that the tests have imported


def child_processes():
    """Living descendants, without the two servers that multiprocessing keeps for the life of a program."""
    found = []
    for child in psutil.Process().children(recursive=True):
        try:
            command = " ".join(child.cmdline())
            server = "multiprocessing.resource_tracker" in command or "multiprocessing.forkserver" in command
            if child.status() != psutil.STATUS_ZOMBIE and not (server and child.ppid() == psutil.Process().pid):
                found.append(child)
        except psutil.NoSuchProcess:
            pass
    return found


@pytest.fixture(autouse=True)
def no_leaked_process():
    before = set(child_processes())
    yield
    if set(child_processes()) - before:
        gc.collect()
    _, leaked = psutil.wait_procs(set(child_processes()) - before, timeout=5)
    for process in leaked:
        process.kill()
    assert not leaked, f"the test left processes behind: {leaked}"


@pytest.fixture(params=["fork", "spawn", "forkserver"])
def start_method(request):
    return request.param


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "log")


@pytest.fixture(autouse=True)
def no_warning_of_slow_scans(monkeypatch):
    """It depends on how busy the machine is. Its own test sets a threshold."""
    monkeypatch.setattr("epochless._loader.edits._SLOW", float("inf"))


@pytest.fixture(autouse=True)
def no_timing_of_hits(monkeypatch):
    """Most datasets here load as fast as a hit, so a cut would be dropped by chance. Its own test sets a threshold."""
    monkeypatch.setattr("epochless._cache.gains._LEAST_HITS", float("inf"))


@pytest.fixture
def without_calls(monkeypatch):
    """For tests of what becomes of a cut, whose datasets' files would otherwise be cached in any case."""
    monkeypatch.setattr("epochless._cache.by_file.ByFile.of", lambda tiered: None)


@pytest.fixture(autouse=True)
def own_decoded_files(monkeypatch):
    """A cache of an earlier test may still be alive, and would share its files with this one's."""
    monkeypatch.setattr("epochless._cache.decoded._stores", weakref.WeakValueDictionary())
