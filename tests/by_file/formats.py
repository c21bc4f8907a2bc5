"""Small files of each format. `write(name, path, seed)` makes one, and another seed gives other contents."""

import tarfile
import tempfile

import numpy as np
import torch
from PIL import Image


def pixels(rng, height=96, width=128):
    coarse = Image.fromarray(rng.integers(0, 255, (12, 16, 3), np.uint8)).resize((width, height))
    return np.array(coarse) ^ rng.integers(0, 16, (height, width, 3), np.uint8)


def image(mode="RGB", **options):
    return lambda path, rng: Image.fromarray(pixels(rng)).convert(mode).save(path, **options)


def turned(path, rng):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(pixels(rng)).save(path, exif=exif)


def archive(path, rng):
    with tempfile.NamedTemporaryFile(suffix=".jpg") as file, tarfile.open(path, "w") as out:
        image()(file.name, rng)
        out.add(file.name, "0.jpg")


def sound(subtype, channels=1):
    def write(path, rng):
        import soundfile

        soundfile.write(path, rng.uniform(-1, 1, (8000, channels)), 8000, subtype)

    return write


def table(method):
    def write(path, rng):
        import pandas as pd

        frame = pd.DataFrame({"x": rng.random(50), "n": rng.integers(9, size=50), "word": [*"abcde"] * 10})
        getattr(frame, method)(path)

    return write


def volume(rng):
    return rng.integers(-500, 500, (20, 24, 28)).astype("i2")


def nifti(path, rng):
    import nibabel

    scan = nibabel.Nifti1Image(volume(rng), np.diag([1.5, 1.5, 2, 1]))
    scan.header.set_slope_inter(0.3, 7)
    nibabel.save(scan, path)


def hdf5(path, rng):
    import h5py

    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=volume(rng), chunks=(7, 8, 9), compression="gzip")


def zarr_array(path, rng):
    import zarr

    zarr.create_array(path, data=volume(rng), chunks=(7, 8, 9), overwrite=True)


def video(codec):
    def write(path, rng):
        import cv2

        writer, first = cv2.VideoWriter(path, cv2.VideoWriter_fourcc(*codec), 10, (64, 48)), pixels(rng, 48, 64)
        for number in range(30):
            writer.write(np.roll(first, number, 1))
        writer.release()

    return write


WRITERS = {
    "rgb.jpg": image(quality=95),
    "grey.jpg": image("L"),
    "cmyk.jpg": image("CMYK"),
    "turned.jpg": turned,
    "rgb.png": image(),
    "rgba.png": image("RGBA"),
    "palette.png": image("P", transparency=3),
    "bits.png": image("1"),
    "deep.png": lambda path, rng: Image.fromarray(rng.integers(2**16, size=(96, 128)).astype("u2")).save(path),
    "rgb.webp": image(),
    "upside_down.tif": image(compression="tiff_lzw", tiffinfo={274: 3}),
    "sideways.tif": image(compression="tiff_lzw", tiffinfo={274: 6}),
    "rgb.tif": image(compression="tiff_adobe_deflate"),
    "images.tar": archive,
    "rows.npy": lambda path, rng: np.save(path, volume(rng)),
    "columns.npy": lambda path, rng: np.save(path, volume(rng).T),
    "two.npz": lambda path, rng: np.savez_compressed(path, a=volume(rng), b=volume(rng).T),
    "numbers.txt": lambda path, rng: np.savetxt(path, rng.random((50, 3))),
    "tensors.pt": lambda path, rng: torch.save({"x": torch.from_numpy(volume(rng)), "n": [1, "a"]}, path),
    "table.csv": table("to_csv"),
    "table.parquet": table("to_parquet"),
    "table.feather": table("to_feather"),
    "mono.flac": sound("PCM_16"),
    "deep.flac": sound("PCM_24", 2),
    "stereo.wav": sound("PCM_16", 2),
    "bytes.wav": sound("PCM_U8"),
    "lossy.ogg": sound("VORBIS"),
    "scan.nii.gz": nifti,
    "scan.h5": hdf5,
    "scan.zarr": zarr_array,
    "clip.mp4": video("mp4v"),
    "clip.avi": video("MJPG"),
}


def write(name, path, seed):
    WRITERS[name](str(path), np.random.default_rng(seed))
    return str(path)


def written(name, folder, count):
    return [write(name, folder / f"{number}-{name}", number) for number in range(count)]
