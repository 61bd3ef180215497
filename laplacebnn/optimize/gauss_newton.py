"""What the evidence loop asks of an optimiser, and the finish that all of them share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.base import PosteriorPrecision
from laplacebnn.optimize.objective import Objective
from laplacebnn.optimize.solvers import conjugate_gradients, lbfgs

#: A mode is found when a Gauss-Newton step promises less than this many nats: g'A^-1 g / 2.
TOLERANCE = 0.01
FIRST_DAMPING = 100.0
STEPS_PER_CURVATURE = 25


class Mode(NamedTuple):
    """Where a search ended. `remaining` is the fall in E, in nats, that is still in sight."""

    expansion: LocalQuadratic
    converged: bool
    gradient_norm: float
    remaining: float


class Optimizer(ABC):
    """The options of a search for w_MAP."""

    description: str
    max_steps: int

    @abstractmethod
    def start(self, objective: Objective, tick: Callable[[], object]) -> "Search":
        """A new search, which calls `tick` whenever it has made progress."""


class Search(ABC):
    def __init__(self, objective: Objective, tick: Callable[[], object], max_steps: int, matrix_free: bool) -> None:
        self.objective, self._tick, self._max_steps, self._matrix_free = (
            objective,
            tick,
            max_steps,
            matrix_free,
        )
        self._damping = 0.0 if objective.linear else FIRST_DAMPING

    @abstractmethod
    def round(self, current: LocalQuadratic) -> Tensor:
        """Better weights, for the effort that is due between two re-estimations."""

    def _damped_factor(self, guide: LocalQuadratic) -> PosteriorPrecision:
        if not self._damping:
            return guide.factor
        return guide.curvature.factor(guide.model.prior_precision + self._damping, guide.scale)

    def _solve(
        self, guide: LocalQuadratic, gradient: Tensor, damping: float, factor: PosteriorPrecision, steps: int
    ) -> Tensor:
        """(A + damping I)^-1 g by conjugate gradients, preconditioned by what the structure keeps of it."""
        diagonal = guide.model.prior_precision + damping
        with self.objective.product(guide, self._matrix_free) as product:
            return conjugate_gradients(
                lambda v: product(v) + diagonal * v,
                gradient,
                lambda v: factor.solve(v[None])[0],
                steps,
                tolerance=1e-8 if self.objective.linear else 1e-2,
            )

    def _gauss_newton_step(
        self, guide: LocalQuadratic, error: float, gradient: Tensor
    ) -> tuple[Tensor, PosteriorPrecision]:
        """A Levenberg-Marquardt step, and the factor of the damped A that it took."""
        weights = guide.model.weights.double()
        rounding = 10 * torch.finfo(self.objective.problem.network.dtype).eps * (1 + abs(error))
        for _ in range(12):
            factor = self._damped_factor(guide)
            step = self._solve(guide, gradient, self._damping, factor, steps=50)
            promised = float(gradient @ step + self._damping * step @ step) / 2
            gained = error - self.objective.error(guide.model, weights - step)
            if gained > 0 or promised <= rounding:
                if promised > rounding:
                    self._damping *= 1 / 3 if gained > 0.75 * promised else 1 if gained > 0.25 * promised else 2
                return weights - step, factor
            self._damping = max(4 * self._damping, float(guide.model.alpha.min()) / 10)
        return weights, factor

    def _lbfgs(
        self, guide: LocalQuadratic, weights: Tensor, factor: PosteriorPrecision, steps: int, tolerance: float
    ) -> Tensor:
        def done(gradient: Tensor, smoothed: Tensor) -> bool:
            # The damped fall is the smaller and is at hand, so it screens for the undamped one.
            enough = tolerance * (1.6 if guide.curvature.complete else 0.02)
            return bool(gradient @ smoothed < enough and gradient @ guide.factor.solve(gradient[None])[0] < enough)

        def slope(point: Tensor) -> tuple[float, Tensor]:
            return self.objective.slope(guide.model, point)

        return lbfgs(slope, weights, lambda v: factor.solve(v[None])[0], steps, done).point

    def finish(self, current: LocalQuadratic, tolerance: float = TOLERANCE) -> Mode:
        """The mode at these hyperparameters.

        Each Gauss-Newton step is followed by L-BFGS steps that its factor preconditions. They are far cheaper,
        and learn the part of the Hessian that Gauss-Newton leaves out.
        """
        objective, guide, previous = self.objective, self.objective.as_guide(current), math.inf
        if objective.linear:
            tolerance *= torch.finfo(objective.problem.network.dtype).eps
        for step in range(self._max_steps + 1):
            error, gradient = objective.slope(guide.model, guide.model.weights.double())
            remaining = float(gradient @ self._solve(guide, gradient, 0.0, guide.factor, steps=100)) / 2
            if objective.problem.network_info.nonsmooth and previous - error < TOLERANCE:
                remaining = min(remaining, max(previous - error, 0.0))
            if remaining < tolerance or step == self._max_steps or not error < previous:
                break
            weights, factor = self._gauss_newton_step(guide, error, gradient)
            if not (objective.linear and guide.curvature.complete):
                weights = self._lbfgs(guide, weights, factor, STEPS_PER_CURVATURE, tolerance)
            guide, previous = objective.guide(guide.model, weights), error
            self._tick()
        return Mode(objective.as_asked(guide), remaining < TOLERANCE, float(gradient.norm()), remaining)
