"""Extending a whitening of the weights to the likelihood's own parameters h, which are sampled beside them."""

import torch
from torch import Tensor

from laplacebnn.model.likelihood_log_joint import LikelihoodLogJoint
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.priors.likelihood_prior import PEAK_CURVATURE

#: The step in h of the differences of the gradient.
STEP = 1e-2
#: The weights are taken to leave at least this share of the curvature in h.
LEAST_SHARE = 1e-4


def with_likelihood(log_joint: LikelihoodLogJoint, weights: Whitening) -> Whitening:
    """Return the whitening of the whole points, given that of the `weights` at the evidence's choice of h."""
    size = len(weights.loc)
    h = log_joint.coordinates.start
    is_location = log_joint.coordinates.are_locations
    # The evidence may have run h to a limit, from which its prior brings it back.
    for _ in range(50):
        gradient, hessian = _derivatives(log_joint, weights.loc, h)
        curvature = hessian[:, size:].diagonal().abs().clamp(min=1e-12)
        curvature = curvature.where(is_location, curvature.clamp(min=PEAK_CURVATURE))
        step = (gradient[size:] / curvature).clamp(-2, 2).where(gradient[size:].square() > 0.3 * curvature, 0)
        step = step.where(~is_location & (curvature < 4), 0)
        if not step.any():
            break
        h = h + step
    loc = torch.cat([weights.loc, h.to(weights.loc)])
    reach = torch.cat([weights.reach, torch.ones_like(h).to(weights.reach)])
    std = curvature.rsqrt()
    if not weights.dense:
        return Whitening(loc, torch.cat([weights.scale, std.to(loc)]), reach)

    # Given h the weights have the covariance R R', and their mean follows h by -R R' d^2E/dw dh.
    root = weights.scale.double()
    cross = hessian[:, :size] @ root
    own = (hessian[:, size:] + hessian[:, size:].T) / 2
    own.diagonal().copy_(curvature)
    shares, directions = torch.linalg.eigh(std[:, None] * (own - cross @ cross.T) * std)
    of_h = std[:, None] * directions * shares.abs().clamp(min=LEAST_SHARE).rsqrt()
    scale = torch.block_diag(root, of_h)
    scale[:size, size:] = -root @ cross.T @ of_h
    return Whitening(loc, scale, reach)


def _derivatives(log_joint: LikelihoodLogJoint, weights: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log joint's gradient [P + k], and the rows [k, P + k] of minus its Hessian that belong to h."""
    units = STEP * torch.ones_like(h).diag()
    stencil = h + torch.cat([0 * units[:1], units, -units])
    gradients = log_joint.grad(torch.cat([weights.expand(len(stencil), -1), stencil.to(weights)], 1)).double()
    ahead, behind = gradients[1:].chunk(2)
    return gradients[0], (behind - ahead) / (2 * STEP)
