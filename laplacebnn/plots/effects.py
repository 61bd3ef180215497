"""The partial dependence of the predicted mean on one column."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy import ndarray

from laplacebnn.core.errors import check_level
from laplacebnn.core.runtime import differentiable
from laplacebnn.plots.canvas import category_axes, label_dates, labelled_axes, legend, series_style, set_literal_label
from laplacebnn.plots.fitted import FittedView
from laplacebnn.questions.asked import Varied, ask, days_as_dates

#: The most values of a number at which the mean is found, and the most levels of a category.
POINTS = 30
#: A number with at most this many values is drawn as points.
FEW_VALUES = 6


@differentiable()
def effect(
    fitted: Any, X: Any, column: Any, *, level: float = 0.95, output: Any = None, ax: Axes | None = None
) -> Axes:
    """Plot the partial dependence: the mean prediction over the rows of X, as one column is set to each of its values.

    The band is the interval of that mean, with no noise. Ticks along the axis mark the column's deciles. Like
    `lb.effect`, this describes the fitted function, and is causal only if the design makes it so.

    Parameters
    ----------
    fitted : a posterior of any method, or a fitted estimator
    X : data frame or array [rows, columns]
        The time is that of predicting 30 such tables, so pass a sample of a long one.
    column : str or int
        A name, or an index into the last axis. A category shows its 30 most common levels.
    level : float
        The probability of the band.
    output : int or label, optional
        The one output or class to draw. By default all are drawn, or of two classes the second.
    ax : matplotlib Axes, optional
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=(40, 2))
    >>> y = 2 * x[:, 0] + 0.1 * np.sin(50 * x[:, 1])
    >>> post = lb.fit(lb.Model(lb.mlp(2, (), 1, seed=0)), (x, y))
    >>> lb.plots.effect(post, x, 0).get_xlabel()
    'x0'
    """
    check_level("level", level)
    is_classifier = FittedView(fitted).is_classifier
    asked = ask(fitted, X, trials=None, exposure=None, group=None, position=None)
    varied = asked.varied(column)
    grid = _grid(varied)
    share = 1 / len(varied.values)
    rows = [varied.sum_at((_set_to(varied, value), share)).summarise(level).numpy() for value in grid]
    means, _, lowers, uppers = np.stack(rows, 2).clip(*((0, 1) if is_classifier else (-np.inf, np.inf)))
    labels = asked.labels or list(range(len(means)))
    shown = _shown(labels, output, is_classifier)
    measure = "mean probability" if is_classifier else "mean prediction"
    if len(shown) == 1 < len(labels):
        measure += f" of {labels[shown[0]]}" if is_classifier else f" of output {shown[0]}"
    measure += f", with its {100 * level:g}% interval"

    if varied.step is None:
        ax = category_axes(ax, measure, varied.name, [str(value) or "(missing)" for value in grid])
    else:
        ax = labelled_axes(ax, varied.name, measure)
    along = days_as_dates(grid) if varied.is_date else grid
    for place, index in enumerate(shown):
        style = series_style(place)
        bars = np.stack([means[index] - lowers[index], uppers[index] - means[index]]).clip(min=0)
        if varied.step is None:
            heights = np.arange(len(grid)) + 0.5 * ((place + 0.5) / len(shown) - 0.5)
            line = ax.errorbar(means[index], heights, xerr=bars, linestyle="", **style)[0]
        elif len(grid) <= FEW_VALUES:
            line = ax.errorbar(along, means[index], yerr=bars, linestyle=":", **style)[0]
        else:
            (line,) = ax.plot(along, means[index], color=style["color"])
            ax.fill_between(along, lowers[index], uppers[index], color=style["color"], alpha=0.25, linewidth=0)
        set_literal_label(line, str(labels[index]))
    if varied.step is not None:
        _finish_axis(ax, varied, grid)
    elif len(shown) > 1:
        ax.set_ylim(top=-1.1)  # room for the legend, which does not avoid bars
    if len(shown) > 1:
        legend(ax, columns=min(len(shown), 4) if varied.step is None else 1 + len(shown) // 8)
    return ax


def _grid(varied: Varied) -> ndarray:
    """Return the values at which the mean is found."""
    present = varied.values if varied.step is None else varied.values[~np.isnan(varied.values)]
    distinct, counts = np.unique(present, return_counts=True)
    if not len(distinct):
        raise ValueError(f"{varied.name!r} is missing in every row of X, so there is no range to draw.")
    if varied.step is None or len(distinct) <= POINTS:
        return distinct[np.sort((-counts).argsort(kind="stable")[:POINTS])]
    # Halfway between even steps and quantiles, so that a skewed column has points in its bulk and in its tail.
    places = (counts.cumsum() - counts[0]) / (counts.sum() - counts[0]) + (distinct - distinct[0]) / np.ptp(distinct)
    return np.unique(distinct[places.searchsorted(np.linspace(0, places[-1], POINTS))])


def _set_to(varied: Varied, value: Any) -> Any:
    """Return the value for every row. Over a long span each keeps its weekday and hour, which would alias."""
    if not (varied.is_date and np.nanmax(varied.values) - np.nanmin(varied.values) > 3 * POINTS):
        return value
    first = np.clip(value - 3.5, np.nanmin(varied.values), np.nanmax(varied.values) - 7)
    return first + np.nan_to_num((varied.values - first) % 7)


def _shown(labels: list[Any], output: Any, is_classifier: bool) -> list[int]:
    if output is None:
        return [1] if is_classifier and len(labels) == 2 else list(range(len(labels)))
    if output not in labels:
        raise ValueError(f"There is no output {output!r}. Choose one of {labels[:20]}.")
    return [labels.index(output)]


def _finish_axis(ax: Axes, varied: Varied, grid: ndarray) -> None:
    if len(grid) > FEW_VALUES:
        deciles = np.nanquantile(varied.values, np.linspace(0.1, 0.9, 9))
        deciles = days_as_dates(deciles) if varied.is_date else deciles
        ax.vlines(deciles, 0, 0.025, transform=ax.get_xaxis_transform(), color="black", linewidth=0.8)
    elif not varied.is_date:
        ax.set_xticks(grid)
    if varied.is_date:
        label_dates(ax)
