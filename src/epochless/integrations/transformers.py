"""Transformers: a mixin that puts our loader underneath each loader that `Trainer` builds."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import transformers.trainer

from epochless._loader.config import length_of
from epochless._loader.dataloader import DataLoader
from epochless._system.warnings import warn
from epochless.integrations._prepared import PreparedLoader, share_seeds

__all__ = ["EpochlessTrainerMixin"]

if TYPE_CHECKING:
    _Trainer = Any
    _Callback = Any
else:
    _Trainer = object
    _Callback = transformers.TrainerCallback


class EpochlessTrainerMixin(_Trainer):  # type: ignore[misc]
    """List it before the trainer: `class MyTrainer(EpochlessTrainerMixin, Trainer)`.

    `loader_options` holds `seed`, `max_restarts`, `max_errors` and `unwatched`. `TrainingArguments` gives the rest.
    """

    loader_options: Mapping[str, Any] = MappingProxyType({})

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        earlier = cls.__mro__[: cls.__mro__.index(EpochlessTrainerMixin)]
        if any(base.__module__ == "transformers.trainer" for base in earlier):
            raise TypeError(f"In the bases of {cls.__name__}, EpochlessTrainerMixin must come before the trainer.")

    def train(self, *arguments: Any, **options: Any) -> Any:
        self.add_callback(check := _ResumeCheck())
        try:
            with _skipping_in_place():
                return super().train(*arguments, **options)
        finally:
            self.remove_callback(check)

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


class _ResumeCheck(_Callback):  # type: ignore[misc]
    """Trainer finds its place from the step alone, which is another place if a step now has other samples."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        batches, together = length_of(others.get("train_dataloader")), args.gradient_accumulation_steps
        if not (batches and state.global_step and state.epoch) or args.ignore_data_skip:
            return
        epochs, steps = divmod(state.global_step, math.ceil(batches / together))
        now = epochs + steps * together / batches
        if abs(now - state.epoch) * batches > 0.5:
            warn(
                f"The resume did not match: step {state.global_step} was at epoch {state.epoch:.4g}, and Trainer goes "
                f"on from epoch {now:.4g}, so it repeats or skips samples. Keep the dataset's length, and the product "
                "of the number of ranks, the batch size and gradient_accumulation_steps, as they were."
            )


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
