"""Importing the kernels, which compiles them the first time on a machine. After any failure, the user's steps run."""

import functools
import importlib.util

from epochless._system.signals import pass_on_interruption
from epochless._system.warnings import warn

_is_importing = _was_forked_meanwhile = False


@functools.cache
def has_kernels() -> bool:
    global _is_importing
    if _was_forked_meanwhile:
        return False
    try:
        _is_importing = True
        if importlib.util.find_spec("numba") is None or importlib.import_module("numba").config.DISABLE_JIT:
            return False
        importlib.import_module("epochless._fast.kernels")
    except Exception as error:  # Numba does not fit this NumPy, or Ctrl-C has left it half imported
        pass_on_interruption(error)
        warn(
            f"Numba could not be loaded ({type(error).__name__}: {error}), so your transforms run as they are, with "
            "the same results. If its import was interrupted, restart Python. Otherwise: pip install --upgrade numba"
        )
        return False
    finally:
        _is_importing = False
    return True


def after_fork() -> None:
    """The thread that was importing is not here to release the import's lock."""
    global _was_forked_meanwhile
    _was_forked_meanwhile |= _is_importing
