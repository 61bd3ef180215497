"""The Gaussian prior over the weights, and its groups."""

import copy
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from laplacebnn.core.errors import check_choice, positive_values
from laplacebnn.data.inputs import as_tensor, check_finite
from laplacebnn.model.network import Network, ParameterSlice


@dataclass(frozen=True, eq=False)
class Prior:
    """Independent Gaussian weights, with one precision alpha per group (PRML 5.162).

    Parameters
    ----------
    alpha : float or sequence of float
        One value for all groups, or one per group. The evidence starts from it.
    groups : {"all", "layer", "tensor", "ard"} or dict
        One group; one per module; one per parameter tensor; or one per input column of the first weight
        matrix and then one per remaining tensor. A dict maps each group's name to `fnmatch` patterns,
        which must put every free parameter in exactly one group.
    mean : float, vector [P], module, or dict of parameter names to tensors
        The centre, such as pretrained weights. Parameters that a module or dict lacks are centred on 0.
    """

    alpha: Any = 1.0
    _: KW_ONLY
    groups: str | Mapping[str, str | Sequence[str]] = "all"
    mean: Any = field(default=0.0, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "mean", _own_mean(self.mean))
        object.__setattr__(self, "alpha", positive_values("alpha", self.alpha))
        if isinstance(self.groups, Mapping):
            object.__setattr__(self, "groups", {name: as_patterns(p) for name, p in self.groups.items()})
        else:
            check_choice("groups", self.groups, ("all", "layer", "tensor", "ard"), "or a dict of patterns")

    def with_alpha(self, alpha: Any) -> "Prior":
        prior = copy.copy(self)
        object.__setattr__(prior, "alpha", positive_values("alpha", alpha))
        return prior


def _own_mean(mean: Any) -> float | Tensor | dict[str, Tensor]:
    """A copy, since the user may train on."""
    if isinstance(mean, nn.Module):
        mean = dict(mean.named_parameters(remove_duplicate=False))
    if isinstance(mean, Mapping):
        return {
            name: (value if isinstance(value, Tensor) else torch.tensor(value, device="cpu")).detach().clone()
            for name, value in mean.items()
        }
    single = isinstance(mean, numbers.Real) or getattr(mean, "ndim", 1) == 0
    values = as_tensor([float(mean)] if single else mean, "The prior's mean").detach().clone()
    check_finite(values, "The prior's mean")
    return float(values) if single else values


def find_mean(mean: float | Tensor | dict[str, Tensor], network: Network) -> Tensor | None:
    """The prior's mean as a flat vector, or None where it is 0."""
    like = network.slices[0].value
    if isinstance(mean, float):
        return like.new_tensor(mean).expand(network.size) if mean else None
    if isinstance(mean, Tensor):
        if mean.shape != (network.size,):
            raise ValueError(f"The prior's mean must have shape ({network.size},), not {tuple(mean.shape)}.")
        return mean.to(like)
    if unknown := sorted(set(mean) - set(network.module.state_dict())):
        raise ValueError(f"The prior's mean has entries that the network lacks: {', '.join(unknown[:5])}.")
    pieces = []
    for slot in network.slices:
        value = next((mean[name] for name in slot.names if name in mean), torch.zeros_like(slot.value))
        if value.shape != slot.value.shape:
            raise ValueError(f"The prior's mean for {slot.name!r} must have shape {tuple(slot.value.shape)}.")
        pieces.append(slot.select(value.to(like)))
    check_finite(flat := torch.cat(pieces), "The prior's mean")
    return flat


@dataclass(frozen=True, eq=False)
class Groups:
    """Each group's name, each weight's group, and how many leading groups belong to input columns."""

    names: tuple[str, ...]
    index: Tensor
    inputs: int = 0

    def sum(self, per_weight: Tensor) -> Tensor:
        if len(self.names) == 1:
            return per_weight.sum(dtype=torch.float64).reshape(1)
        # A GPU adds in no fixed order, which would set ranks and runs apart.
        return torch.bincount(self.index.cpu(), per_weight.double().cpu(), len(self.names)).to(per_weight.device)


def as_patterns(patterns: str | Sequence[str]) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def matching(slots: Sequence[ParameterSlice], patterns: Sequence[str]) -> list[ParameterSlice]:
    """The slots that any pattern names. A pattern that names none is an error."""
    found = set()
    for pattern in patterns:
        hits = {slot for slot in slots if any(fnmatchcase(name, pattern) for name in slot.names)}
        if not hits:
            names = [slot.name for slot in slots]
            shown = names if len(names) <= 12 else [*names[:6], "...", *names[-6:]]
            raise ValueError(f"The pattern {pattern!r} matches no free parameter. They are: {', '.join(shown)}.")
        found |= hits
    return [slot for slot in slots if slot in found]


def find_groups(groups: str | Mapping[str, Any], network: Network) -> Groups:
    if groups == "all":
        return Groups(("all",), torch.zeros((), dtype=torch.int64, device=network.device).expand(network.size))
    slots = network.slices
    index = torch.zeros(network.size, dtype=torch.int64, device=network.device)
    names: list[str] = []
    if isinstance(groups, Mapping):
        members = _named_groups(groups, slots)
    else:
        if groups == "ard":
            first = next((slot for slot in slots if slot.value.ndim >= 2), None)
            if first is None:
                raise ValueError('groups="ard" needs a free weight matrix. Use groups="tensor".')
            columns = torch.arange(first.value.shape[1], device=network.device)
            spread = columns.view(1, -1, *[1] * (first.value.ndim - 2)).expand(first.value.shape)
            used, index[first.span] = first.select(spread).unique(return_inverse=True)
            names = [f"{first.name}[:, {column}]" for column in used.tolist()]
            slots = [slot for slot in slots if slot is not first]
        members = {}
        for slot in slots:
            label = (slot.layer or "network") if groups == "layer" else slot.name
            members.setdefault(label, []).append(slot)
    for number, group in enumerate(members.values(), start=len(names)):
        for slot in group:
            index[slot.span] = number
    return Groups((*names, *members), index, inputs=len(names))


def _named_groups(groups: Mapping[str, Any], slots: Sequence[ParameterSlice]) -> dict[str, list[ParameterSlice]]:
    members = {name: matching(slots, patterns) for name, patterns in groups.items()}
    for slot in slots:
        owners = [name for name, group in members.items() if slot in group]
        if len(owners) != 1:
            raise ValueError(
                f"The parameter {slot.name!r} is in {f'the groups {owners}' if owners else 'no group'}. "
                "Change the patterns in `groups` so that it is in exactly one."
            )
    return members
