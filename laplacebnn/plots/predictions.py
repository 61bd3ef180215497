"""Plots of what a model predicts, along one input or over two."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from numpy import ndarray

from laplacebnn.core.arrays import has_mask
from laplacebnn.core.errors import check_count
from laplacebnn.data.inputs import class_indices, column_names
from laplacebnn.data.targets import Targets, as_targets, in_order_of, variable_names
from laplacebnn.likelihoods.classification import has_separate_labels
from laplacebnn.plots.arguments import as_matrix, to_numpy, unpack_xy
from laplacebnn.plots.bands import Band
from laplacebnn.plots.canvas import label_dates, labelled_axes, legend, series_style, set_literal_label
from laplacebnn.plots.fitted import FittedView
from laplacebnn.plots.points import draw_points, output_targets, per_unit

#: The class probabilities at which the shading deepens.
CONTOUR_LEVELS = (0.5, 0.7, 0.9)


def _along(view: FittedView, x: Any, name: str) -> tuple[ndarray, Any]:
    """Return one column as numbers or dates [N], and as `FittedView.predictive` takes it."""
    if view.is_estimator and (dated := view.fitted.read_dates(x)) is not None:
        return dated
    values = as_matrix(x, name)
    if values.shape[1] != 1:
        raise ValueError(f"A band runs along one input, but {name} has {values.shape[1]} columns. Try effect.")
    return to_numpy(values[:, 0]), values


def predictive_band(
    fitted: Any,
    x: Any,
    *,
    data: Any = None,
    group: Any = None,
    position: Any = None,
    level: float = 0.95,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the predictive mean along one input, with an interval for that mean and an interval for a new target.

    Parameters
    ----------
    fitted : a posterior of any method, or a fitted `BayesianMLPRegressor`
    x : one column, in any order
        Where to predict. For an estimator it may hold dates.
    data : (x, y), optional
        Points to draw as well. `Targets` show their sigma as bars, and their limits as arrowheads.
    group, position : optional
        Those of the rows of x, as `predictive` takes them after a fit to dependent rows. With positions beyond the
        data the band is a forecast's.
    level : float
        The probability of both intervals. The outer is `Predictive.interval`. The inner is from the epistemic
        variance, and is clipped to stay inside the outer.
    output : int, optional
        Which output to draw, if there are several.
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
    >>> lb.plots.predictive_band(post, torch.linspace(-2, 2, 50), data=(x, y)).get_xlabel()
    'x'
    """
    view = FittedView(fitted)
    if view.is_classifier:
        raise ValueError("A band is for numbers, and this model predicts classes. Use class_contours or calibration.")
    along, inputs = _along(view, x, "x")
    predictive = view.predictive(inputs, column_names(x), **in_order_of(x, group=group, position=position))
    n_outputs = predictive.mean[0].numel()
    band = Band.of(fitted, predictive, output, level)
    xlabel = (view.columns or variable_names(x) or ("x",))[0]
    ylabel = "y" if n_outputs == 1 else f"output {band.output}"
    unit = ""
    if data is not None:
        data_x, data_y = unpack_xy(data)
        data_x = _along(view, data_x, "data's x")[0]
        data_y, y_name = output_targets(data_y, len(data_x), band.output, n_outputs)
        data_y, unit = per_unit(data_y)
        ylabel = (y_name or ylabel) + unit

    ax = labelled_axes(ax, xlabel, ylabel)
    # The noise of a share or a rate differs from row to row.
    band.draw(ax, along, with_noise=not unit)
    if data is not None:
        draw_points(ax, data_x, data_y, view.likelihood)
    if along.dtype.kind == "M":
        label_dates(ax)
    legend(ax)
    return ax


def class_contours(
    fitted: Any,
    x: Any,
    y: Any = None,
    *,
    classes: Sequence[Any] | None = None,
    margin: float = 0.25,
    resolution: int = 80,
    ax: Axes | None = None,
) -> Axes:
    """Shade where each class has a probability over 0.5, 0.7 and 0.9, and draw the decision boundary in black.

    Parameters
    ----------
    fitted : a posterior of any method, or a fitted `BayesianMLPClassifier`
    x : two columns
        The picture covers these rows.
    y : labels, optional
        With them, the rows are drawn as points.
    classes : sequence, optional
        A name for each class. y may hold these names, or the labels of the fit.
    resolution : int
        The number of grid points along each side.
    margin : float
        How far the picture reaches beyond the rows on each side, as a share of their range.
    ax : matplotlib Axes, optional
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=(30, 2))
    >>> y = x[:, 0] + np.sin(50 * x[:, 1]) > 0
    >>> post = lb.fit(lb.Model(lb.mlp(2, (), 1, seed=0), lb.Bernoulli()), (x, y))
    >>> lb.plots.class_contours(post, x, y, resolution=20).get_xlabel()
    'x0'
    """
    view = FittedView(fitted)
    if not view.is_classifier:
        raise ValueError("Contours are for classes, and this model predicts numbers. Use predictive_band.")
    points = to_numpy(as_matrix(x, "x"))
    if points.shape[1] != 2:
        raise ValueError(f"Contours lie over two inputs, but x has {points.shape[1]} column(s). Try calibration.")
    grid = _covering_grid(points, margin, resolution)
    probs = _class_probabilities(view, grid, column_names(x))
    fit_labels = fitted.classes_.tolist() if view.is_estimator else list(range(probs.shape[2]))
    names = fit_labels if classes is None else list(classes)
    if len(names) != len(fit_labels):
        raise ValueError(f"classes has {len(names)} names, but the model has {len(fit_labels)} classes.")
    # Without labels, no point belongs to any class, so none is drawn.
    point_classes = np.full(len(points), -1) if y is None else _point_classes(y, fit_labels, names)
    if len(point_classes) != len(points):
        raise ValueError(f"y has {len(point_classes)} rows, but x has {len(points)}.")

    xlabel, ylabel = column_names(x) or view.columns or ("x0", "x1")
    ax = labelled_axes(ax, xlabel, ylabel, height=4.8)
    for index, name in enumerate(names):
        style = series_style(index)
        _draw_class_region(ax, grid, probs, index, style["color"])
        members = points[point_classes == index]
        (dots,) = ax.plot(*members.T, linestyle="", markersize=5, markeredgecolor="white", markeredgewidth=0.4, **style)
        set_literal_label(dots, str(name))
    legend(ax, columns=1 + len(names) // 8)
    return ax


def _covering_grid(points: ndarray, margin: float, resolution: int) -> ndarray:
    """Return a grid [resolution, resolution, 2] over `points` [N, 2], wider by `margin` of their range on each side."""
    check_count("resolution", resolution, minimum=2)
    if not 0 <= margin < math.inf:
        raise ValueError(f"margin must be a finite fraction of the range, 0 or more, not {margin!r}.")
    low = points.min(0)
    high = points.max(0)
    # A constant column has no range, so its padding comes from its magnitude.
    padding = np.where(high > low, margin * (high - low), np.maximum(1, 0.1 * abs(low)))
    horizontal, vertical = np.linspace(low - padding, high + padding, resolution).T
    return np.stack(np.meshgrid(horizontal, vertical), -1)


def _class_probabilities(view: FittedView, grid: ndarray, names: Sequence[str] | None) -> ndarray:
    """Return each class's probability on the grid, [resolution, resolution, classes]."""
    probs = to_numpy(view.predictive(grid.reshape(-1, 2), names).probs).reshape(*grid.shape[:2], -1)
    if has_separate_labels(view.likelihood):
        if probs.shape[2] > 1:
            raise ValueError(f"Contours need one label a row, and this model predicts {probs.shape[2]}.")
        probs = np.concatenate([1 - probs, probs], 2)
    return probs


def _point_classes(y: Any, fit_labels: list[Any], names: list[Any]) -> ndarray:
    """Return the class index of each entry of `y`, which may hold the fit's labels or the user's names for them."""
    if isinstance(y, Targets) or has_mask(y):
        y = as_targets(y)
        observed = y.row_weights.cpu() > 0
        classes = np.full(len(y), -1)
        classes[observed.numpy()] = _point_classes(y.values.cpu()[observed], fit_labels, names)
        return classes
    try:
        return class_indices(y, fit_labels).numpy()
    except ValueError:
        if names is fit_labels:
            raise
    return class_indices(y, names).numpy()


def _draw_class_region(ax: Axes, grid: ndarray, probs: ndarray, index: int, colour: str) -> None:
    """Shade one class's probability, and outline the region where it is the most probable class."""
    coordinates = (grid[..., 0], grid[..., 1])
    prob = probs[..., index]
    shades = [to_rgba(colour, opacity) for opacity in (0.08, 0.18, 0.32)]
    # The top level is just over 1, so that rounding leaves no holes.
    ax.contourf(*coordinates, prob, levels=[*CONTOUR_LEVELS, 1.001], colors=shades)
    # The first level gets no line: with two classes it is the decision boundary, and with more its shading suffices.
    crossed = [level for level in CONTOUR_LEVELS[1:] if prob.min() < level < prob.max()]
    if crossed:
        lines = ax.contour(*coordinates, prob, levels=crossed, colors=colour, linewidths=0.7)
        ax.clabel(lines, fontsize="x-small")
    lead = prob - np.delete(probs, index, 2).max(2)
    if lead.min() < 0 < lead.max():
        ax.contour(*coordinates, lead, levels=[0], colors="black", linewidths=0.9)
