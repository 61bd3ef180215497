"""The saved state of a network. A file holds no code, so the user's own module is passed back, and is checked."""

import torch
from torch import Tensor, nn

from laplacebnn.core.saving.serialize import (
    PickleOnly,
    State,
    UserCode,
    check_claimed_size,
    load_weights,
    matches_saved,
    user_object,
)
from laplacebnn.core.torch_compat import has_hooks
from laplacebnn.data.inputs import Inputs, map_inputs, row_size
from laplacebnn.networks.formula import FormulaNetwork, as_network
from laplacebnn.networks.formula_module import Formula, check_argument_names
from laplacebnn.networks.mlp import build_layers, describe_layers
from laplacebnn.networks.network import Network, copy_module
from laplacebnn.networks.wide import Wide

#: What a fit learns about how to call a formula.
_CALLING_CONVENTION = ("row_shape", "casts_integers", "rows_interact", "frame")


def network_state(network: Network, weights: Tensor, example: Inputs | None) -> State:
    """Return the state of `network` at `weights`. `example` has the shapes and dtypes of its inputs."""
    module = network.to_module(weights)
    layers = describe_layers(module)
    state: State = {}
    if isinstance(network, FormulaNetwork):
        state["formula"] = {
            "function": PickleOnly(network.module.function),
            "numpy": network.uses_numpy,
            "calls": {name: getattr(network, name) for name in _CALLING_CONVENTION},
        }
    elif type(module) is Wide and not has_hooks(module):
        state["wide"] = True
    can_rebuild = bool(state) or layers is not None
    if network.rows_interact:
        state["rows_interact"] = True
    return state | {
        "name": network.name,
        "layers": layers,
        "net": PickleOnly(None if can_rebuild else module),
        # With the module's own tensors, a pickle stores each only once.
        "state": module.state_dict(keep_vars=True),
        "double": network.dtype == torch.float64,
        "trainable": list(network.trainable),
        "free": {parameter.name: parameter.index for parameter in network.slices},
        "class_dim": network.class_dim,
        "example": example,
        "fingerprint": _fingerprint(network, weights, example),
    }


def restore_network(state: State, user_code: UserCode) -> Network:
    """Rebuild a network from `network_state`, and refuse a module that is not the one that was saved."""
    module = _empty_module(state, user_code).to(torch.float64 if state["double"] else torch.float32)
    load_weights(module, state["state"], "net")
    parameters = dict(module.named_parameters())
    if missing := set(state["trainable"]) - set(parameters):
        raise ValueError(f"net= is not the network that was saved: {min(missing)} is not a parameter of its own.")
    for name, parameter in parameters.items():
        parameter.requires_grad_(name in state["trainable"])
    network = as_network(module, state["free"]).with_classes_last(state["class_dim"])
    network.rows_interact = state.get("rows_interact", False)
    if "formula" in state:
        vars(network).update({name: state["formula"]["calls"].get(name) for name in _CALLING_CONVENTION})
    # No tensor vouches for the size of the example's rows, so a large one is run only to check the user's own module.
    is_rebuilt = user_code.get("net") is None and bool(state["layers"])
    if state["fingerprint"] is not None and not (is_rebuilt and row_size(state["example"]) > 10_000):
        found = _fingerprint(network, network.starting_weights(), state["example"])
        if not matches_saved(state["fingerprint"], found):
            what = "function= is not the function" if "formula" in state else "net= is not the network"
            raise ValueError(f"{what} that was saved: with the same weights it gives other outputs.")
    return network


def _empty_module(state: State, user_code: UserCode) -> nn.Module:
    """Return a module for the saved weights: a rebuilt multilayer perceptron, or a copy of the user's own."""
    if "formula" in state:
        return _empty_formula(state, user_code)
    if user_code.get("net") is None and "wide" in state:
        frequencies = state["state"]["frequencies"]
        outputs = len(state["state"]["output.bias"])
        check_claimed_size(outputs * frequencies.shape[1], state["state"])
        return Wide(frequencies.clone(), outputs)
    if user_code.get("net") is None and state["layers"]:
        shapes = [layer[:2] for layer in state["layers"] if not isinstance(layer, str)]
        check_claimed_size(sum(max(inputs, 1) * max(outputs, 0) for inputs, outputs in shapes), state["state"])
        return build_layers(state["layers"], next(iter(state["state"].values())).device)
    net = user_object(state, user_code, "net", f"a {state['name']} of the same architecture")
    return copy_module(net)


def _empty_formula(state: State, user_code: UserCode) -> Formula:
    net = user_code.get("net")
    if isinstance(net, Formula):
        function = net.function
    else:
        function = user_object(state["formula"], user_code, "function", f"the curve's function, {state['name']},")
    check_argument_names(function, list(state["state"]))
    parameters = {name: nn.Parameter(torch.zeros_like(value)) for name, value in state["state"].items()}
    return Formula(function, parameters, state["formula"]["numpy"])


@torch.no_grad()
def _fingerprint(network: Network, weights: Tensor, example: Inputs | None) -> Tensor | None:
    """Return the output on made-up rows, which tells apart networks that have the same parameters."""
    is_formula = isinstance(network, FormulaNetwork)
    rows = 97 if is_formula else 2

    def made_up(like: Tensor) -> Tensor:
        counter = torch.arange(rows * like.shape[1:].numel(), device=like.device).view(rows, *like.shape[1:])
        values = counter.double().square().sin()
        if is_formula:  # it may be flat near 0, or undefined below, so the rows span many positive sizes
            if network.rows_interact:  # it may be a solver, which would take for ever over such a span
                return (1 + counter / rows).to(like.dtype)
            sizes = torch.logspace(-12, 12, rows, dtype=values.dtype, device=like.device)
            values = sizes.view(-1, *[1] * (like.ndim - 1)) * (1.5 + values)
        return values.to(like.dtype) if like.is_floating_point() else torch.ones_like(counter, dtype=like.dtype)

    if example is None:
        return None
    try:
        output = network(weights, map_inputs(made_up, example)).flatten()[:1000]
    except Exception:  # a network may refuse such inputs in any way
        return None
    # A formula's largest values must not set the tolerance for all.
    return output.sign() * output.abs().clamp(1e-100, 1e100).log() if is_formula else output
