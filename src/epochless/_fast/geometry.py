"""The fast forms of the steps that move pixels: flips, crops, padding and resizing."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from epochless._fast import kernels
from epochless._fast.draws import Boxes, Draws
from epochless._fast.picture import Picture
from epochless._fast.pixels import ARRAY, IMAGE, PIL

Sides = tuple[int, int, int, int]  # left, top, right, bottom

_BORDERS = {
    "constant": kernels.CONSTANT,
    "edge": kernels.EDGE,
    "reflect": kernels.REFLECT,
    "symmetric": kernels.SYMMETRIC,
}
_FILTERS = {"nearest": 0, "nearest-exact": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}
_BILINEAR = _FILTERS["bilinear"]


class FastStep:
    """Stands for one step with the settings that it has now. Settings that it cannot follow make `__init__` raise."""

    keeps_layout = False  # a tensor comes out with the strides that the user's step would give it
    reads_layout = False  # the user's step may give other values for other strides

    def __init__(self, step: Any) -> None:
        """`step` is a private copy."""
        self.step, self.is_v2 = step, ".v2" in type(step).__module__
        self.checked: dict[tuple[bool, int], bool] = {}  # by whether it is a PIL image, and the channels
        self.check: Callable[[FastStep, bool, int], None] = lambda *_: None  # fills that in

    def is_worth_a_copy(self, value: Any) -> bool:
        """Of an image that one of the user's steps has made."""
        return False

    def takes(self, picture: Picture) -> bool:
        form = picture.form
        # A v1 step makes a plain tensor of v2's Image, unless it leaves the image alone.
        if form.kind == IMAGE and not self.is_v2:
            return False
        if form.kind != ARRAY and (key := (form.kind == PIL, form.channels)) not in self.checked:
            self.check(self, *key)
        return form.kind != ARRAY and self.checked.get(key, False)

    def apply(self, picture: Picture, draws: Draws) -> bool:
        """False, with nothing drawn or changed, to leave this picture to the user's step."""
        raise NotImplementedError


class Flip(FastStep):
    """RandomHorizontalFlip and RandomVerticalFlip."""

    keeps_layout = True

    def __init__(self, step: Any) -> None:
        super().__init__(step)
        self._horizontally, self._probability = "Horizontal" in type(step).__name__, float(np.float32(step.p))

    def is_worth_a_copy(self, value: Any) -> bool:
        return hasattr(value, "stride")

    def apply(self, picture: Picture, draws: Draws) -> bool:
        picture.flip(self._horizontally, draws.chance(self._probability))
        return True


class _Padding(FastStep):
    """A step that may pad."""

    def __init__(self, step: Any) -> None:
        super().__init__(step)
        fill = getattr(step, "fill", None) or 0
        values = list(fill) if isinstance(fill, list | tuple) else [fill]
        if not all(value == int(value) and 0 <= value <= 255 for value in values):
            raise ValueError(fill)
        self._border = _BORDERS[getattr(step, "padding_mode", "constant")]
        self._fill = np.resize(np.array(values, np.uint8), 3)

    def _pad(self, picture: Picture, sides: Sides) -> bool:
        if self._border == kernels.CONSTANT:
            fits = picture.form.is_bytes  # or the fill is no value of the table
        else:
            fits = max(sides[::2]) < picture.width and max(sides[1::2]) < picture.height
        if not fits or (picture.is_batch and not picture.is_whole):
            return False
        picture.pad(sides, self._border, self._fill)
        return True


class Pad(_Padding):
    """Pad."""

    def __init__(self, step: Any) -> None:
        super().__init__(step)
        self._sides = _sides_of(step.padding)

    def apply(self, picture: Picture, draws: Draws) -> bool:
        return any(self._sides) and self._pad(picture, self._sides)


class CenterCrop(_Padding):
    """CenterCrop, which pads a smaller image with zeros."""

    def __init__(self, step: Any) -> None:
        super().__init__(step)
        self._size = _whole(step.size)

    def apply(self, picture: Picture, draws: Draws) -> bool:
        height, width = self._size
        down, across = max(height - picture.height, 0), max(width - picture.width, 0)
        if (down or across) and not self._pad(picture, (across // 2, down // 2, -(-across // 2), -(-down // 2))):
            return False
        picture.crop(round((picture.height - height) / 2), round((picture.width - width) / 2), height, width)
        return True


class RandomCrop(_Padding):
    """RandomCrop. Its first version draws for both sides or for none, and the second for each that has room."""

    def __init__(self, step: Any) -> None:
        super().__init__(step)
        self._size, self._sides = _whole(step.size), _sides_of(step.padding or 0)
        if self.is_v2:
            left, right, top, bottom = self._sides
            self._sides = left, top, right, bottom
        if step.padding is not None and not any(self._sides):  # which makes a new image
            raise ValueError(step.padding)

    def apply(self, picture: Picture, draws: Draws) -> bool:
        (height, width), (left, top, right, bottom) = self._size, self._sides
        down, across = max(height - top - picture.height - bottom, 0), max(width - left - picture.width - right, 0)
        if (down or across) and not (self.step.pad_if_needed and self._border == kernels.CONSTANT):
            return False
        sides = left + across, top + down, right + across, bottom + down
        if any(sides) and not self._pad(picture, sides):
            return False
        room = picture.height - height, picture.width - width
        top, left = (draws.below(each + 1) if (each if self.is_v2 else any(room)) else 0 for each in room)
        if any(room) or not self.is_v2:
            picture.crop(top, left, height, width)
        return True


class _Resizing(FastStep):
    """A step that resizes one image."""

    reads_layout = True
    _filters: list[int]

    def __init__(self, step: Any) -> None:
        super().__init__(step)
        if getattr(step, "antialias", True) is False:  # the user's step warns of that
            raise ValueError(step.antialias)

    def is_worth_a_copy(self, value: Any) -> bool:
        return hasattr(value, "getbands")

    def takes(self, picture: Picture) -> bool:
        smooths_bytes = self.is_v2 and self._filters == [_BILINEAR] and self.step.antialias is True
        is_known = picture.form.kind == PIL or (smooths_bytes and picture.form.is_bytes)
        return is_known and not picture.is_batch and super().takes(picture)


class Resize(_Resizing):
    """Resize."""

    def __init__(self, step: Any) -> None:
        super().__init__(step)
        self._size, self._filters = _whole(step.size), [_filter_of(step.interpolation)]
        self._settings = repr((self._size, self._filters, step.max_size))

    def apply(self, picture: Picture, draws: Draws) -> bool:
        size = self._size
        if len(size) == 1:
            short, long = sorted((picture.height, picture.width))
            size, most = (size[0], int(size[0] * long / short)), self.step.max_size
            if most is not None and size[1] > most:
                size = int(most * size[0] / size[1]), most
            size = size[::-1] if picture.width <= picture.height else size
        if all(size):
            picture.resize_once(size[0], size[1], self._filters[0], self._settings)
        return all(size)


class RandomResizedCrop(_Resizing):
    """torchvision's, and timm's, which may choose a filter, and whose own code draws the box."""

    def __init__(self, step: Any) -> None:
        super().__init__(step)
        self._chooses = isinstance(step.interpolation, list | tuple)
        self._boxes = Boxes(step.scale, step.ratio) if type(step).__name__ == "RandomResizedCrop" else None
        if self._boxes and self.is_v2:  # which has worked this out once, whatever `ratio` is now
            self._boxes.log_ratio = step._log_ratio.tolist()[:2]
        self._height, self._width = _whole(step.size)
        self._filters = list(map(_filter_of, step.interpolation if self._chooses else [step.interpolation]))

    def apply(self, picture: Picture, draws: Draws) -> bool:
        if min(picture.height * max(self.step.ratio), picture.width / min(self.step.ratio)) < 1:  # the box may be empty
            return False
        if self._boxes:
            picture.crop(*self._boxes.draw(picture.height, picture.width, draws))
        else:
            picture.crop(*self.step.get_params(picture.stand_in(), self.step.scale, self.step.ratio))
        picture.resize(self._height, self._width, random.choice(self._filters) if self._chooses else self._filters[0])
        return True


def _whole(value: Any, least: int = 1) -> tuple[int, ...]:
    numbers = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(type(number) is int and number >= least for number in numbers):
        raise ValueError(value)
    return numbers


def _sides_of(padding: Any) -> Sides:
    numbers = _whole(padding, least=0)
    left, top, right, bottom = numbers * (4 // len(numbers))
    return left, top, right, bottom


def _filter_of(interpolation: Any) -> int:
    value = getattr(interpolation, "value", interpolation)
    return value if value in _FILTERS.values() else _FILTERS[value]
