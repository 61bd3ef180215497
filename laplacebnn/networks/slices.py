"""The place of each of a module's free parameters in one flat vector."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from laplacebnn.core.torch_compat import own_parameters, set_parameter


@dataclass(frozen=True, eq=False)
class ParameterSlice:
    """One parameter tensor, and the place of its free entries in the flat vector of weights.

    Attributes
    ----------
    names : tuple of str
        Its names in `named_parameters()`. A tied parameter has several.
    value : Tensor
        The module's own tensor, which supplies the entries that are not free.
    span : slice
        Where its free entries are in the flat vector.
    index : Tensor or None
        Which entries of the flattened tensor are free. None means all of them.
    owners : tuple of (module, str)
        Each module that holds the parameter, with the name of the attribute.
    """

    names: tuple[str, ...]
    value: Tensor
    span: slice
    index: Tensor | None
    owners: tuple[tuple[nn.Module, str], ...]

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def layers(self) -> list[str]:
        """The name of the layer that each of `names` belongs to."""
        return [_layer_name(name) for name in self.names]

    @property
    def layer(self) -> str:
        return _layer_name(self.name)

    @property
    def entries(self) -> Tensor:
        """The indices of the free entries in the flattened tensor, even where all are free."""
        return torch.arange(self.size, device=self.value.device) if self.index is None else self.index

    @property
    def size(self) -> int:
        """The number of free entries."""
        return self.span.stop - self.span.start

    def expand(self, free: Tensor) -> Tensor:
        """Return the whole parameter in its own shape, with `free` [size] as its free entries."""
        whole = free if self.index is None else self.value.flatten().index_copy(0, self.index, free)
        return whole.view(self.value.shape)

    def select(self, whole: Tensor) -> Tensor:
        """Return the free entries [size] of a tensor that has the parameter's shape."""
        return whole.flatten() if self.index is None else whole.flatten()[self.index]

    def assign(self, whole: Tensor) -> None:
        """Put a tensor of the parameter's shape into every module that holds the parameter."""
        for owner, attribute in self.owners:
            set_parameter(owner, attribute, whole)


def _layer_name(parameter_name: str) -> str:
    """Return the name of a parameter's module. A parametrisation counts as part of the module that it is on."""
    path = parameter_name.split(".")[:-1]
    if "parametrizations" in path:
        path = path[: path.index("parametrizations")]
    return ".".join(path)


def find_slices(module: nn.Module, free: Mapping[str, Tensor | None]) -> list[ParameterSlice]:
    """Lay out the free parameters in one flat vector, in the order of `named_parameters()`."""
    names_of: dict[nn.Parameter, list[str]] = {}
    for name, value in module.named_parameters(remove_duplicate=False):
        names_of.setdefault(value, []).append(name)
    submodules = dict(module.named_modules(remove_duplicate=False))
    slices = []
    start = 0
    for value, names in names_of.items():
        if names[0] not in free:
            continue
        index = free[names[0]]
        stop = start + (value.numel() if index is None else len(index))
        # A curve's parameter may have a dot in its own name.
        paths = [("", "", name) if name in own_parameters(module) else name.rpartition(".") for name in names]
        owners = dict.fromkeys((submodules[path], attribute) for path, _, attribute in paths)
        slices.append(ParameterSlice(tuple(names), value, slice(start, stop), index, tuple(owners)))
        start = stop
    return slices
