"""Curves under the Laplace approximation, against NIST, scipy, closed forms and quadrature."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, optimize, stats
from torch import distributions as d

import laplacebnn as lb
from benchmarks import nist
from tests.curves.problems import around, column, decay, decay_data, fit, line, numpy_decay, on_grid

START = {"height": 3.0, "rate": 0.3}
HOLD_BETA = lb.Laplace(tune=None)


@pytest.mark.filterwarnings("ignore:The posterior of")
@pytest.mark.parametrize("numpy", [False, True])
@pytest.mark.parametrize("start", [0, 1])
def test_nists_certified_values(data_folder, numpy, start):
    for name, problem in json.loads((data_folder / "nist.json").read_text()).items():
        function = nist.as_function(problem, np if numpy else torch)
        estimates, *spreads = nist.all_digits(problem, *nist.fit(problem, function, problem["starts"][start], numpy))
        assert estimates >= 6 - numpy, name
        assert min(spreads) >= (2 if name == "Lanczos1" else 4 - numpy), name


@pytest.mark.parametrize("function", [decay, numpy_decay])
def test_flat_priors_give_curve_fits_answer_with_student_t_intervals(function):
    t, y = decay_data(9)
    estimate, covariance = optimize.curve_fit(numpy_decay, t, y, [3, 0.3], xtol=1e-14, ftol=1e-14)
    posterior = fit(function, START, (t, y), numpy=function is numpy_decay)
    std = np.sqrt(covariance.diagonal())
    np.testing.assert_allclose(posterior.model.weights, estimate, rtol=1e-7)
    np.testing.assert_allclose(posterior.covariance(), covariance, rtol=1e-5)
    np.testing.assert_allclose(column(posterior, "upper"), estimate + stats.t(7).ppf(0.975) * std, rtol=1e-6)
    np.testing.assert_allclose(posterior.gamma, [1, 1])
    gradient = np.exp(-2 * estimate[1]) * np.array([1, -2 * estimate[0]])
    half_width = stats.t(7).ppf(0.95) * math.sqrt(1 / posterior.beta + gradient @ covariance @ gradient)
    upper = posterior.predictive([2.0]).interval(0.9)[1]
    assert float(upper) == pytest.approx(numpy_decay(2, *estimate) + half_width, rel=1e-6)


def test_known_errors_give_gaussian_intervals():
    t, y = decay_data(9)
    sigma = np.linspace(0.05, 0.2, 9)
    estimate, covariance = optimize.curve_fit(numpy_decay, t, y, [3, 0.3], sigma=sigma, absolute_sigma=True)
    posterior = fit(decay, START, (t, lb.Targets(y, sigma=sigma)), likelihood=lb.Gaussian(math.inf))
    np.testing.assert_allclose(
        column(posterior, "upper") - estimate, 1.959964 * covariance.diagonal() ** 0.5, rtol=1e-3
    )


def with_offset(t, height, rate, offset):
    return numpy_decay(t, height, rate) + offset


def mixture():
    return d.MixtureSameFamily(d.Categorical(torch.ones(2)), d.Normal(torch.tensor([0.0, 5.0]), torch.ones(2)))


PRIORS = {
    "normal": ({"prior": d.Normal(4.0, 2.0)}, stats.norm(4, 2).logpdf),
    "positive": ({"prior": d.Gamma(2.0, 0.5)}, stats.gamma(2, scale=2).logpdf),
    "heavy tails": ({"prior": d.Cauchy(4.8, 0.1)}, stats.cauchy(4.8, 0.1).logpdf),
    "uniform": ({"prior": d.Uniform(0.0, 20.0)}, stats.uniform(0, 20).logpdf),
    "bounds": ({"bounds": (1, 9)}, stats.uniform(1, 8).logpdf),
    "cut off": (
        {"prior": d.StudentT(3.0, 0.0, 4.0), "bounds": (0, None)},
        lambda h: stats.t(3, 0, 4).logpdf(h) + np.log(2),
    ),
    "mixture": ({"prior": mixture()}, lambda h: np.log((stats.norm.pdf(h) + stats.norm.pdf(h, 5)) / 2)),
    "transformed": (
        {"prior": d.TransformedDistribution(d.Uniform(0.0, 3.0), d.ExpTransform())},
        stats.loguniform(1, math.e**3).logpdf,
    ),
}


@pytest.mark.parametrize("has_offset", [False, True])
@pytest.mark.parametrize(("options", "log_prior"), PRIORS.values(), ids=PRIORS)
def test_the_evidence_and_the_error_bars_agree_with_quadrature(options, log_prior, has_offset, tmp_path):
    data = decay_data()
    parameters = {"height": lb.Parameter(3.0, **options), "rate": lb.Parameter(0.3, prior=d.LogNormal(0.0, 1.0))}
    if has_offset:
        parameters["offset"] = lb.Parameter(0.0, bounds=(-1, 1))
    function = with_offset if has_offset else numpy_decay
    posterior = fit(function, parameters, data, numpy=True)

    def log_priors(height, rate, *offset):
        return log_prior(height) + stats.lognorm(1).logpdf(rate) - len(offset) * math.log(2)

    log_evidence, means, stds = on_grid(function, around(posterior), log_priors, data, posterior.beta)
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=0.03)
    assert (abs(column(posterior, "estimate") - means) < 0.1 * stds).all()
    np.testing.assert_allclose(column(posterior, "std"), stds, rtol=0.03)
    lb.save(posterior, tmp_path / "curve")
    loaded = lb.load(tmp_path / "curve", function=function)
    assert loaded.log_evidence == pytest.approx(posterior.log_evidence, abs=1e-6)
    assert repr(loaded) == repr(posterior)


def test_a_priors_negative_curvature_widens_the_posterior():
    y = np.array([2.5, 3.5])
    parameters = {"level": lb.Parameter(3.0, prior=d.Cauchy(0.0, 1.0))}
    posterior = fit(lambda x, level: level + 0 * x, parameters, (y, y), HOLD_BETA, likelihood=lb.Gaussian(1.0))
    mode = float(posterior.model.weights)
    assert 2 * (mode - 3) + 2 * mode / (1 + mode**2) == pytest.approx(0, abs=1e-6)
    assert float(posterior.covariance()) == pytest.approx(1 / (2 + 2 * (1 - mode**2) / (1 + mode**2) ** 2))


def test_a_bound_near_the_estimate_takes_its_share_of_the_evidence():
    x = np.linspace(0, 1, 12)
    data = (x, 0.1 + 0.1 * x + 0.2 * np.random.default_rng(3).normal(size=12))
    estimate = np.polyfit(*data, 1)[::-1]
    low = estimate - 0.05
    parameters = {name: lb.Parameter(2.0, bounds=(end, end + 5)) for name, end in zip(("intercept", "slope"), low)}
    posterior = fit(line, parameters, data, HOLD_BETA, likelihood=lb.Gaussian(25.0))
    log_evidence, means, stds = on_grid(line, around(posterior, low), lambda a, b: -np.log(25), data, 25.0)
    np.testing.assert_allclose(posterior.model.weights, estimate, rtol=1e-6)
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=0.04)
    draws = posterior.sample(4000, seed=0).numpy()
    assert (draws >= low).all() and (column(posterior, "lower") > low).all()
    np.testing.assert_allclose(draws.mean(0), means, atol=0.1 * stds.min())
    np.testing.assert_allclose(draws.std(0), stds, rtol=0.05)


@settings(max_examples=8)
@given(st.integers(-25, 25), st.integers(-12, 12))
def test_units_change_only_the_density_of_the_targets(y_power, t_power):
    def in_units(y_unit, t_unit):
        t, y = decay_data()
        height = lb.Parameter(3 * y_unit, prior=d.Normal(4 * y_unit, 2 * y_unit))
        rate = lb.Parameter(0.3 / t_unit, bounds=(0, 5 / t_unit))
        posterior = fit(decay, {"height": height, "rate": rate}, (t * t_unit, y * y_unit))
        return [posterior.log_evidence + len(y) * math.log(y_unit), *column(posterior, "upper") / [y_unit, 1 / t_unit]]

    np.testing.assert_allclose(in_units(10.0**y_power, 10.0**t_power), in_units(1.0, 1.0), rtol=1e-6)


@pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")
@pytest.mark.parametrize(
    ("sets", "least", "most"), [(150, 0.92, 0.99), pytest.param(1000, 0.93, 0.97, marks=pytest.mark.slow)]
)
def test_intervals_from_eight_points_cover(sets, least, most):
    model = lb.curve(with_offset, {"height": 4.0, "rate": 1.0, "offset": 0.1}, numpy=True)
    covered = []
    for seed in range(sets):
        posterior = lb.fit(model, decay_data(8, seed=seed))
        truth = [5.0, 0.7, 0.0]
        covered.append((column(posterior, "lower") < truth) & (truth < column(posterior, "upper")))
    assert (least <= np.mean(covered, 0)).all() and (np.mean(covered, 0) <= most).all()


def test_a_vector_with_a_joint_prior_gives_bayesian_linear_regression():
    x = np.random.default_rng(0).normal(size=(6, 3))
    y = x @ [1.0, 2.0, 0.0]
    covariance = np.array([[2.0, 1.0, 0.0], [1.0, 2.0, -1.0], [0.0, -1.0, 2.0]])
    prior = d.MultivariateNormal(torch.zeros(3), torch.tensor(covariance).float())
    parameters = {"w": lb.Parameter([0, 0, 0], prior=prior), "half": lb.Parameter(0.5, fixed=True)}
    posterior = fit(lambda x, w, half: 2 * half * x @ w, parameters, (x, y), HOLD_BETA, likelihood=lb.Gaussian(2.0))
    expected = np.linalg.inv(np.linalg.inv(covariance) + 2 * x.T @ x)
    assert list(posterior.parameters()) == ["w[0]", "w[1]", "w[2]", "half"]
    assert posterior.parameters()["half"] == {"estimate": 0.5, "std": 0, "lower": 0.5, "upper": 0.5}
    np.testing.assert_allclose(posterior.covariance(), expected, atol=1e-6)
    np.testing.assert_allclose(posterior.model.weights, 2 * expected @ x.T @ y, atol=1e-6)
    marginal = stats.multivariate_normal(cov=x @ covariance @ x.T + np.eye(6) / 2)
    assert posterior.log_evidence == pytest.approx(marginal.logpdf(y), abs=1e-5)
    draw = posterior.sample(1, seed=0)[0]
    log_prob = stats.multivariate_normal(posterior.model.weights, expected).logpdf(draw)
    assert float(posterior.log_prob(draw)) == pytest.approx(log_prob, abs=1e-5)


def test_shares_on_a_simplex():
    x = np.random.default_rng(0).normal(size=(40, 3))
    data = (x, x @ [0.2, 0.5, 0.3] + 0.1 * np.random.default_rng(1).normal(size=40))
    shares = lb.Parameter(np.ones(3) / 3, prior=d.Dirichlet(torch.ones(3)))
    posterior = fit(lambda x, shares: x @ shares, {"shares": shares}, data)

    def of_two(x, first, second):
        return first * x[:, 0] + second * x[:, 1] + (1 - first - second) * x[:, 2]

    log_evidence, _, stds = on_grid(of_two, around(posterior)[:2], lambda a, b: math.log(2), data, posterior.beta)
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=0.02)
    np.testing.assert_allclose(column(posterior, "std")[:2], stds, rtol=0.02)
    np.testing.assert_allclose(posterior.sample(5, seed=0).sum(1), 1)
    assert posterior.derived(lambda shares: shares.sum())["std"] < 1e-9


def test_counts_give_poisson_regression():
    x = np.linspace(-1, 1, 50)
    y = np.random.default_rng(0).poisson(np.exp(2 + x))
    posterior = fit(line, {"intercept": 0.0, "slope": 0.0}, (x, y), likelihood=lb.Poisson())
    design = np.stack([np.ones(50), x], 1)
    rates = np.exp(design @ posterior.model.weights.numpy())
    np.testing.assert_allclose(design.T @ (y - rates), 0, atol=1e-5)
    np.testing.assert_allclose(posterior.covariance(), np.linalg.inv(design.T * rates @ design), rtol=1e-8)


def test_a_nearly_singular_design_keeps_its_error_bars():
    year = np.linspace(2000, 2020, 30)
    y = np.random.default_rng(0).normal(size=30)
    posterior = fit(lambda x, a, b, c: a + b * x + c * x**2, {"a": 0, "b": 0, "c": 0}, (year, y))
    estimate, covariance = np.polyfit(year - 2010, y, 2, cov=True)
    assert posterior.parameters()["c"]["estimate"] == pytest.approx(estimate[0], rel=1e-6)
    assert posterior.parameters()["c"]["std"] == pytest.approx(covariance[0, 0] ** 0.5, rel=1e-6)


@pytest.mark.parametrize("library", [np, torch])
def test_a_narrow_peak_at_a_julian_date_has_the_error_bars_of_one_at_zero(library):
    def peak(t, height, centre, width, floor):
        return height * library.exp(-(((t - centre) / width) ** 2)) + floor

    t = np.linspace(-0.1, 0.1, 60)
    y = np.exp(-((t / 0.02) ** 2)) + 0.02 * np.random.default_rng(0).normal(size=60)
    starts = {"height": 2.0, "width": 0.03, "floor": 1e-15}
    near, far = (fit(peak, starts | {"centre": t0 + 0.01}, (t + t0, y), numpy=library is np) for t0 in (0, 2459000.5))
    np.testing.assert_allclose(column(far, "std"), column(near, "std"), rtol=1e-4)


def test_a_dose_of_zero_where_autograd_gives_nan():
    def hill(dose, top, half, power):
        return top / (1 + (dose / half) ** power)

    dose = np.array([0, 0, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100.0])
    y = hill(dose, 10, 1, 0.6) + 0.1 * np.random.default_rng(0).normal(size=11)
    start = {"top": 8.0, "half": 2.0, "power": 0.8}
    _, covariance = optimize.curve_fit(hill, dose, y, list(start.values()))
    np.testing.assert_allclose(fit(hill, start, (dose, y)).covariance(), covariance, rtol=1e-3)
    sampled = fit(hill, start, (dose, y), lb.HMC(chains=2, warmup=60, samples=150), likelihood=lb.Gaussian(100.0))
    np.testing.assert_allclose(column(sampled, "estimate"), [10, 1, 0.6], rtol=0.1)


def solved(t, height, rate):
    return integrate.solve_ivp(lambda t, y: -rate * y, (t[0], t[-1]), [height], t_eval=t, rtol=1e-9).y[0]


def blurred(t, height, rate):
    return np.convolve(numpy_decay(t, height, rate), np.ones(7) / 7, "same")


@pytest.mark.parametrize("function", [pytest.param(solved, marks=pytest.mark.slow), blurred])
def test_a_function_whose_points_affect_each_other_sees_them_whole_and_in_order(function):
    t, _ = decay_data()
    y = function(t, 5.0, 0.7) + 0.1 * np.random.default_rng(0).normal(size=len(t))
    estimate, covariance = optimize.curve_fit(function, t, y, [3, 0.3])
    posterior = fit(function, START, (t, y), numpy=True)
    np.testing.assert_allclose(posterior.covariance(), covariance, rtol=1e-3)
    np.testing.assert_allclose(posterior.predictive(t).mean[:, 0], function(t, *estimate), rtol=1e-4)
    rmse = np.sqrt(np.mean((function(t, *estimate) - y) ** 2))
    assert lb.compare({"it": posterior}, (t, y))["it"]["rmse"] == pytest.approx(rmse)


FORMS = {
    "lists": lambda t, y: (t.tolist(), y.tolist()),
    "integers": lambda t, y: (t.astype(np.int32), y),
    "series": lambda t, y: (pd.Series(t), pd.Series(y)),
    "columns": lambda t, y: (t[:, None], y[:, None]),
    "batches": lambda t, y: [(t[:3], y[:3]), (t[3:], y[3:])],
    "masked": lambda t, y: (np.append(t, 1), np.ma.masked_invalid(np.append(y, np.nan))),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_data_in_any_form(form):
    def slow_decay(t, height, rate):
        return decay(t / 7, height, rate)

    data = (np.arange(40.0), decay_data()[1])
    expected = fit(slow_decay, START, data)
    found = fit(slow_decay, START, form(*data))
    np.testing.assert_allclose(column(found, "upper"), column(expected, "upper"), rtol=1e-8)
    np.testing.assert_allclose(found.predictive([1, 2]).std, expected.predictive([[1.0], [2.0]]).std, rtol=1e-8)


def test_integers_can_index_a_vector_and_outputs_can_have_their_own_noise():
    def two_outputs(x, levels, slope):
        group, t = x
        return torch.stack([levels[group], slope * t], 1)

    group, t = np.arange(30) % 2, np.linspace(1, 2, 30)
    y = np.stack([group, 3 * t], 1) + np.random.default_rng(0).normal(size=(30, 2)) * [0.01, 1]
    posterior = fit(two_outputs, {"levels": [0, 0], "slope": 1}, ((group, t), y), likelihood=lb.Gaussian([1.0, 1.0]))
    noise = np.sqrt((y[::2, 0].var() + y[1::2, 0].var()) * 15 / 28)
    assert posterior.parameters()["levels[1]"]["std"] == pytest.approx(noise / 15**0.5)


def test_exact_data_give_exact_estimates():
    posterior = fit(decay, START, decay_data(noise=0))
    np.testing.assert_allclose(posterior.model.weights, [5, 0.7], rtol=1e-12)
    assert column(posterior, "std").max() < 1e-12


def test_an_update_equals_one_fit_to_all_rows():
    t, y = decay_data()
    parameters = START | {"rate": lb.Parameter(0.3, prior=d.LogNormal(0.0, 0.3))}
    options = {"method": HOLD_BETA, "likelihood": lb.Gaussian(100.0)}
    updated = fit(decay, parameters, (t[::2], y[::2]), **options).update((t[1::2], y[1::2]))
    np.testing.assert_allclose(column(updated, "upper"), column(fit(decay, parameters, (t, y), **options), "upper"))


def test_the_exact_hessian():
    t, y = map(torch.tensor, decay_data(noise=0.3))
    posterior = fit(decay, START, (t, y), lb.Laplace(curvature="exact"))
    hessian = torch.func.hessian(lambda w: (decay(t, *w) - y).square().sum() / 2)(posterior.model.weights)
    np.testing.assert_allclose(posterior.covariance(), (posterior.beta * hessian).inverse(), rtol=1e-8)


def test_derived_quantities():
    posterior = fit(decay, START, decay_data())
    rate = posterior.parameters(0.9)["rate"]
    half_life = posterior.derived(lambda rate: math.log(2) / rate, 0.9)
    assert half_life["std"] == pytest.approx(math.log(2) * rate["std"] / rate["estimate"] ** 2, rel=1e-5)
    assert half_life["lower"] == pytest.approx(math.log(2) / rate["upper"])

    height, rate = posterior.model.weights.tolist()
    gradient = torch.tensor([1 / rate, -height / rate**2], dtype=torch.float64)
    both = posterior.derived(lambda height, rate: [height / rate, torch.log(rate)])
    assert both["[0]"]["std"] == pytest.approx(float(gradient @ posterior.covariance() @ gradient) ** 0.5, rel=1e-5)

    # At a turning point the delta method would give no error at all.
    squared = posterior.derived(lambda **all: (all["height"] - height) ** 2)
    variance = float(posterior.covariance()[0, 0])
    assert squared["upper"] == pytest.approx(stats.f(1, 38).ppf(0.975) * variance, rel=0.15)
    with pytest.raises(ValueError, match="needs 'tau'"):
        posterior.derived(lambda tau: tau)


def test_the_summary_reads_as_a_report():
    text = repr(fit(decay, START, decay_data()))
    assert "the curve decay" in text and "undefined, with a flat prior on height, rate" in text
    assert "38.0 degrees of freedom" in text and "height, rate" in text.split("strongest correlations")[1]


def test_ranking_gives_probabilities_and_refuses_a_flat_prior():
    bounded = {"height": lb.Parameter(3.0, bounds=(0, 10)), "rate": lb.Parameter(0.3, bounds=(0, 2))}
    wider = bounded | {"rate": lb.Parameter(0.3, bounds=(0, 6))}
    ranking = lb.rank_models({"wide": lb.curve(decay, wider), "narrow": lb.curve(decay, bounded)}, decay_data())
    assert [row["probability"] for row in ranking.values()] == pytest.approx([0.75, 0.25])
    flat = lb.curve(decay, bounded | {"rate": lb.Parameter(0.3, bounds=(0, None))})
    with pytest.raises(ValueError, match=r"'open'.*flat prior of 'rate'"):
        lb.rank_models({"open": flat}, decay_data())
    with pytest.warns(lb.FitWarning, match="undefined under the flat prior of 'rate'"):
        assert math.isfinite(lb.fit(flat, decay_data()).log_evidence)
