"""Plots of a fit's residuals, and of its named parameters."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy import ndarray
from scipy import ndimage, special
from torch import Tensor
from torch.distributions.transforms import identity_transform

from laplacebnn.core.checks import fixed_noise
from laplacebnn.data.inputs import as_inputs, column_names, row_size, tensors_of
from laplacebnn.data.targets import Targets, links_for, variable_names
from laplacebnn.likelihoods.noise import has_gaussian_noise, target_transform
from laplacebnn.plots.arguments import to_numpy, unpack_xy
from laplacebnn.plots.canvas import BLUE, GREY, LITERAL_TEXT, labelled_axes
from laplacebnn.plots.fitted import FittedView
from laplacebnn.plots.points import band_of_output, draw_points, output_targets
from laplacebnn.prediction.parameters import PosteriorWithParameters, flattened
from laplacebnn.prediction.predictive import Predictive
from laplacebnn.prediction.scores import cdf_ranges

MAX_CORNER_PARAMETERS = 12


def residuals(
    fitted: Any, data: Any, *, level: float = 0.95, output: int | None = None, ax: Axes | None = None
) -> Axes:
    """Plot each target less its predicted mean, along x if that is one column, and otherwise along the mean.

    A pattern in the residuals shows what the model misses. Unless the noise is Gaussian and no row is censored, they
    are randomised quantile residuals (Dunn and Smyth 1996), which are standard normal if the model is right. After a
    fit to dependent rows the mean is that of each row's group, and correlated noise stays in the residuals.

    Parameters
    ----------
    fitted : a posterior of any method, or a fitted `BayesianMLPRegressor`
    data : (x, y)
        Under Gaussian noise, `Targets` show their sigma as bars.
    level : float
        The probability of the band.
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
    >>> lb.plots.residuals(post, (x, y)).get_ylabel()
    'y - mean'
    """
    view = FittedView(fitted)
    if view.is_classifier:
        raise ValueError("Residuals are for numbers, and this model predicts classes. Use calibration.")
    x, y = unpack_xy(data)
    # At its own position a training row's noise would be known, and leave no residual.
    own_group = {name: value for name, value in links_for(fitted, y).items() if name == "group"}
    predictive = fitted.predictive(x, **own_group).given(y.conditions if isinstance(y, Targets) else {})
    column, (mean, lower, upper) = band_of_output(predictive, output, level)
    targets, y_name = output_targets(y, len(mean), column, predictive.mean[0].numel())
    along = mean
    xlabel = "predicted mean"
    if not view.is_estimator and row_size(inputs := as_inputs(x)) == 1:
        along = tensors_of(inputs)[0].detach().cpu().double().flatten()
        xlabel = (column_names(x) or variable_names(x) or ("x",))[0]

    ylabel = f"{y_name or 'y'} - mean"
    likelihood = predictive.likelihood
    is_gaussian = has_gaussian_noise(likelihood) and target_transform(likelihood) is identity_transform
    if targets.censored is not None or not is_gaussian:
        ylabel = "quantile residual"
        values = _quantile_residuals(predictive, y)[:, column]
        targets = Targets.unchecked(values, {"weight": targets.entry_weights})
        mean = torch.zeros_like(mean)
        upper = mean + special.ndtri((1 + level) / 2)
        lower = -upper

    ax = labelled_axes(ax, xlabel, ylabel)
    order = along.argsort()
    grid, below, above = (to_numpy(values[order]) for values in (along, lower - mean, upper - mean))
    ax.fill_between(grid, below, above, color=BLUE, alpha=0.15, linewidth=0, label=f"{100 * level:g}% predicted")
    ax.axhline(0, color=BLUE, linewidth=1)
    draw_points(ax, along, targets, view.likelihood, baseline=mean)
    # Above the axes, since residuals fill them.
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, fontsize="small", frameon=False, borderaxespad=0)
    return ax


def _quantile_residuals(predictive: Predictive, y: Any) -> Tensor:
    """Return the normal quantile [N, C] of a draw from the range of the predicted cdf that each target allows."""
    low, high = (end.detach().cpu().reshape(len(end), -1) for end in cdf_ranges(predictive, predictive.read_targets(y)))
    levels = low + (high - low) * torch.special.ndtr(fixed_noise(low, *low.shape))
    return torch.special.ndtri(levels.clamp(1e-15, 1 - 1e-15))


def corner(posterior: Any, names: Sequence[str] | None = None, *, figure: Figure | None = None) -> ndarray:
    """Plot each named parameter's posterior, and below the diagonal each pair's, with contours around 68% and 95%.

    Parameters
    ----------
    posterior : of any method, for a curve, a model with `Prior(parameters=)`, or a `Density`
    names : sequence of str, optional
        The rows of `parameters()` to draw, at most 12. A vector's name stands for all its entries. By default they
        are all that are not fixed.
    figure : matplotlib Figure, optional
        An empty figure to draw on.

    Returns
    -------
    array of Axes [n, n]
        The axes above the diagonal are hidden.

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> y = 2 * x + 0.1 * torch.sin(50 * x)
    >>> line = lb.curve(lambda x, slope, offset: slope * x + offset, {"slope": 1.0, "offset": 0.0})
    >>> post = lb.fit(line, (x, y))
    >>> lb.plots.corner(post).shape
    (2, 2)
    """
    if not isinstance(posterior, PosteriorWithParameters):
        raise TypeError(f"Pass the posterior that lb.fit gave, not a {type(posterior).__name__}.")
    every_name, draws = flattened(posterior.parameter_draws())
    chosen = _chosen_entries(every_name, (draws != draws[0]).any(0).tolist(), names)
    columns = to_numpy(draws[:, chosen]).T
    table = posterior.parameters()
    ranges = [_range(column) for column in columns]

    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=(1 + 1.6 * len(chosen),) * 2, layout="constrained")
    axes = figure.subplots(len(chosen), len(chosen), sharex="col", squeeze=False)
    for (row, column), ax in np.ndenumerate(axes):
        if column > row:
            ax.set_visible(False)
            continue
        if row == column:
            _draw_marginal(ax, columns[row], ranges[row], table[every_name[chosen[row]]])
        else:
            _draw_pair(ax, columns[[column, row]], (ranges[column], ranges[row]))
            ax.yaxis.set_major_locator(MaxNLocator(4))
            ax.tick_params(labelleft=column == 0)
            ax.yaxis.get_offset_text().set_visible(column == 0)
            ax.set_ylabel(every_name[chosen[row]] if column == 0 else "", **LITERAL_TEXT)
        ax.xaxis.set_major_locator(MaxNLocator(3))
        ax.ticklabel_format(useOffset=False)
        ax.tick_params(labelsize="small")
        ax.tick_params(axis="x", labelrotation=45)
        ax.set_xlabel(every_name[chosen[column]] if row == len(chosen) - 1 else "", **LITERAL_TEXT)
    return axes


def _chosen_entries(every_name: list[str], varies: list[bool], names: Sequence[str] | None) -> list[int]:
    free = [index for index in range(len(every_name)) if varies[index]]
    chosen = free if names is None else []
    for name in [names] if isinstance(names, str) else names or ():
        matches = [index for index in free if name in (every_name[index], every_name[index].partition("[")[0])]
        if not matches:
            raise ValueError(f"There is no free parameter {name!r}. They are {[every_name[index] for index in free]}.")
        chosen += matches
    if not 0 < len(chosen) <= MAX_CORNER_PARAMETERS:
        raise ValueError(f"A corner plot shows 1 to {MAX_CORNER_PARAMETERS} parameters, not {len(chosen)}. Pass names.")
    return chosen


def _range(draws: ndarray) -> tuple[float, float]:
    """Return a range that holds all but the far tails, and ends at the last draw where a bound cuts them off."""
    low, high = np.quantile(draws, [0.01, 0.99])
    return max(draws.min(), low - (high - low) / 5), min(draws.max(), high + (high - low) / 5)


def _draw_marginal(ax: Axes, draws: ndarray, limits: tuple[float, float], row: dict[str, float]) -> None:
    ax.hist(draws, bins=min(40, max(5, int(len(draws) ** 0.5))), range=limits, color=BLUE, alpha=0.4)
    ax.axvline(row["estimate"], color=BLUE)
    for end in ("lower", "upper"):
        ax.axvline(row[end], color=GREY, linestyle=":", linewidth=1)
    ax.set(xlim=limits, yticks=[])


def _draw_pair(ax: Axes, draws: ndarray, limits: tuple[tuple[float, float], ...]) -> None:
    """Draw the contours of a smoothed histogram of draws [2, S], or the draws themselves if they are few."""
    if draws.shape[1] < 500:
        ax.plot(*draws, ".", color=BLUE, markersize=3)
    else:
        # Smoothing across a narrow ridge would widen it, so the histogram is taken where the draws are uncorrelated.
        center = np.median(draws, 1, keepdims=True)
        widths = np.diff(limits)
        scaled = (draws - center) / widths
        variances, directions = np.linalg.eigh(np.cov(scaled.clip(-1, 1)))
        root = directions * np.sqrt(variances.clip(min=1e-12))
        edges = np.linspace(-5, 5, 81)
        counts = np.histogramdd(np.linalg.solve(root, scaled).T, bins=[edges, edges])[0]
        density = ndimage.gaussian_filter(counts, 8 * draws.shape[1] ** (-1 / 6))
        ordered = np.sort(density.ravel())[::-1]
        inside = np.searchsorted(ordered.cumsum(), np.array((0.95, 0.68)) * ordered.sum())
        middles = (edges[1:] + edges[:-1]) / 2
        grid = np.tensordot(root * widths, np.meshgrid(middles, middles, indexing="ij"), 1) + center[..., None]
        levels = np.unique([*ordered[inside], 2 * ordered[0]])
        ax.contourf(*grid, density, levels=levels, colors=[to_rgba(BLUE, 0.25), to_rgba(BLUE, 0.6)])
    ax.set(xlim=limits[0], ylim=limits[1])
