"""Loops that make each pixel from its neighbours, with Pillow's arithmetic. An image is as in `colour_kernels`."""

# mypy: disable-error-code="call-overload, arg-type, return-value"

from typing import Any

import numba
import numpy as np
from numba import float64, int32, int64, uint8, uint16, uint32
from numba import uint64 as index

from epochless._fast.kernels import BICUBIC, BYTES, compiled

_NEW = uint8[::1]
_RIM = 2  # pixels that a bicubic filter may read beyond an edge


@compiled(_NEW(BYTES, int64, int64))
def smooth(image: Any, height: int, width: int) -> Any:
    """The 3×3 filter from which sharpness is reckoned. The edges stay as they are."""
    out, one, two = image.copy(), index(1), index(2)
    for line in range(len(image) // width):
        a, b, c = index((line - 1) * width), index(line * width), index((line + 1) * width)
        for x in range(index(width - 2 if 0 < line % height < height - 1 else 0)):
            total = uint16(image[a + x] + image[a + x + one] + image[a + x + two] + image[b + x] + image[b + x + two])
            total = uint16(total + image[c + x] + image[c + x + one] + image[c + x + two] + 5 * image[b + x + one] + 6)
            out[b + x + one] = uint32(total * uint32(20165)) >> 18  # the quotient by 13
    return out


@compiled(numba.void(_NEW, _NEW, *[int64] * 4))
def _box(source: Any, out: Any, step: int, radius: int, inner: int, outer: int) -> None:
    """One pass along a flat array, which leaves out both its ends."""
    count, near, far = index(len(source) - 2 * (radius + 1) * step), uint32(inner), uint32(outer)
    first, centre, last = index(step), index((radius + 1) * step), index(2 * (radius + 1) * step)
    if radius <= 1:
        side, third = uint32(near * radius), index((2 * radius + 1) * step)
        for x in range(count):
            total = uint32(source[centre + x] * near + uint32(source[first + x] + source[third + x]) * side)
            out[centre + x] = uint32(total + uint32(source[x] + source[last + x]) * far + uint32(1 << 23)) >> 24
        return
    sums = np.zeros(count, np.uint16)
    for tap in range(1, 2 * radius + 2):
        at = index(tap * step)
        for x in range(count):
            sums[x] += source[at + x]
    for x in range(count):
        out[centre + x] = uint32(sums[x] * near + uint32(source[x] + source[last + x]) * far + uint32(1 << 23)) >> 24


@compiled(_NEW(BYTES, *[int64] * 5))
def blur(image: Any, height: int, width: int, radius: int, inner: int, outer: int) -> Any:
    """Three box passes along the lines and three across them. The outermost two taps have a weight of their own."""
    rim, out = radius + 1, np.empty(len(image), np.uint8)
    stride = width + 2 * rim
    this, that = np.zeros(stride * (height + 2 * rim), np.uint8), np.zeros(stride * (height + 2 * rim), np.uint8)
    for plane in range(0, len(image), height * width):
        for y in range(height):
            at, to = index(plane + y * width), index((y + rim) * stride + rim)
            for x in range(index(width)):
                this[to + x] = image[at + x]
        for turn in range(6):
            for y in range(height if turn < 3 else 0):
                for x in range(rim):
                    left = (y + rim) * stride + rim
                    this[left - 1 - x], this[left + width + x] = this[left], this[left + width - 1]
            for y in range(0 if turn < 3 else rim):
                for x in range(stride):
                    this[y * stride + x] = this[rim * stride + x]
                    this[(rim + height + y) * stride + x] = this[(rim + height - 1) * stride + x]
            _box(this, that, 1 if turn < 3 else stride, radius, inner, outer)
            this, that = that, this
        for y in range(height):
            to, at = index(plane + y * width), index((y + rim) * stride + rim)
            for x in range(index(width)):
                out[to + x] = this[at + x]
    return out


@compiled(uint32[::1](BYTES, int64, int64))
def _words(image: Any, height: int, width: int) -> Any:
    """A word for each pixel, with the edges repeated."""
    stride, plane = width + 2 * _RIM, index(height * width if len(image) > height * width else 0)
    out = np.empty(stride * (height + 2 * _RIM) + 1, np.uint32)
    for y in range(height + 2 * _RIM):
        at, to = index(min(max(y - _RIM, 0), height - 1) * width), index(y * stride + _RIM)
        for x in range(index(width)):
            out[to + x] = (
                image[at + x] | uint32(image[at + plane + x] << 8) | uint32(image[at + plane + plane + x] << 16)
            )
        for x in range(_RIM):
            out[y * stride + x], out[y * stride + _RIM + width + x] = out[to], out[y * stride + _RIM + width - 1]
    return out


@compiled(_NEW(BYTES, *[int64] * 4, float64[::1], int64))
def warp_nearest(image: Any, height: int, width: int, rows: int, columns: int, matrix: Any, fill: int) -> Any:
    """An affine map in 16.16 fixed point, or in running sums if it only scales and shifts. `fill` is a word."""
    a, b, c, d, e, f = matrix
    words, channels, stride = _words(image, height, width), len(image) // (height * width), width + 2 * _RIM
    words[-1], nowhere = fill, int32(len(words) - 1)
    out, places, found = (
        np.empty(channels * rows * columns, np.uint8),
        np.empty(columns, np.uint32),
        np.empty(columns, np.uint32),
    )
    fixed = np.floor(np.array([a, b, c + a * 0.5 + b * 0.5, d, e, f + d * 0.5 + e * 0.5]) * 65536.0 + 0.5).astype(
        np.int64
    )
    only_scales, across, left, top = b == 0 and d == 0, np.empty(columns, np.int32), c + a * 0.5, f + e * 0.5
    for x in range(columns):
        across[x], left = int32(left) if 0 <= left < width else -1, left + a
    for y in range(rows):
        if only_scales:
            row, top = int32(top) if 0 <= top < height else -1, top + e
            for x in range(index(columns)):
                places[x] = (row + _RIM) * stride + across[x] + _RIM if (row >= 0) & (across[x] >= 0) else nowhere
        else:
            u, v, du, dv = (
                int32(fixed[2] + y * fixed[1]),
                int32(fixed[5] + y * fixed[4]),
                int32(fixed[0]),
                int32(fixed[3]),
            )
            for x in range(index(columns)):
                column, row = int32(int32(u + int32(x) * du) >> 16), int32(int32(v + int32(x) * dv) >> 16)
                is_inside = (uint32(column) < uint32(width)) & (uint32(row) < uint32(height))
                places[x] = int32((row + _RIM) * stride + column + _RIM) if is_inside else nowhere
        for x in range(index(columns)):
            found[x] = words[places[x]]
        for channel in range(channels):
            to, shift = index((channel * rows + y) * columns), uint32(8 * channel)
            for x in range(index(columns)):
                out[to + x] = found[x] >> shift
    return out


@compiled(float64(*[float64] * 5), inline="always")
def _cubic(a: float, b: float, c: float, d: float, t: float) -> float:
    return b + t * (-a + c + t * (2 * (a - b) + c - d + t * (-a + b - c + d)))


@compiled(_NEW(BYTES, *[int64] * 4, float64[::1], int64, int64))
def warp(image: Any, height: int, width: int, rows: int, columns: int, matrix: Any, fill: int, method: int) -> Any:
    """With the bilinear or the bicubic filter: along each line of taps, and then across them. Where all of a line's
    places are whole numbers in one direction, as in a shear, one tap in that direction gives the same."""
    a, b, c, d, e, f = matrix
    words, channels, stride = _words(image, height, width), len(image) // (height * width), width + 2 * _RIM
    out, count, own = np.empty(channels * rows * columns, np.uint8), index(columns), int(method == BICUBIC)
    places, inside, taps = np.empty(columns, np.uint32), np.empty(columns, np.uint8), np.empty((4, columns), np.uint32)
    dx, dy, lines = np.empty(columns), np.empty(columns), np.empty((3, 4, columns))
    for y in range(rows):
        moves_across = moves_down = False
        for x in range(count):
            u, v = a * (int32(x) + 0.5) + b * (y + 0.5) + c, d * (int32(x) + 0.5) + e * (y + 0.5) + f
            is_inside = (u >= 0) & (u < width) & (v >= 0) & (v < height)
            u, v = (u - 0.5, v - 0.5) if is_inside else (0.0, 0.0)
            column, row = np.floor(u), np.floor(v)
            dx[x], dy[x], inside[x] = u - column, v - row, is_inside
            places[x] = int32((row + (_RIM - own)) * stride + column + (_RIM - own))
            moves_across, moves_down = moves_across | (u != column), moves_down | (v != row)
        for line in range(0 if moves_down else own, 2 * method if moves_down else own + 1):
            for tap in range(0 if moves_across else own, 2 * method if moves_across else own + 1):
                offset, taken = uint32(line * stride + tap), taps[tap]
                for x in range(count):
                    taken[x] = words[index(places[x] + offset)]
            for channel in range(channels):
                shift, to = uint32(8 * channel), lines[channel, line]
                if not moves_across:
                    for x in range(count):
                        to[x] = uint8(taps[own, x] >> shift)
                elif own:
                    for x in range(count):
                        p, q = int32(uint8(taps[0, x] >> shift)), int32(uint8(taps[1, x] >> shift))
                        r, s = int32(uint8(taps[2, x] >> shift)), int32(uint8(taps[3, x] >> shift))
                        to[x] = _cubic(float64(p), float64(q), float64(r), float64(s), dx[x])
                else:
                    for x in range(count):
                        left, right = float64(uint8(taps[0, x] >> shift)), float64(uint8(taps[1, x] >> shift))
                        to[x] = left + (right - left) * dx[x]
        for channel in range(channels):
            at, colour, values, final = (
                index((channel * rows + y) * columns),
                uint8(fill >> 8 * channel),
                lines[channel],
                lines[channel, own],
            )
            if moves_down and own:
                for x in range(count):
                    final[x] = _cubic(values[0, x], values[1, x], values[2, x], values[3, x], dy[x])
            elif moves_down:
                for x in range(count):
                    final[x] = values[0, x] + (values[1, x] - values[0, x]) * dy[x]
            for x in range(count):
                out[at + x] = uint8(int32(min(max(final[x], 0.0), 255.0))) if inside[x] else colour
    return out
