"""Reading the estimators' y, and their weights."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d
from torch import Tensor

from laplacebnn.core.arrays import check_no_unit, has_mask
from laplacebnn.data.inputs import as_tensor, check_finite, check_unmasked
from laplacebnn.data.target_options import MISSING_REMEDY, common_index
from laplacebnn.data.targets import Targets, as_targets, check_same_order, variable_names
from laplacebnn.estimators.frames import is_missing


def _as_numbers(y: Any) -> Tensor:
    """Return a finite float64 tensor, or raise an error that names the column at fault."""
    names = variable_names(y)
    if isinstance(y, Tensor):
        y = y.cpu().double().numpy(force=True)
    elif hasattr(y, "to_numpy") or names or np.asarray(y).dtype.kind in "US":
        y = as_tensor(y, f"y ({names[0]!r})" if names and len(names) == 1 else "y")
    values = as_tensor(check_array(y, dtype=np.float64, ensure_all_finite=False, ensure_2d=False, input_name="y"), "y")
    check_finite(values.reshape(len(values), -1) if names else values, "y", columns=names, remedy=MISSING_REMEDY)
    return values


def _filled(y: Targets) -> Targets:
    """Return the targets in float64 on the CPU, with each missing value replaced by one of its own column."""
    y = y.map(lambda tensor: tensor.cpu() if tensor.dtype == torch.bool else tensor.cpu().double())
    observed = y.entry_weights > 0
    filler = y.values.gather(0, observed.byte().argmax(0, keepdim=True)).double().nan_to_num(1, 1, 1)
    return y.with_values(y.values.double().where(observed, filler))


def _check_options(y: Any) -> None:
    if isinstance(y, Targets) and (names := [*y.conditions, *y.link_names, *["upper"] * (y.width is not None)]):
        raise ValueError(
            f"The estimators do not use {names[0]}, from row 0 on. Leave it out, or use lb.fit on a Model."
        )


def read_numbers(y: Any) -> tuple[Targets, bool]:
    """Return the regressor's targets as [n, C], and whether they were given as [n]."""
    check_no_unit(y, "y")
    _check_options(y)
    is_known = isinstance(y, Targets) or has_mask(y)
    targets = _filled(as_targets(y)) if is_known else Targets.unchecked(_as_numbers(y))
    return targets.map(lambda tensor: tensor.reshape(len(tensor), -1)), len(targets.shape) == 1


def read_labels(y: Any) -> tuple[Targets, ndarray, str | None]:
    """Return the classifier's targets, the classes, and for several columns of 0 and 1 their dtype."""
    if not isinstance(y, Targets):
        check_no_unit(y, "y")
        check_unmasked(y, "y")
        labels, classes, label_type = _read_plain_labels(y)
        return Targets.unchecked(labels), classes, label_type
    _check_options(y)
    if y.sigma is not None or y.censored is not None:
        raise ValueError("A class has no sigma and is no limit. The classifier's Targets take only a weight.")
    labels, classes, label_type = _read_plain_labels(_filled(y).values.to(y.values.dtype))
    if y.weight is None:
        return Targets.unchecked(labels), classes, label_type
    weight = y.weight.cpu() if label_type else y.weight.cpu().flatten()
    return Targets.unchecked(labels, {"weight": weight}, y.may_have_gaps), classes, label_type


def on_host(labels: Any) -> Any:
    """Return a tensor of labels on any device as an array, and anything else as it is."""
    if not isinstance(labels, Tensor):
        return labels
    return (labels.float() if labels.dtype == torch.bfloat16 else labels).numpy(force=True)


def _read_plain_labels(y: Any) -> tuple[Tensor, ndarray, str | None]:
    labels = np.asarray(on_host(y))
    if labels.ndim == 2 and labels.shape[1] > 1:
        marks = _as_numbers(y)
        if ((marks != 0) & (marks != 1)).any():
            raise ValueError("Several columns of y must hold only 0 and 1. Fit one classifier for each column.")
        return marks, np.arange(marks.shape[1]), labels.dtype.str
    labels = column_or_1d(labels, warn=True)
    for row, label in enumerate(labels.tolist() if labels.dtype.kind in "Of" else ()):
        if is_missing(label):
            name = "".join(f" (column {name!r})" for name in variable_names(y) or ())
            raise ValueError(f"y{name} holds NaN (a missing label) at row {row}. Drop such rows.")
    check_classification_targets(labels)
    classes, indices = np.unique(labels, return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"y has only one class, {classes.tolist()[0]!r}. A classifier needs at least two.")
    return torch.from_numpy(indices), classes, None


def check_order(X: Any, y: Any, sample_weight: Any, groups: Any = None) -> None:
    """Refuse targets, weights or groups that have the labels of X's rows in another order."""
    check_same_order(X, y)
    check_same_order(X, sample_weight, "sample_weight")
    check_same_order(X, groups, "groups")


def weighted(targets: Targets, sample_weight: Any, given: Any) -> Targets:
    """Return the targets with their weights multiplied by `sample_weight`. `given` is the user's own y."""
    if sample_weight is None:
        return targets
    common_index({"y": given, "sample_weight": sample_weight})
    try:
        weight: Any = Targets(torch.zeros(len(targets), device="cpu"), weight=sample_weight).weight
    except ValueError as error:
        raise ValueError(f"sample_{error}" if str(error).startswith("weight") else str(error)) from error
    weight = weight.view(-1, *[1] * (len(targets.shape) - 1))
    own = 1 if targets.weight is None else targets.weight
    return Targets.unchecked(targets.values, targets.options | {"weight": own * weight})
