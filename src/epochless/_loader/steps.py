"""What `loader.steps()` returns."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol


class _Advances(Protocol):
    """What delivers the batches."""

    def advance(self, endless: bool) -> Any: ...


class Stepping(Protocol):
    """A loader that can run by steps."""

    def _persistent_iterator(self) -> _Advances: ...


class Steps(Iterator[Any]):
    """Batches without end. The position is the loader's, so this object holds no batch and no worker."""

    def __init__(self, loader: Stepping) -> None:
        self._loader = loader

    def __next__(self) -> Any:
        return self._loader._persistent_iterator().advance(True)


class CountedSteps(Steps):
    """A number of batches. Its length is the number of batches still to come."""

    def __init__(self, loader: Stepping, count: int) -> None:
        super().__init__(loader)
        self._left = count

    def __len__(self) -> int:
        return self._left

    def __next__(self) -> Any:
        if not self._left:
            raise StopIteration
        batch = self._loader._persistent_iterator().advance(True)
        self._left -= 1
        return batch


class StepsUntil(Steps):
    """The batches up to a step. Its length is the number of batches still to come."""

    def __init__(self, loader: Stepping, step: int, current: Callable[[], int]) -> None:
        super().__init__(loader)
        self._step, self._current = step, current

    def __len__(self) -> int:
        return max(0, self._step - self._current())

    def __next__(self) -> Any:
        if not len(self):
            raise StopIteration
        return self._loader._persistent_iterator().advance(True)
