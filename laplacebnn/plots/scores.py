"""Plots of how well models do: their calibration on test rows, and a column of a table of results."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy import ndarray

from laplacebnn.core.errors import check_choice, check_count
from laplacebnn.data.inputs import class_indices
from laplacebnn.data.targets import links_for
from laplacebnn.plots.arguments import to_numpy, unpack_xy
from laplacebnn.plots.canvas import (
    BLUE,
    GREY,
    LITERAL_TEXT,
    category_axes,
    labelled_axes,
    legend,
    series_style,
    set_literal_label,
)
from laplacebnn.plots.fitted import FittedView
from laplacebnn.prediction.scores import BINS, coverage, labelled_probs, reliability, weighted_mean

#: The levels of the intervals whose coverage is plotted.
INTERVAL_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
#: The axis label for each column of a table of results.
AXIS_LABELS = {
    "log_likelihood": "mean test log-likelihood (nats; higher is better)",
    "log_evidence": "log evidence (nats; higher is better)",
    "ln_z": "log evidence, or its lower bound (nats)",
    "behind": "log evidence behind the best (nats)",
    "leave_one_out": "leave-one-out log density (nats; higher is better)",
    "rmse": "test RMSE (lower is better)",
    "coverage": "coverage of the 95% interval",
    "accuracy": "test accuracy (higher is better)",
    "calibration_error": "calibration error (lower is better)",
    "distance": "KL divergence from the reference (nats; lower is better)",
    "seconds": "time to fit (seconds)",
    "gamma": "well-determined weights, gamma",
}


def _wilson_bars(n: ndarray, p: ndarray) -> ndarray:
    """Return the distances [2, points] down and up to the ends of Wilson's 95% interval for frequencies p of n targets.

    Unlike the normal approximation, it stays wide for a bin of few rows.
    """
    z_squared = 1.96**2
    midpoint = (n * p + z_squared / 2) / (n + z_squared)
    half_width = np.sqrt(z_squared * (n * p * (1 - p) + z_squared / 4)) / (n + z_squared)
    return np.stack([p - midpoint + half_width, midpoint + half_width - p]).clip(min=0)


def _reliability_curve(view: FittedView, x: Any, y: Any, bins: int) -> Sequence[ndarray]:
    """Return the number of targets, their predicted probability and the observed frequency, by bin or by level."""
    predictive = view.predictive(x, **links_for(view.fitted, y))
    if not view.is_classifier:
        covered = [coverage(predictive, y, level) for level in INTERVAL_LEVELS]
        counts = np.array([float(weights.sum()) for _, weights in covered])
        return counts, np.array(INTERVAL_LEVELS), np.array([weighted_mean(*pair) for pair in covered])
    if view.is_estimator and view.fitted.has_class_labels:
        y = class_indices(y, view.fitted.classes_.tolist())
    return [to_numpy(values) for values in reliability(*labelled_probs(predictive, y), bins)]


def calibration(fitted: Any, data: Any, *, bins: int = BINS, ax: Axes | None = None) -> Axes:
    """Plot observed frequency against predicted probability, with 95% error bars. Below the diagonal is overconfident.

    For classes, this is the accuracy of the most probable class in each bin of its probability. For numbers, it is the
    fraction of the targets inside the central interval of each level.

    Parameters
    ----------
    fitted : a posterior of any method or a fitted estimator, or a dict of names to several
    data : (x, y)
        Rows that were held out of the fit. A posterior that was fitted with a group or a position is given theirs.
    bins : int
        For classes, how many equal bins divide the probabilities from 0 to 1.
    ax : matplotlib Axes, optional
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> y = 2 * x + 0.1 * torch.sin(50 * x)
    >>> post = lb.fit(lb.Model(lb.mlp(1, (), 1, seed=0)), (x, y))
    >>> lb.plots.calibration(post, (x, y)).get_ylabel()
    'coverage'
    """
    check_count("bins", bins)
    x, y = unpack_xy(data)
    named = fitted if isinstance(fitted, Mapping) else {"observed": fitted}
    views = {name: FittedView(model) for name, model in named.items()}
    kinds = {view.is_classifier for view in views.values()}
    if len(kinds) != 1:
        raise ValueError("Pass at least one model, and either all of classes or all of numbers.")
    (is_classifier,) = kinds
    curves = [_reliability_curve(view, x, y, bins) for view in views.values()]

    xlabel = "probability of the likeliest class" if is_classifier else "level of the interval"
    ax = labelled_axes(ax, xlabel, "accuracy" if is_classifier else "coverage")
    for index, (name, (counts, predicted, observed)) in enumerate(zip(views, curves)):
        style = series_style(index)
        (line,) = ax.plot(predicted, observed, markersize=5, linewidth=0 if is_classifier else 1.2, **style)
        ax.errorbar(predicted, observed, _wilson_bars(counts, observed), fmt="none", ecolor=style["color"], alpha=0.35)
        set_literal_label(line, str(name))
    ax.plot([0, 1], [0, 1], "--", color=GREY, linewidth=1, zorder=1, label="calibrated")
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    legend(ax)
    return ax


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _format_score(value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:,.4g}" if abs(value) < 1000 else f"{value:,.0f}"


def _annotation(row: Mapping[str, Any], column: str) -> str:
    """Return the text beside a row's dot: its value, and what else is needed to judge that value."""
    parts = [_format_score(row.get(column))]
    if column == "ln_z" and row.get("kind"):
        parts.append(row["kind"])
    if "gamma" in row and column != "gamma":
        parts.append(f"gamma {row['gamma']:,.1f}")
    if not row.get("converged", True):
        parts.append("not converged")
    return ", ".join(parts)


def comparison(table: Any, column: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot one column of a table from `compare` or `rank_models`, with a dot for each row.

    A hollow dot marks a fit that did not converge.

    Parameters
    ----------
    table : Table
    column : str, optional
        By default `log_likelihood`, or a ranking's `log_evidence`.
    ax : matplotlib Axes, optional
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> y = 2 * x + 0.1 * torch.sin(50 * x)
    >>> post = lb.fit(lb.Model(lb.mlp(1, (), 1, seed=0)), (x, y))
    >>> table = lb.compare({"line": post}, (x, y))
    >>> lb.plots.comparison(table, "rmse").get_xlabel()
    'test RMSE (lower is better)'
    """
    if not isinstance(table, Mapping) or not table or not all(isinstance(row, Mapping) for row in table.values()):
        raise TypeError(f"table must be what lb.compare or lb.rank_models returned, not this {type(table).__name__}.")
    rows = list(table.values())
    numeric_columns = list(dict.fromkeys(key for row in rows for key, value in row.items() if _is_number(value)))
    if column is None:
        column = numeric_columns[0] if numeric_columns else "log_likelihood"
    check_choice("column", column, numeric_columns)
    values = np.array([row.get(column) for row in rows], dtype=float)
    annotations = [_annotation(row, column) for row in rows]

    names = [str(name) for name in table]
    ax = category_axes(ax, AXIS_LABELS.get(column, column), getattr(table, "_label", "model"), names)
    # These are dots rather than bars, since a log-likelihood has no natural zero for a bar to start from.
    face_colours = [BLUE if row.get("converged", True) else "white" for row in rows]
    ax.scatter(values, range(len(rows)), s=45, facecolors=face_colours, edgecolors=BLUE, linewidths=1.5, zorder=3)
    ax.grid(True, axis="y", color="0.88")
    transform = ax.get_yaxis_transform()
    for index, text in enumerate(annotations):
        ax.text(1.02, index, text, transform=transform, va="center", fontsize="small", **LITERAL_TEXT)
    if column == "coverage":
        ax.axvline(0.95, color=GREY, linestyle="--", linewidth=1)
    finite = values[np.isfinite(values)]
    if column == "seconds" and len(finite) and 0 < 30 * finite.min() < finite.max():
        ax.set_xscale("log")
    ax.margins(x=0.08)
    return ax
