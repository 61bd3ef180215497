"""Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry 2024)."""

import math

import numpy as np
from numpy import ndarray
from scipy import special, stats


def reliable_below(draws: int) -> float:
    """Return the tail index above which this many draws give no reliable estimate."""
    return min(1 - 1 / math.log10(draws), 0.7)


def smoothed(log_weights: ndarray) -> tuple[ndarray, float]:
    """Return the log weights [S] with the largest replaced by quantiles of a fitted tail, and that tail's index k."""
    top = log_weights.max()
    if top - log_weights.min() < 1e-6:  # they differ only by rounding, and have no tail
        return log_weights, 0.0
    weights = log_weights - top
    order = weights.argsort()
    length = math.ceil(min(len(weights) / 5, 3 * math.sqrt(len(weights))))
    cutoff = max(weights[order[-length - 1]], math.log(np.finfo(float).tiny))
    tail = order[weights[order] > cutoff]
    if len(tail) <= 4:
        # Either a few weights swamp the rest, or the largest are ties, as a discrete target gives.
        return log_weights, 0.0 if cutoff > -math.log(length) else math.inf
    shape, scale = _fit_tail(np.exp(weights[tail]) - math.exp(cutoff))
    if math.isfinite(shape) and scale > 0:
        quantiles = stats.genpareto.ppf((np.arange(len(tail)) + 0.5) / len(tail), shape, scale=scale)
        weights[tail] = np.log(quantiles + math.exp(cutoff)).clip(max=0)
    return weights + top, shape if math.isfinite(shape) else math.inf


@np.errstate(all="ignore")
def _fit_tail(excesses: ndarray) -> tuple[float, float]:
    """Return the shape and scale of a generalised Pareto fit to sorted excesses (Zhang and Stephens 2009).

    Their estimate is a posterior mean of theta = -shape / scale over a grid, with the shape profiled out.
    """
    count = len(excesses)
    points = 30 + math.isqrt(count)
    quartile = excesses[int(count / 4 + 0.5) - 1]
    thetas = 1 / excesses[-1] + (1 - np.sqrt(points / (np.arange(points) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-np.outer(thetas, excesses)).mean(1)
    theta = special.softmax(count * (np.log(-thetas / shapes) - shapes - 1)) @ thetas
    shape = float(np.log1p(-theta * excesses).mean())
    # A weak prior, worth ten draws, pulls the shape towards 1/2.
    return (count * shape + 5) / (count + 10), float(-shape / theta)
