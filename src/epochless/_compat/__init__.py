"""All that reads what earlier releases stored. A cache asks it once, when it opens.

format_1    whole samples, under an identity that left out the variables which loading reads
format_2    entries under an identity that held all attributes, and the code which that release made of a cut's head
pickles     the names and keys in pickles of format 1
"""

import contextlib
from collections.abc import Sized
from typing import Any

from epochless._cache.far_tiers import Earlier, name_of, place_of
from epochless._cache.identity import Identity, identify
from epochless._cache.options import Options
from epochless._cache.source_tracker import SourceTracker
from epochless._compat import format_1, format_2
from epochless._plan.plan import Choices, Plan
from epochless._store.tiers import TierOptions, Tiers
from epochless._watch.readings import Scan

_PROBED = 32  # of the first indices, and of a spread over all


def plan_for(source: Any, plan: Plan, options: Options, scan: Scan) -> Plan:
    """A plan that caches less, if the tiers hold entries of it: one without a cut, or without a preset's steps."""
    if (tiers := options.storage.tiers) is None:
        return plan
    has_a_preset = any(each.is_in_a_preset for each in plan.steps)
    length = len(source) if isinstance(source, Sized) else 0
    for choices in [Choices(opens_presets=False)] * has_a_preset + [Choices(only_if_random=True)] * plan.is_optional:
        earlier = options.plan(source, choices)
        with contextlib.suppress(TypeError):  # then it could not be stored
            tracker = SourceTracker(source, options.ignore, scan, earlier)
            found = identify(tracker, earlier, options, length, scan)
            before = (
                format_2.identity_of(found, earlier)
                if earlier.cuts_code
                else format_1.identity_of(found, tracker, scan)
            )
            indices = sorted({*range(min(length, _PROBED)), *range(0, length, max(1, length // _PROBED))})
            files = [earlier.folders.file_of(source, index) for index in indices] if earlier.folders else []
            keys = [*map(name_of, indices), *(place_of(each[0]) for each in files if each)]
            if any(each and _holds_any(tiers, each, keys) for each in {found.on_disk, found.digest, before}):
                return earlier
    return plan


def _holds_any(options: TierOptions, name: bytes, keys: list[bytes]) -> bool:
    tiers = Tiers(options, name, "", lambda cause, message: None)
    for some in keys[:1], keys:
        values = tiers.fetch(some)
        tiers.abandon(some)
        if any(isinstance(value, bytes) for value in values):
            return True
    return False


def earlier_tiers(found: Identity, source: SourceTracker, plan: Plan, options: Options, scan: Scan) -> list[Earlier]:
    """None for a source that may use a clock or an unseeded generator, since those releases could freeze that."""
    if options.storage.tiers is None or plan.uses_entropy:
        return []
    label = type(source.roots.dataset).__name__
    if plan.cuts_code:
        return [format_2.EntriesOfFormat2(options.storage, format_2.identity_of(found, plan), label)]
    is_narrower = found.of_needs != found.digest
    tiers: list[Earlier] = [format_2.EntriesOfFormat2(options.storage, found.digest, label)] * is_narrower
    before = format_1.identity_of(found, source, scan)
    if before is None or before in (found.on_disk, found.digest if is_narrower else None):
        return tiers
    return [*tiers, format_1.EntriesOfFormat1(options.storage, before, label, found.read, not options.allow_random)]
