"""The cache's longer messages."""

import json
import linecache
import os
import threading
import types
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Subset

from epochless._codec import images
from epochless._plan import explain, known
from epochless._plan.pipelines import size_of
from epochless._plan.plan import Plan
from epochless._plan.reasons import Reason, Refusal
from epochless._system.sizes import format_size
from epochless._watch.paths import Path, name_to_exclude
from epochless._watch.snapshot import why_unreadable
from epochless._watch.walk import Node

_SHORT_SIDE = 256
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


def not_stored(plan: Plan, source: Any, refusal: Refusal) -> str | None:
    """None where nothing is to be done about it, or another warning tells."""
    label, (reason, detail, _) = type(source).__name__, refusal
    if reason is Reason.RANDOM and not any(reader.refusal == refusal for reader in plan.leaves):
        return _draws(plan, source, detail)
    if reason in (Reason.FAILED, Reason.FULL, Reason.CHANGED, Reason.BY_FILE, Reason.NO_GAIN):
        return None
    which = "The samples" if refusal.is_for_all or not plan.caches_all else "Some samples"
    remedy = " If that does not affect them, name it in ignore=." * refusal.is_for_all
    return f"{which} of {label} are served uncached, because {detail}.{remedy} {_REMEDY}"


def _draws(plan: Plan, source: Any, place: str) -> str | None:
    file, _, number = place.rpartition(":")
    if file:
        line = linecache.getline(file, int(number)).strip()
        where = f" at {os.path.basename(file)}:{number}" + f" ({line})" * bool(line)
    elif plan.first_draw is not None:
        where = f" at {explain.place_of(*plan.first_draw)} ({explain.first_line(plan.first_draw[1])})"
    elif threading.current_thread() is not threading.main_thread():
        return None  # the main thread may have drawn
    else:
        function = getattr(type(known.under_subsets(source)), "__getitem__", None)
        where = f" at {explain.place_of(function)}" if isinstance(function, types.FunctionType) else ""
    return (
        f"{type(source).__name__} draws random numbers or reads the clock{where}, and cached() found no costly, fixed "
        "part before that, and in that sample no file that it can serve. Such samples are served uncached, so that "
        f"none is frozen. {_REMEDY} To keep one draw of each sample on purpose, pass allow_random=True."
    )


def full(label: str, held: str, size: int, total: int | None, why: Any, has_tiers: bool, advice: str) -> str:
    """`why` is the store's cause and remedy."""
    found = f"The cache of {label} is full ({why.cause}): it holds {held} in {format_size(size)}"
    found += "." if total is None else f", and all would take about {format_size(total)}."
    if has_tiers:
        return f"{found} The rest come from the other tiers. {advice}".rstrip()
    remedy = why.remedy + ", or add directory=" * ("ulimit -f" not in why.cause)  # whose files have the same limit
    return f"{found} The rest are loaded each time. {remedy}. {advice}".rstrip()


def how_to_shrink(value: Any, place: str) -> str:
    """From the largest array in an entry."""
    largest: Any = max(_arrays_in(value), key=size_of, default=None)
    shape = sorted((*largest.size, 1) if images.is_image(largest) else getattr(largest, "shape", ()))
    dtype = str(getattr(largest, "dtype", "uint8")).removeprefix("torch.")
    if dtype == "float64":
        return f"Its entries are mostly float64. To halve them, add this {place}:\n\n    x = x.astype(np.float32)"
    if dtype == "float32" and len(shape) == 3 and shape[0] <= 4:
        return (
            "Its entries are mostly floats. If those come from 8-bit pixels, a quarter will do: move the line that "
            "converts them behind the first random step."
        )
    if dtype == "uint8" and len(shape) == 3 and shape[0] <= 4 and shape[1] > _SHORT_SIDE:
        return (
            f"If you train on less than {shape[1]} pixels, this line at the start of your transform would make it "
            f"{(shape[1] / _SHORT_SIDE) ** 2:.1f} times smaller:\n\n"
            f"    v2.Resize({_SHORT_SIDE}),  # or A.SmallestMaxSize({_SHORT_SIDE})"
        )
    return ""


def _arrays_in(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _arrays_in(item)
    elif size_of(value):
        yield value


def differed(label: str, what: str) -> str:
    return (
        f"A check has found that {label} no longer gives what its cache holds: {what}. It depends on something that "
        "epochless cannot watch, such as an environment variable, a database, or a generator inside a library. The "
        "cache starts again empty, and is switched off if that happens again. To keep it, move that part to after=."
    )


def no_threads(source: Any, why: str) -> str:
    return (
        f"{type(source).__name__} is loaded one sample at a time in spite of threads=, because {why}. Loads that run "
        "together must share nothing that they change: open a handle inside the load or keep it in a "
        "threading.local(), keep work in local variables and in each sample's own files, and draw only after the "
        "reading."
    )


def other_code(source: Any) -> str:
    return (
        f"A worker has other code for {type(source).__name__} than the process that started it, so its samples are "
        "served uncached there. Restart the program after editing its files."
    )


def misses_the_dataset(source: Any, name: str) -> str | None:
    """For an attribute that was assigned on a cached `Subset`, and that its dataset would have used."""
    inner, depth = source, 0
    while type(inner) is Subset:
        inner, depth = inner.dataset, depth + 1
    if inner is source or name in ("dataset", "indices") or not hasattr(inner, name):
        return None
    return (
        f"{name} was assigned on a Subset, which does not use it. "
        f"To reach the {type(inner).__name__} inside it, write\n\n    your_cache{'.dataset' * depth}.{name} = ..."
    )


def _shown(label: str, path: Path) -> str:
    name = name_to_exclude(path)
    return f"{label}.{name or 'dataset'}" if path.names()[:1] in (("dataset",), ()) else name
