"""Choosing the fast or the general path for each weight's Jacobian, and checking the result against plain autograd."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from laplacebnn.core.checks import agree, fixed_noise
from laplacebnn.core.torch_compat import has_hooks
from laplacebnn.curvature.jacobians.autograd import autograd_vjp, jacobian_by_rows, jacobian_by_vmap
from laplacebnn.curvature.jacobians.blocks import Block, DenseBlock, HeadBlock, ImageHeadBlock, Jacobian, LayerBlock
from laplacebnn.curvature.jacobians.layers import Layer, find_layers, weight_indices
from laplacebnn.curvature.jacobians.recording import (
    SHAPE_ERRORS,
    BlocksByLayer,
    FastResult,
    record_blocks,
    written_out_blocks,
)
from laplacebnn.data.inputs import Inputs, count_rows, map_inputs, take_rows, tensors_of
from laplacebnn.likelihoods.general.hessian_sqrt import DiagonalSqrt, HessianSqrt, IdentitySqrt
from laplacebnn.networks.network import Directions, Network, without_zero_parameters
from laplacebnn.networks.perceptron import Perceptron
from laplacebnn.networks.slices import ParameterSlice

#: When to compare the fast path with autograd.
_Check: TypeAlias = Literal["always", "never", "if needed"]


class JacobianNumel(NamedTuple):
    """How many numbers one row's Jacobian takes in memory.

    Attributes
    ----------
    inputs : int
        The numbers that do not depend on the directions, which are the layers' inputs.
    per_direction : int
        The numbers for each direction.
    diagonal_workspace : int
        The extra numbers for each direction while the diagonal of J'J is computed.
    positions : int
        How many rows of the Jacobian one row of data gives. It is 1 unless each token or pixel is a row.
    """

    inputs: int
    per_direction: int
    diagonal_workspace: int
    positions: int


class JacobianProvider:
    """Computes the Jacobians of one network. Every batch gives blocks with the same indices, in the same order.

    Parameters
    ----------
    network : Network
    fast : collection of str
        The names of the layers that take the fast path. `verified` finds them.
    layers : list of Layer, optional
        The layers to choose from, if `find_layers` has been called already.

    Attributes
    ----------
    layers : list of Layer
        The layers that take the fast path.
    other_parameters : list of ParameterSlice
        The other free parameters. They take the general path, and share one last, dense block.
    """

    def __init__(self, network: Network, fast: Collection[str], layers: list[Layer] | None = None) -> None:
        self.network = network
        self.layers = [layer for layer in layers or find_layers(network) if layer.name in fast]
        covered = {parameter for layer in self.layers for parameter in layer.slices}
        self.other_parameters = [parameter for parameter in network.slices if parameter not in covered]
        self._has_user_code = network.has_user_classes or has_hooks(network.module)
        self._vmap_works = True
        self._perceptron: Perceptron | None = None
        self._numel_cache: dict[Any, JacobianNumel] = {}

    @classmethod
    def verified(cls, network: Network, weights: Tensor, example_x: Inputs) -> "JacobianProvider":
        """Return a provider that takes the fast path for each layer that agrees with autograd on the example."""
        layers = find_layers(network)
        if not layers or network.rows_interact:  # a fast path reads each row's gradient from its own activations
            return cls(network, ())
        candidate = cls(network, [layer.name for layer in layers], layers)
        trial_weights = without_zero_parameters(network, weights)
        blocks = candidate._fast(trial_weights, example_x, _random_direction, create_graph=False, check="always").blocks
        provider = cls(network, [layer.name for layer in blocks], layers)
        # Save `numel` a pass. But a lone layer may be a head over positions, whose size depends on the directions.
        if len(blocks) != 1:
            numel = provider._count_numel(blocks, count_rows(example_x))
            provider._numel_cache = {(_shapes(example_x), separable): numel for separable in (False, True)}
        return provider

    @property
    def indices(self) -> list[Tensor]:
        """The `indices` of each block."""
        indices = [block_indices for layer in self.layers for block_indices in layer.indices]
        if self.other_parameters:
            indices.append(weight_indices(self.other_parameters))
        return indices

    @property
    def order(self) -> Tensor:
        """The indices of all the weights in the flat vector, in the order of the blocks, [P]."""
        return torch.cat([indices.flatten() for indices in self.indices])

    @property
    def kronecker_sides(self) -> list[int]:
        """O and I of each block that has Kronecker factors."""
        factored = [layer for layer in self.layers if layer.has_kronecker_factors]
        return [side for layer in factored for indices in layer.indices for side in indices.shape]

    def without(self, name: str) -> "JacobianProvider":
        """Return a provider in which the layer of this name takes the general path."""
        return JacobianProvider(self.network, {layer.name for layer in self.layers} - {name}, self.layers)

    def numel(self, weights: Tensor, example_x: Inputs, separable: bool = True) -> JacobianNumel:
        """Return the size of one row's Jacobian, for rows of the shapes that `example_x` has.

        `separable` says that no direction will span two positions of the output.
        """
        key = (_shapes(example_x), separable)
        if key not in self._numel_cache:
            directions = _SeparableRandomDirection if separable else _random_direction
            blocks = self._fast(weights, example_x, directions, False, check="never").blocks if self.layers else {}
            self._numel_cache[key] = self._count_numel(blocks, count_rows(example_x))
        return self._numel_cache[key]

    def __call__(
        self, weights: Tensor, x: Inputs, directions: Directions, create_graph: bool = False, rows: Tensor | None = None
    ) -> tuple[Tensor, Jacobian]:
        """Return the network's output on a batch, and its Jacobian along the chosen directions.

        Where only a head over tokens or pixels is free, each position is a row of the Jacobian.

        Parameters
        ----------
        weights : Tensor [P]
        x : Inputs
        directions : callable
            Maps the output to the `HessianSqrt` that holds the directions. `IdentitySqrt` gives the ordinary Jacobian.
        create_graph : bool
            Whether both results can be differentiated by `x`.
        rows : Tensor, optional
            Where the rows affect each other, the indices of the rows whose Jacobian is wanted.
        """
        if self.network.has_few_weights or self.network.rows_interact:
            output, values = self.network.jacobian(weights, x, directions, create_graph, rows)
            block = DenseBlock(self.indices[0], values[:, :, None])
            return output, Jacobian([block], len(values), values.shape[1], values.dtype)

        output, hessian_sqrt, fast_blocks = self._fast(weights, x, directions, create_graph, check="if needed")
        blocks = []
        for layer in self.layers:
            if layer in fast_blocks:
                blocks += fast_blocks[layer]
            else:  # its fast path failed on this batch
                blocks += layer.blocks_from_dense(self._general(weights, layer.slices, x, hessian_sqrt, create_graph))
        if self.other_parameters:
            values = self._general(weights, self.other_parameters, x, hessian_sqrt, create_graph)
            blocks.append(DenseBlock(weight_indices(self.other_parameters), values[:, :, None]))
        if isinstance(blocks[0], HeadBlock):
            return output, Jacobian(blocks, len(blocks[0].a), blocks[0].hessian_sqrt.count, weights.dtype)
        return output, Jacobian(blocks, len(output), hessian_sqrt.count, weights.dtype)

    def dense(self, weights: Tensor, x: Inputs) -> tuple[Tensor, Tensor]:
        """Return the output on a batch, and its Jacobian [n, C, P] in float64, with the weights in their own order."""
        if self.network.has_few_weights:
            return self.network.jacobian(weights, x, IdentitySqrt)
        output, jacobian = self(weights.to(self.network.dtype), x, IdentitySqrt)
        return output, jacobian.matrix()[..., jacobian.order.argsort()]

    def _fast(
        self, weights: Tensor, x: Inputs, directions: Directions, create_graph: bool, check: _Check
    ) -> FastResult:
        """Take the fast path on a batch. If it is checked, drop the blocks of layers that disagree with autograd."""
        perceptron = None if create_graph else self._perceptron_for(weights, x)
        if perceptron is not None:
            # A block with no bias keeps its input as it is, and must not share the caller's memory.
            own = x if all(layer.bias for layer in self.layers) else map_inputs(Tensor.clone, x)
            result = written_out_blocks(perceptron(weights, own), self.layers, directions)
        elif count_rows(x) == 1:
            return self._fast_on_one_row(weights, x, directions, create_graph, check)
        else:
            result = record_blocks(self.network, self.layers, weights, x, directions, create_graph)
        if result.blocks and self._should_check(check, result.blocks):
            return result._replace(blocks=self._correct_blocks(result, weights, x))
        return result

    def _perceptron_for(self, weights: Tensor, x: Inputs) -> Perceptron | None:
        """Return the network's written-out passes, if it has any for rows like `x`. `verified` checks their blocks."""
        perceptron = self._perceptron
        if perceptron is None or not perceptron.accepts(x):
            perceptron = self._perceptron = Perceptron.unchecked(self.network, weights, x)
        return perceptron

    def _fast_on_one_row(
        self, weights: Tensor, x: Inputs, directions: Directions, create_graph: bool, check: _Check
    ) -> FastResult:
        """Take the fast path on two copies of the row and keep the first, since `Network.run` doubles a single row."""
        chosen = []

        def doubled_directions(output: Tensor) -> HessianSqrt:
            chosen.append(directions(output[:1]))
            return chosen[0].take([0, 0])

        doubled = self._fast(weights, take_rows(x, [0, 0]), doubled_directions, create_graph, check)
        blocks = {layer: [_first_of_two_rows(block) for block in found] for layer, found in doubled.blocks.items()}
        return FastResult(doubled.output[:1], chosen[0], blocks)

    def _should_check(self, check: _Check, blocks: BlocksByLayer) -> bool:
        if check != "if needed":
            return check == "always"
        # The user's own code may route, reorder or clip values in ways that the example batch did not show.
        if any(layer.has_own_forward for layer in blocks):
            return True
        # Code outside the layers cannot affect a head, since nothing comes after it.
        return self._has_user_code and not all(isinstance(found[0], HeadBlock) for found in blocks.values())

    def _correct_blocks(self, result: FastResult, weights: Tensor, x: Inputs) -> BlocksByLayer:
        """Return the blocks of the layers for which one random product J'u agrees with autograd."""
        parameters = [parameter for layer in result.blocks for parameter in layer.slices]
        u = fixed_noise(weights, len(result.output), 1, result.hessian_sqrt.count)
        detached_x = map_inputs(Tensor.detach, x)
        expected = autograd_vjp(self.network, weights, parameters, detached_x, result.hessian_sqrt.mix(u))[0]
        found = torch.full_like(weights, torch.nan)
        for blocks in result.blocks.values():
            for block in blocks:
                rows = len(block.a) if isinstance(block, HeadBlock) else len(u)
                with torch.no_grad(), suppress(*SHAPE_ERRORS):
                    found[block.indices] = block.vjp(u.view(1, rows, -1))[0]
        correct = _agreeing(parameters, found[weight_indices(parameters)[0]], expected)
        return {layer: blocks for layer, blocks in result.blocks.items() if correct.issuperset(layer.slices)}

    @torch.enable_grad()
    def _general(
        self,
        weights: Tensor,
        parameters: list[ParameterSlice],
        x: Inputs,
        hessian_sqrt: HessianSqrt,
        create_graph: bool,
    ) -> Tensor:
        """Return the Jacobian [n, K, p] by any parameters: by vmap if that agrees with autograd, else row by row."""
        directions = hessian_sqrt.dense()
        if self._vmap_works and not create_graph:
            u = fixed_noise(weights, len(directions), 1, hessian_sqrt.count)
            expected = autograd_vjp(self.network, weights, parameters, x, hessian_sqrt.mix(u))[0]
            try:
                jacobian = jacobian_by_vmap(self.network, weights, parameters, x, directions)
            except Exception:  # vmap can fail in many ways, and the loop will raise any error that is the network's
                self._vmap_works = False
            else:
                if _agreeing(parameters, (u @ jacobian).sum((0, 1)), expected).issuperset(parameters):
                    return jacobian
        return jacobian_by_rows(self.network, weights, parameters, x, directions, create_graph)

    def _count_numel(self, blocks_by_layer: BlocksByLayer, rows: int) -> JacobianNumel:
        """Return the size of one row's Jacobian, given the fast path's blocks for a batch of `rows` rows."""
        blocks = [block for found in blocks_by_layer.values() for block in found]
        if len(blocks) == 1 and isinstance(blocks[0], HeadBlock) and not self.other_parameters:
            a = blocks[0].a
            return JacobianNumel(a.numel() // rows, per_direction=0, diagonal_workspace=0, positions=len(a) // rows)
        inputs = 0
        diagonal_workspace = 0
        # The general path holds each whole parameter's gradient, and a copy when it joins them.
        per_direction = 2 * sum(parameter.value.numel() for parameter in self.other_parameters)
        for block in blocks:
            n_outputs, n_inputs = block.indices.shape
            if isinstance(block, LayerBlock):
                positions = block.a.shape[1]
                inputs += positions * n_inputs
                if not isinstance(block, ImageHeadBlock):
                    per_direction += positions * n_outputs
                if not block.has_one_position:
                    diagonal_workspace = max(diagonal_workspace, n_outputs * n_inputs)
            else:
                per_direction += n_outputs * n_inputs
        for layer in self.layers:
            if not layer.has_kronecker_factors:  # its dense block is made from the gradient at its output
                per_direction += len(layer.slices[0].value)
        return JacobianNumel(inputs, per_direction, diagonal_workspace, positions=1)


def _shapes(x: Inputs) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in tensors_of(x))


def _random_direction(output: Tensor) -> HessianSqrt:
    """Return one direction for each row, the same on every call."""
    return HessianSqrt(fixed_noise(output, len(output), 1, output[0].numel()))


class _SeparableRandomDirection(DiagonalSqrt):
    """Stands in for a diagonal B where only sizes are wanted. It has one direction, to cost one backward pass."""

    def __init__(self, output: Tensor) -> None:
        super().__init__(fixed_noise(output, *output.shape))
        self.count = 1

    def dense(self) -> Tensor:
        return self._entries[:, None]

    def by_position(self, positions: int) -> HessianSqrt:
        return HessianSqrt(self.dense().reshape(len(self.dense()) * positions, 1, -1))


def _agreeing(parameters: list[ParameterSlice], found: Tensor, expected: Tensor) -> set[ParameterSlice]:
    """Return the parameters on which two gradients [p] by all of them agree."""
    sizes = [parameter.size for parameter in parameters]
    overall = expected.norm()
    pieces = zip(parameters, found.split(sizes), expected.split(sizes))
    return {parameter for parameter, own, reference in pieces if agree(own, reference, overall)}


def _first_of_two_rows(block: Block) -> Block:
    """Return the part of a block that belongs to the first row of a batch of two."""
    if isinstance(block, HeadBlock):
        positions = len(block.a) // 2
        return HeadBlock(block.indices, block.a[:positions], block.hessian_sqrt.take(list(range(positions))))
    return block.map(lambda tensor: tensor[:1])
