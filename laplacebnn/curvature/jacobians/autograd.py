"""The general path: Jacobians by any parameters of any module, through `torch.func` or plain autograd."""

from collections.abc import Sequence

import torch
from torch import Tensor

from laplacebnn.core.autograd import inner_product
from laplacebnn.core.checks import ignore_vmap_warning
from laplacebnn.data.inputs import Inputs, map_inputs, take_rows
from laplacebnn.networks.network import Network
from laplacebnn.networks.slices import ParameterSlice


def _replace_pieces(
    network: Network, weights: Tensor, parameters: list[ParameterSlice], values: Sequence[Tensor]
) -> list[Tensor]:
    """Split `weights` by parameter, and put `values` in place of the pieces of `parameters`."""
    replacements = dict(zip(parameters, values))
    return [replacements.get(parameter, piece) for parameter, piece in zip(network.slices, network.split(weights))]


def jacobian_by_vmap(
    network: Network, weights: Tensor, parameters: list[ParameterSlice], x: Inputs, directions: Tensor
) -> Tensor:
    """Return the Jacobian [n, K, p] along `directions` [n, K, C] by these parameters, for all rows at once."""

    def row_jacobian(row: Inputs, row_directions: Tensor) -> Tensor:
        def output(*values: Tensor) -> Tensor:
            with network.use_weights(_replace_pieces(network, weights, parameters, values), plain_kernels=True):
                return network.run_raw(map_inputs(lambda tensor: tensor[None], row)).flatten()

        vjp = torch.func.vjp(output, *(weights[parameter.span] for parameter in parameters))[1]
        # A loop, because a second vmap here is silently wrong for PReLU.
        return torch.stack([torch.cat(vjp(direction)) for direction in row_directions])

    with ignore_vmap_warning():
        return torch.func.vmap(row_jacobian)(x, directions).detach()


def jacobian_by_rows(
    network: Network,
    weights: Tensor,
    parameters: list[ParameterSlice],
    x: Inputs,
    directions: Tensor,
    create_graph: bool,
) -> Tensor:
    """Return the Jacobian [n, K, p] along `directions` [n, K, C] by these parameters, one row at a time.

    This is slow, but works for every network. With `create_graph`, the result can be differentiated by `x`.
    """
    jacobians = []
    for index in range(len(directions)):
        row = slice(index, index + 1)
        jacobians.append(autograd_vjp(network, weights, parameters, take_rows(x, row), directions[row], create_graph))
    return torch.stack(jacobians)


@torch.enable_grad()
def autograd_vjp(
    network: Network,
    weights: Tensor,
    parameters: list[ParameterSlice],
    x: Inputs,
    directions: Tensor,
    create_graph: bool = False,
) -> Tensor:
    """Return the Jacobian along `directions` [n, K, C] by these parameters, summed over the rows to give [K, p].

    It uses plain autograd alone, and is the reference against which every other path is checked.
    With `create_graph`, the result can be differentiated by `x`.
    """
    leaves = [weights[parameter.span].detach().requires_grad_() for parameter in parameters]
    with network.use_weights(_replace_pieces(network, weights, parameters, leaves), plain_kernels=create_graph):
        output = network.run(x).flatten(1)
        return torch.stack(
            [_flat_gradient(output, direction, leaves, create_graph) for direction in directions.unbind(1)]
        )


def _flat_gradient(output: Tensor, direction: Tensor, leaves: list[Tensor], create_graph: bool) -> Tensor:
    """Return the gradient [p] of `output` along `direction` by the leaves. It is zero for an unused leaf."""
    gradients: Sequence[Tensor | None]
    if not output.requires_grad:
        gradients = [None] * len(leaves)
    elif create_graph:
        gradients = torch.autograd.grad(inner_product(output, direction), leaves, create_graph=True, allow_unused=True)
    else:
        for leaf in leaves:
            leaf.grad = None  # left by the last direction, or by a backward() in the forward pass
        inner_product(output, direction).backward(retain_graph=True)  # a reentrant checkpoint refuses autograd.grad
        gradients = [leaf.grad for leaf in leaves]
    return torch.cat([torch.zeros_like(leaf) if grad is None else grad for grad, leaf in zip(gradients, leaves)])
