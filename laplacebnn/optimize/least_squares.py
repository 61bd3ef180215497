"""The optimiser of a curve: the trust-region search, on the rows of one fit."""

import math

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.likelihoods.noise import has_gaussian_noise
from laplacebnn.model.model import Model
from laplacebnn.networks.formula import FormulaNetwork
from laplacebnn.optimize.base import TOLERANCE, Callback, Optimizer, OptimizeResult, OptimizerState
from laplacebnn.optimize.curves import CurveObjective
from laplacebnn.optimize.objective import Objective
from laplacebnn.optimize.points import PointObjective, ProblemObjective
from laplacebnn.optimize.restarts import Residuals, are_irregular, better_starts
from laplacebnn.optimize.trust_region import FINE_TOLERANCE, LinearSystem, SearchResult, search
from laplacebnn.priors.product import as_product

#: Up to so many rows, a curve is evaluated whole, and at several points in one call.
MOST_WHOLE_ROWS = 2**14
#: Other starts are tried on at most so many of the rows.
RESTART_ROWS = 2048
#: `which` curve a fit's one point belongs to.
THE_CURVE = np.zeros(1, dtype=int)


def point_objective(objective: Objective, model: Model) -> PointObjective:
    """Return E of the objective's rows under this model."""
    problem = objective.problem
    rows = problem.data.full_batch
    is_plain = type(objective) is Objective and isinstance(model.function, FormulaNetwork)
    if is_plain and rows is not None and len(rows.y) <= MOST_WHOLE_ROWS:
        return CurveObjective.of_rows(model, rows, problem.example_output.shape[1:])
    return ProblemObjective(objective, model)


def has_converged(result: SearchResult) -> ndarray:
    return result.remaining < np.maximum(TOLERANCE, result.system.rounding)


def as_result(result: SearchResult, quadratic: LocalQuadratic) -> OptimizeResult:
    """Return the outcome of one curve's search, given the expansion where it ended."""
    gradient_norm = float(np.linalg.norm(result.system.gradient))
    return OptimizeResult(quadratic, bool(has_converged(result)[0]), gradient_norm, float(result.remaining[0]))


class LevenbergMarquardt(Optimizer):
    """The optimiser of a model whose every parameter has a named prior."""

    description = "Levenberg-Marquardt"
    #: The most steps in all the rounds of a fit.
    max_steps = 3000
    advice = (
        "Try a start nearer to the answer, or give priors or bounds to parameters that run away. "
        "A solver in the function needs a tight tolerance."
    )

    def start(self, objective: Objective, callback: Callback) -> OptimizerState:
        return LevenbergMarquardtState(objective, callback, self.max_steps)

    def better_start(self, objective: Objective, mode: OptimizeResult) -> Tensor | None:
        problem = objective.problem
        quadratic = mode.quadratic
        model = quadratic.model
        if type(objective) is not Objective or not isinstance(model.function, FormulaNetwork):
            return None
        rows = problem.data.full_batch if model.function.rows_interact else problem.data.sample_rows(RESTART_ROWS)
        if rows is None:
            return None
        curve = CurveObjective.of_rows(model, rows, problem.example_output.shape[1:])
        ended, start = curve.points(torch.stack([model.weights, problem.model.weights]))[:, None]
        residuals = Residuals.of(curve, ended, THE_CURVE)
        if not residuals.call_for_restart(np.array([True]))[0]:
            return None
        is_irregular = are_irregular(curve, curve.linearise(ended, THE_CURVE), start)
        if not residuals.call_for_restart(is_irregular | (not mode.converged))[0]:
            return None
        curve = CurveObjective.of_rows(model, rows, problem.example_output.shape[1:], is_wild=True)
        points, is_better = better_starts(curve, ended, start, THE_CURVE, residuals.n_targets)
        return curve.as_tensor(curve.weights(points)[0]) if is_better[0] else None


class LevenbergMarquardtState(OptimizerState):
    def __init__(self, objective: Objective, callback: Callback, max_steps: int) -> None:
        self._objective = objective
        self._callback = callback
        self._steps_left = max_steps
        #: The last result, which may hold for the next round too.
        self._last: OptimizeResult | None = None

    def begin(self, objective: Objective, model: Model) -> LocalQuadratic:
        return self._search(model, None).quadratic

    def step(self, quadratic: LocalQuadratic) -> Tensor:
        return self.minimize(quadratic).quadratic.model.weights

    def minimize(self, quadratic: LocalQuadratic, tolerance: float = TOLERANCE) -> OptimizeResult:
        """Find the mode to the limit of rounding, whatever the `tolerance`, since that takes only a few more steps."""
        return self._known(quadratic) or self._search(quadratic.model, quadratic)

    def _known(self, quadratic: LocalQuadratic) -> OptimizeResult | None:
        """Return the last result if it still holds. Under flat priors, the beta of Gaussian noise only scales E."""
        last = self._last
        if last is None or quadratic is last.quadratic:
            return last
        model = quadratic.model
        is_scaled = has_gaussian_noise(model.likelihood) and not as_product(model.weight_prior).has_distributions
        is_same = quadratic.curvature is last.quadratic.curvature and not quadratic.is_stale
        if not (is_scaled and is_same and len(model.betas) == 1):
            return None
        factor = float(model.betas / last.quadratic.model.betas)
        if factor * last.remaining > 10 * FINE_TOLERANCE:
            return None
        return OptimizeResult(quadratic, True, factor * last.gradient_norm, factor * last.remaining)

    def _search(self, model: Model, quadratic: LocalQuadratic | None) -> OptimizeResult:
        objective = point_objective(self._objective, model)

        def linearise(points: ndarray, _: ndarray) -> LinearSystem:
            self._callback()
            return objective.linearise(points, THE_CURVE)

        start = linearise(objective.points(model.weights[None]), THE_CURVE)
        if start.value[0] == math.inf:
            raise ValueError("The log-likelihood or its gradient is NaN or infinite at the start. Change the start.")
        result = search(linearise, start, objective.sizes(start.point), objective.bounds, self._steps_left)
        self._steps_left -= int(result.steps[0])
        if quadratic is None or quadratic.is_stale or (result.system.point != start.point).any():
            quadratic = self._objective.expand(model, objective.as_tensor(objective.weights(result.system.point)[0]))
        self._last = as_result(result, self._objective.as_requested(quadratic))
        return self._last
