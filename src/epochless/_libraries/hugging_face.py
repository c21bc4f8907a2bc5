"""Hugging Face's datasets and tokenizers."""

from typing import Any

from epochless._code.code import full_name
from epochless._libraries.library import Library, SplitRule
from epochless._system.signals import ignoring_failure

_DATASET = "datasets.arrow_dataset.Dataset"


def _format_rows(dataset: Any, rows: list[Any]) -> list[Any]:
    """Hugging Face's `set_transform` gets the rows as one dict of columns, and may pad them alike or drop some."""
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    chosen = dataset._format_columns
    passed_by = {name: columns.pop(name) for name in list(columns) if chosen is not None and name not in chosen}
    batch = dataset._format_kwargs["transform"](columns)
    count = len(next(iter(batch.values())))
    return [{name: values[at] for name, values in {**batch, **passed_by}.items()} for at in range(count)]


def _format_row(dataset: Any, transform: Any, row: Any) -> Any:
    return _format_rows(dataset, [row])[0]


def _unchanged(columns: Any) -> Any:
    return columns


def _is_stock(dataset: Any) -> bool:
    methods = "__getitem__", "__getitems__", "_getitem"
    return all(full_name(getattr(type(dataset), name, None)) == f"{_DATASET}.{name}" for name in methods)


def _formats_rows(dataset: Any) -> bool:
    return _is_stock(dataset) and vars(dataset).get("_format_type") is not None


def _rows_depend_on_their_batch(dataset: Any) -> bool:
    """A format gives all the rows one dtype, and one missing integer makes that a float."""
    if not _formats_rows(dataset) or dataset._format_type == "custom":
        return False
    names = dataset._format_columns or dataset.data.column_names
    return any(_lacks_a_number(chunk) for name in names for chunk in dataset.data.column(name).chunks)


def _lacks_a_number(values: Any) -> bool:
    import pyarrow.types as types

    if types.is_struct(values.type):
        return any(map(_lacks_a_number, values.flatten()))
    if types.is_nested(values.type) and hasattr(values, "flatten"):
        return _lacks_a_number(values.flatten())
    return bool(values.null_count) and (types.is_integer(values.type) or types.is_boolean(values.type))


def _describe_tokenizer(backend: Any) -> Any:
    """The wrapper sets padding and truncation anew in every call. They come first in a text of many megabytes."""
    with ignoring_failure():  # a step that is written in Python cannot be described, and pickling reports that
        text = backend.to_str()
        return text[text.index('"added_tokens"') :]
    return backend


_FORMATTED = SplitRule(
    names=("_format_kwargs", "_fingerprint"),  # each `set_transform` changes the fingerprint
    used=("_format_kwargs",),
    finish=_format_row,
    width=0,
    blanks={"_format_kwargs": {"transform": _unchanged}},
    finish_batch=_format_rows,
    applies=lambda dataset: _is_stock(dataset) and vars(dataset).get("_format_type") == "custom",
)

LIBRARIES = [
    Library(
        "datasets",
        datasets={_DATASET: _FORMATTED},
        rows_depend_on_their_batch=_rows_depend_on_their_batch,
        formats_rows=_formats_rows,
        is_read_by_columns=True,
    ),
    Library(
        "transformers",
        inner_state={"PreTrainedTokenizerBase": {"deprecation_warnings"}},
        stand_ins={"PreTrainedTokenizerBase": {"_tokenizer": _describe_tokenizer}},
    ),
]
