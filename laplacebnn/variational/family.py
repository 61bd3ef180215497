"""What the training loop asks of a variational family."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from laplacebnn.model.support import Range
from laplacebnn.optimize.whitening import Whitening

#: A scale is WIDEST softplus(rho) in the frame's units. It starts at 1, where the softplus is still exponential.
WIDEST = 100.0
UNIT_RHO = math.log(math.expm1(1 / WIDEST))


def log_softplus(rho: Tensor) -> Tensor:
    """Finite also where the softplus rounds to 0."""
    return softplus(rho.clamp(min=-30)).log() + (rho + 30).clamp(max=0)


def scale_of(rho: Tensor) -> tuple[Tensor, Tensor]:
    """A scale that is 1 at rho = 0, and its logarithm."""
    log_scale = log_softplus(rho + UNIT_RHO) + math.log(WIDEST)
    return log_scale.exp(), log_scale


class Draw(NamedTuple):
    """Points [S, P], and ln q of each, or for an auxiliary bound the term that takes its place."""

    points: Tensor
    log_q: Tensor


class Approximation(nn.Module, ABC):
    """A member of a family, with its parameters."""

    frame: Whitening

    @abstractmethod
    def draw(self, count: int, paired: bool = False) -> Draw:
        """Reparameterised draws, independent or in opposite pairs."""

    def log_probs(self, points: Tensor) -> Tensor:
        """ln q by independent part, [S, P] or [S, 1]."""
        raise ValueError("This family has no density in closed form, only a bound. Use sample() and elbo().")

    def start_at(self, values: Tensor) -> None:
        """Move the discrete coordinates near these values."""
        raise TypeError("This family has no discrete coordinates.")

    @torch.no_grad()
    def centre(self) -> Tensor:
        """The mean, exact or estimated."""
        return torch.stack([self.draw(16, paired=True).points.mean(0) for _ in range(16)]).mean(0)


class Family(ABC):
    """The options of a family, and the training that suits it."""

    name: ClassVar[str]
    #: Whether it can use a frame that undoes correlations, and whether it has discrete members.
    dense: ClassVar[bool] = True
    discrete: ClassVar[bool] = False
    rate: ClassVar[float] = 0.03
    #: The most draws in a step, the least steps, and the steps over which a density's logarithm is faded in.
    draws: ClassVar[int] = 32
    least: ClassVar[int] = 300
    annealing: ClassVar[int] = 0

    @abstractmethod
    def floats(self, size: int) -> int:
        """About how many parameters a member has."""

    @abstractmethod
    def build(self, frame: Whitening, ranges: list[Range]) -> Approximation:
        """A member near the frame's own Gaussian, with discrete coordinates over these ranges."""
