"""A user's `torch.distributions` object as a prior: its range, its mass between bounds, and its saved form."""

import copy
import inspect
import math
import weakref
from typing import Any

import torch
from scipy import integrate
from torch import Tensor, distributions
from torch.distributions import Distribution, Transform, TransformedDistribution, constraints

from laplacebnn.core.devices import CPU
from laplacebnn.core.random import redirected, seeded
from laplacebnn.core.torch_compat import turn_off_validation

#: The arguments of torch's constructors that say nothing about the distribution, and one that is kept by another name.
_IGNORED_ARGUMENTS = ("validate_args", "cache_size")
_ATTRIBUTE_OF = {"base_distribution": "base_dist"}


def in_float64(value: Any, device: torch.device) -> Any:
    """Return a copy of a distribution with float64 tensors on `device`, which does not check its arguments.

    torch makes `Normal(0.0, 1e-30)` in float32, where its variance is 0.
    """
    if isinstance(value, Tensor):
        return value.detach().to(device, torch.float64 if value.is_floating_point() else None, copy=True)
    if type(value) in (list, tuple):
        return type(value)(in_float64(item, device) for item in value)
    if isinstance(value, weakref.ref):  # a transform's cached inverse
        return None
    if not isinstance(value, Distribution | Transform):
        return value
    duplicate = copy.copy(value)
    vars(duplicate).update({name: in_float64(item, device) for name, item in vars(value).items()})
    if isinstance(duplicate, Distribution):
        turn_off_validation(duplicate)
    return duplicate


def _entry_constraint(prior: Distribution) -> Any:
    constraint: Any = prior.support
    while hasattr(constraint, "base_constraint"):
        constraint = constraint.base_constraint
    return constraint


def is_on_simplex(prior: Distribution) -> bool:
    return type(_entry_constraint(prior)) is type(constraints.simplex)


def range_of(prior: Distribution, name: str) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest value of each entry under the prior of the parameter `name`, on the CPU."""
    constraint = _entry_constraint(prior)
    if constraint.is_discrete:
        raise ValueError(f"The prior of {name!r} is discrete. Give a continuous one, or rank one model for each value.")
    if constraint.event_dim and not is_on_simplex(prior):
        raise ValueError(f"The prior of {name!r} is over matrices. Give priors to the numbers that make up the matrix.")
    if type(prior) is TransformedDistribution and not prior.event_shape and all(t.bijective for t in prior.transforms):
        # torch gives the range of the last transform, which the base may not fill.
        low, high = range_of(prior.base_dist, name)
        for transform in in_float64(prior.transforms, CPU):
            low, high = transform(low), transform(high)
        return low.minimum(high), low.maximum(high)
    ends = getattr(constraint, "lower_bound", -math.inf), getattr(constraint, "upper_bound", math.inf)
    low, high = (torch.as_tensor(end, dtype=torch.float64, device=CPU) for end in ends)
    return low, high


def typical_values(prior: Distribution) -> Tensor:
    """Return some draws, which are the same on every call."""
    with seeded(0, CPU), redirected():
        return prior.sample(torch.Size([101]))


def log_mass(prior: Distribution, low: Tensor, high: Tensor) -> float:
    """Return the log probability that every entry lies between its bounds, for a prior of scalars on the CPU."""
    draws = typical_values(prior).reshape(-1, *[1] * (low.ndim - len(prior.batch_shape)), *prior.batch_shape)
    quantiles = draws.expand(-1, *low.shape).flatten(1) if low.ndim else draws.reshape(-1, 1)
    quantiles = quantiles.sort(0).values[::20]
    total = 0.0
    for entry, (first, last) in enumerate(zip(low.flatten().tolist(), high.flatten().tolist())):
        # Quadrature serves priors that have no cdf in torch too. It works in units of the prior's width.
        width = float(quantiles[-2, entry] - quantiles[1, entry])
        outer = [float(quantiles[end, entry]) + width * reach for end in (0, -1) for reach in (-100, -10, 10, 100)]
        cuts = sorted(cut for cut in (*quantiles[:, entry].tolist(), *outer) if first < cut < last)

        def density(scaled: float, entry: int = entry, width: float = width) -> float:
            return width * float(prior.log_prob(torch.full_like(low, scaled * width)).flatten()[entry].exp())

        pieces = zip([first, *cuts], [*cuts, last])
        mass = sum(integrate.quad(density, a / width, b / width, epsabs=0, epsrel=1e-6)[0] for a, b in pieces)
        total += math.log(mass) if mass > 0 else -math.inf
    return total


def describe(value: Any) -> Any:
    """Return one of torch's own distributions as its name and arguments. Raise a TypeError for any other."""
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, Tensor | int | float):
        return value
    name = type(value).__name__
    if getattr(distributions, name, None) is not type(value):
        raise TypeError(f"{name} is not one of torch's distributions.")
    arguments = [p for p in inspect.signature(type(value)).parameters.values() if p.name not in _IGNORED_ARGUMENTS]
    # Those that default to None are alternatives, such as a covariance and its Cholesky factor.
    alternatives = [argument for argument in arguments if argument.default is None]
    names = [argument.name for argument in arguments if argument not in alternatives[1:]]
    return {
        "name": name,
        "arguments": {key: describe(getattr(value, _ATTRIBUTE_OF.get(key, key), None)) for key in names},
    }


def build(description: Any) -> Any:
    """Invert `describe`."""
    if isinstance(description, list):
        return [build(item) for item in description]
    if not isinstance(description, dict):
        return description
    kind = getattr(distributions, description["name"], None)
    if not (isinstance(kind, type) and issubclass(kind, Distribution | Transform)):
        raise ValueError(f"The saved prior names {description['name']!r}, which is not one of torch's distributions.")
    return kind(**{key: build(item) for key, item in description["arguments"].items()})
