"""Stein's identity: under the target p, E[grad ln p] is 0 and E[-grad ln p (z - m)'] is the identity.

Taken under an approximation of a Gaussian target, the eigenvalues of the second are the ratios of its variance to the
target's, along the worst directions. The first gives the distance between the means.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class SteinTest(NamedTuple):
    """What the identity shows.

    Attributes
    ----------
    ratios, errors : Tensor [D]
        The ratios of the variances along some directions, from the least, and their standard errors.
    directions : Tensor [D, P]
        How much of each direction each coordinate has, in units of its standard deviation.
    shifts, shift_errors : Tensor [P]
        How far the target's mean lies from each coordinate's, in those units, and the standard errors.
    """

    ratios: Tensor
    errors: Tensor
    directions: Tensor
    shifts: Tensor
    shift_errors: Tensor


def stein_test(points: Tensor, gradients: Tensor, root: Tensor) -> SteinTest:
    """Apply the identity to draws [S, P] and ln p's gradients, given a square root of the approximation's covariance.

    With a `root` [P] of standard deviations, each coordinate is examined alone.
    """
    offsets = points - points.mean(0)
    mean_gradient = gradients.mean(0)
    centred = gradients - mean_gradient
    if root.ndim == 1:
        along = offsets / root
        slopes = centred * root
        directions = torch.ones_like(root).diag() if len(root) <= 4096 else root.new_zeros(0, len(root))
        ratios = -(along * slopes).sum(0) / along.square().sum(0)
        newton = (gradients * root) / ratios.abs().clamp(min=1e-300)
    else:
        whitened = torch.linalg.solve(root, offsets.T).T
        # A regression of the gradients on the points, unlike their plain product, has no noise for a Gaussian target.
        hessian = -torch.linalg.solve(whitened.T @ whitened, whitened.T @ centred @ root)
        ratios, vectors = torch.linalg.eigh((hessian + hessian.T) / 2)
        along = whitened @ vectors
        slopes = centred @ root @ vectors
        directions = (root @ vectors / root.norm(dim=1, keepdim=True)).T
        newton = (gradients @ root @ vectors / ratios.abs().clamp(min=1e-300)) @ directions
    errors = ((slopes + ratios * along) * along).std(0) / len(points) ** 0.5
    return SteinTest(ratios, errors, directions, newton.mean(0), newton.std(0) / len(points) ** 0.5)
