"""How often 95% intervals hold the truth, on simulated groups and series. Each share must be 92 to 98%."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from scipy import signal, special

import laplacebnn as lb
from laplacebnn.prediction.scores import cdf_ranges, coverage

pytestmark = pytest.mark.slow


def pooled(start=0.0):
    return lb.Parameter(start, by_group="pooled")


def line(x, a, b):
    return a + b * x


def decay(x, a, b):
    return torch.exp(a - b.exp() * x)


def network(inputs, likelihood=None):
    return lb.Model(lb.mlp(inputs, 8, 1, seed=0), likelihood)


def by_group(random, groups, rows, truth, draw):
    """Return training rows, and further ones of the same groups and of as many new groups."""
    group = np.repeat(np.arange(2 * groups), 2 * rows)
    x, y = draw(random, group)
    is_training = (group < groups) & (np.arange(len(group)) % 2 == 0)
    tests = {"known groups": (group < groups) & ~is_training, "new groups": group >= groups}
    return x, y, is_training, tests, truth


def slopes(groups):
    def draw(random, group):
        x = random.uniform(0, 3, len(group))
        a, b = random.multivariate_normal([1, 2], [[1, 0.15], [0.15, 0.25]], 2 * groups)[group].T
        return x, lb.Targets(a + b * x + random.normal(0, 0.5, len(x)), group=group)

    return lambda random: by_group(
        random, groups, 8, {"a": 1, "b": 2, "sd(a)": 1, "sd(b)": 0.5, "corr(a, b)": 0.3}, draw
    )


def successes(random):
    def draw(random, group):
        x = random.normal(size=len(group))
        chance = special.expit(-0.5 + x + random.normal(0, 0.8, 40)[group])
        return x, lb.Targets(random.binomial(8, chance), trials=8, group=group)

    return by_group(random, 20, 5, {"a": -0.5, "b": 1, "sd(a)": 0.8}, draw)


def decays(random):
    def draw(random, group):
        x = random.uniform(0, 3, len(group))
        a, b = random.normal([2, 0], [0.3, 0.4], (30, 2))[group].T
        return x, lb.Targets(np.exp(a - np.exp(b) * x) + random.normal(0, 0.2, len(x)), group=group)

    return by_group(random, 15, 10, {"a": 2, "b": 0, "sd(a)": 0.3, "sd(b)": 0.4}, draw)


def bent_groups(random):
    def draw(random, group):
        x = np.c_[random.uniform(-2, 2, len(group)), random.uniform(-2, 2, 50)[group]]
        y = np.sin(2 * x[:, 0]) + x[:, 1] / 2 + random.normal(0, 0.6, 50)[group] + random.normal(0, 0.3, len(x))
        return x, lb.Targets(y, group=group)

    return by_group(random, 25, 8, {}, draw)


def series(random, x, mean, truth):
    """Return a series whose last ten rows are to be forecast, and which has AR(1) noise of 0.7."""
    t = np.arange(len(x))
    noise = signal.lfilter([0.51**0.5], [1, -0.7], random.normal(0, 0.5, len(x) + 50))[50:]
    tests = {"the next step": t == len(x) - 10, "later steps": t > len(x) - 10}
    return x, lb.Targets(mean + noise, position=t), t < len(x) - 10, tests, truth


def trend(random):
    x = np.arange(110) / 50
    return series(random, x, 1 + x, {"a": 1, "b": 1, "ar[1]": 0.7, "noise": 0.5})


def driven(random):
    x = random.uniform(-2, 2, (210, 1))
    return series(random, x, np.sin(2 * x[:, 0]), {})


def field(random):
    places = random.uniform(0, 10, (110, 2))
    s = 3**0.5 * np.linalg.norm(places[:, None] - places, axis=2) / 1.5
    y = (
        1
        + places[:, 0] / 5
        + np.linalg.cholesky(0.8 * (1 + s) * np.exp(-s) + 0.2 * np.eye(110)) @ random.normal(size=110)
    )
    is_training = np.arange(110) < 100
    return places[:, 0], lb.Targets(y, position=places), is_training, {"new places": ~is_training}, {"a": 1, "b": 0.2}


AR = lb.Gaussian(correlation=lb.AR(1))
CASES = {
    "8 groups": (lb.curve(line, {"a": pooled(), "b": pooled()}), slopes(8), 1200),
    "successes": (lb.curve(line, {"a": pooled(), "b": 0.0}, lb.Binomial()), successes, 300),
    "decays": (lb.curve(decay, {"a": pooled(1.0), "b": pooled()}, correlated=False), decays, 300),
    "a network with groups": (network(2), bent_groups, 30),
    "a trend": (lb.curve(line, {"a": 0.0, "b": 0.0}, AR), trend, 400),
    "a network with AR": (network(1, AR), driven, 150),
    "a field": (lb.curve(line, {"a": 0.0, "b": 0.0}, lb.Gaussian(correlation=lb.Matern(1.5))), field, 300),
}


def share_inside(predictive, y):
    """An interval of counts ends on whole numbers, so a count on its end is inside by its share of the probability."""
    if y.trials is None:
        return float(coverage(predictive, y, 0.95)[0].mean())
    low, high = cdf_ranges(predictive, predictive.read_targets(y))
    return float(((high.clamp(max=0.975) - low.clamp(min=0.025)).clamp(min=0) / (high - low)).mean())


def shares_covered(name):
    model, simulate, repeats = CASES[name]
    hits = defaultdict(list)
    for seed in range(repeats):
        x, y, is_training, tests, truth = simulate(np.random.default_rng(seed))
        post = lb.fit(model, (x[is_training], y[is_training]), progress=False)
        table = {**post.parameters(), **post.hyperparameters()} if truth else {}
        for key, value in truth.items():
            hits[key].append(table[key]["lower"] <= value <= table[key]["upper"])
        for key, rows in tests.items():
            predictive = post.predictive(x[rows], **{link: getattr(y[rows], link) for link in post.links})
            hits[key].append(share_inside(predictive, y[rows]))
    return {key: float(np.mean(own)) for key, own in hits.items()}


@pytest.mark.parametrize("name", CASES)
def test_intervals_cover(name):
    shares = shares_covered(name)
    assert shares == pytest.approx(dict.fromkeys(shares, 0.95), abs=0.03)
