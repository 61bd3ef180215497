"""The score-function gradient, on discrete coordinates and on densities with no gradient."""

import pytest
import torch
from scipy import stats
from torch.distributions import Normal, Poisson, constraints

import laplacebnn as lb
from laplacebnn.model.joints import make_log_joint
from laplacebnn.optimize.starting import find_whitening
from laplacebnn.variational.objectives import score_function
from tests.densities import site_terms
from tests.problems import close

WHOLE = lb.Density(lambda z: site_terms(z).sum(1), 20, support=constraints.boolean)
FACTORED = lb.Density(site_terms, 20, support=constraints.boolean, factors=[[site] for site in range(20)])
LOG_ODDS = (site_terms(torch.ones(1, 20).double()) - site_terms(torch.zeros(1, 20).double()))[0]


def gradients(density, draws, repeats=1000):
    """At probabilities of one half."""
    target = make_log_joint(density, None)
    q = lb.variational.MeanField().build(find_whitening(target, False), density.space.ranges)
    return torch.stack([torch.autograd.grad(score_function(q, target, draws), q.logits)[0] for _ in range(repeats)])


def test_the_baseline_and_the_factors_cut_the_variance():
    z = torch.rand(1000, 16, 20).round().double()
    naive = ((z - 0.5) * (site_terms(z).sum(2, keepdim=True) + 20 * 0.6931)).mean(1).var(0).sum()
    assert gradients(WHOLE, 16, repeats=200).var(0).sum() < naive / 20
    assert gradients(FACTORED, 16, repeats=200).var(0).sum() < naive / 100


@pytest.mark.parametrize("density", [WHOLE, FACTORED], ids=["whole", "factored"])
def test_the_gradient_has_no_bias(density):
    found = gradients(density, 3)  # a baseline that held the draw itself would lose a third
    assert ((found.mean(0) - LOG_ODDS / 4).abs() < 4 * found.std(0) / len(found) ** 0.5).all()


@pytest.mark.parametrize("density", [WHOLE, FACTORED], ids=["whole", "factored"])
@pytest.mark.slow
def test_twenty_sites(density):
    post = lb.fit(density, method=lb.VI())
    close(post.sample(100_000).mean(0), LOG_ODDS.sigmoid(), 0.01)
    assert post.elbo() == pytest.approx(-42.4255, abs=0.01)


@pytest.mark.slow
def test_every_kind_of_coordinate_together():
    weights = torch.tensor([0.2, 0.5, 0.3]).double()

    def terms(z):
        count, width = Poisson(30.0).log_prob(z[:, 0]), torch.distributions.LogNormal(1.0, 0.3).log_prob(z[:, 1])
        return torch.stack([count, width, weights.log()[z[:, 2].long() + 1], Normal(-3, 2).log_prob(z[:, 3])], 1)

    support = [constraints.nonnegative_integer, constraints.positive, constraints.integer_interval(-1, 1), None]
    post = lb.fit(lb.Density(terms, 4, support=support, factors=torch.eye(4, dtype=torch.bool)), method=lb.VI())
    z = post.sample(50)
    assert (post.log_prob(z) - terms(z).sum(1)).abs().max() < 0.02


def detached_half(z):
    return Normal(100, 0.01).log_prob(z[:, 0]) + Normal(100, 30).log_prob(z[:, 1].detach())


@pytest.mark.parametrize("log_prob", [lambda z: stats.norm.logpdf(z.numpy(), 100, [0.01, 30]).sum(1), detached_half])
def test_a_missing_gradient_is_noticed(log_prob):
    density = lb.Density(log_prob, 2, init=[100, 0])
    close(lb.fit(density, method=lb.VI(steps=400)).std() / torch.tensor([0.01, 30]), [1, 1], 0.02)
    for method in (lb.HMC(), lb.SVGD(), lb.Laplace()):
        with pytest.raises(ValueError, match="needs a gradient"):
            lb.fit(density, method=method)
