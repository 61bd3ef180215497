"""Choosing how each weight's derivatives are found, and checking that choice against plain autograd."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from laplacebnn.core.checks import agree
from laplacebnn.curvature.jacobians.autograd import along, autograd_vjp, by_rows, by_vmap
from laplacebnn.curvature.jacobians.blocks import Block, DenseBlock, HeadBlock, Jacobian, LayerBlock
from laplacebnn.curvature.jacobians.layers import Layer, Linear, find_layers, weight_indices
from laplacebnn.data.inputs import Inputs, count_rows, map_inputs, take_rows, tensors_of
from laplacebnn.likelihoods.hessian_sqrt import HessianSqrt
from laplacebnn.model.network import Network, ParameterSlice


class JacobianNumel(NamedTuple):
    """The numbers that a row's Jacobian holds: once, for each direction, and more for each to square it.

    `positions` counts the tokens or pixels of a row that are taken as rows of their own.
    """

    inputs: int
    direction: int
    squaring: int
    positions: int


class _Call(NamedTuple):
    input: Tensor
    output: Tensor
    passed_on: Tensor


def _noise(like: Tensor, *shape: int) -> Tensor:
    """Fixed random numbers, so that a check never moves the user's generator."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(like)


def _one_direction(output: Tensor) -> HessianSqrt:
    return HessianSqrt(_noise(output, len(output), 1, output[0].numel()))


class _SeparableDirection(HessianSqrt):
    def __init__(self, output: Tensor) -> None:
        super().__init__(_one_direction(output).dense())

    def by_position(self, positions: int) -> HessianSqrt:
        return HessianSqrt(self.dense().reshape(len(self.dense()) * positions, 1, -1))


class JacobianProvider:
    """The Jacobians of one network. Every batch gives the same blocks, in the same order.

    Parameters
    ----------
    fast : collection of str
        The names of the layers that take a fast path. The other weights share one last, dense block.
    """

    def __init__(self, network: Network, fast: Collection[str], layers: list[Layer] | None = None) -> None:
        self.network = network
        self.layers = [layer for layer in layers or find_layers(network) if layer.name in fast]
        covered = {slot for layer in self.layers for slot in layer.slices}
        self.rest = [slot for slot in network.slices if slot not in covered]
        # The user's own code may route or reorder rows in ways that a probe misses.
        self._custom = any(
            not type(part).__module__.startswith("torch.nn.") or part._forward_hooks or part._forward_pre_hooks
            for part in network.module.modules()
        )
        self._vmap_works = True
        self._costs: dict[Any, JacobianNumel] = {}

    @classmethod
    def verified(cls, network: Network, weights: Tensor, probe: Inputs) -> "JacobianProvider":
        """Give a fast path to each layer for which it agrees with autograd on the probe."""
        layers = find_layers(network)
        trial = cls(network, [layer.name for layer in layers], layers)
        # A weight that is zero, as half of an adapter is at first, would hide a disagreement behind it.
        pieces = [p if p.any() else _noise(p, len(p)) / len(p) ** 0.5 for p in network.split(weights)]
        found = trial._fast(torch.cat(pieces), probe, _one_direction, graph=False, check=True)[2]
        plan = cls(network, [layer.name for layer in found], layers)
        if len(found) != 1:  # a lone layer may be a head over positions, whose cost depends on the directions
            cost = plan._cost_of([block for blocks in found.values() for block in blocks], count_rows(probe))
            plan._costs = {(_signature(probe), separable): cost for separable in (False, True)}
        return plan

    @property
    def indices(self) -> list[Tensor]:
        """Those of each block."""
        rest = [weight_indices(self.rest)] if self.rest else []
        return [indices for layer in self.layers for indices in layer.indices] + rest

    @property
    def order(self) -> Tensor:
        return torch.cat([indices.flatten() for indices in self.indices])

    def without(self, name: str) -> "JacobianProvider":
        return JacobianProvider(self.network, {layer.name for layer in self.layers} - {name}, self.layers)

    def numel(self, weights: Tensor, probe: Inputs, separable: bool = True) -> JacobianNumel:
        """`separable` says that no direction will span two positions of the output."""
        key = _signature(probe), separable
        if key not in self._costs:
            directions = _SeparableDirection if separable else _one_direction
            found = self._fast(weights, probe, directions, graph=False, check=False)[2]
            self._costs[key] = self._cost_of([b for blocks in found.values() for b in blocks], count_rows(probe))
        return self._costs[key]

    def _cost_of(self, blocks: list[Block], rows: int) -> JacobianNumel:
        if len(blocks) == 1 and isinstance(blocks[0], HeadBlock) and not self.rest:
            return JacobianNumel(blocks[0].a.numel() // rows, 0, 0, len(blocks[0].a) // rows)
        inputs, direction, squaring = 0, 2 * sum(slot.value.numel() for slot in self.rest), 0
        for block in blocks:
            outputs, width = block.indices.shape
            if isinstance(block, LayerBlock):
                inputs += block.a.shape[1] * width
                direction += block.a.shape[1] * outputs
                squaring = max(squaring, 0 if block.single else outputs * width)
            else:
                direction += outputs * width
        for layer in self.layers:
            direction += 0 if layer.factored else len(layer.slices[0].value)
        return JacobianNumel(inputs, direction, squaring, 1)

    def __call__(
        self, weights: Tensor, x: Inputs, directions: Callable[[Tensor], HessianSqrt], graph: bool = False
    ) -> tuple[Tensor, Jacobian]:
        """The output, and the Jacobian of the directions that are chosen for it.

        With `graph`, both can be differentiated by the inputs. Where only a head over tokens or pixels is free,
        each position is a row of the Jacobian.
        """
        output, root, found = self._fast(weights, x, directions, graph, check=None)
        blocks = []
        for layer in self.layers:
            blocks += found.get(layer) or layer.blocks_from(self._general(weights, layer.slices, x, root, graph))
        if self.rest:
            values = self._general(weights, self.rest, x, root, graph)
            blocks.append(DenseBlock(weight_indices(self.rest), values[:, :, None]))
        if isinstance(blocks[0], HeadBlock):
            return output, Jacobian(blocks, len(blocks[0].a), blocks[0].root.count, weights.dtype)
        return output, Jacobian(blocks, len(output), root.count, weights.dtype)

    def _fast(
        self,
        weights: Tensor,
        x: Inputs,
        directions: Callable[[Tensor], HessianSqrt],
        graph: bool,
        check: bool | None,
    ) -> tuple[Tensor, HessianSqrt, dict[Layer, list[Block]]]:
        """The blocks of each layer whose fast path holds on this batch."""
        if count_rows(x) == 1:
            return self._single_row(weights, x, directions, graph, check)
        calls: dict[Layer, list[_Call]] = {layer: [] for layer in self.layers}
        with torch.enable_grad(), self.network.use_weights(weights, plain_kernels=graph), ExitStack() as hooks:
            for layer, record in calls.items():
                hook = layer.module.register_forward_hook(_recorder(record, graph), prepend=True, with_kwargs=True)
                hooks.enter_context(hook)
            output = self.network.run(x)
            calls = {layer: list(record) for layer, record in calls.items() if record}
            root = directions(output.detach())
            alone = len(self.layers) == 1 and not self.rest
            found = (alone and _head_by_position(calls, output, root)) or _blocks(calls, output, root, graph)
        if check is None:
            check = self._custom and not all(isinstance(blocks[0], HeadBlock) for blocks in found.values())
        if check and found:
            found = self._confirmed(found, weights, x, root, len(output))
        return output if graph else output.detach(), root, found

    def _single_row(
        self,
        weights: Tensor,
        x: Inputs,
        directions: Callable[[Tensor], HessianSqrt],
        graph: bool,
        check: bool | None,
    ) -> tuple[Tensor, HessianSqrt, dict[Layer, list[Block]]]:
        """The network runs a single row twice over, so its layers see two."""
        roots = []

        def twice(output: Tensor) -> HessianSqrt:
            roots.append(directions(output[:1]))
            return roots[0].take([0, 0])

        output, _, found = self._fast(weights, take_rows(x, [0, 0]), twice, graph, check)
        return (
            output[:1],
            roots[0],
            {layer: [_first_row(b) for b in blocks] for layer, blocks in found.items()},
        )

    def _confirmed(
        self, found: dict[Layer, list[Block]], weights: Tensor, x: Inputs, root: HessianSqrt, rows: int
    ) -> dict[Layer, list[Block]]:
        slots = [slot for layer in found for slot in layer.slices]
        mix = _noise(weights, rows, 1, root.count)
        expected = autograd_vjp(self.network, weights, slots, map_inputs(Tensor.detach, x), root.mix(mix))[0]
        pulled = torch.zeros_like(weights)
        with torch.no_grad():
            for blocks in found.values():
                for block in blocks:
                    pulled[block.indices] = block.vjp(mix.transpose(0, 1))[0]
        overall, pieces = expected.norm(), expected.split([slot.size for slot in slots])
        right = {slot: agree(pulled[slot.span], piece, overall) for slot, piece in zip(slots, pieces)}
        return {layer: blocks for layer, blocks in found.items() if all(right[slot] for slot in layer.slices)}

    @torch.enable_grad()
    def _general(
        self, weights: Tensor, slots: list[ParameterSlice], x: Inputs, root: HessianSqrt, graph: bool
    ) -> Tensor:
        directions = root.dense()
        if self._vmap_works and not graph:
            mix = _noise(weights, len(directions), 1, root.count)
            expected = autograd_vjp(self.network, weights, slots, x, root.mix(mix))[0]
            try:
                values = by_vmap(self.network, weights, slots, x, directions)
            except Exception:  # what vmap cannot run fails in many ways, and plain autograd will say if it is real
                self._vmap_works = False
            else:
                sizes, overall = [slot.size for slot in slots], expected.norm()
                pairs = zip((mix @ values).sum((0, 1)).split(sizes), expected.split(sizes))
                if all(agree(found, piece, overall) for found, piece in pairs):
                    return values
        return by_rows(self.network, weights, slots, x, directions, graph)


def _signature(probe: Inputs) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in tensors_of(probe))


def _recorder(record: list[_Call], graph: bool) -> Callable[..., Tensor]:
    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        x = (*args, *kwargs.values())[0]
        if not isinstance(output, Tensor) or not isinstance(x, Tensor):
            return output
        output = output if output.requires_grad else output.detach().requires_grad_()
        passed_on = output.clone()  # what follows may work in place
        record.append(_Call(x if graph else x.detach(), output, passed_on))
        return passed_on

    return hook


def _head_by_position(calls: dict[Layer, list[_Call]], output: Tensor, root: HessianSqrt) -> dict[Layer, list[Block]]:
    for layer, (call, *again) in calls.items():
        if output.ndim > 2 and not again and isinstance(layer, Linear) and layer.factored and layer.groups == 1:
            given = layer.channels_last(call.passed_on)
            same = [(t.data_ptr(), t.shape, t.stride()) for t in (given, output)]
            if same[0] == same[1] and output._version == 0 and len(call.input) == len(output):
                split = root.by_position(output.shape[1:-1].numel())
                blocks = layer.head(call.input, split) if split else []
                if blocks and _fits(blocks[0]) and len(blocks[0].a) == output.shape[:-1].numel():
                    return {layer: list(blocks)}
    return {}


def _blocks(
    calls: dict[Layer, list[_Call]], output: Tensor, root: HessianSqrt, graph: bool
) -> dict[Layer, list[Block]]:
    rows, found = len(output), dict[Layer, list[Block]]()
    for layer, (call, *again) in calls.items():
        is_output = call.passed_on is output and output._version == 0 and not again
        if is_output and type(layer) is Linear and layer.factored and output.ndim == call.input.ndim == 2:
            found[layer] = list(layer.head(call.input, root))
    inner = {
        layer: record
        for layer, record in calls.items()
        if layer not in found and all(call.output.ndim > 1 and len(call.output) % rows == 0 for call in record)
    }
    targets = [call.output for record in inner.values() for call in record]
    if not targets:
        return found
    try:
        passes = [
            torch.autograd.grad(along(output, direction), targets, None, True, graph, materialize_grads=True)
            for direction in root.dense().unbind(1)
        ]
    except RuntimeError:  # a reentrant checkpoint, which only the general path can differentiate
        return found
    gradients = (g[0][:, None] if len(g) == 1 else torch.stack(g, 1) for g in zip(*passes))
    for layer, record in inner.items():
        its_gradients = [next(gradients) for _ in record]
        try:
            found[layer] = layer.blocks([call.input for call in record], its_gradients, rows)
        except (RuntimeError, ValueError):  # a subclass whose shapes are not those of the layer it extends
            continue
    return {layer: blocks for layer, blocks in found.items() if all(_fits(block) for block in blocks)}


def _fits(block: Block) -> bool:
    if isinstance(block, HeadBlock):
        return block.a.shape[2] == block.indices.shape[1]
    if isinstance(block, LayerBlock):
        return block.indices.shape == (block.g.shape[3], block.a.shape[2]) and block.g.shape[2] == block.a.shape[1]
    return True


def _first_row(block: Block) -> Block:
    if isinstance(block, HeadBlock):
        positions = len(block.a) // 2
        return HeadBlock(block.indices, block.a[:positions], block.root.take(list(range(positions))))
    if isinstance(block, LayerBlock):
        return LayerBlock(block.indices, block.a[:1], block.g[:1], block.convolution)
    return DenseBlock(block.indices, block.dense()[:1])
