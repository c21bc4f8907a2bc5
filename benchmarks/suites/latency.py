"""The first epoch over a web server that takes 20 ms to answer, beside torch, SPDL and Grain."""

import asyncio
import http.client
import importlib
import io
import multiprocessing
import socket
import threading
import time
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image

from .. import files
from ..harness import Case, Skipped
from ..report import Report, figure, ratio

LATENCY, SAMPLES, BATCH, WORKERS, THREADS = 0.02, 16_384, 64, 2, 32
TITLES = {"torch": "torch", "epochless": "epochless", "spdl": "SPDL", "grain": "Grain", "limit": "bare threads"}
MODULES = {"torch": "torch", "epochless": "epochless", "spdl": "spdl.pipeline", "grain": "grain", "limit": "torch"}

urlopen = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


class WebImages(torch.utils.data.Dataset):
    def __init__(self, urls):
        self.urls = urls

    def __len__(self):
        return len(self.urls)

    def __getitem__(self, index):
        with urlopen(self.urls[index], timeout=30) as response:
            return np.array(Image.open(io.BytesIO(response.read())).convert("RGB")), index


class KeptConnections(WebImages):
    """As the clients of buckets do."""

    local = threading.local()

    def __getitem__(self, index):
        url = urllib.parse.urlsplit(self.urls[index])
        if not hasattr(self.local, "connection"):
            self.local.connection = http.client.HTTPConnection(url.netloc, timeout=30)
        self.local.connection.request("GET", url.path)
        return np.array(Image.open(io.BytesIO(self.local.connection.getresponse().read())).convert("RGB")), index


WORKLOADS = {"keep-alive": KeptConnections, "urlopen": WebImages}


def serve(listener):
    """It shares the cores with the loader, so it does as little as it can."""
    jpeg = io.BytesIO()
    files.photograph(files.PHOTOGRAPHS[0]).resize((32, 32)).save(jpeg, "JPEG")
    answer = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (jpeg.tell(), jpeg.getvalue())

    class Slow(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport

        def data_received(self, data):
            loop.call_later(LATENCY, self.answer, b"Connection: close" in data)

        def answer(self, is_last):
            self.transport.write(answer)
            if is_last:
                self.transport.close()

    loop = asyncio.new_event_loop()
    loop.run_until_complete(loop.create_server(Slow, sock=listener, backlog=1024))
    loop.run_forever()


def load_in_threads(dataset, indices):
    with ThreadPoolExecutor(THREADS) as pool:
        return None, np.array([index for _, index in pool.map(dataset.__getitem__, indices)])


def batches_of(contender, dataset):
    options = {"batch_size": BATCH, "shuffle": True, "num_workers": WORKERS}
    if contender == "torch":
        yield from torch.utils.data.DataLoader(dataset, **options)
    elif contender == "epochless":
        from epochless import DataLoader, cached

        yield from DataLoader(cached(dataset, threads=THREADS), **options)
    elif contender == "limit":
        with multiprocessing.Pool(WORKERS) as pool:
            yield from pool.starmap(
                load_in_threads, [(dataset, range(at, len(dataset), WORKERS)) for at in range(WORKERS)]
            )
    elif contender == "spdl":
        from spdl.pipeline import PipelineBuilder

        threads, order = WORKERS * THREADS, np.random.permutation(len(dataset)).tolist()
        builder = PipelineBuilder().add_source(order).pipe(dataset.__getitem__, concurrency=threads)
        pipeline = (
            builder.aggregate(BATCH).pipe(torch.utils.data.default_collate).add_sink(4).build(num_threads=threads)
        )
        with pipeline.auto_stop():
            yield from pipeline
    else:
        import grain
        from absl import flags

        flags.FLAGS.mark_as_parsed()
        reading = grain.ReadOptions(num_threads=WORKERS * THREADS)
        yield from grain.MapDataset.source(dataset).shuffle(0).to_iter_dataset(reading).batch(BATCH)


def cases(scale):
    for workload in WORKLOADS:
        for contender in TITLES:
            yield Case(first_epoch, {"workload": workload, "contender": contender, "scale": scale})


def first_epoch(workload, contender, scale):
    try:
        importlib.import_module(MODULES[contender])
    except ModuleNotFoundError as error:
        raise Skipped(f"{error.name} is not installed") from None
    count = BATCH * max(2, round(SAMPLES * scale / BATCH / (16 if contender == "torch" else 1)))
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        server = multiprocessing.Process(target=serve, args=(listener,))
        server.start()
        try:
            urls = [f"http://127.0.0.1:{listener.getsockname()[1]}/{at}.jpg" for at in range(count)]
            dataset = WORKLOADS[workload](urls)
            WebImages(urls)[0]  # the server is up
            start = time.perf_counter()
            seen = [index for _, indices in batches_of(contender, dataset) for index in indices.tolist()]
            seconds = time.perf_counter() - start
        finally:
            server.kill()
    if sorted(seen) != list(range(count)):
        raise AssertionError("the epoch does not hold each sample once")
    return {"samples": count, "first": count / seconds}


def report(results):
    out = Report()
    out.say(
        f"Samples/s in the first epoch, with its set-up, of 32×32 JPEGs that take {1000 * LATENCY:g} ms to come. torch "
        f"has {WORKERS} workers, ours have {THREADS} threads each, and SPDL and Grain have {WORKERS * THREADS} threads."
        " Bare threads only download and decode, in as many processes as there are workers."
    )
    rows = [[name, *(figure(results, "first", workload=name, contender=who) for who in TITLES)] for name in WORKLOADS]
    out.table(["workload", *TITLES.values()], rows)
    for name in WORKLOADS:
        pair = (figure(results, "first", workload=name, contender=who) for who in ("epochless", "torch"))
        out.at_least(f"{name}: the first epoch against torch's", ratio(*pair), 20)
    return out
