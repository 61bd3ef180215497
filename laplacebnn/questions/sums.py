"""`effect` and `total`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from laplacebnn.core.devices import CPU
from laplacebnn.core.errors import check_level
from laplacebnn.core.runtime import differentiable
from laplacebnn.data.inputs import as_tensor, check_finite
from laplacebnn.data.targets import check_same_order
from laplacebnn.prediction.parameters import ParameterTable
from laplacebnn.prediction.sums import Gaussians, Question, Term
from laplacebnn.priors.named import entry_names
from laplacebnn.questions.asked import Asked, Varied, ask


@differentiable()
def effect(
    fitted: Any,
    X: Any,
    column: Any,
    *,
    between: Any = None,
    level: float = 0.95,
    trials: Any = None,
    exposure: Any = None,
    group: Any = None,
) -> Any:
    """Return how much the predicted mean changes with one column, on average over the rows of X.

    This describes the fitted function. It is causal only if the design makes it so: if the column was assigned at
    random, or the other columns hold all that influences both it and the target.

    Parameters
    ----------
    fitted : a posterior of any method, or a fitted estimator
    X : data frame or array [rows, columns]
        The rows to average over, such as the training rows.
    column : str or int
        A name, or an index into the last axis.
    between : (first, second), optional
        Give the mean change when every row goes from the first value to the second. A category needs this. By default
        the result is the mean slope, for each unit of the column or each day, over the rows that have a value.
    level : float
        The probability of the central interval.
    trials, exposure, group : optional
        Those of each row, as in `predictive`. With no group the effect is that in the population of groups.

    Returns
    -------
    dict, or Table
        The `estimate`, `std`, `lower` and `upper`, in the units of y. Several outputs give a table of such rows, and so
        do classes, for which it is the change of each probability.

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=(40, 2))
    >>> y = 2 * x[:, 0] + 0.1 * np.sin(50 * x[:, 1])
    >>> post = lb.fit(lb.Model(lb.mlp(2, (), 1, seed=0)), (x, y))
    >>> round(lb.effect(post, x, 0)["estimate"], 1), round(lb.effect(post, x, 0, between=(0, 10))["estimate"])
    (2.0, 20)
    """
    check_level("level", level)
    asked = ask(fitted, X, trials=trials, exposure=exposure, group=group, position=None)
    varied = asked.varied(column)
    return _as_rows(_slope(varied) if between is None else _change(varied, between), asked, level)


def _change(varied: Varied, between: Any) -> Gaussians:
    if isinstance(between, str) or not hasattr(between, "__len__") or len(between) != 2:
        raise ValueError(f"between must be a pair of values of {varied.name!r}, but it is {between!r}.")
    first, second = map(varied.read, between)
    share = 1 / len(varied.values)
    return varied.sum_at((first, -share), (second, share))


def _slope(varied: Varied) -> Gaussians:
    if varied.step is None:
        raise ValueError(f"{varied.name!r} is a category, which has no slope. Name two of its levels, as between=.")
    count = len(varied.values)
    is_present = ~np.isnan(varied.values).reshape(count, -1).any(1)
    if not is_present.any():
        raise ValueError(f"{varied.name!r} is missing in every row of X, so it has no slope there. Pass between=.")
    low, high = varied.neighbours()
    weights = is_present / is_present.sum() / (high - low).reshape(count, -1).mean(1)
    return varied.sum_at((low, -weights), (high, weights))


@differentiable()
def total(
    fitted: Any,
    X: Any,
    weights: Any = None,
    *,
    level: float = 0.95,
    trials: Any = None,
    exposure: Any = None,
    group: Any = None,
    position: Any = None,
) -> Any:
    """Return the sum of new targets at the rows of X, with its error bar.

    An error in the fit's weights moves all rows together, so the rows' variances do not just add up. The variance is
    g'A^-1 g for the gradient g of the sum, plus that of the noise. The interval takes the noise's sum as Gaussian,
    which is rough for a few skewed targets.

    Parameters
    ----------
    fitted : a posterior of any method, or a fitted estimator
    X : data frame or array [rows, columns]
    weights : array [rows], optional
        The factor on each row's target, of any sign. 1 / rows gives the mean.
    level : float
        The probability of the central interval.
    trials, exposure, position : optional
        Those of each row, as in `predictive`. Correlated noise needs the positions.
    group : array [rows], optional
        After a fit with groups, each row's label. The rows of one new group err together. Without labels, all the rows
        are taken as one new group, unless an estimator can tell their groups from X.

    Returns
    -------
    dict, or Table
        The `estimate`, `std`, `lower` and `upper`. Several outputs give a table of such rows, and so do classes, for
        which it is the number of rows in each.

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=(40, 2))
    >>> y = 2 * x[:, 0] + 0.1 * np.sin(50 * x[:, 1])
    >>> post = lb.fit(lb.Model(lb.mlp(2, (), 1, seed=0)), (x, y))
    >>> round(lb.total(post, np.ones((10, 2)))["estimate"])
    20
    """
    check_level("level", level)
    asked = ask(fitted, X, trials=trials, exposure=exposure, group=group, position=position)
    check_same_order(X, weights, "weights")
    term = Term(asked.x, _read_weights(weights, len(asked.known)))
    return _as_rows(asked.sums(Question(lambda: [term], asked.known, of_targets=True)), asked, level)


def _read_weights(weights: Any, rows: int) -> Tensor:
    if np.ndim(weights) == 0:
        return _read_weights([1.0 if weights is None else float(weights)], 1).expand(rows)
    values = as_tensor(weights, "weights").detach().to(CPU, torch.float64)
    if len(values) != rows or values.numel() != rows:
        raise ValueError(f"weights has shape {tuple(values.shape)}, but X has {rows} rows. Give one for each.")
    check_finite(values, "weights")
    return values.flatten()


def _as_rows(sums: Gaussians, asked: Asked, level: float) -> Any:
    columns = sums.summarise(level)
    names = asked.labels or entry_names("", columns.shape[1:])
    table = ParameterTable(names, columns, "class" if asked.labels else "output")
    return table if len(table) > 1 else table[names[0]]
