"""The mass of a prior between bounds, by which it is normalised once they cut it off."""

import math

import numpy as np
import torch
from scipy import special
from torch import Tensor, distributions
from torch.distributions import Distribution

from laplacebnn.priors.distributions import typical_values
from laplacebnn.priors.ranges import UnusablePriorError, range_of

#: A smaller difference of two values of a cdf may be mostly their rounding.
LEAST_MASS_BY_CDF = 1e-4


def log_mass(prior: Distribution, low: Tensor, high: Tensor) -> float:
    """Return the log probability that every entry lies between bounds within its range, for a prior on the CPU."""
    while isinstance(prior, distributions.Independent):
        prior = prior.base_dist
    first, last = range_of(prior)
    if (low == first).all() and (high == last).all():
        return 0.0
    if prior.event_shape:
        raise UnusablePriorError("joins its entries, so it cannot be cut off. Drop the bounds.")
    low, high = torch.atleast_1d(low, high)
    try:
        mass = _cdf(prior, high).where(high < last, 1) - _cdf(prior, low).where(low > first, 0)
    except NotImplementedError:
        mass = torch.zeros_like(low)
    if isinstance(prior, distributions.VonMises):  # it repeats for ever, and counts for one period, as with no bounds
        mass = mass.where((high - low).isfinite(), 1)
    is_accurate = mass > LEAST_MASS_BY_CDF
    logs = mass.log() if is_accurate.all() else mass.log().where(is_accurate, _log_integral(prior, low, high))
    return float(logs.sum())


def _cdf(prior: Distribution, values: Tensor) -> Tensor:
    """Return the cdf, also of two priors that lack it in torch and can have mass nearer to an end than any float."""
    if type(prior) is distributions.Beta:
        arguments = (prior.concentration1, prior.concentration0, values)
        return torch.from_numpy(special.betainc(*(argument.numpy() for argument in arguments)))
    if type(prior) is distributions.FisherSnedecor:
        return torch.from_numpy(special.fdtr(prior.df1.numpy(), prior.df2.numpy(), values.numpy()))
    return prior.cdf(values)


def _log_integral(prior: Distribution, low: Tensor, high: Tensor) -> Tensor:
    """Integrate each entry's density by Gauss-Legendre rules, on pieces of every size that float64 has.

    The pieces grow geometrically away from each bound and from the prior's bulk, so no scale need be known.
    """
    anchors = [low, high, torch.zeros_like(low)]
    if (draws := typical_values(prior)) is not None:
        anchors += [draw.expand_as(low) for draw in draws.sort(0).values[10::40]]
    reach = (4 ** low.new_tensor(range(-500, 501))).view(-1, *[1] * low.ndim)
    edges = torch.cat([anchor + sign * reach for anchor in anchors for sign in (-1, 1)])
    edges = edges.clamp(low, high).clamp(-reach[-1], reach[-1]).sort(0).values
    is_new = (edges.diff(dim=0) > 0).flatten(1).any(1)
    starts = edges[:-1][is_new]
    widths = edges.diff(dim=0)[is_new]
    total = torch.full_like(low, -math.inf)
    for node, weight in zip(*np.polynomial.legendre.leggauss(12)):
        terms = prior.log_prob(starts + widths * (1 + node) / 2) + (widths * weight / 2).log()
        # A node that rounds to an end of the range may have no finite density.
        total = total.logaddexp(terms.where(terms.isfinite(), -math.inf).logsumexp(0))
    return total
