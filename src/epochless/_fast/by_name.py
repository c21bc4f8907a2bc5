"""Pipelines that are given their arrays by name and return a dict, as Albumentations' are.

Last steps that turn each byte of the image into a float become one table, and may be left until the batch is made.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from epochless._fast import loading, pixels
from epochless._fast.draws import Draws
from epochless._libraries import library_of
from epochless._libraries.library import Ending

IMAGE = "image"

_MOST_TABLES = 64
_STAND_IN = np.zeros((2, 2, 3), np.uint8)

_lookups: dict[Any, Any] = {}  # by the endings' keys


def ending_of(pipeline: Any) -> Ending | None:
    compose = library_of(type(pipeline)).compose
    return None if compose is None else compose.ending(pipeline)


def rest_of(pipeline: Any, done: int, defer: bool) -> Callable[[dict[str, Any]], Any] | None:
    """What runs its steps from that one on. With `defer`, the image in its result may be a `Deferred`."""
    compose, ending = library_of(type(pipeline)).compose, ending_of(pipeline)
    if compose is None or ending is None or done > ending.start or not loading.has_kernels():
        return None
    steps = [*pipeline.transforms[done : ending.start], functools.partial(_end, ending, defer)]
    return functools.partial(compose.with_steps, pipeline, steps)


def _end(ending: Ending, defer: bool, /, **data: Any) -> Any:
    from epochless._fast.picture import Picture, form_of_bytes
    from epochless._fast.values import Lookup

    image = data.get(IMAGE)
    if pixels.kind_of(image) != pixels.ARRAY or image.ndim != 3:  # type: ignore[union-attr]
        return ending.run(data)
    if (lookup := _lookups.get(ending.key)) is None:
        if len(_lookups) >= _MOST_TABLES:
            return ending.run(data)
        lookup = _lookups[ending.key] = Lookup(None)
    lookup.step = lambda array: ending.run({IMAGE: array})[IMAGE]
    picture = Picture(image, form_of_bytes(pixels.ARRAY, 3, False), None)
    if not (lookup.takes(picture) and lookup.apply(picture, Draws())):
        return ending.run(data)
    picture.planes()  # a copy, since the array may be the user's
    others = ending.run(data | {IMAGE: _STAND_IN}) if len(data) > 1 else data
    return others | {IMAGE: picture if defer and picture.may_defer else picture.real()}
