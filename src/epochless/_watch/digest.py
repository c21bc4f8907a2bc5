"""A digest of a value that is equal in every process and run, whatever the hash seed."""

import enum
import logging
import pathlib
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from epochless._code import code
from epochless._code.authors import package_of
from epochless._system.signals import pass_on_interruption
from epochless._transfer.pickler import has_name
from epochless._watch import buffers, kinds
from epochless._watch.buffers import Place
from epochless._watch.kinds import Kind
from epochless._watch.paths import ROOT, Path
from epochless._watch.readings import Scan, pickled_without_memo
from epochless._watch.traits import StandIn, files_behind, traits_of

_CHUNK = 4096
_FEW = 16
_PICKLED_ALIKE = kinds.BASIC | {tuple, list, dict}


View = Callable[[Any, Path], dict[str, Any]]  # the attributes of an object that count


class NotPortable(TypeError):
    """A value means nothing to another process, or is nested too deeply to tell."""

    def __init__(self, value: Any, path: Path, too_deep: bool = False) -> None:
        self.what = "a structure that is nested too deeply" if too_deep else f"a {type(value).__name__}"
        super().__init__(f"{self.what} has no portable digest")
        self.path, self.too_deep = path, too_deep


def all_attributes(value: Any, path: Path) -> dict[str, Any]:
    return kinds.attributes(value)


class Digester:
    """Digests values, each shared part once. With no options it gives the digests of format 1.

    Args:
        lenient: a value without a portable digest counts as its type, and `exact` turns false.
        settled: libraries' objects count without their inner state, and shared memory by its contents.
        devices: a tensor that is not on the CPU counts with its device.
    """

    def __init__(
        self,
        view: View = all_attributes,
        scan: Scan | None = None,
        *,
        lenient: bool = False,
        settled: bool = False,
        devices: bool = False,
    ) -> None:
        self.exact = True
        self.met_generator = False  # they count only as their type
        self.handles: list[tuple[Path, Any]] = []  # to outside data, which count only as their type
        self.functions: set[types.FunctionType] = set()  # whose code has gone into a digest
        self._view, self._scan = view, scan
        self._lenient, self._settled, self._devices = lenient, settled, devices
        self._reads_shared = settled or not lenient
        self._done: dict[int, tuple[Any, bytes]] = {}
        self._inside: dict[int, int] = {}

    def digest(self, value: Any, path: Path = ROOT) -> bytes:
        cls = type(value)
        if cls in kinds.BASIC:
            text = value if cls is bytes else (value if cls is str else _spell(value)).encode("utf-8", "surrogatepass")
            return xxhash.xxh3_128_digest(cls.__name__.encode() + b":" + text)
        if id(value) in self._done:
            return self._done[id(value)][1]
        if id(value) in self._inside:
            return self.digest(f"cycle of {len(self._inside) - self._inside[id(value)]}")
        self._inside[id(value)] = len(self._inside)
        try:
            parts = [code.full_name(cls).encode(), *self._parts(kinds.kind_of(cls), value, path)]
        except RecursionError:
            if not self._lenient:
                raise NotPortable(value, path, too_deep=True) from None
            if len(self._inside) > 1:  # where the stack runs out depends on the caller
                raise
            parts = self._refuse(value, path)
        finally:
            del self._inside[id(value)]
        result = xxhash.xxh3_128_digest(b"".join(parts))
        self._done[id(value)] = value, result
        return result

    def _parts(self, kind: Kind, value: Any, path: Path) -> list[bytes]:
        if kind is Kind.COMPOSITE:
            return self._composite(value, path)
        if self._settled and (described := self._described(kind, value, path)) is not None:
            return described
        if kind is Kind.OBJECT:
            found = sorted(self._view(value, path).items())
            return [self.digest(type(value))] + [
                self.digest(name) + self.digest(item, Path(path, name)) for name, item in found
            ]
        if kind is Kind.ARRAY:
            return self._array(value, path)
        if kind is Kind.GENERATOR:
            self.met_generator = True
            return []
        if kind is Kind.HANDLE:
            for function in value._epochless_functions_() if hasattr(value, "_epochless_functions_") else ():
                self.functions.update(code.functions_of(function) if isinstance(function, types.FunctionType) else ())
            portable = value._epochless_digest_() if hasattr(value, "_epochless_digest_") else None
            return self._refuse(value, path) if portable is None else [portable]
        if isinstance(value, type):
            return [code.code_digest(value), *self._settings(value, path)]
        if isinstance(value, types.ModuleType | logging.Logger):
            return [self.digest(value.__name__ if isinstance(value, types.ModuleType) else value.name)]
        if isinstance(value, enum.Enum):
            return [self.digest((value.name, value.value), path)]
        if isinstance(value, pathlib.PurePath):
            return [self.digest(str(value))]
        if isinstance(value, re.Pattern):
            return [self.digest((value.pattern, int(value.flags)))]
        if kind is Kind.RESOURCE and package_of(type(value)) != "pyarrow":
            return self._refuse(value, path)
        return self._reduced(value, path)

    def _described(self, kind: Kind, value: Any, path: Path) -> list[bytes] | None:
        traits = traits_of(type(value))
        if isinstance(value, StandIn):
            return [self.digest(value.describe(value.value), path)]
        if traits.describe is not None and kind is Kind.OPAQUE:
            return [self.digest(traits.describe(value, True), path)]
        if self._lenient and (names := files_behind(value)) is not None:
            self.exact = False
            return [self.digest(names)]
        return self._refuse(value, path) if traits.is_client and self._lenient else None

    def _composite(self, value: Any, path: Path) -> list[bytes]:
        if isinstance(value, types.FunctionType):
            held = () if has_name(value) else kinds.captured(value)
            return [code.code_digest(value), *self._each(held, path), *self._settings(value, path)]
        items = kinds.children(value)
        if isinstance(value, set | frozenset):
            return sorted(self.digest(item, path) for item in items)
        parts = [] if type(value) in _PICKLED_ALIKE else [self.digest(type(value))]
        if len(items) < _FEW:
            return parts + self._each(items, path)
        for start in range(0, len(items), _CHUNK):
            chunk = list(items[start : start + _CHUNK])
            found, complete = kinds.survey(chunk)
            parts += (
                [xxhash.xxh3_128_digest(pickled_without_memo(chunk, 4))]
                if complete and found <= _PICKLED_ALIKE
                else self._each(chunk, path, start)
            )
        return parts

    def _settings(self, definition: type | types.FunctionType, path: Path) -> list[bytes]:
        """The defaults and closure values in a definition's code, as far as they have a digest. What a decorator
        keeps and can change is left out: that is state, like any global."""
        held = []
        for function in code.functions_of(definition):
            *cells, defaults, keyword_defaults = kinds.captured(function)
            self.functions.add(function)
            decorated = hasattr(function, "__wrapped__")
            held += [item for item in cells if not decorated or _is_setting(item)]
            held += [item for item in (defaults, keyword_defaults) if item]
        if not held:
            return []
        inner = Digester(self._view, self._scan, lenient=True, settled=self._settled, devices=self._devices)
        inner._inside, inner.functions, inner._reads_shared = self._inside, self.functions, False
        return inner._each(held, path)

    def _each(self, items: Sequence[Any], path: Path, start: int = 0) -> list[bytes]:
        return [self.digest(item, Path(path, at)) for at, item in enumerate(items, start)]

    def _array(self, value: Any, path: Path) -> list[bytes]:
        array = buffers.as_array(value)
        scan = self._scan = self._scan or Scan()
        location = scan.locator.locate(array)
        parts = [self.digest(str(buffers.describe(array)))]
        if location.place is Place.DEVICE and self._devices:
            parts.append(self.digest(str(value.device)))
        if isinstance(value, torch.Tensor | np.ndarray) and not isinstance(value, np.memmap):
            parts.append(self.digest(getattr(value, "__dict__", {}), path))
        if location.place is Place.FILE:
            return [*parts, self.digest(buffers.file_print(array, location))]
        if location.place is Place.SHARED and not self._reads_shared:
            return self._refuse(value, path)
        if isinstance(array, np.ndarray) and array.dtype.hasobject:
            return [*parts, self.digest(array.ravel().tolist(), path)]
        if isinstance(array, torch.Tensor) and array.is_meta:  # its description is all that there is to it
            return parts
        content = scan.content(array)
        return self._refuse(value, path) if content is None else [*parts, content]

    def _reduced(self, value: Any, path: Path) -> list[bytes]:
        if isinstance(value, np.ufunc):
            return [self.digest(value.__name__)]
        if type(value) is object:
            return self._refuse(value, path)
        try:
            reduced = value.__reduce_ex__(5)
        except Exception as error:
            pass_on_interruption(error)
            return self._refuse(value, path)
        if isinstance(reduced, str):
            return [self.digest((getattr(value, "__module__", None), reduced))]
        maker, *rest = reduced
        items = [None if part is None else list(part) for part in rest[2:4]]
        made_by = maker if isinstance(maker, type) else code.full_name(maker)
        return [self.digest((made_by, *rest[:2], *items), path)]

    def _refuse(self, value: Any, path: Path) -> list[bytes]:
        if not self._lenient:
            raise NotPortable(value, path)
        self.exact = False
        if kinds.kind_of(type(value)) is Kind.OPAQUE and kinds.is_handle(value) and not hasattr(value, "__next__"):
            self.handles.append((path, value))
        return []


def digest(value: Any) -> bytes:
    """16 bytes. Raises NotPortable."""
    return Digester().digest(value)


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_setting, value))
    return isinstance(value, types.FunctionType) or kinds.kind_of(type(value)) in (Kind.ATOM, Kind.CODE)


def _spell(value: Any) -> str:
    return hex(value) if type(value) is int else repr(value)
