"""The quantiles of a mixture of continuous distributions, and those of its Student-t components."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from scipy import special
from torch import Tensor

from laplacebnn.likelihoods.general.quadrature import has_tails
from laplacebnn.likelihoods.general.tails import TINY, by_scipy

#: A search ends within this many standard normal units of its level, or this share of its first bracket.
TOLERANCE = 1e-12
MOST_STEPS = 100


def student_cdf(z: Tensor, dof: Tensor | float) -> Tensor:
    """Return the cdf of a standard Student-t, or of a standard normal if `dof` is the number infinity."""
    return by_scipy(special.stdtr, dof, z) if has_tails(dof) else torch.special.ndtr(z)


def student_quantile(level: Tensor | float, dof: Tensor | float) -> Any:
    """Return the inverse of `student_cdf`, which is a number if both arguments are."""
    if isinstance(level, Tensor):
        return by_scipy(special.stdtrit, dof, level) if has_tails(dof) else torch.special.ndtri(level)
    if isinstance(dof, Tensor):
        return student_quantile(torch.full_like(dof, level), dof)
    return float(special.stdtrit(dof, level) if has_tails(dof) else special.ndtri(level))


class Marginal(NamedTuple):
    """Each target's own distribution, as a mixture of M continuous components, ready to be evaluated often.

    Attributes
    ----------
    cdf : callable
        Maps an array of values [Q, n, ...] to their probabilities. On a few rows numpy takes a third of torch's time.
    of_components : callable
        Maps Q levels to each component's quantiles, a tensor [Q, M, n, ...].
    """

    cdf: Callable[[ndarray], ndarray]
    of_components: Callable[[Sequence[float]], Tensor]


def as_array(values: Any) -> Any:
    """Return a tensor as an array of float64, and a number as it is."""
    return values.double().numpy(force=True) if isinstance(values, Tensor) else values


def cdf_of_errors(scales: Tensor, dof: Tensor | float, log_weights: Tensor | None) -> Callable[[ndarray], ndarray]:
    """Return the map from how far values lie above each component's mean, [Q, M, n, ...], to their mixture's cdf.

    The components are Student-t with `scales` [M, n, ...], and have `log_weights` [M, n] unless they are equal.
    """
    widths = as_array(scales)
    dofs = as_array(dof)
    weights = 1 / len(widths)
    if log_weights is not None:
        weights = np.exp(as_array(log_weights)).reshape(*log_weights.shape, *[1] * (widths.ndim - 2))

    def cdf(errors: ndarray) -> ndarray:
        z = np.fmin(errors / widths, np.inf)  # a component of no width has reached its own mean
        if has_tails(dof):
            return (special.stdtr(dofs, z) * weights).sum(1)
        # On many numbers torch's is several times as fast.
        below = special.ndtr(z) if z.size < 1024 else torch.special.ndtr(torch.from_numpy(z)).numpy()
        return (below * weights).sum(1)

    return cdf


def student_quantiles(levels: Sequence[float], dof: Tensor | float, like: Tensor) -> Tensor:
    """Return `student_quantile` of each level, on an axis before those of `like`."""
    if isinstance(dof, Tensor):
        return torch.stack([student_quantile(level, dof) for level in levels])[:, None]
    values = like.new_tensor([student_quantile(level, dof) for level in levels], dtype=torch.float64)
    return values.view(-1, *[1] * like.ndim)


def mixture_quantiles(marginals: Sequence[Marginal], weights: Sequence[float], levels: Sequence[float]) -> Tensor:
    """Return the quantiles [n, Q, ...] of a mixture of marginals. They lie between those of its components."""
    own = torch.cat([marginal.of_components(levels) for marginal in marginals], 1)
    if own.shape[1] == 1:
        return own[:, 0].transpose(0, 1)

    def cdf(y: ndarray) -> ndarray:
        return reduce(np.add, [weight * marginal.cdf(y) for weight, marginal in zip(weights, marginals)])

    ends = as_array(own)
    found = quantile_between(cdf, np.reshape(levels, (-1, *[1] * (own.ndim - 2))), ends.min(1), ends.max(1))
    return torch.from_numpy(found).to(own.device).transpose(0, 1)


@np.errstate(all="ignore")
def quantile_between(cdf: Callable[[ndarray], ndarray], level: Any, low: ndarray, high: ndarray) -> ndarray:
    """Return the least y from `low` to `high` with cdf(y) >= level, elementwise. The cdf may jump only at those ends.

    This is Chandrupatla's (1997) method on the normal scale, where a mixture's cdf is nearly linear.
    """
    target = special.ndtri(level)

    def excess(y: ndarray) -> ndarray:
        return special.ndtri(np.minimum(np.maximum(cdf(y), TINY), 1 - 2**-53)) - target

    # The root lies between a, which is the newest point, and b. The point before them is c.
    a = low
    b = np.nextafter(high, low)
    at_a = excess(a)
    at_b = excess(b)
    result = np.where(at_a >= 0, a, high)
    is_open = (at_a < 0) & (at_b > 0)
    least_width = TOLERANCE * (b - a) + 2**-51 * np.maximum(abs(a), abs(b))
    step = at_a / (at_a - at_b)
    for _ in range(MOST_STEPS):
        if not is_open.any():
            break
        new = np.where(is_open, a + step * (b - a), a)
        at_new = excess(new)
        result = np.where(is_open, new, result)
        is_same_side = (at_new > 0) == (at_a > 0)
        c, at_c = np.where(is_same_side, a, b), np.where(is_same_side, at_a, at_b)
        b, at_b = np.where(is_same_side, b, a), np.where(is_same_side, at_b, at_a)
        a, at_a = new, at_new
        is_open &= (abs(at_a) > TOLERANCE) & (abs(b - a) > least_width)

        place = (a - b) / (c - b)
        height = (at_a - at_b) / (at_c - at_b)
        is_monotone = (height**2 < place) & ((1 - height) ** 2 < 1 - place)
        by_parabola = at_a / (at_b - at_c) * (at_c / (at_b - at_a) - (c - a) / (b - a) * at_b / (at_c - at_a))
        step = np.where(is_monotone, by_parabola, 0.5)
    return result
