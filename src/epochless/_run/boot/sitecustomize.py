"""Python imports this as it starts. It imports nothing of weight: the program may yet set torch's environment."""

import functools
import importlib
import importlib.machinery
import os
import sys
from typing import Any

_LOADER = "torch.utils.data.dataloader"


@functools.cache
def _ours() -> Any:
    try:
        return importlib.import_module("epochless._run.loaders")
    except Exception:  # the program has started another environment's Python
        return None


def _hook(module: Any) -> None:
    base = module._BaseDataLoaderIter
    start, set_up, advance = module.DataLoader.__iter__, base.__init__, base.__next__

    @functools.wraps(start)
    def iterate(self: Any) -> Any:
        ours = _ours() and _ours().iterator_for(self, sys._getframe(1).f_code)
        return start(self) if ours is None else ours

    @functools.wraps(set_up)
    def give_a_cache(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        set_up(self, loader, *args, **kwargs)
        if _ours():
            _ours().give_a_cache(self, loader)

    @functools.wraps(advance)
    def timed(self: Any) -> Any:
        return _ours().timed(self, advance) if _ours() else advance(self)

    module.DataLoader.__iter__, base.__init__, base.__next__ = iterate, give_a_cache, timed


class _Finder:
    """Lets the others find that module, and hooks it once it has run."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != _LOADER or (spec := importlib.machinery.PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_hook(module: Any) -> None:
            execute(module)
            _hook(module)

        loader.exec_module = execute_and_hook
        return spec


def _start() -> None:
    sys.meta_path.insert(0, _Finder())
    sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)  # the one that this has hidden
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _start()
