"""The regressor and the classifier."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from numpy import ndarray
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, column_or_1d
from torch import Tensor, nn

from laplacebnn.core.runtime import unchanged_on_failure
from laplacebnn.data.inputs import check_unmasked
from laplacebnn.estimators.committee import Committee, is_long
from laplacebnn.estimators.preprocessing import Standardizer, as_array, as_numbers, canonical_sign, check_labels_present
from laplacebnn.likelihoods.bernoulli import Bernoulli
from laplacebnn.likelihoods.calibration import Calibration
from laplacebnn.likelihoods.categorical import Categorical
from laplacebnn.likelihoods.gaussian import Gaussian, noise_scale
from laplacebnn.likelihoods.mixture import OutputMixture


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

    kind = "BayesianMLPRegressor"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @unchanged_on_failure
    def fit(self, X: Any, y: Any) -> Self:
        """Fit to X [rows, columns] and y [rows] or [rows, outputs]."""
        x = self._read_training_inputs(X, y)
        targets = as_numbers(y, "y", ensure_2d=False)
        check_consistent_length(x, targets)
        self._flat = targets.ndim == 1
        targets = targets.reshape(len(x), -1)
        outputs = targets.shape[1]
        self._targets = Standardizer.of(targets, signed=False)
        self._fit_committee(x, self._targets.for_fitting(targets), outputs, Gaussian([10.0] * outputs))
        return self

    def _new_network(self, x: Tensor, y: Tensor, outputs: int, seed: int) -> nn.Module:
        """Return a start whose outputs change sign with the targets, so that the fit to -y mirrors the fit to y."""
        network: Any = super()._new_network(x, y, outputs, seed)
        signs = canonical_sign(y).where(y.any(0), 1)
        with torch.no_grad():
            network[-1].weight *= signs[:, None]
            network[-1].bias *= signs
        return network

    def _fit_calibration(self, x: Tensor, y: Tensor) -> Calibration:
        calibration = super()._fit_calibration(x, y)
        return replace(calibration, spread=calibration.spread * self._widening(x, y))

    def _widening(self, x: Tensor, y: Tensor) -> float:
        """Return the factor by which leave-one-out understates the variance.

        A row that is left out has still shaped the hidden units, and the more so the larger gamma / N is. On a wide
        table gamma is large because of the columns, which leaving a row out already allows for.
        """
        has_hidden_layer = len(self.posteriors_[0].model.function.slices) > 2
        if not (has_hidden_layer and is_long(x)):
            return 1.0
        gamma = sum(float(posterior.gamma.sum()) for posterior in self.posteriors_) / len(self.posteriors_)
        return (1 - min(gamma / y.numel(), 0.4)) ** -1.5

    def _in_user_units(self, mixture: Any) -> OutputMixture:
        scale = self._targets.scale[self._targets.scale != 0]
        if not (scale.square().isfinite() & scale.square().reciprocal().isfinite()).all():
            raise ValueError("y is so far from unit scale that its variance overflows. Rescale y, or use predict.")
        return mixture.rescaled(*self._targets)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the mean, and with `return_std` the standard deviation of a new target, noise included."""
        # The units are put back last, since a variance in the user's units may overflow where these two do not.
        standardised = self._predictive(X, transform=lambda mixture: mixture)
        column = 0 if self._flat else slice(None)
        mean = as_array(self._targets.mean + self._targets.scale * standardised.mean)[:, column]
        if not return_std:
            return mean
        return mean, as_array(noise_scale(*self._targets).abs() * standardised.std)[:, column]


class BayesianMLPClassifier(ClassifierMixin, Committee):
    """Networks with moderated class probabilities, tuned by the evidence and calibrated by leave-one-out.

    The parameters and attributes are those of `BayesianMLPRegressor`, with `classes_`, and a temperature as the
    calibration. By default there are two networks, or where the full structure is too costly one without ARD.
    y is one column of labels, or several columns of 0 and 1.
    """

    kind = "BayesianMLPClassifier"

    def _default_groups(self, full_structure: bool) -> tuple[str, ...]:
        return ("ard", "all") if full_structure else ("all",)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @unchanged_on_failure
    def fit(self, X: Any, y: Any) -> Self:
        """Fit to X [rows, columns] and y: labels of any type, or several columns of 0 and 1."""
        x = self._read_training_inputs(X, y)
        check_unmasked(y, "y")
        labels = np.asarray(y)
        check_consistent_length(x, labels)
        self._label_type = None
        if labels.ndim == 2 and labels.shape[1] > 1:
            marks = as_numbers(y, "y")
            if ((marks != 0) & (marks != 1)).any():
                raise ValueError("Several columns of y must hold only 0 and 1. Fit one classifier for each column.")
            self.classes_ = np.arange(marks.shape[1])
            self._label_type = labels.dtype.str
            self._fit_committee(x, marks, marks.shape[1], Bernoulli())
            return self
        labels = column_or_1d(labels, warn=True)
        check_labels_present(labels)
        check_classification_targets(labels)
        self.classes_, indices = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y has only one class, {self.classes_.tolist()[0]!r}. A classifier needs at least two.")
        self._fit_committee(x, torch.from_numpy(indices), len(self.classes_), Categorical())
        return self

    def predict_proba(self, X: Any) -> ndarray:
        """Return the probability of each of `classes_`, or of a 1 in each column of y."""
        return as_array(self.predictive(X).probs)

    def predict_log_proba(self, X: Any) -> ndarray:
        return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> ndarray:
        """Return the most probable label."""
        probs = self.predict_proba(X)
        if self._label_type is None:
            return self.classes_[probs.argmax(1)]
        return (probs > 0.5).astype(self._label_type)
