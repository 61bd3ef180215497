"""How well class probabilities match the labels."""

from typing import Any

import torch
from torch import Tensor

from laplacebnn.likelihoods.categorical import Categorical
from laplacebnn.prediction.predictive import Predictive

BINS = 15


def labelled_probs(predictive: Predictive, y: Any) -> tuple[Tensor, Tensor]:
    """Probabilities [n, C] and the label [n] of every target that counts. A Bernoulli label is two classes."""
    likelihood, probs, labels = predictive._likelihood, predictive.probs.detach(), predictive.targets(y).flatten()
    if not isinstance(likelihood, Categorical):
        return torch.stack([1 - probs.flatten(), probs.flatten()], 1), labels.long()
    probs = probs.movedim(likelihood.class_dim or -1, -1).flatten(0, -2)
    counted = labels != likelihood.ignore_index
    return probs[counted], labels[counted]


def reliability(probs: Tensor, labels: Tensor, bins: int = BINS) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean confidence and accuracy of the top class, in each occupied bin of confidence."""
    confidence, guess = probs.double().max(1)
    place = (bins * confidence).long().clamp(max=bins - 1)
    counts, believed, right = (place.bincount(w, bins) for w in (None, confidence, (guess == labels).double()))
    used = counts > 0
    return counts[used], believed[used] / counts[used], right[used] / counts[used]


def calibration_error(probs: Tensor, labels: Tensor) -> float:
    counts, confidence, accuracy = reliability(probs, labels)
    return float((counts * (confidence - accuracy).abs()).sum() / counts.sum())
