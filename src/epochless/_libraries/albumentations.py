"""Albumentations and AlbumentationsX."""

import random
import types
from typing import Any

import numpy as np

from epochless._code.authors import is_users
from epochless._libraries.library import Arguments, Compose, Ending, Library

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


def _stock_function(step: Any) -> Any:
    """The one that it always applies to an image, unless the user has a hand in that."""
    held, cls = vars(step), type(step)
    method = held.get("_key2func", {}).get("image")
    if type(method) is not types.MethodType or method.__self__ is not step or not _is_fixed(step):
        return None
    function: Any = method.__func__
    return (
        None
        if held.get("replay_mode") or held.get("deterministic") or is_users(cls) or is_users(function)
        else function
    )


class _Compose(Compose):
    def can_be_split(self, pipeline: Any) -> bool:
        """Nor if it has compiled its steps into another attribute, which a shorter twin would still run."""
        is_compiled = any("compiled" in name or "children" in name for name in vars(pipeline))
        return not (is_compiled or any(getattr(pipeline, name, None) for name in ("processors", "save_applied_params")))

    def takes(self, pipeline: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Not what it would refuse before its first step, and might accept after it."""
        if args or not all(isinstance(value, np.ndarray) for value in kwargs.values()):
            return False
        roles = {getattr(pipeline, "_additional_targets", {}).get(name, name) for name in kwargs}
        is_of_one_size = roles <= {"image", "mask"} and len({value.shape[:2] for value in kwargs.values()}) == 1
        return len(kwargs) == 1 or is_of_one_size or not getattr(pipeline, "is_check_shapes", True)

    def step(self, pipeline: Any, at: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return args, pipeline.transforms[at](**kwargs)

    def resume(self, pipeline: Any, at: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.with_steps(pipeline, pipeline.transforms[at:], kwargs)

    def ending(self, pipeline: Any) -> Ending | None:
        """`Normalize` with fixed settings, and `ToTensorV2`."""
        steps = vars(pipeline).get("transforms") if type(pipeline).__name__ == "Compose" else None
        if type(steps) is not list or [type(step).__name__ for step in steps[-2:]] != ["Normalize", "ToTensorV2"]:
            return None
        normalize, to_tensor = steps[-2:]
        functions, settings = tuple(map(_stock_function, steps[-2:])), vars(normalize)
        numbers = settings.get("mean_np"), settings.get("denominator")
        if None in functions or settings.get("normalization") != "standard" or not self.can_be_split(pipeline):
            return None
        if not all(isinstance(each, np.ndarray | np.generic) for each in numbers):
            return None
        key = functions, *((each.dtype, each.shape, each.tobytes()) for each in map(np.asarray, numbers))
        return Ending(len(steps) - 2, key, lambda data: to_tensor(**normalize(**data)))

    def with_steps(self, pipeline: Any, steps: list[Any], kwargs: dict[str, Any]) -> Any:
        """Through a twin. `copy.copy` would seed it anew, and a call may replace its generators."""
        shorter, before = object.__new__(type(pipeline)), vars(pipeline) | {"transforms": steps}
        vars(shorter).update(before)
        try:
            return shorter(**kwargs)
        finally:
            vars(pipeline).update({name: item for name, item in vars(shorter).items() if item is not before.get(name)})


def _seed(transform: Any, seed: int) -> None:
    """`set_random_seed` would edit the transform, and AlbumentationsX's would add a worker's own seed."""
    transform.set_random_state(np.random.default_rng(seed), random.Random(seed))


# What AlbumentationsX keeps its generators in.
_OF_CHANCE = (
    *("_configured_random_generator", "_configured_py_random", "_concurrent_random_generator", "_concurrent_py_random"),
    *("_rng_context", "_rng_initialized", "_rng_epoch", "_rng_process_id", "_rng_source_thread_id", "_seed_lock"),
    *("_manual_random_state", "_invocation_index", "_thread_rng_streams"),
)

LIBRARIES = [
    Library(
        "albumentations",
        inner_state={"BasicTransform": {"params", "applied_config"}, "InvocationRngOwner": _OF_CHANCE},
        is_fixed_class=lambda cls: cls.__name__ in _FIXED,
        is_fixed_step=_is_fixed,
        draws=lambda cls: cls.__name__ != "Compose",
        compose=_Compose(),
        seeds=_seed,
    )
]
