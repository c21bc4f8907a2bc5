"""Whether a cut saves anything. Where its loads are about as quick as hits, some reads are timed each way."""

import time

from epochless._cache.tiered import TieredCache
from epochless._plan.reasons import Reason, Refusal
from epochless._store.shm.segment import BY_FILE, FASTEST, HITS, IN_TAILS, QUICK_LOADS, SLOW_LOADS, TIMED_READS

NO_GAIN = Refusal(Reason.NO_GAIN, "its samples are made as fast as the cache gives them", True)
_DRAWS_FIRST = Refusal(Reason.NO_GAIN, "it reads its files only after a draw", True)

_QUICK, _BYTE = 3e-4, 1e-9  # seconds for a load, and for each byte of its entry
_NO_WORK = 8e-5  # seconds, most of which go into watching it
_LEAST_HITS, _USUAL_SIZE = 2048, 2**13  # fewer lose too little to matter, unless they are larger
_READS = 16


def note_a_load(tiered: TieredCache, seconds: float, size: int, is_only_made: bool) -> None:
    """`is_only_made`: it has read no file, and has a tail. The blank canvas of a mosaic would only take the room of its
    images. It counts without the lock, since a lost count does no harm."""
    words = tiered.segment.words
    words[QUICK_LOADS if seconds < _QUICK + _BYTE * size else SLOW_LOADS] += 1
    is_empty = is_only_made and seconds < _NO_WORK + _BYTE * size and words[QUICK_LOADS] > 2 * words[SLOW_LOADS]
    if is_empty and words[BY_FILE] & IN_TAILS:
        tiered.step_down(_DRAWS_FIRST)


def wants_a_plain_read(tiered: TieredCache) -> bool | None:
    """None unless this read is to be timed. Files may be gone, which only the cache gets over."""
    words = tiered.segment.words
    if words[TIMED_READS] >= _READS or words[QUICK_LOADS] <= 3 * words[SLOW_LOADS]:
        return None
    if words[HITS] * min(1 + tiered.store.mean_size() // _USUAL_SIZE, 16) < _LEAST_HITS:
        return None
    return None if tiered.store.has_files else bool(words[TIMED_READS] % 2)


def note_a_read(tiered: TieredCache, is_plain: bool, started: float, count: int) -> None:
    """The fastest of each kind counts, since a busy machine only adds time."""
    words, each = tiered.segment.words, max(1, int((time.perf_counter() - started) * 1e9 / count))

    def note() -> bool:
        words[FASTEST + is_plain] = min(words[FASTEST + is_plain] or each, each)
        words[TIMED_READS] += 1
        return words[TIMED_READS] == _READS and 0 < words[FASTEST + 1] < words[FASTEST]

    if tiered.segment.with_lock(note):
        tiered.step_down(NO_GAIN)
