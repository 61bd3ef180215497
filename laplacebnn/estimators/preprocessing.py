"""From a user's table to standardised columns."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, validate_data
from torch import Tensor

from laplacebnn.data.inputs import as_tensor, check_finite, check_unmasked, column_names

#: Standardised values are rounded to multiples of this. A search amplifies rounding errors, and only on such a grid
#: does a table in other units give the very same numbers, and so the same fit.
GRID = 2.0**-18


class Standardizer(NamedTuple):
    """Maps each column to z = (column - mean) / scale.

    `scale` is the standard deviation, or 0 for a constant column. With `signed`, its sign makes the skew of z
    positive, so that a column and its negative give the same fit.
    """

    mean: Tensor
    scale: Tensor

    @classmethod
    def of(cls, table: Tensor, signed: bool) -> "Standardizer":
        size = table.abs().amax(0).clamp(min=1e-300)
        table = table / size  # so that squares neither overflow nor vanish
        mean = table.mean(0)
        std = table.std(0, correction=0)
        scale = std * size
        if signed:
            scale = scale * canonical_sign((table - mean) / std)
        return cls(mean * size, scale.where(std > 1e-14, 0))

    def __call__(self, table: Tensor) -> Tensor:
        return ((table - self.mean) / self.scale).where(self.scale != 0, 0)

    def for_fitting(self, table: Tensor) -> Tensor:
        """Return the standardised table, rounded to the grid. Adding 0.0 turns -0.0 into 0.0."""
        return self(table).div_(GRID).round_().mul_(GRID).add_(0.0)


def canonical_sign(z: Tensor) -> Tensor:
    """Return the sign of each standardised column's skew or, if it is symmetric, of its first entry off the mean."""
    first = z.gather(0, (z.abs() > 0.01).byte().argmax(0, keepdim=True))[0]
    skew = z.pow(3).mean(0)
    return skew.where(skew.abs() > 1e-4, first).sign()


def as_numbers(given: Any, name: str, **checks: Any) -> Tensor:
    """Return a finite float64 tensor, or raise an error that names the column at fault.

    `checks` are passed to scikit-learn's `check_array`.
    """
    check_unmasked(given, name)
    columns = column_names(given)
    if isinstance(given, Tensor):
        given = given.detach().cpu().double()
    elif columns or hasattr(given, "to_numpy"):
        given = as_tensor(given, name)
    try:
        array = check_array(given, dtype=np.float64, ensure_all_finite=False, input_name=name, **checks)
    except ValueError as error:
        if "convert string" in str(error):
            as_tensor(given, name)  # raises an error that names the column
        raise
    table = as_tensor(array, name)
    check_finite(table, name, columns=columns)
    return table


def read_inputs(estimator: BaseEstimator, X: Any, fitted_columns: tuple[str, ...] | None, reset: bool) -> Tensor:
    """Return X as a checked tensor. With `reset`, record its columns on the estimator, and otherwise compare them."""
    columns = column_names(X)
    if not reset and columns and fitted_columns and columns != fitted_columns:
        raise ValueError(
            "The feature names should match those that were passed during fit, but X "
            f"{_column_difference(columns, fitted_columns)}. "
            "Rename its columns, and select them in the order of feature_names_in_."
        )
    table = as_numbers(X, "X", ensure_min_samples=2 if reset else 1, estimator=estimator)
    validate_data(estimator, X if columns else table.numpy(), reset=reset, skip_check_array=True)
    return table


def _column_difference(columns: tuple[str, ...], fitted: tuple[str, ...]) -> str:
    faults = []
    if new := [name for name in columns if name not in fitted]:
        faults.append(f"has the new columns {new[:8]}")
    if missing := [name for name in fitted if name not in columns]:
        faults.append(f"lacks the columns {missing[:8]}")
    if faults:
        return " and ".join(faults)
    for name, expected in zip(columns, fitted):
        if name != expected:
            return f"has {name!r} where fit had {expected!r}"
    return "repeats a column"


def check_labels_present(labels: ndarray) -> None:
    if labels.dtype.kind not in "Of":
        return
    for row, label in enumerate(labels.tolist()):
        if label is None or type(label).__name__ == "NAType" or label != label:
            raise ValueError(f"y holds NaN (a missing label) at row {row}. Drop such rows.")


def as_array(values: Tensor) -> ndarray:
    return values.detach().to(torch.float64).cpu().numpy()
