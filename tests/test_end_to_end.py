"""The five jobs, under every start method and with 0, 2 and 6 workers."""

import collections
import gc
import http.server
import io
import os
import signal
import threading
import weakref

import pytest
import torch
from PIL import Image
from support import Images, Log, Values, as_list, column, download, image_of, once_each, run_python, with_workers
from workloads import FirstThreeJobs, Gated

from epochless import DataLoader, SharedDict, cached

SETUPS = [(0, None), *((count, method) for method in ("fork", "spawn", "forkserver") for count in (2, 6))]
LOADERS = pytest.mark.parametrize("loader_class", [DataLoader, torch.utils.data.DataLoader], ids=["ours", "torch"])
# Six spawned workers take ten seconds to start, so only one test has them.
every_setup = pytest.mark.parametrize(("workers", "method"), [setup for setup in SETUPS if setup != (6, "spawn")])


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests.append(self.path)
            file = io.BytesIO()
            Image.new("L", (4, 4), int(self.path[1:])).save(file, "PNG")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(file.getvalue())

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests = []
        thread = threading.Thread(target=running.serve_forever, args=(0.01,))
        thread.start()
        yield running
        running.shutdown()
        thread.join()
    download.cache_clear()


@LOADERS
@pytest.mark.parametrize("persistent", [False, True])
@every_setup
def test_caches_memoize_and_shared_dict_load_once(workers, method, persistent, loader_class, server, tmp_path):
    logs = [Log(tmp_path / name) for name in ("fixed", "variable", "dict")]
    dataset = FirstThreeJobs(24, *logs, f"http://127.0.0.1:{server.server_port}", SharedDict())
    loader = loader_class(dataset, 2, shuffle=True, collate_fn=as_list, **with_workers(workers, method, persistent))
    for _ in range(3):
        samples = sorted((sample for batch in loader for sample in batch), key=lambda sample: sample[0][1])
        assert len(samples) == 24
        for index, (fixed, variable, pixel, from_dict) in enumerate(samples):
            assert torch.equal(fixed[0], image_of(index))
            assert torch.equal(variable[0], image_of(index, True))
            assert (pixel, from_dict.tolist()) == (index % 8, [index] * index)
    assert [log.counts() for log in logs] == [once_each(24)] * 3
    assert collections.Counter(server.requests) == {f"/{index}": 1 for index in range(8)}
    assert (dataset.fixed.stats().hits, dataset.fixed.stats().misses) == (48, 24)
    assert (download.cache_info().hits, download.cache_info().misses) == (64, 8)


@LOADERS
@every_setup
def test_cached_dataset_with_the_default_collate(workers, method, loader_class, log):
    loader = loader_class(cached(Images(100, log)), 16, shuffle=True, **with_workers(workers, method, True))
    for _ in range(3):
        batches = list(loader)
        assert sorted(column(batches, 1)) == list(range(100))
        assert all(
            torch.equal(images, torch.stack([image_of(i) for i in labels.tolist()])) for images, labels in batches
        )
    assert log.counts() == once_each(100)


@pytest.mark.parametrize(("workers", "method"), SETUPS)
def test_edits_reach_the_same_workers(workers, method):
    dataset = Values(list(range(12)))
    with DataLoader(dataset, **with_workers(workers, method, True)) as loader:
        pids = column(loader, 1)
        dataset.data = [0] * 12
        batches = list(loader)
        assert (column(batches), column(batches, 1)) == ([0] * 12, pids)
        loader.dataset.data = [7] * 12
        batches = list(loader)
        assert (column(batches), column(batches, 1)) == ([7] * 12, pids)
    assert len(set(pids)) == max(1, workers)


class Alarm(Exception):
    pass


@every_setup
def test_steps(workers, method, tmp_path):
    dataset = Gated(20, tmp_path)
    with DataLoader(dataset, 4, shuffle=True, **with_workers(workers, method)) as loader:
        steps = loader.steps(17)
        assert len(steps) == 17
        seen, references = [], []
        for batch in steps:
            seen += batch[0].tolist()
            references.append(weakref.ref(batch[1]))
        del batch
        assert [reference() for reference in references] == [None] * 17
        passes = [seen[start : start + 20] for start in (0, 20, 40)]
        assert all(sorted(order) == list(range(20)) for order in passes)
        assert len(set(map(tuple, passes))) == 3
        assert (len(seen), loader.step, loader.epoch) == (68, 17, 3)

        assert sorted(seen[60:] + column(loader.steps(until=20))) == list(range(20))
        next(loader.steps())
        loader.reset()
        assert sorted(column(loader.steps(5))) == list(range(20))
        assert (loader.step, loader.epoch) == (26, 5)

        # Loading now waits for a signal to have been handled: first by returning, then by raising.
        def handle(*_):
            handled.append(True)
            if len(handled) == 2:
                dataset.open()
                raise Alarm

        def send():
            for count in (1, 2):
                dataset.wait_for_arrival(lambda count=count: len(handled) == count - 1)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

        handled, dataset.gated = [], True
        previous, sender = signal.signal(signal.SIGUSR1, handle), threading.Thread(target=send)
        try:
            sender.start()
            steps = loader.steps(5)
            with pytest.raises(Alarm):
                next(steps)
            assert sorted(column(steps)) == list(range(20))
        finally:
            sender.join()
            signal.signal(signal.SIGUSR1, previous)


@every_setup
def test_steps_names_why_there_are_no_batches(workers, method):
    loader = DataLoader(Values([1, 2, 3]), 4, drop_last=True, **with_workers(workers, method))
    with loader, pytest.raises(ValueError, match=r"drop_last=True.* 3 samples .*batch_size=4"):
        next(loader.steps())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: DataLoader([]), "dataset is empty"),
        (lambda: DataLoader([1, 2], sampler=iter([0, 1])), "read only once"),
    ],
)
def test_steps_names_other_causes(make, cause):
    with pytest.raises(ValueError, match=cause):
        list(make().steps())


def test_many_entries_need_few_descriptors():
    code = """
import resource, torch, epochless
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
class Small:
    def __len__(self): return 100_000
    def __getitem__(self, index): return torch.tensor([index, -index])
cache = epochless.cached(Small())
for _ in range(2):
    rows = torch.cat(list(epochless.DataLoader(cache, 500, num_workers=6, multiprocessing_context="fork")))
    assert rows[:, 0].tolist() == list(range(100_000)) and not rows.sum(1).any()
kept = [cache[index] for index in range(100_000)]
print(kept[-1].tolist(), cache.stats().misses, cache.stats().entries)
"""
    assert run_python("-c", code).stdout.split() == ["[99999,", "-99999]", "100000", "100000"]


def test_dropping_a_loader_ends_its_workers():
    gc.disable()
    try:
        loader = DataLoader(Values([1, 2]), **with_workers(2, persistent=True))
        pids = column(loader, 1)
        del loader
        assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)
    finally:
        gc.enable()
