"""The prior over a likelihood's own parameters, where VI, SVGD and HMC sample them beside the weights."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.general.coordinates import LikelihoodCoordinates

#: The prior's curvature in a coordinate at its centre, where it is greatest.
PEAK_CURVATURE = 0.25


class LikelihoodPrior(NamedTuple):
    """The density sech((h - centre) / 2) / 2 pi in each logarithm or logit h, and a flat one in each location.

    That is a half-Cauchy prior on value^-1/2, such as the noise, and Jeffreys' prior on a probability. It weighs as
    much as one row at most. Under a flat one a parameter that may run to its limit, as a dispersion may, would never
    come back.

    Attributes
    ----------
    names : tuple of str
    centres : tuple of float
        One for each of the k coordinates.
    """

    names: tuple[str, ...]
    centres: tuple[float, ...]

    @classmethod
    def of(cls, likelihood: Likelihood, names: Sequence[str], sigma: float | None) -> Self:
        """Centre beta on all the noise, with the typical `sigma`, since it has units. The others centre on 0."""
        centres = []
        for name in names:
            coordinates = LikelihoodCoordinates(likelihood, [name], torch.device("cpu")).start.tolist()
            centres += [-math.log(math.exp(-own) + (sigma or 0) ** 2) if name == "beta" else 0.0 for own in coordinates]
        return cls(tuple(names), tuple(centres))

    def value_and_grad(self, points: Tensor, are_locations: Tensor) -> tuple[Tensor, Tensor]:
        """Return ln p [S] of float64 points [S, k], and its gradient [S, k]."""
        offsets = points - points.new_tensor(self.centres)
        log_probs = offsets / 2 - functional.softplus(offsets) - math.log(math.pi)
        return log_probs.where(~are_locations, 0).sum(1), (0.5 - offsets.sigmoid()).where(~are_locations, 0)
