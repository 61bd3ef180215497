"""The error of the rows given every group's effects, expanded in any columns of the outputs' Jacobian."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from laplacebnn.dependence.rows import Rows, group_sums, side_by_side
from laplacebnn.dependence.whitening import Whitener
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.likelihoods.noise import has_gaussian_noise, target_transform


class Expansion(NamedTuple):
    """-ln p of the rows to second order, in m variables.

    Attributes
    ----------
    errors : ndarray [G]
        Each group's term.
    constant : float
        What no variable changes.
    gradients : ndarray [G, m]
    rows : ndarray [n', m]
        A group's Gauss-Newton curvature is the Gram matrix of its rows.
    starts : ndarray [G + 1]
    """

    errors: ndarray
    constant: float
    gradients: ndarray
    rows: ndarray
    starts: ndarray


class RowTerms(ABC):
    """The terms of the rows, at fixed parameters of the likelihood and of any correlation."""

    #: Whether the error is quadratic in the outputs, so that one Newton step is exact.
    is_quadratic = True

    @abstractmethod
    def expand(self, output: ndarray, columns: ndarray) -> Expansion:
        """Return the expansion about the output [n, C], whose derivatives by the variables are `columns` [n, C, m]."""

    def curvature_slopes(self, output: ndarray, covariances: ndarray) -> ndarray:
        """Return d tr(S W) / d output [n, C], where W is each row's curvature and S its `covariances` [n, C, C]."""
        return np.zeros_like(output)


class IndependentTerms(RowTerms):
    """Any likelihood, under which rows are independent once their effects are given."""

    def __init__(self, likelihood: Likelihood, rows: Rows) -> None:
        self._terms = terms_of(likelihood, rows.y)
        self._starts = rows.starts
        self.is_quadratic = has_gaussian_noise(likelihood) and rows.y.censored is None

    def _directions(self, output: ndarray) -> ndarray:
        return self._terms.directions(torch.from_numpy(output)).numpy()

    def expand(self, output: ndarray, columns: ndarray) -> Expansion:
        # One group's overflow must not stop the others.
        is_finite = np.isfinite(output).all(1)
        output = output if is_finite.all() else np.where(is_finite[:, None], output, 0)
        tensor = torch.from_numpy(output)
        errors = np.where(is_finite, -self._terms.log_prob(tensor).numpy(), np.inf)
        gradients = np.einsum("nc,ncm->nm", -self._terms.score(tensor).numpy(), columns)
        directions = self._directions(output)
        rows = directions * columns if directions.shape[2] == 1 else directions @ columns
        sums = (group_sums(own, self._starts) for own in (errors, gradients))
        return Expansion(next(sums), 0.0, next(sums), _flat(rows), self._starts * rows.shape[1])

    def curvature_slopes(self, output: ndarray, covariances: ndarray) -> ndarray:
        def trace(moved: ndarray) -> ndarray:
            directions = self._directions(moved)
            return (directions @ covariances * directions).sum((1, 2))

        steps = 1e-3 * np.sqrt(np.einsum("ncc->nc", covariances).clip(min=1e-100))
        units = np.eye(output.shape[1])
        return np.stack([trace(output + steps * own) - trace(output - steps * own) for own in units], 1) / (2 * steps)


class GaussianTerms(RowTerms):
    """Gaussian noise, which may be correlated within each group. Each output has its own."""

    def __init__(self, likelihood: Likelihood, rows: Rows, whitener: Whitener, point: ndarray) -> None:
        transform = target_transform(likelihood)
        targets = transform.inv(rows.y.values)
        self._targets = targets.numpy()
        self._betas = np.broadcast_to(likelihood.betas(targets.device).numpy(), targets.shape[1])
        self._factor = whitener.factor(point, float(self._betas[0]))
        self._starts = whitener.starts * len(self._betas)
        self._constant = (
            0.0 if targets is rows.y.values else float(transform.log_abs_det_jacobian(targets, rows.y.values).sum())
        )
        self._constant += (self._factor.log_det - len(targets) * np.log(self._betas / math.tau)).sum() / 2

    def expand(self, output: ndarray, columns: ndarray) -> Expansion:
        both = side_by_side((output - self._targets)[..., None], columns)
        is_finite = np.isfinite(both.sum())
        both = both if is_finite else np.nan_to_num(both, nan=1e100, posinf=1e100, neginf=-1e100)
        both *= np.sqrt(self._betas)[:, None]
        whitened = np.asfortranarray(self._factor.whiten(both.reshape(len(both), -1, order="F")))
        whitened = _flat(whitened.reshape(-1, *both.shape[1:], order="F"))
        sums = group_sums(whitened[:, :1] * whitened, self._starts)
        return Expansion(sums[:, 0] / 2, self._constant, sums[:, 1:], whitened[:, 1:], self._starts)


def row_terms(likelihood: Likelihood, rows: Rows, whitener: Whitener | None, point: ndarray) -> RowTerms:
    """Return the terms of these rows, at a `point` of their correlation."""
    return IndependentTerms(likelihood, rows) if whitener is None else GaussianTerms(likelihood, rows, whitener, point)


def _flat(rows: ndarray) -> ndarray:
    return rows.reshape(rows.shape[0] * rows.shape[1], rows.shape[2])
