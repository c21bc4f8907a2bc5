"""A Hugging Face stream keeps a state that was loaded into it, and starts every later pass from there too."""

import weakref
from typing import Any

from epochless._watch.paths import Roots
from epochless._watch.walk import Graph

_KEPT = "_starting_state_dict"
_loaded: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # by us, and not by the program


def load(dataset: Any, state: Any) -> None:
    dataset.load_state_dict(state)
    _loaded.update({id(stream): stream for stream in _streams_in(dataset)})


def forget(dataset: Any) -> None:
    """For a pass that starts at the beginning."""
    for stream in _streams_in(dataset) if _loaded else ():
        if _loaded.pop(id(stream), None) is not None:
            setattr(stream, _KEPT, None)


def _streams_in(dataset: Any) -> list[Any]:
    objects = [dataset, *(node.value for node in Graph(Roots(dataset=dataset), follows_code=False).objects)]
    return [each for each in objects if getattr(each, "__dict__", {}).get(_KEPT) is not None]
