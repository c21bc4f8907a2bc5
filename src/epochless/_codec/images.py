"""PIL images, with what pickle loses: palette alpha, EXIF edits, attributes, and being not yet loaded.

Pillow is imported only once an image is at hand. Stored pickles name the `rebuild_` functions.
"""

import contextlib
import contextvars
import io
import math
import pickle
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from epochless._system.signals import ignoring_failure, pass_on_interruption

_MOST_FIELDS = 64
# The methods that an image from the cache of decoded files has as attributes, until it is loaded.
STAND_INS = "load", "copy", "convert", "crop", "tobytes"
# Pixels, and the state of the file and its decoder.
_NOT_CARRIED = frozenset(
    {"_im", "im", "_mode", "_size", "_readonly", "readonly", "palette", "pyaccess", "_exif", "fp", "_fp", "map", "png"}
).union(STAND_INS)


class Held(Protocol):
    """The pixels of an RGB or grey image that Pillow has not been given yet."""

    def array(self, box: tuple[int, int, int, int] | None = None) -> Any:
        """Height × width × channels, contiguous, and not to be written to."""


class Array(NamedTuple):
    """The simplest of those."""

    pixels: Any
    is_stored: bool = False  # they are all that an entry holds of the image

    def array(self, box: tuple[int, int, int, int] | None = None) -> Any:
        return self.pixels if box is None else self.pixels[box[1] : box[3], box[0] : box[2]].copy()


class _Load:
    """Stands in for an image's `load`, which Pillow calls before it touches the pixels."""

    __slots__ = "_form", "_image", "held"

    def __init__(self, image: Any, held: Held) -> None:
        self._image, self._form, self.held = weakref.ref(image), (image.mode, image.size), held

    def __call__(self) -> Any:
        image, real = self._image(), rebuild_image(self.held.array(), *self._form, None, {}, None, None, False)
        if image is not None and waiting_in(image) is self.held:
            image.im = real.im
        if image is not None:
            vars(image).pop("load", None)
        return (real if image is None else image).load()

    def waiting(self, image: Any) -> Held | None:
        """Not once it has been closed, or given other pixels."""
        state = vars(image)
        return self.held if state.get("_im", state.get("im")) is None else None


may_wait = contextvars.ContextVar("may_wait", default=False)  # the images that are decoded go to code that we follow


def waiting_image(held: Held, mode: str, size: tuple[int, int], info: dict[Any, Any]) -> Any:
    """A real image that is not loaded yet, as one from a file is."""
    image = sys.modules["PIL.Image"].Image()
    image._mode, image._size, image.info = mode, size, info
    image.load = _Load(image, held)
    return image


def waiting_in(image: Any) -> Held | None:
    """Also for one from the cache of decoded files."""
    load = vars(image).get("load")
    waiting = getattr(getattr(load, "__self__", load), "waiting", None)
    return None if waiting is None else waiting(image)


def pixels_of(image: Any) -> Any:
    """Of an RGB or grey image, as `Held.array` gives them. `tobytes` would copy them twice."""
    if (held := waiting_in(image)) is not None:
        return held.array()
    image.load()
    shape, encoder = (
        (image.height, image.width, len(image.mode)),
        sys.modules["PIL.Image"]._getencoder(image.mode, "raw", image.mode),
    )
    encoder.setimage(image.im, (0, 0, *image.size))
    return np.frombuffer(encoder.encode(math.prod(shape))[2], np.uint8).reshape(shape)


def load_waiting(values: Iterable[Any]) -> None:
    for value in values:
        if is_image(value) and type(vars(value).get("load")) is _Load:
            value.load()


def unbound(method: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """The function and all of its arguments. For a stand-in, those of Pillow's own method."""
    owner = method.__self__
    if (image := getattr(owner, "_epochless_image_", None) if hasattr(type(owner), "waiting") else None) is None:
        return method.__func__, (owner, *args)
    return getattr(type(image), method.__name__, None), (image, *args)


def is_image(value: Any) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def reduce(image: Any, out_of_band: Callable[[memoryview], object]) -> Any:
    if (unopened := _reduce_unloaded(image, out_of_band)) is not None:
        return unopened
    if has_more_frames(image):
        if (at_start := _reduce_at_first_frame(image, out_of_band)) is None:
            raise TypeError("a partly read animation cannot be stored; return it unread, or return frame.copy()")
        return at_start
    pixels = image.tobytes()
    palette = None
    if image.mode in ("P", "PA") and image.palette is not None:
        palette = image.palette.mode, bytes(image.getpalette(image.palette.mode))
    return rebuild_image, (out_of_band(memoryview(pixels)), image.mode, image.size, palette, *besides_pixels(image))


def has_more_frames(image: Any) -> bool:
    """Whether one frame is loaded, and `seek()` can still reach others. Many cameras put a second in a JPEG."""
    is_open = bool(_open_streams(image)) or "_decoder" in vars(image)  # WebP's has the file inside
    return is_open and not _is_unloaded(image) and is_animated(image)


def is_animated(image: Any) -> bool:
    """A GIF finds that out by seeking, which undoes what has been drawn on it. So its file is asked instead."""
    if getattr(image, "format", None) == "GIF" and "is_animated" not in vars(image):
        streams = _open_streams(image)
        return bool(streams and _open(_contents(streams[-1]), "GIF").is_animated)
    return bool(getattr(image, "is_animated", False))


def besides_pixels(image: Any) -> tuple[dict[str, Any], Any, type | None]:
    """The last arguments of `rebuild_image`."""
    attributes = {name: value for name, value in vars(image).items() if name not in _NOT_CARRIED}
    if hasattr(image, "tile"):  # from a file: its plugin leaves decoders and streams among the metadata
        attributes = {name: value for name, value in attributes.items() if _picklable(value)}
    if attributes.get("info") == {}:
        del attributes["info"]
    return attributes, _exif(image), None if type(image).__module__ == "PIL.Image" else type(image)


def rebuild_image(
    pixels: Any,
    mode: str,
    size: tuple[int, int],
    palette: tuple[str, bytes] | None,
    attributes: dict[str, Any],
    exif: Any,
    cls: Any,
    waits: bool | None = None,
) -> Any:
    from PIL import Image

    if mode in ("RGB", "L") and (may_wait.get() if waits is None else waits) and _can_wait(cls):
        array = np.frombuffer(pixels, np.uint8).reshape(size[1], size[0], len(mode))
        held = Array(array if waits or type(pixels) is bytes else array.copy(), True)
        image = Image.Image()
        image._mode, image._size = mode, size
    else:
        held, image = None, Image.new(mode, size, None)  # not filled
        image.frombytes(pixels)
    if palette is not None:
        image.putpalette(palette[1], palette[0])
        image.load()
    if cls is not None:
        loaded, image = image, cls.__new__(cls)
        vars(image).update(vars(loaded), **({"fp": None} if "tile" in attributes else {}))
    vars(image).update(attributes)
    _restore_exif(image, exif)
    if held is not None:
        vars(image)["load"] = _Load(image, held)
    return image


def _can_wait(cls: Any) -> bool:
    """Other formats' classes do more when they are loaded."""
    return cls is None or cls.__module__ in ("PIL.JpegImagePlugin", "PIL.PngImagePlugin")


def unloaded_in(value: Any, depth: int = 4) -> Iterator[Any]:
    """The images in a sample that have been opened and not decoded."""
    if type(value) in (tuple, list, dict):
        for item in (value.values() if type(value) is dict else value) if depth and len(value) <= _MOST_FIELDS else ():
            yield from unloaded_in(item, depth - 1)
    elif hasattr(type(value), "getbands") and _is_unloaded(value):
        yield value


def can_be_loaded(image: Any) -> bool:
    """Whether an unloaded image's file is whole. The image stays as it is."""
    with ignoring_failure():
        _open(_file_of(image), image.format).load()
        return True
    return False


def _is_unloaded(image: Any) -> bool:
    state = vars(image)
    return state.get("_im", state.get("im")) is None and state.get("fp") is not None


def _file_of(image: Any) -> bytes:
    return _contents(image.fp)


def _contents(stream: Any) -> bytes:
    position = stream.tell()
    stream.seek(0)
    data: bytes = stream.read()
    stream.seek(position)
    return data


def _reduce_unloaded(image: Any, out_of_band: Callable[[memoryview], object]) -> Any:
    if not _is_unloaded(image):
        return None
    data = _file_of(image)
    try:
        again = _open(data, image.format)
    except Exception as error:  # opened in some way of its own
        pass_on_interruption(error)
        return None
    if (type(again), again.size, again.mode, again.tell()) != (type(image), image.size, image.mode, image.tell()):
        return None  # draft() or seek() has changed what loading gives
    return _as_file(image, again, data, out_of_band)


def _reduce_at_first_frame(image: Any, out_of_band: Callable[[memoryview], object]) -> Any:
    """As its file, which alone has the other frames. None unless loading that gives just what the image holds now."""
    with ignoring_failure():
        data = _contents(_open_streams(image)[-1])
        again = _open(data, image.format)
        again.load()
        views = [(type(each), each.tell(), each.size, each.mode, each.getpalette(None)) for each in (image, again)]
        if views[0] == views[1] and image.tobytes() == again.tobytes():
            return _as_file(image, again, data, out_of_band)
    return None


def _as_file(image: Any, again: Any, data: bytes, out_of_band: Callable[[memoryview], object]) -> Any:
    """`again` was opened from `data`. What the image has beyond that is stored too."""
    own = vars(image).keys() - vars(again).keys() - _NOT_CARRIED
    attributes = {name: value for name, value in vars(image).items() if name in own}
    if image.info != again.info:
        attributes["info"] = image.info
    is_raw = any(tile[0] == "raw" for tile in image.tile) or (image.format == "TIFF" and not _is_unloaded(image))
    if image.filename and not is_raw:  # Pillow would map a raw image by its name
        attributes["filename"] = image.filename
    return rebuild_unloaded_image, (out_of_band(memoryview(data)), image.format, attributes, _exif(image))


def rebuild_unloaded_image(data: Any, format: str, attributes: dict[str, Any], exif: Any) -> Any:
    image = _open(bytes(data), format)
    vars(image).update(attributes)
    _restore_exif(image, exif)
    return image


def _open(data: bytes, format: str) -> Any:
    from PIL import Image

    with contextlib.suppress(KeyError, OSError):  # MPO, for one, is opened by another format's plugin
        return Image.open(io.BytesIO(data), formats=[format])
    return Image.open(io.BytesIO(data))


def _open_streams(image: Any) -> list[io.IOBase]:
    streams = map(vars(image).get, ("fp", "_fp"))
    return [stream for stream in streams if isinstance(stream, io.IOBase) and not stream.closed]


def _exif(image: Any) -> bytes | dict[int, Any] | None:
    """Only if it has been asked for, and so perhaps edited. A TIFF's is its own tags, which have no such bytes."""
    exif = vars(image).get("_exif")
    if exif is None:
        return None
    if not hasattr(image, "tag_v2"):
        with ignoring_failure():  # Pillow reads tags of the wrong type, as some cameras write them, but writes none
            return bytes(exif.tobytes())
    return dict(exif)


def _restore_exif(image: Any, saved: bytes | dict[int, Any] | None) -> None:
    if saved is not None:
        from PIL import Image

        image._exif = exif = Image.Exif()
        if isinstance(saved, bytes):
            exif.load(saved)
        else:
            if original := image.info.get("exif"):  # it has the directories that some of the tags point to
                exif.load(original)
                for tag in set(exif) - set(saved):
                    del exif[tag]
            exif.update(saved)
        exif._loaded = True


def _picklable(value: object) -> bool:
    try:
        pickle.dumps(value)
    except Exception as error:
        pass_on_interruption(error)
        return False
    return not isinstance(value, io.IOBase)
