"""pandas."""

import sys
from typing import Any

import numpy as np

from epochless._libraries.decoding import whole
from epochless._libraries.library import Library


def _describe_table(table: Any, portable: bool) -> Any:
    """By its values. pandas keeps caches, and joins columns into blocks when it sees fit."""
    extra = table.attrs, [getattr(table, name, None) for name in table._metadata]
    if table.ndim == 1:
        return table.index, _describe_column(table, portable), extra
    dtypes = set(table.dtypes)
    if len(dtypes) == 1 and isinstance(dtype := dtypes.pop(), np.dtype) and not dtype.hasobject:
        return table.index, table.columns, table.to_numpy().T, extra
    return table.index, table.columns, [_describe_column(column, portable) for _, column in table.items()], extra


def _describe_index(index: Any, portable: bool) -> Any:
    if type(index).__name__ == "RangeIndex":
        return list(index.names), index.start, index.stop, index.step
    if type(index).__name__ == "MultiIndex":
        return list(index.names), list(index.levels), [np.asarray(codes) for codes in index.codes]
    return list(index.names), _describe_column(index, portable)


def _describe_column(column: Any, portable: bool) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else _describe_values(column.array, portable)


def _describe_values(values: Any, portable: bool) -> Any:
    dtype = str(values.dtype)
    if dtype == "category":
        return values.codes, values.categories, values.ordered
    if hasattr(values, "asi8"):
        return dtype, values.asi8
    if not portable and hasattr(values, "_pa_array"):  # which cannot change, so it need not be read
        return dtype, values._pa_array
    if getattr(values.dtype, "numpy_dtype", np.dtype(object)).kind in "biuf":
        return dtype, values.isna(), values.to_numpy(values.dtype.numpy_dtype, na_value=0)
    return dtype, values.to_numpy(object)


def _describe_groups(groups: Any, portable: bool) -> Any:
    return sorted((name, value) for name, value in vars(groups).items() if name[0] != "_" or name == "_selection")


def _options() -> Any:
    """What pandas' options make of a column of text."""
    text = sys.modules["pandas"].Index([""]).dtype
    return str(text), getattr(text, "storage", None)


_TABLE = whole(gives=lambda table: type(table).__name__ in ("DataFrame", "Series"), settings=_options)
_READERS = "parsers.readers.read_csv parsers.readers.read_table parquet.read_parquet feather_format.read_feather"
_READERS += " json._json.read_json"

LIBRARIES = [
    Library(
        "pandas",
        shareable=("DataFrame", "Series", "Index", "RangeIndex"),  # to be read
        descriptions={
            "NDFrame": _describe_table,
            "Index": _describe_index,
            "ExtensionArray": _describe_values,
            "GroupBy": _describe_groups,
        },
        drawing_methods=("sample",),
        readers={
            f"pandas.{name}": _TABLE for each in _READERS.split() for name in (f"io.{each}", each.rpartition(".")[2])
        },
    )
]
