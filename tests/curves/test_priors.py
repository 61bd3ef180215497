"""Each of torch's continuous distributions as a prior, against scipy's densities, and through files and copies."""

import contextlib
import copy
import math
import pickle

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch import distributions as d

import laplacebnn as lb
from tests.curves.problems import decay, decay_data, fit, numpy_decay

ONES = torch.ones(2)


def shifted(base, *more):
    return d.TransformedDistribution(base, [*more, d.AffineTransform(0.25, 2.0)])


def mixed(parts):
    return d.MixtureSameFamily(d.Categorical(torch.tensor([0.25, 0.75])), parts)


class Average:
    """The mixture of two of scipy's distributions that `mixed` makes of torch's."""

    def __init__(self, first, second):
        self.logpdf = lambda x: np.log(first.pdf(x) / 4 + 3 * second.pdf(x) / 4)
        self.cdf = lambda x: first.cdf(x) / 4 + 3 * second.cdf(x) / 4
        self.support = lambda: (first.support()[0], second.support()[1])


SCALARS = {
    "Beta": (d.Beta(2.0, 3.0), stats.beta(2, 3)),
    "vague Beta": (d.Beta(0.001, 0.001), stats.beta(0.001, 0.001)),
    "Cauchy": (d.Cauchy(1.0, 2.0), stats.cauchy(1, 2)),
    "Chi2": (d.Chi2(3.0), stats.chi2(3)),
    "ContinuousBernoulli": (d.ContinuousBernoulli(0.2), stats.truncexpon(math.log(4), scale=1 / math.log(4))),
    "Exponential": (d.Exponential(2.0), stats.expon(scale=0.5)),
    "FisherSnedecor": (d.FisherSnedecor(3.0, 5.0), stats.f(3, 5)),
    "vague Gamma": (d.Gamma(0.001, 0.001), stats.gamma(0.001, scale=1000)),
    "vaguer Gamma": (d.Gamma(1e-6, 1e-6), stats.gamma(1e-6, scale=1e6)),
    "Gumbel": (d.Gumbel(0.5, 2.0), stats.gumbel_r(0.5, 2)),
    "copied Gumbel": (copy.deepcopy(d.Gumbel(0.5, 2.0)), stats.gumbel_r(0.5, 2)),
    "HalfCauchy": (d.HalfCauchy(2.0), stats.halfcauchy(scale=2)),
    "HalfNormal": (d.HalfNormal(2.0), stats.halfnorm(scale=2)),
    "InverseGamma": (d.InverseGamma(2.0, 3.0), stats.invgamma(2, scale=3)),
    "vague InverseGamma": (d.InverseGamma(0.001, 0.001), stats.invgamma(0.001, scale=0.001)),
    "Laplace": (d.Laplace(0.0, 2.0), stats.laplace(0, 2)),
    "LogNormal": (d.LogNormal(0.0, 2.0), stats.lognorm(2)),
    "vague LogNormal": (d.LogNormal(0.0, 100.0), stats.lognorm(100)),
    "vague Normal": (d.Normal(0.0, 1e8), stats.norm(0, 1e8)),
    "far Normal": (d.Normal(9.0, 1.0), stats.norm(9, 1)),
    "Pareto": (d.Pareto(0.25, 2.0), stats.pareto(2, scale=0.25)),
    "StudentT": (d.StudentT(0.5, 1.0, 2.0), stats.t(0.5, 1, 2)),
    "Uniform": (d.Uniform(0.25, 2.0), stats.uniform(0.25, 1.75)),
    "Weibull": (d.Weibull(2.0, 1.5), stats.weibull_min(1.5, scale=2)),
    "Kumaraswamy": (d.Kumaraswamy(2.0, 1.0), stats.beta(2, 1)),
    "RelaxedBernoulli": (d.RelaxedBernoulli(torch.tensor(1.0), probs=0.5), stats.uniform()),
    "shifted": (shifted(d.Gamma(2.0, 1.0)), stats.gamma(2, 0.25, 2)),
    "logistic": (shifted(d.Uniform(0.0, 1.0), d.SigmoidTransform().inv), stats.logistic(0.25, 2)),
    "log-gamma": (shifted(d.Gamma(2.0, 1.0), d.ExpTransform(cache_size=1).inv), stats.loggamma(2, 0.25, 2)),
    "reflected": (
        d.TransformedDistribution(d.Exponential(1.0), d.ComposeTransform([d.AffineTransform(2.0, -1.0)])),
        stats.weibull_max(1, 2),
    ),
    "uniforms": (
        mixed(d.Uniform(torch.tensor([0.0, 0.5]), torch.tensor([1.0, 3.0]))),
        Average(stats.uniform(0, 1), stats.uniform(0.5, 2.5)),
    ),
    "Paretos": (
        mixed(d.Pareto(torch.tensor([0.25, 1.5]), 2.0)),
        Average(stats.pareto(2, scale=0.25), stats.pareto(2, scale=1.5)),
    ),
}
if hasattr(d, "GeneralizedPareto"):
    SCALARS["GeneralizedPareto"] = (d.GeneralizedPareto(0.0, 1.0, -0.5), stats.genpareto(-0.5))


def named(prior, start=0.6, bounds=None):
    model = lb.curve(lambda x, rate: x * rate.sum(), {"rate": lb.Parameter(start, prior, bounds)})
    return model.weight_prior.priors[0]


@pytest.mark.parametrize(("prior", "expected"), SCALARS.values(), ids=SCALARS)
def test_the_range_the_density_and_the_mass_between_bounds(prior, expected):
    value = torch.tensor([[0.7]], dtype=torch.float64)
    whole = named(prior)
    np.testing.assert_allclose([whole.low, whole.high], expected.support())
    assert float(whole.log_prob(value)) == pytest.approx(expected.logpdf(0.7), abs=1e-5)
    for low, high in [(-np.inf, 0.9), (0.3, 0.9), (0.3, np.inf)]:
        log_mass = math.log(expected.cdf(high) - expected.cdf(low))
        found = float(named(prior, bounds=(low, high)).log_prob(value))
        assert found == pytest.approx(expected.logpdf(0.7) - log_mass, abs=1e-4)


@pytest.mark.parametrize(("prior", "expected"), SCALARS.values(), ids=SCALARS)
def test_the_evidence_under_a_prior_that_was_evaluated_before(prior, expected, tmp_path):
    with contextlib.suppress(ValueError):  # torch refuses a value that is outside any one component of a mixture
        prior.log_prob(torch.tensor(0.7))
    t, y = decay_data(noise=0.03)
    parameters = {"height": lb.Parameter(5.0, fixed=True), "rate": lb.Parameter(0.6, prior)}
    posterior = fit(decay, parameters, (t, y), lb.Laplace(tune=None), likelihood=lb.Gaussian(1000.0))
    grid = np.linspace(0.65, 0.75, 1001)
    terms = stats.norm(numpy_decay(t, 5, grid[:, None]), 1000**-0.5).logpdf(y).sum(1) + expected.logpdf(grid)
    assert posterior.log_evidence == pytest.approx(special.logsumexp(terms) + math.log(1e-4), abs=0.01)
    for same in copies(posterior, tmp_path, decay):
        assert same.log_evidence == pytest.approx(posterior.log_evidence, abs=1e-6)


def copies(posterior, folder, function):
    lb.save(copy.deepcopy(posterior), folder / "curve")
    return [lb.load(folder / "curve", function=function), pickle.loads(pickle.dumps(posterior))]


def weighted(x, w):
    return x @ w


VECTORS = {
    "nearly singular": (
        d.MultivariateNormal(0 * ONES, scale_tril=torch.tensor([[1.0, 0], [1, 1e-4]])),
        -np.inf,
        np.inf,
    ),
    "low rank": (d.LowRankMultivariateNormal(ONES, torch.ones(2, 1), ONES), -np.inf, np.inf),
    "VonMises": (d.VonMises(0.0, ONES), -np.inf, np.inf),
    "shifted": (shifted(d.Independent(d.Exponential(ONES), 1)), 0.25, np.inf),
    "log-normal": (shifted(d.MultivariateNormal(-ONES, torch.eye(2)), d.ExpTransform()), 0.25, np.inf),
    "joined": (
        d.TransformedDistribution(
            d.Normal(0 * ONES, 1), d.CatTransform([d.ExpTransform(), d.TanhTransform()], dim=-1, lengths=[1, 1])
        ),
        [0, -1],
        [np.inf, 1],
    ),
    "boxes": (mixed(d.Independent(d.Uniform(torch.tensor([[0.0, 0.25], [-1, 0]]), 2.0), 1)), [-1, 0], 2),
    "LogisticNormal": (d.LogisticNormal(torch.zeros(1), torch.ones(1)), -np.inf, np.inf),
    "relaxed": (d.RelaxedOneHotCategorical(torch.tensor(2.0), ONES), -np.inf, np.inf),
    "Dirichlets": (mixed(d.Dirichlet(torch.tensor([[2.0, 3.0], [4.0, 1.0]]))), -np.inf, np.inf),
}


@pytest.mark.parametrize(("prior", "low", "high"), VECTORS.values(), ids=VECTORS)
def test_priors_over_vectors(prior, low, high, tmp_path):
    x = np.random.default_rng(0).normal(size=(30, 2))
    data = (x, x @ [0.5, 0.5] + 0.02 * np.random.default_rng(1).normal(size=30))
    posterior = fit(weighted, {"w": lb.Parameter([0.45, 0.55], prior)}, data)
    own = posterior.model.weight_prior.priors[0]
    np.testing.assert_allclose(own.low, np.broadcast_to(low, 2))
    np.testing.assert_allclose(own.high, np.broadcast_to(high, 2))
    np.testing.assert_allclose(posterior.model.weights, 0.5, atol=0.02)
    for same in copies(posterior, tmp_path, weighted):
        assert same.log_evidence == pytest.approx(posterior.log_evidence, abs=1e-5)


UNUSABLE = {
    "gap": mixed(d.Uniform(torch.tensor([0.0, 2.0]), torch.tensor([1.0, 3.0]))),
    "no inverse": d.TransformedDistribution(d.Normal(0.0, 1.0), d.AbsTransform()),
    "domain": d.TransformedDistribution(d.Normal(0.0, 1.0), d.PowerTransform(2.0)),
    "transforms a simplex": shifted(d.Dirichlet(ONES)),
    "discrete": shifted(d.Poisson(1.0)),
    "matrices": d.LKJCholesky(2),
    "too large for float32": d.HalfNormal(torch.tensor(1e40, dtype=torch.float64).float()),
}


@pytest.mark.parametrize(("message", "prior"), UNUSABLE.items())
def test_a_prior_with_no_usable_density_is_refused(message, prior):
    with pytest.raises(ValueError, match=f"prior of 'rate' .*{message}"):
        named(prior, np.full(prior.event_shape, 0.5))


def test_each_entry_has_its_own_mass():
    prior = d.Independent(d.StudentT(3.0, torch.tensor([0.0, 1.0]), torch.tensor([1.0, 1e5])), 1)
    found = named(prior, [0.5, 0.5], ([0, 0.25], [np.inf, 1])).log_prob(torch.full((1, 2), 0.5).double())
    assert float(found) == pytest.approx(stats.t(3).logpdf(0.5) + math.log(2 / 0.75), abs=1e-6)


@pytest.mark.parametrize("bounds", [(-1e15, 1e15), (-1e15, 10.0), (-1e8, 1e12)])
def test_a_vague_prior_with_far_bounds_gives_the_answer_of_a_flat_one(bounds, tmp_path):
    flat = fit(decay, {"height": lb.Parameter(3.0, bounds=bounds), "rate": 0.3}, decay_data())
    vague = fit(decay, {"height": lb.Parameter(3.0, d.Normal(0.0, 1e20), bounds), "rate": 0.3}, decay_data())
    for same in copies(vague, tmp_path, decay):
        assert same.parameters()["height"] == pytest.approx(flat.parameters()["height"], rel=1e-3)
        assert same.history[-1].log_evidence == pytest.approx(flat.history[-1].log_evidence, abs=1e-3)


def test_a_prior_that_float32_may_have_moved_draws_a_warning():
    date = 2459000.37
    for prior in (d.Normal(date, 0.01), d.Uniform(date - 1, date + 1), d.LogNormal(math.log(date), 1e-6)):
        with pytest.warns(lb.FitWarning, match="'rate' in float32"):
            named(prior, date)
    in_float64 = d.Normal(torch.tensor(date, dtype=torch.float64), 0.01)
    by_shift = d.TransformedDistribution(d.Normal(0.0, 0.01), d.AffineTransform(date, 1.0))
    for prior in (in_float64, by_shift):
        found = named(prior, date).log_prob(torch.tensor([[date]], dtype=torch.float64))
        assert float(found) == pytest.approx(stats.norm(0, 0.01).logpdf(0))


@pytest.mark.parametrize(
    ("start", "prior"),
    [(0.1, d.Uniform(0.1, 2.0)), (0.3, d.Uniform(0.3, 2.0)), (0.9, d.Uniform(0.0, 0.9)), (0.1, d.Pareto(0.1, 1.0))]
    + [(0.0, d.Gamma(0.001, 0.001))],
)
def test_a_start_on_an_end_moves_inside(start, prior):
    posterior = fit(decay, {"height": 3.0, "rate": lb.Parameter(start, prior)}, decay_data())
    assert posterior.parameters()["rate"]["estimate"] == pytest.approx(0.7, abs=0.03)


def test_an_evaluated_prior_is_copied_where_pyro_has_patched_torch(monkeypatch):
    monkeypatch.setattr(torch.distributions.Transform, "__getstate__", lambda self: dict(vars(self)))
    prior = torch.distributions.LogNormal(0.0, 1.0)
    expected = prior.log_prob(torch.tensor(0.5))
    assert lb.Parameter(0.6, prior).prior.log_prob(torch.tensor(0.5)) == expected
