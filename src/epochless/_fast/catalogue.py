"""Which steps have a fast form.

A step is looked up by its exact class and the values of its attributes, each time that it runs, so an edit takes
effect at once. One whose code has been replaced, or that has a hook, has none.
"""

import copy
import enum
import itertools
import pickle
import sys
import threading
import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from epochless._code import code
from epochless._code.authors import is_users, package_of
from epochless._fast import loading
from epochless._system.signals import ignoring_failure
from epochless._watch import kinds

if TYPE_CHECKING:
    from epochless._fast.geometry import FastStep

_OWN_FORMS = "Pad CenterCrop RandomCrop Resize RandomResizedCrop RandomErasing ColorJitter RandomGrayscale"
_LOOKUPS = "ToTensor PILToTensor ToImage ToPureTensor ToDtype ConvertImageDtype Normalize"
_FORMS = {
    "torchvision": {name: name for name in _OWN_FORMS.split()}
    | dict.fromkeys(("RandomHorizontalFlip", "RandomVerticalFlip"), "Flip")
    | dict.fromkeys(_LOOKUPS.split(), "Lookup")
    | {"ImageClassification": "Preset"},
    "albumentations": {},  # see `by_name`
    "timm": {
        "RandomResizedCropAndInterpolation": "RandomResizedCrop",
        "MaybeToTensor": "Lookup",
        "MaybePILToTensor": "Lookup",
    },
}
# Where the steps find their functions and settings.
_MODULES = (
    "torchvision.transforms.functional",
    "torchvision.transforms._functional_pil",
    "torchvision.transforms._functional_tensor",
    "torchvision.transforms.v2.functional",
    "torchvision.tv_tensors._torch_function_helpers",
    "albumentations.augmentations.transforms",
    "albumentations.augmentations.pixel.transforms",
    "albucore.functions",
)
_MODULE_STATE = frozenset(vars(torch.nn.Module())) - {"_forward_hooks", "_forward_pre_hooks"}
_ATOMS = frozenset({int, float, bool, str, type(None), torch.dtype})
_MOST_FORMS = 256
_LOOKUPS_PER_CHECK = 2000  # so that a setting which changes with each sample does not cost a check each time
_CHECKS_AT_ONCE = 64


class _Lookup:
    """A step's form, and the objects that the step held then. Comparing those costs less than another lookup."""

    def __init__(self, step: Any, forms: dict[Any, "FastStep | None"], key: Any) -> None:
        self.form, self._forms, self._cls = forms[key], forms, type(step)
        self._containers: list[Iterable[Any]] = []  # what can be edited in place
        self._arrays: list[Any] = []
        self._note([value for at, value in vars(step).items() if at not in _MODULE_STATE])
        self._objects, self._numbers = self._objects_of(step), [array.tolist() for array in self._arrays]

    def still_holds(self, step: Any) -> bool:
        is_current = type(step) is self._cls and self._forms is _known.forms
        return (
            is_current
            and kinds.same_objects(self._objects_of(step), self._objects)
            and (not self._arrays or [array.tolist() for array in self._arrays] == self._numbers)
        )

    def _objects_of(self, step: Any) -> list[Any]:
        return [*vars(step).values(), *itertools.chain(*self._containers)]

    def _note(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, np.ndarray | torch.Tensor):
                self._arrays.append(value)
            elif isinstance(value, list | tuple | dict):
                items = value.values() if isinstance(value, dict) else value
                self._containers += [] if isinstance(value, tuple) else [items]
                self._note(items)


class _Catalogue:
    """This process's fast forms, and the state of the libraries that they were checked against."""

    def __init__(self) -> None:
        self.forms: dict[Any, FastStep | None] = {}
        self.latest: dict[int, _Lookup] = {}  # by the step's id
        self.classes: tuple[type, ...] = ()
        self.state: list[Any] = []
        self.is_stock = False
        self.credit = _CHECKS_AT_ONCE * _LOOKUPS_PER_CHECK


_known = _Catalogue()
checked_steps: list[bytes] = []  # the first few, pickled


@kinds.per_class
def name_of_form(cls: type) -> str | None:
    return None if is_users(cls) else _FORMS.get(package_of(cls), {}).get(cls.__name__)


@kinds.per_class
def is_a_compose(cls: type) -> bool:
    return cls.__name__ == "Compose" and package_of(cls) == "torchvision" and not is_users(cls)


def refresh() -> None:
    """Before each read: forget all forms if the libraries have been patched or set up anew."""
    state = _state()
    if not (len(state) == len(_known.state) and all(map(kinds.same_objects, state, _known.state))):
        _known.forms, _known.state = {}, state
        functions = (value for values in state[1:] for member in values for value in code.functions_in(member))
        _known.is_stock = not any(state[0][1:]) and not any(map(is_users, functions))


def is_stock(cls: type) -> bool:
    """Whether neither this class, nor any other that has been asked about, nor their functions have been patched."""
    if cls not in _known.classes:
        _known.classes += tuple(base for base in cls.__mro__ if package_of(base) in _FORMS)
        forms = _known.forms if _known.is_stock else {}
        refresh()
        _known.forms = forms if _known.is_stock else {}
    return _known.is_stock


def fast_form(step: Any) -> "FastStep | None":
    _known.credit += 1
    if (latest := _known.latest.get(id(step))) is not None and latest.still_holds(step):
        return latest.form
    if (name := name_of_form(type(step))) is None or (key := _key_of(step)) is None:
        return None
    if key in (forms := _known.forms):
        latest = _Lookup(step, forms, key)
        if _key_of(step) == key:  # or another thread has just edited it
            _known.latest = (_known.latest if len(_known.latest) < _MOST_FORMS else {}) | {id(step): latest}
        return latest.form
    # A check of timm's step seeds `random` for a moment, which the main thread must never find it in.
    if _known.credit < _LOOKUPS_PER_CHECK or threading.current_thread() is not threading.main_thread():
        return None
    if not loading.has_kernels():  # or not yet
        return None
    _known.credit = min(_known.credit, _CHECKS_AT_ONCE * _LOOKUPS_PER_CHECK) - _LOOKUPS_PER_CHECK
    fast = None
    if is_stock(type(step)):
        from epochless._fast.checks import checked_form

        with ignoring_failure():
            fast = checked_form(name, copy.deepcopy(step))
            checked_steps.extend([pickle.dumps(step)] if fast and len(checked_steps) < _CHECKS_AT_ONCE else [])
    _known.forms = (_known.forms if len(_known.forms) < _MOST_FORMS else {}) | {key: fast}
    return fast


def form_with_key(key: Any, make: Callable[[], "FastStep"]) -> "FastStep | None":
    """One for several steps together, which is forgotten as the others are."""
    forms = _known.forms
    return forms.get(key) or (forms.setdefault(key, make()) if len(forms) < _MOST_FORMS else None)


def _key_of(step: Any) -> Any:
    try:
        return type(step), *[_frozen(value) for at, value in vars(step).items() if at not in _MODULE_STATE]
    except TypeError:
        return None


def _state() -> list[Any]:
    hooks = torch.nn.modules.module
    settings = [
        torch.get_default_dtype(),
        torch.overrides.has_torch_function((0,)),  # a mode, such as a default device
        bool(hooks._global_forward_hooks or hooks._global_forward_pre_hooks),
    ]
    modules = [module for name in _MODULES if isinstance(module := sys.modules.get(name), types.ModuleType)]
    return [settings, *(list(vars(owner).values()) for owner in (*modules, *_known.classes))]


def _frozen(value: Any) -> Any:
    cls = type(value)
    if cls in _ATOMS:
        return cls, value
    if cls is tuple or cls is list:
        return cls, *map(_frozen, value)
    if isinstance(value, dict):
        return tuple(map(_frozen, value.items())) if value else ()
    if isinstance(value, enum.Enum | type):
        return id(value)
    if isinstance(value, np.generic) or (cls in (np.ndarray, torch.Tensor) and value.nbytes <= 64):
        return cls, value.dtype, value.shape, getattr(value, "requires_grad", None), *value.reshape(-1).tolist()
    raise TypeError(cls)
