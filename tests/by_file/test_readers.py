"""Each reader against the call that it stands for, behind a draw, so that nothing but the files can be cached."""

import io
import random
import tarfile
import warnings
from pathlib import Path

import cv2
import formats
import numpy as np
import pandas as pd
import pytest
import torch
import torchvision.io
from PIL import Image, ImageOps
from support import assert_same

from epochless import EpochlessWarning, cached


def optional(name):
    """Stands for a library that an environment may lack."""
    try:
        return __import__(name, fromlist=["_"])
    except (ImportError, OSError, RuntimeError):
        return None


h5py, imageio, librosa, nibabel = map(optional, ("h5py", "imageio.v3", "librosa", "nibabel"))
parquet, sitk, skimage, soundfile = map(optional, ("pyarrow.parquet", "SimpleITK", "skimage.io", "soundfile"))
tifffile, decoders, zarr = map(optional, ("tifffile", "torchcodec.decoders", "zarr"))


def box():
    return tuple(
        slice(start := random.randrange(12), start + random.randint(1, 20), random.randint(1, 3)) for _ in "xyz"
    )


def opened(path):
    with Image.open(path) as image:
        image.load()
    return image


def from_a_stream(path):
    with open(path, "rb") as file:
        return Image.open(file).convert("RGB")


def from_a_member(path):
    with tarfile.open(path) as archive:
        return Image.open(archive.extractfile(archive.next())).convert("RGB")


def drafted(path):
    image = Image.open(path)
    image.draft("RGB", random.choice([(32, 24), (128, 96)]))
    return image.convert("RGB")


def pasted(path):
    image = Image.open(path).convert("RGB")
    copy = image.copy()
    image.paste((1, 2, 3), (0, 0, 9, 9))
    return image, copy, copy.crop((-4, 2, 30, 200)), np.asarray(copy.resize((20, 20)))


def from_an_archive(path):
    with np.load(path) as archive:
        return archive["a"], archive["b"]


def at_an_offset(path):
    dtype, start = random.choice(["float64", "float32", "int32", "int16"]), random.randrange(8000)
    return soundfile.read(path, random.choice([-1, 0, 900]), start, dtype=dtype, always_2d=random.random() < 0.5)


def after_a_seek(path):
    with soundfile.SoundFile(path) as file:
        file.seek(random.randrange(8000))
        return file.read(700, "float32"), file.tell(), file.read(50), file.tell()


def from_hdf5(path):
    with h5py.File(path, "r") as file:
        return file["x"][box()], file["x"][3], file["x"][..., -1], file["x"][1, 2, 3], file["x"][[1, 4]]


def with_sitk(path):
    scan = sitk.ReadImage(path)
    return (
        sitk.GetArrayFromImage(scan),
        scan.GetSpacing(),
        {key: scan.GetMetaData(key) for key in scan.GetMetaDataKeys()},
    )


def clip_with_opencv(path):
    capture = cv2.VideoCapture(path)
    capture.set(cv2.CAP_PROP_POS_FRAMES, random.randrange(int(capture.get(cv2.CAP_PROP_FRAME_COUNT))))
    clip = [capture.read() for _ in range(6)], capture.get(cv2.CAP_PROP_POS_FRAMES), capture.get(cv2.CAP_PROP_POS_MSEC)
    capture.release()
    return clip, capture.isOpened(), isinstance(capture, cv2.VideoCapture)


def clip_with_torchcodec(path):
    decoder, start = decoders.VideoDecoder(path), random.randrange(25)
    batch, frame = decoder.get_frames_at([start, 2, 2]), decoder.get_frame_at(start)
    return decoder[start], decoder[start : start + 9 : 2], batch.data, batch.pts_seconds, frame.data, frame.pts_seconds


IMAGES = "rgb.jpg grey.jpg cmyk.jpg turned.jpg rgb.png rgba.png palette.png bits.png deep.png rgb.webp rgb.tif"
WHOLE_NUMBERS = "mono.flac deep.flac stereo.wav bytes.wav"
READS = {
    "pillow": (Image, IMAGES, opened),
    "pillow, converted": (Image, IMAGES, lambda path: Image.open(path).convert("RGB")),
    "pillow, array": (Image, "rgb.jpg grey.jpg palette.png", lambda path: np.array(Image.open(path))),
    "pillow, crop": (Image, "rgb.jpg grey.jpg rgba.png", lambda path: Image.open(path).crop((3, 5, 40, 60))),
    "pillow, exif": (Image, "turned.jpg rgb.png", lambda path: ImageOps.exif_transpose(Image.open(path))),
    "pillow, stream": (Image, "rgb.jpg rgb.png", from_a_stream),
    "pillow, bytes": (Image, "rgb.jpg", lambda path: opened(io.BytesIO(Path(path).read_bytes()))),
    "pillow, tar": (Image, "images.tar", from_a_member),
    "pillow, edits": (Image, "rgb.jpg", pasted),
    "opencv": (cv2, "rgb.jpg turned.jpg deep.png", lambda path: cv2.imread(path, random.choice([-1, 0, 1]))),
    "opencv, bytes": (cv2, "rgb.jpg", lambda path: cv2.imdecode(np.fromfile(path, np.uint8), 1)),
    "torchvision": (torchvision, "rgb.jpg rgba.png", lambda path: torchvision.io.decode_image(path)),
    "torchvision, bytes": (
        torchvision,
        "rgb.jpg",
        lambda path: torchvision.io.decode_jpeg(torchvision.io.read_file(path)),
    ),
    "imageio": (imageio, "rgb.jpg deep.png", lambda path: imageio.imread(path)),
    "skimage": (skimage, "rgb.png", lambda path: skimage.imread(path)),
    "tifffile": (tifffile, "rgb.tif", lambda path: tifffile.imread(path)),
    "numpy": (np, "rows.npy columns.npy", lambda path: np.load(path)),
    "numpy, archive": (np, "two.npz", from_an_archive),
    "numpy, text": (np, "numbers.txt", lambda path: np.loadtxt(path, dtype=np.float32)),
    "torch": (torch, "tensors.pt", lambda path: torch.load(path)),
    "pandas, csv": (pd, "table.csv", lambda path: pd.read_csv(path, usecols=["x", "word"])),
    "pandas, parquet": (parquet, "table.parquet", lambda path: pd.read_parquet(path)),
    "pandas, feather": (parquet, "table.feather", lambda path: pd.read_feather(path)),
    "pyarrow": (parquet, "table.parquet", lambda path: parquet.read_table(path)),
    "soundfile": (soundfile, WHOLE_NUMBERS + " lossy.ogg", lambda path: soundfile.read(path)),
    "soundfile, offset": (soundfile, WHOLE_NUMBERS, at_an_offset),
    "soundfile, seek": (soundfile, WHOLE_NUMBERS, after_a_seek),
    "librosa": (librosa, "stereo.wav", lambda path: librosa.load(path, sr=4000)),
    "librosa, offset": (librosa, "mono.flac", lambda path: librosa.load(path, sr=None, offset=random.random() / 2)),
    "nibabel": (nibabel, "scan.nii.gz", lambda path: nibabel.load(path).get_fdata()),
    "nibabel, patch": (nibabel, "scan.nii.gz", lambda path: nibabel.load(path).dataobj[box()]),
    "simpleitk": (sitk and nibabel, "scan.nii.gz", with_sitk),
    "h5py": (h5py, "scan.h5", from_hdf5),
    "zarr": (zarr, "scan.zarr", lambda path: zarr.open(path, mode="r")[box()]),
    "opencv, video": (cv2, "clip.mp4 clip.avi", clip_with_opencv),
    "torchcodec": (decoders, "clip.mp4", clip_with_torchcodec),
}
CASES = [
    pytest.param(name, read, id=f"{title}: {name}", marks=pytest.mark.skipif(not library, reason="not installed"))
    for title, (library, names, read) in READS.items()
    for name in names.split()
]


class Drawn:
    def __init__(self, paths, read):
        self.paths, self.read = paths, read

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.read(random.choice(self.paths))


def described(value):
    """All that a program could tell of it. The value is then spoiled, which must not reach the cache."""
    if isinstance(value, tuple | list | dict):
        return type(value), [described(each) for each in (value.items() if isinstance(value, dict) else value)]
    if isinstance(value, np.ndarray):
        found = value.copy(), value.flags.writeable, value.flags.c_contiguous, value.flags.f_contiguous
        if value.flags.writeable:
            value[...] = 0
        return found
    if isinstance(value, torch.Tensor):
        return value.clone(), value.zero_().stride()
    if isinstance(value, Image.Image):
        found = value.tobytes(), value.mode, value.size, value.format, value.info.copy(), value.getpalette(None)
        value.paste(0, (0, 0, 2, 2))
        return type(value).__name__, found, getattr(value, "filename", None)
    if isinstance(value, pd.DataFrame):
        found = value.to_dict("split"), repr(value.dtypes), repr(value.index)
        value.iloc[0, 0] = 0
        return found
    return (value.to_pydict(), str(value.schema)) if hasattr(value, "to_pydict") else value


def epochs(dataset, count):
    random.seed(0)
    return [described(dataset[index]) for _ in range(count) for index in range(len(dataset))], random.random()


@pytest.mark.parametrize(("name", "read"), CASES)
def test_a_served_call_equals_the_real_one_and_follows_its_file(name, read, tmp_path):
    dataset = Drawn(formats.written(name, tmp_path, 2), read)
    cache = cached(dataset)
    for _ in range(2):
        assert_same(epochs(cache, 3), epochs(dataset, 3))
    before = cache.stats()
    assert_same(epochs(cache, 3), epochs(dataset, 3))
    assert cache.stats().hits - before.hits >= 24
    formats.write(name, dataset.paths[0], 9)
    assert_same(epochs(cache, 1), epochs(dataset, 1))


@pytest.mark.skipif(not soundfile, reason="not installed")
def test_sound_keeps_its_sixteen_bits(tmp_path):
    cache = cached(Drawn(formats.written("mono.flac", tmp_path, 2), at_an_offset))
    epochs(cache, 3)
    assert 2 * 16000 < cache.stats().bytes < 2 * 17000


@pytest.mark.skipif(not soundfile, reason="not installed")
def test_an_offset_into_a_lossy_file_is_really_read(tmp_path):
    dataset = Drawn(formats.written("lossy.ogg", tmp_path, 2), at_an_offset)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", EpochlessWarning)
        assert_same(epochs(cache := cached(dataset), 3), epochs(dataset, 3))
    assert cache.stats().bytes < 2000


def test_a_draft_is_not_served_the_whole_image(tmp_path):
    dataset = Drawn(formats.written("rgb.jpg", tmp_path, 2), lambda path: (opened(path), drafted(path)))
    assert_same(epochs(cached(dataset), 3), epochs(dataset, 3))


def test_an_image_that_outlives_its_sample_keeps_the_pixels_of_its_time(tmp_path):
    dataset = Drawn(formats.written("rgb.jpg", tmp_path, 1), from_a_stream)
    epochs(cache := cached(dataset), 3)
    ours, theirs = cache[0], dataset[0]
    formats.write("rgb.jpg", dataset.paths[0], 9)
    cache[0]
    assert_same(described(ours), described(theirs))


@pytest.mark.parametrize("title", ["pillow", "opencv", "numpy", "torchvision"])
@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_a_bad_file_fails_as_it_does_without_the_cache(title, damage, tmp_path):
    _, names, read = READS[title]
    dataset = Drawn(formats.written(names.split()[0], tmp_path, 2), read)
    epochs(cache := cached(dataset), 3)
    path = Path(dataset.paths[0])
    path.unlink() if damage == "missing" else path.write_bytes(path.read_bytes()[:900])

    def outcome(source, index):
        random.seed(index)
        try:
            return described(source[index])
        except Exception as error:
            return repr(error)

    assert_same(*([outcome(source, index) for index in range(8)] for source in (cache, dataset)))


@pytest.mark.parametrize("name", ["upside_down.tif", "sideways.tif"])
@pytest.mark.filterwarnings("ignore::epochless.EpochlessWarning")
def test_a_tiff_that_loading_turns_is_turned_once(name, tmp_path):
    dataset = Drawn(formats.written(name, tmp_path, 2), opened)
    assert_same(epochs(cached(dataset), 3), epochs(dataset, 3))


@pytest.mark.skipif(not h5py, reason="not installed")
def test_a_library_may_pass_more_than_the_key(tmp_path):
    def as_floats(path):
        with h5py.File(path, "r") as file:
            return file["x"].astype("f4")[box()], file["x"][box()]

    dataset = Drawn(formats.written("scan.h5", tmp_path, 2), as_floats)
    assert_same(epochs(cached(dataset), 3), epochs(dataset, 3))


@pytest.mark.parametrize("draws", [True, False])
def test_two_dots_behind_a_link_lead_to_the_parent_of_its_target(draws, tmp_path):
    (tmp_path / "far" / "train").mkdir(parents=True)
    (tmp_path / "train").symlink_to(tmp_path / "far" / "train")
    paths = [str(tmp_path / "train" / ".." / "x.npy"), str(tmp_path / "x.npy")]

    class Both(Drawn):
        def __getitem__(self, index):
            return [np.load(path) for path in (random.sample(paths, 2) if draws else paths)]

    for number, path in enumerate(paths):
        np.save(path, [number])
    cache = cached(dataset := Both(paths, None))
    assert_same(epochs(cache, 3), epochs(dataset, 3))
    np.save(paths[0], [7])
    assert_same(epochs(cache, 2), epochs(dataset, 2))


@pytest.mark.parametrize("on_disk", [False, True])
def test_an_image_that_is_replaced_while_it_waits_is_never_garbled(on_disk, tmp_path):
    (path,), meanwhile = formats.written("rgb.png", tmp_path, 1), []

    def late(path):
        image = Image.open(path).convert("RGB")
        while meanwhile:
            meanwhile.pop()()
        return np.array(image)

    def replace():
        Image.new("RGB", (300, 300)).save(path)
        epochs(other := cached(Drawn([path], opened), **options), 2)
        assert other.stats().hits

    options = {"directory": tmp_path / "cache"} if on_disk else {}
    epochs(cache := cached(Drawn([path], late), ignore="read", **options), 3)
    before = cache[0]
    meanwhile.append(replace)
    try:
        assert np.array_equal(cache[0], before)
    except OSError as error:  # if it had not taken its pixels yet
        assert "was replaced while" in str(error)
    assert cache[0].shape == (300, 300, 3)
