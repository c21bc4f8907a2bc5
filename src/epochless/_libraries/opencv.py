"""OpenCV."""

import sys
from typing import Any

import numpy as np

from epochless._libraries.decoding import LARGEST_WHOLE, Decodes, Made, Source, encoder, is_a_path, suffix_of, whole
from epochless._libraries.library import Library

_PLACE, _WIDTH, _HEIGHT, _RATE, _COUNT = 1, 3, 4, 5, 7  # the numbers of a capture's properties
_MILLISECONDS = 0
_SEEKS = 4  # that are compared with reading in order


def _capture(files: Decodes, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs or not is_a_path(args[0]) or (source := files.source(args[0])) is None:
        return NotImplemented

    def decode() -> Made:
        capture = real(*args)
        fixed = {number: capture.get(number) for number in (_WIDTH, _HEIGHT, _RATE, _COUNT)}
        size = int(fixed[_WIDTH] * fixed[_HEIGHT] * fixed[_COUNT] * 3)
        if not (capture.isOpened() and 0 < size <= LARGEST_WHOLE and fixed[_RATE] > 0 and files.has_room(size)):
            return Made(capture)
        frames = _frames_of(capture, fixed)
        stored = (None, np.empty(0, np.uint8)) if frames is None else (fixed, frames)
        return Made(stored[0], 0, lambda: stored)

    found = files.read(source, _recipe(source), lambda fixed, frames: fixed, decode)
    return _Capture(files, real, source, found) if type(found) is dict else NotImplemented if found is None else found


def _recipe(source: Source) -> Any:
    return "cv2", "frames", suffix_of(source.name)


def _frames_of(capture: Any, fixed: dict[int, float]) -> Any:
    """None unless a frame's number says which it is: the rate is constant, and seeking gives what reading does."""
    frames = np.empty((count := int(fixed[_COUNT]), int(fixed[_HEIGHT]), int(fixed[_WIDTH]), 3), np.uint8)
    for number in range(count):
        is_there, frame = capture.read()
        is_on_time = abs(capture.get(_MILLISECONDS) * fixed[_RATE] / 1000 - number) < 0.1
        if not (is_there and is_on_time and frame.shape == frames.shape[1:]):
            return None
        frames[number] = frame
    if capture.grab():
        return None
    for number in {(count - 1) * at // (_SEEKS - 1) for at in range(_SEEKS)}:
        capture.set(_PLACE, number)
        if not np.array_equal(capture.read()[1], frames[number]):
            return None
    return frames


class _Capture:
    """Stands for a `VideoCapture`. For anything but reading frames by number it opens one, and is that from then on."""

    def __init__(self, files: Decodes, real: Any, source: Source, fixed: dict[int, float]) -> None:
        self._files, self._class, self._source, self._fixed = files, real, source, fixed
        self._sought, self._next, self._is_open, self._has_ended = -1, 0, True, False
        self._capture: Any = None

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._class

    def isOpened(self) -> Any:
        return self._is_open if self._capture is None else self._capture.isOpened()

    def release(self) -> None:
        self._is_open = False
        if self._capture is not None:
            self._capture.release()

    def get(self, number: Any) -> Any:
        known = {**self._fixed, _PLACE: float(self._next)} if self._serves() else {}
        return known[number] if type(number) is int and number in known else self._opened().get(number)

    def set(self, number: Any, value: Any) -> Any:
        is_a_number = isinstance(value, float | np.integer) or type(value) is int
        if not (self._serves() and number == _PLACE and is_a_number and value in range(int(self._fixed[_COUNT]))):
            return self._opened().set(number, value)
        self._sought, self._next, self._has_ended = int(value), int(value), False
        return True

    def grab(self) -> Any:
        if not self._serves() or self._next >= self._fixed[_COUNT]:
            return self._opened().grab()
        self._next += 1
        return True

    def retrieve(self, *args: Any, **kwargs: Any) -> Any:
        if self._serves() and not (args or kwargs) and self._next > max(0, self._sought) and not self._has_ended:
            number, source = self._next - 1, self._source
            frame = self._files.find(source, _recipe(source), lambda fixed, frames: frames[number].copy())
            if frame is not NotImplemented:
                return True, frame
        return self._opened().retrieve(*args, **kwargs)

    def read(self, *args: Any, **kwargs: Any) -> Any:
        if not self._serves() or args or kwargs:
            return self._opened().read(*args, **kwargs)
        if self._next < self._fixed[_COUNT]:
            return self.grab() and self.retrieve()
        self._has_ended = True
        return False, None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._opened(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("cannot pickle 'cv2.VideoCapture' object")

    def _serves(self) -> bool:
        return self._is_open and self._capture is None

    def _opened(self) -> Any:
        if self._capture is None:
            self._capture = capture = self._class(self._source.name) if self._is_open else self._class()
            if self._sought >= 0:
                capture.set(_PLACE, self._sought)
            for _ in range(max(0, self._sought), self._next + self._has_ended):
                capture.grab()
        return self._capture


def _is_a_buffer(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype == np.uint8 and value.ndim == 1


def _build() -> Any:
    """Two packages install this module, and each brings its own decoders."""
    return getattr(getattr(sys.modules.get("cv2"), "version", None), "opencv_version", None)


LIBRARIES = [
    Library(
        "cv2",
        random_functions=("randu", "randn", "randShuffle", "setRNGSeed"),
        readers={
            "cv2.imread": whole(settings=_build, package="cv2"),
            "cv2.imdecode": whole(_is_a_buffer, settings=_build, package="cv2"),
            "cv2.imencode": encoder,
            "cv2.VideoCapture": _capture,
        },
    )
]
