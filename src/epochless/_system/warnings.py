"""The one warning class, and the one place that gives warnings."""

import os
import sys
import warnings
from collections.abc import Callable


class EpochlessWarning(UserWarning):
    """Something costs speed or memory, or was repaired. The data is still right."""


_forward: Callable[[str], None] | None = None
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def forward_warnings(to: Callable[[str], None] | None) -> None:
    """Hand this process's warnings to `to`. A worker uses it so that the trainer's filters apply."""
    global _forward
    _forward = to


def warn(message: str) -> None:
    if _forward is not None:
        _forward(message)
        return
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, EpochlessWarning, stacklevel=level)
