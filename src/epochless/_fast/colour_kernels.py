"""Loops that change an image's values, with Pillow's arithmetic. An image is planes of bytes, as one flat array."""

# mypy: disable-error-code="call-overload, arg-type, return-value"

from typing import Any

import numba
import numpy as np
from numba import float32, float64, int32, int64, uint8, uint32
from numba import uint64 as index

from epochless._fast.kernels import BYTES, compiled

_NEW = uint8[::1]


@compiled(_NEW(BYTES, *[int64] * 5, numba.boolean))
def planes(source: Any, start: int, stride: int, depth: int, height: int, width: int, mirrored: bool) -> Any:
    """Of lines of pixels of three or four bytes."""
    out, size, count = np.empty(3 * height * width, np.uint8), index(height * width), index(width)
    line, one, two = np.empty(3 * width, np.uint8), index(1), index(2)
    for y in range(height):
        at, to = index(start + y * stride), index(y * width)
        if depth == 4:
            for x in range(count):
                line[x] = source[at + index(4) * x]
                line[count + x] = source[at + index(4) * x + one]
                line[two * count + x] = source[at + index(4) * x + two]
        else:
            for x in range(count):
                line[x] = source[at + index(3) * x]
                line[count + x] = source[at + index(3) * x + one]
                line[two * count + x] = source[at + index(3) * x + two]
        for channel in range(index(3)):
            into, first, last = to + channel * size, channel * count, channel * count + count - one
            if mirrored:
                for x in range(count):
                    out[into + x] = line[last - x]
            else:
                for x in range(count):
                    out[into + x] = line[first + x]
    return out


@compiled(numba.void(BYTES, uint32[:, ::1], uint32[::1]))
def look_up_pixels(image: Any, table: Any, out: Any) -> None:
    """From three planes into pixels of three floats."""
    count, red, green, blue = index(len(image) // 3), table[0], table[1], table[2]
    for at in range(count):
        out[index(3) * at] = red[image[at]]
        out[index(3) * at + index(1)] = green[image[count + at]]
        out[index(3) * at + index(2)] = blue[image[count + count + at]]


@compiled(_NEW(BYTES))
def grey(image: Any) -> Any:
    count = index(len(image) // 3)
    out = np.empty(count, np.uint8)
    for at in range(count):
        total = int32(19595 * image[at] + 38470 * image[count + at] + 7471 * image[count + count + at] + 32768)
        out[at] = total >> 16
    return out


@compiled(_NEW(BYTES, BYTES, float32))
def blend(base: Any, image: Any, factor: float) -> Any:
    out = np.empty(len(image), np.uint8)
    for at in range(index(len(image))):
        value = float32(base[at]) + factor * (float32(image[at]) - float32(base[at]))
        out[at] = int32(min(max(value, float32(0)), float32(255)))
    return out


@compiled(int64(BYTES))
def total(image: Any) -> int:
    found = 0
    for at in range(index(len(image))):
        found += image[at]
    return found


@compiled(int64[::1](BYTES, int64))
def histogram(image: Any, channels: int) -> Any:
    """Neighbours are counted apart, since equal ones would wait for each other."""
    size, counts, out = len(image) // channels, np.empty((4, 256), np.int32), np.zeros(256 * channels, np.int64)
    for channel in range(channels):
        counts[:] = 0
        for at in range(channel * size, channel * size + size - 3, 4):
            for lane in range(4):
                counts[lane, image[index(at + lane)]] += 1
        for at in range(channel * size + size // 4 * 4, channel * size + size):
            counts[0, image[index(at)]] += 1
        for value in range(256):
            out[256 * channel + value] = counts[0, value] + counts[1, value] + counts[2, value] + counts[3, value]
    return out


@compiled(_NEW(BYTES, int64))
def turn_hue(image: Any, shift: int) -> Any:
    """To bytes of hue, saturation and value, and back. The widths of the floats decide some last bits."""
    count, out = index(len(image) // 3), np.empty(len(image), np.uint8)
    hues, depths, tops = np.empty(count, np.uint8), np.empty(count, np.uint8), np.empty(count, np.uint8)
    for at in range(count):
        red, green, blue = float32(image[at]), float32(image[count + at]), float32(image[count + count + at])
        top = max(red, green, blue)
        spread = top - min(red, green, blue)
        is_red, is_green = red == top, green == top
        ahead, behind = (
            (blue if is_red else red if is_green else green),
            (green if is_red else blue if is_green else red),
        )
        width = max(spread, float32(1))
        sixths = (0.0 if is_red else 2.0 if is_green else 4.0) + float64((top - ahead) / width)
        turns = float64(float32(sixths - float64((top - behind) / width))) / 6.0 + 1.0
        hues[at] = int32(float64(float32(turns - 1.0 if turns >= 1.0 else turns)) * 255.0) + shift
        depths[at], tops[at] = int32(float64(spread / max(top, float32(1))) * 255.0), int32(top)
    for at in range(count):
        sixfold, depth, value = uint32(6 * hues[at]), uint32(depths[at]), uint32(tops[at])
        sector = uint32(uint32(sixfold * 8225 + 4112) >> 21)  # the quotient by 255
        rest = uint32(sixfold - 255 * sector)
        rest = rest if sector & 1 else uint32(255 - rest)
        low = uint8(int32(float32(int32(value * (255 - depth))) * float32(1 / 255) + float32(0.5)))
        middle = uint8(int32(float64(int32(value * (65025 - depth * rest))) * (1 / 65025) + 0.5))
        high = uint8(value)
        out[at] = middle if (sector == 1) | (sector == 4) else low if (sector == 2) | (sector == 3) else high
        out[count + at] = high if (sector == 1) | (sector == 2) else low if (sector == 4) | (sector == 5) else middle
        out[count + count + at] = (
            middle if (sector == 2) | (sector == 5) else high if (sector == 3) | (sector == 4) else low
        )
    return out
