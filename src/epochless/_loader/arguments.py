"""Arguments, as people type them."""

import numbers
from typing import Any

import torch


def as_int(value: Any, name: str, negative: bool = False) -> int:
    """Accepts 1e5 and NumPy's integers too."""
    number = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or number % 1 != 0:
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if number < 0 and not negative:
        raise ValueError(f"{name} must not be negative, but is {value!r}.")
    return int(number)  # type: ignore[call-overload, no-any-return]
