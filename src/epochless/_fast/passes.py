"""Which way the installed Pillow resizes first. It rounds between its two passes, so the order shows in the pixels."""

import functools
import platform
from collections.abc import Callable

import numpy as np

from epochless._fast import kernels

METHODS = {0: kernels.NEAREST, 2: kernels.BILINEAR}  # by Pillow's numbers
# Elsewhere a library may fuse multiplications with additions, which rounds a rare value the other way.
ROUNDS_AS_WE_DO = platform.machine() == "x86_64"
if ROUNDS_AS_WE_DO:
    METHODS[3] = kernels.BICUBIC

Rule = Callable[[int, int, int, int], bool]

_RULES: tuple[Rule, ...] = (
    lambda height, width, new_height, new_width: height - new_height > max(0, 2 * (width - new_width)),
    lambda height, width, new_height, new_width: False,
)
_TALLEST = 100  # times the width; some versions have another order from there on
# Old and new heights and widths on both sides of each bound in the rules, at two scales.
_PROBES = (
    *((24 + down, 20 + across, 24, 20) for down in (-9, -1, 1, 6, 7, 40) for across in (-8, -1, 3, 30)),
    *((down, 55, 9, 10) for down in (99, 100, 400)),
    (299, 3, 20, 2),
)


def vertically_first(height: int, width: int, new_height: int, new_width: int) -> bool | None:
    """None where only Pillow itself can tell."""
    rule = _rule()
    if rule is None or not 0 < height < _TALLEST * width:
        return None
    return rule(height, width, new_height, new_width)


@functools.cache
def _rule() -> Rule | None:
    return next((rule for rule in _RULES if all(_agrees(rule, *probe) for probe in _PROBES)), None)


def _agrees(rule: Rule, height: int, width: int, new_height: int, new_width: int) -> bool:
    from PIL import Image

    noise = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    sizes = height, width, new_height, new_width
    for resample, method in METHODS.items():
        expected = np.asarray(Image.fromarray(noise).resize((new_width, new_height), resample))
        found, right = kernels.resize(noise.ravel(), 0, width * 3, 3, *sizes, method, rule(*sizes), False)
        if not np.array_equal(found.reshape(new_height, new_width, right)[..., :3], expected):
            return False
    return True
