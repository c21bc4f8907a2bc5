"""Comparing a fast form with the user's step, on noise of sizes that take its branches."""

import copy
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from epochless._code.authors import package_of
from epochless._fast import colours, geometry, pixels, values
from epochless._fast.draws import Draws
from epochless._fast.geometry import FastStep
from epochless._fast.picture import Picture, form_of_bytes
from epochless._system import rng
from epochless._system.signals import ignoring_failure

_FORMS: dict[str, type[FastStep]] = {
    "Flip": geometry.Flip,
    "Pad": geometry.Pad,
    "CenterCrop": geometry.CenterCrop,
    "RandomCrop": geometry.RandomCrop,
    "Resize": geometry.Resize,
    "RandomResizedCrop": geometry.RandomResizedCrop,
    "RandomErasing": values.RandomErasing,
    "ColorJitter": colours.ColorJitter,
    "RandomGrayscale": colours.RandomGrayscale,
    "Lookup": values.Lookup,
    "Preset": values.Preset,
}
_DRAWS = frozenset({"rand", "randint", "randperm", "uniform_", "normal_"})


class _OwnGenerator(TorchFunctionMode):
    """Keeps this thread's draws away from torch's global generator, which another thread may be using."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = {"generator": self.generator} if getattr(func, "__name__", "") in _DRAWS else {}
        return func(*args, **(kwargs or {}) | own)


def checked_form(name: str, step: Any) -> FastStep | None:
    """It takes the kinds of image on which it has agreed with the step. The usual ones are tried now, for the sake of
    forked workers, and any other when it is met."""
    with ignoring_failure():
        fast = _FORMS[name](step)
        if isinstance(fast, values.Lookup):
            return fast
        fast.check = _check
        for is_pillows in True, False:
            if is_pillows or fast.is_v2 or not any(fast.checked.values()):
                _check(fast, is_pillows, 3)
        return fast if any(fast.checked.values()) else None
    return None


def _check(fast: FastStep, is_pillows: bool, channels: int) -> None:
    """Only in the main thread, as `catalogue.fast_form` explains. Others go on using `fast`."""
    if threading.current_thread() is threading.main_thread():
        step, key, verdicts = copy.copy(fast.step), (is_pillows, channels), {False}
        with ignoring_failure():
            vars(step).update({"p": 0.5} if "p" in vars(step) else {})  # so that both branches are taken
            trial = type(fast)(step)
            trial.checked = {key: True}
            verdicts = set(_verdicts(trial, pixels.PIL if is_pillows else pixels.TENSOR, channels))
        fast.checked[key] = verdicts == {True}


def _verdicts(fast: FastStep, kind: str, channels: int) -> Iterator[bool]:
    height, width = np.resize(getattr(fast.step, "size", getattr(fast.step, "resize_size", 12)), 2).tolist()
    sizes = (
        (height + 7, width + 10),
        (height, width),
        (height, width + 3),
        (height // 2 + 2, width + 1),
        (40, 3),
        (9, 9),
        (3, 40),
        (3 * height + 1, min(2 * width + 5, 150)),
        (min(3 * height + 1, 150), 2 * width + 5),
    )
    noise = np.random.default_rng(0)
    for seed, size in enumerate(sizes):
        array = np.frombuffer(noise.bytes(size[0] * size[1] * channels), np.uint8).reshape(*size, channels)
        picture = Picture(array, form_of_bytes(kind, channels, seed % 2 == 0), None)
        if not fast.takes(picture):
            return
        given = picture.real()
        if kind == pixels.PIL:
            given.info["seed"], picture.origin = seed, given
        if found := _outcome(fast, seed, lambda: fast.apply(picture, Draws()) and picture.real()):  # noqa: B023
            yield found == _outcome(fast, seed, lambda: fast.step(given))  # noqa: B023


def _outcome(fast: FastStep, seed: int, run: Callable[[], Any]) -> Any:
    """Something unlike all else for an error, and None if the fast form declines."""
    borrowed = [random] if package_of(type(fast.step)) == "timm" else []
    with ignoring_failure(), rng.preserved(borrowed):
        for generator in borrowed:
            rng.seed(generator, seed)
        with _OwnGenerator(seed) as own:
            result = run()
        if result is False:
            return None
        if isinstance(result, torch.Tensor):
            seen: Any = result.dtype, result.shape, fast.keeps_layout and result.stride(), result.numpy().tobytes()
        else:
            seen = result.mode, result.size, dict(result.info), result.tobytes()
        return type(result), seen, rng.mark([own.generator, *borrowed])
    return object()
