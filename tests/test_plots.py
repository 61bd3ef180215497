"""The drawn data are checked against closed forms for linear networks, and against plain NumPy."""

import importlib
import io
import sys

import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure
from scipy import stats

import laplacebnn as lb
from laplacebnn import plots

pyplot.switch_backend("Agg")
pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.xdist_group("plots")]
AS_GIVEN = lb.Laplace(optimizer=None, tune=None)
ALPHA, BETA = 2.0, 25.0
RNG = np.random.default_rng(0)
X = RNG.uniform(-2, 2, 40)
Y = 0.7 * X + 0.2 + 0.3 * RNG.standard_normal(40)
PLANE = RNG.standard_normal((60, 2))
LABELS = (PLANE[:, 0] + 0.5 * RNG.standard_normal(60) > 0).astype(int)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def linear(weight, bias):
    weight = torch.tensor(weight, dtype=torch.float64)
    net = torch.nn.Linear(*weight.shape[::-1], dtype=torch.float64)
    net.load_state_dict({"weight": weight, "bias": torch.tensor(bias)})
    return net


@pytest.fixture(scope="module")
def line():
    return lb.fit(lb.Model(linear([[0.0]], [0.0]), lb.Gaussian(BETA), lb.Prior(ALPHA)), (X, Y), lb.Laplace(tune=None))


@pytest.fixture(scope="module")
def logistic():
    return lb.fit(lb.Model(linear([[3.0, 0.0]], [-1.5]), lb.Bernoulli()), (PLANE, LABELS), AS_GIVEN)


@pytest.fixture(scope="module")
def regressor():
    frame = pd.DataFrame({"_$x^$": 100 * X})
    return lb.BayesianMLPRegressor((), n_members=2, random_state=0).fit(frame, 50 + 10 * Y), frame


@pytest.fixture(scope="module")
def classifier():
    frame, labels = pd.DataFrame(PLANE, columns=["$a^$", "_b"]), np.array(["_low", "$hi^$"])[LABELS]
    return lb.BayesianMLPClassifier((), n_members=2, random_state=0).fit(frame, labels), frame, labels


def exact(x):
    """The mean and the epistemic variance of Bayesian linear regression (PRML 3.58)."""
    design, at = np.stack([X, np.ones_like(X)], 1), np.stack([x, np.ones_like(x)], 1)
    covariance = np.linalg.inv(ALPHA * np.eye(2) + BETA * design.T @ design)
    return at @ covariance @ design.T @ Y * BETA, ((at @ covariance) * at).sum(1)


def edges(band, x):
    points = band.get_paths()[0].vertices
    return np.array([[end(points[np.isclose(points[:, 0], place), 1]) for place in x] for end in (min, max)])


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def ticks(ax):
    return [text.get_text() for text in ax.get_yticklabels()]


def render(ax):
    """Text that is typeset as mathematics, such as $x^$, fails here."""
    ax.figure.savefig(io.BytesIO(), format="raw", dpi=20)


@pytest.mark.parametrize(
    "form", [list, np.array, lambda x: torch.tensor(x, requires_grad=True), pd.Series, lambda x: pl.DataFrame({"x": x})]
)
def test_the_band_is_the_exact_interval_whatever_the_order_of_rows(line, form):
    ax, x = plots.predictive_band(line, form([3.0, -1.0, 0.5]), data=(X, Y), level=0.8), np.array([-1, 0.5, 3])
    mean, epistemic = exact(x)
    np.testing.assert_allclose(ax.lines[0].get_xydata().T, [x, mean], atol=1e-5)
    for band, variance in zip(ax.collections, (epistemic, epistemic + 1 / BETA), strict=True):
        np.testing.assert_allclose(edges(band, x), stats.norm.interval(0.8, mean, variance**0.5), atol=1e-5)
    np.testing.assert_array_equal(ax.lines[1].get_xydata().T, [X, Y])
    assert legend(ax) == ["mean", "80%, epistemic", "80%, with noise", "data"]


def test_the_band_of_an_estimator_is_in_the_users_units_and_names(regressor):
    fitted, frame = regressor
    ax = plots.predictive_band(fitted, [200, -200], data=(frame, pd.Series(50 + 10 * Y, name="$y^$")))
    np.testing.assert_allclose(ax.lines[0].get_ydata(), np.polyval(np.polyfit(X, 50 + 10 * Y, 1), [-2, 2]), atol=0.3)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("_$x^$", "$y^$")
    render(ax)


def test_a_calibrated_band_gives_both_parts_the_same_tails():
    y = Y + 0.3 * np.random.default_rng(1).standard_t(1.5, 40)
    post = lb.tune(lb.fit(lb.Model(linear([[0.0]], [0.0])), (X, y)), leave_one_out=(X, y))
    assert post.calibration.dof < 10
    inner, outer = (np.ptp(edges(band, [9])) for band in plots.predictive_band(post, [0, 9], level=0.5).collections)
    pred = post.predictive([9.0])
    assert inner / outer == pytest.approx(float(pred.epistemic_variance / pred.variance) ** 0.5)


def test_the_band_draws_the_chosen_output_of_a_float32_network():
    post = lb.fit(lb.Model(linear([[1.0], [-2.0]], [0.0, 1.0]).float()), (X, np.stack([X, 1 - 2 * X], 1)), AS_GIVEN)
    np.testing.assert_allclose(plots.predictive_band(post, [0, 1], output=1).lines[0].get_ydata(), [1, -1])
    with pytest.raises(ValueError, match="output="):
        plots.predictive_band(post, [0, 1])


def test_variational_inference_has_a_band_and_a_history(line):
    with pytest.warns(lb.ConvergenceWarning):
        vi = lb.fit(line.model, (X, Y), lb.VI(steps=20), seed=0)
    np.testing.assert_allclose(
        plots.predictive_band(vi, [0, 1]).lines[0].get_ydata(), exact(np.r_[0.0, 1])[0], atol=0.1
    )
    np.testing.assert_array_equal(plots.evidence_history(vi).lines[0].get_ydata(), vi.history)
    with pytest.raises(ValueError, match="only a Laplace posterior"):
        plots.spectrum(vi)


def contours(ax, filled):
    return [each for each in ax.collections if each.filled == filled]


def test_the_boundary_lies_where_the_logit_is_zero_and_each_side_has_its_class(logistic):
    ax = plots.class_contours(logistic, PLANE, LABELS, classes=["no", "yes"], resolution=30)
    boundary = next(each for each in contours(ax, False) if list(each.levels) == [0])
    np.testing.assert_allclose(boundary.get_paths()[0].vertices[:, 0], 0.5, atol=0.02)
    no, yes = (np.concatenate([path.vertices[:, 0] for path in each.get_paths()]) for each in contours(ax, True))
    assert no.max() < 0.52 and yes.min() > 0.48
    np.testing.assert_array_equal(ax.lines[1].get_xydata(), PLANE[LABELS == 1])
    assert legend(ax) == ["no", "yes"]


def test_contours_follow_the_frames_order_of_columns_and_keep_the_users_labels(classifier):
    fitted, frame, labels = classifier
    ax = plots.class_contours(fitted, frame[["_b", "$a^$"]], labels, resolution=20)
    assert (ax.get_xlabel(), ax.get_ylabel(), legend(ax)) == ("_b", "$a^$", ["$hi^$", "_low"])
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), PLANE[LABELS == 1, ::-1])
    boundary = next(each for each in contours(ax, False) if list(each.levels) == [0]).get_paths()[0].vertices
    on_it = pd.DataFrame(boundary[:, ::-1], columns=frame.columns)
    np.testing.assert_allclose(fitted.predict_proba(on_it), 0.5, atol=0.02)
    render(ax)
    assert len(ax.legend().get_texts()) == 2
    render(ax)


def test_the_history_ends_at_the_marginal_likelihood(regressor):
    post = lb.fit(lb.Model(linear([[0.0]], [0.0]), prior=lb.Prior(1.0)), (X, Y))
    rounds, kept = plots.evidence_history(post).lines
    covariance = (np.outer(X, X) + 1) / float(post.alpha) + np.eye(40) / post.beta
    ((place, value),) = kept.get_xydata()
    assert value == pytest.approx(stats.multivariate_normal(cov=covariance).logpdf(Y), abs=1e-4)
    assert rounds.get_ydata()[int(place) - 1] == pytest.approx(value)
    assert list(rounds.get_ydata()) == [entry.log_evidence for entry in post.history]
    assert len(plots.evidence_history(regressor[0]).lines) == 3


def test_the_spectrum_is_that_of_the_design_matrix(line):
    ax, design = plots.spectrum(line), np.stack([X, np.ones_like(X)], 1)
    values = np.linalg.eigvalsh(BETA * design.T @ design)[::-1]
    np.testing.assert_allclose(ax.lines[0].get_xydata().T, [[1, 2], values])
    assert ax.lines[1].get_ydata()[0] == ALPHA and ax.get_yscale() == "log"
    assert ax.lines[2].get_xdata()[0] == pytest.approx((values / (values + ALPHA)).sum())


def ard(alpha, subset="*"):
    model = lb.Model(linear([[0.1, 0.1, 0.1]], [0.0]), prior=lb.Prior(alpha, groups="ard")).restrict(subset)
    return lb.fit(model, (pd.DataFrame(np.c_[X, X, X**2], columns=["a", "_b", "$c^$"]), Y), AS_GIVEN)


def test_the_spectrum_counts_zeros_and_shades_several_alphas():
    ax = plots.spectrum(ard([16, 1, 4, 2]))
    assert len(ax.lines[0].get_xdata()) == 3 and "1 of 4 are zero" in ax.get_xlabel()
    assert "alpha, 1 to 16 over 4 groups" in legend(ax)


def test_relevance_is_the_prior_width_by_name(classifier):
    ax = plots.relevance(ard([16, 1, 4, 0.01]))
    assert dict(zip(ticks(ax), (bar.get_width() for bar in ax.patches))) == {"_b": 1, "$c^$": 0.5, "a": 0.25}
    render(ax)
    assert ticks(plots.relevance(ard([16, 1, 4, 0.01], subset=[0, 2]))) == ["$c^$", "a"]
    ax = plots.relevance(classifier[0], top=1)
    assert (ticks(ax), ax.get_ylabel()) == (["$a^$"], "top 1 of 2 inputs")


def test_coverage_is_counted_at_each_level(line):
    ax, (mean, epistemic) = plots.calibration({"_$m^$": line}, (X, Y)), exact(X)
    levels, coverage = ax.lines[0].get_xydata().T
    needed = 2 * stats.norm.cdf(abs(Y - mean) / np.sqrt(epistemic + 1 / BETA)) - 1
    np.testing.assert_allclose(coverage, (needed[:, None] <= levels).mean(0))
    wilson = stats.binomtest(round(40 * coverage[4]), 40).proportion_ci(method="wilson")
    np.testing.assert_allclose(ax.collections[0].get_segments()[4][:, 1], wilson, atol=1e-4)
    assert legend(ax) == ["_$m^$", "calibrated"]
    render(ax)


def test_reliability_bins_the_likeliest_class_under_the_users_labels(classifier):
    fitted, frame, labels = classifier
    confidence, right = fitted.predict_proba(frame).max(1), fitted.predict(frame) == labels
    expected = [[confidence[rows].mean(), right[rows].mean()] for rows in (confidence < 0.75, confidence >= 0.75)]
    ax = plots.calibration(fitted, (frame[["_b", "$a^$"]], pd.Series(labels)), bins=4)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), expected)


def test_a_comparison_draws_a_column_of_either_table(line):
    table, (mean, epistemic) = lb.compare({"_$m^$": line}, (X, Y)), exact(X)
    ax = plots.comparison(table)
    expected = stats.norm.logpdf(Y, mean, np.sqrt(epistemic + 1 / BETA)).mean()
    assert ax.collections[0].get_offsets()[0, 0] == pytest.approx(expected, abs=1e-5) and ticks(ax) == ["_$m^$"]
    render(ax)
    rmse = plots.comparison(table, "rmse").collections[0].get_offsets()[0, 0]
    assert rmse == pytest.approx(np.sqrt(np.mean((Y - mean) ** 2)))
    models = {"tight": line.model.replace(alpha=1e4), "loose": line.model}
    ranking = lb.rank_models(models, (X, Y), lb.Laplace(tune=None))
    ax = plots.comparison(ranking)
    assert ticks(ax) == ["loose", "tight"] and ax.yaxis_inverted()
    assert ax.collections[0].get_offsets()[0, 0] == pytest.approx(line.log_evidence)


def test_a_comparison_marks_what_is_missing_or_did_not_converge():
    rows = {"vi": {"ln_z": -3.0, "kind": "ELBO", "converged": False}, "hmc": {"ln_z": None, "converged": True}}
    assert [text.get_text() for text in plots.comparison(rows).texts] == ["-3, ELBO, not converged", "none"]


def test_each_plot_keeps_to_the_given_axes(line, logistic, classifier):
    settings = dict(matplotlib.rcParams)
    for draw, *arguments in [
        (plots.predictive_band, line, X),
        (plots.class_contours, logistic, PLANE),
        (plots.evidence_history, line),
        (plots.spectrum, classifier[0]),
        (plots.relevance, classifier[0]),
        (plots.calibration, logistic, (PLANE, LABELS)),
        (plots.comparison, lb.compare({"a": line}, (X, Y))),
    ]:
        ax = Figure().subplots()
        assert draw(*arguments, ax=ax) is ax and ax.figure.axes == [ax] and ax.get_xlabel() and ax.get_ylabel()
    assert not pyplot.get_fignums() and dict(matplotlib.rcParams) == settings


def test_wrong_input_names_its_cause_and_leaves_no_figure(line, logistic, classifier):
    fitted, frame, labels = classifier
    for cause, draw in {
        "x has 3 columns": lambda: plots.predictive_band(line, np.ones((5, 3))),
        "x holds NaN": lambda: plots.predictive_band(line, [0, np.nan]),
        "level must be": lambda: plots.predictive_band(line, X, level=95),
        "data's y must have shape": lambda: plots.predictive_band(line, X, data=(X, Y[1:])),
        "predicts classes": lambda: plots.predictive_band(logistic, X),
        "not fitted yet": lambda: plots.predictive_band(lb.BayesianMLPRegressor(), X),
        "not a Model": lambda: plots.predictive_band(line.model, X),
        "predicts numbers": lambda: plots.class_contours(line, PLANE),
        "x has 1 column": lambda: plots.class_contours(logistic, X),
        "y has 59 rows": lambda: plots.class_contours(logistic, PLANE, LABELS[1:]),
        "classes has 1 names": lambda: plots.class_contours(logistic, PLANE, classes=["a"]),
        "the fit had": lambda: plots.class_contours(fitted, frame.rename(columns={"_b": "c"}), labels),
        "label 'emu'": lambda: plots.calibration(fitted, (frame, ["emu"] * 60)),
        "all of classes": lambda: plots.calibration({"a": line, "b": logistic}, (X, Y)),
        "must be a pair": lambda: plots.calibration(line, X),
        "needs ARD groups": lambda: plots.relevance(line),
        "same alpha": lambda: plots.relevance(ard(1.0)),
        "one matplotlib Axes": lambda: plots.spectrum(line, ax=Figure()),
        "Unknown column": lambda: plots.comparison(lb.compare({"a": line}, (X, Y)), "accuracy"),
        "lb.compare": lambda: plots.comparison({"a": line}),
    }.items():
        with pytest.raises((ValueError, TypeError), match=cause):
            draw()
        assert not pyplot.get_fignums(), cause


def test_a_missing_matplotlib_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "laplacebnn.plots")
    with pytest.raises(ImportError, match="pip install matplotlib"):
        importlib.import_module("laplacebnn.plots")
