"""Discrete targets that leave a parameter with no estimate: a level that no row has, or classes that separate."""

from torch import Tensor

from laplacebnn.core.errors import warn
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.batch import Batch
from laplacebnn.data.inputs import Inputs
from laplacebnn.evidence.likelihood_step import is_certain_of_every_row, names_without_formula
from laplacebnn.evidence.loop import Evidence
from laplacebnn.evidence.uncertainty import find_uncertainty
from laplacebnn.likelihoods.base import is_discrete
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.likelihoods.ordinal import Ordinal
from laplacebnn.model.data_checks import RESIDUAL_ROWS
from laplacebnn.model.problem import Problem
from laplacebnn.prediction.linearised import Linearised


def check_levels(problem: Problem) -> None:
    """Refuse to estimate the cuts of an `Ordinal` if one of its levels has no rows."""
    likelihood = problem.model.likelihood
    if not isinstance(likelihood, Ordinal) or problem.data.one_shot:
        return

    def counts(batch: Batch) -> list[Tensor]:
        y = batch.y
        # A limit may stand for any level, unless it is the first or the last.
        weights = y.entry_weights.double() * (y.is_measured | (y.values == 0) | (y.values == likelihood.levels - 1))
        return [y.values.long().flatten().bincount(weights.flatten(), likelihood.levels).double()]

    (totals,) = problem.sum(counts)
    if empty := (totals == 0).nonzero()[:, 0].tolist():
        raise ValueError(
            f"No row of y has the level {empty[0]}, of Ordinal's levels 0 to {likelihood.levels - 1}, so the data say "
            "nothing of where its cuts lie. Number the levels that occur from 0, as with np.unique(y, "
            "return_inverse=True), and give Ordinal their count."
        )


def check_separation(problem: Problem, quadratic: LocalQuadratic, tune: Evidence | None) -> None:
    """Warn if a flat prior has let some rows become certain, by outputs of which the data say nothing."""
    model = quadratic.model
    if not model.weight_prior.improper or not is_discrete(model.likelihood, problem.example_output):
        return
    estimated = [] if tune is None else names_without_formula(quadratic, tune.fixed)
    if (estimated and is_certain_of_every_row(quadratic, problem)) or _some_separate(problem, quadratic, estimated):
        warn(
            "The targets separate perfectly: some rule in x predicts certain rows without fail, so a parameter runs to "
            "infinity, and its estimate means nothing. Give it a prior, such as Normal(0, 2.5) on a standardised input."
        )


def _some_separate(problem: Problem, quadratic: LocalQuadratic, estimated: list[str]) -> bool:
    """`estimated` names the likelihood's parameters that are not held."""
    model = quadratic.model
    sample = problem.sample_outputs(model.weights, RESIDUAL_ROWS)
    if sample is None:
        return False
    (x, y), output = sample
    if not (terms_of(model.likelihood, y).log_prob(output) > -1e-5).any():
        return False
    if _largest_deviation(quadratic, x) > 1e4:
        return True
    if "cut" not in estimated:
        return False
    # Where levels meet only at ties in x, the weights and the cuts run off together, though neither could alone.
    uncertainty = find_uncertainty(quadratic, problem, fixed=())
    if uncertainty is None or uncertainty.directions is None:
        return False
    return _largest_deviation(quadratic.widened(uncertainty.directions), x) > 3 * float(output.abs().max())


def _largest_deviation(quadratic: LocalQuadratic, x: Inputs) -> float:
    linearised = Linearised(quadratic)
    return float(linearised.outputs(x, linearised.route(x)).output_variance().max().sqrt())
