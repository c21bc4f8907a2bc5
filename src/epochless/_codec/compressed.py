"""An 8-bit image that is pickled as its file's bytes, and comes back decoded. It is only ever held in memory."""

import io
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from epochless._codec import images


def _with_pillow(data: bytes, channels: int) -> Any:
    from PIL import Image

    image, mode = Image.open(io.BytesIO(data)), "RGB" if channels == 3 else "L"
    return np.array(image if image.mode == mode else image.convert(mode))


def _with_opencv(data: bytes, channels: int) -> Any:
    import cv2

    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR if channels == 3 else cv2.IMREAD_GRAYSCALE)


def _with_opencv_as_rgb(data: bytes, channels: int) -> Any:
    image, cv2 = _with_opencv(data, channels), sys.modules["cv2"]
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB)


DECODERS = {"pillow": _with_pillow, "opencv": _with_opencv, "opencv as rgb": _with_opencv_as_rgb}


def decoded(data: bytes, decoder: str, shape: tuple[int, ...]) -> Any:
    return DECODERS[decoder](data, 3 if shape[2:] == (3,) else 1).reshape(shape)


@dataclass(frozen=True)
class Compressed:
    """In a pickle it stands for the array."""

    data: bytes
    decoder: str
    shape: tuple[int, ...]

    def array(self) -> Any:
        return decoded(self.data, self.decoder, self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return decoded, (self.data, self.decoder, self.shape)

    def as_an_image(self, besides_pixels: Any) -> Any:
        height, width, channels = self.shape
        return _Call(
            images.rebuild_image, (self, "RGB" if channels == 3 else "L", (width, height), None, *besides_pixels)
        )


@dataclass(frozen=True)
class _Call:
    """In a pickle it stands for the result."""

    function: Any
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments
