"""The regressor and the classifier."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy import ndarray
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_random_state
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.validation import check_is_fitted

from laplacebnn.core.devices import CPU, on_cpu
from laplacebnn.core.errors import check_choice, check_count
from laplacebnn.core.memory import check_memory
from laplacebnn.core.random import seeded
from laplacebnn.core.runtime import unchanged_on_failure
from laplacebnn.data.targets import Targets
from laplacebnn.estimators.committee import Committee
from laplacebnn.estimators.ranges import check_inside, read_bounds
from laplacebnn.estimators.responses import check_order, on_host, read_labels, read_numbers, weighted
from laplacebnn.estimators.scales import TARGETS, Classes, Labels, candidate_scales
from laplacebnn.estimators.stack import Stack


@dataclass(eq=False, repr=False, kw_only=True)
class BayesianMLPRegressor(RegressorMixin, Committee):
    """A committee of networks with error bars, for a table as it is. Print a fitted one to see what it did.

    Parameters
    ----------
    hidden : "auto", or sequence of int
        The width of each hidden layer of the evidence networks. If this or `n_members` is given, the committee has
        only evidence networks, and no deep or wide ones.
    target : "auto", "real", "positive" or "count"
        "auto" takes the plain or the log scale, whichever predicts held-out rows better, and infers the target's range.
    bounds : (low, high), optional
        The target's range, which no prediction leaves. Either end may be None, for no bound on that side.
    activation : str
        As in `mlp`.
    n_members : int, default up to 3
        The evidence networks, which take the prior groups "ard", "all" and "tensor" in turn.
    structure : "auto", or as in `Laplace`
        "auto" takes the full curvature where that is affordable.
    calibrate : bool
        Fit Student-t tails to the training rows, each predicted as if left out.
    n_jobs : int, optional
        Processes, each of which fits one evidence network at a time.
    verbose : bool
        Show a bar once a fit has lasted more than a moment.
    random_state : int, optional
        The same value gives the same fit.

    Attributes
    ----------
    target_ : "real", "positive" or "count"
    relevance_ : dict of column names to float
    posteriors_ : list
        Each evidence network's Laplace posterior, without the calibration. It takes `standardise(X)`, and predicts
        the standardised targets, their standardised logarithms, or the counts. The list is empty if the evidence
        networks earned no weight.
    calibration_ : Calibration
        The calibration that the evidence networks share.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(30, 2))
    >>> y = 3 * X[:, 0] + 0.1 * np.sin(50 * X[:, 1])
    >>> model = lb.BayesianMLPRegressor(hidden=(), n_members=1, random_state=0).fit(X, y)
    >>> mean, std = model.predict([[1.0, 0.0]], return_std=True)
    >>> round(float(mean[0])), bool(std[0] < 0.2)
    (3, True)
    """

    kind = "BayesianMLPRegressor"
    target: str = "auto"
    bounds: Any = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @unchanged_on_failure
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the committee, and return it.

        Parameters
        ----------
        X : data frame or array [rows, columns]
            Numbers, categories or dates in any units, with or without missing values.
        y : array, series or Targets, [rows] or [rows, outputs]
        sample_weight : array [rows], optional
            A weight of 2 gives the same fit as the row twice.
        groups : array [rows], optional
            A label for each row, such as its patient or site. Each group is held out whole, so that a row of a new one
            gets an honest error bar. By default the fit looks for groups in X.
        """
        check_choice("target", self.target, TARGETS)
        if self.target == "count" and self.bounds is not None and read_bounds(self.bounds) != (0, math.inf):
            raise ValueError('target="count" runs from 0 with no end. Leave out bounds, or leave the target on "auto".')
        table = self._read_training_table(X, y)
        check_order(X, y, sample_weight, groups)
        targets, self._flat = read_numbers(y)
        targets = weighted(targets, sample_weight, y)
        check_inside(targets, self.bounds)
        self._fit_committee(table, targets, groups, partial(candidate_scales, self.target, self.bounds))
        return self

    @property
    def _has_discrete_targets(self) -> bool:
        return self.target == "count"

    @property
    def target_(self) -> str:
        """The scale on which the target is modelled: "real", "positive" or "count"."""
        check_is_fitted(self, "posteriors_")
        return self._stack.scale.name

    def _like_y(self, values: torch.Tensor) -> ndarray:
        return (values[:, 0] if self._flat else values).numpy(force=True)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the mean of a new target for each row, which is that of `predictive`.

        Parameters
        ----------
        X : data frame or array [rows, columns]
        return_std : bool
            Also return the standard deviation of a new target, noise included.

        Returns
        -------
        array, or two arrays
            [rows] or [rows, outputs], as y was.
        """
        found = self._in_batches(X, partial(Stack.moments, with_std=return_std))
        mean, *std = (self._like_y(part.contiguous()) for part in found.unbind(1))
        return (mean, *std) if return_std else mean

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R^2, averaged over the outputs. Of `Targets` it takes the weights, and leaves out the limits."""
        check_order(X, y, sample_weight)
        targets = weighted(read_numbers(y)[0], sample_weight, y)
        predictions = self.predict(X)
        # scikit-learn 1.6.0 refuses a mix of tensors and arrays.
        weights = (targets.entry_weights * targets.is_measured).numpy()
        columns = zip(targets.values.numpy().T, predictions.reshape(len(predictions), -1).T, weights.T, strict=True)
        return float(np.mean([r2_score(true, found, sample_weight=weight) for true, found, weight in columns]))

    def predict_interval(self, X: Any, level: float = 0.95) -> tuple[ndarray, ndarray]:
        """Return the central interval of a new target for each row, noise included.

        Parameters
        ----------
        X : data frame or array [rows, columns]
        level : float
            The probability inside the interval.

        Returns
        -------
        lower, upper : array
            [rows] or [rows, outputs], as y was.
        """
        ends = self._from_predictive(X, lambda predictive: torch.stack(predictive.interval(level), 1))
        return self._like_y(ends[:, 0].contiguous()), self._like_y(ends[:, 1].contiguous())

    @torch.no_grad()
    @on_cpu()
    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> ndarray:
        """Draw whole functions E[y | x, w]: joint over the rows, and with no noise.

        Parameters
        ----------
        X : data frame or array [rows, columns]
        n_samples : int
            The number of functions. Each comes from one member of the committee.
        random_state : int, RandomState or None

        Returns
        -------
        array [rows, n_samples] or [rows, outputs, n_samples]
        """
        check_count("n_samples", n_samples)
        features = self._features(X)
        rows = len(features.x)
        needed = n_samples * (96 * rows * self._stack.scale.outputs + 32)
        check_memory(needed, CPU, f"{n_samples:,} samples of {rows:,} rows", "Draw fewer.")
        random = check_random_state(random_state)
        with seeded(random.randint(2**31 - 1), CPU):
            return self._like_y(self._by_row(features, partial(Stack.sample_means, count=n_samples)).mT)


@dataclass(eq=False, repr=False, kw_only=True)
class BayesianMLPClassifier(ClassifierMixin, Committee):
    """A committee of networks with moderated class probabilities, for a table as it is.

    The attributes are as in `BayesianMLPRegressor`, with `classes_`, and a temperature as the
    calibration. There are up to two evidence networks, or where the full structure is too costly one without ARD.
    y is one column of labels, or several columns of 0 and 1.

    Parameters
    ----------
    hidden, activation, n_members, structure, calibrate, n_jobs, verbose, random_state
        As in `BayesianMLPRegressor`.
    class_weight : "balanced", or dict of labels to weights, optional
        It multiplies `sample_weight`. The probabilities then refer to the weighted frequencies of the classes.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(30, 2))
    >>> y = np.where(X[:, 0] + np.sin(50 * X[:, 1]) > 0, "high", "low")
    >>> model = lb.BayesianMLPClassifier(hidden=(), n_members=1, random_state=0).fit(X, y)
    >>> model.predict([[2.0, 0.0], [-2.0, 0.0]]).tolist()
    ['high', 'low']
    """

    kind = "BayesianMLPClassifier"
    class_weight: Any = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @unchanged_on_failure
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the committee, and return it.

        Parameters
        ----------
        X : data frame or array [rows, columns]
            Numbers, categories or dates in any units, with or without missing values.
        y : array, series or Targets
            Labels [rows] of any type, or several columns [rows, labels] of 0 and 1. `Targets` hold only numbers.
        sample_weight : array [rows], optional
            A weight of 2 gives the same fit as the row twice.
        groups : array [rows], optional
            A label for each row, such as its patient or site. Each group is held out whole, so that a row of a new one
            gets an honest probability. By default the fit looks for groups in X.
        """
        table = self._read_training_table(X, y)
        check_order(X, y, sample_weight, groups)
        targets, self.classes_, self._label_type = read_labels(y)
        targets = weighted(targets, sample_weight, y)
        if self.class_weight is not None:
            targets = weighted(targets, self._class_weights(targets), None)
        scale = (Classes if self.has_class_labels else Labels)(len(self.classes_))
        self._fit_committee(table, targets, groups, lambda _: [scale])
        return self

    def _class_weights(self, targets: Any) -> ndarray:
        """Return the weight of each row's class. "balanced" gives the classes equal sums of the rows' weights."""
        labels = targets.values.numpy()
        if not self.has_class_labels:
            return compute_sample_weight(self.class_weight, labels.astype(int))
        if self.class_weight != "balanced":
            return compute_sample_weight(self.class_weight, self.classes_[labels])
        totals = np.bincount(labels, targets.row_weights.numpy())
        return (totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, 1))[labels]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy. Of `Targets` it takes the rows' weights."""
        check_order(X, y, sample_weight)
        if isinstance(y, Targets):
            sample_weight = weighted(y.map(torch.Tensor.cpu), sample_weight, None).row_weights
            y = y.values.nan_to_num(0)
        return super().score(X, on_host(y), on_host(sample_weight))

    def predict_proba(self, X: Any) -> ndarray:
        """Return the probability of each class, averaged over the members and their weights.

        Parameters
        ----------
        X : data frame or array [rows, columns]

        Returns
        -------
        array [rows, classes]
            In the order of `classes_`. If y had several columns, it is the probability of a 1 in each.
        """
        return self._from_predictive(X, lambda predictive: predictive.probs).numpy(force=True)

    def predict_log_proba(self, X: Any) -> ndarray:
        """Return the natural logarithm of `predict_proba(X)`, [rows, classes]."""
        return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> ndarray:
        """Return the most probable label of each row.

        Parameters
        ----------
        X : data frame or array [rows, columns]

        Returns
        -------
        array [rows]
            If y had several columns it is [rows, labels], with a 1 where the probability is over 0.5.
        """
        probs = self.predict_proba(X)
        if self._label_type is None:
            return self.classes_[probs.argmax(1)]
        return (probs > 0.5).astype(self._label_type)
