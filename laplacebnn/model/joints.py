"""Choosing the log joint that suits a model."""

from typing import Any

from laplacebnn.core.random import seeded
from laplacebnn.core.runtime import differentiable
from laplacebnn.model.adapting import without_copies
from laplacebnn.model.data_checks import DataMoments
from laplacebnn.model.density import Density
from laplacebnn.model.density_log_joint import DensityLogJoint
from laplacebnn.model.distributed import read_problem
from laplacebnn.model.likelihood_log_joint import LikelihoodLogJoint
from laplacebnn.model.log_joint import LogJoint
from laplacebnn.model.model import Model, standardised
from laplacebnn.model.network_log_joint import NetworkLogJoint
from laplacebnn.model.problem import Problem


@differentiable()
def make_log_joint(model: Model | Density, data: Any, batch_size: int | None = None) -> LogJoint:
    """Return the log joint over a model's points. `data` is what `fit` takes, or the `Problem` of an earlier fit."""
    if isinstance(model, Density):
        return DensityLogJoint(model, data)
    kind = NetworkLogJoint if model.likelihood_prior is None else LikelihoodLogJoint
    if isinstance(data, Problem):
        return kind(standardised(model), data, batch_size)
    # A loader draws from the generator, which must not make the fit differ from one on the same rows as tensors.
    with seeded(0, model.device):
        problem = cached_for_sampling(read_problem(model, data))
        if problem.has_hidden_units or model.is_adapted:
            DataMoments.of(problem).check_scale(problem, holds_prior=not model.is_adapted)
        return kind(problem.model, problem, batch_size)


def cached_for_sampling(problem: Problem) -> Problem:
    """Return the problem ready for the many passes of VI, SVGD or HMC."""
    problem.require_independent_rows().data.require_second_pass("this method")
    problem = problem.with_data(problem.data.cached())
    return (without_copies(problem) if problem.model.is_adapted else problem).cached()
