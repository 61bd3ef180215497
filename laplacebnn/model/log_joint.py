"""A log density over a flat vector: all that VI, SVGD and HMC see of a `Model` or a `Density`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.devices import full_precision
from laplacebnn.core.errors import check_count
from laplacebnn.core.memory import batch_rows
from laplacebnn.core.random import seeded
from laplacebnn.model.problem import Problem


def chains_within(points: float) -> int:
    """Return `free_chains`, given how many points cost as much as the overhead of one call."""
    return int(min(64, 2 ** max(2, math.floor(math.log2(max(points, 1))))))


class LogJoint(ABC):
    """The unnormalised log posterior ln p(y, w), as a function of points w [S, P]. Its values are float64.

    Whatever a method does differently for a network and for a density follows from the attributes below.

    Attributes
    ----------
    model : Model or Density
    problem : Problem or None
        The network with its training rows. A density has none.
    start : Tensor [P]
        The point at which a search starts.
    starts : Tensor [n, P] or None
        A density's starting points, over which chains and particles spread. The first is `start`.
    has_gradient : bool
        Whether `value_and_grad` can be used.
    nonlinear : bool
        Whether this is a network with hidden units, whose symmetries make single weights meaningless.
    can_anneal : bool
        Whether VI may fade ln p in. Tempering a network's likelihood would undo the fit that it starts from.
    has_gaussian_prior : bool
        Whether `likelihood_value_and_grad` and `kl_to_prior` can be used.
    has_factors : bool
        Whether `local_log_probs` can be used.
    n_batches : float
        The number of minibatches in one pass over the data.
    cheap_points : int
        How many points one step can evaluate at little more than the cost of one.
    free_chains : int
        How many chains of HMC take little more time than the usual few: a power of 2 from 4 to 64.
    activation_numel : int
        The numbers that a minibatch's gradient holds for each point, where that is known.
    """

    model: Any
    problem: Problem | None = None
    start: Tensor
    starts: Tensor | None = None
    has_gradient = True
    nonlinear = False
    can_anneal = False
    has_gaussian_prior = False
    has_factors = False
    n_batches = 1.0
    cheap_points = 128
    free_chains = 4
    activation_numel = 0

    @abstractmethod
    def log_prob(self, points: Tensor, *, minibatch: bool = False) -> Tensor:
        """Return ln p(y, w) = ln p(y | w) + ln p(w) [S] of points [S, P], detached.

        With `minibatch`, return an unbiased estimate from the next minibatch.
        """

    @abstractmethod
    def value_and_grad(self, points: Tensor, *, minibatch: bool = False) -> tuple[Tensor, Tensor]:
        """Return `log_prob` [S] and its gradient [S, P], both detached."""

    def grad(self, points: Tensor) -> Tensor:
        """Return the gradient [S, P] alone, over all rows."""
        return self.value_and_grad(points)[1]

    def likelihood_value_and_grad(self, points: Tensor, *, minibatch: bool = False) -> tuple[Tensor, Tensor]:
        """Return ln p(y | w) [S] and its gradient [S, P], without the prior."""
        raise NotImplementedError

    def kl_to_prior(self, mean: Tensor, variances: Tensor, half_log_det: Tensor) -> Tensor:
        """Return KL(q || prior) for a Gaussian q with this mean [P], marginal variances [P] and ln det(Sigma) / 2."""
        raise NotImplementedError

    def local_log_probs(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return ln p [S], and for each entry of the points the sum of the terms that depend on it, [S, P]."""
        raise NotImplementedError

    def fit_beta(self, points: Tensor) -> None:
        """Give `model` the beta that maximises the ELBO, from draws [S, P] of q.

        For Gaussian noise it is N / E_q[sum (y - t)^2]. For Student-t noise this takes one EM step.
        """
        raise NotImplementedError

    def complete(self, points: Tensor) -> Tensor:
        """Return the model's own points for `points` [S, P], with draws of any weights that were integrated out."""
        return points

    def monitored(self, points: Tensor) -> Tensor:
        """Return the quantities [S, n] by which to judge whether chains agree. By default they are the points."""
        return points

    def require_gradient(self, method: str) -> None:
        """Raise an error that names `method`, if there is no gradient."""
        if not self.has_gradient:
            raise ValueError(
                f"{method} needs a gradient, but the density is discrete, or autograd's gradient of it is missing "
                'or wrong. Write it with torch operations, or use lb.VI("mean_field"), which needs none.'
            )

    @full_precision()
    def elbo(self, draw: Callable[[int], tuple[Tensor, Tensor]], samples: int, seed: int | None) -> float:
        """Estimate E_q[ln p - ln q] from `samples` draws. `draw(count)` returns points [count, P] and their ln q."""
        check_count("samples", samples)
        chunk = min(4096, batch_rows(len(self.start), self.start.device))
        if self.problem is not None:
            seed = self.problem.data.common_seed(seed)
        total = 0.0
        with torch.no_grad(), seeded(seed, self.start.device):
            for done in range(0, samples, chunk):
                points, log_q = draw(min(chunk, samples - done))
                total += float((self.log_prob(points) - log_q).sum())
        return total / samples
