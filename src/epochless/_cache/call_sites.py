"""What is known of a running function: who wrote it, and which of its calls may be given a path."""

import ast
import builtins
import enum
import functools
import inspect
import linecache
import os
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from epochless._cache.expressions import Expression
from epochless._code.authors import is_users_module, package_of
from epochless._code.syntax import is_a_read, last_name
from epochless._system.signals import ignoring_failure

# Readers that are known to open their files in C. They give None, or nothing, for a missing one.
C_READERS = frozenset(("imread", "imreadmulti", "VideoCapture"))
C_PROBES = frozenset(("stat", "lstat", "access"))

# Functions of the standard library that ask about a path, or that give work to a thread.
PROBES = frozenset(("exists", "lexists", "isfile", "isdir", "is_file", "is_dir"))
MEASURES = frozenset(("getsize", "getmtime", "stat"))
HANDS_OVER = frozenset(("submit", "_map_async", "apply_async", "imap", "imap_unordered", "start"))

_MOST_ITEMS = 4096
_MOST_FUNCTIONS = 2**14


class Author(enum.Enum):
    """Whose code a frame runs."""

    USER = enum.auto()
    LIBRARY = enum.auto()
    PYTHON = enum.auto()
    IMPORT = enum.auto()
    EPOCHLESS = enum.auto()


@dataclass(frozen=True, eq=False)
class Site:
    """A call. In `map(reader, paths)` and its like, the reader counts as the callee."""

    name: str
    callee: Expression
    arguments: list[Expression]


@dataclass
class Function:
    """What is known of one code object."""

    code: types.CodeType  # which keeps its address taken
    author: Author
    sites: dict[int, list[Site]] = field(default_factory=dict)  # by line
    guarded: frozenset[int] = frozenset()  # the lines on which a missing file is handled
    unplaced: str | None = None  # a reader in C that it names, at a place that its source does not tell
    shares_variables: bool = False  # with a nested or an enclosing function
    is_a_gate: bool = False  # a path or a thread's work may leave the user's code through its arguments

    @functools.cached_property
    def arguments(self) -> tuple[list[str], str, str]:
        """Their names, and those of `*args` and `**kwargs`."""
        names, more, named = inspect.getargs(self.code)
        return names, more or "", named or ""


_functions: dict[int, Function] = {}
_address = object.__hash__  # as unique as `id`, which would call the audit hook each time


def function_of(frame: types.FrameType) -> Function:
    code = frame.f_code
    if (known := _functions.get(_address(code))) is not None:
        return known
    if len(_functions) > _MOST_FUNCTIONS:
        _functions.clear()
    found = _functions[_address(code)] = Function(code, author_of(frame))
    found.shares_variables = found.author is not Author.PYTHON and bool(code.co_cellvars or code.co_freevars)
    is_known = found.author is Author.PYTHON and code.co_name in PROBES | MEASURES | HANDS_OVER
    found.is_a_gate = is_known or (found.author is Author.LIBRARY and _takes_more_than_self(code))
    readers = C_READERS.intersection(code.co_names)
    takes_a_reader = code.co_name == "__getitem__" and any(map(is_a_read, code.co_names))  # as in `self.loader(path)`
    if found.author is Author.USER or (found.author is Author.LIBRARY and (readers or takes_a_reader)):
        sites, found.guarded = _parsed(code.co_filename, "".join(linecache.getlines(code.co_filename)))
        found.sites = {line: sites[line] for _, _, line in code.co_lines() if line is not None and line in sites}
        is_placed = any(site.name in readers for some in found.sites.values() for site in some)
        found.unplaced = None if is_placed else min(readers, default=None)
        left = {line: [site for site in some if not _has_a_frame(site, frame)] for line, some in found.sites.items()}
        found.sites = {line: some for line, some in left.items() if some}
    return found


def is_in_python(callee: Any) -> bool:
    """Whether calling it starts a frame, in which its arguments can be seen."""
    cls = type(callee)
    start = callee.__init__ if issubclass(cls, type) else callee.__func__ if cls is types.MethodType else callee
    return type(start) is types.FunctionType or type(cls.__call__) is types.FunctionType


def _has_a_frame(site: Site, frame: types.FrameType) -> bool:
    """Whether it calls a global function in Python. Lines are traced only where another site is left."""
    code, names = frame.f_code, site.callee.names
    is_global = bool(names) and names[0] not in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    if not is_global:
        return False
    value = frame.f_globals.get(names[0])
    for name in names[1:]:
        value = vars(value).get(name) if type(value) is types.ModuleType else None
    return is_in_python(value)


def _takes_more_than_self(code: types.CodeType) -> bool:
    names, more, named = inspect.getargs(code)
    return bool(more or named or set(names) - {"self"})


def author_of(frame: types.FrameType) -> Author:
    return _author(str(frame.f_globals.get("__name__")))


def author_behind(frame: types.FrameType) -> Author:
    """Whose code has caused what the standard library is doing in this frame."""
    authors = [author_of(each) for each in _load_behind(frame)]
    if Author.IMPORT in authors:
        return Author.IMPORT
    return next((each for each in authors if each is not Author.PYTHON), Author.EPOCHLESS)


def is_globbing(frame: types.FrameType) -> bool:
    for each in _load_behind(frame):
        if author_of(each) is not Author.PYTHON:
            break
        if each.f_globals.get("__name__") == "glob" or each.f_code.co_name in ("glob", "rglob"):
            return True
    return False


def goes_on_without_a_file(ours: types.FrameType) -> bool:
    """Whether the user's code behind this frame of ours is ready for the file that it reads to be missing."""
    frame: types.FrameType | None = ours
    while frame is not None and author_of(frame) is Author.EPOCHLESS:
        frame = frame.f_back
    return any(each.f_lineno in function_of(each).guarded for each in _load_behind(frame))


@functools.lru_cache(4096)
def may_read(name: str) -> bool:
    """Whether a function of this name may be given the path of a file to read."""
    return is_a_read(name) or name.endswith(("File", "Capture", "FileName", "FileNames", "from_file", "fromfile"))


def _load_behind(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame is not None and author_of(frame) is not Author.EPOCHLESS:
        yield frame
        frame = frame.f_back


@functools.lru_cache(4096)
def _author(module: str) -> Author:
    package = module.partition(".")[0]
    if package in ("importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport"):
        return Author.IMPORT
    if package == "epochless":
        return Author.EPOCHLESS
    if is_users_module(module):
        return Author.USER
    return Author.PYTHON if package in sys.stdlib_module_names else Author.LIBRARY


@functools.lru_cache(64)
def _parsed(name: str, source: str) -> tuple[dict[int, list[Site]], frozenset[int]]:
    """The sites of a file or a notebook's cell by line, and the lines on which it handles a missing file."""
    sites: dict[int, list[Site]] = {}
    guarded: set[int] = set()
    with ignoring_failure():
        for node in ast.walk(ast.parse(source, name)):
            for site in _sites_of(node) if isinstance(node, ast.Call) else ():
                for line in _lines(node):
                    sites.setdefault(line, []).append(site)
            guarded.update(line for part in _guarded_by(node) for line in _lines(part))
    return sites, frozenset(guarded)


def _sites_of(call: ast.Call) -> Iterator[Site]:
    arguments = [ast.List([each], ast.Load()) if isinstance(each, ast.Starred) else each for each in call.args]
    arguments += [keyword.value for keyword in call.keywords]
    callee, name = call.func, last_name(call.func)
    may_be_an_alias = (
        isinstance(callee, ast.Subscript)
        or (isinstance(callee, ast.Name) and not hasattr(builtins, name))
        or (isinstance(callee, ast.Attribute) and last_name(callee.value) == "self")
    )
    if arguments and (may_be_an_alias or name in C_PROBES or (may_read(name) and isinstance(callee, ast.Attribute))):
        yield Site(name, Expression(callee), list(map(Expression, arguments)))
    for at, argument in enumerate(arguments[:-1]):
        if last_name(argument) in C_READERS or (at == 0 and name.endswith(("map", "submit"))):
            yield Site(last_name(argument), Expression(argument), list(map(Expression, arguments[at + 1 :])))


def _guarded_by(node: ast.AST) -> list[ast.AST]:
    if isinstance(node, ast.Try):
        return [*node.body] if any(not isinstance(each.body[-1], ast.Raise) for each in node.handlers) else []
    if isinstance(node, ast.With):
        is_quiet = any(last_name(getattr(item.context_expr, "func", item)) == "suppress" for item in node.items)
        return [node] if is_quiet else []
    if isinstance(node, ast.FunctionDef):
        inside = list(ast.walk(node))
        compared = {ast.unparse(each.left) for each in inside if isinstance(each, ast.Compare)}
        return [
            each
            for each in inside
            if isinstance(each, ast.Assign)
            and last_name(getattr(each.value, "func", each)) in C_READERS
            and ast.unparse(each.targets[0]) in compared
        ]
    return []


def _lines(node: Any) -> range:
    return range(node.lineno, node.end_lineno + 1)


def paths_in(value: Any) -> list[Any]:
    """The value, or its items, as far as they may be paths."""
    if isinstance(value, str | os.PathLike):
        return [value]
    is_of_text = package_of(type(value)) in ("numpy", "pandas") and getattr(value, "ndim", 0) == 1
    if (type(value) in (list, tuple) or (is_of_text and value.dtype.kind in "OU")) and len(value) <= _MOST_ITEMS:
        return [item for item in value if isinstance(item, str | os.PathLike)]
    return []
