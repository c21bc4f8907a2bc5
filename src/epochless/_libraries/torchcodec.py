"""torchcodec. Its exact mode makes an index of the frames, so a frame's number says which it is."""

import functools
import sys
from typing import Any

import numpy as np
import torch

from epochless._libraries.decoding import LARGEST_WHOLE, Decodes, Made, is_a_path
from epochless._libraries.library import Library

_USUAL = {"seek_mode": "exact", "device": "cpu", "dimension_order": "NCHW"}


def _open(files: Decodes, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It only notes which file that is."""
    is_usual = all(name == "num_ffmpeg_threads" or _USUAL.get(name) == str(item) for name, item in kwargs.items())
    if not (len(args) == 1 and is_a_path(args[0]) and is_usual) or (source := files.source(args[0])) is None:
        return NotImplemented
    decoder = real(*args, **kwargs)
    decoder._epochless_source = source
    return decoder


def _numbers(name: str, count: int, args: tuple[Any, ...]) -> Any:
    """One, a list, or None."""
    if name == "get_frames_in_range":
        args = (slice(*args),) if len(args) > 1 else ()
    wanted = args[0] if len(args) == 1 else None
    if type(wanted) is slice and name != "get_frame_at" and name != "get_frames_at":
        is_whole = all(type(each) in (int, type(None)) for each in (wanted.start, wanted.stop, wanted.step))
        return list(range(count)[wanted]) or None if is_whole and (wanted.step or 1) > 0 != wanted.step else None
    listed = (wanted if type(wanted) is list else []) if name == "get_frames_at" else [wanted]
    if not listed or not all(type(each) is int and 0 <= each < count for each in listed):
        return None
    return listed if name == "get_frames_at" else wanted


def _frames(files: Decodes, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    decoder, name = real.__self__, real.__name__
    source, count = vars(decoder).get("_epochless_source"), len(decoder)
    given = (*args, kwargs["indices"]) if kwargs.keys() == {"indices"} and name == "get_frames_at" else args
    if source is None or len(given) != len(args) + len(kwargs) or (numbers := _numbers(name, count, given)) is None:
        return NotImplemented
    size, call = count * decoder.metadata.height * decoder.metadata.width * 3, functools.partial(real, *args, **kwargs)

    def take(times: Any, frames: Any) -> Any:
        if times is None:
            return NotImplemented
        data, kinds = torch.from_numpy(np.take(frames, numbers, 0)).movedim(-1, -3), sys.modules["torchcodec"]
        if name == "__getitem__":
            return data
        if name == "get_frame_at":
            return kinds.Frame(data, *times[:, numbers].tolist())
        return kinds.FrameBatch(data, *(torch.from_numpy(each[numbers]) for each in times))

    def decode() -> Made:
        if size > LARGEST_WHOLE or not files.has_room(size):
            return Made(call())
        try:
            found = decoder.get_frames_in_range(0, count)
        except RuntimeError:  # a part of it may still be whole
            return Made(NotImplemented, 0, lambda: (None, np.empty(0, np.uint8)))
        times = np.stack([found.pts_seconds.numpy(), found.duration_seconds.numpy()])
        frames = np.ascontiguousarray(found.data.movedim(-3, -1).numpy())
        return Made(take(times, frames), 0, lambda: (times, frames))

    return files.read(source, ("torchcodec", "frames"), take, decode)


_DECODER = "torchcodec.decoders._video_decoder.VideoDecoder"
_METHODS = "__getitem__", "get_frame_at", "get_frames_at", "get_frames_in_range"

LIBRARIES = [Library("torchcodec", readers={_DECODER: _open, **{f"{_DECODER}.{name}": _frames for name in _METHODS}})]
