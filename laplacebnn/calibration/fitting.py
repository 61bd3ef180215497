"""Fitting a `Calibration` to predictions of rows that they have not seen."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from scipy import optimize

from laplacebnn.core.memory import batch_rows
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.classification import ClassMixture
from laplacebnn.likelihoods.gaussian import Gaussian, GaussianMixture
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.general.mixture import OutputMixture
from laplacebnn.likelihoods.general.quadrature import student_log_prob

#: A calibration has from 3 to this many degrees of freedom. At the upper end the tails are taken as Gaussian.
MOST_DOF = 1000.0
#: A gain in log-likelihood of so many nats over all the rows is taken as more than chance.
CLEAR_GAIN = 3.0


class HeldOut(NamedTuple):
    """The prediction for a batch of rows that it has not seen, and their targets."""

    mixture: OutputMixture
    y: Targets


def calibrated(batches: Sequence[HeldOut], calibration: Calibration) -> Iterator[HeldOut]:
    """Yield the batches under `calibration`, in parts that are small enough to evaluate."""
    for mixture, y in batches:
        step = batch_rows(mixture.row_numel("log_prob"), y.device)
        for start in range(0, mixture.rows, step):
            rows = slice(start, start + step)
            part = mixture.take(rows)
            part.calibration = calibration
            yield HeldOut(part, y[rows])


def held_out_loss(batches: Sequence[HeldOut], calibration: Calibration) -> float:
    """Return the negative log-likelihood of all the batches under `calibration`, or infinity if it is NaN."""
    total = 0.0
    for mixture, y in calibrated(batches, calibration):
        total -= float((mixture.log_prob_of(y) * y.row_weights).sum(dtype=torch.float64))
    return total if math.isfinite(total) else math.inf


def minimize_on_log_scale(function: Callable[[float], float], low: float, high: float) -> tuple[float, float]:
    """Return the minimiser of `function` between two positive bounds, to a few percent, and the minimum."""
    result = optimize.minimize_scalar(
        lambda log: min(function(math.exp(log)), 1e100),
        bounds=(math.log(low), math.log(high)),
        options={"xatol": 0.03},
    )
    return math.exp(result.x), float(result.fun)


def can_calibrate(likelihood: Likelihood) -> bool:
    """Return whether a `Calibration` changes this likelihood's predictive distribution."""
    return likelihood.is_classification or (isinstance(likelihood, Gaussian) and likelihood.is_gaussian)


def calibrate(batches: Sequence[HeldOut], temperatures: tuple[float, float]) -> tuple[Calibration, float]:
    """Return the calibration with the least loss -sum_n ln p(y_n | x_n) on these batches, and the loss in nats.

    Classes get a temperature on their logits. Gaussian noise gets the spread and the tails of a Student-t. Any other
    likelihood is left uncalibrated.

    Parameters
    ----------
    batches : sequence of HeldOut
        As `predict_rows` gives them. Any calibration that they hold is ignored.
    temperatures : (float, float)
        The lowest and the highest temperature to try.
    """
    mixture = batches[0].mixture
    if isinstance(mixture, GaussianMixture):
        return _fit_tails(batches)
    if not isinstance(mixture, ClassMixture):
        return UNCALIBRATED, held_out_loss(batches, UNCALIBRATED)
    temperature, loss = minimize_on_log_scale(lambda value: held_out_loss(batches, Calibration(value)), *temperatures)
    return Calibration(temperature), loss


def _fit_tails(batches: Sequence[HeldOut]) -> tuple[Calibration, float]:
    """Fit a Student-t's scale and degrees of freedom by maximum likelihood."""
    terms = []
    squares = []
    for mixture, y in batches:
        assert isinstance(mixture, GaussianMixture)
        if not y.options:
            terms.append((*mixture.distances(y.values), mixture))
        by_component = ((y.values - mixture.means) / mixture.scales(y.sigma)).square()
        squares.append(mixture.average(by_component)[y.entry_weights > 0])
    n_targets = sum(float(y.entry_weights.sum()) for _, y in batches)
    is_plain = len(terms) == len(batches)

    def mean_loss(point: Sequence[float]) -> float:
        log_spread, inverse_dof = point
        if not is_plain:
            return held_out_loss(batches, Calibration(spread=math.exp(log_spread), dof=1 / inverse_dof)) / n_targets
        total = 0.0
        for distance, log_det, mixture in terms:
            dim = mixture.dim
            scaled = distance / math.exp(log_spread)
            log_probs = student_log_prob(scaled, log_det + dim * log_spread, dim, 1 / inverse_dof)
            total += float(mixture.log_average(log_probs).sum())
        return -total / n_targets

    typical = torch.cat(squares).median()
    # A target is far from all of its modes but one, so that a typical distance says little of them.
    start = math.log(max(2 * float(typical), 1e-12)) if batches[0].mixture.log_weights is None else 0.0
    bounds = [(start - 25, start + 25), (1 / MOST_DOF, 1 / 3)]
    log_spread, inverse_dof = optimize.minimize(mean_loss, [start, 0.1], bounds=bounds).x
    dof = math.inf if inverse_dof < 1.01 / MOST_DOF else 1 / float(inverse_dof)
    calibration = Calibration(spread=math.exp(log_spread), dof=dof)
    return calibration, held_out_loss(batches, calibration)
