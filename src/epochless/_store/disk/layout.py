"""The layout of a `directory=`: who may use it, and how a source's files come and go.

    <directory>/epochless-v1/<identity in hex>/{index.sqlite, values, label}

The format version is part of a name, where no damage to a file can change it. A source's folder appears
and disappears by one rename, so nobody sees half of one. docs/storage-format.md is the specification.
"""

import contextlib
import os
import re
import secrets
import shlex
import stat
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from epochless._store.disk import index, write_markers

FORMAT = 1
INDEX, VALUES, LABEL = "index.sqlite", "values", "label"
_FILES = (VALUES, INDEX, INDEX + "-journal", LABEL)
_ROOT = re.compile(r"epochless-v([0-9]+)")
_SOURCE = re.compile(r"([0-9a-f]{32})(?:\.[0-9a-f]{16}\.(new|old))?")
_LONGEST_LABEL = 8192

Directory = str | os.PathLike[str]


@dataclass(frozen=True)
class StoredSource:
    """What a folder holds of one source. `entries` is 0 when its index cannot be read."""

    identity: bytes
    label: str
    entries: int
    bytes: int
    origin: str = ""  # the program that made it
    used: float = 0.0  # when a run last read or wrote it, in seconds since 1970
    settings: tuple[str, ...] = ()  # each as `name=value`


def resolve(directory: Directory) -> str:
    """The absolute path that the user means, which a later `chdir` or a changed link does not move."""
    path = os.fspath(directory) if isinstance(directory, str | os.PathLike) else None
    if not isinstance(path, str):
        raise TypeError(f"directory= takes text or a Path, not {type(directory).__name__}.")
    if not path or "\0" in path:
        raise ValueError(f'directory={path!r} is not a path. Give a folder such as "~/.cache/my-project".')
    if re.match(r"\w+://", path):
        raise ValueError("directory= takes a folder on this machine, not a URL. Give a server's address as remote=.")
    return os.path.realpath(os.path.expanduser(path))


def root_of(directory: str) -> str:
    return os.path.join(directory, f"epochless-v{FORMAT}")


def source_path(directory: str, identity: bytes) -> str:
    return os.path.join(root_of(directory), identity.hex())


def check(directory: str) -> None:
    """Refuse a folder that others can write to or that has a newer format. A missing one is fine."""
    for path in (directory, root_of(directory)):
        try:
            status = os.stat(path)
        except (FileNotFoundError, PermissionError):
            break  # Trouble with access costs misses and a warning at first use.
        except NotADirectoryError:
            status = None
        if status is None or not stat.S_ISDIR(status.st_mode):
            raise NotADirectoryError(f"{path} is a file or lies below one. Give directory= a folder.")
        check_private(path, status)
    with contextlib.suppress(FileNotFoundError, PermissionError):
        for name in os.listdir(directory):
            if (match := _ROOT.fullmatch(name)) and int(match[1]) > FORMAT:
                raise ValueError(
                    f"{directory} holds a cache of format {match[1]}, and this epochless knows format {FORMAT}. "
                    "Upgrade epochless or choose another folder. Nothing in it was changed."
                )


def check_private(path: str, status: os.stat_result) -> None:
    if status.st_uid not in (os.geteuid(), 0):
        cause, remedy = f"belongs to another user (uid {status.st_uid})", "Choose a folder of your own."
    elif status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        cause = f"can be written by other users (mode {stat.S_IMODE(status.st_mode):o})"
        remedy = f"Run `chmod go-w {shlex.quote(path)}`, or choose a new folder, which epochless makes private."
    else:
        return
    raise PermissionError(
        f"{path} {cause}. Cached values are unpickled, so whoever can write there can run code as you. {remedy}"
    )


def file_system(directory: str) -> tuple[int, int]:
    """The size and the free bytes of the file system that holds `directory`, or will hold it."""
    while not os.path.exists(directory):
        directory = os.path.dirname(directory)
    status = os.statvfs(directory)
    return status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize


def used_bytes(directory: str) -> int:
    return sum(_size(path) for path, _ in _sources(directory))


def create_source(directory: str, identity: bytes, label: str) -> None:
    """Make a source's folder, unless someone else is faster."""
    check(directory)
    _make_private(root_of(directory))
    check(directory)  # Someone else may have made it in between.
    path = source_path(directory, identity)
    draft = f"{path}.{secrets.token_hex(8)}.new"
    os.mkdir(draft, 0o700)
    try:
        for name in (VALUES, INDEX, LABEL):
            with open(os.open(os.path.join(draft, name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                if name == LABEL:
                    file.write(f"{label}\n{_program()}".encode(errors="replace")[:_LONGEST_LABEL])
        index.create(os.path.join(draft, INDEX))
        os.rename(draft, path)
    except Exception:
        # Losing the race is fine, and so is losing the draft to `clear_folder`.
        if os.path.isdir(draft) and not os.path.exists(os.path.join(path, INDEX)):
            raise
    finally:
        _delete(draft)


def mark_used(path: str) -> None:
    """The label's time of modification says when a source was last used."""
    with contextlib.suppress(OSError):  # the folder may be read-only
        os.utime(os.path.join(path, LABEL))


def note_settings(directory: str, identity: bytes, settings: list[str]) -> None:
    """Add them to the label of a source that has been stored, unless it has some."""
    with contextlib.suppress(OSError), open(os.path.join(source_path(directory, identity), LABEL), "r+b") as file:
        lines = file.read(_LONGEST_LABEL).split(b"\n")
        if len(lines) <= 2:
            text = "\n".join([""] * (3 - len(lines)) + settings)
            file.write(text.encode(errors="replace")[: _LONGEST_LABEL - file.tell()])


def _program() -> str:
    """The script, or else the folder of a notebook or a shell."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    with contextlib.suppress(OSError):
        return os.path.abspath(script) if script and "/site-packages/" not in script else os.getcwd()
    return ""


def remove_source(directory: str, identity: bytes) -> None:
    """Take a source's entries away from all processes at once, and for good."""
    path = source_path(directory, identity)
    if os.path.lexists(path):
        with contextlib.suppress(FileNotFoundError):
            _retire(directory, path, identity.hex())
    for leftover, match in _sources(directory):
        if match[2] == "old":
            with contextlib.suppress(OSError):
                _delete(leftover)


def list_folder(directory: Directory) -> list[StoredSource]:
    """The sources in a folder, largest first. Raises for a folder that is missing or that `directory=` refuses."""
    directory = resolve(directory)
    check(directory)
    os.listdir(directory)  # A mistyped or unreadable folder should not look like an empty one.
    found = []
    for path, match in _sources(directory):
        if match[2] is None:
            label, entries, used = "", 0, 0.0
            with contextlib.suppress(OSError), open(os.path.join(path, LABEL), "rb") as file:
                label, used = file.read(_LONGEST_LABEL).decode(errors="replace"), os.fstat(file.fileno()).st_mtime
            with contextlib.suppress(OSError, index.Damaged):
                entries = index.Index(os.path.join(path, INDEX)).count()
            label, origin, *settings = (label + "\n").split("\n")
            identity, lines = bytes.fromhex(match[1]), tuple(filter(None, settings))
            found.append(StoredSource(identity, label, entries, _size(path), origin, used, lines))
    return sorted(found, key=lambda source: (-source.bytes, source.identity))


def clear_folder(directory: Directory, chosen: Callable[[StoredSource], bool] | None = None) -> list[StoredSource]:
    """Remove what epochless wrote in a folder, or the chosen sources, and return that. Running jobs see misses."""
    directory = resolve(directory)
    removed = list(filter(chosen, list_folder(directory)))
    names = {source.identity.hex() for source in removed}
    for path, match in _sources(directory):
        if chosen is not None and match[1] not in names:
            continue
        with contextlib.suppress(FileNotFoundError):
            # A folder that also holds someone's own files keeps its name, and them.
            if all(map(_is_ours, os.listdir(path))):
                _delete(_retire(directory, path, match[1]))
            else:
                _delete(path)
    with contextlib.suppress(OSError):
        os.rmdir(root_of(directory))
    return removed


def _retire(directory: str, path: str, stem: str) -> str:
    retired = os.path.join(root_of(directory), f"{stem}.{secrets.token_hex(8)}.old")
    os.rename(path, retired)
    descriptor = os.open(root_of(directory), os.O_RDONLY)
    with contextlib.suppress(OSError):  # Some file systems cannot sync a folder.
        os.fsync(descriptor)
    os.close(descriptor)
    return retired


def _make_private(path: str) -> None:
    # `os.makedirs` would leave the mode of the parents to the umask, and `check` might then refuse them.
    if not os.path.isdir(path):
        _make_private(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)


def _sources(directory: str) -> Iterator[tuple[str, re.Match[str]]]:
    try:
        entries = list(os.scandir(root_of(directory)))
    except FileNotFoundError:
        return
    for entry in entries:
        if (match := _SOURCE.fullmatch(entry.name)) and entry.is_dir(follow_symlinks=False):
            yield entry.path, match


def _size(path: str) -> int:
    size = 0
    for name in (VALUES, INDEX):
        with contextlib.suppress(OSError):
            size += os.stat(os.path.join(path, name)).st_size
    return size


def _is_ours(name: str) -> bool:
    return name in _FILES or write_markers.NAME.fullmatch(name) is not None


def _delete(path: str) -> None:
    """Remove our files by name, and the folder if that empties it."""
    if os.path.islink(path):
        os.unlink(path)
        return
    with contextlib.suppress(FileNotFoundError):
        for name in filter(_is_ours, [*_FILES, *os.listdir(path)]):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(path, name))
    with contextlib.suppress(OSError):
        os.rmdir(path)
