"""The plots of fits to dependent rows, against closed forms and the posterior's own tables."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from scipy import stats

import laplacebnn as lb
from laplacebnn import plots

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.xdist_group("plots_by_group")]
RNG = np.random.default_rng(0)
LABELS = ["$a^$", "_b", "site 2", "site 10"]
CODES = RNG.permutation(np.repeat(np.arange(4), 8))
GROUP = np.array(LABELS)[CODES]
X = RNG.uniform(0, 1, 32) * (1 + CODES)
DOSE = 1.0 + CODES
VALUES = np.array([0.0, 3.0, -2.0, 1.0])[CODES] + X + 0.3 * RNG.standard_normal(32)
Y = lb.Targets(VALUES, group=GROUP)
POOLED = {"a": lb.Parameter(0.0, by_group="pooled"), "b": 1.0}
TIME = np.arange(60)
SERIES = np.convolve(RNG.standard_normal(100), 0.8 ** np.arange(41), "valid")


def line(x, a, b):
    return a + b * x


def axes():
    return Figure().subplots()


def panels(post, data, **options):
    return plots.by_group(post, data, figure=Figure(), **options)


def drawn(ax, label):
    return next(line for line in ax.lines if line.get_label() == label).get_xydata().T


def edges(band, x):
    points = band.get_paths()[0].vertices
    return np.array([[end(points[np.isclose(points[:, 0], place), 1]) for place in x] for end in (min, max)])


def estimate(table, row):
    return table[row]["estimate"]


@pytest.fixture(scope="module")
def pooled():
    return lb.fit(lb.curve(line, POOLED), (X, Y))


@pytest.fixture(scope="module")
def separate():
    return lb.fit(lb.curve(line, {"a": lb.Parameter(0.0, by_group="separate"), "b": 1.0}), (X, Y))


@pytest.fixture(scope="module")
def series():
    model = lb.curve(lambda t, mean: mean + 0 * t, {"mean": 0.0}, lb.Gaussian(correlation=lb.AR(1)))
    return lb.fit(model, (TIME, lb.Targets(SERIES, position=TIME)))


def test_a_panel_has_its_groups_points_and_line_and_the_populations(pooled):
    shown = panels(pooled, (pd.Series(X, name="$x^$"), lb.Targets(pd.Series(VALUES, name="$y^$"), group=GROUP)))
    assert [ax.get_title() for ax in shown] == LABELS
    a, b = (estimate(pooled.parameters(), name) for name in "ab")
    for ax, label in zip(shown, LABELS):
        np.testing.assert_array_equal(drawn(ax, "data"), [X[label == GROUP], VALUES[label == GROUP]])
        grid, mean = drawn(ax, "mean")
        assert (grid[0], grid[-1]) == (X.min(), X.max())
        np.testing.assert_allclose(mean, estimate(pooled.by_group("a"), label) + b * grid)
        np.testing.assert_allclose(drawn(ax, "population")[1], a + b * grid)
    figure = shown[0].figure
    assert (figure.get_supxlabel(), figure.get_supylabel()) == ("$x^$", "$y^$")
    figure.savefig(io.BytesIO(), format="raw", dpi=20)  # text that is typeset as mathematics fails here


def test_separate_panels_have_least_squares_bands_over_their_own_range(separate):
    (ax,) = panels(separate, (X, Y), groups="_b", level=0.8)
    grid, _ = drawn(ax, "mean")
    assert (grid[0], grid[-1]) == (X[CODES == 1].min(), X[CODES == 1].max())
    assert [line.get_label() for line in ax.lines] == ["mean", "data"]
    assert "1 of 4 groups" in ax.figure.get_supxlabel()
    design = np.column_stack([np.eye(4)[CODES], X])
    weights, (squares,), *_ = np.linalg.lstsq(design, VALUES, rcond=None)
    at = np.column_stack([np.eye(4)[[1] * len(grid)], grid])
    leverage = (at @ np.linalg.inv(design.T @ design) * at).sum(1)
    for band, share in zip(ax.collections, (leverage, 1 + leverage), strict=True):
        expected = stats.t.interval(0.8, 27, at @ weights, np.sqrt(share * squares / 27))
        np.testing.assert_allclose(edges(band, grid), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("x", "function", "name"),
    [
        (pd.DataFrame({"dose": DOSE, "t": X}), lambda x, a, b: a + b * x["t"] * x["dose"], "t"),
        ({"dose": 1 + CODES, "t": X}, lambda x, a, b: a + b * x["t"] * x["dose"], "t"),
        ((DOSE, X), lambda x, a, b: a + b * x[1] * x[0], "x1"),
    ],
)
def test_a_column_that_is_constant_in_a_group_keeps_its_value(x, function, name):
    post = lb.fit(lb.curve(function, POOLED), (x, Y))
    (ax,) = panels(post, (x, Y), groups=["site 2"])
    grid, mean = drawn(ax, "mean")
    assert ax.figure.get_supxlabel().startswith(name)
    assert len(grid) == 100
    expected = estimate(post.by_group("a"), "site 2") + 3 * estimate(post.parameters(), "b") * grid
    np.testing.assert_allclose(mean, expected)


def test_where_other_columns_vary_the_curve_joins_the_rows():
    x = pd.DataFrame({"other": np.sin(50 * X), "t": X})
    post = lb.fit(lb.curve(lambda x, a, b: a + b * x["t"] + x["other"], POOLED), (x, Y))
    for along in ("t", 1):
        grid, mean = drawn(panels(post, (x, Y), along=along, groups="_b")[0], "mean")
        np.testing.assert_array_equal(grid, np.sort(X[CODES == 1]))
        a, b = estimate(post.by_group("a"), "_b"), estimate(post.parameters(), "b")
        np.testing.assert_allclose(mean, a + b * grid + np.sin(50 * grid))
    for along in (None, "time", 2):
        with pytest.raises(ValueError, match="along= with one of 'other', 't'"):
            panels(post, (x, Y), along=along)


def test_integers_get_a_grid_unless_they_are_indices():
    x = np.arange(32) % 3
    for function, points in ((line, 100), (lambda x, a, b: a + b * torch.arange(3.0).double()[x], 8)):
        post = lb.fit(lb.curve(function, POOLED), (x, Y))
        assert len(drawn(panels(post, (x, Y), groups="_b")[0], "mean")[0]) == points


def test_many_groups_are_capped(pooled, monkeypatch):
    monkeypatch.setattr(plots.groups, "DEFAULT_PANELS", 3)
    monkeypatch.setattr(plots.groups, "MAX_PANELS", 3)
    shown = panels(pooled, (X, lb.Targets(VALUES, group=np.arange(32) % 11)))
    assert [ax.get_title() for ax in shown[0].figure.axes] == ["0", "1", "2"]
    with pytest.raises(ValueError, match="1 to 3 groups, not 4"):
        panels(pooled, (X, Y), groups=LABELS)


def test_what_has_no_panels_is_refused_by_name(pooled, separate, series):
    for post, data, options, message in [
        (series, (X, Y), {}, "fit was given no group"),
        (pooled, (X, VALUES), {}, "y has no group"),
        (pooled, (X[1:], Y), {}, "32 rows, but its x has 31"),
        (pooled, (X, Y), {"groups": ["c"]}, "no group 'c'"),
        (separate, (X, lb.Targets(VALUES, group="new")), {}, "group 'new' cannot be predicted"),
    ]:
        with pytest.raises(ValueError, match=message):
            panels(post, data, **options)


def test_a_forecasts_positions_stay_with_their_rows(series):
    ahead = np.array([3, 1, 20, 2])
    ax = plots.predictive_band(series, 59 + ahead, position=59 + ahead, ax=axes())
    mean = estimate(series.parameters(), "mean")
    decay = estimate(series.hyperparameters(), "ar[1]") ** np.sort(ahead)
    np.testing.assert_allclose(drawn(ax, "mean"), [59 + np.sort(ahead), mean + decay * (SERIES[-1] - mean)])
    with pytest.raises(ValueError, match="no group"):
        plots.predictive_band(series, ahead, group="a", ax=axes())


@pytest.mark.parametrize("likelihood", [lb.Gaussian(), lb.LogNormal()])
def test_a_new_groups_inner_band_has_the_tails_of_few_groups(likelihood):
    """With little noise it is the t interval for a new one of three values, which has no finite variance."""
    levels = np.array([0.0, 0.1, 0.3])
    values = np.repeat(levels, 4) + 1e-4 * np.tile([1, -1], 6)
    inverse = np.exp if isinstance(likelihood, lb.LogNormal) else np.array
    model = lb.curve(lambda x, a: a + 0 * x, {"a": POOLED["a"]}, likelihood)
    post = lb.fit(model, (np.zeros(12), lb.Targets(inverse(values), group=np.repeat([0, 1, 2], 4))))
    inner = plots.predictive_band(post, [0.0, 1.0], ax=axes()).collections[0]
    expected = stats.t.interval(0.95, 2, levels.mean(), levels.std(ddof=1) * np.sqrt(4 / 3))
    np.testing.assert_allclose(edges(inner, [0])[:, 0], inverse(expected), rtol=0.03)


def test_calibration_and_residuals_know_each_rows_group(pooled):
    a = np.array([estimate(pooled.by_group("a"), label) for label in GROUP])
    mean = a + estimate(pooled.parameters(), "b") * X
    np.testing.assert_allclose(drawn(plots.residuals(pooled, (X, Y), ax=axes()), "data")[1], VALUES - mean)
    on_the_lines = plots.calibration(pooled, (X, lb.Targets(mean, group=GROUP)), ax=axes())
    assert drawn(on_the_lines, "observed")[1].min() == 1
    assert drawn(plots.calibration(pooled, (X, mean), ax=axes()), "observed")[1].min() < 0.5


def test_a_curves_spectrum_has_no_alpha(pooled):
    assert [line.get_label() for line in plots.spectrum(pooled, ax=axes()).lines] == ["eigenvalues", "gamma = 2.0"]
