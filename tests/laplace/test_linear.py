"""On a linear model the Laplace approximation is exact."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import BayesianRidge

import laplacebnn as lb
from tests import reference
from tests.problems import close, plane, randn, small_model


@pytest.mark.parametrize("rows", [3, 40], ids=["dual", "primal"])
@pytest.mark.parametrize("curvature", ["ggn", "exact"])
@pytest.mark.parametrize("optimizer", ["cg", lb.CG(matrix_free=True), "lbfgs", "adam"], ids=str)
def test_posterior_evidence_and_predictive_equal_the_closed_form(rows, curvature, optimizer):
    (x, y), alpha, beta = plane(rows, 4), [0.5, 1.0, 2.0, 3.0, 0.1], 7.0
    model = small_model(4, (), 1, lb.Gaussian(beta), alpha=alpha, groups="ard")
    post = lb.fit(model, (x, y), lb.Laplace(curvature=curvature, optimizer=optimizer, tune=None))
    mean, covariance, evidence = reference.linear_posterior(x, y, alpha, beta)
    close(post.model.weights, mean)
    close(post.covariance(), covariance)
    close(post.log_evidence, evidence)
    close(post.gamma, 1 - torch.tensor(alpha, dtype=torch.float64) * covariance.diagonal())
    close(post.std()["0.weight"], covariance.diagonal()[None, :4].sqrt())
    close(post.covariance("0.bias"), covariance[4:, 4:])
    points = randn(6, 5, seed=5)
    close(post.log_prob(points), torch.distributions.MultivariateNormal(mean, covariance).log_prob(points))
    points[:, 4] = 1
    pred = post.predictive(points[:, :4])
    close(pred.mean[:, 0], points @ mean)
    close(pred.variance[:, 0], 1 / beta + (points @ covariance * points).sum(1))


@pytest.mark.parametrize("keep", ["best", "last"])
def test_alpha_and_beta_equal_bayesian_ridge(keep):
    x, y = plane(60, 5)
    net = torch.nn.Linear(5, 1, bias=False, dtype=torch.float64)
    post = lb.fit(lb.Model(net, prior=lb.Prior(1.0)), (x, y), lb.Laplace(tune=lb.Evidence(keep=keep)))
    flat = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0.0)
    ridge = BayesianRidge(fit_intercept=False, tol=1e-14, compute_score=True, **flat).fit(x, y[:, 0])
    close(post.alpha, [ridge.lambda_], 1e-7)
    close(post.beta, ridge.alpha_, 1e-7)
    close(post.log_evidence, ridge.scores_[-1])


@given(st.integers(1, 12), st.integers(1, 8), st.floats(-4, 4), st.floats(-4, 4))
def test_evidence_is_the_marginal_likelihood_at_any_size_and_scale(rows, inputs, log_alpha, log_beta):
    (x, y), alpha, beta = plane(rows, inputs), 2.0**log_alpha, 2.0**log_beta
    post = lb.fit(small_model(inputs, (), 1, lb.Gaussian(beta), alpha=alpha), (x, y), lb.Laplace(tune=None))
    close(post.log_evidence, reference.linear_posterior(x, y, alpha, beta)[2])
    assert 0 < post.gamma < min(rows, inputs + 1)


@pytest.mark.parametrize("rows", [3, 40], ids=["dual", "primal"])
def test_weight_samples_have_the_posterior_covariance(rows):
    x, y = plane(rows, 4)
    post = lb.fit(small_model(4, ()), (x, y), lb.Laplace(tune=None))
    mean, covariance, _ = reference.linear_posterior(x, y, 1.0, 10.0)
    white = torch.linalg.solve(torch.linalg.cholesky(covariance), (post.sample(50_000, seed=0) - mean).T)
    close(white @ white.T / 50_000, torch.eye(5), 0.02)
    assert torch.equal(post.sample(3, seed=1), post.sample(3, seed=1))
