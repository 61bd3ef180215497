"""How well class probabilities match the labels, and how often intervals cover the targets."""

from typing import Any

from torch import Tensor

from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.base import is_discrete
from laplacebnn.likelihoods.general.tails import TINY, allowed_range
from laplacebnn.prediction.predictive import Predictive

BINS = 15


def labelled_probs(predictive: Predictive, y: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return the probabilities [n, classes], the label [n] and the weight [n] of every target that counts."""
    likelihood: Any = predictive.likelihood
    probs = predictive.probs.detach().movedim(likelihood.class_dim or -1, -1)
    return likelihood.weighted_class_table(probs, predictive.read_targets(y))


def reliability(probs: Tensor, labels: Tensor, weights: Tensor, bins: int = BINS) -> tuple[Tensor, Tensor, Tensor]:
    """Bin the rows by their top class's probability. Return each occupied bin's count, confidence and accuracy."""
    confidence, predicted = probs.double().max(1)
    bin_of_row = (bins * confidence).long().clamp(max=bins - 1)
    counts = bin_of_row.bincount(weights, bins)
    total_confidence = bin_of_row.bincount(weights * confidence, bins)
    total_correct = bin_of_row.bincount(weights * (predicted == labels), bins)
    occupied = counts > 0
    return counts[occupied], total_confidence[occupied] / counts[occupied], total_correct[occupied] / counts[occupied]


def calibration_error(probs: Tensor, labels: Tensor, weights: Tensor) -> float:
    """Return the expected calibration error: the mean gap between confidence and accuracy, over the bins' rows."""
    counts, confidence, accuracy = reliability(probs, labels, weights)
    return float((counts * (confidence - accuracy).abs()).sum() / counts.sum())


def cdf_ranges(predictive: Predictive, y: Targets) -> tuple[Tensor, Tensor]:
    """Return the predicted probability below all the values that each target allows, and that up to their end.

    The two differ for a count, a limit or an interval. `y` is as `read_targets` returns it.
    """

    def cdf(values: Tensor) -> Tensor:
        return predictive.evaluate("cdf", y=y.with_values(values)).double()

    return allowed_range(cdf, y, is_discrete(predictive.likelihood, predictive.example_output))


def coverage(predictive: Predictive, y: Any, level: float) -> tuple[Tensor, Tensor]:
    """Return whether each target is in its central interval of this level, and its weight. Both are flat.

    A target's interval includes its sigma. For a limit, the result is the probability that the true value is inside.
    Leaving the limits out would keep only the values on one side of them.
    """
    y = predictive.read_targets(y)
    if y.sigma is not None:
        covered = (predictive.evaluate("cdf", y=y) - 0.5).abs() <= level / 2
    else:
        lower, upper = predictive.given(y.conditions).interval(level)
        covered = (lower <= y.values) & (y.values <= upper)
    shares = covered.double()
    if y.censored is not None:
        low, high = cdf_ranges(predictive, y)
        inside = high.clamp(max=(1 + level) / 2) - low.clamp(min=(1 - level) / 2)
        shares = (inside.clamp(min=0) / (high - low).clamp(min=TINY)).where(y.censored, shares)
    return shares.detach().flatten(), y.entry_weights.double().flatten()


def weighted_mean(values: Tensor, weights: Tensor) -> float:
    """Return the mean of flat values. It is NaN if every weight is 0."""
    return float((weights * values.where(weights > 0, 0)).sum() / weights.sum())
