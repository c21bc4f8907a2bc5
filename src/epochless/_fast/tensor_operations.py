"""The operations of torchvision that give tensors, normalise them or blur them."""

import collections
import functools
import sys
from typing import Any

import numpy as np
import torch

from epochless._codec import arrays
from epochless._fast import colour_kernels, kernels, passes, pixels, tensor_kernels
from epochless._fast.draws import Draws
from epochless._fast.operations import operation
from epochless._fast.picture import Picture
from epochless._fast.values import Lookup

V1, V2 = "torchvision.transforms._functional_tensor.", "torchvision.transforms.v2.functional."
_HALF_A_STEP = 2.0**-17  # between floats of 32 bits below 256
_NEGLIGIBLE = 1e-9
_MOST_SHAPES = 64

_lookup_for = functools.cache(Lookup)


@operation("torchvision.transforms.functional.to_tensor", lambda image: [(image,)])
def _to_tensor(real: Any, pic: Any) -> Any:
    if pixels.kind_of(pic) != pixels.PIL or torch.get_default_dtype() is not torch.float32:
        return NotImplemented
    picture, lookup = Picture.of(pic), _lookup_for(real)
    return picture.real() if picture and lookup.takes(picture) and lookup.apply(picture, Draws()) else NotImplemented


def planes_of(tensor: Any) -> Any:
    """Channels × height × width, contiguous."""
    if pixels.kind_of(tensor) != pixels.TENSOR or not passes.ROUNDS_AS_WE_DO:
        raise TypeError(tensor)
    array = arrays.elements_of(tensor)
    if array.flags.c_contiguous:
        return array
    return colour_kernels.planes(array.ravel("K"), 0, array.strides[1], 3, *array.shape[1:], False).reshape(array.shape)


def tensor_of(planes: Any, strides: tuple[int, ...]) -> torch.Tensor:
    made = torch.empty_strided(planes.shape, strides, dtype=torch.uint8, device=arrays.CPU)
    if len(planes) == 3 and pixels.is_planar(made) is False:
        made.numpy().ravel("K")[:] = kernels.interleaved(planes.ravel())
    else:
        made.numpy()[:] = planes
    return made


def _normalize(real: Any, image: Any, mean: Any, std: Any, inplace: bool = False) -> Any:
    """In one pass, where the library makes two or three."""
    is_plain = type(image) is torch.Tensor and image.dtype is torch.float32 and arrays.traits_of(image) == arrays.PLAIN
    if inplace or not is_plain or (planar := pixels.is_planar(image)) is None or vars(image):
        return NotImplemented
    if not all(type(each) in (list, tuple) and set(map(type, each)) <= {float, int} for each in (mean, std)):
        return NotImplemented
    settings = np.array([mean, std], np.float32)
    if settings.shape != (2, 3) or len(image) != 3 or not settings[1].all():
        return NotImplemented
    made = torch.empty_strided(image.shape, image.stride(), dtype=torch.float32, device=arrays.CPU)
    settings = np.repeat(settings, image.shape[2], 1) if planar else np.tile(settings, image.shape[2])
    tensor_kernels.normalize(*(each.numpy().ravel("K") for each in (image, made)), *settings, planar)
    return made


for _name in V1 + "normalize", V2 + "_misc.normalize_image":
    operation(_name, lambda image: [(image / 255, [0.485, 0.456, 0], (0.229, 0.224, 3))], True)(_normalize)


_sightings = collections.Counter[Any]()
_layouts: dict[Any, tuple[int, ...] | None] = {}  # of the result, or None where the library sums in another order


def _blur(real: Any, image: Any, kernel_size: Any, sigma: Any) -> Any:
    """The library's convolution chooses its way by shape, layout and threads. So each such case is probed."""
    (across, down), (channels, height, width) = kernel_size, image.shape
    if not (
        type(across) is type(down) is int and across % 2 == down % 2 == 1 and 1 < across < width and 1 < down < height
    ):
        return NotImplemented
    if type(sigma) is not list or [type(each) is float and each > 0 for each in sigma] != [True, True]:
        return NotImplemented
    planes, weights = planes_of(image), _weights(real, kernel_size, sigma)
    case = real, image.shape, image.stride(), across, down, torch.get_num_threads(), torch.backends.mkldnn.enabled
    if case not in _layouts:
        if len(_sightings) >= _MOST_SHAPES:
            _sightings.clear()
        _sightings[case] += 1
        if _sightings[case] < 2 or len(_layouts) >= _MOST_SHAPES:  # sizes that never recur are not worth it
            return NotImplemented
        _layouts[case] = _probe(real, image, kernel_size)
    if (strides := _layouts[case]) is None:
        return NotImplemented
    factors = [weights.sum(axis, np.float64) for axis in (1, 0)]
    factors = [np.where(each > _NEGLIGIBLE, each / np.sqrt(each.sum()), 0).astype(np.float32) for each in factors]
    theirs = np.minimum(255.0 * weights, _HALF_A_STEP).sum()
    ours = 2 * _HALF_A_STEP * (sum(map(np.count_nonzero, factors)) + 4) + 255 * abs(np.outer(*factors) - weights).sum()
    blurred = tensor_kernels.blur(
        _padded(planes, weights).ravel(), channels, height, width, weights, *factors, theirs + ours
    )
    return tensor_of(blurred.reshape(image.shape), strides)


def _weights(real: Any, kernel_size: Any, sigma: Any) -> Any:
    make = sys.modules[real.__module__]._get_gaussian_kernel2d
    return make(kernel_size, sigma, dtype=torch.float32, device=arrays.CPU).numpy()


def _padded(planes: Any, weights: Any) -> Any:
    return np.pad(planes, [(0, 0), *((side // 2,) * 2 for side in weights.shape)], "reflect")


def _probe(real: Any, like: Any, kernel_size: Any) -> tuple[int, ...] | None:
    """On floats, since rounding to bytes hides all but a few of the differences that another order makes."""
    noise, sigma = np.random.default_rng(0), [float(side) for side in kernel_size]
    image = torch.empty_like(like).copy_(torch.from_numpy(noise.integers(256, size=like.shape, dtype=np.uint8)))
    expected, weights = real(image.float(), kernel_size, sigma).numpy(), _weights(real, kernel_size, sigma)
    padded = _padded(planes_of(image), weights)
    places = [
        (0, 0, 0),
        (len(image) - 1, image.shape[1] - 1, image.shape[2] - 1),
        *noise.integers(image.shape, size=(300, 3)),
    ]
    for place in map(tuple, places):
        start = int(np.ravel_multi_index(place, padded.shape))
        if tensor_kernels.weighted_sum(padded.ravel(), start, padded.shape[2], weights) != expected[place]:
            return None
    return tuple(real(image, kernel_size, sigma).stride())


for _name in V1 + "gaussian_blur", V2 + "_misc.gaussian_blur_image":
    operation(_name, lambda image: [(image, [5, 9], [at, 1.1]) for at in (0.1, 0.5, 2.0)], True)(_blur)
