"""Damped Gauss-Newton steps (Levenberg-Marquardt), solved by conjugate gradients."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from laplacebnn.core.errors import check_count
from laplacebnn.core.serialize import loadable_option
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.base import PosteriorPrecision
from laplacebnn.optimize.base import TOLERANCE, Callback, Optimizer, OptimizeResult, OptimizerState
from laplacebnn.optimize.objective import Objective
from laplacebnn.optimize.solvers import conjugate_gradients, lbfgs

#: The damping that a network with hidden layers starts from.
FIRST_DAMPING = 100.0
#: How often a step that raises E is tried again with more damping.
MAX_REJECTIONS = 12
#: The L-BFGS steps that follow each Gauss-Newton step of `minimize`.
LBFGS_STEPS = 25


@loadable_option
@dataclass(frozen=True, kw_only=True)
class CG(Optimizer):
    """Damped Gauss-Newton steps, each solved by conjugate gradients.

    Parameters
    ----------
    max_steps : int
        The most Gauss-Newton steps that the search for the mode takes once alpha and beta are settled.
    matrix_free : bool
        Multiply by the curvature through the network, and not by a stored matrix. Every structure but
        "full" does so anyway.
    """

    max_steps: int = 300
    matrix_free: bool = False
    description = "conjugate gradients (cg)"

    def __post_init__(self) -> None:
        check_count("max_steps", self.max_steps)

    def start(self, objective: Objective, callback: Callback) -> OptimizerState:
        return GaussNewtonState(objective, callback, self.max_steps, self.matrix_free)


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
        error, gradient = self.objective.value_and_grad(quadratic.model, quadratic.model.weights.double())
        return self._damped_step(quadratic, error, gradient)[0]

    def minimize(self, quadratic: LocalQuadratic, tolerance: float = TOLERANCE) -> OptimizeResult:
        """Alternate one Gauss-Newton step with L-BFGS steps that its factorised A preconditions.

        The L-BFGS steps are far cheaper, and they learn the part of the Hessian that Gauss-Newton leaves out.
        """
        objective = self.objective
        quadratic = objective.as_ggn(quadratic)
        if objective.linear:
            tolerance *= torch.finfo(quadratic.model.dtype).eps
        previous_error = math.inf
        for step in range(self.max_steps + 1):
            error, gradient = objective.value_and_grad(quadratic.model, quadratic.model.weights.double())
            remaining = float(gradient @ self._solve(quadratic, gradient, 0.0, quadratic.precision, steps=100)) / 2
            remaining = self._allow_for_kinks(remaining, previous_error - error)
            if remaining < tolerance or step == self.max_steps or not error < previous_error:
                break
            weights, preconditioner = self._damped_step(quadratic, error, gradient)
            if not (objective.linear and quadratic.curvature.is_full):
                weights = self._lbfgs(quadratic, weights, preconditioner, LBFGS_STEPS, tolerance)
            quadratic = objective.expand_ggn(quadratic.model, weights)
            previous_error = error
            self.callback()
        converged = remaining < TOLERANCE
        return OptimizeResult(objective.as_requested(quadratic), converged, float(gradient.norm()), remaining)

    def _allow_for_kinks(self, remaining: float, last_decrease: float) -> float:
        """Judge a non-smooth network by the last decrease of E, since its gradient does not vanish at a kink."""
        if self.objective.problem.network_info.nonsmooth and last_decrease < TOLERANCE:
            return min(remaining, max(last_decrease, 0.0))
        return remaining

    def _damped_precision(self, quadratic: LocalQuadratic) -> PosteriorPrecision:
        """Factorise A + damping I."""
        if not self.damping:
            return quadratic.precision
        return quadratic.curvature.factor(quadratic.model.prior_precision + self.damping, quadratic.curvature_scale)

    def _solve(
        self,
        quadratic: LocalQuadratic,
        gradient: Tensor,
        damping: float,
        preconditioner: PosteriorPrecision,
        steps: int,
    ) -> Tensor:
        """Return (A + damping I)^-1 g for the whole Gauss-Newton A, preconditioned by what the structure keeps."""
        diagonal = quadratic.model.prior_precision + damping
        with self.objective.ggn_matvec(quadratic, self.matrix_free) as matvec:
            return conjugate_gradients(
                lambda vector: matvec(vector) + diagonal * vector,
                gradient,
                lambda vector: preconditioner.solve(vector[None])[0],
                steps,
                tolerance=1e-8 if self.objective.linear else 1e-2,
            )

    def _damped_step(
        self, quadratic: LocalQuadratic, error: float, gradient: Tensor
    ) -> tuple[Tensor, PosteriorPrecision]:
        """Take a Levenberg-Marquardt step and adapt the damping. Return the new weights and the damped A."""
        model = quadratic.model
        weights = model.weights.double()
        rounding = 10 * torch.finfo(model.dtype).eps * (1 + abs(error))
        for _ in range(MAX_REJECTIONS):
            damped = self._damped_precision(quadratic)
            step = self._solve(quadratic, gradient, self.damping, damped, steps=50)
            predicted_decrease = float(gradient @ step + self.damping * step @ step) / 2
            if predicted_decrease <= rounding:
                return weights - step, damped
            actual_decrease = error - self.objective.value(model, weights - step)
            if actual_decrease > 0:
                if actual_decrease > 0.75 * predicted_decrease:
                    self.damping *= 1 / 3
                elif actual_decrease <= 0.25 * predicted_decrease:
                    self.damping *= 2
                return weights - step, damped
            self.damping = max(4 * self.damping, float(model.alpha.min()) / 10)
        return weights, damped

    def _lbfgs(
        self,
        quadratic: LocalQuadratic,
        weights: Tensor,
        preconditioner: PosteriorPrecision,
        steps: int,
        tolerance: float,
    ) -> Tensor:
        """Return the weights after L-BFGS steps from `weights`, which stop early once g'A^-1 g / 2 < tolerance."""

        def converged(gradient: Tensor, preconditioned: Tensor) -> bool:
            # The damped A gives a lower bound at no cost, so the undamped solve is seldom needed.
            if not gradient @ preconditioned / 2 < tolerance:
                return False
            return bool(gradient @ quadratic.precision.solve(gradient[None])[0] / 2 < tolerance)

        value_and_grad = partial(self.objective.value_and_grad, quadratic.model)
        return lbfgs(value_and_grad, weights, lambda v: preconditioner.solve(v[None])[0], steps, converged).point
