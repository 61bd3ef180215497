"""The questions, asked of estimators on raw tables."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest

import laplacebnn as lb
from tests.estimators.test_real_tables import linear, regressor, short_fits  # noqa: F401
from tests.problems import close
from tests.questions.test_sums import numbers

pytestmark = pytest.mark.xdist_group("questions of estimators")
RANDOM = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "dose": RANDOM.uniform(0, 50, 200),
        "arm": RANDOM.choice(["placebo", "drug"], 200),
        "smoker": RANDOM.random(200) < 0.5,
        "day": pd.date_range("2024-01-01", periods=200, freq="3D"),
    }
)
Y = 100 + 0.4 * X.dose + 5 * (X.arm == "drug") - 3 * X.smoker + 0.03 * np.arange(200) + RANDOM.normal(size=200)


@pytest.fixture(scope="module")
def model():
    return regressor().fit(X, Y)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_effects_are_in_the_users_units(model):
    change = lb.effect(model, X, "arm", between=("placebo", " Drug"))
    close(
        change["estimate"], (model.predict(X.assign(arm="drug")) - model.predict(X.assign(arm="placebo"))).mean(), 1e-4
    )
    dated = lb.effect(model, X, "day", between=("2024-03-04", pd.Timestamp("2025-03-03")))
    for found, truth in zip(
        [change, dated, *(lb.effect(model, X, name) for name in ("dose", "smoker", "day"))], (5, 3.64, 0.4, -3, 0.01)
    ):
        assert abs(found["estimate"] - truth) < 3 * found["std"] < abs(truth)
    close(numbers(lb.effect(model, pl.from_pandas(X[X.columns[::-1]]), "dose")), numbers(lb.effect(model, X, "dose")))


@pytest.mark.parametrize("kind", ["deep", "evidence"])
def test_a_totals_variance_is_that_of_whole_functions_and_the_noise(kind):
    model = (
        regressor(target="real").fit(X, Y + 4 * np.sign(np.sin(X.dose / 2))) if kind == "deep" else linear().fit(X, Y)
    )
    assert (kind == "deep") == (model._stack.other_weight > 0.5)
    new = X.assign(dose=X.dose / 2 + 1)
    functions = model.sample_y(new, 3000).sum(0)
    found = lb.total(model, new)
    close(found["estimate"], model.predict(new).sum(), 1e-6)
    close(found["std"], np.sqrt(functions.var() + model.predictive(new).aleatoric_variance.sum().item()), 0.05)


def test_the_rows_of_a_new_group_err_together():
    site = np.repeat(np.arange(20), 10)
    table = X[["dose"]].assign(site=[f"s{own}" for own in site])
    y = 0.4 * X.dose + 3 * RANDOM.normal(size=20)[site] + RANDOM.normal(size=200)
    model = linear().fit(table, y, groups=site)
    with pytest.warns(lb.FitWarning, match="never saw"):
        one, ten = (
            lb.total(model, table.assign(site=names), 1 / 200)["std"]
            for names in ("new", [f"n{own // 2}" for own in site])
        )
    assert 2 < one < 5 and 0.8 < ten < 1.8
    assert lb.total(model, table, 1 / 200)["std"] < 0.2


def test_classes_have_a_row_each_and_a_line_each():
    labels = np.array(["$low$", "mid", "_high"])[np.digitize(Y + RANDOM.normal(0, 3, 200), [110, 118])]
    model = lb.BayesianMLPClassifier(hidden=(), n_members=1, random_state=0).fit(X, labels)
    table = lb.effect(model, X, "dose", between=(10, 40)).to_frame()
    assert list(table.index) == list(model.classes_)
    close(
        table.estimate.tolist(),
        (model.predict_proba(X.assign(dose=40)) - model.predict_proba(X.assign(dose=10))).mean(0),
    )
    close(lb.total(model, X).to_frame().estimate.tolist(), model.predict_proba(X).sum(0))
    ax = lb.plots.effect(model, X, "smoker")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list(model.classes_)


def test_the_plots_show_the_mean_prediction(model):
    doses, means = lb.plots.effect(model, X[:20], "dose").lines[0].get_data()
    close(means[3], model.predict(X[:20].assign(dose=doses[3])).mean(), 1e-6)
    assert [label.get_text() for label in lb.plots.effect(model, X, "arm").get_yticklabels()] == ["drug", "placebo"]
    dated = linear().fit(X[["day"]], Y)
    for days in (X[["day"]], X.day, X.day.dt.strftime("%Y-%m-%d")):
        ax = lb.plots.predictive_band(dated, days, data=(days, Y))
        assert ax.get_xlabel() == "day" and (ax.lines[0].get_xdata() == X.day).all()
        close(ax.lines[0].get_ydata(), dated.predict(X[["day"]]))


@pytest.mark.parametrize(
    ("column", "between", "message"),
    [
        ("arm", None, "'arm' is a category, which has no slope"),
        ("arm", ("placebo", "aspirin"), "no level 'aspirin'. Its levels are"),
        ("weight", None, "no column 'weight'"),
        ("day", ("soon", "later"), "cannot be read as dates"),
    ],
)
def test_bad_input_is_refused_by_its_cause(model, column, between, message):
    with pytest.raises(ValueError, match=message):
        lb.effect(model, X, column, between=between)
