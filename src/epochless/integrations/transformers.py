"""Transformers: a mixin that puts our loader underneath each loader that `Trainer` builds."""

import contextlib
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import transformers.trainer

from epochless._loader.dataloader import DataLoader
from epochless.integrations._prepared import PreparedLoader, share_seeds

__all__ = ["EpochlessTrainerMixin"]

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


class EpochlessTrainerMixin(_Trainer):  # type: ignore[misc]
    """List it before the trainer: `class MyTrainer(EpochlessTrainerMixin, Trainer)`.

    `loader_options` holds `seed`, `max_restarts` and `unwatched`. The rest comes from `TrainingArguments`.
    """

    loader_options: Mapping[str, Any] = MappingProxyType({})

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        earlier = cls.__mro__[: cls.__mro__.index(EpochlessTrainerMixin)]
        if any(base.__module__ == "transformers.trainer" for base in earlier):
            raise TypeError(f"In the bases of {cls.__name__}, EpochlessTrainerMixin must come before the trainer.")

    def train(self, *arguments: Any, **options: Any) -> Any:
        with _skipping_in_place():
            return super().train(*arguments, **options)

    def get_train_dataloader(self) -> Any:
        return self._with_our_loader(super().get_train_dataloader())

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        return self._with_our_loader(super().get_eval_dataloader(eval_dataset))

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._with_our_loader(super().get_test_dataloader(test_dataset))

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The same loader, moved on: each batch keeps its position in the pass, and so its augmentation."""
        if not isinstance(dataloader, PreparedLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader._skip(num_batches)
        return dataloader

    def _with_our_loader(self, adapter: Any) -> PreparedLoader:
        if isinstance(adapter, PreparedLoader):
            return adapter
        PreparedLoader.dispatches(adapter)  # refuses what is not Accelerate's
        base = adapter.base_dataloader
        # With persistent workers, Trainer hands out the same evaluation loader each time.
        loader = getattr(base, "loader", None)
        if loader is None:
            loader = DataLoader.from_loader(base, **{**self.loader_options, "shard": False})  # it is sharded
            share_seeds(self.accelerator, loader)
        return PreparedLoader(adapter, loader)


@contextlib.contextmanager
def _skipping_in_place() -> Iterator[None]:
    """A Trainer without `get_resumed_dataloader` calls `skip_first_batches` itself, which builds a torch loader."""
    names = vars(transformers.trainer)
    if hasattr(names["Trainer"], "get_resumed_dataloader"):
        yield
        return
    theirs = names["skip_first_batches"]

    def skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
        if not isinstance(dataloader, PreparedLoader):
            return theirs(dataloader, num_batches)
        dataloader._skip(num_batches)
        return dataloader

    try:
        names["skip_first_batches"] = skip_first_batches
        yield
    finally:
        names["skip_first_batches"] = theirs
