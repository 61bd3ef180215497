"""The mean-field and full-rank families."""

import math
from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.priors.support import Range
from laplacebnn.variational.discrete import Factors
from laplacebnn.variational.family import Approximation, Draw, Family, scale_of
from laplacebnn.variational.training import with_gradient


class GaussianApproximation(Approximation):
    """A Gaussian q. `shift_and_rho` [2, P] holds the mean and the rho of each scale, in whitened units."""

    def __init__(self, whitening: Whitening) -> None:
        super().__init__(whitening)
        self.shift_and_rho = nn.Parameter(whitening.loc.new_zeros(2, len(whitening.loc)))

    def _shift_and_scale(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean, the scale and the log scale in whitened coordinates, each [P]."""
        shift, rho = self.shift_and_rho.unbind()
        shift = shift * self.whitening.reach
        scale, log_scale = scale_of(rho)
        return shift, scale, log_scale

    @torch.no_grad()
    def mean(self) -> Tensor:
        shift, _, _ = self._shift_and_scale()
        return self.whitening(shift[None])[0]

    @abstractmethod
    def covariance(self) -> Tensor:
        """Return the covariance [P, P]."""

    @abstractmethod
    def variances(self) -> Tensor:
        """Return the marginal variances [P]."""

    def _mix(self, noise: Tensor) -> tuple[Tensor, Tensor | float]:
        """Give standard normal noise [S, P] the family's correlations. Return it, and its variances [P]."""
        return noise, 1.0

    def draw_with_moments(self, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return antithetic points [count, P], the mean [P], the variances [P] and ln det(covariance) / 2.

        The whitening must be diagonal.
        """
        shift, scale, log_scale = self._shift_and_scale()
        mean = self.whitening(shift)
        row_scale = scale * self.whitening.scale
        noise, noise_variances = self._mix(self.whitening.noise(count, paired=True))
        points = torch.addcmul(mean, row_scale, noise)
        return points, mean, row_scale.square() * noise_variances, log_scale.sum() + self.whitening.log_det


class DiagonalGaussian(GaussianApproximation):
    """A Gaussian with independent coordinates."""

    def draw(self, count: int, paired: bool = False) -> Draw:
        shift, scale, log_scale = self._shift_and_scale()
        noise = self.whitening.noise(count, paired)
        points = self.whitening(torch.addcmul(shift, scale, noise))
        return Draw(points, self.whitening.log_normal(noise) - log_scale.sum())

    def log_probs(self, points: Tensor) -> Tensor:
        shift, scale, log_scale = self._shift_and_scale()
        noise = (self.whitening.inverse(points) - shift) / scale
        return -0.5 * (noise.square() + math.log(2 * math.pi)) - log_scale - self.whitening.scale.log()

    def variances(self) -> Tensor:
        _, scale, _ = self._shift_and_scale()
        return (scale * self.whitening.scale).square()

    def covariance(self) -> Tensor:
        return self.variances().diag()


def _correlate(noise: Tensor, lower: Tensor) -> Tensor:
    """Multiply each row of noise [S, P] by I + lower / sqrt(P), where `lower` is strictly lower triangular."""
    return torch.addmm(noise, noise, lower.T, alpha=len(lower) ** -0.5)


def _decorrelate(correlated: Tensor, lower: Tensor) -> Tensor:
    """Invert `_correlate`."""
    upper = lower.T * len(lower) ** -0.5
    return torch.linalg.solve_triangular(upper, correlated, upper=True, left=False, unitriangular=True)


class FullGaussian(GaussianApproximation):
    """A Gaussian whose covariance, in whitened coordinates, has the square root diag(scale) (I + lower / sqrt(P))."""

    def __init__(self, whitening: Whitening) -> None:
        super().__init__(whitening)
        self.lower = nn.Parameter(whitening.loc.new_zeros(self.size, self.size))

    def _mix(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        lower = self.lower.tril(-1)
        return _correlate(noise, lower), 1 + torch.linalg.vecdot(lower, lower) / len(lower)

    def draw(self, count: int, paired: bool = False) -> Draw:
        """Draw points whose ln q has a gradient only through the points themselves (Roeder et al. 2017).

        The ELBO's gradient then has no noise once q is exact.
        """
        shift, scale, log_scale = self._shift_and_scale()
        lower = self.lower.tril(-1)
        noise = self.whitening.noise(count, paired)
        u = torch.addcmul(shift, scale, _correlate(noise, lower))
        if u.requires_grad:
            noise_from_u = _decorrelate((u - shift.detach()) / scale.detach(), lower.detach())
            noise = with_gradient(noise, noise_from_u)
        return Draw(self.whitening(u), self.whitening.log_normal(noise) - log_scale.sum().detach())

    def log_probs(self, points: Tensor) -> Tensor:
        shift, scale, log_scale = self._shift_and_scale()
        noise = _decorrelate((self.whitening.inverse(points) - shift) / scale, self.lower.tril(-1))
        return (self.whitening.log_normal(noise) - log_scale.sum())[:, None]

    def _covariance_root(self) -> Tensor:
        """Return R [P, P] such that the covariance is R' R."""
        _, scale, _ = self._shift_and_scale()
        identity = torch.ones_like(self.whitening.loc).diag()
        return self.whitening.jvp(scale * _correlate(identity, self.lower.tril(-1)))

    def variances(self) -> Tensor:
        return self._covariance_root().square().sum(0)

    def covariance(self) -> Tensor:
        root = self._covariance_root()
        return root.T @ root


class MixedFactors(Approximation):
    """Independent Gaussian and discrete coordinates. It is trained by the score-function estimator."""

    def __init__(self, whitening: Whitening, ranges: list[Range]) -> None:
        super().__init__(whitening, len(ranges))
        self.gaussian = DiagonalGaussian(whitening)
        self.factors = Factors(ranges)
        self.logits = nn.Parameter(whitening.loc.new_zeros(self.factors.n_parameters))

    def draw(self, count: int, paired: bool = False) -> Draw:
        continuous = self.gaussian.draw(count).points
        discrete = self.factors.sample(self.logits.expand(count, -1))
        points = torch.cat([continuous, discrete], 1)
        return Draw(points, self.log_probs(points).sum(1))

    def log_probs(self, points: Tensor) -> Tensor:
        continuous, discrete = points.tensor_split([len(self.whitening.loc)], 1)
        return torch.cat([self.gaussian.log_probs(continuous), self.factors.log_probs(self.logits, discrete)], 1)

    @torch.no_grad()
    def start_discrete_at(self, values: Tensor) -> None:
        self.logits.copy_(self.factors.initial_parameters(values))


@loadable_option
@dataclass(frozen=True)
class MeanField(Family):
    """The family of independent coordinates, q(w) = prod_i N(w_i | m_i, s_i^2) (Blundell et al. 2015).

    It has 2P parameters, and underestimates the variance of correlated coordinates (PRML 10.1.2). A discrete
    coordinate of a `Density` takes a categorical or a Poisson factor. `VI("mean_field")` is short for it.

    Examples
    --------
    >>> target = lb.Density(lambda z: -z.square().sum(1) / 8, 2)
    >>> post = lb.fit(target, method=lb.VI(lb.variational.MeanField(), steps=400))
    >>> post.std().round().tolist()
    [2.0, 2.0]
    """

    name = "mean_field"
    dense_whitening = False
    supports_discrete = True

    def numel(self, size: int) -> int:
        return 2 * size

    def build(self, whitening: Whitening, ranges: list[Range]) -> Approximation:
        return MixedFactors(whitening, ranges) if ranges else DiagonalGaussian(whitening)


@loadable_option
@dataclass(frozen=True)
class FullRank(Family):
    """The family of Gaussians with a full covariance matrix, q(w) = N(w | m, L L') with L triangular.

    It holds P^2 numbers, so it suits up to a few thousand weights. `VI("full_rank")` is short for it.

    Examples
    --------
    >>> precision = torch.tensor([[1.0, 0.8], [0.8, 1.0]]).double().inverse()
    >>> target = lb.Density(lambda z: -((z @ precision) * z).sum(1) / 2, 2)
    >>> post = lb.fit(target, method=lb.VI(lb.variational.FullRank(), steps=400))
    >>> post.covariance().round(decimals=1).tolist()
    [[1.0, 0.8], [0.8, 1.0]]
    """

    name = "full_rank"
    learning_rate = 0.02

    def numel(self, size: int) -> int:
        return size**2

    def least_numel(self, size: int) -> int:
        return size**2

    def build(self, whitening: Whitening, ranges: list[Range]) -> Approximation:
        return FullGaussian(whitening)
