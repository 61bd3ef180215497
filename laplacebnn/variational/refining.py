"""A flow that starts from a fitted posterior, or from any other distribution."""

from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.posterior import Posterior
from laplacebnn.core.random import redirected
from laplacebnn.model.base import BaseModel
from laplacebnn.model.log_joint import LogJoint
from laplacebnn.optimize.model_whitening import MAX_DENSE_WEIGHTS
from laplacebnn.optimize.starting import find_whitening
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.variational.flows import Flow, FlowApproximation, FlowFamily


class GivenBase:
    """Turns `given`, which has `sample` and `log_prob` on the model's own scale, into a distribution over points.

    Any further coordinates of a point are independent of the values, with their Gaussian in the diagonal `whitening`.
    """

    def __init__(self, given: Any, model: BaseModel, whitening: Whitening) -> None:
        self.given = given
        self._model = model
        self._like = whitening.loc.new_empty(0)
        self._further = Whitening(whitening.loc[model.space.size :], whitening.scale[model.space.size :])

    def sample_values(self, count: int) -> Tensor:
        """Draw from `given`, on the model's own scale."""
        if isinstance(self.given, Posterior):
            return self.given.sample(count)
        with redirected():
            return self.given.sample((count,) if isinstance(self.given, torch.distributions.Distribution) else count)

    def sample(self, count: int) -> Tensor:
        points, _ = self._model.unconstrain(self.sample_values(count).detach().to(self._like))
        return torch.cat([points, self._further.sample(count)], 1)

    def log_prob(self, points: Tensor) -> Tensor:
        values, log_det = self._model.constrain(points)
        log_probs = self.given.log_prob(values).reshape(len(points), -1).sum(1) + log_det
        return log_probs + self._further.log_prob(points[:, self._model.space.size :])


def flow_on(given: Any, family: FlowFamily, log_joint: LogJoint) -> FlowApproximation:
    """Return an approximation that starts equal to `given`: the identity flow, applied to its draws."""
    model = log_joint.model.in_user_units()
    like = log_joint.start
    rough = find_whitening(log_joint, dense=False) if model.further_coordinates else Whitening(like, like**0)
    base = GivenBase(given, model, rough)
    shape = tuple(base.sample_values(2).shape)
    if shape != (2, model.dim):
        raise ValueError(
            f"The base gives 2 samples of shape {shape}, but the model needs (2, {model.dim}). Fit it on this model."
        )
    is_gaussian = isinstance(given, Posterior) and given.gaussian and model.has_same_points(given.model)
    if is_gaussian and len(like) <= MAX_DENSE_WEIGHTS:
        # Whitened by its own covariance, the base is a standard normal, and the flow can shrink one axis at a time.
        mean, covariance = given.gaussian_moments()
        return FlowApproximation(Whitening.from_covariance(mean.to(like), covariance.double()), Flow(family, like))
    points = base.sample(max(16, min(1000, 2**24 // len(like))))  # fewer where the points are long
    whitening = Whitening(points.mean(0), points.std(0))
    return FlowApproximation(whitening, Flow(family, like), GivenBase(given, model, whitening))
