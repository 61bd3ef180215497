"""Where VI, SVGD and HMC start, and in which coordinates they move."""

import torch
from torch import Tensor

from laplacebnn.model.likelihood_log_joint import LikelihoodLogJoint
from laplacebnn.model.log_joint import LogJoint
from laplacebnn.model.model import Model
from laplacebnn.optimize.density_whitening import whiten_density
from laplacebnn.optimize.likelihood_whitening import with_likelihood
from laplacebnn.optimize.model_whitening import whiten_model
from laplacebnn.optimize.whitening import Whitening

#: The share of their own size by which the weights of a network with hidden units keep moving.
REACH_SHARE = 0.4


def find_whitening(log_joint: LogJoint, dense: bool) -> Whitening:
    """Return a rough Gaussian fit to the posterior. `dense` undoes correlations too, where that is affordable."""
    if log_joint.problem is None:
        return whiten_density(log_joint, dense, log_joint.start)
    if isinstance(log_joint, LikelihoodLogJoint):
        return with_likelihood(log_joint, find_whitening(log_joint.held, dense))
    whitening = whiten_model(log_joint, log_joint.problem, dense)
    if not log_joint.nonlinear:
        return whitening
    return Whitening(whitening.loc, whitening.scale, _reach(log_joint.model.at_point(whitening.loc), whitening.scale))


def _reach(model: Model, std: Tensor) -> Tensor:
    """Return how far each coordinate [P] may have to travel, in units of `std`.

    Hidden units keep moving by a share of their own size, however sharp the posterior is around them.
    """
    tensors = model.function.split(model.weights)
    sizes = torch.cat([tensor.square().mean().sqrt().expand(len(tensor)) for tensor in tensors])
    sizes = sizes.where(model.prior_precision > 0, 0)  # a named parameter has no such habit
    return (REACH_SHARE * sizes[model.point_order] / std).clamp(min=1)
