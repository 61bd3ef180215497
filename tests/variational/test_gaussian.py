"""Mean-field and full-rank VI against closed forms, quadrature and reference draws."""

import numpy as np
import pytest
import torch
from torch.distributions import MultivariateNormal, Normal, kl_divergence
from torch.nn.functional import one_hot, softplus

import laplacebnn as lb
from laplacebnn.core.random import seeded
from laplacebnn.model.joints import make_log_joint
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.variational.family import SOFTPLUS_SCALE, UNIT_RHO
from laplacebnn.variational.gaussian import DiagonalGaussian, FullGaussian
from laplacebnn.variational.objectives import MeanFieldElbo, closed_form, pathwise
from tests import reference
from tests.densities import conjugate, posteriordb
from tests.problems import blobs, close, plane, randn, small_model, wave

CPU = torch.device("cpu")


def at(mean, rho):
    """The Gaussian mean + softplus(rho) eps."""
    q = DiagonalGaussian(
        Whitening(
            torch.zeros_like(mean), torch.full_like(mean, 1 / SOFTPLUS_SCALE), torch.full_like(mean, SOFTPLUS_SCALE)
        )
    )
    q.shift_and_rho.data = torch.stack([mean, rho - UNIT_RHO])
    return q


@pytest.mark.parametrize("objective", [closed_form, pathwise])
@pytest.mark.parametrize("rho", [-110.0, -17.0, 89.0])
def test_extreme_scales_stay_finite_in_float32(objective, rho):
    model = lb.Model(lb.mlp(2, 3, 1, dtype=torch.float32))
    q = at(model.weights, torch.full_like(model.weights, rho))
    value = objective(q, make_log_joint(model, wave(20)), 2)
    value.backward()
    assert value.isfinite() and q.shift_and_rho.grad.isfinite().all()
    if rho < 0:
        close(q.shift_and_rho.grad[1], torch.ones(13), 1e-3)  # the entropy alone


def test_the_single_sample_gradient_of_softmax_regression_is_the_books():
    (x, y), mean, rho = blobs(30), randn(6), randn(6, seed=1)
    q, net = at(mean, rho), torch.nn.Linear(2, 3, bias=False).double()
    target = make_log_joint(lb.Model(net, lb.Categorical(), lb.Prior(0.7)), (x, y))
    with seeded(5, CPU):
        (-pathwise(q, target, 1)).backward()
    eps = randn(6, seed=5)
    w = mean + softplus(rho) * eps
    d = 0.7 * w + (((x @ w.view(3, 2).T).softmax(1) - one_hot(y)).T @ x).flatten()
    close(q.shift_and_rho.grad, torch.stack([d, (d * eps - 1 / softplus(rho)) * rho.sigmoid()]))


@pytest.mark.parametrize("kind", [DiagonalGaussian, FullGaussian])
def test_the_closed_form_divergence_is_torchs(kind):
    (x, y), model = plane(10), small_model(3, (), groups="tensor", alpha=(2.0, 0.3), mean=0.4)
    q, target = kind(Whitening(randn(4), randn(4, seed=1).exp())), make_log_joint(model, (x, y))
    for parameter in q.parameters():
        parameter.data.normal_()
    with seeded(0, CPU):
        w = q.draw(2, paired=True).points
    with seeded(0, CPU):
        found = closed_form(q, target, 2)
    prior = MultivariateNormal(torch.full((4,), 0.4).double(), precision_matrix=model.prior_precision.diag())
    fit = Normal(x @ w[:, :3].T + w[:, 3], 0.1**0.5).log_prob(y).sum() / 2
    close(found, fit - kl_divergence(MultivariateNormal(q.mean(), q.covariance()), prior), 1e-6)


@pytest.mark.parametrize("count", [1, 4])
def test_the_written_out_mean_field_gradient_is_autograds(count):
    model = small_model(groups="tensor", alpha=(2.0, 0.3, 1.0, 5.0), mean=0.4)
    q = DiagonalGaussian(Whitening(*randn(3, model.dim).exp() / 3))
    q.shift_and_rho.data.normal_()
    target = make_log_joint(model, wave(20))
    with seeded(0, CPU):
        expected = closed_form(q, target, count)
    (gradient,) = torch.autograd.grad(expected, q.shift_and_rho)
    with seeded(0, CPU):
        close(MeanFieldElbo(q, target)(q, target, count), expected)
    close(q.shift_and_rho.grad, gradient)


@pytest.mark.parametrize("rho", [-110.0, -17.0, 89.0])
def test_the_written_out_gradient_stays_finite_in_float32(rho):
    model = lb.Model(lb.mlp(2, 3, 1, dtype=torch.float32))
    q = at(model.weights, torch.full_like(model.weights, rho))
    target = make_log_joint(model, wave(20))
    assert MeanFieldElbo(q, target)(q, target, 2).isfinite() and q.shift_and_rho.grad.isfinite().all()
    if rho < 0:
        close(q.shift_and_rho.grad[1], torch.ones(13), 1e-3)


def test_mean_field_on_minibatches_finds_the_conditional_widths():
    model, (x, y) = conjugate()
    mean, covariance, _ = reference.linear_posterior(x, y, 1.0, 4.0)
    post = lb.fit(model, (x, y), lb.VI("mean_field", batch_size=20))
    close(post.covariance().diagonal().sqrt() * covariance.inverse().diagonal().sqrt(), torch.ones(6), 0.06)
    assert post.converged and ((post.model.weights - mean) / covariance.diagonal().sqrt()).abs().max() < 0.1


@pytest.mark.parametrize("method", [lb.Laplace(tune=None), lb.VI("full_rank"), lb.HMC()], ids=["laplace", "vi", "hmc"])
@pytest.mark.parametrize("scale", [pytest.param(1.0, marks=pytest.mark.slow), 1000.0])
def test_the_defaults_agree_with_the_closed_form(method, scale):
    model, (x, y) = conjugate()
    x = x * torch.tensor([scale, 1, 1, 1, 1 / scale])
    mean, covariance, evidence = reference.linear_posterior(x, y, 1.0, 4.0)
    post = lb.fit(model, (x, y), method)
    white = torch.linalg.solve(torch.linalg.cholesky(covariance), (post.sample(50_000) - mean).T)
    assert post.converged and white.mean(1).abs().max() < 0.1 and (white.cov() - torch.eye(6)).abs().max() < 0.12
    if post.gaussian:
        assert post.elbo() == pytest.approx(float(evidence), abs=0.01)
    if isinstance(method, lb.HMC):
        assert post.r_hat.max() < 1.01 and post.ess.min() > 1000


@pytest.mark.parametrize(
    ("outputs", "family", "best"), [(1, "full_rank", -90.53), (1, "mean_field", -91.91), (2, "mean_field", -100.11)]
)
@pytest.mark.slow
def test_the_best_bounds_on_ripleys_classes(data_folder, outputs, family, best):
    table = np.genfromtxt(data_folder / "small" / "ripley_synth_train.csv", delimiter=",", skip_header=1)
    model = small_model(2, (), outputs, lb.Bernoulli() if outputs == 1 else lb.Categorical(), alpha=outputs / 100)
    found = lb.fit(model, (table[:, -3:-1], table[:, -1]), lb.VI(family)).elbo(samples=20_000)
    assert found == pytest.approx(best, abs=0.15) and found < -90.5115 + 0.005


@pytest.mark.parametrize("name", ["kidiq_momiq", "arK"])
@pytest.mark.slow
def test_full_rank_matches_posteriordb_where_mean_field_is_too_narrow(data_folder, name):
    density, _, mean, sd = posteriordb(data_folder, name)
    full = lb.fit(density, method=lb.VI("full_rank")).sample(20_000)
    with pytest.warns(lb.FitWarning, match="fails its check"):
        narrow = lb.fit(density, method=lb.VI("mean_field")).sample(20_000)
    assert ((full.mean(0) - mean) / sd).abs().max() < 0.15 and (full.std(0) / sd - 1).abs().max() < 0.1
    assert (narrow.std(0) / sd).min() < 0.3


@pytest.mark.parametrize("start", [1e-3, 1e4])
def test_beta_by_the_elbo_of_an_exact_family_is_beta_by_the_evidence(start):
    model, data = conjugate(30)
    expected = lb.fit(model, data, lb.Laplace(tune=lb.Evidence(fixed="alpha", keep="last"))).beta
    post = lb.fit(model.replace(beta=start), data, lb.VI("full_rank", learn_beta=True))
    assert post.beta == pytest.approx(expected, rel=0.05)


@pytest.mark.slow
def test_a_tanh_network_is_fitted_on_the_defaults():
    (x, y), (x_new, y_new) = wave(200, 1), wave(300, 1, seed=1)
    post = lb.fit(small_model(1, (10,)), (x, y), lb.VI(learn_beta=True))
    pred = post.predictive(x_new)
    assert post.converged and 40 < post.beta < 130 and pred.log_prob(y_new).mean() > 0.5
    assert 0.9 < ((pred.mean - y_new).abs() < 1.96 * pred.std).double().mean() < 0.99
