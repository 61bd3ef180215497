"""Running the network on a few example rows, to learn about it and to refuse a faulty one before any long work."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from laplacebnn.core.checks import differ, perturbed
from laplacebnn.core.messages import abridged
from laplacebnn.core.torch_compat import (
    ends_in_softmax_or_sigmoid,
    has_custom_backward,
    has_nonsmooth_operation,
    has_sparse_gradient,
    leaves_in_graph,
)
from laplacebnn.data.graphs import GRAPH_REMEDY, Graph
from laplacebnn.data.inputs import Inputs, count_rows, map_inputs, take_rows, tensors_of
from laplacebnn.networks.inspection.derivatives import check_derivatives_keep_graph
from laplacebnn.networks.inspection.detaching import check_nothing_detached
from laplacebnn.networks.inspection.module_checks import quantised_hint
from laplacebnn.networks.network import Network

EXAMPLE_ROWS = 3


def example_rows(x: Inputs, whole: bool = False) -> Inputs:
    """Return the first `EXAMPLE_ROWS` rows of `x`, or the `whole` of it, detached. Too few rows are repeated."""
    if whole:
        return map_inputs(Tensor.detach, x)
    rows = [row % count_rows(x) for row in range(EXAMPLE_ROWS)]
    return map_inputs(Tensor.detach, take_rows(x, rows))


@dataclass(frozen=True)
class InputCast:
    """Converts the user's inputs to the dtype, device and shape that the network takes.

    Attributes
    ----------
    dtype, device
        The network's. Floating-point inputs always take both, and other inputs take the device.
    cast : tuple of bool
        For each input tensor, whether to convert its integers to `dtype` as well.
    add_axis : bool
        Whether a vector [n] of floats becomes a column [n, 1].
    """

    dtype: torch.dtype
    device: torch.device
    cast: tuple[bool, ...]
    add_axis: bool

    def __call__(self, x: Inputs) -> Inputs:
        casts = iter(self.cast)

        def convert(tensor: Tensor) -> Tensor:
            if next(casts, False) or tensor.is_floating_point():
                tensor = tensor.to(self.device, self.dtype)
                return tensor[:, None] if self.add_axis and tensor.ndim == 1 else tensor
            # An embedding refuses int16 indices.
            return tensor.to(self.device, torch.int64 if tensor.dtype == torch.int16 else None)

        return map_inputs(convert, x)


def find_input_cast(network: Network, weights: Tensor, x: Inputs) -> tuple[InputCast, Tensor]:
    """Return the first conversion of `x` that the network accepts, and the output on the example rows of `x`.

    Integers may be token ids or measurements, and only running the network can tell which.
    """
    failure: Exception | None = None
    for input_cast in _candidate_casts(network, x):
        try:
            with torch.no_grad():
                example_x = input_cast(example_rows(x, network.rows_interact))
                output = network(weights, example_x)
                if tensors_of(example_x)[0].ndim == 1 and not network.rows_interact:
                    # Try another length too, since a vector of three rows could pass for one row of three columns.
                    network(weights, take_rows(example_x, slice(2)))
                return input_cast, output
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            if failure is None or input_cast.add_axis:
                failure = error
    raise ValueError(_explain_failure(network, x, failure)) from failure


def _candidate_casts(network: Network, x: Inputs) -> list[InputCast]:
    """Return the conversions to try, most likely first: casting no integer tensor, then all, then each alone."""
    tensors = tensors_of(x)
    is_integer = tuple(not tensor.is_floating_point() for tensor in tensors)
    positions = range(len(tensors))
    casts = [(False,) * len(tensors), is_integer]
    for chosen in positions:
        casts.append(tuple(position == chosen and is_integer[position] for position in positions))

    if not any(tensor.ndim == 1 for tensor in tensors):
        add_axis_choices = [False]
    elif len(tensors) == 1:
        add_axis_choices = [True, False]  # a vector on its own is most likely one column
    else:
        add_axis_choices = [False, True]
    return [
        InputCast(network.dtype, network.device, cast, add_axis)
        for add_axis in add_axis_choices
        for cast in dict.fromkeys(casts)
    ]


def _explain_failure(network: Network, x: Inputs, failure: Exception | None) -> str:
    first_layer = next(module for module in network.module.modules() if list(module.parameters(recurse=False)))
    if isinstance(x, Tensor) and isinstance(first_layer, nn.Linear) and x.ndim <= 2:
        columns = 1 if x.ndim == 1 else x.shape[1]
        expected = first_layer.in_features
        if columns != expected:
            return (
                f"x has shape {tuple(x.shape)}, so {columns} input column(s), but the network's first layer "
                f"takes {expected} inputs. Pass x of shape (rows, {expected}), or change the "
                f"network. It raised: {failure}"
            )
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors_of(x))
    message = f"The network failed on inputs of shape {shapes}. Check their shape and type. It raised: {failure}"
    if isinstance(x, Graph):
        return message
    return f"{message}\nIt was given a few of the rows. If it needs them all together, they are a graph. {GRAPH_REMEDY}"


@dataclass(frozen=True)
class NetworkInfo:
    """Facts read from one forward pass and its autograd graph.

    Attributes
    ----------
    nonsmooth : bool
        Whether a free weight acts through ReLU, a maximum or another operation whose derivative jumps.
    custom_backward : bool
        Whether a free weight acts through a backward pass that may have no derivative, as a user's own may not.
    outputs_probabilities : bool
        Whether the output comes straight from a softmax or a sigmoid.
    row_numel : int
        Roughly how many activations a backward pass keeps in memory for each row.
    """

    nonsmooth: bool
    custom_backward: bool
    outputs_probabilities: bool
    row_numel: int


def trace_network(network: Network, weights: Tensor, example_x: Inputs) -> NetworkInfo:
    """Run the network on the example inputs, and return what that shows.

    Raise ValueError if the output is not finite, or if gradients miss a weight or a part of the output.
    """
    leaves = network.leaves(weights)
    output, row_numel = _trace(network, leaves, example_x)
    if not output.isfinite().all():
        raise ValueError("The network's output is NaN or infinite at its starting weights. Check x and the network.")
    if has_sparse_gradient(output):
        raise ValueError("The network's own code calls an embedding with sparse=True. Pass sparse=False there.")
    check_derivatives_keep_graph(network, leaves, example_x)
    if not all(leaves_in_graph(output, leaves)):
        _check_gradients(network, leaves, example_x, output.detach())
    check_nothing_detached(network, weights, example_x)
    return NetworkInfo(
        nonsmooth=has_nonsmooth_operation(output),
        custom_backward=has_custom_backward(output),
        outputs_probabilities=ends_in_softmax_or_sigmoid(output),
        row_numel=row_numel,
    )


def activation_numel(network: Network, weights: Tensor, example_x: Inputs) -> int:
    """Return roughly how many activations a backward pass keeps in memory for each row like those of `example_x`."""
    return _trace(network, network.leaves(weights), example_x)[1]


def _trace(network: Network, leaves: list[Tensor], example_x: Inputs) -> tuple[Tensor, int]:
    """Run the network with a hook on every module, and return its output and the activations of one row."""
    saved_sizes = []
    temporary_sizes = [0]

    def record(module: nn.Module, args: Any, output: Any) -> None:
        for tensor in output if isinstance(output, tuple) else (output,):
            if not isinstance(tensor, Tensor):
                continue
            if tensor.requires_grad:
                _check_precision(module, tensor)
                saved_sizes.append(tensor.numel())
            else:
                temporary_sizes.append(tensor.numel())

    with network.use_weights(leaves), ExitStack() as hooks:
        for module in network.module.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(record))
        output = network.run(example_x)
    if network.has_few_weights:  # no hook sees inside it, and it has a few operations for each parameter
        saved_sizes = [4 * len(network.slices) * output.numel()]
    # The graph keeps every activation that needs a gradient. Of the others, one input and one output exist at a time.
    numel = max(output.numel(), sum(saved_sizes) + 2 * max(temporary_sizes))
    return output, numel // len(output) + 1


def _check_precision(module: nn.Module, output: Tensor) -> None:
    if output.dtype in (torch.float16, torch.bfloat16):
        raise ValueError(
            f"The network's own code runs a {type(module).__name__} in half precision, which is too coarse "
            "for a curvature. Remove its autocast, or restrict the model to the layers that follow."
        )


def _check_gradients(network: Network, leaves: list[Tensor], example_x: Inputs, output: Tensor) -> None:
    """Refuse the network if no free parameter gets a gradient, or if one that gets none affects the output.

    That parameter's uncertainty would be silently missing from every prediction.
    """
    with network.use_weights(leaves):
        second_output = network.run(example_x)
        if second_output.requires_grad:
            # The weights inside a reentrant checkpoint join the graph only during the backward pass.
            second_output.square().sum().backward()
    has_gradient = [leaf.grad is not None for leaf in leaves]
    with torch.no_grad():
        pieces = [leaf if reached else perturbed(leaf) for leaf, reached in zip(leaves, has_gradient)]
        with network.use_weights(pieces):
            output_moves = differ(output, network.run(example_x))
    # A random network's output moves anyway, and `check_rows_independent` has the right message for that.
    is_repeatable = not differ(output, second_output.detach())
    if (output_moves and is_repeatable) or not any(has_gradient):
        names = abridged(parameter.name for parameter, reached in zip(network.slices, has_gradient) if not reached)
        raise ValueError(
            f"No gradient reaches {names}: they are unused, detached "
            "or under no_grad. Freeze them with requires_grad_(False), or let gradients through. "
            f"A derivative in the forward pass needs create_graph=True.{quantised_hint(network.module)}"
        )
