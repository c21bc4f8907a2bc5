"""A loader's position as a dict that `torch.load(weights_only=True)` reads. docs/storage-format.md lists its keys."""

from epochless._loader.checkpoint.loading import Checkpoint, is_pinned
from epochless._loader.checkpoint.saving import moved_to, save

__all__ = ["Checkpoint", "is_pinned", "moved_to", "save"]
