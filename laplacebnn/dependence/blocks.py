"""The algebra of a curvature that is block diagonal in the groups' effects, with a border for the shared weights.

A row touches only its own group's k effects. So eliminating them, by the Schur complement, is linear in the G groups.
Arrays are in Fortran order, in which numpy's inner loops run along the groups and not along the few effects.
"""

import math
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from laplacebnn.dependence.rows import by_row, group_sums
from laplacebnn.dependence.terms import Expansion, RowTerms


def inverse_and_log_det(matrices: ndarray) -> tuple[ndarray, ndarray]:
    """Return the inverses [G, k, k] of small positive matrices, and their ln det [G], by sweeping all at once.

    That is several times faster than LAPACK on one after another, and a matrix that fails spoils only itself.
    """
    swept = np.moveaxis(matrices, 0, -1).copy()
    log_det = np.zeros(len(matrices))
    for index in range(len(swept)):
        row = swept[index].copy()
        pivot = row[index]
        log_det += np.log(pivot)
        swept -= row[:, None] * (row / pivot)
        swept[index] = swept[:, index] = row / pivot
        swept[index, index] = -1 / pivot
    return np.asfortranarray(np.moveaxis(-swept, -1, 0)), log_det


def stiffened(matrices: ndarray, shares: ndarray) -> ndarray:
    """Return the matrices [G, k, k] with these shares [G, k] of their diagonal added to it."""
    return matrices * (1 + shares[:, None] * np.eye(shares.shape[1]))


def times(matrices: ndarray, vectors: ndarray) -> ndarray:
    """Return the product [G, a] of each of the matrices [G, a, b] with its vector [G, b]."""
    return np.einsum("gab,gb->ga", matrices, vectors, order="F")


def product(*factors: ndarray) -> ndarray:
    """Return the products of matrices [G or 1, a, b]. Small ones take a fraction of the time of `@`."""
    return reduce(lambda left, right: np.einsum("gab,gbc->gac", left, right, order="F"), factors)


def sandwich(outer: ndarray, inner: ndarray) -> ndarray:
    """Return each of `outer` `inner` `outer`'."""
    return product(outer, inner, transposed(outer))


def dots(first: ndarray, second: ndarray) -> ndarray:
    return np.einsum("ga,ga->g", first, second)


def transposed(matrices: ndarray) -> ndarray:
    return matrices.swapaxes(-1, -2)


class Sums(NamedTuple):
    """What the blocks need of an `Expansion` in k effects Z and then P weights X.

    Attributes
    ----------
    errors : ndarray [G]
    constant : float
    by_effects, by_weights : ndarray [G, k] and [P]
        The gradients.
    zz, zx : ndarray [G, k, k] and [G, k, P]
    """

    errors: ndarray
    constant: float
    by_effects: ndarray
    by_weights: ndarray
    zz: ndarray
    zx: ndarray

    @classmethod
    def of(cls, expansion: Expansion, k: int) -> "Sums":
        errors, constant, gradients, rows, starts = expansion
        products = np.empty((len(errors), k, rows.shape[1]), order="F")
        for index in range(k):
            products[:, index] = group_sums(rows[:, index, None] * rows, starts)
        return cls(errors, constant, gradients[:, :k], gradients[:, k:].sum(0), products[..., :k], products[..., k:])

    def scaled(self, factor: float, count: int) -> "Sums":
        """Return the sums of `count` Gaussian targets, once their beta is `factor` times as large."""
        errors, by_effects, by_weights, zz, zx = (factor * own for own in (self.errors, *self[2:]))
        return Sums(errors, self.constant - count * math.log(factor) / 2, by_effects, by_weights, zz, zx)

    def shifted(self, shifts: ndarray) -> "Sums":
        """Return the sums that the expansion predicts once the effects have moved by `shifts` [G, k]."""
        change = times(self.zz, shifts)
        return self._replace(
            errors=self.errors + dots(self.by_effects + change / 2, shifts),
            by_effects=self.by_effects + change,
            by_weights=self.by_weights + _flat(shifts) @ _stacked(self.zx),
        )


class EffectPrior(NamedTuple):
    """The effects' prior to second order, in coordinates of its own.

    Attributes
    ----------
    effects : ndarray [G, k]
    tangent : ndarray [G or 1, k, k]
        The derivative of the effects by the coordinates.
    errors : ndarray [G]
    gradient : ndarray [G, k]
    precision : ndarray [G or 1, k, k]
    held : ndarray [G, k] or None
        The coordinates that a bound holds.
    """

    effects: ndarray
    tangent: ndarray
    errors: ndarray
    gradient: ndarray
    precision: ndarray
    held: ndarray | None = None

    def moved(self, steps: ndarray) -> "EffectPrior":
        """Return the expansion after these steps [G, k] in the coordinates."""
        change = times(self.precision, steps)
        return self._replace(
            effects=self.effects + times(self.tangent, steps),
            errors=self.errors + dots(self.gradient + change / 2, steps),
            gradient=self.gradient + change,
        )

    def with_rows(self, sums: Sums) -> tuple[ndarray, ndarray]:
        """Return the gradient [G, k] and the curvature [G, k, k] of the rows and the prior together."""
        pulled = transposed(self.tangent)
        curvature = sandwich(pulled, sums.zz)
        curvature += self.precision
        diagonal = np.einsum("gaa->ga", curvature)
        diagonal += 1e-14 * diagonal + 1e-60  # what nothing determines gets a vast variance, and not an error
        return times(pulled, sums.by_effects) + self.gradient, curvature


class Eliminated(NamedTuple):
    """The error of one process's groups, with their effects at their best for any step in the weights.

    Attributes
    ----------
    error : float
    gain : float
        How much of that the `steps` took off.
    log_det : float
        That of all the groups' blocks M.
    gradient : ndarray [P]
    steps : ndarray [G, k]
        The Newton step in each group's coordinates, at fixed weights.
    follow : ndarray [G, k, P]
        How the best coordinates fall as the weights rise.
    border, inverse : ndarray [G, k, P] and [G, k, k]
        Z'X and M^-1, in the coordinates.
    """

    error: float
    gain: float
    log_det: float
    gradient: ndarray
    steps: ndarray
    follow: ndarray
    border: ndarray
    inverse: ndarray

    @classmethod
    def of(cls, sums: Sums, prior: EffectPrior) -> "Eliminated":
        gradient, curvature = prior.with_rows(sums)
        inverse, log_det = inverse_and_log_det(curvature)
        border = product(transposed(prior.tangent), sums.zx)
        movable = inverse if prior.held is None else inverse_and_log_det(stiffened(curvature, 1e30 * prior.held))[0]
        steps = -times(movable, gradient)
        gain = -float((gradient * steps).sum()) / 2
        error = float(sums.errors.sum() + prior.errors.sum()) + sums.constant - gain
        by_weights = sums.by_weights + _flat(steps) @ _stacked(border)
        return cls(error, gain, float(log_det.sum()), by_weights, steps, product(movable, border), border, inverse)

    @property
    def explained(self) -> ndarray:
        """X'Z M^-1 Z'X [P, P], which the Schur complement takes from X'X."""
        return _stacked(self.border).T @ _stacked(self.follow)


def _stacked(blocks: ndarray) -> ndarray:
    return blocks.reshape(blocks.shape[0] * blocks.shape[1], blocks.shape[2], order="F")


def _flat(vectors: ndarray) -> ndarray:
    return vectors.ravel(order="F")


def log_det_slope(
    terms: RowTerms, output: ndarray, columns: ndarray, groups: ndarray, prior: EffectPrior, eliminated: Eliminated
) -> ndarray:
    """Return the gradient [P] of half the blocks' ln det by the weights, as the effects follow them.

    Only the likelihood's curvature is differentiated, and not the `columns` [n, C, k + P] (Lindstrom and Bates 1990).
    """
    k = prior.effects.shape[1]
    if terms.is_quadratic or not k:
        return np.zeros(columns.shape[2] - k)
    z, x = columns[..., :k], columns[..., k:]
    covariances = sandwich(prior.tangent, eliminated.inverse)
    slopes = np.nan_to_num(terms.curvature_slopes(output, sandwich(z, by_row(covariances, groups)))) / 2
    by_group = np.stack([np.bincount(groups, own) for own in np.einsum("nc,nck->kn", slopes, z)], 1)
    return np.einsum("nc,ncp->p", slopes, x) - _flat(by_group) @ _stacked(product(prior.tangent, eliminated.follow))
