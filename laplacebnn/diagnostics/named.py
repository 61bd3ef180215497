"""Signs that the error bars of named parameters may mislead, each with a warning that names them."""

import math
from collections.abc import Iterable

import numpy as np

from laplacebnn.core.errors import warn
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.named import NamedPrecision
from laplacebnn.curvature.structures.square_root import SquareRootCurvature
from laplacebnn.curvature.truncation import TruncatedGaussian
from laplacebnn.model.problem import Problem
from laplacebnn.optimize.least_squares import PointObjective, search
from laplacebnn.optimize.objective import Objective
from laplacebnn.priors.product import ProductPrior, as_product

#: The profile of E is examined this many standard deviations either side of the mode.
REACH = 2.0
#: There it must say the same number of standard deviations, to within this factor.
GAUSSIAN_FACTOR = 1.5


def _listed(names: Iterable[str]) -> str:
    names = [repr(name) for name in names]
    return ", ".join(names[:8] + ["..."] * (len(names) > 8))


def check_enough_points(problem: Problem, chooses_beta: bool) -> None:
    """Refuse fewer targets than flat parameters, or just as many if the noise is to be estimated from them too."""
    model = problem.model
    named = model.weight_prior
    if not isinstance(named, ProductPrior) or problem.data.one_shot:
        return
    statistics = problem.statistics(model.likelihood, model.weights)
    flat = [name for prior in named.priors if prior.distribution is None for name in prior.entry_names]
    count = float(statistics.count.sum())
    needs_spare = chooses_beta and statistics.hold_at_any_beta
    if count < len(flat) or (needs_spare and count == len(flat)):
        raise ValueError(
            f"There are {count:g} points, which are too few for {len(flat)} parameters with flat priors "
            f"({_listed(flat)}){' and the noise' if needs_spare else ''}. Add points, give priors, or fix some."
        )


def check_named_parameters(quadratic: LocalQuadratic, objective: Objective | None) -> None:
    """Check the named parameters of a fit. `objective` is given if the weights are at its mode."""
    named = quadratic.model.weight_prior
    if not isinstance(named, ProductPrior):
        return
    precision = quadratic.precision
    assert isinstance(precision, NamedPrecision)
    gaussian = precision.named_gaussian
    names = np.array(named.entry_names)[named.laplace.positions.tolist()]

    undetermined = _undetermined(quadratic, precision)
    if undetermined.any():
        fault = f"cannot tell {_listed(names[undetermined].tolist())} apart"
        if undetermined.sum() == 1:
            fault = f"say nothing about {_listed(names[undetermined].tolist())}"
        warn(f"The data {fault} where the search ended. Fix one, rewrite the function, or try another start.")
    distance = (gaussian.center - gaussian.low).minimum(gaussian.high - gaussian.center)
    # Within 1e-4 of a standard deviation, or of the distance between two bounds.
    on_bound = (distance <= 1e-4 * gaussian.std.minimum(gaussian.high - gaussian.low)).cpu().numpy()
    on_bound &= ~undetermined | (distance == 0).cpu().numpy()
    if on_bound.any():
        warn(
            f"{_listed(names[on_bound].tolist())} ended on a bound, where the error bars and the evidence are only "
            "rough. Widen the bound, fix the parameter there, or use lb.HMC()."
        )
    if objective is None or "profile" not in quadratic.model.defaults.checks or undetermined.any() or on_bound.any():
        return
    skewed = _far_from_gaussian(PointObjective(objective, quadratic.model), gaussian)
    if skewed:
        warn(
            f"The posterior of {_listed(names[skewed].tolist())} is far from Gaussian, so its error bars and the "
            "evidence are only rough. Use lb.HMC(), or reparameterise, as by a logarithm."
        )


def _undetermined(quadratic: LocalQuadratic, precision: NamedPrecision) -> np.ndarray:
    """Return whether each named coordinate takes part in a direction along which no output changes."""
    named = as_product(quadratic.model.weight_prior)
    if not isinstance(quadratic.curvature, SquareRootCurvature):
        # Beside a network, only a flat prior can leave a parameter without an error bar.
        is_flat = np.array([prior.distribution is None for prior in named.priors for _ in prior.entry_names])
        is_loose = quadratic.all_gammas[len(named.alpha) :].cpu().numpy() < 0.9
        return (is_flat & is_loose)[named.laplace.positions.tolist()]
    rows = precision.to_points(quadratic.curvature.rows(quadratic.curvature_scale)).cpu().numpy()
    norms = np.linalg.norm(rows, axis=0)
    if quadratic.statistics.count.sum() < len(norms):  # then the priors are meant to decide
        return norms == 0
    _, singular_values, directions = np.linalg.svd(rows / np.where(norms > 0, norms, 1), full_matrices=False)
    # A parameter takes part in such a direction if it has a hundredth of it.
    return np.linalg.norm(directions[singular_values < 1e-8], axis=0) > 0.01


def _far_from_gaussian(objective: PointObjective, gaussian: TruncatedGaussian) -> list[int]:
    """Return the coordinates whose profile of E, with the others at their best, is far from a parabola.

    A valley that bends leaves each parameter's own error bar right, so a straight line alone cannot condemn it.
    """
    center = objective.start
    low, high = objective.bounds
    root = gaussian.root.cpu().numpy()
    at_mode = objective.value(center)
    least = (REACH / GAUSSIAN_FACTOR) ** 2 / 2
    most = (REACH * GAUSSIAN_FACTOR) ** 2 / 2
    std = np.linalg.norm(root, axis=1)

    def rise(index: int, sign: int) -> float:
        point = center + sign * REACH * root @ root[index] / std[index]
        # Beyond a bound there is nothing to check, and within rounding of the mode nothing can be seen.
        if not low[index] < point[index] < high[index] or std[index] < 1e-12 * abs(center[index]):
            return REACH**2 / 2
        if (point != point.clip(low, high)).any():  # another parameter's bound makes it steeper, as is allowed for
            return min(REACH**2 / 2, profile(point.clip(low, high), index))
        return profile(point, index)

    def profile(point: np.ndarray, index: int) -> float:
        straight = objective.value(point) - at_mode
        if straight <= most or len(center) == 1:
            return straight
        start = objective.linearise(point)
        if start.value == math.inf:
            return math.inf
        is_held = np.arange(len(center)) == index
        held = (np.where(is_held, point, low), np.where(is_held, point, high))
        found = search(objective.linearise, start, 10 * std, held, max_steps=20, tolerance=0.05)
        return found.system.value - at_mode

    return [index for index in range(len(center)) if not all(least <= rise(index, sign) <= most for sign in (-1, 1))]
