"""Skewed parameters, those with no slope, and drawn functions, against profiles and quantiles found by scipy."""

import math
import pickle

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from torch import distributions as d

import laplacebnn as lb
from tests.curves.problems import decay, decay_data, fit, line, numpy_decay

pytestmark = pytest.mark.filterwarnings("ignore:The posterior of")
START = {"height": 10.0, "rate": 0.6}
FEW = (np.arange(6.0), np.array([11.4, 7.8, -0.3, 1.5, 2.2, 2.3]))


def f_test_end(shape, data, best, far, level=0.95, count=2):
    """Return the value of k, between `best` and `far`, at which the F test rejects y = height * shape(x, k)."""
    x, y = data

    def squares(k):
        return np.linalg.lstsq(shape(x, k).reshape(len(x), -1), y)[1][0]

    limit = squares(best) * (1 + stats.f(1, len(y) - count).ppf(level) / (len(y) - count))
    return optimize.brentq(lambda k: squares(k) - limit, best, far) if squares(far) > limit else math.inf


def falling(t, rate):
    return np.exp(-rate * t)


@pytest.mark.parametrize("function", [decay, numpy_decay])
def test_a_skewed_rate_has_the_interval_of_the_f_test_at_every_level(function):
    posterior = fit(function, START, FEW, numpy=function is numpy_decay)
    for level in (0.5, 0.68, 0.9, 0.95, 0.99):
        rate = posterior.parameters(level)["rate"]
        expected = [f_test_end(falling, FEW, rate["estimate"], far, level) for far in (-1, 50)]
        np.testing.assert_allclose([rate["lower"], rate["upper"]], expected, rtol=0.03)
    assert rate["upper"] == math.inf


def test_the_profile_survives_files_and_tuning_and_gives_derived_intervals(tmp_path):
    posterior = fit(decay, START, FEW)
    rate = posterior.parameters()["rate"]
    lb.save(posterior, tmp_path / "curve")
    loaded = lb.load(tmp_path / "curve", function=decay)
    for same in (loaded, pickle.loads(pickle.dumps(posterior)), lb.tune(loaded)):
        assert same.parameters()["rate"] == pytest.approx(rate, rel=1e-4)
    lifetime = loaded.derived(lambda rate: 1 / rate)
    assert [lifetime["upper"], lifetime["lower"]] == pytest.approx([1 / rate["lower"], 1 / rate["upper"]])


def test_a_bound_ends_a_profile():
    rate = fit(decay, START | {"rate": lb.Parameter(0.6, bounds=(0, 2))}, FEW).parameters()["rate"]
    assert rate["upper"] == 2
    assert rate["lower"] == pytest.approx(f_test_end(falling, FEW, rate["estimate"], 0), rel=0.02)


def test_counts_have_the_likelihood_ratio_interval():
    y = np.array([0, 1, 0, 1, 0])
    posterior = fit(lambda x, level: level + 0 * x, {"level": 0.0}, (np.arange(5.0), y), likelihood=lb.Poisson())
    row = posterior.parameters()["level"]
    for end in ("lower", "upper"):
        fall = stats.poisson(0.4).logpmf(y).sum() - stats.poisson(math.exp(row[end])).logpmf(y).sum()
        assert 2 * fall == pytest.approx(stats.chi2(1).ppf(0.95), rel=0.01)


def test_an_update_does_not_keep_the_profile_of_fewer_rows():
    t = np.linspace(0, 5, 200)
    more = (t, numpy_decay(t, 11.7, 0.69) + 2 * np.random.default_rng(0).normal(size=200))
    posterior = fit(decay, START, FEW)
    for optimizer in ("auto", None):
        rate = posterior.update(more, optimizer=optimizer).parameters()["rate"]
        assert rate["upper"] - rate["estimate"] == pytest.approx(1.97 * rate["std"], rel=0.01)


def broadened(x, flux, extra):
    width = (1.5**2 + extra**2) ** 0.5
    return flux / width * math.e ** (-((x / width) ** 2) / 2)


EXTRAS = {
    "free": 0.5,
    "from 0": 0.0,
    "bound at 0": lb.Parameter(0.5, bounds=(0, None)),
    "two bounds": lb.Parameter(0.5, bounds=(-5, 5)),
    "uniform": lb.Parameter(0.5, prior=d.Uniform(-3.0, 3.0)),
    "prior": lb.Parameter(0.5, prior=d.Normal(0.0, 10.0)),
}


@pytest.mark.filterwarnings("ignore:'extra' ended on a bound")
@pytest.mark.parametrize("numpy", [False, True])
@pytest.mark.parametrize("extra", EXTRAS.values(), ids=EXTRAS)
def test_a_parameter_that_enters_squared_and_is_best_at_zero(extra, numpy):
    x = np.linspace(-13, 13, 53)
    data = (x, broadened(x, 0.6, 0) + 0.02 * np.random.default_rng(5).normal(size=53))
    with pytest.warns(lb.FitWarning, match="no slope in 'extra'"):
        posterior = fit(broadened, {"flux": 1.0, "extra": extra}, data, numpy=numpy)
    upper = f_test_end(lambda x, extra: broadened(x, 1, extra), data, 0, 3)
    row = posterior.parameters()["extra"]
    assert posterior.converged and abs(row["estimate"]) < 1e-3
    assert row["upper"] == pytest.approx(upper, rel=0.1 if extra is EXTRAS["bound at 0"] else 0.02)
    assert float(posterior.sample(1000, seed=0)[:, 1].square().mean().sqrt()) == pytest.approx(upper / 2, rel=0.2)


def test_a_start_on_a_saddle_is_not_taken_for_a_mode():
    x = np.linspace(-13, 13, 53)
    data = (x, broadened(x, 0.6, 1) + 0.02 * np.random.default_rng(5).normal(size=53))
    with pytest.warns(lb.FitWarning, match="say nothing about 'extra'"):
        fit(broadened, {"flux": 1.0, "extra": 0.0}, data)


@pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")
@pytest.mark.parametrize("seed", [0, 4])
@pytest.mark.parametrize("fast", [150.0, 300.0, 1000.0, 3000.0, 3600.0, 7000.0])
def test_a_parameter_with_almost_no_effect_does_not_stop_the_others(fast, seed):
    t, y = (values[1:] for values in decay_data(51, seed=seed))
    best, _ = optimize.curve_fit(numpy_decay, t, y, [1, 1])
    parameters = {"height": 1.0, "rate": 1.0, "fast": fast}
    posterior = fit(lambda t, height, rate, fast: decay(t, height, rate) + torch.exp(-fast * t), parameters, (t, y))
    squares = np.square(posterior.predictive(t).mean[:, 0].numpy() - y).sum()
    assert squares <= (1 + 1e-6) * np.square(numpy_decay(t, *best) - y).sum()
    row = posterior.parameters()["fast"]
    assert row["estimate"] < 100 or row["lower"] < 100 < 1e6 < row["upper"]


@pytest.mark.parametrize("bound", [None, 0.95])
def test_drawn_lines_are_student_t_within_their_bounds(bound):
    x, y = np.arange(6.0), np.array([0.1, 1.3, 1.8, 3.4, 3.9, 5.2])
    posterior = fit(line, {"intercept": 0.0, "slope": lb.Parameter(1.0, bounds=(bound, None))}, (x, y))
    slopes = posterior.sample_outputs([0.0, 1.0], 40_000, seed=0)[..., 0].diff()
    estimate, covariance = np.polyfit(x, y, 1, cov=True)
    expected = stats.t(4, estimate[0], covariance[0, 0] ** 0.5)
    cut = expected.cdf(bound) if bound else 0
    levels = np.array([0.025, 0.5, 0.9, 0.975])
    np.testing.assert_allclose((expected.cdf(np.quantile(slopes, levels)) - cut) / (1 - cut), levels, atol=0.006)


@pytest.mark.parametrize("options", [{"bounds": (0, None)}, {"prior": d.LogNormal(0.0, 2.0)}])
def test_drawn_decays_never_rise(options):
    posterior = fit(decay, START | {"rate": lb.Parameter(0.6, **options)}, FEW)
    draws = posterior.sample_outputs(np.arange(12.0), 500, seed=0)[..., 0]
    assert (draws.abs().diff() <= 1e-12).all() and draws[:, 3].std() > 0.5
