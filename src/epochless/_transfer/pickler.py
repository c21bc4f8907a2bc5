"""Pickling for a worker: code as well as data, with shared and mapped memory by handle."""

import ast
import functools
import io
import mmap
import os
import sys
import types
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from multiprocessing.sharedctypes import SynchronizedBase
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from epochless._codec import arrays, classes, pickled
from epochless._system.signals import pass_on_interruption
from epochless._system.torch_compat import BaseIterator

Pickled = tuple[bytes, list[memoryview]]  # a pickle and its large buffers


class Unsendable(TypeError):
    """This can reach a worker only when the worker starts."""


class WorkerPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles by name whatever a worker can import, as torch does, and the rest by value."""

    def __init__(self) -> None:
        self._file, self._bulk = io.BytesIO(), pickled.Bulk()
        super().__init__(self._file, 5, buffer_callback=self._bulk.take)
        self._process_reducers = dict(ForkingPickler(io.BytesIO()).dispatch_table)
        self._by_value: list[tuple[int, str, type]] = []

    def ship(self, value: Any) -> Pickled:
        self.dump([value, self._by_value])  # the list fills while `value` is pickled
        return self._file.getvalue(), self._bulk.buffers

    def by_name(self, definition: Any) -> bool:
        """Whether the worker finds this class or function of the main module under its name."""
        return definition.__qualname__.split(".")[0] in _importable_from_main()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            if value.__module__ in classes.MAIN and has_name(value) and self.by_name(value):
                return NotImplemented
            reduced = super().reducer_override(value)
            if isinstance(value, type) and reduced is not NotImplemented and value.__module__ != "builtins":
                self._by_value.append((classes.token_of(value), value.__qualname__, value))
            return reduced
        if issubclass(type(value), BaseIterator):  # the object that owns `collate_fn` may keep the loader's iterator
            return type(None), ()
        if isinstance(value, torch.Tensor | torch.UntypedStorage | torch.TypedStorage):
            if not is_shared(value):
                return self._bulk.reduce(value)
            if get_spawning_popen() is None:
                raise Unsendable("a tensor in shared memory")
        elif isinstance(value, np.ndarray) and (reduced := _reduce_memmap(value)):
            return reduced
        elif isinstance(value, types.MethodType):
            name = getattr(value.__func__, "__name__", "")
            if getattr(value.__self__, name, None) == value:  # cloudpickle would copy a class method's code
                return getattr, (value.__self__, name)
        reducer = self._process_reducers.get(type(value))
        if reducer is not None and not isinstance(value, types.MethodType | functools.partial):
            return reducer(value)
        return self._bulk.reduce(value)


def can_ship(value: Any, at_start: bool = False) -> bool:
    """With `at_start`, also what can be pickled only while a process starts, such as shared memory."""
    try:
        WorkerPickler().ship(value)
    except Exception as error:
        pass_on_interruption(error)
        return at_start and (isinstance(error, Unsendable) or "through inheritance" in str(error))
    return True


def has_name(definition: Any) -> bool:
    return classes.by_name(definition.__module__, definition.__qualname__) is definition


def is_shared(tensor: Any) -> bool:
    if isinstance(tensor, torch.Tensor) and (tensor.layout is not torch.strided or tensor.is_nested):
        return False
    return bool(getattr(tensor, "_untyped_storage", tensor).is_shared())  # asking a TypedStorage prints a warning


def travels_by_handle(array: Any) -> bool:
    """Whether a worker that is not forked gets the same memory as we have, and not a copy."""
    if isinstance(array, torch.Tensor):
        return is_shared(array)
    if isinstance(array, np.ndarray):
        return _reduce_memmap(array) is not None
    return isinstance(array, SynchronizedBase) or hasattr(array, "_wrapper")  # as multiprocessing's RawArray has


def reaches_workers_by_name(definition: Any) -> bool:
    """Whether a spawned process finds this object under its module and qualified name."""
    in_main = definition.__module__ in classes.MAIN
    return has_name(definition) and (not in_main or definition.__qualname__.split(".")[0] in _importable_from_main())


def _importable_from_main() -> frozenset[str]:
    """The names that a spawned process gets when it imports the main module again: none in a notebook."""
    main = sys.modules["__main__"]
    path = getattr(main, "__file__", None)
    if path is None or getattr(main.__spec__, "name", "").endswith("__main__"):
        return frozenset()
    return frozenset(vars(main)) - _guarded_names(path)


@functools.cache
def _guarded_names(path: str) -> frozenset[str]:
    """What a script defines under `if __name__ == "__main__":`."""
    try:
        statements = ast.parse(Path(path).read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return frozenset()
    names = set()
    pending: list[ast.AST] = [
        node for node in statements if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
    ]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        else:
            pending += ast.iter_child_nodes(node)
    return frozenset(names)


def memmap_behind(array: "np.ndarray[Any, Any]") -> "np.memmap[Any, Any] | None":
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) else None


def _reduce_memmap(array: "np.ndarray[Any, Any]") -> Any:
    whole = memmap_behind(array)
    if whole is None or whole.mode == "c" or not whole.filename or not os.path.exists(whole.filename):
        return None
    file = os.fspath(whole.filename), "r" if whole.mode == "r" else "r+", whole.offset, whole.nbytes
    view = array.shape, array.dtype, arrays.address_of(array) - arrays.address_of(whole), array.strides
    return _rebuild_memmap, (type(array), *file, *view)


def _rebuild_memmap(
    cls: Any, path: str, mode: Any, start: int, size: int, shape: Any, dtype: Any, offset: int, strides: Any
) -> Any:
    whole = np.memmap(path, np.uint8, mode, start, size)
    array = np.ndarray(shape, dtype, whole, offset, strides).view(cls)
    if isinstance(array, np.memmap):
        vars(array).update(vars(whole))
    return array
