"""The layers whose Jacobian follows from their input and the gradient at their output."""

from abc import ABC, abstractmethod
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from laplacebnn.core.torch_compat import convolution_padding
from laplacebnn.curvature.jacobians.blocks import Block, DenseBlock, HeadBlock, ImageHeadBlock, LayerBlock
from laplacebnn.likelihoods.general.hessian_sqrt import DiagonalSqrt, HessianSqrt
from laplacebnn.networks.network import Network
from laplacebnn.networks.slices import ParameterSlice

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.LayerNorm, nn.GroupNorm)


def weight_indices(parameters: list[ParameterSlice]) -> Tensor:
    """Return the indices of these parameters' free entries in the flat vector, as one row [1, p]."""
    device = parameters[0].value.device
    ranges = [torch.arange(parameter.span.start, parameter.span.stop, device=device) for parameter in parameters]
    return torch.cat(ranges)[None]


class Layer(ABC):
    """A module with a free weight, a free bias or both, which it shares with no other module.

    Attributes
    ----------
    weight, bias : ParameterSlice or None
        None if the module lacks that parameter, or if it is frozen or shared.
    slices : list of ParameterSlice
        `weight` and `bias`, without any that is None.
    indices : list of Tensor
        The `indices` of each of the layer's blocks. A grouped convolution can have a block for each group.
    has_kronecker_factors : bool
        Whether the layer's blocks have Kronecker factors.
    """

    def __init__(self, name: str, module: Any, weight: ParameterSlice | None, bias: ParameterSlice | None) -> None:
        self.name = name
        self.module = module
        self.weight = weight
        self.bias = bias
        self.slices = [parameter for parameter in (weight, bias) if parameter is not None]
        self.indices = [weight_indices(self.slices)]
        self.has_kronecker_factors = False

    @property
    def has_own_forward(self) -> bool:
        """Whether the user has replaced torch's `forward`, so that the layer may change its input or its output."""
        return not getattr(self.module.forward, "__module__", "").startswith("torch.nn.modules.")

    @abstractmethod
    def blocks(self, inputs: list[Tensor], gradients: list[Tensor], rows: int) -> list[Block]:
        """Return the layer's blocks for a batch of `rows` rows.

        For each call of the module in the forward pass, `inputs` has its input [batch, ...] and `gradients` has
        the gradients [batch, K, ...] at its output.
        """

    def blocks_from_dense(self, jacobian: Tensor) -> list[Block]:
        """Return dense blocks in the layout of `blocks`, from the Jacobian [n, K, p] by the layer's `slices`."""
        sorted_indices, columns = weight_indices(self.slices)[0].sort()
        blocks: list[Block] = []
        for indices in self.indices:
            block_columns = columns[torch.searchsorted(sorted_indices, indices.contiguous())]
            blocks.append(DenseBlock(indices, jacobian[:, :, block_columns]))
        return blocks


def _split_positions(gradient: Tensor, rows: int, width: int) -> Tensor:
    """Rearrange [batch, K, ..., width] as [n, K, T, width]. A module may have folded positions into its batch axis."""
    return gradient.unflatten(0, (rows, -1)).transpose(1, 2).reshape(rows, gradient.shape[1], -1, width)


def _join_calls(tensors: list[Tensor]) -> Tensor:
    """Join the tensors from several calls of a module along their axis of positions. One tensor is not copied."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, 2)


class Linear(Layer):
    """An `nn.Linear`. The bias is treated as a last column of the weight matrix, whose input is always 1."""

    def __init__(self, name: str, module: Any, weight: ParameterSlice | None, bias: ParameterSlice | None) -> None:
        super().__init__(name, module, weight, bias)
        self.has_kronecker_factors = all(parameter.index is None for parameter in self.slices)
        self.groups = getattr(module, "groups", 1)
        if self.has_kronecker_factors:
            matrices = [weight_indices([parameter]).view(len(parameter.value), -1) for parameter in self.slices]
            self.indices = list(torch.cat(matrices, 1).chunk(self.groups))

    def blocks(self, inputs: list[Tensor], gradients: list[Tensor], rows: int) -> list[Block]:
        a_by_group = _join_calls([self._inputs(x, rows) for x in inputs])
        g_by_group = _join_calls([self._gradients(gradient, rows) for gradient in gradients]).chunk(self.groups, -1)
        if self.has_kronecker_factors:
            convolution = isinstance(self.module, _CONVOLUTIONS)
            groups = zip(self.indices, a_by_group, g_by_group)
            return [LayerBlock(indices, a, g, convolution) for indices, a, g in groups]
        whole_layer = [LayerBlock(self.indices[0], a, g) for a, g in zip(a_by_group, g_by_group)]
        return [DenseBlock(self.indices[0], self._free_entries(whole_layer)[:, :, None])]

    def head_block(self, x: Tensor, hessian_sqrt: HessianSqrt) -> HeadBlock:
        """Return the block for input `x`, if the layer's output is the network's. Each position becomes a row."""
        a = self._inputs(x, len(x))[0]
        return HeadBlock(self.indices[0], a.flatten(0, 1)[:, None], hessian_sqrt)

    def channels_last(self, output: Tensor) -> Tensor:
        """Return a view of the module's output that has its O channels on the last axis."""
        return output

    def _inputs(self, x: Tensor, rows: int) -> Tensor:
        """Return the `a` of each group's `LayerBlock`, [groups, n, T, I]."""
        x = x.reshape(1, rows, -1, x.shape[-1])
        if self.bias is None:
            return x
        if self.weight is None:
            x = x[..., :0]
        return functional.pad(x, (0, 1), value=1.0)

    def _gradients(self, gradient: Tensor, rows: int) -> Tensor:
        """Return the `g` of all groups side by side, [n, K, T, O]."""
        return _split_positions(gradient, rows, gradient.shape[-1])

    def _free_entries(self, whole_layer: list[LayerBlock]) -> Tensor:
        """Pick the Jacobian [n, K, p] by the free entries out of the blocks of the whole layer."""
        output_indices = []
        input_indices = []
        for parameter in self.slices:
            entries = parameter.entries
            width = parameter.value[0].numel()
            output_indices.append(entries // width)
            # The bias has the last column, of ones.
            input_indices.append(entries % width if parameter is self.weight else torch.full_like(entries, -1))
        outputs = torch.cat(output_indices)
        inputs = torch.cat(input_indices)
        first = whole_layer[0]
        if len(whole_layer) == 1 and first.has_one_position:
            return first.g[:, :, 0, outputs] * first.a[:, :, inputs]
        return torch.cat([block.dense() for block in whole_layer], 2)[:, :, outputs, inputs]


class Convolution(Linear):
    """A convolution, as a linear layer that is applied to the patch of the input at each position."""

    def channels_last(self, output: Tensor) -> Tensor:
        return output.movedim(1, -1)

    def image_head_block(self, x: Tensor, hessian_sqrt: DiagonalSqrt) -> ImageHeadBlock:
        """Return the block for input `x`, if the layer's output is the network's, with the channels first."""
        a = self._inputs(x, len(x))[0]
        scales = hessian_sqrt.mix(a.new_ones(len(a), 1, hessian_sqrt.count))
        return ImageHeadBlock(self.indices[0], a, scales.reshape(len(a), len(self.indices[0]), a.shape[1]))

    def _patches(self, x: Tensor) -> Tensor:
        """Return a view of the padded input as [batch, channels, *positions, *kernel]."""
        module = self.module
        padding = convolution_padding(module)
        if any(padding):
            mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
            x = functional.pad(x, padding, mode)
        for axis, (size, stride, dilation) in enumerate(zip(module.kernel_size, module.stride, module.dilation)):
            x = x.unfold(2 + axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
        return x

    def _inputs(self, x: Tensor, rows: int) -> Tensor:
        n_axes = len(self.module.kernel_size)
        position_axes = range(2, 2 + n_axes)
        kernel_axes = range(2 + n_axes, 2 + 2 * n_axes)
        # [groups, channels, *kernel, batch, *positions]: with this layout in memory, the sum of a a' is one product.
        patches = self._patches(x).permute(1, *kernel_axes, 0, *position_axes).unflatten(0, (self.groups, -1))
        patch_shape = patches.shape[1 : 2 + n_axes]
        batch_shape = patches.shape[2 + n_axes :]
        weight_width = 0 if self.weight is None else patch_shape.numel()
        width = weight_width if self.bias is None else weight_width + 1
        a = patches.new_empty(self.groups, width, *batch_shape)
        if self.weight is not None:
            a[:, :weight_width].unflatten(1, patch_shape).copy_(patches)
        a[:, weight_width:] = 1
        return a.view(self.groups, width, rows, -1).permute(0, 2, 3, 1)

    def _gradients(self, gradient: Tensor, rows: int) -> Tensor:
        return _split_positions(gradient.flatten(3).mT, rows, gradient.shape[2])


class Norm(Layer):
    """A normalisation layer, whose weight and bias scale and shift each channel of the normalised input."""

    def blocks(self, inputs: list[Tensor], gradients: list[Tensor], rows: int) -> list[Block]:
        pieces = []
        for parameter in self.slices:
            terms = (self._jacobian_of_call(parameter, x, gradient, rows) for x, gradient in zip(inputs, gradients))
            jacobian = reduce(torch.add, terms)
            pieces.append(jacobian if parameter.index is None else jacobian[..., parameter.index])
        return [DenseBlock(self.indices[0], torch.cat(pieces, -1)[:, :, None])]

    def _jacobian_of_call(self, parameter: ParameterSlice, x: Tensor, gradient: Tensor, rows: int) -> Tensor:
        """Return one call's term [n, K, channels] of the Jacobian by the whole weight or the whole bias."""
        terms = gradient * self._normalised(x)[:, None] if parameter is self.weight else gradient
        if not isinstance(self.module, nn.LayerNorm):
            terms = terms.reshape(*terms.shape[:3], -1).sum(-1)  # the positions come after the channels
        return _split_positions(terms, rows, parameter.value.numel()).sum(2)

    def _normalised(self, x: Tensor) -> Tensor:
        module = self.module
        if isinstance(module, nn.LayerNorm):
            return functional.layer_norm(x, module.normalized_shape, eps=module.eps)
        if isinstance(module, nn.GroupNorm):
            return functional.group_norm(x, module.num_groups, eps=module.eps)
        return functional.batch_norm(x, module.running_mean, module.running_var, eps=module.eps)


def find_layers(network: Network) -> list[Layer]:
    """Return the layers whose type has a fast path. `JacobianProvider.verified` checks each against autograd."""
    unshared = {parameter.owners[0]: parameter for parameter in network.slices if len(parameter.owners) == 1}
    layers: list[Layer] = []
    for name, module in network.module.named_modules():
        weight = unshared.get((module, "weight"))
        bias = unshared.get((module, "bias"))
        if weight is None and bias is None:
            continue
        if isinstance(module, nn.Linear):
            layers.append(Linear(name, module, weight, bias))
        elif isinstance(module, _CONVOLUTIONS):
            layers.append(Convolution(name, module, weight, bias))
        elif isinstance(module, _NORMS):
            layers.append(Norm(name, module, weight, bias))
    return layers
