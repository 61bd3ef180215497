"""Effects and totals, against statsmodels, closed forms and sampling."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, stats

import laplacebnn as lb
from tests.problems import close, small_model, wave

RANDOM = np.random.default_rng(0)
X = pd.DataFrame({"dose": RANDOM.normal(size=60), "age": RANDOM.uniform(20, 70, 60)})
NEW = pd.DataFrame({"dose": RANDOM.normal(1, 1, 25), "age": RANDOM.uniform(20, 70, 25)})
DESIGN, NEW_DESIGN = (sm.add_constant(own.to_numpy()) for own in (X, NEW))
LINEAR = DESIGN @ [-1, 0.8, 0.03]
Y = LINEAR + 0.5 * RANDOM.normal(size=60)
TARGETS = {
    "logistic": (lb.Bernoulli(), sm.Logit, (LINEAR + RANDOM.logistic(size=60) > 0).astype(float)),
    "Poisson": (lb.Poisson(), sm.Poisson, RANDOM.poisson(np.exp(LINEAR))),
}


def linear(x, a, b, c):
    return a + b * x[:, 0] + c * x[:, 1]


def plane(likelihood=None):
    return lb.curve(linear, {"a": 0.0, "b": 0.0, "c": 0.0}, likelihood)


def numbers(row):
    return list(row.values())


@pytest.fixture(scope="module")
def line():
    return lb.fit(plane(), (X, Y))


def test_a_linear_slope_and_change_are_the_coefficient(line):
    peer = sm.OLS(Y, DESIGN).fit()
    expected = np.array([peer.params[1], peer.bse[1], *peer.conf_int(0.1)[1]])
    close(numbers(lb.effect(line, X, "dose", level=0.9)), expected, 1e-6)
    close(numbers(lb.effect(line, NEW.to_numpy(), -2, between=(1, 4), level=0.9)), 3 * expected, 1e-6)


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("as_network", [False, True])
def test_slopes_equal_the_marginal_effects(name, as_network):
    likelihood, peer, y = TARGETS[name]
    model = lb.Model(lb.mlp(2, (), 1, seed=0), likelihood, lb.Prior(1e-10)) if as_network else plane(likelihood)
    post = lb.fit(model, (X, y), lb.Laplace(tune=None))
    expected = peer(y, DESIGN).fit(disp=0).get_margeff()
    for index, column in enumerate(X):
        close(
            numbers(lb.effect(post, X, column)),
            [expected.margeff[index], expected.margeff_se[index], *expected.conf_int()[index]],
            2e-4,
        )


def test_the_slopes_of_several_classes_equal_the_marginal_effects():
    y = np.digitize(Y, [0, 1])
    model = lb.Model(lb.mlp(2, (), 3, seed=0), lb.Categorical(), lb.Prior(1e-7))
    found = lb.effect(lb.fit(model, (X, y), lb.Laplace(tune=None)), X, "dose").to_frame()
    expected = sm.MNLogit(y, DESIGN).fit(disp=0).get_margeff()
    close(found[["estimate", "std"]].to_numpy().T, np.stack([expected.margeff[0], expected.margeff_se[0]]), 1e-3)


@settings(max_examples=10, deadline=None)
@given(st.lists(st.floats(-3, 3), min_size=25, max_size=25).filter(lambda weights: np.linalg.norm(weights) > 0.1))
def test_a_total_equals_the_closed_form(line, weights):
    peer = sm.OLS(Y, DESIGN).fit()
    gradient = weights @ NEW_DESIGN
    expected = stats.t(
        57,
        gradient @ peer.params,
        np.sqrt(gradient @ peer.cov_params() @ gradient + peer.scale * np.dot(weights, weights)),
    )
    close(numbers(lb.total(line, NEW, weights)), [expected.mean(), expected.args[2], *expected.interval(0.95)], 1e-5)


@pytest.mark.parametrize("structure", ["full", "kron", "diag", lb.LowRank(17), "matrix_free"])
def test_a_networks_total_has_the_joint_covariance_and_the_batches_do_not_matter(structure, monkeypatch):
    x, y = wave()
    post = lb.fit(small_model(hidden=4), (x, y), lb.Laplace(structure=structure, calibrate=structure == "full"))
    new = 2 * x[:30]
    predictive = post.predictive(new)
    expected = [predictive.mean.sum(), (post.output_covariance(new).sum() + predictive.aleatoric_variance.sum()).sqrt()]
    monkeypatch.setitem(lb.core.memory.BATCH_NUMEL, "cpu", 200)
    close(numbers(lb.total(post, new))[:2], expected, 1e-6)


def test_counts_take_their_exposure():
    likelihood, _, y = TARGETS["Poisson"]
    post = lb.fit(plane(likelihood), (X, y))
    exposure = np.arange(1.0, 26)
    weights = post.sample(40_000, seed=0).numpy()
    draws = RANDOM.poisson(np.exp(weights @ NEW_DESIGN.T) * exposure).sum(1)
    found = lb.total(post, NEW, exposure=exposure)
    close(found["estimate"], draws.mean(), 3e-3)
    close(found["std"], draws.std(), 0.03)


def test_a_log_normal_total_allows_for_the_unknown_noise():
    y = np.exp(1.5 * RANDOM.normal(size=60))
    level = lb.curve(lambda x, a: a + 0 * x, {"a": 0.0}, lb.LogNormal())
    post = lb.fit(level, (np.zeros(60), y))
    variance = np.log(y).var(ddof=1)
    found = lb.total(post, np.zeros(20_000))
    close(found["std"] / found["estimate"], np.sqrt(variance / 60 + variance**2 / 118), 0.12)


@pytest.mark.parametrize("method", [lb.VI(), lb.HMC(), lb.SVGD()], ids=["VI", "HMC", "SVGD"])
@pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")
@pytest.mark.slow
def test_every_method_answers(line, method):
    post = lb.fit(plane(), (X, Y), method)
    for found, expected in [
        (lb.effect(post, X, "dose"), post.parameters()["b"]),
        (lb.total(post, NEW), lb.total(line, NEW)),
    ]:
        assert abs(np.subtract(numbers(found), numbers(expected))).max() < 0.3 * expected["std"]


def test_the_sums_of_draws_are_those_of_each_draw():
    x, y = wave(30)
    with pytest.warns(lb.ConvergenceWarning):
        post = lb.fit(
            lb.Model(lb.mlp(2, 2, 1, seed=0), lb.Gaussian(50.0), lb.Prior(1.0)), (x, y), lb.SVGD(particles=8, steps=3)
        )
    networks = [post.model.replace(weights=own).to_module() for own in post.every_draw().weights]
    with torch.no_grad():
        totals = torch.stack([network(x).sum() for network in networks])
        changes = torch.stack(
            [
                (network(x.index_fill(1, torch.tensor(0), 1)) - network(x.index_fill(1, torch.tensor(0), 0))).mean()
                for network in networks
            ]
        )
    close(numbers(lb.total(post, x))[:2], [totals.mean(), (totals.var(correction=0) + 30 / 50).sqrt()])
    close(
        numbers(lb.effect(post, x, 0, between=(0, 1))),
        [changes.mean(), changes.std(correction=0), changes.min(), changes.max()],
        1e-6,
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")
def test_a_networks_effect_agrees_with_hmcs():
    x, y = wave(60)
    model = lb.Model(lb.mlp(2, 4, 1, seed=0), lb.Gaussian(100.0), lb.Prior(1.0))
    found, expected = (lb.effect(lb.fit(model, (x, y), own), x, 0) for own in (lb.Laplace(tune=None), lb.HMC()))
    assert abs(found["estimate"] - expected["estimate"]) < expected["std"]
    assert 0.75 < found["std"] / expected["std"] < 1.33


def test_a_slope_is_the_same_in_float32_and_at_the_edge_of_a_formulas_domain():
    x = np.append(0, np.geomspace(1e-6, 4, 40))
    y = 3 * x**1.5 + 0.01 * RANDOM.normal(size=41)
    post = lb.fit(lb.curve(lambda x, a: a * x**1.5, {"a": 1.0}), (x, y))
    close(lb.effect(post, x, 0)["estimate"], 1.5 * post.parameters()["a"]["estimate"] * np.sqrt(x).mean(), 1e-3)
    years = torch.linspace(2000, 2020, 41)[:, None]
    post = lb.fit(lb.Model(torch.nn.Linear(1, 1)), (years, 0.5 * years - 1000 + torch.tensor(y - 3 * x**1.5)[:, None]))
    close(lb.effect(post, years, 0)["estimate"], 0.5, 5e-3)


# Dependent rows


@pytest.mark.parametrize("correlation", [lb.AR(2), lb.Matern(0.5), lb.Matern(1.5)], ids=repr)
def test_a_total_of_correlated_noise_is_that_of_the_conditioned_gaussian(correlation):
    t = np.arange(340.0)
    y = 0.01 * t + np.convolve(RANDOM.normal(size=380), 0.8 ** np.arange(41), "valid")
    is_new = (t >= 310) | (t % 50 == 7)
    model = lb.curve(lambda t, a, b: a + b * t, {"a": 0.0, "b": 0.0}, lb.Gaussian(correlation=correlation))
    post = lb.fit(model, (t[~is_new], lb.Targets(y[~is_new], position=t[~is_new])))
    node = post._conditioned.nodes[0]
    noise = linalg.toeplitz(np.append(1, correlation.kernel(node.correlation, 340)(t[1:]))) / node.betas
    design = sm.add_constant(t)
    gain = np.linalg.solve(noise[~is_new][:, ~is_new], noise[~is_new][:, is_new]).T
    left = design[is_new] - gain @ design[~is_new]
    of_weights = np.linalg.inv(design[~is_new].T @ np.linalg.solve(noise[~is_new][:, ~is_new], design[~is_new]))
    covariance = noise[is_new][:, is_new] - gain @ noise[~is_new][:, is_new] + left @ of_weights @ left.T
    weights = RANDOM.uniform(0.5, 2, is_new.sum())
    found = lb.total(post, t[is_new], weights, position=t[is_new])
    close(found["estimate"], weights @ post.predictive(t[is_new], position=t[is_new]).mean.numpy()[:, 0])
    assert 1 <= found["std"] / np.sqrt(weights @ covariance @ weights) < 1.02  # the rest is for h
    with pytest.raises(ValueError, match="Pass position="):
        lb.total(post, t)


def test_groups_share_their_effect_in_a_total_and_an_effect_is_the_populations():
    group = np.repeat(np.arange(12), 5)
    t = np.tile(np.arange(5.0), 12)
    y = (2 + RANDOM.normal(size=12))[group] * t + 0.3 * RANDOM.normal(size=60)
    post = lb.fit(
        lb.curve(lambda t, b: b * t, {"b": lb.Parameter(1.0, by_group="pooled")}), (t, lb.Targets(y, group=group))
    )
    slope = post.parameters()["b"]
    close(numbers(lb.effect(post, t, 0)), numbers(slope), 1e-3)
    close(numbers(lb.effect(post, t, 0, group=3)), numbers(post.by_group("b")[3]), 1e-5)
    spread, noise = (post.hyperparameters()[name]["estimate"] for name in ("sd(b)", "noise"))
    for labels, groups in ((100 + group, 12), (None, 1)):
        variance = 120**2 * (slope["std"] ** 2 + spread**2 / groups) + 60 * noise**2
        close(lb.total(post, t, group=labels)["std"], np.sqrt(variance), 1e-3)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda post: lb.effect(post, X, "Dosis"), "no column 'Dosis'. Choose one of 'dose', 'age'"),
        (lambda post: lb.effect(post, X, 2), "no column 2"),
        (lambda post: lb.effect(post, X[["age", "dose"]], "age"), "same columns in the same order"),
        (lambda post: lb.effect(post, X, "age", between=(1, "old")), "'old' is not a finite one"),
        (lambda post: lb.effect(post, X, "age", between=1), "must be a pair"),
        (lambda post: lb.effect(post, X.mask(X > 69), "dose"), "NaN"),
        (lambda post: lb.total(post, X, np.ones(3)), "X has 60 rows"),
        (lambda post: lb.total(post, X, X["age"][::-1]), "different indexes"),
        (lambda post: lb.total(post, X, group=np.arange(60)), "was given no group"),
        (lambda post: lb.total(post, X, exposure=2.0), "has no rate to multiply"),
    ],
)
def test_bad_input_is_refused_by_its_cause(line, ask, message):
    with pytest.raises(ValueError, match=message):
        ask(line)


def test_whole_numbers_have_a_slope_unless_the_function_indexes_by_them():
    table = pd.DataFrame({"visit": np.arange(60) // 3, "arm": np.arange(60) % 3})
    model = lb.curve(lambda x, level, rise: level[x["arm"]] + rise * x["visit"], {"level": np.zeros(3), "rise": 0.0})
    post = lb.fit(model, (table, Y))
    close(numbers(lb.effect(post, table, "visit")), numbers(post.parameters()["rise"]), 1e-5)
    close(
        numbers(lb.effect(post, table, "arm", between=(0, 2))),
        numbers(post.derived(lambda level: level[2] - level[0])),
        1e-5,
    )
    with pytest.raises(ValueError, match="'arm' is a category"):
        lb.effect(post, table, "arm")
