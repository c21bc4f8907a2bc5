"""`threads=`: misses load together, batches stay the same, and a source that cannot take it is loaded serially."""

import functools
import os
import random
import signal
import sqlite3
import subprocess
import sys
import tarfile
import threading
import time
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_same, environment, once_each, wait_until, with_workers, write_script
from torch.utils.data import Subset
from torchvision import datasets, transforms

from epochless import DataLoader, EpochlessWarning, cached
from epochless._verify import thread_safety
from epochless._verify.holdings import Holdings

ALONE = 16  # samples that the server answers at once, since a process makes its first loads alone


class Answer(BaseHTTPRequestHandler):
    def do_GET(self):
        index = int(self.path[1:])
        self.server.asked.append(index)
        self.server.before_answering(index)
        self.send_response(503 if index in self.server.unavailable else 200)
        self.end_headers()
        self.wfile.write(bytes([index] * 6))

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size, unavailable = 64, ()

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Answer)
        self.asked, self.url = [], f"http://127.0.0.1:{self.server_port}"
        self.before_answering = lambda index: None

    def answer_only_when_asked_by(self, count):
        """A time-out breaks the barrier, which the test then sees."""
        barrier = threading.Barrier(count, timeout=60)
        self.before_answering = lambda index: index < ALONE or barrier.wait()
        return barrier


@pytest.fixture
def server():
    with Server() as running:
        thread = threading.Thread(target=running.serve_forever, args=(0.01,))
        thread.start()
        yield running
        running.shutdown()
        thread.join()


@pytest.fixture(autouse=True)
def short_lived_threads(monkeypatch):
    monkeypatch.setattr("epochless._cache.thread_pool._IDLE_SECONDS", 0.05)
    yield
    wait_until(lambda: "epochless-load" not in [thread.name for thread in threading.enumerate()])


class Web:
    def __init__(self, url, length):
        self.url, self.length = url, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        with build_opener(ProxyHandler({})).open(f"{self.url}/{index}") as response:
            wave = torch.tensor(list(response.read()), dtype=torch.float32)
        return wave + torch.rand(6) * random.random(), index


def epochs(loader_class, dataset, count=2, **options):
    torch.manual_seed(0)
    random.seed(0)
    loader = loader_class(dataset, **{"batch_size": 16} | options)
    return [list(loader) for _ in range(count)], random.random()


plain = functools.partial(epochs, torch.utils.data.DataLoader)


@pytest.mark.parametrize("loader_class", [DataLoader, torch.utils.data.DataLoader], ids=["ours", "torch"])
@pytest.mark.parametrize("workers", [0, 1])
def test_misses_load_together_and_give_the_same_batches(server, loader_class, workers):
    expected = plain(Web(server.url, 64), num_workers=workers)
    barrier, cache = server.answer_only_when_asked_by(8), cached(Web(server.url, 64), threads=8)
    assert_same(epochs(loader_class, cache, num_workers=workers), expected)
    assert not barrier.broken
    assert (cache.stats().misses, cache.stats().hits) == (64, 64)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_loads_across_the_batches_that_it_was_given(server, method):
    cache = cached(Web(server.url, 32), threads=16)
    barrier = server.answer_only_when_asked_by(16)
    batches = [list(range(ALONE)), *([index, index + 1] for index in range(ALONE, 32, 2))]
    loader = DataLoader(Subset(cache, range(32)), batch_sampler=batches, prefetch_factor=9, **with_workers(1, method))
    assert [indices.tolist() for _, indices in loader] == batches
    assert not barrier.broken
    assert (cache.stats().misses, cache.stats().hits) == (32, 0)


@pytest.mark.parametrize("workers", [0, 2])
def test_warm_uses_them(server, workers):
    everyone_has_asked = threading.Barrier(4, timeout=60)
    server.before_answering = lambda index: index not in range(60, 64) or everyone_has_asked.wait()
    assert cached(Web(server.url, 64), threads=8).warm(workers, progress=False).entries == 64
    assert not everyone_has_asked.broken


class Numbers:
    def __init__(self, folder):
        self.path = folder / "numbers"
        self.path.write_bytes(bytes(range(48)))
        self.set_up()

    def set_up(self):
        pass

    def __len__(self):
        return 48


def let_others_run():
    time.sleep(0.0001)


class SharedFile(Numbers):
    def set_up(self):
        self.file = self.path.open("rb")

    def __getitem__(self, index):
        self.file.seek(index)
        let_others_run()
        return self.file.read(1)[0]


class LazyFile(SharedFile):
    def set_up(self):
        self.file = None

    def __getitem__(self, index):
        if self.file is None:
            self.file = self.path.open("rb")
        return super().__getitem__(index)


class FilesInADict(Numbers):
    def set_up(self):
        self.files = {}

    def __getitem__(self, index):
        if self.path not in self.files:
            self.files[self.path] = self.path.open("rb")
        self.files[self.path].seek(index)
        let_others_run()
        return self.files[self.path].read(1)[0]


class Tar(Numbers):
    def set_up(self):
        with tarfile.open(self.path.with_suffix(".tar"), "w") as archive:
            archive.add(self.path, "numbers")
        self.archive = tarfile.open(self.path.with_suffix(".tar"))  # noqa: SIM115

    def __getitem__(self, index):
        return self.archive.extractfile("numbers").read()[index]


class Database(Numbers):
    def set_up(self):
        self.connection = sqlite3.connect(":memory:")

    def __getitem__(self, index):
        return self.connection.execute("SELECT ?", (index,)).fetchone()[0]


class CurrentShard(Numbers):
    def set_up(self):
        self.number = self.shard = None

    def __getitem__(self, index):
        if self.number != index // 12:
            self.number = index // 12
            let_others_run()
            self.shard = self.path.read_bytes()[12 * self.number :]
        return self.shard[index % 12]


class Buffer(Numbers):
    def set_up(self):
        self.buffer = np.zeros(1, np.uint8)

    def __getitem__(self, index):
        with self.path.open("rb") as file:
            file.seek(index)
            file.readinto(self.buffer)
        let_others_run()
        return int(self.buffer[0])


class Parameters(Numbers):
    def set_up(self):
        self.query = {"id": None}

    def __getitem__(self, index):
        self.query.update(id=index)
        let_others_run()
        return self.query["id"]


QUERY = {}


class GlobalParameters(Numbers):
    def __getitem__(self, index):
        QUERY["id"] = index
        let_others_run()
        return QUERY["id"]


class Headers(Numbers):
    def set_up(self):
        import requests

        self.session = requests.Session()

    def __getitem__(self, index):
        self.session.headers["Range"] = str(index)
        let_others_run()
        return int(self.session.headers["Range"])


class TemporaryFile(Numbers):
    def __getitem__(self, index):
        self.path.with_suffix(".tmp").write_text(str(index))
        let_others_run()
        return int(self.path.with_suffix(".tmp").read_text())


class ConvertedByAProgram(Numbers):
    def __getitem__(self, index):
        subprocess.run(["truncate", "-s", str(index), self.path.with_suffix(".tmp")], check=True)
        return self.path.with_suffix(".tmp").stat().st_size


class SeedsItself(Numbers):
    def __getitem__(self, index):
        random.seed(index)
        let_others_run()
        return random.randrange(1000)


class Alarmed(Numbers):
    def __getitem__(self, index):
        signal.signal(signal.SIGUSR2, signal.SIG_DFL)  # as for a time-out by signal.alarm
        return index


@pytest.mark.parametrize(
    ("cls", "why"),
    [
        (SharedFile, "share one BufferedReader"),
        (LazyFile, "share one BufferedReader"),
        (FilesInADict, "share one BufferedReader"),
        (Tar, "share one TarFile"),
        (Database, "share one Connection"),
        (CurrentShard, "assign `number`"),
        (Headers, "all write to .*headers"),
        (TemporaryFile, "all write to the file .*numbers.tmp"),
        (ConvertedByAProgram, "all write to the file .*numbers.tmp"),
        (Alarmed, "fail outside the main thread"),
    ],
)
@pytest.mark.filterwarnings(
    "ignore:.*cannot tell if you change it", "ignore:.*(files|buffer|query|QUERY|headers|_store).* changed"
)
def test_a_source_that_threads_would_break_is_loaded_serially(cls, why, tmp_path):
    expected = plain(cls(tmp_path))[0]
    cache = cached(cls(tmp_path), threads=8)
    with pytest.warns(EpochlessWarning, match=why) as caught:
        found = [list(torch.utils.data.DataLoader(cache, 16))]
    assert_same(found, expected[:1])
    assert sum("threads=" in str(warning.message) for warning in caught) == 1
    assert cache.stats().entries == 48
    assert "one at a time" in cache.explain()


@pytest.mark.parametrize("cls", [Buffer, Parameters, GlobalParameters, SeedsItself])
@pytest.mark.filterwarnings("ignore:.*(threads=|changed)")
def test_a_source_whose_loads_reach_each_other_is_not_cached_at_all(cls, tmp_path):
    expected, cache = plain(cls(tmp_path))[0], cached(cls(tmp_path), threads=8)
    (company := threading.Timer(60, id, [0])).start()  # another thread could have made the change
    with pytest.warns(EpochlessWarning, match="all write to QUERY" if cls is GlobalParameters else "served uncached"):
        try:
            assert_same([list(torch.utils.data.DataLoader(cache, 16))], expected[:1])
        finally:
            company.cancel()
    assert cache.stats().entries == 0


class PerThread(Numbers):
    def set_up(self):
        self.local = threading.local()

    def __getitem__(self, index):
        if not hasattr(self.local, "file"):
            self.local.file = self.path.open("rb")
        self.local.file.seek(index)
        return self.local.file.read(1)[0], threading.current_thread().name


class Zip(Numbers):
    def set_up(self):
        with zipfile.ZipFile(self.path.with_suffix(".zip"), "w") as archive:
            archive.write(self.path, "numbers")
        self.archive = zipfile.ZipFile(self.path.with_suffix(".zip"))

    def __getitem__(self, index):
        return self.archive.read("numbers")[index], threading.current_thread().name


class LazySession(Numbers):
    def set_up(self):
        self.session, self.calls = None, 0

    def __getitem__(self, index):
        import requests

        if self.session is None:
            self.session = requests.Session()
        self.calls += 1
        return index, threading.current_thread().name


class SessionOfTheClass(LazySession):
    session, calls = None, 0

    def set_up(self):
        pass


class FilesOfItsOwn(Numbers):
    def __getitem__(self, index):
        self.path.with_suffix(f".{index}").write_text(str(index))
        with self.path.with_suffix(".log").open("a") as log:
            print(index, file=log)
        return int(self.path.with_suffix(f".{index}").read_text()), threading.current_thread().name


@pytest.mark.parametrize("cls", [PerThread, Zip, LazySession, SessionOfTheClass, FilesOfItsOwn])
def test_a_handle_that_may_be_shared_keeps_them(cls, tmp_path):
    cache = cached(cls(tmp_path), threads=8)
    numbers, names = zip(*cache.__getitems__(range(48)), strict=True)
    assert numbers == tuple(range(48))
    assert set(names[ALONE:]) == {"epochless-load"}


class RarelyRandom(Numbers):
    def __getitem__(self, index):
        return index + (random.random() if index in (30, 40) else 0.0)


@pytest.mark.parametrize("allow_random", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_draws_in_a_load_come_in_their_turn(tmp_path, allow_random, workers):
    options = {"count": 1 if allow_random else 2, "batch_size": 4, "num_workers": workers}
    with pytest.warns(EpochlessWarning):
        found = epochs(DataLoader, cached(RarelyRandom(tmp_path), threads=8, allow_random=allow_random), **options)
    assert_same(found, plain(RarelyRandom(tmp_path), **options))


def test_draws_in_a_load_are_seen_beside_a_thread_of_the_program(tmp_path):
    def run(dataset):
        return list(DataLoader(dataset, 8, seed=0).steps(12))

    expected, done = run(RarelyRandom(tmp_path)), threading.Event()
    thread = threading.Thread(target=lambda: done.wait())
    thread.start()
    try:
        with pytest.warns(EpochlessWarning):
            assert_same(run(cached(RarelyRandom(tmp_path), threads=8)), expected)
    finally:
        done.set()
        thread.join()


class BufferPerThread(Numbers):
    def set_up(self):
        self.local = threading.local()

    def __getitem__(self, index):
        if not hasattr(self.local, "buffer"):
            self.local.buffer = np.zeros(1, np.uint8)
        with self.path.open("rb") as file:
            file.seek(index)
            file.readinto(self.local.buffer)
        return self.local.buffer


def test_a_thread_may_reuse_the_memory_of_its_last_sample(tmp_path):
    cache = cached(BufferPerThread(tmp_path), after=np.ndarray.item, threads=2)
    assert cache.__getitems__(range(48)) == list(range(48))


def test_an_interruption_while_a_thread_starts_leaves_none_behind(tmp_path, monkeypatch):
    start = threading.Thread.start

    def interrupted(thread):
        start(thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        cached(Zip(tmp_path), threads=8).__getitems__(range(48))
    wait_until(lambda: "epochless-load" not in [thread.name for thread in threading.enumerate()])


class BlankOnFailure(Web):
    def __getitem__(self, index):
        import requests

        session = requests.Session()
        session.trust_env = False
        response = session.get(f"{self.url}/{index}")
        number = response.content[0] if response.status_code == 200 else -1
        return number


@pytest.mark.parametrize("threads", [0, 8])
def test_what_stands_in_for_a_failed_response_is_not_kept(server, threads):
    cache, server.unavailable = cached(BlankOnFailure(server.url, 24), threads=threads), {1, 20}
    assert cache.__getitems__(range(24)) == [-1 if index in (1, 20) else index for index in range(24)]
    server.unavailable = ()
    assert cache.__getitems__(range(24)) == list(range(24))
    assert cache.stats().entries == 24


class Broken(Numbers):
    def __getitem__(self, index):
        if index == 30:
            raise FileNotFoundError(index)
        return index


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_comes_with_its_own_batch(tmp_path, workers):
    with DataLoader(cached(Broken(tmp_path), threads=8), 4, num_workers=workers) as loader:
        batches = iter(loader)
        assert [next(batches)[0] for _ in range(7)] == list(range(0, 28, 4))
        with pytest.raises(FileNotFoundError):
            next(batches)
        assert next(batches)[0] == 32


class Opened:
    def __init__(self, paths, log):
        self.paths, self.log = paths, log

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.log.add(index)
        return np.array(Image.open(self.paths[index]))


def test_a_folder_records_each_loads_own_files(tmp_path, log):
    paths = [tmp_path / "photos" / "cats" / f"{index:02}.png" for index in range(40)]
    paths[0].parent.mkdir(parents=True)
    for index, path in enumerate(paths):
        Image.new("RGB", (8, 6), index).save(path)
    list(DataLoader(cached(Opened(paths, log), threads=8, directory=tmp_path / "cache"), 4, num_workers=1))
    assert log.counts() == once_each(40)
    Image.new("RGB", (8, 6), 99).save(paths[25])
    log.clear()
    later = torch.cat(
        list(DataLoader(cached(Opened(paths, log), threads=8, directory=tmp_path / "cache"), 4, num_workers=1))
    )
    assert (log.events(), later[25, 0, 0, 0]) == (["25"], 99)

    steps = [transforms.Resize(5), transforms.RandomResizedCrop(4), transforms.ToTensor()]
    folder = datasets.ImageFolder(tmp_path / "photos", transforms.Compose(steps))
    options = {"shuffle": True, "num_workers": 2, "batch_size": 4}
    assert_same(epochs(DataLoader, cached(folder, threads=8), **options), plain(folder, **options))


STUCK = """
import sys
from test_threaded import Web
from epochless import DataLoader, cached

loader = DataLoader(cached(Web(sys.argv[1], 64), threads=8), 16, num_workers=int(sys.argv[2]))
try:
    list(loader)
except KeyboardInterrupt:
    loader.close()
    loader.dataset.close()
    print("closed")
"""


@pytest.mark.parametrize("workers", [0, 1])
def test_ctrl_c_and_close_do_not_wait_for_a_stuck_thread(server, tmp_path, workers):
    release = threading.Event()
    server.before_answering = lambda index: index != 40 or release.wait()
    settings = environment()
    settings["PYTHONPATH"] += os.pathsep + os.path.dirname(__file__)
    command = [sys.executable, write_script(tmp_path, STUCK), server.url, str(workers)]
    with subprocess.Popen(command, env=settings, stdout=subprocess.PIPE, text=True, start_new_session=True) as program:
        try:
            wait_until(lambda: 40 in server.asked, 120)
            os.killpg(program.pid, signal.SIGINT)
            assert program.communicate(timeout=50)[0] == "closed\n"
        finally:
            release.set()
            program.kill()


@pytest.mark.parametrize("threads", [-1, 2.5, "many", True])
def test_a_bad_number_is_refused(threads):
    with pytest.raises(ValueError, match="such as threads=32"):
        cached([1], threads=threads)


@pytest.mark.parametrize("threads", [None, "4", 4.0, np.int64(4)])
def test_numbers_as_people_give_them(threads):
    assert cached([1], threads=threads)[0] == 1


class Equalised(Web):
    """Its object is set and then used, and keeps the setting in compiled code."""

    def __init__(self, url, length):
        import cv2

        super().__init__(url, length)
        self.equaliser, self.image = cv2.createCLAHE(), np.arange(4096).reshape(64, 64).astype(np.uint8) // 9

    def __getitem__(self, index):
        with build_opener(ProxyHandler({})).open(f"{self.url}/{index}") as response:
            self.equaliser.setClipLimit(response.read()[0] + 1)
        let_others_run()
        return self.equaliser.apply(self.image), self.equaliser.getClipLimit()


class Tokenised(Web):
    def __init__(self, url, length):
        tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
        super().__init__(url, length)
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        self.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)

    def __getitem__(self, index):
        before = len(self.tokenizer("a " * 900, max_length=index + 1, truncation=True).input_ids)
        with build_opener(ProxyHandler({})).open(f"{self.url}/{index}") as response:
            return before, len(self.tokenizer("a " * 900, max_length=response.read()[0] + 9, truncation=True).input_ids)


class InALoop(Equalised):
    def __getitem__(self, index):
        with build_opener(ProxyHandler({})).open(f"{self.url}/{index}") as response:
            limit = response.read()[0] + 1
        for _ in range(800):  # so often that a harmless place would lose its hook
            self.equaliser.setClipLimit(limit)
        for _ in range(800):
            found = self.equaliser.getClipLimit()
        return found


class ByAttribute(Web):
    def __init__(self, url, length):
        import cv2

        super().__init__(url, length)
        self.point = cv2.KeyPoint()

    def __getitem__(self, index):
        with build_opener(ProxyHandler({})).open(f"{self.url}/{index}") as response:
            self.point.class_id = response.read()[0]
        let_others_run()
        return self.point.class_id


class Locks(Equalised):
    lock = threading.Lock()

    def __getitem__(self, index):
        for _ in range(2):
            with self.lock:
                self.equaliser.setClipLimit(index + 1)
                found = self.equaliser.getClipLimit()
            time.sleep(0.01)
        return found


@pytest.mark.filterwarnings("ignore:.*cannot tell if you change it")
def test_turns_give_way_to_a_lock_of_the_datasets_own(monkeypatch):
    monkeypatch.setattr("epochless._calls.turns._PATIENCE", 0.2)
    with pytest.warns(EpochlessWarning, match="wait for each other"):
        assert_same(epochs(DataLoader, cached(Locks("", 32), threads=8), 1), plain(Locks("", 32), 1))


@pytest.mark.parametrize("cls", [Equalised, Tokenised, InALoop, ByAttribute])
@pytest.mark.filterwarnings("ignore:.*cannot tell if you change it")
def test_loads_take_turns_at_what_hides_its_state_while_downloads_overlap(cls, server):
    expected = plain(cls(server.url, 64), 1)
    barrier, cache = server.answer_only_when_asked_by(8), cached(cls(server.url, 64), threads=8)
    assert_same(epochs(DataLoader, cache, 1), expected)
    assert (barrier.broken, cache.stats().entries) == (False, 64)


def a_tar_file_system(folder):
    with tarfile.open(folder / "a.tar", "w"):
        pass
    return pytest.importorskip("fsspec").filesystem("tar", fo=str(folder / "a.tar"), skip_instance_cache=True)


@pytest.mark.parametrize(
    ("make", "is_safe"),
    [
        (a_tar_file_system, False),
        (lambda folder: pytest.importorskip("pyarrow").OSFile(__file__), False),
        (lambda folder: type("Own", (zipfile.ZipFile,), {})(folder / "a.zip", "w"), False),
        (lambda folder: pytest.importorskip("fsspec").filesystem("file"), True),
        (lambda folder: pytest.importorskip("lmdb").open(str(folder)), True),
    ],
)
def test_only_what_is_known_to_be_safe_is_shared(make, is_safe, tmp_path):
    (source := Web("", 1)).url = make(tmp_path)
    holdings = Holdings(source, None)
    assert (thread_safety.hazard(holdings) is None and not thread_safety.guarded(holdings)) == is_safe
