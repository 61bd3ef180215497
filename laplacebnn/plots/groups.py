"""A panel for each group of rows, with its own curve beside the population's."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy import ndarray
from torch import Tensor

from laplacebnn.core.errors import check_level
from laplacebnn.core.messages import abridged
from laplacebnn.data.inputs import Inputs, as_inputs, column_names, count_rows, map_inputs, take_rows, tensors_of
from laplacebnn.data.labels import label_key
from laplacebnn.data.targets import Targets, check_same_order, variable_names
from laplacebnn.likelihoods.classification import has_separate_labels
from laplacebnn.model.model import Model
from laplacebnn.model.problem import check_columns
from laplacebnn.networks.inspection.tracing import find_input_cast
from laplacebnn.plots.arguments import as_matrix, to_numpy, unpack_xy
from laplacebnn.plots.bands import Band
from laplacebnn.plots.canvas import LITERAL_TEXT, VERMILION
from laplacebnn.plots.fitted import FittedView
from laplacebnn.plots.points import draw_points, output_targets, per_unit

#: The most panels that are drawn by default, and on request.
DEFAULT_PANELS = 20
MAX_PANELS = 100
GRID_POINTS = 100


class Curve(NamedTuple):
    """The inputs at which one group's curve is predicted, and their values [m] along the panel."""

    x: Inputs
    along: ndarray


def by_group(
    posterior: Any,
    data: Any,
    *,
    groups: Any = None,
    along: str | int | None = None,
    level: float = 0.95,
    output: int | None = None,
    figure: Figure | None = None,
) -> ndarray:
    """Plot a panel for each group: its points, its own curve and band, and the mean of the population.

    The band is as in `predictive_band`, and is conditioned on the group but not on any position. Separate parameters
    have no population, so each of their panels has its own range and scale.

    Parameters
    ----------
    posterior : of a fit whose `Targets` had a group
    data : (x, y)
        The rows to draw, where y is `Targets` with a group.
    groups : sequence of labels, optional
        The groups to draw, at most 100, in this order. By default they are the first 20 of the sorted labels.
    along : str or int, optional
        The name or the index of the column of x to plot along. By default it is the only one that varies within a
        group. The others keep the group's own values, and if those vary the curve joins the predictions at its rows.
    level : float
        The probability of the intervals.
    output : int, optional
        Which output to draw, if there are several.
    figure : matplotlib Figure, optional
        An empty figure to draw on.

    Returns
    -------
    array of Axes [groups]

    Examples
    --------
    >>> x = np.tile(np.arange(5.0), 4)
    >>> values = x + np.repeat([0.0, 3.0, 1.0, 5.0], 5) + 0.3 * np.sin(50 * np.arange(20))
    >>> y = lb.Targets(values, group=np.repeat(list("abcd"), 5))
    >>> line = lb.curve(lambda x, a, b: a + b * x, {"a": lb.Parameter(0.0, by_group="pooled"), "b": 1.0})
    >>> [ax.get_title() for ax in lb.plots.by_group(lb.fit(line, (x, y)), (x, y), groups=["d", "a"])]
    ['d', 'a']
    """
    view = FittedView(posterior)
    check_level("level", level)
    x, y = unpack_xy(data)
    inputs, labels = _read_rows(view, x, y)
    model = posterior.model
    every_group = _rows_by_label(labels)
    chosen = _chosen_groups(every_group, groups)
    table = torch.cat([as_matrix(tensor, "x") for tensor in tensors_of(inputs)], 1)
    names = _column_names(x, inputs, view.columns)
    column = _column_along(table, names, list(every_group.values()), along)
    is_pooled = not (model.by_group and model.by_group.separate)
    curves = _curves(model, inputs, table, column, list(chosen.values()), is_pooled)
    bands = []
    for label, curve in zip(chosen, curves):
        try:
            predictive = posterior.predictive(curve.x, group=label, progress=False)
        except ValueError as error:
            raise ValueError(f"The curve of the group {label!r} cannot be predicted: {error}") from error
        bands.append(Band.of(posterior, predictive, output, level))
    output = bands[0].output
    n_outputs = predictive.mean[0].numel()
    population = _population_means(posterior, curves, output) if is_pooled else None
    targets, y_name = output_targets(y, len(table), output, n_outputs)
    targets, unit = per_unit(targets)

    figure, axes = _panels(figure, len(chosen), shares_scale=is_pooled)
    for index, (ax, (label, rows)) in enumerate(zip(axes, chosen.items())):
        bands[index].draw(ax, curves[index].along, with_noise=not (unit or view.is_classifier))
        if population is not None:
            order = curves[index].along.argsort(kind="stable")
            ax.plot(curves[index].along[order], population[index][order], "--", color=VERMILION, label="population")
        draw_points(ax, table[rows, column], targets[rows], view.likelihood)
        ax.set_title(str(label), fontsize="medium", **LITERAL_TEXT)
    ylabel = y_name or ("y" if n_outputs == 1 else f"output {output}")
    note = f"   ({len(chosen)} of {len(every_group):,} groups)" if len(chosen) < len(every_group) else ""
    _label_figure(figure, axes, names[column] + note, ylabel + unit)
    return axes


def _read_rows(view: FittedView, x: Any, y: Any) -> tuple[Inputs, list[Any]]:
    """Return the inputs and each row's label, if the fit and the rows both have groups."""
    if "group" not in getattr(view.fitted, "links", ()):
        raise ValueError("The fit was given no group. Fit with lb.Targets(y, group=labels), or use predictive_band.")
    if view.is_classifier and not has_separate_labels(view.likelihood):
        raise ValueError("The panels are for numbers and for Bernoulli labels, but these are classes. Use calibration.")
    labels = y.group if isinstance(y, Targets) else None
    if labels is None:
        raise ValueError("data's y has no group. Pass (x, lb.Targets(y, group=labels)).")
    check_same_order(x, y)
    check_columns(view.fitted.model.columns, column_names(x))
    inputs = map_inputs(lambda tensor: tensor.detach().cpu(), as_inputs(x))
    if count_rows(inputs) != len(labels):
        raise ValueError(f"data's y has {len(labels)} rows, but its x has {count_rows(inputs)}.")
    return inputs, labels


def _rows_by_label(labels: list[Any]) -> dict[Any, list[int]]:
    """Return each group's rows, in the order of the labels."""
    rows: dict[Any, list[int]] = {}
    for row, label in enumerate(labels):
        rows.setdefault(label, []).append(row)
    return {label: rows[label] for label in sorted(rows, key=_natural_order)}


def _natural_order(label: Any) -> list[Any]:
    """Return a key that puts numbers before text, and "site 2" before "site 10"."""
    if not isinstance(label, str):
        return [False, label]
    parts = re.split(r"(\d+)", label)
    return [True, *(int(part) if index % 2 else part for index, part in enumerate(parts))]


def _chosen_groups(every_group: dict[Any, list[int]], groups: Any) -> dict[Any, list[int]]:
    if groups is None:
        return dict(list(every_group.items())[:DEFAULT_PANELS])
    known = {str(label): label for label in every_group}
    is_one_label = isinstance(groups, str | bytes) or not np.iterable(groups)
    chosen = {}
    for given in [groups] if is_one_label else groups:
        if (label := known.get(label_key(given))) is None:
            raise ValueError(f"data has no group {label_key(given)!r}. Its labels are {abridged(known)}.")
        chosen[label] = every_group[label]
    if not 0 < len(chosen) <= MAX_PANELS:
        raise ValueError(f"The plot shows 1 to {MAX_PANELS} groups, not {len(chosen)}. Pass other groups.")
    return chosen


def _column_names(x: Any, inputs: Inputs, fitted_on: Sequence[str]) -> list[str]:
    """Return a name for each column of the inputs, when they are laid side by side."""
    widths = [tensor[0].numel() for tensor in tensors_of(inputs)]
    given = list(inputs) if isinstance(inputs, dict) else variable_names(x) or fitted_on
    if len(given) == sum(widths):
        return list(map(str, given))
    return ["x"] if sum(widths) == 1 else [f"x{index}" for index in range(sum(widths))]


def _varies(rows: Tensor) -> Tensor:
    return (rows != rows[0]).any(0)


def _column_along(table: Tensor, names: list[str], groups: list[list[int]], along: str | int | None) -> int:
    if along is None:
        varying = torch.stack([_varies(table[rows]) for rows in groups]).any(0).nonzero()[:, 0].tolist()
        if len(names) == 1 or len(varying) == 1:
            return varying[0] if varying else 0
    elif along in names:
        return names.index(along)
    elif isinstance(along, int | np.integer) and 0 <= along < len(names):
        return int(along)
    fault = "x has several columns to plot along" if along is None else f"x has no column {along!r}"
    raise ValueError(f"{fault}. Pass along= with one of {abridged(map(repr, names))}, or with its index.")


def _curves(
    model: Model, inputs: Inputs, table: Tensor, column: int, groups: list[list[int]], shares_range: bool
) -> list[Curve]:
    """Return where to predict each group: on a grid where one can be made, and otherwise at its own rows."""
    ends = np.cumsum([tensor[0].numel() for tensor in tensors_of(inputs)])
    index = int(ends.searchsorted(column, side="right"))
    cast, _ = find_input_cast(model.function, model.weights, inputs)
    takes_fractions = tensors_of(cast(inputs))[index].is_floating_point()
    if getattr(model.function, "casts_integers", False):
        takes_fractions |= tensors_of(inputs)[index].dtype != torch.bool
    every_value = table[np.concatenate(groups), column]
    curves = []
    for rows in groups:
        varies = _varies(table[rows])
        if not takes_fractions or model.function.rows_interact or varies.sum() > varies[column]:
            curves.append(Curve(take_rows(inputs, rows), to_numpy(table[rows, column])))
            continue
        span = every_value if shares_range or not varies[column] else table[rows, column]
        grid = torch.linspace(span.min(), span.max(), GRID_POINTS, dtype=torch.float64)
        repeated = take_rows(inputs, [rows[0]] * GRID_POINTS)
        curves.append(Curve(_with_column(repeated, index, column - int(ends[index]), grid), to_numpy(grid)))
    return curves


def _with_column(x: Inputs, index: int, column: int, values: Tensor) -> Inputs:
    """Return `x` with these values in one column of its tensor of this `index`."""
    old = tensors_of(x)[index]
    new = old.reshape(len(old), -1).to(torch.float64, copy=True)
    new[:, column] = values
    return map_inputs(lambda tensor: new.view(old.shape) if tensor is old else tensor, x)


def _population_means(posterior: Any, curves: list[Curve], output: int) -> list[ndarray]:
    """Return the mean of a new group along each curve."""

    def mean_at(x: Inputs) -> ndarray:
        return to_numpy(posterior.predictive(x, progress=False).mean).reshape(count_rows(x), -1)[:, output]

    if posterior.model.function.rows_interact:
        return [mean_at(curve.x) for curve in curves]
    # A new group can be a mixture of many, so one prediction for all the curves is far quicker.
    joined = map_inputs(lambda *tensors: torch.cat(tensors), *(curve.x for curve in curves))
    return np.split(mean_at(joined), np.cumsum([len(curve.along) for curve in curves[:-1]], dtype=int))


def _panels(figure: Figure | None, count: int, shares_scale: bool) -> tuple[Figure, ndarray]:
    """Return the figure and `count` axes, in a grid that is a little wider than it is high."""
    rows = math.ceil(count / math.ceil(math.sqrt(1.25 * count)))
    columns = math.ceil(count / rows)
    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=(max(6.4, 0.6 + 2.1 * columns), max(3.2, 1 + 1.7 * rows)), layout="constrained")
    elif not hasattr(figure, "supxlabel"):
        raise TypeError(f"figure must be a matplotlib Figure, or None for a new one, not {type(figure).__name__}.")
    axes = figure.subplots(rows, columns, sharex=shares_scale, sharey=shares_scale, squeeze=False).ravel()
    for index, ax in enumerate(axes):
        ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        ax.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        ax.tick_params(labelsize="small")
        if index >= count:
            ax.remove()
            axes[index - columns].tick_params(labelbottom=True)
    return figure, axes[:count]


def _label_figure(figure: Figure, axes: ndarray, xlabel: str, ylabel: str) -> None:
    """Name the axes once for all the panels, and give them one legend."""
    figure.supxlabel(xlabel, fontsize="medium", **LITERAL_TEXT)
    figure.supylabel(ylabel, fontsize="medium", **LITERAL_TEXT)
    handles = {label: handle for ax in axes for handle, label in zip(*ax.get_legend_handles_labels())}
    # Only a constrained layout makes room outside the panels, and others take this as the top of the figure.
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=5, fontsize="small", frameon=False)
