"""The likelihood for counts that vary more than Poisson's do."""

from dataclasses import dataclass

from scipy import special
from torch import Tensor, distributions
from torch.distributions import Distribution
from torch.nn.functional import logsigmoid

from laplacebnn.core.errors import check_positive
from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.base import Likelihood, parameter_like
from laplacebnn.likelihoods.exposure import given_exposure
from laplacebnn.likelihoods.general.hessian_sqrt import DiagonalSqrt, HessianSqrt
from laplacebnn.likelihoods.general.tails import by_scipy, log_of_tail
from laplacebnn.likelihoods.poisson import as_counts


@loadable_option
@dataclass(frozen=True)
class NegativeBinomial(Likelihood):
    """Counts with mean m and variance m + m^2 / dispersion. The network outputs ln m, for an `exposure` of 1.

    A count is Poisson, with a rate that is gamma distributed about m. The output and the counts are both [n, C].

    Parameters
    ----------
    dispersion : float
        The evidence starts from it. As it grows, the counts become Poisson's.

    Examples
    --------
    >>> counts = lb.NegativeBinomial(dispersion=2.0).distribution(torch.zeros(1, 1))
    >>> round(counts.mean.item(), 3), round(counts.variance.item(), 3)
    (1.0, 1.5)
    """

    dispersion: float = 1.0
    elementwise = True
    tuned_parameters = ("dispersion",)

    def __post_init__(self) -> None:
        check_positive("dispersion", self.dispersion)
        object.__setattr__(self, "dispersion", float(self.dispersion))

    def _logits(self, output: Tensor) -> Tensor:
        """Return the log odds of m / (m + dispersion)."""
        return output - parameter_like(self.dispersion, output).log()

    def distribution(self, output: Tensor) -> Distribution:
        count = parameter_like(self.dispersion, output)
        return distributions.NegativeBinomial(count, logits=self._logits(output), validate_args=False)

    def targets(self, y: Tensor, output: Tensor) -> Tensor:
        return as_counts(y, output, type(self).__name__)

    def given(self, targets: Targets) -> Likelihood:
        return given_exposure(self, targets)

    def log_probs(self, output: Tensor, y: Tensor) -> Tensor:
        # The terms are far larger than their sum, which float32 would lose.
        output = output.double()
        y = y.double()
        k = parameter_like(self.dispersion, output)
        # ln(Gamma(y + k) / Gamma(k) / k^y). Stirling's series keeps its digits as the dispersion runs to infinity.
        stirling = (y + k - 0.5) * (y / k).log1p() - y + (1 / (y + k) - 1 / k) / 12
        log_ratio = stirling.where(k > 1e3, (y + k).lgamma() - k.lgamma() - y * k.log())
        return log_ratio - (y + 1).lgamma() + y * output + (y + k) * logsigmoid(-self._logits(output))

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        return NegativeBinomial.log_probs(self, output, y).flatten(1).sum(1)

    def score(self, output: Tensor, y: Tensor) -> Tensor:
        logits = self._logits(output)
        return y * (-logits).sigmoid() - self.dispersion * logits.sigmoid()

    def hessian_sqrt(self, output: Tensor, y: Tensor) -> HessianSqrt:
        # The Fisher information is m k / (m + k), for the dispersion k.
        return DiagonalSqrt((self.dispersion * self._logits(output).sigmoid()).sqrt())

    def cdf(self, output: Tensor, y: Tensor) -> Tensor:
        probability = by_scipy(special.betainc, self.dispersion, y.clamp(min=0) + 1, (-self._logits(output)).sigmoid())
        return probability.where(y >= 0, 0)

    def log_tail(self, output: Tensor, y: Tensor, upper: Tensor) -> Tensor:
        output = output.double()
        # The last count below the upper tail, or the last in the lower tail.
        last = y.double() - upper.double()
        above = by_scipy(special.betainc, last.clamp(min=0) + 1, self.dispersion, self._logits(output).sigmoid())
        probability = above.where(last >= 0, 1).where(upper, self.cdf(output, last))

        def slope(output: Tensor) -> Tensor:
            size = self.log_probs(output, last.clamp(min=0)).exp() * (last + self.dispersion) * (last >= 0)
            return size.where(upper, -size) * self._logits(output).sigmoid()

        return log_of_tail(output, probability, slope)
