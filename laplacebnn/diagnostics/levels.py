"""Discrete targets that leave a parameter with no estimate: a level that no row has, or classes that separate."""

from torch import Tensor

from laplacebnn.core.errors import warn
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.batch import Batch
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


def check_separation(problem: Problem, quadratic: LocalQuadratic) -> None:
    """Warn if a flat prior has let some rows become certain, by outputs of which the data say nothing."""
    model = quadratic.model
    if not model.weight_prior.improper or not is_discrete(model.likelihood, problem.example_output):
        return
    sample = problem.sample_outputs(model.weights, RESIDUAL_ROWS)
    if sample is None or not (terms_of(model.likelihood, sample[0].y).log_prob(sample[1]) > -1e-8).any():
        return
    linearised = Linearised(quadratic)
    x = sample[0].x
    if linearised.outputs(x, linearised.route(x)).output_variance().max() > 1e8:
        warn(
            "The targets separate perfectly: some rule in x predicts certain rows without fail, so a parameter runs to "
            "infinity, and its estimate means nothing. Give it a prior, such as Normal(0, 2.5) on a standardised input."
        )
