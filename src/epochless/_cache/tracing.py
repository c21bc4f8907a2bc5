"""Following a load call by call, for the paths that Python reports to no audit hook.

    a library's function in Python      its arguments are in its frame
    a reader in C, such as cv2.imread   its arguments are worked out again (`expressions`)
    os.path.exists and its like         either of those
    work handed to a thread             is wrapped, so that the thread records for this load

Only the loading thread is traced, and only during a miss. Under a debugger the profiler's hook is used instead.

Before Python 3.13, a hook's return writes `f_locals` back to the frame, which would undo what another thread has
assigned to a `nonlocal` variable meanwhile. So each hook reads `f_locals` afresh after its last call, where no other
thread can cut in.
"""

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from multiprocessing.pool import ThreadPool
from typing import Any

from epochless._cache import call_sites
from epochless._cache.call_sites import (
    C_PROBES,
    C_READERS,
    HANDS_OVER,
    MEASURES,
    PROBES,
    Author,
    Function,
    Site,
    author_of,
    function_of,
    is_in_python,
    may_read,
    paths_in,
)
from epochless._cache.expressions import Results
from epochless._files import recording as files
from epochless._files.recording import Recording
from epochless._system.signals import ignoring_failure, pass_on_interruption
from epochless._watch import kinds

_MOST_RESULTS = 64
_WRITERS = "save", "write", "dump", "export", "log", "to_"
_NO_READERS = frozenset(("builtins", "io", "_io", "_pickle", "posix"))  # modules in C whose reads the audit hook sees

# Loading code that has one of these names is traced for good. Any other, for as long as that finds something.
WORTH_TRACING = frozenset(
    """ThreadPool ThreadPoolExecutor Thread Parallel submit to_thread run_in_executor av cv2 decord gdal h5py librosa
    pq rasterio sf sitk soundfile torchaudio decode_image read_file read_image read_parquet read_video load_file
    safe_open""".split()  # noqa: SIM905
).union(C_READERS, C_PROBES, PROBES, MEASURES)


class _Waiting(threading.local):
    """The frames with a path that depends on their own calls, and what those have returned so far."""

    def __init__(self) -> None:
        self.frames: dict[types.FrameType, Results] = {}


_waiting = _Waiting()


@contextlib.contextmanager
def following(load: Recording) -> Iterator[None]:
    hooks = [(sys.gettrace, sys.settrace, _trace), (sys.getprofile, sys.setprofile, _profile)]
    # The debuggers of PyCharm and VS Code replace `sys.settrace`, and complain if it is called.
    free = [(get, put, hook) for get, put, hook in hooks if get() is None and type(put) is types.BuiltinFunctionType]
    if sys.gettrace() is _trace or sys.getprofile() is _profile:  # a load inside another
        yield
    elif not free:
        load.is_unfollowed = True
        yield
    else:
        get, put, hook = free[0]
        try:
            install(put, hook)
            yield
        finally:
            if get() is hook:
                install(put, None)
            else:  # as by a `breakpoint()`
                load.is_unfollowed = True
            _waiting.frames.clear()


def install(put: Callable[[Any], None], hook: Any) -> None:
    """Python 3.11 refuses, once, while another thread is in the audit hook of the same call."""
    while True:
        try:
            return put(hook)
        except RuntimeError as error:
            if "is being installed" not in str(error):
                raise


def _trace(frame: types.FrameType, event: str, result: Any) -> Any:
    """This runs for every call, so it does little for most."""
    function = function_of(frame)
    if function.is_a_gate:
        _entered(frame, function)
    has_lines = bool(function.sites or function.unplaced)
    is_awaited = frame.f_back in _waiting.frames
    local = None
    if has_lines or is_awaited:
        frame.f_trace_lines, local = has_lines, functools.partial(_trace_lines, function)
    if function.shares_variables:
        frame.f_locals  # noqa: B018
    return local


def _trace_lines(function: Function, frame: types.FrameType, event: str, result: Any) -> Any:
    # A comprehension's line is reported before its variable is set, so each value is seen one turn later.
    if event == "line" or (event == "return" and function.code.co_name[0] == "<"):
        _at_a_line(frame, function)
    if event == "return":
        _returned(frame, result)
    if function.shares_variables:
        frame.f_locals  # noqa: B018
    return None


def _profile(frame: types.FrameType, event: str, result: Any) -> None:
    """There are no events for lines here, so each call stands for its line."""
    function, caller = function_of(frame), frame.f_back
    if event == "c_call":
        _at_a_line(frame, function)
        _after_silent_calls(frame, function, frame.f_lineno)
    elif event == "call" and caller is not None:
        _at_a_line(caller, calling := function_of(caller))
        _after_silent_calls(caller, calling, caller.f_lineno)
        if function.is_a_gate:
            _entered(frame, function)
    elif event == "return":
        _after_silent_calls(frame, function, sys.maxsize)
        _returned(frame, result)
    if function.shares_variables:
        frame.f_locals  # noqa: B018


def _after_silent_calls(frame: types.FrameType, function: Function, line: int) -> None:
    """A profiler is not told of calls of a partial or a class, or of those that `map` makes. So any site in front of
    this line may have run."""
    for site in {site for at, some in function.sites.items() if at < line for site in some}:
        _at_a_site(frame, site, may_wait=False)


def _returned(frame: types.FrameType, result: Any) -> None:
    _waiting.frames.pop(frame, None)
    if (caller := frame.f_back) is not None and (results := _waiting.frames.get(caller)) is not None:
        results.append((frame.f_code, result))
        del results[:-_MOST_RESULTS]
        _note(result)
        _at_a_line(caller, function_of(caller))


def _entered(frame: types.FrameType, function: Function) -> None:
    name, caller = function.code.co_name, frame.f_back
    if function.author is Author.LIBRARY:
        if may_read(name) or (caller is not None and author_of(caller) is Author.USER and not _writes(name)):
            _note_arguments(frame, function)
    elif (load := files.current()) is not None:
        with ignoring_failure():
            if name in HANDS_OVER:
                _hand_over(frame, load)
            elif call_sites.author_behind(frame) is Author.USER and not (name == "stat" and _is_inner(caller)):
                _probe(frame.f_locals[function.code.co_varnames[0]], name in MEASURES)


def _writes(name: str) -> bool:
    return name.startswith(_WRITERS) or name.endswith(_WRITERS)


def _is_inner(caller: types.FrameType | None) -> bool:
    """`Path.exists` calls `stat`, and tells its caller less."""
    return caller is not None and author_of(caller) is Author.PYTHON


def _note_arguments(frame: types.FrameType, function: Function) -> None:
    try:  # which is much faster than `ignoring_failure`
        variables, (names, more, named) = frame.f_locals, function.arguments
        values = [*map(variables.get, names), *variables.get(more, ()), *variables.get(named, {}).values()]
        paths = [each for each in values if isinstance(each, str) or hasattr(type(each), "__fspath__")]
        if paths and call_sites.author_behind(frame) is not Author.IMPORT:
            files.note_paths(paths, is_traced=True)
    except Exception as error:
        pass_on_interruption(error)


def _at_a_line(frame: types.FrameType, function: Function) -> None:
    sites = function.sites.get(frame.f_lineno, ())
    if not sites:
        _waiting.frames.pop(frame, None)
    elif any([_at_a_site(frame, site) for site in sites]):  # noqa: C419
        _waiting.frames[frame] = []  # for the next turn of a loop
    if function.unplaced and (load := files.current()) is not None:
        load.unplaced = function.unplaced
        _waiting.frames[frame] = []
        for value in list(frame.f_locals.values()):
            _note(value)


def _at_a_site(frame: types.FrameType, site: Site, may_wait: bool = True) -> bool:
    """Whether it has used results of the frame's calls."""
    if is_in_python(site.callee.looked_up(frame)):
        return False
    with ignoring_failure():
        returned = _waiting.frames.get(frame, [])
        results = list(returned)
        callee, load = site.callee.value_in(frame, results), files.current()
        while isinstance(callee, functools.partial):
            callee = callee.func
        if load is None or not (name := _name_in_c(callee)):
            return False
        is_a_probe = name in C_PROBES and getattr(callee, "__module__", "") == "posix"
        if not is_a_probe and (not may_read(name) or _module_of(callee) in _NO_READERS):
            return False
        values = [each.value_in(frame, results) for each in (site.arguments[:1] if is_a_probe else site.arguments)]
        paths = [path for value in values for path in paths_in(value)]
        if not paths and any(value is kinds.MISSING for value in values):
            if may_wait:
                _waiting.frames[frame] = returned
            if name in C_READERS:
                load.missed.setdefault(site, name)
            return False
        load.missed[site] = None
        if is_a_probe:
            for path in paths:
                _probe(path, name != "access")
        else:
            files.note_paths(paths, is_traced=True, may_be_missing=name in C_READERS)
        return len(results) < len(returned)
    return False


def _name_in_c(callee: Any) -> str:
    """Nothing for what runs in a frame, where its arguments can be seen."""
    return "" if is_in_python(callee) or not callable(callee) else str(getattr(callee, "__name__", ""))


def _module_of(callee: Any) -> str:
    owner = getattr(callee, "__self__", None)
    is_a_method = owner is not None and not isinstance(owner, types.ModuleType)
    return str(getattr(type(owner) if is_a_method else callee, "__module__", ""))


def _note(value: Any) -> None:
    with ignoring_failure():
        files.note_paths(paths_in(value), is_traced=True)


def _probe(path: Any, measures: bool) -> None:
    files.note_probe(path)
    if measures:
        files.note_paths([path], is_traced=True)


def _hand_over(frame: types.FrameType, load: Recording) -> None:
    """A tracer may assign to a frame's variables, which changes this one call and nothing else."""
    variables, module = frame.f_locals, frame.f_globals["__name__"]
    owner = variables.get("self")
    if module == "concurrent.futures.thread":
        variables["fn"] = _for(load, variables["fn"])
    elif isinstance(owner, ThreadPool):
        variables["func"] = _for(load, variables["func"])
    elif isinstance(owner, threading.Thread) and frame.f_back and author_of(frame.f_back) is Author.USER:
        vars(owner)["run"] = _for(load, owner.run, lambda: vars(owner).pop("run"))
    else:
        return
    load.traced.add("")  # so that this source stays traced


def _for(load: Recording, work: Callable[..., Any], first: Callable[[], Any] | None = None) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        if first is not None:
            first()
        with files.working_for(load):
            if may_read(name := _name_in_c(getattr(work, "func", work))):
                files.note_paths(args, is_traced=True, may_be_missing=name in C_READERS)
            return work(*args, **kwargs)

    return run
