"""The key that signs values on a server, and how it reaches workers.

A fork server keeps the environment that it started with, so its workers may lack the variable. They get
the key the way they get multiprocessing's own `authkey`: in the settings that a process hands to its
children. The two private names that this takes are used only here.
"""

import hashlib
import multiprocessing
import os
from typing import Any

VARIABLE = "EPOCHLESS_SECRET"
MISSING = (
    f"remote= needs the environment variable {VARIABLE}. Values from the server are unpickled, so each is "
    "signed with it and checked first. Make one with\n"
    f"    export {VARIABLE}=$(python -c 'import secrets; print(secrets.token_hex(32))')\n"
    "and give the same value to every machine that shares the cache."
)
_SETTING = "epochless_signing_key"


def signing_key() -> bytes | None:
    """The key from the environment or else, in a worker, from its parent."""
    settings: dict[str, bytes] = inherited_settings()
    if secret := os.environ.get(VARIABLE, "").strip():
        settings[_SETTING] = hashlib.blake2b(os.fsencode(secret), digest_size=32, person=b"epochless-key-1").digest()
    elif multiprocessing.parent_process() is None:
        return None
    return settings.get(_SETTING)


def inherited_settings() -> dict[str, Any]:
    """What this process got from its parent and hands to its children, under any start method."""
    return getattr(multiprocessing.current_process(), "_config", {})


def worker_is_starting() -> bool:
    """True while a new worker imports the user's modules, before it has its parent's settings."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))
