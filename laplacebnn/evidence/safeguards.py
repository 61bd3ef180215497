"""Cures for the known failures of the evidence loop. Each wraps its `update` or its `stop`, or takes its result."""

import itertools
import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.evidence.loop import Step
from laplacebnn.evidence.updates import MacKayUpdate, chosen, log_change
from laplacebnn.likelihoods.noise import has_default_beta
from laplacebnn.model.data_checks import DataMoments
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem
from laplacebnn.optimize.base import TOLERANCE, OptimizeResult
from laplacebnn.optimize.objective import Objective

#: The evidence has peaked after this many rounds without a gain of `GAIN` nats.
PATIENCE = 10
GAIN = 0.1
TIED_ROUNDS = 10
#: The tolerance of a search that may yet be rejected, in nats for each well-determined weight.
LOOSE_TOLERANCE = 0.005
MAX_CLIMBS = 6
#: An input whose removal would raise E by more than this many nats is not worth a trial without it.
NEEDED_INPUT = 15.0
#: A start with little noise has this beta, for targets of unit variance.
HIGH_BETA = 100.0
#: Above this beta, for targets of unit size, their noise would be rounding.
BETA_AT_ROUNDING = {dtype: (50 * torch.finfo(dtype).eps) ** -2 for dtype in (torch.float32, torch.float64)}
#: The rounds of one step each with which `keep="last"` begins, before it finds w_MAP in every round.
SINGLE_STEP_ROUNDS = 30

#: Finds w_MAP from an expansion, at its hyperparameters.
Minimize: TypeAlias = Callable[[LocalQuadratic], OptimizeResult]
#: Adds an expansion to the history, under the name of a stage.
Record: TypeAlias = Callable[[str, LocalQuadratic], None]


# The range of beta


def beta_ceiling(model: Model, moments: DataMoments) -> Tensor | float:
    """Return the largest beta to allow. On data with no noise, beta would rise until rounding decides the fit."""
    if not model.defaults.unit_scale:  # a formula can be right to its last digits
        return BETA_AT_ROUNDING[model.dtype] / (moments.target_mean_square or 1.0)
    return 1e10 / moments.variance_by_beta(model)


def first_beta(model: Model, moments: DataMoments) -> Model:
    """Return a formula with a first beta in its targets' units, and so high that no prior pulls it off its start."""
    if model.defaults.unit_scale or not model.likelihood.has_beta or moments.targets is None:
        return model
    beta = HIGH_BETA / moments.variance_by_beta(model)
    return model.replace(beta=beta if has_default_beta(model.likelihood) else beta.maximum(model.betas))


# Wrappers of the update


def tied_rounds(problem: Problem) -> int:
    """Return for how many rounds the inputs share one alpha."""
    return TIED_ROUNDS if problem.model.weight_prior.grouping.n_inputs > 1 and not problem.linear else 0


def tie_input_alphas(update: MacKayUpdate, rounds: int) -> Step:
    """Return an update that gives all inputs one alpha on its first `rounds` calls.

    ARD would otherwise switch off an input whose weights are still small, before it could prove useful.
    """
    calls = itertools.count()

    def tied_update(quadratic: LocalQuadratic) -> LocalQuadratic:
        if next(calls) >= rounds:
            return update(quadratic)
        inputs = slice(quadratic.model.weight_prior.grouping.n_inputs)
        gamma = quadratic.gamma.clone()
        squared_weights = quadratic.squared_weights.clone()
        gamma[inputs] = gamma[inputs].sum()
        squared_weights[inputs] = squared_weights[inputs].sum()
        return update.with_alpha(quadratic, update.alpha(quadratic.model.alpha, gamma, squared_weights))

    return tied_update


def shorten_by_secant(update: MacKayUpdate) -> Step:
    """Return an update that shortens each step by a secant estimate. At fixed weights the plain rule overshoots."""
    last: dict[str, tuple[Tensor, Tensor]] = {}

    def shortened_update(quadratic: LocalQuadratic) -> LocalQuadratic:
        changes = log_change(quadratic, update(quadratic))
        values = chosen(quadratic.model, update.fixed)
        for name in values:
            change = changes[name]
            last_change, last_step = last.get(name, (math.nan, math.nan))
            step = (last_step / (last_change - change)).nan_to_num(2 / 3).clamp(0.3, 1.0) * change
            last[name] = (change, step)
            values[name] = quadratic.model.hyperparameters()[name].moved(step)
        return quadratic.with_hyperparameters(values)

    return shortened_update


# The stopping rule


class BestRound:
    """A `stop` that is true once the evidence has peaked. `best` is then the round with the highest evidence.

    The first `skip` rounds cannot be the best, unless the loop ends with them.
    """

    best: LocalQuadratic

    def __init__(self, skip: int) -> None:
        self._skip = skip
        self._round = -1
        self._last_gain = 0
        self._level = -math.inf

    def __call__(self, quadratic: LocalQuadratic) -> bool:
        self._round += 1
        starting = self._round <= self._skip
        if starting or quadratic.log_evidence > self.best.log_evidence:
            self.best = quadratic
        if starting or quadratic.log_evidence > self._level + GAIN:
            self._level = quadratic.log_evidence
            self._last_gain = self._round
        return self._round - self._last_gain >= PATIENCE


# What follows the loop


def loose_tolerance(quadratic: LocalQuadratic) -> float:
    """Return the tolerance for a search that may be rejected. The last fraction of a nat takes most of the time."""
    return max(TOLERANCE, LOOSE_TOLERANCE * float(quadratic.gamma.sum()))


def climb(result: OptimizeResult, minimize: Minimize, update: MacKayUpdate, record: Record) -> OptimizeResult:
    """Multiply alpha by 1.5 and find w_MAP again, for as long as the evidence rises.

    Fully optimised weights can overfit small, noisy data.
    """
    for _ in range(MAX_CLIMBS):
        current = result.quadratic
        record("climb", current)
        trial = minimize(update.with_alpha(current, 1.5 * current.model.alpha))
        if trial.quadratic.log_evidence < current.log_evidence + TOLERANCE:
            record("climb", trial.quadratic)
            break
        result = trial
    return result


def prune(result: OptimizeResult, minimize: Minimize, objective: Objective, record: Record) -> OptimizeResult:
    """Fit without the inputs that ARD hardly needs. If the evidence falls, try the less needed half, and so on.

    One hidden unit can latch on to chance structure in a noise input, and re-estimation then keeps that input's
    alpha near the others'. Only a trial without the input shows that the evidence is no worse.
    """
    groups = _hardly_needed_inputs(result.quadratic)
    while groups:
        trial = minimize(objective.expand_ggn(_without_inputs(result.quadratic.model, groups)))
        record("prune", trial.quadratic)
        # An alpha that had to be found among many orders of magnitude has an Occam factor of 3 nats (MacKay 1992).
        if trial.quadratic.log_evidence > result.quadratic.log_evidence - 3.0 * len(groups):
            return trial
        groups = groups[: len(groups) // 2]
    return result


def _hardly_needed_inputs(quadratic: LocalQuadratic) -> list[int]:
    """Return the groups of such inputs, sorted by the rise in E without them, when the other weights may adapt."""
    model = quadratic.model
    offset = model.weight_prior.offset(model.weights).double()
    rises = {}
    for group in (quadratic.gamma[: model.weight_prior.grouping.n_inputs] > 0.5).nonzero()[:, 0].tolist():
        indices = (model.weight_prior.grouping.index == group).nonzero()[:, 0]
        covariance = quadratic.precision.solve(functional.one_hot(indices, model.dim).double())[:, indices]
        rises[group] = float(offset[indices] @ torch.linalg.solve(covariance, offset[indices])) / 2
    return sorted((group for group in rises if rises[group] < NEEDED_INPUT), key=rises.__getitem__)


def _without_inputs(model: Model, groups: list[int]) -> Model:
    alpha = model.alpha
    alpha[groups] = 1e12
    dropped = torch.isin(model.weight_prior.grouping.index, model.weight_prior.grouping.index.new_tensor(groups))
    return model.replace(alpha=alpha, weights=model.weights - model.weight_prior.offset(model.weights) * dropped)
