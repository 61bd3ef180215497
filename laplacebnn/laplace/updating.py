"""The mode after new rows, with a check that the earlier ones are not forgotten."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from laplacebnn.core.errors import warn
from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.batch import Batch, join, row_shapes
from laplacebnn.data.inputs import byte_size
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem
from laplacebnn.optimize.gauss_newton import Mode, Optimizer
from laplacebnn.optimize.sequential import Continued

RECALLED_ROWS, RECALLED_BYTES = 128, 2**16


def recall(problem: Problem, earlier: Batch | None = None, earlier_share: float = 0.0) -> Batch | None:
    """A small, fair sample of all rows so far. A linear model needs none, since its quadratic term holds far."""
    data, probe = problem.data, problem.example_batch
    count = min(RECALLED_ROWS, RECALLED_BYTES * len(probe.y) // byte_size(*probe.tensors))
    new = None if count < 8 or problem.linear else data.fair_rows(count)
    if new is None:
        return earlier
    if earlier is None or row_shapes(earlier) != row_shapes(new):
        return earlier or new.take(torch.arange(len(new.y), device=new.y.device))
    kept = min(len(earlier.y), max(round(count * earlier_share), count - len(new.y)))
    chosen = torch.randperm(len(earlier.y), device=new.y.device)[:kept]
    return join([earlier.take(chosen), new.take(slice(count - kept))])


def _forgot(past: LocalQuadratic, model: Model, recalled: Batch) -> bool:
    """Whether the recalled rows' error rose by far more than the quadratic term allows for all earlier rows."""
    before, after = (
        -model.likelihood.log_prob(model.function(weights, recalled.x), recalled.y).sum()
        for weights in (past.model.weights, model.weights)
    )
    step = (model.weights - past.model.weights).double()
    allowed = step @ past.curvature.positive(past.scale).matvec(step[None], past.scale)[0]
    return not after - before < allowed + 3


def continued_mode(
    past: LocalQuadratic, problem: Problem, structure: Any, optimizer: Optimizer, recalled: Batch | None, tick: Callable
) -> Mode:
    """If the search loses the earlier fit it is repeated, with the recalled rows counted a second time."""

    def search(problem: Problem) -> tuple[Continued, Mode]:
        objective = Continued(CurvatureOperator(problem, past.source, structure, past.curvature), past)
        return objective, optimizer.start(objective, tick).finish(objective.guide(problem.model))

    objective, mode = search(problem)
    if recalled is None or not _forgot(past, mode.expansion.model, recalled):
        return mode
    if (data := problem.data.with_rows(recalled)) is not None:
        rehearsal = copy.copy(problem)
        rehearsal.data = data
        mode = search(rehearsal)[1]
        return mode._replace(expansion=objective.expand(mode.expansion.model))
    warn("The update moved the weights so far that the earlier rows are fitted worse. Fit again on all rows.")
    return mode
