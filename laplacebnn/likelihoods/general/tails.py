"""Log probabilities of tails. Those that only scipy can compute are made differentiable through their density."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from laplacebnn.data.targets import Targets

#: A smaller probability is taken as this, so that its logarithm stays finite.
TINY = 1e-300


def by_scipy(function: Callable[..., Any], *arguments: Tensor | float) -> Tensor:
    """Apply a function of `scipy.special` in float64. The result is on the device of the last argument."""
    last = arguments[-1]
    assert isinstance(last, Tensor)
    arrays = [value.detach().double().cpu().numpy() if isinstance(value, Tensor) else value for value in arguments]
    return torch.as_tensor(function(*arrays), device=last.device)


class _Antiderivative(torch.autograd.Function):
    """A function of x whose `value` is given, and whose derivative is `slope(x)`, which is written in torch."""

    @staticmethod
    def forward(context: Any, x: Tensor, value: Tensor, slope: Callable[[Tensor], Tensor]) -> Tensor:
        context.save_for_backward(x)
        context.slope = slope
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * context.slope(*context.saved_tensors), None, None


def log_of_tail(x: Tensor, probability: Tensor, slope: Callable[[Tensor], Tensor]) -> Tensor:
    """Return ln `probability` as an elementwise function of x, given the derivative `slope` of the probability."""
    return _Antiderivative.apply(x, probability, slope).clamp(min=TINY).log()


def log1m_exp(x: Tensor) -> Tensor:
    """Return ln(1 - exp(x)) for x < 0, which turns the log probability of one tail into that of the other."""
    return (-x.expm1()).clamp(min=TINY).log()


def allowed_range(cdf: Callable[[Tensor], Tensor], y: Targets, is_discrete: bool) -> tuple[Tensor, Tensor]:
    """Return the probability below all the values that each target allows, and that up to their end."""
    values = y.values.double()
    high = cdf(values if y.width is None else values + y.width)
    # The least step is enough to pass a hurdle's mass at 0.
    low = cdf(values - (1 if is_discrete else TINY))
    if y.left_censored is not None:
        low = low.where(~y.left_censored, 0)
    return low, high if y.right_censored is None else high.where(~y.right_censored, 1)
