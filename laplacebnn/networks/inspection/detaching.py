"""The check that autograd sees every way in which the output depends on the weights.

A *cut* is an operation that takes a tensor in the graph and gives real numbers outside it: `detach`, `.data`, `.item()`
or anything under `no_grad`. Autograd differentiates the network as if the cuts' results were constants. Many cuts do no
harm, such as the maximum that a softmax subtracts. So the weights are moved a little, and the network is run with the
results held at their old values and without. Unlike a finite difference, that comparison has no truncation error.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from laplacebnn.core.checks import fixed_noise
from laplacebnn.core.messages import abridged
from laplacebnn.core.torch_compat import (
    inside_custom_function,
    inside_transform,
    leaves_in_graph,
    map_nested,
    nested_values,
)
from laplacebnn.data.inputs import Inputs
from laplacebnn.networks.network import Network, without_zero_parameters


class _Cut(NamedTuple):
    """One call of `operation`, with the arguments that were in the graph and a copy of the result."""

    operation: Any
    sources: list[Tensor]
    result: Any


def _is_in_graph(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _is_real(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point()
    return isinstance(value, float) or hasattr(value, "__array_interface__")


def _copied(nest: Any) -> Any:
    def copy(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.clone()
        return value.copy() if hasattr(value, "__array_interface__") else value

    return map_nested(copy, nest)


def _shapes(nest: Any) -> list[Any]:
    return [getattr(value, "shape", ()) for value in nested_values(nest)]


class _Cuts(TorchFunctionMode):
    """A context that lists the cuts in `found`, and gives each the result that it had in `held`, if it is there."""

    def __init__(self, held: Sequence[_Cut] = ()) -> None:
        super().__init__()
        self.found: list[_Cut] = []
        self._held = iter(held)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        sources = list(filter(_is_in_graph, nested_values((args, kwargs))))
        if not sources or inside_custom_function() or inside_transform():
            return func(*args, **(kwargs or {}))
        if func is Tensor.detach_:
            sources = [args[0].clone()]
        result = func(*args, **(kwargs or {}))
        if not torch.is_grad_enabled() and _is_in_graph(result) and result is not sources[0]:
            result = result.detach()  # a view made under no_grad only claims to require grad
        values = nested_values(result)
        if any(map(_is_in_graph, values)) or not any(map(_is_real, values)):
            return result
        self.found.append(_Cut(func, sources, _copied(result)))
        held = next(self._held, None)
        if held is None or held.operation != func or _shapes(held.result) != _shapes(result):
            return result
        # `x.to(weight)` also returns x, which may be a broadcast view that cannot be written to.
        is_in_place = bool(args) and result is args[0] and getattr(func, "__name__", "").endswith("_")
        return result.copy_(held.result) if is_in_place else _copied(held.result)


def _run(network: Network, leaves: list[Tensor], x: Inputs, held: Sequence[_Cut] = ()) -> tuple[Tensor, list[_Cut]]:
    with network.use_weights(leaves), _Cuts(held) as cuts:
        output = network.run(x)
    return output.detach(), cuts.found


def check_nothing_detached(network: Network, weights: Tensor, example_x: Inputs) -> None:
    """Refuse a network whose output moves with the free weights along a path that autograd does not see."""
    if not network.runs_user_code:  # a curve has its own check, by differences
        return
    weights = without_zero_parameters(network, weights)
    leaves = network.leaves(weights)
    output, cuts = _run(network, leaves, example_x)
    if not cuts:
        return
    sources = [source for cut in cuts for source in cut.sources]
    # One scalar joins the graphs, so that they are searched once.
    joined = torch.stack([source.sum().float().cpu() for source in sources]).sum()
    is_cut = leaves_in_graph(joined, leaves)
    sizes = [leaf.detach().abs().mean().expand_as(leaf) * found for leaf, found in zip(leaves, is_cut)]
    direction = torch.cat(sizes) * fixed_noise(weights, len(weights))
    eps = max(torch.finfo(tensor.dtype).eps for tensor in (output, *sources))

    # The smaller step is for a network with jumps, of which the larger one may cross too many.
    for step in (eps**0.3, eps**0.45):
        moved = [network.leaves(weights + sign * step * direction) for sign in (1, -1)]
        true = [_run(network, own, example_x)[0] for own in moved]
        ahead, behind = (value - _run(network, own, example_x, cuts)[0] for value, own in zip(true, moved))
        missed = (ahead - behind).norm()
        if not missed > 1e-3 * (true[0] - true[1]).norm() + 100 * eps * output.norm():
            return
        # A missed derivative changes sign with the step. Rounding does not, nor does a threshold that was crossed.
        if (ahead + behind).norm() < 0.2 * missed:
            names = abridged(parameter.name for parameter, found in zip(network.slices, is_cut) if found)
            raise ValueError(
                f"The output depends on some of {names} through a value that the forward pass detaches, by detach(), "
                ".data, .item() or no_grad. Autograd misses that part, so the error bars would be wrong. Let gradients "
                "through in eval mode, or freeze those parameters with requires_grad_(False)."
            )
