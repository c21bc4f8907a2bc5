"""Whatever torch's workers can return, ours can, and it arrives alike."""

import io
import os
import signal
import struct
import threading
from multiprocessing.reduction import ForkingPickler

import psutil
import pytest
import torch
from PIL import Image
from support import as_list, assert_same, with_workers

from epochless import DataLoader, EpochlessWarning, cached


class Made:
    """Each sample is what one function makes, in the worker."""

    def __init__(self, *makers):
        self.makers = makers

    def __len__(self):
        return len(self.makers)

    def __getitem__(self, index):
        return self.makers[index]()


def alone(samples):
    return samples[0]


def through_both(*makers):
    options = {"collate_fn": alone, "timeout": 60, **with_workers(1)}
    return zip(*(list(cls(Made(*makers), **options)) for cls in (DataLoader, torch.utils.data.DataLoader)), strict=True)


class Handle:
    def __init__(self, name):
        self.name, self.lock = name, threading.Lock()


class Tagged(torch.Tensor):
    pass


ForkingPickler.register(Handle, lambda handle: (Handle, (handle.name,)))
ForkingPickler.register(Tagged, lambda tensor: (str, (f"{len(tensor)} tagged",)))


def test_registered_reducers_are_used():
    handles, tagged = through_both(lambda: [Handle("a")], lambda: torch.ones(3).as_subclass(Tagged))
    assert [batch[0].name for batch in handles] == ["a", "a"]
    assert tagged == ("3 tagged", "3 tagged")


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:Sparse", "ignore:The PyTorch API of nested")
def test_tensors_of_every_kind():
    def nested(layout):
        return lambda: torch.nested.nested_tensor([torch.ones(2), torch.arange(3.0)], layout=layout)

    makers = [
        lambda: torch.eye(3).to_sparse(),
        lambda: torch.eye(3).to_sparse_csr(),
        lambda: torch.nn.Parameter(torch.ones(2)),
        lambda: torch.ones(2, requires_grad=True),
        lambda: torch.ones(2, dtype=torch.uint16),
        lambda: torch.ones(2, 3, device="meta"),
        nested(torch.strided),
        nested(torch.jagged),
        lambda: torch.arange(5).untyped_storage(),
        lambda: torch.arange(5.0).share_memory_()[1:],
    ]
    for ours, theirs in through_both(*makers):
        assert type(ours) is type(theirs)
        if isinstance(ours, torch.UntypedStorage):
            assert ours.tolist() == theirs.tolist()
        elif ours.is_meta:
            assert ours.shape == theirs.shape
        else:
            assert_same(*((each.unbind() if each.is_nested else each) for each in (ours, theirs)))


def test_a_view_that_repeats_elements_does_not_grow():
    makers = [
        lambda: torch.arange(90_000.0).view(1, 1, 300, 300).expand(8, 4, -1, -1),
        lambda: torch.arange(24).view(4, 6)[1:, 2:3].expand(3, 1000),
        lambda: torch.arange(20_000)[5:].unfold(0, 50, 2),
        lambda: torch.tensor(1 + 2j).conj().resolve_conj().expand(1000),
    ]
    for ours, theirs in through_both(*makers):
        assert torch.equal(ours, theirs)
        assert ours.untyped_storage().nbytes() <= theirs.untyped_storage().nbytes()


class Rows:
    def __init__(self):
        self.rows = torch.zeros(4, 6, dtype=torch.bfloat16).share_memory_()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.rows[index, ::2]


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_shared_tensor_is_the_same_memory(method):
    dataset = Rows()
    rows = list(DataLoader(dataset, None, **with_workers(2, method)))
    for index, row in enumerate(rows):  # and the workers have gone
        row += index
    assert dataset.rows.tolist() == [[index, 0] * 3 for index in range(4)]


def test_shared_memory_that_a_worker_makes_for_a_batch_is_not_kept():
    kept = list(DataLoader(Made(*[lambda: torch.ones(50_000).share_memory_()] * 20), None, **with_workers(1)))
    assert all(batch.sum() == 50_000 for batch in kept)
    inside = [part for part in psutil.Process().memory_maps() if "/torch_" in part.path and part.size >= 200_000]
    assert inside == []


def test_a_shared_tensor_arrives_though_its_worker_has_died():
    class Dying(Rows):
        def __getitem__(self, index):
            if index == 2 and not self.rows[0, 1]:
                self.rows[0, 1] = 1
                os.kill(os.getpid(), signal.SIGKILL)
            return self.rows[index]

    dataset = Dying()
    with pytest.warns(EpochlessWarning, match="replaced"):
        rows = list(DataLoader(dataset, None, prefetch_factor=4, **with_workers(1)))
    assert torch.equal(torch.stack(rows), dataset.rows)


class OnDevice:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.arange(1000, device="cuda")[index : index + 2]


@pytest.mark.gpu
def test_tensors_on_a_gpu_stay_there_and_outlive_their_worker():
    batches = list(DataLoader(OnDevice(), 2, **with_workers(1, "spawn")))
    assert all(batch.is_cuda for batch in batches)
    assert torch.cat(batches).tolist() == [[index, index + 1] for index in range(4)]


FORMATS = "MPO", "GIF", "PNG", "WEBP", "TIFF"


def two_frames(format):
    file = io.BytesIO()
    Image.new("RGB", (16, 16), "red").save(
        file, format, save_all=True, append_images=[Image.new("RGB", (16, 16), "blue")]
    )
    return file.getvalue()


def loaded(data, frame=0):
    """As Hugging Face's datasets decode it."""
    image = Image.open(io.BytesIO(data))
    image.seek(frame)
    image.load()
    image.getexif()
    return image


def pixels(image):
    return image.convert("RGB").tobytes()


def test_an_image_of_several_frames_arrives_as_its_current_frame():
    cases = [(two_frames(format), frame) for format in FORMATS for frame in (0, 1)]
    for ours, theirs in through_both(*(lambda case=case: loaded(*case) for case in cases)):
        assert (type(ours), ours.mode, pixels(ours)) == (type(theirs), theirs.mode, pixels(theirs))


class Files:
    def __init__(self, data, frame=0, paint=False):
        self.data, self.frame, self.paint = data, frame, paint

    def __len__(self):
        return 1

    def __getitem__(self, index):
        image = loaded(self.data, self.frame)
        if self.paint:
            image.paste(0, (0, 0, 4, 4)) if image.mode != "P" else image.putpalette([1, 2, 3] * 256)
        return image


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("change", [{}, {"frame": 1}, {"paint": True}], ids=["untouched", "seeked", "painted"])
def test_a_cached_image_keeps_its_other_frames(format, change, recwarn):
    source = Files(two_frames(format), **change)
    cache = cached(source)
    for _ in range(2):
        read, expected = cache[0], source[0]
        assert (type(read), read.tell(), pixels(read)) == (type(expected), expected.tell(), pixels(expected))
        read.seek(1), expected.seek(1)
        assert (pixels(read), read.info) == (pixels(expected), expected.info)
    is_stored = not change and format != "WEBP"  # whose decoder does not give the file back
    assert cache.stats().hits == is_stored
    assert any("partly read animation" in str(warning.message) for warning in recwarn) != is_stored


@pytest.mark.parametrize(
    "wrap", [cached, lambda source: next(iter(DataLoader(source, 1, num_workers=1, collate_fn=list)))]
)
def test_asking_a_gif_for_its_frames_does_not_undo_an_edit(wrap):
    file = io.BytesIO()
    Image.new("RGB", (8, 8), "red").save(file, "GIF")
    source = Files(file.getvalue(), paint=True)
    assert pixels(wrap(source)[0]) == pixels(source[0]) == bytes([1, 2, 3] * 64)


def with_odd_exif():
    """XResolution is text, which Pillow reads and cannot write. There is an orientation and an ISO too."""
    tags = [(274, 3, 1, b"\6"), (282, 2, 3, b"72"), (305, 2, 3, b"ab"), (0x8769, 4, 1, struct.pack("<I", 62))]
    first = struct.pack("<H", 4) + b"".join(struct.pack("<HHI4s", *tag) for tag in tags) + bytes(4)
    inner = struct.pack("<HHHI4sI", 1, 34855, 3, 1, b"\x64", 0)
    file = io.BytesIO()
    Image.new("RGB", (16, 16)).save(file, "JPEG", exif=b"Exif\0\0II*\0" + struct.pack("<I", 8) + first + inner)
    image = loaded(file.getvalue())
    image.getexif()[274] = 1
    del image.getexif()[305]
    return image


def test_exif_that_cannot_be_written_survives_with_its_edits():
    with pytest.raises((TypeError, struct.error)):
        with_odd_exif().getexif().tobytes()
    cache = cached(Made(with_odd_exif))
    ((sent,),) = DataLoader(Made(with_odd_exif), collate_fn=as_list, **with_workers(1))
    for image in sent, cache[0], cache[0]:
        assert dict(image.getexif()) == {274: 1, 282: "72", 0x8769: 62}
        assert image.getexif().get_ifd(0x8769) == {34855: 100}
    assert cache.stats().hits == 1
