"""The likelihood for counts."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.data.target_options import refuse
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.base import Likelihood, match_axes
from laplacebnn.likelihoods.exposure import given_exposure
from laplacebnn.likelihoods.general.hessian_sqrt import DiagonalSqrt, HessianSqrt
from laplacebnn.likelihoods.general.tails import TINY

RATES_REMEDY = "For rates, pass the counts, with lb.Targets(..., exposure=exposure)."


@loadable_option
@dataclass(frozen=True)
class Poisson(Likelihood):
    """Counts. The network outputs the logarithm of each one's rate.

    P(y | output) = m^y exp(-m) / y!, where m = exp(output), times any `exposure` of the `Targets`.
    The output and the counts are both [n, C].

    Examples
    --------
    >>> model = lb.Model(lb.mlp(3, 10, 1, seed=0), lb.Poisson())
    >>> model.likelihood.distribution(torch.zeros(1, 1)).mean.item()
    1.0
    """

    elementwise = True

    def distribution(self, output: Tensor) -> Distribution:
        return distributions.Poisson(output.exp(), validate_args=False)

    def targets(self, y: Tensor, output: Tensor) -> Tensor:
        return as_counts(y, output, "Poisson")

    def given(self, targets: Targets) -> Likelihood:
        return given_exposure(self, targets)

    def log_probs(self, output: Tensor, y: Tensor) -> Tensor:
        # The terms are far larger than their sum, which float32 would lose for counts in the thousands.
        output = output.double()
        y = y.double()
        return y * output - output.exp() - (y + 1).lgamma()

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        return Poisson.log_probs(self, output, y).flatten(1).sum(1)

    def score(self, output: Tensor, y: Tensor) -> Tensor:
        return (y.double() - output.double().exp()).to(output.dtype)

    def hessian_sqrt(self, output: Tensor, y: Tensor) -> HessianSqrt:
        return DiagonalSqrt((output / 2).exp())

    def cdf(self, output: Tensor, y: Tensor) -> Tensor:
        return torch.special.gammaincc(y.clamp(min=0) + 1, output.exp()).where(y >= 0, 0)

    def log_tail(self, output: Tensor, y: Tensor, upper: Tensor) -> Tensor:
        rate = output.double().exp()
        at_least = torch.special.gammainc(y.double().clamp(min=1), rate).where(y > 0, 1)
        return at_least.where(upper, torch.special.gammaincc(y.double() + 1, rate)).clamp(min=TINY).log()

    def residual_warning(self, output: Tensor, y: Tensor, weight: Tensor, gamma_share: float) -> str | None:
        """Test for overdispersion by the score of a negative binomial, and report the ratio of variance to mean."""
        rate = output.double().exp()
        ratio = overdispersion(y - rate, rate, y, 2 * rate.square(), weight, gamma_share)
        if ratio is None:
            return None
        return (
            f"The counts are overdispersed: they vary {ratio:.3g} times as much as Poisson allows, so the error bars "
            "are too narrow. Use NegativeBinomial()."
        )


def overdispersion(
    residual: Tensor, variance: Tensor, expected: Tensor, spread: Tensor, weight: Tensor, gamma_share: float
) -> float | None:
    """Return the ratio of the squared residuals to the variance, if its excess is both certain and large.

    The score is the sum of each square less its `expected` value, and `spread` is the variance of that difference.
    """
    squares = residual.square() / max(1 - gamma_share, 0.1)
    z = (weight * (squares - expected)).sum() / (weight * spread).sum().sqrt()
    ratio = (weight * squares).sum() / (weight * variance).sum()
    return float(ratio) if 4 < z < torch.inf and ratio > 1.5 else None


def as_counts(y: Tensor, output: Tensor, likelihood: str, remedy: str = RATES_REMEDY) -> Tensor:
    """Check that `y` holds counts, and return it in the axes and dtype of the output."""
    y = match_axes(y, output.shape).to(output.dtype)
    fault = "y holds negative or fractional values, first at {}"
    refuse((y < 0) | (y != y.floor()), f"{likelihood} targets must be counts, but {fault}. {remedy}")
    return y
