"""Who loads. A contender takes a workload and a worker count, and yields something to iterate over once per pass.

Each peer gets its fastest documented set-up. Those that pickle hold NumPy arrays, which pickle far faster than tensors,
and no peer copies a sample to protect its cache. What a contender does before it yields counts into its first pass.
"""

import contextlib
import dataclasses
import importlib
import itertools
import math
import multiprocessing
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from . import workloads
from .harness import Skipped, scratch_folder

# The targets are set against the PER_SAMPLE peers, which hand torch's loader one sample at a time.
OURS, PER_SAMPLE, BATCHED, LIMIT = "ours", "per sample", "batched", "limit"


@dataclasses.dataclass(frozen=True)
class Contender:
    title: str
    kind: str
    open: Callable
    modules: tuple[str, ...]
    caches: bool


CONTENDERS = {}


def contender(name, title, kind, *modules, caches=True):
    def register(function):
        CONTENDERS[name] = Contender(title, kind, contextlib.contextmanager(function), modules, caches)
        return function

    return register


def prepare(name):
    """The contender, with its imports done, so that they are not timed."""
    for module in CONTENDERS[name].modules:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if CONTENDERS[name].kind == OURS:
                raise
            raise Skipped(f"{error.name} is not installed") from None
    return CONTENDERS[name]


def loader_options(workload, workers):
    return {
        "batch_size": workload.batch_size,
        "shuffle": True,
        "num_workers": workers,
        "persistent_workers": workers > 0,
        "collate_fn": workload.collate,
    }


class Samples(torch.utils.data.Dataset):
    """Makes the workload's samples from a function that returns a sample's tensor."""

    def __init__(self, workload, read):
        self.count, self.sample, self.after, self.read = len(workload), workload.source.sample, workload.after, read

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        sample = self.sample(self.read(index), index)
        return self.after(sample) if self.after else sample


class Augmented(torch.utils.data.Dataset):
    def __init__(self, source, after):
        self.source, self.after = source, after

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        return self.after(self.source[index])


class Passes:
    """An iterable that calls a function for each pass."""

    def __init__(self, one_pass):
        self.one_pass = one_pass

    def __iter__(self):
        return iter(self.one_pass())


def uncached(workload):
    return Augmented(workload.source, workload.after) if workload.after else workload.source


def torch_loader(workload, workers, read, **options):
    return torch.utils.data.DataLoader(Samples(workload, read), **loader_options(workload, workers), **options)


def load_all(workload, workers):
    if workers < 2:
        return [workload.source.load(index) for index in range(len(workload))]
    with ThreadPoolExecutor(workers) as threads:
        shares = threads.map(lambda part: [workload.source.load(i) for i in part], _chunks(range(len(workload)), 64))
        return list(itertools.chain.from_iterable(shares))


def _chunks(items, size):
    return (items[start : start + size] for start in range(0, len(items), size))


def shuffled_batches(workload):
    return _chunks(np.random.default_rng().permutation(len(workload)), workload.batch_size)


def offsets_of(shapes):
    return [0, *itertools.accumulate(map(math.prod, shapes))]


def require_one_shape(workload):
    if not workload.one_shape:
        raise Skipped("it holds samples of one shape only")


@contender("epochless", "epochless", OURS, "epochless")
def ours(workload, workers, storage=None, **options):
    from epochless import DataLoader, cached

    with (
        contextlib.closing(cached(workload.source, after=workload.after, **storage or {})) as dataset,
        DataLoader(dataset, **loader_options(workload, workers), **options) as loader,
    ):
        yield loader


@contender("epochless-disk", "epochless, from disk", OURS, "epochless")
def ours_from_disk(workload, workers):
    yield from ours(workload, workers, {"memory": 0, "directory": scratch_folder()})


@contender("epochless-uncached", "epochless, no cache", OURS, "epochless", caches=False)
def ours_uncached(workload, workers):
    from epochless import DataLoader

    with DataLoader(uncached(workload), **loader_options(workload, workers)) as loader:
        yield loader


@contender("torch", "torch, no cache", PER_SAMPLE, caches=False)
def torch_uncached(workload, workers):
    yield torch.utils.data.DataLoader(uncached(workload), **loader_options(workload, workers))


@contender("manager", "Manager().dict()", PER_SAMPLE)
def manager_dict(workload, workers):
    def read(index):
        array = cache.get(index)
        if array is None:
            array = cache[index] = workload.source.load(index)
        return torch.from_numpy(array)

    with multiprocessing.Manager() as manager:
        cache = manager.dict()
        yield torch_loader(workload, workers, read)


@contender("array", "multiprocessing.Array", PER_SAMPLE)
def shared_array(workload, workers, **options):
    """Without a lock. It is told every shape in advance, so it can pack samples of different sizes too."""
    dtype, shapes, offsets = workload.source.dtype, workload.shapes, offsets_of(workload.shapes)
    flat = np.frombuffer(multiprocessing.Array(np.ctypeslib.as_ctypes_type(dtype), offsets[-1], lock=False), dtype)
    filled = multiprocessing.Array("b", len(workload), lock=False)
    rows = flat.reshape(-1, *shapes[0]) if workload.one_shape else None

    def read(index):
        slot = flat[offsets[index] : offsets[index + 1]].reshape(shapes[index]) if rows is None else rows[index]
        if not filled[index]:
            slot[...] = workload.source.load(index)
            filled[index] = 1
        return torch.from_numpy(slot)

    yield torch_loader(workload, workers, read, **options)


@contender("stocaching", "stocaching", PER_SAMPLE, "stocaching")
def stocaching_cache(workload, workers):
    from stocaching import SharedCache

    require_one_shape(workload)
    cache = SharedCache(size_limit_gib=1024, dataset_len=len(workload), data_dims=workload.shapes[0])

    def read(index):
        tensor = cache.get_slot(index)
        if tensor is None:
            tensor = torch.from_numpy(workload.source.load(index))
            cache.set_slot(index, tensor)
        return tensor

    yield torch_loader(workload, workers, read)


@contender("diskcache", "diskcache", PER_SAMPLE, "diskcache")
def diskcache_cache(workload, workers):
    """One shard per writer and no eviction."""
    from diskcache import FanoutCache

    def read(index):
        array = cache.get(index, retry=True)
        if array is None:
            array = workload.source.load(index)
            cache.set(index, array, retry=True)
        return torch.from_numpy(array)

    with FanoutCache(str(scratch_folder()), shards=max(1, workers), size_limit=2**40, eviction_policy="none") as cache:
        yield torch_loader(workload, workers, read)


@contender("lmdb", "LMDB", PER_SAMPLE, "lmdb")
def lmdb_cache(workload, workers):
    """Raw bytes with no pickling, no syncing, and an environment that each process opens for itself."""
    import lmdb

    folder, dtype, shapes = str(scratch_folder()), workload.source.dtype, workload.shapes
    environment = None

    def read(index):
        nonlocal environment
        if environment is None:
            environment = lmdb.open(folder, map_size=2**36, sync=False, metasync=False, readahead=False, meminit=False)
        key = struct.pack(">Q", index)
        with environment.begin(buffers=True) as transaction:
            value = transaction.get(key)
            if value is not None:
                # The buffer is valid only inside its transaction.
                return torch.from_numpy(np.ndarray(shapes[index], dtype, value).copy())
        array = workload.source.load(index)
        with environment.begin(write=True) as transaction:
            transaction.put(key, array.tobytes())
        return torch.from_numpy(array)

    yield torch_loader(workload, workers, read)


@contender("monai", "MONAI CacheDataset", PER_SAMPLE, "monai.data", "monai.transforms")
def monai_cache(workload, workers):
    """Filled before the workers are forked, and read without the default deep copy."""
    from monai.data import CacheDataset
    from monai.transforms import Transform

    class Load(Transform):
        def __call__(self, index):
            return torch.from_numpy(workload.source.load(index))

    indices = list(range(len(workload)))
    cache = CacheDataset(indices, Load(), num_workers=max(1, workers), copy_cache=False, progress=False)
    yield torch_loader(workload, workers, cache.__getitem__)


@contender("tensordict", "TensorDict, memory-mapped", BATCHED, "tensordict")
def tensordict_memmap(workload, workers):
    """The loader indexes the TensorDict with a whole batch at once, so there is nothing to collate."""
    from tensordict import MemoryMappedTensor, TensorDict

    require_one_shape(workload)
    count = len(workload)
    images = MemoryMappedTensor.empty((count, *workload.shapes[0]), dtype=torch.uint8)
    np.stack(load_all(workload, workers), out=images.numpy())
    data = TensorDict({"image": images, "label": MemoryMappedTensor.from_tensor(torch.arange(count))}, [count])
    options = loader_options(workload, workers) | {"collate_fn": lambda batch: (batch["image"], batch["label"])}
    yield torch.utils.data.DataLoader(data, **options)


@contender("spdl", "SPDL over a list in memory", BATCHED, "spdl.pipeline")
def spdl_pipeline(workload, workers):
    """SPDL has no cache, so it gets the decoded samples. Its workers are threads, of which it needs at least one."""
    from spdl.pipeline import PipelineBuilder

    samples = Samples(workload, [torch.from_numpy(array) for array in load_all(workload, workers)].__getitem__)
    threads = max(1, workers)
    pipeline = (
        PipelineBuilder()
        .add_source(Passes(lambda: shuffled_batches(workload)), continuous=True)
        .pipe(lambda indices: workload.collate([samples[index] for index in indices.tolist()]), concurrency=threads)
        .add_sink(2 * threads)
        .build(num_threads=threads, use_thread_output_queue=True)
    )
    with pipeline.auto_stop():
        yield Passes(pipeline.get_iterator)


class MappedBatches:
    """Makes the n-th batch of endless shuffled passes from a file of packed samples, which each worker maps."""

    def __init__(self, workload, path):
        self.path, self.dtype, self.shapes = path, workload.source.dtype, workload.shapes
        self.offsets = offsets_of(workload.shapes)
        self.batch_size, self.batches = workload.batch_size, math.ceil(len(workload) / workload.batch_size)
        self.crops, self.pads = workload.after is workloads.random_crop, workload.collate is workloads.pad
        self.flat = self.epoch = self.order = None

    def __call__(self, number):
        if self.flat is None:
            self.flat = np.asarray(np.memmap(self.path, self.dtype, "r"))
        epoch, position = divmod(number, self.batches)
        if epoch != self.epoch:
            self.epoch, self.order = epoch, np.random.default_rng(epoch).permutation(len(self.shapes)).tolist()
        indices = self.order[position * self.batch_size : (position + 1) * self.batch_size]
        arrays = [self.flat[self.offsets[i] : self.offsets[i + 1]].reshape(self.shapes[i]) for i in indices]
        if not self.pads:
            return np.stack([workloads.random_window(a) for a in arrays] if self.crops else arrays), np.array(indices)
        batch = np.zeros((len(arrays), max(map(len, arrays))), self.dtype)
        for row, array in zip(batch, arrays, strict=True):
            row[: len(array)] = array
        return batch


@contender("grain", "Grain over a mapped file", BATCHED, "grain")
def grain_dataset(workload, workers):
    """Grain has no cache, so it gets the decoded samples, and no reader threads, as it advises for data in memory."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    path = scratch_folder() / "samples"
    with open(path, "wb") as file:
        file.writelines(load_all(workload, workers))
    make_batch = MappedBatches(workload, path)
    # An element is a whole batch: Grain's own `shuffle` and `batch` cost more per sample than the read does.
    dataset = grain.MapDataset.range(2**31).map(make_batch)
    stream = dataset.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    if workers:
        stream = stream.mp_prefetch(grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=2))
    with contextlib.closing(iter(stream)) as iterator:
        yield Passes(lambda: itertools.islice(iterator, make_batch.batches))


@contender("gather", "bare NumPy gather, one core", LIMIT)
def numpy_gather(workload, workers):
    """Copies each batch's bytes into one reused buffer and does nothing else."""
    arrays = load_all(workload, 0)
    crops = workload.after is workloads.random_crop
    shape = (workloads.CROP, workloads.CROP, 3) if crops else max(workload.shapes)
    buffer = np.empty((workload.batch_size, *shape), workload.source.dtype)
    if not crops:
        table = np.zeros((len(arrays), *shape), workload.source.dtype)
        for row, array in zip(table, arrays, strict=True):
            row[: len(array)] = array

    def one_pass():
        for indices in shuffled_batches(workload):
            batch = buffer[: len(indices)]
            if crops:
                np.stack([workloads.random_window(arrays[index]) for index in indices.tolist()], out=batch)
            else:
                # With the default mode, `take` copies twice.
                np.take(table, indices, axis=0, out=batch, mode="clip")
            yield batch, indices

    yield Passes(one_pass)
