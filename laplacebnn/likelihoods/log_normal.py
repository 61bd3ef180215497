"""Positive targets whose logarithm has Gaussian noise, and their predictive distribution in closed form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.gaussian import Gaussian, GaussianMixture
from laplacebnn.likelihoods.general.calibration import Calibration
from laplacebnn.likelihoods.general.hessian_sqrt import HessianSqrt, IdentitySqrt
from laplacebnn.likelihoods.general.mixture import OutputMixture
from laplacebnn.likelihoods.general.quantiles import Marginal
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.likelihoods.general.tails import TINY
from laplacebnn.likelihoods.noise import NoiseLikelihood
from laplacebnn.likelihoods.shaped import shifted_logarithms


@loadable_option
@dataclass(frozen=True)
class LogNormal(NoiseLikelihood):
    """Positive targets whose scatter is in proportion to their size. The network outputs the mean of ln y.

    p(y | output) = N(ln y | output, 1/beta) / y, where the output and the targets are both [n, C]. This is a density
    of y itself, so its evidence can be ranked against a `Gaussian`'s on the same targets.

    Parameters
    ----------
    beta : float or sequence of float
        The precision of ln y, as in `Gaussian`. A known `sigma` applies to ln y too: a relative error.

    Examples
    --------
    >>> targets = lb.LogNormal(beta=100.0).distribution(torch.zeros(1, 1))
    >>> round(targets.stddev.item(), 1)
    0.1
    """

    elementwise = True
    is_gaussian = True
    transform = distributions.ExpTransform()

    @property
    def of_logs(self) -> Gaussian:
        """The likelihood of ln y."""
        gaussian = object.__new__(Gaussian)
        vars(gaussian).update(beta=self.beta)  # which may be a tensor, with a known sigma
        return gaussian

    def distribution(self, output: Tensor) -> Distribution:
        return distributions.LogNormal(output, self.beta_like(output).rsqrt(), validate_args=False)

    def targets(self, y: Tensor, output: Tensor) -> Tensor:
        y = super().targets(y, output)
        if not (y > 0).all():
            raise ValueError(
                f"LogNormal targets must be above 0, but y holds {y.min():g}. If 0 stands for a value below a "
                "detection limit, give that limit, with lb.Targets(y, left_censored=...)."
            )
        return y

    def log_probs(self, output: Tensor, y: Tensor) -> Tensor:
        return self.of_logs.log_probs(output, y.log()) - y.log()

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        return LogNormal.log_probs(self, output, y).flatten(1).sum(1)

    def score(self, output: Tensor, y: Tensor) -> Tensor:
        return self.of_logs.score(output, y.log())

    def hessian_sqrt(self, output: Tensor, y: Tensor) -> HessianSqrt:
        return IdentitySqrt(output)

    def cdf(self, output: Tensor, y: Tensor) -> Tensor:
        return self.of_logs.cdf(output, y.clamp(min=0).log())

    def log_tail(self, output: Tensor, y: Tensor, upper: Tensor) -> Tensor:
        return self.of_logs.log_tail(output, y.log(), upper)

    def statistics(self, output: Tensor, y: Tensor) -> LossStatistics:
        return self.weighted_statistics(output, y, torch.ones_like(y, dtype=torch.float64))

    def weighted_statistics(self, output: Tensor, y: Tensor, weight: Tensor) -> LossStatistics:
        """Return the statistics of ln y. In `rows` is the sum of ln y, which is minus the log Jacobian."""
        log_jacobian = (weight * y.double().log()).sum().reshape(1)
        return replace(self.of_logs.weighted_statistics(output, y.log(), weight), rows=[log_jacobian])

    def error(self, statistics: LossStatistics) -> Tensor:
        return self.of_logs.error(statistics) + torch.cat(statistics.rows).sum()

    def error_per_beta(self, output: Tensor, y: Tensor, index: int) -> Tensor:
        return self.of_logs.error_per_beta(output, y.log(), index)

    def sum_of_squares(self, statistics: LossStatistics) -> Tensor:
        return self.of_logs.sum_of_squares(statistics)

    def predictive(self, means: Tensor, covariances: Tensor | None, calibration: Calibration) -> OutputMixture:
        return LogNormalMixture(self, means, covariances, calibration)


class LogNormalMixture(OutputMixture):
    """The exponential of a `GaussianMixture`."""

    likelihood: LogNormal
    by_quadrature = ()

    @property
    def _of_logs(self) -> GaussianMixture:
        mixture = self.under(self.likelihood.of_logs)
        assert isinstance(mixture, GaussianMixture)
        return mixture

    def _logarithms(self, y: Targets) -> Targets:
        values = y.values.double().clamp(min=0)
        widths = {} if y.width is None else {"width": (y.width / values).log1p()}
        return y.with_values(values.log(), **widths)

    def row_numel(self, method: str) -> int:
        return self._of_logs.row_numel(method)

    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        noise = self._of_logs.noise_variances()
        variances = self.component_variances().double()
        return self._moments_about((self.means + (variances + noise) / 2).exp(), variances, noise)

    def _moments_about(self, means: Tensor, variances: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return `_moments`, given each component's mean of y, and its variances of the output and of the noise."""
        mean = means.mean(0)
        epistemic = means.square() * variances.expm1() + (means - mean).square()
        aleatoric = means.square() * variances.exp() * noise.expm1()
        return mean, epistemic.mean(0), aleatoric.mean(0)

    def log_prob(self, y: Tensor) -> Tensor:
        log_y = y.double().log()
        return self._of_logs.log_prob(log_y) - log_y.flatten(1).sum(1)

    def log_prob_of_targets(self, y: Targets) -> Tensor:
        logs = self._logarithms(y)
        return self._of_logs.log_prob_of_targets(logs) - logs.values.where(y.is_measured, 0).flatten(1).sum(1)

    def cdf(self, y: Targets) -> Tensor:
        return self._of_logs.cdf(self._logarithms(y))

    def marginal(self) -> Marginal:
        of_logs = self._of_logs.marginal()
        return Marginal(lambda y: of_logs.cdf(np.log(y.clip(0))), lambda levels: of_logs.of_components(levels).exp())

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        return self._of_logs.quantiles(levels).exp()

    def sample(self, count: int) -> Tensor:
        return self._of_logs.sample(count).exp()

    def entropy(self) -> Tensor:
        return self._of_logs.entropy() + self.output_mean().flatten(1).sum(1)

    def mutual_information(self) -> Tensor:
        return self._of_logs.mutual_information()


# The predictions of a regressor of format 2 on the log scale, whose Student-t tails have no finite mean

#: The cap on a variance of ln y where it enters a moment, which keeps that finite far from the data.
LARGEST_VARIANCE = 50.0


@loadable_option
@dataclass(frozen=True)
class LogScale(LogNormal):
    """A `LogNormal` for predictions alone. Its sigma is in the units of y, and a value of 0 or less has no density."""

    def targets(self, y: Tensor, output: Tensor) -> Tensor:
        return NoiseLikelihood.targets(self, y, output)

    def predictive(self, means: Tensor, covariances: Tensor | None, calibration: Calibration) -> OutputMixture:
        return LogScaleMixture(self, means, covariances, calibration)


class LogScaleMixture(LogNormalMixture):
    """Densities and quantiles are exact. The moments are those of a log-normal with the same variance of ln y."""

    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean is that at the most probable weights. Their uncertainty would raise it without bound."""
        noise = (self.calibration.variance_factor * self._of_logs.noise_variances()).clamp(max=LARGEST_VARIANCE)
        variances = (self.calibration.variance_factor * self.component_variances().double()).clamp(max=LARGEST_VARIANCE)
        return self._moments_about((self.means + noise / 2).exp(), variances, noise)

    def log_prob(self, y: Tensor) -> Tensor:
        return super().log_prob(y.clamp(min=TINY)).where((y > 0).all(1), -math.inf)

    def log_prob_of_targets(self, y: Targets) -> Tensor:
        is_impossible = (y.values <= 0) & y.is_measured
        return super().log_prob_of_targets(y).where(~is_impossible.any(1), -math.inf)

    def _logarithms(self, y: Targets) -> Targets:
        return shifted_logarithms(y, self.means.new_zeros(()))
