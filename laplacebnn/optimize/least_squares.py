"""A trust-region Levenberg-Marquardt search (Moré 1978), for a few parameters in any units and with bounds.

scipy's `least_squares` needs every residual in memory and a sum of squares. This needs only a triangular factor of the
Jacobian, which adds up over batches and machines, and it takes any likelihood.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.square_root import positive_root
from laplacebnn.model.model import Model
from laplacebnn.optimize.base import TOLERANCE, Callback, Optimizer, OptimizeResult, OptimizerState
from laplacebnn.optimize.objective import Objective
from laplacebnn.priors.product import as_product

#: A failed step is blamed on any parameter that it changed by more than this many times its size.
WILD_STEP = 1e3


class LinearSystem(NamedTuple):
    """E around a point: its value, how much of that is rounding, its gradient, and a square root of its Hessian."""

    point: ndarray
    value: float
    rounding: float
    gradient: ndarray
    root: ndarray


class SearchResult(NamedTuple):
    system: LinearSystem
    #: What a Gauss-Newton step would still gain, in nats.
    remaining: float
    steps: int


def _solve(root: ndarray, gradient: ndarray, radius: float) -> ndarray:
    """Return the step s of length at most `radius` that minimises g's + |R s|^2 / 2."""
    _, singular_values, directions = np.linalg.svd(root, full_matrices=False)
    # The columns have unit length, so a direction with less is lost in the Jacobian's error.
    kept = singular_values > 1e-9 * singular_values.max(initial=0)
    curvatures = singular_values[kept] ** 2
    slopes = directions[kept] @ gradient
    damping = 0.0
    for _ in range(30):
        step = slopes / (curvatures + damping)
        length = math.sqrt(step @ step)
        if length <= 1.1 * radius:
            break
        damping += (length / radius - 1) * length**2 / (step**2 / (curvatures + damping)).sum()  # Newton, on 1 / |s|
    return -step @ directions[kept]


def _step(system: LinearSystem, scale: ndarray, radius: float, low: ndarray, high: ndarray) -> ndarray:
    """Return a step within the radius and the bounds. Parameters that would cross a bound stop, and the rest adapt."""
    room = np.array([low, high]) - system.point
    # Unless it is very near, stop short of a bound: a width of 0 would leave other parameters no gradient.
    room[abs(room) * scale > 1e-3] *= 0.9
    free = np.where(system.gradient > 0, room[0], room[1]) != 0
    step = np.zeros_like(scale)
    while free.any():
        gradient = system.gradient + system.root[:, ~free] @ step[~free] @ system.root
        step[free] = _solve(system.root[:, free] / scale[free], gradient[free] / scale[free], radius) / scale[free]
        crosses = (step < room[0]) | (step > room[1])
        if not crosses.any():
            break
        step = step.clip(*room)
        free &= ~crosses
    return step


def _gain(system: LinearSystem, step: ndarray) -> float:
    change = system.root @ step
    return float(-system.gradient @ step - change @ change / 2)


def _column_norms(system: LinearSystem) -> ndarray:
    return np.sqrt((system.root**2).sum(0))


def _remaining(system: LinearSystem, low: ndarray, high: ndarray) -> float:
    """Return what a full step would gain in the parameters that no bound holds."""
    norms = _column_norms(system)
    free = (np.where(system.gradient > 0, low, high) != system.point) & (norms > 0)
    step = np.zeros_like(norms)
    if free.any():
        units = norms[free]
        step[free] = _solve(system.root[:, free] / units, system.gradient[free] / units, math.inf) / units
    return _gain(system, step)


def holding(held: ndarray, point: ndarray, bounds: tuple[ndarray, ndarray]) -> tuple[ndarray, ndarray]:
    """Return bounds that keep the `held` coordinates where `point` has them."""
    return np.where(held, point, bounds[0]), np.where(held, point, bounds[1])


@np.errstate(all="ignore")
def search(
    linearise: Callable[[ndarray], LinearSystem],
    system: LinearSystem,
    sizes: ndarray,
    bounds: tuple[ndarray, ndarray],
    max_steps: int,
    tolerance: float = 1e-14,
) -> SearchResult:
    """Minimise E from the point of `system`. The first step changes the parameters by about their `sizes` at most.

    It goes on until a step would gain less than `tolerance` nats, which by default is to 1e-7 standard deviations.
    """
    remaining = _remaining(system, *bounds)
    # The trust region is a ball once each parameter is multiplied by the largest norm that its column has had.
    scale = _column_norms(system)
    radius = max(float(np.linalg.norm(scale * sizes)), 0.01 * math.sqrt(max(remaining, 0)))
    scale[scale == 0] = 1
    has_rescaled = False
    steps = 0
    while steps < max_steps and remaining > tolerance:
        steps += 1
        step = _step(system, scale, radius, *bounds)
        trial = linearise((system.point + step).clip(*bounds))
        # A parameter with almost no effect leaps at any radius, so shrinking that would only stop the others.
        is_wild = abs(step) > WILD_STEP * np.maximum(abs(system.point), np.where(sizes > 0, sizes, 1))
        if is_wild.any() and not trial.value < system.value:
            tame = _step(system, scale, radius, *holding(is_wild, system.point, bounds))
            if _gain(system, tame) > system.rounding:
                step = tame
                trial = linearise((system.point + step).clip(*bounds))
        predicted = _gain(system, step)
        length = float(np.linalg.norm(scale * step))
        actual = system.value - trial.value
        left = _remaining(trial, *bounds) if actual > -system.rounding else math.inf
        if abs(predicted) < system.rounding:
            # E cannot show so small a gain, but its gradient can.
            accepted = left < remaining
            if left > 0.99 * remaining:
                if has_rescaled or remaining < system.rounding:
                    break
                # A column that was once far larger may be holding its parameter back.
                has_rescaled = True
                scale = np.where(_column_norms(system) > 0, _column_norms(system), scale)
                radius = math.sqrt(remaining)
        else:
            accepted = actual > 0
            if not actual > 0.25 * abs(predicted):
                radius = min(radius, length) / 4
            elif actual > 0.75 * predicted:
                radius = max(radius, 2 * length)
        if accepted:
            system = trial
            remaining = left
            scale = np.maximum(scale, _column_norms(system))
    return SearchResult(system, remaining, steps)


class PointObjective:
    """E of a model whose every parameter has a named prior, over the coordinates of its Laplace approximation."""

    def __init__(self, objective: Objective, model: Model) -> None:
        self._objective = objective
        self._model = model
        self._named = as_product(model.weight_prior)
        self.coordinates = self._named.laplace
        self.bounds = (self.coordinates.low.cpu().numpy(), self.coordinates.high.cpu().numpy())
        self.start = self.coordinates.unconstrain(model.weights.double()[None])[0][0].cpu().numpy()
        self.sizes = np.where(self.coordinates.is_mapped.cpu().numpy(), 1, abs(self.start))

    def weights(self, point: ndarray) -> Tensor:
        return self.coordinates.constrain(self.coordinates.low.new_tensor(point)[None])[0][0]

    def value(self, point: ndarray) -> float:
        return self._objective.value(self._model, self.weights(point))

    @np.errstate(all="ignore")
    def linearise(self, point: ndarray) -> LinearSystem:
        """Return E around a point. Its value is infinite where anything is not finite."""
        weights = self.weights(point)
        value, magnitude, gradient, root = self._objective.linearise(self._model, weights)
        if self._named.has_distributions and math.isfinite(value):
            expansion = self._named.expand(weights)
            gradient = gradient @ expansion.tangent
            root = torch.cat([root @ expansion.tangent, positive_root(expansion.hessian.nan_to_num(0, 0, 0))])
        rounding = 4 * torch.finfo(self._model.dtype).eps * magnitude
        system = LinearSystem(point, value, rounding, gradient.cpu().numpy(), root.cpu().numpy())
        is_finite = math.isfinite(value + system.gradient.sum() + np.vdot(system.root, system.root))
        return system if is_finite else system._replace(value=math.inf)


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


class LevenbergMarquardtState(OptimizerState):
    def __init__(self, objective: Objective, callback: Callback, max_steps: int) -> None:
        self._objective = objective
        self._callback = callback
        self._steps_left = max_steps

    def step(self, quadratic: LocalQuadratic) -> Tensor:
        return self.minimize(quadratic).quadratic.model.weights

    def minimize(self, quadratic: LocalQuadratic, tolerance: float = TOLERANCE) -> OptimizeResult:
        """Find the mode to the limit of rounding, whatever the `tolerance`, since that takes only a few more steps."""
        model = quadratic.model
        objective = PointObjective(self._objective, model)

        def linearise(point: ndarray) -> LinearSystem:
            self._callback()
            return objective.linearise(point)

        start = linearise(objective.start)
        if start.value == math.inf:
            raise ValueError("The log-likelihood or its gradient is NaN or infinite at the start. Change the start.")
        system, remaining, steps = search(linearise, start, objective.sizes, objective.bounds, self._steps_left)
        self._steps_left -= steps
        if system is not start or quadratic.is_stale:
            quadratic = self._objective.expand(model, objective.weights(system.point))
        converged = remaining < max(TOLERANCE, system.rounding)
        gradient_norm = float(np.linalg.norm(system.gradient))
        return OptimizeResult(self._objective.as_requested(quadratic), converged, gradient_norm, remaining)
