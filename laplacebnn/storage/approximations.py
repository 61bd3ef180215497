"""The results of VI, SVGD and HMC, and of the methods that have no `Model`, as plain values."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from laplacebnn.laplace.density import DensityLaplace
from laplacebnn.mcmc.posterior import ChainDiagnostics, HMCPosterior
from laplacebnn.model.density import Density
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.storage.models import fill, passed_back
from laplacebnn.variational.flows import FlowApproximation
from laplacebnn.variational.likelihood_free import FittedState, LikelihoodFreePosterior
from laplacebnn.variational.posterior import VariationalPosterior
from laplacebnn.variational.refining import GivenBase
from laplacebnn.variational.svgd import SVGDPosterior
from laplacebnn.variational.training import Run
from laplacebnn.variational.vae import VAE, FittedVAE

Saved = dict[str, Any]
Own = Mapping[str, Any]


def _describe_run(result: Any) -> Saved:
    return {"converged": result.converged, "history": torch.tensor(result.history, dtype=torch.float64, device="cpu")}


def _run(saved: Saved) -> Run:
    return Run(tuple(saved["history"].tolist()), saved["converged"])


def describe_density_laplace(posterior: DensityLaplace) -> Saved:
    return {**_describe_run(posterior), "centre": posterior._frame.centre, "root": posterior._frame.root}


def restored_density_laplace(saved: Saved, model: Density) -> DensityLaplace:
    return DensityLaplace(model, Whitening(saved["centre"], saved["root"]), saved["converged"], _run(saved).history)


def describe_svgd(posterior: SVGDPosterior) -> Saved:
    return {**_describe_run(posterior), "points": posterior._points}


def restored_svgd(saved: Saved, model: Any) -> SVGDPosterior:
    return SVGDPosterior(model, saved["points"], saved["converged"], _run(saved).history)


def describe_hmc(posterior: HMCPosterior) -> Saved:
    draws = posterior._points.unflatten(0, (posterior._chains, -1))
    return {**_describe_run(posterior), "draws": draws, "health": posterior.health._asdict()}


def restored_hmc(saved: Saved, model: Any) -> HMCPosterior:
    return HMCPosterior(
        model, saved["draws"], ChainDiagnostics(**saved["health"]), saved["converged"], _run(saved).history
    )


def given_base(posterior: VariationalPosterior) -> Any:
    base = getattr(posterior._q, "base", None)
    return base and base.given


def describe_vi(posterior: VariationalPosterior) -> Saved:
    fitted = {"state": posterior._q.state_dict(), "centre": posterior._centre, "elbo": posterior.final_elbo}
    return {**_describe_run(posterior), "family": posterior.family, **fitted}


def restored_vi(saved: Saved, model: Any, base: Any = None) -> VariationalPosterior:
    state, ranges = saved["state"], model.space.ranges if isinstance(model, Density) else []
    q = saved["family"].build(Whitening(state["frame.centre"], state["frame.root"]), ranges)
    fill(q, state, "density" if isinstance(model, Density) else "net")
    if base is not None and isinstance(q, FlowApproximation):
        q.base = GivenBase(base, model, saved["centre"])
    return VariationalPosterior(model, saved["family"], q, saved["centre"], _run(saved), saved["elbo"])


def describe_vae(fitted: FittedVAE) -> Saved:
    options = {field.name: getattr(fitted.options, field.name) for field in dataclasses.fields(VAE)}
    own = [part for part in ("encoder", "decoder") if options.pop(part) is not None]
    layout = {"shape": tuple(fitted.network.shape), "columns": fitted.columns, "state": fitted.network.state_dict()}
    return {**_describe_run(fitted), "options": options, "own": own, **layout}


def restored_vae(saved: Saved, own: Own) -> FittedVAE:
    options = VAE(**saved["options"], **{part: passed_back(own, part, f"your {part}") for part in saved["own"]})
    like = saved["state"]["centre"]
    network = options._build_network(saved["shape"], like.dtype, like.device)
    fill(network, saved["state"], "= or ".join(saved["own"]))
    return FittedVAE(options, network, *_run(saved), saved["columns"])


def describe_likelihood_free(posterior: LikelihoodFreePosterior) -> Saved:
    return {"sizes": posterior._state.sizes, "state": posterior._state.state_dict(), "mean": posterior.mean}


def restored_likelihood_free(saved: Saved, own: Own) -> LikelihoodFreePosterior:
    state = FittedState(**saved["sizes"])
    state.load_state_dict(saved["state"])
    posterior = LikelihoodFreePosterior(passed_back(own, "prior", "the prior"), state)
    if not ((posterior.mean - saved["mean"].cpu()).abs() <= 0.1 * posterior.std).all():
        raise ValueError("prior= is not the prior that was fitted with: its support differs.")
    return posterior
