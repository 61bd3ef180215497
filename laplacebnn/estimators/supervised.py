"""The regressor and the classifier."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from numpy import ndarray
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, column_or_1d
from torch import Tensor

from laplacebnn.core.runtime import unchanged_on_failure
from laplacebnn.estimators.committee import ROWS_PER_COLUMN, Committee
from laplacebnn.estimators.preprocessing import Standardizer, as_array, check_labels_present, numbers
from laplacebnn.likelihoods.categorical import Bernoulli, Categorical
from laplacebnn.likelihoods.gaussian import Gaussian
from laplacebnn.prediction.forecast import Calibration, Forecast
from laplacebnn.prediction.normal import NormalForecast


class BayesianMLPRegressor(RegressorMixin, Committee):
    """A committee of networks with error bars, tuned by the evidence and calibrated by leave-one-out.

    Parameters
    ----------
    hidden : sequence of int
        The width of each hidden layer.
    activation : str
        As in `mlp`.
    n_members : int, default 3
        The networks, which take the prior groups "ard", "all" and "tensor" in turn.
    structure : "auto", or as in `Laplace`
        "auto" takes the full curvature where that is affordable.
    calibrate : bool
        Fit Student-t tails to the training rows, each predicted as if left out.
    n_jobs : int, optional
        Processes, each of which fits one network at a time.
    verbose : bool
        Show a bar once a fit has lasted more than a moment.
    random_state : int, optional

    Attributes
    ----------
    relevance_ : dict of column names to float
    posteriors_ : list
        Each network's Laplace posterior, on standardised columns and targets, without the calibration.
    calibration_ : Calibration
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @unchanged_on_failure
    def fit(self, X: Any, y: Any) -> Self:
        """X is [rows, columns], and y is [rows] or [rows, outputs]."""
        x, targets = self._read_training_inputs(X, y), numbers(y, "y", ensure_2d=False)
        check_consistent_length(x, targets)
        self._flat, targets = targets.ndim == 1, targets.reshape(len(x), -1)
        self._targets, outputs = Standardizer.of(targets), targets.shape[1]
        self._fit_members(x, self._targets.for_fitting(targets), outputs, Gaussian([10.0] * outputs))
        return self

    def _calibration(self, x: Tensor, y: Tensor) -> Calibration:
        """A row that is left out has still shaped the hidden units, and the more so the larger gamma / N is."""
        found = super()._calibration(x, y)
        share = sum(float(post.gamma.sum()) for post in self.posteriors_) / len(self.posteriors_) / y.numel()
        hidden = len(self.posteriors_[0].model.function.slices) > 2
        # On a wide table gamma is large because of the columns, which leaving a row out already allows for.
        long = len(x) >= ROWS_PER_COLUMN * x.shape[1]
        return replace(found, spread=found.spread * (1 - min(share, 0.4)) ** -1.5) if hidden and long else found

    def _in_given_units(self, forecast: Forecast) -> Forecast:
        assert isinstance(forecast, NormalForecast) and forecast.covariance is not None
        centre, scale = self._targets
        scale = scale.where(scale != 0, 1e-8 * centre.abs().clamp(min=1))
        groups = scale.view(forecast.covariance.shape[2:4])
        forecast.betas = 1 / (forecast.noise_variance()[:, 0] * scale.square())
        forecast.centre = centre + self._targets.scale * forecast.centre
        forecast.covariance = forecast.covariance * groups[:, None] * groups[..., None]
        return forecast

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean, and with `return_std` the standard deviation of a new target, noise included."""
        predictive = self.predictive(X)
        column = 0 if self._flat else slice(None)
        mean = as_array(predictive.mean[:, column])
        return (mean, as_array(predictive.std[:, column])) if return_std else mean


class BayesianMLPClassifier(ClassifierMixin, Committee):
    """Networks with moderated class probabilities, tuned by the evidence and calibrated by leave-one-out.

    The parameters and attributes are those of `BayesianMLPRegressor`, with `classes_`, and a temperature as the
    calibration. By default there are two networks, or where the full structure is too costly one without ARD.
    y is one column of labels, or several columns of 0 and 1.
    """

    def _default_groups(self, small: bool) -> tuple[str, ...]:
        return ("ard", "all") if small else ("all",)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @unchanged_on_failure
    def fit(self, X: Any, y: Any) -> Self:
        """X is [rows, columns]. y is labels of any type, or several columns of 0 and 1."""
        x, labels = self._read_training_inputs(X, y), np.asarray(y)
        check_consistent_length(x, labels)
        self._label_type = None
        if labels.ndim == 2 and labels.shape[1] > 1:
            marks = numbers(y, "y")
            if ((marks != 0) & (marks != 1)).any():
                raise ValueError("Several columns of y must hold only 0 and 1. Fit one classifier for each column.")
            self.classes_, self._label_type = np.arange(marks.shape[1]), labels.dtype.str
            self._fit_members(x, marks, marks.shape[1], Bernoulli())
            return self
        labels = column_or_1d(labels, warn=True)
        check_labels_present(labels)
        check_classification_targets(labels)
        self.classes_, indices = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y has only one class, {self.classes_.tolist()[0]!r}. A classifier needs at least two.")
        self._fit_members(x, torch.from_numpy(indices), len(self.classes_), Categorical())
        return self

    def predict_proba(self, X: Any) -> ndarray:
        """The probability of each of `classes_`, or of a 1 in each column of y."""
        return as_array(self.predictive(X).probs)

    def predict_log_proba(self, X: Any) -> ndarray:
        return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> ndarray:
        """The most probable label."""
        probs = self.predict_proba(X)
        return self.classes_[probs.argmax(1)] if self._label_type is None else (probs > 0.5).astype(self._label_type)
