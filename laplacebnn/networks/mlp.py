"""The multilayer perceptron: building one, and describing one by plain values so that it can be saved."""

import numbers
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from laplacebnn.core.errors import check_choice, check_count
from laplacebnn.core.memory import check_memory
from laplacebnn.core.random import redirected, seeded
from laplacebnn.core.torch_compat import has_hooks

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "softplus": nn.Softplus,
    "sigmoid": nn.Sigmoid,
}


def mlp(
    inputs: int,
    hidden: Sequence[int] | int,
    outputs: int,
    *,
    activation: str = "tanh",
    dtype: torch.dtype = torch.float64,
    seed: int | None = None,
) -> nn.Sequential:
    """Build a fully connected network with a linear output layer.

    A hidden layer computes activation(W x + b). The weights start as `torch.nn.Linear` draws them.

    Parameters
    ----------
    inputs, outputs : int
        The numbers of inputs and outputs. For classes, the outputs are logits: one for `Bernoulli`, and one per
        class for `Categorical`.
    hidden : int or sequence of int
        The width of each hidden layer. ``()`` gives a linear model.
    activation : {"tanh", "relu", "gelu", "silu", "softplus", "sigmoid"}
        The function that follows each hidden layer.
    dtype : torch.dtype
        The dtype of the weights.
    seed : int, optional
        Fixes the starting weights, and leaves torch's global generator as it was.

    Returns
    -------
    torch.nn.Sequential
        It maps [n, inputs] to [n, outputs].

    Examples
    --------
    >>> network = lb.mlp(2, (8, 8), 1, seed=0)
    >>> network(torch.zeros(5, 2, dtype=torch.float64)).shape
    torch.Size([5, 1])
    """
    check_choice("activation", activation, ACTIVATIONS)
    hidden_widths: Any = [hidden] if isinstance(hidden, numbers.Integral) else hidden
    widths = [inputs, *hidden_widths, outputs]
    for width in widths:
        check_count("Each layer's width", width)
    size = sum((int(fan_in) + 1) * int(fan_out) for fan_in, fan_out in pairwise(widths))
    what = f"A network of {size:,} weights"
    check_memory(size * dtype.itemsize, torch.get_default_device(), what, "Make the hidden layers narrower.")
    layers: list[nn.Module] = []
    with seeded(seed, torch.get_default_device()), redirected():
        for fan_in, fan_out in pairwise(widths):
            layers += [nn.Linear(fan_in, fan_out, dtype=dtype), ACTIVATIONS[activation]()]
    return nn.Sequential(*layers[:-1])  # no activation after the output layer


def describe_layers(module: nn.Module) -> list[Any] | None:
    """Return the layers of a plain perceptron as plain values, or None if `build_layers` could not rebuild it.

    A linear layer is described as ``[inputs, outputs, has_bias]``, and an activation by its name.
    """
    if type(module) is not nn.Sequential or has_hooks(module):
        return None
    names = [name for name, _ in module.named_modules(remove_duplicate=False) if name]
    has_default_names = names == [str(position) for position in range(len(module))]
    has_ties_or_buffers = len(list(module.parameters())) != len(module.state_dict())
    if not has_default_names or has_ties_or_buffers:
        return None
    layers = [_describe_layer(layer) for layer in module]
    return None if None in layers else layers


def _describe_layer(layer: nn.Module) -> list[Any] | str | None:
    if type(layer) is nn.Linear:
        return [layer.in_features, layer.out_features, layer.bias is not None]
    for name, activation in ACTIVATIONS.items():
        # A repr lists the layer's options, so only an activation with the default options matches.
        if type(layer) is activation and repr(layer) == repr(activation()):
            return name
    return None


def build_layers(layers: list[Any], device: torch.device) -> nn.Module:
    """Build the perceptron that `describe_layers` described. Its weights are uninitialised, ready to be loaded."""
    modules = []
    for layer in layers:
        if isinstance(layer, str):
            modules.append(ACTIVATIONS[layer]())
        else:
            modules.append(nn.utils.skip_init(nn.Linear, *layer, device=device))
    return nn.Sequential(*modules)
