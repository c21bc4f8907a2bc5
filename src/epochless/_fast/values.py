"""The fast forms of the steps that change values: conversions, Normalize, presets and RandomErasing."""

import copy
import weakref
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from epochless._codec import arrays
from epochless._fast import pixels
from epochless._fast.draws import Draws
from epochless._fast.geometry import CenterCrop, FastStep, Resize
from epochless._fast.picture import Form, Picture
from epochless._fast.pixels import PIL, TENSOR
from epochless._system.signals import ignoring_failure

_PROBE = 23, 37  # room for each byte three times, in lines that no vector's width divides


class Lookup(FastStep):
    """A step that treats each value alone. What it does is learnt by running it on every byte."""

    keeps_layout = True

    def __init__(self, step: Any) -> None:
        super().__init__(step)
        # What it makes of each form, and whether that shares the input's memory.
        self._outcomes: weakref.WeakKeyDictionary[Form, tuple[Form, bool] | None] = weakref.WeakKeyDictionary()

    def is_worth_a_copy(self, value: Any) -> bool:
        return True

    def takes(self, picture: Picture) -> bool:
        return picture.height > 1 and picture.width > 1  # torch's strides along a side of 1 follow no one rule

    def apply(self, picture: Picture, draws: Draws) -> bool:
        if picture.form not in self._outcomes:
            outcome = None
            with ignoring_failure():  # the user's step will raise it
                outcome = self._learn(picture.form)
            self._outcomes[picture.form] = outcome
        outcome = self._outcomes[picture.form]
        if outcome is None or (outcome[1] and picture.is_foreign):
            return False
        picture.form, picture.changed = outcome[0], True
        return True

    def _learn(self, form: Form) -> tuple[Form, bool] | None:
        shuffled = np.random.default_rng(0).permutation(_PROBE[0] * _PROBE[1])
        planes = np.stack([(shuffled + 85 * channel) % 256 for channel in range(form.channels)]).astype(np.uint8)
        given = Picture(planes.T.reshape(*_PROBE, -1).copy(), form, None).real()
        result = self.step(given)
        kind, planar = pixels.tensor_kind(type(result)), pixels.is_planar(result)
        if kind is None or planar is None or result.shape != (form.channels, *_PROBE) or result.itemsize > 4:
            return None
        if arrays.traits_of(result) != arrays.PLAIN:
            return None
        bits = arrays.elements_of(result).reshape(form.channels, -1)
        table = np.empty((form.channels, 256), bits.dtype)
        np.put_along_axis(table, planes, bits, 1)
        if not np.array_equal(np.take_along_axis(table, planes, 1), bits):
            return None
        is_bytes = result.dtype is torch.uint8 and bool((table == np.arange(256)).all())
        may_defer = kind == TENSOR or type(default_collate([result])) is torch.Tensor
        shares = form.kind != PIL and arrays.address_of(given) == result.data_ptr()
        return Form(kind, form.channels, planar, result.dtype, table, is_bytes, may_defer), shares


class Preset(FastStep):
    """What `weights.transforms()` gives for a classifier: a resize, a crop and a conversion in one step."""

    keeps_layout = reads_layout = True

    def __init__(self, step: Any) -> None:
        from torchvision import transforms

        super().__init__(step)
        to_floats = transforms.PILToTensor(), transforms.ConvertImageDtype(torch.float32)
        self._parts = (
            Resize(transforms.Resize(step.resize_size, step.interpolation, antialias=step.antialias)),
            CenterCrop(transforms.CenterCrop(step.crop_size)),
            Lookup(transforms.Compose([*to_floats, transforms.Normalize(step.mean, step.std)])),
        )

    def is_worth_a_copy(self, value: Any) -> bool:
        return hasattr(value, "getbands")

    def takes(self, picture: Picture) -> bool:
        is_image = picture.form.kind == PIL and not picture.is_batch
        return is_image and min(self.step.crop_size) > 1 and super().takes(picture)

    def apply(self, picture: Picture, draws: Draws) -> bool:
        result = copy.copy(picture)
        if is_done := all(part.apply(result, draws) for part in self._parts):
            vars(picture).update(vars(result))
        return is_done


class RandomErasing(FastStep):
    """torchvision's. The step's own code draws the patch."""

    keeps_layout = True

    def __init__(self, step: Any) -> None:
        super().__init__(step)
        self._probability, value = float(np.float32(step.p)), step.value
        listed = [float(each) for each in value] if isinstance(value, list | tuple) else None
        self._value = listed or (None if value is None or isinstance(value, str) else [float(value)])

    def takes(self, picture: Picture) -> bool:
        fits = self._value is None or len(self._value) in (1, picture.form.channels)
        return fits and picture.form.kind != PIL and not picture.is_batch and super().takes(picture)

    def apply(self, picture: Picture, draws: Draws) -> bool:
        if draws.chance(self._probability):
            step, stand_in = self.step, picture.stand_in()
            if self.is_v2:
                top, left, height, width, value = map(step.make_params([stand_in]).get, "ijhwv")
            else:
                top, left, height, width, value = step.get_params(stand_in, step.scale, step.ratio, self._value)
            if value is not None and value is not stand_in:  # which say that no patch would fit
                picture.patch, picture.changed = (slice(top, top + height), slice(left, left + width), value), True
        return True
