"""One cache for all DataLoader workers, and a DataLoader that follows edits."""

from epochless._warnings import EpochlessWarning

__all__ = ["EpochlessWarning"]
