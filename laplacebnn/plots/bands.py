"""A predicted mean with its two intervals: one for that mean, and one for a new target."""

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from numpy import ndarray
from scipy import stats
from torch.distributions.transforms import identity_transform

from laplacebnn.likelihoods.general.mixture import OutputMixture
from laplacebnn.likelihoods.noise import has_gaussian_noise, target_transform
from laplacebnn.plots.arguments import to_numpy
from laplacebnn.plots.canvas import BLUE
from laplacebnn.plots.points import band_of_output
from laplacebnn.prediction.predictive import Predictive


class Band(NamedTuple):
    """The band of one output at N rows.

    Attributes
    ----------
    output : int
    level : float
    mean : ndarray [N]
    inner, outer : ndarray [2, N]
        The ends of the intervals of the mean, and of a new target.
    """

    output: int
    level: float
    mean: ndarray
    inner: ndarray
    outer: ndarray

    @classmethod
    def of(cls, fitted: Any, predictive: Predictive, output: int | None, level: float) -> "Band":
        """Return the band of a prediction that `fitted` made."""
        column, tables = band_of_output(predictive, output, level)
        mean, lower, upper = map(to_numpy, tables)
        if predictive.likelihood.is_classification:  # the interval is already that of the probability
            inner = np.stack([lower, upper])
        elif getattr(fitted, "has_dependent_rows", False) and has_gaussian_noise(predictive.likelihood):
            inner = _interval_without_noise(predictive, column, level, mean)
        else:
            variance = to_numpy(predictive.epistemic_variance).reshape(len(mean), -1)[:, column]
            half_width = _interval_half_width(fitted, level) * np.sqrt(variance)
            inner = np.stack([mean - half_width, mean + half_width])
        inner = inner.clip(np.minimum(lower, mean), np.maximum(upper, mean))
        return cls(column, level, mean, inner, np.stack([lower, upper]))

    def draw(self, ax: Axes, along: ndarray, with_noise: bool) -> None:
        """Draw the band against `along` [N], which may be in any order."""
        order = along.argsort(kind="stable")
        along = along[order]
        percent = f"{100 * self.level:g}%"
        style: dict[str, Any] = {"color": BLUE, "linewidth": 0}
        ax.plot(along, self.mean[order], color=BLUE, label="mean")
        ax.fill_between(along, *self.inner[:, order], alpha=0.3, label=f"{percent}, epistemic", **style)
        if with_noise:
            ax.fill_between(along, *self.outer[:, order], alpha=0.15, label=f"{percent}, with noise", **style)


def _interval_half_width(fitted: Any, level: float) -> float:
    """Return the half-width of the central interval in standard deviations, for a Gaussian or calibrated Student-t."""
    calibration = getattr(fitted, "calibration_", getattr(fitted, "calibration", None))
    dof = getattr(calibration, "dof", math.inf)
    return float(stats.t.ppf((1 + level) / 2, dof) * math.sqrt(1 - 2 / dof))


def _interval_without_noise(predictive: Predictive, column: int, level: float, mean: ndarray) -> ndarray:
    """Return the interval [2, N] of the mean where each row has its own tails, and perhaps no finite variance."""

    def without_noise(mixture: OutputMixture, rows: slice) -> OutputMixture:
        assert mixture.betas is not None
        result = copy.copy(mixture)
        result.betas = torch.full_like(mixture.betas, math.inf)
        return result

    _, tables = band_of_output(predictive.mapped(without_noise), column, level)
    centre, *ends = map(to_numpy, tables)
    if target_transform(predictive.likelihood) is identity_transform:
        return np.stack(ends)
    # Noise in the logarithm raises the mean by a factor.
    return np.stack(ends) * mean / centre
