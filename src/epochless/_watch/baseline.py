"""A worker's dataset as it was received, so that an edit can leave it as a new worker's would be."""

from typing import Any

from epochless._watch.inventory import Inventory
from epochless._watch.snapshot import Snapshot
from epochless._watch.walk import Roots, View


class Baseline:
    """Reading all the data would cost each worker time and memory. So only the attributes that the loading code
    or `init_fn` writes into, such as an array that serves as a private cache, are recorded in depth."""

    def __init__(self, roots: Roots, view: View, init_fn: Any) -> None:
        self._inventory = inventory = Inventory(roots, view)
        names = inventory.loading_writes(init_fn).mutates
        written = [
            value for node in inventory.nodes.values() for name, value in node.attributes.items() if name in names
        ]
        self._view, self._written = view, Roots(**{str(number): value for number, value in enumerate(written)})
        self._before = Snapshot(self._written, view)

    def restore(self) -> bool:
        """False if this process has changed something that cannot be put back."""
        if not self._inventory.put_back():
            return False
        return not Snapshot(self._written, self._view, self._before).changes(self._before)
