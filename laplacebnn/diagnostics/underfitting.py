"""Signs that a posterior fits its training rows badly, found by comparing it with the mode.

The mode may overfit, so it counts against a posterior only by what it predicts of rows that it has not seen.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from laplacebnn.core.errors import warn
from laplacebnn.core.random import seeded
from laplacebnn.data.batch import Batch
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.likelihoods.noise import as_noise, beta_in_range
from laplacebnn.model.data_checks import check_likelihood_fits
from laplacebnn.model.joints import make_log_joint
from laplacebnn.model.log_joint import LogJoint
from laplacebnn.model.model import Model
from laplacebnn.model.network_log_joint import NetworkLogJoint
from laplacebnn.model.problem import Problem
from laplacebnn.optimize.starting import find_whitening

FOLDS = 5
#: A posterior underfits if it loses this many nats to the mode on each target.
MAX_LOSS = 0.3
#: No difference counts that is below this many nats over all the targets, since chance could explain it.
CHANCE_NATS = 5.0


def check_fit(name: str, log_joint: LogJoint, draw: Callable[[int], Tensor], start: Tensor, remedy: str) -> None:
    """Warn if a posterior's residuals are too large for beta, or if it predicts its rows far worse than the mode.

    Parameters
    ----------
    name, remedy : str
        The method's name, and the advice for when the method is at fault.
    draw : callable
        Maps a count to that many of the posterior's points, [count, P].
    start : Tensor [P]
        The point near the mode at which the method started.
    """
    if not isinstance(log_joint, NetworkLogJoint):
        return
    model = log_joint.model
    problem = log_joint.problem
    likelihood = model.likelihood
    # The draws may cost 1,000 minibatches, and hold 2^24 numbers.
    affordable = min(1000 / log_joint.n_batches, 2**24 / (model.dim + problem.row_numel))
    with torch.no_grad(), seeded(0, model.device):
        points = draw(max(16, min(256, int(affordable))))
    start = model.at_point(start).weights
    if check_likelihood_fits(problem, model.replace(weights=start)):
        return
    error, of_mean = log_joint.predictive_fit(points)
    of_start = problem.statistics(likelihood, start)

    ratio = _residual_ratio(likelihood, of_mean)
    if ratio > 4:  # the residuals are twice the noise
        if _residual_ratio(likelihood, of_start) > ratio / 2:
            remedy = "Lower beta, or fit Laplace first and pass its model, which has the beta that the evidence chose."
        warn(
            f"{name}'s residuals on the training rows are {math.sqrt(ratio):.1f} times the noise that beta allows, "
            f"so its error bars are too narrow. {remedy}"
        )
        return

    if (loss := loss_beyond_chance(model, problem, float(error), of_start)) is not None:
        warn(
            f"{name} underfits: it predicts its own training rows worse than the mode predicts new ones, by "
            f"{loss:.2f} nats a target. {remedy}"
        )


def loss_beyond_chance(model: Model, problem: Problem, error: float, of_mode: LossStatistics) -> float | None:
    """Return the nats a target by which a training `error` trails the mode's held-out one, if they count."""
    n_targets = float(of_mode.count.sum())
    allowed = max(MAX_LOSS * n_targets, CHANCE_NATS)
    if error - model.likelihood.error(of_mode) <= allowed:
        return None
    held_out = _held_out(model, problem, of_mode)
    if held_out is None or error - model.likelihood.error(held_out) <= allowed:
        return None
    return float(error - model.likelihood.error(held_out)) / n_targets


def beta_of_missed_signal(start: Model, problem: Problem, learned: Tensor) -> Tensor | None:
    """Return the betas of the mode's held-out residuals if the `learned` ones take signal for noise, or else None.

    The search for the mode begins at the weights of `start`.
    """
    likelihood = start.likelihood
    statistics = problem.statistics(likelihood, start.weights)
    if not statistics.hold_at_any_beta:
        return None
    count = statistics.count
    # Three times as large, and more where the targets are so few that chance could explain that.
    clearly_larger = (3 + 4 * CHANCE_NATS / count) * learned
    best = learned
    trial = 10 * learned
    for _ in range(3):
        model = start.replace(beta=trial)
        fitted = problem.statistics(likelihood, mode_weights(model, problem))
        if not (_best_betas(likelihood, fitted) > clearly_larger).any():
            break
        held_out = _held_out(model, problem, fitted)
        if held_out is None:
            return None
        found = _best_betas(likelihood, held_out)
        best = best.maximum(found)
        if (found <= learned).all() or (found / trial).log().abs().max() < math.log(2):
            break
        trial = found
    return best if (best > clearly_larger).any() else None


def _residual_ratio(likelihood: Likelihood, statistics: LossStatistics) -> float:
    """Return the largest ratio of the residuals' variance to 1 / beta. It is 0 where chance could explain that."""
    if not (likelihood.has_beta and statistics.hold_at_any_beta):
        return 0.0
    ratio = likelihood.betas(statistics.total.device) / _best_betas(likelihood, statistics)
    nats = statistics.count * (ratio - 1 - ratio.log()) / 2
    return float(ratio.where(nats > CHANCE_NATS, 0).max())


def _best_betas(likelihood: Likelihood, statistics: LossStatistics) -> Tensor:
    """Return the betas under which these residuals are most likely. Student-t noise takes several steps of EM."""
    noise = as_noise(likelihood)
    for _ in range(1 if noise.is_gaussian else 50):
        noise = noise.with_beta(beta_in_range(noise.best_betas(statistics), statistics.total.dtype))
    return noise.betas(statistics.total.device)


def mode_weights(model: Model, problem: Problem) -> Tensor:
    """Return the weights at the mode, or on the way to it, as a method finds them for its start."""
    model = model.changed(likelihood_prior=None)
    with seeded(0, model.device):
        return model.at_point(find_whitening(make_log_joint(model, problem), dense=False).loc).weights


def _held_out(model: Model, problem: Problem, fitted: LossStatistics) -> LossStatistics | None:
    """Return the mode's statistics on rows that it has not seen, by cross-validation, or None if there is no table.

    `fitted` are its statistics on the rows that it has seen.
    """
    if fitted.count.sum() >= 10 * model.dim:  # the mode can hardly overfit, so those rows stand in for new ones
        return fitted
    has_folds = problem.data.full_batch is not None and problem.data.rows >= FOLDS and not problem.network.rows_interact
    if not has_folds or "predictions" not in model.defaults.checks:
        return None
    splits = ((_part(problem, fold, inside=True), _part(problem, fold, inside=False)) for fold in range(FOLDS))
    first, *rest = (test.statistics(model.likelihood, mode_weights(model, train)) for test, train in splits)
    return sum(rest, first)


def _part(problem: Problem, fold: int, inside: bool) -> Problem:
    """Return the problem on the rows of one fold, or on all the others."""

    def select(batch: Batch) -> Batch:
        in_fold = torch.arange(len(batch.y), device=batch.y.device) % FOLDS == fold
        return batch.take((in_fold == inside).nonzero()[:, 0])

    data = problem.data.map_batches(select, problem.data.rows, math.inf)
    assert data is not None
    return problem.with_data(data)
