"""The input of a free last layer, which stands for the whole frozen network below it."""

from typing import Any

import torch
from torch import Tensor, jit, nn

from laplacebnn.core.checks import differ
from laplacebnn.data.inputs import Inputs, count_rows, take_rows
from laplacebnn.model.network import FEATURES, Network


def _has_frozen_body(network: Network) -> bool:
    """Whether one module holds all the free weights, and there are others."""
    owners = {owner for slot in network.slices for owner, _ in slot.owners}
    if len(owners) > 1 or isinstance(network.head, jit.ScriptModule):
        return False
    return len(list(network.module.parameters())) > len(list(network.head.parameters()))


def features(network: Network, weights: Tensor, x: Inputs) -> Inputs | None:
    """Inputs on which the network runs its head alone, or None where more follows the head."""
    if count_rows(x) == 1:
        found = features(network, weights, take_rows(x, [0, 0]))
        return None if found is None else take_rows(found, slice(1))
    given, returned = [], []

    def before(module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        plain = len(arguments) == 1 and not keywords and isinstance(arguments[0], Tensor)
        given.append(arguments[0].clone() if plain else None)

    def after(module: nn.Module, arguments: Any, output: Any) -> None:
        returned.append((output, getattr(output, "_version", None)))

    with (
        network.use_weights(weights),
        network.head.register_forward_pre_hook(before, prepend=True, with_kwargs=True),
        network.head.register_forward_hook(after),
    ):
        output = network.with_classes_last(-1).run_raw(x)
    if len(given) != 1 or given[0] is None or len(given[0]) != count_rows(x):
        return None
    return {FEATURES: given[0]} if returned[0][0] is output and returned[0][1] == output._version else None


@torch.no_grad()
def example_features(network: Network, weights: Tensor, probe: Inputs) -> Inputs | None:
    """The probe's features, if they give the network's output at other weights too."""
    found = features(network, weights, probe) if _has_frozen_body(network) else None
    other = 1.5 * weights + 0.1
    return None if found is None or differ(network(other, probe), network(other, found)) else found
