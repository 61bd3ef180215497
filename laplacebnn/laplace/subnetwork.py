"""The subnetwork of the most uncertain weights (Daxberger et al. 2021)."""

from typing import Any

from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.structures.auto import MOST_DIRECTIONS
from laplacebnn.curvature.structures.diag import Diagonal
from laplacebnn.curvature.types import GGN, SampledFisher
from laplacebnn.model.distributed import read_problem
from laplacebnn.model.model import Model


def with_subnetwork_chosen(model: Model, data: Any, progress: bool) -> Model:
    """Return a model that was restricted to `MostUncertain` weights, with those found by a diagonal pass."""
    subset = model.pending_subset
    if subset is None:
        return model
    problem = read_problem(model, data)
    problem.data.require_second_pass("choosing the most uncertain weights")
    problem.data.progress = progress
    model = problem.model
    many_outputs = problem.example_output[0].numel() > MOST_DIRECTIONS and len(model.betas) == 1
    quadratic = CurvatureOperator(problem, SampledFisher() if many_outputs else GGN(), Diagonal()).expand(model)
    quadratic.statistics.check_finite()
    order = quadratic.precision.variances().argsort(descending=True, stable=True)
    return model.without_pending_subset().restrict(order[: subset.n])
