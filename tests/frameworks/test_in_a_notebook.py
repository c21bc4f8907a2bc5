"""Cells run in a real Jupyter kernel."""

import ast
import queue
import signal
import sys

import pytest
from support import ROOT

jupyter_client = pytest.importorskip("jupyter_client")
pytest.importorskip("ipykernel")

WAIT = 40  # seconds
START = """
import multiprocessing.resource_tracker, os, torch
from epochless import DataLoader, cached, memoize

multiprocessing.resource_tracker.ensure_running()  # or the first test to spawn would seem to leak it
"""


class Notebook:
    def __init__(self, manager, client):
        self._manager, self._client = manager, client

    def run(self, cell, interrupt_at=None, wait=WAIT):
        """The value of the cell's last line, or the name of the error that an interruption gave."""
        request, result, trace = self._client.execute(cell, stop_on_error=False), None, None
        while True:
            try:
                message = self._client.get_iopub_msg(timeout=wait)
            except queue.Empty:
                self._manager.signal_kernel(signal.SIGABRT)  # its stacks go to the test's output
                raise
            kind, content = message["msg_type"], message["content"]
            if kind == "stream" and interrupt_at and interrupt_at in content["text"]:
                self._manager.interrupt_kernel()
            if message["parent_header"].get("msg_id") != request:
                continue
            if kind == "execute_result":
                result = ast.literal_eval(content["data"]["text/plain"])
            elif kind == "error":
                result, trace = content["ename"], "\n".join(content["traceback"])
            elif kind == "status" and content["execution_state"] == "idle":
                assert trace is None or interrupt_at, trace
                return result


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    with pytest.MonkeyPatch.context() as patch:
        for name in "IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR":
            patch.setenv(name, str(folder))
        manager = jupyter_client.KernelManager(ip="127.0.0.1")
        manager.kernel_spec.argv = [
            sys.executable,
            "-Xfaulthandler",
            "-m",
            "ipykernel_launcher",
            "-f",
            "{connection_file}",
        ]
        manager.start_kernel(cwd=str(folder))
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(timeout=WAIT)
        notebook = Notebook(manager, client)
        notebook.run(START)
        yield notebook
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


@pytest.fixture
def notebook(kernel):
    yield kernel
    kernel.run("loader.close()")


FUNCTION = """
@memoize
def load(index):
    return index * {}
"""
DATASET = """
class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return load(index) + {}
"""
LOADER = """
loader = DataLoader({}, batch_size=None, num_workers=1, persistent_workers=True, multiprocessing_context={!r})
list(loader)
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_definitions_in_cells_reach_workers_and_changed_cells_leave_nothing_stale(notebook, method):
    notebook.run(FUNCTION.format(10))
    notebook.run(DATASET.format(1))
    assert notebook.run(LOADER.format("Numbers()", method)) == [1, 11, 21, 31]
    assert notebook.run("list(loader), load(3), load.cache_info().misses") == ([1, 11, 21, 31], 30, 4)

    notebook.run(FUNCTION.format(100))
    assert notebook.run("load(3)") == 300
    assert notebook.run("list(loader)") == [1, 101, 201, 301]

    stored = f"cached(Numbers(), directory='cache-{method}')"
    assert notebook.run(f"loader.close()\nlist(DataLoader({stored}, batch_size=None))") == [1, 101, 201, 301]
    notebook.run(DATASET.format(2))
    assert notebook.run(LOADER.format(stored, method)) == [2, 102, 202, 302]

    notebook.run(FUNCTION.format(1000))
    assert notebook.run("list(loader)") == [2, 1002, 2002, 3002]


def test_workers_follow_a_function_that_a_transform_calls(notebook):
    notebook.run("def scale(x): return x * 2\ndef collate(x): return scale(x)")
    assert notebook.run(LOADER.format("range(3), collate_fn=collate", "fork")) == [0, 2, 4]
    notebook.run("def scale(x): return x * 3")
    assert notebook.run("list(loader)") == [0, 3, 6]


OWN = """
import numpy as np, random

for number in range(4):
    np.save(f"{number}.npy", np.arange(1000) + 1000 * number)

class Clips(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 4

    def __getitem__(self, index):
        wave = np.load(f"{index}.npy")
        return self.transform(wave)

def crop(wave):
    return int(wave[random.randrange(1000)])

train = cached(Clips(crop))
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_class_from_a_cell_is_split(notebook, method):
    notebook.run(OWN)
    first = notebook.run(LOADER.format("train, seed=0", method))
    notebook.run("for number in range(4): os.remove(f'{number}.npy')")
    second = notebook.run("list(loader)")
    assert first != second and [value // 1000 for value in first + second] == [0, 1, 2, 3] * 2
    assert notebook.run("train.transform = lambda wave: int(wave[0])\nlist(loader)") == [0, 1000, 2000, 3000]


EVERY_STYLE = """
import pathlib, sys
sys.path[:0] = {paths!r}
import together

together.check(write_files(pathlib.Path("styles").absolute()), sys.modules["__main__"], "fork")
"""


def test_every_style_is_split_when_it_comes_from_a_cell(notebook):
    split = ROOT / "tests" / "split"
    notebook.run((split / "styles.py").read_text() + "\nloader = DataLoader([])", wait=150)
    notebook.run(EVERY_STYLE.format(paths=[str(split), str(split.parent)]), wait=150)


STUCK = """
class Gated(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == 3:
            with open(gate) as file:  # a pipe: this waits until the other end is closed
                file.read()
        return index

gate = f"gate-{method}"
os.mkfifo(gate)
loader = DataLoader(Gated(), batch_size=None, num_workers=1, persistent_workers=True, multiprocessing_context=method)
seen = list(loader.steps(3))
writer = open(gate, "w")  # returns once the worker is inside the sample
"""
WAITING = """
import sys

def announce(frame, event, function):
    if event == "c_call" and function.__name__ in ("poll", "select"):
        sys.setprofile(None)
        print("waiting", flush=True)

sys.setprofile(announce)
seen += loader.steps(3)
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_an_interrupted_cell_leaves_the_loader_usable(notebook, method):
    notebook.run(f"method = {method!r}" + STUCK)
    assert notebook.run(WAITING, interrupt_at="waiting") == "KeyboardInterrupt"
    notebook.run("os.unlink(gate)\nopen(gate, 'w').close()\nwriter.close()")
    assert notebook.run("seen += loader.steps(3)\nseen, loader.stats().restarts") == ([0, 1, 2, 3, 4, 5], 0)
    assert notebook.run("list(loader)") == [0, 1, 2, 3, 4, 5]
