"""The prior over the weights, and the groups of weights that share a precision."""

import copy
import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from laplacebnn.core.errors import check_choice, positive_values
from laplacebnn.core.messages import abridged
from laplacebnn.core.saving.serialize import SAVED_IF_SET, loadable_option
from laplacebnn.data.inputs import as_tensor, check_finite
from laplacebnn.networks.network import Network
from laplacebnn.networks.slices import ParameterSlice
from laplacebnn.networks.subsets import as_patterns, matching_parameters
from laplacebnn.priors.named import check_prior_type, own_copy

#: An alpha that is this very object was not given by the user.
DEFAULT_ALPHA = 1.0


@loadable_option
@dataclass(frozen=True, eq=False)
class Prior:
    """Independent Gaussian weights, with one precision alpha per group (PRML 5.162).

    p(w) is the product over the groups g of N(w_g | mean_g, I / alpha_g).

    Parameters
    ----------
    alpha : float or sequence of float
        The precision: one value for all groups, or one per group. Tuning by the evidence starts from it. If it is left
        out it is 1, over the weights that a perceptron would have on standardised data. A value that you state is over
        the weights themselves.
    groups : {"all", "layer", "tensor", "ard"} or dict
        Which weights share an alpha. "all" makes one group, "layer" one per module, and "tensor" one per
        parameter tensor. "ard" makes one per input column of the first weight matrix, and then one per remaining
        tensor. A dict maps each group's name to `fnmatch` patterns of parameter names, which must put every free
        parameter in exactly one group.
    mean : float, vector [P], module, or dict of parameter names to tensors
        The mean, such as pretrained weights. Parameters that a module or dict lacks have a mean of 0.
    parameters : dict, optional
        Priors of their own for some parameters, by name or pattern: each a continuous `torch.distributions` object, or
        None for a flat one. These parameters belong to no group, and their priors stay as given. A posterior lists
        them in `parameters()`. Laplace then needs the full structure.

    Examples
    --------
    >>> prior = lb.Prior(alpha=[1.0, 0.1], groups={"weights": "*.weight", "biases": "*.bias"})
    >>> model = lb.Model(lb.mlp(2, 8, 1, seed=0), prior=prior)
    >>> dict(zip(model.groups, model.alpha.tolist()))
    {'weights': 1.0, 'biases': 0.1}
    """

    alpha: Any = DEFAULT_ALPHA
    _: KW_ONLY
    groups: str | Mapping[str, str | Sequence[str]] = "all"
    mean: Any = field(default=0.0, repr=False)
    parameters: Mapping[str, Any] | None = field(default=None, repr=False, metadata=SAVED_IF_SET)
    #: Whether the user left alpha out.
    alpha_is_default = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "alpha_is_default", self.alpha is DEFAULT_ALPHA)
        object.__setattr__(self, "mean", _copy_mean(self.mean))
        object.__setattr__(self, "alpha", positive_values("alpha", self.alpha))
        if isinstance(self.groups, Mapping):
            groups = {name: as_patterns(patterns) for name, patterns in self.groups.items()}
            object.__setattr__(self, "groups", groups)
        else:
            check_choice("groups", self.groups, ("all", "layer", "tensor", "ard"), "or a dict of patterns")
        if self.parameters is not None:
            if not isinstance(self.parameters, Mapping):
                raise TypeError('parameters must be a dict of priors by name, such as {"gain": None}.')
            for name, prior in self.parameters.items():
                check_prior_type(repr(name), prior)
            copies = {name: own_copy(prior) for name, prior in self.parameters.items()}
            object.__setattr__(self, "parameters", copies or None)

    def with_alpha(self, alpha: Any) -> "Prior":
        """Return a prior with the same groups and mean, and this alpha."""
        prior = copy.copy(self)
        object.__setattr__(prior, "alpha", positive_values("alpha", alpha))
        object.__setattr__(prior, "alpha_is_default", False)
        return prior


def _copy_mean(mean: Any) -> float | Tensor | dict[str, Tensor]:
    """Return a copy of the user's mean, so that further training of their module does not change the prior."""
    if isinstance(mean, nn.Module):
        mean = dict(mean.named_parameters(remove_duplicate=False))
    if isinstance(mean, Mapping):
        return {
            name: (value if isinstance(value, Tensor) else torch.tensor(value, device="cpu")).detach().clone()
            for name, value in mean.items()
        }
    is_scalar = isinstance(mean, numbers.Real) or getattr(mean, "ndim", 1) == 0
    values = as_tensor([float(mean)] if is_scalar else mean, "The prior's mean").detach().clone()
    check_finite(values, "The prior's mean")
    return float(values) if is_scalar else values


def find_mean(mean: float | Tensor | dict[str, Tensor], network: Network) -> Tensor | None:
    """Return the prior's mean as a vector [P] over the network's free weights, or None if it is the number 0."""
    like = network.slices[0].value
    if isinstance(mean, float):
        return like.new_tensor(mean).expand(network.size) if mean else None
    if isinstance(mean, Tensor):
        if mean.shape != (network.size,):
            raise ValueError(f"The prior's mean must have shape ({network.size},), not {tuple(mean.shape)}.")
        return mean.to(like)
    if unknown := sorted(set(mean) - set(network.module.state_dict())):
        raise ValueError(f"The prior's mean has entries that the network lacks: {abridged(unknown)}.")
    pieces = []
    for parameter in network.slices:
        given = [mean[name] for name in parameter.names if name in mean]
        value = given[0] if given else torch.zeros_like(parameter.value)
        if value.shape != parameter.value.shape:
            raise ValueError(f"The prior's mean for {parameter.name!r} must have shape {tuple(parameter.value.shape)}.")
        pieces.append(parameter.select(value.to(like)))
    flat = torch.cat(pieces)
    check_finite(flat, "The prior's mean")
    return flat


@dataclass(frozen=True, eq=False)
class Groups:
    """The division of the free weights into G groups, each with its own alpha.

    Attributes
    ----------
    names : tuple of str
        The name of each group.
    index : Tensor [P]
        The number of each weight's group.
    n_inputs : int
        How many groups belong to ARD's input columns. They come first.
    has_outsiders : bool
        Whether some weights have named priors, and so no group. Their number is G.
    """

    names: tuple[str, ...]
    index: Tensor
    n_inputs: int = 0
    has_outsiders: bool = False

    def sum(self, per_weight: Tensor) -> Tensor:
        """Sum a vector [P] within each group, which gives [G] in float64."""
        if len(self.names) == 1 and not self.has_outsiders:
            return per_weight.sum(dtype=torch.float64).reshape(1)
        # On the CPU, because a GPU adds in no fixed order, so that runs and ranks would differ.
        sums = torch.bincount(self.index.cpu(), per_weight.double().cpu(), len(self.names))
        return sums[: len(self.names)].to(per_weight.device)


def find_named(priors: Mapping[str, Any] | None, network: Network) -> dict[ParameterSlice, Any]:
    """Return the prior of each parameter that a prior's `parameters` option names, in the network's order."""
    found = {}
    for pattern, prior in (priors or {}).items():
        exact = [parameter for parameter in network.slices if pattern in parameter.names]
        for parameter in exact or matching_parameters(network.slices, [pattern]):
            if parameter in found:
                raise ValueError(f"The parameter {parameter.name!r} matches two entries of `parameters`. Keep one.")
            if parameter.index is not None:
                raise ValueError(f"{parameter.name!r} has a named prior, so all or none of its entries must be free.")
            found[parameter] = prior
    return {parameter: found[parameter] for parameter in network.slices if parameter in found}


def find_groups(groups: str | Mapping[str, Any], network: Network, named: Collection[ParameterSlice] = ()) -> Groups:
    """Assign each free weight that has no `named` prior to a group, as a prior's `groups` option says."""
    if groups == "all" and not named:
        return Groups(("all",), torch.zeros((), dtype=torch.int64, device=network.device).expand(network.size))
    parameters = [parameter for parameter in network.slices if parameter not in named]
    index = torch.zeros(network.size, dtype=torch.int64, device=network.device)
    input_names: list[str] = []
    if groups == "ard":
        first_matrix = _first_matrix(parameters)
        input_names, index[first_matrix.span] = _group_by_input(first_matrix)
        parameters = [parameter for parameter in parameters if parameter is not first_matrix]
    members = _group_parameters(groups, parameters)
    for number, group in enumerate(members.values(), start=len(input_names)):
        for parameter in group:
            index[parameter.span] = number
    for parameter in named:
        index[parameter.span] = len(input_names) + len(members)
    return Groups((*input_names, *members), index, n_inputs=len(input_names), has_outsiders=bool(named))


def _first_matrix(parameters: list[ParameterSlice]) -> ParameterSlice:
    for parameter in parameters:
        if parameter.value.ndim >= 2:
            return parameter
    raise ValueError('groups="ard" needs a free weight matrix. Use groups="tensor".')


def _group_by_input(matrix: ParameterSlice) -> tuple[list[str], Tensor]:
    """Make a group of each input column with a free entry. Return their names, and the group of each free entry."""
    value = matrix.value
    kernel_axes = [1] * (value.ndim - 2)
    column_of_entry = torch.arange(value.shape[1], device=value.device).view(1, -1, *kernel_axes).expand(value.shape)
    columns, group_of_entry = matrix.select(column_of_entry).unique(return_inverse=True)
    return [f"{matrix.name}[:, {column}]" for column in columns.tolist()], group_of_entry


def _group_parameters(
    groups: str | Mapping[str, Any], parameters: list[ParameterSlice]
) -> dict[str, list[ParameterSlice]]:
    """Return the parameters in each group, by the group's name."""
    if isinstance(groups, Mapping):
        return _group_by_patterns(groups, parameters)
    if groups == "all":
        return {"all": parameters} if parameters else {}
    if groups != "layer":
        return {parameter.name: [parameter] for parameter in parameters}
    members: dict[str, list[ParameterSlice]] = {}
    for parameter in parameters:
        members.setdefault(parameter.layer or "network", []).append(parameter)
    return members


def _group_by_patterns(groups: Mapping[str, Any], parameters: list[ParameterSlice]) -> dict[str, list[ParameterSlice]]:
    members = {name: matching_parameters(parameters, patterns) for name, patterns in groups.items()}
    for parameter in parameters:
        names = [name for name, group in members.items() if parameter in group]
        if len(names) != 1:
            place = f"the groups {names}" if names else "no group"
            raise ValueError(
                f"The parameter {parameter.name!r} is in {place}. "
                "Change the patterns in `groups` so that it is in exactly one."
            )
    return members
