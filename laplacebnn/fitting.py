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
from laplacebnn.diagnostics.serial import DependenceWarning
from laplacebnn.evidence.loop import Evidence
from laplacebnn.evidence.uncertainty import Uncertainty
from laplacebnn.laplace.method import Laplace
from laplacebnn.laplace.posterior import LaplacePosterior
from laplacebnn.laplace.subnetwork import with_subnetwork_chosen
from laplacebnn.likelihoods.noise import has_default_beta
from laplacebnn.model.adapting import read_adapted, takes_defaults
from laplacebnn.model.base import BaseModel
from laplacebnn.model.joints import cached_for_sampling
from laplacebnn.model.model import Model
from laplacebnn.priors.likelihood_prior import LikelihoodPrior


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
                model = _for_sampling(model, data, method, progress)
        elif isinstance(model, Model):
            model = model.changed(likelihood_prior=None, held_dofs=())
        posterior = method.run(model, data, progress)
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


def _for_sampling(model: Model, data: Any, method: Method, progress: bool) -> Model:
    """Return the model for a method that tunes nothing. It starts from the evidence's choice of what was left open.

    A network is standardised if no alpha was given.
    """
    is_curve = not model.defaults.unit_scale
    was_estimated = model.noise_dof < math.inf or "beta" in model.sampled_names
    chooses_beta = was_estimated or (has_default_beta(model.likelihood) and (is_curve or not method.chooses_beta))
    has_default_alpha = takes_defaults(model) and model.prior.alpha_is_default
    model = model.changed(likelihood_prior=None, noise_dof=math.inf)
    if not (is_curve or chooses_beta or model.likelihood.tuned_parameters):
        if not has_default_alpha or model.is_adapted:
            return model
        with collect_warnings():  # the method reads the rows again, and warns of them
            return read_adapted(model, data, cached_for_sampling).model.in_user_units()
    fixed = ("beta",) * (not chooses_beta) + ("alpha",) * (not is_curve and not has_default_alpha)
    laplace = Laplace(structure="full" if is_curve else "auto", tune=Evidence(fixed=fixed))
    with collect_warnings() as collected:
        fitted = laplace.fit_rows(model, data, progress)
    for message, category in collected:
        if category is DependenceWarning:  # the rest are about Laplace's approximation, which was not asked for
            warn(message, category)
    result = _with_uncertain_likelihood(fitted, samples_beta=chooses_beta and not method.chooses_beta)
    # The evidence can all but switch a network off, which a sampler need not. A wide one's alpha has y's units.
    return result if is_curve or model.defaults.start else result.replace(alpha=model.alpha)


def _with_uncertain_likelihood(fitted: LaplacePosterior, samples_beta: bool) -> Model:
    """Return the fitted model, with how to treat each parameter of its likelihood: sample, integrate out or hold it.

    A network's beta is held, as in Laplace's predictive, unless the weights depend on it.
    """
    model = fitted.model
    names = list(model.likelihood.tuned_parameters)
    uncertainty = fitted.info.uncertainty
    is_curve = not model.defaults.unit_scale
    if samples_beta:
        if is_curve and uncertainty is None and len(model.betas) == 1:
            model = model.changed(noise_dof=fitted.info.noise_dof)
        elif is_curve or (uncertainty is not None and uncertainty.slopes is not None):
            names.append("beta")
        else:
            root = (uncertainty or Uncertainty.of_betas(fitted.quadratic)).root
            model = model.changed(held_dofs=tuple((2 / root.square().sum(1)).tolist()))
    prior = LikelihoodPrior.of(model.likelihood, names, fitted.info.typical_sigma)
    return model.changed(likelihood_prior=prior if names else None)
