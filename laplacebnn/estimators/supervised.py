"""The regressor and the classifier."""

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

from laplacebnn.core.buffers import concatenate
from laplacebnn.core.devices import CPU, on_cpu
from laplacebnn.core.errors import check_choice, check_count
from laplacebnn.core.memory import batch_rows, check_memory
from laplacebnn.core.random import normal, seeded
from laplacebnn.core.runtime import unchanged_on_failure
from laplacebnn.data.targets import Targets
from laplacebnn.estimators.committee import Committee
from laplacebnn.estimators.deep_network import WIDTH
from laplacebnn.estimators.relevance import novelty
from laplacebnn.estimators.responses import check_order, on_host, read_labels, read_numbers, weighted
from laplacebnn.estimators.scales import TARGETS, Classes, Labels, Real, candidate_scales
from laplacebnn.likelihoods.gaussian import noise_scale
from laplacebnn.prediction.predictive import Predictive


@dataclass(eq=False, repr=False, kw_only=True)
class BayesianMLPRegressor(RegressorMixin, Committee):
    """A committee of networks with error bars, for a table as it is. Print a fitted one to see what it did.

    Parameters
    ----------
    hidden : "auto", or sequence of int
        The width of each hidden layer of the evidence networks. If this or `n_members` is given, the committee has
        only evidence networks, and no deep or wide ones.
    target : "auto", "real", "positive" or "count"
        "auto" takes the plain or the log scale, whichever predicts held-out rows better.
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

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @unchanged_on_failure
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the committee, and return it.

        Parameters
        ----------
        X : data frame or array [rows, columns]
            Numbers, categories or dates in any units, with or without missing values.
        y : array, series or Targets, [rows] or [rows, outputs]
        sample_weight : array [rows], optional
            A weight of 2 gives the same fit as the row twice.
        """
        check_choice("target", self.target, TARGETS)
        table = self._read_training_table(X, y)
        check_order(X, y, sample_weight)
        targets, self._flat = read_numbers(y)
        self._fit_committee(table, weighted(targets, sample_weight, y), partial(candidate_scales, self.target))
        return self

    @property
    def target_(self) -> str:
        """The scale on which the target is modelled: "real", "positive" or "count"."""
        check_is_fitted(self, "posteriors_")
        return self._scale.name

    def _like_y(self, values: torch.Tensor) -> ndarray:
        return (values[:, 0] if self._flat else values).numpy(force=True)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the mean of a new target for each row.

        On the log scale the mean and the standard deviation are a log-normal's, and the mean leaves out the
        uncertainty of the weights.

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
        check_is_fitted(self, "posteriors_")
        scale = self._scale
        # Plain units are put back last, since a variance in the user's units may overflow where these two do not.
        units = scale.standardizer if type(scale) is Real else None
        shift, factor = (torch.zeros((), device=CPU), torch.ones((), device=CPU)) if units is None else units

        def moments(predictive: Predictive) -> torch.Tensor:
            return torch.stack([predictive.mean, predictive.std] if return_std else [predictive.mean], 1)

        found = self._in_batches(X, moments, in_user_units=units is None)
        mean = self._like_y(shift + factor * found[:, 0])
        return (mean, self._like_y(noise_scale(shift, factor) * found[:, 1])) if return_std else mean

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
        ends = self._in_batches(X, lambda predictive: torch.stack(predictive.interval(level), 1))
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
        x = features.x
        scale: Any = self._scale
        needed = n_samples * (96 * len(x) * scale.outputs + 32)
        check_memory(needed, CPU, f"{n_samples:,} samples of {len(x):,} rows", "Draw fewer.")
        newness = novelty(features, self._encoder.owners, self._ranges)
        effects = self._effects.on_outputs

        # Beside its values, a draw has a last layer for each output, and a slope for each column.
        step = batch_rows(scale.outputs * (4 * WIDTH + len(effects)), CPU)

        def draw_batch(kind: Any, count: int) -> torch.Tensor:
            outputs, noise = kind.sample_functions(x, count)
            slopes = effects.sqrt() * normal(x, count, *effects.shape)
            return scale.function_values(outputs + newness @ slopes, noise)

        def draw(kind: Any, count: int) -> torch.Tensor:
            return concatenate((draw_batch(kind, min(step, count - done)) for done in range(0, count, step)), count)

        random = check_random_state(random_state)
        with seeded(random.randint(2**31 - 1), CPU):
            return self._like_y(self._mixture.draws(n_samples, draw).permute(1, 2, 0))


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
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the committee, and return it.

        Parameters
        ----------
        X : data frame or array [rows, columns]
            Numbers, categories or dates in any units, with or without missing values.
        y : array, series or Targets
            Labels [rows] of any type, or several columns [rows, labels] of 0 and 1. `Targets` hold only numbers.
        sample_weight : array [rows], optional
            A weight of 2 gives the same fit as the row twice.
        """
        table = self._read_training_table(X, y)
        check_order(X, y, sample_weight)
        targets, self.classes_, self._label_type = read_labels(y)
        targets = weighted(targets, sample_weight, y)
        if self.class_weight is not None:
            targets = weighted(targets, self._class_weights(targets), None)
        scale = (Classes if self.has_class_labels else Labels)(len(self.classes_))
        self._fit_committee(table, targets, lambda _: [scale])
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
        return self._in_batches(X, lambda predictive: predictive.probs).numpy(force=True)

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
