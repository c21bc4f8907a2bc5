"""Pipelines that are given their arrays by name and return a dict, as Albumentations' are.

Last steps that turn each byte of the image into a float become one table, and may be left until the batch is made.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from epochless._fast import catalogue, loading, pixels
from epochless._fast.draws import Draws
from epochless._libraries import library_of
from epochless._libraries.library import Ending
from epochless._watch import kinds

IMAGE = "image"

_STAND_IN = np.zeros((2, 2, 3), np.uint8)


def ending_of(pipeline: Any) -> Ending | None:
    compose = library_of(type(pipeline)).compose
    return None if compose is None else compose.ending(pipeline)


def rest_of(pipeline: Any, done: int, defer: bool) -> Callable[[dict[str, Any]], Any] | None:
    """What runs its steps from that one on. With `defer`, the image in its result may be a `Deferred`."""
    compose, ending = library_of(type(pipeline)).compose, ending_of(pipeline)
    if compose is None or ending is None or done > ending.start or not loading.has_kernels():
        return None
    if not all(map(_is_stock, (pipeline, *pipeline.transforms[ending.start :]))):
        return None
    steps = [*pipeline.transforms[done : ending.start], functools.partial(_end, ending, defer)]
    return functools.partial(compose.with_steps, pipeline, steps)


def _is_stock(value: Any) -> bool:
    """Or the user's code might come to see an image that has not been made."""
    return catalogue.is_stock(type(value)) and _methods_of(type(value)).isdisjoint(vars(value))


@kinds.per_class
def _methods_of(cls: type) -> frozenset[str]:
    return frozenset(name for name, _ in inspect.getmembers(cls, inspect.isfunction))


def _end(ending: Ending, defer: bool, /, **data: Any) -> Any:
    from epochless._fast.picture import Picture, form_of_bytes
    from epochless._fast.values import Lookup

    image = data.get(IMAGE)
    if pixels.kind_of(image) != pixels.ARRAY or image.ndim != 3:  # type: ignore[union-attr]
        return ending.run(data)
    if (lookup := catalogue.form_with_key(ending.key, lambda: Lookup(None))) is None:
        return ending.run(data)
    lookup.step = lambda array: ending.run({IMAGE: array})[IMAGE]
    picture = Picture(image, form_of_bytes(pixels.ARRAY, 3, False), None)
    if not (lookup.takes(picture) and lookup.apply(picture, Draws())):
        return ending.run(data)
    picture.planes()  # a copy, since the array may be the user's
    others = ending.run(data | {IMAGE: _STAND_IN}) if len(data) > 1 else data
    return others | {IMAGE: picture if defer and picture.may_defer else picture.real()}
