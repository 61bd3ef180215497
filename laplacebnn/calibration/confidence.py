"""A classifier's temperature: the best for its rows left out, up to the confidence that its network warrants."""

import math
from typing import Any

import torch
from scipy import optimize
from torch import Tensor

from laplacebnn.calibration.fitting import HeldOut, calibrate, calibrated, held_out_loss
from laplacebnn.calibration.reference import row_operations
from laplacebnn.likelihoods.categorical import MOST_PAIRED_CLASSES, rivals
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.general.mixture import mixture_of
from laplacebnn.model.problem import Problem
from laplacebnn.prediction.route import Route

#: With fewer labels than this, no temperature is set.
LEAST_LABELS = 16
HIGHEST_TEMPERATURE = 1000.0
#: The nats that the rows left out must gain by a temperature below the warranted one. One wrong label can give half.
LEAST_GAIN = 8.0


def warranted_temperature(batches: list[HeldOut], tolerance: float) -> float:
    """Return the temperature at which these predictions of training rows are as confident as the network warrants.

    Where classes separate well the likelihood is flat on one side of the mode, so the Gaussian spreads far into the
    other side, and the moderated probabilities fall well below the accuracy. A temperature on the logits leaves their
    covariance alone, so doubt still grows away from the data. A shortfall within `tolerance` is left as it is.
    """
    for mixture, _ in batches:
        mixture.means = mixture.means.double()
    own = [HeldOut(mixture_of(mixture.likelihood, mixture.means, None), y) for mixture, y in batches]
    target = _target_confidence(*_class_table(own, UNCALIBRATED))

    def shortfall(log_temperature: float) -> float:
        probs, _, shares = _class_table(batches, Calibration(math.exp(log_temperature)))
        return target - float(shares @ probs.amax(1))

    highest = math.log(HIGHEST_TEMPERATURE)
    if not shortfall(0) > tolerance:
        return 1.0
    if shortfall(highest) > 0:
        return HIGHEST_TEMPERATURE
    return math.exp(optimize.brentq(shortfall, 0, highest, xtol=1e-4))


def fit_temperature(left_out: list[HeldOut], lowest: float, warranted: float) -> Calibration:
    """Return the `warranted` temperature, unless the rows left out clearly call for a lower one.

    They cannot call for a higher one, since rows that separate would push it up for ever.
    """
    highest = Calibration(warranted)
    if warranted <= lowest:
        return highest
    best, loss = calibrate(left_out, (lowest, warranted))
    return best if loss < held_out_loss(left_out, highest) - LEAST_GAIN else highest


def accuracy(batches: list[HeldOut]) -> float:
    """Return the share of the labels that are the likeliest class."""
    probs, labels, shares = _class_table(batches, UNCALIBRATED)
    return float(shares @ (probs.argmax(1) == labels).double())


def _target_confidence(probs: Tensor, labels: Tensor, shares: Tensor) -> float:
    """Return the mean confidence to aim for, given the network's own probabilities [n, classes] of training labels.

    It is the network's own, but no more than its accuracy. A network that has memorised its rows is sure of them all,
    so there is also an allowance. As in a support vector machine, the rows nearest the boundary are those that could
    be misclassified if they were left out. The allowance is a third of their effective share, and at most 5%.
    """
    confidence, predicted = probs.max(1)
    doubt = 1 - confidence
    share_near_boundary = float((shares @ doubt).square() / (shares @ doubt.square()).clamp(min=1e-300))
    allowance = min(share_near_boundary / 3, 0.05)
    return min(float(shares @ confidence), float(shares @ (predicted == labels).double()), 1 - allowance)


def affordable_rows(problem: Problem, route: Route) -> int:
    """Return 256 rows, up to 1,024 for a small network, or fewer if pairs of logits or backward passes take long."""
    output = problem.example_output[0]
    wanted = min(1024, max(256, 2**27 // row_operations(problem)))
    rows = min(wanted, 2**25 // (output.numel() * rivals(output.shape[-1])))
    if route.by_products:
        return max(rows, 1) if output.shape[-1] > MOST_PAIRED_CLASSES else rows  # one sequence has many labels
    if route.kept.per_direction:
        by_weights = max(2 * LEAST_LABELS, 2**32 // problem.network.module_size)
        rows = min(rows, 2**13 // output.numel(), by_weights)
    return rows


def _class_table(batches: list[HeldOut], calibration: Calibration) -> tuple[Tensor, ...]:
    """Return the probabilities [n, classes] under `calibration`, the labels [n], and their shares of the weight."""
    likelihood: Any = batches[0].mixture.likelihood
    tables = [likelihood.weighted_class_table(mixture.probs(), y) for mixture, y in calibrated(batches, calibration)]
    probs, labels, weights = map(torch.cat, zip(*tables))
    return probs, labels, weights / weights.sum()
