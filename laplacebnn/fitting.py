"""The one entry point for inference."""

import math
import time
from typing import Any

from laplacebnn.checking import check
from laplacebnn.core.errors import collect_warnings, warn
from laplacebnn.core.posterior import Method, Posterior
from laplacebnn.core.random import redirected_if_foreign, seeded
from laplacebnn.core.runtime import differentiable
from laplacebnn.data.distributed import check_agreement, synchronized
from laplacebnn.evidence.loop import Evidence
from laplacebnn.laplace.method import Laplace
from laplacebnn.laplace.subnetwork import with_subnetwork_chosen
from laplacebnn.likelihoods.noise import has_default_beta
from laplacebnn.model.adapting import read_adapted, takes_defaults
from laplacebnn.model.base import BaseModel
from laplacebnn.model.joints import cached_for_sampling
from laplacebnn.model.model import Model


def fit(
    model: BaseModel,
    data: Any = None,
    method: Method | None = None,
    *,
    seed: int | None = 0,
    progress: bool = True,
) -> Any:
    """Infer a model's weights from data.

    Parameters
    ----------
    model : Model or Density
        The network or function with its likelihood and prior, or a log density.
    data : (x, y), a re-iterable of such batches, or a Shard of either
        Tensors, arrays or data frames. x may be a tuple or a dict of inputs. A `Density` takes none.
    method : Laplace, VI, SVGD or HMC, default Laplace()
        How to approximate p(w | x, y), which is proportional to p(y | x, w) p(w).
    seed : int or None
        The same seed gives the same result. None draws from torch's global generator.
    progress : bool
        Show a bar once the fit has lasted more than a moment.

    Returns
    -------
    Posterior
        The method's own kind. The model, its network and the data are left as they were.

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> y = (2 * x).sin() + 0.1 * (40 * x).cos()
    >>> model = lb.Model(lb.mlp(1, 3, 1, seed=0))
    >>> post = lb.fit(model, (x, y))
    >>> post.converged
    True
    >>> post.predictive(x[:5]).std.shape
    torch.Size([5, 1])
    """
    if not isinstance(model, BaseModel):
        raise TypeError(f"model must be a lb.Model, but it is a {type(model).__name__}. Pass lb.Model(network).")
    method = Laplace() if method is None else method
    if not isinstance(method, Method):
        raise TypeError(
            f"method must be an object such as lb.Laplace(), not a {type(method).__name__}. "
            "Inputs and targets go together, as in fit(model, (x, y))."
        )
    started = time.perf_counter()
    with differentiable(), synchronized(data, seed, model.device, method), redirected_if_foreign(method):
        if isinstance(model, Model):
            model = with_subnetwork_chosen(model, data, progress)
        method.check_model(model)
        if isinstance(model, Model) and not isinstance(method, Laplace):
            # A loader draws from the generator, which must not make the fit differ from one on tensors.
            with seeded(0, model.device):
                is_curve = not model.defaults.unit_scale
                model = _at_mode(model, data, progress) if is_curve else _suited_to_data(model, data, method, progress)
        posterior = method.run(model, data, progress)
        if isinstance(model, Model) and not isinstance(method, Laplace):
            _check_held(model, method)
        if data is not None:
            check_agreement(data, posterior.model.weights)
        if _is_checked(posterior, method):
            report = check(posterior)
            if report.judged and not report.ok:
                warn(f"The approximation fails its check. {report.verdict}")
    posterior.provenance.seconds = time.perf_counter() - started
    return posterior


def _is_checked(posterior: Posterior, method: Method) -> bool:
    """Return whether a fit ends in `check`. One that did not converge has warned already.

    Laplace has a quicker test of its own for a curve, which examines each parameter's profile.
    """
    model = posterior.model
    if not isinstance(model, Model):
        return posterior.converged
    return posterior.converged and "approximation" in model.defaults.checks and not isinstance(method, Laplace)


def _check_held(model: Model, method: Method) -> None:
    if names := model.likelihood.tuned_parameters:
        warn(
            f"{type(method).__name__} holds {', '.join(names)} at the value in {model.likelihood!r}, so its error bars "
            "take that as known. Laplace estimates it, and allows for its uncertainty."
        )


def _at_mode(model: Model, data: Any, progress: bool) -> Model:
    """Return a curve at its mode, for a method that tunes nothing. If no beta was given, the evidence chooses it."""
    chooses_beta = has_default_beta(model.likelihood) or model.noise_dof < math.inf
    fixed = (*model.likelihood.tuned_parameters, *(() if chooses_beta else ("beta",)))
    with collect_warnings():  # they are about Laplace's approximation, which is not the one asked for
        laplace: Any = Laplace(tune=Evidence(fixed=fixed)).run(model, data, progress)
    return laplace.model.changed(noise_dof=laplace.info.noise_dof)


def _suited_to_data(model: Model, data: Any, method: Method, progress: bool) -> Model:
    """Return a network for a method that tunes nothing: standardised if no alpha was given, and with a noise level.

    If no beta was given, the evidence chooses it, and the method starts from that fit's weights.
    """
    has_default_alpha = takes_defaults(model) and model.prior.alpha_is_default
    if has_default_beta(model.likelihood) and not method.chooses_beta:
        fixed = (*model.likelihood.tuned_parameters, *(() if has_default_alpha else ("alpha",)))
        with collect_warnings():  # they are about Laplace's approximation, which is not the one asked for
            fitted = Laplace(structure="auto", tune=Evidence(fixed=fixed)).run(model, data, progress).model
        # The evidence can all but switch a network off, which a sampler need not. A wide one's alpha has y's units.
        return fitted if model.defaults.start else fitted.replace(alpha=model.alpha)
    if not has_default_alpha or model.is_adapted:
        return model
    with collect_warnings():  # the method reads the rows again, and warns of them
        return read_adapted(model, data, cached_for_sampling).model.in_user_units()
