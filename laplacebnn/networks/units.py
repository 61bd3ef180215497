"""A perceptron on standardised inputs and outputs, and the map from its weights to those in the user's units.

A shift and a scale fold into the first and the last layer, so both networks compute the same functions.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from laplacebnn.data.inputs import Inputs
from laplacebnn.networks.network import Network, copy_module


class Units(NamedTuple):
    """Standardised inputs are (x - x_shift) / x_scale, and the outputs are y_shift + y_scale times standardised ones.

    The first two are [inputs] and the others [outputs], in the network's dtype.
    """

    x_shift: Tensor
    x_scale: Tensor
    y_shift: Tensor
    y_scale: Tensor


class SameUnits:
    """The identity, as the `UnitMap` of a model that is not standardised."""

    log_det = 0.0

    def times(self, vectors: Tensor) -> Tensor:
        return vectors

    def transposed_times(self, vectors: Tensor) -> Tensor:
        return vectors

    def constrain(self, points: Tensor) -> tuple[Tensor, Tensor]:
        return points, points.new_zeros(len(points))

    def unconstrain(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        return weights, torch.ones(len(weights), dtype=torch.bool, device=weights.device)

    def variances(self, diagonal: Tensor, times_covariance: Callable[[Tensor], Tensor]) -> Tensor:
        return diagonal


class UnitMap(SameUnits):
    """The affine map w = T v + c, from the free weights v of the standardised network to the user's w.

    The first layer has W = V / x_scale and b = v - W x_shift. The last has W = y_scale V and b = y_scale v + y_shift.
    It is the `space` of a model whose prior is over v. Vectors are the rows of tensors [S, P].

    Parameters
    ----------
    network : Network
        A perceptron, in the user's units.
    first, last : torch.nn.Linear
        Its first and last layers, which may be one layer.
    units : Units
        A shift is left out where no free bias can take it up.
    """

    is_unconstrained = False
    ranges = ()

    def __init__(self, network: Network, first: nn.Linear, last: nn.Linear, units: Units) -> None:
        free = {parameter.value: parameter for parameter in network.slices}
        self._bias = free.get(first.bias)
        if self._bias is None or self._bias.index is not None:
            self._bias = None
            units = units._replace(x_shift=torch.zeros_like(units.x_shift))
        if last.bias is None:
            units = units._replace(y_shift=torch.zeros_like(units.y_shift))
        self.units = units
        self.size = network.size
        self.order = range(network.size)
        self.first = first
        self.last = last
        self._matrix = free.get(first.weight)
        self._x_shift = units.x_shift.double()
        self.scale = torch.cat([own.select(self.scale_of(own.value)) for own in network.slices])
        self._shift = torch.cat([own.select(self.shift_of(own.value)) for own in network.slices])
        self.log_det = float(self.scale.log().sum())
        if self._bias is not None:
            frozen = first.weight.double().clone()
            if self._matrix is not None:
                frozen.view(-1)[self._matrix.entries] = 0
            self._shift[self._bias.span] -= frozen @ self._x_shift

    def scale_of(self, parameter: Tensor) -> Tensor:
        """Return the diagonal of T for one of the network's parameters, in its shape."""
        scale = torch.ones_like(parameter, dtype=torch.float64)
        if parameter is self.first.weight:
            scale /= self.units.x_scale
        if parameter is self.last.weight:
            scale *= self.units.y_scale[:, None]
        if parameter is self.last.bias:
            scale *= self.units.y_scale
        return scale

    def shift_of(self, parameter: Tensor) -> Tensor:
        """Return what the outputs' shift adds to one of the network's parameters."""
        is_last_bias = parameter is self.last.bias
        return self.units.y_shift.double() if is_last_bias else torch.zeros_like(parameter, dtype=torch.float64)

    def _add_to_bias(self, weights: Tensor, sign: int) -> Tensor:
        """Add sign W x_shift to the first layer's bias, in place."""
        if self._bias is None or self._matrix is None:
            return weights
        matrices = weights.new_zeros(len(weights), self._matrix.value.numel())
        matrices[:, self._matrix.entries] = weights[:, self._matrix.span]
        weights[:, self._bias.span] += sign * matrices.view(-1, *self._matrix.value.shape) @ self._x_shift
        return weights

    def times(self, vectors: Tensor) -> Tensor:
        """Return T v, in float64."""
        return self._add_to_bias(vectors * self.scale, -1)

    def transposed_times(self, vectors: Tensor) -> Tensor:
        """Return T'u, in float64."""
        vectors = vectors.to(torch.float64, copy=True)
        if self._bias is not None and self._matrix is not None:
            outer = vectors[:, self._bias.span, None] * self._x_shift
            vectors[:, self._matrix.span] -= outer.flatten(1)[:, self._matrix.entries]
        return vectors * self.scale

    def constrain(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the user's weights [S, P] of standardised ones, and ln det T [S]."""
        return (self.times(points) + self._shift).to(points), points.new_full((len(points),), self.log_det)

    def unconstrain(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the standardised weights [S, P] of the user's, and that all [S] are possible."""
        points = self._add_to_bias(weights - self._shift, 1) / self.scale
        return super().unconstrain(points.to(weights))

    def variances(self, diagonal: Tensor, times_covariance: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the diagonal [P] of T C T', given that of the standardised weights' covariance C, and v -> C v."""
        variances = diagonal * self.scale.square()
        if self._bias is None:
            return variances
        indices = torch.arange(self.size, device=variances.device)[self._bias.span]
        for chunk in indices.split(max(1, 2**22 // self.size)):
            rows = self.transposed_times(nn.functional.one_hot(chunk, self.size))
            variances[chunk] = (rows * times_covariance(rows)).sum(1)
        return variances


class Standardise(nn.Module):
    """(x - shift) / scale."""

    def __init__(self, shift: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.shift = shift
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.shift) / self.scale


class Unstandardise(Standardise):
    """shift + scale x."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift, x, self.scale)


class StandardisedNetwork(Network):
    """The same functions as the `original`, from the user's inputs to the user's outputs, by standardised weights."""

    @torch.no_grad()
    def __init__(self, original: Network, unit_map: UnitMap) -> None:
        module = copy_module(original.module)
        units = unit_map.units
        for own, given in zip(module.parameters(), original.module.parameters()):
            value = given - unit_map.shift_of(given)
            if given is unit_map.first.bias:
                value += unit_map.first.weight.double() @ units.x_shift.double()
            own.copy_(value / unit_map.scale_of(given))
        super().__init__(module, {parameter.name: parameter.index for parameter in original.slices})
        self.trainable = original.trainable
        self.class_dim = original.class_dim
        self.original = original
        self.unit_map = unit_map
        self.ends = (Standardise(units.x_shift, units.x_scale), Unstandardise(units.y_shift, units.y_scale))

    def _forward(self, x: Inputs, keywords: dict[str, Tensor]) -> Any:
        before, after = self.ends
        return after(self.module(before(x)))

    def without_ends(self) -> Network:
        return Network(self.module, {parameter.name: parameter.index for parameter in self.slices})

    def to_module(self, weights: Tensor) -> nn.Module:
        return self.original.to_module(self.unit_map.constrain(weights[None])[0][0])
