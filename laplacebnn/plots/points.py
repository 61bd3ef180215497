"""Drawing the targets of one output, with what is known of each."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from laplacebnn.core.errors import check_count
from laplacebnn.data.targets import Targets, as_targets, variable_names
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.noise import target_transform
from laplacebnn.plots.arguments import as_matrix, to_numpy


def choose_output(output: int | None, n_outputs: int) -> int:
    """Return the index of the output to draw. It may be left out only if there is one output."""
    if output is None and n_outputs == 1:
        return 0
    if output is not None:
        check_count("output", output, minimum=0)
    if output is None or output >= n_outputs:
        raise ValueError(f"The model has {n_outputs} output(s). Choose one with output=, from 0 to {n_outputs - 1}.")
    return output


def output_targets(y: Any, rows: int, output: int, n_outputs: int) -> tuple[Targets, str | None]:
    """Return the targets [rows] of one output, and their name if they have one."""
    targets = as_targets(y if isinstance(y, Targets | np.ma.MaskedArray) else as_matrix(y, "data's y"))
    targets = targets.entrywise().map(lambda tensor: tensor.cpu().reshape(len(tensor), -1))
    if targets.shape != (rows, n_outputs):
        raise ValueError(f"data's y must have shape {(rows, n_outputs)}, not {tuple(targets.shape)}.")
    names = variable_names(y)
    return targets.map(lambda tensor: tensor[:, output]), names[output] if names else None


def draw_points(ax: Axes, x: Tensor, y: Targets, likelihood: Likelihood, baseline: Tensor | float = 0.0) -> None:
    """Draw each value less its baseline as a dot, with a bar of one sigma, and each limit as an arrowhead."""
    values = y.values.double()
    measured = y.is_measured
    ax.plot(
        to_numpy(x[measured]), to_numpy((values - baseline)[measured]), ".", color="black", markersize=4, label="data"
    )
    if y.sigma is not None:
        ends = target_transform(likelihood)(target_transform(likelihood).inv(values) + torch.stack([-y.sigma, y.sigma]))
        ax.vlines(to_numpy(x[measured]), *to_numpy((ends - baseline)[:, measured]), color="black", linewidth=0.7)
    for limits, marker, label in ((y.left_censored, "v", "at most"), (y.right_censored, "^", "at least")):
        shown = None if limits is None else limits & (y.entry_weights > 0)
        if shown is not None and shown.any():
            style: dict[str, Any] = {
                "color": "black",
                "markerfacecolor": "none",
                "markersize": 5,
                "markeredgewidth": 0.8,
            }
            ax.plot(to_numpy(x[shown]), to_numpy((values - baseline)[shown]), marker, label=label, **style)
