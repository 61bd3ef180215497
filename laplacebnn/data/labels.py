"""Reading the labels of groups, so that one label is the same whatever its container or its type of number."""

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from laplacebnn.core.arrays import has_mask
from laplacebnn.data.target_options import RowError

#: How the libraries of data frames spell a missing value.
_MISSING = ("", "nan", "NaT", "<NA>", "--")


def plain_label(label: Any) -> Any:
    """Return a label as a whole number if it is one, or else as text without its outer spaces. None is missing."""
    if isinstance(label, Tensor | np.generic) and not isinstance(label, np.datetime64 | np.timedelta64):
        label = label.item()
    if isinstance(label, bytes):
        label = label.decode()
    if isinstance(label, str):
        return label.strip() or None
    if isinstance(label, numbers.Real) and not isinstance(label, bool) and label % 1 == 0:
        return int(label)  # type: ignore[call-overload]
    if isinstance(label, np.datetime64) or hasattr(label, "isoformat"):  # a date, in any unit
        return None if str(label) == "NaT" else str(np.datetime64(label, "s")).removesuffix("T00:00:00")
    return None if label is None or str(label) in _MISSING else str(label)


def label_key(label: Any) -> str:
    """Return the text by which labels are matched. 308, 308.0 and "308" are one group."""
    return str(plain_label(label))


def read_labels(value: Any, rows: int) -> tuple[tuple[Any, ...], Tensor]:
    """Return the distinct labels, and each row's index among them, [rows]. One label may stand for all rows."""
    if has_mask(value):
        value = np.where(np.ma.getmaskarray(value), np.array(None), np.ma.getdata(value))
    if isinstance(value, Tensor):
        value = value.detach().cpu().numpy()
    array = np.asarray(value, dtype=None if hasattr(value, "shape") or hasattr(value, "__array__") else object)
    if array.ndim and (len(array) != rows or array.size != rows):
        raise ValueError(
            f"group has shape {array.shape}, but there are {rows} rows. Give one label for each row. One grouping "
            "factor is supported, so join several into one label."
        )
    array = np.broadcast_to(array.ravel(), rows)
    if array.dtype == object:
        seen: dict[Any, int] = {}
        codes = np.array([seen.setdefault(label, len(seen)) for label in array], dtype=np.int64)
        distinct = list(map(plain_label, seen))
    else:
        found, codes = np.unique(array, return_inverse=True)
        distinct = list(map(plain_label, found))
    missing = np.array([label is None for label in distinct], dtype=bool)[codes]
    if missing.any():
        message = "group has no label at {}. Drop such rows, or give each a label of its own."
        raise RowError(message, int(missing.argmax()))
    labels, merged = merged_labels(distinct)
    return labels, torch.from_numpy(merged[codes])


def merged_labels(labels: list[Any]) -> tuple[tuple[Any, ...], np.ndarray]:
    """Return one of each set of equal plain labels, and the index of each of `labels` among those."""
    places: dict[str, int] = {}
    codes = np.array([places.setdefault(str(label), len(places)) for label in labels], dtype=np.int64)
    return tuple(labels[index] for index in np.unique(codes, return_index=True)[1]), codes


def in_order_of_rows(codes: Tensor) -> Tensor:
    """Return the codes numbered from 0 as they first appear, so that the names behind them do not matter."""
    _, first, inverse = np.unique(codes.numpy(), return_index=True, return_inverse=True)
    return torch.from_numpy(first.argsort().argsort()[inverse])
