"""A temperature that undoes a linearised classifier's underconfidence, found from its training rows alone."""

import math
from typing import Any

import torch
from scipy import optimize
from torch import Tensor

from laplacebnn.calibration.fitting import HeldOut, calibrated
from laplacebnn.core.errors import TooLargeError
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.likelihoods.categorical import MOST_PAIRED_CLASSES, rivals
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.general.mixture import mixture_of
from laplacebnn.model.problem import Problem
from laplacebnn.prediction.linearised import covariance_numel, linearised_mixture, predicts_by_products

#: About this many training rows set the temperature. With fewer labels than the least, none is set.
CONFIDENCE_ROWS = 256
LEAST_LABELS = 16
#: Limits on the work: the pairs of logits in those rows, the backward passes for their Jacobians, and the rows
#: times the weights that those go through.
MOST_PAIRS = 2**25
MOST_BACKWARD_PASSES = 2**13
MOST_WEIGHTS_PASSED = 2**32
#: The most that `_target_confidence` allows for errors that the training rows do not show.
LARGEST_ALLOWANCE = 0.05
HIGHEST_TEMPERATURE = 1000.0


def match_confidence(quadratic: LocalQuadratic, problem: Problem, tolerance: float) -> Calibration:
    """Return the temperature at which the predictive is as confident on the training rows as the network warrants.

    Where classes separate well the likelihood is flat on one side of the mode, so the Gaussian spreads far into the
    other side, and the moderated probabilities fall well below the accuracy. A temperature on the logits leaves their
    covariance alone, so doubt still grows away from the data. A shortfall within `tolerance` is left as it is.
    """
    rows = _affordable_rows(quadratic, problem)
    batches = _predict(quadratic, problem, rows) if rows else []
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
    be misclassified if they were left out. A third of their effective number is taken to be.
    """
    confidence, predicted = probs.max(1)
    doubt = 1 - confidence
    share_near_boundary = float((shares @ doubt).square() / (shares @ doubt.square()).clamp(min=1e-300))
    allowance = min(share_near_boundary / 3, LARGEST_ALLOWANCE)
    return min(float(shares @ confidence), float(shares @ (predicted == labels).double()), 1 - allowance)


def _affordable_rows(quadratic: LocalQuadratic, problem: Problem) -> int:
    output = problem.example_output[0]
    rows = min(CONFIDENCE_ROWS, MOST_PAIRS // (output.numel() * rivals(output.shape[-1])))
    if predicts_by_products(quadratic, problem.example_batch.x, output.numel()):
        return max(rows, 1) if output.shape[-1] > MOST_PAIRED_CLASSES else rows  # one sequence has many labels
    if quadratic.curvature.jacobians.numel(quadratic.model.weights, problem.example_batch.x).per_direction:
        by_weights = max(2 * LEAST_LABELS, MOST_WEIGHTS_PASSED // problem.network.module_size)
        rows = min(rows, MOST_BACKWARD_PASSES // output.numel(), by_weights)
    return rows


def _predict(quadratic: LocalQuadratic, problem: Problem, rows: int) -> list[HeldOut]:
    """Return the linearised predictions, in float64, for about this many of the training rows."""
    try:
        row_numel = covariance_numel(quadratic, problem.example_batch.x, problem.example_output[0].numel())
    except TooLargeError:  # such a posterior has no linearised predictive to calibrate
        return []
    step = problem.network.batch_rows(problem.row_numel + row_numel)
    batches = []
    for batch in problem.sample(rows):
        for x, y in problem.split(batch, step):
            mixture = linearised_mixture(quadratic, x)
            mixture.means = mixture.means.double()
            batches.append(HeldOut(mixture, y))
    return batches


def _class_table(batches: list[HeldOut], calibration: Calibration) -> tuple[Tensor, ...]:
    """Return the probabilities [n, classes] under `calibration`, the labels [n], and their shares of the weight."""
    likelihood: Any = batches[0].mixture.likelihood
    tables = [likelihood.weighted_class_table(mixture.probs(), y) for mixture, y in calibrated(batches, calibration)]
    probs, labels, weights = map(torch.cat, zip(*tables))
    return probs, labels, weights / weights.sum()
