"""Moving objects between devices, and turning off reduced-precision arithmetic."""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, backends
from torch.overrides import TorchFunctionMode

from laplacebnn.core.settings import SharedOverride
from laplacebnn.core.torch_compat import fp32_precisions

CPU = torch.device("cpu")


def check_device(device: torch.device) -> None:
    """Refuse a device that has no float64."""
    if device.type == "mps":
        raise ValueError(
            "Apple's MPS device has no float64, which sums over the data and factorisations need. "
            'Move the network and the data to the CPU, with .to("cpu").'
        )


def as_device(device: Any) -> torch.device:
    """Return the `torch.device`, with its index, that a name, an index or a device stands for."""
    if not isinstance(device, torch.device | str | int):
        raise TypeError(f'Pass a device such as "cuda", not {device!r}. The dtype stays that of the fit.')
    if not isinstance(device, int):
        check_device(torch.device(device))
    return torch.empty(0, device=device).device  # "cuda" becomes "cuda:0"


class _CopyingTo(TorchFunctionMode):
    """Makes `copy.deepcopy` put each tensor that it copies on a device.

    A tensor is copied by `__deepcopy__` and a `Parameter` by `clone`, so both are intercepted.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ or func is Tensor.clone:
            return args[0].detach().to(self._device, copy=True)
        return func(*args, **(kwargs or {}))


def copy_to_device(value: Any, device: torch.device, copies: dict[int, Any] | None = None) -> Any:
    """Return a deep copy of `value` with every tensor on `device`.

    `copies` is `deepcopy`'s memo: it maps the id of each part that is already copied to its copy.
    """
    with _CopyingTo(device):
        return copy.deepcopy(value, copies)


def _precision_backends() -> list[Any]:
    """Return the backends that have an `fp32_precision` setting. There are none before torch 2.9."""
    if not hasattr(backends, "fp32_precision"):
        return []
    cudnn: Any = backends.cudnn
    mkldnn: Any = backends.mkldnn
    return [backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]


_BACKENDS = _precision_backends()
#: The same backends by name. The CPU's come last.
_SETTINGS = list(itertools.product(("cuda", "mkldnn"), ("matmul", "conv", "rnn")))[: len(_BACKENDS)]
_REDUCED = frozenset({"tf32", "bf16"})


def _restore_precision(backend: Any, precision: str) -> None:
    """Set a backend's `fp32_precision`, by inheriting its parent's setting ("none") if that gives the same value."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision


def _override_setting(undo: ExitStack, read: Callable[[], Any], write: Callable[[Any], Any], value: Any) -> None:
    """Give one of torch's global settings this value until `undo` closes. A change made meanwhile is kept."""

    def restore(previous: Any) -> None:
        with suppress(RuntimeError):
            if read() != value:
                return
        write(previous)

    # torch refuses to read its older settings once `fp32_precision` disagrees with them.
    with suppress(RuntimeError):
        previous = read()
        if previous != value:
            undo.callback(restore, previous)
            write(value)


def _override_precision(undo: ExitStack) -> None:
    """Turn off TF32 and bfloat16 matrix products until `undo` closes. A change made meanwhile is kept."""
    wanted = fp32_precisions(_SETTINGS)
    reduced = [backend for backend, precision in zip(_BACKENDS, wanted) if precision in _REDUCED]

    def restore() -> None:
        for backend, precision in zip(_BACKENDS, wanted):
            _restore_precision(backend, precision)

    def keep_changes(overridden: list[str]) -> None:
        for index, precision in enumerate(fp32_precisions(_SETTINGS)):
            if precision != overridden[index]:
                wanted[index] = precision

    if reduced:
        # Writing the older settings below changes other backends too, so all are restored.
        undo.callback(restore)
    _override_setting(undo, torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest")
    _override_setting(
        undo,
        read=lambda: backends.cudnn.allow_tf32,
        write=lambda allowed: setattr(backends.cudnn, "allow_tf32", allowed),
        value=False,
    )
    for backend in reduced:
        backend.fp32_precision = "ieee"
    if reduced:
        undo.callback(keep_changes, fp32_precisions(_SETTINGS))


_FULL_PRECISION_PRODUCTS = SharedOverride(_override_precision)


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn off autocast, and TF32 and bfloat16 matrix products, inside the block.

    They keep about three digits, so their rounding errors would swamp the curvature's small eigenvalues.
    """
    with _FULL_PRECISION_PRODUCTS, ExitStack() as stack:
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def has_full_precision(device: torch.device) -> bool:
    """Return whether `full_precision` is sure to change nothing on this device. It is far quicker to ask."""
    if device.type != "cpu" or _FULL_PRECISION_PRODUCTS.is_in_use or torch.is_autocast_enabled("cpu"):
        return False
    if not _BACKENDS:
        return torch.get_float32_matmul_precision() == "highest"
    return _REDUCED.isdisjoint(fp32_precisions(_SETTINGS[3:]))


@contextmanager
def on_cpu() -> Iterator[None]:
    """Make the CPU the default device. Where it already is, nothing is done, since that would slow every operation."""
    with nullcontext() if torch.get_default_device() == CPU else CPU:
        yield
