"""Conjugate gradients and L-BFGS on flat vectors.

scipy's versions would leave the device at each step, and its L-BFGS takes no preconditioner.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

#: The most numbers that conjugate gradients keeps of its earlier residuals.
RESIDUAL_NUMEL = 2**21

LinearMap: TypeAlias = Callable[[Tensor], Tensor]
ValueAndGrad: TypeAlias = Callable[[Tensor], tuple[float, Tensor]]


def conjugate_gradients(
    matvec: LinearMap, target: Tensor, precondition: LinearMap, steps: int, tolerance: float
) -> Tensor:
    """Solve A x = target, where `matvec` multiplies by A, until the preconditioned residual shrinks by `tolerance`.

    Rounding brings back directions that were already searched, which slows the search and makes its result depend
    on the order of the rows. Each residual is therefore reorthogonalised against the earlier ones that are kept.
    """
    solution = torch.zeros_like(target)
    residual = target
    direction = preconditioned = precondition(residual)
    kept = min(steps, RESIDUAL_NUMEL // len(target))
    residuals, duals = target.new_empty(2, kept, len(target))
    squared_norm = float(residual @ preconditioned)
    goal = tolerance**2 * squared_norm
    for step in range(steps):
        product = matvec(direction)
        curvature = float(direction @ product)
        if not curvature > 0:
            break
        if step < kept:
            residuals[step] = residual
            duals[step] = preconditioned / squared_norm
        step_size = squared_norm / curvature
        solution = solution + step_size * direction
        residual = residual - step_size * product
        residual = residual - duals[: step + 1] @ residual @ residuals[: step + 1]
        preconditioned = precondition(residual)
        previous_norm = squared_norm
        squared_norm = float(residual @ preconditioned)
        if squared_norm <= goal:
            break
        direction = preconditioned + squared_norm / previous_norm * direction
    return solution


class Iterate(NamedTuple):
    """A point, with the function's value and gradient there."""

    point: Tensor
    value: float
    gradient: Tensor


class _InverseHessian:
    """The L-BFGS estimate of the inverse Hessian, in the compact form of Byrd, Nocedal and Schnabel (1994).

    The rows of S are the steps, those of Y the changes of the gradient, and R is the upper triangle of S Y'. Keeping
    R^-1 S in place of S turns both of the usual loops into products. A row of it involves no older pair, so the newest
    pair can simply overwrite the oldest.
    """

    def __init__(self, like: Tensor, memory: int) -> None:
        self._steps, self._changes, self._preconditioned_changes = like.new_zeros(3, memory, len(like))
        self._curvatures = like.new_zeros(memory)
        self._scale = 1.0
        self._count = 0

    def add(self, step: Tensor, change: Tensor, preconditioned_change: Tensor, curvature: float) -> None:
        """Remember a pair. `curvature` is the product of the step and the change."""
        row = self._count % len(self._steps)
        self._count += 1
        step = step / curvature
        self._steps.addr_(self._steps.mv(change), step, alpha=-1)
        self._steps[row] = step
        self._changes[row] = change
        self._preconditioned_changes[row] = preconditioned_change
        self._curvatures[row] = curvature
        self._scale = curvature / float(change.dot(preconditioned_change))

    def matvec(self, gradient: Tensor, preconditioned: Tensor) -> Tensor:
        """Return the estimate times `gradient`."""
        first = self._steps.mv(gradient)
        middle = preconditioned.addmv(self._preconditioned_changes.T, first, beta=self._scale, alpha=-self._scale)
        second = first.mul_(self._curvatures).addmv_(self._changes, middle, alpha=-1)
        return middle.addmv_(self._steps.T, second)


def lbfgs(
    value_and_grad: ValueAndGrad,
    start: Tensor,
    precondition: LinearMap,
    steps: int,
    converged: Callable[[Tensor, Tensor], bool] = lambda gradient, preconditioned: False,
) -> Iterate:
    """Minimise until no step helps, the `steps` run out, or `converged(gradient, precondition(gradient))` is true."""
    current = Iterate(start, *value_and_grad(start))
    preconditioned = precondition(current.gradient)
    inverse_hessian = _InverseHessian(start, memory=25 if len(start) < 10**5 else 10)
    for _ in range(steps):
        direction = -inverse_hessian.matvec(current.gradient, preconditioned)
        derivative = float(current.gradient.dot(direction))
        if not derivative < 0 or converged(current.gradient, preconditioned):
            break
        new = _line_search(value_and_grad, current, direction, derivative)
        if new is None:
            break
        new_preconditioned = precondition(new.gradient)
        step = new.point - current.point
        change = new.gradient - current.gradient
        curvature = float(step.dot(change))
        if curvature > -1e-8 * derivative:
            inverse_hessian.add(step, change, new_preconditioned - preconditioned, curvature)
        current = new
        preconditioned = new_preconditioned
    return current


def _line_search(value_and_grad: ValueAndGrad, start: Iterate, direction: Tensor, derivative: float) -> Iterate | None:
    """Return a point that meets the weak Wolfe conditions, or else the lowest that was tried, or else None."""
    length = 1.0
    has_overshot = False
    best = None
    for _ in range(25):
        point = start.point.add(direction, alpha=length)
        trial = Iterate(point, *value_and_grad(point))
        decreased = trial.value <= start.value + 1e-4 * length * derivative
        if decreased and (best is None or trial.value < best.value):
            best = trial
            if has_overshot or float(trial.gradient.dot(direction)) >= 0.9 * derivative:
                break
            length *= 3
        elif best is not None:
            break
        else:
            # Shrink to the minimum of the parabola through the two values and the derivative.
            excess = trial.value - start.value - length * derivative
            shrink = -length * derivative / (2 * excess) if math.isfinite(excess) and excess > 0 else 0.1
            length *= min(0.5, max(0.1, shrink))
            has_overshot = True
    return best
