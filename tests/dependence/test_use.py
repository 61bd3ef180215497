"""Dependent rows as users hold them: R's answers, other formulas and containers, files, and bad input."""

import json
import math
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file
from scipy import stats
from torch.utils.data import DataLoader

import laplacebnn as lb


def pooled(start=0.0, **options):
    return lb.Parameter(start, by_group="pooled", **options)


def separate(start=0.0, **options):
    return lb.Parameter(start, by_group="separate", **options)


def line(x, a, b):
    return a + b * x


def concentration(x, ke, ka, cl):
    decays = (-ke.exp() * x["x"]).exp() - (-ka.exp() * x["x"]).exp()
    return x["dose"] * (ke + ka - cl).exp() * decays / (ka.exp() - ke.exp())


def ar(order):
    return lb.Gaussian(correlation=lb.AR(order))


R_MODELS = {
    "sleepstudy": lb.curve(line, {"a": pooled(), "b": pooled()}),
    "cbpp": lb.curve(line, {"a": pooled(), "b": 0.0}, lb.Binomial()),
    "theophylline": lb.curve(concentration, {"ke": -2.0, "ka": pooled(), "cl": pooled(-3.0)}, correlated=False),
    "lake_huron": lb.curve(line, {"a": 0.0, "b": 0.0}, ar(2)),
}


@pytest.mark.parametrize("name", R_MODELS)
def test_agreement_with_r(name, data_folder):
    expected = json.loads((data_folder / "r_models.json").read_text())[name]
    frame = pd.DataFrame(expected["data"])
    y = lb.Targets(frame["y"], **{key: frame[key] for key in ("trials", "group", "position") if key in frame})
    post = lb.fit(R_MODELS[name], (frame[["x", "dose"]] if "dose" in frame else frame["x"], y))
    is_linear = name in ("sleepstudy", "lake_huron")
    assert post.converged
    for key, row in post.parameters().items():
        error = expected["std"][key]
        assert row["estimate"] == pytest.approx(expected["estimate"][key], abs=(1e-4 if is_linear else 0.05) * error)
        assert 0.98 < row["std"] / error < 1.05
    found = {key: row["estimate"] for key, row in post.hyperparameters().items()}
    assert found == pytest.approx(expected["hyperparameters"], rel=2e-4 if is_linear else 0.07)


RANDOM = np.random.default_rng(0)
GROUP = np.repeat(np.arange(8), 6)
T = np.tile(np.arange(6.0), 8)
Y = RANDOM.normal(0, 2, 8)[GROUP] + 0.5 * T + RANDOM.normal(0, 0.5, 48)
INTERCEPTS = lb.curve(line, {"a": pooled(), "b": 0.0})


@pytest.fixture(scope="module")
def plain():
    return lb.fit(INTERCEPTS, (T, lb.Targets(Y, group=GROUP)))


def assert_same(post, expected, label=3):
    assert post.hyperparameters()["noise"] == pytest.approx(expected.hyperparameters()["noise"], rel=1e-4)
    assert post.by_group("a")[label] == pytest.approx(expected.by_group("a")[3], rel=1e-4)


def test_a_balanced_design_has_the_intervals_of_its_mean_squares():
    post = lb.fit(lb.curve(lambda x, a: a + 0 * x, {"a": pooled()}), (T, lb.Targets(Y, group=GROUP)))
    means = Y.reshape(8, 6).mean(1)
    row = post.parameters()["a"]
    assert (row["lower"], row["upper"]) == pytest.approx(
        stats.t.interval(0.95, 7, means.mean(), stats.sem(means)), rel=1e-3
    )
    within = Y.reshape(8, 6).var(1, ddof=1).mean() / 6
    spread = post.hyperparameters()["sd(a)"]
    expected = np.sqrt(7 * means.var(ddof=1) / stats.chi2.ppf([0.975, 0.025], 7) - within)
    assert [spread["lower"], spread["upper"]] == pytest.approx(expected, rel=0.01)


def test_each_quantity_has_its_own_degrees_of_freedom(plain):
    for function, dof in ((lambda b: 2 * b, 39), (lambda a, b: a + 2.5 * b, 7)):
        row = plain.derived(function)
        assert (row["upper"] - row["estimate"]) / row["std"] == pytest.approx(stats.t.ppf(0.975, dof), rel=2e-3)
    assert "sd(a)" in repr(plain)


class Effects(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.effects = torch.nn.Parameter(torch.zeros(8, dtype=torch.float64))

    def forward(self, group):
        return self.mean + self.effects[group]


def test_an_alpha_beside_a_named_parameter_limits_its_degrees_of_freedom():
    post = lb.fit(lb.Model(Effects(), prior=lb.Prior(parameters={"mean": None})), (GROUP, Y - 0.5 * T))
    row = post.parameters()["mean"]
    assert (row["upper"] - row["estimate"]) / row["std"] == pytest.approx(stats.t.ppf(0.975, 7), rel=1e-3)


def stepping(x, a, b):
    """As a solver does, this takes one number for each parameter, and its times in order."""
    return a + np.cumsum(np.diff(x, prepend=0) * float(b))


FORMULAS = {
    "numpy": (lb.curve(line, {"a": pooled(), "b": 0.0}, numpy=True), T),
    "a column": (INTERCEPTS, T[:, None]),
    "a vector": (lb.curve(lambda x, a, b: a + x @ b, {"a": pooled(), "b": [0.0]}), T[:, None]),
    "a branch": (lb.curve(lambda x, a, b: a + b * x if a < 99 else x, {"a": pooled(), "b": 0.0}), T),
    "a mean over the rows": (lb.curve(lambda x, a, b: a.mean() + b * x, {"a": pooled(), "b": 0.0}), T),
    "a solver": (lb.curve(stepping, {"a": pooled(), "b": 0.0}, numpy=True), T),
    "years": (lb.curve(lambda x, a, b: a + b * (x - 2000), {"a": pooled(), "b": 0.0}), T.astype(int) + 2000),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_any_way_to_write_the_formula(name, plain):
    model, x = FORMULAS[name]
    post = lb.fit(model, (x, lb.Targets(Y, group=GROUP)))
    assert_same(post, plain)
    found, expected = (own.predictive(at[:12], group=GROUP[:12] * 9).mean for own, at in ((post, x), (plain, T)))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


def test_an_offset_is_a_pooled_intercept(plain):
    post = lb.fit(lb.curve(line, {"a": 0.0, "b": 0.0}), (T, lb.Targets(Y, group=GROUP)))
    assert post.hyperparameters()["sd(offset)"] == pytest.approx(plain.hyperparameters()["sd(a)"], rel=1e-4)
    total = post.by_group("offset")[3]["estimate"] + post.parameters()["a"]["estimate"]
    assert total == pytest.approx(plain.by_group("a")[3]["estimate"])


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-6, 1e9), (1e5, 1e-8)])
def test_units_and_a_far_origin_change_nothing(x_unit, y_unit):
    y = Y + RANDOM.normal(0, 0.3, 8)[GROUP] * T
    model = lb.curve(line, {"a": pooled(), "b": pooled()})
    near, far = (
        lb.fit(model, (x, lb.Targets(own, group=GROUP))) for x, own in ((T, y), (x_unit * (T + 2000), y_unit * y))
    )
    for table, name in ((type(near).parameters, "b"), (type(near).hyperparameters, "sd(b)")):
        expected = {column: value * y_unit / x_unit for column, value in table(near)[name].items()}
        assert table(far)[name] == pytest.approx(expected, rel=5e-3, abs=0)


LABELS = {
    "floats": (GROUP.astype(float), "3"),
    "a tensor": (torch.tensor(GROUP), 3.0),
    "text with spaces": ([f"{' ' * (row % 2)}s{label}" for row, label in enumerate(GROUP)], "s3"),
    "categories": (pd.Series(GROUP).astype("category").cat.add_categories(99), 3),
    "mixed": ([label if label % 2 else str(label) for label in GROUP.tolist()], np.int8(3)),
    "dates": (pd.Series(pd.to_datetime(GROUP, unit="D")), pd.Timestamp("1970-01-04")),
}


@pytest.mark.parametrize("name", LABELS)
def test_any_way_to_hold_the_labels(name, plain):
    labels, third = LABELS[name]
    post = lb.fit(INTERCEPTS, (T, lb.Targets(Y, group=labels)))
    assert_same(post, plain, third)
    assert len(post.by_group("a")) == 8
    found = post.predictive([1.0], group=[third.upper() if isinstance(third, str) else third])
    torch.testing.assert_close(found.mean, plain.predictive([1.0], group=3).mean)


def test_batches_rows_of_weight_zero_and_loaders(plain):
    by_group = [(T[label == GROUP], lb.Targets(Y[label == GROUP], group=label)) for label in range(8)]
    assert_same(lb.fit(INTERCEPTS, by_group), plain)
    padded = lb.Targets(np.append(Y, np.nan), weight=np.arange(49) < 48, group=np.append(GROUP, 99))
    assert_same(lb.fit(INTERCEPTS, (np.append(T, 0), padded)), plain)
    covariance = 0.1 * 0.5 ** abs(np.arange(48) - np.arange(48)[:, None]) * (GROUP[:, None] == GROUP)
    y = lb.Targets(Y, group=GROUP, covariance=covariance)
    loader = DataLoader([(T[row], pickle.loads(pickle.dumps(y[row]))) for row in range(48)], 5, shuffle=True)
    assert_same(lb.fit(INTERCEPTS, loader), lb.fit(INTERCEPTS, (T, y)))


def test_dates_count_in_days():
    model = lb.curve(line, {"a": 0.0, "b": 0.0}, ar(1))
    days = pd.Series(pd.date_range("2020-02-20", periods=48))
    first, second = (lb.fit(model, (T, lb.Targets(Y, position=own))) for own in (days, np.arange(48)))
    found = first.predictive([0.0], position=[pd.Timestamp("2020-04-08")])
    torch.testing.assert_close(found.mean, second.predictive([0.0], position=[48]).mean)


def test_a_known_covariance_as_all_the_noise_is_generalised_least_squares():
    covariance = 0.25 * np.eye(48) + 4 * (GROUP[:, None] == GROUP)
    post = lb.fit(
        lb.curve(line, {"a": 0.0, "b": 0.0}, lb.Gaussian(math.inf)), (T, lb.Targets(Y, covariance=covariance))
    )
    design = np.c_[np.ones(48), T]
    expected = np.linalg.inv(design.T @ np.linalg.solve(covariance, design))
    assert post.covariance().numpy() == pytest.approx(expected)
    assert post.model.weights.numpy() == pytest.approx(expected @ design.T @ np.linalg.solve(covariance, Y))
    assert float(post.predictive([0.0]).variance) == pytest.approx(expected[0, 0], rel=1e-5)
    with pytest.warns(lb.FitWarning, match="reduced chi-square"):
        lb.fit(post.model, (T, lb.Targets(Y, covariance=covariance / 9)))


def test_log_normal_noise_is_correlated_in_its_logarithm():
    prior = torch.distributions.Normal(0.0, 9.0)
    parameters = {"a": lb.Parameter(0.0, prior), "b": lb.Parameter(0.0, prior)}
    logs, amounts = (
        lb.fit(lb.curve(line, parameters, likelihood), (T, lb.Targets(y, position=np.arange(48))))
        for likelihood, y in ((lb.Gaussian(), Y), (lb.LogNormal(), np.exp(Y)))
    )
    assert amounts.log_evidence == pytest.approx(logs.log_evidence - Y.sum())
    first, second = (own.predictive([1.0], position=[48.5]).quantile(0.9) for own in (logs, amounts))
    torch.testing.assert_close(first.exp(), second, rtol=1e-4, atol=0)


def test_a_spread_of_zero_and_groups_of_one_row():
    y = Y - Y.reshape(8, 6).mean(1)[GROUP]
    post = lb.fit(INTERCEPTS, (T, lb.Targets(y, group=GROUP)))
    independent = lb.fit(lb.curve(line, {"a": 0.0, "b": 0.0}), (T, y))
    spread = post.hyperparameters()["sd(a)"]
    assert post.converged
    assert spread["lower"] <= spread["estimate"] < 1e-3 < 0.1 < spread["upper"] < 1
    assert post.parameters()["a"] == pytest.approx(independent.parameters()["a"], rel=1e-3)

    # Alone in its group, a row shows only the sum of the two variances.
    singles = lb.fit(INTERCEPTS, (T, lb.Targets(y, group=np.arange(48))))
    assert singles.converged
    assert singles.parameters()["b"] == pytest.approx(independent.parameters()["b"], rel=0.02)
    torch.testing.assert_close(singles.predictive([1.0]).std, independent.predictive([1.0]).std, rtol=0.02, atol=0)


def test_a_new_group_of_a_bent_formula_is_a_mixture_over_groups():
    random = np.random.default_rng(0)
    group = np.repeat(np.arange(300), 3)
    y = np.exp(random.normal(0, 0.6, 300))[group] + random.normal(0, 0.02, 900)
    post = lb.fit(lb.curve(lambda x, a: a.exp() + x, {"a": pooled()}), (np.zeros(900), lb.Targets(y, group=group)))
    expected = stats.lognorm(post.hyperparameters()["sd(a)"]["estimate"], scale=math.exp(post.model.weights))
    predictive = post.predictive([0.0, 0.0], group=["new", 7])
    assert float(predictive.mean[0]) == pytest.approx(expected.mean(), rel=0.03)
    assert predictive.quantile([0.05, 0.5, 0.95])[:, 0, 0].numpy() == pytest.approx(
        expected.ppf([0.05, 0.5, 0.95]), rel=0.08
    )
    torch.testing.assert_close(predictive.std[1], post.predictive([0.0], group=[7]).std[0])


def test_separate_parameters_find_far_values_and_keep_their_bounds():
    heights = np.array([1e-2, 1, 1e3, 5, 7, 2, 40, -1])
    y = heights[GROUP] * np.exp(-0.4 * T) + RANDOM.normal(0, 1e-3, 48) * (GROUP < 7)
    model = lb.curve(
        lambda t, height, rate: height * (-rate * t).exp(), {"height": separate(1.0), "rate": separate(1.0)}
    )
    post = lb.fit(model, (T, lb.Targets(y, group=GROUP)))
    assert post.by_group("height").to_frame()["estimate"].to_numpy() == pytest.approx(heights, abs=3e-3)
    with pytest.raises(ValueError, match="Row 1 is of no group that the fit saw"):
        post.predictive([0.0, 0.0], group=[1, 8])

    bounded = lb.curve(line, {"a": separate(1.0, bounds=(0, None)), "b": 0.0})
    with pytest.warns(lb.FitWarning, match="'a' ended on a bound in the group"):
        table = lb.fit(bounded, (T, lb.Targets(Y, group=GROUP))).by_group("a").to_frame()
    assert table["lower"].min() == table["estimate"].min() == 0
    with pytest.warns(lb.FitWarning, match="not determined by the rows of the group 0"):
        lb.fit(lb.curve(line, {"a": 0.0, "b": separate()}), (T * (GROUP > 0), lb.Targets(Y, group=GROUP)))


@pytest.mark.parametrize(
    ("likelihood", "outputs", "y"),
    [
        (lb.Categorical(), 3, {"values": np.digitize(Y, [0, 2])}),
        (lb.Bernoulli(), 2, {"values": np.c_[Y > 1, Y + RANDOM.normal(size=48) > 0]}),
        (lb.StudentT(), 1, {"values": Y}),
        (lb.Gaussian(), 1, {"values": Y.clip(0), "left_censored": Y < 0, "weight": 1 + GROUP % 2}),
    ],
    ids=["classes", "labels", "Student-t", "limits"],
)
@pytest.mark.slow
def test_offsets_predict_known_groups_better_under_any_likelihood(likelihood, outputs, y):
    y = lb.Targets(**y, group=GROUP)
    post = lb.fit(lb.Model(lb.mlp(1, (), outputs, seed=0), likelihood), (T, y))
    assert post.converged
    assert post.predictive(T, group=GROUP).log_prob(y).mean() > post.predictive(T).log_prob(y).mean() + 0.2


def test_compare_conditions_those_that_can_be_and_rank_models_finds_the_order():
    t = np.arange(150)
    y = np.convolve(RANDOM.normal(size=200), 0.9 ** np.arange(51) * np.cos(np.arange(51)), "valid")
    level = {"a": lb.Parameter(0.0, torch.distributions.Normal(0.0, 3.0))}
    models = {order: lb.curve(lambda x, a: a + 0 * x, level, ar(order)) for order in (0, 1, 2)}
    seen = t % 5 > 0
    targets = lb.Targets(y, position=t)
    ranking = lb.rank_models(models, (t[seen], targets[seen]))
    with warnings.catch_warnings(action="ignore"):  # it notices the correlation
        independent = lb.fit(lb.curve(lambda x, a: a + 0 * x, level), (t[seen], y[seen]))
    assert ranking.best == 2
    assert ranking[0]["log_evidence"] == pytest.approx(independent.log_evidence, abs=1e-6)
    table = lb.compare({"told": ranking.posteriors[2], "not told": independent}, (t[~seen], targets[~seen]))
    assert table["told"]["rmse"] < 0.7 * table["not told"]["rmse"]


def test_a_file_keeps_the_groups_and_only_on_request_the_rows(tmp_path):
    parameters = {"a": pooled(), "b": separate(1.0, prior=torch.distributions.Normal(0.0, 2.0))}
    post = lb.fit(lb.curve(line, parameters, ar(1)), (T, lb.Targets(Y, group=GROUP, position=T)))
    lb.save(post, tmp_path / "small")
    lb.save(post, tmp_path / "whole", rows=True)
    small, whole = (lb.load(tmp_path / name, function=line) for name in ("small", "whole"))
    for loaded in (small, whole, pickle.loads(pickle.dumps(post))):
        assert repr(loaded) == repr(post)
        assert loaded.by_group("b") == post.by_group("b")
        assert torch.equal(loaded.predictive([6.0], group=[2]).std, post.predictive([6.0], group=[2]).std)
    found, expected = (own.predictive([6.0, 7.0], group=[2, 3], position=[6, 7]) for own in (whole, post))
    assert torch.equal(pickle.loads(pickle.dumps(found)).quantile(0.9), expected.quantile(0.9))
    with pytest.raises(ValueError, match="rows=True"):
        small.predictive([6.0], group=[2], position=[6])
    residuals = Y - post.predictive(T, group=GROUP).mean.flatten().numpy()
    for name, has_rows in (("small", False), ("whole", True)):
        numbers = np.concatenate([own.flatten() for own in load_file(tmp_path / name).values()])
        assert np.isclose(residuals[:, None], numbers, rtol=1e-7).any(1).all() == has_rows
    assert_same(lb.fit(small.model, (T, lb.Targets(Y, group=GROUP, position=T))), post)


def test_tails_by_row_serve_every_question(plain):
    predictive = plain.predictive([1.0, 1.0], group=[0, "new"])
    draws = predictive.sample(100_000, seed=0)
    torch.testing.assert_close(draws.std(0), predictive.std, rtol=0.02, atol=0)
    upper = predictive.quantile(0.99)
    assert (draws > upper).double().mean(0).flatten().tolist() == pytest.approx([0.01, 0.01], abs=0.001)
    limits = lb.Targets(upper, right_censored=[True, True])
    assert predictive.log_prob(limits).exp().tolist() == pytest.approx([0.01, 0.01])
    assert predictive.cdf(upper).flatten().tolist() == pytest.approx([0.99, 0.99])
    entropy = -torch.stack([predictive.log_prob(draw) for draw in draws[:500]]).mean(0)
    torch.testing.assert_close(predictive.entropy(), entropy, rtol=0, atol=0.08)


def spoiled(values, value):
    return [value if row == 5 else own for row, own in enumerate(values.tolist())]


PLAIN = {"a": 0.0, "b": 0.0}
STEPS = np.arange(48)
BAD_INPUT = {
    "the one label '7'": (INTERCEPTS, {"group": 7}),
    "no label at row 5": (INTERCEPTS, {"group": spoiled(GROUP, None)}),
    "has no label at row 5": (INTERCEPTS, {"group": pd.Series(spoiled(GROUP, np.nan))}),
    "group has no label at row 5": (INTERCEPTS, {"group": pd.Series(spoiled(GROUP, None), dtype="string")}),
    "group has shape": (INTERCEPTS, {"group": np.c_[GROUP, GROUP]}),
    "'a' has by_group, but the rows have no group": (INTERCEPTS, {}),
    "needs each row's position": (lb.curve(line, PLAIN, ar(1)), {"group": GROUP}),
    "position 0 is repeated": (lb.curve(line, PLAIN, ar(1)), {"position": T}),
    "position 4 is repeated in the group 0": (
        lb.curve(line, PLAIN, ar(1)),
        {"position": spoiled(T, 4), "group": GROUP},
    ),
    "the fractional 0.5": (lb.curve(line, PLAIN, ar(1)), {"position": STEPS / 2}),
    "nearest positions are 7 apart": (lb.curve(line, PLAIN, ar(1)), {"position": 7 * STEPS}),
    "AR noise over .* steps needs about": (lb.curve(line, PLAIN, ar(1)), {"position": spoiled(STEPS, 10**12)}),
    "position is NaN or infinite at row 5": (lb.curve(line, PLAIN), {"position": spoiled(T, np.nan)}),
    "needs Gaussian.* not StudentT": (lb.curve(line, PLAIN, lb.StudentT()), {"position": T}),
    "Leave out limits": (lb.curve(line, PLAIN), {"position": T, "left_censored": Y < 0}),
    "not positive definite, from row 1": (lb.curve(line, PLAIN), {"covariance": np.ones((48, 48))}),
    "not symmetric at row 0": (lb.curve(line, PLAIN), {"covariance": np.tri(48)}),
    "takes the place of sigma": (lb.curve(line, PLAIN), {"covariance": np.eye(48), "sigma": 1}),
    "links rows of different groups": (INTERCEPTS, {"covariance": np.eye(48) + 1, "group": GROUP}),
    "too few for 49 parameters": (lb.curve(line, {"a": separate(), "b": 0.0}), {"group": STEPS}),
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_is_refused_by_name(message):
    model, links = BAD_INPUT[message]
    with pytest.raises(ValueError, match=message):
        lb.fit(model, (T, lb.Targets(Y, **links)))


def test_a_dense_block_too_large_for_memory_is_refused(monkeypatch):
    monkeypatch.setenv("LAPLACEBNN_MEMORY_GB", "0.1")
    t = np.arange(5000.0)
    with pytest.raises(ValueError, match=r"dense correlation of 5,000 rows.*AR and Matern\(0.5\)"):
        lb.fit(lb.curve(line, PLAIN, lb.Gaussian(correlation=lb.Matern(1.5))), (t, lb.Targets(np.sin(t), position=t)))


def test_labels_that_differ_only_in_case_are_pointed_out():
    with pytest.warns(lb.FitWarning, match="'[aA]' and '[aA]' are taken as two groups"):
        lb.fit(INTERCEPTS, (T, lb.Targets(Y, group=np.array(list("aAbcdefg"))[GROUP])))


class Counting(torch.nn.Linear):
    rows = 0

    def forward(self, x):
        Counting.rows += len(x)
        return super().forward(x)


@pytest.mark.parametrize(
    "method",
    [
        lb.VI(),
        lb.SVGD(),
        lb.HMC(),
        *(lb.Laplace(structure=name) for name in ("kron", "diag", "ekfac", "matrix_free", lb.LowRank(1))),
        *(
            lb.Laplace(**option)
            for option in ({"curvature": "exact"}, {"optimizer": None}, {"optimizer": "adam"}, {"tune": None})
        ),
    ],
    ids=repr,
)
@pytest.mark.parametrize("likelihood", [lb.Gaussian(), lb.Gaussian(1.0)], ids=["", "beta"])
def test_what_cannot_take_links_refuses_before_a_pass_over_the_rows(method, likelihood):
    Counting.rows = 0
    rows = np.arange(20_000)
    with pytest.raises(ValueError, match=r"lb\.Laplace\(\)"):
        lb.fit(
            lb.Model(Counting(1, 1), likelihood),
            (rows[:, None] / 1e4, lb.Targets(np.sin(rows), group=rows % 9)),
            method,
        )
    assert Counting.rows < 10_000


def test_nothing_takes_dependent_rows_for_independent_ones(plain):
    data = T, lb.Targets(Y, group=GROUP)
    with warnings.catch_warnings(action="ignore"):  # it notices the correlation
        independent = lb.fit(lb.curve(line, PLAIN), (T, Y))
    for call in (
        lambda: plain.update(data),
        lambda: plain.elbo(data=data),
        lambda: plain.predictive(T, samples=10),
        lambda: lb.tune(plain),
        lambda: lb.select(plain, T, 2),
        lambda: independent.update(data),
        lambda: lb.tune(independent, validation=data),
    ):
        with pytest.raises(ValueError, match="as independent"):
            call()
    with pytest.raises(ValueError, match="given no group"):
        independent.predictive(T, group=GROUP)
    with pytest.raises(ValueError, match="given no position"):
        plain.predictive(T, position=T)
    with pytest.raises(ValueError, match="estimators do not use group"):
        lb.BayesianMLPRegressor().fit(T[:, None], data[1])
    assert not lb.check(plain).judged
