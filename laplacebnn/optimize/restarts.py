"""Trying a curve again from many starts at once, where its search has failed or left much of the data unexplained."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from scipy import special

from laplacebnn.core.devices import CPU
from laplacebnn.data.inputs import Inputs
from laplacebnn.likelihoods.general.quadrature import sobol_normal
from laplacebnn.optimize.curves import CurveObjective
from laplacebnn.optimize.misfits import of_curves
from laplacebnn.optimize.trust_region import LEAST_DETERMINANT, LinearSystem, SearchResult

#: In each stage so many of the best starts take so many steps. A function that takes one curve at a time gets fewer.
STAGES = ((96, 4), (24, 8), (6, 40))
SLOW_STAGES = ((24, 4), (6, 8), (2, 40))
#: Neighbouring residuals show a pattern if their correlation has this z-score, and holds this share of the variance.
PATTERN = (3.5, 0.02)
#: So many residuals along one input show that nothing is left to find, if that z-score is below 2.
ENOUGH_POINTS = 30
#: A parameter has run away if its standard deviation, with the others held, is so many times its size.
LOOSE = 1e3
#: A new mode must gain this many nats, or with few points halve the squared residuals.
CLEAR_GAIN = 8.0


class Residuals(NamedTuple):
    """What b curves leave unexplained, in units of their noise. Each is [b].

    Attributes
    ----------
    n_targets : ndarray
    squares, total : ndarray
        The sum of the squared residuals, and that about the best constant.
    products : ndarray
        The size of the sum of the products of neighbouring residuals, in the order of the inputs.
    is_series : bool
        Whether there is just one input, so that this order puts near points together.
    """

    n_targets: ndarray
    squares: ndarray
    total: ndarray
    products: ndarray
    is_series: bool

    @classmethod
    def of(cls, objective: CurveObjective, points: ndarray, which: ndarray) -> "Residuals":
        order = objective.order

        def work(which: ndarray, x: Inputs, weights: ndarray) -> list[ndarray]:
            outputs = objective.outputs(weights, x)
            residuals, factors = objective.misfit.residuals(outputs, which)
            targets = (factors * outputs).nan_to_num_(0, 0, 0).add_(residuals)
            by_point = residuals.view(len(which), order.shape[1], -1)
            ordered = by_point.gather(1, of_curves(order, which)[..., None].expand_as(by_point))
            neighbours = ordered[:, 1:].flatten(1), ordered[:, :-1].flatten(1)
            pairs = [(residuals, residuals), (targets, targets), (targets, factors), (factors, factors), neighbours]
            sums = [(factors > 0).sum(1), *(torch.linalg.vecdot(*pair) for pair in pairs)]
            return list(torch.stack(sums).cpu().numpy())

        count, squares, of_targets, cross, of_factors, products = objective.in_blocks(
            work, which, objective.weights(points)
        )
        return cls(count, squares, of_targets - cross**2 / of_factors, abs(products), objective.columns.shape[2] == 1)

    def show_a_pattern(self, least_score: float = PATTERN[0]) -> ndarray:
        return (self._scores > least_score) & (self.products > PATTERN[1] * self.total)

    @property
    def _scores(self) -> ndarray:
        return self.products * np.sqrt(self.n_targets) / np.maximum(self.squares, 1e-300)

    def call_for_restart(self, has_failed: ndarray) -> ndarray:
        """Return which curves are worth more starts, given those whose search `has_failed`."""
        are_noise = self.is_series & (self.n_targets >= ENOUGH_POINTS) & (self._scores < 2)
        return self.show_a_pattern() | ((has_failed | (self.squares > self.total / 2)) & ~are_noise)


@np.errstate(all="ignore")
def are_undetermined(rows: ndarray) -> ndarray:
    """Return which coordinates [B, size] take part in a direction along which `rows` [B, K, size] show no change."""
    norms = np.sqrt(np.einsum("bkp,bkp->bp", rows, rows))
    rows = rows / np.where(norms > 0, norms, 1)[:, None]
    found = np.zeros(norms.shape, dtype=bool)
    is_singular = np.linalg.det(rows.transpose(0, 2, 1) @ rows) <= LEAST_DETERMINANT
    if is_singular.any():
        _, singular_values, directions = np.linalg.svd(rows[is_singular], full_matrices=False)
        # A parameter takes part in such a direction if it has a hundredth of it.
        found[is_singular] = np.einsum("bk,bkp->bp", singular_values < 1e-8, directions**2) > 0.01**2
    return found


def are_loose(objective: CurveObjective, system: LinearSystem, starts: ndarray) -> ndarray:
    """Return which coordinates [B, size] have a standard deviation far beyond their own size and their start's."""
    sizes = np.maximum(objective.sizes(system.point), objective.sizes(starts))
    return (LOOSE * system.column_norms * sizes < 1) & (sizes > 0)


def are_irregular(objective: CurveObjective, system: LinearSystem, starts: ndarray) -> ndarray:
    """Return which searches [B] ended on a bound, or where the data leave some parameter free."""
    low, high = objective.bounds
    is_held = np.minimum(system.point - low, high - system.point) <= 1e-4 / np.maximum(system.column_norms, 1e-300)
    return (is_held | are_loose(objective, system, starts) | are_undetermined(system.root)).any(1)


@cache
def _design(size: int) -> ndarray:
    """Return two fixed quasi-random numbers from 0 to 1 for each start and coordinate, [2, starts, size]."""
    return special.ndtr(sobol_normal(2 * size, CPU)[: STAGES[0][0]].numpy()).reshape(-1, 2, size).transpose(1, 0, 2)


@np.errstate(all="ignore")
def other_starts(objective: CurveObjective, starts: ndarray, which: ndarray, count: int) -> ndarray:
    """Return points [b, count, size] around the curves' own `starts` [b, size].

    A coordinate keeps its start, or moves by up to about a factor of 10, or goes anywhere between two bounds. One that
    starts among the values of an input may be a position, and goes anywhere among those.
    """
    choice, place = _design(starts.shape[1])[:, :count]
    z = special.ndtri(place)
    start = starts[:, None]
    near = np.where(start != 0, start * 10 ** (0.55 * z), z * 10 ** (8 * choice - 3.5))
    near = np.where(objective.is_mapped, start + 1.5 * z, near)
    low, high = objective.bounds
    anywhere = np.where(np.isfinite(high - low), low + place * (high - low), near)
    columns = objective.columns
    ends = (of_curves(own, which).cpu().numpy().T[..., None, None] for own in (columns.amin(1), columns.amax(1)))
    for first, last in zip(*ends):
        is_among = (first <= start) & (start <= last) & ~objective.is_mapped & (last - first < high - low)
        anywhere = np.where(is_among, first + place * (last - first), anywhere)
    return np.where(choice < 0.25, start, np.where(choice < 0.6, near, anywhere)).clip(low, high)


@np.errstate(all="ignore")
def better_starts(
    objective: CurveObjective, ended: ndarray, starts: ndarray, which: ndarray, count: ndarray
) -> tuple[ndarray, ndarray]:
    """Return the best point [b, size] from many starts for each curve, and whether that is clearly better [b].

    Parameters
    ----------
    ended, starts : ndarray [b, size]
        Where each curve's own search ended, and where it began.
    count : ndarray [b]
        The number of its targets.
    """
    stages = STAGES if objective.curves.is_vectorised and objective.misfit.is_vectorised else SLOW_STAGES
    points = other_starts(objective, starts, which, stages[0][0])
    values: ndarray = np.zeros(points.shape[:2])
    for kept, steps in stages:
        best = values.argsort(1, kind="stable")[:, :kept, None]
        found = _search(objective, np.take_along_axis(points, best, 1), which, steps).system
        points = found.point.reshape(len(which), kept, -1)
        values = found.value.reshape(len(which), kept)
    # Of equal modes, such as the aliases of a frequency, the nearest to the user's start is meant.
    distances = abs(points - starts[:, None]) / np.maximum(objective.sizes(starts), 1e-300)[:, None]
    is_least = values <= values.min(1, keepdims=True) + 0.01
    chosen = np.arange(len(which)), np.where(is_least, np.minimum(distances, 1e6).sum(2), np.inf).argmin(1)
    # The rows may be a sample, on which the first mode has yet to settle.
    before = objective.minimize(ended, which, stages[0][1], tolerance=1e-3).system.value
    margin = np.clip((count - starts.shape[1]) / 4, 0.25, CLEAR_GAIN)
    return points[chosen], values[chosen] < before - margin


def _search(objective: CurveObjective, points: ndarray, which: ndarray, steps: int) -> SearchResult:
    flat = points.reshape(-1, points.shape[2])
    return objective.minimize(flat, which.repeat(points.shape[1]), steps, tolerance=1e-3)
