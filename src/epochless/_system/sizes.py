"""Sizes as people type them, and as people read them."""

import math
import numbers
import re
from collections.abc import Callable

Size = int | float | str

_TEXT = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*(?:(%)|([kmgtp])(i?)b?|b|bytes?)?")


def parse_size(value: Size, option: str, whole: Callable[[], int]) -> int:
    """The bytes that `value` means. A percentage is a share of `whole()`; GB is 10**9 and GiB 2**30."""
    size = math.nan
    if isinstance(value, str):
        if match := _TEXT.fullmatch(value.strip().lower().replace("_", "")):
            number, percent, prefix, binary = match.groups()
            size = float(number)
            if percent:
                size = size / 100 * whole() if size <= 100 else math.nan
            elif prefix:
                size *= (1024 if binary else 1000) ** ("kmgtp".index(prefix) + 1)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = float(value)
    # 0.5 is far more likely a share than half a byte, but guessing would be worse than asking.
    if not (size == 0 or 1 <= size < 2**63):
        raise ValueError(
            f"{option}={value!r} is not a size. Give a number of bytes such as 8_000_000_000, "
            'or text such as "8GB", "8 GiB", "8g", "1.5gb" or "25%" (at most 100%).'
        )
    return round(size)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
