"""Loops that change an image's values, with Pillow's arithmetic. An image is planes of bytes, as one flat array."""

# mypy: disable-error-code="call-overload, arg-type, return-value"

from typing import Any

import numba
import numpy as np
from numba import float32, int32, int64, uint8, uint32
from numba import uint64 as index

from epochless._fast.kernels import BYTES, compiled, fused

_NEW = uint8[::1]
_SIXTH = np.float32(1 / 6)


@compiled(_NEW(BYTES, *[int64] * 5, numba.boolean))
def planes(source: Any, start: int, stride: int, depth: int, height: int, width: int, mirrored: bool) -> Any:
    """Of lines of pixels of three or four bytes."""
    out, size, count = np.empty(3 * height * width, np.uint8), index(height * width), index(width)
    line, one, two = np.empty(4 * width, np.uint8), index(1), index(2)
    for y in range(height):
        at, to = index(start + y * stride), index(y * width)
        if depth == 4:
            for x in range(count):
                line[x] = source[at + index(4) * x]
                line[count + x] = source[at + index(4) * x + one]
                line[two * count + x] = source[at + index(4) * x + two]
                line[index(3) * count + x] = source[at + index(4) * x + index(3)]  # a gap would not vectorise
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
    """A shorter `base` is repeated."""
    out = np.empty(len(image), np.uint8)
    for start in range(0, len(image), len(base)):
        for at in range(index(len(base))):
            value = float32(base[at]) + factor * (float32(image[index(start) + at]) - float32(base[at]))
            out[index(start) + at] = int32(min(max(value, float32(0)), float32(255)))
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


@compiled(float32(float32), inline="always")
def _as_a_byte(fraction: float) -> float:
    """The whole part of its exact product with 255."""
    whole = np.floor(fraction * float32(255))
    return whole - float32(1) if fused(fraction, float32(255), -whole) < 0 else whole  # type: ignore[no-any-return]


@compiled(_NEW(BYTES, int64))
def turn_hue(image: Any, shift: int) -> Any:
    """To bytes of hue, saturation and value, and back. Pillow's doubles decide some last bits. Here the remainders
    of fused multiplications do that, and a test compares all colours."""
    count, out = index(len(image) // 3), np.empty(len(image), np.uint8)
    zero, one, half, six, most = float32(0), float32(1), float32(0.5), float32(6), float32(255)
    for at in range(count):
        red, green, blue = float32(image[at]), float32(image[count + at]), float32(image[count + count + at])
        top, bottom = max(red, green, blue), min(red, green, blue)
        is_red, is_green, spread = red == top, green == top, top - bottom
        ahead = blue if is_red else red if is_green else green
        behind = green if is_red else blue if is_green else red
        start = zero if is_red else float32(2) if is_green else float32(4)
        part = (top - max(ahead, behind)) / max(spread, one)
        sixths = (start + one) - part if ahead == bottom else (start - one) + part
        turns = sixths / six if sixths >= zero else fused(sixths, _SIXTH, one)
        hue = float32((int32(_as_a_byte(turns)) + int32(shift)) & 255)
        depth = _as_a_byte(spread / max(top, one))
        sector = np.floor(fused(hue, float32(6 / 255), float32(0.001)))
        rest = hue * six - sector * most
        is_odd = (sector == 1) | (sector == 3) | (sector == 5)
        product = top * (float32(65025) - depth * (rest if is_odd else most - rest))
        guess = np.floor(product * float32(1 / 65025))
        middle = uint8(int32(guess + one if fused(guess, float32(-65025), product) > float32(32512) else guess))
        low, high = uint8(int32(top * (most - depth) * float32(1 / 255) + half)), uint8(int32(top))
        out[at] = middle if (sector == 1) | (sector == 4) else low if (sector == 2) | (sector == 3) else high
        out[count + at] = high if (sector == 1) | (sector == 2) else low if (sector == 4) | (sector == 5) else middle
        out[count + count + at] = (
            middle if (sector == 2) | (sector == 5) else high if (sector == 3) | (sector == 4) else low
        )
    return out
