"""The owner's side of a cached dataset: moves it to a new, empty store whenever its source has been edited."""

import dataclasses
import os
import secrets
from collections.abc import Callable, Sized
from typing import Any

from torch.utils.data import get_worker_info

from epochless._cache import description, diagnostics, identity, jobs
from epochless._cache.decoded import FileStore
from epochless._cache.far_tiers import Earlier
from epochless._cache.lessons import Lessons
from epochless._cache.options import Options, Storage, open_segment
from epochless._cache.origin import Origin
from epochless._cache.sentinel import Sentinel
from epochless._cache.source_tracker import Edit, SourceTracker
from epochless._cache.stats import CacheStats
from epochless._cache.tiered import TieredCache
from epochless._plan import known
from epochless._plan.plan import Plan
from epochless._store.disk import layout
from epochless._store.shm.cache_store import MOST_DENSE, Key
from epochless._store.shm.segment import BY_FILE, ROUTES, Segment
from epochless._system.signals import ignoring_failure
from epochless._watch import tracker
from epochless._watch.paths import ROOT, Path, name_to_exclude
from epochless._watch.readings import Scan

FindEarlier = Callable[[identity.Identity, SourceTracker, Plan, Options, Scan], list[Earlier]]


_LEARNED = BY_FILE, ROUTES  # these outlast an edit, as the decoded files do


class CacheOwner:
    """Watches the source in a process that may edit it. A loader's workers have none: they are told of edits."""

    def __init__(
        self,
        source: Any,
        options: Options,
        scan: Scan,
        tiered: TieredCache | None,
        plan: Plan,
        retired_stats: CacheStats,
        find_earlier: FindEarlier,
    ) -> None:
        self.options, self.tiered, self.plan = options, tiered, plan
        self.source = SourceTracker(source, options.ignore, scan, plan)
        self.acts_in_workers = get_worker_info() is not None  # it was made in one, or no scan came before the fork
        self.retired_stats = retired_stats  # of earlier stores
        self._lessons: Lessons | None = None
        self.keeps_its_form = False  # of entries, even before there are any
        self._find_earlier = find_earlier
        self._sentinel: Sentinel | None = None
        self._shared = tiered.shared_files.segment if tiered and tiered.shared_files else None
        self._files, self._storage_of_files = FileStore.join(self, options.storage, options.version), options.storage
        self._job, self._shared_as = None if tiered is None else tiered.storage.name, b""
        self._shares_samples = self._keeps_apart = False  # with, and from, the job's other ranks
        self.scans_before_each_read = False
        if tiered is not None and (tiered.files is None or tiered.files.segment is None):
            tiered.files = self._files
        self.unverified: dict[Key, Any] = {}  # loaded here since the last scan, if other runs will see them
        # Each has what `Origin.file_of` gave then.
        self._pid = os.getpid()
        self._misses_at_scan = 0
        self._reads_at_pass_start = 0
        self._edited_last_pass = self._edited_this_pass = False
        self._variables: dict[str, bytes] | None = None
        self._digest = b""  # of the source, when its store was opened
        self._undescribed: list[str] = []  # warnings, for the first scan to give
        self._warned: set[str] = set()
        self._settings: list[str] = []  # of the source when its store was opened, for `epochless ls`

    def open(self, source: Any, scan: Scan) -> TieredCache:
        options, storage, edits = self.options, self.options.storage, self.source.edits
        for _, dataset in self.plan.reader.leaves(source) if options.encoded else ():
            known.decoder_for(dataset)  # which refuses what it cannot decode
        length = len(source) if isinstance(source, Sized) else 0
        found = identity.Identity(b"", b"")
        if storage.portable:
            found = identity.identify(self.source, self.plan, options, length, scan)
            hidden = not found.exact or any(edit.in_place for edit in edits)
            is_same, self._digest = bool(edits) and found.of_needs == self._digest, found.of_needs
            if is_same and hidden:  # the edit is to something that a digest cannot see
                found = identity.Identity(unique := secrets.token_bytes(16), unique, False)
            self._settings = description.settings(self.source.snapshot.graph, self.plan, options, length)
            if options.version is None:
                self._undescribed = [diagnostics.undescribed(type(source).__name__, *each) for each in found.handles]
        for_the_job = self._for_the_job(found, length, scan)
        self._shares_samples, (storage, shared_as) = bool(for_the_job), for_the_job or (storage, found.digest)
        segment, dense = open_segment("cached", storage.name, shared_as), length if length <= MOST_DENSE else 0
        self._shared = self._shared or Segment.create()
        tiered = TieredCache(segment, dense, storage, found.on_disk, type(source).__name__, self._shared)
        tiered.files = self._files
        if tiered.far is not None and found.base:
            tiered.far.earlier = self._find_earlier(found, self.source, self.plan, options, scan)
        self._sentinel = Sentinel(tiered) if dense and storage.name is None else None
        self.plan.prepare()
        self.tiered, self._misses_at_scan = tiered, tiered.stats().misses
        return tiered

    def _for_the_job(self, found: identity.Identity, length: int, scan: Scan) -> tuple[Storage, bytes] | None:
        """Decoded files are shared among its ranks in any case, and samples if the sources are known to be alike."""
        options, self._job = self.options, self._name_of_the_job()
        if self._job is None:
            return None
        storage = dataclasses.replace(options.storage, name=self._job)
        if storage != self._storage_of_files:
            self._files.leave(self, self._storage_of_files)
            self._files, self._storage_of_files = FileStore.join(self, storage, options.version), storage
        if self._keeps_apart or options.allow_random or jobs.may_ask_for_the_rank(self.source.snapshot.graph):
            return None
        with ignoring_failure():  # it may hold something that means nothing to another process
            found = found if found.digest else identity.identify(self.source, self.plan, options, length, scan)
            was, self._shared_as = self._shared_as, found.of_needs + os.fsencode(os.getcwd())
            if found.exact and (was != self._shared_as or not self.source.edits):  # or a digest cannot see the edit
                return storage, self._shared_as
        return None

    def _name_of_the_job(self) -> str | None:
        return None if self.options.storage.name is not None or self.acts_in_workers else jobs.name_of_the_job()

    def needs_a_scan(self, source: Any) -> bool:
        """The cheap check before each read."""
        if self.source.rebound(source) or not self.plan.is_current():
            return True
        may_store = self._may_store_for_other_ranks()
        if not (may_store or self.scans_before_each_read):
            return False
        if self.source.admits_a_scan_before_a_read():
            return True
        self._keeps_apart |= may_store
        return may_store

    def _may_store_for_other_ranks(self) -> bool:
        """A load in this process shows an edit in place at once, so a scan has to come before it."""
        if not self._shares_samples or (tiered := self.tiered) is None:
            return False
        is_complete = tiered.store.full or 0 < tiered.store.dense <= tiered.store.counters()[2]
        return not (is_complete or tiered.refusal is not None or tiered.holds_only_files)

    def advance(self, source: Any, scan: Scan) -> tuple[TieredCache, list[str]]:
        """The store for the source as it is now, and warnings. Call it under the tracker's lock."""
        if self.tiered is not None:
            self._count_pass(self.tiered, scan.new_pass)
        planned = self.source.rebound(source) or (bool(self.plan.digest) and not self.plan.would_be_the_same())
        if planned:
            self._plan_again(source)
        self._verify(source, scan)
        if self.source.edits and not planned:
            self._plan_again(source)
            self._verify(source, scan)
        old, edits, warnings = self.tiered, self.source.edits, []
        job = self._name_of_the_job()
        if job is not None and scan.worker_init_fn is not None and not self._keeps_apart:
            self._keeps_apart = jobs.may_edit_the_dataset(scan.worker_init_fn)
        moves = job not in (None, self._job) or (self._keeps_apart and self._shares_samples)
        if old is None or edits or old.store.retired or moves:
            was_plain = old is not None and (old.refusal is not None or old.holds_only_files)
            lost, self._variables = self._leave(), None
            self._edited_this_pass |= bool(edits) and lost.hits + lost.misses > 0
            new = self.open(source, scan)
            self.source.edits = []
            if old is not None:
                new.segment.copy_flags(old.segment)
                new.store.count({word: old.store.counter(word) for word in _LEARNED if not new.store.counter(word)})
            warnings = self._of_edits(edits, new.label, bool(lost.entries or lost.misses) and not was_plain)
        assert self.tiered is not None
        if scan.new_pass and scan.may_fork and self._shared is not None:
            self._lessons = self._lessons or Lessons(self._shared)
            self._lessons.learn()
        # After edits in two passes running, entries would only be thrown away before their first use.
        self.tiered.store.pause(self._edited_last_pass and self._edited_this_pass)
        if self._sentinel is not None and self._sentinel.pid == os.getpid():
            self._sentinel.look(scan.new_pass)
        else:  # whoever else vouches does not know of this pass
            self.tiered.store.vouch(0)
        unreadable = self._of_unreadable(self.tiered.label)
        return self.tiered, [*warnings, *unreadable, *filter(self._is_new, self._undescribed)]

    def outdate(self, name: str = "") -> None:
        """Move to a new store at the next read, with a warning if there is a name to give."""
        self.source.edits.append(Edit(Path(ROOT, name) if name else ROOT))
        self.source.needs_scan = True

    def _plan_again(self, source: Any) -> None:
        has_entries = self.tiered is not None and (self.keeps_its_form or self.stats().hits + self.stats().misses > 0)
        plan = self.options.plan(source, self.plan.choices, has_entries)
        if (plan.digest, plan.shape) != (self.plan.digest, self.plan.shape):
            self.outdate()
        self.plan = plan
        self.source.follow(plan)
        plan.prepare()

    def variable_digests(self) -> dict[str, bytes]:
        """These do not travel with a pickle, and may have other values where it is loaded."""
        if self._variables is None:
            self._variables = identity.variable_digests(self.source, identity.lenient_digester(self.source, Scan()))
        return self._variables

    def expect_variables(self, digests: dict[str, bytes]) -> None:
        """Take it for an edit if they differ from those of the process whose store this is."""
        ours = self.variable_digests()
        for name in [name for name, value in digests.items() if ours.get(name, value) != value]:
            self.outdate(name.partition(" in ")[0])
            self.acts_in_workers = True

    def close(self) -> None:
        self.scan_a_last_time()
        self._leave()
        self._shared = self._lessons = None
        self._files.leave(self, self._storage_of_files)

    def scan_a_last_time(self) -> None:
        """For when the cache is closed or collected, or the program ends."""
        if self.tiered is not None and self.tiered.serves_others and self._pid == os.getpid():
            self._note_settings(self.tiered)
            with tracker.lock:
                if self.unverified or (
                    self.tiered.storage.portable and self.tiered.stats().misses != self._misses_at_scan
                ):
                    self._verify(self.source.roots.dataset, Scan(alone=True))

    def stats(self) -> CacheStats:
        now = CacheStats(0, 0, 0, 0) if self.tiered is None else self.tiered.stats()
        return now.after(self.retired_stats)

    def after_fork(self, scanned: bool) -> None:
        """If the parent did not scan for this fork, the child does so before its first read."""
        self._pid, self.unverified = os.getpid(), {}
        self.source.after_fork()
        self.acts_in_workers = not scanned
        self.source.needs_scan |= not scanned

    def _verify(self, source: Any, scan: Scan) -> None:
        """An in-place edit is found only by a scan. What was loaded since the one before may already show it,
        and must not stay under the old identity, where other runs would find it."""
        tiered, edits = self.tiered, self.source.edits
        self.source.advance(scan, tiered.segment.has_flag if tiered else lambda flag: False, source)
        if tiered is None or not tiered.serves_others:
            return
        misses = tiered.stats().misses
        if misses != self._misses_at_scan and any(edit.shared for edit in edits):
            tiered.invalidate(None)
        elif self.unverified and any(edit.in_place for edit in edits):
            origin = Origin()
            origin.file_of = self.unverified.get
            tiered.invalidate(list(self.unverified), origin)
        self.unverified, self._misses_at_scan = {}, misses

    def _count_pass(self, tiered: TieredCache, new_pass: bool) -> None:
        stats = self.stats()
        reads = stats.hits + stats.misses - self._reads_at_pass_start
        if reads > 0 and (new_pass or reads >= tiered.store.dense):
            self._reads_at_pass_start += reads
            self._edited_last_pass, self._edited_this_pass = self._edited_this_pass, False

    def _leave(self) -> CacheStats:
        """The store's last figures."""
        tiered, self.tiered, self._sentinel = self.tiered, None, None
        if tiered is None:
            return CacheStats(0, 0, 0, 0)
        self._note_settings(tiered)
        lost = tiered.stats()
        self.retired_stats = lost.after(self.retired_stats)
        tiered.leave()
        return lost

    def _note_settings(self, tiered: TieredCache) -> None:
        """At the end, since any worker may be the one that creates the source's folder."""
        tiers = self.options.storage.tiers
        if tiers is not None and tiers.directory is not None and self._settings:
            layout.note_settings(tiers.directory, tiered.identity, self._settings)
            layout.note_settings(tiers.directory, self._files.identity, self._settings[:1])  # only `version=`

    def _of_edits(self, edits: list[Edit], label: str, lost_entries: bool) -> list[str]:
        source = self.source.roots.dataset
        astray = [diagnostics.misses_the_dataset(source, str(edit.path.step)) for edit in edits if edit.owner is source]
        if any(astray):
            return [message for message in astray if message and self._is_new(message)]
        paths = {
            name_to_exclude(edit.path) or "dataset": edit.path
            for edit in edits
            if lost_entries and edit.path is not ROOT
        }
        return [diagnostics.emptied(label, paths)] if any(list(map(self._is_new, paths))) else []

    def _of_unreadable(self, label: str) -> list[str]:
        snapshot = self.source.snapshot
        nodes = [node for node in snapshot.unreadable if self._is_new("unreadable " + name_to_exclude(node.path))]
        needs = self.source.needs(snapshot.graph) if nodes else None
        needed = (node for node in nodes if needs is None or not needs.can_do_without(node.value))
        return [diagnostics.unreadable(label, node, self.options.storage.portable) for node in needed]

    def _is_new(self, cause: str) -> bool:
        is_new = cause not in self._warned
        self._warned.add(cause)
        return is_new
