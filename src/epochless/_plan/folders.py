"""A source that consists of folder datasets, whose entries on disk go by their files and not by their indices."""

from typing import Any

from epochless._code import code
from epochless._plan import known
from epochless._plan.readers import KnownReader, Reader
from epochless._watch.digest import Digester, digest


class Folders:
    """Says which file a sample comes from, and what else decides it."""

    def __init__(self, reader: Reader, leaves: list[tuple[KnownReader, Any]]) -> None:
        self._reader, self._leaves = reader, leaves
        self._recipes: dict[int, bytes] = {}
        self.reads_only_its_files = all(known.has_a_stock_loader(folder) for _, folder in leaves)

    @classmethod
    def of(cls, reader: Reader, source: Any) -> "Folders | None":
        leaves = list(reader.leaves(source))
        folders = [
            (each, dataset) for each, dataset in leaves if isinstance(each, KnownReader) and known.is_a_folder(dataset)
        ]
        return cls(reader, folders) if folders and len(folders) == len(leaves) else None

    def recipes(self) -> list[bytes]:
        """How the folders turn a file into an entry, whichever files they have."""
        return sorted({self._recipe(reader, folder) for reader, folder in self._leaves})

    def file_of(self, source: Any, index: Any) -> tuple[str, Any] | None:
        try:
            reader, folder, inner = self._reader.locate(source, index)
            path, label = folder.samples[inner]
        except (AttributeError, LookupError, TypeError):  # loading it raises as it does uncached
            return None
        assert isinstance(reader, KnownReader)
        name = None if known.has_a_stock_loader(folder) else str(path)
        return str(path), (self._recipe(reader, folder), Digester(lenient=True).digest(label), name)

    def _recipe(self, reader: KnownReader, folder: Any) -> bytes:
        if id(reader) not in self._recipes:
            steps = reader.steps.digests if reader.steps else []
            loader = Digester(lenient=True, settled=True).digest(folder.loader)
            self._recipes[id(reader)] = digest((code.code_digest(type(folder).__getitem__), loader, steps))
        return self._recipes[id(reader)]
