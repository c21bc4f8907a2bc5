"""The colour operations of torchvision on its tensors of bytes with three channels."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from epochless._fast import area_kernels, pixels, tensor_kernels
from epochless._fast.operations import Form, Trials, operation
from epochless._fast.picture import Picture
from epochless._fast.pillow_operations import equalising
from epochless._fast.tensor_operations import V1, V2, planes_of, tensor_of

_FACTORS = 0, 0.37, 0.9, 1, 1.3, 1.9
_BYTES = np.arange(256, dtype=np.uint8)


def _in_both(name: str, trials: Trials) -> Callable[[Form], Form]:
    def register(form: Form) -> Form:
        operation(V1 + name, trials, True)(form)
        return operation(f"{V2}_color.{name}_image", trials, True)(form)

    return register


def _with_factors(image: Any) -> list[tuple[Any, ...]]:
    return [(image, factor) for factor in _FACTORS]


def _is_v2(real: Any) -> bool:
    return ".v2." in real.__module__


def _rgb(image: Any) -> Any:
    """Its planes, flat."""
    if len(image) != 3 or torch.get_default_dtype() is not torch.float32:
        raise TypeError(image)
    return planes_of(image).ravel()


def _like(image: Any, planes: Any) -> torch.Tensor:
    return tensor_of(planes.reshape(image.shape), image.stride())


@functools.cache
def _fuses() -> bool:
    """Whether this build's `add_(other, alpha=)`, which the second version uses, rounds once for each pixel. A loop's
    last few may take another way, so all remainders are tried."""
    step = 2.0**-12  # the square of 1 + step needs 25 bits
    for width, planar, channels in itertools.product(range(2, 67), (True, False), (1, 3)):
        image = torch.empty_strided((3, 3, width), pixels.strides_of(3, 3, width, planar=planar)).fill_(-1)
        if not image.add_(torch.full((channels, 3, width), 1 + step), alpha=1 + step).eq(2 * step + step**2).all():
            return False
    return True


def _mixed(real: Any, planes: Any, other: Any, factor: Any, own: float | None = None) -> Any:
    if type(factor) not in (int, float) or not 0 <= factor < 1e6 or (_is_v2(real) and not _fuses()):
        raise ValueError(factor)
    return tensor_kernels.mix(planes, other, factor if own is None else own, 1.0 - factor, _is_v2(real))


@_in_both("adjust_brightness", _with_factors)
def _brightness(real: Any, image: Any, /, brightness_factor: Any) -> Any:
    if type(brightness_factor) is not float:  # bytes times an integer would wrap around
        return NotImplemented
    planes = _rgb(image)
    return _like(image, _mixed(real, planes, np.zeros(image.shape[2], np.float32), brightness_factor))


@_in_both("adjust_contrast", _with_factors)
def _contrast(real: Any, image: Any, /, contrast_factor: Any) -> Any:
    """The order of the mean's sum is left to torch. Where it adds one value to many, it rounds a few of them twice."""
    grey = tensor_kernels.grey(planes := _rgb(image), _is_v2(real))
    mean = torch.mean(torch.from_numpy(grey).view(1, *image.shape[1:]), (-3, -2, -1), True).item()
    level = np.full(256, mean, np.float32)
    table = _mixed(real, _BYTES, level, contrast_factor)
    if not np.array_equal(table, tensor_kernels.mix(_BYTES, level, contrast_factor, 1.0 - contrast_factor, False)):
        return NotImplemented
    return _like(image, _mixed(real, planes, np.full(image.shape[2], mean, np.float32), contrast_factor))


@_in_both("adjust_saturation", _with_factors)
def _saturation(real: Any, image: Any, /, saturation_factor: Any) -> Any:
    """Likewise where threads share the channels of one pixel."""
    if _is_v2(real) and torch.get_num_threads() > 1 and not image.is_contiguous():
        return NotImplemented
    planes = _rgb(image)
    return _like(image, _mixed(real, planes, tensor_kernels.grey(planes, _is_v2(real)), saturation_factor))


@_in_both("adjust_sharpness", _with_factors)
def _sharpness(real: Any, image: Any, /, sharpness_factor: Any) -> Any:
    """A thirteenth of a whole number is never near a half, so the convolution's order does not show."""
    if min(image.shape[1:]) < 3:
        return NotImplemented
    smooth = area_kernels.smooth(planes := _rgb(image), *image.shape[1:]).astype(np.float32)
    if _is_v2(real):
        return _like(image, _mixed(real, planes, np.subtract(smooth, planes, smooth), sharpness_factor, 1))
    return _like(image, _mixed(real, planes, smooth, sharpness_factor))


@_in_both("adjust_hue", lambda image: [(image, at / 14) for at in (-7, -1, 0, 3, 7)])
def _hue(real: Any, image: Any, /, hue_factor: Any) -> Any:
    if type(hue_factor) is not float or not abs(hue_factor) <= 0.5:
        return NotImplemented
    turned = tensor_kernels.turn_hue(_rgb(image), hue_factor, _is_v2(real))
    return tensor_of(turned.reshape(image.shape), pixels.strides_of(*image.shape, planar=_is_v2(real)))


@_in_both("solarize", lambda image: [(image, each) for each in (0, 99.5, 100, 255.0)])
def _solarize(real: Any, image: Any, /, threshold: Any) -> Any:
    if type(threshold) not in (int, float) or not 0 <= threshold <= 255:
        return NotImplemented
    planes = _rgb(image)
    return _like(image, planes ^ -(planes >= math.ceil(np.float32(threshold))).view(np.uint8))


def _picture(image: Any) -> Picture:
    return Picture.of_planes(_rgb(image), image.shape[1], image.shape[2], None)


@_in_both("autocontrast", lambda image: [(image,)])
def _autocontrast(real: Any, image: Any, /) -> Any:
    """The library makes the table, of an image that has each byte between the same bounds."""
    planes = (picture := _picture(image)).planes().reshape(3, 1, -1)
    ramps = np.clip(_BYTES, planes.min(2, keepdims=True), planes.max(2, keepdims=True))
    return _like(image, picture.looked_up(real(torch.from_numpy(ramps)).numpy().reshape(3, 256)))


@_in_both("equalize", lambda image: [(image,)])
def _equalize(real: Any, image: Any, /) -> Any:
    picture = _picture(image)
    table = np.minimum(equalising(picture), 255).astype(np.uint8)
    return tensor_of(picture.looked_up(table).reshape(image.shape), pixels.strides_of(*image.shape, planar=True))
