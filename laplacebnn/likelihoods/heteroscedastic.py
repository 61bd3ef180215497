"""Gaussian noise whose variance the network predicts, and its predictive distribution."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.base import Likelihood, check_uses
from laplacebnn.likelihoods.general.calibration import Calibration
from laplacebnn.likelihoods.general.hessian_sqrt import DiagonalSqrt, HessianSqrt
from laplacebnn.likelihoods.general.mixture import OutputMixture
from laplacebnn.likelihoods.general.quadrature import covariance_sqrt, invert_cdf, sobol_normal, student_log_prob


def _normal_log_tail(self: Likelihood, output: Tensor, y: Tensor, upper: Tensor) -> Tensor:
    """Return `log_tail` for a likelihood whose distribution is a Normal."""
    normal = self.distribution(output.double())
    z = (y - normal.mean) / normal.stddev
    return torch.special.log_ndtr(z.where(~upper, -z))


@loadable_option
@dataclass(frozen=True)
class HeteroscedasticGaussian(Likelihood):
    """Gaussian noise that depends on the input. For C targets the network outputs C means, then C log variances.

    p(y | mean, s) = N(y | mean, exp(s)). The output is [n, 2 C], and the targets are [n, C].

    Examples
    --------
    >>> model = lb.Model(lb.mlp(3, 10, 2, seed=0), lb.HeteroscedasticGaussian())
    >>> noise = model.likelihood.distribution(torch.tensor([[5.0, 0.0]]))
    >>> noise.mean.item(), noise.variance.item()
    (5.0, 1.0)
    """

    def distribution(self, output: Tensor) -> Distribution:
        mean, log_variance = output.chunk(2, -1)
        return distributions.Normal(mean, (log_variance / 2).exp(), validate_args=False)

    def bind(self, output: Tensor, y: Tensor) -> Likelihood:
        if output.shape[-1] % 2:
            raise ValueError(
                f"HeteroscedasticGaussian needs a mean and a log variance for each target, but the network has "
                f"{output.shape[-1]} output(s). Give it twice as many as there are targets."
            )
        return self

    def by_output(self, by_target: Tensor, output: Tensor) -> Tensor:
        return by_target if by_target.shape[-1] == 1 else torch.cat([by_target, by_target], -1)

    def given(self, targets: Targets) -> Likelihood:
        check_uses(self, targets, "sigma")
        return self if targets.sigma is None else _WithSigma(targets.sigma)

    log_tail = _normal_log_tail

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        mean, log_variance = output.chunk(2, -1)
        terms = log_variance + (mean - y).square() * (-log_variance).exp() + math.log(2 * math.pi)
        return -0.5 * terms.flatten(1).sum(1)

    def score(self, output: Tensor, y: Tensor) -> Tensor:
        mean, log_variance = output.chunk(2, -1)
        by_mean = (y - mean) * (-log_variance).exp()
        return torch.cat([by_mean, ((y - mean) * by_mean - 1) / 2], -1)

    def hessian_sqrt(self, output: Tensor, y: Tensor) -> HessianSqrt:
        # The Fisher information is 1 / variance for a mean, and 1/2 for a log variance.
        log_variance = output.chunk(2, -1)[1]
        return DiagonalSqrt(torch.cat([(-log_variance / 2).exp(), torch.full_like(log_variance, 0.5**0.5)], -1))

    def predictive(self, means: Tensor, covariances: Tensor | None, calibration: Calibration) -> OutputMixture:
        return HeteroscedasticMixture(self, means, covariances, calibration)


class _WithSigma(Likelihood):
    """The same, with a known variance sigma^2 added to the one that the network gives."""

    def __init__(self, sigma: Tensor) -> None:
        self._sigma = sigma

    def distribution(self, output: Tensor) -> Distribution:
        mean, log_variance = output.chunk(2, -1)
        return distributions.Normal(mean, (log_variance.exp() + self._sigma.square()).sqrt(), validate_args=False)

    log_tail = _normal_log_tail

    def hessian_sqrt(self, output: Tensor, y: Tensor) -> HessianSqrt:
        own = output.chunk(2, -1)[1].exp()
        variance = own + self._sigma.square()
        return DiagonalSqrt(torch.cat([variance.rsqrt(), own / variance * 0.5**0.5], -1))


class HeteroscedasticMixture(OutputMixture):
    """Given the log variances the targets are Gaussian, so only the log variances are integrated by quadrature."""

    by_quadrature = ("log_prob", "cdf", "quantile", "entropy", "mutual_information")

    def row_numel(self, method: str) -> int:
        return super().row_numel(method) * self.means.shape[-1]

    def mean(self) -> Tensor:
        return self.output_mean().chunk(2, -1)[0]

    def variance_components(self) -> Tensor:
        epistemic = self.output_variance().chunk(2, -1)[0].double()
        # The noise variance is log-normal, with mean exp(mu + s2 / 2).
        aleatoric = (self.means + self.component_variances() / 2).chunk(2, -1)[1].double().exp().mean(0)
        return torch.stack([epistemic, aleatoric], -1)

    def _factorises_over_blocks(self, block_size: int) -> bool:
        return block_size > 1

    def _has_one_block(self) -> bool:
        """Return whether all of a row's outputs have a joint covariance, as `_conditionals` needs."""
        return self.covariances is not None and self.means.ndim == 3 and self.covariances.shape[2] == 1

    def _conditionals(self) -> tuple[Tensor, Tensor]:
        """Return the targets' means [S, n, C] and covariances [S, n, C, C] at S quasi-random log variances.

        This is the conditional of a partitioned Gaussian (PRML 2.81 and 2.82), plus the noise.
        """
        assert self.covariances is not None
        size = self.means.shape[-1] // 2
        covariance = self.covariances[:, :, 0].double()
        sqrt = covariance_sqrt(covariance[..., size:, size:])
        regression = covariance[..., :size, size:] @ torch.linalg.pinv(sqrt).mT
        z = sobol_normal(size, sqrt.device)
        outputs = self.means + torch.einsum("mnij,sj->smni", torch.cat([regression, sqrt], -2), z)
        mean, log_variance = outputs.chunk(2, -1)
        residual_sqrt = covariance_sqrt(covariance[..., :size, :size] - regression @ regression.mT)
        noise = log_variance.clamp(-300, 300).exp().diag_embed()
        return mean.flatten(0, 1), (residual_sqrt @ residual_sqrt.mT + noise).flatten(0, 1)

    def log_prob(self, y: Tensor) -> Tensor:
        if not self._has_one_block():
            return super().log_prob(y)
        mean, covariance = self._conditionals()
        lower = torch.linalg.cholesky(covariance)
        distance = torch.linalg.solve_triangular(lower, (y - mean)[..., None], upper=False).square().sum((-2, -1))
        log_det = 2 * lower.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        log_probs = student_log_prob(distance, log_det, mean.shape[-1], math.inf)
        return log_probs.logsumexp(0) - math.log(len(log_probs))

    @torch.no_grad()
    def quantile(self, level: float) -> Tensor:
        if not self._has_one_block():
            return super().quantile(level)
        mean, covariance = self._conditionals()
        std = covariance.diagonal(dim1=-2, dim2=-1).sqrt()

        def cdf(y: Tensor) -> Tensor:
            return torch.special.ndtr((y - mean) / std).mean(0)

        guess = (mean + std * torch.special.ndtri(mean.new_tensor(level))).median(0).values
        margin = std.median(0).values
        return invert_cdf(cdf, level, guess - margin, guess + margin, steps=40)
