"""A private copy of the user's module, as a function of one flat vector of weights."""

import copy
import inspect
import itertools
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, partial, reduce
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

from laplacebnn.core.checks import fixed_noise
from laplacebnn.core.devices import copy_to_device
from laplacebnn.core.memory import batch_rows
from laplacebnn.core.random import redirected_if_random
from laplacebnn.core.runtime import differentiable
from laplacebnn.core.torch_compat import Undetached, UnfusedWeightNorm, calls_hooks, may_use_weight_norm
from laplacebnn.data.graphs import Graph
from laplacebnn.data.inputs import Inputs, count_rows, map_inputs, take_rows
from laplacebnn.likelihoods.general.hessian_sqrt import HessianSqrt
from laplacebnn.networks.defaults import NETWORK, PARAMETRIC, Defaults
from laplacebnn.networks.inspection.module_checks import check_module, is_quantised, quantised_hint
from laplacebnn.networks.passes import AutogradPass
from laplacebnn.networks.slices import ParameterSlice, find_slices

# Running a network swaps weights into a module and switches global kernels, so only one thread may do so at a time.
_LOCK = threading.RLock()
#: Inputs of the form ``{FEATURES: tensor}`` skip the frozen layers and go straight to `Network.head`.
FEATURES = "input of the head"

#: Chooses each row's directions, given the network's output.
Directions: TypeAlias = Callable[[Tensor], HessianSqrt]


def copy_module(module: nn.Module, device: torch.device | None = None) -> nn.Module:
    """Return a deep copy of the module, on `device` if one is given, without any data-parallel wrapper."""
    while isinstance(module, DistributedDataParallel | nn.DataParallel):
        module = module.module
    # The older weight_norm and spectral_norm keep a tensor with a graph, which deepcopy refuses.
    copies = {
        id(value): value.detach().to(device, copy=True)
        for submodule in module.modules()
        for value in vars(submodule).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    with _LOCK, differentiable():
        new = copy.deepcopy(module, copies) if device is None else copy_to_device(module, device, copies)
        # A scripted module copies itself by `clone`, which leaves the copy in the graph and on the old device.
        for parameter in new.parameters():
            if not parameter.is_leaf:
                parameter.detach_().requires_grad_()
        return new if device is None else new.to(device)


class Network:
    """A module in eval mode, as a function of a flat vector [P] of its free weights.

    Parameters
    ----------
    module : torch.nn.Module
        A copy of the user's module. The network keeps it and changes it.
    free : mapping, optional
        For each free parameter's name, the flat indices of its free entries, or None for all of them.
        By default every parameter that requires grad is free.

    Attributes
    ----------
    slices : list of ParameterSlice
        The free parameters, in the order of the flat vector.
    size : int
        The number of free weights, P.
    trainable : list of str
        The names of the parameters that required grad in the user's module.
    class_dim : int
        The axis of the module's output that is moved to the end.
    rows_interact : bool
        Whether a row's output depends on the other rows, so that the user's batches must stay whole.
    """

    uses_numpy = False
    #: Whether it has so few weights, for its rows, that its Jacobian is best taken whole, by `jacobian`.
    has_few_weights = False
    rows_interact = False
    #: The fixed layers, if any, that standardise the module's inputs and put its outputs in the user's units.
    ends: tuple[Any, ...] = ()
    _has_dora = False

    def __init__(self, module: nn.Module, free: Mapping[str, Tensor | None] | None = None) -> None:
        check_module(module)
        parameters = dict(module.named_parameters())
        self.trainable = [name for name, value in parameters.items() if value.requires_grad]
        if free is None:
            free = dict.fromkeys(self.trainable)
        if not free:
            raise ValueError(
                f"No parameter of the network requires grad, so there is nothing to infer.{quantised_hint(module)}"
            )
        dtypes = {value.dtype for value in parameters.values() if value.is_floating_point() and not is_quantised(value)}
        self.dtype = reduce(torch.promote_types, dtypes, torch.float32)
        self.module = module.eval()
        for value in parameters.values():  # a TorchScript module has no `requires_grad_` of its own
            value.requires_grad_(False)
            value.grad = None
        if dtypes != {self.dtype}:
            self.module.to(self.dtype)
        self.slices: list[ParameterSlice] = find_slices(self.module, free)
        self.size = self.slices[-1].span.stop
        self.class_dim = -1
        self.has_user_classes = has_user_classes(module)
        #: Whether any of the user's code runs, which may read the weights again in a backward pass, or have its own.
        is_patched = any("forward" in vars(submodule) for submodule in module.modules())
        self.runs_user_code = self.has_user_classes or is_patched or calls_hooks(module)
        self._has_recurrence = any(isinstance(submodule, nn.RNNBase) for submodule in module.modules())
        self._has_attention = any(isinstance(submodule, nn.MultiheadAttention) for submodule in module.modules())
        self._has_weight_norm = may_use_weight_norm(module)
        self._has_dora = any(type(layer).__module__ == "peft.tuners.lora.dora" for layer in module.modules())
        self._has_sparse_embedding = bool(_sparse_embeddings(module))
        # Whether the forward pass calls autograd, and leaves it to its caller to turn that on. `call` finds out.
        self._needs_autograd = False

    def with_classes_last(self, class_dim: int) -> "Network":
        """Return a network that shares this module, and moves the axis `class_dim` of its output to the end."""
        network = copy.copy(self)
        network.class_dim = class_dim
        return network

    def with_free(self, free: Mapping[str, Tensor | None]) -> "Network":
        """Return a network that shares this module, with these entries free and the rest at the module's values."""
        network = copy.copy(self)
        with _LOCK:
            network.slices = find_slices(self.module, free)
        network.size = network.slices[-1].span.stop
        return network

    def without_ends(self) -> "Network":
        """Return the network from standardised inputs to standardised outputs, which shares this module."""
        return self

    def defaults(self, all_named: bool, any_flat: bool) -> Defaults:
        """Return what a fit is to assume, given whether every free parameter has a named prior, and any a flat one.

        Such a module is taken for a few parameters in any units, unless it plainly has a layer of hidden units: one
        weight matrix has as many outputs as another has inputs. Under a flat prior those would have no posterior.
        """
        shapes = [parameter.value.shape for parameter in self.slices if parameter.value.ndim >= 2]
        has_hidden_layer = any(first[0] == second[1] > 1 for first, second in itertools.permutations(shapes, 2))
        if all_named and (any_flat or not has_hidden_layer):
            return PARAMETRIC
        return getattr(self.module, "laplacebnn_defaults", NETWORK)

    def check_kind_of_inputs(self, x: Inputs) -> None:
        """Refuse a graph if the network was fitted on rows, and rows if it was fitted on a graph."""
        if isinstance(x, Graph) != self.rows_interact:
            fitted_on = "a graph" if self.rows_interact else "rows"
            raise ValueError(f"The model was fitted on {fitted_on}, so x must be that too.")

    def trial_weights(self, weights: Tensor) -> Tensor:
        """Return three clearly different vectors [3, P], at which to check a fast path."""
        return torch.stack([weights, weights.roll(1), weights.roll(2)])

    def with_constants(self, values: dict[str, Tensor], weights: Tensor) -> dict[str, Tensor]:
        """Return the named parameters' values [S, ...], with any others that a posterior is to list too.

        The others are constants, read at `weights` [P].
        """
        return values

    def for_inputs(self, weights: Tensor, x: Inputs, columns: tuple[str, ...] | None = None) -> "Network":
        """Return a network that shares this module, and suits these training inputs, which have these `columns`."""
        network = copy.copy(self)
        network.rows_interact = isinstance(x, Graph)
        return network

    def batch_rows(self, row_numel: float) -> int:
        """Return the rows for one pass. Each pass reads all the module's weights, so a batch may be half their size."""
        return max(batch_rows(row_numel, self.device), int(self.module_size / 2 // row_numel))

    @cached_property
    def module_size(self) -> int:
        """The number of the module's weights, whether free or not."""
        return sum(parameter.numel() for parameter in self.module.parameters())

    @property
    def name(self) -> str:
        return type(self.module).__name__

    @property
    def description(self) -> str:
        return f"a {self.name}"

    @property
    def device(self) -> torch.device:
        return self.slices[0].value.device

    @property
    def head(self) -> nn.Module:
        """The module that holds the first free parameter. It is the last layer, if only that layer is free."""
        module, _ = self.slices[0].owners[0]
        return module

    def copies_on(self, device: torch.device) -> dict[int, Any]:
        """Copy the module to `device`. Return each submodule and parameter of the copy, by the id of its original."""
        old = self.module
        new = copy_module(old, device)
        pairs = (*zip(old.modules(), new.modules()), *zip(old.parameters(), new.parameters()))
        return {id(original): duplicate for original, duplicate in pairs}

    def starting_weights(self) -> Tensor:
        """Return the module's own values of the free weights, [P]."""
        return torch.cat([parameter.select(parameter.value) for parameter in self.slices])

    def to_module(self, weights: Tensor) -> nn.Module:
        """Return a copy of the module that holds `weights` [P], and requires grad where the user's module did."""
        module = copy_module(self.module)
        tensors = dict(module.named_parameters())
        for parameter in self.slices:
            tensors[parameter.name].copy_(parameter.expand(weights[parameter.span]))
        for name in self.trainable:
            tensors[name].requires_grad_(True)
        return module

    def split(self, weights: Tensor) -> tuple[Tensor, ...]:
        """Split `weights` [P] into one flat piece for each free parameter, in the network's dtype."""
        return weights.to(self.dtype).split_with_sizes([parameter.size for parameter in self.slices])

    def leaves(self, weights: Tensor) -> list[Tensor]:
        """Return `weights` [P] as one new leaf tensor for each free parameter."""
        return [piece.detach().requires_grad_() for piece in self.split(weights)]

    @contextmanager
    def use_weights(self, pieces: Tensor | list[Tensor], *, plain_kernels: bool = False) -> Iterator[None]:
        """Put weights into the module until the context ends.

        Unlike `functional_call`, the context can cover the backward pass, in which a checkpointed block reads
        its weights again.

        Parameters
        ----------
        pieces : Tensor [P], or list of Tensor
            The flat vector, or one flat piece for each free parameter.
        plain_kernels : bool
            Whether to use only kernels that work under vmap and have second derivatives.
        """
        with _LOCK, ExitStack() as stack:
            self._choose_kernels(stack, plain_kernels)
            values = self.split(pieces) if isinstance(pieces, Tensor) else pieces
            try:
                for parameter, value in zip(self.slices, values):
                    parameter.assign(parameter.expand(value))
                yield
            finally:
                for parameter in self.slices:
                    parameter.assign(parameter.value)

    def _choose_kernels(self, stack: ExitStack, plain_kernels: bool) -> None:
        """Turn off the fused kernels that would fail or give wrong results, until `stack` closes."""
        if plain_kernels:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if plain_kernels and self._has_weight_norm:
            stack.enter_context(UnfusedWeightNorm())
        if self._has_attention:
            # The fused path runs only without gradients, and gives other values at padded positions.
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
        if self._has_recurrence:
            # The fused recurrent kernels have no backward pass in eval mode, or no second derivative.
            for backend in (torch.backends.cudnn, torch.backends.mkldnn):
                stack.callback(setattr, backend, "enabled", backend.enabled)
                backend.enabled = False  # type: ignore[attr-defined]
        if self._has_sparse_embedding:
            # A sparse gradient cannot flow back into the flat vector. The dense one has the same values.
            for embedding in _sparse_embeddings(self.module):
                stack.callback(setattr, embedding, "sparse", True)
                embedding.sparse = False

    def run(self, x: Inputs) -> Tensor:
        """Return the output [rows, ...], with at least two axes, at the weights that `use_weights` has set."""
        rows = count_rows(x)
        if rows == 1 and not isinstance(x, Graph):
            # Run the row twice, because a `.squeeze()` in the module would drop the axis of a single row.
            return self.run(take_rows(x, [0, 0]))[:1]
        output = self.run_raw(x)
        if isinstance(x, Graph):
            output = x.wanted_rows(output)
        if isinstance(x, Graph) and rows <= 1 and output.ndim < 2:  # its rows are not yet known, or it is one graph
            return output.reshape(rows or -1, -1 if rows else 1)
        if output.ndim == 0 or (len(output) != rows and rows):
            raise ValueError(f"The network must return one row per example, but gave {tuple(output.shape)}.")
        return output.unsqueeze(1) if output.ndim == 1 else output

    def run_raw(self, x: Inputs) -> Tensor:
        """Return the module's output tensor, with the classes last, and with no check or repair of its shape."""
        # DoRA detaches the norm of its weights, to save memory in training. The output still depends on that norm.
        with redirected_if_random(self.module, self.module), Undetached() if self._has_dora else nullcontext():
            output = output_tensor(self.call(x))
        if output.requires_grad and not torch.is_grad_enabled():
            output = output.detach()  # the forward pass turned autograd on for a derivative of its own
        if self.class_dim == -1 or output.ndim < 3:
            return output
        return output.movedim(self.class_dim, -1)

    def call(self, x: Inputs, /, **keywords: Tensor) -> Any:
        """Return whatever the module returns for `x`, with any further keyword arguments.

        A forward pass that fails for want of a graph is run with autograd on, and on inputs that require grad.
        """
        if not self._needs_autograd:
            try:
                return self._forward(map_inputs(Tensor.clone, x), keywords)  # the module may work in place
            except (RuntimeError, ValueError, AssertionError) as error:
                if not re.search("requires?[ _]grad", str(error)):
                    raise
        x = map_inputs(lambda tensor: tensor.clone().requires_grad_(tensor.is_floating_point()), x)
        with torch.enable_grad():
            output = self._forward(x, keywords)
        self._needs_autograd = True
        return output

    def _forward(self, x: Inputs, keywords: dict[str, Tensor]) -> Any:
        if isinstance(x, Graph):
            return x.passed_to(self.module, **keywords)
        if isinstance(x, dict) and FEATURES in x:
            return self.head(x[FEATURES])
        arguments, by_name = self.arguments(x)
        return self.module(*arguments, **by_name, **keywords)

    def arguments(self, x: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and the keyword arguments that the module takes x as."""
        if isinstance(x, dict) and self._forward_accepts(**x):
            return (), x
        return x if isinstance(x, tuple) and self._forward_accepts(*x) else (x,), {}

    def _forward_accepts(self, /, *args: Any, **kwargs: Any) -> bool:
        try:
            inspect.signature(self.module.forward).bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def __call__(self, weights: Tensor, x: Inputs) -> Tensor:
        """Return the output [rows, ...] at `weights` [P]."""
        with self.use_weights(weights):
            return self.run(x)

    def linearise(
        self, weights: Tensor, x: Inputs, create_graph: bool = False, plain_kernels: bool = True
    ) -> AutogradPass:
        """Return the pass of `x` at `weights` [P]. Without `plain_kernels` it is quicker, and may have no `jvp`."""
        use_weights = partial(self.use_weights, plain_kernels=plain_kernels)

        def output(variable: Tensor) -> Tensor:
            with use_weights(variable):
                return self.run(x)

        return AutogradPass(output, weights, create_graph, use_weights if self.runs_user_code else nullcontext)

    def jacobian(
        self, weights: Tensor, x: Inputs, directions: Directions, create_graph: bool = False, rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the output, and the Jacobian B'J of some rows by all the free weights.

        Parameters
        ----------
        weights : Tensor [P]
        x : Inputs
            n rows.
        directions : callable
            Maps the output to the B that holds each row's K directions. `IdentitySqrt` gives the plain Jacobian.
        create_graph : bool
            Whether both results have a gradient by `x`.
        rows : Tensor [r], optional
            The rows whose Jacobian is wanted. By default all.

        Returns
        -------
        output : Tensor [n, ...]
        jacobian : Tensor [r, K, P]
        """
        found = self.linearise(weights, x, create_graph)
        rows = torch.arange(len(found.output), device=self.device) if rows is None else rows
        return found.output, found.jacobian(directions(found.output.detach()).dense()[rows], rows)

    def mended(self, gradients: Tensor, weights: Tensor, x: Inputs, cotangents: Tensor) -> Tensor:
        """Return autograd's `gradients` J'u [S, P], with any NaN replaced whose true value is finite.

        They were taken at `weights` [S, P] on the n rows of `x`, for the `cotangents` u [S, n, ...].
        """
        return gradients


def output_tensor(result: Any) -> Tensor:
    """Return what a module returned if that is a tensor, or else its logits."""
    if not isinstance(result, Tensor):
        result = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)
    if not isinstance(result, Tensor):
        raise TypeError("The network must return a tensor, or an object with `.logits`.")
    return result


def has_user_classes(module: nn.Module) -> bool:
    """Return whether the module is, or contains, a module of a class that is neither torch's nor the library's."""
    return not all(
        type(submodule).__module__.startswith(("torch.nn.", "laplacebnn.")) for submodule in module.modules()
    )


def without_zero_parameters(network: Network, weights: Tensor) -> Tensor:
    """Return the weights, with noise in place of any parameter that is all zeros.

    Half of a new adapter is zero, for example. That cuts off the layers before it, and so would hide them from a check.
    """
    pieces = []
    for piece in network.split(weights):
        pieces.append(piece if piece.any() else fixed_noise(piece, len(piece)) / len(piece) ** 0.5)
    return torch.cat(pieces)


def _sparse_embeddings(module: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse]
