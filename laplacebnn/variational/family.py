"""What the training loop asks of a variational family."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from laplacebnn.optimize.whitening import Whitening
from laplacebnn.priors.support import Range

#: In whitened units, a scale is SOFTPLUS_SCALE * softplus(rho + UNIT_RHO). That is 1 at rho = 0, where the softplus is
#: still exponential, and it grows only linearly beyond SOFTPLUS_SCALE.
SOFTPLUS_SCALE = 100.0
UNIT_RHO = math.log(math.expm1(1 / SOFTPLUS_SCALE))
#: Below this, softplus(rho) is exp(rho) to rounding.
SMALLEST_RHO = -30.0


def log_softplus(rho: Tensor) -> Tensor:
    """Return ln softplus(rho), which stays finite where the softplus itself rounds to 0."""
    return softplus(rho.clamp(min=SMALLEST_RHO)).log() + (rho - SMALLEST_RHO).clamp(max=0)


def scale_of(rho: Tensor) -> tuple[Tensor, Tensor]:
    """Return the positive scale that an unconstrained rho stands for, and its logarithm. The scale is 1 at rho = 0."""
    log_scale = log_softplus(rho + UNIT_RHO) + math.log(SOFTPLUS_SCALE)
    return log_scale.exp(), log_scale


class Draw(NamedTuple):
    """Points [S, P] with their ln q [S]. For an auxiliary bound, `log_q` is the term in place of ln q."""

    points: Tensor
    log_q: Tensor


class Approximation(nn.Module, ABC):
    """A distribution q from a family, with its trainable parameters.

    Attributes
    ----------
    whitening : Whitening
        The map w = loc + scale u of the continuous coordinates. The parameters describe u, so one step size suits all.
    size : int
        The length P of a point: the continuous coordinates, and then any discrete ones.
    """

    def __init__(self, whitening: Whitening, n_discrete: int = 0) -> None:
        super().__init__()
        self.whitening = whitening
        self.size = len(whitening.loc) + n_discrete

    @abstractmethod
    def draw(self, count: int, paired: bool = False) -> Draw:
        """Draw points w = g(noise, parameters), so that gradients reach the parameters.

        Parameters
        ----------
        count : int
            The number of draws S.
        paired : bool
            Use antithetic noise, which lowers the variance of a mean. A family may ignore this.

        Returns
        -------
        Draw
            The points [S, P] and their ln q [S].
        """

    def sample(self, count: int, paired: bool = False) -> Tensor:
        """Draw points [count, P] alone, in chunks that bound the memory of `draw`."""
        chunk = max(2, min(8192, 2**22 // self.size))
        return torch.cat([self.draw(min(chunk, count - done), paired).points for done in range(0, count, chunk)])

    def log_probs(self, points: Tensor) -> Tensor:
        """Return the terms whose sum over the last axis is ln q.

        Parameters
        ----------
        points : Tensor [S, P]

        Returns
        -------
        Tensor [S, P] or [S, 1]
            One term for each coordinate if they are independent, and else one for each point.
        """
        raise ValueError("This family has no density in closed form, only a bound. Use sample() and elbo().")

    def start_discrete_at(self, values: Tensor) -> None:
        """Move the discrete coordinates' factors near `values` [discrete coordinates], in place."""
        raise TypeError("This family has no discrete coordinates.")

    @torch.no_grad()
    def mean(self) -> Tensor:
        """Return the mean [P]. Unless a family knows it, it is estimated from 256 draws."""
        return torch.stack([self.draw(16, paired=True).points.mean(0) for _ in range(16)]).mean(0)


class Family(ABC):
    """The options of a variational family, as a frozen dataclass. `build` makes the `Approximation` that is trained.

    Its class attributes describe the training that suits it.
    """

    name: ClassVar[str]
    #: Whether it can use a whitening that undoes correlations.
    dense_whitening: ClassVar[bool] = True
    supports_discrete: ClassVar[bool] = False
    learning_rate: ClassVar[float] = 0.03
    #: The most draws in one step, by default.
    max_draws: ClassVar[int] = 32
    #: On a density: the fewest steps at the full learning rate, and the steps over which ln p is faded in.
    min_steps: ClassVar[int] = 300
    annealing_steps: ClassVar[int] = 0

    @abstractmethod
    def numel(self, size: int) -> int:
        """Return about how many numbers an approximation over `size` coordinates holds, for the check on memory."""

    def least_numel(self, size: int) -> int:
        """Return a lower bound on the number of parameters. A file's tensors are held to it before `build` runs."""
        return 0

    @abstractmethod
    def build(self, whitening: Whitening, ranges: list[Range]) -> Approximation:
        """Return an untrained approximation.

        Parameters
        ----------
        whitening : Whitening
            A rough Gaussian fit to the continuous coordinates. It is diagonal unless `dense_whitening`.
        ranges : list of Range
            The values of each discrete coordinate. It is empty unless `supports_discrete`.

        Returns
        -------
        Approximation
            It starts near the whitening's own Gaussian.
        """
