"""Adam, for non-smooth networks and for minibatches."""

import math
from dataclasses import dataclass

from torch import Tensor

from laplacebnn.core.errors import check_count, check_positive
from laplacebnn.core.memory import batch_rows
from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.core.torch_compat import FusedAdam
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem
from laplacebnn.optimize.base import TOLERANCE, Callback, Optimizer, OptimizeResult, OptimizerState
from laplacebnn.optimize.gauss_newton import GaussNewtonState
from laplacebnn.optimize.objective import Objective

#: A problem whose activations have at most this many numbers is taken as one batch.
FULL_BATCH_NUMEL = 2**19


@loadable_option
@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """Adam, for a non-smooth network, such as one with ReLU, and for data that is best taken in minibatches.

    Parameters
    ----------
    learning_rate : float
        Each round's rate falls from this to 0 on a cosine.
    steps : int
        The steps in a round.
    batch_size : int, optional
        By default a small problem is taken whole, and a larger one 128 rows at a time.
    max_steps : int
        The most rounds that follow once alpha and beta are settled.

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> y = (2 * x).sin() + 0.1 * (40 * x).cos()
    >>> model = lb.Model(lb.mlp(1, 3, 1, seed=0))
    >>> lb.fit(model, (x, y), lb.Laplace(optimizer=lb.Adam(steps=50), tune=None)).converged
    True
    """

    learning_rate: float = 0.01
    steps: int = 300
    batch_size: int | None = None
    max_steps: int = 40
    description = "Adam (adam)"

    def __post_init__(self) -> None:
        check_positive("learning_rate", self.learning_rate)
        check_count("steps", self.steps)
        check_count("max_steps", self.max_steps)
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)

    def start(self, objective: Objective, callback: Callback) -> OptimizerState:
        return AdamState(objective, callback, self)


def default_batch_size(problem: Problem) -> int:
    """Return all the rows of a small table, or else 128, or fewer if those would not fit in memory."""
    if problem.data.rows * problem.row_numel <= FULL_BATCH_NUMEL and problem.data.has_full_batch:
        return problem.data.rows
    return min(128, 8 * batch_rows(problem.row_numel, problem.network.device))


class AdamState(GaussNewtonState):
    def __init__(self, objective: Objective, callback: Callback, options: Adam) -> None:
        super().__init__(objective, callback, options.max_steps)
        problem = objective.problem
        batch_size = options.batch_size or default_batch_size(problem)
        self.options = options
        self._full_batch = batch_size >= problem.data.rows
        self._batches = problem.data.minibatches(batch_size)
        self._weights = problem.model.weights.double()
        self._adam = FusedAdam([self._weights])

    def _run(self, model: Model, weights: Tensor, rate: float) -> Tensor:
        """Return the weights after one round of steps from `weights`, in which the rate falls to 0 on a cosine."""
        self._weights.copy_(weights)
        for step in range(self.options.steps):
            gradient = self.objective.minibatch_grad(model, self._weights, self._batches)
            with model.weight_prior.kept_inside(self._weights):
                self._adam.step([gradient], rate * (1 + math.cos(math.pi * step / self.options.steps)) / 2)
        if not self._weights.isfinite().all():
            raise FloatingPointError(f"Adam diverged at a rate of {rate:g}. Pass a lower lb.Adam(learning_rate=).")
        return self._weights.clone()

    def step(self, quadratic: LocalQuadratic) -> Tensor:
        return self._run(quadratic.model, quadratic.model.weights, self.options.learning_rate)

    def minimize(self, quadratic: LocalQuadratic, tolerance: float = TOLERANCE) -> OptimizeResult:
        """Run rounds at falling rates until E stops falling, since gradients do not vanish at kinks or on minibatches.

        A smooth problem in one batch is finished by Gauss-Newton steps instead.
        """
        objective = self.objective
        model = quadratic.model
        if self._full_batch and not objective.problem.network_info.nonsmooth:
            return super().minimize(objective.expand_ggn(model, self.step(quadratic)), tolerance)
        weights = model.weights.double()
        error = objective.value(model, weights) if quadratic.is_stale else quadratic.error
        rate = self.options.learning_rate
        # A round that lowers E by less than this many nats ends the search. One that raises it far lowers the rate.
        small = max(0.5, 1e-3 * float(quadratic.statistics.count.sum()))
        for _ in range(self.max_steps):
            trial = self._run(model, weights, rate)
            decrease = error - objective.value(model, trial)
            if decrease > 0:
                weights = trial
                error -= decrease
            self.callback()
            # Still lower rates would gain a few nats by moving kinks onto single rows, which inflates gamma.
            stopped = -max(20 * small, tolerance) < decrease < max(small, tolerance)
            if stopped:
                break
            if decrease < small:
                rate /= 3
        gradient_norm = float(objective.value_and_grad(model, weights)[1].norm())
        converged = stopped or decrease <= 0
        return OptimizeResult(objective.expand(model, weights), converged, gradient_norm, max(decrease, 0.0))
