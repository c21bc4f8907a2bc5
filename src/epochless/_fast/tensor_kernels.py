"""Loops over bytes with torchvision's arithmetic in floats. An image is as in `colour_kernels`."""

# mypy: disable-error-code="call-overload, arg-type, return-value"

from typing import Any

import numba
import numpy as np
from numba import float32, int32, int64, uint8
from numba import uint64 as index

from epochless._fast.kernels import BYTES, compiled, fused

_NEW = uint8[::1]


@compiled(float32[::1](BYTES, numba.boolean))
def grey(image: Any, is_v2: bool) -> Any:
    """Whole numbers. The second version rounds each multiplication together with its addition."""
    count, out = index(len(image) // 3), np.empty(len(image) // 3, np.float32)
    for at in range(count):
        red, green, blue = float32(image[at]), float32(image[count + at]), float32(image[count + count + at])
        if is_v2:
            out[at] = np.floor(fused(blue, float32(0.114), fused(green, float32(0.587), red * float32(0.2989))))
        else:
            out[at] = np.floor(red * float32(0.2989) + green * float32(0.587) + blue * float32(0.114))
    return out


@compiled(_NEW(BYTES, float32[::1], float32, float32, numba.boolean))
def mix(image: Any, other: Any, share: float, rest: float, is_v2: bool) -> Any:
    """A shorter `other` is repeated."""
    out = np.empty(len(image), np.uint8)
    for start in range(0, len(image), len(other)):
        for at in range(index(len(other))):
            own = float32(image[index(start) + at]) * share
            value = fused(other[at], rest, own) if is_v2 else own + other[at] * rest
            out[index(start) + at] = int32(min(max(value, float32(0)), float32(255)))
    return out


@compiled(_NEW(BYTES, float32, numba.boolean))
def turn_hue(image: Any, shift: float, is_v2: bool) -> Any:
    """Through floats from 0 to 1. The two versions round at different places."""
    count, out = index(len(image) // 3), np.empty(len(image), np.uint8)
    zero, one, six, most, step = float32(0), float32(1), float32(6), float32(255), float32(1 / 255)
    for at in range(count):
        red, green, blue = float32(image[at]), float32(image[count + at]), float32(image[count + count + at])
        red, green, blue = (red * step, green * step, blue * step) if is_v2 else (red / most, green / most, blue / most)
        top = max(red, green, blue)
        spread = top - min(red, green, blue)
        depth, width = spread / (top if spread else one), spread if spread else one
        is_red, is_green = red == top, green == top
        ahead = blue if is_red else red if is_green else green
        behind = green if is_red else blue if is_green else red
        sixths = (zero if is_red else float32(2) if is_green else float32(4)) + (top - ahead) / width
        sixths -= (top - behind) / width
        hue = (sixths * float32(1 / 6) if is_v2 else sixths / six) + one
        hue = (hue - one if hue >= one else hue) + shift
        hue = (hue - one if hue >= one else hue + one if hue < zero else hue) * six
        sector = int32(hue)
        rest = hue - float32(sector)
        rising = depth * rest + (one - depth) if is_v2 else one - depth * (one - rest)
        middle = min(max((one - depth * rest if sector & 1 else rising) * top, zero), one)
        low, scale = (one - depth) * top, float32(255.999)
        low, middle, high = uint8(int32(low * scale)), uint8(int32(middle * scale)), uint8(int32(top * scale))
        out[at] = middle if (sector == 1) | (sector == 4) else low if (sector == 2) | (sector == 3) else high
        is_high, is_low = (sector == 1) | (sector == 2), (sector == 4) | (sector == 5)
        out[count + at] = high if is_high else low if is_low else middle
        is_high, is_middle = (sector == 3) | (sector == 4), (sector == 2) | (sector == 5)
        out[count + count + at] = middle if is_middle else high if is_high else low
    return out


@compiled(numba.void(*[float32[::1]] * 4, numba.boolean))
def normalize(image: Any, out: Any, means: Any, deviations: Any, is_planar: bool) -> None:
    """The settings have a value for each number in a line of pixels."""
    length = len(means) // 3 if is_planar else len(means)
    for start in range(0, len(image), length):
        at, first = index(start), index(start // (len(image) // 3) * length if is_planar else 0)
        for x in range(index(length)):
            out[at + x] = (image[at + x] - means[first + x]) / deviations[first + x]


@compiled(float32(BYTES, int64, int64, float32[:, ::1]))
def weighted_sum(padded: Any, start: int, stride: int, weights: Any) -> float:
    """Line by line, rounded once for each term."""
    total = float32(0)
    for y in range(weights.shape[0]):
        for x in range(weights.shape[1]):
            total = fused(float32(padded[index(start + y * stride + x)]), weights[y, x], total)
    return total


@compiled(_NEW(BYTES, int64, int64, int64, float32[:, ::1], float32[::1], float32[::1], float32))
def blur(
    padded: Any, channels: int, height: int, width: int, weights: Any, down: Any, across: Any, doubt: float
) -> Any:
    """In two passes. Only a value that comes within `doubt` of a half is worked out as `weighted_sum` has it."""
    lines, stride = height + len(weights) - 1, width + weights.shape[1] - 1
    out, column_sums = np.empty(channels * height * width, np.uint8), np.empty(stride, np.float32)
    sums, unsure = np.empty(width, np.float32), np.empty(width, np.uint8)
    for line in range(channels * height):
        start, to = (line // height * lines + line % height) * stride, index(line * width)
        column_sums[:], sums[:] = 0, 0
        for tap in range(len(down)):
            at, weight = index(start + tap * stride), down[tap]
            for x in range(index(stride if weight else 0)):
                column_sums[x] += weight * float32(padded[at + x])
        for tap in range(len(across)):
            at, weight = index(tap), across[tap]
            for x in range(index(width if weight else 0)):
                sums[x] += weight * column_sums[at + x]
        any_unsure = uint8(0)
        for x in range(index(width)):
            nearest = np.rint(sums[x])
            out[to + x], unsure[x] = int32(nearest), abs(sums[x] - nearest) > float32(0.5) - doubt
            any_unsure |= unsure[x]
        for place in range(width if any_unsure else 0):
            if unsure[place]:
                out[line * width + place] = int32(np.rint(weighted_sum(padded, start + place, stride, weights)))
    return out
