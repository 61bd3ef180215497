"""An effect for each level of a long category, added to the deep members' outputs and shrunk by the evidence."""

from typing import NamedTuple

import torch
from torch import Tensor

#: The updates of each alpha in one `refit`.
ROUNDS = 10


class LevelEffects(NamedTuple):
    """The Gaussian posterior of one column's effects, by member, level and output.

    Attributes
    ----------
    column : int
    means, variances : Tensor [K, L + 1, C]
        The last entry is the prior, which stands for an unknown level.
    """

    column: int
    means: Tensor
    variances: Tensor

    def at(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Return the means and the variances [K, n, C] of rows with these `cells` [n, columns]."""
        levels = cells[:, self.column].long()
        return self.means[:, levels], self.variances[:, levels]


class EffectsFit:
    """Fits the effects of one column beside the networks, by Newton's method and MacKay's update.

    Each row's own offset leaves that row out, as a new row's will. So the networks are trained on honest residuals,
    and their gradient is that of generalised least squares.

    Attributes
    ----------
    offsets : Tensor [K, n, C]
    """

    def __init__(self, column: int, levels: int, cells: Tensor, weight: Tensor, outputs: int) -> None:
        self._levels = cells[:, column].long()
        self._weight = weight.float()[..., None]
        self.offsets = torch.zeros(*weight.shape, outputs)
        zeros = torch.zeros(len(weight), levels + 1, outputs)
        self.effects = LevelEffects(column, zeros, zeros)

    def refit(self, scores: Tensor, curvatures: Tensor) -> None:
        """Update all, given the slope of each row's log-likelihood in its offset and minus its curvature, [K, n, C]."""
        pulls = scores + curvatures * self.offsets
        by_level = torch.zeros_like(self.effects.means)
        pull = by_level.index_add(1, self._levels, self._weight * pulls)
        precision = by_level.index_add(1, self._levels, self._weight * curvatures)
        alpha = precision.mean(1, keepdim=True).clamp(min=1e-6)
        for _ in range(ROUNDS):  # PRML 3.91 and 3.92
            gamma = (precision / (precision + alpha)).sum(1, keepdim=True)
            squares = (pull / (precision + alpha)).square().sum(1, keepdim=True)
            alpha = (gamma / squares).nan_to_num(1e12).clamp(1e-6, 1e12)
        self.effects = self.effects._replace(means=pull / (precision + alpha), variances=1 / (precision + alpha))
        own = self._weight.clamp(max=1)
        others = (precision[:, self._levels] - own * curvatures).clamp(min=0)
        self.offsets = ((pull[:, self._levels] - own * pulls) / (others + alpha)).where(others > 0, 0)
