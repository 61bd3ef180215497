"""Finding a network's last layer, and computing its input features.

Where only the last layer is free, its features do not depend on the free weights. They can be computed once and
cached, and the frozen layers below need not run again.
"""

from typing import Any

import torch
from torch import Tensor, nn

from laplacebnn.core.checks import differ, fixed_noise, perturbed
from laplacebnn.core.torch_compat import in_place_count, last_uses
from laplacebnn.data.inputs import Inputs, count_rows, take_rows
from laplacebnn.networks.inspection.derivatives import last_uses_before_derivatives
from laplacebnn.networks.network import FEATURES, Network
from laplacebnn.networks.slices import ParameterSlice
from laplacebnn.networks.subsets import FreeEntries, as_free


def last_registered_layer(network: Network) -> FreeEntries:
    """Return the free entries of the layer that was registered last. This is the best guess without any data."""
    return as_free(_layers_from_last(network.slices)[0])


def last_run_layers(network: Network, example_x: Inputs) -> FreeEntries:
    """Return the free entries of the last layer that affects the output. With several heads, return each head's.

    Layers are perturbed one at a time, from the last to run. A layer is chosen if it moves an output that no
    layer chosen before it moves.
    """
    with torch.no_grad():
        output = network(network.starting_weights(), example_x)
    layers = _layers_from_last(_in_order_of_use(network, example_x))
    free: FreeEntries = {}
    covered = torch.zeros_like(output[0], dtype=torch.bool)
    for parameters in layers:
        restricted = network.with_free(as_free(parameters))
        weights = restricted.starting_weights()
        with torch.no_grad():
            new_output = restricted(weights + fixed_noise(weights, len(weights)), example_x)
        changed = (new_output != output).any(0)
        if differ(output, new_output) and (changed & ~covered).any():
            free |= as_free(parameters)
            covered |= changed
        if covered.all():
            break
    return free or as_free(layers[0])


def _layers_from_last(parameters: list[ParameterSlice]) -> list[list[ParameterSlice]]:
    """Group the parameters by layer, last first. Layers with no weight matrix are left out, unless none has one."""
    matrices = [parameter for parameter in parameters if parameter.value.ndim >= 2]
    names = dict.fromkeys(parameter.layers[-1] for parameter in reversed(matrices or parameters))
    return [[parameter for parameter in parameters if name in parameter.layers] for name in names]


def _in_order_of_use(network: Network, example_x: Inputs) -> list[ParameterSlice]:
    """Sort the free parameters by their last use in the forward pass. Unused parameters come first."""
    leaves = network.leaves(network.starting_weights())
    with network.use_weights(leaves):
        # A derivative in the forward pass uses the layers again, in reverse, so the graph would give the first as last.
        uses = last_uses_before_derivatives(network, example_x) or last_uses(network.run(example_x), leaves)
    last_use = dict(zip(network.slices, uses))
    return sorted(network.slices, key=lambda parameter: last_use[parameter])


def features(network: Network, weights: Tensor, x: Inputs) -> Inputs | None:
    """Return the input that `network.head` receives for `x`, in a form that the network accepts in place of `x`.

    Return None unless the head runs once, on one tensor with a row for each row of `x`, and its output is the
    network's output unchanged.
    """
    if network.rows_interact:
        return None
    if count_rows(x) == 1:  # `Network.run` doubles a single row too
        doubled = features(network, weights, take_rows(x, [0, 0]))
        return None if doubled is None else take_rows(doubled, slice(1))
    head_inputs: list[Tensor | None] = []
    head_outputs: list[tuple[Tensor, int]] = []

    def record_input(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_one_tensor = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        head_inputs.append(args[0].clone() if is_one_tensor else None)

    def record_output(module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            head_outputs.append((output, in_place_count(output)))

    with (
        network.use_weights(weights),
        network.head.register_forward_pre_hook(record_input, prepend=True, with_kwargs=True),
        network.head.register_forward_hook(record_output),
    ):
        output = network.with_classes_last(-1).run_raw(x)
    if len(head_inputs) != 1 or len(head_outputs) != 1:
        return None
    head_input = head_inputs[0]
    if head_input is None or len(head_input) != count_rows(x):
        return None
    head_output, changes = head_outputs[0]
    if head_output is not output or in_place_count(output) != changes:
        return None
    return {FEATURES: head_input}


@torch.no_grad()
def example_features(network: Network, weights: Tensor, example_x: Inputs) -> Inputs | None:
    """Return the features of the example inputs, or None if features cannot stand in for this network's inputs.

    They can if only the head is free, and they give the network's output at other weights too.
    """
    if not _only_head_is_free(network):
        return None
    found = features(network, weights, example_x)
    if found is None:
        return None
    other_weights = perturbed(weights)
    if differ(network(other_weights, example_x), network(other_weights, found)):
        return None
    return found


def _only_head_is_free(network: Network) -> bool:
    """Return whether one module that can take hooks holds all the free weights, and other modules hold frozen ones."""
    owners = {owner for parameter in network.slices for owner, _ in parameter.owners}
    if len(owners) > 1 or isinstance(network.head, torch.jit.ScriptModule):
        return False
    return len(list(network.module.parameters())) > len(list(network.head.parameters()))
