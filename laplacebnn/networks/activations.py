"""The activations of a plain perceptron, each with its derivative written out."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from laplacebnn.networks.units import Standardise, Unstandardise

aten = torch.ops.aten


class Activation(NamedTuple):
    """An elementwise function h(z). Both members take the module first, for its options.

    Attributes
    ----------
    forward : callable
        Maps the module and z to h.
    backward : callable
        Maps the module, a tensor g, z and h to g dh/dz. g may have more axes than z.
    """

    forward: Callable[[Any, Tensor], Tensor]
    backward: Callable[[Any, Tensor, Tensor, Tensor], Tensor]


def _tanh(z: Tensor) -> Tensor:
    """Return tanh z. On a CPU that is 2 sigmoid(2z) - 1, which can take half the time."""
    if not z.is_cpu:
        return z.tanh()
    sigmoid = z.add(z).sigmoid_()
    return z.new_full((), -1.0).add(sigmoid, alpha=2)


WRITTEN_OUT: dict[type, Activation] = {
    nn.Tanh: Activation(
        lambda module, z: _tanh(z),
        lambda module, g, z, h: aten.tanh_backward.default(g, h),
    ),
    nn.Sigmoid: Activation(
        lambda module, z: z.sigmoid(),
        lambda module, g, z, h: aten.sigmoid_backward.default(g, h),
    ),
    nn.ReLU: Activation(
        lambda module, z: z.relu(),
        lambda module, g, z, h: aten.threshold_backward.default(g, z, 0),
    ),
    nn.LeakyReLU: Activation(
        lambda module, z: functional.leaky_relu(z, module.negative_slope),
        lambda module, g, z, h: aten.leaky_relu_backward.default(g, z, module.negative_slope, False),
    ),
    nn.ELU: Activation(
        lambda module, z: functional.elu(z, module.alpha),
        lambda module, g, z, h: aten.elu_backward.default(g, module.alpha, 1, 1, False, z),
    ),
    nn.Softplus: Activation(
        lambda module, z: functional.softplus(z, module.beta, module.threshold),
        lambda module, g, z, h: aten.softplus_backward.default(g, z, module.beta, module.threshold),
    ),
    nn.SiLU: Activation(
        lambda module, z: functional.silu(z),
        lambda module, g, z, h: aten.silu_backward.default(g, z),
    ),
    nn.GELU: Activation(
        lambda module, z: functional.gelu(z, approximate=module.approximate),
        # On a CPU this kernel does not broadcast.
        lambda module, g, z, h: aten.gelu_backward.default(g, z.expand_as(g), approximate=module.approximate),
    ),
}


#: The fixed layers at the two ends of a standardised network.
ENDS: dict[type, Activation] = {
    Standardise: Activation(Standardise.forward, lambda module, g, z, h: g / module.scale),
    Unstandardise: Activation(Unstandardise.forward, lambda module, g, z, h: g * module.scale),
}
