"""Telling an exception that a signal handler raised, such as a time limit's, from a failure of the work in hand."""

import _signal  # type: ignore[import-not-found]
import contextlib
from collections.abc import Iterator
from typing import Any

_SIGNALS = tuple(_signal.valid_signals())


def is_interruption(error: BaseException) -> bool:
    if not isinstance(error, Exception):
        return True
    trace = error.__traceback__
    if trace is None or trace.tb_next is None:  # a handler adds a frame of its own
        return False
    handlers = map(_signal.getsignal, _SIGNALS)  # `signal` would spend 100 µs on making enums of them
    codes = {_code_of(handler) for handler in handlers if callable(handler)}
    while trace is not None and trace.tb_frame.f_code not in codes:
        trace = trace.tb_next
    return trace is not None


def pass_on_interruption(error: BaseException) -> None:
    """The first line of an `except Exception` that does not raise again."""
    if is_interruption(error):
        raise error


@contextlib.contextmanager
def ignoring_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        pass_on_interruption(error)


def _code_of(handler: Any) -> Any:
    handler = getattr(handler, "func", handler)
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
