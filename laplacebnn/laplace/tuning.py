"""New hyperparameters for a fitted posterior, with the same weights and curvature."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from laplacebnn.core.memory import batch_rows
from laplacebnn.core.runtime import differentiable, progress_bar
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.distributed import synchronized
from laplacebnn.laplace.diagnostics import check_hyperparameters
from laplacebnn.laplace.posterior import LaplacePosterior
from laplacebnn.laplace.updates import Evidence, Round, Rule, tune_at_fixed_weights
from laplacebnn.laplace.validation import tune_on_validation
from laplacebnn.likelihoods.categorical import Bernoulli, Categorical
from laplacebnn.likelihoods.gaussian import Gaussian
from laplacebnn.model.distributed import read_problem
from laplacebnn.prediction.calibration import TRAINING_TEMPERATURES, Scored, calibrate, left_out_forecast
from laplacebnn.prediction.forecast import Calibration
from laplacebnn.prediction.linearised import jacobian_floats, mixture


@differentiable()
def tune(
    posterior: LaplacePosterior,
    evidence: Evidence | None = None,
    *,
    validation: Any = None,
    leave_one_out: Any = None,
    progress: bool = True,
) -> LaplacePosterior:
    """A new posterior with the same weights and curvature. By default alpha and beta maximise the evidence.

    Parameters
    ----------
    evidence : Evidence, optional
        Its `fixed` says what to hold. By default that is what the fit held.
    validation : data, optional
        Choose alpha, beta and a calibration for the highest log-likelihood of these held-out rows instead.
        The calibration is a temperature for classes, and Student-t tails for Gaussian noise.
    leave_one_out : data, optional
        Keep alpha and beta, and fit that calibration to these training rows, each predicted as if left out.
    """
    if not isinstance(posterior, LaplacePosterior):
        raise TypeError(f"tune needs the result of a Laplace fit, not a {type(posterior).__name__}.")
    if validation is not None and leave_one_out is not None:
        raise ValueError("Pass validation or leave_one_out, not both: each sets the whole calibration.")
    if evidence is not None and not isinstance(evidence, Evidence):
        raise TypeError("evidence must be lb.Evidence(...). Pass data by keyword: validation= or leave_one_out=.")
    fixed = (evidence or posterior._method.tune or Evidence()).fixed
    state, report, history = posterior._state, posterior._report, list(posterior.history)
    if leave_one_out is not None:
        with synchronized(leave_one_out, 0, state.model.device, state.signature):
            report = replace(report, calibration=calibrate_left_out([state], leave_one_out, progress))
    elif validation is not None:
        with (
            synchronized(validation, 0, state.model.device, (fixed, state.signature)),
            progress_bar("Tuning", progress, unit=" trials") as bar,
        ):
            state, calibration, _ = tune_on_validation(state, report.calibration, fixed, validation, bar.update)
        report = replace(report, settled=True, calibration=calibration, history=(*history, Round.of("tune", state)))
    else:
        state, settled = tune_at_fixed_weights(state, Rule(fixed), history)
        check_hyperparameters(state, settled, fixed)
        report = replace(report, settled=settled, calibration=Calibration(), history=tuple(history))
    tuned = LaplacePosterior(state, posterior._method, report, posterior._problem)
    tuned._seconds = posterior._seconds
    return tuned


def calibrate_left_out(states: Sequence[LocalQuadratic], data: Any, progress: bool) -> Calibration:
    """For the equal mixture of these posteriors, all fitted on `data`."""
    model = states[0].model
    if not isinstance(model.likelihood, Gaussian | Bernoulli | Categorical):
        raise ValueError(
            f"leave_one_out calibrates Gaussian, Bernoulli and Categorical, not {model.likelihood!r}. Use validation=."
        )
    problem = read_problem(model, data)
    floats = problem.row_numel + jacobian_floats(states[0], problem.example_batch.x, problem.example_output[0].numel())
    batches = problem.data.batches(batch_rows(floats, model.function.device))
    rows = [
        Scored(mixture([left_out_forecast(state, batch) for state in states]), batch.y)
        for batch in progress_bar("Calibrating", progress, batches, unit=" batches")
    ]
    return calibrate(problem.data.all_gather(rows), TRAINING_TEMPERATURES)[0]
