"""Damped Gauss-Newton steps (Levenberg-Marquardt), solved by conjugate gradients."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from laplacebnn.core.errors import check_count
from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.curvature.matrices import PosteriorPrecision
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.model.model import Model
from laplacebnn.optimize.base import TOLERANCE, Callback, Optimizer, OptimizeResult, OptimizerState
from laplacebnn.optimize.objective import Objective
from laplacebnn.optimize.solvers import Iterate, conjugate_gradients, lbfgs

#: The damping that a network with hidden layers starts from.
FIRST_DAMPING = 100.0
#: The L-BFGS steps that follow each Gauss-Newton step of `minimize`.
LBFGS_STEPS = 12
#: A cycle of `minimize` is slow if it gains at least this share of what the one before it did.
SLOW_PROGRESS = 0.2
#: After a slow cycle, the next starts further on by this share of its step.
MOMENTUM = 0.7
#: In `minimize`, a weight's damping is at least this many times its alpha. With less, A soon stops fitting the valley.
DAMPING_FLOOR = 20.0


@loadable_option
@dataclass(frozen=True, kw_only=True)
class CG(Optimizer):
    """Damped Gauss-Newton steps, each solved by conjugate gradients.

    A step s solves (A + damping I) s = -g, where g is the gradient of the error and A = diag(alpha) + beta H.

    Parameters
    ----------
    max_steps : int
        The most Gauss-Newton steps that the search for the mode takes once alpha and beta are settled.
    matrix_free : bool
        Multiply by the curvature through the network, and not by a stored matrix. Every structure but
        "full" does so anyway.

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> y = (2 * x).sin() + 0.1 * (40 * x).cos()
    >>> model = lb.Model(lb.mlp(1, 3, 1, seed=0))
    >>> lb.fit(model, (x, y), lb.Laplace(optimizer=lb.CG(max_steps=50), tune=None)).converged
    True
    """

    max_steps: int = 300
    matrix_free: bool = False
    description = "conjugate gradients (cg)"

    def __post_init__(self) -> None:
        check_count("max_steps", self.max_steps)

    def start(self, objective: Objective, callback: Callback) -> OptimizerState:
        return GaussNewtonState(objective, callback, self.max_steps, self.matrix_free)


class _DampedStep(NamedTuple):
    """The solution `step` of (A + diag(damping)) step = g, and that matrix factorised."""

    step: Tensor
    damping: Tensor
    precision: PosteriorPrecision


class GaussNewtonState(OptimizerState):
    """A Levenberg-Marquardt search. The other optimisers take their own `step`, and share this `minimize`."""

    def __init__(self, objective: Objective, callback: Callback, max_steps: int, matrix_free: bool = False) -> None:
        self.objective = objective
        self.callback = callback
        self.max_steps = max_steps
        self.matrix_free = matrix_free
        self.damping = 0.0 if objective.linear else FIRST_DAMPING

    def step(self, quadratic: LocalQuadratic) -> Tensor:
        quadratic = self.objective.as_ggn(quadratic)
        start = self._iterate(quadratic)
        return self._descend(quadratic, start, self._damped_step(quadratic, start.gradient, 0.0), 0.0)[0]

    def minimize(self, quadratic: LocalQuadratic, tolerance: float = TOLERANCE) -> OptimizeResult:
        """Alternate one Gauss-Newton step with L-BFGS steps that its factorised A preconditions.

        The L-BFGS steps are far cheaper, and they learn the part of the Hessian that Gauss-Newton leaves out. With
        hidden units the mode lies down a long curved valley, so slow cycles are given momentum.
        """
        objective = self.objective
        quadratic = objective.expand_ggn(quadratic.model) if quadratic.is_stale else objective.as_ggn(quadratic)
        floor = 0.0 if objective.linear else DAMPING_FLOOR
        if objective.linear:
            tolerance *= torch.finfo(quadratic.model.dtype).eps
        start = best = self._iterate(quadratic)
        decrease = math.inf
        for cycle in range(self.max_steps + 1):
            damped = self._damped_step(quadratic, start.gradient, floor)
            has_stalled = start is best and not decrease > 0
            must_stop = cycle == self.max_steps or has_stalled
            remaining = self._remaining(quadratic, start.gradient, damped, math.inf if must_stop else tolerance)
            if start is best:
                remaining = self._allow_for_kinks(remaining, decrease)
            if must_stop or (remaining < tolerance and start.value < best.value + tolerance):
                break
            found = self._cycle(quadratic, start, damped, floor, tolerance)
            if start is best or found.value < best.value:
                is_slow = best.value - found.value > max(tolerance, SLOW_PROGRESS * decrease)
                may_extrapolate = is_slow and not objective.linear and cycle + 1 < self.max_steps
                start = self._beyond(quadratic.model, best, found) if may_extrapolate else found
                decrease = best.value - found.value
                best = found
            else:  # the extrapolation went too far
                start = best
            quadratic = objective.expand_ggn(quadratic.model, start.point)
            self.callback()
        converged = remaining < TOLERANCE
        return OptimizeResult(objective.as_requested(quadratic), converged, float(start.gradient.norm()), remaining)

    def _iterate(self, quadratic: LocalQuadratic) -> Iterate:
        weights = quadratic.model.weights.double()
        return Iterate(weights, *self.objective.value_and_grad(quadratic.model, weights))

    def _beyond(self, model: Model, earlier: Iterate, later: Iterate) -> Iterate:
        """Return a point on the line through two iterates, beyond the later. Where E is not finite, return that one."""
        point = later.point.lerp(earlier.point, -MOMENTUM)
        beyond = Iterate(point, *self.objective.value_and_grad(model, point))
        return beyond if math.isfinite(beyond.value) else later

    def _cycle(
        self, quadratic: LocalQuadratic, start: Iterate, damped: _DampedStep, floor: float, tolerance: float
    ) -> Iterate:
        """Take one Gauss-Newton step, and the L-BFGS steps that follow it."""
        weights, preconditioner = self._descend(quadratic, start, damped, floor)
        is_exact = self.objective.linear and quadratic.curvature.is_full
        return self._lbfgs(quadratic, weights, preconditioner, 0 if is_exact else LBFGS_STEPS, tolerance)

    def _remaining(self, quadratic: LocalQuadratic, gradient: Tensor, damped: _DampedStep, tolerance: float) -> float:
        """Return g'A^-1 g / 2. If the damped step shows it to be above `tolerance`, return that lower bound."""
        lower_bound = float(gradient @ damped.step) / 2
        if lower_bound >= tolerance:
            return lower_bound
        undamped = self._solve(quadratic, gradient, quadratic.model.prior_precision, quadratic.precision, steps=100)
        return float(gradient @ undamped) / 2

    def _allow_for_kinks(self, remaining: float, last_decrease: float) -> float:
        """Judge a non-smooth network by the last decrease of E, since its gradient does not vanish at a kink."""
        if self.objective.problem.network_info.nonsmooth and last_decrease < TOLERANCE:
            return min(remaining, max(last_decrease, 0.0))
        return remaining

    def _damped_precision(self, quadratic: LocalQuadratic, floor: float = 0.0) -> tuple[Tensor, PosteriorPrecision]:
        """Return each weight's damping, which is at least `floor` times its alpha, and the factorised damped A."""
        alpha = quadratic.model.prior_precision
        damping = (floor * alpha).clamp_(min=self.damping)
        if not (self.damping or floor):
            return damping, quadratic.precision
        start = self.objective.problem.model
        damping = quadratic.model.weight_prior.in_own_units(
            damping, lambda: quadratic.model.weights.abs().maximum(start.weights.abs())
        )
        return damping, quadratic.factor(alpha + damping)

    def _damped_step(self, quadratic: LocalQuadratic, gradient: Tensor, floor: float) -> _DampedStep:
        damping, precision = self._damped_precision(quadratic, floor)
        step = self._solve(quadratic, gradient, quadratic.model.prior_precision + damping, precision, steps=50)
        return _DampedStep(step, damping, precision)

    def _solve(
        self,
        quadratic: LocalQuadratic,
        gradient: Tensor,
        diagonal: Tensor,
        preconditioner: PosteriorPrecision,
        steps: int,
    ) -> Tensor:
        """Return (beta H + diag(diagonal))^-1 g for the whole Gauss-Newton H, which the structure may not keep."""
        is_exact = self.objective.holds_whole_ggn(quadratic) and not self.matrix_free
        # The first step of conjugate gradients would be the last. Only the factorisation has a prior's dense block.
        if (is_exact and not self.objective.linear) or quadratic.prior_expansion is not None:
            return preconditioner.solve(gradient[None])[0]
        with nullcontext(quadratic.matvec) if is_exact else self.objective.ggn_matvec(quadratic.model) as matvec:
            return conjugate_gradients(
                lambda vector: matvec(vector).addcmul_(diagonal, vector),
                gradient,
                lambda vector: preconditioner.solve(vector[None])[0],
                steps,
                tolerance=1e-8 if self.objective.linear else 1e-2,
            )

    def _descend(
        self, quadratic: LocalQuadratic, start: Iterate, damped: _DampedStep, floor: float
    ) -> tuple[Tensor, PosteriorPrecision]:
        """Take the step, or a shorter one if E would rise, and adapt the damping. Return the weights and damped A."""
        model = quadratic.model
        least_alpha = min(model.alpha.tolist(), default=0.0)
        rounding = 10 * torch.finfo(model.dtype).eps * (1 + abs(start.value))
        for _ in range(12):
            step, damping, precision = damped
            predicted_decrease = float(step @ start.gradient.addcmul(damping, step)) / 2
            if predicted_decrease <= rounding:
                return start.point - step, precision
            actual_decrease = start.value - self.objective.value(model, start.point - step)
            self.damping = max(self.damping, floor * least_alpha)
            if actual_decrease > 0:
                if actual_decrease > 0.75 * predicted_decrease:
                    self.damping *= 1 / 3
                elif actual_decrease <= 0.25 * predicted_decrease:
                    self.damping *= 2
                return start.point - step, precision
            if self.objective.linear:  # the direction is Newton's, and a flat prior would give damping no scale
                damped = damped._replace(step=step / 4)
            else:
                self.damping = max(4 * self.damping, least_alpha / 10)
                damped = self._damped_step(quadratic, start.gradient, floor)
        return start.point, damped.precision

    def _lbfgs(
        self,
        quadratic: LocalQuadratic,
        weights: Tensor,
        preconditioner: PosteriorPrecision,
        steps: int,
        tolerance: float,
    ) -> Iterate:
        """Take L-BFGS steps from `weights`, which stop early once g'A^-1 g / 2 < tolerance."""

        def converged(gradient: Tensor, preconditioned: Tensor) -> bool:
            # The damped A gives a lower bound at no cost, so the undamped solve is seldom needed.
            if not float(gradient.dot(preconditioned)) / 2 < tolerance:
                return False
            return float(gradient.dot(quadratic.precision.solve(gradient[None])[0])) / 2 < tolerance

        value_and_grad = partial(self.objective.value_and_grad, quadratic.model)
        return lbfgs(value_and_grad, weights, lambda v: preconditioner.solve(v[None])[0], steps, converged)
