"""A user's `torch.distributions` object as a prior: its copies, its rounding, and its saved form."""

import copy
import inspect
import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, Transform
from torch.distributions.relaxed_bernoulli import LogitRelaxedBernoulli

from laplacebnn.core.devices import CPU
from laplacebnn.core.random import redirected, seeded
from laplacebnn.core.torch_compat import turn_off_validation
from laplacebnn.priors.repaired import (
    GeneralizedPareto,
    Inverse,
    MixtureSameFamily,
    TorchGeneralizedPareto,
    TorchInverse,
)

#: The arguments of torch's constructors that say nothing about the distribution, and those kept by another name.
_IGNORED_ARGUMENTS = ("validate_args", "cache_size")
_ATTRIBUTE_OF = {"base_distribution": "base_dist", "tseq": "transforms", "lims": "_lims", "transform": "inv"}
#: The classes that a file can name, before those that `torch.distributions` exports.
_OTHER_CLASSES = {
    kind.__name__: kind for kind in (GeneralizedPareto, Inverse, LogitRelaxedBernoulli, MixtureSameFamily)
}


def copied(value: Any, convert: Callable[[Tensor], Tensor] = Tensor.clone) -> Any:
    """Return a copy of a distribution, with each tensor converted, which does not check its arguments."""
    if isinstance(value, Tensor):
        return convert(value.detach())
    if type(value) in (list, tuple):
        return type(value)(copied(item, convert) for item in value)
    if isinstance(value, TorchInverse):
        return Inverse(copied(value.inv, convert))
    if type(value) is distributions.Gumbel:  # it holds inverses, which an earlier copy may have broken
        return distributions.Gumbel(copied(value.loc, convert), copied(value.scale, convert), validate_args=False)
    if type(value) is distributions.MixtureSameFamily:
        shares, components = copied((value.mixture_distribution, value.component_distribution), convert)
        return MixtureSameFamily(shares, components, validate_args=False)
    if type(value) is TorchGeneralizedPareto:
        return GeneralizedPareto(*copied((value.loc, value.scale, value.concentration), convert), False)
    if not isinstance(value, Distribution | Transform):
        return value
    duplicate = copy.copy(value)
    if isinstance(duplicate, Transform):
        vars(duplicate)["_inv"] = None  # it refers back. torch's copy drops it, but not once Pyro has been imported
    vars(duplicate).update({name: copied(item, convert) for name, item in vars(duplicate).items()})
    if isinstance(duplicate, Distribution):
        turn_off_validation(duplicate)
    else:
        vars(duplicate)["_cache_size"] = 0  # a cache would keep a graph, which cannot be copied
    return duplicate


def in_float64(prior: Any, device: torch.device) -> Any:
    """Return a copy with float64 tensors on `device`. torch makes `Normal(0.0, 1e-30)` in float32, with no variance."""
    return copied(prior, lambda tensor: tensor.to(device, torch.float64 if tensor.is_floating_point() else None))


def typical_values(prior: Distribution) -> Tensor | None:
    """Return some draws, which are the same on every call, or None if the distribution cannot draw."""
    try:
        with seeded(0, CPU), redirected():
            return prior.sample(torch.Size([101]))
    except NotImplementedError:
        return None


def rounding_error(prior: Distribution) -> float:
    """Return how far the rounding of its arguments to float32 may have moved a prior, in interquartile ranges."""
    rounded = []

    def moved(tensor: Tensor) -> Tensor:
        if tensor.dtype != torch.float32:
            return tensor
        rounded.append(tensor)
        neighbour = tensor.nextafter(2 * tensor)  # outwards, since a Gamma of shape under 1 is drawn in another way
        return (tensor.double() + neighbour.double()) / 2

    other = in_float64(copied(prior, moved), CPU)
    if any(tensor.isposinf().any() for tensor in rounded):
        return math.inf
    if not rounded or (draws := typical_values(in_float64(prior, CPU))) is None:
        return 0.0
    moved_draws = typical_values(other)
    assert moved_draws is not None
    shifts = (draws - moved_draws).abs().nanmedian(0).values
    ordered = draws.sort(0).values
    return float((shifts / (ordered[75] - ordered[25])).nan_to_num(0, 0).max())


def _class_named(name: str) -> Any:
    return _OTHER_CLASSES.get(name) or getattr(distributions, name, None)


def describe(value: Any) -> Any:
    """Return a `copied` distribution of torch's own as its name and arguments. Raise a TypeError for any other."""
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, Tensor | int):
        return value
    if isinstance(value, Real):
        return float(value)
    kind = type(value)
    if _class_named(kind.__name__) is not kind:
        raise TypeError(f"{kind.__name__} is not one of torch's distributions.")
    arguments = [p for p in inspect.signature(kind).parameters.values() if p.name not in _IGNORED_ARGUMENTS]
    # Those that default to None are alternatives. The density uses the last: the Cholesky factor, or the logits.
    alternatives = [argument for argument in arguments if argument.default is None]
    names = [argument.name for argument in arguments if argument not in alternatives[:-1]]
    return {
        "name": kind.__name__,
        "arguments": {key: describe(getattr(value, _ATTRIBUTE_OF.get(key, key), None)) for key in names},
    }


def build(description: Any) -> Any:
    """Invert `describe`."""
    if isinstance(description, list):
        return [build(item) for item in description]
    if not isinstance(description, dict):
        return description
    kind = _class_named(description["name"])
    if not (isinstance(kind, type) and issubclass(kind, Distribution | Transform)):
        raise ValueError(f"The saved prior names {description['name']!r}, which is not one of torch's distributions.")
    return kind(**{key: build(item) for key, item in description["arguments"].items()})
