"""A private copy of the user's module, as a function of one flat vector of weights."""

import copy
import inspect
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from laplacebnn.core.devices import moved
from laplacebnn.core.runtime import differentiable
from laplacebnn.data.inputs import Inputs, count_rows, map_inputs, take_rows

# Weights are swapped in and out of a module, and kernels are switched, so threads must take turns.
_TURN = threading.RLock()
#: The key of inputs that go straight to the module that holds the free weights.
FEATURES = "input of the head"


@dataclass(frozen=True, eq=False)
class ParameterSlice:
    """One parameter tensor's place in the flat vector.

    `index` lists its free entries where only some are free. `owners` has every module attribute that
    holds it, and `names` every name that it goes by: several, if it is tied.
    """

    names: tuple[str, ...]
    value: Tensor
    span: slice
    index: Tensor | None
    owners: tuple[tuple[nn.Module, str], ...]

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def layers(self) -> list[str]:
        """The names of its modules. A parametrisation counts as part of the module that it serves."""
        paths = [name.split(".")[:-1] for name in self.names]
        return [".".join(p[: p.index("parametrizations")] if "parametrizations" in p else p) for p in paths]

    @property
    def layer(self) -> str:
        return self.layers[0]

    @property
    def entries(self) -> Tensor:
        """The flat indices of its free entries."""
        return torch.arange(self.size, device=self.value.device) if self.index is None else self.index

    @property
    def size(self) -> int:
        return self.span.stop - self.span.start

    def expand(self, free: Tensor) -> Tensor:
        """The whole tensor, given its free entries."""
        whole = free if self.index is None else self.value.flatten().index_copy(0, self.index, free)
        return whole.view(self.value.shape)

    def select(self, whole: Tensor) -> Tensor:
        return whole.flatten() if self.index is None else whole.flatten()[self.index]


def copy_module(module: nn.Module, device: torch.device | None = None) -> nn.Module:
    """Without any wrapper that spreads it over processes or devices."""
    while isinstance(module, DistributedDataParallel | nn.DataParallel):
        module = module.module
    # The older weight_norm and spectral_norm keep a computed tensor that deepcopy refuses.
    computed = {
        id(value): value.detach().to(device, copy=True)
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    with _TURN, differentiable():
        new = copy.deepcopy(module, computed) if device is None else moved(module, device, computed)
        # A scripted module copies itself by `clone`, in the graph and on its own device.
        for parameter in new.parameters():
            if not parameter.is_leaf:
                parameter.detach_().requires_grad_()
        return new if device is None else new.to(device)


class _PlainWeightNorm(TorchFunctionMode):
    """The fused kernel's second derivative is silently wrong: it takes the norm for a constant."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._weight_norm:
            direction, length, axis = args
            return direction * (length / torch.norm_except_dim(direction, 2, axis))
        return func(*args, **(kwargs or {}))


class Network:
    """The module in eval mode, with some of its parameters free.

    Parameters
    ----------
    module : torch.nn.Module
        A copy, which the network takes over.
    free : mapping, optional
        For each free parameter's name, the flat indices of its free entries, or None for all of them.
        By default every parameter that requires grad is free.
    """

    def __init__(self, module: nn.Module, free: Mapping[str, Tensor | None] | None = None) -> None:
        _check_module(module)
        parameters = dict(module.named_parameters())
        self.trainable = [name for name, value in parameters.items() if value.requires_grad]
        free = dict.fromkeys(self.trainable) if free is None else free
        if not free:
            raise ValueError("No parameter of the network requires grad, so there is nothing to infer.")
        dtypes = {value.dtype for value in parameters.values() if value.is_floating_point()}
        self.dtype = reduce(torch.promote_types, dtypes, torch.float32)
        self.module = module.eval().requires_grad_(False)
        self.module.zero_grad()
        if dtypes != {self.dtype}:
            self.module.to(self.dtype)
        self.slices = _find_slots(self.module, free)
        self.size = self.slices[-1].span.stop
        self.class_dim = -1
        self._recurrent = any(isinstance(part, nn.RNNBase) for part in module.modules())
        self._weight_norm = any(name.endswith((".original1", "_v")) for name in parameters)
        self._attends = any(isinstance(part, nn.MultiheadAttention) for part in module.modules())

    def with_classes_last(self, class_dim: int) -> "Network":
        """The same network, with this axis of its output moved to the end."""
        network = copy.copy(self)
        network.class_dim = class_dim
        return network

    def with_free(self, free: Mapping[str, Tensor | None]) -> "Network":
        """The same module, with these entries free and the others at its own values."""
        network = copy.copy(self)
        with _TURN:
            network.slices = _find_slots(self.module, free)
        network.size = network.slices[-1].span.stop
        return network

    @property
    def device(self) -> torch.device:
        return self.slices[0].value.device

    def copies_on(self, device: torch.device) -> dict[int, Any]:
        """A copy of each of the module's parts and parameters, by the id of the original."""
        old, new = self.module, copy_module(self.module, device)
        pairs = (*zip(old.modules(), new.modules()), *zip(old.parameters(), new.parameters()))
        return {id(original): its_copy for original, its_copy in pairs}

    @property
    def head(self) -> nn.Module:
        return self.slices[0].owners[0][0]

    def starting_weights(self) -> Tensor:
        return torch.cat([slot.select(slot.value) for slot in self.slices])

    def to_module(self, weights: Tensor) -> nn.Module:
        module = copy_module(self.module)
        parameters = dict(module.named_parameters())
        for slot in self.slices:
            parameters[slot.name].copy_(slot.expand(weights[slot.span]))
        for name in self.trainable:
            parameters[name].requires_grad_(True)
        return module

    def split(self, weights: Tensor) -> tuple[Tensor, ...]:
        return weights.to(self.dtype).split_with_sizes([slot.size for slot in self.slices])

    @contextmanager
    def use_weights(self, pieces: Tensor | list[Tensor], *, plain_kernels: bool = False) -> Iterator[None]:
        """Put these weights, flat or one piece per slot, into the module.

        Unlike `functional_call`, this lasts through the backward pass, in which a checkpointed block reads
        its weights again. `plain_kernels` picks those that have batching rules and second derivatives.
        """
        with _TURN, ExitStack() as stack:
            if plain_kernels:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if plain_kernels and self._weight_norm:
                stack.enter_context(_PlainWeightNorm())
            if self._attends:
                # The fused path runs only without gradients, and gives other values at padded positions.
                stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
                torch.backends.mha.set_fastpath_enabled(False)
            if self._recurrent:
                # The fused recurrent kernels have no backward pass in eval mode, or no second one.
                for backend in (torch.backends.cudnn, torch.backends.mkldnn):
                    stack.callback(setattr, backend, "enabled", backend.enabled)
                    backend.enabled = False  # type: ignore[attr-defined]
            try:
                for slot, piece in zip(self.slices, self.split(pieces) if isinstance(pieces, Tensor) else pieces):
                    _place(slot, slot.expand(piece))
                yield
            finally:
                for slot in self.slices:
                    _place(slot, slot.value)

    def run(self, x: Inputs) -> Tensor:
        """The output at the held weights, of shape [rows, ...] with at least two axes."""
        rows = count_rows(x)
        if rows == 1:
            # A `.squeeze()` in the module would drop the axis of a single row.
            return self.run(take_rows(x, [0, 0]))[:1]
        output = self.run_raw(x)
        if output.ndim == 0 or len(output) != rows:
            raise ValueError(f"The network must return one row per example, but gave {tuple(output.shape)}.")
        return output.unsqueeze(1) if output.ndim == 1 else output

    def run_raw(self, x: Inputs) -> Tensor:
        x = map_inputs(Tensor.clone, x)  # the module may work in place
        if isinstance(x, dict) and FEATURES in x:
            output = self.head(x[FEATURES])
        elif isinstance(x, dict) and self._accepts(**x):
            output = self.module(**x)
        elif isinstance(x, tuple) and self._accepts(*x):
            output = self.module(*x)
        else:
            output = self.module(x)
        if not isinstance(output, Tensor):
            output = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
        if not isinstance(output, Tensor):
            raise TypeError("The network must return a tensor, or an object with `.logits`.")
        return output if self.class_dim == -1 or output.ndim < 3 else output.movedim(self.class_dim, -1)

    def _accepts(self, /, *args: Any, **kwargs: Any) -> bool:
        try:
            inspect.signature(self.module.forward).bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def __call__(self, weights: Tensor, x: Inputs) -> Tensor:
        with self.use_weights(weights):
            return self.run(x)


def _place(slot: ParameterSlice, value: Tensor) -> None:
    for owner, attribute in slot.owners:
        owner._parameters[attribute] = value  # type: ignore[assignment]


def _find_slots(module: nn.Module, free: Mapping[str, Tensor | None]) -> list[ParameterSlice]:
    names: dict[nn.Parameter, list[str]] = {}
    for name, value in module.named_parameters(remove_duplicate=False):
        names.setdefault(value, []).append(name)
    parts = dict(module.named_modules(remove_duplicate=False))
    slots, start = [], 0
    for value, aliases in names.items():
        if aliases[0] in free:
            index = free[aliases[0]]
            stop = start + (value.numel() if index is None else len(index))
            owners = dict.fromkeys((parts[name.rpartition(".")[0]], name.rpartition(".")[2]) for name in aliases)
            slots.append(ParameterSlice(tuple(aliases), value, slice(start, stop), index, tuple(owners)))
            start = stop
    return slots


def _check_module(module: nn.Module) -> None:
    for name, part in module.named_modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm) and not part.track_running_stats:
            raise ValueError(
                f"The BatchNorm layer {name!r} has no running statistics, so each row's output depends on "
                "the rest of its batch. Use track_running_stats=True, or LayerNorm."
            )
    for name, value in module.named_parameters():
        if isinstance(value, nn.UninitializedParameter):
            raise ValueError(f"The lazy parameter {name!r} has no shape yet. Run the network once first.")
        if value.is_complex() or not (value.detach().sum().isfinite() or value.isfinite().all()):
            raise ValueError(f"The parameter {name!r} holds NaN, infinity or complex numbers. Reinitialise it.")
