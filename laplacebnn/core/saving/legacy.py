"""Opens the pickles of earlier releases. Those of 58ee557 hold its internal objects, and not a versioned state.

It takes two steps. `install_old_paths` lets pickle find every class that has since moved or gone: a public class under
its old path, and an inert stand-in for an internal one. Then `upgrade` reads the old attributes, leaves out the
caches, and returns a state of format 1, from which the object is rebuilt as it would be from a file.
"""

import importlib
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import nn

Attributes: TypeAlias = dict[str, Any]


class _Record:
    """Stands in for an internal object, and only holds its attributes."""

    def take(self, rows: slice) -> "_Record":
        """A pickled prediction reaches each of its batches through this method, with all the rows."""
        return self


class _Tuple(tuple):
    """Stands in for a named tuple."""

    def __new__(cls, *items: Any) -> "_Tuple":
        return super().__new__(cls, items)


class _Module(nn.Module):
    """Stands in for a module, so that its tensors appear in its parent's `state_dict`."""


def _postponed_batch(*arguments: Any) -> None:
    raise ValueError("This pickled prediction was too large to be computed at once. Predict again from its posterior.")


_MOVED = object()
#: By old module, what stands for each name in it.
_OLD_PATHS: dict[str, dict[str, Any]] = {
    "core.data": {"Batch": _Tuple},
    "core.shard": {"Shard": _MOVED},
    "curvature.blocks": dict.fromkeys(["DenseBlock", "Jacobian", "LayerBlock"], _Record),
    "curvature.blockwise": dict.fromkeys(["Blockwise", "BlockwiseFactor", "Diagonal", "Kronecker"], _Record)
    | {"Basis": _Tuple},
    "curvature.dual": dict.fromkeys(["Dual", "DualFactor"], _Record),
    "curvature.expansion": {"Expansion": _Record},
    "curvature.full": dict.fromkeys(["Full", "FullFactor"], _Record),
    "curvature.jacobians": {"Cost": _Tuple, "Jacobians": _Record},
    "curvature.layers": dict.fromkeys(["Convolution", "Linear", "Norm"], _Record),
    "curvature.lowrank": {"LowRank": _MOVED, "Truncated": _Record},
    "curvature.sources": dict.fromkeys(["EmpiricalFisher", "Exact", "Source"], _Record) | {"SampledFisher": _MOVED},
    "estimators.tables": {"Scaling": _Tuple},
    "laplace.posterior": {"Report": _Record},
    "laplace.reestimation": {"Evidence": _MOVED, "Round": _MOVED},
    "mcmc.posterior": {"Health": _MOVED},
    "model.classification": dict.fromkeys(["Bernoulli", "Categorical"], _MOVED),
    "model.counts": {"Poisson": _MOVED},
    "model.likelihood": {"Likelihood": _MOVED, "Misfit": _Record},
    "model.network": dict.fromkeys(["Network", "ParameterSlice", "Slot"], _Record),
    "model.prior": {"Groups": _Record, "Prior": _MOVED},
    "model.support": {"Support": _Record, "Range": _Tuple, "_Block": _Tuple},
    "model.regression": dict.fromkeys(["Gaussian", "HeteroscedasticGaussian", "StudentT"], _MOVED),
    "optimize.frame": {"Frame": _Module},
    "optimize.optimizers": dict.fromkeys(["Adam", "CG", "LBFGS"], _MOVED),
    "prediction.classes": dict.fromkeys(["BernoulliForecast", "CategoricalForecast"], _Record),
    "prediction.forecast": {"Calibration": _MOVED, "Forecast": _Record},
    "prediction.heteroscedastic": {"HeteroscedasticForecast": _Record},
    "prediction.normal": {"NormalForecast": _Record},
    "prediction.predict": dict.fromkeys(["_mixed", "_unchanged"], _postponed_batch),
    # Release 7220559 pickled results as states, but named the options and networks that users pickled on their own.
    "laplace.evidence": {"Evidence": _MOVED, "Round": _MOVED},
    "likelihoods.calibration": {"Calibration": _MOVED},
    "likelihoods.statistics": {"LossStatistics": _Record},
    "model.formula": {"Formula": _MOVED},
    "model.mlp": {"mlp": _MOVED},
    "model.named_priors": {"Bounded": _MOVED},
    "model.subsets": {"MostUncertain": _MOVED},
    "model.wide": {"Wide": _MOVED, "wide": _MOVED},
}


def install_old_paths(moved: Mapping[str, Any]) -> None:
    """Make the old paths importable. `moved` has the classes that live on elsewhere, by their old names."""
    for path, names in _OLD_PATHS.items():
        full_path = f"laplacebnn.{path}"
        if full_path not in sys.modules:
            sys.modules[full_path] = types.ModuleType(full_path)
            parent, _, child = full_path.rpartition(".")
            setattr(importlib.import_module(parent), child, sys.modules[full_path])
        for name, stand_in in names.items():
            setattr(sys.modules[full_path], name, moved[name] if stand_in is _MOVED else stand_in)


def upgrade(kind: str, old: Attributes) -> dict[str, Any] | None:
    """Return the state of an object of this kind, given its old attributes. None means that they serve as they are.

    pickle builds the inner objects first, so any model or posterior among the attributes is already upgraded.
    """
    upgrade_kind = _UPGRADES.get(kind)
    return None if upgrade_kind is None else upgrade_kind(old)


def _model(old: Attributes) -> Attributes:
    network = vars(old["_function"])
    module = network["module"]
    tensors = module.state_dict()
    has_new_weights = False
    # The module has the starting weights, and `_weights` the fitted ones.
    for slot in network["slots"] if "_weights" in old else ():
        value = old["_weights"][slot.span]
        if slot.index is not None:
            value = slot.value.flatten().index_copy(0, slot.index, value)
        value = value.view(slot.value.shape)
        has_new_weights |= not torch.equal(value, slot.value)
        tensors.update(dict.fromkeys(slot.names, value))
    state = {
        "name": type(module).__name__,
        "layers": None,
        "net": module,
        "state": tensors,
        "double": network["dtype"] == torch.float64,
        "trainable": network["trainable"],
        "free": {slot.names[0]: slot.index for slot in network["slots"]},
        "class_dim": network["class_dim"],
        "example": old["_example"],
        "fingerprint": None,
        "likelihood": old["likelihood"],
        "prior": old["prior"],
        "columns": old["_columns"],
        "replicated": old["replicated"],
    }
    if old["_unsettled"] is not None:
        unrestricted, prior = old["_unsettled"]
        state["guess"] = (unrestricted.to_state(), prior is not None and not has_new_weights)
    return state


def _density(old: Attributes) -> Attributes:
    arguments = {name: old[name] for name in ("log_prob", "support", "factors")}
    return {"dim": old["dim"], "arguments": arguments, "starts": old["_starts"]}


def _posterior(old: Attributes) -> Attributes:
    return {"model": old["model"].to_state(), "seconds": old.get("_seconds")}


def _curvature(old: Attributes) -> Attributes:
    if "matrices" in old:
        return {"form": "full", "matrices": old["matrices"], "indefinite": old["indefinite"]}
    if "pieces" in old:
        blocks = [_values(piece, "squares", "outputs", "inputs", "count") for piece in old["pieces"]]
        return {"blocks": blocks, "description": old["description"]}
    jacobian = old["rows"]
    blocks = [_values(block, "values", "a", "g") for block in jacobian.blocks]
    return {"form": "dual", "blocks": blocks, "shape": (jacobian.rows, jacobian.count)}


def _values(record: _Record, *names: str) -> list[Any]:
    """Return those of the named attributes that `record` has."""
    return [vars(record)[name] for name in names if name in vars(record)]


def _laplace(old: Attributes) -> Attributes:
    expansion = old["_state"]
    return _posterior(old) | {
        "method": old["_method"],
        "fast_layers": [layer.name for layer in expansion.curvature.jacobians.layers],
        "curvature": _curvature(vars(expansion.curvature)),
        "misfit": _values(expansion.misfit, "total", "count", "squares"),
        "spectral": expansion.spectral,
        "report": vars(old["_report"]),
        "history": old["history"],
        "recalled": old["_report"].recalled,
    }


def _run(old: Attributes) -> Attributes:
    return {"converged": old["converged"], "history": torch.tensor(old["history"], dtype=torch.float64, device="cpu")}


def _density_laplace(old: Attributes) -> Attributes:
    return _posterior(old) | _run(old) | {"centre": old["_frame"].centre, "root": old["_frame"].root}


def _svgd(old: Attributes) -> Attributes:
    return _posterior(old) | _run(old) | {"points": old["_points"]}


def _hmc(old: Attributes) -> Attributes:
    draws = old["_points"].unflatten(0, (old["_chains"], -1))
    return _posterior(old) | _run(old) | {"draws": draws, "health": old["health"]._asdict()}


def _vi(old: Attributes) -> Attributes:
    q = old["_q"]
    state = {"family": old["family"], "state": q.state_dict(), "centre": old["_centre"], "elbo": old["final_elbo"]}
    if vars(q).get("base") is not None:
        state |= {"base": None, "user_code": {"base": vars(q.base)["given"]}}
    return _posterior(old) | _run(old) | state


def _vae(old: Attributes) -> Attributes:
    options = dict(vars(old["options"]))
    modules = {name: options.pop(name) for name in ("encoder", "decoder")}
    own = {name: module for name, module in modules.items() if module is not None}
    network = old["network"]
    return (
        _run(old)
        | own
        | {
            "options": options,
            "own": list(own),
            "trained_modules": {name: getattr(network, name) for name in own},
            "shape": tuple(network.shape),
            "columns": old["columns"],
            "state": network.state_dict(),
        }
    )


def _likelihood_free(old: Attributes) -> Attributes:
    fitted = old["_state"]
    return {"sizes": fitted.sizes, "state": fitted.state_dict(), "mean": old["_mean"], "prior": old["prior"]}


def _predictive(old: Attributes) -> Attributes:
    forecasts = [vars(compute()) for _, compute in old["_chunks"]]
    batches = [(f["centre"], f["covariance"], f["calibration"], f.get("betas")) for f in forecasts]
    return {
        "likelihood": old["_likelihood"],
        "batches": batches,
        "example": old["_example"],
        "progress": old["_progress"],
    }


def _committee(old: Attributes) -> Attributes | None:
    if "posteriors_" not in old:
        return None
    others = dict(old)
    others.pop("_sklearn_version", None)
    members = [posterior.to_state() for posterior in others.pop("posteriors_")]
    fitted = {name: others.pop(f"_{name}") for name in ("inputs", "targets") if f"_{name}" in others}
    return {"options": {}, "fitted": fitted, "members": members, "other_attributes": others}


_UPGRADES: dict[str, Callable[[Attributes], Attributes | None]] = {
    "model": _model,
    "density": _density,
    "laplace": _laplace,
    "density_laplace": _density_laplace,
    "svgd": _svgd,
    "hmc": _hmc,
    "vi": _vi,
    "vae": _vae,
    "likelihood_free": _likelihood_free,
    "predictive": _predictive,
    "BayesianMLPRegressor": _committee,
    "BayesianMLPClassifier": _committee,
}
