"""The export of a last layer: the user's own module up to that layer, and then `LastLayer`'s few operations."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from laplacebnn.data.inputs import Inputs, count_rows, map_inputs, tensors_of
from laplacebnn.laplace.posterior import LaplacePosterior
from laplacebnn.networks.wide import Wide
from laplacebnn.prediction.last_layer import LastLayer
from laplacebnn.shipping.tracing import as_example, assembled


def _without(module: nn.Module, name: str) -> nn.Module:
    """Return the module, changed so that its submodule of this name passes its input on."""
    if not name:
        return nn.Identity()
    owner_name, _, attribute = name.rpartition(".")
    owner = module.get_submodule(owner_name)
    setattr(owner, attribute, nn.Identity())
    if type(module) is nn.Sequential and owner is module:
        delattr(module, attribute)  # even an identity takes time to call
    return module


def with_own_body(posterior: LaplacePosterior, probes: Inputs) -> nn.Module | None:
    """Return the module, or None if the layer is not plainly the last step on the `probes`."""
    quadratic = posterior.linearised.quadratic
    network = quadratic.curvature.jacobians.network
    last = LastLayer.of(quadratic, posterior.calibration, network.dtype)
    # Fixed ends and the wide network are this library's code.
    if last is None or network.ends or isinstance(network.module, Wide) or last.run(probes) is None:
        return None
    module = network.to_module(quadratic.model.weights)
    name = next(name for name, own in network.module.named_modules() if own is last.head.module)
    head: Any = module.get_submodule(name)
    weight, bias = head.weight.detach(), None if head.bias is None else head.bias.detach()
    body = _without(module, name)

    def call(body: nn.Module, x: Any) -> Any:
        arguments, keywords = network.arguments(x)
        return body(*arguments, **keywords)

    given = map_inputs(Tensor.clone, probes)
    try:
        result = call(body, given)
        shape = (result if isinstance(result, Tensor) else result["logits"]).shape
    except (RuntimeError, ValueError, TypeError, AttributeError, LookupError):  # it reads its head, or reshapes to it
        return None
    if shape.numel() != count_rows(probes) * head.in_features:
        return None
    works_in_place = not all(map(torch.equal, tensors_of(given), tensors_of(probes)))

    def forward(x: Any, body: nn.Module) -> Any:
        x = as_example(x, probes)
        a = call(body, x.clone() if works_in_place and last.reads_inputs else x)
        a = a if isinstance(result, Tensor) else a["logits"]
        # The module may have squeezed a single row, or flattened them all.
        a = a.reshape(-1, head.in_features) if network.runs_user_code or len(shape) != 2 else a
        output = linear(a, weight, bias)
        return last.probs(x, a, output) if last.likelihood.is_classification else (output, last.std(x, a, output))

    return assembled(forward, {"body": body})
