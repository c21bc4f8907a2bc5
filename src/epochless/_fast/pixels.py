"""An 8-bit image as a plain array, which a cache entry holds and the kernels read without Pillow in between.

    {"epochless:PIL": array, "more": bytes}      also "epochless:Tensor" and "epochless:Image", without "more"

The array is height × width × channels. "more" holds a PIL image's attributes, EXIF and class, if it has any.
"""

import contextvars
import sys
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from epochless._codec import arrays, images, pickled
from epochless._system.signals import ignoring_failure

PIL, TENSOR, IMAGE = KINDS = "epochless:PIL", "epochless:Tensor", "epochless:Image"
ARRAY = "array"  # which is stored as it is
MODES = {3: "RGB", 1: "L"}


class Keeper(Protocol):
    """Gives what `make` would, which is `size` bytes, flat, and depends only on `pixels` and `how`."""

    def __call__(self, settings: str, pixels: Any, how: tuple[Any, ...], size: int, make: Callable[[], Any]) -> Any: ...


keeper = contextvars.ContextVar[Keeper | None]("keeper", default=None)  # of the cache that is being read


def kind_of(value: Any) -> str | None:
    """None unless it is a dense RGB or grey image of 8 bits, of a class whose behaviour is known."""
    cls = type(value)
    if cls.__module__.startswith("PIL.") and hasattr(cls, "getbands"):
        return PIL if vars(value).get("_mode") in ("RGB", "L") and value.width and value.height else None
    if cls is np.ndarray:
        is_image = value.dtype == np.uint8 and value.ndim >= 2 and value.shape[2:] in ((), (3,)) and value.size
        return ARRAY if is_image and value.flags.c_contiguous else None
    kind = tensor_kind(cls)
    if kind is None or value.dtype is not torch.uint8 or vars(value) or arrays.traits_of(value) != arrays.PLAIN:
        return None
    return kind if is_planar(value) is not None and len(value) in MODES else None


def tensor_kind(cls: type) -> str | None:
    is_image = cls is getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None)
    return TENSOR if cls is torch.Tensor else IMAGE if is_image else None


def is_planar(tensor: torch.Tensor) -> bool | None:
    """False for channels last. None for any other layout, and where a side of 1 leaves it open."""
    shape, strides = tensor.shape, tensor.stride()
    if len(shape) != 3 or min(shape[1:]) < 2:
        return None
    return next((planar for planar in (True, False) if strides == strides_of(*shape, planar=planar)), None)


def strides_of(channels: int, height: int, width: int, *, planar: bool) -> tuple[int, int, int]:
    return (height * width, width, 1) if planar else (1, width * channels, channels)


def array_of(image: Any, kind: str) -> Any:
    """A copy."""
    if kind == PIL:
        return images.pixels_of(image)
    if kind == ARRAY:
        return image.reshape(*image.shape[:2], -1).copy()
    return arrays.elements_of(image).transpose(1, 2, 0).copy("K")


def as_kind(tensor: torch.Tensor, kind: str) -> Any:
    if kind == TENSOR:
        return tensor
    from torchvision.tv_tensors import Image

    return tensor.as_subclass(Image)


def pack(value: Any) -> Any:
    """The form for an entry, or the value itself if it has none. A grey tensor's array would not show its layout."""
    kind = kind_of(value)
    if kind in (TENSOR, IMAGE) and len(value) == 3:
        return {kind: array_of(value, kind)}
    if kind != PIL or any(images.unloaded_in(value)) or images.is_animated(value):
        return value
    return packed_image(array_of(value, PIL), images.besides_pixels(value)) or value


def packed_image(array: Any, more: Any) -> dict[str, Any] | None:
    """`more` is as `images.besides_pixels` gives it."""
    with ignoring_failure():  # storing the image itself will say what cannot be pickled
        return {PIL: array} if more == ({}, None, None) else {PIL: array, "more": pickled.encode(more)}
    return None


def kind_in(value: Any) -> str | None:
    """Of what `pack` has made. None for anything else."""
    first = next(iter(value), None) if type(value) is dict else None
    return first if type(first) is str and first in KINDS else None


def unpack(value: Any) -> Any:
    kind = kind_in(value)
    return value if kind is None else Pixels(kind, value[kind], value.get("more"))


class Pixels:
    """Stands for an image from the cache until some code needs the object itself."""

    __slots__ = "_more", "array", "kind", "made"

    def __init__(self, kind: str, array: Any, more: bytes | None) -> None:
        self.kind, self.array, self._more = kind, array, more
        self.made: Any = None  # from then on it may have been edited

    @property
    def info(self) -> dict[Any, Any]:
        return dict(self._besides()[0].get("info", {}))

    def real(self, waits: bool | None = None) -> Any:
        if self.made is None:
            height, width, channels = self.array.shape
            if self.kind == PIL:
                attributes, exif, cls = self._besides()
                self.made = images.rebuild_image(
                    self.array, MODES[channels], (width, height), None, attributes, exif, cls, waits
                )
            else:
                self.array = np.require(self.array, requirements="W")  # Pillow's own, on a miss, is not
                self.made = as_kind(torch.from_numpy(self.array.transpose(2, 0, 1)), self.kind)
        return self.made

    def _besides(self) -> Any:
        return ({}, None, None) if self._more is None else pickled.decode(memoryview(self._more))
