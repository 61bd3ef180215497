"""The subnetwork of the most uncertain weights (Daxberger et al. 2021)."""

from typing import Any

from laplacebnn.curvature.structures.auto import diagonal_operator
from laplacebnn.curvature.types import SampledFisher
from laplacebnn.model.distributed import read_problem
from laplacebnn.model.model import Model


def with_subnetwork_chosen(model: Model, data: Any, progress: bool) -> Model:
    """Resolve a model's `MostUncertain(n)` to the n weights of largest variance, which a diagonal pass finds."""
    subset = model.pending_subset
    if subset is None:
        return model
    problem = read_problem(model, data)
    problem.data.require_second_pass("choosing the most uncertain weights")
    problem.data.progress = progress
    model = problem.model
    quadratic = diagonal_operator(problem, SampledFisher.samples).expand(model)
    quadratic.statistics.check_finite()
    order = quadratic.precision.variances().argsort(descending=True, stable=True)
    return model.in_user_units().changed(pending_subset=None).restrict(order[: subset.n])
