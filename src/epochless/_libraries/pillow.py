"""Pillow. An image is opened for real, from its file's first bytes, and only its decoding is served.

Until it has its pixels, the image has some methods of ours as attributes. `load`, which Pillow calls before it touches
any, removes them again. The others save making all the pixels for a crop, a copy or an array.
"""

import io
import os
import pickle
import sys
from typing import Any

import numpy as np

from epochless._codec import images
from epochless._codec.images import STAND_INS
from epochless._libraries import python
from epochless._libraries.decoding import Decodes, Made, Recipe, Source, Stored, encoder, is_a_path
from epochless._libraries.library import Library
from epochless._system.signals import ignoring_failure

_FORMATS = "JPEG", "PNG", "WEBP", "TIFF"
_MODES = "1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I", "I;16", "F"
_CHANNELS = {"RGB": 3, "L": 1}  # the modes whose pixels may wait
_ORIENTATION, _XMP = 274, 700  # tags of TIFF
_SET_BY_LOADING = frozenset({"_im", "im", "fp", "_fp", "palette", "pyaccess", "_exif", *STAND_INS})


def recipe() -> Recipe:
    return "PIL", getattr(sys.modules.get("PIL.ImageFile"), "LOAD_TRUNCATED_IMAGES", False)


def settings() -> Any:
    """For libraries that decode through Pillow."""
    import PIL

    return PIL.__version__, recipe(), getattr(sys.modules.get("PIL.Image"), "MAX_IMAGE_PIXELS", 0)


def _open(files: Decodes, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not args or not (is_a_path(file := args[0]) or hasattr(file, "read")) or (source := files.source(file)) is None:
        return NotImplemented
    meta = files.find(source, recipe(), lambda meta, array: meta, False)
    if meta is NotImplemented or not is_a_path(file):
        image = real(*args, **kwargs)
    else:
        try:
            image = real(io.BufferedReader(python.Unopened(file, source, meta[0])), *args[1:], **kwargs)
        except OSError:  # whose text would not name the file
            return NotImplemented
        image.filename, image._exclusive_fp = os.fspath(file), True
    is_known = image.format in _FORMATS and image.mode in _MODES and type(image).__module__.startswith("PIL.")
    is_mapped = any(tile[0] == "raw" for tile in image.tile)
    is_named_alike = not is_a_path(file) or image.filename == os.fspath(file)  # some versions resolve links
    if is_known and is_named_alike and not is_mapped and not getattr(image, "is_animated", False):
        _Opened(_File(files, source, real), image, meta)
    return image


class _File:
    """Where the pixels of an image, and of its copies, come from."""

    def __init__(self, files: Decodes, source: Source, real: Any) -> None:
        self.files, self.source, self.recipe, self._real = files, source, recipe(), real

    def pixels(self, take: Any) -> Any:
        """What `take` makes of them."""
        found = self.files.find(self.source, self.recipe, lambda meta, array: take(array))
        if found is not NotImplemented:
            return found
        with self.source.opened() as file, self._real(file) as image:
            return take(np.frombuffer(image.tobytes(), np.uint8))  # the cache has been emptied meanwhile


class _Waiting:
    """The methods of an image that lacks nothing but its pixels."""

    def __init__(self, file: _File, image: Any) -> None:
        self._file, self._image, self._form = file, image, (image.mode, image.size)
        vars(image).update({name: getattr(self, name) for name in STAND_INS})
        self._unused = object()
        file.files.at_the_end(self._load_if_kept)

    def _load_if_kept(self, is_the_end: bool) -> bool:
        """An image that outlives its sample gets its pixels now, while its file is as it was."""
        if sys.getrefcount(self._image) == sys.getrefcount(self._unused):
            self.leave()  # so that it is freed at once
        elif self._is_promised():
            self.load()
        return "load" not in vars(self._image)

    def _is_promised(self) -> bool:
        return "load" in vars(self._image) and _Waiting._waits(self)

    @property
    def _epochless_image_(self) -> Any:
        return self._image

    def waiting(self, image: Any) -> "_Waiting | None":
        return self if self._waits() else None

    def array(self, box: tuple[int, int, int, int] | None = None) -> Any:
        (width, height), channels = self._image.size, _CHANNELS[self._image.mode]
        left, top, right, bottom = box or (0, 0, width, height)
        return self._file.pixels(lambda flat: flat.reshape(height, width, channels)[top:bottom, left:right].copy())

    def leave(self) -> Any:
        for name in STAND_INS:
            vars(self._image).pop(name, None)
        return self._image

    def load(self) -> Any:
        if self._waits():
            self._image.im = self._part((0, 0, *self._image.size))
        return self.leave().load()

    def copy(self) -> Any:
        if not self._waits():
            return self._real("copy")
        image, twin = self._image, sys.modules["PIL.Image"].Image()
        twin._mode, twin._size, twin.info = image.mode, image.size, image.info.copy()
        waiting = _Waiting(self._file, twin)
        if self._file.files.has_ended:
            waiting.load()
        return twin

    def convert(self, *args: Any, **kwargs: Any) -> Any:
        is_a_copy = (*args, *kwargs.values()) == (self._image.mode,) and kwargs.keys() <= {"mode"}
        if is_a_copy and self._waits():
            return self.copy()
        if is_a_copy and images.may_wait.get() and (image := self._image).mode in _CHANNELS:
            image.load()  # a miss, whose pixels are about to be taken out anyway
            return images.waiting_image(
                images.Array(images.pixels_of(image)), image.mode, image.size, image.info.copy()
            )
        return self._real("convert", *args, **kwargs)

    def crop(self, *args: Any, **kwargs: Any) -> Any:
        box = args[0] if len(args) == 1 and not kwargs and type(args[0]) in (tuple, list) else ()
        if len(box) == 4 and all(type(each) is int or isinstance(each, np.integer) for each in box):
            (left, top, right, bottom), (width, height) = map(int, box), self._image.size
            if 0 <= left < right <= width and 0 <= top < bottom <= height and self._waits():
                return self._image._new(self._part((left, top, right, bottom)))
        return self._real("crop", *args, **kwargs)

    def tobytes(self, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not self._waits():
            return self._real("tobytes", *args, **kwargs)
        return self._file.pixels(np.ndarray.tobytes)

    def _real(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if "load" not in vars(self._image) and self._waits():  # only this method was left to refer to it
            self.load()
        return getattr(type(self._image), name)(self._image, *args, **kwargs)

    def _waits(self) -> bool:
        """Not once it has been closed, or given other pixels."""
        state = vars(self._image)
        return state.get("_im", state.get("im")) is None and (self._image.mode, self._image.size) == self._form

    def _part(self, box: tuple[int, ...]) -> Any:
        (left, top, right, bottom), mode = box, self._image.mode
        part, line = sys.modules["PIL.Image"].new(mode, (right - left, bottom - top), None), self._image.width
        start, stride = (top * line + left) * _CHANNELS[mode], line * _CHANNELS[mode]
        self._file.pixels(lambda array: part.frombytes(array.data[start:], "raw", mode, stride))
        return part.im


class _Opened(_Waiting):
    """The methods of an image whose file is yet to be decoded."""

    def __init__(self, file: _File, image: Any, meta: Any) -> None:
        super().__init__(file, image)
        self._meta, self._stream, self._head = meta, image.fp, image.fp.tell()
        self._decoding, self._is_settled = self._how_it_decodes(), False

    def _load_if_kept(self, is_the_end: bool) -> bool:
        if is_the_end and self._meta is NotImplemented and self._file.source.data is None:
            self.leave()  # or only the garbage collector would close its file
        return super()._load_if_kept(is_the_end)

    def load(self) -> Any:
        if not self._waits() and not self._is_settled and self._is_as_opened():
            file = self._file
            found = file.files.read(
                file.source, file.recipe, lambda *stored: (stored[0], stored[1].copy()), self._decode
            )
            if found is not None:
                self._fill(*found)
        return super().load()

    def _waits(self) -> bool:
        """Where its file has an entry, the image is first made what loading would make it, but for the pixels."""
        image = self._image
        may_wait = self._meta is not NotImplemented and image.mode in _CHANNELS and image.format != "TIFF"
        if may_wait and not self._is_settled and self._is_as_opened():
            self._settle(self._meta)
        return self._is_settled and super()._waits()

    def _is_promised(self) -> bool:
        return self._is_settled and super()._is_promised()

    def _how_it_decodes(self) -> Any:
        image = self._image
        return list(image.tile), image.decoderconfig, image.mode, image.size, image.fp, recipe()

    def _is_as_opened(self) -> bool:
        return super()._waits() and self._how_it_decodes() == self._decoding and not self._stream.closed

    def _fill(self, meta: Any, array: Any) -> None:
        image = self.leave()
        sys.modules["PIL.ImageFile"].ImageFile.load_prepare(image)
        _decode_into(image, array)
        if image.format == "TIFF":  # which reads its tags now
            image.tile = []
            image.load_end()
        self._settle(meta)

    def _settle(self, meta: Any) -> None:
        image, (_, changes, end) = self._image, meta
        for name, value in pickle.loads(changes).items():
            vars(image)[name] = vars(image)[name] | value if name == "info" else value
        if image._exclusive_fp and image._close_exclusive_fp_after_loading:
            self._stream.close()
        else:
            self._stream.seek(end)
        image.fp, self._is_settled = None, True

    def _decode(self) -> Made:
        image, stream, self._is_settled = self.leave(), self._stream, True
        before = {name: item.copy() if type(item) in (list, dict) else item for name, item in vars(image).items()}
        tags = image.tag_v2 if image.format == "TIFF" else {}
        is_turned = tags.get(_ORIENTATION, 1) != 1 or "Orientation" in str(tags.get(_XMP))  # by loading it
        stream.seek(0)
        head = stream.read(self._head) if isinstance(self._file.source.name, str) else b""
        is_exclusive, image._exclusive_fp = image._exclusive_fp, False
        try:
            stream.seek(self._head)
            image.load()
            end = stream.tell()
        finally:
            image._exclusive_fp = is_exclusive
        if is_exclusive and image._close_exclusive_fp_after_loading:
            stream.close()

        def stored() -> Stored | None:
            after = {name: item for name, item in vars(image).items() if name not in _SET_BY_LOADING}
            changes = {name: item for name, item in after.items() if not _is_same(before.get(name, after), item)}
            if "info" in changes:
                info = before["info"]
                changes["info"] = {key: item for key, item in image.info.items() if info.get(key, info) is not item}
            with ignoring_failure():
                if (image.mode, image.size) == self._form and not is_turned:
                    return (head, pickle.dumps(changes), end), np.frombuffer(image.tobytes(), np.uint8)
            return None

        return Made(None, image.width * image.height * len(image.getbands()), stored)


def _is_same(before: Any, after: Any) -> bool:
    return bool(before is after or (type(before) in (list, dict) and before == after))


def _decode_into(image: Any, array: Any) -> None:
    decoder = sys.modules["PIL.Image"]._getdecoder(image.mode, "raw", image.mode)
    decoder.setimage(image.im, (0, 0, *image.size))
    decoder.decode(array.data)


python.WITH_A_HEAD.append(recipe)

LIBRARIES = [Library("PIL", readers={"PIL.Image.open": _open, "PIL.Image.Image.save": encoder})]
