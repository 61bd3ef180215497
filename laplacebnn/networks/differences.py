"""Jacobians by central differences, for functions that autograd cannot differentiate."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

#: A map from a flat vector of parameters to an array of outputs.
ArrayFunction: TypeAlias = Callable[[ndarray], ndarray]

EPSILON = float(np.finfo(float).eps)
#: The first step, as a share of the parameter's size. It balances rounding and truncation if that is its only scale.
RELATIVE_STEP = EPSILON ** (1 / 3)


def central_differences(function: ArrayFunction, point: ndarray, output: ndarray) -> ndarray:
    """Return the Jacobian [..., P] of `function` at `point` [P], where its value is `output`."""
    with np.errstate(all="ignore"):
        size = float(np.abs(output).max())
        return np.stack([_derivative(function, point, output, size, index) for index in range(len(point))], -1)


def _derivative(function: ArrayFunction, point: ndarray, output: ndarray, size: float, index: int) -> ndarray:
    """Return the derivative by one parameter, from the best of a few steps.

    A parameter's size need not be its scale. The date of a narrow peak needs a far smaller step, which the second
    difference shows. An offset near 0 needs a far larger one, or the first difference is lost in rounding.
    """
    step = RELATIVE_STEP * (abs(point[index]) or 1.0)
    best = np.zeros_like(output)
    least_error = np.inf
    for _ in range(6):
        step = max((point[index] + step) - point[index], np.spacing(abs(point[index])))  # exact in floating point
        ahead = function(_moved(point, index, step)) - output
        behind = output - function(_moved(point, index, -step))
        change = np.abs(ahead + behind).max()
        if not np.isfinite(change):  # the function ends within the step, as it may at a bound
            if least_error == np.inf:
                best = np.where(np.isfinite(ahead), ahead, behind) / step
            step /= 100
            continue
        bend = np.abs(ahead - behind).max()
        rounding = EPSILON * size / change if change else np.inf
        truncation = (bend / change) ** 2 if bend > 8 * EPSILON * size else 0.0
        if rounding + truncation < least_error:
            least_error = rounding + truncation
            best = (ahead + behind) / (2 * step)
        if least_error < 1e-8:  # a smaller relative error is not worth another trial
            break
        if truncation > rounding or (truncation and not change):
            step *= max(RELATIVE_STEP / np.sqrt(truncation), 1e-4)
        else:
            step *= min(rounding / RELATIVE_STEP**2, 1e8)
    return best


def _moved(point: ndarray, index: int, step: float) -> ndarray:
    moved = point.copy()
    moved[index] += step
    return moved


class Differenced(torch.autograd.Function):
    """Runs an `ArrayFunction` on a tensor [P], with central differences as its backward pass."""

    @staticmethod
    def forward(context: Any, point: Tensor, function: ArrayFunction) -> Tensor:
        context.function = function
        context.point = point.detach().cpu().numpy().copy()
        context.output = function(context.point)
        return point.new_tensor(context.output)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        jacobian = cotangent.new_tensor(central_differences(context.function, context.point, context.output))
        return cotangent.flatten() @ jacobian.reshape(cotangent.numel(), -1), None
