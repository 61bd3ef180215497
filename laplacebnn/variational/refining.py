"""A flow that starts from a fitted posterior."""

from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.posterior import Posterior
from laplacebnn.model.density import Density
from laplacebnn.model.log_joint import LogJoint
from laplacebnn.optimize.whitening import LARGEST_DENSE, Whitening
from laplacebnn.variational.flows import Base, Flow, FlowApproximation, FlowFamily


class GivenBase(Base):
    """Anything with `sample` and `log_prob` on the model's own scale, as a distribution over a target's points."""

    def __init__(self, given: Any, model: Any, like: Tensor) -> None:
        self.given, self._like = given, like.new_empty(0)
        self._space = model.space if isinstance(model, Density) else None

    def values(self, count: int) -> Tensor:
        by_shape = isinstance(self.given, torch.distributions.Distribution)
        return self.given.sample((count,) if by_shape else count)

    def sample(self, count: int) -> Tensor:
        values = self.values(count).detach().to(self._like)
        return values if self._space is None else self._space.free(values)[0]

    def log_prob(self, points: Tensor) -> Tensor:
        values, log_det = (points, 0.0) if self._space is None else self._space.constrain(points)
        return self.given.log_prob(values).reshape(len(points), -1).sum(1) + log_det


def flow_on(given: Any, family: FlowFamily, target: LogJoint) -> FlowApproximation:
    """A flow that is the identity, so that it starts as `given`."""
    model, like = target.model, target.start
    base, dim = GivenBase(given, model, like), model.dim if isinstance(model, Density) else len(like)
    if (shape := tuple(base.values(2).shape)) != (2, dim):
        raise ValueError(
            f"The base gives 2 samples of shape {shape}, but the model needs (2, {dim}). Fit it on this model."
        )
    if isinstance(given, Posterior) and given.gaussian and len(like) <= LARGEST_DENSE:
        fitted: Any = given
        same_space = fitted.model.space is model.space if isinstance(model, Density) else True
        if same_space:
            # Along its own axes a Gaussian can shrink one direction at a time, and is a standard normal.
            frame = Whitening.of_covariance(fitted._centre.to(like), fitted.covariance().double())
            return FlowApproximation(frame, Flow(family, like))
    points = base.sample(max(16, min(1000, 2**24 // len(like))))
    return FlowApproximation(Whitening(points.mean(0), points.std(0)), Flow(family, like), base)
