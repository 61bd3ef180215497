"""How well models do: their calibration on test rows, and a table of results."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from numpy import ndarray

from laplacebnn.core.errors import check_choice, check_count
from laplacebnn.likelihoods.categorical import Categorical
from laplacebnn.plots import canvas
from laplacebnn.plots.canvas import BLUE, GREY
from laplacebnn.plots.subjects import Subject, array, indices, pair
from laplacebnn.prediction.scores import BINS, labelled_probs, reliability

LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
TITLES = {
    "log_likelihood": "mean test log-likelihood (nats; higher is better)",
    "log_evidence": "log evidence (nats; higher is better)",
    "ln_z": "log evidence, or its lower bound (nats)",
    "behind": "log evidence behind the best (nats)",
    "rmse": "test RMSE (lower is better)",
    "coverage": "coverage of the 95% interval",
    "accuracy": "test accuracy (higher is better)",
    "calibration_error": "calibration error (lower is better)",
    "distance": "KL divergence from the reference (nats; lower is better)",
    "seconds": "time to fit (seconds)",
    "gamma": "well-determined weights, gamma",
}


class Curve(NamedTuple):
    """Of `counts` targets with a `claimed` probability, the `observed` share came true."""

    counts: ndarray
    claimed: ndarray
    observed: ndarray

    def errors(self) -> ndarray:
        """Down and up to the ends of Wilson's 95% interval, which stays wide for a bin of few rows."""
        z2, n, p = 1.96**2, self.counts, self.observed
        centre, reach = (n * p + z2 / 2) / (n + z2), np.sqrt(z2 * (n * p * (1 - p) + z2 / 4)) / (n + z2)
        return np.stack([p - centre + reach, centre + reach - p]).clip(min=0)


def _curve(subject: Subject, x: Any, y: Any, bins: int) -> Curve:
    predictive = subject.predictive(x)
    if subject.classifies:
        if subject.classes is not None and isinstance(subject.model.likelihood, Categorical):
            y = indices(y, subject.classes.tolist())
        return Curve(*map(array, reliability(*labelled_probs(predictive, y), bins)))
    y = predictive.targets(y)
    inside = [float(((lower <= y) & (y <= upper)).double().mean()) for lower, upper in map(predictive.interval, LEVELS)]
    return Curve(np.full(len(LEVELS), y.numel()), np.array(LEVELS), np.array(inside))


def calibration(fitted: Any, data: Any, *, bins: int = BINS, ax: Axes | None = None) -> Axes:
    """What came true against what was claimed, with 95% error bars. Below the diagonal is overconfident.

    For classes, the accuracy of the likeliest class in each bin of its probability. For numbers, the share of
    targets inside the central interval of each level.

    Parameters
    ----------
    fitted : a posterior of any method or a fitted estimator, or a dict of names to several
    data : (x, y)
        Rows that were held out of the fit.
    bins : int
        For classes, how many equal bins divide the probabilities from 0 to 1.
    """
    check_count("bins", bins)
    x, y = pair(data)
    given = fitted if isinstance(fitted, Mapping) else {"observed": fitted}
    subjects = {name: Subject(one) for name, one in given.items()}
    kinds = {subject.classifies for subject in subjects.values()}
    if len(kinds) != 1:
        raise ValueError("Pass at least one model, and either all of classes or all of numbers.")
    curves = {name: _curve(subject, x, y, bins) for name, subject in subjects.items()}

    classes = kinds.pop()
    labels = ("probability of the likeliest class", "accuracy") if classes else ("level of the interval", "coverage")
    ax = canvas.axes(ax, *labels)
    for index, (name, curve) in enumerate(curves.items()):
        look = canvas.style(index)
        (line,) = ax.plot(curve.claimed, curve.observed, markersize=5, linewidth=0 if classes else 1.2, **look)
        ax.errorbar(curve.claimed, curve.observed, curve.errors(), fmt="none", ecolor=look["color"], alpha=0.35)
        canvas.name(line, str(name))
    ax.plot([0, 1], [0, 1], "--", color=GREY, linewidth=1, zorder=1, label="calibrated")
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    canvas.legend(ax)
    return ax


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _note(row: Mapping[str, Any], column: str) -> str:
    value = row.get(column)
    remarks = [
        row.get("kind") if column == "ln_z" else None,
        f"gamma {row['gamma']:,.1f}" if "gamma" in row and column != "gamma" else None,
        None if row.get("converged", True) else "not converged",
    ]
    shown = "none" if value is None else f"{value:,.4g}" if abs(value) < 1000 else f"{value:,.0f}"
    return ", ".join([shown, *filter(None, remarks)])


def comparison(table: Any, column: str | None = None, *, ax: Axes | None = None) -> Axes:
    """One column of a table from `compare` or `rank_models`, as a dot a row. A hollow dot did not converge.

    Parameters
    ----------
    column : str, optional
        By default `log_likelihood`, or a ranking's `log_evidence`.
    """
    if not isinstance(table, Mapping) or not table or not all(isinstance(row, Mapping) for row in table.values()):
        raise TypeError(f"table must be what lb.compare or lb.rank_models returned, not this {type(table).__name__}.")
    rows = list(table.values())
    columns = list(dict.fromkeys(key for row in rows for key, value in row.items() if _is_number(value)))
    column = next(iter(columns), "log_likelihood") if column is None else column
    check_choice("column", column, columns)
    values = np.array([row.get(column) for row in rows], dtype=float)
    notes = [_note(row, column) for row in rows]

    # Dots and not bars, since a log-likelihood has no zero to measure a length from.
    ax = canvas.listed_axes(ax, TITLES.get(column, column), getattr(table, "_label", "model"), list(map(str, table)))
    faces = [BLUE if row.get("converged", True) else "white" for row in rows]
    ax.scatter(values, range(len(rows)), s=45, facecolors=faces, edgecolors=BLUE, linewidths=1.5, zorder=3)
    ax.grid(True, axis="y", color="0.88")
    where = ax.get_yaxis_transform()
    for place, note in enumerate(notes):
        ax.text(1.02, place, note, transform=where, va="center", fontsize="small", **canvas.PLAIN)
    if column == "coverage":
        ax.axvline(0.95, color=GREY, linestyle="--", linewidth=1)
    finite = values[np.isfinite(values)]
    if column == "seconds" and len(finite) and 0 < 30 * finite.min() < finite.max():
        ax.set_xscale("log")
    ax.margins(x=0.08)
    return ax
