"""Coordinates in which a posterior is roughly a standard normal, so that one step size serves every problem."""

import math

import torch
from torch import Tensor, nn

from laplacebnn.core.random import normal


class Whitening(nn.Module):
    """The affine map w = loc + scale u, from whitened coordinates u [S, P] to points w [S, P].

    It also stands for the Gaussian N(loc, scale scale'), which is the image of a standard normal u.

    Attributes
    ----------
    loc : Tensor [P]
    scale : Tensor [P] or [P, P]
        Standard deviations, or a square root of the covariance.
    reach : Tensor [P]
        How far each coordinate may have to travel during a fit, in units of its scale. It is 1 by default.
    log_det : Tensor
        ln |det scale|.
    """

    loc: Tensor
    scale: Tensor
    reach: Tensor
    log_det: Tensor

    def __init__(self, loc: Tensor, scale: Tensor, reach: Tensor | None = None) -> None:
        super().__init__()
        if reach is None:
            reach = torch.ones_like(loc)
        log_det = scale.double().log().sum() if scale.ndim == 1 else torch.linalg.slogdet(scale.double()).logabsdet
        self.register_buffer("loc", loc)
        self.register_buffer("scale", scale.to(loc))
        self.register_buffer("reach", reach.to(loc))
        self.register_buffer("log_det", log_det.to(loc))

    @classmethod
    def from_covariance(cls, loc: Tensor, covariance: Tensor) -> "Whitening":
        """Return the whitening of N(loc, covariance).

        It diagonalises the correlation matrix, which stays accurate when the variances are far apart.
        """
        std = covariance.diagonal().sqrt()
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance / std / std[:, None])
        return cls(loc, std[:, None] * eigenvectors * eigenvalues.clamp(min=1e-15).sqrt())

    @property
    def dense(self) -> bool:
        """Whether `scale` is a matrix."""
        return self.scale.ndim == 2

    def forward(self, u: Tensor) -> Tensor:
        """Return the points loc + scale u."""
        if self.dense:
            return torch.addmm(self.loc, u, self.scale.T)
        return torch.addcmul(self.loc, u, self.scale)

    def inverse(self, points: Tensor) -> Tensor:
        """Return the whitened coordinates u of points [S, P]."""
        offset = points - self.loc
        return torch.linalg.solve(self.scale, offset.T).T if self.dense else offset / self.scale

    def jvp(self, u: Tensor) -> Tensor:
        """Return scale u, the step in the points for a step u [S, P]."""
        return u @ self.scale.T if self.dense else u * self.scale

    def vjp(self, gradient: Tensor) -> Tensor:
        """Turn a gradient [S, P] with respect to the points into one with respect to u."""
        return gradient @ self.scale if self.dense else gradient * self.scale

    def noise(self, count: int, paired: bool = False) -> Tensor:
        """Draw standard normal u [count, P]. With `paired`, the draws are antithetic: they come as u and -u."""
        if not paired or count == 1:
            return normal(self.loc, count, len(self.loc))
        half = self.noise((count + 1) // 2)
        return torch.cat([half, -half])[:count]

    def log_normal(self, u: Tensor) -> Tensor:
        """Return the log density [S] of N(loc, scale scale') at the points whose whitened coordinates are u."""
        return -0.5 * u.square().sum(-1) - (self.log_det + u.shape[-1] * math.log(2 * math.pi) / 2)

    def sample(self, count: int) -> Tensor:
        """Draw points [count, P] from N(loc, scale scale')."""
        return self(self.noise(count))

    def log_prob(self, points: Tensor) -> Tensor:
        """Return the log density [S] of N(loc, scale scale') at points [S, P]."""
        return self.log_normal(self.inverse(points))
