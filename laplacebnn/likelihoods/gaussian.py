"""Likelihoods for real targets."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import torch
from scipy import special
from torch import Tensor, distributions

from laplacebnn.core.errors import check_positive, positive_values
from laplacebnn.likelihoods.base import Likelihood, LossStatistics, fit_axes
from laplacebnn.likelihoods.hessian_sqrt import DiagonalSqrt, HessianSqrt, IdentitySqrt


@dataclass(frozen=True)
class NoiseLikelihood(Likelihood):
    """Additive noise of precision beta, which the evidence can re-estimate."""

    beta: Any = 10.0
    elementwise = True

    def __post_init__(self) -> None:
        beta = positive_values("beta", self.beta)
        object.__setattr__(self, "beta", beta[0] if isinstance(beta, tuple) and len(beta) == 1 else beta)

    @property
    def parts(self) -> int:
        return len(self.beta) if isinstance(self.beta, tuple) else 1

    def with_beta(self, beta: Any) -> Self:
        return replace(self, beta=beta)

    def precision(self, like: Tensor) -> Tensor:
        # Filled on the device, where a copy from the host would wait for it.
        return like.new_full((), self.beta) if self.parts == 1 else like.new_tensor(self.beta)

    def scale(self, device: torch.device) -> Tensor:
        return torch.tensor(self.beta, dtype=torch.float64, device=device).reshape(-1)

    def adapted(self, output: Tensor, y: Tensor) -> Likelihood:
        if self.parts not in (1, output.shape[-1]):
            raise ValueError(
                f"beta has {self.parts} values, but the network has {output.shape[-1]} outputs. "
                "Give one beta, or one per output."
            )
        return self

    def target_shape(self, output: Tensor) -> torch.Size:
        return output.shape

    def targets(self, y: Tensor, output: Tensor) -> Tensor:
        return fit_axes(y, output.shape).to(output.dtype)

    def weighted_squares(self, misfit: LossStatistics) -> Tensor:
        """The sum of squared errors in PRML 5.180, one per beta."""
        return 2 * misfit.total


@dataclass(frozen=True)
class Gaussian(NoiseLikelihood):
    """Gaussian noise of variance 1/beta around the network's output (PRML 5.161).

    Parameters
    ----------
    beta : float or sequence of float
        One precision for all outputs, or one per output. The evidence starts from it.
    """

    def distribution(self, output: Tensor) -> distributions.Distribution:
        return distributions.Normal(output, self.precision(output).rsqrt(), validate_args=False)

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        beta = self.precision(output)
        return -0.5 * torch.addcmul((2 * math.pi / beta).log(), (output - y).square(), beta).flatten(1).sum(1)

    def root(self, output: Tensor, y: Tensor) -> HessianSqrt:
        return IdentitySqrt(output)

    def misfit(self, output: Tensor, y: Tensor) -> LossStatistics:
        total = 0.5 * (output - y).double().square().reshape(-1, self.parts).sum(0)
        return LossStatistics(total, torch.full_like(total, y.numel() // self.parts))

    def part(self, output: Tensor, y: Tensor, index: int) -> Tensor:
        return 0.5 * (output - y).reshape(-1, self.parts)[:, index].square().sum()

    def error(self, misfit: LossStatistics) -> Tensor:
        beta = self.scale(misfit.total.device)
        return beta @ misfit.total - 0.5 * misfit.count @ (beta / (2 * math.pi)).log()

    def with_error(self, misfit: LossStatistics, error: Tensor) -> LossStatistics:
        beta, shares = self.scale(error.device), misfit.total.clamp(min=1e-200)
        return replace(misfit, total=misfit.total + (error - self.error(misfit)) * shares / (beta @ shares))


@dataclass(frozen=True)
class StudentT(NoiseLikelihood):
    """Noise with heavy tails, which outliers sway far less. Its curvature is the expected one.

    Parameters
    ----------
    beta : float or sequence of float
        The inverse of the squared scale, as in `Gaussian`. The noise variance is dof / (dof - 2) / beta.
    dof : float
        The degrees of freedom, which stay fixed.
    """

    _: KW_ONLY
    dof: float = 4.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("dof", self.dof)

    def distribution(self, output: Tensor) -> distributions.Distribution:
        width = self.precision(output).rsqrt()
        return distributions.StudentT(output.new_full((), self.dof), output, width, validate_args=False)

    def root(self, output: Tensor, y: Tensor) -> HessianSqrt:
        return DiagonalSqrt(torch.full_like(output, math.sqrt((self.dof + 1) / (self.dof + 3))))

    def cdf(self, output: Tensor, y: Tensor) -> Tensor:
        z = (y - output) * self.precision(output).sqrt()
        return z.new_tensor(special.stdtr(self.dof, z.detach().cpu().numpy()))

    def misfit(self, output: Tensor, y: Tensor) -> LossStatistics:
        squares = (output - y).double().square().reshape(-1, self.parts)
        nothing = 0 * squares.sum(0)  # and NaN if an output is
        return LossStatistics(nothing, torch.full_like(nothing, len(squares)), [squares])

    def part(self, output: Tensor, y: Tensor, index: int) -> Tensor:
        terms = -self.distribution(output).log_prob(y) / self.precision(output)
        return terms.reshape(-1, self.parts)[:, index].sum()

    def error(self, misfit: LossStatistics) -> Tensor:
        residuals = torch.cat(misfit.squares).sqrt()
        return misfit.total.sum() - self.log_prob(residuals, torch.zeros_like(residuals)).sum()

    def weighted_squares(self, misfit: LossStatistics) -> Tensor:
        squares = torch.cat(misfit.squares)
        return ((self.dof + 1) * squares / (self.dof + self.precision(squares) * squares)).sum(0)


@dataclass(frozen=True)
class HeteroscedasticGaussian(Likelihood):
    """Gaussian noise that depends on the input. For C targets the network outputs C means, then C log variances."""

    def distribution(self, output: Tensor) -> distributions.Distribution:
        mean, log_variance = output.chunk(2, -1)
        return distributions.Normal(mean, (log_variance / 2).exp(), validate_args=False)

    def adapted(self, output: Tensor, y: Tensor) -> Likelihood:
        if output.shape[-1] % 2:
            raise ValueError(
                f"HeteroscedasticGaussian needs a mean and a log variance for each target, but the network has "
                f"{output.shape[-1]} output(s). Give it twice as many as there are targets."
            )
        return self

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        mean, log_variance = output.chunk(2, -1)
        terms = log_variance + (mean - y).square() * (-log_variance).exp() + math.log(2 * math.pi)
        return -0.5 * terms.flatten(1).sum(1)

    def root(self, output: Tensor, y: Tensor) -> HessianSqrt:
        log_variance = output.chunk(2, -1)[1]
        return DiagonalSqrt(torch.cat([(-log_variance / 2).exp(), torch.full_like(log_variance, 0.5**0.5)], -1))
