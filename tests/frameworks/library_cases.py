"""Run by test_with_libraries.py."""

import http.server
import itertools
import threading
import time
import warnings
from unittest import mock

import h5py
import numpy as np
import pandas as pd
import requests
import torch
import torch_geometric
import xarray
from ranks import same
from tokenizers import Tokenizer, models, pre_tokenizers
from torch_geometric.data import Data, InMemoryDataset
from transformers import PreTrainedTokenizerFast

from epochless import DataLoader, cached


class Reads:
    def __init__(self, held, read):
        self.held, self.read = held, read

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.read(self.held, index)


def check(folder, make, use, edit):
    """Using the object, in loads or between them, costs nothing. Editing it is seen."""

    def epoch(loader):
        return repr([sample for batch in loader for sample in batch])

    expected = epoch(DataLoader(make(), 2, collate_fn=list))
    for workers, misses in (0, 4), (1, 0), (1, 4):
        source = make()
        if workers:
            use(source)  # before it is cached, too
        cache = cached(source, directory=folder / f"cache-{workers and misses}")
        with DataLoader(cache, 2, collate_fn=list, num_workers=workers, persistent_workers=workers > 0) as loader:
            for _ in range(3):
                same(epoch(loader), expected)
                use(source)
            same((cache.stats().misses, loader.stats().updates), (misses, 0))
            if edit is not None and misses:
                edit(source)
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", ".*starts again empty")
                    edited = epoch(loader)
                same(edited, epoch(DataLoader(source, 2, collate_fn=list)))
                assert edited != expected


def fast_tokenizer(folder):
    def make():
        inner = Tokenizer(models.WordLevel({"[PAD]": 0, "[UNK]": 1, "red": 2}, unk_token="[UNK]"))
        inner.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="[PAD]", unk_token="[UNK]")
        options = {"max_length": 3, "padding": "max_length", "truncation": True}
        return Reads(tokenizer, lambda tokenizer, index: tokenizer("red cat " * index, **options).input_ids)

    lengths = iter(range(4, 99))
    check(
        folder,
        make,
        lambda source: source.held("red", max_length=next(lengths), padding="max_length"),
        lambda source: source.held.add_tokens(["cat"]),
    )


def hdf5(folder):
    with h5py.File("a.h5", "w") as file:
        file["x"], file["y"] = np.arange(4), -np.arange(4)
    check(
        folder,
        lambda: Reads(h5py.File("a.h5")["x"], lambda table, index: int(table[index])),
        lambda source: source[0],
        lambda source: setattr(source, "held", source.held.file["y"]),
    )


class OpensLazily:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if not hasattr(self, "file"):
            self.file = h5py.File("a.h5")
            self.table = self.file["x"]
        return int(self.table[index])


def hdf5_opened_lazily(folder):
    with h5py.File("a.h5", "w") as file:
        file["x"] = np.arange(4)
    for misses in 4, 0:
        source = OpensLazily()
        source[0]
        cache = cached(source, directory="cache")
        same((list(DataLoader(cache, None)), cache.stats().misses), ([0, 1, 2, 3], misses))
    cache = cached(OpensLazily())
    loader = DataLoader(cache, None, num_workers=1)
    list(loader), cache.dataset[0], list(loader)
    same(cache.stats().misses, 4)


def weather():
    times = pd.date_range("2020-01-01", periods=4)
    return xarray.Dataset({"v": (("t", "x"), np.arange(8.0).reshape(4, 2))}, coords={"t": times, "x": [1, 2]})


def read_weather(data, index):
    return data.v.sel(t=data.t[index], x=2).values.tolist()


def edit_weather(source):
    source.held.v[0, 1] = 50


def xarray_in_memory(folder):
    check(folder, lambda: Reads(weather(), read_weather), lambda source: (source[0], source.held.attrs), edit_weather)


def xarray_from_a_file(folder):
    weather().to_netcdf("a.nc", engine="h5netcdf")
    check(
        folder,
        lambda: Reads(xarray.open_dataset("a.nc", engine="h5netcdf"), read_weather),
        lambda source: (source[0], source.held.attrs),
        edit_weather,
    )


def xarray_that_loading_reads_whole(folder):
    weather().to_netcdf("a.nc", engine="h5netcdf")
    cache = cached(Reads(xarray.open_dataset("a.nc", engine="h5netcdf"), lambda data, at: float(data.v.values[at, 1])))
    for _ in range(3):
        same(list(DataLoader(cache, None)), [1, 3, 5, 7])
    same(cache.stats().misses, 4)
    cache.held.v.values[0, 1] = 50
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*starts again empty")
        same(list(DataLoader(cache, None)), [50, 3, 5, 7])


def data_frame(folder):
    def make():
        columns = {"name": list("abcd"), "kind": pd.Categorical(list("xxyy")), "n": pd.array([1, None, 3, 4], "Int64")}
        frame = pd.DataFrame(columns | {"when": pd.date_range("2020", periods=4, tz="UTC"), "label": range(4)})
        frame["double"] = frame.label * 2
        return Reads(frame.set_index(["name", "kind"]), lambda frame, index: int(frame.iloc[index]["label"]))

    def use(source):
        frame = source.held
        return (
            frame.loc["a"],
            frame.values,
            frame.groupby("kind").label.mean(),
            frame.describe(),
            frame[frame.label > 1],
        )

    check(folder, make, use, lambda source: source.held.iloc.__setitem__((0, 2), 9))


class Molecules(InMemoryDataset):
    def __init__(self):
        super().__init__()
        edges = torch.tensor([[0, 1], [1, 0]])
        self.data, self.slices = self.collate([Data(x=torch.full((2, 1), n), edge_index=edges) for n in range(4)])


def graphs(folder):
    def make():
        return Reads(Molecules(), lambda molecules, index: molecules[index].x.tolist())

    check(folder, make, lambda source: source.held[0].node_attrs(), lambda source: source.held.x.add_(1))
    for workers, misses in (0, 4), (1, 0):
        cache = cached(Molecules(), directory="molecules")
        for _ in range(2):
            (batch,) = torch_geometric.loader.DataLoader(cache, 4, num_workers=workers)
            same(batch.x.flatten().tolist(), [0, 0, 1, 1, 2, 2, 3, 3])
        same(cache.stats().misses, misses)


class Echo(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = (self.path + self.headers.get("Language", "")).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Connection", "close")  # a forked worker must not share an open one
        self.end_headers()
        self.wfile.write(body)


def session(folder):
    def make():
        session = requests.Session()
        session.trust_env = False
        return Reads(
            (session, server.server_port), lambda held, at: held[0].get(f"http://127.0.0.1:{held[1]}/{at}").text
        )

    def use_an_hour_later(source):
        with mock.patch("time.time", return_value=time.time() + 3600 * next(hours)):
            source[0]

    hours = itertools.count(1)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        check(folder, make, use_an_hour_later, lambda source: source.held[0].headers.update(Language="fr"))
        server.shutdown()
