"""The training residuals of correlated noise, and what they say about the noise at other positions."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from scipy import linalg

from laplacebnn.dependence.whitening import distances
from laplacebnn.likelihoods.correlations import Correlation, Kernel

#: Markov noise is conditioned on the tile of rows around a position, and on a margin that widens until it suffices.
TILE = 64
WIDEST_MARGIN = 2048
NEGLIGIBLE_WEIGHT = 1e-9


class Residuals(NamedTuple):
    """The n training rows, sorted by group and then by position.

    Attributes
    ----------
    values : ndarray [n, C, 1 + k + size]
        The residuals, and the outputs' derivatives by the effects and by the whitened weights.
    position : ndarray [n, D]
    starts : ndarray [G + 1]
    known : ndarray [n] or [n, n], or None
        The variances or the covariance of any known errors.
    is_markov : bool
        Whether the rows near a position screen it from all the others.
    """

    values: ndarray
    position: ndarray
    starts: ndarray
    known: ndarray | None
    is_markov: bool

    def explain(
        self, correlation: Correlation, point: ndarray, beta: float, groups: ndarray, position: ndarray
    ) -> tuple[ndarray, ndarray]:
        """Return c' C^-1 `values` [m, C, 1 + k + size] for m new rows, and the share 1 - c' C^-1 c [m] of noise left.

        c is a new row's correlation with the training rows of its group, which is -1 for a new one.
        """
        reach = np.linalg.norm(np.ptp(np.concatenate([position, self.position]), axis=0))
        kernel = correlation.kernel(point, float(reach))
        explained = np.zeros((len(groups), *self.values.shape[1:]))
        shares = np.ones(len(groups))
        for new, group, tile in self._tiles(groups, position):
            window, weights, correlations = self._weights(kernel, beta, position[new], group, tile)
            explained[new] = np.tensordot(weights.T, self.values[window], 1)
            shares[new] -= (weights * correlations).sum(0)
        return explained, shares.clip(min=1e-12)

    def variance_left(
        self,
        correlation: Correlation,
        point: ndarray,
        beta: float,
        groups: ndarray,
        position: ndarray,
        weights: ndarray,
    ) -> ndarray:
        """Return beta times the variance [Q] of sums of the noise at m rows of one group, with `weights` [m, Q]."""
        reach = float(np.linalg.norm(np.ptp(np.concatenate([position, self.position]), axis=0)))
        kernel = correlation.kernel(point, reach)
        white = 1 - kernel(np.zeros(1))
        variance = (weights * (_kernel_times(kernel, reach, position, position, weights) + white * weights)).sum(0)
        if groups[0] < 0:
            return variance
        first, last = self.starts[groups[0] :][:2]
        solved = np.zeros((last - first, weights.shape[1]))
        for new, group, tile in self._tiles(groups, position):
            window, own, _ = self._weights(kernel, beta, position[new], group, tile)
            solved[window.start - first : window.stop - first] += own @ weights[new]
        near = solved.any(1)
        shared = _kernel_times(kernel, reach, self.position[first:last][near], position, weights)
        return (variance - (solved[near] * shared).sum(0)).clip(min=0)

    def _tiles(self, groups: ndarray, position: ndarray) -> Iterator[tuple[ndarray, range, range]]:
        """Yield the new rows that share their training rows, the range of their group, and that of their tile."""
        for new in same(groups):
            if groups[new[0]] < 0:
                continue
            group = range(*self.starts[groups[new[0]] :][:2])
            if not self.is_markov or len(group) <= 3 * TILE:
                yield from ((part, group, group) for part in _pieces(new))
                continue
            tiles = np.searchsorted(self.position[group.start : group.stop, 0], position[new, 0]) // TILE
            for part in same(tiles):
                first = group.start + TILE * int(tiles[part[0]])
                yield from ((own, group, range(first, first + TILE)) for own in _pieces(new[part]))

    def _weights(
        self, kernel: Kernel, beta: float, position: ndarray, group: range, tile: range
    ) -> tuple[slice, ndarray, ndarray]:
        """Return a window of w training rows, and C^-1 c and c over it, both [w, m]."""
        margin = TILE // 2
        while True:
            window = slice(max(group.start, tile.start - margin), min(group.stop, tile.stop + margin))
            near = self.position[window]
            matrix = kernel(distances(near, near))
            np.fill_diagonal(matrix, 1 + 1e-13)
            if self.known is not None:
                matrix += beta * (np.diag(self.known[window]) if self.known.ndim == 1 else self.known[window, window])
            correlations = kernel(distances(near, position))
            weights = linalg.cho_solve(linalg.cho_factor(matrix, check_finite=False), correlations, check_finite=False)
            edges = [weights[:8]] * (window.start > group.start) + [weights[-8:]] * (window.stop < group.stop)
            if margin >= WIDEST_MARGIN or all(abs(edge).max() < NEGLIGIBLE_WEIGHT for edge in edges):
                return window, weights, correlations
            margin *= 2


def _pieces(rows: ndarray, size: int = 4096) -> list[ndarray]:
    return np.split(rows, range(size, len(rows), size))


def _kernel_times(kernel: Kernel, reach: float, at: ndarray, position: ndarray, weights: ndarray) -> ndarray:
    """Return K `weights` [n, Q], where K correlates n rows `at` with those at `position`. Far pairs are skipped."""
    probes = np.append(0, np.geomspace(1e-9, 1, 2000) * reach)
    horizon = 2 * probes[abs(kernel(probes)) > NEGLIGIBLE_WEIGHT].max(initial=0)
    order = position[:, 0].argsort()
    along = position[order, 0]
    result = np.zeros((len(at), weights.shape[1]))
    for rows in _pieces(at[:, 0].argsort(), 4 * TILE) if len(at) else ():
        first = along.searchsorted(at[rows[0], 0] - horizon)
        for near in _pieces(order[first : along.searchsorted(at[rows[-1], 0] + horizon, "right")]):
            result[rows] += kernel(distances(at[rows], position[near])) @ weights[near]
    return result


def same(keys: ndarray) -> list[ndarray]:
    """Return the indices of each set of equal keys."""
    order = keys.argsort(kind="stable")
    return np.split(order, np.diff(keys[order]).nonzero()[0] + 1)
