"""Adding rows to a Laplace posterior, with a check that the earlier ones are not forgotten."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from laplacebnn.calibration.held_out import predict_rows
from laplacebnn.calibration.training import calibrate_update
from laplacebnn.core.errors import TooLargeError, warn
from laplacebnn.core.random import permutation
from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.base import Structure
from laplacebnn.data.batch import Batch, concatenate, row_shapes
from laplacebnn.data.inputs import byte_size
from laplacebnn.diagnostics.fit import check_mode, check_structure
from laplacebnn.diagnostics.named import check_named_parameters
from laplacebnn.diagnostics.residuals import check_chi_square
from laplacebnn.evidence.loop import Round
from laplacebnn.laplace.fit_info import FitInfo
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem
from laplacebnn.optimize import as_optimizer
from laplacebnn.optimize.base import Callback, OptimizeResult
from laplacebnn.optimize.objective import Objective
from laplacebnn.optimize.sequential import SequentialObjective
from laplacebnn.prediction.linearised import Linearised

#: The most rows, and the most bytes of them, that a posterior keeps for replay.
REPLAY_ROWS = 1024
REPLAY_BYTES = 2**16
#: More rows cannot widen an error bar, so an update that multiplies the earlier rows' by this much has failed.
LARGEST_WIDENING = 1.5


def add_rows(
    previous: LocalQuadratic, info: FitInfo, problem: Problem, structure: Structure, optimizer: Any, callback: Callback
) -> tuple[LocalQuadratic, FitInfo]:
    """Return the expansion of the earlier rows and the rows of `problem` together, and the record of the fit."""
    if optimizer is None:
        quadratic = _sequential(previous, problem, structure).expand(problem.model)
        info = replace(info, optimizer=None, gradient_norm=None)
    else:
        problem.data.require_second_pass("the search for w_MAP")
        problem = problem.cached()
        optimizer = as_optimizer(optimizer, problem)

        def minimize(objective: Objective) -> OptimizeResult:
            return optimizer.start(objective, callback).minimize(objective.expand_ggn(problem.model))

        result = _find_mode(previous, info.replay_rows, problem, structure, minimize)
        check_mode(result, optimizer.advice)
        quadratic = result.quadratic
        info = info.after_search(optimizer, result)
    earlier_share = float(previous.statistics.count.sum() / quadratic.statistics.count.sum())
    replay_rows = sample_replay_rows(problem, info.replay_rows, earlier_share)
    quadratic.statistics.check_finite()
    check_structure(quadratic)
    check_chi_square(quadratic)
    check_named_parameters(quadratic, None)
    info = replace(info, calibration=calibrate_update(info.calibration, quadratic, problem))
    return quadratic, replace(info, history=(*info.history, Round.of("update", quadratic)), replay_rows=replay_rows)


def _sequential(previous: LocalQuadratic, problem: Problem, structure: Structure) -> SequentialObjective:
    """Return the error of the rows of `problem`, with the earlier rows' expansion as their prior."""
    operator = CurvatureOperator(problem, previous.curvature_type, structure, previous.curvature)
    return SequentialObjective(operator, previous)


def _find_mode(
    previous: LocalQuadratic,
    replay_rows: Batch | None,
    problem: Problem,
    structure: Structure,
    minimize: Callable[[Objective], OptimizeResult],
) -> OptimizeResult:
    """Find w_MAP with the earlier rows' expansion as the prior, and replay rows if the expansion fails."""
    objective = _sequential(previous, problem, structure)
    result = minimize(objective)
    if replay_rows is None:
        return result
    forgotten = has_forgotten(previous, result.quadratic.model, replay_rows)
    is_sound = not forgotten and not has_widened(previous, result.quadratic, replay_rows)
    if is_sound and not previous.model.defaults.refits_on_update:
        return result
    both = problem.data.append_rows(replay_rows)
    if both is not None and replay_rows.y.entry_weights.double().sum() >= (1 - 1e-9) * previous.statistics.count.sum():
        # Every earlier row was kept, so this is an ordinary fit. For a formula that is always worth its time.
        return minimize(Objective(CurvatureOperator(problem.with_data(both), previous.curvature_type, structure)))
    if is_sound:
        return result
    if both is not None and forgotten:
        # The replayed rows count twice in the search, but once in the result.
        result = minimize(_sequential(previous, problem.with_data(both), structure))
        result = result._replace(quadratic=objective.expand(result.quadratic.model))
        if not has_widened(previous, result.quadratic, replay_rows):
            return result
    warn(
        "The update moved the weights so far that the earlier rows are fitted worse, or have wider error bars than "
        "before. Fit again on all rows."
    )
    return result


def sample_replay_rows(problem: Problem, earlier: Batch | None = None, earlier_share: float = 0.0) -> Batch | None:
    """Return a small random sample of all rows so far, of which `earlier_share` came before this problem's.

    A linear model needs none, since its quadratic expansion holds far from the mode.
    """
    example = problem.example_batch
    count = min(REPLAY_ROWS, REPLAY_BYTES * len(example.y) // byte_size(*example.tensors))
    new = None if count < 8 or problem.linear else problem.data.sample_rows(count)
    if new is None:
        return earlier
    if earlier is None:
        return new.take(torch.arange(len(new.y), device=new.y.device))  # a copy, where a view would keep all the rows
    if row_shapes(earlier) != row_shapes(new):
        return earlier
    kept = min(len(earlier.y), max(round(count * earlier_share), count - len(new.y)))
    chosen = permutation(len(earlier.y), new.y.device)[:kept]
    return concatenate([earlier.take(chosen), new.take(slice(count - kept))])


def has_forgotten(previous: LocalQuadratic, model: Model, replay_rows: Batch) -> bool:
    """Return whether these few rows' error rose by more than twice what the expansion predicts for all earlier rows."""

    def error_at(weights: Tensor) -> Tensor:
        return -terms_of(model.likelihood, replay_rows.y).log_prob(model.function(weights, replay_rows.x)).sum()

    rise = error_at(model.weights) - error_at(previous.model.weights)
    step = (model.weights - previous.model.weights).double()
    curvature = previous.curvature.clipped(previous.curvature_scale)
    predicted_rise = step @ curvature.matvec(step[None], previous.curvature_scale)[0] / 2
    return not rise < 2 * predicted_rise + 3


def has_widened(previous: LocalQuadratic, current: LocalQuadratic, replay_rows: Batch) -> bool:
    """Return whether these rows' error bars grew, as they do once the stored curvature is out of date."""

    def mean_std(quadratic: LocalQuadratic) -> Tensor:
        linearised = Linearised(quadratic)
        predictions = predict_rows(linearised, [replay_rows], linearised.route(replay_rows.x))
        return torch.cat([mixture.output_variance() for mixture, _ in predictions]).sqrt().mean()

    try:
        return bool(mean_std(current) > LARGEST_WIDENING * mean_std(previous))
    except TooLargeError:  # such a posterior has no linearised error bars
        return False
