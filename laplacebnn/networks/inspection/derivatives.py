"""Networks whose forward pass takes derivatives, such as forces that are the gradient of a learned energy."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from laplacebnn.core.torch_compat import in_forward_mode, leaves_in_graph
from laplacebnn.data.inputs import Inputs
from laplacebnn.networks.network import Network

#: The functions that run a backward pass from their first argument. `torch.func.grad` and `jacrev` call them too.
_BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


class _UseRecorder(TorchFunctionMode):
    """A context that notes when each tensor was last an argument of an operation, and whether a backward pass ran.

    It does not see the operations inside a backward pass.
    """

    def __init__(self) -> None:
        super().__init__()
        self.last_use: dict[int, int] = {}
        self.saw_backward_pass = False
        self._clock = itertools.count()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.saw_backward_pass |= func in _BACKWARD_PASSES
        result = func(*args, **kwargs)
        if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            self.last_use |= dict.fromkeys(map(id, (*args, *kwargs.values())), next(self._clock))
        return result


def last_uses_before_derivatives(network: Network, example_x: Inputs) -> list[int] | None:
    """Return when each free parameter is last used outside a backward pass, or None if the network runs none.

    Later is larger, and never is -1. Call it inside `network.use_weights`.
    """
    if not network.has_user_classes:
        return None
    with _UseRecorder() as recorder:
        network.run(example_x)
    if not recorder.saw_backward_pass:
        return None
    return [recorder.last_use.get(id(getattr(*parameter.owners[0])), -1) for parameter in network.slices]


class _DerivativeScaler(TorchFunctionMode):
    """A context that multiplies each derivative of a function of `leaves` by a new leaf tensor, kept in `gains`.

    So it does with whatever is detached after a derivative. The gains take `values` in turn, and then 1.
    """

    def __init__(self, leaves: list[Tensor], values: list[float]) -> None:
        super().__init__()
        self.gains: list[Tensor] = []
        self._leaves = leaves
        self._values = iter(values)
        self._saw_derivative = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._saw_derivative |= func in _BACKWARD_PASSES or in_forward_mode()
        if func in _BACKWARD_PASSES or (func is Tensor.detach and self._saw_derivative):
            first, *rest = args
            args = (self._scaled(first) if isinstance(first, Tensor) else tuple(map(self._scaled, first)), *rest)
        return func(*args, **(kwargs or {}))

    @torch.enable_grad()
    def _scaled(self, tensor: Tensor) -> Tensor:
        if not any(leaves_in_graph(tensor, self._leaves)):
            return tensor
        self.gains.append(tensor.new_full((), next(self._values, 1.0), requires_grad=True))
        return self.gains[-1] * tensor


def check_derivatives_keep_graph(network: Network, leaves: list[Tensor], example_x: Inputs) -> None:
    """Refuse a network whose output depends on a derivative that is not in the output's graph.

    The Jacobian would miss that term, even if gradients reach every weight by other paths.
    """
    if not network.has_user_classes:
        return
    with network.use_weights(leaves):
        with _DerivativeScaler(leaves, []) as scaler:
            output = network.run(example_x)
        if not scaler.gains:
            return
        in_graph = leaves_in_graph(output, scaler.gains)
        if all(in_graph):
            return
        # A derivative that has lost its graph does no harm if the output does not use it.
        with _DerivativeScaler(leaves, [1.0 if kept else 2.0 for kept in in_graph]):
            is_used = not torch.equal(output, network.run(example_x))
    if is_used:
        raise ValueError(
            "The network's forward pass takes a derivative and drops its graph, so that part of the output has no "
            "gradient by the weights. Pass create_graph=True in eval mode too, and do not detach the result."
        )
