"""Gaussian noise, and its predictive distribution in closed form (PRML 5.172)."""

import copy
import math
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from laplacebnn.core.random import normal_like, redirected
from laplacebnn.core.saving.serialize import SAVED_IF_SET, loadable_option
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.correlations import Correlation
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.general.hessian_sqrt import HessianSqrt, IdentitySqrt
from laplacebnn.likelihoods.general.mixture import DRAWS, OutputMixture
from laplacebnn.likelihoods.general.quadrature import has_tails, student_log_prob
from laplacebnn.likelihoods.general.quantiles import Marginal, as_array, cdf_of_errors, student_cdf, student_quantiles
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.likelihoods.general.tails import log1m_exp
from laplacebnn.likelihoods.noise import NoiseLikelihood, needs_sigma


@loadable_option
@dataclass(frozen=True)
class Gaussian(NoiseLikelihood):
    """Gaussian noise of variance 1/beta around the network's output (PRML 5.161).

    p(y | output) = N(y | output, 1/beta). The output and the targets are both [n, C].

    Parameters
    ----------
    beta : float or sequence of float
        One precision for all outputs, or one per output. The evidence starts from it. If it is left out, a Laplace
        fit of a network chooses one per output.
        For `Targets` with a `sigma` it is the precision of any further scatter, and `math.inf` says there is none.
    correlation : AR or Matern, optional
        How the noise is correlated between `Targets` that have a `position`. By default it is `Matern(0.5)` for those.
        1/beta is then the variance of a single row's noise.

    Examples
    --------
    >>> likelihood = lb.Gaussian(beta=4.0)
    >>> likelihood.distribution(torch.zeros(1, 1)).stddev.item()
    0.5
    """

    correlation: Correlation | None = field(default=None, kw_only=True, metadata=SAVED_IF_SET)
    elementwise = True
    is_gaussian = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.correlation, Correlation | None):
            raise TypeError(f"correlation must be lb.AR(order) or lb.Matern(nu), but it is {self.correlation!r}.")

    def __repr__(self) -> str:
        correlation = "" if self.correlation is None else f", correlation={self.correlation!r}"
        return f"{type(self).__qualname__}(beta={self.beta!r}{correlation})"

    def distribution(self, output: Tensor) -> Distribution:
        return distributions.Normal(output, self.beta_like(output).rsqrt(), validate_args=False)

    def log_probs(self, output: Tensor, y: Tensor) -> Tensor:
        beta = self.beta_like(output)
        residual = output - y
        return torch.addcmul((beta / math.tau).log(), residual * beta, residual, value=-1).mul_(0.5)

    def log_tail(self, output: Tensor, y: Tensor, upper: Tensor) -> Tensor:
        z = (y - output.double()) * self.beta_like(output).sqrt()
        return torch.special.log_ndtr(z.where(~upper, -z))

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        if isinstance(self.beta, float):  # in fewer operations, which are most of a small network's time
            residual = output - y
            constant = output.new_full((), math.log(self.beta / math.tau) / 2)
            return constant.addcmul(residual, residual, value=-self.beta / 2).flatten(1).sum(1)
        return Gaussian.log_probs(self, output, y).flatten(1).sum(1)

    def score(self, output: Tensor, y: Tensor) -> Tensor:
        return (y - output).mul_(self.beta_like(output))

    def hessian_sqrt(self, output: Tensor, y: Tensor) -> HessianSqrt:
        return IdentitySqrt(output)

    def statistics(self, output: Tensor, y: Tensor) -> LossStatistics:
        total = 0.5 * (output - y).double().square().reshape(-1, self.n_betas).sum(0)
        return LossStatistics(total, torch.full_like(total, y.numel() // self.n_betas))

    def weighted_statistics(self, output: Tensor, y: Tensor, weight: Tensor) -> LossStatistics:
        return LossStatistics(self.sum_by_beta((output - y).double().square() * weight) / 2, self.sum_by_beta(weight))

    def error(self, statistics: LossStatistics) -> Tensor:
        beta = self.betas(statistics.total.device)
        return beta @ statistics.total - 0.5 * statistics.count @ (beta / (2 * math.pi)).log()

    def error_per_beta(self, output: Tensor, y: Tensor, index: int) -> Tensor:
        return 0.5 * (output - y).reshape(-1, self.n_betas)[:, index].square().sum()

    def sum_of_squares(self, statistics: LossStatistics) -> Tensor:
        return 2 * statistics.total

    def predictive(self, means: Tensor, covariances: Tensor | None, calibration: Calibration) -> OutputMixture:
        return GaussianMixture(self, means, covariances, calibration)


class GaussianMixture(OutputMixture):
    """Each component is a Gaussian over the targets or, once calibrated, a Student-t of the same shape."""

    by_quadrature = ()

    def rescaled(self, shift: Tensor, scale: Tensor) -> Self:
        """Return the distribution of shift + scale y, for a linearised mixture. Both are [C], or by row [n, C]."""
        assert self.covariances is not None
        std_scale = noise_scale(shift, scale)
        if not (std_scale.square().isfinite() & std_scale.square().reciprocal().isfinite()).all():
            raise ValueError("y is so far from unit scale that its variance overflows. Rescale y, or use predict.")
        by_block = std_scale.view(-1, *self.covariances.shape[2:4])
        result = copy.copy(self)
        result.means = shift + scale * self.means
        result.covariances = self.covariances * by_block[..., None, :] * by_block[..., None]
        betas = self.likelihood.betas(shift.device)[None] if self.betas is None else self.betas
        result.betas = (betas[:, None] if betas.ndim == scale.ndim == 2 else betas) / std_scale.square()
        return result

    def _dof(self, axes: int = 0) -> Any:
        """Return the degrees of freedom: one number, or those of the rows with so many axes after theirs."""
        dof = self.calibration.dof
        return dof.view(-1, *[1] * axes) if isinstance(dof, Tensor) else dof

    @property
    def dim(self) -> int:
        """The number of targets in a row."""
        return self.means[0, 0].numel()

    def row_numel(self, method: str) -> int:
        block_size = 1 if self.covariances is None else self.covariances.shape[-1]
        return self.means[:, 0].numel() * block_size

    def noise_variances(self) -> Tensor:
        """Return 1/beta, in the shape of `means`."""
        if needs_sigma(self.likelihood):
            return self.means.new_zeros((), dtype=torch.float64).expand(self.means.shape)
        betas = self.likelihood.betas(self.means.device)[None] if self.betas is None else self.betas
        if betas.ndim == 2:
            betas = betas.view(len(betas), *[1] * (self.means.ndim - 2), -1)
        return betas.reciprocal().expand(self.means.shape)

    def mean(self) -> Tensor:
        return self.output_mean()

    def variance_components(self) -> Tensor:
        dof = self._dof(self.means.ndim - 2)
        widening = 1 / (1 - 2 / dof).clamp(min=0) if isinstance(dof, Tensor) else self.calibration.variance_factor
        epistemic = self.output_variance()
        aleatoric = self.average(self.noise_variances())
        if isinstance(widening, Tensor) or widening != 1:
            epistemic = epistemic + (widening - 1) * self.average(self.component_variances())
            aleatoric = widening * aleatoric
        return torch.stack([epistemic.double(), aleatoric], -1)

    def _scale_matrices(self) -> Tensor:
        """Return each component's covariance of the targets [M, n, G, g, g], times the calibration's spread."""
        noise = self.noise_variances()
        if self.covariances is None:
            return self.calibration.spread * noise.flatten(2)[..., None, None]
        # Rounding can leave a variance that should be 0 just below it.
        negative = self.covariances.diagonal(dim1=-2, dim2=-1).clamp(max=0)
        return self.calibration.spread * (self.covariances + torch.diag_embed(noise.reshape(negative.shape) - negative))

    def distances(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the squared Mahalanobis distance of the targets from each component, and its ln det, both [M, n]."""
        lower = _cholesky(self._scale_matrices())
        whitened = _solve(lower, (y.double() - self.means).reshape(*lower.shape[:-1], 1))
        return whitened.square().flatten(2).sum(2), _log_det(lower)

    def log_prob(self, y: Tensor) -> Tensor:
        log_probs = student_log_prob(*self.distances(y), self.dim, self.calibration.dof)
        return self.log_average(log_probs)

    def log_prob_of_targets(self, y: Targets) -> Tensor:
        """Return the joint density of the measured targets, times the tail of each limit given those."""
        matrices = self._scale_matrices().double()
        blocks = matrices.shape[1:-1]
        if y.sigma is not None:
            matrices = matrices + y.sigma.double().square().expand(y.shape).reshape(blocks).diag_embed()
        observed = (y.entry_weights > 0).reshape(blocks)
        limits = y.censored
        limits = torch.zeros_like(observed) if limits is None else limits.expand(y.shape).reshape(blocks) & observed
        measured = observed & ~limits
        # The joint tail of several correlated outputs has no closed form.
        if (limits.sum(-1) > 1).any() and self.betas is None and self.calibration == UNCALIBRATED:
            return super().log_prob_of_targets(y)

        # Every other target is given a residual of 0 and a variance of 1, so that it drops out.
        with_measured = matrices * measured[..., None]
        lower = _cholesky(with_measured * measured[..., None, :] + (~measured).double().diag_embed())
        residual = (y.values.double() - self.means).reshape(matrices.shape[:-1])
        whitened = _solve(lower, residual.where(measured, 0)[..., None])
        distance = whitened.square().flatten(2).sum(2)
        dim = measured.flatten(1).sum(1).double()
        dof = self.calibration.dof
        log_probs = student_log_prob(distance, _log_det(lower), dim, dof)
        if limits.any():
            # The conditional of a partitioned Gaussian (PRML 2.81 and 2.82), or of a Student-t.
            regression = _solve(lower, with_measured)
            variance = matrices.diagonal(dim1=-2, dim2=-1) - regression.square().sum(-2)
            if has_tails(dof):
                variance = variance * ((dof + distance) / (dof + dim))[..., None, None]
            std = variance.where(limits, 1).sqrt()
            z = (residual - (regression * whitened).sum(-2)) / std
            if y.right_censored is not None:
                z = z.where(~y.right_censored.expand(y.shape).reshape(blocks), -z)

            def log_cdf(z: Tensor) -> Tensor:
                if has_tails(dof):
                    return student_cdf(z, (dof + dim)[:, None, None]).log()
                return torch.special.log_ndtr(z)

            tails = log_cdf(z)
            if y.width is not None:
                width = y.width.expand(y.shape).reshape(blocks) / std
                high = (z + width).minimum(-z)  # the interval or its mirror image, whichever has the smaller tails
                tails = (log_cdf(high) + log1m_exp(log_cdf(high - width) - log_cdf(high))).where(width > 0, tails)
            log_probs = log_probs + tails.where(limits, 0).flatten(2).sum(2)
        return self.log_average(log_probs)

    def scales(self, sigma: Tensor | None = None) -> Tensor:
        """Return each component's scale of each target, in the shape of `means`."""
        variances = self.calibration.spread * (self.component_variances() + self.noise_variances())
        return (variances if sigma is None else variances + sigma.square()).sqrt()

    def cdf(self, y: Targets) -> Tensor:
        return self.average(student_cdf((y.values - self.means) / self.scales(y.sigma), self._dof(self.means.ndim - 2)))

    def marginal(self) -> Marginal:
        dof = self._dof(self.means.ndim - 2)
        scales = self.scales()
        means = as_array(self.means)
        cdf = cdf_of_errors(scales, dof, self.log_weights)
        return Marginal(
            lambda y: cdf(y[:, None] - means),
            lambda levels: self.means + scales * student_quantiles(levels, dof, scales),
        )

    def sample(self, count: int) -> Tensor:
        components = self._draw_components(count)
        return (self._of_components(self.means, components) + self.draw_errors(components)).transpose(0, 1)

    def draw_errors(self, components: Tensor) -> Tensor:
        """Draw how far targets [S, n, ...] lie from the means of these `components` [S, n]."""
        if self.covariances is None:
            scales = self._of_components((self.calibration.spread * self.noise_variances()).sqrt(), components)
            noise = scales * normal_like(scales)
        else:
            noise = self._draw_noise(self._scale_matrices(), components)
        dof = self.calibration.dof
        if has_tails(dof):
            dof = torch.as_tensor(self._dof(noise.ndim - 2), dtype=noise.dtype, device=noise.device)
            with redirected():
                chi_squared = distributions.Chi2(dof.expand(*components.shape, *[1] * (noise.ndim - 2))).sample()
            noise = noise * (dof / chi_squared).sqrt()
        return noise

    def entropy(self) -> Tensor:
        within = self._component_entropy(_log_det(_cholesky(self._scale_matrices()))).mean(0)
        if len(self.means) == 1:
            return within
        # Only what the mixing adds is estimated by Monte Carlo. It is small, and so is its error.
        excess = torch.zeros_like(within)
        for draw in range(DRAWS):
            component = self._component(draw * len(self.means) // DRAWS)
            y = component.sample(1)[:, 0]
            excess = excess + component.log_prob(y) - self.log_prob(y)
        return within + (excess / DRAWS).clamp(min=0)

    def mutual_information(self) -> Tensor:
        noise_log_det = (self.calibration.spread * self.noise_variances()).log().flatten(2).sum(2)
        return (self.entropy() - self._component_entropy(noise_log_det).mean(0)).clamp(min=0)

    def _component_entropy(self, log_det: Tensor) -> Tensor:
        """Return the entropy of a Gaussian, or of the calibration's Student-t, with this ln det of its scale."""
        dof = self.calibration.dof
        peak = student_log_prob(torch.zeros_like(log_det), log_det, self.dim, dof)
        if not has_tails(dof):
            return self.dim / 2 - peak
        half = torch.as_tensor(dof, dtype=torch.float64, device=peak.device) / 2
        return (half + self.dim / 2) * ((half + self.dim / 2).digamma() - half.digamma()) - peak

    def _component(self, index: int) -> Self:
        component = copy.copy(self)
        component.means = self.means[index, None]
        if self.covariances is not None:
            component.covariances = self.covariances[index, None]
        if self.betas is not None:
            component.betas = self.betas[index, None]
        return component


def noise_scale(shift: Tensor, scale: Tensor) -> Tensor:
    """Return the factor on the noise of shift + scale y. A constant target has scale 0, and still needs a density."""
    return scale.where(scale != 0, 1e-8 * shift.abs().clamp(min=1))


def _cholesky(matrices: Tensor) -> Tensor:
    """Return the lower Cholesky factors of covariance matrices."""
    if matrices.shape[-1] == 1:
        return matrices.sqrt()
    lower, failed = torch.linalg.cholesky_ex(matrices)
    if not failed.any():
        return lower
    # A float32 covariance can be indefinite by more than a small noise variance.
    jitter = matrices.shape[-1] * 1e-6 * matrices.diagonal(dim1=-2, dim2=-1) * failed[..., None].bool()
    return torch.linalg.cholesky(matrices + torch.diag_embed(jitter))


def _solve(lower: Tensor, columns: Tensor) -> Tensor:
    return columns / lower if lower.shape[-1] == 1 else torch.linalg.solve_triangular(lower, columns, upper=False)


def _log_det(lower: Tensor) -> Tensor:
    """Return each row's ln det [M, n], from the Cholesky factors [M, n, G, g, g] of its blocks."""
    return 2 * lower.diagonal(dim1=-2, dim2=-1).log().flatten(2).sum(2)
