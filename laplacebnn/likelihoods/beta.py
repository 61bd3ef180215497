"""The likelihood for shares between 0 and 1."""

from dataclasses import dataclass

import torch
from scipy import special
from torch import Tensor, distributions
from torch.distributions import Distribution

from laplacebnn.core.errors import check_positive
from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.data.target_options import refuse
from laplacebnn.likelihoods.base import Likelihood, match_axes
from laplacebnn.likelihoods.general.hessian_sqrt import DiagonalSqrt, HessianSqrt
from laplacebnn.likelihoods.general.tails import TINY, by_scipy


@loadable_option
@dataclass(frozen=True)
class Beta(Likelihood):
    """Shares with mean m and variance m (1 - m) / (1 + precision). The network outputs the logit of m.

    Parameters
    ----------
    precision : float
        The fit starts from it. It is the sum of the distribution's two usual parameters.

    Examples
    --------
    >>> shares = lb.Beta(precision=9.0).distribution(torch.zeros(1, 1))
    >>> shares.mean.item(), round(shares.variance.item(), 3)
    (0.5, 0.025)
    """

    precision: float = 10.0
    elementwise = True
    tuned_parameters = ("precision",)

    def __post_init__(self) -> None:
        check_positive("precision", self.precision)
        object.__setattr__(self, "precision", float(self.precision))

    def _counts(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """Return a and b of PRML 2.13."""
        least = torch.finfo(output.dtype).tiny ** 0.25
        return self.precision * output.sigmoid().clamp(min=least), self.precision * (-output).sigmoid().clamp(min=least)

    def distribution(self, output: Tensor) -> Distribution:
        return distributions.Beta(*self._counts(output), validate_args=False)

    def targets(self, y: Tensor, output: Tensor) -> Tensor:
        y = match_axes(y, output.shape).to(output.dtype)
        refuse(
            (y <= 0) | (y >= 1),
            "Beta targets must lie strictly between 0 and 1, but y does not at {}. Divide percentages by 100. For true "
            "zeros use ZeroInflated(Beta()), and for shares of a count Binomial() with its trials.",
        )
        return y

    def log_probs(self, output: Tensor, y: Tensor) -> Tensor:
        a, b = self._counts(output.double())
        y = y.double()
        return (a - 1) * y.log() + (b - 1) * (-y).log1p() + (a + b).lgamma() - a.lgamma() - b.lgamma()

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        return Beta.log_probs(self, output, y).flatten(1).sum(1)

    def score(self, output: Tensor, y: Tensor) -> Tensor:
        a, b = self._counts(output.double())
        return (a * b / (a + b) * (y.double().logit() - a.digamma() + b.digamma())).to(output.dtype)

    def hessian_sqrt(self, output: Tensor, y: Tensor) -> HessianSqrt:
        a, b = self._counts(output.double())
        return DiagonalSqrt((a * b / (a + b) * (a.polygamma(1) + b.polygamma(1)).sqrt()).to(output.dtype))

    def cdf(self, output: Tensor, y: Tensor) -> Tensor:
        return by_scipy(special.betainc, *self._counts(output), y.clamp(0, 1))

    def log_tail(self, output: Tensor, y: Tensor, upper: Tensor) -> Tensor:
        """The incomplete beta function has no formula for its derivatives in a and b, so they are differences."""
        output = output.double()
        y = y.double()
        step = 1e-3
        centre = output.detach()
        # The upper tail is the lower one of 1 - y, whose logit has the other sign.
        behind, middle, ahead = (
            self.cdf((centre + shift).where(~upper, -centre - shift), y.where(~upper, 1 - y)).clamp(min=TINY).log()
            for shift in (-step, 0, step)
        )
        offset = (output - centre) / step
        return middle + offset * (ahead - behind) / 2 + offset.square() * (ahead - 2 * middle + behind) / 2
