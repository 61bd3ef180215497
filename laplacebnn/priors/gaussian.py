"""The prior over a network's free weights, as the inference methods see it. Here it is Gaussian groups alone."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from laplacebnn.priors.prior import Groups
from laplacebnn.priors.support import Range


class PriorExpansion(NamedTuple):
    """What a prior adds to diag(alpha) around a point: a dense block, in coordinates of its own.

    Attributes
    ----------
    error : float
        Its term of E, with the Jacobian of the map from those coordinates.
    point : Tensor [size]
    tangent : Tensor [K, size]
        The derivative of K of the weights by the point.
    hessian : Tensor [size, size]
        The second derivative of `error` by the point. It need not be positive.
    """

    error: float
    point: Tensor
    tangent: Tensor
    hessian: Tensor


class PriorAtPoints(NamedTuple):
    """A prior at S of the points in which VI, SVGD and HMC move.

    Attributes
    ----------
    weights : Tensor [S, P]
    log_prob : callable
        Returns ln p [S] of the points, which includes the Jacobian of their map to the weights.
    pull_back : callable
        Maps the log-likelihood's gradient by the weights [S, P], which it may overwrite, to the log joint's gradient
        by the points.
    """

    weights: Tensor
    log_prob: Callable[[], Tensor]
    pull_back: Callable[[Tensor], Tensor]


class WeightPrior:
    """N(w | mean, diag(alpha)^-1), with one alpha for each group of weights (PRML 5.162).

    It is also the model's `Space`. `ProductPrior` overrides what differs once some parameters have priors of their own.

    Attributes
    ----------
    grouping : Groups
    mean : Tensor [P] or None
        None is 0.
    alpha : Tensor [G]
    """

    #: Whether the prior's curvature is diag(alpha) alone, which most structures and shortcuts need.
    is_diagonal = True
    is_unconstrained = True
    #: The parameters that a posterior lists by name, and the ones whose priors cannot be normalised.
    names: Sequence[str] = ()
    improper: Sequence[str] = ()
    ranges: Sequence[Range] = ()

    def __init__(self, alpha: float | tuple[float, ...], grouping: Groups, mean: Tensor | None) -> None:
        self.grouping = grouping
        self.mean = mean
        self.size = len(grouping.index)
        self.order: Sequence[int] = range(self.size)
        self.alpha = self._by_group(alpha)

    def _by_group(self, alpha: float | tuple[float, ...]) -> Tensor:
        names = self.grouping.names
        if isinstance(alpha, tuple) and len(alpha) not in (1, len(names)):
            raise ValueError(
                f"alpha has {len(alpha)} values, but the prior has {len(names)} groups: "
                f"{', '.join(names)}. Give one alpha, or one per group."
            )
        with torch.inference_mode(False):  # a later fit may need it in a graph
            return torch.tensor(alpha, dtype=torch.float64, device=self.grouping.index.device).expand(len(names))

    def with_alpha(self, alpha: float | tuple[float, ...]) -> Self:
        """Return this prior with one alpha for all groups, or one for each."""
        prior = copy.copy(self)
        for outdated in ("precision", "_single_precision", "_log_prob_at_mean"):
            vars(prior).pop(outdated, None)
        prior.alpha = self._by_group(alpha)
        return prior

    @cached_property
    @torch.inference_mode(False)
    def precision(self) -> Tensor:
        """The alpha of each weight, [P]. It is 0 for a weight in no group."""
        if len(self.alpha) == 1 and self.is_diagonal:
            return self.alpha.expand(len(self.grouping.index))
        return functional.pad(self.alpha, (0, 1))[self.grouping.index]

    def offset(self, weights: Tensor) -> Tensor:
        """Return weights [..., P] minus the mean."""
        return weights if self.mean is None else weights - self.mean

    # For the search and the Laplace approximation, at one vector of weights [P]

    def value_and_grad(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the prior's term of E, (w - mean)' diag(alpha) (w - mean) / 2, and its gradient [P]."""
        offset = self.offset(weights)
        gradient = self.precision * offset
        return gradient.dot(offset) / 2, gradient

    def expand(self, weights: Tensor) -> PriorExpansion | None:
        """Return what the prior's term of E has beyond its Gaussian part, around weights [P]. None is nothing."""
        return None

    def gammas(self, by_weight: Tensor) -> Tensor:
        """Sum the diagonal [P] of A^-1 beta H over each group, [G]. Each weight in no group adds its own entry."""
        return self.grouping.sum(by_weight).clamp(min=0)

    def in_own_units(self, damping: Tensor, sizes: Callable[[], Tensor]) -> Tensor:
        """Return a `damping` [P] that suits weights of unit scale, corrected for any in the user's units.

        `sizes()` gives the typical size [P] of each weight. `damping` may be overwritten.
        """
        return damping

    def kept_inside(self, weights: Tensor) -> AbstractContextManager[None]:
        """Return a context that undoes what its block does to `weights` in place, where that leaves the support."""
        return nullcontext()

    # For VI, SVGD and HMC, at S points

    def constrain(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights [S, P] of points [S, size], and the map's log determinant [S]."""
        return points, points.new_zeros(len(points))

    def unconstrain(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the points [S, size] of weights [S, P], and whether each [S] is inside the support."""
        return weights, torch.ones(len(weights), dtype=torch.bool, device=weights.device)

    def starting_point(self, weights: Tensor) -> Tensor:
        """Return the point [size] of weights [P], which first move off any bound."""
        return weights

    def at(self, points: Tensor) -> PriorAtPoints:
        """Return the prior at points [S, size]."""
        points = points.detach()
        offset = self.offset(points)
        precision = self.precision if points.dtype == torch.float64 else self._single_precision
        return PriorAtPoints(
            points,
            lambda: self._gaussian_log_prob(offset),
            lambda gradient: gradient.addcmul_(offset, precision, value=-1),
        )

    @cached_property
    def _single_precision(self) -> Tensor:
        """`precision` in float32, since a product of mixed dtypes takes ten times as long."""
        return self.precision.float()

    def _gaussian_log_prob(self, offset: Tensor) -> Tensor:
        return self._log_prob_at_mean - (offset * self.precision * offset).sum(1) / 2

    @cached_property
    def _log_prob_at_mean(self) -> float:
        return float((self.precision[self.precision > 0] / math.tau).log().sum()) / 2

    def point_precisions(self, weights: Tensor, diagonal: Tensor) -> Tensor:
        """Return the diagonal [size] of A over the points, given the `diagonal` [P] of beta H at `weights` [P]."""
        return diagonal + self.precision

    def by_name(self, weights: Tensor) -> dict[str, Tensor]:
        """Return the value [S, ...] of each of `names`, given weights [S, P]."""
        raise ValueError(
            "This model has no named parameters. Name some with lb.Prior(parameters=), or use std() or sample() "
            "for a network's weights."
        )
