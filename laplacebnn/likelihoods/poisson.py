"""The likelihood for counts."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from laplacebnn.core.serialize import loadable_option
from laplacebnn.likelihoods.base import Likelihood, match_axes
from laplacebnn.likelihoods.hessian_sqrt import DiagonalSqrt, HessianSqrt


@loadable_option
@dataclass(frozen=True)
class Poisson(Likelihood):
    """Counts. The network outputs the logarithm of each one's rate."""

    elementwise = True

    def distribution(self, output: Tensor) -> Distribution:
        return distributions.Poisson(output.exp(), validate_args=False)

    def targets(self, y: Tensor, output: Tensor) -> Tensor:
        y = match_axes(y, output.shape).to(output.dtype)
        if ((y < 0) | (y != y.floor())).any():
            raise ValueError("Poisson targets must be counts, but y holds negative or fractional values.")
        return y

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        # The terms are far larger than their sum, which float32 would lose for counts in the thousands.
        output = output.double()
        y = y.double()
        return (y * output - output.exp() - (y + 1).lgamma()).flatten(1).sum(1)

    def score(self, output: Tensor, y: Tensor) -> Tensor:
        return (y.double() - output.double().exp()).to(output.dtype)

    def hessian_sqrt(self, output: Tensor, y: Tensor) -> HessianSqrt:
        return DiagonalSqrt((output / 2).exp())

    def cdf(self, output: Tensor, y: Tensor) -> Tensor:
        return torch.special.gammaincc(y.clamp(min=0) + 1, output.exp()).where(y >= 0, 0)
