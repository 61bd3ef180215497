"""The hierarchical and Gaussian process families, on normalised targets: every bound must be at most 0."""

import math

import pytest
import torch
from torch.distributions import constraints

import laplacebnn as lb
from laplacebnn.model.joints import make_log_joint
from laplacebnn.optimize.starting import find_whitening
from laplacebnn.variational import GaussianProcess, Hierarchical
from laplacebnn.variational.auxiliary import Reverse, auxiliary_bound
from laplacebnn.variational.hierarchical import ProcessPrior
from tests.densities import correlated, poisson_modes
from tests.problems import close, randn

PAIR = lb.Density(correlated(2, 0.95).log_prob, 2)
COUNTS = lb.Density(poisson_modes, 2, support=constraints.nonnegative_integer)
MEAN_FIELD = math.log(1 - 0.95**2) / 2
slow = pytest.mark.slow


def jostled(family, density):
    target = make_log_joint(density, None)
    q = family.build(find_whitening(target, False), density.space.ranges)
    for parameter in q.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return q, target


@pytest.mark.parametrize("family", [Hierarchical(), Hierarchical("planar"), GaussianProcess()], ids=str)
def test_the_importance_weights_average_to_one(family):
    """That holds only if q and r are both normalised, and it makes the bound a bound."""
    narrow = torch.distributions.Normal(0, 1.0)
    density = lb.Density(
        lambda z: narrow.log_prob(z[:, 0]) + math.log(0.5), 2, support=[constraints.real, constraints.boolean]
    )
    q, target = jostled(family, density)
    with torch.no_grad():
        points, log_q = q.draw(200_000)
    close((target.log_prob(points) - log_q).exp().mean(), 1.0, 0.02)


def test_the_score_function_and_the_path_estimate_one_gradient():
    q, target = jostled(Hierarchical(components=2), PAIR)
    path, score = (
        torch.cat(
            [
                g.flatten()
                for g in torch.autograd.grad(
                    auxiliary_bound(q, target, 300_000, reparameterised=p), list(q.parameters())
                )
            ]
        )
        for p in (True, False)
    )
    close(score, path, 0.06)  # five standard errors


def test_the_process_is_the_textbook_conditional():
    q, xi = jostled(GaussianProcess(5), PAIR)[0], randn(7, 2)
    both = torch.cat([q.inputs, xi]) / q.log_lengths.exp()
    kernel = (2 * q.log_amplitude - torch.cdist(both, both).square() / 2).exp()
    gain = kernel[5:, :5] @ kernel[:5, :5].inverse()
    mean, variance = q.perturbation(None, xi)
    close(mean, gain @ q.perturbation(None, q.inputs)[0], 5e-3)
    close(variance[:, 0], (kernel[5:, 5:] - gain @ kernel[:5, 5:]).diagonal(), 5e-3)


@pytest.mark.parametrize(
    ("prior", "steps"),
    [("mixture", 1000), pytest.param("mixture", None, marks=slow), pytest.param("planar", None, marks=slow)],
)
def test_a_strong_correlation(prior, steps):
    post = lb.fit(PAIR, method=lb.VI(Hierarchical(prior), steps=steps))
    assert -0.08 < post.elbo(samples=50_000) < 0.01 and post.sample(20_000).T.corrcoef()[0, 1] > 0.92
    with pytest.raises(ValueError, match="only a bound"):
        post.log_prob([0.0, 0.0])


@slow
def test_a_strong_correlation_under_the_process():
    assert -0.25 < lb.fit(PAIR, method=lb.VI("gp")).elbo(samples=50_000) < 0.01


@slow
@pytest.mark.parametrize(("family", "share"), [("hierarchical", 0.8), ("gp", 0.5)])
def test_the_gap_in_three_dimensions(family, share):
    normal = correlated(3, 0.8)
    gap = (normal.precision_matrix.diagonal().log().sum() - normal.precision_matrix.logdet()) / 2
    assert -(1 - share) * gap < lb.fit(lb.Density(normal.log_prob, 3), method=lb.VI(family)).elbo(samples=50_000) < 0.01


@slow
@pytest.mark.parametrize("components", [4, 2])
def test_both_poisson_modes(components):
    post = lb.fit(COUNTS, method=lb.VI(Hierarchical(components=components)))
    z = post.sample(5000)
    assert -0.3 < post.elbo(samples=20_000) < 0.01 and 0.4 < (z[:, 0] > z[:, 1]).double().mean() < 0.6


@slow
def test_mean_field_finds_one_poisson_mode():
    with pytest.warns(lb.FitWarning, match="fails its check"):
        assert lb.fit(COUNTS, method=lb.VI()).elbo(samples=20_000) == pytest.approx(-0.688, abs=0.02)


@slow
@pytest.mark.parametrize("family", ["hierarchical", "gp"])
def test_an_r_that_ignores_z_falls_back_to_mean_field(family, monkeypatch):
    forward = Reverse.forward
    monkeypatch.setattr(Reverse, "forward", lambda self, features, *rest: forward(self, 0 * features, *rest))
    with pytest.warns(lb.FitWarning, match="fails its check"):
        assert lb.fit(PAIR, method=lb.VI(family)).elbo(samples=50_000) == pytest.approx(MEAN_FIELD, abs=0.05)


@slow
def test_an_unconditioned_process_falls_back_to_mean_field(monkeypatch):
    def prior(self, component, xi):
        return xi.new_zeros(len(xi), self.n_parameters), (2 * self.log_amplitude).exp().expand(len(xi), 1)

    monkeypatch.setattr(ProcessPrior, "perturbation", prior)
    with pytest.warns(lb.FitWarning, match="fails its check"):
        assert lb.fit(PAIR, method=lb.VI("gp")).elbo(samples=50_000) == pytest.approx(MEAN_FIELD, abs=0.05)
