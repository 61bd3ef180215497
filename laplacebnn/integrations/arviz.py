"""A posterior's draws as ArviZ's data."""

import math
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.memory import batch_rows, check_memory
from laplacebnn.core.posterior import Posterior
from laplacebnn.core.random import redirected, seeded
from laplacebnn.core.runtime import differentiable
from laplacebnn.curvature.structures.named import NamedPrecision
from laplacebnn.data.batch import Batch
from laplacebnn.data.targets import join
from laplacebnn.laplace.posterior import LaplacePosterior
from laplacebnn.likelihoods.general.coordinates import LikelihoodCoordinates
from laplacebnn.likelihoods.general.drawn import DrawnTerms
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.likelihoods.noise import target_transform
from laplacebnn.mcmc.posterior import HMCPosterior
from laplacebnn.model.problem import Problem
from laplacebnn.networks.batched import BatchedNetwork
from laplacebnn.networks.units import SameUnits
from laplacebnn.prediction.draws import Draws
from laplacebnn.prediction.sampled import EmpiricalPosterior
from laplacebnn.variational.svgd import SVGDPosterior

#: The draws of a method that has no chains, and how many values of an estimated beta they share.
DRAWS = 4000
BETAS = 200


@differentiable()
def to_arviz(posterior: Any, data: Any = None) -> Any:
    """Return the posterior's draws by chain and by name, for `az.summary`, `az.plot_trace` and `az.loo`.

    HMC gives its chains and its `sample_stats`, and SVGD its particles as one chain. The other methods give
    independent draws, whose R-hat and effective sample size say nothing about the approximation: use `check` for that.
    Each draw has its own parameters of the likelihood, and for a curve its own beta, so that `az.loo` counts them.

    Parameters
    ----------
    posterior : a result of `fit`
    data : optional
        Rows whose pointwise `log_likelihood` and `observed_data` to include, as "y", in their own order. For `az.loo`
        they are the training rows.

    Returns
    -------
    arviz.InferenceData, or from ArviZ 1.0 on its DataTree

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> y = 2 * x + 0.1 * torch.sin(50 * x)
    >>> line = lb.curve(lambda x, slope, offset: slope * x + offset, {"slope": 1.0, "offset": 0.0})
    >>> post = lb.fit(line, (x, y))
    >>> lb.to_arviz(post).posterior["slope"].shape
    (4, 1000)
    """
    try:
        import arviz
    except ImportError as error:
        raise ImportError("to_arviz needs ArviZ. Install it with: pip install arviz") from error
    if not isinstance(posterior, Posterior):
        raise TypeError(f"to_arviz needs a result of lb.fit, not a {type(posterior).__name__}.")
    model = posterior.model
    if data is not None and not model.has_predictive:
        raise ValueError("A Density has no rows, and so no pointwise log-likelihood. Leave data out.")
    if data is not None:
        posterior.require_independent_rows("A pointwise log-likelihood")
    chains = (len(posterior.draws) if isinstance(posterior, HMCPosterior) else 4, -1)
    chains = (1, -1) if isinstance(posterior, SVGDPosterior) else chains
    if model.has_predictive:
        draws = _draws(posterior)
        by_name = {**draws.coordinates.named_values(draws.points), **model.by_name(draws.weights)}
    elif isinstance(posterior, EmpiricalPosterior):
        by_name = model.named_values(model.constrain(posterior.points_and_log_q(DRAWS)[0])[0])
    else:
        by_name = model.named_values(posterior.sample(DRAWS, seed=0))
    groups = {"posterior": {name: values.unflatten(0, chains) for name, values in by_name.items()}}
    if isinstance(posterior, HMCPosterior) and posterior.statistics:
        groups["sample_stats"] = posterior.statistics
    if data is not None:
        with seeded(0, model.device):
            log_likelihood, observed = _pointwise(posterior, draws, Problem(model, data).require_independent_rows())
        groups["log_likelihood"] = {"y": log_likelihood.unflatten(0, chains)}
        groups["observed_data"] = {"y": observed}
    arrays: Any = {
        group: {name: own.cpu().numpy().copy() for name, own in named.items()} for group, named in groups.items()
    }
    return arviz.from_dict(**arrays) if arviz.__version__.startswith("0.") else arviz.from_dict(arrays)


def _draws(posterior: Any) -> Draws:
    """Return a `Model`'s draws, chain after chain."""
    if isinstance(posterior, EmpiricalPosterior):
        return posterior.every_draw()
    model = posterior.model
    is_laplace = isinstance(posterior, LaplacePosterior)
    if not (is_laplace and posterior.info.noise_dof < math.inf and not model.likelihood.tuned_parameters):
        return posterior.joint_draws(DRAWS, 0)
    precision = posterior.marginal.precision
    assert isinstance(precision, NamedPrecision)
    with seeded(0, model.device):
        weights, scales = precision.sample_with_tails(DRAWS, posterior.info.noise_dof, BETAS)
    coordinates = LikelihoodCoordinates(model.likelihood, ["beta"], model.device)
    return Draws(weights.to(model.dtype), coordinates.start - 2 * scales.log()[:, None], coordinates)


@torch.no_grad()
def _pointwise(posterior: Posterior, draws: Draws, problem: Problem) -> tuple[Tensor, Tensor]:
    """Return ln p(y | w) [S, N] of each row under each draw, and the targets. A row of weight 0 is left out."""
    model = problem.model
    weights, points, coordinates = draws
    rows = problem.data.expected_rows or 0
    check_memory(24 * len(weights) * rows, model.device, f"The log-likelihood of {rows:,} rows", "Pass fewer.")
    network = BatchedNetwork(model.function, model.weights, problem.example_batch.x, problem.row_numel)

    def log_probs(batch: Batch) -> Tensor:
        if isinstance(posterior, LaplacePosterior) and problem.has_hidden_units:  # as its predictive does
            outputs = posterior.linearised.joint(batch.x).at((model.unit_map or SameUnits()).unconstrain(weights)[0])
        else:
            outputs = network(weights, batch.x)
        if coordinates.names:
            drawn = DrawnTerms(coordinates, problem.example_output, problem.example_batch.y)
            return drawn.log_prob(outputs, batch.y, points)
        terms = terms_of(model.likelihood, batch.y.repeated(len(outputs)))
        return terms.log_prob(outputs.flatten(0, 1)).view(len(outputs), -1).double()

    step = batch_rows(len(weights) * problem.example_output[0].numel(), model.device)
    batches = list(problem.data.batches(step))
    y = join([batch.y for batch in batches])
    kept = y.row_weights > 0
    log_likelihood = torch.cat(list(map(log_probs, batches)), 1)[:, kept]
    if posterior.model.noise_dof < torch.inf:
        at_no_error = terms_of(model.likelihood, y).log_prob(target_transform(model.likelihood).inv(y.values))
        log_likelihood = _with_drawn_beta(log_likelihood, at_no_error[kept], y.entry_weights[kept].flatten(1).sum(1))
    return log_likelihood, y.values[kept].squeeze(-1)


def _with_drawn_beta(log_likelihood: Tensor, at_no_error: Tensor, counts: Tensor) -> Tensor:
    """Give each draw of a fit that integrated beta out a beta of its own, from its Gamma conditional (PRML 2.150)."""
    squares = at_no_error - log_likelihood
    with redirected():
        ratios = torch.distributions.Gamma(counts.sum() / 2, squares.sum(1, keepdim=True)).sample()
    return at_no_error + counts / 2 * ratios.log() - ratios * squares
