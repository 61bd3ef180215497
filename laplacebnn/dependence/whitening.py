"""Whitening the rows of correlated noise: replacing them by L^-1 times themselves, where L L' is their correlation.

The matrix is C + beta K. C is the correlation of the noise that the evidence chooses, and K any known covariance.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from scipy import linalg, sparse
from scipy.sparse.linalg import splu

from laplacebnn.core.devices import CPU
from laplacebnn.core.memory import check_memory
from laplacebnn.dependence.rows import Rows, group_of_rows
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.correlations import AR, JITTER, Correlation, Matern
from laplacebnn.likelihoods.noise import has_gaussian_noise


class Factor(NamedTuple):
    """`whiten` maps columns X [n, m] to rows [n', m] whose Gram matrix in each group is X' (L L')^-1 X."""

    whiten: Callable[[ndarray], ndarray]
    log_det: float


class Whitener(ABC):
    """Factorises the noise of some rows.

    Attributes
    ----------
    starts : ndarray [G + 1]
        Where each group starts among the whitened rows.
    """

    starts: ndarray

    @abstractmethod
    def factor(self, point: ndarray, beta: float) -> Factor:
        """Factorise at a point of the correlation. A matrix that is not positive definite raises a LinAlgError."""


def distances(first: ndarray, second: ndarray) -> ndarray:
    """Return the distances [..., m, m'] between positions [..., m, D] and [..., m', D]."""
    squares = [(first[..., :, None, axis] - second[..., None, :, axis]) ** 2 for axis in range(first.shape[-1])]
    return np.sqrt(sum(squares[1:], squares[0]))


def known_variances(rows: Rows) -> ndarray | None:
    """Return the diagonal [n] of K, or None if no error is known."""
    return None if rows.y.sigma is None else rows.y.sigma.reshape(-1).numpy() ** 2


def is_markov(correlation: Correlation | None, rows: Rows) -> bool:
    """Return whether each row is independent of all but a few near it, or nearly so, given those."""
    is_exponential = correlation == Matern(0.5) and rows.position is not None and rows.position.shape[1] == 1
    return rows.covariance is None and (is_exponential or (isinstance(correlation, AR) and rows.y.sigma is None))


def choose_whitener(correlation: Correlation | None, rows: Rows, likelihood: Likelihood) -> Whitener | None:
    """Return the fastest, or None for independent rows that need the likelihood's own terms."""
    if correlation is None and rows.covariance is None:
        return NoWhitener(rows.starts) if has_gaussian_noise(likelihood) and not rows.y.options else None
    if not is_markov(correlation, rows):
        return DenseWhitener(correlation, rows, scatters=likelihood.has_beta)
    return ARWhitener(correlation, rows) if isinstance(correlation, AR) else ExponentialWhitener(rows)


class NoWhitener(Whitener):
    """For independent noise."""

    def __init__(self, starts: ndarray) -> None:
        self.starts = starts

    def factor(self, point: ndarray, beta: float) -> Factor:
        return Factor(lambda columns: columns, 0.0)


class DenseWhitener(Whitener):
    """A Cholesky factor for each group, in batches of one size. `scatters` says that there is noise beyond K."""

    def __init__(self, correlation: Correlation | None, rows: Rows, scatters: bool) -> None:
        self.starts = rows.starts
        self._correlation = correlation
        self._scatters = scatters
        sizes = np.diff(rows.starts)
        what = f"The dense correlation of {sizes.max():,} rows"
        remedy = "Give a group that divides them. Along one axis, AR and Matern(0.5) take any number of rows."
        check_memory(8 * 7 * float(sizes @ sizes.astype(float)), CPU, what, remedy)
        self._indices = [rows.starts[:-1][sizes == size, None] + np.arange(size) for size in np.unique(sizes)]
        position = np.zeros((len(rows.y), 1)) if rows.position is None else rows.position
        self._distances = [distances(position[own], position[own]) for own in self._indices]
        self._variances = known_variances(rows)
        self._covariance = rows.covariance

    def factor(self, point: ndarray, beta: float) -> Factor:
        reach = max(float(own.max()) for own in self._distances)
        kernel = np.zeros_like if self._correlation is None else self._correlation.kernel(point, reach)
        lowers = []
        for indices, apart in zip(self._indices, self._distances):
            matrices = kernel(apart)
            diagonal = np.einsum("bii->bi", matrices)
            diagonal[:] = self._scatters
            if self._covariance is not None:
                matrices += beta * self._covariance[indices[:, :, None], indices[:, None]]
            elif self._variances is not None:
                diagonal += beta * self._variances[indices]
            lower, failed = torch.linalg.cholesky_ex(torch.from_numpy(matrices))
            if failed.any():
                raise np.linalg.LinAlgError
            lowers.append(lower)

        def whiten(columns: ndarray) -> ndarray:
            whitened = np.empty_like(columns)
            for indices, lower in zip(self._indices, lowers):
                blocks = torch.from_numpy(columns[indices])
                whitened[indices] = torch.linalg.solve_triangular(lower, blocks, upper=False).numpy()
            return whitened

        return Factor(whiten, sum(2 * float(lower.diagonal(dim1=1, dim2=2).log().sum()) for lower in lowers))


def along_position(rows: Rows) -> tuple[ndarray | slice, ndarray]:
    """Return the order of the rows by group and position, and each one's distance [n] from the one before it.

    That is infinite for the first of a group.
    """
    assert rows.position is not None
    order = np.lexsort([rows.position[:, 0], rows.groups])
    gaps = np.diff(rows.position[order, 0], prepend=0)
    gaps[rows.starts[:-1]] = np.inf
    return slice(None) if (np.diff(order) == 1).all() else order, gaps


class ExponentialWhitener(Whitener):
    """`Matern(0.5)` along one axis. With rho the decay over a gap, e[i] - rho e[i - 1] has a tridiagonal covariance."""

    def __init__(self, rows: Rows) -> None:
        self.starts = rows.starts
        self._order, self._gaps = along_position(rows)
        variances = known_variances(rows)
        self._variances = np.zeros(len(rows.y)) if variances is None else variances[self._order]

    def factor(self, point: ndarray, beta: float) -> Factor:
        length, white = Matern().values(point)
        smooth = (1 - white) * (1 - JITTER)
        decays = np.exp(-self._gaps / length)
        own = 1 - smooth + beta * self._variances
        diagonal = own + decays**2 * np.roll(own, 1) - smooth * np.expm1(-2 * self._gaps / length)
        band = linalg.cholesky_banded(np.stack([diagonal, -own * np.roll(decays, -1)]), lower=True, check_finite=False)

        def whiten(columns: ndarray) -> ndarray:
            columns = columns[self._order]
            differences = columns.copy(order="F")
            differences[1:] -= decays[1:, None] * columns[:-1]
            return linalg.lapack.dtbtrs(band, differences, uplo="L", overwrite_b=True)[0]

        return Factor(whiten, 2 * float(np.log(band[0]).sum()))


class ARWhitener(Whitener):
    """The process's own filter F, over every step of each group's span.

    A missing step is integrated out. It takes its mean given the others, which makes the filter's output shortest.
    """

    def __init__(self, correlation: AR, rows: Rows) -> None:
        self._correlation = correlation
        self._order, gaps = along_position(rows)
        steps = np.where(np.isfinite(gaps) & (correlation.order > 0), gaps, 1)
        what = f"AR noise over {steps.sum():,.0f} steps"
        check_memory(400 * steps.sum(), CPU, what, "Count the position in steps of the series, or use Matern(0.5).")
        self._places = steps.astype(np.int64).cumsum() - 1
        size = int(self._places[-1]) + 1
        self.starts = np.append(self._places[rows.starts[:-1]], size)
        self._missing = np.setdiff1d(np.arange(size), self._places, assume_unique=True)
        # How many earlier steps predict each one, and the entries of F that they fill.
        known = np.minimum(np.arange(size) - self.starts[group_of_rows(self.starts)], correlation.order)
        self._counts = np.bincount(known, minlength=correlation.order + 1)
        steps_of, lags = np.nonzero(np.arange(correlation.order + 1) <= known[:, None])
        self._entries = known[steps_of] * (correlation.order + 1) + lags
        self._pattern = sparse.csr_array((np.ones(len(lags)), steps_of - lags, np.append(0, (known + 1).cumsum())))

    def factor(self, point: ndarray, beta: float) -> Factor:
        coefficients, shares = self._correlation.recursion(point)
        table = np.insert(-coefficients, 0, 1, axis=1) / np.sqrt(shares)[:, None]
        pattern = self._pattern
        matrix = sparse.csr_array((table.ravel()[self._entries], pattern.indices, pattern.indptr), pattern.shape)
        log_det = float(self._counts @ np.log(shares))
        if not len(self._missing):
            return Factor(lambda columns: np.array([matrix @ own for own in columns[self._order].T]).T, log_det)
        of_missing = matrix[:, self._missing]
        precision = splu((of_missing.T @ of_missing).tocsc(), permc_spec="NATURAL")

        def whiten(columns: ndarray) -> ndarray:
            with_zeros = np.zeros((matrix.shape[0], columns.shape[1]))
            with_zeros[self._places] = columns[self._order]
            filtered = matrix @ with_zeros
            return filtered - of_missing @ precision.solve(of_missing.T @ filtered)

        return Factor(whiten, log_det + float(np.log(abs(precision.U.diagonal())).sum()))
