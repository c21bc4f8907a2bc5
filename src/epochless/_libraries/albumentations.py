"""Albumentations and AlbumentationsX."""

from typing import Any

import numpy as np

from epochless._libraries.library import Arguments, Compose, Library

_FIXED = (
    "Resize",
    "LongestMaxSize",
    "SmallestMaxSize",
    "CenterCrop",
    "PadIfNeeded",
    "Normalize",
    "ToFloat",
    "ToTensorV2",
)


def _is_fixed(step: Any) -> bool:
    chooses = isinstance(getattr(step, "max_size", None), list | tuple) or getattr(step, "position", "") == "random"
    return hasattr(step, "should_apply") and step.p >= 1 and not chooses  # older versions draw whatever p is


class _Compose(Compose):
    def can_be_split(self, pipeline: Any) -> bool:
        return not any(getattr(pipeline, name, None) for name in ("processors", "save_applied_params"))

    def takes(self, pipeline: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return not args and all(isinstance(value, np.ndarray) for value in kwargs.values())

    def step(self, pipeline: Any, at: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return args, pipeline.transforms[at](**kwargs)

    def resume(self, pipeline: Any, at: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Through a shorter twin. `copy.copy` would seed it anew, and a call may replace its generators."""
        shorter, before = object.__new__(type(pipeline)), vars(pipeline) | {"transforms": pipeline.transforms[at:]}
        vars(shorter).update(before)
        try:
            return shorter(**kwargs)
        finally:
            vars(pipeline).update({name: item for name, item in vars(shorter).items() if item is not before.get(name)})


LIBRARIES = [
    Library(
        "albumentations",
        inner_state={"BasicTransform": {"params", "applied_config"}},
        is_fixed_class=lambda cls: cls.__name__ in _FIXED,
        is_fixed_step=_is_fixed,
        draws=lambda cls: cls.__name__ != "Compose",
        compose=_Compose(),
    )
]
