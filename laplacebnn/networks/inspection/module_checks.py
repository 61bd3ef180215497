"""What makes a module unfit for inference, as far as its layers and parameters show."""

import re

from torch import Tensor, nn

from laplacebnn.core.devices import check_device
from laplacebnn.core.torch_compat import is_batch_norm


def is_quantised(value: Tensor) -> bool:
    """Return whether a parameter has 8 bits or fewer, as its dtype or its class shows."""
    by_class = re.search("quant|int[48]|[48]bit|nf4", type(value).__name__, re.IGNORECASE)
    return value.is_quantized or value.element_size() == 1 or by_class is not None


def quantised_hint(module: nn.Module) -> str:
    """Return a sentence about the module's quantised layers, through which torch passes no gradient, if it has any."""
    names = [name for name, layer in module.named_modules() if ".quantized" in type(layer).__module__]
    return f" The layer {names[0]!r} is quantised: infer only layers after it, or dequantise it." if names else ""


def check_module(module: nn.Module) -> None:
    """Refuse a module that normalises by batch statistics, or whose parameters are not finite real numbers."""
    for name, submodule in module.named_modules():
        if is_batch_norm(submodule) and not submodule.track_running_stats:
            raise ValueError(
                f"The BatchNorm layer {name!r} has no running statistics, so each row's output depends on "
                "the rest of its batch. Use track_running_stats=True, or LayerNorm."
            )
    for name, value in module.named_parameters():
        check_device(value.device)
        if isinstance(value, nn.UninitializedParameter):
            raise ValueError(f"The lazy parameter {name!r} has no shape yet. Run the network once first.")
        if is_quantised(value):
            if value.requires_grad:
                raise ValueError(
                    f"The parameter {name!r} is quantised, so it has no gradient to infer it by. Freeze it with "
                    "requires_grad_(False) and infer adapters or a head, or dequantise it."
                )
            continue
        # The sum is the quicker test, but it can overflow where every entry is finite.
        if value.is_complex() or not (value.detach().sum().isfinite() or value.isfinite().all()):
            raise ValueError(f"The parameter {name!r} holds NaN, infinity or complex numbers. Reinitialise it.")
