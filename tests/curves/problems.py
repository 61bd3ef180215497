"""A decay curve, its data, and answers by quadrature that share no code with the library."""

import numpy as np
import torch
from scipy import special

import laplacebnn as lb


def decay(t, height, rate):
    return height * torch.exp(-rate * t)


def numpy_decay(t, height, rate):
    return height * np.exp(-rate * t)


def line(x, intercept, slope):
    return intercept + slope * x


def decay_data(rows=40, noise=0.1, seed=0):
    t = np.linspace(0, 5, rows)
    return t, numpy_decay(t, 5.0, 0.7) + noise * np.random.default_rng(seed).normal(size=rows)


def fit(function, parameters, data, method=None, **options):
    return lb.fit(lb.curve(function, parameters, **options), data, method, progress=False)


def column(posterior, name):
    return np.array([row[name] for row in posterior.parameters().values()])


def on_grid(function, axes, log_prior, data, beta):
    """Return ln Z, and the posterior's means and standard deviations, by the midpoint rule on `axes` of (low, high)."""
    count = 300 if len(axes) < 3 else 60
    ticks = [low + (high - low) * (np.arange(count) + 0.5) / count for low, high in axes]
    grid = np.stack(np.meshgrid(*ticks, indexing="ij")).reshape(len(axes), -1)
    x, y = data
    squares = ((function(x, *grid[..., None]) - y) ** 2).sum(-1)
    log_joint = log_prior(*grid) - beta * squares / 2 + len(y) / 2 * np.log(beta / (2 * np.pi))
    weights = special.softmax(log_joint)
    means = grid @ weights
    cell = np.prod([(high - low) / count for low, high in axes])
    return special.logsumexp(log_joint) + np.log(cell), means, np.sqrt((grid - means[:, None]) ** 2 @ weights)


def around(posterior, low=-np.inf, high=np.inf):
    """Return axes that reach seven standard deviations from each estimate, or to its bounds."""
    estimate, std = column(posterior, "estimate"), column(posterior, "std")
    return list(zip(np.maximum(estimate - 7 * std, low), np.minimum(estimate + 7 * std, high)))
