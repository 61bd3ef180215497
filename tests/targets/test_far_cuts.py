"""Ratings that x all but decides, or does decide, so that the cuts lie far apart."""

import numpy as np
import pytest
import torch

import laplacebnn as lb

EVEN = np.linspace(-2, 2, 30)
TIED = np.repeat(np.arange(5.0), 6)


def fit_ratings(x, y):
    return lb.fit(lb.curve(lambda x, b: b * x, {"b": 0.0}, lb.Ordinal(y.max() + 1)), (x, y))


def maximum_likelihood(x, y, point):
    """Return the slope and its standard error, by Newton's method on the slope and the cuts."""

    def error(point):
        cuts = torch.cat([point.new_tensor([-1e9]), point[1:], point.new_tensor([1e9])])
        below, above = ((cuts[y + side] - point[0] * x).sigmoid() for side in (0, 1))
        return -(above - below).log().sum()

    for _ in range(12):
        covariance = torch.autograd.functional.hessian(error, point).inverse()
        point = point - covariance @ torch.autograd.functional.jacobian(error, point)
    return float(point[0]), float(covariance[0, 0].sqrt())


@pytest.mark.filterwarnings("ignore:The posterior of 'b' is far from Gaussian")
@pytest.mark.parametrize("slope", [30, 60])
def test_a_steep_slope_has_the_error_bar_of_maximum_likelihood(slope):
    rng = np.random.default_rng(0)
    truth = slope * np.array([1, -0.7, 0.2, 1])
    x = rng.normal(size=1000)
    y = np.digitize(slope * x + rng.logistic(size=1000), truth[1:])
    post = fit_ratings(x, y)
    estimate, std = maximum_likelihood(*map(torch.tensor, (x, y, truth)))
    assert post.converged and len(post.history) < 20
    assert post.parameters()["b"]["estimate"] == pytest.approx(estimate, abs=0.15 * std)
    assert post.parameters()["b"]["std"] == pytest.approx(std, rel=0.04)


@pytest.mark.parametrize(
    ("x", "y", "most_rounds"),
    [
        (EVEN, np.digitize(EVEN, [-1, 0, 0.5, 1.2]), 20),
        (1.0 * (EVEN > 0), np.where(EVEN > 0, 2, np.arange(30) % 2), 30),
        (TIED, np.digitize(TIED + 0.2 * (np.arange(30) % 2), [1.1, 3.1]), 100),
    ],
    ids=["every level", "one level", "but for ties"],
)
def test_ratings_that_separate_are_named_promptly(x, y, most_rounds, recwarn):
    post = fit_ratings(x, y)
    assert "separate perfectly" in str(recwarn[0].message)
    assert post.converged and len(post.history) < most_rounds
