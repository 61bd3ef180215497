import math

import pytest
import torch
from torch.distributions import MultivariateNormal, Normal

import laplacebnn as lb
from laplacebnn.mcmc.collapsed_log_joint import CollapsedLogJoint
from laplacebnn.mcmc.diagnostics import effective_size, r_hat
from laplacebnn.model.joints import make_log_joint
from tests.densities import correlated, posteriordb
from tests.problems import close, randn, small_model, wave


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eight_schools_noncentered", "kidiq_momiq", "arK"])
def test_the_posteriordb_references(data_folder, name):
    density, reported, mean, sd = posteriordb(data_folder, name)
    post = lb.fit(density, method=lb.HMC())
    draws = reported(post.draws.flatten(0, 1))
    assert ((draws.mean(0) - mean) / sd).abs().max() < 0.1 and (draws.std(0) / sd - 1).abs().max() < 0.1
    assert post.converged and post.r_hat.max() < 1.01 and post.ess.min() > 1000


@pytest.mark.parametrize("memory", [0.0, 0.8, -0.3])
def test_the_effective_size_of_an_autoregression(memory):
    draws = randn(4, 3000, 20)
    for step in range(1, 3000):
        draws[:, step] += memory * draws[:, step - 1]
    close(effective_size(draws.exp()).mean(), 12_000 * (1 - memory) / (1 + memory), 0.06)
    assert r_hat(draws).max() < 1.01


def test_r_hat_sees_a_shift_a_spread_and_a_drift():
    draws = randn(4, 500, 4)
    draws[0, :, 0] += 1
    draws[0, :, 1] *= 3
    draws[:, :, 2] += torch.linspace(0, 2, 500)
    assert (r_hat(draws) > 1.05).tolist() == [True, True, True, False]


def test_a_funnel_is_reported():
    def funnel(z):
        return Normal(0, 3).log_prob(z[:, 0]) + Normal(0, (z[:, :1] / 2).exp()).log_prob(z[:, 1:]).sum(1)

    with pytest.warns(lb.ConvergenceWarning, match="diverged.*Raise acceptance"):
        post = lb.fit(lb.Density(funnel, 6), method=lb.HMC(warmup=150, samples=150, max_leapfrog=16, acceptance=0.6))
    assert post.divergences > 0 and not post.converged and post.draws.isfinite().all()


def test_chains_in_separate_modes_are_reported():
    density = lb.Density(lambda z: Normal(torch.tensor([-2.0, 2.0]), 0.05).log_prob(z).logsumexp(1), 1)
    with pytest.warns(lb.ConvergenceWarning, match="different modes"):
        lb.fit(density, method=lb.HMC(samples=100, warmup=100, max_leapfrog=16))


@pytest.mark.slow
def test_a_one_unit_network_matches_importance_sampling():
    (x, y), model = wave(6, 1), small_model(1, (1,), likelihood=lb.Gaussian(3.0), alpha=1.0)
    w = randn(400_000, 4, seed=7)
    outputs = w[:, 2:3] * (w[:, :1] * x.T + w[:, 1:2]).tanh() + w[:, 3:]
    weights = Normal(outputs, 3**-0.5).log_prob(y.T).sum(1).softmax(0)
    post = lb.fit(model, (x, y), lb.HMC(samples=500))
    pred, mean = post.predictive(x), weights @ outputs
    close(pred.mean[:, 0], mean, 0.06)
    close(pred.output_variance[:, 0], weights @ (outputs - mean).square(), 0.15)
    assert post.converged and post.health.judged == "outputs"


@pytest.mark.parametrize("outputs", [1, 2])
def test_the_collapsed_log_joint_is_the_gaussian_marginal_of_the_output_layer(outputs):
    x, y = randn(9, 2), randn(9, outputs, seed=1)
    prior = lb.Prior([0.5, 1.0, 2.0, 3.0], groups="tensor")
    whole = make_log_joint(lb.Model(lb.mlp(2, 3, outputs, seed=0), lb.Gaussian(7.0), prior), (x, y))
    collapsed = CollapsedLogJoint.of(whole)
    points = randn(2, 9, seed=2).requires_grad_()

    def marginal(point):
        hidden = (x @ point[:6].view(3, 2).T + point[6:]).tanh()
        covariance = hidden @ hidden.T / 2 + 1 / 3 + torch.eye(9, dtype=torch.float64) / 7
        log_prior = (
            -(0.5 * point[:6].square().sum() + point[6:].square().sum() + 9 * math.log(math.tau) + 6 * math.log(2)) / 2
        )
        return MultivariateNormal(0 * y[:, 0], covariance).log_prob(y.T).sum() + log_prior

    expected = torch.stack([marginal(point) for point in points])
    value, gradient = collapsed.value_and_grad(points.detach())
    torch.testing.assert_close(value, expected.detach())
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.sum(), points)[0])

    # Under the conditional that `complete` draws from, Stein's identity holds for the output layer.
    draws = collapsed.complete(points.detach()[:1].expand(20_000, -1))
    head = draws[:, 9:] - draws[:, 9:].mean(0)
    slopes = whole.grad(draws)[:, 9:]
    assert (slopes.mean(0) / slopes.std(0)).abs().max() < 0.03
    torch.testing.assert_close((-slopes * head).mean(0), torch.ones_like(head[0]), atol=0.08, rtol=0)


def test_there_are_as_many_chains_as_are_nearly_free():
    def count(log_prob):
        return make_log_joint(lb.Density(log_prob, 2), None).free_chains

    rows = randn(100_000, 1)
    assert count(lambda z: -z.square().sum(1)) == 64
    assert count(lambda z: -(rows * z[:, None]).square().mean((1, 2))) == 4
    assert count(lambda z: torch.stack([-row.square().sum() for row in z])) == 4
    posterior = lb.fit(lb.Density(correlated(3, 0.99).log_prob, 3), method=lb.HMC())
    assert len(posterior.draws) == 64 and posterior.ess.min() > 5000
    close(posterior.draws.flatten(0, 1).T.cov(), correlated(3, 0.99).covariance_matrix, 0.05)
