"""Generates the files that the workloads read, and keeps them between runs."""

import functools
import importlib.util
import io
import os
from pathlib import Path

import numpy as np
from PIL import Image

from .harness import Skipped, build_folder

PHOTOGRAPHS = (
    *("astronaut.png", "chelsea.png", "coffee.png", "hubble_deep_field.jpg"),
    *("ihc.png", "motorcycle_left.png", "retina.jpg", "rocket.jpg"),
)
VOCABULARY_SIZE = 30_000


def generate(name, suffix, shapes, make):
    """The paths of one file per shape. File `i` does not depend on their number, so all scales share a folder."""
    folder = build_folder() / "data" / name
    folder.mkdir(parents=True, exist_ok=True)
    present = set(os.listdir(folder))
    names = [f"{index:07d}{suffix}" for index in range(len(shapes))]
    for index, file_name in enumerate(names):
        if file_name not in present:
            unfinished = folder / f"{os.getpid()}.part"
            unfinished.write_bytes(make(index, shapes[index]))
            unfinished.replace(folder / file_name)
    return [os.path.join(folder, file_name) for file_name in names]


@functools.cache
def photograph(name):
    package = importlib.util.find_spec("skimage")
    if package is None:
        raise Skipped("scikit-image, whose photographs the JPEGs are cut from, is not installed")
    return Image.open(Path(package.origin).parent / "data" / name).convert("RGB")


def jpeg(index, shape):
    """A random part of a photograph, resized to the shape."""
    random = np.random.default_rng(index)
    source = photograph(PHOTOGRAPHS[index % len(PHOTOGRAPHS)])
    height, width, _ = shape
    zoom = min(source.width / width, source.height / height) * random.uniform(0.4, 0.95)
    left, top = random.uniform(0, source.width - width * zoom), random.uniform(0, source.height - height * zoom)
    box = (left, top, left + width * zoom, top + height * zoom)
    file = io.BytesIO()
    source.resize((width, height), Image.Resampling.BILINEAR, box, reducing_gap=2).save(file, "JPEG", quality=90)
    return file.getvalue()


@functools.cache
def words():
    """Distinct made-up words; the frequent ones are short."""
    letters = str.maketrans("0123456789", "etaoinshrd")
    return [str(rank * 37).translate(letters) for rank in range(VOCABULARY_SIZE)]


def document(index, shape):
    """A text with Zipf's word frequencies. It leaves one token of the shape for the document's number."""
    ranks = np.random.default_rng(index).zipf(1.2, shape[0] - 1) % VOCABULARY_SIZE
    vocabulary = words()
    return " ".join(vocabulary[rank] for rank in ranks.tolist()).capitalize().encode()
