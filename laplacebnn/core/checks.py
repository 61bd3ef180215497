"""Whether a fast path agrees with its slow reference."""

import torch
from torch import Tensor


def differ(first: Tensor, second: Tensor) -> bool:
    tolerance = torch.finfo(first.dtype).eps ** 0.4 * max(float(first.abs().max()), 1e-3)
    return not bool((first - second).abs().max() <= tolerance)


def agree(found: Tensor, expected: Tensor, overall: Tensor) -> bool:
    """Whether one tensor's gradients differ by rounding alone. `overall` is the size of the whole gradient."""
    eps = torch.finfo(expected.dtype).eps
    return bool((found - expected).norm() <= eps**0.45 * expected.norm() + 10 * eps * overall)
