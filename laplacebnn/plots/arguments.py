"""Converting the data that users pass to the plots."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from laplacebnn.data.inputs import as_tensor, check_finite, check_unmasked, column_names

#: An error message lists at most this many classes.
MAX_LISTED_CLASSES = 12


def to_numpy(values: Tensor) -> ndarray:
    """Return a tensor as a float64 array."""
    return values.detach().cpu().double().numpy()


def variable_names(values: Any) -> tuple[str, ...] | None:
    """Return a data frame's column names, or a series' name, or None if there are no names."""
    columns = column_names(values)
    if columns or isinstance(values, Tensor):
        return columns
    name = getattr(values, "name", None)
    return None if name in (None, "") else (str(name),)


def as_matrix(values: Any, name: str) -> Tensor:
    """Convert `values` to a finite, detached float64 tensor [N, columns] on the CPU. Errors call it `name`."""
    tensor = as_tensor(values, name).detach().cpu()
    check_finite(tensor, name, columns=column_names(values))
    return tensor.reshape(len(tensor), -1).double()


def unpack_xy(data: Any) -> tuple[Any, Any]:
    """Check that `data` is a pair, and return its x and y."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError(f"data must be a pair (x, y), not {type(data).__name__}.")
    return data[0], data[1]


def class_indices(y: Any, classes: Sequence[Any]) -> Tensor:
    """Return the index in `classes` of each label in `y`, [N]."""
    check_unmasked(y, "y")
    labels = np.asarray(y.detach().cpu() if isinstance(y, Tensor) else y, dtype=object)
    if labels.ndim == 0 or labels.size != len(labels):
        raise ValueError(f"y must be one column of labels, but its shape is {labels.shape}.")
    index_of = {label: index for index, label in enumerate(classes)}
    for label in labels.flat:
        if label not in index_of:
            listed = list(classes)[:MAX_LISTED_CLASSES]
            raise ValueError(f"y holds the label {label!r}, which is not among the classes {listed}.")
    return torch.tensor([index_of[label] for label in labels.flat], device="cpu")
