"""The mode of each curve of a batch, with the evidence's choice of its noise, and the Gaussian about it.

The formulas are those of `MacKayUpdate`, `reestimate` and `NamedPrecision`, with a first axis for the curves.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from laplacebnn.curvature.structures.named import NO_PRECISION, ROOT_ERROR, WIDEST_BETWEEN_BOUNDS
from laplacebnn.data.inputs import Inputs
from laplacebnn.data.targets import Targets
from laplacebnn.evidence.likelihood_derivatives import SMALL_STEP, Marginal, are_gaps, error_derivatives
from laplacebnn.evidence.likelihood_step import newton_step
from laplacebnn.evidence.safeguards import BETA_AT_ROUNDING, HIGH_BETA
from laplacebnn.evidence.updates import CONVERGED_CHANGE, em_beta
from laplacebnn.likelihoods.general.coordinates import LikelihoodCoordinates
from laplacebnn.likelihoods.general.reestimation import beta_ceiling, sigma_sums
from laplacebnn.likelihoods.noise import beta_in_range, has_default_beta, target_transform
from laplacebnn.optimize.curves import CurveObjective
from laplacebnn.optimize.least_squares import LevenbergMarquardt, has_converged
from laplacebnn.optimize.misfits import LeastSquares, along, of_curves
from laplacebnn.optimize.trust_region import LinearSystem, SearchResult

#: The rounds end once no coordinate of the likelihood changes by more than this.
SETTLED_CHANGE = 1e-7
LEAST_SHARE = 1e-8


class Gaussians(NamedTuple):
    """The Laplace approximation of B curves, at their likelihoods' parameters.

    Attributes
    ----------
    root : ndarray [B, size, size]
        A square root of the covariance of the point.
    tangent : ndarray [B, P, size] or None
        The derivative of the weights by the point, unless that is the identity.
    log_det : ndarray [B]
        ln det A.
    """

    root: ndarray
    tangent: ndarray | None
    log_det: ndarray

    @classmethod
    def of(cls, objective: CurveObjective, points: ndarray, rows: ndarray) -> "Gaussians":
        """`rows` [B, K, size] is a root of the data's curvature."""
        low, high = objective.bounds
        eye = np.eye(points.shape[1])
        diagonal = (WIDEST_BETWEEN_BOUNDS * (high - low)) ** -2 + ROOT_ERROR**2 * np.einsum("bkp,bkp->bp", rows, rows)
        tangent = rest = None
        if objective.prior.has_distributions:
            tangent, hessian = (own.cpu().numpy() for own in objective.prior.expand_at(objective.as_tensor(points))[2:])
            hessian = np.nan_to_num(hessian, posinf=0, neginf=0)
            positive = np.einsum("bii->bi", hessian).clip(0)
            diagonal += positive
            rest = hessian - positive[:, None] * eye
        ridge = np.sqrt(np.where(diagonal > 0, diagonal, NO_PRECISION))[:, None] * eye
        upper = torch.linalg.qr(torch.from_numpy(np.concatenate([rows, ridge], 1)), mode="r").R
        root = _inverse(upper)
        if rest is not None and rest.any():
            middle, failed = torch.linalg.cholesky_ex(
                root.mT @ torch.from_numpy(rest) @ root + torch.eye(len(eye)), upper=True
            )
            upper = upper.where(failed.bool()[:, None, None], middle @ upper)
            root = _inverse(upper)
        return cls(root.numpy(), tangent, 2 * upper.diagonal(dim1=1, dim2=2).abs().log().sum(1).numpy())

    def of_weights(self, root: ndarray) -> ndarray:
        """Return a root of the points' covariance as one of the weights'."""
        return root if self.tangent is None else self.tangent @ root


def _inverse(upper: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(upper, torch.ones_like(upper[0, 0]).diag(), upper=True)


def data_rows(system: LinearSystem, objective: CurveObjective) -> ndarray:
    return system.root[:, : objective.model.dim]


def counts(y: Targets) -> Tensor:
    """Return the number of each curve's targets, [B]."""
    return y.entry_weights.flatten(1).sum(1)


def _moments(y: Targets, coordinates: LikelihoodCoordinates) -> tuple[Tensor, Tensor]:
    """Return the variance and the mean square [B, n_betas] of each curve's targets, on the scale of their noise."""
    values = target_transform(coordinates.likelihood).inv(y.values).flatten(1, -2)
    shares = y.entry_weights.flatten(1, -2)
    shares = shares / shares.sum(1, keepdim=True).clamp(min=1e-300)
    mean = (shares * values).sum(1)
    variance = (shares * (values - mean[:, None]).square()).sum(1)
    mean_square = variance + mean.square()
    variance = variance.where(variance > 1e-30 * mean_square, mean_square)
    if coordinates.owners.count("beta") == 1:
        variance = variance.mean(1, keepdim=True)
    mean_square = mean_square.mean(1, keepdim=True)
    return variance.where(variance > 0, 1), mean_square.where(mean_square > 0, 1)


def first_points(y: Targets, coordinates: LikelihoodCoordinates) -> tuple[Tensor, Tensor]:
    """Return where the likelihood's coordinates [B, k] start, and their ceilings, as `safeguards` has both."""
    points = coordinates.start.repeat(len(y), 1)
    ceilings = torch.full_like(points, math.inf)
    if "beta" not in coordinates.names:
        return points, ceilings
    is_beta = [name == "beta" for name in coordinates.owners]
    variance, mean_square = _moments(y, coordinates)
    first = beta_in_range(HIGH_BETA / variance, torch.float64).log()
    points[:, is_beta] = first if has_default_beta(coordinates.likelihood) else first.maximum(points[:, is_beta])
    highest = BETA_AT_ROUNDING[torch.float64] / mean_square
    if y.sigma is not None:
        highest = highest.minimum(beta_ceiling(sigma_sums(y, kept_axes=1))[:, None])
    ceilings[:, is_beta] = beta_in_range(highest, torch.float64).log()
    return points, ceilings


class Modes(NamedTuple):
    """What the rounds of B curves ended with.

    Attributes
    ----------
    search : SearchResult
    points : ndarray [B, k]
        Those of the likelihoods.
    is_settled : ndarray [B]
        Whether they converged.
    directions : ndarray [B, k, size]
        U, where U'U is what their uncertainty adds to the covariance of the mode.
    """

    search: SearchResult
    points: ndarray
    is_settled: ndarray
    directions: ndarray

    def put(self, index: ndarray, other: "Modes") -> None:
        self.search.put(index, other.search)
        for array, values in zip(self[1:], other[1:]):
            array[index] = values


def find_modes(objective: CurveObjective, starts: ndarray, ceilings: Tensor, max_rounds: int) -> Modes:
    """Search for each curve's mode and re-estimate its likelihood in turn, until that stops changing."""
    modes = None
    active = np.arange(len(starts))
    own = objective
    steps = np.zeros_like(active)
    for _ in range(max_rounds):
        found = own.minimize(starts, np.arange(len(starts)), LevenbergMarquardt.max_steps)
        points = own.misfit.points
        new, directions = _reestimated(own, found.system)
        new = new.minimum(of_curves(ceilings, active))
        change = np.abs((new - points).cpu().numpy()).max(1, initial=0)
        latest = Modes(found, points.cpu().numpy().copy(), change < CONVERGED_CHANGE, directions)
        if modes is None:
            modes = latest
        else:
            modes.put(active, latest)
        steps[active] += found.steps
        goes_on = (change > SETTLED_CHANGE) & (found.system.value < math.inf)
        (kept,) = (goes_on & (steps[active] < LevenbergMarquardt.max_steps)).nonzero()
        if not len(kept):
            break
        active = active[kept]
        starts = found.system.point[kept]
        own = own.take(kept, new[own.as_tensor(kept)])
    assert modes is not None
    return modes


def are_converged(modes: Modes) -> ndarray:
    return has_converged(modes.search) & modes.is_settled


def _reestimated(objective: CurveObjective, system: LinearSystem) -> tuple[Tensor, ndarray]:
    """Return the next points [B, k] of the likelihoods, and the `directions` at the present ones."""
    misfit = objective.misfit
    count, size = system.point.shape
    directions = np.zeros((*misfit.points.shape, size))
    if not misfit.coordinates.names:
        return misfit.points, directions
    rows = data_rows(system, objective)
    gaussians = Gaussians.of(objective, system.point, rows)
    weights = objective.weights(system.point)
    if isinstance(misfit, LeastSquares) and misfit.y.sigma is None and misfit.points.shape[1] == 1:
        gamma = objective.as_tensor(np.square(rows @ gaussians.root).sum((1, 2)))
        return _by_formula(objective, weights, gamma), directions

    low, high = objective.bounds
    is_free = ((low < system.point) & (system.point < high)).all(1)
    work = _NewtonStep(objective)
    new, whitened = objective.in_blocks(work, np.arange(count), weights, gaussians.of_weights(gaussians.root), is_free)
    # Without limits, the weights all but ignore a noise level.
    if misfit.coordinates.names != ("beta",):
        directions = whitened @ gaussians.root.transpose(0, 2, 1)
    elif misfit.y.censored is not None:
        has_limits = misfit.y.censored.flatten(1).any(1).cpu().numpy()
        directions = has_limits[:, None, None] * (whitened @ gaussians.root.transpose(0, 2, 1))
    return objective.as_tensor(new), directions


def _by_formula(objective: CurveObjective, weights: ndarray, gamma: Tensor) -> Tensor:
    """Return ln beta [B, 1], for beta = (N - gamma) / sum (y - t)^2 (PRML 5.180)."""
    misfit = objective.misfit

    def work(which: ndarray, x: Inputs, weights: ndarray) -> list[ndarray]:
        return [misfit.residuals(objective.outputs(weights, x), which)[0].square_().sum(1).cpu().numpy()]

    (whitened,) = objective.in_blocks(work, np.arange(len(weights)), weights)
    beta = misfit.points[:, 0].exp()
    squares = objective.as_tensor(whitened) / beta
    count = counts(misfit.y)
    new = ((count - gamma) / squares).where(gamma < count, em_beta(beta, count, gamma, squares))
    return beta_in_range(new.where(~new.isnan(), beta), torch.float64).log()[:, None]


class _NewtonStep:
    """The step of parameters that have no formula, for a block of curves."""

    def __init__(self, objective: CurveObjective) -> None:
        self._objective = objective
        self._misfit = objective.misfit

    def __call__(self, which: ndarray, x: Inputs, weights: ndarray, roots: ndarray, is_free: ndarray) -> list[ndarray]:
        """Return the new points [b, k], and the `directions` in units of the weights' `roots`."""
        objective, misfit = self._objective, self._misfit
        coordinates = misfit.coordinates
        linearised = objective.linearised(weights, x)
        if not linearised.sum().isfinite():
            linearised = objective.linearised(weights, x, mends=True).nan_to_num_(0, 0, 0)
        rows = misfit.as_rows(linearised[-1])
        # How far each output moves along each standard deviation of the weights, [b, size, M].
        spread = objective.as_tensor(roots).mT @ linearised[:-1].transpose(0, 1)
        points = of_curves(misfit.points, which)

        def errors_after(steps: Tensor) -> Tensor:
            log_probs = (misfit.terms(which, points + step).log_prob(rows) for step in steps)
            return torch.stack([-own.view(len(which), -1).sum(1) for own in log_probs])

        gradient, hessian = error_derivatives(coordinates, points, errors_after)
        free = objective.as_tensor(is_free)[:, None, None]
        slopes, traces = zip(*(self._along(which, points, axis, rows, spread, free) for axis in range(points.shape[1])))
        follows = torch.cat(slopes, 1).nan_to_num(0, 0, 0)
        explained = follows @ follows.mT
        is_gap = are_gaps(coordinates)
        convex = hessian - gradient.where(is_gap, 0).diag_embed()
        count = counts(misfit.y.map(lambda tensor: of_curves(tensor, which)))
        slope = -gradient - torch.stack(traces, 1) / 2
        step = newton_step(coordinates, slope, convex, explained * free, LEAST_SHARE, count)
        uncertainty = Marginal.of(hessian.nan_to_num(0, 0, 0), explained.nan_to_num(0, 0, 0), LEAST_SHARE).root
        return [(points + step.log1p().where(is_gap, step)).cpu().numpy(), (uncertainty.mT @ follows).cpu().numpy()]

    def _along(
        self, which: ndarray, points: Tensor, axis: int, rows: Tensor, spread: Tensor, is_free: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return how the weights follow one coordinate [b, 1, size], and the slope [b] of tr(A^-1 beta H) in it."""
        step = SMALL_STEP * torch.ones_like(points[0]).diag()[axis]
        ahead, behind = (self._misfit.terms(which, points + sign * step) for sign in (1, -1))
        follows = (ahead.score(rows) - behind.score(rows)).view(len(which), 1, -1) @ spread.mT / (2 * SMALL_STEP)
        shift = SMALL_STEP * ((follows * is_free) @ spread).view(rows.shape)
        sides = ((ahead, rows + shift), (behind, rows - shift))
        after, before = (along(terms.directions(outputs), spread).square().sum((1, 2)) for terms, outputs in sides)
        return follows, (after - before) / (2 * SMALL_STEP)
