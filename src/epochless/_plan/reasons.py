"""Why a load was not stored. `stats().not_stored` counts them by these words."""

import enum
from typing import NamedTuple


class Reason(enum.Enum):
    """The order is that of their counters in shared memory."""

    RANDOM = "random"  # it drew random numbers, or read the clock
    STATE = "state"  # it left something behind that later loading code can read
    FAILED = "failed"  # a read failed, and the sample stands in for it
    UNSTORABLE = "unstorable"  # a copy would not behave as the value does
    CHANGED = "changed"  # the source keeps being edited, or loading again has given other values more than once
    FULL = "full"  # no tier had room
    BY_FILE = "by file"  # its files are held once each instead
    NO_GAIN = "no gain"  # a hit would be no faster


IN_ORDER = tuple(Reason)


class Refusal(NamedTuple):
    """The verdict on a load that may not be stored."""

    reason: Reason
    detail: str = ""  # in the user's names
    is_for_all: bool = False  # other loads may depend on it too, so none may be stored
