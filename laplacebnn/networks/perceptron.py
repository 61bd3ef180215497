"""The fast path for a plain multilayer perceptron: its passes written out (PRML 5.3), with no autograd graph.

Weights are one vector [P], or S vectors [S, P]. In the second case every result has a first axis of length S too.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from laplacebnn.core.checks import agree, differ, fixed_noise
from laplacebnn.core.torch_compat import calls_hooks
from laplacebnn.data.inputs import Inputs
from laplacebnn.networks.activations import ENDS, WRITTEN_OUT, Activation
from laplacebnn.networks.network import FEATURES, Network, without_zero_parameters
from laplacebnn.networks.passes import LayeredPass
from laplacebnn.networks.slices import ParameterSlice

#: The free entries [..., p] of each parameter.
_Pieces: TypeAlias = dict[ParameterSlice, Tensor]


class _Parameter(NamedTuple):
    """A weight matrix or a bias: the module's own `value`, and its place in the flat vector if any entry is `free`."""

    value: Tensor
    free: ParameterSlice | None

    def at(self, pieces: _Pieces) -> Tensor:
        """Return the whole parameter at these weights."""
        return self.value if self.free is None else self._filled(pieces[self.free], self.value)

    def tangent(self, entries: Tensor) -> Tensor:
        """Return the change in the whole parameter for a change in its free entries."""
        return self._filled(entries, self.value.new_zeros(()).expand_as(self.value))

    def _filled(self, entries: Tensor, frozen: Tensor) -> Tensor:
        assert self.free is not None
        if self.free.index is not None:
            entries = frozen.flatten().expand(*entries.shape[:-1], -1).index_copy(-1, self.free.index, entries)
        return entries if frozen.ndim == 1 else entries.view(*entries.shape[:-1], *frozen.shape)

    def select(self, entries: Tensor) -> Tensor:
        """Return the free ones among all the parameter's `entries`, which are flat."""
        assert self.free is not None
        return entries if self.free.index is None else entries[..., self.free.index]


class _Linear(NamedTuple):
    module: nn.Module
    matrix: _Parameter
    bias: _Parameter | None

    @property
    def free(self) -> list[ParameterSlice]:
        return [parameter.free for parameter in (self.matrix, self.bias) if parameter and parameter.free]


class _Nonlinear(NamedTuple):
    module: nn.Module
    activation: Activation


#: Each layer that has run, with its input and its output.
_Tape: TypeAlias = list[tuple[_Linear | _Nonlinear, Tensor, Tensor]]


def _product(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return rows [..., n, I] times a matrix [..., I, O], plus a bias [..., O]."""
    if rows.ndim == 2:
        product = rows.mm(matrix)
        return product if bias is None else product.add_(bias)
    # With the rows last in memory, the products of narrow layers work on long contiguous runs.
    product = matrix.mT.expand(len(rows), -1, -1).bmm(rows.mT)
    return (product if bias is None else product.add_(bias.unsqueeze(-1))).mT


class Perceptron:
    """A chain of torch's own linear layers and activations, with no hook and no tied weights. `of` finds one.

    Call it with weights, and inputs that it `accepts`, for a `ForwardPass`.
    """

    def __init__(self, network: Network, layers: list[_Linear | _Nonlinear], example_x: Inputs) -> None:
        self.network = network
        self._layout = _layout(example_x)
        self._sizes = [parameter.size for parameter in network.slices]
        first_free = next(place for place, layer in enumerate(layers) if isinstance(layer, _Linear) and layer.free)
        #: The layers that no free weight affects, and the others.
        self.frozen_layers = layers[:first_free]
        self.layers = layers[first_free:]

    @classmethod
    def of(cls, network: Network, weights: Tensor, example_x: Inputs) -> "Perceptron | None":
        """Return the network as a perceptron if it is one and agrees with autograd on the example, or else None."""
        perceptron = cls.unchecked(network, weights, example_x)
        if perceptron is None or not perceptron.agrees_with_autograd(weights, example_x):
            return None
        return perceptron

    @classmethod
    def unchecked(cls, network: Network, weights: Tensor, example_x: Inputs) -> "Perceptron | None":
        """Return the network as a perceptron if its modules are those of one. The caller must check the results."""
        table = _table(example_x)
        if table is None or table.dtype != network.dtype:
            return None
        module = network.module if table is example_x else network.head
        chain = _chain(module)
        if not chain or (table.ndim != 2 and not _is_flatten(chain[0])):
            return None
        with network.use_weights(weights):  # so that no other thread has its weights or its hooks in the module
            if calls_hooks(module):
                return None
            chain = [*network.ends[:1], *chain, *network.ends[1:]]
            layers = _layers(network, [layer for layer in chain if not _is_flatten(layer)])
        return None if layers is None else cls(network, layers, example_x)

    def agrees_with_autograd(self, weights: Tensor, example_x: Inputs) -> bool:
        weights = without_zero_parameters(self.network, weights.detach())
        found = self(weights, example_x)
        reference = self.network.linearise(weights, example_x, plain_kernels=False)
        if reference.output.shape != found.output.shape or differ(reference.output, found.output):
            return False
        cotangent = fixed_noise(found.output, *found.output.shape)
        expected = reference.vjp(cotangent)
        pieces = zip(self.network.split(found.vjp(cotangent)), self.network.split(expected))
        return all(agree(piece, expected_piece, expected.norm()) for piece, expected_piece in pieces)

    def accepts(self, x: Inputs) -> bool:
        """Return whether the rows of `x` are like those of the example. Others must go through the module itself."""
        return _layout(x) == self._layout

    def __call__(self, weights: Tensor, x: Inputs) -> "ForwardPass":
        table = _table(x)
        assert table is not None
        return ForwardPass(self, weights.to(table.dtype), table if table.ndim == 2 else table.flatten(1))

    def split(self, weights: Tensor) -> _Pieces:
        return dict(zip(self.network.slices, weights.split_with_sizes(self._sizes, -1)))


class ForwardPass(LayeredPass):
    """A perceptron's activations on n rows, from which the products of its Jacobian J follow.

    Attributes
    ----------
    output : Tensor [..., n, C]
    """

    def __init__(self, perceptron: Perceptron, weights: Tensor, x: Tensor) -> None:
        self._perceptron = perceptron
        self._matrices: dict[nn.Module, Tensor] = {}
        pieces = perceptron.split(weights)
        for layer in perceptron.frozen_layers:
            x = self._apply(layer, pieces, x)
        if weights.ndim == 2:
            x = x.expand(len(weights), -1, -1)
        self._tape: _Tape = []
        for layer in perceptron.layers:
            output = self._apply(layer, pieces, x)
            self._tape.append((layer, x, output))
            x = output
        self.output = x

    def _apply(self, layer: _Linear | _Nonlinear, pieces: _Pieces, x: Tensor) -> Tensor:
        if isinstance(layer, _Nonlinear):
            return layer.activation.forward(layer.module, x)
        matrix = self._matrices[layer.module] = layer.matrix.at(pieces)
        return _product(x, matrix.mT, layer.bias and layer.bias.at(pieces))

    def vjp(self, cotangent: Tensor) -> Tensor:
        return self._gradient(cotangent, self._tape)

    def vjp_below_last_layer(self, cotangent: Tensor) -> Tensor:
        return self._gradient(cotangent, self._tape[:-1])

    def _gradient(self, cotangent: Tensor, tape: _Tape) -> Tensor:
        pieces = {}
        for layer, x, gradient in self._backward(cotangent, tape):
            if layer.matrix.free:
                pieces[layer.matrix.free] = layer.matrix.select(gradient.mT.matmul(x).flatten(-2))
            if layer.bias and layer.bias.free:
                pieces[layer.bias.free] = layer.bias.select(gradient.sum(-2))
        return torch.cat([pieces[own] for own in self._perceptron.network.slices if own in pieces], -1)

    def _backward(self, gradient: Tensor, tape: _Tape) -> Iterator[tuple[_Linear, Tensor, Tensor]]:
        """Yield each linear layer from the last, with its input and the gradient at its output."""
        for layer, x, output in reversed(tape):
            if isinstance(layer, _Nonlinear):
                gradient = layer.activation.backward(layer.module, gradient, x, output)
                continue
            yield layer, x, gradient
            if layer is not self._tape[0][0]:
                gradient = _product(gradient, self._matrices[layer.module])

    def jvp(self, vector: Tensor) -> Tensor:
        pieces = self._perceptron.split(vector)
        tangent = None
        for layer, x, output in self._tape:
            if isinstance(layer, _Nonlinear):
                assert tangent is not None
                tangent = layer.activation.backward(layer.module, tangent, x, output)
                continue
            if tangent is None:
                tangent = torch.zeros_like(output)
            else:
                tangent = _product(tangent, self._matrices[layer.module].mT)
            if layer.matrix.free:
                tangent += _product(x, layer.matrix.tangent(pieces[layer.matrix.free]).mT)
            if layer.bias and layer.bias.free:
                tangent += layer.bias.tangent(pieces[layer.bias.free])[..., None, :]
        assert tangent is not None
        return tangent

    def last_layer(self) -> tuple[nn.Module, Tensor]:
        layer, x, _ = self._tape[-1]
        return layer.module, x

    def layer_gradients(self, directions: Tensor) -> dict[nn.Module, tuple[Tensor, Tensor]]:
        found = {}
        gradients = directions
        for layer, x, output in reversed(self._tape):
            if isinstance(layer, _Nonlinear):
                gradients = layer.activation.backward(layer.module, gradients, x[:, None], output[:, None])
                continue
            if layer.free:
                found[layer.module] = (x, gradients)
            if layer is not self._tape[0][0]:
                gradients = gradients @ self._matrices[layer.module]
        return found


def end_layers(network: Network) -> tuple[nn.Linear, nn.Linear] | None:
    """Return the first and the last layer of a perceptron that begins and ends with a linear one, or else None."""
    chain = _chain(network.module)
    if not chain or calls_hooks(network.module) or _layers(network, chain) is None:
        return None
    first, *others = [layer for layer in chain if type(layer) in (nn.Linear, *WRITTEN_OUT)]
    last = others[-1] if others else first
    return (first, last) if isinstance(first, nn.Linear) and isinstance(last, nn.Linear) else None


def _table(x: Inputs) -> Tensor | None:
    """Return the one input tensor of the network or of its head, or None if there are several."""
    if isinstance(x, dict):
        return x.get(FEATURES)
    return x if isinstance(x, Tensor) else None


def _layout(x: Inputs) -> tuple[Any, ...] | None:
    table = _table(x)
    return None if table is None else (table is x, table.dtype, table.shape[1:])


def _chain(module: nn.Module) -> list[nn.Module] | None:
    """Return the layers that a module applies in turn, or None if it has any that a perceptron cannot have."""
    if "forward" in vars(module):
        return None
    if type(module) is not nn.Sequential:
        # In eval mode dropout returns its input.
        is_known = type(module) in (nn.Linear, nn.Identity, nn.Dropout, *WRITTEN_OUT) or _is_flatten(module)
        return [module] if is_known else None
    chain = []
    for child in module:
        layers = _chain(child)
        if layers is None:
            return None
        chain += layers
    return chain


def _is_flatten(module: nn.Module) -> bool:
    return type(module) is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1)


def _layers(network: Network, chain: list[nn.Module]) -> list[_Linear | _Nonlinear] | None:
    """Describe each module of the chain. Return None unless it uses every free parameter exactly once."""
    free = {owner: parameter for parameter in network.slices for owner in parameter.owners}

    def parameter_of(module: nn.Module, name: str) -> _Parameter:
        found = free.get((module, name))
        return _Parameter(found.value if found else getattr(module, name), found)

    layers: list[_Linear | _Nonlinear] = []
    used = []
    for module in chain:
        if isinstance(module, nn.Linear):
            bias = None if module.bias is None else parameter_of(module, "bias")
            layer = _Linear(module, parameter_of(module, "weight"), bias)
            if type(layer.matrix.value) is not nn.Parameter or layer.matrix.value.layout != torch.strided:
                return None
            layers.append(layer)
            used += layer.free
        elif activation := (WRITTEN_OUT | ENDS).get(type(module)):
            layers.append(_Nonlinear(module, activation))
    return layers if len(used) == len(set(used)) == len(network.slices) else None
