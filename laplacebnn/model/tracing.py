"""A look at what the network does on a few rows, before any long work."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from laplacebnn.core.checks import differ
from laplacebnn.data.inputs import Inputs, count_rows, map_inputs, take_rows, tensors_of
from laplacebnn.model.network import Network, ParameterSlice

EXAMPLE_ROWS = 3
_KINKS = ("Relu", "LeakyRelu", "Prelu", "Rrelu", "Threshold", "Hard", "Abs", "Clamp", "Softshrink")
_MAXIMA = ("Max", "Min", "AdaptiveMaxPool", "Amax", "Amin")
_RESHAPES = ("View", "UnsafeView", "Squeeze", "Unsqueeze", "Reshape", "Permute", "Transpose", "Clone")


def example_rows(x: Inputs) -> Inputs:
    rows = [row % count_rows(x) for row in range(EXAMPLE_ROWS)]
    return map_inputs(Tensor.detach, take_rows(x, rows))


@dataclass(frozen=True)
class InputCast:
    """How to hand inputs like some example to the network: whether to cast integers and add a column axis."""

    dtype: torch.dtype
    device: torch.device
    cast: tuple[bool, ...]
    add_axis: bool

    def __call__(self, x: Inputs) -> Inputs:
        casts = iter(self.cast)

        def read(tensor: Tensor) -> Tensor:
            if next(casts, False) or tensor.is_floating_point():
                tensor = tensor.to(self.device, self.dtype)
                return tensor[:, None] if self.add_axis and tensor.ndim == 1 else tensor
            return tensor.to(self.device, torch.int64 if tensor.dtype == torch.int16 else None)

        return map_inputs(read, x)


def find_input_cast(network: Network, weights: Tensor, x: Inputs) -> tuple[InputCast, Tensor]:
    """The first reading of `x` that the network accepts, and its output on the probe rows.

    Integers may be token ids or measurements, and only the network knows which.
    """
    tensors = tensors_of(x)
    whole = [not tensor.is_floating_point() for tensor in tensors]
    alone = [tuple(flag and index == chosen for index, flag in enumerate(whole)) for chosen in range(len(whole))]
    casts = dict.fromkeys([(False,) * len(whole), tuple(whole), *alone])
    axes = (True, False) if any(tensor.ndim == 1 for tensor in tensors) else (False,)
    readers = [InputCast(network.dtype, network.device, cast, add_axis) for add_axis in axes for cast in casts]
    # With one input, a flat vector is a column. Beside other inputs, it is first taken as it is.
    failure: Exception | None = None
    for reader in readers if len(tensors) == 1 else sorted(readers, key=lambda reader: reader.add_axis):
        try:
            with torch.no_grad():
                probe = reader(example_rows(x))
                output = network(weights, probe)
                if tensors_of(probe)[0].ndim == 1:
                    network(weights, take_rows(probe, slice(2)))  # three rows could pass for three columns
                return reader, output
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            failure = error if failure is None or reader.add_axis else failure
    raise ValueError(_explain_failure(network, x, failure)) from failure


def _explain_failure(network: Network, x: Inputs, failure: Exception | None) -> str:
    first = next(part for part in network.module.modules() if list(part.parameters(recurse=False)))
    if isinstance(x, Tensor) and isinstance(first, nn.Linear) and x.ndim <= 2:
        columns = 1 if x.ndim == 1 else x.shape[1]
        if columns != first.in_features:
            return (
                f"x has shape {tuple(x.shape)}, so {columns} input column(s), but the network's first layer "
                f"takes {first.in_features} inputs. Pass x of shape (rows, {first.in_features}), or change the "
                f"network. It raised: {failure}"
            )
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors_of(x))
    return f"The network failed on inputs of shape {shapes}. Check their shape and type. It raised: {failure}"


@dataclass(frozen=True)
class NetworkInfo:
    """Facts read from one forward pass and its autograd graph.

    Attributes
    ----------
    nonsmooth : bool
        Whether a free weight acts through ReLU, a maximum or the like.
    custom_backward : bool
        Whether one acts through a user's `autograd.Function`.
    squashed : bool
        Whether the output comes straight from a softmax or a sigmoid.
    layers : tuple of str
        The modules with free weights that affect the output, in the order in which they last ran.
    row_numel : int
        Roughly the activations that a backward pass holds for each row.
    """

    nonsmooth: bool
    custom_backward: bool
    squashed: bool
    layers: tuple[str, ...]
    row_numel: int


def _trace(network: Network, pieces: list[Tensor], probe: Inputs) -> tuple[Tensor, list[nn.Module], int]:
    """The output, the modules in the order in which they finished, and the activations held for each row."""
    ran: list[nn.Module] = []
    kept, passing = [0], [0]

    def record(part: nn.Module, arguments: Any, output: Any) -> None:
        ran.append(part)
        for tensor in output if isinstance(output, tuple) else (output,):
            if isinstance(tensor, Tensor):
                (kept if tensor.requires_grad else passing).append(tensor.numel())
                if tensor.requires_grad and tensor.dtype in (torch.float16, torch.bfloat16):
                    raise ValueError(
                        f"The network's own code runs a {type(part).__name__} in half precision, which is too coarse "
                        "for a curvature. Remove its autocast, or restrict the model to the layers that follow."
                    )

    with network.use_weights(pieces), ExitStack() as hooks:
        for part in network.module.modules():
            if not isinstance(part, torch.jit.ScriptModule):
                hooks.enter_context(part.register_forward_hook(record))
        output = network.run(probe)
    return output, ran, max(output.numel(), sum(kept) + 2 * max(passing)) // EXAMPLE_ROWS + 1


def _leaves(network: Network, weights: Tensor) -> list[Tensor]:
    return [piece.detach().requires_grad_() for piece in network.split(weights)]


def activation_numel(network: Network, weights: Tensor, probe: Inputs) -> int:
    return _trace(network, _leaves(network, weights), probe)[2]


def trace_network(network: Network, weights: Tensor, probe: Inputs) -> NetworkInfo:
    pieces = _leaves(network, weights)
    output, ran, row_numel = _trace(network, pieces, probe)
    if not output.isfinite().all():
        raise ValueError("The network's output is NaN or infinite at its starting weights. Check x and the network.")
    nodes = list(_graph(output.grad_fn))
    leaves = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    reached = [id(piece) in leaves for piece in pieces]
    _check_gradients_reach(network, pieces, reached, probe, output.detach())
    _check_rows_independent(network, weights, probe, output.detach())

    # A module that never runs itself, such as attention's output projection, runs with its parent.
    turn = {id(part): position for position, part in enumerate(ran)}
    parts = dict(network.module.named_modules())

    def last_turn(name: str) -> int:
        return turn.get(id(parts[name]), last_turn(name.rpartition(".")[0]) if name else 0)

    layers = dict.fromkeys(slot.layer for slot, used in zip(network.slices, reached) if used)
    last = next((node.name() for node in nodes if not node.name().startswith(_RESHAPES)), "")
    return NetworkInfo(
        nonsmooth=any(node.name().startswith(_KINKS + _MAXIMA) for node in nodes),
        custom_backward=has_custom_backward(output),
        squashed=last.startswith(("Softmax", "Sigmoid")),
        layers=tuple(sorted(layers, key=last_turn)),
        row_numel=row_numel,
    )


def has_custom_backward(output: Tensor) -> bool:
    return any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in _graph(output.grad_fn))


def _graph(root: Any) -> Iterator[Any]:
    seen, waiting = set(), [root]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            waiting.extend(parent for parent, _ in node.next_functions)


@torch.no_grad()
def _check_rows_independent(network: Network, weights: Tensor, probe: Inputs, output: Tensor) -> None:
    if differ(output[1:], network(weights, take_rows(probe, slice(1, None)))):
        raise ValueError(
            "A row's output changes from call to call, or with the rest of its batch, even in eval mode. "
            "Remove the randomness or the batch statistics, and put rows first (batch_first=True)."
        )


def _check_gradients_reach(
    network: Network, pieces: list[Tensor], reached: list[bool], probe: Inputs, output: Tensor
) -> None:
    """Weights that are off the graph must be unused, or their uncertainty would be left out unseen."""
    if all(reached):
        return
    with network.use_weights(pieces):
        again = network.run(probe)
        if again.requires_grad:
            again.square().sum().backward()  # a reentrant checkpoint joins its weights only now
    missed = [piece.grad is None for piece in pieces]
    reached[:] = [not flag for flag in missed]
    with torch.no_grad(), network.use_weights([1.5 * p + 0.1 if flag else p for p, flag in zip(pieces, missed)]):
        matter = differ(output, network.run(probe))
    if (matter and not differ(output, again.detach())) or all(missed):
        names = [slot.name for slot, flag in zip(network.slices, missed) if flag]
        raise ValueError(
            f"No gradient reaches {', '.join(names[:4])}{', ...' * (len(names) > 4)}: they are unused, detached "
            "or under no_grad. Freeze them with requires_grad_(False), or let gradients through."
        )


def order_of_use(network: Network, probe: Inputs) -> list[ParameterSlice]:
    """The slots, by when the output's graph last reads them. Those that it never reads come first."""
    pieces = [slot.select(slot.value).detach().requires_grad_() for slot in network.slices]
    with network.use_weights(pieces):
        output = network.run(probe)
    # Each slot is reshaped before the forward pass, so its use is the first node that is more than a view.
    turn: dict[int, int] = {}
    for node in _graph(output.grad_fn):
        for parent, _ in node.next_functions:
            while parent is not None and parent.name().startswith((*_RESHAPES, "TBackward", "IndexCopy")):
                parent = parent.next_functions[-1][0]
            if hasattr(parent, "variable"):
                turn[id(parent.variable)] = max(turn.get(id(parent.variable), -1), node._sequence_nr())
    used = {slot: turn.get(id(piece), -1) for slot, piece in zip(network.slices, pieces)}
    return sorted(network.slices, key=used.__getitem__)
