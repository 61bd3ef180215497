"""One view of what can be plotted: a posterior of any method, or a fitted estimator."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from laplacebnn.data.inputs import as_tensor, check_finite, column_names
from laplacebnn.likelihoods.bernoulli import Bernoulli
from laplacebnn.likelihoods.categorical import Categorical
from laplacebnn.model.model import Model
from laplacebnn.prediction.predictive import Predictive


def array(values: Tensor) -> ndarray:
    return values.detach().cpu().double().numpy()


def names_of(values: Any) -> tuple[str, ...] | None:
    """A frame's columns, or a series' name."""
    if (columns := column_names(values)) or isinstance(values, Tensor):
        return columns
    name = getattr(values, "name", None)
    return None if name in (None, "") else (str(name),)


def table(values: Any, name: str) -> Tensor:
    """Finite numbers [N, columns], off the autograd graph."""
    found = as_tensor(values, name).detach().cpu()
    check_finite(found, name, columns=column_names(values))
    return found.reshape(len(found), -1).double()


def pair(data: Any) -> tuple[Any, Any]:
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError(f"data must be a pair (x, y), not {type(data).__name__}.")
    return data[0], data[1]


class Subject:
    """`posteriors` are an estimator's networks, or the one posterior. `classes` is an estimator's, or None."""

    def __init__(self, fitted: Any) -> None:
        self.fitted, self.is_estimator = fitted, hasattr(fitted, "posteriors_")
        if not self.is_estimator and not isinstance(getattr(fitted, "model", None), Model):
            kind = type(fitted).__name__
            if hasattr(fitted, "predictive") and hasattr(fitted, "fit"):
                raise ValueError(f"This {kind} is not fitted yet. Call its fit first.")
            raise TypeError(f"Pass the posterior that lb.fit gave for a Model, or a fitted estimator, not a {kind}.")
        self.posteriors = list(fitted.posteriors_) if self.is_estimator else [fitted]
        self.model = self.posteriors[0].model
        self.classifies = isinstance(self.model.likelihood, Bernoulli | Categorical)
        self.classes = getattr(fitted, "classes_", None)
        columns = getattr(fitted, "feature_names_in_", ()) if self.is_estimator else self.model.columns or ()
        self.columns = tuple(map(str, columns))

    def order(self, names: Sequence[str] | None, count: int) -> list[int]:
        """Where each column of the fit is, among `count` with these names."""
        if not names or not self.columns or tuple(names) == self.columns:
            return list(range(count))
        if sorted(names) != sorted(self.columns):
            raise ValueError(f"x has the columns {list(names)}, but the fit had {list(self.columns)}. Pass those.")
        return [names.index(name) for name in self.columns]

    def predictive(self, x: Any, names: Sequence[str] | None = None) -> Predictive:
        """At x, whose columns are matched to the fit's by name where both have names."""
        names = names or column_names(x)
        if self.is_estimator or (names and self.columns and tuple(names) != self.columns):
            x = table(x, "x")
            x = x[:, self.order(names, x.shape[1])]
        with warnings.catch_warnings():
            # The names were matched above.
            warnings.filterwarnings("ignore", "X does not have valid feature names")
            return self.fitted.predictive(x)


def indices(y: Any, classes: Sequence[Any]) -> Tensor:
    """The place of each label among `classes`."""
    labels = np.asarray(y.detach().cpu() if isinstance(y, Tensor) else y, dtype=object)
    if labels.ndim == 0 or labels.size != len(labels):
        raise ValueError(f"y must be one column of labels, but its shape is {labels.shape}.")
    places = {label: place for place, label in enumerate(classes)}
    for label in labels.flat:
        if label not in places:
            raise ValueError(f"y holds the label {label!r}, which is not among the classes {list(classes)[:12]}.")
    return torch.tensor([places[label] for label in labels.flat], device="cpu")
