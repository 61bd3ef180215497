"""Signs that the error bars of named parameters may mislead, each with a warning that names them."""

from collections.abc import Iterable, Sequence

import numpy as np

from laplacebnn.core.errors import warn
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.named import NamedPrecision
from laplacebnn.curvature.structures.square_root import SquareRootCurvature
from laplacebnn.model.problem import Problem
from laplacebnn.optimize.profiles import Profile
from laplacebnn.optimize.restarts import are_undetermined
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
    flat = [name for prior in named.priors if prior.distribution is None for name in prior.entry_names]
    rows = problem.data.full_batch
    if rows is not None and rows.y.weight is None and len(rows.y) > len(flat):
        return
    statistics = problem.statistics(model.likelihood, model.weights)
    count = float(statistics.count.sum())
    needs_spare = chooses_beta and statistics.hold_at_any_beta
    if count < len(flat) or (needs_spare and count == len(flat)):
        raise ValueError(
            f"There are {count:g} points, which are too few for {len(flat)} parameters with flat priors "
            f"({_listed(flat)}){' and the noise' if needs_spare else ''}. Add points, give priors, or fix some."
        )


def check_named_parameters(quadratic: LocalQuadratic, stationary: Sequence[int] | None = None) -> bool:
    """Check the named parameters of a fit, and return whether the data determine all of them, inside their bounds.

    `stationary` lists the coordinates whose curvature `with_stationary_parameters` has supplied.
    """
    named = quadratic.model.weight_prior
    if not isinstance(named, ProductPrior):
        return False
    precision = quadratic.precision
    assert isinstance(precision, NamedPrecision)
    gaussian = precision.named_gaussian
    names = _coordinate_names(quadratic)
    if stationary:
        warn(
            f"The curve has no slope in {_listed(names[list(stationary)].tolist())} at the best value, as where a "
            "parameter that enters squared is best at 0. The intervals allow for that, but the standard deviations and "
            "the evidence are only rough. Fit the square, with a bound, or use lb.HMC()."
        )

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
    return not (undetermined.any() or on_bound.any())


def check_profiles(quadratic: LocalQuadratic, profiles: Sequence[Profile]) -> None:
    """Warn of the coordinates whose profile of E, with the others at their best, is far from a parabola."""
    precision = quadratic.precision
    assert isinstance(precision, NamedPrecision)
    std = precision.named_gaussian.std.tolist()

    def is_far(profile: Profile) -> bool:
        reach = REACH * std[profile.coordinate]
        says = np.interp(reach, profile.distances, profile.equivalents, right=np.nan)
        # Where the profile ends short of the reach, only an end that is steeper than a Gaussian's tells anything.
        return says < reach / GAUSSIAN_FACTOR or np.fmin(says, profile.equivalents[-1]) > reach * GAUSSIAN_FACTOR

    if skewed := sorted({profile.coordinate for profile in profiles if is_far(profile)}):
        warn(
            f"The posterior of {_listed(_coordinate_names(quadratic)[skewed].tolist())} is far from Gaussian. Its "
            "interval follows its profile, but its standard deviation, the predictions' error bars and the evidence "
            "are only rough. Use lb.HMC(), or reparameterise, as by a logarithm."
        )


def _coordinate_names(quadratic: LocalQuadratic) -> np.ndarray:
    named = as_product(quadratic.model.weight_prior)
    return np.array(named.entry_names)[named.laplace.positions.tolist()]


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
    return are_undetermined(rows[None])[0]
