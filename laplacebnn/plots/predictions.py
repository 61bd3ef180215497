"""What a model predicts, along one input or over two."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from scipy import special

from laplacebnn.core.errors import check_count
from laplacebnn.data.inputs import column_names
from laplacebnn.likelihoods.bernoulli import Bernoulli
from laplacebnn.plots import canvas
from laplacebnn.plots.canvas import BLUE
from laplacebnn.plots.subjects import Subject, array, indices, names_of, pair, table

LEVELS = (0.5, 0.7, 0.9)
SHADES = (0.08, 0.18, 0.32)


def _one_column(x: Any, name: str) -> torch.Tensor:
    values = table(x, name)
    if values.shape[1] != 1:
        raise ValueError(f"A band runs along one input, but {name} has {values.shape[1]} columns. Try calibration.")
    return values


def _half_width(fitted: Any, level: float) -> float:
    """Of the central interval, in standard deviations: a Gaussian's, or the calibrated Student-t's."""
    dof = getattr(getattr(fitted, "calibration_", getattr(fitted, "calibration", None)), "dof", math.inf)
    upper = (1 + level) / 2
    return float(special.ndtri(upper) if dof == math.inf else special.stdtrit(dof, upper) * math.sqrt(1 - 2 / dof))


def predictive_band(
    fitted: Any, x: Any, *, data: Any = None, level: float = 0.95, output: int | None = None, ax: Axes | None = None
) -> Axes:
    """The predictive mean along one input, the interval of that mean, and the interval of a new target.

    Parameters
    ----------
    fitted : a posterior of any method, or a fitted `BayesianMLPRegressor`
    x : one column, in any order
        Where to predict.
    data : (x, y), optional
        Points to draw as well.
    level : float
        The probability of both intervals. The outer is `Predictive.interval`. The inner is from the epistemic
        variance, and is cut where it would pass the outer.
    output : int, optional
        Which output to draw, if there are several.
    """
    subject = Subject(fitted)
    if subject.classifies:
        raise ValueError("A band is for numbers, and this model predicts classes. Use class_contours or calibration.")
    along = _one_column(x, "x").sort(0).values
    predictive = subject.predictive(along, column_names(x))
    outputs = predictive.mean[0].numel()
    if output is not None:
        check_count("output", output, minimum=0)
    if outputs > 1 if output is None else output >= outputs:
        raise ValueError(f"The model has {outputs} output(s). Choose one with output=, from 0 to {outputs - 1}.")
    column = output or 0
    parts = (predictive.mean, predictive.epistemic_variance, *predictive.interval(level))
    mean, epistemic, lower, upper = (array(part).reshape(len(along), -1)[:, column] for part in parts)
    reach = _half_width(fitted, level) * np.sqrt(epistemic)
    inner = np.clip([mean - reach, mean + reach], np.minimum(lower, mean), np.maximum(upper, mean))
    xlabel, ylabel = (subject.columns or names_of(x) or ("x",))[0], "y" if outputs == 1 else f"output {column}"
    if data is not None:
        x_seen, y_seen = pair(data)
        seen, targets = _one_column(x_seen, "data's x"), table(y_seen, "data's y")
        if targets.shape != (len(seen), outputs):
            raise ValueError(f"data's y must have shape {(len(seen), outputs)}, not {tuple(targets.shape)}.")
        ylabel = (names_of(y_seen) or [ylabel] * outputs)[column]

    ax, place, share = canvas.axes(ax, xlabel, ylabel), array(along[:, 0]), f"{100 * level:g}%"
    ax.plot(place, mean, color=BLUE, label="mean")
    ax.fill_between(place, inner[0], inner[1], color=BLUE, alpha=0.3, linewidth=0, label=f"{share}, epistemic")
    ax.fill_between(place, lower, upper, color=BLUE, alpha=0.15, linewidth=0, label=f"{share}, with noise")
    if data is not None:
        ax.plot(array(seen[:, 0]), array(targets[:, column]), ".", color="black", markersize=4, label="data")
    canvas.legend(ax)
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
    """Where each class has a probability over 0.5, 0.7 and 0.9, and in black where the likeliest class changes.

    Parameters
    ----------
    fitted : a posterior of any method, or a fitted `BayesianMLPClassifier`
    x : two columns
        The picture covers these rows, and `margin` times their range on each side.
    y : labels, optional
        With them, the rows are drawn as points.
    classes : sequence, optional
        A name for each class. y may hold these names, or the labels of the fit.
    resolution : int
        The grid's points along each side.
    """
    subject = Subject(fitted)
    if not subject.classifies:
        raise ValueError("Contours are for classes, and this model predicts numbers. Use predictive_band.")
    points = array(table(x, "x"))
    if points.shape[1] != 2:
        raise ValueError(f"Contours lie over two inputs, but x has {points.shape[1]} column(s). Try calibration.")
    check_count("resolution", resolution, minimum=2)
    if not 0 <= margin < math.inf:
        raise ValueError(f"margin must be a finite share of the range, 0 or more, not {margin!r}.")
    low, high = points.min(0), points.max(0)
    room = np.where(high > low, margin * (high - low), np.maximum(1, 0.1 * abs(low)))
    across, up = np.linspace(low - room, high + room, resolution).T
    grid = np.stack(np.meshgrid(across, up), -1).reshape(-1, 2)
    probs = array(subject.predictive(grid, column_names(x)).probs).reshape(resolution, resolution, -1)
    if isinstance(subject.model.likelihood, Bernoulli):
        if probs.shape[2] > 1:
            raise ValueError(f"Contours need one label a row, and this model predicts {probs.shape[2]}.")
        probs = np.concatenate([1 - probs, probs], 2)
    known = list(range(probs.shape[2])) if subject.classes is None else subject.classes.tolist()
    names = known if classes is None else list(classes)
    if len(names) != len(known):
        raise ValueError(f"classes has {len(names)} names, but the model has {len(known)} classes.")
    labels = np.full(len(points), -1) if y is None else _places(y, known, names)
    if len(labels) != len(points):
        raise ValueError(f"y has {len(labels)} rows, but x has {len(points)}.")

    xlabel, ylabel = column_names(x) or subject.columns or ("x0", "x1")
    ax = canvas.axes(ax, xlabel, ylabel, height=4.8)
    for index, label in enumerate(names):
        look = canvas.style(index)
        _shade(ax, across, up, probs[..., index], np.delete(probs, index, 2).max(2), look["color"])
        mine = points[labels == index]
        (dots,) = ax.plot(*mine.T, linestyle="", markersize=5, markeredgecolor="white", markeredgewidth=0.4, **look)
        canvas.name(dots, str(label))
    canvas.legend(ax, columns=1 + len(names) // 8)
    return ax


def _places(y: Any, known: list[Any], names: list[Any]) -> np.ndarray:
    try:
        return indices(y, known).numpy()
    except ValueError:
        if names is known:
            raise
    return indices(y, names).numpy()


def _shade(ax: Axes, across: np.ndarray, up: np.ndarray, own: np.ndarray, rival: np.ndarray, colour: str) -> None:
    ax.contourf(across, up, own, levels=[*LEVELS, 1.001], colors=[to_rgba(colour, shade) for shade in SHADES])
    # With two classes the line at 0.5 is the boundary. With more, its shading marks it well enough.
    if crossed := [level for level in LEVELS[1:] if own.min() < level < own.max()]:
        ax.clabel(ax.contour(across, up, own, levels=crossed, colors=colour, linewidths=0.7), fontsize="x-small")
    if (lead := own - rival).min() < 0 < lead.max():
        ax.contour(across, up, lead, levels=[0], colors="black", linewidths=0.9)
