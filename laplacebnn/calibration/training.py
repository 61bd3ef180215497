"""The calibration that a fit takes from its own training rows, and what becomes of it later."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from laplacebnn.calibration.fitting import CLEAR_GAIN, can_calibrate, held_out_loss
from laplacebnn.calibration.held_out import predict_rows
from laplacebnn.calibration.leave_one_out import (
    MOST_ROWS,
    LeaveOneOut,
    can_fit_noise,
    has_few_outputs,
    has_trained_weights,
)
from laplacebnn.calibration.sample import sample_rows
from laplacebnn.calibration.widening import can_widen, extend_widening, fit_widening
from laplacebnn.core.errors import TooLargeError
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration, Widening
from laplacebnn.likelihoods.noise import has_gaussian_noise
from laplacebnn.model.distributed import read_problem
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem
from laplacebnn.prediction.linearised import ForeignRowsError, Linearised
from laplacebnn.prediction.route import Route


def calibrate_fit(quadratic: LocalQuadratic, problem: Problem, fixed: tuple[str, ...], searched: bool) -> Calibration:
    """Return the calibration of a fit by the evidence, which held `fixed`, and `searched` for its weights or not."""
    model = quadratic.model
    calibration = UNCALIBRATED
    if _leaves_rows_out(quadratic, problem, fixed, searched):
        # Such a posterior has no linearised predictive, or rounding has spoiled its leverages.
        with suppress(TooLargeError, ForeignRowsError):
            calibration = LeaveOneOut(quadratic, problem, searched).calibration()
    return replace(calibration, widening=widening_of_fit(model, problem, fixed))


def widening_of_fit(model: Model, problem: Problem, fixed: tuple[str, ...]) -> Widening | None:
    """Return the widening beyond the inputs' range, for a fit that was left to choose alpha."""
    if model.is_adapted and "alpha" not in fixed and can_widen(model) and has_few_outputs(problem):
        return fit_widening(model, problem.before_features or problem)
    return None


def _leaves_rows_out(quadratic: LocalQuadratic, problem: Problem, fixed: tuple[str, ...], searched: bool) -> bool:
    """Return whether a fit is to calibrate itself unasked."""
    model = quadratic.model
    if model.likelihood.is_classification:
        return "confidence" in model.defaults.checks
    chose_noise = has_gaussian_noise(model.likelihood) and model.likelihood.has_beta and "beta" not in fixed
    is_open = model.is_adapted or has_trained_weights(model, problem, searched)
    return chose_noise and is_open and can_fit_noise(quadratic, problem)


def calibrate_on_request(quadratic: LocalQuadratic, data: Any, searched: bool) -> Calibration:
    """Return the best calibration, within the inputs' range, of a posterior that was fitted on `data`."""
    model = quadratic.model
    if not can_calibrate(model.likelihood):
        raise ValueError(
            f"leave_one_out calibrates Gaussian, Bernoulli and Categorical, not {model.likelihood!r}. Use validation=."
        )
    problem = read_problem(model, data)
    if problem.data.one_shot:
        problem = problem.with_data(problem.data.cached())
    return LeaveOneOut(quadratic, problem, searched, requested=True).calibration()


def calibrate_update(calibration: Calibration, quadratic: LocalQuadratic, new_rows: Problem) -> Calibration:
    """Return the calibration of a posterior that had this one, once it has been updated to `quadratic`.

    The range takes in the new rows. A noise is dropped if 1/beta predicts them clearly better.
    """
    new_rows = new_rows.before_features or new_rows
    if calibration.widening is not None:
        rows = new_rows.data.expected_rows or len(new_rows.example_batch.y)
        targets = rows * new_rows.example_batch.y.values[0].numel()
        share = min(1.0, targets / float(quadratic.statistics.count.sum()))
        widening = extend_widening(calibration.widening, quadratic.model, new_rows, share)
        calibration = replace(calibration, widening=widening)
    if calibration.noise is None:
        return calibration
    batches = sample_rows(new_rows, MOST_ROWS)
    route = Route.of_problem(quadratic, new_rows)

    def loss(own: Calibration) -> float:
        return held_out_loss(list(predict_rows(Linearised(quadratic, own), batches, route)), own.of_targets)

    without = replace(calibration, noise=None, epistemic=1.0)
    return without if loss(without) < loss(calibration) - CLEAR_GAIN else calibration
