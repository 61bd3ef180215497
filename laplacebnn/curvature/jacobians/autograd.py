"""Jacobians by any parameters of any module: through `torch.func`, or else by plain autograd."""

import warnings

import torch
from torch import Tensor

from laplacebnn.data.inputs import Inputs, map_inputs, take_rows
from laplacebnn.model.network import Network, ParameterSlice


def along(output: Tensor, direction: Tensor) -> Tensor:
    """A scalar to differentiate. Passing `direction` to autograd itself would import sympy, for half a second."""
    return (output * direction.reshape(output.shape)).sum()


def _pieces(network: Network, weights: Tensor, slots: list[ParameterSlice], values: list[Tensor]) -> list[Tensor]:
    chosen = dict(zip(slots, values))
    return [chosen.get(slot, piece) for slot, piece in zip(network.slices, network.split(weights))]


def by_vmap(network: Network, weights: Tensor, slots: list[ParameterSlice], x: Inputs, directions: Tensor) -> Tensor:
    """The derivatives [n, K, p] of `directions` [n, K, C] by these slots, batched over rows."""

    def one_row(row: Inputs, its_directions: Tensor) -> Tensor:
        def output(*values: Tensor) -> Tensor:
            with network.use_weights(_pieces(network, weights, slots, list(values)), plain_kernels=True):
                return network.run_raw(map_inputs(lambda tensor: tensor[None], row)).flatten()

        pull = torch.func.vjp(output, *(weights[slot.span] for slot in slots))[1]
        # A second vmap here is silently wrong for PReLU.
        return torch.stack([torch.cat(pull(direction)) for direction in its_directions])

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        return torch.func.vmap(one_row)(x, directions).detach()


@torch.enable_grad()
def autograd_vjp(
    network: Network, weights: Tensor, slots: list[ParameterSlice], x: Inputs, directions: Tensor, graph: bool = False
) -> Tensor:
    """The same derivatives summed over the rows, [K, p], by plain autograd. Every other path answers to it."""
    leaves = [weights[slot.span].detach().requires_grad_() for slot in slots]
    pulled = []
    with network.use_weights(_pieces(network, weights, slots, leaves), plain_kernels=graph):
        output = network.run(x).flatten(1)
        for direction in directions.unbind(1):
            found: list[Tensor | None] = [None] * len(leaves)
            if output.requires_grad and graph:
                found = list(
                    torch.autograd.grad(along(output, direction), leaves, create_graph=True, allow_unused=True)
                )
            elif output.requires_grad:
                along(output, direction).backward(retain_graph=True)  # a reentrant checkpoint refuses autograd.grad
                for index, leaf in enumerate(leaves):
                    found[index], leaf.grad = leaf.grad, None
            pulled.append(torch.cat([torch.zeros_like(w) if g is None else g for g, w in zip(found, leaves)]))
    return torch.stack(pulled)


def by_rows(
    network: Network, weights: Tensor, slots: list[ParameterSlice], x: Inputs, directions: Tensor, graph: bool
) -> Tensor:
    """The derivatives [n, K, p], one row at a time. With `graph` they can be differentiated by the inputs."""
    rows = [slice(row, row + 1) for row in range(len(directions))]
    return torch.stack([autograd_vjp(network, weights, slots, take_rows(x, r), directions[r], graph) for r in rows])
