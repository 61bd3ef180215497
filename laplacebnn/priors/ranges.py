"""The values that each entry can take under a distribution, where torch's `support` says too little."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, TransformedDistribution, constraints
from torch.distributions.relaxed_categorical import ExpRelaxedCategorical

from laplacebnn.core.devices import CPU


class UnusablePriorError(ValueError):
    """A distribution cannot be a prior. The message completes "The prior of 'rate' ..."."""


def _entry_constraint(constraint: Any) -> Any:
    while hasattr(constraint, "base_constraint"):
        constraint = constraint.base_constraint
    return constraint


def _is_simplex(constraint: Any) -> bool:
    return type(_entry_constraint(constraint)) is type(constraints.simplex)


def is_on_simplex(prior: Distribution) -> bool:
    return _is_simplex(prior.support)


def range_of(prior: Distribution, device: torch.device = CPU) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest value of each entry, under a float64 distribution on `device`."""
    if isinstance(prior, distributions.Independent):
        return range_of(prior.base_dist, device)
    if isinstance(prior, ExpRelaxedCategorical):
        raise UnusablePriorError("is over the logarithms of shares. Give the shares a Dirichlet prior.")
    if isinstance(prior, distributions.MixtureSameFamily):
        low, high = _range_of_mixture(prior, device)
    elif inspect.getattr_static(prior, "support") is vars(TransformedDistribution)["support"]:
        low, high = _range_of_transformed(prior, device)
    else:
        low, high = _ends(prior.support, device)
    shape = prior.batch_shape + prior.event_shape
    return low.expand(shape), high.expand(shape)


def _ends(constraint: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    constraint = _entry_constraint(constraint)
    if constraint.is_discrete:
        raise UnusablePriorError("is discrete. Give a continuous one, or rank one model for each value.")
    if constraint.event_dim and not _is_simplex(constraint):
        raise UnusablePriorError("is over matrices. Give priors to the numbers that make up the matrix.")
    if hasattr(constraint, "cseq"):
        raise UnusablePriorError("joins several kinds of support. Make each part a parameter of its own.")
    ends = getattr(constraint, "lower_bound", -math.inf), getattr(constraint, "upper_bound", math.inf)
    low, high = (torch.as_tensor(end, dtype=torch.float64, device=device) for end in ends)
    return low, high


def _range_of_mixture(prior: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    axis = -1 - len(prior.event_shape)
    low, high = (end.movedim(axis, 0) for end in range_of(prior.component_distribution, device))
    low, order = low.sort(0)
    reached = high.gather(0, order).cummax(0).values
    if (low[1:] > reached[:-1]).any():
        raise UnusablePriorError("has a gap between its components, which no fit can cross. Rank one model for each.")
    return low[0], reached[-1]


def _range_of_transformed(prior: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """Carry the base's range through the transforms. torch gives the range of the last, which it may not fill."""
    low, high = range_of(prior.base_dist, device)
    on_simplex = is_on_simplex(prior.base_dist)
    for transform in prior.transforms:
        for step in _steps(transform):
            if on_simplex:
                raise UnusablePriorError("transforms a simplex. Give the shares a prior, and transform them yourself.")
            low, high = _image(step, low, high)
            on_simplex = _is_simplex(step.codomain)
    return low, high


def _steps(transform: Any) -> list[Any]:
    if isinstance(transform, distributions.ComposeTransform):
        return [step for part in transform.parts for step in _steps(part)]
    if isinstance(transform, distributions.IndependentTransform):
        return _steps(transform.base_transform)
    if isinstance(transform.inv, distributions.IndependentTransform):
        return _steps(transform.inv.base_transform.inv)
    return [transform]


def _image(step: Any, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Return the range to which one transform maps a range."""

    def is_a(*kinds: type) -> bool:
        return isinstance(step, kinds) or isinstance(step.inv, kinds)

    if is_a(distributions.AbsTransform, distributions.SoftmaxTransform):
        raise UnusablePriorError("has a transform with no inverse, and so no density. Give another distribution.")
    if not is_a(distributions.CatTransform, distributions.StackTransform):
        first, last = _ends(step.domain, low.device)
        if (low < first).any() or (high > last).any():
            raise UnusablePriorError("transforms values outside the transform's domain. Give a base that stays inside.")
    if step.domain.event_dim and not is_a(distributions.AffineTransform, distributions.ReshapeTransform):
        if low.isfinite().any() or high.isfinite().any():
            raise UnusablePriorError(
                "mixes entries that have bounds, so its support is no box. Transform in the model."
            )
        return _ends(step.codomain, low.device)
    if is_a(distributions.SigmoidTransform):  # torch's stops short of the ends
        step = torch.sigmoid if isinstance(step, distributions.SigmoidTransform) else torch.logit
    low, high = step(low), step(high)
    return low.minimum(high), low.maximum(high)
