"""The weights that a restricted model keeps free, chosen by name patterns, indices or a mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import torch
from torch import Tensor

from laplacebnn.core.errors import check_count
from laplacebnn.core.messages import abridged
from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.data.inputs import as_tensor
from laplacebnn.networks.network import Network
from laplacebnn.networks.slices import ParameterSlice

#: For each free parameter's name, the flat indices of its free entries, or None for all of them.
FreeEntries: TypeAlias = dict[str, Tensor | None]


@loadable_option
@dataclass(frozen=True)
class MostUncertain:
    """For `Model.restrict`: the `n` weights of a trained network with the largest marginal variance.

    A fit finds them by a pass for the diagonal curvature, at the model's own weights, alpha and beta. Until then the
    model still lists all its weights.

    Parameters
    ----------
    n : int
        How many weights stay free. They have the largest 1 / (alpha + beta H_ii).

    Examples
    --------
    >>> model = lb.Model(lb.mlp(1, 4, 1, seed=0)).restrict(lb.MostUncertain(5))
    >>> x = torch.linspace(-1, 1, 20)
    >>> posterior = lb.fit(model, (x, x.sin()), lb.Laplace(optimizer=None, tune=None))
    >>> len(model.weights), len(posterior.model.weights)
    (13, 5)
    """

    n: int

    def __post_init__(self) -> None:
        check_count("n", self.n)


def as_free(parameters: list[ParameterSlice]) -> FreeEntries:
    """Return the subset that keeps every free entry of these parameters."""
    return {parameter.name: parameter.index for parameter in parameters}


def free_entries(network: Network, subset: Any) -> FreeEntries:
    """Return the entries that `subset` chooses: by name patterns, or by indices or a mask over the flat vector."""
    first = subset[0] if isinstance(subset, list | tuple) and subset else subset
    if isinstance(first, str):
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


def as_patterns(patterns: str | Sequence[str]) -> tuple[str, ...]:
    """Return one pattern, or several, as a tuple."""
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def matching_parameters(parameters: Sequence[ParameterSlice], patterns: Sequence[str]) -> list[ParameterSlice]:
    """Return, in their order, the parameters whose names match a pattern. Every pattern must match at least one."""
    found = set()
    for pattern in patterns:
        matches = {parameter for parameter in parameters if any(fnmatchcase(name, pattern) for name in parameter.names)}
        if not matches:
            names = abridged(parameter.name for parameter in parameters)
            raise ValueError(f"The pattern {pattern!r} matches no free parameter. They are: {names}.")
        found |= matches
    return [parameter for parameter in parameters if parameter in found]
