"""A function in two halves, and what their code calls while it runs."""

import ast
import itertools
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import numpy as np
import torch

from epochless._code.syntax import RUNTIME
from epochless._codec import images
from epochless._fast import pipeline as fast
from epochless._fast import pixels
from epochless._files import recording as files
from epochless._watch import buffers, kinds

RESULT = "return"  # the key under which a head that has returned early gives the whole sample
STATE = RUNTIME + "state"  # the tail's argument that holds what the head kept
DEFER = "defer result"  # a key there: the sample goes straight into a default batch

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
    images: frozenset[str] = frozenset()  # variables that the tail hands to pipelines with fast steps
    pipelines: dict[str, Any] = field(default_factory=dict)  # those, by name
    head: Any = None
    tail: Any = None

    call, real = staticmethod(fast.call), staticmethod(fast.real)

    def keep(self, variables: dict[str, Any]) -> dict[str, Any]:
        state = {name: variables[name] for name in self.kept if name in variables}
        for name, value in state.items():
            if kinds.is_handle(value):
                raise CannotKeep(f"the part that runs on every read uses {name}, a {type(value).__name__}")
        _refuse_views(state)
        self.load_images(state)
        for name in self.images & state.keys():
            others = (part for other in state.keys() - {name} for part in _parts_of(state[other], 3))
            if hasattr(state[name], "getbands") and not any(part is state[name] for part in others):
                state[name] = pixels.pack(state[name])
        return state

    def finish(self, state: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        if RESULT in state:
            return state[RESULT]
        for name, value in state.items():
            if pixels.kind_in(value):
                state[name] = pixels.unpack(value) if name in self.images else pixels.unpack(value).real()
        return self.tail(*args, **kwargs, **{STATE: state})

    @staticmethod
    def image_of(value: Any) -> Any:
        """Like `real`, for a variable that may hold a deferred result."""
        return value.real() if type(value) is pixels.Pixels else value

    def load_images(self, variables: dict[str, Any]) -> None:
        """While their files are open, and so that they are decoded only once."""
        for image in images.unloaded_in([variables.get(name) for name in self.kept]) if self.loads_images else ():
            if not images.is_animated(image):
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
    def answered(value: Any) -> Any:
        """What the user's code is about to ask for its status."""
        if "Response" in type(value).__name__:
            status = getattr(value, "status_code", None) or getattr(value, "status", None)
            if isinstance(status, int) and status >= HTTPStatus.BAD_REQUEST:
                raise OSError(f"The server answered with {status}")
        return value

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
    found = [(name, array) for name, value in state.items() for array in _parts_of(value, 3) if _is_an_array(array)]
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


def _is_an_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (
        isinstance(value, torch.Tensor) and value.is_cpu and value.layout is torch.strided
    )


def _parts_of(value: Any, depth: int) -> Iterator[Any]:
    yield value
    if depth and not isinstance(value, str | bytes | int | float | np.ndarray | torch.Tensor):
        items = value if isinstance(value, list | tuple | dict) else kinds.instance_dict(value)
        for item in (items.values() if isinstance(items, dict) else items) if len(items) <= _LONGEST_SEARCHED else ():
            yield from _parts_of(item, depth - 1)
