"""The default batch of a `TensorDataset`, a tensor or an array, in one indexing operation for each field."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from epochless._codec import arrays
from epochless._codec.batch import gather
from epochless._codec.batch.gather import Allocate

KINDS = TensorDataset, torch.Tensor, np.ndarray, np.memmap
_DTYPES = {*arrays.TORCH_DTYPES.values(), torch.bfloat16}


def batch_of(dataset: Any, indices: Sequence[Any], allocate: Allocate) -> Any:
    """None where it might differ from collating the samples, or fail in another way."""
    fields = dataset.tensors if type(dataset) is TensorDataset else [dataset]
    if not (len(indices) and fields and all(map(_can_be_indexed, fields))):
        return None
    chosen = np.asarray(indices) if set(map(type, indices)) <= {int, np.int64} else None
    if chosen is None or chosen.dtype != np.int64 or chosen.min() < 0 or chosen.max() >= min(map(len, fields)):
        return None
    batch = [_rows(field, chosen, allocate) for field in fields]
    return batch if type(dataset) is TensorDataset else batch[0]


def _can_be_indexed(field: Any) -> bool:
    """Stacking may keep samples of more than three dimensions channels-last, and NumPy's take() needs C order."""
    if type(field) is torch.Tensor:
        is_plain = arrays.traits_of(field) == arrays.PLAIN and field.ndim > 0
        return is_plain and field.dtype in _DTYPES and (field.ndim <= 4 or field.is_contiguous())
    is_plain = type(field) in KINDS[2:] and field.dtype in arrays.TORCH_DTYPES and field.ndim > 0
    return is_plain and field.flags.c_contiguous and field.flags.aligned


def _rows(field: Any, chosen: Any, allocate: Allocate) -> torch.Tensor:
    shape = len(chosen), *field.shape[1:]
    if isinstance(field, torch.Tensor):
        return torch.index_select(field, 0, torch.from_numpy(chosen), out=gather.empty(shape, field.dtype, allocate))
    batch = gather.empty(shape, arrays.TORCH_DTYPES[field.dtype], allocate)
    if batch.numel():
        np.take(field, chosen, 0, np.ndarray(shape, field.dtype, arrays.bytes_of(batch)), "clip")
    return batch
