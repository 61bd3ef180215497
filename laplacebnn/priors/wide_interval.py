"""The logit of a vague range around 0, such as -1e15 to 1e15, computed so that values near 0 keep their digits."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints
from torch.nn import functional

#: Above this lower bound, torch's own low + (high - low) sigmoid(u) rounds by less than 1e-9.
WIDE_BELOW = -1e6

_Interval: Any = constraints.interval


class WideInterval(_Interval):
    """An interval from far below 0 to above it."""


class _WideSigmoid(Transform):
    """The same map as torch's for an interval, as a function of the distance from the point that gives 0."""

    bijective = True
    domain = constraints.real

    def __init__(self, interval: WideInterval) -> None:
        super().__init__()
        self.codomain = interval
        self._low = interval.lower_bound
        self._high = interval.upper_bound
        self._zero = math.log(-self._low / self._high)

    def _call(self, x: Tensor) -> Tensor:
        shifted = (x - self._zero).clamp(max=80)  # so that its exponential is finite, even in float32
        return (shifted.expm1() / (shifted.exp() / self._high - 1 / self._low)).clamp(self._low, self._high)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._zero + torch.log1p(-y / self._low) - torch.log1p(-y / self._high)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return math.log(self._high - self._low) + functional.logsigmoid(x) + functional.logsigmoid(-x)


biject_to.register(WideInterval, _WideSigmoid)
