"""From a user's table to standardised columns."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, validate_data
from torch import Tensor

from laplacebnn.data.inputs import as_tensor, check_finite, column_names

#: A search amplifies rounding. On this grid, a table in other units gives the very same numbers, and so the same fit.
GRID = 2.0**-18


class Standardizer(NamedTuple):
    """Each column is centre + scale z. A constant one has scale 0, and the sign makes the skew of z positive."""

    centre: Tensor
    scale: Tensor

    @classmethod
    def of(cls, table: Tensor) -> "Standardizer":
        size = table.abs().amax(0).clamp(min=1e-300)
        table = table / size  # so that squares neither overflow nor vanish
        centre, scale = table.mean(0), table.std(0, correction=0)
        z = (table - centre) / scale
        first = z.gather(0, (z.abs() > 0.01).byte().argmax(0, keepdim=True))[0]
        skew = z.pow(3).mean(0)
        return cls(centre * size, (scale * size * skew.where(skew.abs() > 1e-4, first).sign()).where(scale > 1e-14, 0))

    def __call__(self, table: Tensor) -> Tensor:
        return ((table - self.centre) / self.scale).where(self.scale != 0, 0)

    def for_fitting(self, table: Tensor) -> Tensor:
        return self(table).div_(GRID).round_().mul_(GRID).add_(0.0)


def numbers(given: Any, name: str, **checks: Any) -> Tensor:
    """A finite float64 tensor, or an error that names the column at fault."""
    columns = column_names(given)
    if isinstance(given, Tensor):
        given = given.detach().cpu().double()
    elif columns or hasattr(given, "to_numpy"):
        given = as_tensor(given, name)
    try:
        array = check_array(given, dtype=np.float64, ensure_all_finite=False, input_name=name, **checks)
    except ValueError as error:
        if "convert string" in str(error):
            as_tensor(given, name)
        raise
    table = as_tensor(array, name)
    check_finite(table, name, columns=columns)
    return table


def read_inputs(estimator: BaseEstimator, X: Any, fitted_columns: tuple[str, ...] | None, reset: bool) -> Tensor:
    columns = column_names(X)
    if not reset and columns and fitted_columns and columns != fitted_columns:
        raise ValueError(_column_fault(columns, fitted_columns))
    table = numbers(X, "X", ensure_min_samples=2 if reset else 1, estimator=estimator)
    validate_data(estimator, X if columns else table.numpy(), reset=reset, skip_check_array=True)
    return table


def _column_fault(columns: tuple[str, ...], fitted: tuple[str, ...]) -> str:
    new, lost = [name for name in columns if name not in fitted], [name for name in fitted if name not in columns]
    faults = [f"has the new columns {new[:8]}"] * bool(new) + [f"lacks the columns {lost[:8]}"] * bool(lost)
    moved = next((f"has {a!r} where fit had {b!r}" for a, b in zip(columns, fitted) if a != b), "repeats a column")
    return (
        f"The feature names should match those that were passed during fit, but X {' and '.join(faults or [moved])}. "
        "Rename its columns, and select them in the order of feature_names_in_."
    )


def check_labels_present(labels: ndarray) -> None:
    for row, label in enumerate(labels.tolist() if labels.dtype.kind in "Of" else ()):
        if label is None or type(label).__name__ == "NAType" or label != label:
            raise ValueError(f"y holds NaN (a missing label) at row {row}. Drop such rows.")


def as_array(values: Tensor) -> ndarray:
    return values.detach().to(torch.float64).cpu().numpy()
