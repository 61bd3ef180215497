"""Everything that relies on torch's private names, or on the names of its autograd nodes.

A release of torch may change any of these without notice, so no other file uses them.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.distributions import biject_to
from torch.distributions.constraints import Constraint
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

# Autograd nodes, by how their names start.
_NONSMOOTH_ACTIVATIONS = ("Relu", "LeakyRelu", "Prelu", "Rrelu", "Threshold", "Hard", "Abs", "Clamp", "Softshrink")
_EXTREMA = ("Max", "Min", "AdaptiveMaxPool", "Amax", "Amin")
_PROBABILITIES = ("Softmax", "Sigmoid")
_RESHAPES = ("View", "UnsafeView", "Squeeze", "Unsqueeze", "Reshape", "Permute", "Transpose", "Clone")
#: The nodes that can lie between a flat vector of weights and the operation that computes with them.
_WEIGHT_LAYOUTS = (*_RESHAPES, "TBackward", "IndexCopy")
#: Parts of the names of the torch functions that may draw random numbers, themselves or in what they call.
_DRAWING_NAMES = re.compile(
    "rand|normal(?!ize)|uniform|bernoulli|nomial|poisson|exponential|geometric|cauchy|standard_gamma|dirichlet|gumbel"
    "|dropout|rrelu|attention|lstm|gru|rnn|fractional|lowrank|lobpcg"
)


def record_operations(
    function: Callable[..., Any], tensors: Sequence[Tensor], rewrites: Any, may_branch: bool = True
) -> torch.fx.GraphModule:
    """Return the operators that `function(*tensors)` runs, with any in `rewrites` replaced."""
    from torch.fx.experimental.proxy_tensor import make_fx  # which takes a second to import

    return make_fx(function, rewrites, _error_on_data_dependent_ops=not may_branch)(*tensors)


def set_parameter(module: nn.Module, name: str, value: Tensor) -> None:
    """Replace a module's parameter by any tensor, even one with a graph, which `setattr` refuses."""
    module._parameters[name] = value  # type: ignore[assignment]


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Return what `set_parameter` last put in the module, by name, also where a name is that of a method."""
    return module._parameters


def turn_off_validation(distribution: torch.distributions.Distribution) -> None:
    """Let a distribution's `log_prob` take any value, as `validate_args=False` would have."""
    distribution._validate_args = False


def has_hooks(module: nn.Module) -> bool:
    """Return whether the module, or any module inside it, has a forward hook or a forward pre-hook."""
    return any(submodule._forward_hooks or submodule._forward_pre_hooks for submodule in module.modules())


def calls_hooks(module: nn.Module) -> bool:
    """Return whether a forward or backward pass through the module would call any hook, even a global one."""
    names = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    if any(getattr(nn.modules.module, f"_global{name}") for name in names):
        return True
    return any(getattr(submodule, name) for submodule in module.modules() for name in names)


def silu_backward(gradient: Tensor, before: Tensor) -> Tensor:
    """Return the gradient in a SiLU's inputs `before`, given that in its outputs, in one kernel."""
    return torch.ops.aten.silu_backward(gradient, before)


class FusedAdam:
    """Adam's moments for some tensors, and its step in one kernel.

    `torch.optim.Adam` calls the same kernel, but its own code takes longer than a small network's gradient, and its
    first use imports the compiler.
    """

    def __init__(self, parameters: list[Tensor], maximize: bool = False, beta2: float = 0.99) -> None:
        self._parameters = [parameter.detach() for parameter in parameters]
        self._means = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._squares = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._steps = parameters[0].new_zeros((), dtype=torch.float32)
        self._maximize = maximize
        self._beta2 = beta2

    def step(self, gradients: list[Tensor], rate: float) -> None:
        """Change the parameters in place. Each gradient must have its parameter's dtype and layout."""
        torch._fused_adam_(
            self._parameters,
            gradients,
            self._means,
            self._squares,
            [],
            [self._steps.add_(1)] * len(gradients),
            lr=rate,
            beta1=0.9,
            beta2=self._beta2,
            weight_decay=0.0,
            eps=1e-8,
            amsgrad=False,
            maximize=self._maximize,
        )


def fp32_precisions(settings: Sequence[tuple[str, str]]) -> list[str]:
    """Return the `fp32_precision` of each (backend, operation), in a tenth of the usual time. It needs torch 2.9."""
    return [torch._C._get_fp32_precision_getter(*setting) for setting in settings]


def in_forward_mode() -> bool:
    """Return whether the caller runs under forward-mode differentiation, as in `torch.func.jvp`."""
    return forward_ad._current_level >= 0


def inside_transform() -> bool:
    """Return whether the caller runs inside a `torch.func` transform, or under forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or in_forward_mode()


def inside_custom_function() -> bool:
    """Return whether the caller runs in the `forward` of an `autograd.Function`, which gives its own derivative."""
    return not torch._C._is_fwd_grad_enabled()


def nested_values(nest: Any) -> list[Any]:
    """Return the values in a nest of tuples, lists and dicts."""
    return tree_leaves(nest)


def map_nested(function: Callable[[Any], Any], nest: Any) -> Any:
    """Return a nest of tuples, lists and dicts with `function` applied to each value."""
    return tree_map(function, nest)


def is_batch_norm(module: nn.Module) -> bool:
    """Return whether the module is a batch normalisation of any kind, including the lazy and synchronised ones."""
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def convolution_padding(convolution: Any) -> list[int]:
    """Return a convolution's padding on each side of each axis, in the order that `functional.pad` takes."""
    return convolution._reversed_padding_repeated_twice


def in_place_count(tensor: Tensor) -> int:
    """Return how many times the tensor, or a view of it, has been changed in place."""
    return tensor._version


def has_bijection(constraint: Constraint) -> bool:
    """Return whether `biject_to` has a map from unconstrained real numbers onto this constraint."""
    try:
        biject_to(constraint)
    except NotImplementedError:
        return False
    return True


def may_use_weight_norm(module: nn.Module) -> bool:
    """Return whether any parameter has a name that either of torch's two `weight_norm` functions gives."""
    return any(name.endswith((".original1", "_v")) for name, _ in module.named_parameters())


class UnfusedWeightNorm(TorchFunctionMode):
    """A context in which weight normalisation is computed by ordinary operations.

    The second derivative of torch's fused kernel is silently wrong, because it treats the norm as a constant.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._weight_norm:
            direction, length, axis = args
            return direction * (length / torch.norm_except_dim(direction, 2, axis))
        return func(*args, **(kwargs or {}))


class Undetached(TorchFunctionMode):
    """A context in which `detach` leaves a tensor in the graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.detach else func(*args, **(kwargs or {}))


@cache
def may_draw(name: str) -> bool:
    """Return whether the torch function with this name may draw random numbers."""
    return _DRAWING_NAMES.search(name) is not None


class DrawingOperators(TorchDispatchMode):
    """A context in which `draw` runs each of this thread's operators that would use the CPU's global generator.

    It is called as `draw(operator, args, kwargs, takes_generator)`.
    """

    def __init__(self, draw: Callable[[Any, Any, dict[str, Any], bool], Any]) -> None:
        super().__init__()
        self._draw = draw

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes seconds

    # The inherited pair also saves and restores flags of the whole process, which threads would leave set.
    def __enter__(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *error: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        tensors = [value for value in args if isinstance(value, Tensor)]
        device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
        if device.type != "cpu" or any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            return func(*args, **kwargs)
        overload = _overload_with_generator(func)
        if overload is not None:
            return self._draw(overload, args, kwargs, True)
        # In inference mode, a composite such as dropout arrives whole.
        with self:
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if "attention" in func.__name__:  # the CPU's fused kernel is tagged as random, but has no dropout
            return func(*args, **kwargs)
        return self._draw(func, args, kwargs, False)


@cache
def _overload_with_generator(operator: Any) -> Any:
    """Return the form of an operator that takes the same arguments and a generator, or None if it has none."""

    def arguments(overload: Any) -> dict[str, str]:
        return {argument.name: str(argument.type) for argument in overload._schema.arguments}

    wanted = arguments(operator) | {"generator": "Optional[Generator]"}
    overloads = (getattr(operator.overloadpacket, name) for name in operator.overloadpacket.overloads())
    return next((overload for overload in (operator, *overloads) if arguments(overload) == wanted), None)


def replace_default_generator(undo: ExitStack, stand_in: Any) -> None:
    """Make `torch.manual_seed`, `get_rng_state`, `set_rng_state` and `fork_rng` use `stand_in`, until `undo` closes."""
    names = vars(torch.random)
    if names["default_generator"] is torch.default_generator:
        undo.callback(names.update, default_generator=torch.default_generator)
        names["default_generator"] = stand_in


def _graph_nodes(output: Tensor) -> Iterator[Any]:
    """Yield each node of the autograd graph of `output` once, depth first from the last operation."""
    seen = set()
    waiting: list[Any] = [output.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            waiting.extend(parent for parent, _ in node.next_functions)


def has_custom_backward(output: Tensor) -> bool:
    """Return whether the graph of `output` has a backward pass that may have no derivative of its own.

    That is an `autograd.Function` written in Python, or an `EmbeddingBag`.
    """
    nodes = _graph_nodes(output)
    return any(isinstance(node, BackwardCFunction) or node.name().startswith("EmbeddingBag") for node in nodes)


def has_sparse_gradient(output: Tensor) -> bool:
    """Return whether the graph of `output` has an embedding that was called with `sparse=True`."""
    return any(
        node.name().startswith("Embedding") and getattr(node, "_saved_sparse", False) for node in _graph_nodes(output)
    )


def has_nonsmooth_operation(output: Tensor) -> bool:
    """Return whether the graph of `output` has an operation whose derivative jumps, such as ReLU or a maximum."""
    nonsmooth = _NONSMOOTH_ACTIVATIONS + _EXTREMA
    return any(node.name().startswith(nonsmooth) for node in _graph_nodes(output))


def ends_in_softmax_or_sigmoid(output: Tensor) -> bool:
    """Return whether the last operation that made `output`, apart from reshaping, is a softmax or a sigmoid."""
    for node in _graph_nodes(output):
        if not node.name().startswith(_RESHAPES):
            return node.name().startswith(_PROBABILITIES)
    return False


def leaves_in_graph(output: Tensor, leaves: Sequence[Tensor]) -> list[bool]:
    """Return, for each leaf tensor, whether it is in the graph of `output`."""
    found = {id(node.variable) for node in _graph_nodes(output) if hasattr(node, "variable")}
    return [id(leaf) in found for leaf in leaves]


def last_uses(output: Tensor, leaves: Sequence[Tensor]) -> list[int]:
    """Return, for each leaf tensor, when the graph of `output` last used it: later is larger, and never is -1."""
    last_use: dict[int, int] = {}
    for node in _graph_nodes(output):
        for parent, _ in node.next_functions:
            # All leaves are reshaped before the forward pass, so look through those nodes to the real use.
            while parent is not None and parent.name().startswith(_WEIGHT_LAYOUTS):
                parent = parent.next_functions[-1][0]
            if hasattr(parent, "variable"):
                key = id(parent.variable)
                last_use[key] = max(last_use.get(key, -1), node._sequence_nr())
    return [last_use.get(id(leaf), -1) for leaf in leaves]
