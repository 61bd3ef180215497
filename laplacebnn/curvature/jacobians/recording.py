"""The fast path: hooks record each layer's input and output, and one backward pass per direction serves all rows.

A plain perceptron needs no hooks, since its written-out passes give the same tensors.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from laplacebnn.core.autograd import inner_product
from laplacebnn.core.torch_compat import in_place_count, inside_transform
from laplacebnn.curvature.jacobians.blocks import Block, HeadBlock, ImageHeadBlock, LayerBlock
from laplacebnn.curvature.jacobians.layers import Convolution, Layer, Linear
from laplacebnn.data.inputs import Inputs
from laplacebnn.likelihoods.general.hessian_sqrt import DiagonalSqrt, HessianSqrt
from laplacebnn.networks.network import Directions, Network
from laplacebnn.networks.passes import LayeredPass

BlocksByLayer: TypeAlias = dict[Layer, list[Block]]
#: What a layer's formulas raise if a subclass has other shapes or dtypes than the torch layer that it extends.
SHAPE_ERRORS = (RuntimeError, ValueError, IndexError)


class FastResult(NamedTuple):
    """The network's output, the directions chosen for it, and the blocks of the layers whose fast path applied."""

    output: Tensor
    hessian_sqrt: HessianSqrt
    blocks: BlocksByLayer


class _Call(NamedTuple):
    """One call of a layer. The rest of the network gets `output_copy`, which it is free to change in place."""

    input: Tensor
    output: Tensor
    output_copy: Tensor


_CallsByLayer: TypeAlias = dict[Layer, list[_Call]]


def record_blocks(
    network: Network, layers: list[Layer], weights: Tensor, x: Inputs, directions: Directions, create_graph: bool
) -> FastResult:
    """Run the network on two or more rows, and build the blocks of as many of `layers` as possible.

    A layer is left out if it did not run, or if its tensors do not have the expected shapes. The blocks are not
    checked against autograd. With `create_graph`, the output and the blocks can be differentiated by `x`.
    """
    recorded: _CallsByLayer = {layer: [] for layer in layers}
    with torch.enable_grad(), network.use_weights(weights, plain_kernels=create_graph), ExitStack() as hooks:
        for layer, layer_calls in recorded.items():
            hook = _recording_hook(layer_calls, create_graph)
            hooks.enter_context(layer.module.register_forward_hook(hook, prepend=True, with_kwargs=True))
        output = network.run(x)
        # Copy the lists, because a checkpointed block runs its layers and their hooks again in the backward pass.
        calls = {layer: list(layer_calls) for layer, layer_calls in recorded.items() if layer_calls}
        hessian_sqrt = directions(output.detach())
        blocks: BlocksByLayer = {}
        if len(layers) == 1 and len(layers[0].slices) == len(network.slices):  # no other weights are free
            with suppress(*SHAPE_ERRORS):
                blocks = _head_over_positions(calls, output, hessian_sqrt)
        if not blocks:
            blocks = _blocks_over_rows(calls, output, hessian_sqrt, create_graph)
    return FastResult(output if create_graph else output.detach(), hessian_sqrt, blocks)


@torch.no_grad()
def written_out_blocks(forward: LayeredPass, layers: list[Layer], directions: Directions) -> FastResult:
    """Return what `record_blocks` would, from a written-out pass. Nothing can be differentiated."""
    with torch.enable_grad():  # a likelihood may find its directions by autograd
        hessian_sqrt = directions(forward.output)
    blocks: BlocksByLayer = {}
    head, head_input = forward.last_layer()
    for layer in layers:
        if layer.module is head and isinstance(layer, Linear) and layer.has_kronecker_factors:
            blocks[layer] = [layer.head_block(head_input, hessian_sqrt)]
    if len(blocks) < len(layers):  # a head alone needs no directions, which may be very many
        found = forward.layer_gradients(hessian_sqrt.dense())
        for layer in layers:
            if layer not in blocks:
                inputs, gradients = found[layer.module]
                blocks[layer] = layer.blocks([inputs], [gradients], len(inputs))
    return FastResult(forward.output, hessian_sqrt, blocks)


def _recording_hook(calls: list[_Call], create_graph: bool) -> Callable[..., Tensor]:
    """Return a forward hook that appends each call to `calls`, and puts the layer's output into the graph."""

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        x = (*args, *kwargs.values(), None)[0]
        if not isinstance(output, Tensor) or not isinstance(x, Tensor) or inside_transform():
            return output
        if not output.requires_grad:
            output = output.detach().requires_grad_()
        output_copy = output.clone()
        calls.append(_Call(x if create_graph else x.detach(), output, output_copy))
        return output_copy

    return hook


def _head_over_positions(calls: _CallsByLayer, output: Tensor, hessian_sqrt: HessianSqrt) -> BlocksByLayer:
    """Return the block of the only free layer if it is a head over tokens or pixels, or else nothing.

    The layer's output must be the network's, and no direction may span two positions. If that output is
    [n, ..., C], each position becomes a row.
    """
    if not calls or output.ndim <= 2:
        return {}
    [(layer, layer_calls)] = calls.items()
    if len(layer_calls) > 1 or not isinstance(layer, Linear) or not layer.has_kronecker_factors or layer.groups != 1:
        return {}
    call = layer_calls[0]
    if in_place_count(output) != 0 or len(call.input) != len(output):
        return {}
    if not _is_same_view(layer.channels_last(call.output_copy), output):
        return _image_head(layer, call, output, hessian_sqrt)
    by_position = hessian_sqrt.by_position(output.shape[1:-1].numel())
    if by_position is None:
        return {}
    block = layer.head_block(call.input, by_position)
    if not _has_consistent_shapes(block) or len(block.a) != output.shape[:-1].numel():
        return {}
    return {layer: [block]}


def _image_head(layer: Layer, call: _Call, output: Tensor, hessian_sqrt: HessianSqrt) -> BlocksByLayer:
    """Return the block of a convolution whose image is the network's output, if each entry is one direction."""
    if not isinstance(layer, Convolution) or not isinstance(hessian_sqrt, DiagonalSqrt):
        return {}
    image = call.output_copy
    if image.shape[2:].numel() == 1 or not _is_same_view(image.squeeze(), output.squeeze()):
        return {}
    block = layer.image_head_block(call.input, hessian_sqrt)
    return {layer: [block]} if _has_consistent_shapes(block) else {}


def _is_same_view(first: Tensor, second: Tensor) -> bool:
    return first.data_ptr() == second.data_ptr() and first.shape == second.shape and first.stride() == second.stride()


def _blocks_over_rows(
    calls: _CallsByLayer, output: Tensor, hessian_sqrt: HessianSqrt, create_graph: bool
) -> BlocksByLayer:
    """Return the blocks of each layer that allows it, with one row for each row of the batch."""
    rows = len(output)
    blocks: BlocksByLayer = {}
    inner_calls: _CallsByLayer = {}
    for layer, layer_calls in calls.items():
        if type(layer) is Linear and layer.has_kronecker_factors and _gives_the_output(layer_calls, output):
            head = layer.head_block(layer_calls[0].input, hessian_sqrt)
            if _has_consistent_shapes(head):
                blocks[layer] = [head]
        elif all(call.output.ndim > 1 and len(call.output) % rows == 0 for call in layer_calls):
            inner_calls[layer] = layer_calls
    if not inner_calls:
        return blocks
    layer_outputs = [call.output for layer_calls in inner_calls.values() for call in layer_calls]
    try:
        gradients = _output_gradients(output, layer_outputs, hessian_sqrt, create_graph)
    except RuntimeError:  # a reentrant checkpoint, which only the general path can differentiate
        return blocks
    for layer, layer_calls in inner_calls.items():
        layer_gradients = [next(gradients) for _ in layer_calls]
        with suppress(*SHAPE_ERRORS):
            blocks[layer] = layer.blocks([call.input for call in layer_calls], layer_gradients, rows)
    return {layer: found for layer, found in blocks.items() if all(map(_has_consistent_shapes, found))}


def _gives_the_output(calls: list[_Call], output: Tensor) -> bool:
    """Return whether a layer ran once, on a matrix, and its unchanged result is the network's output [n, C]."""
    call = calls[0]
    is_output = len(calls) == 1 and call.output_copy is output and in_place_count(output) == 0
    return is_output and output.ndim == call.input.ndim == 2 and len(call.input) == len(output)


def _output_gradients(
    output: Tensor, layer_outputs: list[Tensor], hessian_sqrt: HessianSqrt, create_graph: bool
) -> Iterator[Tensor]:
    """Run one backward pass per direction, and return the gradients [batch, K, ...] by each of `layer_outputs`."""
    passes = (
        torch.autograd.grad(
            inner_product(output, direction),
            layer_outputs,
            retain_graph=True,
            create_graph=create_graph,
            materialize_grads=True,
        )
        for direction in hessian_sqrt.dense().unbind(1)
    )
    if hessian_sqrt.count == 1:
        return (gradient[:, None] for gradient in next(passes))  # a view, where stack would copy
    if create_graph:
        return iter([torch.stack(gradients, 1) for gradients in zip(*passes)])
    # Each pass is copied while it is still in the cache, and the next one reuses its memory.
    stacks = [tensor.new_empty(len(tensor), hessian_sqrt.count, *tensor.shape[1:]) for tensor in layer_outputs]
    for index, gradients in enumerate(passes):
        for stack, gradient in zip(stacks, gradients):
            stack[:, index] = gradient
    return iter(stacks)


def _has_consistent_shapes(block: Block) -> bool:
    """Return whether a block's recorded inputs and gradients have the sizes of its matrix of weights."""
    if isinstance(block, HeadBlock | ImageHeadBlock):
        return block.a.shape[2] == block.indices.shape[1]
    if isinstance(block, LayerBlock):
        return block.indices.shape == (block.g.shape[3], block.a.shape[2]) and block.g.shape[2] == block.a.shape[1]
    return True
