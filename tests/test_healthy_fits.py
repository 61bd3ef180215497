"""No warning fires on the benchmarks' tables. pytest turns each `FitWarning` into an error."""

from contextlib import nullcontext

import pytest

import laplacebnn as lb
from benchmarks.datasets import FOLDERS, SMALL_TABLES, small_table, standardised
from benchmarks.safeguards.cases import CLASSIFICATION, load

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("data_folder")]


@pytest.mark.parametrize("hidden", [(), (10,)], ids=["linear", "network"])
@pytest.mark.parametrize("name", sorted({*SMALL_TABLES, *FOLDERS}))
def test_a_regression_table(name, hidden):
    x, y, x_test, y_test, _ = standardised(*small_table(name, 0))
    # Naval has no noise, so a network's evidence is still rising in the last round, and the fit rightly says so.
    expected = pytest.warns(lb.ConvergenceWarning) if name == "naval" and hidden else nullcontext()
    if name == "motorcycle" and not hidden:  # a line misses the whole impact
        expected = pytest.warns(lb.FitWarning, match="correlated along the input")
    step = 1 + len(x) // 3000
    with expected:
        post = lb.fit(lb.Model(lb.mlp(x.shape[1], hidden, 1, seed=0)), (x[::step], y[::step]))
    assert lb.compare({"fit": post}, (x_test, y_test))["fit"]["coverage"] > 0.8


@pytest.mark.parametrize("name", SMALL_TABLES)
def test_the_regressor(name):
    x, y, x_test, y_test = small_table(name, 1)
    assert lb.BayesianMLPRegressor(10, random_state=0).fit(x, y).score(x_test, y_test) > 0.2


@pytest.mark.parametrize("name", CLASSIFICATION)
def test_the_classifier(name):
    split = load(name, 500, seed=0)
    fitted = lb.BayesianMLPClassifier(10, random_state=0).fit(split.x, split.y)
    assert fitted.score(split.x_test, split.y_test) > 0.7
