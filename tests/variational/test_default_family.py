"""Which family `VI()` takes when none is named, and the widths that it then gives."""

import pickle

import numpy as np
import pytest
import torch
from torch.distributions import constraints

import laplacebnn as lb
from laplacebnn.model.joints import make_log_joint
from laplacebnn.variational import FullRank, MeanField
from tests.densities import correlated
from tests.problems import close, plane, randn, small_model, wave


def bowl(z):
    return -z.square().sum(1)


def linear(weights):
    return small_model(weights - 1, ()), (randn(10, weights - 1), randn(10, 1))


@pytest.mark.parametrize(
    ("problem", "options", "family"),
    [
        (lambda: linear(500), {}, FullRank),
        (lambda: linear(501), {}, MeanField),
        (lambda: linear(51), {"estimator": "score"}, MeanField),
        (lambda: (small_model(1, (16,)), wave(20, 1)), {}, FullRank),
        (lambda: (small_model(1, (17,)), wave(20, 1)), {}, MeanField),
        (lambda: (lb.Density(bowl, 51), None), {}, FullRank),
        (lambda: (lb.Density(lambda z: bowl(z.detach()), 50), None), {}, FullRank),
        (lambda: (lb.Density(lambda z: bowl(z.detach()), 51), None), {}, MeanField),
        (lambda: (lb.Density(bowl, 2, support=[None, constraints.boolean]), None), {}, MeanField),
        (lambda: linear(3), {"family": "mean_field"}, MeanField),
        (lambda: linear(501), {"family": "full_rank"}, FullRank),
    ],
)
def test_the_family_follows_the_problem_unless_it_is_named(problem, options, family):
    assert lb.VI(**options)._choose_family(make_log_joint(*problem())) == family()


def test_correlated_weights_get_their_exact_covariance_and_the_result_names_the_family(tmp_path):
    x, y = plane()
    x = x[:, :1] + 0.25 * x
    design = np.c_[x, np.ones(len(x))]
    exact = np.linalg.inv(design.T @ design + np.eye(4))
    method = lb.VI(steps=400)
    post = lb.fit(small_model(3, (), likelihood=lb.Gaussian(1.0), alpha=1.0), (x, y), method)
    close(post.covariance(), exact, 0.01 * exact.max())
    assert "FullRank" in repr(post)

    lb.save(post, tmp_path / "post")
    assert lb.load(tmp_path / "post").family == FullRank()
    assert pickle.loads(pickle.dumps(method)) == lb.VI("auto", steps=400)


def test_a_correlated_density_without_a_gradient_gets_its_widths():
    target = correlated(3, 0.9)
    post = lb.fit(lb.Density(lambda z: target.log_prob(z.detach()), 3), method=lb.VI(steps=400))
    close(post.std(), torch.ones(3), 0.03)
