"""A function in two halves, and what their code calls while it runs."""

import ast
import itertools
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from epochless._cache import files
from epochless._cache.split.syntax import RUNTIME
from epochless._codec import images
from epochless._watch import buffers, kinds

RESULT = "return"  # the key under which a head that has returned early gives the whole sample

_LONGEST_SEARCHED = 16  # items of a container whose arrays are checked for overlaps


class CannotKeep(Exception):
    """The tail needs something that no cache can hold, such as an open file."""


@dataclass
class Split:
    """The two halves of one function. Their code knows this object by the name in `RUNTIME`."""

    function: types.FunctionType
    head_code: list[ast.stmt] = field(default_factory=list)
    tail_code: list[ast.stmt] = field(default_factory=list)
    parts: list[Any] = field(default_factory=list)  # other splits, readers and fixed steps
    helpers: dict[types.FunctionType, "Split"] = field(default_factory=dict)  # that the head calls, as heads
    kept: tuple[str, ...] = ()
    receivers: frozenset[str] = frozenset()  # the names under which it knows the dataset
    loads_images: bool = True
    head: Any = None
    tail: Any = None

    def keep(self, variables: dict[str, Any]) -> dict[str, Any]:
        state = {name: variables[name] for name in self.kept if name in variables}
        for name, value in state.items():
            if kinds.is_handle(value):
                raise CannotKeep(f"the part that runs on every read uses {name}, a {type(value).__name__}")
        _refuse_views(state)
        self.load_images(state)
        return state

    def finish(self, state: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        return state[RESULT] if RESULT in state else self.tail(*args, **kwargs, **{RUNTIME + "state": state})

    def load_images(self, variables: dict[str, Any]) -> None:
        """While their files are open, and so that they are decoded only once."""
        for image in images.unloaded_in([variables.get(name) for name in self.kept]) if self.loads_images else ():
            if not getattr(image, "is_animated", False):
                image.load()

    def strictly(self, callee: Any) -> Any:
        """A helper that raises where it would hide a failure. One that has been replaced since is left as it is."""
        is_method = isinstance(callee, types.MethodType)
        function, receiver = (callee.__func__, [callee.__self__]) if is_method else (callee, [])
        split = self.helpers.get(function) if isinstance(function, types.FunctionType) else None
        if split is None:
            return callee
        return lambda *args, **kwargs: split.head(*receiver, *args, **kwargs).get(RESULT)

    @staticmethod
    def required(image: Any) -> Any:
        if image is None:
            raise OSError("OpenCV could not read a file")
        return image

    @staticmethod
    def path(value: Any) -> Any:
        """The first argument of a function that reads, which may open the file without Python's help."""
        files.note_paths([value])
        return value

    def within(self) -> Iterator["Split"]:
        yield self
        for part in self.parts:
            if isinstance(part, Split):
                yield from part.within()


def _refuse_views(state: dict[str, Any]) -> None:
    """They would come back as copies, so that an edit of one no longer showed in the other. One object stays one."""
    found = [(name, array) for name, value in state.items() for array in _arrays_in(value, 3)]
    for (name, this), (other, that) in itertools.combinations(found, 2):
        if name != other and this is not that and np.shares_memory(_as_numpy(this), _as_numpy(that)):
            shown = ["an argument" if each.startswith(RUNTIME) else each for each in (name, other)]
            raise CannotKeep(
                f"{' and '.join(shown)} share memory, which a cache cannot keep (copy one, if they need not)"
            )


def _as_numpy(value: Any) -> Any:
    array = buffers.as_array(value)
    if isinstance(array, np.ndarray):
        return array
    return (array.view(torch.int16) if array.dtype is torch.bfloat16 else array).numpy(force=True)


def _arrays_in(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, np.ndarray) or (
        isinstance(value, torch.Tensor) and value.is_cpu and value.layout is torch.strided
    ):
        yield value
    elif depth and not isinstance(value, str | bytes):
        items = value if isinstance(value, list | tuple | dict) else kinds.instance_dict(value)
        for item in (items.values() if isinstance(items, dict) else items) if len(items) <= _LONGEST_SEARCHED else ():
            yield from _arrays_in(item, depth - 1)
