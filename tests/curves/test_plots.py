"""The residual plot and the corner plot draw what they say."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.path import Path

import laplacebnn as lb
from tests.curves.problems import decay, decay_data, fit, numpy_decay

START = {"height": 3.0, "rate": 0.3}


def test_residuals_are_the_targets_less_the_fitted_curve():
    t, y = decay_data()
    data = (t, lb.Targets(y, sigma=0.1))
    posterior = fit(decay, START, data)
    ax = lb.plots.residuals(posterior, data, ax=Figure().subplots())
    (points,) = (drawn for drawn in ax.lines if drawn.get_label() == "data")
    expected = y - numpy_decay(t, *posterior.model.weights.tolist())
    np.testing.assert_allclose(points.get_xydata(), np.stack([t, expected], 1), atol=1e-12)
    np.testing.assert_allclose(ax.collections[-1].get_segments()[0][:, 1], expected[0] + np.array([-0.1, 0.1]))


def test_a_corner_plots_contours_hold_their_share_of_the_posterior():
    posterior = fit(decay, START, decay_data(200))
    axes = lb.plots.corner(posterior, figure=Figure())
    assert axes.shape == (2, 2) and not axes[0, 1].get_visible()
    assert (axes[1, 0].get_xlabel(), axes[1, 0].get_ylabel()) == ("height", "rate")
    draws = posterior.sample(4000, seed=1).numpy()
    outer, inner = (max(path.to_polygons(), key=len) for path in axes[1, 0].collections[0].get_paths())
    assert Path(outer).contains_points(draws).mean() == pytest.approx(0.95, abs=0.02)
    assert Path(inner).contains_points(draws).mean() == pytest.approx(0.68, abs=0.04)
    with pytest.raises(ValueError, match="no free parameter 'tau'"):
        lb.plots.corner(posterior, ["tau"])
