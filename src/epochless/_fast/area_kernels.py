"""Loops that make each pixel from its neighbours, with Pillow's arithmetic. An image is as in `colour_kernels`."""

# mypy: disable-error-code="call-overload, arg-type, return-value"

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import float64, int32, int64, uint8, uint16, uint32
from numba import uint64 as index
from numba.extending import intrinsic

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


@intrinsic
def _weighed_intrinsic(typing: Any, inside: Any, outside: Any, near: Any, far: Any) -> Any:
    """`(inside * near + outside * far + 2**23) >> 24` in 32 bits. Numba would take 64, and twice the time."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total, word = builder.add(builder.mul(*values[::2]), builder.mul(*values[1::2])), ir.IntType(32)
        return builder.trunc(builder.lshr(builder.add(total, word(1 << 23)), word(24)), ir.IntType(8))

    return uint8(uint32, uint32, uint32, uint32), generate


_weighed: Any = _weighed_intrinsic


@compiled(numba.void(_NEW, _NEW, *[int64] * 4))
def _box(source: Any, out: Any, step: int, radius: int, inner: int, outer: int) -> None:
    """One pass along a flat array, which leaves out both its ends."""
    count, near, far = index(len(source) - 2 * (radius + 1) * step), uint32(inner), uint32(outer)
    first, centre, last = index(step), index((radius + 1) * step), index(2 * (radius + 1) * step)
    if radius == 0:
        for x in range(count):
            out[centre + x] = _weighed(source[centre + x], source[x] + source[last + x], near, far)
    elif radius == 1:
        for x in range(count):
            inside = source[first + x] + source[centre + x] + source[centre + first + x]
            out[centre + x] = _weighed(inside, source[x] + source[last + x], near, far)
    else:
        sums = np.zeros(count, np.uint16)
        for tap in range(1, 2 * radius + 2):
            at = index(tap * step)
            for x in range(count):
                sums[x] += source[at + x]
        for x in range(count):
            out[centre + x] = _weighed(sums[x], source[x] + source[last + x], near, far)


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
    out = np.empty(stride * (height + 2 * _RIM) + 4, np.uint32)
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


@compiled(float64(*[uint32] * 5, float64), inline="always")
def _cubic_of_bytes(p: int, q: int, r: int, s: int, shift: int, t: float) -> float:
    """Of one byte in each word. The sums are the same in integers, where they cost half."""
    a, b = int32(uint8(uint32(p) >> shift)), int32(uint8(uint32(q) >> shift))
    c, d = int32(uint8(uint32(r) >> shift)), int32(uint8(uint32(s) >> shift))
    first, second, third = float64(int32(c - a)), float64(int32(2 * (a - b) + c - d)), float64(int32(b - a - c + d))
    return float64(b) + t * (first + t * (second + t * third))


@compiled(uint8(float64), inline="always")
def _clipped(value: float) -> int:
    return uint8(min(max(int32(value), int32(0)), int32(255)))


@intrinsic
def _four_intrinsic(typing: Any, source: Any, at: Any, out: Any, to: Any) -> Any:
    """Copy four words as one vector, which is quicker than four gathers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def four(first: int) -> Any:
            data = context.make_array(signature.args[first])(context, builder, values[first]).data
            return builder.bitcast(
                builder.gep(data, [values[first + 1]]), ir.VectorType(ir.IntType(32), 4).as_pointer()
            )

        builder.store(builder.load(four(0), align=4), four(2), align=4)

    return numba.void(source, index, out, index), generate


_copy_four: Any = _four_intrinsic


@compiled(numba.void(uint32[::1], uint32[::1], int64, int64, uint32[::1], uint32[:, ::1]))
def _gather(words: Any, places: Any, offset: int, wanted: int, scratch: Any, taps: Any) -> None:
    """Into each of the first `wanted` lines of `taps`, the words that far right of the places."""
    count, start = index(len(places)), index(np.int64(places[0]) + offset)
    is_a_run = True
    for x in range(count):
        is_a_run &= places[x] == uint32(places[0] + x)
    if is_a_run or wanted == 1:
        for tap in range(index(wanted)):
            taken = taps[tap]
            for x in range(count if is_a_run else index(0)):
                taken[x] = words[start + tap + x]
            for x in range(index(0) if is_a_run else count):
                taken[x] = words[index(places[x] + offset)]
        return
    four, first, second, third, fourth = index(4), taps[0], taps[1], taps[2], taps[3]
    for x in range(count):
        _copy_four(words, index(places[x] + offset), scratch, four * x)
    for x in range(count):
        first[x], second[x] = scratch[four * x], scratch[four * x + index(1)]
        third[x], fourth[x] = scratch[four * x + index(2)], scratch[four * x + index(3)]


@compiled(_NEW(BYTES, *[int64] * 4, float64[::1], int64, int64))
def warp(image: Any, height: int, width: int, rows: int, columns: int, matrix: Any, fill: int, method: int) -> Any:
    """With the bilinear or the bicubic filter: along each line of taps, and then across them. Where all of a line's
    places are whole numbers in one direction, as in a shear, one tap in that direction gives the same."""
    a, b, c, d, e, f = matrix
    words, channels, stride = _words(image, height, width), len(image) // (height * width), width + 2 * _RIM
    out, own = np.empty(channels * rows * columns, np.uint8), int(method == BICUBIC)
    places, taps = np.empty(columns, np.uint32), np.empty((4, columns), np.uint32)
    dx, dy, lines, scratch = np.empty(columns), np.empty(columns), np.empty((3, 4, columns)), taps.ravel().copy()
    for channel in range(channels):
        out[channel * rows * columns : (channel + 1) * rows * columns] = uint8(fill >> 8 * channel)
    for y in range(rows):
        first, end = int32(columns), int32(0)  # rounding keeps the order, so the places inside lie side by side
        for x in range(index(columns)):
            u, v = a * (int32(x) + 0.5) + b * (y + 0.5) + c, d * (int32(x) + 0.5) + e * (y + 0.5) + f
            is_inside = (u >= 0) & (u < width) & (v >= 0) & (v < height)
            first = min(first, int32(x) if is_inside else int32(columns))
            end = max(end, int32(int32(x) + 1) if is_inside else int32(0))
        if first >= end:
            continue
        count, moves_across, moves_down = index(end - first), False, False
        for x in range(count):
            centre = int32(int32(x) + first) + 0.5
            u, v = a * centre + b * (y + 0.5) + c - 0.5, d * centre + e * (y + 0.5) + f - 0.5
            column, row = np.floor(u), np.floor(v)
            dx[x], dy[x], places[x] = u - column, v - row, int32((row + (_RIM - own)) * stride + column + (_RIM - own))
            moves_across, moves_down = moves_across | (u != column), moves_down | (v != row)
        for line in range(0 if moves_down else own, 2 * method if moves_down else own + 1):
            offset, wanted = line * stride + (0 if moves_across else own), 2 * method if moves_across else 1
            _gather(words, places[:count], offset, wanted, scratch, taps)
            for channel in range(channels):
                shift, to = uint32(8 * channel), lines[channel, line]
                if not moves_across:
                    for x in range(count):
                        to[x] = int32(uint8(taps[0, x] >> shift))
                elif own:
                    for x in range(count):
                        to[x] = _cubic_of_bytes(taps[0, x], taps[1, x], taps[2, x], taps[3, x], shift, dx[x])
                else:
                    for x in range(count):
                        left, right = int32(uint8(taps[0, x] >> shift)), int32(uint8(taps[1, x] >> shift))
                        to[x] = float64(left) + float64(int32(right - left)) * dx[x]
        for channel in range(channels):
            at, values = index((channel * rows + y) * columns + first), lines[channel]
            if moves_down and own:
                for x in range(count):
                    out[at + x] = _clipped(_cubic(values[0, x], values[1, x], values[2, x], values[3, x], dy[x]))
            elif moves_down:
                for x in range(count):
                    out[at + x] = _clipped(values[0, x] + (values[1, x] - values[0, x]) * dy[x])
            else:
                for x in range(count):
                    out[at + x] = _clipped(values[own, x])
    return out
