"""Drawing the targets of one output, with what is known of each."""

from typing import Any

import torch
from matplotlib.axes import Axes
from numpy import ndarray
from torch import Tensor

from laplacebnn.core.arrays import has_mask
from laplacebnn.core.errors import check_count
from laplacebnn.data.targets import Targets, as_targets, variable_names
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.noise import target_transform
from laplacebnn.plots.arguments import as_matrix, to_numpy
from laplacebnn.prediction.predictive import Predictive


def band_of_output(predictive: Predictive, output: int | None, level: float) -> tuple[int, list[Tensor]]:
    """Return the index of the output to draw, and its mean and the ends of its interval, each [N] in float64.

    `output` may be left out only if there is one output.
    """
    n_outputs = predictive.mean[0].numel()
    if output is not None:
        check_count("output", output, minimum=0)
    if (output is None and n_outputs > 1) or (output or 0) >= n_outputs:
        raise ValueError(f"The model has {n_outputs} output(s). Choose one with output=, from 0 to {n_outputs - 1}.")
    column = output or 0
    tables = (predictive.mean, *predictive.interval(level))
    return column, [table.detach().cpu().double().reshape(len(table), -1)[:, column] for table in tables]


def output_targets(y: Any, rows: int, output: int, n_outputs: int) -> tuple[Targets, str | None]:
    """Return the targets [rows] of one output, and their name if they have one."""
    targets = as_targets(y if isinstance(y, Targets) or has_mask(y) else as_matrix(y, "data's y"))
    targets = targets.entrywise().map(lambda tensor: tensor.cpu().reshape(len(tensor), -1))
    if targets.shape != (rows, n_outputs):
        raise ValueError(f"data's y must have shape {(rows, n_outputs)}, not {tuple(targets.shape)}.")
    names = variable_names(y)
    return targets.map(lambda tensor: tensor[:, output]), names[output] if names else None


def draw_points(
    ax: Axes, x: Tensor | ndarray, y: Targets, likelihood: Likelihood, baseline: Tensor | float = 0.0
) -> None:
    """Draw each value less its baseline as a dot, with a bar of one sigma, and each limit as an arrowhead."""
    values = y.values.double()
    along = to_numpy(x) if isinstance(x, Tensor) else x
    heights = to_numpy(values - baseline)
    measured = y.is_measured.numpy()
    ax.plot(along[measured], heights[measured], ".", color="black", markersize=4, label="data")
    if y.sigma is not None:
        transform = target_transform(likelihood)
        ends = to_numpy(transform(transform.inv(values) + torch.stack([-y.sigma, y.sigma])) - baseline)
        ax.vlines(along[measured], *ends[:, measured], color="black", linewidth=0.7)
    if y.upper is not None and (spans := ((y.upper > values) & (y.entry_weights > 0)).numpy()).any():
        tops = to_numpy(y.upper - baseline)
        ax.vlines(along[spans], heights[spans], tops[spans], color="black", linewidth=1.5, alpha=0.5, label="between")
    for limits, marker, label in ((y.left_censored, "v", "at most"), (y.right_censored, "^", "at least")):
        if limits is not None and (shown := (limits & (y.entry_weights > 0)).numpy()).any():
            ax.plot(along[shown], heights[shown], marker, color="black", mfc="none", markersize=5, mew=0.8, label=label)


def per_unit(y: Targets) -> tuple[Targets, str]:
    """Return counts for one trial or an exposure of 1, which a prediction is for, and the words that say so."""
    if not y.conditions:
        return y, ""
    ((name, amount),) = y.conditions.items()
    widths = {} if y.width is None else {"width": y.width / amount}
    return y.with_values(y.values / amount, **widths), " per trial" if name == "trials" else " per unit of exposure"
