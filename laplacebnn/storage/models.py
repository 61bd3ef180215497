"""A `Model` or a `Density` as plain values. The user's own code is not saved, but checked when it is passed back."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from laplacebnn.data.inputs import map_inputs
from laplacebnn.likelihoods.categorical import Bernoulli, Categorical
from laplacebnn.likelihoods.gaussian import Gaussian, HeteroscedasticGaussian, NoiseLikelihood, StudentT
from laplacebnn.likelihoods.poisson import Poisson
from laplacebnn.model.density import Density
from laplacebnn.model.log_joint import DensityLogJoint
from laplacebnn.model.mlp import ACTIVATIONS
from laplacebnn.model.model import Model
from laplacebnn.model.network import copy_module

LIKELIHOODS = (Gaussian, StudentT, HeteroscedasticGaussian, Bernoulli, Categorical, Poisson)


def passed_back(own: Mapping[str, Any], keyword: str, what: str) -> Any:
    if own.get(keyword) is None:
        raise ValueError(f"This file needs your own code, which files do not hold. Pass {what} as {keyword}=.")
    return own[keyword]


def _layers(module: nn.Module) -> list[Any] | None:
    """The layers of a plain perceptron, as `mlp` builds it."""
    hooked = any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())
    if type(module) is not nn.Sequential or hooked or list(module._modules) != [*map(str, range(len(module)))]:
        return None
    if len(list(module.parameters())) != len(module.state_dict()):  # tied
        return None
    # A repr lists a layer's options, so only those with the defaults match.
    names = {(kind, repr(kind())): name for name, kind in ACTIVATIONS.items()}
    layers = [
        [layer.in_features, layer.out_features, layer.bias is not None]
        if type(layer) is nn.Linear
        else names.get((type(layer), repr(layer)))
        for layer in module
    ]
    return layers if all(layers) else None


def _built(layers: list[Any], device: torch.device) -> nn.Module:
    return nn.Sequential(
        *(
            ACTIVATIONS[layer]() if isinstance(layer, str) else nn.utils.skip_init(nn.Linear, *layer, device=device)
            for layer in layers
        )
    )


def fill(module: nn.Module, state: Mapping[str, Any], keyword: str) -> nn.Module:
    """Load a saved state into a module of our own, or a copy of the user's."""
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"{keyword}= is not the network that was saved. {error}") from error
    return module


@torch.no_grad()
def _fingerprint(model: Model, example: Any) -> Tensor | None:
    """The output on made-up inputs, which tells apart networks that have the same parameters."""

    def made_up(like: Tensor) -> Tensor:
        row = torch.arange(2 * like.shape[1:].numel(), device=like.device).view(2, *like.shape[1:])
        return (row.double().square().sin() if like.is_floating_point() else torch.ones_like(row)).to(like.dtype)

    try:
        return model.function(model.weights, map_inputs(made_up, example)).flatten()[:1000]
    except Exception:  # a network may refuse such inputs in any way
        return None


def _agree(saved: Tensor, found: Tensor | None) -> bool:
    """Loosely, since another device rounds differently."""
    if found is None or found.shape != saved.shape:
        return False
    tolerance = (1e-8 if saved.dtype == torch.float64 else 5e-3) * float(saved.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found.to(saved), saved, rtol=0, atol=tolerance, equal_nan=True)


def describe_model(model: Model | Density) -> dict[str, Any]:
    if isinstance(model, Density):
        points = model.starts[:1] + model.starts.new_tensor([0, 0.15, 0.3])[:, None] * (not model.space.ranges)
        return {"dim": model.dim, "points": points, "values": DensityLogJoint(model).log_prob(points)}
    network, module, likelihood = model.function, model.to_module(), model.likelihood
    layers = _layers(module)
    return {
        "name": type(module).__name__,
        "layers": layers,
        "state": module.state_dict(),
        "double": network.dtype == torch.float64,
        "trainable": list(network.trainable),
        "free": {slot.name: slot.index for slot in network.slices},
        "likelihood": likelihood if type(likelihood) in LIKELIHOODS else type(likelihood).__name__,
        "beta": likelihood.beta if isinstance(likelihood, NoiseLikelihood) else None,
        "class_dim": network.class_dim,
        "prior": model.prior,
        "columns": model.columns,
        "example": model.example,
        "fingerprint": _fingerprint(model, model.example),
    }


def _restored_density(saved: dict[str, Any], own: Mapping[str, Any]) -> Density:
    density = passed_back(own, "density", "the lb.Density that was fitted")
    alike = isinstance(density, Density) and (density.dim, density.space.size) == (
        saved["dim"],
        saved["points"].shape[1],
    )
    if not alike or not _agree(saved["values"], DensityLogJoint(density).log_prob(saved["points"])):
        raise ValueError(f"density= is not the lb.Density in {saved['dim']} dimensions that was fitted.")
    return density


def _restored_likelihood(saved: dict[str, Any], own: Mapping[str, Any]) -> Any:
    if not isinstance(name := saved["likelihood"], str):
        return name
    likelihood = passed_back(own, "likelihood", f"a {name}")
    if type(likelihood).__name__ != name:
        raise ValueError(f"likelihood= is a {type(likelihood).__name__}, but the model was fitted with a {name}.")
    return likelihood.with_beta(saved["beta"]) if isinstance(likelihood, NoiseLikelihood) else likelihood


def restored_model(saved: dict[str, Any], own: Mapping[str, Any]) -> Any:
    if "dim" in saved:
        return _restored_density(saved, own)
    if own.get("net") is None and saved["layers"]:
        module = _built(saved["layers"], next(iter(saved["state"].values())).device)
    elif isinstance(net := passed_back(own, "net", f"a {saved['name']} of the same architecture"), nn.Module):
        module = copy_module(net)
    else:
        raise TypeError(f"net= must be a torch.nn.Module, not a {type(net).__name__}.")
    fill(module.to(torch.float64 if saved["double"] else torch.float32), saved["state"], "net")
    if missing := set(saved["trainable"]) - set(dict(module.named_parameters())):
        raise ValueError(f"net= is not the network that was saved: {min(missing)} is not a parameter of its own.")
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name in saved["trainable"])
    model = Model(module, _restored_likelihood(saved, own))
    model = model.as_fitted(saved["free"], saved["class_dim"], saved["prior"], saved["columns"], saved["example"])
    if saved["fingerprint"] is not None and not _agree(saved["fingerprint"], _fingerprint(model, saved["example"])):
        raise ValueError("net= is not the network that was saved: with the same weights it gives other outputs.")
    return model
