"""The mean-field and full-rank families."""

import math
from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from laplacebnn.model.support import Range
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.variational.discrete import Factors
from laplacebnn.variational.family import Approximation, Draw, Family, scale_of


class GaussianApproximation(Approximation):
    """`moves` holds the shift of the mean and rho, both in the frame's units."""

    def __init__(self, frame: Whitening) -> None:
        super().__init__()
        self.frame, self.moves = frame, nn.Parameter(frame.centre.new_zeros(2, len(frame.centre)))

    def _parts(self) -> tuple[Tensor, Tensor, Tensor]:
        shift, rho = self.moves.unbind()
        return shift * self.frame.reach, *scale_of(rho)

    @torch.no_grad()
    def centre(self) -> Tensor:
        return self.frame(self._parts()[0][None])[0]

    @abstractmethod
    def covariance(self) -> Tensor: ...

    @abstractmethod
    def variances(self) -> Tensor: ...

    @abstractmethod
    def draw_with_moments(self, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For a diagonal frame: paired points, the mean, the variances, and half the covariance's log determinant."""


class DiagonalGaussian(GaussianApproximation):
    def draw_with_moments(self, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        shift, scale, log_scale = self._parts()
        mean, width = self.frame(shift), scale * self.frame.root
        points = torch.addcmul(mean, width, self.frame.noise(count, paired=True))
        return points, mean, width.square(), log_scale.sum() + self.frame.log_det

    def draw(self, count: int, paired: bool = False) -> Draw:
        (shift, scale, log_scale), noise = self._parts(), self.frame.noise(count, paired)
        return Draw(self.frame(torch.addcmul(shift, scale, noise)), self.frame.log_normal(noise) - log_scale.sum())

    def log_probs(self, points: Tensor) -> Tensor:
        shift, scale, log_scale = self._parts()
        noise = (self.frame.inverse(points) - shift) / scale
        return -0.5 * (noise.square() + math.log(2 * math.pi)) - log_scale - self.frame.root.log()

    def variances(self) -> Tensor:
        return (self._parts()[1] * self.frame.root).square()

    def covariance(self) -> Tensor:
        return self.variances().diag()


class FullGaussian(GaussianApproximation):
    """The root of the covariance, in the frame, is diag(scale) (I + lower / sqrt(P))."""

    def __init__(self, frame: Whitening) -> None:
        super().__init__(frame)
        self.lower = nn.Parameter(frame.centre.new_zeros(len(frame.centre), len(frame.centre)))

    def _mixed(self, noise: Tensor, lower: Tensor) -> Tensor:
        return torch.addmm(noise, noise, lower.T, alpha=len(lower) ** -0.5)

    def _unmixed(self, mixed: Tensor, lower: Tensor) -> Tensor:
        upper = lower.T * len(lower) ** -0.5
        return torch.linalg.solve_triangular(upper, mixed, upper=True, left=False, unitriangular=True)

    def draw_with_moments(self, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        (shift, scale, log_scale), lower = self._parts(), self.lower.tril(-1)
        mean, width = self.frame(shift), scale * self.frame.root
        points = torch.addcmul(mean, width, self._mixed(self.frame.noise(count, paired=True), lower))
        variances = width.square() * (1 + torch.linalg.vecdot(lower, lower) / len(lower))
        return points, mean, variances, log_scale.sum() + self.frame.log_det

    def draw(self, count: int, paired: bool = False) -> Draw:
        """ln q has a gradient only through the points (Roeder et al. 2017), which has no noise once q is exact."""
        (shift, scale, log_scale), lower, noise = self._parts(), self.lower.tril(-1), self.frame.noise(count, paired)
        u = torch.addcmul(shift, scale, self._mixed(noise, lower))
        if u.requires_grad:
            again = self._unmixed((u - shift.detach()) / scale.detach(), lower.detach())
            noise = again - again.detach() + noise
        return Draw(self.frame(u), self.frame.log_normal(noise) - log_scale.sum().detach())

    def log_probs(self, points: Tensor) -> Tensor:
        shift, scale, log_scale = self._parts()
        noise = self._unmixed((self.frame.inverse(points) - shift) / scale, self.lower.tril(-1))
        return (self.frame.log_normal(noise) - log_scale.sum())[:, None]

    def _root_rows(self) -> Tensor:
        identity = torch.ones_like(self.frame.centre).diag()
        return self.frame.stretch(self._parts()[1] * self._mixed(identity, self.lower.tril(-1)))

    def variances(self) -> Tensor:
        return self._root_rows().square().sum(0)

    def covariance(self) -> Tensor:
        rows = self._root_rows()
        return rows.T @ rows


class MixedFactors(Approximation):
    """Independent Gaussian and discrete coordinates. It is trained by the score function."""

    def __init__(self, frame: Whitening, ranges: list[Range]) -> None:
        super().__init__()
        self.frame, self.gaussian, self.factors = frame, DiagonalGaussian(frame), Factors(ranges)
        self.logits = nn.Parameter(frame.centre.new_zeros(self.factors.size))

    def draw(self, count: int, paired: bool = False) -> Draw:
        parts = self.gaussian.draw(count).points, self.factors.sample(self.logits.expand(count, -1))
        points = torch.cat(parts, 1)
        return Draw(points, self.log_probs(points).sum(1))

    def log_probs(self, points: Tensor) -> Tensor:
        real, whole = points.tensor_split([len(self.frame.centre)], 1)
        return torch.cat([self.gaussian.log_probs(real), self.factors.log_probs(self.logits, whole)], 1)

    @torch.no_grad()
    def start_at(self, values: Tensor) -> None:
        self.logits.copy_(self.factors.start(values))


@dataclass(frozen=True)
class MeanField(Family):
    """Independent coordinates (Blundell et al. 2015). It underestimates the variance of correlated ones."""

    name, dense, discrete = "mean_field", False, True

    def floats(self, size: int) -> int:
        return 2 * size

    def build(self, frame: Whitening, ranges: list[Range]) -> Approximation:
        return MixedFactors(frame, ranges) if ranges else DiagonalGaussian(frame)


@dataclass(frozen=True)
class FullRank(Family):
    """Any Gaussian."""

    name, rate = "full_rank", 0.02

    def floats(self, size: int) -> int:
        return size**2

    def build(self, frame: Whitening, ranges: list[Range]) -> Approximation:
        return FullGaussian(frame)
