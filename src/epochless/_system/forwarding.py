"""Keeping our pickling and copying hooks from a wrapper that forwards its attributes.

`pickle` and `copy` look some hooks up on the instance. A wrapper that lacks one would be handed ours, and would be
stored with our state in place of its own. Before Python 3.11, every plain class lacks `__getstate__`.
"""

import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

_F = TypeVar("_F", bound=Callable[..., Any])


def not_forwarded(method: _F) -> _F:
    return cast(_F, _NotForwarded(method))


class _NotForwarded:
    """A method that is missing for a function which was given its name, as `__getattr__(self, name)` is."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        if instance is None:
            return self._method
        caller, name = sys._getframe().f_back, self._method.__name__
        if caller is not None and caller.f_code.co_argcount == 2:
            given = caller.f_locals.get(caller.f_code.co_varnames[1])
            if type(given) is str and given == name:
                raise AttributeError(name)
        return types.MethodType(self._method, instance)
