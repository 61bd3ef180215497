"""The three ways to look for w_MAP."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.errors import check_choice, check_count, check_positive
from laplacebnn.core.memory import batch_rows
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem
from laplacebnn.optimize.gauss_newton import TOLERANCE, Mode, Optimizer, Search
from laplacebnn.optimize.objective import Objective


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

    def start(self, objective: Objective, tick: Callable[[], object]) -> Search:
        return _GaussNewton(objective, tick, self.max_steps, self.matrix_free)


class _GaussNewton(Search):
    def round(self, current: LocalQuadratic) -> Tensor:
        guide = self.objective.as_guide(current)
        return self._gauss_newton_step(guide, *self.objective.slope(guide.model, guide.model.weights.double()))[0]


@dataclass(frozen=True, kw_only=True)
class LBFGS(Optimizer):
    """L-BFGS, preconditioned by the latest factor of A.

    Parameters
    ----------
    steps : int
        Its steps between two re-estimations.
    max_steps : int
        As in `CG`.
    """

    steps: int = 20
    max_steps: int = 300
    description = "L-BFGS (lbfgs)"

    def __post_init__(self) -> None:
        check_count("steps", self.steps)
        check_count("max_steps", self.max_steps)

    def start(self, objective: Objective, tick: Callable[[], object]) -> Search:
        return _QuasiNewton(objective, tick, self)


class _QuasiNewton(Search):
    def __init__(self, objective: Objective, tick: Callable[[], object], options: LBFGS) -> None:
        super().__init__(objective, tick, options.max_steps, matrix_free=False)
        self._steps = options.steps

    def round(self, current: LocalQuadratic) -> Tensor:
        guide = self.objective.as_guide(current)
        factor = self._damped_factor(guide)
        self._damping /= 2
        return self._lbfgs(guide, guide.model.weights.double(), factor, self._steps, TOLERANCE)


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """Adam, for networks with kinks and for data that is best taken in minibatches.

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

    def start(self, objective: Objective, tick: Callable[[], object]) -> Search:
        return _Adam(objective, tick, self)


class _Adam(Search):
    WHOLE_BATCH_FLOATS = 2**19

    def __init__(self, objective: Objective, tick: Callable[[], object], options: Adam) -> None:
        super().__init__(objective, tick, options.max_steps, matrix_free=False)
        problem, self._options = objective.problem, options
        rows = problem.data.rows
        small = rows * problem.row_numel <= self.WHOLE_BATCH_FLOATS and problem.data.is_table
        default = rows if small else min(128, 8 * batch_rows(problem.row_numel, problem.network.device))
        self._whole = (options.batch_size or default) >= rows
        self._batches = problem.data.minibatches(options.batch_size or default)
        self._weights = problem.model.weights.double()
        self._adam = torch.optim.Adam([self._weights], betas=(0.9, 0.99), fused=True)

    def _run(self, model: Model, weights: Tensor, lr: float) -> Tensor:
        self._weights.copy_(weights)
        # Stepping on E / beta keeps the moments valid when beta changes.
        shrink, steps = 1 / float(model.betas.mean()), self._options.steps
        for step in range(steps):
            self._adam.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * step / steps)) / 2
            self._weights.grad = self.objective.estimated_slope(model, self._weights, self._batches).mul_(shrink)
            self._adam.step()
        if not self._weights.isfinite().all():
            raise FloatingPointError(f"Adam diverged at a rate of {lr:g}. Pass a lower lb.Adam(learning_rate=).")
        return self._weights.clone()

    def round(self, current: LocalQuadratic) -> Tensor:
        return self._run(current.model, current.model.weights, self._options.learning_rate)

    def finish(self, current: LocalQuadratic, tolerance: float = TOLERANCE) -> Mode:
        objective, model, lr = self.objective, current.model, self._options.learning_rate
        if self._whole and not objective.problem.network_info.nonsmooth:
            return super().finish(objective.guide(model, self.round(current)), tolerance)
        weights, error, fall = model.weights.double(), current.error, math.inf
        # Gradients do not vanish at a kink or on a minibatch, so the test is that E has stopped falling.
        slow = max(0.5, 1e-3 * float(current.misfit.count.sum()))
        # Lower rates gain a few more nats by moving kinks onto single rows, which inflates gamma and the error
        # bars. A rough search lowers the rate only until it is one at which E falls.
        rough, stopped = tolerance > TOLERANCE, False
        for _ in range(self._max_steps):
            trial = self._run(model, weights, lr)
            fall = error - objective.error(model, trial)
            if fall > 0:
                weights, error = trial, error - fall
            self._tick()
            if rough:
                stopped = -max(20 * slow, tolerance) < fall < max(slow, tolerance)
            else:
                stopped = abs(fall) < slow / 50 and lr < self._options.learning_rate / 5
            if stopped:
                break
            lr /= 3 if fall < slow else 1
        gradient = objective.slope(model, weights)[1]
        return Mode(objective.expand(model, weights), stopped or fall <= 0, float(gradient.norm()), max(fall, 0.0))


OPTIMIZERS = {"cg": CG(), "lbfgs": LBFGS(), "adam": Adam()}


def check_optimizer(optimizer: Any) -> None:
    if not isinstance(optimizer, Optimizer):
        check_choice("optimizer", optimizer, ("auto", *OPTIMIZERS, None))


def chosen_optimizer(optimizer: str | Optimizer, problem: Problem) -> Optimizer:
    if optimizer == "auto":
        optimizer = "adam" if problem.network_info.nonsmooth else "cg"
    return OPTIMIZERS[optimizer] if isinstance(optimizer, str) else optimizer
