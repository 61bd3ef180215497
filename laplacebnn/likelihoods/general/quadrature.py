"""Numerical integration over Gaussian outputs, and quantiles by bisection."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from laplacebnn.core.autograd import gradient_at
from laplacebnn.core.devices import CPU
from laplacebnn.core.random import redirected, seeded
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.general.terms import terms_of

#: The number of points of a quadrature rule.
NODES = 1024
#: The draws at each node, for a distribution that gives neither its moments nor its quantiles.
MOMENT_DRAWS = 512


def covariance_sqrt(covariance: Tensor) -> Tensor:
    """Return R with RR' = `covariance` [..., D, D], which may be singular."""
    lower, failed = torch.linalg.cholesky_ex(covariance)
    if not failed.any():
        return lower
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
    return eigenvectors * eigenvalues.clamp(min=0).sqrt()[..., None, :]


def sobol_normal(dim: int, device: torch.device) -> Tensor:
    """Return quasi-random points [NODES, dim] of a standard normal, in antithetic pairs."""
    with CPU:
        engine = torch.quasirandom.SobolEngine(min(dim, 4096), scramble=True, seed=0)
        uniform = engine.draw(NODES // 2, dtype=torch.float64).clamp(1e-9, 1 - 1e-9).to(device)
    points = torch.special.ndtri(uniform)[:, torch.arange(dim, device=device) % 4096]
    return torch.cat([points, -points])


def standard_normal_log_prob(z: Tensor) -> Tensor:
    """Return ln N(z | 0, I), over the last axis."""
    return -(z.square() + math.log(2 * math.pi)).sum(-1) / 2


def has_tails(dof: Tensor | float) -> bool:
    """Return whether degrees of freedom are finite, as those of single rows always are."""
    return isinstance(dof, Tensor) or dof < math.inf


def _log_gamma(value: Tensor | float) -> Any:
    return value.lgamma() if isinstance(value, Tensor) else math.lgamma(value)


def student_log_prob(distance: Tensor, log_det: Tensor, dim: Tensor | int, dof: Tensor | float) -> Tensor:
    """Return the log density of a multivariate Student-t, or of a Gaussian if `dof` is infinite.

    `distance` is the squared Mahalanobis distance, and `log_det` belongs to the scale matrix.
    """
    if not has_tails(dof):
        return -(distance + log_det + dim * math.log(2 * math.pi)) / 2
    shape = (dof + dim) / 2
    log_area = (dof * math.pi).log() if isinstance(dof, Tensor) else math.log(dof * math.pi)
    constant = _log_gamma(shape) - _log_gamma(dof / 2) - dim / 2 * log_area
    return constant - log_det / 2 - shape * (distance / dof).log1p()


def mean_and_variance(distribution: Distribution, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return a distribution's own moments or, if it has none, integrate its quantile function or average its draws."""
    with suppress(NotImplementedError):
        return distribution.mean, distribution.variance
    z = torch.linspace(-7, 7, 57, dtype=torch.float64, device=device)
    with suppress(NotImplementedError):
        return _weighted_moments(map(distribution.icdf, torch.special.ndtr(z)), (-z.square() / 2).softmax(0).tolist())
    with seeded(0, device), redirected():
        return _weighted_moments((distribution.sample() for _ in range(MOMENT_DRAWS)), [1.0] * MOMENT_DRAWS)


def _weighted_moments(values: Iterable[Tensor], weights: list[float]) -> tuple[Tensor, Tensor]:
    """Return the weighted mean and variance by Welford's recurrence, which holds one value at a time."""
    total = 0.0
    mean: Any = 0.0
    squares: Any = 0.0
    for value, weight in zip(values, weights):
        total += weight
        deviation = value - mean
        mean = mean + weight / total * deviation
        squares = squares + weight * deviation * (value - mean)
    return mean, squares / total


def invert_cdf(
    cdf: Callable[[Tensor], Tensor],
    level: float | Tensor,
    low: Tensor,
    high: Tensor,
    steps: int,
    discrete: bool = False,
) -> Tensor:
    """Return the least y with cdf(y) >= level, elementwise, by bisection. [low, high] is widened if it misses y.

    If y is `discrete`, the result is only below y + 1.
    """
    for _ in range(200):
        below = cdf(low) >= level
        above = cdf(high) < level
        if not (below | above).any():
            break
        width = (high - low).clamp(min=1e-12)
        low = low - 2 * width * below
        high = high + 2 * width * above
    for _ in range(steps):
        if discrete and (high - low).max() < 1:
            break
        middle = (low + high) / 2
        reached = cdf(middle) >= level
        low = low.where(reached, middle)
        high = middle.where(reached, high)
    return high


class MarginalLikelihood:
    """The integral of p(y | mean + R z) N(z | 0, I) over z, for each of n rows.

    The likelihood can be far narrower than the outputs' Gaussian. Points spread over that Gaussian would miss its
    peak, so they are placed where the product has its mass.

    Parameters
    ----------
    likelihood : Likelihood
    mean : Tensor [n, ...]
        The mean of each row's D outputs.
    sqrt : Tensor [n, D, D]
        R, a square root of their covariance.
    y : Targets [n, ...]
    """

    def __init__(self, likelihood: Likelihood, mean: Tensor, sqrt: Tensor, y: Targets) -> None:
        self._likelihood = likelihood
        self._mean = mean
        self._sqrt = sqrt
        self._y = y

    def log_integral(self) -> Tensor:
        """Return the logarithm of each row's integral, [n]."""
        peak, lower = self._find_peak()
        if peak.shape[1] == 1:
            return self._by_trapezoid_rule(peak, lower)
        return self._by_importance_sampling(peak, lower)

    def _outputs(self, z: Tensor) -> Tensor:
        return self._mean + torch.einsum("nij,snj->sni", self._sqrt, z).reshape(len(z), *self._mean.shape)

    def _log_integrand(self, z: Tensor) -> Tensor:
        """Return its value [S, n] at points [S, n, D]."""
        log_likelihood = terms_of(self._likelihood, self._y.repeated(len(z))).log_prob(self._outputs(z).flatten(0, 1))
        return log_likelihood.view(len(z), -1) + standard_normal_log_prob(z)

    @torch.no_grad()
    def _find_peak(self) -> tuple[Tensor, Tensor]:
        """Return the integrand's maximum [n, D], by Fisher scoring, and the Cholesky factor of its curvature there."""
        sqrt = self._sqrt
        rows = torch.arange(len(sqrt), device=sqrt.device)
        eye = torch.eye(sqrt.shape[1], device=sqrt.device).to(sqrt)
        step_sizes = sqrt.new_tensor([0, *(0.5**power for power in range(16))])[:, None, None]
        z = torch.zeros_like(sqrt[:, 0])
        for _ in range(50):
            gradient = gradient_at(self._log_integrand, z[None].clone())[0]
            directions = terms_of(self._likelihood, self._y).directions(self._outputs(z[None])[0])
            whitened = (directions @ sqrt).nan_to_num(0, 0, 0)
            # The curvature is I + W'W. QR factorises it without forming the sum, in which rounding can lose the I.
            lower = torch.linalg.qr(torch.cat([whitened, eye.expand_as(sqrt)], 1), mode="r").R.mT
            step = torch.cholesky_solve(gradient[..., None], lower)[..., 0].nan_to_num(0, 0, 0)
            # No step is longer than 4 standard deviations of the outputs.
            trials = z + step_sizes * step / (step.norm(dim=1, keepdim=True) / 4).clamp(min=1)
            heights = self._log_integrand(trials).nan_to_num(-math.inf)
            height, best = heights.max(0)
            z = trials[best, rows]
            if not (height - heights[0] > 1e-4).any():
                break
        return z, lower

    def _by_trapezoid_rule(self, peak: Tensor, lower: Tensor) -> Tensor:
        """Integrate on a sinh grid, which is finest at the peak and spans the whole Gaussian."""
        width = 1 / lower[:, 0].abs()
        end = ((peak.abs() + 10) / width).asinh()
        t = torch.linspace(-1, 1, NODES, device=end.device).to(end)[:, None, None] * end
        spacing = width * t.cosh() * 2 * end / (NODES - 1)
        return (self._log_integrand(peak + width * t.sinh()) + spacing[..., 0].log()).logsumexp(0)

    def _by_importance_sampling(self, peak: Tensor, lower: Tensor) -> Tensor:
        """Put three quarters of the points at the peak, and the rest on the Gaussian, which bounds the weights."""
        dim = peak.shape[1]
        wide, narrow = sobol_normal(dim, peak.device).view(2, -1, dim).tensor_split([NODES // 8], 1)
        near_peak = peak + torch.linalg.solve_triangular(lower.mT, narrow.flatten(0, 1).T, upper=True).permute(2, 0, 1)
        z = torch.cat([wide.flatten(0, 1)[:, None].expand(-1, len(peak), -1), near_peak])
        log_det = lower.diagonal(dim1=1, dim2=2).abs().log().sum(1)
        at_peak = standard_normal_log_prob(torch.einsum("nji,snj->sni", lower, z - peak)) + log_det
        proposal = torch.logaddexp(standard_normal_log_prob(z) + math.log(1 / 4), at_peak + math.log(3 / 4))
        return (self._log_integrand(z) - proposal).logsumexp(0) - math.log(NODES)
