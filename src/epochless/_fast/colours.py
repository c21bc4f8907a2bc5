"""The fast forms of the steps that change colours, on Pillow's RGB images. They save the steps' own Python."""

from typing import Any

import numpy as np
import torch

from epochless._fast import colour_kernels, passes
from epochless._fast.draws import Draws
from epochless._fast.geometry import FastStep
from epochless._fast.picture import Picture
from epochless._fast.pixels import PIL

_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)  # as torchvision numbers them
_LARGEST_FACTOR = 1e6


class _Colouring(FastStep):
    """A step that gives a new image of the same size."""

    reads_layout = True

    def is_worth_a_copy(self, value: Any) -> bool:
        return hasattr(value, "getbands")

    def takes(self, picture: Picture) -> bool:
        is_rgb = picture.form.kind == PIL and picture.form.channels == 3 and not picture.is_batch
        return is_rgb and "transparency" not in picture.info and super().takes(picture)


class ColorJitter(_Colouring):
    """ColorJitter."""

    def __init__(self, step: Any) -> None:
        super().__init__(step)
        self._ranges = step.brightness, step.contrast, step.saturation, step.hue
        for at, bounds in enumerate(self._ranges):
            least, most = (-0.5, 0.5) if at == _HUE else (0, _LARGEST_FACTOR)
            if not (passes.ROUNDS_AS_WE_DO and (bounds is None or least <= bounds[0] <= bounds[1] <= most)):
                raise ValueError(bounds)

    def apply(self, picture: Picture, draws: Draws) -> bool:
        order, number = torch.randperm(4).tolist(), torch.empty(1)
        factors = [None if each is None else number.uniform_(each[0], each[1]).item() for each in self._ranges]
        for at in order:
            if (factor := factors[at]) is not None:
                picture.recolour(_adjusted(at, picture.planes(), factor), keeps_info=at == _SATURATION)
        return True


def _adjusted(what: int, planes: Any, factor: float) -> Any:
    if what == _HUE:
        return colour_kernels.turn_hue(planes, int(factor * 255))
    base = np.zeros(len(planes) // 3, np.uint8) if what == _BRIGHTNESS else colour_kernels.grey(planes)
    if what == _CONTRAST:
        base.fill(int(colour_kernels.total(base) / len(base) + 0.5))
    return colour_kernels.blend(base, planes, factor)


class RandomGrayscale(_Colouring):
    """RandomGrayscale."""

    def __init__(self, step: Any) -> None:
        super().__init__(step)
        self._probability = float(np.float32(step.p))

    def apply(self, picture: Picture, draws: Draws) -> bool:
        if draws.chance(self._probability):
            picture.recolour(np.concatenate([colour_kernels.grey(picture.planes())] * 3), keeps_info=False)
        return True
