"""The likelihood for lifetimes whose hazard rises or falls as a power of the age."""

from dataclasses import dataclass

from torch import Tensor, distributions
from torch.distributions import Distribution

from laplacebnn.core.errors import check_positive
from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.likelihoods.base import Likelihood, parameter_like
from laplacebnn.likelihoods.gamma import as_positive
from laplacebnn.likelihoods.general.hessian_sqrt import DiagonalSqrt, HessianSqrt
from laplacebnn.likelihoods.general.tails import TINY, log1m_exp


@loadable_option
@dataclass(frozen=True)
class Weibull(Likelihood):
    """Lifetimes that exceed t with the probability exp(-(t / scale)^shape). The network outputs ln scale.

    Parameters
    ----------
    shape : float
        The fit starts from it. At 1 the hazard is constant, and above 1 it rises with the age.

    Examples
    --------
    >>> x = torch.zeros(6)
    >>> life = lb.Targets([3.0, 5.0, 6.0, 8.0, 9.0, 9.0], right_censored=[False] * 4 + [True] * 2)
    >>> post = lb.fit(lb.curve(lambda x, a: a + x, {"a": 2.0}, lb.Weibull()), (x, life))
    >>> round(post.hyperparameters()["shape"]["estimate"])
    2
    """

    shape: float = 1.0
    elementwise = True
    tuned_parameters = ("shape",)

    def __post_init__(self) -> None:
        check_positive("shape", self.shape)
        object.__setattr__(self, "shape", float(self.shape))

    def _log_hazard(self, output: Tensor, y: Tensor) -> Tensor:
        """Return the logarithm of the cumulative hazard (y / scale)^shape, in float64."""
        log_ratio = y.double().clamp(min=TINY).log() - output
        return parameter_like(self.shape, log_ratio) * log_ratio

    def distribution(self, output: Tensor) -> Distribution:
        return distributions.Weibull(output.exp(), parameter_like(self.shape, output), validate_args=False)

    def targets(self, y: Tensor, output: Tensor) -> Tensor:
        return as_positive(y, output, "Weibull")

    def log_probs(self, output: Tensor, y: Tensor) -> Tensor:
        log_hazard = self._log_hazard(output, y)
        return (parameter_like(self.shape, log_hazard) / y).log() + log_hazard - log_hazard.exp()

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        return Weibull.log_probs(self, output, y).flatten(1).sum(1)

    def score(self, output: Tensor, y: Tensor) -> Tensor:
        return parameter_like(self.shape, output) * self._log_hazard(output, y).expm1().to(output.dtype)

    def hessian_sqrt(self, output: Tensor, y: Tensor) -> HessianSqrt:
        """Return the observed curvature, which is always positive."""
        return DiagonalSqrt(
            parameter_like(self.shape, output) * (self._log_hazard(output, y) / 2).exp().to(output.dtype)
        )

    def cdf(self, output: Tensor, y: Tensor) -> Tensor:
        return -(-self._log_hazard(output, y).exp()).expm1() * (y > 0)

    def log_tail(self, output: Tensor, y: Tensor, upper: Tensor) -> Tensor:
        log_hazard = self._log_hazard(output, y)
        return (-log_hazard.where(upper, 0).exp()).where(upper, log1m_exp(-log_hazard.clamp(max=10).exp()))
