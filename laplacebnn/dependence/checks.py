"""Refusing links that a model cannot use, and choosing the correlation of those that it can."""

import numpy as np
from numpy import ndarray

from laplacebnn.dependence.rows import Rows
from laplacebnn.dependence.whitening import along_position
from laplacebnn.likelihoods.correlations import AR, Correlation, Matern
from laplacebnn.likelihoods.noise import has_gaussian_noise, needs_sigma
from laplacebnn.model.model import Model


def correlation_of(model: Model, rows: Rows) -> Correlation | None:
    """Return the correlation that the evidence is to choose, if any, once the rows are seen to suit it."""
    if rows.position is None and rows.covariance is None:
        return None
    link = "covariance" if rows.position is None else "position"
    likelihood = model.likelihood
    if not has_gaussian_noise(likelihood):
        raise ValueError(
            f"{link} makes the noise correlated, which needs Gaussian() or LogNormal(), and not "
            f"{type(likelihood).__name__}. group works under any likelihood."
        )
    y = rows.y
    if y.censored is not None or (y.weight is not None and (y.weight != 1).any()):
        raise ValueError(
            f"With {link}, a row is either measured whole or left out by a weight of 0. Leave out limits and other "
            "weights, or use group, which takes them."
        )
    if y.sigma is not None and y.shape[1] > 1:
        raise ValueError(f"With {link}, known errors need a single output. Fit each output on its own.")
    if rows.covariance is not None and (rows.covariance[rows.groups != rows.groups[:, None]] != 0).any():
        raise ValueError("covariance links rows of different groups. Set those entries to 0, or leave group out.")
    if rows.position is None:
        return None
    if needs_sigma(likelihood):
        raise ValueError("An infinite beta leaves no noise for position to correlate. Use Gaussian(), or leave it out.")
    correlation = getattr(likelihood, "correlation", None) or Matern()
    if isinstance(correlation, AR):
        _check_steps(correlation, rows)
    return correlation


def check_whole(position: ndarray) -> None:
    remedy = "Count the steps of the series, or use Matern(0.5), which takes any positions."
    if position.shape[1] > 1:
        raise ValueError(f"AR needs one position for each row, but it has {position.shape[1]} columns. Use Matern.")
    if (fractional := position[position != position.round()]).size:
        raise ValueError(f"AR needs whole numbers, but position holds the fractional {fractional[0]:.10g}. {remedy}")


def _check_steps(correlation: AR, rows: Rows) -> None:
    assert rows.position is not None
    check_whole(rows.position)
    order, gaps = along_position(rows)
    if not gaps.all():
        repeated = rows.position[order][gaps.argmin(), 0]
        where = f" in the group {rows.labels[rows.groups[gaps.argmin()]]!r}" if rows.labels else ""
        raise ValueError(
            f"AR needs distinct positions, but position {repeated:.0f} is repeated{where}. "
            "Give each series its own group, or use Matern(0.5), which takes repeats."
        )
    least = min(rows.data.all_gather([gaps.min()]))
    if correlation.order and 1 < least < np.inf:
        raise ValueError(
            f"AR counts steps of 1, but the nearest positions are {least:.0f} apart. Number the steps of the series, "
            "such as its weeks or months, or use Matern(0.5)."
        )
