"""How well class probabilities match the labels."""

from typing import Any

from torch import Tensor

from laplacebnn.prediction.predictive import Predictive

BINS = 15


def labelled_probs(predictive: Predictive, y: Any) -> tuple[Tensor, Tensor]:
    """Return the probabilities [n, classes] and the label [n] of every target that counts."""
    likelihood = predictive._likelihood
    probs = predictive.probs.detach().movedim(likelihood.class_dim or -1, -1)
    return likelihood.class_table(probs, predictive.targets(y))


def reliability(probs: Tensor, labels: Tensor, bins: int = BINS) -> tuple[Tensor, Tensor, Tensor]:
    """Bin the rows by their top class's probability. Return each occupied bin's count, confidence and accuracy."""
    confidence, predicted = probs.double().max(1)
    bin_of_row = (bins * confidence).long().clamp(max=bins - 1)
    counts = bin_of_row.bincount(None, bins)
    total_confidence = bin_of_row.bincount(confidence, bins)
    total_correct = bin_of_row.bincount((predicted == labels).double(), bins)
    occupied = counts > 0
    return counts[occupied], total_confidence[occupied] / counts[occupied], total_correct[occupied] / counts[occupied]


def calibration_error(probs: Tensor, labels: Tensor) -> float:
    """Return the expected calibration error: the mean gap between confidence and accuracy, over the bins' rows."""
    counts, confidence, accuracy = reliability(probs, labels)
    return float((counts * (confidence - accuracy).abs()).sum() / counts.sum())
