"""`save` and `load`."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from laplacebnn.core.devices import CPU
from laplacebnn.core.runtime import differentiable, seeded
from laplacebnn.curvature.structures.low_rank import LowRank
from laplacebnn.curvature.types import SampledFisher
from laplacebnn.laplace.density import DensityLaplace
from laplacebnn.laplace.method import Laplace
from laplacebnn.laplace.posterior import LaplacePosterior
from laplacebnn.laplace.updates import Evidence
from laplacebnn.mcmc.posterior import HMCPosterior
from laplacebnn.model.density import Density
from laplacebnn.model.prior import Prior
from laplacebnn.optimize.adam import CG, LBFGS, Adam
from laplacebnn.prediction.forecast import Calibration
from laplacebnn.storage import approximations as drawn
from laplacebnn.storage import container
from laplacebnn.storage.laplace import describe_laplace, restored_laplace
from laplacebnn.storage.models import LIKELIHOODS, describe_model, passed_back, restored_model
from laplacebnn.variational import FullRank, GaussianProcess, Hierarchical, MeanField, Planar, Radial
from laplacebnn.variational.likelihood_free import LikelihoodFreePosterior
from laplacebnn.variational.posterior import VariationalPosterior
from laplacebnn.variational.svgd import SVGDPosterior
from laplacebnn.variational.vae import FittedVAE

_OPTIONS = (Laplace, Evidence, LowRank, SampledFisher, CG, LBFGS, Adam, Prior, Calibration)
_FAMILIES = (MeanField, FullRank, Planar, Radial, Hierarchical, GaussianProcess)
#: The only classes that a file can name. They are built from their public keywords.
CLASSES: dict[str, type] = {kind.__name__: kind for kind in (*_OPTIONS, *_FAMILIES, *LIKELIHOODS)}
#: By name in the file: the class, how to describe one, and how to restore it, given its model or the user's code.
KINDS: dict[str, tuple[type, Callable[..., Any], Callable[..., Any]]] = {
    "laplace": (LaplacePosterior, describe_laplace, restored_laplace),
    "density_laplace": (DensityLaplace, drawn.describe_density_laplace, drawn.restored_density_laplace),
    "vi": (VariationalPosterior, drawn.describe_vi, drawn.restored_vi),
    "svgd": (SVGDPosterior, drawn.describe_svgd, drawn.restored_svgd),
    "hmc": (HMCPosterior, drawn.describe_hmc, drawn.restored_hmc),
    "vae": (FittedVAE, drawn.describe_vae, drawn.restored_vae),
    "likelihood_free": (LikelihoodFreePosterior, drawn.describe_likelihood_free, drawn.restored_likelihood_free),
}
ESTIMATORS = ("BayesianMLPRegressor", "BayesianMLPClassifier", "LDA")


def _kind(result: Any) -> str | None:
    return next((name for name, (kind, *_) in KINDS.items() if type(result) is kind), None)


def _describe(result: Any) -> dict[str, Any]:
    if type(result).__name__ in ESTIMATORS and type(result).__module__.startswith("laplacebnn."):
        from laplacebnn.storage.estimators import describe_estimator  # scikit-learn is slow to load

        return {"kind": type(result).__name__, **describe_estimator(result, _describe)}
    if (kind := _kind(result)) is None:
        raise TypeError(
            f"save takes the result of a fit, or one of our fitted estimators, not a {type(result).__name__}."
        )
    saved = {"kind": kind, **KINDS[kind][1](result)}
    if hasattr(result, "model"):
        saved |= {"model": describe_model(result.model), "seconds": result._seconds}
    if kind == "vi" and (base := drawn.given_base(result)) is not None:
        saved["base"] = _describe(base) if _kind(base) and hasattr(base, "model") else None
    return saved


def _restored(own: dict[str, Any], saved: dict[str, Any]) -> Any:
    if saved["kind"] in ESTIMATORS:
        from laplacebnn.storage.estimators import restored_estimator

        return restored_estimator(saved["kind"], saved, partial(_restored, own))
    restore = KINDS[saved["kind"]][2]
    if "model" not in saved:
        return restore(saved, own)
    if "base" in saved:
        base = _restored(own, saved["base"]) if saved["base"] else passed_back(own, "base", "the flow's base")
        restore = partial(restore, base=base)
    posterior = restore(saved, restored_model(saved["model"], own))
    posterior._seconds = saved["seconds"]
    return posterior


def save(result: Any, path: str | os.PathLike) -> None:
    """Write any method's posterior, a fitted estimator or a topic model to one safetensors file, atomically."""
    if isinstance(result, str | os.PathLike):
        raise TypeError("The path comes second, as in save(posterior, path).")
    with differentiable():
        container.write(_describe(result), path, CLASSES)


def load(
    path: str | os.PathLike,
    *,
    net: nn.Module | None = None,
    likelihood: Any = None,
    density: Density | None = None,
    base: Any = None,
    encoder: nn.Module | None = None,
    decoder: nn.Module | None = None,
    prior: Any = None,
) -> Any:
    """Read what `save` wrote. No code is run from the file, so your own code is passed back, and is not changed.

    Parameters
    ----------
    net : torch.nn.Module, optional
        A network that `mlp` does not build. Its weights come from the file. The result is on its device, or the CPU.
    likelihood, density : optional
        Your own `Likelihood`, or the `Density`.
    base, encoder, decoder, prior : optional
        A flow's base that is not one of our posteriors, a VAE's own modules, or the prior of likelihood-free VI.
    """
    own = {"net": net, "likelihood": likelihood, "density": density, "base": base, "prior": prior}
    own |= {"encoder": encoder, "decoder": decoder}
    places = [
        value.device for part in (net, encoder, decoder) if isinstance(part, nn.Module) for value in part.parameters()
    ]
    device = density.device if isinstance(density, Density) else next(iter(places), CPU)
    # Building a module draws weights, which must not move the user's generator.
    with differentiable(), seeded(0, device):
        try:
            return _restored(own, container.read(path, CLASSES, device))
        except (KeyError, IndexError) as error:
            raise ValueError(f"{path} is not a valid laplacebnn file: it has no entry or class {error}.") from error
