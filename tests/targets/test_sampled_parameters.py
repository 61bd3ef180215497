"""VI, SVGD and HMC sample a likelihood's own parameters. The answers are sums over a grid, with scipy's densities."""

import math
import pickle
from typing import NamedTuple

import numpy as np
import pytest
import torch
from scipy import special, stats

import laplacebnn as lb
from laplacebnn.likelihoods.general.coordinates import all_coordinates
from laplacebnn.likelihoods.general.drawn import DrawnTerms
from laplacebnn.likelihoods.general.reading import read_targets
from laplacebnn.model.joints import make_log_joint

QUICK_HMC = lb.HMC(chains=16, warmup=80, samples=100)


def constant(x, a):
    return a + 0 * x


def level(likelihood):
    return lb.curve(constant, {"a": 0.0}, likelihood)


class Grid(NamedTuple):
    a: np.ndarray
    h: np.ndarray
    mass: np.ndarray

    def moments(self, values):
        mean = (self.mass * values).sum()
        return mean, math.sqrt((self.mass * (values - mean) ** 2).sum())


def grid(a_range, h_range, log_likelihood, centre=0.0):
    """The posterior of a level and of a parameter's logarithm h, whose exp(-h / 2) has a half-Cauchy prior."""
    a, h = np.meshgrid(np.linspace(*a_range, 200), np.linspace(*h_range, 200))
    root = np.exp((centre - h) / 2)
    return Grid(a, h, special.softmax(log_likelihood(a, np.exp(h)) + np.log(stats.halfcauchy.pdf(root) * root)))


@pytest.fixture(scope="module")
def lifetimes():
    life = np.random.default_rng(0).weibull(2, 300)
    end = np.quantile(life, 0.15)
    seen = life[life <= end, None, None]

    def log_likelihood(a, shape):
        running = (300 - len(seen)) * stats.weibull_min.logsf(end, shape, scale=np.exp(a))
        return stats.weibull_min.logpdf(seen, shape, scale=np.exp(a)).sum(0) + running

    data = np.zeros(300), lb.Targets(life.clip(max=end), right_censored=life > end)
    return data, grid((-1, 2), (-0.5, 1.5), log_likelihood)


@pytest.fixture(scope="module")
def chains(lifetimes):
    return lb.fit(level(lb.Weibull()), lifetimes[0], QUICK_HMC)


@pytest.fixture(scope="module")
def variational(lifetimes):
    return lb.fit(level(lb.Weibull()), lifetimes[0], lb.VI(steps=400))


def assert_agrees(row, expected, tolerance=0.15):
    mean, std = expected
    assert row["estimate"] == pytest.approx(mean, abs=2 * tolerance * std)
    assert row["std"] == pytest.approx(std, rel=tolerance)


@pytest.mark.parametrize("fitted", ["chains", "variational"])
def test_a_censored_weibull_has_the_exact_posterior(fitted, lifetimes, request):
    post = request.getfixturevalue(fitted)
    exact = lifetimes[1]
    shape = np.exp(exact.h)
    assert_agrees(post.parameters()["a"], exact.moments(exact.a))
    assert_agrees(post.hyperparameters()["shape"], exact.moments(shape))
    # An early quantile is far better known than either, which only their joint draws show.
    early = post.derived(lambda a, shape: a - 2.3 / shape)
    assert_agrees(early, exact.moments(exact.a - 2.3 / shape))
    assert "shape" in repr(post)


def test_a_prediction_pairs_each_draw_with_its_own_shape(chains, lifetimes):
    exact = lifetimes[1]
    predictive = chains.predictive([0.0])
    for age in (0.3, 2.5):
        expected, _ = exact.moments(stats.weibull_min.cdf(age, np.exp(exact.h), scale=np.exp(exact.a)))
        assert float(predictive.cdf(age)) == pytest.approx(expected, abs=0.006)
    assert float(predictive.output_variance.sqrt()) == pytest.approx(exact.moments(exact.a)[1], rel=0.15)


def test_laplace_draws_the_shape_too(lifetimes):
    post = lb.fit(level(lb.Weibull()), lifetimes[0])
    drawn = post.predictive([0.0], samples=4000)
    assert float(drawn.output_variance.sqrt()) == pytest.approx(post.parameters()["a"]["std"], rel=0.05)
    assert float(drawn.cdf(0.3)) == pytest.approx(float(post.predictive([0.0]).cdf(0.3)), abs=0.003)


def test_the_weights_of_a_variational_posterior_are_its_marginal(variational):
    draws = variational.sample(20_000, seed=0)
    assert draws.shape == (20_000, 1)
    std = float(variational.covariance().sqrt())
    assert std == pytest.approx(float(draws.std()), rel=0.02) == float(variational.std()["a"])
    points = float(draws.mean()) + std * np.array([[-2.0], [0.0], [1.0]])
    expected = stats.norm.logpdf(points[:, 0], float(variational.model.weights), std)
    assert variational.log_prob(points).numpy() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("fitted", ["chains", "variational"])
def test_the_draws_are_saved(fitted, request, tmp_path):
    post = request.getfixturevalue(fitted)
    lb.save(post, tmp_path / "post")
    loaded = lb.load(tmp_path / "post", function=constant)
    assert dict(loaded.hyperparameters()) == dict(post.hyperparameters())
    predictive = pickle.loads(pickle.dumps(loaded.predictive([0.0])))
    assert torch.equal(predictive.cdf(2.0), post.predictive([0.0]).cdf(2.0))


def test_laplace_starts_afresh_from_a_sampler_s_model(chains, lifetimes):
    again, first = (lb.fit(model, lifetimes[0]) for model in (chains.model, level(lb.Weibull())))
    assert again.parameters()["a"] == pytest.approx(first.parameters()["a"], rel=1e-3)
    assert lb.check(again).judged


def test_arviz_has_the_shape_and_its_likelihood(chains, lifetimes):
    pytest.importorskip("arviz")
    data = lb.to_arviz(chains, lifetimes[0])
    a, shape = (data.posterior[name].values[3, 7] for name in ("a", "shape"))
    y = lifetimes[0][1]
    frozen = stats.weibull_min(shape, scale=np.exp(a))
    expected = np.where(y.right_censored, frozen.logsf(y.values), frozen.logpdf(y.values))
    assert data.log_likelihood["y"].values[3, 7] == pytest.approx(expected)


@pytest.mark.slow
def test_a_dispersion_comes_back_from_its_limit():
    counts = np.random.default_rng(0).binomial(20, 0.2, 60)

    def log_likelihood(a, k):
        return stats.nbinom.logpmf(counts[:, None, None], k, k / (k + np.exp(a))).sum(0)

    exact = grid((1, 1.8), (0, 24), log_likelihood)
    post = lb.fit(level(lb.NegativeBinomial()), (np.zeros(60), counts), QUICK_HMC)
    assert_agrees(post.derived(lambda dispersion: dispersion**-0.5), exact.moments(np.exp(-exact.h / 2)))
    assert_agrees(post.parameters()["a"], exact.moments(exact.a))


def test_the_scatter_beyond_sigma_is_sampled():
    random = np.random.default_rng(1)
    sigma = random.uniform(0.5, 1.5, 12)
    y = 100 * random.normal(0, np.hypot(sigma, 0.7))
    data = np.zeros(12), lb.Targets(y, sigma=100 * sigma)
    post = lb.fit(level(lb.Gaussian()), data, QUICK_HMC)

    def log_likelihood(a, beta):
        return stats.norm.logpdf(y[:, None, None], a, np.sqrt(1e4 * sigma[:, None, None] ** 2 + 1 / beta)).sum(0)

    total = 1e4 * (sigma**2).mean() + 1 / lb.fit(level(lb.Gaussian()), data).beta
    exact = grid((-300, 300), (-14, 8), log_likelihood, centre=-math.log(total))
    assert_agrees(post.hyperparameters()["noise"], exact.moments(np.exp(-exact.h / 2)))
    assert_agrees(post.parameters()["a"], exact.moments(exact.a))


def test_noise_that_is_integrated_out_has_its_interval():
    y = np.random.default_rng(0).normal(size=9)
    noise = lb.fit(level(lb.Gaussian()), (np.zeros(9), y), QUICK_HMC).hyperparameters()["noise"]
    expected = y.std(ddof=1) * np.sqrt(8 / stats.chi2.ppf([0.975, 0.025], 8))
    assert [noise["lower"], noise["upper"]] == pytest.approx(expected, rel=0.02)


class PlainNumbers(lb.Likelihood):
    tuned_parameters = ("shape",)
    shape = 1.0

    def distribution(self, output):
        return torch.distributions.Weibull(output.exp(), math.fabs(self.shape))


class AnyNumbers(PlainNumbers):
    def distribution(self, output):
        return torch.distributions.Weibull(output.exp(), self.shape)


COUNTS = [0.0, 3.0, 1.0, 2.0]
SHARES = [0.2, 0.7, 0.5, 0.9]
LIMITS = {"right_censored": [False, True, False, True]}


@pytest.mark.parametrize(
    ("likelihood", "y"),
    [
        (lb.Gaussian(), lb.Targets(SHARES, sigma=0.3, **LIMITS)),
        (lb.Gaussian((1.0, 2.0)), lb.Targets(np.c_[SHARES, COUNTS])),
        (lb.StudentT(), lb.Targets(SHARES, weight=COUNTS)),
        (lb.LogNormal(), lb.Targets(SHARES, upper=1.0)),
        (lb.Gamma(), lb.Targets(SHARES, **LIMITS)),
        (lb.Beta(), lb.Targets(SHARES, **LIMITS)),
        (lb.NegativeBinomial(), lb.Targets(COUNTS, exposure=SHARES, **LIMITS)),
        (lb.Ordinal(4), lb.Targets(COUNTS)),
        (lb.ZeroInflated(lb.NegativeBinomial()), lb.Targets(COUNTS)),
        (lb.ZeroInflated(lb.LogNormal()), lb.Targets(COUNTS)),
        (AnyNumbers(), lb.Targets(SHARES, **LIMITS)),
    ],
    ids=repr,
)
def test_one_call_serves_all_draws(likelihood, y):
    """`DrawnTerms` keeps to one call only if that agrees with a call for each draw."""
    output = torch.linspace(-1, 1, y.values.numel(), dtype=torch.float64).view(4, -1)
    assert DrawnTerms(all_coordinates(likelihood), output, read_targets(likelihood, y, output)).broadcasts


def test_a_likelihood_of_plain_numbers_has_the_same_log_joint(chains, lifetimes):
    points = torch.tensor([[0.1, 0.5], [-0.2, 0.9]], dtype=torch.float64)
    expected = make_log_joint(chains.model, lifetimes[0]).value_and_grad(points)
    found = make_log_joint(chains.model.changed(likelihood=PlainNumbers()), lifetimes[0]).value_and_grad(points)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("method", [lb.HMC(), lb.VI()], ids=["hmc", "vi"])
def test_cuts_cancel_the_slope_of_an_uncentred_column(method):
    random = np.random.default_rng(0)
    x = random.normal(20, 1, 400)
    y = np.digitize(x + random.logistic(size=400), [19, 20, 21.5])
    model = lb.curve(lambda x, b: b * x, {"b": 0.0}, lb.Ordinal(4))
    post, laplace = lb.fit(model, (x, y), method), lb.fit(model, (x, y))
    expected = laplace.hyperparameters()["cut[2]"]
    assert_agrees(post.hyperparameters()["cut[2]"], (expected["estimate"], expected["std"]))
    torch.testing.assert_close(*(own.predictive([19.0, 22.0]).probs for own in (post, laplace)), rtol=0, atol=0.01)


@pytest.mark.slow
def test_particles_spread_over_the_shape(lifetimes):
    data, exact = lifetimes
    post = lb.fit(level(lb.Weibull()), data, lb.SVGD(60))
    assert_agrees(post.hyperparameters()["shape"], exact.moments(np.exp(exact.h)))
    assert_agrees(post.parameters()["a"], exact.moments(exact.a))


@pytest.mark.slow
def test_a_flow_adds_the_shape_to_a_base_that_has_none(lifetimes, tmp_path):
    data, exact = lifetimes
    post = lb.fit(level(lb.Weibull()), data, lb.VI("planar", base=lb.fit(level(lb.Weibull()), data)))
    assert_agrees(post.hyperparameters()["shape"], exact.moments(np.exp(exact.h)), tolerance=0.25)
    lb.save(post, tmp_path / "post")
    assert dict(lb.load(tmp_path / "post", function=constant).hyperparameters()) == dict(post.hyperparameters())


@pytest.mark.slow
@pytest.mark.parametrize("method", [lb.HMC(), lb.VI()], ids=["hmc", "vi"])
def test_a_network_finds_the_dispersion(method):
    random = np.random.default_rng(0)
    x = random.uniform(-2, 2, (400, 1))
    counts = random.negative_binomial(4, 4 / (4 + np.exp(2 + np.sin(2 * x))))
    post = lb.fit(lb.Model(lb.mlp(1, 6, 1, seed=0), lb.NegativeBinomial()), (x, counts), method)
    dispersion = post.hyperparameters()["dispersion"]
    assert dispersion["estimate"] == pytest.approx(4, abs=1.2)
    assert 0.1 < dispersion["std"] < 0.8
