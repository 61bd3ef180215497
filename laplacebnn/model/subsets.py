"""The weights that a restricted model keeps free, chosen by name patterns, indices or a mask."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from laplacebnn.core.errors import check_count
from laplacebnn.core.serialize import loadable_option
from laplacebnn.data.inputs import as_tensor
from laplacebnn.model.network import Network, ParameterSlice
from laplacebnn.model.prior import as_patterns, matching_parameters

#: For each free parameter's name, the flat indices of its free entries, or None for all of them.
FreeEntries: TypeAlias = dict[str, Tensor | None]


@loadable_option
@dataclass(frozen=True)
class MostUncertain:
    """For `Model.restrict`: the `n` weights of a trained network with the largest marginal variance.

    A fit finds them by a pass for the diagonal curvature, at the model's own weights, alpha and beta. Until then the
    model still lists all its weights.
    """

    n: int

    def __post_init__(self) -> None:
        check_count("n", self.n)


def as_free(parameters: list[ParameterSlice]) -> FreeEntries:
    """Return the subset that keeps every free entry of these parameters."""
    return {parameter.name: parameter.index for parameter in parameters}


def free_entries(network: Network, subset: Any) -> FreeEntries:
    """Return the entries that `subset` chooses: by name patterns, or by indices or a mask over the flat vector."""
    if _is_patterns(subset):
        return as_free(matching_parameters(network.slices, as_patterns(subset)))
    mask = _as_mask(subset, network.size).to(network.device)
    free: FreeEntries = {}
    for parameter in network.slices:
        chosen = mask[parameter.span].nonzero()[:, 0]
        if len(chosen):
            free[parameter.name] = parameter.index if len(chosen) == parameter.size else parameter.entries[chosen]
    if not free:
        raise ValueError("The mask leaves no weight free. Set at least one entry.")
    return free


def _is_patterns(subset: Any) -> bool:
    if isinstance(subset, list | tuple):
        return len(subset) > 0 and isinstance(subset[0], str)
    return isinstance(subset, str)


def _as_mask(subset: Any, size: int) -> Tensor:
    """Return a slice, indices or a mask as a checked boolean mask [size]."""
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


def kept_indices(network: Network, restricted: Network) -> Tensor:
    """Return the index, in the flat vector of `network`, of each weight that is still free in `restricted`."""
    originals = {parameter.name: parameter for parameter in network.slices}
    indices = []
    for parameter in restricted.slices:
        original = originals[parameter.name]
        offsets = parameter.entries
        if original.index is not None:
            offsets = torch.searchsorted(original.index, offsets)
        indices.append(original.span.start + offsets)
    return torch.cat(indices)
