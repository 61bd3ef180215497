"""Adding rows to a Laplace posterior, with a check that the earlier ones are not forgotten."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.errors import warn
from laplacebnn.core.random import permutation
from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.base import Structure
from laplacebnn.data.batch import Batch, join, row_shapes
from laplacebnn.data.inputs import byte_size
from laplacebnn.laplace.diagnostics import check_mode, check_structure
from laplacebnn.laplace.evidence import Round
from laplacebnn.laplace.fit_info import FitInfo
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem
from laplacebnn.optimize import as_optimizer
from laplacebnn.optimize.base import Callback, OptimizeResult
from laplacebnn.optimize.sequential import SequentialObjective

#: The most rows, and the most bytes of them, that a posterior keeps for replay.
REPLAY_ROWS = 128
REPLAY_BYTES = 2**16


def add_rows(
    previous: LocalQuadratic, info: FitInfo, problem: Problem, structure: Structure, optimizer: Any, callback: Callback
) -> tuple[LocalQuadratic, FitInfo]:
    """Return the expansion of the earlier rows and those of `problem` together, and the record of the fit."""

    def objective_on(rows: Problem) -> SequentialObjective:
        operator = CurvatureOperator(rows, previous.curvature_type, structure, previous.curvature)
        return SequentialObjective(operator, previous)

    if optimizer is None:
        quadratic = objective_on(problem).expand(problem.model)
        info = replace(info, optimizer=None, gradient_norm=None)
    else:
        problem.data.require_second_pass("the search for w_MAP")
        CurvatureOperator(problem, previous.curvature_type, structure, previous.curvature)  # refuses what is too large
        problem = problem.cached()
        optimizer = as_optimizer(optimizer, problem)

        def minimize(objective: SequentialObjective) -> OptimizeResult:
            return optimizer.start(objective, callback).minimize(objective.expand_ggn(problem.model))

        objective = objective_on(problem)
        result = minimize(objective)
        if info.replay_rows is not None and has_forgotten(previous, result.quadratic.model, info.replay_rows):
            with_replay = problem.data.with_rows(info.replay_rows)
            if with_replay is None:
                warn(
                    "The update moved the weights so far that the earlier rows are fitted worse. Fit again on all rows."
                )
            else:
                # The replayed rows count twice in the search, but once in the result.
                result = minimize(objective_on(problem.with_data(with_replay)))
                result = result._replace(quadratic=objective.expand(result.quadratic.model))
        check_mode(result)
        quadratic = result.quadratic
        info = info.after_search(optimizer, result)
    earlier_share = float(previous.statistics.count.sum() / quadratic.statistics.count.sum())
    replay_rows = sample_replay_rows(problem, info.replay_rows, earlier_share)
    quadratic.statistics.check_finite()
    check_structure(quadratic)
    return quadratic, replace(info, history=(*info.history, Round.of("update", quadratic)), replay_rows=replay_rows)


def sample_replay_rows(problem: Problem, earlier: Batch | None = None, earlier_share: float = 0.0) -> Batch | None:
    """Return a small random sample of all rows so far, of which `earlier_share` came before this problem's.

    A linear model needs none, since its quadratic expansion holds far from the mode.
    """
    example = problem.example_batch
    count = min(REPLAY_ROWS, REPLAY_BYTES * len(example.y) // byte_size(*example.tensors))
    new = None if count < 8 or problem.linear else problem.data.fair_rows(count)
    if new is None:
        return earlier
    if earlier is None:
        return new.take(torch.arange(len(new.y), device=new.y.device))  # a copy, where a view would keep all the rows
    if row_shapes(earlier) != row_shapes(new):
        return earlier
    kept = min(len(earlier.y), max(round(count * earlier_share), count - len(new.y)))
    chosen = permutation(len(earlier.y), new.y.device)[:kept]
    return join([earlier.take(chosen), new.take(slice(count - kept))])


def has_forgotten(previous: LocalQuadratic, model: Model, replay_rows: Batch) -> bool:
    """Return whether these few rows' error rose by more than twice what the expansion predicts for all earlier rows."""

    def error_at(weights: Tensor) -> Tensor:
        return -model.likelihood.log_prob(model.function(weights, replay_rows.x), replay_rows.y).sum()

    rise = error_at(model.weights) - error_at(previous.model.weights)
    step = (model.weights - previous.model.weights).double()
    curvature = previous.curvature.clipped(previous.curvature_scale)
    predicted_rise = step @ curvature.matvec(step[None], previous.curvature_scale)[0] / 2
    return not rise < 2 * predicted_rise + 3
