"""The loops over pixels, which Numba compiles when this module is imported and keeps on disk.

Images come as one run of bytes with strides. Indices are unsigned, since Numba would test signed ones for being
negative, and such a loop does not vectorise.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import float32, float64, int32, int64, uint8, uint16, uint32
from numba import uint64 as index
from numba.extending import intrinsic

from epochless._fast import loading
from epochless._system.signals import pass_on_interruption

NEAREST, BILINEAR, BICUBIC = 0, 1, 2  # Pillow's filters, numbered by their reach in pixels
TORCH_BILINEAR = 3  # the same filter, with weights that fit 16 bits
CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)

_BITS = 22  # of Pillow's fixed-point weights
BYTES = numba.types.Array(uint8, 1, "C", readonly=True)


def compiled(*signatures: Any, **options: Any) -> Callable[[Any], Any]:
    def compile(function: Any) -> Any:
        try:
            return numba.njit(list(signatures), cache=True, nogil=True, error_model="numpy", **options)(function)
        except Exception as error:  # no folder can be written to, or a file there is damaged
            pass_on_interruption(error)
            if loading.is_missing(error):
                raise
            return numba.njit(list(signatures), nogil=True, error_model="numpy", **options)(function)

    return compile


@intrinsic
def _fused_intrinsic(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once."""
    return float32(float32, float32, float32), lambda context, builder, signature, values: builder.fma(*values)


fused: Any = _fused_intrinsic


@compiled(float64(float64, int64))
def _filter(distance: float, method: int) -> float:
    x = abs(distance)
    if x >= method:
        return 0.0
    if method == BILINEAR:
        return 1.0 - x
    return (1.5 * x - 2.5) * x * x + 1 if x < 1.0 else (((x - 5) * x + 8) * x - 4) * -0.5


@compiled(int32[:, ::1](int64, int64, int64))
def _taps(size: int, wanted: int, method: int) -> Any:
    """For each new line: its first old line, how many it blends, and their weights, followed by zeros."""
    is_coarse, method = method == TORCH_BILINEAR, BILINEAR if method == TORCH_BILINEAR else method
    scale, largest = size / wanted, 0.0
    stretch = max(scale, 1.0)
    reach, position = method * stretch, scale * 0.5
    taps = np.zeros((wanted, 2 * int(reach) + 9), np.int32)
    exact = np.empty(taps.shape)
    for line in range(wanted):
        if method == NEAREST:
            taps[line, 0], taps[line, 1], taps[line, 2] = min(int(position), size - 1), 1, 1 << _BITS
            position += scale  # summed, with the rounding that Pillow has
            continue
        centre, total = (line + 0.5) * scale, 0.0
        first = max(int(centre - reach + 0.5), 0)
        count = min(int(centre + reach + 0.5), size) - first
        for at in range(count):
            exact[line, at] = _filter((at + first - centre + 0.5) * (1.0 / stretch), method)
            total += exact[line, at]
        taps[line, 0], taps[line, 1] = first, count
        for at in range(count):
            exact[line, at] /= total
            largest = max(largest, exact[line, at])
    bits = _BITS
    while is_coarse and int(0.5 + largest * (1 << bits)) >= 1 << 15:
        bits -= 1
    for line in range(0 if method == NEAREST else wanted):
        for at in range(taps[line, 1]):
            weight = exact[line, at]
            taps[line, 2 + at] = int(weight * (1 << bits) + (0.5 if weight >= 0 else -0.5)) << (_BITS - bits)
    return taps


@compiled(uint8[::1](BYTES, int64, int64, int64, int32[:, ::1]))
def _blend(source: Any, start: int, stride: int, length: int, taps: Any) -> Any:
    """Resize across lines of `length` bytes."""
    out, sums = np.empty(len(taps) * length, np.uint8), np.empty(length, np.int32)
    half, count = int32(1 << (_BITS - 1)), index(length)
    for line in range(len(taps)):
        to, first, last = index(line * length), start + taps[line, 0] * stride, taps[line, 1] - 1
        for tap in range(0, last + 1, 4):
            a, b = index(first + tap * stride), index(first + min(tap + 1, last) * stride)
            c, d = index(first + min(tap + 2, last) * stride), index(first + min(tap + 3, last) * stride)
            p, q, r, s = taps[line, tap + 2], taps[line, tap + 3], taps[line, tap + 4], taps[line, tap + 5]
            if last < 2:
                for x in range(count):
                    total = int32(half + source[a + x] * p + source[b + x] * q)
                    out[to + x] = min(max(int32(total >> _BITS), int32(0)), int32(255))
            elif last < 4:
                for x in range(count):
                    total = int32(half + source[a + x] * p + source[b + x] * q + source[c + x] * r + source[d + x] * s)
                    out[to + x] = min(max(int32(total >> _BITS), int32(0)), int32(255))
            else:
                for x in range(count):
                    before = sums[x] if tap else half
                    sums[x] = before + source[a + x] * p + source[b + x] * q + source[c + x] * r + source[d + x] * s
        for x in range(count if last >= 4 else index(0)):
            out[to + x] = min(max(int32(sums[x] >> _BITS), int32(0)), int32(255))
    return out


@intrinsic
def _block_intrinsic(typing: Any, source: Any, at: Any, stride: Any, out: Any, to: Any, step: Any, depth: Any) -> Any:
    """Four lines of four pixels, by vector shuffles, which Numba has no words for. It reads 16 bytes of each line."""
    if not isinstance(depth, numba.types.IntegerLiteral):
        return None
    vector, size = ir.VectorType(ir.IntType(8), 16), depth.literal_value

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def line(first: int, number: int) -> Any:
            array, start, stride = values[first : first + 3]
            data = context.make_array(signature.args[first])(context, builder, array).data
            offset = builder.add(start, builder.mul(stride, stride.type(number)))
            return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())

        def pick(pair: list[Any], starts: list[int]) -> Any:
            lanes = [start + byte for start in starts for byte in range(4)]
            return builder.shuffle_vector(*pair, ir.VectorType(ir.IntType(32), 16)(lanes))

        lines = [builder.load(line(0, y), align=1) for y in range(4)]
        for x in 0, 2:
            starts = [x * size, 16 + x * size, (x + 1) * size, 16 + (x + 1) * size]
            halves = [pick(lines[:2], starts), pick(lines[2:], starts)]
            builder.store(pick(halves, [0, 4, 16, 20]), line(3, x), align=1)
            builder.store(pick(halves, [8, 12, 24, 28]), line(3, x + 1), align=1)

    return numba.void(source, int64, int64, out, int64, int64, depth), generate


_transpose_block: Any = _block_intrinsic  # which is called without its first argument


@compiled(uint8[::1](BYTES, int64, int64, int64, int64, int64))
def _transposed(source: Any, start: int, stride: int, lines: int, length: int, depth: int) -> Any:
    """Of `lines` lines of `length` pixels of `depth` bytes. Three bytes become four, the last of them arbitrary."""
    wide = 1 if depth == 1 else 4
    out = np.empty(lines * length * wide, np.uint8)
    in_blocks = max(0, length - 2 if depth == 3 else length) // 4 * 4 if depth > 1 and lines >= 4 else 0
    for band in range(0, lines, 16):
        for x in range(0, in_blocks, 4):
            for top in range(band, min(band + 16, lines), 4):
                y = min(top, lines - 4)
                at, to = start + y * stride + x * depth, (x * lines + y) * 4
                if depth == 3:
                    _transpose_block(source, at, stride, out, to, lines * 4, 3)
                else:
                    _transpose_block(source, at, stride, out, to, lines * 4, 4)
    for x in range(in_blocks, length):
        for byte in range(depth):
            for y in range(lines):
                out[index((x * lines + y) * wide + byte)] = source[index(start + y * stride + x * depth + byte)]
    return out


@compiled(numba.typeof((np.empty(0, np.uint8), 0))(BYTES, *[int64] * 8, numba.boolean, numba.boolean))
def resize(
    source: Any,
    start: int,
    stride: int,
    depth: int,
    height: int,
    width: int,
    new_height: int,
    new_width: int,
    method: int,
    vertically_first: bool,
    mirrored: bool,
) -> Any:
    """As Pillow and torch do, in two passes with rounding between. Returns the bytes, and how many a pixel has."""
    wide = 1 if depth == 1 else 4
    if depth == 1 and method == NEAREST:  # as a mask is
        down, across = _taps(height, new_height, method), _taps(width, new_width, method)
        out = np.empty(new_height * new_width, np.uint8)
        for y in range(new_height):
            at = start + down[y, 0] * stride + (width - 1 if mirrored else 0)
            for x in range(new_width):
                out[index(y * new_width + x)] = source[index(at - across[x, 0] if mirrored else at + across[x, 0])]
        return out, wide
    if vertically_first:
        rows = _blend(source, start, stride, width * depth, _taps(height, new_height, method))
        columns = _transposed(rows, 0, width * depth, new_height, width, depth)
    else:
        columns = _transposed(source, start, stride, height, width, depth)
    lines = new_height if vertically_first else height
    start, stride = ((width - 1) * lines * wide, -lines * wide) if mirrored else (0, lines * wide)
    columns = _blend(columns, start, stride, lines * wide, _taps(width, new_width, method))
    rows = _transposed(columns, 0, lines * wide, new_width, lines, wide)
    if not vertically_first:
        rows = _blend(rows, 0, new_width * wide, new_width * wide, _taps(height, new_height, method))
    return rows, wide


@compiled(uint8[::1](BYTES))
def interleaved(planes: Any) -> Any:
    """The pixels of three planes."""
    out, count = np.empty(len(planes), np.uint8), index(len(planes) // 3)
    for at in range(count):
        out[index(3) * at] = planes[at]
        out[index(3) * at + index(1)] = planes[count + at]
        out[index(3) * at + index(2)] = planes[count + count + at]
    return out


@compiled(int64(int64, int64, int64))
def _inside(at: int, size: int, border: int) -> int:
    """The line that padding shows at this place, or -1 for the fill."""
    if 0 <= at < size:
        return at
    if border == CONSTANT:
        return -1
    if border == EDGE or size == 1:
        return min(max(at, 0), size - 1)
    period = 2 * size - 2 if border == REFLECT else 2 * size
    at %= period
    return at if at < size else period - at - (border == SYMMETRIC)


@intrinsic
def _four_intrinsic(typing: Any, source: Any, at: Any, step: Any, table: Any, out: Any, to: Any) -> Any:
    """Look up four bytes, and store the results as one vector, which is a third faster than one by one."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def item(argument: int, offset: Any) -> Any:
            return builder.gep(
                context.make_array(signature.args[argument])(context, builder, values[argument]).data, [offset]
            )

        _, at, step, _, _, to = values
        results = ir.VectorType(context.get_data_type(out.dtype), 4)(ir.Undefined)
        for lane in range(4):
            byte = builder.load(item(0, builder.add(at, builder.mul(step, step.type(lane)))))
            result = builder.load(item(3, builder.zext(byte, at.type)))
            results = builder.insert_element(results, result, ir.IntType(32)(lane))
        builder.store(results, builder.bitcast(item(4, to), results.type.as_pointer()), align=1)

    return numba.void(source, int64, int64, table, out, int64), generate


_look_up_four: Any = _four_intrinsic


@compiled(
    *(
        numba.void(BYTES, int64[:, ::1], *[int64] * 6, BYTES, item[:, ::1], item[:, :, :, ::1])
        for item in (uint8, uint16, uint32)
    )
)
def paint(
    source: Any,
    windows: Any,
    down: int,
    right: int,
    plane: int,
    height: int,
    width: int,
    border: int,
    fill: Any,
    table: Any,
    out: Any,
) -> None:
    """Look up a window of each image in the table, into planes. A window is where the image starts, the first row
    and column, and the direction of each, 1 or -1. What lies beyond `height` and `width` is padding."""
    _, channels, rows, columns = out.shape
    for number in range(len(windows)):
        start, top, left, dy, dx = windows[number]
        first = min(max(-left if dx > 0 else left - width + 1, 0), columns)
        end = max(min(width - left if dx > 0 else left + 1, columns), first)
        step, fours = dx * right, (end - first) // 4 * 4
        for y in range(rows):
            row = _inside(top + y * dy, height, border)
            for channel in range(channels if row >= 0 else 0):
                at, entries = start + row * down + (left + first * dx) * right + channel * plane, table[channel]
                to = ((number * channels + channel) * rows + y) * columns + first
                for x in range(0, fours, 4):
                    _look_up_four(source, at + x * step, step, entries, out, to + x)
                for x in range(fours, end - first):
                    out[number, channel, y, index(first + x)] = entries[source[index(at + x * step)]]
            done = end - first if row >= 0 else 0
            for rest in range(columns - done):
                x = rest if rest < first else rest + done
                column = _inside(left + x * dx, width, border)
                at = start + row * down + column * right
                for channel in range(channels):
                    value = fill[channel] if row < 0 or column < 0 else source[index(at + channel * plane)]
                    out[number, channel, y, index(x)] = table[channel, value]
