"""Converting arrays, lists and data frames to tensors, and handling a network's one or several inputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from laplacebnn.core.arrays import as_masked, check_no_unit, has_mask
from laplacebnn.core.messages import abridged
from laplacebnn.data.graphs import GRAPH_REMEDY, Graph, is_graph

#: What a network is called with: one tensor, positional arguments or keyword arguments.
Inputs: TypeAlias = Tensor | tuple[Tensor, ...] | dict[str, Tensor]
#: How to pass examples that differ in size.
RAGGED_REMEDY = f"{GRAPH_REMEDY} Or pad, and make each graph one row, with a dense adjacency matrix."


def column_names(value: Any) -> tuple[str, ...] | None:
    """Return a data frame's column names, or None for anything else."""
    if not hasattr(value, "columns"):
        return None
    # In pyarrow, `columns` holds the values.
    names = value.column_names if hasattr(type(value), "column_names") else value.columns
    return tuple(map(str, names))


def is_array(value: Any) -> bool:
    """Return whether `value` has a shape of at least one axis, as tensors, arrays and data frames do."""
    return len(getattr(value, "shape", ())) > 0


def as_tensor(value: Any, name: str) -> Tensor:
    """Convert `value` to a dense, real tensor with at least one row. Errors call it `name`.

    The result may share the user's memory, so never write to it.
    """
    check_no_unit(value, name)
    value = as_masked(value)
    if not isinstance(value, Tensor):
        value = torch.from_numpy(np.require(_as_numbers(value, name), requirements=["C", "W"]))
    if value.is_complex():
        raise ValueError(f"{name} holds complex numbers. Pass the real and imaginary parts as columns.")
    if value.ndim == 0:
        raise ValueError(f"{name} is a single value, but it needs one row per example. Put it in a list.")
    if len(value) == 0:
        raise ValueError(f"{name} has no rows. Pass at least one example.")
    return value if value.layout == torch.strided else value.to_dense()


def check_unmasked(value: Any, name: str) -> None:
    """Refuse a masked array, or a list of them, that hides any entry. Converting it would uncover those values."""
    if isinstance(value, list | tuple):
        has_arrays = any(hasattr(kind, "shape") for kind in set(map(type, value)))
        masked_rows = [row for row, item in enumerate(value if has_arrays else ()) if has_mask(item)]
    else:
        masked_rows = np.atleast_1d(np.ma.getmask(as_masked(value))).nonzero()[0].tolist() if has_mask(value) else []
    if masked_rows:
        raise ValueError(
            f"{name} holds a masked entry (a missing value) at row {masked_rows[0]}. Drop or impute such rows."
        )


def _as_numbers(value: Any, name: str) -> np.ndarray:
    """Convert `value` to a numeric array of a dtype that torch supports."""
    check_unmasked(value, name)
    try:
        array = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} is not a rectangular table of numbers: {error}") from error
    if array.dtype.kind in "bic" or array.dtype in (np.uint8, np.float32):
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype.kind == "u":
        return array.astype(np.int64)
    if array.dtype.kind == "f" or array.size == 0:
        return array.astype(np.float64, copy=False)
    if array.ndim == 0:
        raise TypeError(f"{name} must be a tensor, an array or a data frame, not {type(value).__name__}.")
    table = array.reshape(len(array), -1)
    names = column_names(value)
    columns = []
    for index, column in enumerate(table.T):
        label = names[index] if names else index
        description = f"Column {label!r} of {name}" if array.ndim > 1 else name
        columns.append(_column_as_floats(column, description))
    return np.stack(columns, axis=1).reshape(array.shape)


def _column_as_floats(column: np.ndarray, description: str) -> np.ndarray:
    """Convert a column of Python objects to float64. `description` names the column in errors."""
    if column.dtype.kind in "mM":
        raise ValueError(f"{description} holds dates or durations. Convert them to numbers.")
    # pandas' NA has no float value. As NaN, it is reported with the other missing values.
    items = [np.nan if type(item).__name__ == "NAType" else item for item in column.tolist()]
    try:
        return np.array(items, dtype=np.float64)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{description} holds text or other values that are not numbers ({error}). "
            "Drop it, or encode it: one-hot columns for an input, indices from 0 for class labels."
        ) from error


def check_finite(
    value: Tensor,
    name: str,
    first_row: int = 0,
    columns: Sequence[str] | None = None,
    remedy: str = "Drop or impute such rows.",
) -> None:
    """Raise a ValueError that gives the row and column of the first NaN or infinity in `value`.

    `first_row` is the position of this batch in the whole data, and `columns` are the columns' names.
    """
    # A finite sum proves that every entry is finite, and is far cheaper than a mask. It may overflow, though.
    if not value.is_floating_point() or math.isfinite(value.detach().sum()) or value.isfinite().all():
        return
    row, *rest = (~value.isfinite()).nonzero()[0].tolist()
    kind = "NaN (a missing value)" if value[(row, *rest)].isnan() else "infinity"
    position = f"row {first_row + row}"
    if len(rest) == 1:
        column = columns[rest[0]] if columns else rest[0]
        position += f", column {column!r}"
    raise ValueError(f"{name} holds {kind} at {position}. {remedy}")


def check_inputs(x: Inputs, first_row: int, columns: tuple[str, ...] | None) -> Inputs:
    """Return `x` if it is finite. `first_row` and `columns` let the error say where it is not."""
    for tensor in tensors_of(x):
        check_finite(tensor, "x", first_row, columns)
    return x


def as_inputs(x: Any) -> Inputs:
    """Convert `x` to a network's inputs. A tuple of arrays or a mapping is several inputs; anything else is one."""
    inputs: Inputs
    if is_graph(x):
        return Graph.of(x, as_tensor)
    if isinstance(x, Mapping):
        inputs = {key: as_tensor(value, f"x[{key!r}]") for key, value in x.items()}
    elif isinstance(x, tuple) and x and all(map(is_array, x)):
        inputs = tuple(as_tensor(value, f"x[{index}]") for index, value in enumerate(x))
    else:
        return as_tensor(x, "x")
    lengths = [len(tensor) for tensor in tensors_of(inputs)]
    if len(set(lengths)) != 1:
        raise ValueError(f"The inputs in x have {lengths} rows. Give each one row per example. {RAGGED_REMEDY}")
    return inputs


def tensors_of(x: Inputs) -> Sequence[Tensor]:
    """Return the tensors in `x`, in order."""
    if isinstance(x, Tensor):
        return (x,)
    if isinstance(x, dict):
        return tuple(x.values())
    return x


def map_inputs(function: Callable[..., Tensor], x: Inputs, *others: Any) -> Inputs:
    """Apply `function` to each tensor in `x`, and to the matching tensors of `others`, keeping the structure."""
    if isinstance(x, Tensor):
        return function(x, *others)
    if isinstance(x, dict):
        mapped = {key: function(value, *(other[key] for other in others)) for key, value in x.items()}
        return x.with_tensors(mapped) if isinstance(x, Graph) else mapped
    return tuple(map(function, x, *others))


def count_rows(x: Inputs) -> int:
    """Return the number of examples in `x`."""
    return x.rows if isinstance(x, Graph) else tensors_of(x)[0].shape[0]


def row_size(x: Inputs) -> int:
    """Return the number of elements in one example, over all the inputs, and at least 1."""
    if isinstance(x, Graph):
        return max(1, sum(tensor.numel() for tensor in x.values()) // max(1, x.rows))
    return max(1, sum(tensor.shape[1:].numel() for tensor in tensors_of(x)))


def take_rows(x: Inputs, rows: Any) -> Inputs:
    """Return the rows of every input that a slice, a list or a tensor selects."""
    return x.take(rows) if isinstance(x, Graph) else map_inputs(lambda tensor: tensor[rows], x)


def byte_size(*tensors: Tensor | None) -> int:
    """Return the total size of the tensors' elements, in bytes. None counts as 0."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if tensor is not None)


def class_indices(y: Any, classes: Sequence[Any]) -> Tensor:
    """Return the index in `classes` of each label in `y`, [N]."""
    check_unmasked(y, "y")
    labels = np.asarray(y.detach().cpu() if isinstance(y, Tensor) else y, dtype=object)
    if labels.ndim == 0 or labels.size != len(labels):
        raise ValueError(f"y must be one column of labels, but its shape is {labels.shape}.")
    index_of = {label: index for index, label in enumerate(classes)}
    for label in labels.flat:
        if label not in index_of:
            listed = abridged(map(repr, classes))
            raise ValueError(f"y holds the label {label!r}, which is not among the classes [{listed}].")
    return torch.tensor([index_of[label] for label in labels.flat], device="cpu")
