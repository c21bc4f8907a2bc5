"""A cache never changes the data."""

import collections
import dataclasses
import io
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import as_list, assert_same, count_ours, with_workers
from torch.utils.data import default_collate
from torchvision import tv_tensors

from epochless import DataLoader, EpochlessWarning, SharedDict, SharedList, cached, memoize
from epochless import _codec as codec
from epochless._store.shm.segment import DATA_END

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    content: object


class Tagged(np.ndarray):
    pass


DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint32),
    *(torch.uint64, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
]
TENSOR_FORMS = [
    lambda t: t,
    lambda t: t[:0],
    lambda t: t[0, 0, 0, 0],
    lambda t: t[:, ::2, 1:],
    lambda t: t.permute(3, 1, 0, 2),
    lambda t: t[0].permute(2, 0, 1),
    lambda t: t.contiguous(memory_format=torch.channels_last),
    lambda t: t[:1].expand(3, -1, -1, -1),
    lambda t: t.conj(),
]
SPECIAL_TENSORS = [
    lambda: torch.eye(3).to_sparse(),
    lambda: torch.eye(3).to_sparse_csr(),
    lambda: torch.ones(2, requires_grad=True),
    lambda: torch.nn.Parameter(torch.ones(2)),
    lambda: tv_tensors.Image(torch.rand(3, 4, 4)),
    lambda: tv_tensors.Mask(torch.ones(4, 4, dtype=torch.bool)),
    lambda: tv_tensors.BoundingBoxes([[0, 1, 2, 3]], format="XYWH", canvas_size=(8, 9)),
]
ARRAYS = [
    lambda r: r.random((3, 4)),
    lambda r: np.asfortranarray(r.random((3, 4))),
    lambda r: r.integers(9, size=5).astype(">i4"),
    lambda r: r.random((4, 4))[::-1, 1::2],
    lambda r: np.zeros((0, 3), np.float16),
    lambda r: np.array(r.random()),
    lambda r: np.array([(1, 2.5, b"ab")], dtype=[("a", "<i2"), ("b", ">f8"), ("c", "S2")]),
    lambda r: np.array([{"a": 1}, None, "x"], dtype=object),
    lambda r: np.array(["é", "long"]),
    lambda r: np.array(["2020-01-02"], "datetime64[D]"),
    lambda r: np.ma.masked_array([1, 2], [0, 1]),
    *(lambda r, kind=kind: kind(1) for kind in (np.float32, np.float64, np.int8, np.longlong, np.bool_, np.str_)),
]
MODES = ["1", "L", "LA", "La", "P", "PA", "RGB", "RGBA", "RGBa", "RGBX", "CMYK", "YCbCr", "LAB", "HSV", "I", "F"]
MODES += ["I;16", "I;16L", "I;16B"]


def make_tensor(dtype, form, seed):
    return form((torch.rand(2, 3, 4, 5, generator=torch.Generator().manual_seed(seed)) * 3).to(dtype))


def make_image(mode, palette_mode, seed):
    noise = np.random.default_rng(seed)
    image = Image.frombytes(mode, (5, 3), noise.bytes(100))
    if mode in ("P", "PA"):
        image.putpalette(noise.bytes(len(palette_mode) * 256), palette_mode)
    image.info.update({"dpi": (72, seed)} if seed % 2 else {})
    return image


seeds = st.integers(0, 99)
leaves = st.one_of(
    st.builds(make_tensor, st.sampled_from(DTYPES), st.sampled_from(TENSOR_FORMS), seeds),
    st.sampled_from(SPECIAL_TENSORS).map(lambda make: make()),
    st.builds(lambda make, seed: make(np.random.default_rng(seed)), st.sampled_from(ARRAYS), seeds),
    st.builds(make_image, st.sampled_from(MODES), st.sampled_from(["RGB", "RGBA"]), seeds),
    st.text() | st.binary() | st.none() | st.booleans() | st.integers() | st.floats() | st.just("\ud800"),
)
values = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(st.text(max_size=3) | st.integers(), inner, max_size=3),
        st.builds(Pair, inner, inner),
        st.builds(Record, inner),
    ),
    max_leaves=6,
)


class Constant:
    def __init__(self, make, length=1):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def constant(make, length=1):
    return cached(Constant(make, length), ignore="make", allow_random=True)


@pytest.mark.filterwarnings("ignore:Sparse")
@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(values)
def test_a_hit_equals_a_miss(value):
    cache, function = constant(lambda _: value), memoize(lambda: 0, key=lambda: 0)
    for read in cache[0], cache[0], SharedDict({0: value})[0], SharedList([value])[0]:
        assert_same(read, value)
    is_kept = value is not None and not (type(value) is tuple and value and value[0] is None)
    assert (cache.stats().hits, cache.stats().misses, function()) == (is_kept, 2 - is_kept, 0)


@pytest.mark.parametrize("wrap", [lambda value: value, Record], ids=["flat", "pickled"])
@pytest.mark.parametrize("form", TENSOR_FORMS)
def test_every_dtype_in_every_form(form, wrap):
    for dtype in DTYPES:
        value = wrap(make_tensor(dtype, form, 0))
        assert_same(codec.decode(codec.encode(value)), value)


@pytest.mark.parametrize("mode", MODES)
def test_every_image_mode(mode):
    image = make_image(mode, "RGBA", 1)
    assert_same(constant(lambda _: image)[0], image)


def test_memory_order_aliasing_and_attributes_survive():
    tensor, array = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last), np.ones((3, 4), order="F")
    tagged = np.ones(2).view(Tagged)
    tagged.unit = "m"
    for wrap in tuple, lambda items: Record(items):
        read = constant(lambda _, wrap=wrap: wrap((tensor, array)))[0]
        first, second = getattr(read, "content", read)
        assert first.stride() == tensor.stride()
        assert second.flags.f_contiguous
    one, other, third = constant(lambda _: (tensor, tensor, tagged))[0]
    assert one is other
    assert (type(third), third.unit) == (Tagged, "m")


def test_a_view_costs_its_own_bytes():
    whole = torch.zeros(1000, 1000)
    cache = constant(lambda _: (whole[3, :10], Record(whole[:10, 3])))
    cache[0]
    assert cache.stats().bytes < 500


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP"])
def test_an_unloaded_image_stays_unloaded(format, tmp_path):
    path = tmp_path / "image"
    Image.linear_gradient("L").convert("RGB").save(path, format)
    cache = constant(lambda _: Image.open(path))
    with Image.open(path) as expected:
        for read in cache[0], cache[0]:
            assert vars(read).get("_im", vars(read).get("im")) is None  # Pillow 10 calls it im
            assert_same(read, Image.open(io.BytesIO(path.read_bytes())))
        assert cache.stats().bytes < path.stat().st_size + 400
        expected.load()
        loaded = constant(lambda _: expected)[0]
        assert_same(loaded, expected)
        assert dict(loaded.getexif()) == dict(expected.getexif())


def test_what_was_done_to_an_opened_image_is_kept(tmp_path):
    Image.linear_gradient("L").save(tmp_path / "a.jpg")

    def drafted(_):
        image = Image.open(tmp_path / "a.jpg")
        image.draft("L", (64, 64))
        image.getexif()[274] = 6
        image.source = "here"
        return image

    read = constant(drafted)[0]
    assert (read.size, read.getexif()[274], read.source) == ((64, 64), 6, "here")
    assert read.tobytes() == drafted(0).tobytes()


def test_editing_a_read_changes_no_later_read():
    def make(_):
        return {"x": [torch.zeros(3), np.zeros(2)], "record": Record([Image.new("L", (2, 2)), torch.zeros(1)])}

    kept = make(0), (torch.zeros(2), [1])
    cache = constant(lambda index: kept[index], 2)
    for _ in range(3):
        nested, flat = cache[0], cache[1]
        assert_same([nested, flat], [make(0), (torch.zeros(2), [1])])
        nested["x"][0] += 1
        nested["x"][1] += 1
        nested["x"].append(1)
        nested["record"].content[0].putpixel((0, 0), 9)
        nested["record"].content[1].resize_(100).fill_(1)
        flat[0].add_(1)
        flat[1].clear()
    assert_same(kept[0], make(0))


def test_a_source_may_reuse_its_buffer():
    buffer = torch.zeros(2)
    cache = constant(lambda index: buffer.fill_(index), 20)
    assert [int(sample[0]) for sample in cache.__getitems__(range(20))] == list(range(20))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_unstorable_sample_is_served_with_one_warning(workers):
    cache = cached(Constant(lambda index: (index, threading.Lock()), 6), after=lambda sample: sample[0])
    with pytest.warns(EpochlessWarning, match="_thread.lock") as caught:
        for _ in range(2):
            assert [int(batch) for batch in DataLoader(cache, **with_workers(workers))] == list(range(6))
    assert (count_ours(caught), cache.stats().entries) == (1, 0)


def test_a_sample_that_cannot_be_read_back_is_served_too():
    class OneWay:
        def __reduce__(self):
            return int, ("not a number",)

    cache = constant(lambda _: OneWay())
    with pytest.warns(EpochlessWarning, match="cannot be read back"):
        assert [type(cache[0]), type(cache[0])] == [OneWay, OneWay]


def test_local_classes_keep_their_identity_across_workers(start_method):
    @dataclasses.dataclass
    class Local:
        index: int

    cache = constant(lambda index: Local(index), 4)
    expected = [Local(index) for index in range(4)]
    assert next(iter(DataLoader(cache, 4, collate_fn=as_list, **with_workers(1, start_method)))) == expected
    assert (list(map(cache.__getitem__, range(4))), cache.stats().misses) == (expected, 4)


GATHERED = [
    lambda i: torch.full((3, 40, 40), i),
    lambda i: (torch.full((40, 40, 3), i, dtype=torch.uint8).permute(2, 0, 1), i, i / 3, i > 3, f"name {i}", b"x" * i),
    lambda i: {"a": np.full((2, 3), i, np.float32), "b": [np.int16(i), torch.tensor(i).bfloat16()], "c": "é" * i},
    lambda i: (torch.zeros(0, 2), np.asfortranarray(np.arange(6).reshape(2, 3) + i)),
    lambda i: torch.full((2, 3, 4, 5), float(i)).contiguous(memory_format=torch.channels_last),
    lambda i: Pair(i, torch.ones(2) * i),
    lambda i: torch.ones(2, dtype=torch.float64 if i % 2 else torch.float32) * i,
    lambda i: i if i else 0.5,
    lambda i: f"text {i}",
]


@pytest.mark.parametrize("memory", [None, 0])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("make", GATHERED)
def test_a_gathered_batch_is_what_torch_collates(make, workers, memory):
    source = Constant(make, 20)
    loader = DataLoader(cached(source, memory=memory), 10, **with_workers(workers, persistent=True))
    expected = list(torch.utils.data.DataLoader(source, 10, **with_workers(workers)))
    for _ in range(2):
        batches = list(loader)
        assert_same(batches, expected)
        for ours, theirs in zip(*map(torch.utils._pytree.tree_leaves, (batches, expected)), strict=True):
            assert not isinstance(ours, torch.Tensor) or not ours.numel() or ours.stride() == theirs.stride()


def test_a_registered_collate_function_is_respected(monkeypatch):
    monkeypatch.setitem(torch.utils.data._utils.collate.default_collate_fn_map, int, lambda batch, **_: sum(batch))
    loader = DataLoader(constant(lambda index: index, 10), 10)
    assert [*loader, *loader] == [default_collate(range(10))] * 2 == [45, 45]


RAGGED = [
    lambda i: torch.arange(i),
    lambda i: {"ids": torch.arange(i + 1).bfloat16(), "more": [torch.ones(i + 1, 2), np.ones(i), str(i)], "none": ()},
    lambda i: (torch.arange(i + 1), i if i % 2 else None),
    lambda i: (torch.arange(i * 40 + 1), torch.ones(i % 3, dtype=torch.bool)),
    lambda i: torch.arange(i + 1) if i % 7 else Record(i),
]


@pytest.mark.parametrize("make", RAGGED)
def test_samples_decoded_together_are_equal_and_separate(make):
    cache = constant(make, 20)
    for order in range(20), range(19, -1, -1), range(20):
        samples = cache.__getitems__(order)
        assert_same(samples, [make(index) for index in order])
        tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(samples) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in tensors)


def test_a_short_sample_at_the_very_end_of_the_mapping(monkeypatch):
    monkeypatch.setattr("epochless._store.shm.cache_store._SMALLEST_WINDOW", 2**21)
    cache = constant(lambda index: {"a rather long name for a field" * 3: index} if index < 9 else True, 10)
    cache.__getitems__(range(9))
    store = cache._epochless_.tiered.store
    store.segment.words[DATA_END] = len(store.window()) - 16
    assert cache[9] is True
    assert cache.__getitems__(range(10))[9] is True
    assert cache.stats().misses == 10
