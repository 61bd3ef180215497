"""A Gaussian cut off at bounds on its coordinates, by Genz's (1992) sequential conditioning."""

import math

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from laplacebnn.core.random import generator_on, normal

#: A bound this many standard deviations away cuts off nothing that rounding would keep.
FAR = 8.0


class TruncatedGaussian:
    """The points center + root z, for standard normal z, that lie between `low` and `high`."""

    def __init__(self, center: Tensor, root: Tensor, low: Tensor, high: Tensor) -> None:
        self.center = center
        self.root = root
        self.low = low
        self.high = high
        self.std = root.norm(dim=1)
        self._near = ((center - low).minimum(high - center) < FAR * self.std).nonzero()[:, 0]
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

    def log_mass(self, noise: Tensor) -> float:
        """Estimate the log probability of the inside of the bounds, from standard normal z [S, size]."""
        return float(self._moved_inside(noise)[1].logsumexp(0)) - math.log(len(noise))

    def _moved_inside(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Draw each bounded coordinate in turn from its truncated conditional. Return z, and its log weight."""
        basis, upper = torch.linalg.qr(self.root[self._near].T)
        signs = upper.diagonal().sign()
        basis = basis * signs
        lower = upper.T * signs
        before = noise @ basis
        after = before.clone()
        log_weights = noise.new_zeros(len(noise))
        for step, index in enumerate(self._near.tolist()):
            mean = self.center[index] + after[:, :step] @ lower[step, :step]
            first = (self.low[index] - mean) / lower[step, step]
            last = (self.high[index] - mean) / lower[step, step]
            mass = (ndtr(last) - ndtr(first)).clamp(min=1e-300)
            after[:, step] = ndtri(ndtr(first) + mass * ndtr(before[:, step])).clamp(-FAR, FAR).clamp(first, last)
            log_weights += mass.log()
        return noise + (after - before) @ basis.T, log_weights
