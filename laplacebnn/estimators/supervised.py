"""The regressor and the classifier."""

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
from laplacebnn.core.random import normal, seeded, uniform
from laplacebnn.core.runtime import unchanged_on_failure
from laplacebnn.data.targets import Targets, check_same_order
from laplacebnn.estimators.committee import Committee
from laplacebnn.estimators.preprocessing import as_array
from laplacebnn.estimators.responses import read_labels, read_numbers, weighted
from laplacebnn.estimators.scales import TARGETS, Classes, Labels, Real, candidate_scales
from laplacebnn.likelihoods.gaussian import noise_scale


class BayesianMLPRegressor(RegressorMixin, Committee):
    """A committee of networks with error bars, for a table as it is. Print a fitted one to see what it did.

    Parameters
    ----------
    hidden : "auto", or sequence of int
        The width of each hidden layer of the evidence networks. If this or `n_members` is given, the committee has
        only those networks, and no deep or wide ones.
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

    Attributes
    ----------
    target_ : "real", "positive" or "count"
    relevance_ : dict of column names to float
    posteriors_ : list
        Each evidence network's Laplace posterior, without the calibration. It takes `standardise(X)`, and predicts
        the standardised targets, their standardised logarithms, or the counts.
    calibration_ : Calibration
        That of the evidence networks.
    """

    kind = "BayesianMLPRegressor"
    target = "auto"  # for pickles that were made without it

    def __init__(
        self,
        hidden: Any = "auto",
        *,
        target: str = "auto",
        activation: str = "tanh",
        n_members: int | None = None,
        structure: Any = "auto",
        calibrate: bool = True,
        n_jobs: int | None = None,
        verbose: bool = True,
        random_state: Any = None,
    ) -> None:
        super().__init__(
            hidden,
            activation=activation,
            n_members=n_members,
            structure=structure,
            calibrate=calibrate,
            n_jobs=n_jobs,
            verbose=verbose,
            random_state=random_state,
        )
        self.target = target

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @unchanged_on_failure
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X [rows, columns] and y [rows] or [rows, outputs], which may be `Targets`.

        A `sample_weight` of 2 gives the same fit as the row twice.
        """
        check_choice("target", self.target, TARGETS)
        table = self._read_training_table(X, y)
        check_same_order(X, y)
        targets, self._flat = read_numbers(y)
        self._fit_committee(table, weighted(targets, sample_weight, y), partial(candidate_scales, self.target))
        return self

    @property
    def target_(self) -> str:
        """The scale that the fit took."""
        check_is_fitted(self, "posteriors_")
        return self._scale.name

    def _like_y(self, values: torch.Tensor) -> ndarray:
        return as_array(values[:, 0] if self._flat else values)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the mean, and with `return_std` the standard deviation of a new target, noise included.

        On the log scale they are those of a log-normal, and the mean leaves out the uncertainty of the weights.
        """
        features = self._features(X)
        scale = self._scale
        # Plain units are put back last, since a variance in the user's units may overflow where these two do not.
        units = scale.standardizer if type(scale) is Real else None
        predictive = self._predictive(features, in_user_units=units is None)
        shift, factor = (torch.zeros(()), torch.ones(())) if units is None else units
        mean = self._like_y(shift + factor * predictive.mean)
        return (mean, self._like_y(noise_scale(shift, factor) * predictive.std)) if return_std else mean

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R^2, averaged over the outputs. Of `Targets` it takes the weights, and leaves out the limits."""
        targets = weighted(read_numbers(y)[0], sample_weight, y)
        predictions = self.predict(X)
        weights = targets.entry_weights * targets.is_measured
        columns = zip(targets.values.T, predictions.reshape(len(predictions), -1).T, weights.T, strict=True)
        return float(np.mean([r2_score(true, found, sample_weight=weight) for true, found, weight in columns]))

    def predict_interval(self, X: Any, level: float = 0.95) -> tuple[ndarray, ndarray]:
        """Return the lower and upper ends of the central interval of a new target, each shaped like `predict`'s."""
        lower, upper = self.predictive(X).interval(level)
        return self._like_y(lower), self._like_y(upper)

    @torch.no_grad()
    @on_cpu()
    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> ndarray:
        """Draw whole functions, joint over the rows and with no noise: [rows, n_samples] or [rows, outputs, n_samples].

        Each is a draw of the mean of the target.
        """
        check_count("n_samples", n_samples)
        features = self._features(X)
        x = features.x
        scale: Any = self._scale
        needed = 64 * n_samples * len(x) * scale.outputs
        check_memory(needed, CPU, f"{n_samples:,} samples of {len(x):,} rows", "Draw fewer.")
        functions = x.new_empty(n_samples, len(x), scale.outputs)
        novelty = self._novelty(features)
        random = check_random_state(random_state)
        with seeded(random.randint(2**31 - 1), CPU):
            kinds, weights = zip(*self._stack.kinds)
            chosen = torch.bucketize(uniform(x, n_samples), x.new_tensor(weights[:-1]).cumsum(0))
            for index, kind in enumerate(kinds):
                own = chosen == index
                if count := int(own.sum()):
                    outputs, noise = kind.sample_functions(x, count)
                    slopes = self._effects.on_outputs.sqrt() * normal(x, count, *self._effects.on_outputs.shape)
                    functions[own] = scale.function_values(outputs + novelty @ slopes, noise)
        return self._like_y(functions.permute(1, 2, 0))


class BayesianMLPClassifier(ClassifierMixin, Committee):
    """A committee of networks with moderated class probabilities, for a table as it is.

    The parameters and attributes are those of `BayesianMLPRegressor`, with `classes_`, and a temperature as the
    calibration. There are up to two evidence networks, or where the full structure is too costly one without ARD.
    y is one column of labels, or several columns of 0 and 1.

    Parameters
    ----------
    class_weight : "balanced", or dict of labels to weights, optional
        It multiplies `sample_weight`. The probabilities then refer to the weighted frequencies of the classes.
    """

    kind = "BayesianMLPClassifier"
    class_weight = None  # for pickles that were made without it

    def __init__(
        self,
        hidden: Any = "auto",
        *,
        class_weight: Any = None,
        activation: str = "tanh",
        n_members: int | None = None,
        structure: Any = "auto",
        calibrate: bool = True,
        n_jobs: int | None = None,
        verbose: bool = True,
        random_state: Any = None,
    ) -> None:
        super().__init__(
            hidden,
            activation=activation,
            n_members=n_members,
            structure=structure,
            calibrate=calibrate,
            n_jobs=n_jobs,
            verbose=verbose,
            random_state=random_state,
        )
        self.class_weight = class_weight

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @unchanged_on_failure
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X [rows, columns] and y: labels of any type, several columns of 0 and 1, or `Targets` of numbers."""
        table = self._read_training_table(X, y)
        check_same_order(X, y)
        targets, self.classes_, self._label_type = read_labels(y)
        targets = weighted(targets, sample_weight, y)
        if self.class_weight is not None:
            targets = weighted(targets, self._class_weights(targets), None)
        scale = (Classes if self._has_class_labels else Labels)(len(self.classes_))
        self._fit_committee(table, targets, lambda _: [scale])
        return self

    def _class_weights(self, targets: Any) -> ndarray:
        """Return the weight of each row's class. "balanced" gives the classes equal sums of the rows' weights."""
        labels = targets.values.numpy()
        if not self._has_class_labels:
            return compute_sample_weight(self.class_weight, labels.astype(int))
        if self.class_weight != "balanced":
            return compute_sample_weight(self.class_weight, self.classes_[labels])
        totals = np.bincount(labels, targets.row_weights.numpy())
        return (totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, 1))[labels]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy. Of `Targets` it takes the rows' weights."""
        if isinstance(y, Targets):
            sample_weight = weighted(y, sample_weight, None).row_weights.numpy()
            y = y.values.nan_to_num(0).numpy()
        return super().score(X, y, sample_weight)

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
