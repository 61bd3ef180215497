"""A fit that was told of no dependence warns of it, and of nothing else. pytest turns each warning into an error."""

import itertools
import re

import numpy as np
import pytest
import torch
from scipy import signal
from torch.utils.data import DataLoader, TensorDataset

import laplacebnn as lb
from laplacebnn.diagnostics import serial

CORRELATED = "The residuals are correlated"


def line(likelihood=None):
    return lb.curve(lambda t, a, b: a + b * t, {"a": 0.0, "b": 0.0}, likelihood)


def autoregressive(rng, n, correlation):
    noise = signal.lfilter([1], [1, -correlation], rng.normal(size=n + 100))[100:]
    return noise * (1 - correlation**2) ** 0.5


def series(n=200, correlation=0.8):
    t = np.linspace(0, 1, n)
    return t, t + autoregressive(np.random.default_rng(0), n, correlation)


def message_of(model, data, method=None):
    with pytest.warns(lb.FitWarning) as caught:
        lb.fit(model, data, method)
    (message,) = [str(item.message) for item in caught if CORRELATED in str(item.message)]
    return message


def least_squares(x, y):
    x = x.reshape(len(y), -1)
    design = np.column_stack([x, np.ones(len(y))])
    fitted = design @ np.linalg.lstsq(design, y, rcond=None)[0]
    return serial.Rows(x, y, fitted, (y - fitted) / ((y - fitted).std() or 1))


def test_the_message_has_the_correlation_the_factor_and_the_calls():
    t, y = series(1000)
    message = message_of(line(), (t, y))
    correlation, factor = map(float, re.search(r"by (\S+) from.*about (\S+) times", message).groups())
    covariance = 0.8 ** abs(np.arange(1000)[:, None] - np.arange(1000))
    centred = t - t.mean()
    assert correlation == pytest.approx(0.8, abs=0.04)
    assert factor == pytest.approx((centred @ covariance @ centred / (centred @ centred)) ** 0.5, rel=0.12)
    assert all(words in message for words in ("position=t", "lb.AR(1)", "group=labels", "missing a pattern"))


def test_shuffled_rows_are_put_in_the_order_of_their_input():
    t, y = series()
    order = np.random.default_rng(0).permutation(len(t))
    assert "along the input" in message_of(line(), (t[order], y[order]))


@pytest.mark.parametrize("inputs", [1, 3])
def test_groups_show_in_row_order_and_not_once_shuffled(inputs):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, inputs))
    y = x[:, 0] + 2 * rng.normal(size=20).repeat(10) + rng.normal(size=200)
    model = lb.Model(lb.mlp(inputs, (), 1, seed=0))
    assert "in row order" in message_of(model, (x, y))
    order = rng.permutation(200)
    assert lb.fit(model, (x[order], y[order])).converged


def test_a_trend_through_seasons_warns():
    years = np.arange(240) / 12
    y = 315 + 1.3 * years + 3 * np.sin(2 * np.pi * years) + 0.3 * np.random.default_rng(0).normal(size=240)
    assert message_of(line(), (years, y))
    assert message_of(lb.Model(lb.mlp(2, (), 1, seed=0)), (np.column_stack([years, years**2]), y))


def test_counts_are_told_only_of_groups():
    t, y = series()
    message = message_of(line(lb.NegativeBinomial()), (t, np.random.default_rng(0).poisson(np.exp(2 + y))))
    assert "group=labels" in message
    assert "position" not in message


def test_equal_targets_at_other_inputs_are_no_copies():
    t, y = series(correlation=0.97)
    assert message_of(line(), (t, y.round()))


def test_one_output_of_several_is_enough():
    t, y = series()
    both = np.column_stack([np.random.default_rng(1).normal(size=len(t)), y])
    assert message_of(lb.Model(lb.mlp(1, (), 2, seed=0)), (t[:, None], both))


def test_missing_rows_and_units_of_sigma_change_nothing():
    t, y = series()
    kept = np.arange(len(t)) % 7 > 0
    expected = message_of(line(), (t[kept], y[kept]))
    assert message_of(line(), (t, lb.Targets(np.where(kept, y, np.nan), weight=kept * 1.0))) == expected
    assert message_of(line(), (t[kept], lb.Targets(y[kept], sigma=0.1))) == expected


def test_a_loader_gives_the_warning_of_its_tensors():
    t, y = map(torch.tensor, series())
    state = torch.get_rng_state()
    assert message_of(line(), DataLoader(TensorDataset(t, y), batch_size=16)) == message_of(line(), (t, y))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("optimizer", ["auto", None])
def test_a_last_layer_warns(optimizer):
    t, y = series()
    model = lb.Model(lb.mlp(1, 4, 1, seed=0)).restrict("last_layer")
    assert message_of(model, (t[:, None], y), lb.Laplace(optimizer=optimizer))


def test_a_network_warns_of_what_it_cannot_follow():
    t, y = series(500, 0.7)
    assert message_of(lb.Model(lb.mlp(1, 3, 1, seed=0)), (1900 + 100 * t[:, None], 50 * y))


def test_a_sampler_warns_once_too():
    assert message_of(line(), series(), lb.VI(steps=5))


def test_a_ranking_warns_only_of_its_best_model():
    t = np.linspace(-1, 1, 100)
    y = t**2 + 0.1 * np.random.default_rng(0).normal(size=100)
    normal = lb.Parameter(0.0, prior=torch.distributions.Normal(0.0, 3.0))
    straight = lb.curve(lambda t, a, b: a + b * t, {"a": normal, "b": normal})
    bent = lb.curve(lambda t, a, b: a + b * t**2, {"a": normal, "b": normal})
    assert lb.rank_models({"straight": straight, "bent": bent}, (t, y)).best == "bent"
    with pytest.warns(lb.FitWarning, match=f"{CORRELATED}.*'bent'"):
        lb.rank_models({"straight": straight, "bent": bent}, (t, y + 0.3 * np.sin(20 * t)))


def test_an_estimator_gives_no_advice_that_it_cannot_take():
    t, y = series(100, 0.9)
    assert lb.BayesianMLPRegressor((), random_state=0).fit(t[:, None], y).predict(t[:, None]).shape == (100,)


def test_limits_and_rare_counts_are_no_pattern():
    rng = np.random.default_rng(0)
    t = np.linspace(0, 1, 300)
    y = 10 * t + rng.normal(size=300)
    limit = 7 + 0.01 * t
    assert lb.fit(line(), (t, lb.Targets(np.maximum(y, limit), left_censored=y < limit))).converged
    assert lb.fit(line(lb.Poisson()), (t, rng.poisson(np.exp(8 * t - 6)))).converged


def test_data_without_noise_is_no_pattern():
    t = np.linspace(0, 1, 100)
    assert lb.fit(line(), (t, t + 1e-7 * np.sin(9 * t))).converged
    assert lb.fit(lb.Model(lb.mlp(1, (), 1, seed=0)), (t[:, None], t + 1e-3 * np.sin(9 * t))).converged


def test_residuals_far_inside_a_stated_noise_are_no_pattern():
    t, y = series()
    assert lb.fit(line(lb.Gaussian(0.01)), (t, y), lb.Laplace(tune=None)).converged


def healthy(kind, n, rng):
    x = np.linspace(0, 1, n)
    noise = rng.standard_cauchy(n) if kind == "heavy tails" else rng.normal(size=n)
    if kind == "two outliers":
        noise[-2:] += 10 ** rng.uniform(0.5, 4)
    if kind == "ties":
        x = (5 * x).round()
    if kind in ("sorted", "sorted in blocks", "sorted levels"):
        x = rng.normal(size=n)
    y = rng.choice([0, 1, 10]) * x + noise
    if kind == "sorted levels":
        y = (x + noise).round().clip(0, 1)
    order = {
        "sorted levels": y.argsort(),
        "sorted": y.argsort(),
        "sorted in blocks": np.lexsort((y, np.arange(n) // 10)),
        "ties": np.lexsort((y, x)),
        "copies": np.arange(n).repeat(4),
    }.get(kind, slice(None))
    return least_squares(x[order], y[order])


@pytest.mark.parametrize(
    "kind", ["plain", "heavy tails", "two outliers", "ties", "sorted", "sorted in blocks", "sorted levels", "copies"]
)
def test_false_alarms_are_rare(kind):
    rng = np.random.default_rng(0)
    assert sum(bool(serial.find_correlation(healthy(kind, n, rng))) for n in [10, 30, 100, 300] * 100) <= 1


@pytest.mark.parametrize(("n", "correlation", "least", "most"), [(100, 0.7, 95, 100), (2000, 0.25, 0, 0)])
def test_a_correlation_must_be_large_as_well_as_certain(n, correlation, least, most):
    rng = np.random.default_rng(0)
    fits = (least_squares(np.arange(float(n)), autoregressive(rng, n, correlation)) for _ in range(100))
    assert least <= sum(bool(serial.find_correlation(rows)) for rows in fits) <= most


def test_a_ripple_that_cancels_in_a_table_is_left_alone():
    rng = np.random.default_rng(0)
    y = np.sin(np.arange(300) * 2 * np.pi / 14) + 0.1 * rng.normal(size=300)
    assert serial.find_correlation(least_squares(rng.normal(size=(300, 3)), y)) is None


def test_ties_count_as_the_average_over_their_orders():
    rng = np.random.default_rng(0)
    values = rng.normal(size=10) + 1
    runs = map(itertools.permutations, np.split(values, [3, 4, 6]))
    shuffled = np.array([np.concatenate(order) for order in itertools.product(*runs)])
    expected = (shuffled[:, 1:] * shuffled[:, :-1]).sum(1).mean()
    products, _ = serial._neighbour_products(values, np.ones(9, bool), np.array([0, 3, 4, 6]))
    assert products.sum() == pytest.approx(expected)
