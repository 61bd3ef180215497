"""The checks that every fast path must pass before it is trusted.

A fast path and its slow reference both run on a small example, and must give the same result up to rounding.
A tolerance is a power of the dtype's epsilon, such that a little under half of the digits must match.
The test vectors here are the same on every call, so a check is repeatable and never moves the user's generator.
"""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from laplacebnn.core.errors import ignore_warning


def differ(first: Tensor, second: Tensor) -> bool:
    """Return whether any entries of two tensors differ by more than rounding can explain.

    The tolerance is relative to the largest entry of `first`: about 2e-3 of it in float32, and 5e-7 in float64.
    The entry counts as at least 0.001. A NaN in either tensor is a difference.
    """
    scale = max(float(first.abs().max()), 1e-3)
    tolerance = torch.finfo(first.dtype).eps ** 0.4 * scale
    return not bool((first - second).abs().max() <= tolerance)


def agree(found: Tensor, expected: Tensor, overall: Tensor) -> bool:
    """Return whether two gradients by the same parameter are equal up to rounding, in the Euclidean norm.

    Parameters
    ----------
    found, expected : Tensor
        The gradient from the fast path, and from the reference. A NaN in either counts as a disagreement.
    overall : Tensor
        The norm of the gradient by all the parameters. It sets a floor on the tolerance, because a gradient
        that should be zero still picks up rounding errors from the others.
    """
    eps = torch.finfo(expected.dtype).eps
    tolerance = eps**0.45 * expected.norm() + 10 * eps * overall
    return bool((found - expected).norm() <= tolerance)


def fixed_noise(like: Tensor, *shape: int) -> Tensor:
    """Return standard normal numbers of this shape, from a fixed seed, with the dtype and device of `like`."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(like)


def fixed_direction(like: Tensor) -> Tensor:
    """Return the irregular vector sin(i^2), i = 1, 2, ..., with the length, dtype and device of `like`."""
    return torch.arange(1, len(like) + 1, device=like.device).to(like).square().sin()


def perturbed(weights: Tensor) -> Tensor:
    """Return clearly different weights, which are both scaled and shifted so that zeros change too."""
    return 1.5 * weights + 0.1


def nearby(weights: Tensor) -> Tensor:
    """Return three slightly different vectors [3, P], for a formula that may be undefined further off."""
    return weights * weights.new_tensor([[1.0], [1.001], [0.998]])


def ignore_vmap_warning() -> AbstractContextManager[None]:
    """Hide the warning that vmap gives when it loops over an operation. The user can do nothing about it."""
    return ignore_warning("There is a performance drop")
