"""All that reads what earlier releases stored. A cache asks it once, when it opens.

format_1    whole samples, under an identity that left out the variables which loading reads
format_2    entries of a cut, under an identity that held the code which that release made of the head
pickles     the names and keys in pickles of format 1
"""

from epochless._cache.far_tiers import Earlier
from epochless._cache.identity import Identity
from epochless._cache.options import Options
from epochless._cache.source_tracker import SourceTracker
from epochless._compat import format_1, format_2
from epochless._plan.plan import Plan
from epochless._watch.readings import Scan


def earlier_tiers(found: Identity, source: SourceTracker, plan: Plan, options: Options, scan: Scan) -> list[Earlier]:
    """None for a source that may use a clock or an unseeded generator, since those releases could freeze that."""
    if options.storage.tiers is None or plan.uses_entropy:
        return []
    label = type(source.roots.dataset).__name__
    if plan.cuts_code:
        return [format_2.EntriesOfFormat2(options.storage, format_2.identity_of(found, plan), label)]
    before = format_1.identity_of(found, source, scan)
    if before is None or before == found.on_disk:
        return []
    return [format_1.EntriesOfFormat1(options.storage, before, label, found.read, not options.allow_random)]
