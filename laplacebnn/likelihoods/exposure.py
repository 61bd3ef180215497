"""Counts over a known exposure, which multiplies the mean of any likelihood whose output is a log mean."""

from torch import Tensor
from torch.distributions import Distribution

from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.base import Likelihood, check_uses
from laplacebnn.likelihoods.general.hessian_sqrt import HessianSqrt


def given_exposure(likelihood: Likelihood, targets: Targets) -> Likelihood:
    """Return the likelihood of these very rows, as `Likelihood.given` does."""
    check_uses(likelihood, targets, "exposure")
    return likelihood if targets.exposure is None else _Offset(likelihood, targets.exposure.log())


class _Offset(Likelihood):
    """Another likelihood, at the output plus a known offset for each target."""

    elementwise = True

    def __init__(self, inner: Likelihood, offset: Tensor) -> None:
        self._inner = inner
        self._offset = offset

    def distribution(self, output: Tensor) -> Distribution:
        return self._inner.distribution(output + self._offset)

    def log_probs(self, output: Tensor, y: Tensor) -> Tensor:
        return self._inner.log_probs(output + self._offset, y)

    def cdf(self, output: Tensor, y: Tensor) -> Tensor:
        return self._inner.cdf(output + self._offset, y)

    def log_tail(self, output: Tensor, y: Tensor, upper: Tensor) -> Tensor:
        return self._inner.log_tail(output + self._offset, y, upper)

    def score(self, output: Tensor, y: Tensor) -> Tensor:
        return self._inner.score(output + self._offset, y)

    def hessian_sqrt(self, output: Tensor, y: Tensor) -> HessianSqrt:
        return self._inner.hessian_sqrt(output + self._offset, y)

    def residual_warning(self, output: Tensor, y: Tensor, weight: Tensor, gamma_share: float) -> str | None:
        return self._inner.residual_warning(output + self._offset, y, weight, gamma_share)
