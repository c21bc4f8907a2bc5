"""The operations on Pillow's RGB and grey images. Their results wait for their pixels, which stay with us."""

import functools
import math
import sys
from typing import Any

import numpy as np

from epochless._codec import images
from epochless._fast import area_kernels, colour_kernels, passes
from epochless._fast.operations import operation
from epochless._fast.picture import Picture
from epochless._fast.pixels import MODES, PIL, kind_of

_IMAGE = "PIL.Image.Image."
_BYTES = np.arange(256)
_FLIPS = {0: [True], 1: [False], 3: [True, False]}  # by Pillow's numbers: whether each is horizontal
_AFFINE = 0
_FIXED_POINT = 32_000  # coordinates up to which Pillow's nearest filter works in integers
_WIDEST_BOX = 100  # whose sums fit 16 bits


def _picture(image: Any, if_real: bool = True) -> Picture:
    """Taking the pixels out of a real image costs more than some operations do."""
    if kind_of(image) != PIL or "transparency" in image.info or not (if_real or images.waiting_in(image)):
        raise TypeError(image)
    if (picture := Picture.of(image)) is None:
        raise TypeError(image)
    return picture


def _whole(*numbers: Any) -> list[int]:
    if not all(isinstance(each, int | np.integer) for each in numbers):
        raise TypeError(numbers)
    return list(map(int, numbers))


def _is_a_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _image(planes: Any, like: Picture, size: tuple[int, int] | None = None, has_info: bool = True) -> Any:
    picture = Picture.of_planes(planes, *(size or (like.height, like.width)), like.origin if has_info else None)
    return picture.waiting()


@operation(_IMAGE + "copy", lambda image: [(image,)])
def _copy(real: Any, image: Any) -> Any:
    if not isinstance(images.waiting_in(image), Picture | images.Array):  # one from a file has its own way to wait
        return NotImplemented
    picture = _picture(image)
    picture.changed = True
    return picture.waiting()


@operation(_IMAGE + "crop", lambda image: [(image, (3, 2, 30, 21)), (image, [0, 0, *image.size])])
def _crop(real: Any, image: Any, box: Any) -> Any:
    (left, top, right, bottom), held = _whole(*box[:]), images.waiting_in(image)
    if (
        held is None
        or kind_of(image) != PIL
        or not (0 <= left < right <= image.width and 0 <= top < bottom <= image.height)
    ):
        return NotImplemented
    if not isinstance(held, Picture | images.Array):  # only this part is copied out of the cache
        part = images.Array(held.array((left, top, right, bottom)))
        return images.waiting_image(part, image.mode, (right - left, bottom - top), image.info.copy())
    picture = _picture(image)
    picture.crop(top, left, bottom - top, right - left)
    return picture.waiting()


@operation(_IMAGE + "transpose", lambda image: [(image, method) for method in range(7)])
def _transpose(real: Any, image: Any, method: Any) -> Any:
    picture, flips = _picture(image, False), _FLIPS[_whole(method)[0]]
    for horizontally in flips:
        picture.flip(horizontally, True)
    return picture.waiting()


@operation(_IMAGE + "resize", lambda image: [(image, (90, 19)), *((image, (23, 50), each) for each in (0, 2, 3))])
def _resize(real: Any, image: Any, size: Any, resample: Any = None) -> Any:
    width, height, resample = _whole(*size[:], 3 if resample is None else resample)
    if resample not in passes.METHODS or min(width, height) < 1:
        return NotImplemented
    picture = _picture(image, resample != 0)
    picture.resize(height, width, resample)
    picture.changed = True
    return picture.waiting()


@operation(_IMAGE + "convert", lambda image: [(image, "RGB"), (image, "L")])
def _convert(real: Any, image: Any, mode: Any) -> Any:
    if mode == image.mode:
        return _copy(real, image)
    picture = _picture(image, False)
    return _image(_in_mode(picture.planes(), image.mode, mode), picture) if mode in MODES.values() else NotImplemented


def _in_mode(planes: Any, mode: str, wanted: str) -> Any:
    if mode == wanted:
        return planes
    return colour_kernels.grey(planes) if wanted == "L" else np.concatenate([planes] * 3)


@operation("torchvision.transforms._functional_pil.to_grayscale", lambda image: [(image, 1), (image, 3)])
def _to_grey(real: Any, img: Any, num_output_channels: int) -> Any:
    picture, mode = _picture(img), MODES[_whole(num_output_channels)[0]]
    return _image(_in_mode(_in_mode(picture.planes(), img.mode, "L"), "L", mode), picture, has_info=mode == "L")


@operation(
    "torchvision.transforms._functional_pil.adjust_hue", lambda image: [(image, at / 14) for at in (-7, -1, 0, 3)]
)
def _adjust_hue(real: Any, img: Any, hue_factor: float) -> Any:
    if not (passes.ROUNDS_AS_WE_DO and img.mode == "RGB" and _is_a_number(hue_factor) and abs(hue_factor) <= 0.5):
        return NotImplemented
    picture = _picture(img)
    return _image(colour_kernels.turn_hue(picture.planes(), int(hue_factor * 255)), picture, has_info=False)


# Tables


def _looked_up(picture: Picture, table: Any) -> Any:
    """`table` has 256 numbers, or that many for each channel."""
    rows = np.empty((picture.form.channels, 256), np.uint8)
    rows[:] = np.clip(table, 0, 255).reshape(-1, 256)
    return _image(picture.looked_up(rows), picture)


@operation(_IMAGE + "point", lambda image: [(image, [at * 7 % 300 - 9 for at in range(256 * len(image.mode))])])
def _point(real: Any, image: Any, lut: Any) -> Any:
    if type(lut) is not list or len(lut) != 256 * len(image.mode) or (table := np.array(lut, np.int32)).tolist() != lut:
        return NotImplemented
    return _looked_up(_picture(image, False), table)


@operation("PIL.ImageOps.invert", lambda image: [(image,)])
def _invert(real: Any, image: Any) -> Any:
    return _image(~(picture := _picture(image, False)).planes(), picture)


@operation("PIL.ImageOps.posterize", lambda image: [(image, bits) for bits in (1, 4, 8)])
def _posterize(real: Any, image: Any, bits: int) -> Any:
    if type(bits) is not int or not 1 <= bits <= 8:
        return NotImplemented
    return _image((picture := _picture(image, False)).planes() & np.uint8(256 - 2 ** (8 - bits)), picture)


@operation("PIL.ImageOps.solarize", lambda image: [(image,), *((image, each) for each in (0, 99.5, 100, 256))])
def _solarize(real: Any, image: Any, threshold: float = 128) -> Any:
    if not _is_a_number(threshold):
        return NotImplemented
    return _looked_up(_picture(image, False), np.where(threshold > _BYTES, _BYTES, 255 - _BYTES))


@operation("PIL.ImageOps.autocontrast", lambda image: [(image,)])
def _autocontrast(real: Any, image: Any) -> Any:
    picture, table = _picture(image), []
    for plane in picture.planes().reshape(picture.form.channels, -1):
        least, most = int(plane.min()), int(plane.max())
        scale = 255.0 / (most - least) if most > least else 0
        table.append((_BYTES * scale + -least * scale).astype(np.int64) if scale else _BYTES)
    return _looked_up(picture, table)


@operation("PIL.ImageOps.equalize", lambda image: [(image,)])
def _equalize(real: Any, image: Any) -> Any:
    return _looked_up(picture := _picture(image), equalising(picture))


def equalising(picture: Picture) -> Any:
    table = []
    for counts in colour_kernels.histogram(picture.planes(), picture.form.channels).reshape(-1, 256):
        step = int(picture.width * picture.height - counts[counts.nonzero()[0][-1]]) // 255
        table.append((counts.cumsum() - counts + step // 2) // step if step else _BYTES)
    return table


# Blends


def _blends(image: Any) -> list[tuple[Any, ...]]:
    base = sys.modules["PIL.Image"].linear_gradient("L").resize(image.size).convert(image.mode)
    return [(base, image, alpha) for alpha in (0, 0.37, 0.9, 1, 1.3, 1.9, -1)]


@operation("PIL.Image.blend", _blends)
def _blend(real: Any, im1: Any, im2: Any, alpha: float) -> Any:
    if not (passes.ROUNDS_AS_WE_DO and _is_a_number(alpha) and abs(alpha) < 1e6) or (im1.mode, im1.size) != (
        im2.mode,
        im2.size,
    ):
        return NotImplemented
    other, base = _picture(im2, images.waiting_in(im1) is not None), _picture(im1)
    return _image(colour_kernels.blend(base.planes(), other.planes(), alpha), base)


def _enhancer(real: Any, image: Any) -> Any:
    """One of Pillow's four, which holds the image that it blends from."""
    picture, made, kind = _picture(image), object.__new__(real), real.__name__
    made.image, planes = image, picture.planes()
    if kind == "Sharpness":
        made.degenerate = _smooth(picture)
    elif kind == "Color":
        grey = _in_mode(_in_mode(planes, image.mode, "L"), "L", image.mode)
        made.intermediate_mode, made.degenerate = "L", image if image.mode == "L" else _image(grey, picture)
    else:
        total = colour_kernels.total(_in_mode(planes, image.mode, "L")) if kind == "Contrast" else 0
        level = np.full(len(planes), int(total / (image.width * image.height) + 0.5), np.uint8)
        made.degenerate = _image(level, picture, has_info=False)
    return made


for _name in "Brightness", "Contrast", "Color", "Sharpness":
    operation(f"PIL.ImageEnhance.{_name}", lambda image: [(image,)])(_enhancer)


# Neighbours


def _smooth(picture: Picture) -> Any:
    if min(picture.height, picture.width) < 3:
        raise ValueError(picture)
    return _image(area_kernels.smooth(picture.planes(), picture.height, picture.width), picture)


def _filters(image: Any) -> list[tuple[Any, ...]]:
    from PIL import ImageFilter

    return [(image, ImageFilter.GaussianBlur(radius)) for radius in (0.1, 0.77, 1.3, 2, 5.5)]


@operation(_IMAGE + "filter", _filters)
def _filter(real: Any, image: Any, filter: Any) -> Any:
    is_a_blur = type(filter) is sys.modules["PIL.ImageFilter"].GaussianBlur and vars(filter).keys() == {"radius"}
    if not (
        passes.ROUNDS_AS_WE_DO and is_a_blur and _is_a_number(filter.radius) and 0.01 < filter.radius < _WIDEST_BOX
    ):
        return NotImplemented
    picture, box = _picture(image), _box_for(filter.radius)
    if min(picture.height, picture.width) <= 2 * box[0] + 2:
        return NotImplemented
    return _image(area_kernels.blur(picture.planes(), picture.height, picture.width, *box), picture)


def _box_for(deviation: float) -> tuple[int, int, int]:
    """The box of which three passes blur that much, after Gwosdek and others (2011): its whole radius, the weight of
    the taps within that, and of the two beyond. Each step is rounded to a float of 32 bits."""
    single = np.float32
    variance = single(deviation) * single(deviation) / single(3)
    whole = single(math.floor((float(single(math.sqrt(12.0 * float(variance) + 1.0))) - 1.0) / 2.0))
    one, two, three = single(1), single(2), single(3)
    rest = (two * whole + one) * (whole * (whole + one) - three * variance)
    radius = whole + rest / (single(6) * (variance - (whole + one) * (whole + one)))
    inner = int(single(2**24) / (radius * two + one))
    return int(radius), inner, (2**24 - (2 * int(radius) + 1) * inner) // 2


def _maps(image: Any) -> list[tuple[Any, ...]]:
    matrices = (0.9, 0.41, -3.3, -0.38, 0.95, 7.1), (1, 0.3, 0, 0, 1, 0), (1, 0, -4.5, 0, 1, 3), (1.3, 0, 2, 0, 0.7, 1)
    fills = None, 77, (1, 2, 3)[: len(image.mode)]
    return [(image, (50, 38), _AFFINE, each, at, 1, fills[at % 3 - 1]) for each in matrices for at in (0, 2, 3)]


@operation(_IMAGE + "transform", _maps)
def _transform(
    real: Any, image: Any, size: Any, method: Any, data: Any, resample: Any = 0, fill: Any = 1, fillcolor: Any = None
) -> Any:
    (columns, rows, method, resample), matrix = _whole(*size[:], method, resample), data[:6]
    if method != _AFFINE or not (passes.ROUNDS_AS_WE_DO and all(map(_is_a_number, matrix))) or min(rows, columns) < 1:
        return NotImplemented
    a, b, c, d, e, f = matrix
    if max(abs(a) * columns + abs(b) * rows + abs(c), abs(d) * columns + abs(e) * rows + abs(f)) > _FIXED_POINT:
        return NotImplemented
    picture, colour = _picture(image, resample != 0), _word_of(image.mode, fillcolor)
    given = picture.planes(), picture.height, picture.width, rows, columns, np.array(matrix, np.float64), colour
    planes = area_kernels.warp(*given, passes.METHODS[resample]) if resample else area_kernels.warp_nearest(*given)
    return _image(planes, picture, (rows, columns))


@functools.lru_cache(64, typed=True)
def _word_of(mode: str, colour: Any) -> int:
    return int.from_bytes(sys.modules["PIL.Image"].new(mode, (1, 1), colour or 0).tobytes(), "little")


# Out of Pillow


def _as_an_array(real: Any, image: Any, /) -> Any:
    array = _picture(image, False).array()
    array = array.reshape(array.shape[:2]) if image.mode == "L" else array
    return array.copy() if real is np.array else np.frombuffer(array.tobytes(), np.uint8).reshape(array.shape)


for _name in "array", "asarray":
    operation(f"numpy.{_name}", lambda image: [(image,)])(_as_an_array)
