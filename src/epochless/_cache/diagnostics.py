"""The cache's longer messages."""

import json
from typing import Any

from torch.utils.data import Subset

from epochless._plan import explain, known
from epochless._plan.plan import Plan
from epochless._watch.paths import Path, name_to_exclude
from epochless._watch.snapshot import why_unreadable
from epochless._watch.walk import Node

_REMEDY = (
    "Read the file in a function of its own, and put @memoize on that:\n\n"
    "    from epochless import memoize\n\n    @memoize\n    def read(path):\n        ...\n\n"
    "Or let __getitem__ return the plain sample, and pass the random part as cached(dataset, after=augment)."
)


def emptied(label: str, edited: dict[str, Path]) -> str:
    """`edited` has each path under its name in `ignore=`."""
    names = ", ".join(_shown(label, path) for path in list(edited.values())[:5])
    whose = "its cache" if names.startswith(label + ".") else f"the cache of {label}"
    return (
        f"{names} changed, so {whose} starts again empty, and stops filling while that happens in every pass. To keep "
        "the cache while labels or settings change, first move their use from __getitem__ to after= (with_index=True "
        f"gives it the index), and only then pass ignore={json.dumps(list(edited)[:5])}. Never ignore what decides "
        "the cached sample, as a list of paths does: you would get wrong samples. "
        "@memoize the reading function instead."
    )


def unreadable(label: str, node: Node, portable: bool) -> str:
    return (
        f"{_shown(label, node.path)} {why_unreadable(node)}. The cache of {label} cannot tell if you change it: call "
        f"invalidate() when you do{', and change version= for later runs' * portable}. If you never do, pass "
        f'ignore=["{name_to_exclude(node.path)}"] to cached().'
    )


def undescribed(label: str, path: Path, value: Any) -> str:
    return (
        f"{label} reads {path.shown()}, a {type(value).__name__}, which means nothing to another run. If that run's "
        "leads to other data, it would still be served this run's results. Say which data it is, as in "
        'version="train.lmdb".'
    )


def draws(plan: Plan, source: Any) -> str:
    function, node = plan.first_draw or (_getitem_of(source), None)
    where = "" if function is None else f" at {explain.place_of(function, node)}"
    where += "" if node is None else f" ({explain.first_line(node)})"
    what = "draws random numbers" + " or counts its calls" * plan.draws_unseen
    return (
        f"{type(source).__name__} {what}{where}, and cached() found no costly, fixed part before that. "
        f"Samples that draw are served uncached, so that none is frozen. {_REMEDY} To keep one draw of each sample on "
        "purpose, pass allow_random=True."
    )


def no_threads(source: Any, why: str) -> str:
    return (
        f"{type(source).__name__} is loaded one sample at a time in spite of threads=, because {why}. Loads that run "
        "together must share nothing that they change: open a handle inside the load or keep it in a "
        "threading.local(), keep work in local variables and in each sample's own files, and draw only after the "
        "reading."
    )


def split_failed(source: Any, why: str) -> str:
    function = _getitem_of(source)
    where = "" if function is None else f" ({explain.place_of(function)})"
    return (
        f"cached() could not split {type(source).__name__}.__getitem__{where}: {why}. Its samples are served uncached. "
        f"{_REMEDY}"
    )


def _getitem_of(source: Any) -> Any:
    function = getattr(type(known.under_subsets(source)), "__getitem__", None)
    return function if hasattr(function, "__code__") else None


def misses_the_dataset(source: Any, name: str) -> str | None:
    """For an attribute that was assigned on a cached `Subset`, and that its dataset would have used."""
    inner, depth = source, 1
    while type(inner) is Subset:
        inner, depth = inner.dataset, depth + 1
    if inner is source or name in ("dataset", "indices") or not hasattr(inner, name):
        return None
    return (
        f"{name} was assigned on a Subset, which does not use it: the .dataset of cached(subset) is the Subset itself. "
        f"To reach the {type(inner).__name__} inside it, write\n\n    your_cache{'.dataset' * depth}.{name} = ..."
    )


def replaces_the_subset(inner: Any) -> str:
    return (
        f"A {type(inner).__name__} was assigned to the .dataset of cached(subset), which replaces the Subset itself "
        "and so drops its indices. To replace the dataset inside it, write\n\n    your_cache.dataset.dataset = ..."
    )


def _shown(label: str, path: Path) -> str:
    name = name_to_exclude(path)
    return f"{label}.{name or 'dataset'}" if path.names()[:1] in (("dataset",), ()) else name
