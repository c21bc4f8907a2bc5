"""An image with its crops, flips, padding and conversions noted down, so that one pass over the pixels does them all.

The window's corner and directions may be arrays, with a value for each image of a batch.
"""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from epochless._codec import arrays, images
from epochless._codec.batch.chunked_collate import Deferred
from epochless._fast import colour_kernels, kernels, passes, pixels
from epochless._fast.pixels import ARRAY, IMAGE, MODES, PIL, TENSOR, Pixels

_NO_FILL = np.zeros(3, np.uint8)
_ONE = torch.zeros((), dtype=torch.uint8, device=arrays.CPU)


@dataclass(frozen=True, eq=False)
class Form:
    """What the user's steps would have in their hands, apart from its size."""

    kind: str
    channels: int
    planar: bool
    dtype: torch.dtype
    table: Any  # channels × 256: the bits that each byte has become
    is_bytes: bool  # the table changes nothing
    may_defer: bool  # such samples collate into a plain tensor


@functools.cache
def form_of_bytes(kind: str, channels: int, planar: bool) -> Form:
    table = np.tile(np.arange(256, dtype=np.uint8), (channels, 1))
    return Form(kind, channels, planar, torch.uint8, table, True, kind not in (PIL, ARRAY, IMAGE))


class Picture(Deferred):
    """A window on bytes that nothing else changes."""

    top: Any
    left: Any
    dy: Any
    dx: Any
    patch: tuple[slice, slice, torch.Tensor] | None = None  # erased last
    changed = False
    is_stored = False  # the bytes are an image as the cache holds it
    _held: "Picture | None" = None  # by the image that this is a picture of

    def __init__(self, array: Any, form: Form, origin: Any) -> None:
        """`array` is dense, and [images ×] height × width × channels. `origin` is what an unchanged picture is."""
        self.form, self.origin, self.has_info = form, origin, True
        self.is_batch = array.ndim == 4
        self._show(array.ravel("K"), *array.strides[-3:], *array.shape[-3:-1])
        self._start: Any = np.arange(len(array)) * array.strides[0] if self.is_batch else 0

    @classmethod
    def of(cls, value: Any) -> "Picture | None":
        if type(value) is Pixels:
            array = value.array
            made = cls(array, form_of_bytes(value.kind, array.shape[-1], array.strides[-1] != 1), value)
            made.is_stored = True
            return made
        if (kind := pixels.kind_of(value)) is None:
            return None
        if type(held := images.waiting_in(value) if kind == PIL else None) is Picture:
            twin = object.__new__(cls)
            vars(twin).update(vars(held), origin=value, has_info=True, changed=False, _held=held)
            return twin
        array = pixels.array_of(value, kind) if held is None else held.array()
        planar = kind not in (PIL, ARRAY) and bool(pixels.is_planar(value))
        made = cls(array, form_of_bytes(kind, array.shape[-1], planar), value)
        made.is_stored = type(held) is images.Array and held.is_stored
        return made

    @classmethod
    def of_planes(cls, planes: Any, height: int, width: int, origin: Any) -> "Picture":
        """A PIL image that has the `info` of `origin`, if there is one."""
        made = object.__new__(cls)
        made.form, made.origin = form_of_bytes(PIL, len(planes) // (height * width), False), origin
        made.has_info, made.changed, made.is_batch, made._start = True, True, False, 0
        made._show(planes, width, 1, height * width, height, width)
        return made

    @property
    def is_foreign(self) -> bool:
        """Whether it is still an object of the user's, with which a step's result might share memory."""
        return not self.changed and type(self.origin) is not Pixels

    @property
    def is_whole(self) -> bool:
        return self._is_inside and (self.height, self.width) == self._size

    @property
    def may_defer(self) -> bool:
        return self.form.may_defer

    @property
    def dtype(self) -> torch.dtype:
        return self.form.dtype

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.form.channels, self.height, self.width

    @property
    def info(self) -> dict[Any, Any]:
        return dict(self.origin.info) if self.has_info and self.origin is not None else {}

    def stand_in(self) -> torch.Tensor:
        """For a step's own code that draws, and looks only at the shape."""
        return _ONE.expand(self.shape)

    def crop(self, top: Any, left: Any, height: int, width: int) -> None:
        self.top, self.left = self.top + self.dy * top, self.left + self.dx * left
        self.height, self.width, self.changed = height, width, True

    def flip(self, horizontally: bool, chosen: Any) -> None:
        if chosen is False:
            return
        if horizontally:
            self.left, self.dx = self.left + chosen * self.dx * (self.width - 1), self.dx * (1 - 2 * chosen)
        else:
            self.top, self.dy = self.top + chosen * self.dy * (self.height - 1), self.dy * (1 - 2 * chosen)
        self.changed = True

    def pad(self, sides: tuple[int, int, int, int], border: int, fill: Any = _NO_FILL) -> None:
        """A batch must be whole."""
        if not self.is_whole:
            planes = self._bytes()
            self._show(planes.ravel(), self.width, 1, self.height * self.width, self.height, self.width)
        left, top, right, bottom = sides
        self.crop(-top, -left, top + self.height + bottom, left + self.width + right)
        self._border, self._fill, self._is_inside, self.has_info = border, fill, False, False

    def resize(self, height: int, width: int, resample: int) -> None:
        """Of one image, with Pillow's number for the filter. For a tensor, that must be the bilinear one."""
        if (height, width) == (self.height, self.width):
            return
        method, order = passes.METHODS.get(resample), passes.vertically_first(self.height, self.width, height, width)
        if self.form.kind != PIL:
            method, order = kernels.TORCH_BILINEAR, False
        if method is None or order is None:
            self._show_array(pixels.array_of(self.real().resize((width, height), resample), PIL))
        else:
            if not (
                self._is_inside and (self._right == 1 if self.form.channels == 1 else self._plane == 1 < self._right)
            ):
                self._show_array(self._pixels())
            lines = self._source, self._corner(), self.dy * self._down, self._right, self.height, self.width
            resized, right = kernels.resize(*lines, height, width, method, order, self.dx < 0)
            self._show(resized, width * right, right, 1, height, width)
        self.changed = True

    def resize_once(self, height: int, width: int, resample: int, settings: str) -> None:
        """Likewise, for a step with those settings that always gives this size. The cache may keep the result."""
        keep, is_smaller = pixels.keeper.get(), height * width < self.height * self.width
        if keep is None or not (self.is_stored and is_smaller and self.is_whole and self.dy == self.dx == 1):
            return self.resize(height, width, resample)

        def make() -> Any:
            self.resize(height, width, resample)
            return self._pixels().ravel()

        how = self.form.kind == PIL, self.shape, self._down, self._right, height, width, resample
        kept = keep(settings, self._source, how, self.form.channels * height * width, make)
        self._show_array(kept.reshape(height, width, -1))
        self.changed = True
        return None

    def recolour(self, planes: Any, keeps_info: bool) -> None:
        self._show(planes, self.width, 1, self.height * self.width, self.height, self.width)
        self.changed, self.has_info = True, self.has_info and keeps_info

    def packed(self) -> Any:
        """What `pixels.pack` would make of the real thing, or None if that must be made for it."""
        form = self.form
        if form.kind == PIL and self.changed:
            return pixels.packed_image(self._pixels(), ({"info": info} if (info := self.info) else {}, None, None))
        if (
            form.kind in (TENSOR, IMAGE)
            and form.is_bytes
            and form.channels == 3
            and not form.planar
            and self.patch is None
        ):
            return {form.kind: self._pixels()}
        return None

    def planes(self) -> Any:
        """The bytes of one image, flat, and not to be written to."""
        channels, height, width = self.shape
        if not (self.is_whole and (self.dy, self.dx, self._down, self._right) == (1, 1, width, 1)):
            if self._is_inside and channels == 3 and self._plane == 1:
                lines = self._corner(), self.dy * self._down, self._right, height, width
                planes = colour_kernels.planes(self._source, *lines, self.dx < 0)
            else:
                planes = self._bytes().ravel()
            self._show(planes, width, 1, height * width, height, width)
            if self._held is not None and not self.changed:  # an enhancer asks twice
                self._held.__dict__ = vars(self) | {"origin": None, "changed": True, "_held": None}
        return self._source

    def looked_up(self, table: Any) -> Any:
        out = np.empty(self.shape, np.uint8)
        self._paint(table, out)
        return out.ravel()

    def array(self, box: tuple[int, int, int, int] | None = None) -> Any:
        return images.Array(self._pixels()).array(box)

    def waiting(self) -> Any:
        """Like `real`, for code that we follow. The picture is then that image's."""
        if self.form.kind != PIL or self.is_foreign:
            return self.real()
        if not self.changed:
            return self.origin.real(True)
        info, self.origin, self._held = self.info, None, None
        return images.waiting_image(self, MODES[self.form.channels], (self.width, self.height), info)

    def write(self, out: Any) -> None:
        """Into contiguous [images ×] channels × height × width, of unsigned integers as wide as the dtype."""
        self._paint(self.form.table, out)
        if self.patch is not None:
            rows, columns, value = self.patch
            torch.frombuffer(out, dtype=self.dtype).view(self.shape)[:, rows, columns] = value

    def real(self) -> Any:
        if not self.changed and self.origin is not None:
            return self.origin.real() if type(self.origin) is Pixels else self.origin
        form = self.form
        if form.kind == ARRAY:
            return self._bytes()[0] if form.channels == 1 else self._pixels().copy()
        if form.kind == PIL:
            mode, size = MODES[form.channels], (self.width, self.height)
            return images.rebuild_image(self._pixels(), mode, size, None, {"info": self.info}, None, None, False)
        if (
            not form.planar
            and form.channels == 3
            and self.patch is None
            and (form.is_bytes or form.dtype.itemsize == 4)
        ):
            strides = pixels.strides_of(*self.shape, planar=False)
            tensor = torch.empty_strided(self.shape, strides, dtype=form.dtype, device=arrays.CPU)
            out = arrays.elements_of(tensor).transpose(1, 2, 0)
            if form.is_bytes:
                out[...] = self._pixels()
            else:
                colour_kernels.look_up_pixels(self.planes(), form.table, out.reshape(-1))
            return pixels.as_kind(tensor, form.kind)
        tensor = torch.empty(self.shape, dtype=form.dtype, device=arrays.CPU)
        self.write(arrays.elements_of(tensor))
        if not form.planar:
            strides = pixels.strides_of(*self.shape, planar=False)
            tensor = torch.empty_strided(self.shape, strides, dtype=form.dtype, device=arrays.CPU).copy_(tensor)
        return pixels.as_kind(tensor, form.kind)

    def _corner(self) -> Any:
        return self.top * self._down + min(self.left, self.left + self.dx * (self.width - 1)) * self._right

    def _show(self, source: Any, down: int, right: int, plane: int, height: int, width: int) -> None:
        self._source, self._down, self._right, self._plane, self._size = source, down, right, plane, (height, width)
        self.top, self.left, self.dy, self.dx, self.height, self.width = 0, 0, 1, 1, height, width
        self._border, self._fill, self._is_inside = kernels.CONSTANT, _NO_FILL, True
        self.is_stored = False

    def _show_array(self, array: Any) -> None:
        height, width, channels = array.shape
        self._show(array.ravel(), width * channels, channels, 1, height, width)

    def _paint(self, table: Any, out: Any) -> None:
        window = self._start, self.top, self.left, self.dy, self.dx
        windows = np.stack(np.broadcast_arrays(*window), 1) if self.is_batch else np.array([window])
        steps, border = (self._down, self._right, self._plane), (self._border, self._fill)
        kernels.paint(self._source, windows, *steps, *self._size, *border, table, out if self.is_batch else out[None])

    def _bytes(self) -> Any:
        planes = np.empty(self.shape, np.uint8)
        self._paint(form_of_bytes(PIL, self.form.channels, False).table, planes)
        return planes

    def _pixels(self) -> Any:
        """Height × width × channels, contiguous, and not to be written to."""
        channels, height, width = self.shape
        is_as_it_lies = (self.dy, self.dx, self._right) == (1, 1, channels) and self._down == self._size[1] * channels
        if self._is_inside and is_as_it_lies and (channels == 1 or self._plane == 1):
            whole = self._source.reshape(*self._size, channels)
            return np.ascontiguousarray(whole[self.top : self.top + height, self.left : self.left + width])
        is_planar = self.is_whole and (self.dy, self.dx, self._down, self._right) == (1, 1, width, 1)
        planes = self._source if is_planar else copy.copy(self).planes()
        return (planes if channels == 1 else kernels.interleaved(planes)).reshape(height, width, channels)
