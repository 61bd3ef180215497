"""Fitting one batch of curves, and judging each."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from scipy import special

from laplacebnn.diagnostics.named import GAUSSIAN_FACTOR, REACH
from laplacebnn.each.modes import Gaussians, Modes, are_converged, counts, data_rows, find_modes
from laplacebnn.likelihoods.noise import needs_sigma
from laplacebnn.optimize.curves import CurveObjective
from laplacebnn.optimize.least_squares import has_converged
from laplacebnn.optimize.profiles import Profiler
from laplacebnn.optimize.restarts import Residuals, are_irregular, are_loose, are_undetermined, better_starts
from laplacebnn.optimize.stationary import are_suspects, missing_roots, search_with_roots

#: What is said of a curve, of which the first that applies counts. Files hold the index.
VERDICTS = (
    "invalid data",
    "too few points",
    "constant",
    "not converged",
    "undetermined",
    "poor fit",
    "on a bound",
    "far from Gaussian",
    "ok",
)
#: A curve with a verdict before this one has failed.
FIRST_DOUBT = VERDICTS.index("poor fit")
#: Among very many curves chance gives any usual level, so a poor fit takes this z-score.
POOR_FIT_SCORE = 4.0
#: So many curves try their other starts together.
RESTARTED_TOGETHER = 256


class Results(NamedTuple):
    """What is kept of B curves. It is NaN where a fit gives nothing.

    Attributes
    ----------
    verdict : ndarray [B]
        Indices into `VERDICTS`.
    weights, std : ndarray [B, P]
    likelihood : ndarray [B, k]
        The coordinates of its estimated parameters.
    log_evidence : ndarray [B]
        Without the term for the mass beyond the bounds.
    root : ndarray [B, size, size]
        That of the Gaussian, which that term needs. It is empty if there are no bounds.
    checksum : ndarray [B]
        Of the targets, to notice if the user has since changed them.
    """

    verdict: ndarray
    weights: ndarray
    std: ndarray
    likelihood: ndarray
    log_evidence: ndarray
    root: ndarray
    checksum: ndarray

    def put(self, index: ndarray, other: "Results") -> None:
        for array, values in zip(self, other):
            array[index] = values


def _restart(
    objective: CurveObjective, modes: Modes, starts: ndarray, ceilings: torch.Tensor, max_rounds: int
) -> Residuals:
    """Fit again, in place, the curves for which other starts find a better mode. Return the residuals of all."""
    every = np.arange(len(starts))
    fitted = objective.take(every, objective.as_tensor(modes.points))
    system = modes.search.system
    residuals = Residuals.of(fitted, system.point, every)
    has_failed = ~has_converged(modes.search) | are_irregular(fitted, system, starts)
    (wanted,) = residuals.call_for_restart(has_failed).nonzero()
    if not len(wanted):
        return residuals
    count = counts(objective.misfit.y).cpu().numpy()
    parts = np.array_split(wanted, math.ceil(len(wanted) / RESTARTED_TOGETHER))
    found = [better_starts(fitted, system.point[own], starts[own], own, count[own]) for own in parts]
    points, is_better = map(np.concatenate, zip(*found))
    if not is_better.any():
        return residuals
    index = objective.as_tensor(wanted[is_better])
    again = objective.take(wanted[is_better], objective.misfit.points[index])
    modes.put(wanted[is_better], find_modes(again, points[is_better], ceilings[index], max_rounds))
    return Residuals.of(objective.take(every, objective.as_tensor(modes.points)), system.point, every)


def _with_stationary_parameters(objective: CurveObjective, modes: Modes) -> tuple[ndarray, ndarray]:
    """Return the root of the data's curvature with any that a coordinate lacks, and which curves [B] lack some."""
    system = modes.search.system
    rows = data_rows(system, objective)
    weights = objective.as_tensor(objective.weights(system.point))
    slopes = np.linalg.norm(rows, axis=1)
    tangents = np.ones_like(slopes)
    positions = objective.coordinates.positions
    if objective.prior.has_distributions:
        tangent = objective.prior.expand_at(objective.as_tensor(system.point))[2]
        tangents = tangent[:, positions].diagonal(dim1=1, dim2=2).abs().cpu().numpy()
    suspects = are_suspects(slopes / tangents, weights[:, positions].cpu().numpy(), objective.coordinates)
    suspects &= (system.value < math.inf)[:, None]
    every = np.arange(len(rows))
    missing = missing_roots(objective, system, every, suspects) if suspects.any() else np.zeros_like(slopes)
    is_stationary = missing.sum(1) > 0
    (which,) = is_stationary.nonzero()
    if not len(which):
        return rows, is_stationary
    found = search_with_roots(objective, system.point[which], which, missing[which])
    plain = found.system._replace(root=found.system.root[:, : system.root.shape[1]])
    modes.search.put(which, found._replace(system=plain))
    return np.concatenate([rows, missing[:, None] * np.eye(slopes.shape[1])], 1), is_stationary


def _fit_poorly(objective: CurveObjective, residuals: Residuals) -> ndarray:
    """Return which curves leave a pattern in their residuals, or scatter more than a sigma that is all their noise."""
    found = residuals.show_a_pattern(POOR_FIT_SCORE)
    if not needs_sigma(objective.model.likelihood):
        return found
    dof = np.maximum(residuals.n_targets - objective.model.dim, 1)
    is_implausible = special.chdtrc(dof, residuals.squares) < special.ndtr(-POOR_FIT_SCORE)
    return found | (is_implausible & (residuals.squares > 1.2 * dof))


@np.errstate(all="ignore")
def fit_batch(objective: CurveObjective, starts: ndarray, ceilings: torch.Tensor, max_rounds: int) -> Results:
    """Fit curves from their `starts` [B, size]. The objective has their likelihoods' first points."""
    modes = find_modes(objective, starts, ceilings, max_rounds)
    residuals = _restart(objective, modes, starts, ceilings, max_rounds)
    objective = objective.take(np.arange(len(starts)), objective.as_tensor(modes.points))
    rows, is_stationary = _with_stationary_parameters(objective, modes)
    system = modes.search.system
    gaussians = Gaussians.of(objective, system.point, rows)
    low, high = objective.bounds

    is_converged = are_converged(modes)
    # With fewer targets than parameters, the priors are meant to decide.
    is_short = (residuals.n_targets < starts.shape[1])[:, None]
    is_undetermined = np.where(is_short, ~rows.any(1), are_undetermined(rows)).sum(1) > 0
    distance = np.minimum(system.point - low, high - system.point)
    is_on_bound = (distance <= 1e-4 * np.minimum(np.linalg.norm(gaussians.root, axis=2), high - low)).any(1)
    (regular,) = (is_converged & ~is_undetermined & ~is_on_bound & ~is_stationary).nonzero()
    profiler = Profiler(objective, regular, system.point[regular], gaussians.root[regular], system.value[regular])
    skewed = profiler.are_skewed(REACH, 1 / GAUSSIAN_FACTOR, GAUSSIAN_FACTOR)
    is_skewed = is_stationary.copy()
    is_skewed[regular] = skewed.any(1)
    # Such a parameter has run away, as the log rate of no counts does. One that is near 0 by chance is not skewed.
    is_undetermined[regular] = (skewed & are_loose(objective, system, starts)[regular]).any(1)
    signs = [~is_converged, is_undetermined, _fit_poorly(objective, residuals), is_on_bound, is_skewed]
    verdict = np.select(signs, range(VERDICTS.index("not converged"), VERDICTS.index("ok")), VERDICTS.index("ok"))

    root = np.concatenate([gaussians.root, modes.directions.transpose(0, 2, 1)], 2)
    std = np.linalg.norm(gaussians.of_weights(root), axis=2)
    # Between two bounds, no spread is wider than that of the uniform prior.
    positions = objective.coordinates.positions.tolist()
    std[:, positions] = np.minimum(std[:, positions], (high - low) / 12**0.5)
    log_evidence = -system.value - (gaussians.log_det - len(low) * math.log(math.tau)) / 2
    results = Results(
        verdict,
        objective.weights(system.point),
        std,
        modes.points,
        log_evidence,
        gaussians.root if np.isfinite(objective.bounds).any() else gaussians.root[:, :0, :0],
        np.zeros(len(starts)),
    )
    for array in results[1:6]:
        array[~is_converged] = np.nan
    return results
