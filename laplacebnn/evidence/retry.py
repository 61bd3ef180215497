"""A second fit, from a start that can follow fine structure, where the first took signal for noise."""

import math

import torch
from torch import Tensor

from laplacebnn.core.checks import fixed_noise
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.batch import Batch
from laplacebnn.evidence.safeguards import HIGH_BETA
from laplacebnn.evidence.updates import MOST_GAMMA_SHARE, chosen
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.model.data_checks import DataMoments, explains_little
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem
from laplacebnn.optimize.base import OptimizeResult
from laplacebnn.prediction.linearised import ForeignRowsError, Linearised
from laplacebnn.prediction.route import Route

#: A retry multiplies the first layer's starting weights by this. Gentle units would find the smooth answer again.
RETRY_STEEPNESS = 4.0
#: Below this many rows a retry costs little and the residuals show little, so weaker signs are enough to start one.
FEW_ROWS = 150


def retry_start(problem: Problem, result: OptimizeResult, fixed: tuple[str, ...], moments: DataMoments) -> Model | None:
    """Return a start with a weak prior, little noise and steep units if the fit took signal for noise, or else None."""
    model = problem.model
    alpha = 0.01 if "alpha" in chosen(model, fixed) else None
    beta = None
    if model.likelihood.has_beta and "beta" not in fixed:
        beta = HIGH_BETA / moments.variance_by_beta(model)
    can_retry = problem.has_hidden_units and (alpha is not None or beta is not None)
    fitted = result.quadratic.model
    errors = 3 * min(1, problem.data.rows / FEW_ROWS)
    if can_retry and (
        explains_little(problem, fitted, result.quadratic.statistics) or leaves_structure(problem, fitted, errors)
    ):
        return model.replace(weights=_steeper(model), alpha=alpha, beta=beta)
    return None


def _steeper(model: Model) -> Tensor:
    """Return the weights with those of the first layer further from the prior's mean, so that its units bend sooner."""
    slices = model.function.slices
    if model.function.ends:  # its start may be an earlier fit, whose idle units could not grow again
        fan_ins = {own.layer: own.value.shape[1] for own in slices if own.value.ndim == 2}
        variances = torch.cat([model.weights.new_full((own.size,), 1 / (3 * fan_ins[own.layer])) for own in slices])
        model = model.replace(weights=variances.sqrt() * fixed_noise(variances, model.dim))
    in_first_layer = torch.zeros_like(model.prior_precision, dtype=torch.bool)
    for parameter in slices:
        in_first_layer[parameter.span] = parameter.layer == slices[0].layer
    is_scaled = in_first_layer & (model.prior_precision > 0)  # a named parameter could leave its range
    return model.weights + (RETRY_STEEPNESS - 1) * model.weight_prior.offset(model.weights) * is_scaled


def leaves_structure(problem: Problem, model: Model, errors: float) -> bool:
    """Return whether each row's residual resembles that of the nearest other input, by so many standard `errors`.

    A residual is the log-likelihood's gradient in the outputs. Noise leaves them uncorrelated, and a fit that follows
    some of the noise leaves them opposed.
    """
    x = problem.example_batch.x
    if not (isinstance(x, Tensor) and x.ndim == 2 and x.is_floating_point()):
        return False
    sample = problem.sample_outputs(model.weights, 1000)
    if sample is None:
        return False
    (x, y), output = sample
    assert isinstance(x, Tensor)
    residuals = terms_of(model.likelihood, y).score(output).flatten(1).double()
    x = (x - x.mean(0)) / x.std(0).where(x.amax(0) > x.amin(0), 1)
    # Copies of a row would resemble each other whatever the fit.
    distances = torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist")
    products = residuals * residuals[distances.where(distances > 0, math.inf).argmin(1)]
    # Two rows that are each other's nearest count their product twice.
    return bool((products.sum(0) > errors * (2 * products.square().sum(0)).sqrt()).any())


def is_better(problem: Problem, retry: LocalQuadratic, first: LocalQuadratic) -> bool:
    """Return whether a retry has the higher evidence, or better predicts rows that are left out.

    The evidence is that of one mode. Each further unit in use multiplies the number of equal modes (PRML 5.7.2), so on
    few rows it can favour a constant over a clear wave. Leave-one-out flatters a fit that all but interpolates.
    """
    if retry.log_evidence > first.log_evidence:
        return True
    is_determined = (retry.gamma_by_beta < MOST_GAMMA_SHARE * retry.statistics.count).all()
    if not (
        retry.model.likelihood.has_beta and is_determined and retry.curvature.is_full and retry.curvature_type.is_ggn
    ):
        return False
    has_found_more = retry.gamma.sum() > first.gamma.sum() + 1
    batches = problem.sample(1000) if has_found_more and not problem.network.rows_interact else []
    try:
        return _left_out_log_prob(problem, retry, batches) > _left_out_log_prob(problem, first, batches)
    except ForeignRowsError:  # a limit's curvature is that of an earlier beta, or rounding has spoiled the leverages
        return False


def _left_out_log_prob(problem: Problem, quadratic: LocalQuadratic, batches: list[Batch]) -> float:
    route = Route.of_problem(quadratic, problem)
    parts = (part for batch in batches for part in problem.split(batch, route.batch_rows))
    held_out = Linearised(quadratic).held_out
    return sum(
        float(held_out(part, route).log_prob_of(part.y).double() @ part.y.row_weights.double()) for part in parts
    )
