"""Minus the log evidence as a function of the hyperparameters h, for the model linearised at its mode."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from scipy import linalg

from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.named import NamedPrecision
from laplacebnn.dependence.blocks import (
    EffectPrior,
    Eliminated,
    Sums,
    log_det_slope,
    product,
    sandwich,
    times,
)
from laplacebnn.dependence.objective import DependentObjective
from laplacebnn.dependence.rows import by_row, side_by_side
from laplacebnn.dependence.terms import RowTerms
from laplacebnn.dependence.whitening import NoWhitener
from laplacebnn.evidence.likelihood_step import is_on_a_bound

#: The mode at another h is sought until a step would gain less than this. The ln det feels its error to first order.
TOLERANCE = 1e-13
MOST_STEPS = 25
#: The most weights for which Newton's steps take in the curvature of the blocks' ln det.
MOST_BENT = 50


class Node(NamedTuple):
    """The Gaussian posterior at one point h, of the whitened weights [size] and of the effects [G, k].

    Attributes
    ----------
    betas, correlation, spread : ndarray
        The likelihood's betas, the point of the correlation, and the pooled effects' covariance L L'.
    shift, covariance : ndarray [size] and [size, size]
        The weights' mean and covariance.
    effects : ndarray [G, k]
    follow : ndarray [G, k, size]
        How the effects' mean falls as the weights rise above theirs.
    effect_covariances : ndarray [G, k, k]
        Those that are left once the weights are given.
    """

    betas: ndarray
    correlation: ndarray
    spread: ndarray
    shift: ndarray
    covariance: ndarray
    effects: ndarray
    follow: ndarray
    effect_covariances: ndarray


class _Solution(NamedTuple):
    value: float
    shift: ndarray
    precision: ndarray
    prior: EffectPrior
    eliminated: Eliminated


class MarginalError:
    """E + ln det A / 2 at the mode of the weights and of the effects, for any h. With flat priors that is REML's.

    The weights are whitened by their posterior at the present h. Their prior is then what makes that the standard
    normal, so its form does not matter here.

    Attributes
    ----------
    point : ndarray [d]
        The present h.
    root : ndarray [P, size]
        The map from whitened weights to steps in the weights.
    columns : ndarray [n, C, k + size]
    """

    def __init__(self, objective: DependentObjective, quadratic: LocalQuadratic) -> None:
        self._objective = objective
        self._space = objective.space
        self._total = objective.rows.total
        self._groups = objective.rows.groups
        self.point = self._space.point_of(quadratic.model)
        self.mode = objective.mode(quadratic.model, quadratic.model.weights)
        self.root = quadratic.precision.covariance_root().cpu().numpy()
        self._k = k = self.mode.points.shape[1]
        columns = self.mode.columns
        self.columns = side_by_side(columns[..., :k], np.tensordot(self.root.T, columns[..., k:].T, 1).T)
        self._noise = self.point[: self._space.n_noise]
        self._at_noise = (self.mode.terms, *self._sums(self.mode.terms, self.mode.output))
        is_plain = isinstance(objective.whitener, NoWhitener) and len(quadratic.model.betas) == 1
        self._only_scales = is_plain and self._space.coordinates.names == ("beta",)
        _, sums, gram = self._at_noise
        eliminated = Eliminated.of(sums, self.mode.prior)
        gradient, schur = self._total(eliminated.gradient, gram - eliminated.explained)
        self._prior_gradient = -gradient - objective.tilt @ self.root
        self._prior_precision = np.eye(len(gradient)) - schur
        self._free = _free_directions(quadratic)
        self._bend = self._log_det_curvature(eliminated)

    def _output(self, prior: EffectPrior, shift: ndarray) -> ndarray:
        effects = by_row(prior.effects - self.mode.prior.effects, self._groups)
        return (
            self.mode.output
            + times(self.columns[..., : self._k], effects)
            + _along(self.columns[..., self._k :], shift)
        )

    def _log_det_curvature(self, eliminated: Eliminated) -> ndarray | None:
        """Return the Hessian [size, size] of half the blocks' ln det. With few rows in a group it is a large share."""
        terms = self.mode.terms
        size = self.root.shape[1]
        if terms.is_quadratic or not self._k or size > MOST_BENT:
            return None
        slopes = []
        for shift in 1e-3 * np.eye(size + 1, size, -1):
            prior = self.mode.prior.moved(-_along(eliminated.follow, shift))
            output = self._output(prior, shift)
            moved = Eliminated.of(self._sums(terms, output)[0], prior)
            slopes.append(log_det_slope(terms, output, self.columns, self._groups, prior, moved))
        (hessian,) = self._total((np.array(slopes[1:]) - slopes[0]) / 1e-3)
        values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
        return vectors * values.clip(min=-0.75) @ vectors.T

    def _sums(self, terms: RowTerms, output: ndarray) -> tuple[Sums, ndarray]:
        expansion = terms.expand(output, self.columns)
        rows = expansion.rows[:, self._k :]
        return Sums.of(expansion, self._k), rows.T @ rows

    @np.errstate(all="ignore")
    def __call__(self, point: ndarray) -> float:
        try:
            value = self._solve(point).value
        except np.linalg.LinAlgError:
            return math.inf
        return value if math.isfinite(value) else math.inf

    def _rows_at(self, point: ndarray) -> tuple[RowTerms, Sums, ndarray]:
        """Return the terms, and their sums at the present outputs. L and a plain beta take no pass over the rows."""
        noise = point[: self._space.n_noise]
        if self._only_scales:
            terms, sums, gram = self._at_noise
            factor = math.exp(np.clip(noise[0], -200, self._space.highest[0]) - self._noise[0])
            return terms, sums.scaled(factor, self.mode.output.size), factor * gram
        if not np.array_equal(noise, self._noise):
            has_failed = True
            with suppress(np.linalg.LinAlgError, ValueError):
                terms = self._objective.terms(self._space.at(point))
                has_failed = False
            if any(self._objective.rows.data.all_gather([has_failed])):
                raise np.linalg.LinAlgError
            self._noise = noise.copy()
            self._at_noise = (terms, *self._sums(terms, self.mode.output))
        return self._at_noise

    def _solve(self, point: ndarray) -> _Solution:
        """Take Newton steps in the weights and the effects together."""
        terms, sums, gram = self._rows_at(point)
        prior = self._objective.effects.with_root(self.mode.prior, self._space.root(point))
        sums = sums.shifted(prior.effects - self.mode.prior.effects)
        output = self.mode.output
        shift = np.zeros(len(gram))
        for step_number in range(MOST_STEPS):
            own = Eliminated.of(sums, prior)
            gradient = own.gradient + log_det_slope(terms, output, self.columns, self._groups, prior, own)
            value, gain, gradient, schur = self._total(
                own.error + own.log_det / 2, own.gain, gradient, gram - own.explained
            )
            change = self._prior_precision @ shift
            value += (self._prior_gradient + change / 2) @ shift
            gradient += self._prior_gradient + change
            precision = schur + self._prior_precision
            lower = np.linalg.cholesky(precision)
            step = self._step(precision if self._bend is None else precision + lower @ self._bend @ lower.T, gradient)
            gain -= gradient @ step / 2
            shift = shift + step
            prior = prior.moved(own.steps - _along(own.follow, step))
            if terms.is_quadratic or (step_number and not gain > TOLERANCE):
                break
            output = self._output(prior, shift)
            sums, gram = self._sums(terms, output)
        value += gradient @ step / 2 + np.log(lower.diagonal()).sum()
        return _Solution(value if terms.is_quadratic or gain < 1e-6 else math.inf, shift, precision, prior, own)

    def _step(self, hessian: ndarray, gradient: ndarray) -> ndarray:
        if self._free is None:
            return -np.linalg.solve(hessian, gradient)
        return -self._free @ np.linalg.solve(self._free.T @ hessian @ self._free, gradient @ self._free)

    def weights_at(self, point: ndarray) -> ndarray:
        """Return the step [P] to the weights' mode at h."""
        return self.root @ self._solve(point).shift

    @np.errstate(all="ignore")
    def node(self, point: ndarray) -> Node:
        """Return the posterior at h, with the groups of all processes."""
        _, shift, precision, prior, eliminated = self._solve(point)
        likelihood, correlation, root = self._space.at(point)
        covariances = sandwich(prior.tangent, eliminated.inverse)
        by_group = self._objective.rows.joined(prior.effects, product(prior.tangent, eliminated.follow), covariances)
        betas = likelihood.betas(self._space.coordinates.start.device).numpy()
        return Node(betas, correlation, root @ root.T, shift, np.linalg.inv(precision), *by_group)


def _free_directions(quadratic: LocalQuadratic) -> ndarray | None:
    """Return a basis [size, free] of the whitened steps that move no parameter off its bound. None stands for all."""
    if not is_on_a_bound(quadratic):
        return None
    assert isinstance(quadratic.precision, NamedPrecision)
    gaussian = quadratic.precision.named_gaussian
    held = (gaussian.center <= gaussian.low) | (gaussian.center >= gaussian.high)
    rows = quadratic.precision.root[-len(held) :][held].cpu().numpy()
    return linalg.null_space(rows / np.linalg.norm(rows, axis=1, keepdims=True))


def _along(columns: ndarray, step: ndarray) -> ndarray:
    return np.tensordot(step, columns.T, 1).T
