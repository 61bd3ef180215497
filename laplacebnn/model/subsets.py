"""Which weights a restricted model keeps free."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from laplacebnn.core.checks import differ
from laplacebnn.data.inputs import Inputs, as_tensor
from laplacebnn.model.network import Network, ParameterSlice
from laplacebnn.model.prior import as_patterns, matching
from laplacebnn.model.tracing import order_of_use

#: For each free parameter, the flat indices of its free entries, or None for all of them.
Free: TypeAlias = dict[str, Tensor | None]


def _whole(slots: list[ParameterSlice]) -> Free:
    return {slot.name: slot.index for slot in slots}


def free_entries(network: Network, subset: Any) -> Free:
    """From name patterns, or from indices or a mask over the network's flat vector."""
    if isinstance(subset, str) or (isinstance(subset, list | tuple) and subset and isinstance(subset[0], str)):
        return _whole(matching(network.slices, as_patterns(subset)))
    mask, free = _as_mask(subset, network.size).to(network.device), Free()
    for slot in network.slices:
        chosen = mask[slot.span].nonzero()[:, 0]
        if len(chosen):
            free[slot.name] = slot.index if len(chosen) == slot.size else slot.entries[chosen]
    if not free:
        raise ValueError("The mask leaves no weight free. Set at least one entry.")
    return free


def _as_mask(subset: Any, size: int) -> Tensor:
    given = as_tensor(range(size)[subset] if isinstance(subset, slice) else subset, "The subset")
    if given.dtype == torch.bool:
        if given.shape != (size,):
            raise ValueError(f"A mask needs one entry for each of the {size:,} weights, not {tuple(given.shape)}.")
        return given
    if given.ndim != 1 or given.is_floating_point() or given.min() < 0 or given.max() >= size:
        raise ValueError(f"Indices must be a list of integers from 0 to {size - 1}. A mask must have dtype bool.")
    if len(given.unique()) != len(given):
        raise ValueError("The indices repeat. Give each once; a mask of zeros and ones must have dtype bool.")
    return torch.zeros(size, dtype=torch.bool, device=given.device).index_fill_(0, given.long(), True)


def kept_places(network: Network, narrowed: Network) -> Tensor:
    """Where the narrowed network's weights are in the wider one's flat vector."""
    before = {slot.name: slot for slot in network.slices}
    places = []
    for slot in narrowed.slices:
        wide = before[slot.name]
        places.append(
            wide.span.start + (slot.entries if wide.index is None else torch.searchsorted(wide.index, slot.entries))
        )
    return torch.cat(places)


def _layers_from_last(slots: list[ParameterSlice]) -> list[list[ParameterSlice]]:
    """The slots of each layer that has a weight matrix, or of every layer where none has."""
    leading = [slot for slot in slots if slot.value.ndim >= 2] or slots
    names = dict.fromkeys(slot.layers[-1] for slot in reversed(leading))
    return [[slot for slot in slots if name in slot.layers] for name in names]


def last_registered_layer(network: Network) -> Free:
    return _whole(_layers_from_last(network.slices)[0])


def last_run_layers(network: Network, probe: Inputs) -> Free:
    """The last layer to act on the output, and where there are several heads, the last to act on each."""
    with torch.no_grad(), network.use_weights([slot.select(slot.value) for slot in network.slices]):
        output = network.run(probe)
    free, covered = Free(), torch.zeros_like(output[0], dtype=torch.bool)
    layers = _layers_from_last(order_of_use(network, probe))
    for slots in layers:
        layer = network.with_free(_whole(slots))
        weights = layer.starting_weights()
        with torch.no_grad():
            moved = layer(
                weights + torch.arange(len(weights), device=weights.device).to(weights).add(1).square().sin(), probe
            )
        reached = (moved != output).any(0)
        if differ(output, moved) and (reached & ~covered).any():
            free, covered = free | _whole(slots), covered | reached
        if covered.all():
            break
    return free or _whole(layers[0])
