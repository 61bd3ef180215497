"""Small conveniences over `torch.autograd`."""

from collections.abc import Callable

import torch
from torch import Tensor


def inner_product(output: Tensor, direction: Tensor) -> Tensor:
    """Return the scalar whose gradient is the product of `direction` with the Jacobian of `output`.

    Passing `direction` to autograd as `grad_outputs` would do the same, but imports sympy, which takes half a second.
    """
    return (output * direction.reshape(output.shape)).sum()


def gradient_of(output: Tensor, source: Tensor, cotangent: Tensor | None = None, create_graph: bool = False) -> Tensor:
    """Return the gradient of a scalar, or of its product with `cotangent`. It is 0 where `source` has no effect."""
    if not output.requires_grad:
        return torch.zeros_like(source)
    return torch.autograd.grad(output, source, cotangent, True, create_graph, materialize_grads=True)[0]


@torch.enable_grad()
def gradient_at(function: Callable[[Tensor], Tensor], point: Tensor) -> Tensor:
    """Return the gradient of `function(point).sum()`, in the shape of `point` and with no graph."""
    variable = point.detach().requires_grad_()
    return torch.autograd.grad(function(variable).sum(), variable)[0]
