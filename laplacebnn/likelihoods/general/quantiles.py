"""The quantiles of a mixture of continuous distributions, and those of its Student-t components."""

from collections.abc import Callable
from typing import Any

import torch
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


def quantile_between(cdf: Callable[[Tensor], Tensor], level: float, low: Tensor, high: Tensor) -> Tensor:
    """Return the least y from `low` to `high` with cdf(y) >= level, elementwise. The cdf may jump only at those ends.

    This is Chandrupatla's (1997) method on the normal scale, where a mixture's cdf is nearly linear.
    """
    target = float(special.ndtri(level))

    def excess(y: Tensor) -> Tensor:
        return torch.special.ndtri(cdf(y).double().clamp(TINY, 1 - 2**-53)) - target

    # The root lies between a, which is the newest point, and b. The point before them is c.
    a = low.double()
    b = high.double().nextafter(a)
    at_a = excess(a)
    at_b = excess(b)
    result = a.where(at_a >= 0, high)
    is_open = (at_a < 0) & (at_b > 0)
    least_width = TOLERANCE * (b - a) + 2**-51 * a.abs().maximum(b.abs())
    step = at_a / (at_a - at_b)
    for _ in range(MOST_STEPS):
        if not is_open.any():
            break
        new = a.lerp(b, step.where(is_open, 0))
        at_new = excess(new)
        result = new.where(is_open, result)
        is_same_side = at_new.sign() == at_a.sign()
        c, at_c = a.where(is_same_side, b), at_a.where(is_same_side, at_b)
        b, at_b = b.where(is_same_side, a), at_b.where(is_same_side, at_a)
        a, at_a = new, at_new
        is_open &= (at_a.abs() > TOLERANCE) & ((b - a).abs() > least_width)

        place = (a - b) / (c - b)
        height = (at_a - at_b) / (at_c - at_b)
        is_monotone = (height.square() < place) & ((1 - height).square() < 1 - place)
        by_parabola = at_a / (at_b - at_c) * (at_c / (at_b - at_a) - (c - a) / (b - a) * at_b / (at_c - at_a))
        step = by_parabola.where(is_monotone, 0.5)
    return result
