"""A temperature that undoes a linearised classifier's underconfidence, found from its training rows alone."""

import math
from typing import Any

import torch
from scipy import optimize
from torch import Tensor

from laplacebnn.calibration.fitting import HeldOut, calibrated
from laplacebnn.calibration.held_out import predict_rows
from laplacebnn.core.errors import TooLargeError
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.likelihoods.categorical import MOST_PAIRED_CLASSES, rivals
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.general.mixture import mixture_of
from laplacebnn.model.problem import Problem
from laplacebnn.prediction.linearised import Linearised
from laplacebnn.prediction.route import Route

#: With fewer labels than this, no temperature is set.
LEAST_LABELS = 16
HIGHEST_TEMPERATURE = 1000.0


def match_confidence(quadratic: LocalQuadratic, problem: Problem, tolerance: float) -> Calibration:
    """Return the temperature at which the predictive is as confident on the training rows as the network warrants.

    Where classes separate well the likelihood is flat on one side of the mode, so the Gaussian spreads far into the
    other side, and the moderated probabilities fall well below the accuracy. A temperature on the logits leaves their
    covariance alone, so doubt still grows away from the data. A shortfall within `tolerance` is left as it is.
    """
    try:
        route = Route.of_problem(quadratic, problem)
    except TooLargeError:  # such a posterior has no linearised predictive to calibrate
        return UNCALIBRATED
    rows = _affordable_rows(problem, route)
    batches = list(predict_rows(Linearised(quadratic), problem.sample(rows), route)) if rows else []
    for mixture, _ in batches:
        mixture.means = mixture.means.double()
    if sum(float(y.entry_weights.sum()) for _, y in batches) < LEAST_LABELS:
        return UNCALIBRATED
    likelihood = quadratic.model.likelihood
    own = [HeldOut(mixture_of(likelihood, mixture.means, None), y) for mixture, y in batches]
    target = _target_confidence(*_class_table(own, UNCALIBRATED))

    def shortfall(log_temperature: float) -> float:
        probs, _, shares = _class_table(batches, Calibration(math.exp(log_temperature)))
        return target - float(shares @ probs.amax(1))

    highest = math.log(HIGHEST_TEMPERATURE)
    if not shortfall(0) > tolerance:
        return UNCALIBRATED
    if shortfall(highest) > 0:
        return Calibration(HIGHEST_TEMPERATURE)
    return Calibration(math.exp(optimize.brentq(shortfall, 0, highest, xtol=1e-4)))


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


def _affordable_rows(problem: Problem, route: Route) -> int:
    """Return up to 256 rows, or fewer where their pairs of logits or their backward passes would take too long."""
    output = problem.example_output[0]
    rows = min(256, 2**25 // (output.numel() * rivals(output.shape[-1])))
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
