"""Likelihood-free VI against conjugate posteriors, rejection ABC and a likelihood found by inversion."""

import json
import math
import statistics

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy import stats
from torch import distributions as dist

import laplacebnn as lb
from laplacebnn.core.devices import CPU
from laplacebnn.core.random import seeded
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.variational import LikelihoodFree
from laplacebnn.variational.likelihood_free import FittedState, LikelihoodFreePosterior
from laplacebnn.variational.rounds import Rounds, agree
from laplacebnn.variational.simulation import UnconstrainedPrior

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("likelihood-free")]
NORMAL = dist.Normal(0.0, 1.0)
#: A, B, g and k.
TRUTH = np.array([3.0, 1.0, 2.0, 0.5])


def shifted(theta):
    return theta + torch.randn_like(theta)


def layered(theta):
    z = shifted(theta)
    return shifted(z), z


def observe(rows, variance=1.0, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(0.8, variance**0.5, (rows, 1)))


def exact(x, variance=1.0):
    precision = 1 + len(x) / variance
    return float(x.sum()) / variance / precision, precision**-0.5


def errors(post, mean, sd):
    return abs(float(post.mean) - mean) / sd, float(post.std) / sd


def assert_close(error, ratio):
    assert error < 0.5
    assert 0.75 < ratio < 1.3


def quick(prior, simulator, x, seed=0, **options):
    return LikelihoodFree(prior, simulator, **{"samples": 128, "steps": 600, **options}).fit(
        x, seed=seed, progress=False
    )


@pytest.fixture(scope="module")
def local():
    return quick(NORMAL, layered, observe(20, 2))


def test_the_global_posterior_is_the_conjugate_one(local):
    assert_close(*errors(local, *exact(observe(20, 2), 2)))
    assert local.converged
    assert local.failed_simulations == 0
    assert statistics.fmean(local.history[-100:]) > -2 * math.log(2) + 0.02
    assert not hasattr(local, "elbo")
    assert "converged" in repr(local)
    with pytest.raises(AttributeError, match="immutable"):
        local.objective = 0.0


def test_the_local_posterior_follows_x_and_theta(local):
    x = torch.tensor([-1.0, 0.5, 2.5])
    z, theta = local.sample_local(x, 4000, seed=1), local.sample(4000, seed=1)
    assert z.shape == (4000, 3, 1)
    residual = z[..., 0] - (x + theta) / 2
    assert residual.mean(0).abs().max() < 0.2
    assert (residual.std(0) / 0.5**0.5 - 1).abs().max() < 0.15
    assert abs(np.polyfit(theta[:, 0], z[:, 1, 0], 1)[0] - 0.5) < 0.15


def test_the_state_is_rebuilt_from_sizes_and_tensors(local):
    state = FittedState(**json.loads(json.dumps(local._state.sizes)))
    state.load_state_dict(safetensors.torch.load(safetensors.torch.save(local._state.state_dict())))
    again = LikelihoodFreePosterior(NORMAL, state)
    assert (repr(again), again.history, again.objective) == (repr(local), local.history, local.objective)
    assert torch.equal(again.sample_local([0.3], 5, seed=0), local.sample_local([0.3], 5, seed=0))
    with pytest.raises(ValueError, match="2 free coordinates"):
        LikelihoodFreePosterior(NORMAL.expand((2,)), state)


@pytest.mark.slow
def test_a_bounded_prior_with_discrete_rows_and_failures():
    failures = []

    def coin(theta):
        failed = np.random.random(theta.shape) < 0.3
        failures.append(failed.sum())
        return np.where(failed, np.nan, np.random.binomial(1, theta))

    with pytest.warns(lb.FitWarning, match="simulations gave NaN"):
        post = quick(dist.Uniform(0.0, 1.0), coin, [1] * 6 + [0] * 24, numpy=True)
    assert post.failed_simulations == sum(failures)
    assert_close(*errors(post, stats.beta(7, 25).mean(), stats.beta(7, 25).std()))
    grid = torch.linspace(0, 1, 2001, dtype=torch.float64)
    density = post.log_prob(grid).exp()
    assert float(torch.trapezoid(density, grid)) == pytest.approx(1, abs=1e-4)
    assert float(torch.trapezoid(density * grid, grid)) == pytest.approx(float(post.mean), abs=1e-4)
    assert post.log_prob([[1.5]]) == -math.inf
    with pytest.raises(ValueError, match="no local variables"):
        post.sample_local([1], 1)


def test_units_do_not_matter():
    x = observe(20)
    post = quick(dist.Normal(5e6, 1e6), lambda theta: 7 + 1e-6 * shifted(theta / 1e6 - 5), 7 + 1e-6 * x)
    mean, sd = exact(x)
    assert_close(*errors(post, 5e6 + 1e6 * mean, 1e6 * sd))


@pytest.mark.filterwarnings("ignore::laplacebnn.ConvergenceWarning")
@pytest.mark.slow
def test_a_seed_repeats_numpy_code_and_leaves_both_generators_alone():
    def fit(seed):
        return quick(NORMAL, np.random.normal, observe(5), seed, numpy=True, steps=20)

    before = np.random.get_state(), torch.get_rng_state()
    first = fit(0)
    np.testing.assert_equal(np.random.get_state(), before[0])
    assert torch.equal(torch.get_rng_state(), before[1])
    np.random.random()
    with torch.inference_mode():
        assert fit(0).history == first.history
    assert fit(1).history != first.history


def test_a_short_run_says_so():
    with pytest.warns(lb.ConvergenceWarning, match="Raise steps"):
        post = quick(NORMAL, shifted, observe(5), steps=20)
    assert not post.converged
    assert "NOT converged" in repr(post)


def test_an_easy_problem_stops_after_two_full_rounds(local):
    # The short rounds take 100 steps each, and a third full round would take 600 more.
    assert len(local.history) < 1200


@pytest.mark.parametrize(
    ("shift", "factor", "expected"), [(0.2, 1.1, True), (0.4, 1.0, False), (0.0, 1.3, False), (0.0, 1 / 1.3, False)]
)
def test_each_parameter_is_held_to_its_own_width(shift, factor, expected):
    """The second of two correlated parameters, a thousand times narrower than the first, is the one that moves."""
    std = torch.tensor([1.0, 1e-3]).double()
    correlation = torch.tensor([[1.0, 0.9], [0.9, 1.0]]).double()
    before = Whitening(torch.zeros(2).double(), std[:, None] * torch.linalg.cholesky(correlation))
    std = std * torch.tensor([1.0, factor])
    after = Whitening.from_covariance(std * torch.tensor([0.0, shift]), correlation * std * std[:, None])
    assert agree(before, after) == expected


def test_a_posterior_that_keeps_drifting_is_not_called_converged(monkeypatch):
    """The loss is level and the proposal stays put, but each round finds the rows 0.2 higher: about 0.9 sd."""
    train_ratio = Rounds._train_ratio

    def drifting(rounds, rate, steps):
        rounds.x = rounds.x + 0.2
        return train_ratio(rounds, rate, 100)

    monkeypatch.setattr(Rounds, "_train_ratio", drifting)
    with pytest.warns(lb.ConvergenceWarning, match="had not settled"):
        assert not quick(NORMAL, shifted, observe(20) - 1.5).converged


@pytest.mark.filterwarnings("ignore::laplacebnn.ConvergenceWarning")
def test_data_that_the_simulator_cannot_produce_is_reported():
    x = torch.cat([observe(20), torch.tensor([[40.0], [-40.0], [50.0]])])
    with pytest.warns(lb.FitWarning, match="3 rows of x lie outside"):
        quick(NORMAL, shifted, x, steps=20)


@pytest.mark.parametrize(
    "prior",
    [
        dist.Gamma(3.0, 2.0),
        dist.Uniform(torch.tensor([0.0, -5.0]), torch.tensor([1.0, 20.0])),
        dist.Independent(dist.LogNormal(torch.zeros(2), 0.5), 1),
        dist.MultivariateNormal(torch.ones(2), torch.tensor([[1.0, 0.9], [0.9, 1.0]])),
        dist.Dirichlet(torch.tensor([2.0, 3.0, 4.0])),
        dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), dist.Normal(torch.tensor([-1.0, 1.0]), 1.0)),
    ],
    ids=lambda prior: type(prior).__name__,
)
def test_the_unconstrained_prior_integrates_to_one(prior):
    free = UnconstrainedPrior(prior)
    with seeded(0, CPU):
        frame = free.rough_gaussian()
        noise = 1.5 * frame.noise(40_000)
    log_proposal = frame.log_normal(noise / 1.5) - noise.shape[1] * math.log(1.5)
    assert float((free.log_prob(frame(noise)) - log_proposal).exp().mean()) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("simulator", "error", "message"),
    [
        (lambda theta: theta.repeat(1, 3), ValueError, r"\[1024, 3\], but \[1024, 1\] was expected"),
        (lambda theta: theta[:5], ValueError, "one row for each row of theta"),
        (lambda theta: (theta, theta[:5]), ValueError, "1024 rows were expected"),
        (lambda theta: (theta, theta, theta), ValueError, r"x or \(x, z\)"),
        (lambda theta: (theta, theta.long()), ValueError, "z must be continuous"),
        (lambda theta: (theta, theta) if len(theta) > 500 else theta, ValueError, "changed shape"),
        (lambda theta: None, TypeError, "simulator's x must be a tensor"),
        (lambda theta: theta * math.nan, RuntimeError, "NaN or infinity in 20,480 of"),
        (lambda theta: (theta, theta / 0), RuntimeError, "NaN or infinity"),
        ("simulator", TypeError, "must be a function"),
    ],
)
def test_a_bad_simulator_is_refused(simulator, error, message):
    with pytest.raises(error, match=message):
        quick(NORMAL, simulator, observe(5))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prior": stats.norm()}, "torch distribution"),
        ({"prior": dist.Poisson(1.0)}, "continuous"),
        ({"prior": NORMAL.expand((2, 2))}, "number or a vector"),
        ({"x": [1.0, math.nan]}, "NaN .* at row 1"),
        ({"x": []}, "no rows"),
        ({"samples": 4}, "samples"),
        ({"steps": 0}, "steps"),
        ({"learning_rate": -1.0}, "learning_rate"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quick(**{"prior": NORMAL, "simulator": shifted, "x": observe(5), **change})


def test_bad_queries_are_refused(local):
    with pytest.raises(ValueError, match=r"\[S, 1\] was expected"):
        local.log_prob(torch.zeros(3, 2))
    with pytest.raises(ValueError, match="NaN"):
        local.log_prob([math.nan])
    with pytest.raises(ValueError, match=r"rows of \[1\] were expected"):
        local.sample_local(torch.zeros(3, 2), 1)
    with pytest.raises(ValueError, match="n must be"):
        local.sample(0)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [20, 200])
@pytest.mark.parametrize(("simulator", "variance"), [(shifted, 1), (layered, 2)], ids=["global", "local"])
def test_the_gaussian_oracles_on_the_defaults(simulator, variance, rows):
    found = []
    for seed in range(3):
        x = observe(rows, variance, seed)
        post = LikelihoodFree(NORMAL, simulator).fit(x, seed=seed, progress=False)
        mean, sd = exact(x, variance)
        found.append(errors(post, mean, sd))
        if simulator is layered:
            z, z_sd = post.sample_local(x, 2000, seed=0), math.sqrt(0.5 + sd**2 / 4)
            found[-1] += (
                float((z.mean(0) - (x + mean) / 2).square().mean().sqrt() / z_sd),
                float(z.std(0).mean() / z_sd),
            )
    medians = np.median(found, 0)
    print("median error and sd ratio, of theta and then z:", medians.round(3))
    for pair in medians.reshape(-1, 2):
        assert_close(*pair)


def g_and_k(theta, z):
    a, b, g, k = theta.T[:, :, None]
    return a + b * (1 + 0.8 * np.tanh(g * z / 2)) * (1 + z**2) ** k * z


def rejection_abc(x, low, high, rng):
    """On octiles, whose uniform order statistics are sums of gamma spacings. It keeps 300 of two million."""
    ranks, rows = np.arange(1, 8) * len(x) // 8, 2_000_000

    def summaries(e):
        width = e[:, 5] - e[:, 1]
        skew, tails = e[:, 5] + e[:, 1] - 2 * e[:, 3], e[:, 6] - e[:, 4] + e[:, 2] - e[:, 0]
        return np.stack([e[:, 3], np.log(width), skew / width, np.log(tails / width)], 1)

    theta, spacings = rng.uniform(low, high, (rows, 4)), np.diff([0, *ranks, len(x) + 1])
    sums = rng.gamma(spacings, size=(rows, 8)).cumsum(1)
    gaps = summaries(g_and_k(theta, stats.norm.ppf(sums[:, :7] / sums[:, 7:]))) - summaries(np.sort(x)[None, ranks - 1])
    return theta[np.argsort(np.linalg.norm(gaps / gaps.std(0), axis=1))[:300]]


def g_and_k_log_likelihood(theta, x):
    low, high = np.full((2, len(theta), len(x)), np.array([-9.0, 9.0])[:, None, None])
    for _ in range(24):
        z = (low + high) / 2
        above = g_and_k(theta, z) > x
        low, high = np.where(above, low, z), np.where(above, z, high)
    return (-(z**2) / 2 - np.log((g_and_k(theta, z + 1e-5) - g_and_k(theta, z - 1e-5)) / 2e-5)).sum(1)


def fit_g_and_k(rng, **options):
    def simulator(theta):
        return g_and_k(theta, np.random.normal(size=(len(theta), 1)))

    x = g_and_k(TRUTH[None], rng.normal(size=200))[0]
    prior = dist.Uniform(torch.zeros(4), torch.full((4,), 10.0))
    return x, LikelihoodFree(prior, simulator, numpy=True, **options).fit(x, progress=False)


@pytest.mark.slow
def test_g_and_k_agrees_with_rejection_abc_on_the_defaults():
    rng = np.random.default_rng(0)
    x, post = fit_g_and_k(rng)
    mean, std = post.mean.numpy(), post.std.numpy()
    # The prior is flat, so ABC may draw from a box that holds the posterior.
    abc = rejection_abc(x, [2, 0, 0, 0], [4, 3, 6, 1.5], rng)
    print("fit", mean, std, "\nABC", abc.mean(0), abc.std(0))
    assert (abs(mean - TRUTH) < 3 * std).all()
    assert (abs(mean - abc.mean(0)) < abc.std(0)).all()
    # Octiles lose information, so ABC is the wider.
    assert (std < abc.std(0)).all()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_g_and_k_reaches_the_posterior_of_the_inverted_likelihood_on_the_defaults(seed):
    rng = np.random.default_rng(seed)
    x, post = fit_g_and_k(rng)
    assert post.converged
    mean, std = post.mean.numpy(), post.std.numpy()
    proposal = stats.multivariate_t(mean, 2 * np.cov(post.sample(2000, seed=0).T), df=8, seed=rng)
    theta = proposal.rvs(6000)
    theta = theta[((theta > 0) & (theta < 10)).all(1)]
    weights = torch.from_numpy(g_and_k_log_likelihood(theta, x) - proposal.logpdf(theta)).softmax(0).numpy()
    true_mean = weights @ theta
    true_std = np.sqrt(weights @ (theta - true_mean) ** 2)
    print("fit", mean, std, "\nexact", true_mean, true_std)
    assert 1 / (weights @ weights) > 500
    for pair in zip(abs(mean - true_mean) / true_std, std / true_std):
        assert_close(*pair)
