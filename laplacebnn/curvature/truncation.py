"""A Gaussian cut off at bounds on its coordinates, by Genz's (1992) sequential conditioning."""

import math

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from laplacebnn.core.checks import fixed_noise
from laplacebnn.core.random import generator_on, normal

#: A bound this many standard deviations away cuts off nothing that rounding would keep.
FAR = 8.0
MASS_DRAWS = 1024


def are_near(center: Tensor, std: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Return which coordinates have a bound that cuts off any mass."""
    return (center - low).minimum(high - center) < FAR * std


class TruncatedGaussian:
    """The points center + root z, for standard normal z, that lie between `low` and `high`.

    For `log_masses` alone, the center and the root may be those of several Gaussians that are near the same bounds.
    """

    def __init__(self, center: Tensor, root: Tensor, low: Tensor, high: Tensor) -> None:
        self.center = center
        self.root = root
        self.low = low
        self.high = high
        self.std = root.norm(dim=-1)
        self._near = torch.atleast_2d(are_near(center, self.std, low, high))[0].nonzero()[:, 0]
        self.is_truncated = len(self._near) > 0

    def points(self, noise: Tensor) -> Tensor:
        """Return the points of z [S, size]."""
        return (self.center + noise @ self.root.T).clamp(self.low, self.high)

    def noise(self, count: int) -> Tensor:
        """Draw z [count, size] whose points are within the bounds."""
        if not self.is_truncated:
            return normal(self.center, count, len(self.center))
        if len(self._near) == 1:
            return self._moved_inside(normal(self.center, count, len(self.center)))[0]
        # With several bounds the draws have weights, so each is resampled from several.
        noise, log_weights = self._moved_inside(normal(self.center, 8 * count, len(self.center)))
        return noise[torch.multinomial(log_weights.softmax(0), count, True, generator=generator_on(noise.device))]

    def log_masses(self) -> Tensor:
        """Estimate the log probability of the inside of the bounds, from fixed draws. With one bound it is exact."""
        noise = fixed_noise(self.center, MASS_DRAWS, self.center.shape[-1])
        return self.log_mass(noise[:1] if len(self._near) == 1 else noise)

    def log_mass(self, noise: Tensor) -> Tensor:
        """Return that estimate from standard normal z [S, size]."""
        return self._moved_inside(noise)[1].logsumexp(-1) - math.log(len(noise))

    def _moved_inside(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Draw each bounded coordinate in turn from its truncated conditional. Return z, and its log weight."""
        basis, upper = torch.linalg.qr(self.root[..., self._near, :].mT)
        signs = upper.diagonal(dim1=-2, dim2=-1).sign()[..., None, :]
        basis = basis * signs
        lower = upper.mT * signs
        before = noise @ basis
        after = before.clone()
        log_weights = before.new_zeros(before.shape[:-1])
        for step, index in enumerate(self._near.tolist()):
            mean = self.center[..., index, None] + (after[..., :step] @ lower[..., step, :step, None])[..., 0]
            first = (self.low[index] - mean) / lower[..., step, step, None]
            last = (self.high[index] - mean) / lower[..., step, step, None]
            below = ndtr(first)
            mass = (ndtr(last) - below).clamp(min=1e-300)
            after[..., step] = ndtri(below + mass * ndtr(before[..., step])).clamp(-FAR, FAR).clamp(first, last)
            log_weights += mass.log()
        return noise + (after - before) @ basis.mT, log_weights
