"""Choosing the log joint that suits a model."""

from typing import Any

from laplacebnn.core.random import seeded
from laplacebnn.core.runtime import differentiable
from laplacebnn.model.data_checks import DataMoments
from laplacebnn.model.density import Density
from laplacebnn.model.density_log_joint import DensityLogJoint
from laplacebnn.model.distributed import read_problem
from laplacebnn.model.log_joint import LogJoint
from laplacebnn.model.model import Model
from laplacebnn.model.network_log_joint import NetworkLogJoint
from laplacebnn.model.problem import Problem


@differentiable()
def make_log_joint(model: Model | Density, data: Any, batch_size: int | None = None) -> LogJoint:
    """Return the log joint of a model. `data` is what `fit` takes, or the `Problem` of an earlier fit."""
    if isinstance(model, Density):
        return DensityLogJoint(model, data)
    if isinstance(data, Problem):
        return NetworkLogJoint(model, data, batch_size)
    # A loader draws from the generator, which must not make the fit differ from one on the same rows as tensors.
    with seeded(0, model.device):
        problem = read_problem(model, data)
        problem.data.require_second_pass("this method")
        problem = problem.cached()
        if problem.has_hidden_units:
            DataMoments.of(problem).check_scale()
        return NetworkLogJoint(problem.model, problem, batch_size)
