"""Layers whose Jacobian follows from their input and the gradient at their output."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from laplacebnn.curvature.jacobians.blocks import Block, DenseBlock, HeadBlock, LayerBlock
from laplacebnn.likelihoods.hessian_sqrt import HessianSqrt
from laplacebnn.model.network import Network, ParameterSlice

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.LayerNorm, nn.GroupNorm)


def weight_indices(slots: list[ParameterSlice]) -> Tensor:
    return torch.cat([torch.arange(s.span.start, s.span.stop, device=s.value.device) for s in slots])[None]


class Layer(ABC):
    """A module with a free weight, a free bias or both, which no other module holds.

    Attributes
    ----------
    indices : list of Tensor
        Those of each block that it gives.
    factored : bool
        Whether its blocks have Kronecker factors.
    """

    def __init__(self, name: str, module: Any, weight: ParameterSlice | None, bias: ParameterSlice | None) -> None:
        self.name, self.module, self.weight, self.bias = name, module, weight, bias
        self.slices = [slot for slot in (weight, bias) if slot is not None]
        self.indices, self.factored = [weight_indices(self.slices)], False

    @abstractmethod
    def blocks(self, inputs: list[Tensor], gradients: list[Tensor], rows: int) -> list[Block]:
        """From each call's input, and the gradients [batch, K, ...] at its output."""

    def blocks_from(self, values: Tensor) -> list[Block]:
        """The same blocks, given the derivatives [n, K, p] by the free entries of `slots`."""
        flat = weight_indices(self.slices)[0]
        sorted_columns, position = flat.sort()
        places = [position[torch.searchsorted(sorted_columns, c.contiguous())] for c in self.indices]
        return [DenseBlock(indices, values[:, :, place]) for indices, place in zip(self.indices, places)]


def _by_row(gradient: Tensor, rows: int, width: int) -> Tensor:
    """[batch, K, ..., width] as [n, K, T, width]. A module may have folded positions into its batch axis."""
    return gradient.unflatten(0, (rows, -1)).transpose(1, 2).reshape(rows, gradient.shape[1], -1, width)


def _joined(calls: list[Tensor], axis: int) -> Tensor:
    return calls[0] if len(calls) == 1 else torch.cat(calls, axis)


class Linear(Layer):
    def __init__(self, name: str, module: Any, weight: ParameterSlice | None, bias: ParameterSlice | None) -> None:
        super().__init__(name, module, weight, bias)
        self.factored = all(slot.index is None for slot in self.slices)
        self.groups = getattr(module, "groups", 1)
        if self.factored:
            pieces = [weight_indices([slot]).view(len(slot.value), -1) for slot in self.slices]
            self.indices = list(torch.cat(pieces, 1).chunk(self.groups))

    def _inputs(self, x: Tensor, rows: int) -> Tensor:
        """[groups, n, T, I], with the bias's ones last."""
        x = x.reshape(1, rows, -1, x.shape[-1])
        if self.bias is None:
            return x
        return functional.pad(x if self.weight else x[..., :0], (0, 1), value=1.0)

    def _gradients(self, gradient: Tensor, rows: int) -> Tensor:
        return _by_row(gradient, rows, gradient.shape[-1])

    def channels_last(self, output: Tensor) -> Tensor:
        return output.movedim(1, -1) if isinstance(self.module, _CONVOLUTIONS) else output

    def head(self, x: Tensor, root: HessianSqrt) -> list[HeadBlock]:
        return [HeadBlock(self.indices[0], self._inputs(x, len(x))[0].flatten(0, 1)[:, None], root)]

    def blocks(self, inputs: list[Tensor], gradients: list[Tensor], rows: int) -> list[Block]:
        a = _joined([self._inputs(x, rows) for x in inputs], 2)
        g = _joined([self._gradients(gradient, rows) for gradient in gradients], 2).chunk(self.groups, -1)
        convolution = isinstance(self.module, _CONVOLUTIONS)
        if self.factored:
            return [LayerBlock(*block, convolution) for block in zip(self.indices, a, g)]
        whole = [LayerBlock(self.indices[0], *factors) for factors in zip(a, g)]
        return [DenseBlock(self.indices[0], self._free_entries(whole)[:, :, None])]

    def _free_entries(self, whole: list[LayerBlock]) -> Tensor:
        outputs, inputs = [], []
        for slot in self.slices:
            index = slot.entries
            width = slot.value[0].numel()
            outputs.append(index // width)
            inputs.append(index % width if slot is self.weight else torch.full_like(index, -1))
        output, source = torch.cat(outputs), torch.cat(inputs)
        if len(whole) == 1 and whole[0].single:
            return whole[0].g[:, :, 0, output] * whole[0].a[:, :, source]
        return torch.cat([block.dense() for block in whole], 2)[:, :, output, source]


class Convolution(Linear):
    def _inputs(self, x: Tensor, rows: int) -> Tensor:
        module = self.module
        if any(module._reversed_padding_repeated_twice):
            mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
            x = functional.pad(x, module._reversed_padding_repeated_twice, mode)
        axes = len(module.kernel_size)
        for axis, (size, stride, gap) in enumerate(zip(module.kernel_size, module.stride, module.dilation)):
            x = x.unfold(2 + axis, gap * (size - 1) + 1, stride)[..., ::gap]
        # [groups, channels, *kernel, batch, *positions]: inputs first makes the sum of a a' one product.
        x = x.permute(1, *range(2 + axes, 2 + 2 * axes), 0, *range(2, 2 + axes)).unflatten(0, (self.groups, -1))
        width = x.shape[1 : 2 + axes].numel() if self.weight else 0
        patches = x.new_empty(self.groups, width + (self.bias is not None), *x.shape[2 + axes :])
        if self.weight:
            patches[:, :width].unflatten(1, x.shape[1 : 2 + axes]).copy_(x)
        patches[:, width:] = 1
        return patches.view(*patches.shape[:2], rows, -1).permute(0, 2, 3, 1)

    def _gradients(self, gradient: Tensor, rows: int) -> Tensor:
        return _by_row(gradient.flatten(3).mT, rows, gradient.shape[2])


class Norm(Layer):
    """An elementwise scale and shift of the normalised input."""

    def _normalised(self, x: Tensor) -> Tensor:
        module = self.module
        if isinstance(module, nn.LayerNorm):
            return functional.layer_norm(x, module.normalized_shape, eps=module.eps)
        if isinstance(module, nn.GroupNorm):
            return functional.group_norm(x, module.num_groups, eps=module.eps)
        return functional.batch_norm(x, module.running_mean, module.running_var, eps=module.eps)

    def blocks(self, inputs: list[Tensor], gradients: list[Tensor], rows: int) -> list[Block]:
        pieces = []
        for slot in self.slices:
            total = 0
            for x, g in zip(inputs, gradients):
                terms = g * self._normalised(x)[:, None] if slot is self.weight else g
                if not isinstance(self.module, nn.LayerNorm):
                    terms = terms.reshape(*terms.shape[:3], -1).sum(-1)
                total = _by_row(terms, rows, slot.value.numel()).sum(2) + total  # type: ignore[assignment]
            pieces.append(total if slot.index is None else total[..., slot.index])  # type: ignore[index]
        return [DenseBlock(self.indices[0], torch.cat(pieces, -1)[:, :, None])]  # type: ignore[arg-type]


def find_layers(network: Network) -> list[Layer]:
    """The layers that may have a fast path. Whether they do is for a check against autograd to say."""
    owned = {slot.owners[0]: slot for slot in network.slices if len(slot.owners) == 1}
    layers: list[Layer] = []
    for name, module in network.module.named_modules():
        weight, bias = owned.get((module, "weight")), owned.get((module, "bias"))
        for kinds, layer in ((nn.Linear, Linear), (_CONVOLUTIONS, Convolution), (_NORMS, Norm)):
            if isinstance(module, kinds) and (weight or bias):
                layers.append(layer(name, module, weight, bias))
    return layers
