"""Targets of any shape, groups and long categories, on made-up tables whose truth is known."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from sklearn.model_selection import GroupKFold, cross_validate

import laplacebnn as lb
from laplacebnn.estimators.deep_training import Folds
from laplacebnn.estimators.encoder import Encoder
from laplacebnn.estimators.frames import read_columns
from laplacebnn.estimators.groups import find_grouping
from laplacebnn.estimators.ranges import Range
from laplacebnn.estimators.rows import distinct_rows
from tests.problems import close

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("real tables"),
    pytest.mark.filterwarnings("ignore:.*levels that the fit never saw"),
]


@pytest.fixture(scope="module", autouse=True)
def short_fits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("laplacebnn.estimators.stacking.HIDDEN", 3)
        patch.setattr("laplacebnn.estimators.stacking.TRIAL_STEPS", 100)
        patch.setattr("laplacebnn.estimators.deep_training.STEPS", (400, 400))
        yield


def regressor(**options):
    return lb.BayesianMLPRegressor(random_state=0, verbose=False, **options)


def linear(**options):
    return regressor(hidden=(), n_members=1, **options)


def covered(model, x, y, level=0.95):
    lower, upper = model.predict_interval(x, level)
    return (lower <= y) & (y <= upper)


# Shapes


def test_an_amount_that_is_often_zero():
    random = np.random.default_rng(0)
    x = random.normal(size=(2600, 2))
    y = (random.random(2600) < 0.6) * random.lognormal(3 + x[:, 0] / 2, 0.8)
    model = regressor().fit(x[:600], y[:600])
    assert "at least 0, with a mass there" in str(model)
    close(np.mean(model.predict(x[600:]) / (0.6 * np.exp(3.32 + x[600:, 0] / 2))), 1, 0.12)
    some = model.predictive(x[600:620])
    close(some.log_prob(np.zeros(20)).exp().mean(), 0.4, 0.15)
    close(some.sample(20_000, seed=0).mean(0)[:, 0], model.predict(x[600:620]), 0.04)
    close(model.sample_y(x[600:603], 1000).mean(1), model.predict(x[600:603]), 0.1)


@pytest.mark.slow
def test_two_modes_have_little_mass_between_them():
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 2))
    model = regressor().fit(x, x[:, 0] + random.choice([-2.0, 2.0], 300) + 0.3 * random.normal(size=300))
    below = model.predictive(np.zeros((2, 2))).cdf([-1.0, 1.0])
    assert below[1] - below[0] < 0.1 and 0.35 < below[0] < 0.6


@pytest.mark.slow
def test_tied_targets_get_no_spikes():
    random = np.random.default_rng(0)
    x = random.normal(size=(600, 2))
    y = (6 + x[:, 0] + 0.7 * random.normal(size=600)).round()
    assert regressor().fit(x, y).predictive(x).log_prob(y).mean() < -0.7


def test_the_mean_of_few_skewed_rows():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(60, 1)), random.gamma(0.4, 1, 60)
    assert abs(linear().fit(x, y).predict(x).mean() - y.mean()) < 2 * y.std() / 60**0.5


@pytest.mark.slow
def test_series_of_very_different_scale_each_get_a_tight_interval():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"series": np.tile([0, 1, 2], 500), "x": random.uniform(0, 6, 1500)})
    size = np.array([1e-3, 1, 1e3])[table.series]
    y = size * (np.sin(table.x) + 0.2 * random.normal(size=1500))
    model = regressor().fit(table[:300], y[:300])
    lower, upper = model.predict_interval(table[300:])
    assert pd.Series((upper - lower) / size[300:]).groupby(table.series[300:].to_numpy()).mean().between(0.7, 1.1).all()
    assert covered(model, table[300:], y[300:]).groupby(table.series).mean().between(0.9, 0.99).all()
    assert model.predict(table[:1].assign(series=0.5), return_std=True)[1] > y.std() / 2
    close(pickle.loads(pickle.dumps(model)).predict(table[:9]), model.predict(table[:9]))


X = np.random.default_rng(0).normal(size=(50, 1))
PERCENT = (60 + 30 * X[:, 0] + 5 * np.sin(50 * X[:, 0])).clip(1, 100)


def test_no_prediction_leaves_the_bounds():
    model = linear(bounds=(0, 100)).fit(X, PERCENT)
    far = np.array([[-40.0], [0.0], [40.0]])
    results = model.predict(far), model.predict_interval(far), model.sample_y(far, 50), model.predictive(far).sample(50)
    assert all(np.asarray(values).min() >= 0 and np.asarray(values).max() <= 100 for values in results)
    close(model.predict(far)[1:], [60, 100], 0.02)
    assert model.predictive(far[:1]).log_prob([101.0]) == -np.inf
    # No row is at 0, so a row far below it is an extrapolation, and no certain 0.
    assert model.predict_interval(far)[1][0] > 50
    assert linear(bounds=(None, None), target="real").fit(X, PERCENT).predict(far)[0] < 0


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ((None, 99), r"y holds 100 at row \d+, which is outside bounds"),
        ((5, 1), "bounds must be"),
        ("09", "bounds must be"),
    ],
)
def test_wrong_bounds_are_refused(bounds, message):
    with pytest.raises(ValueError, match=message):
        regressor(bounds=bounds).fit(X, PERCENT)


@pytest.mark.parametrize(
    ("make", "ends"),
    [
        (lambda z: z, (-np.inf, np.inf)),
        (lambda z: z + 9, (0, np.inf)),
        (lambda z: z.clip(-1, 0.5), (-1, 0.5)),
        (lambda z: 100 / (1 + np.exp(-2 * z)), (0, 100)),
        (lambda z: (z + 9).round(), (0, np.inf)),
    ],
)
def test_the_range_that_the_rows_show(make, ends):
    y = lb.Targets(make(np.random.default_rng(0).normal(size=(300, 1))))
    assert Range.of(y, None, infers=True).ends.flatten().tolist() == list(ends)


# Groups


def sites(count, seed, rows=8):
    random = np.random.default_rng(seed)
    site = np.repeat(np.arange(count), rows)
    table = pd.DataFrame(random.normal(size=(count, 2))[site], columns=["a", "b"]).assign(
        dose=random.normal(size=len(site))
    )
    mean = table.a + table.dose + random.normal(size=count)[site]
    return table, mean + 0.2 * random.normal(size=len(site)), site, mean


SITES, Y, SITE, MEAN = sites(30, 0)
NEW_SITES, NEW_Y, *_ = sites(200, 1, 3)


@pytest.fixture(scope="module")
def grouped():
    return regressor().fit(SITES, Y)


def test_a_known_group_keeps_its_narrow_interval_and_a_new_one_is_covered(grouped):
    assert "30 found, known by 'a', 'b'" in str(grouped)
    assert 0.9 < covered(grouped, NEW_SITES, NEW_Y).mean() < 0.995
    again = SITES.assign(dose=SITES.dose / 2)
    assert covered(grouped, again, Y - SITES.dose / 2).mean() > 0.9
    for rows in (again, again.astype(np.float32)):
        assert grouped.predict(rows, return_std=True)[1].mean() < 0.5


def test_known_and_new_rows_mix_in_any_order_and_are_saved(grouped, tmp_path):
    mixed = pd.concat([SITES[:3], NEW_SITES[:3]]).iloc[[3, 0, 4, 5, 1, 2]]
    one_by_one = [grouped.predictive(mixed[row : row + 1]) for row in range(6)]
    lb.save(grouped, tmp_path / "fit.safetensors")
    loaded = lb.load(tmp_path / "fit.safetensors")
    assert str(loaded) == str(grouped) and loaded.sample_y(mixed, 2).shape == (6, 2)
    close(loaded.predict(mixed), [own.mean.item() for own in one_by_one])
    for together in (loaded.predictive(mixed), pickle.loads(pickle.dumps(grouped.predictive(mixed)))):
        close(
            together.log_prob(np.arange(6.0)), [own.log_prob([1.0 * row]).item() for row, own in enumerate(one_by_one)]
        )


def test_counts_of_known_and_new_groups_take_each_rows_exposure():
    counts = np.random.default_rng(0).poisson(np.exp(MEAN / 2))
    model = linear(target="count").fit(SITES, counts, groups=SITE)
    predictive = model.predictive(pd.concat([SITES[:2], NEW_SITES[:2]]).iloc[[2, 0, 3, 1]])
    exposure = np.arange(1.0, 5)
    given = pickle.loads(pickle.dumps(predictive.given({"exposure": exposure})))
    close(given.mean[:, 0] / predictive.mean[:, 0], exposure)
    close(given.log_prob(np.ones(4)), predictive.log_prob(lb.Targets(np.ones(4), exposure=exposure)))


def test_a_new_number_in_a_constant_column_widens_the_interval():
    table = SITES[["dose"]].assign(law=0.1)
    model = linear().fit(table, 3 * table.dose + np.random.default_rng(0).normal(0, 0.1, len(table)))
    same, rounded, new = (model.predict(table.assign(law=law), True)[1] for law in (0.1, np.float32(0.1), 1.0))
    close(rounded, same)
    assert same.max() < 0.15 and new.min() > 3 * table.dose.std()


def rows_of(table, y, groups=None):
    y = lb.Targets(np.asarray(y)[:, None])
    encoder, features = Encoder.fit(read_columns(table), y.row_weights, y)
    return distinct_rows(features, y, groups), encoder


@pytest.mark.parametrize(
    ("table", "key"),
    [
        (SITES, {"a", "b"}),
        (SITES.round({"a": 1, "b": 1}), {"a", "b"}),
        (SITES[["dose"]].assign(where=[f"s{site}" for site in SITE]), {"where"}),
        (SITES[["dose"]].assign(code=SITE), {"code"}),
        (SITES[["dose"]].assign(batch=np.arange(240) % 7), None),
        (SITES[["dose"]].assign(rounded=(3 * MEAN).round()), None),
    ],
)
def test_which_groups_are_found(table, key):
    rows, encoder = rows_of(table, Y)
    found = find_grouping(rows, encoder)
    assert (found and {encoder.columns[index].name for index in found.key}) == key


@pytest.mark.parametrize("count", [3, 30])
def test_a_group_is_in_one_fold(count):
    rows, _ = rows_of(SITES, Y, torch.tensor(SITE % count))
    folds = Folds.of(rows)
    assert (folds.training_weight[folds.of_row, torch.arange(240)] == 0).all() and (
        folds.training_weight.sum(1) > 0
    ).all()
    for group in range(count):
        assert len(folds.training_weight[:, rows.groups == group].unique(dim=1).T) == 1


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"hidden": 5, "n_members": 1}])
@pytest.mark.parametrize("count", [3, 6])
def test_a_few_given_groups_cover_new_ones(count, options):
    shares = []
    for seed in range(10, 22):
        table, y, site, _ = sites(count, seed, 25)
        model = regressor(**options).fit(table[["dose"]], y, groups=site)
        shares.append(covered(model, NEW_SITES[["dose"]], NEW_Y).mean())
    assert "every row is predicted as of a new group" in str(model) and np.mean(shares) > 0.88


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"hidden": 8, "n_members": 1}])
def test_a_classifier_is_not_sure_at_chance_of_new_patients(options):
    on_new = []
    for seed in range(5):  # one draw of 30 labels may well show a pattern
        labels = np.random.default_rng(seed).integers(2, size=30)[SITE]
        model = lb.BayesianMLPClassifier(random_state=0, **options).fit(SITES, labels)
        on_new.append(model.predict_proba(NEW_SITES).max(1).mean())
        assert model.score(SITES, labels) > 0.85
    assert np.mean(on_new) < 0.7


def test_groups_are_routed_and_their_names_do_not_matter():
    with sklearn.config_context(enable_metadata_routing=True):
        model = linear()
        fits = cross_validate(
            model, SITES[:48], Y[:48], cv=GroupKFold(2), params={"groups": SITE[:48]}, return_estimator=True
        )
    assert all("3 given" in str(fit) for fit in fits["estimator"])
    first, second = (
        linear().fit(SITES[:48], Y[:48], groups=own) for own in (SITE[:48], [f"s{9 - n}" for n in SITE[:48]])
    )
    close(first.predict(NEW_SITES, return_std=True)[1], second.predict(NEW_SITES, return_std=True)[1])


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (SITE[1:], r"groups has shape \(239,\), but there are 240 rows"),
        (np.where(np.arange(240) == 7, None, SITE), "groups has no label at row 7"),
        (SITE % 2, "groups has 2 distinct labels"),
        ("site", "groups must have a label for each"),
        (pd.Series(SITE)[::-1], "groups"),
    ],
)
def test_wrong_groups_are_refused(groups, message):
    with pytest.raises(ValueError, match=message):
        regressor().fit(SITES, Y, groups=groups)


# Many levels


@pytest.mark.parametrize("task", ["numbers", pytest.param("classes", marks=pytest.mark.slow)])
def test_each_of_many_levels_has_its_own_effect(task):
    random = np.random.default_rng(0)
    store = random.integers(250, size=3000)
    table = pd.DataFrame({"store_id": 7 * store, "price": random.normal(size=3000)})
    mean = table.price + random.normal(size=250)[store]
    if task == "classes":
        labels = 2 * mean + random.logistic(size=3000) > 0
        model = lb.BayesianMLPClassifier(random_state=0).fit(table[:2000], labels[:2000])
        assert np.abs(model.predict_proba(table[2000:])[:, 1] - 1 / (1 + np.exp(-2 * mean[2000:]))).mean() < 0.13
        return
    y = mean + 0.3 * random.normal(size=3000)
    model = regressor().fit(table[:2000], y[:2000])
    assert "each level has an effect of its own" in str(model) and model.relevance_["store_id"] > 0.7
    assert (model.predict(table[2000:]) - y[2000:]).std() < 0.36
    assert 0.92 < covered(model, table[2000:], y[2000:]).mean() < 0.98
    assert 0.8 < model.predict(table[:50].assign(store_id=1), return_std=True)[1].mean() < 1.3
    close(pickle.loads(pickle.dumps(model)).predict(table[:9]), model.predict(table[:9]))


def test_a_dose_between_those_of_the_series_takes_a_scale_between_theirs():
    dose = np.repeat(np.arange(0.0, 12, 2), 30)
    y = (dose**2 - 5) + 0.01 * (1 + dose) ** 3 * np.random.default_rng(0).normal(size=180)
    model = linear().fit(dose[:, None], y)
    assert model._stack.scale.series is not None
    mean, std = model.predict([[3.0], [4.0]], return_std=True)
    assert abs(mean[0] - 4) < 1.5 and std[0] < std[1]
