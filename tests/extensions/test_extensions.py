"""A likelihood and a structure, each written in one file, work everywhere with no edit to the library."""

import math
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import laplacebnn as lb
from tests.extensions.gamma import Gamma
from tests.extensions.isotropic import Isotropic
from tests.problems import close, randn

SHAPE = 8.0
X = randn(300, 2, seed=7)
DESIGN = functional.pad(X, (0, 1), value=1)
TRUE_WEIGHTS = torch.tensor([0.8, -0.5, 0.3], dtype=torch.float64)


def gamma_targets():
    return Gamma(SHAPE).distribution(DESIGN @ TRUE_WEIGHTS).sample()


def test_a_new_likelihood_is_fitted_tuned_updated_and_predicts():
    y = gamma_targets()
    first = lb.fit(lb.Model(lb.mlp(2, (), 1, seed=0), Gamma(SHAPE), lb.Prior(1.0)), (X[:200], y[:200]))
    close(lb.tune(first).alpha, first.gamma / first.model.weights.square().sum(), 1e-3)
    post = first.update((X[200:], y[200:]))
    # The Fisher information of a gamma's log mean is its shape.
    covariance = torch.linalg.inv(SHAPE * DESIGN.T @ DESIGN + post.alpha * torch.eye(3))
    close(post.covariance(), covariance, 1e-6)
    assert ((post.model.weights - TRUE_WEIGHTS).abs() < 3 * covariance.diagonal().sqrt()).all()
    log_mean = DESIGN @ post.model.weights + (DESIGN @ covariance * DESIGN).sum(1) / 2
    close(post.predictive(X).mean[:, 0], log_mean.exp(), 1e-6)


def test_a_new_structure_is_fitted_tuned_updated_and_predicts():
    y = DESIGN @ TRUE_WEIGHTS + 0.3 * randn(300, seed=1)
    model = lb.Model(lb.mlp(2, (), 1, seed=0), prior=lb.Prior(1.0))
    tuned = lb.tune(lb.fit(model, (X[:200], y[:200]), lb.Laplace(structure=Isotropic())))
    weights = tuned.model.weights
    eigenvalue = tuned.beta * DESIGN[:200].square().sum() / 3
    squares = (y - DESIGN @ weights)[:200].square().sum()
    gamma = 3 * eigenvalue / (tuned.alpha + eigenvalue)
    close(tuned.alpha, gamma / weights.square().sum(), 1e-6)
    close([tuned.beta], (200 - gamma) / squares, 1e-6)
    error = (tuned.beta * squares + tuned.alpha * weights.square().sum() - 200 * math.log(tuned.beta / math.tau)) / 2
    close([tuned.log_evidence], -error - 1.5 * (eigenvalue / tuned.alpha).log1p())

    post = tuned.update((X[200:], y[200:]))
    variance = 1 / (post.alpha + post.beta * DESIGN.square().sum() / 3)
    close(post.predictive(X).variance[:, 0], 1 / post.beta + variance * DESIGN.square().sum(1))
    close(post.sample(4000, seed=0).var(0), variance.expand(3), 0.1)
    assert "isotropic" in repr(post)


def test_the_two_work_together_on_a_network():
    y = gamma_targets()
    model = lb.Model(lb.mlp(2, 3, 1, seed=0), Gamma(SHAPE))
    post = lb.fit(model, (X[:100], y[:100]), lb.Laplace(structure=Isotropic(), tune=None))
    post = lb.tune(post).update((X[100:150], y[100:150]))
    lower, upper = (end[:, 0] for end in post.predictive(X[150:]).interval(0.9))
    assert 0.8 < ((lower < y[150:]) & (y[150:] < upper)).double().mean() < 0.98


@pytest.mark.parametrize("name", ["gamma", "isotropic"])
def test_the_contributing_page_shows_these_files(name):
    page = (Path(__file__).parents[2] / "docs" / "contributing.md").read_text()
    assert f"```python\n{Path(__file__).with_name(f'{name}.py').read_text()}```" in page
