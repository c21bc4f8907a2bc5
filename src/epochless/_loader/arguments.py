"""Arguments, as people type them."""

import contextlib
import math
import numbers
from typing import Any

import torch


def as_count_or_share(value: Any, name: str) -> int | float:
    """An int is a count. A float up to 1.0, or text such as "1%", is a share."""
    number = value
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            text = value.strip()
            number = float(text[:-1]) / 100 if text.endswith("%") else int(text) if text.isdigit() else float(text)
    if number == math.inf:
        return 1.0
    if isinstance(number, numbers.Real) and not isinstance(number, bool) and not number < 0:
        if not isinstance(number, numbers.Integral) and 0 < float(number) <= 1:
            return float(number)
        if number % 1 == 0 and "%" not in (str(value) if number else ""):
            return int(number)  # type: ignore[call-overload, no-any-return]
    raise ValueError(f'{name} must be a count such as 10, or a share such as 0.01 or "1%", not {value!r}.')


def as_int(value: Any, name: str, negative: bool = False) -> int:
    """Accepts 1e5 and NumPy's integers too."""
    number = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or number % 1 != 0:
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if number < 0 and not negative:
        raise ValueError(f"{name} must not be negative, but is {value!r}.")
    return int(number)  # type: ignore[call-overload, no-any-return]
