import math

import pytest
import torch
from scipy import stats

import laplacebnn as lb
from laplacebnn.variational.svgd import stein_direction
from tests.densities import two_modes
from tests.problems import close, randn, small_model, wave


def test_the_direction_is_the_papers_sum():
    points, gradients = randn(7, 3), randn(7, 3, seed=1)
    width = torch.cdist(points, points).square().median() / math.log(8)

    def kernel(other, point):
        return (-(other - point).square().sum() / width).exp()

    def push(point):
        return sum(kernel(x, point) * g + torch.func.grad(kernel)(x, point) for x, g in zip(points, gradients)) / 7

    close(stein_direction(points, gradients), torch.stack([push(point) for point in points]))


@pytest.mark.parametrize("init", [[-10], randn(100, 1) - 10], ids=["a point", "the particles"])
def test_particles_from_afar_find_both_modes_at_their_weights(init):
    post = lb.fit(lb.Density(two_modes, 1, init=init), method=lb.SVGD(100))
    exact = stats.kstest(post.particles[:, 0], lambda z: (stats.norm.cdf(z, -2) + 2 * stats.norm.cdf(z, 2)) / 3)
    assert post.converged and exact.statistic < 0.07


def test_the_collapse_in_many_dimensions_is_in_the_summary():
    with pytest.warns(lb.FitWarning, match="20 particles cannot describe 50 dimensions"):
        post = lb.fit(lb.Density(lambda z: -z.square().sum(1) / 2, 50), method=lb.SVGD())
    assert post.particles.var(0).mean() < 0.15 and "understate the variance" in repr(post)


@pytest.mark.filterwarnings("ignore:SVGD did not converge", "ignore:SVGD.s residuals")
def test_a_networks_particles_spread_however_precise_its_data():
    post = lb.fit(small_model(likelihood=lb.Gaussian(1e4)), wave(noise=0.01), lb.SVGD(8, steps=600))
    assert post.particles.std(0).median() > 0.1
