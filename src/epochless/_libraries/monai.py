"""MONAI."""

from typing import Any

from epochless._libraries.library import Arguments, Compose, Library

_RUN_ANY_CODE = {"RandomizableTrait", "Lambda", "Lambdad", "TorchVision", "TorchVisiond"}


def _is_fixed(cls: type) -> bool:
    bases = {base.__name__ for base in cls.__mro__}
    return "Transform" in bases and not bases & _RUN_ANY_CODE


class _Compose(Compose):
    def can_be_split(self, pipeline: Any) -> bool:
        return pipeline.lazy is False and not (pipeline.overrides or pipeline.unpack_items)

    def takes(self, pipeline: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return len(args) == 1 and not kwargs

    def step(self, pipeline: Any, at: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return (pipeline(*args, start=at, end=at + 1),), kwargs

    def resume(self, pipeline: Any, at: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _forget_other_steps(args[0], _addresses(pipeline.transforms[:at]))
        return pipeline(*args, start=at) if at < len(pipeline.transforms) else args[0]


def _addresses(steps: Any) -> set[int]:
    inner = [item for step in steps for item in vars(step).values() if hasattr(item, "push_transform")]
    return {*map(id, steps), *(_addresses(inner) if inner else ())}


def _forget_other_steps(value: Any, known: set[int]) -> None:
    """A tensor notes the address of each step, and inverting refuses another's. With "none" it goes by the class."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _forget_other_steps(item, known)
        if isinstance(value, dict) and "class" in value and value.get("id", "none") not in (*known, "none"):
            value["id"] = "none"
    elif hasattr(type(value), "applied_operations"):
        _forget_other_steps(value.applied_operations, known)


LIBRARIES = [
    Library(
        "monai",
        inner_state={"TraceableTransform": {"_tracing"}, "ImageReader": {"filenames"}},
        is_fixed_class=_is_fixed,
        draws=lambda cls: True if cls.__name__ == "RandomizableTrait" else None,
        compose=_Compose(),
    )
]
