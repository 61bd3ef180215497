"""The check for residuals that are correlated from row to row, in a fit that takes the rows as independent."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor

from laplacebnn.core.checks import fixed_noise
from laplacebnn.core.errors import FitWarning, warn
from laplacebnn.core.memory import batch_rows
from laplacebnn.core.random import seeded
from laplacebnn.data.batch import Batch, content_hash
from laplacebnn.data.graphs import Graph
from laplacebnn.data.inputs import tensors_of
from laplacebnn.diagnostics.residuals import MISLEADING, SIGNIFICANT
from laplacebnn.likelihoods.base import Likelihood, cdf_anywhere, has_own_log_prob, is_discrete
from laplacebnn.likelihoods.gaussian import Gaussian
from laplacebnn.likelihoods.general.tails import allowed_range
from laplacebnn.likelihoods.noise import NoiseLikelihood, as_noise, has_gaussian_noise, target_transform
from laplacebnn.model.data_checks import RESIDUAL_ROWS
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem

#: Only this many of the first outputs are examined, and of the first inputs.
MOST_COLUMNS = 16
#: Most tables of several inputs were collected in some order, which shows. Their error bars must be off by this factor.
PLAIN = 1.75
#: The rows over which such a table's correlation must last.
WINDOW = 16
#: Residuals below these shares of the targets' spread are the error of a curve's solver, or of a network's
#: approximation to a function with no noise.
SOLVER_ERROR = 1e-5
APPROXIMATION_ERROR = 1e-2


class DependenceWarning(FitWarning):
    """The residuals are correlated from row to row."""


class Rows(NamedTuple):
    """The inputs [n, D], and one output's targets, fitted values and residuals, each [n].

    Under the model, the residuals are independent and standard normal.
    """

    x: np.ndarray
    y: np.ndarray
    fitted: np.ndarray
    residuals: np.ndarray

    def take(self, index: np.ndarray) -> "Rows":
        return Rows(*(array[index] for array in self))


class Finding(NamedTuple):
    """The factor by which error bars are too narrow, the correlation of neighbours, and the order that shows it."""

    factor: float
    correlation: float
    where: str


def check_serial_correlation(problem: Problem, model: Model) -> None:
    """Warn if the fitted `model` leaves residuals that are plainly correlated, in row order or along a single input.

    `problem` has the rows in the user's order. Only the first of them are read. With a `Shard`, every rank must call.
    """
    likelihood = model.likelihood
    example = problem.example_batch
    # Runs of one class cannot be told from sorted rows, and a `log_prob` of the user's need not match the cdf.
    if likelihood.is_classification or has_own_log_prob(likelihood):
        return
    if isinstance(example.x, Graph) or example.y.values.ndim > 2 or problem.example_output.ndim != 2:
        return
    by_rank = problem.data.all_gather(_first_rows(problem, model))
    outputs = [_joined(parts) for parts in zip(*by_rank)]
    if isinstance(likelihood, NoiseLikelihood):
        is_flexible = model.defaults.may_have_hidden_units
        outputs = [rows for rows in outputs if _has_noise(rows, is_flexible, model.dtype)]
    findings = [finding for rows in outputs if (finding := find_correlation(rows, len(outputs)))]
    if findings:
        warn(_message(max(findings), likelihood), DependenceWarning)


def _message(finding: Finding, likelihood: Likelihood) -> str:
    calls = "lb.Targets(y, group=labels) for rows that share a subject, batch or site"
    if has_gaussian_noise(likelihood):
        calls += ", or lb.Targets(y, position=t) for a series"
    if isinstance(likelihood, Gaussian):
        calls += ", with lb.Gaussian(correlation=lb.AR(1)) if its steps are whole numbers"
    return (
        f"The residuals are correlated {finding.where}, by {finding.correlation:.2f} from one row to the next. The "
        f"fit counts each row as independent, so its error bars may be about {finding.factor:.2g} times too narrow. "
        f"Pass {calls}. Or the function is missing a pattern, which leaves such residuals too."
    )


# Reading the residuals


@torch.no_grad()
def _first_rows(problem: Problem, model: Model) -> list[list[Rows]]:
    """Return a list of one item, with this process's first rows for each output. It is empty if there are none."""
    count = min(RESIDUAL_ROWS, batch_rows(problem.row_numel, model.device))
    with seeded(0, model.device):  # a loader draws from the generator
        data = problem.data
        batch = data.example_rows(count) if data.one_shot else next(data.batches(count), None)
        if batch is None or batch.y.shape[1:] != problem.example_batch.y.shape[1:]:
            return []
        output = model.function(model.weights, batch.x)
        try:
            residuals = _normal_residuals(model.likelihood, output, batch)
        except NotImplementedError:  # the likelihood has no cdf
            return []
    inputs = [_table(tensor) for tensor in tensors_of(batch.x)]
    x = np.concatenate(inputs, 1)
    y = _table(target_transform(model.likelihood).inv(batch.y.values))
    columns = zip(y.T, _table(output).T, _table(residuals).T, _table(batch.y.entry_weights).T)
    return [[Rows(x, *arrays).take((weight > 0) & np.isfinite(arrays[-1])) for *arrays, weight in columns]]


def _table(tensor: Tensor) -> np.ndarray:
    return tensor.reshape(len(tensor), -1)[:RESIDUAL_ROWS, :MOST_COLUMNS].cpu().double().numpy()


def _joined(parts: tuple[Rows, ...]) -> Rows:
    """Return the rows of all the processes, one after another. Inputs that differ in width are cut to the least."""
    width = min(part.x.shape[1] for part in parts)
    return Rows(*map(np.concatenate, zip(*(part._replace(x=part.x[:, :width]) for part in parts))))


def _normal_residuals(likelihood: Likelihood, output: Tensor, batch: Batch) -> Tensor:
    """Return each target's quantile under the model, on the standard normal scale (Dunn and Smyth 1996).

    A count or a limit takes a random quantile from those that it allows. Its plain residual would be a smooth function
    of the inputs wherever most targets are equal, and so look correlated.
    """
    y = batch.y
    given = likelihood.given(y)
    if has_gaussian_noise(likelihood) and y.censored is None:
        return (target_transform(likelihood).inv(y.values) - output) * as_noise(given).beta_like(output).sqrt()
    output = output.double().where(likelihood.by_output(y.entry_weights, output) > 0, 0)
    low, high = allowed_range(lambda values: cdf_anywhere(given, output, values), y, is_discrete(likelihood, output))
    # A row's draw follows from its content, so that the order of ties does not matter.
    draws = fixed_noise(low, *low.shape)[content_hash(batch).argsort().argsort()]
    return torch.special.ndtri((low + (high - low) * torch.special.ndtr(draws)).clamp(1e-12, 1 - 1e-12))


def _has_noise(rows: Rows, is_flexible: bool, dtype: torch.dtype) -> bool:
    """Return whether the residuals of additive noise are more than rounding and the error of approximation."""
    if len(rows.y) < 2:
        return False
    rounding = 16 * torch.finfo(dtype).eps * np.abs(rows.y).max()
    approximation = (APPROXIMATION_ERROR if is_flexible else SOLVER_ERROR) * rows.y.std()
    return (rows.y - rows.fitted).std() > max(rounding, approximation)


# Judging them


def find_correlation(rows: Rows, outputs: int = 1) -> Finding | None:
    """Return the residuals' correlation, if it is both large and beyond what chance gives among so many `outputs`."""
    # The largest of many is larger by chance.
    least_square = SIGNIFICANT**2 + 2 * math.log(outputs)
    if len(rows.y) <= least_square:
        return None
    in_rows = _judge(rows, "in row order", np.arange(len(rows.y)), least_square)
    steps = np.diff(rows.x, axis=0)
    if ((steps > 0).all(0) | (steps < 0).all(0)).any():  # a series, whose order an input gives
        return in_rows
    if in_rows and _is_sorted_by_target(rows):
        in_rows = None
    if rows.x.shape[1] > 1:
        return in_rows if in_rows and min(in_rows.factor, _windowed_factor(rows.residuals)) >= PLAIN else None
    ordered = rows.take(np.lexsort((rows.y, rows.x[:, 0])))
    return _judge(ordered, "along the input", _starts(np.diff(ordered.x[:, 0]) > 0), least_square) or in_rows


def _is_sorted_by_target(rows: Rows) -> bool:
    """Return whether the targets run one way, overall or within blocks, where the fitted values do not.

    Sorting by the target sorts the noise too, however healthy the fit.
    """
    steps = np.sign(np.diff(rows.y))
    follows = np.sign(np.diff(rows.fitted)) == np.sign(steps.sum())
    return abs(steps.sum()) >= 0.7 * np.count_nonzero(steps) and follows.mean() < 0.8


def _judge(rows: Rows, where: str, ties: np.ndarray, least_square: float) -> Finding | None:
    """Return the correlation of neighbours, if it misleads and its squared z-score is above `least_square`.

    `ties` has the first index of each run of rows that are in no order among themselves.
    """
    count = len(rows.y)
    is_new = (rows.y[1:] != rows.y[:-1]) | (rows.x[1:] != rows.x[:-1]).any(1)
    centred = rows.residuals - rows.residuals.mean()
    # Ranks are deaf to outliers, but hear the tilt that those give a fit. So the residuals themselves must agree,
    # without their largest product, which two outliers can make.
    products, pairs = _neighbour_products(centred, is_new, ties)
    largest = (products / pairs).max()
    total = centred @ centred - largest
    if not total > 0 or _factor((products.sum() - largest) / total, count) < MISLEADING:
        return None
    scores = _normal_scores(centred)
    correlation = float(_neighbour_products(scores, is_new, ties)[0].sum() / (scores @ scores))
    # Residuals that are smaller than the noise which the model allows for leave room for their correlation.
    factor = _factor(correlation, count) * min(1.0, math.sqrt(np.square(rows.residuals).mean()))
    is_significant = correlation**2 * (1 + is_new.sum()) > least_square
    return Finding(factor, correlation, where) if is_significant and factor >= MISLEADING else None


def _starts(is_new: np.ndarray) -> np.ndarray:
    """Return the first index of each run, given which rows after the first begin one."""
    return np.flatnonzero(np.concatenate([[True], is_new]))


def _normal_scores(values: np.ndarray) -> np.ndarray:
    """Return the normal quantile of each value's rank. Equal values share their mean rank."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return special.ndtri((counts.cumsum() - counts / 2) / len(values))[codes]


def _neighbour_products(
    values: np.ndarray, is_new: np.ndarray, ties: np.ndarray
) -> tuple[np.ndarray, np.ndarray | int]:
    """Return sums of the products of neighbours, on average over all orders of the ties, and the pairs in each sum.

    `is_new` [n - 1] says which rows differ from the one before. A pair of copies adds nothing.
    """
    if len(ties) == len(values):
        return values[1:] * values[:-1] * is_new, 1
    sizes = np.diff(ties, append=len(values))
    means = np.add.reduceat(values, ties) / sizes
    between = means[1:] * means[:-1]
    # A run of m rows has m - 1 pairs of neighbours, each of which is any of its m (m - 1) ordered pairs.
    equal = _starts(is_new)
    of_copies = np.add.reduceat(np.add.reduceat(values, equal) ** 2, np.searchsorted(equal, ties))
    within = sizes * means**2 - of_copies / sizes
    return np.concatenate([between, within]), np.concatenate([np.ones_like(between), np.maximum(sizes - 1, 1)])


def _factor(correlation: float, count: int) -> float:
    """Return how many times the standard error of a mean grows under AR(1) noise. At worst all rows count as one."""
    return math.sqrt(max(0.0, 1 + correlation) / max(1 - correlation, 2 / count))


def _windowed_factor(residuals: np.ndarray) -> float:
    """Return the same from the sums over a moving window, in which the ripple of a designed sweep cancels."""
    centred = residuals - residuals.mean()
    width = min(WINDOW, len(centred) // 4)
    sums = np.convolve(centred, np.ones(width))
    return math.sqrt((sums @ sums) / (width * (centred @ centred)))
