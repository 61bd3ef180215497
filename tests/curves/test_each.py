"""`fit_each`, against one `fit` for each curve, which the other files check against independent answers."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special
from torch import distributions as d

import laplacebnn as lb
from benchmarks import nist
from tests.curves.problems import column, decay, line, numpy_decay

START = {"height": 3.0, "rate": 0.3}
T = np.linspace(0, 5, 30)
pytestmark = pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")


def decays(count=3, seed=0):
    """Return the true curves and their measurements. Each has a noise of its own."""
    random = np.random.default_rng(seed)
    clean = numpy_decay(T, *random.uniform([3, 0.4], [7, 1], (count, 2)).T[..., None])
    return clean, clean + random.uniform(0.05, 0.3, (count, 1)) * random.normal(size=clean.shape)


CLEAN, Y = decays()
RANDOM = np.random.default_rng(1)
COUNTS = RANDOM.negative_binomial(5, 5 / (5 + 10 * CLEAN)).astype(float)
SIGMA = RANDOM.uniform(0.05, 0.1, Y.shape)
GAPS = np.where(RANDOM.random(Y.shape) < 0.2, np.nan, Y)


def convolved(t, height, rate):
    return decay(t, height, rate).cumsum(0) / torch.arange(1, len(t) + 1)


def by_loop(t, height, rate):
    return decay(t, height, rate if rate > 0 else -rate)


def polynomial(t, coefficients):
    return coefficients[0] + coefficients[1] * t + coefficients[2] * t**2


LINE = {"intercept": 1.0, "slope": -0.1}
BOUNDED = {"height": lb.Parameter(3.0, bounds=(0, 20)), "rate": lb.Parameter(0.3, bounds=(0, 0.7))}
PRIORS = {"height": lb.Parameter(3.0, prior=d.Normal(4.0, 0.2)), "rate": lb.Parameter(0.3, prior=d.LogNormal(0.0, 0.3))}
#: A model, the values, the options of their `Targets`, and a method.
CASES = {
    "plain": (lb.curve(decay, START), Y, {}),
    "numpy": (lb.curve(numpy_decay, START, numpy=True), Y, {}),
    "bounds": (lb.curve(decay, BOUNDED), Y, {}),
    "priors": (lb.curve(decay, PRIORS), Y, {}),
    "fixed": (lb.curve(decay, {"height": lb.Parameter(5.0, fixed=True), "rate": 0.3}), Y, {}),
    "stated noise": (lb.curve(decay, START, lb.Gaussian(25.0)), Y, {}, lb.Laplace(tune=None)),
    "sigma and scatter": (lb.curve(decay, START), Y, {"sigma": SIGMA}),
    "weights": (lb.curve(decay, START), Y, {"weight": 1 + (SIGMA > 0.08)}),
    "limits": (lb.curve(decay, START), Y.clip(0.5), {"left_censored": Y < 0.5}),
    "gaps": (lb.curve(decay, START), GAPS, {}),
    "points interact": (lb.curve(convolved, START), Y, {}),
    "a branch": (lb.curve(by_loop, START), Y, {}),
    "a vector": (lb.curve(polynomial, {"coefficients": [1.0, 1.0, 1.0]}), Y, {}),
    "Poisson": (lb.curve(line, LINE, lb.Poisson()), COUNTS, {}),
    "negative binomial": (lb.curve(line, LINE, lb.NegativeBinomial()), COUNTS, {}),
    "binomial": (
        lb.curve(line, LINE, lb.Binomial()),
        RANDOM.binomial(9, special.expit(CLEAN - 2)),
        {"trials": 9 + 0 * Y},
    ),
    "gamma": (lb.curve(line, LINE, lb.Gamma()), RANDOM.gamma(5, CLEAN / 5), {}),
    "log-normal": (lb.curve(line, LINE, lb.LogNormal()), RANDOM.gamma(5, CLEAN / 5), {}),
    "Student": (lb.curve(decay, START, lb.StudentT()), CLEAN + 0.1 * RANDOM.standard_t(3, Y.shape), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_curve_gets_what_its_own_fit_gives(case):
    model, values, options, *method = CASES[case]
    fits = lb.fit_each(model, (T, lb.Targets(values, **options) if options else values), *method)
    assert fits.converged.all()
    for index, own in enumerate(values[:2]):
        seen = ~np.isnan(own)
        y = lb.Targets(own[seen], **{name: option[index][seen] for name, option in options.items()})
        post = lb.fit(model, (T[seen], y), *method)
        estimate, std = (np.hstack([own[index] for own in table.values()]) for table in (fits.estimate, fits.std))
        np.testing.assert_allclose(std, column(post, "std"), rtol=2e-3)
        assert (abs(estimate - column(post, "estimate")) <= 2e-3 * std).all()
        for name, row in post.hyperparameters().items():
            assert fits.hyperparameters[name][index] == pytest.approx(row["estimate"], rel=2e-3)
        assert fits.log_evidence[index] == pytest.approx(post.log_evidence, abs=2e-3)


def test_the_estimates_and_errors_are_curve_fits():
    fits = lb.fit_each(lb.curve(decay, START), (T, Y))
    for index, y in enumerate(Y):
        estimate, covariance = optimize.curve_fit(numpy_decay, T, y, [3, 0.3], xtol=1e-14, ftol=1e-14)
        np.testing.assert_allclose([own[index] for own in fits.estimate.values()], estimate, rtol=1e-6)
        np.testing.assert_allclose([own[index] ** 2 for own in fits.std.values()], covariance.diagonal(), rtol=1e-5)
    assert list(fits.verdict) == ["ok"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("numpy", [False, True])
def test_nists_certified_values_from_both_starts_at_once(data_folder, numpy):
    for name, problem in nist.problems().items():
        starts = problem["starts"]
        model = lb.curve(nist.as_function(problem, np if numpy else torch), starts[1], numpy=numpy)
        start = {key: [own[key] for own in starts] for key in starts[0]}
        fits = lb.fit_each(model, (np.array(problem["x"]), np.array([problem["y"]] * 2)), start=start)
        for index in range(2):
            found = [{key: own[index] for key, own in table.items()} for table in (fits.estimate, fits.std)]
            estimates, *spreads = nist.all_digits(problem, *found, fits.hyperparameters["noise"][index])
            assert estimates >= 6 - numpy, name
            assert min(spreads) >= (2 if name == "Lanczos1" else 4 - numpy), name


@settings(max_examples=5)
@given(st.permutations(range(7)), st.integers(1, 7))
def test_neither_the_order_nor_the_batch_size_matters(order, batch_size):
    values = decays(7)[1]
    values[2, 5:] = np.nan
    values[4] = 0
    model = lb.curve(decay, START)
    expected = lb.fit_each(model, (T, values)).to_frame().iloc[order].reset_index(drop=True)
    found = lb.fit_each(model, (T, values[order]), batch_size=batch_size).to_frame().reset_index(drop=True)
    pd.testing.assert_series_equal(found.verdict, expected.verdict)
    pd.testing.assert_frame_equal(found[found.converged], expected[expected.converged], rtol=1e-7)


def test_a_curve_that_fails_is_marked_and_spoils_no_other():
    values = decays(7)[1]
    values[0] = np.nan
    values[1, 2:] = np.nan
    values[2, 3] = np.inf
    values[3] = 0
    values[4] += 2 * np.sin(3 * T)
    before = values.copy()
    with pytest.warns(lb.ConvergenceWarning, match="Of 7 curves: 2 ok"):
        fits = lb.fit_each(lb.curve(decay, START), (T, values))
    assert list(fits.verdict) == ["too few points"] * 2 + ["invalid data", "constant", "poor fit", "ok", "ok"]
    assert list(fits.converged) == [False] * 4 + [True] * 3
    assert np.isnan(fits.estimate["rate"][:4]).all()
    np.testing.assert_allclose(fits.std["rate"][5:], lb.fit_each(fits.model, (T, values[5:])).std["rate"], rtol=1e-9)
    np.testing.assert_array_equal(values, before)


def test_parameters_that_the_data_cannot_separate_are_marked():
    model = lb.curve(lambda t, height, gain, rate: gain * decay(t, height, rate), START | {"gain": 1.0})
    assert list(lb.fit_each(model, (T, Y)).verdict) == ["undetermined"] * 3


def test_an_impossible_count_or_no_counts_mark_only_their_curve():
    counts = COUNTS.copy()
    counts[0, 4] = -1
    counts[1] = 0
    fits = lb.fit_each(lb.curve(line, LINE, lb.Poisson()), (T, counts))
    assert list(fits.verdict[:2]) == ["invalid data", "undetermined"] and fits.converged[2]


def peak(x, height, centre, width):
    return height * torch.exp(-0.5 * ((x - centre) / width) ** 2)


def test_a_peak_far_from_the_start_is_found_from_other_starts():
    x = np.linspace(0, 100, 200)
    centres = np.array([12.0, 50.0, 88.0])
    values = 3 * np.exp(-0.5 * (x - centres[:, None]) ** 2 / 4) + 0.1 * np.random.default_rng(0).normal(size=(3, 200))
    model = lb.curve(peak, {"height": 1.0, "centre": 50.0, "width": 2.0})
    np.testing.assert_allclose(lb.fit_each(model, (x, values)).estimate["centre"], centres, atol=0.2)
    assert lb.fit(model, (x, values[0])).parameters()["centre"]["estimate"] == pytest.approx(12, abs=0.2)
    stuck = optimize.least_squares(lambda w: peak(torch.tensor(x), *w).numpy() - values[0], [1, 50, 2])
    assert abs(stuck.x[1] - 12) > 10


def test_each_curve_may_have_its_own_inputs():
    times = T * np.array([[1.0], [2.0], [0.5]])
    plain, own = (lb.fit_each(lb.curve(decay, START), (t, Y)) for t in (T, times))
    np.testing.assert_allclose(own.estimate["rate"] * [1, 2, 0.5], plain.estimate["rate"], rtol=1e-7)
    np.testing.assert_allclose(own[1].model.weights, [own.estimate["height"][1], own.estimate["rate"][1]], rtol=1e-7)


@pytest.mark.parametrize("container", [torch.tensor, np.ndarray.tolist, pd.DataFrame, np.ma.masked_invalid])
def test_any_container_gives_the_same(container):
    model = lb.curve(decay, START)
    found, expected = (lb.fit_each(model, (T, values)).std["rate"] for values in (container(GAPS), GAPS))
    np.testing.assert_allclose(found, expected, rtol=1e-9)


def test_fits_are_saved_and_pickled_with_their_labels_and_without_their_points(tmp_path):
    fits = lb.fit_each(lb.curve(decay, BOUNDED), (T, pd.DataFrame(Y, index=["A1", "A2", "=B1"])))
    lb.save(fits, tmp_path / "fits.pt")
    for loaded in (lb.load(tmp_path / "fits.pt", function=decay), pickle.loads(pickle.dumps(fits))):
        pd.testing.assert_frame_equal(loaded.to_frame(), fits.to_frame())
        with pytest.raises(ValueError, match="not at hand"):
            loaded[0]


def test_a_posterior_is_refused_once_its_points_have_changed():
    values = Y.copy()
    fits = lb.fit_each(lb.curve(decay, START), (T, values))
    values[1, 3] += 1
    with pytest.raises(ValueError, match="has been changed"):
        fits[1]


@pytest.mark.parametrize(
    ("message", "arguments", "options"),
    [
        ("from lb.curve", (lb.Model(lb.mlp(1, 2, 1, seed=0)), (T, Y)), {}),
        (r"\[curves, points\]", (CASES["plain"][0], (T, Y[0])), {}),
        ("30 curves of 3 points", (CASES["plain"][0], (T, Y.T)), {}),
        ("another method", (CASES["plain"][0], (T, Y), lb.HMC()), {}),
        ("start names 'speed'", (CASES["plain"][0], (T, Y)), {"start": {"speed": [1, 2, 3]}}),
        ("one for each curve", (CASES["plain"][0], (T, Y)), {"start": {"rate": [1, 2]}}),
    ],
)
def test_bad_input_is_named(message, arguments, options):
    with pytest.raises((TypeError, ValueError), match=message):
        lb.fit_each(*arguments, **options)
