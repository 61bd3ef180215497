"""`Density`, and the Laplace approximation of one."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special
from torch.distributions import Dirichlet, MultivariateNormal, constraints

import laplacebnn as lb
from tests.densities import u1
from tests.problems import close, randn


@given(st.integers(1, 5), st.integers(0, 3), st.integers(0, 50))
def test_laplace_is_exact_on_a_gaussian_at_any_scale(dim, decades, seed):
    scale = 10 ** (decades * randn(dim, seed=seed).tanh())
    root = scale[:, None] * (randn(dim, dim, seed=seed + 1).tril(-1) + torch.eye(dim))
    normal = MultivariateNormal(50 * randn(dim, seed=seed + 2), scale_tril=root)
    post = lb.fit(lb.Density(lambda z: normal.log_prob(z) + 2.5, dim))
    z = normal.sample((5,))
    close(post.log_prob(z), normal.log_prob(z), 1e-5)
    close([post.log_evidence, post.elbo(samples=20)], [2.5, 2.5], 1e-5)


def test_bishops_skewed_density():
    with pytest.warns(lb.FitWarning, match="fails its check"):
        post = lb.fit(lb.Density(lambda z: (-z.square() / 2 + torch.nn.functional.logsigmoid(20 * z + 4))[:, 0], 1))
    mode = optimize.brentq(lambda z: 20 * special.expit(-20 * z - 4) - z, -1, 1)
    s = special.expit(20 * mode + 4)
    precision = 1 + 400 * s * (1 - s)
    close(post.mode, [mode], 1e-6)
    close(post.log_evidence, math.log(s * (2 * math.pi / precision) ** 0.5) - mode**2 / 2, 1e-6)


def test_a_start_between_two_modes_is_left_for_a_peak_with_a_flat_top():
    with pytest.warns(lb.FitWarning, match="fails its check"), pytest.warns(lb.FitWarning, match="far from Gaussian"):
        assert lb.fit(lb.Density(u1, 2)).mode.abs().tolist() == pytest.approx([2, 0], abs=0.01)


def test_a_simplex_has_its_jacobian():
    exact = Dirichlet(torch.tensor([30.0, 20.0, 50.0]).double())
    post = lb.fit(lb.Density(exact.log_prob, 3, support=constraints.simplex))
    close(post.log_prob(exact.mean), exact.log_prob(exact.mean), 0.01)
    assert abs(post.log_evidence) < 0.02 and post.log_prob([0.5, 0.6, 0.2]) == -torch.inf


@pytest.mark.parametrize("method", [lb.Laplace(), lb.VI(), lb.SVGD(), lb.HMC()], ids=lambda m: type(m).__name__)
@pytest.mark.parametrize(
    ("log_prob", "message"),
    [
        (lambda z: -z.square(), r"shape \(3, 2\).*must return \(3,\)"),
        (lambda z: -z.square().sum(), r"shape \(\)"),
        (lambda z: -z.square().sum(0), r"shape \(2,\)"),
        (lambda z: (z - 1).log().sum(1), "NaN at the start"),
        (lambda z: z.log().sum(1), "infinite at the start"),
    ],
)
def test_a_bad_log_density_is_named(method, log_prob, message):
    with pytest.raises(ValueError, match=message):
        lb.fit(lb.Density(log_prob, 2), method=method)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init": [1, 2, 3]}, "init must have shape"),
        ({"init": [1, -1], "support": constraints.positive}, "outside the support"),
        ({"init": [1, 2.5], "support": constraints.interval(0, 2)}, "outside the support"),
        ({"support": [constraints.positive]}, "one per coordinate"),
        ({"support": constraints.positive_definite}, "Reparameterise"),
        ({"factors": [[0], [2]]}, "from 0 to 1"),
        ({"factors": [[0]]}, "holds coordinate 1"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        lb.Density(u1, 2, **options)
