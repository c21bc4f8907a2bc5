"""soundfile, and librosa, which reads through it.

A file of whole numbers is held as those, and serves any offset and type. Other formats serve only an equal call from
their start, since a lossy decoder gives other values after a seek.
"""

import functools
import importlib.metadata
import sys
from typing import Any

import numpy as np

from epochless._libraries.decoding import LARGEST_WHOLE, Decodes, Made, Source, encoder, is_a_path, whole
from epochless._libraries.library import Library

_RECIPE = "soundfile", "samples"
_FORMATS = "FLAC", "WAV", "WAVEX", "AIFF"
_NARROWEST: dict[str, Any] = dict.fromkeys(("PCM_16", "PCM_S8", "PCM_U8"), np.dtype("i2")) | {"PCM_24": np.dtype("i4")}
_TYPES = "float64", "float32", "int32", "int16"
_FROM_THE_START = whole(allows=lambda file, frames=-1, start=0, *args, **kwargs: not start)


def _converted(samples: Any, dtype: str, always_2d: bool) -> Any:
    """As libsndfile does it. Each factor is a power of two, and no sample has more than 24 bits."""
    samples = samples if always_2d or samples.shape[1] > 1 else samples[:, 0]
    if (wanted := np.dtype(dtype)).kind == "f":
        return np.multiply(samples, wanted.type(0.5 ** (8 * samples.itemsize - 1)), dtype=wanted)
    if wanted.itemsize < samples.itemsize:
        return (samples >> 16).astype(wanted)
    return samples.astype(wanted) << 8 * (wanted.itemsize - samples.itemsize)


def _served(files: Decodes, source: Source, take: Any, real: Any) -> Any:
    """`real` is called only where the file cannot be held."""

    def decode() -> Made:
        try:
            file = sys.modules["soundfile"].SoundFile(source.name)
        except RuntimeError:
            return Made(NotImplemented)
        with file:
            if (dtype := _NARROWEST.get(file.subtype)) is None or file.format not in _FORMATS:
                return Made(NotImplemented, 0, lambda: (None, np.empty(0, np.uint8)))
            size = file.frames * file.channels * dtype.itemsize
            try:
                is_wanted = size <= LARGEST_WHOLE and files.has_room(size)
                samples = file.read(dtype=dtype.name, always_2d=True) if is_wanted else None
            except RuntimeError:  # a part of it may still be whole
                samples = None
        if samples is None or len(samples) != file.frames:
            return Made(real(), size)
        return Made(take(file.samplerate, samples), size, lambda: (file.samplerate, samples))

    return files.read(source, _RECIPE, lambda rate, samples: take(rate, samples) if rate else NotImplemented, decode)


def _are_whole(*numbers: Any) -> bool:
    return all(type(each) is int or isinstance(each, np.integer) for each in numbers)


def _read(files: Decodes, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    names = "file", "frames", "start", "stop", "dtype", "always_2d"
    given = dict(zip(names, args, strict=False)) | kwargs
    if len(given) != len(args) + len(kwargs) or not given.keys() <= set(names) or not is_a_path(given.get("file")):
        return NotImplemented
    frames, start, stop = given.get("frames", -1), given.get("start", 0), given.get("stop")
    dtype, always_2d = _name_of(given.get("dtype", "float64")), given.get("always_2d", False)
    if dtype is None or not _are_whole(frames, start, stop or 0) or (frames >= 0 and stop is not None):
        return NotImplemented

    def take(rate: int, samples: Any) -> Any:
        return _converted(samples[start:stop][: frames if frames >= 0 else None], dtype, always_2d), rate

    source, call = files.source(given["file"]), functools.partial(real, *args, **kwargs)
    found = NotImplemented if source is None else _served(files, source, take, call)
    return _FROM_THE_START(files, real, *args, **kwargs) if found is NotImplemented else found


def _read_on(files: Decodes, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Of an open file, from where it stands."""
    file, names = real.__self__, ("frames", "dtype", "always_2d")
    given = dict(zip(names, args, strict=False)) | kwargs
    if len(given) != len(args) + len(kwargs) or not given.keys() <= set(names):
        return NotImplemented
    frames, dtype = given.get("frames", -1), _name_of(given.get("dtype", "float64"))
    if dtype is None or not _are_whole(frames) or file.closed or file.mode != "r" or file.format not in _FORMATS:
        return NotImplemented
    if (source := vars(file).get("_epochless_source")) is None or source != files.source(file.name):
        return NotImplemented
    start = file.tell()

    def take(rate: int, samples: Any) -> Any:
        return _converted(samples[start:][: frames if frames >= 0 else None], dtype, given.get("always_2d", False))

    found = _served(files, source, take, functools.partial(real, *args, **kwargs))
    if found is not NotImplemented and file.tell() == start:
        file.seek(start + len(found))
    return found


def _open(files: Decodes, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It only notes which file that is, since another may take its name while it is open."""
    if not (args and is_a_path(args[0])) or (source := files.source(args[0])) is None:
        return NotImplemented
    file = real(*args, **kwargs)
    vars(file)["_epochless_source"] = source
    return file


def _name_of(dtype: Any) -> str | None:
    name = dtype if type(dtype) is str else getattr(dtype, "__name__", None) or getattr(dtype, "name", None)
    return name if name in _TYPES else None


@functools.cache
def _resamplers() -> Any:
    return [importlib.metadata.version(name) for name in ("soundfile", "soxr")]


LIBRARIES = [
    Library(
        "soundfile",
        readers={
            "soundfile.read": _read,
            "soundfile.SoundFile": _open,
            "soundfile.SoundFile.read": _read_on,
            "soundfile.write": encoder,
        },
    ),
    Library(
        "librosa",
        readers={
            "librosa.core.audio.load": whole(
                allows=lambda *args, **kwargs: not kwargs.get("offset"), settings=_resamplers
            )
        },
    ),
]
