"""Re-estimating a likelihood's parameters where PRML 5.180 does not apply: with a sigma, limits or a dispersion.

At fixed weights, the evidence's derivative in a parameter t is d ln p(y | w)/dt - tr(A^-1 dH/dt) / 2. The trace is a
sum over the rows of the output's variance times the change in the row's curvature, so one pass gives both terms.
"""

import torch
from torch import Tensor

from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.batch import Batch
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.general.hessian_sqrt import DiagonalSqrt, HessianSqrt, hessian_blocks
from laplacebnn.likelihoods.general.reestimation import StencilStep, beta_ceiling, sigma_sums, slope
from laplacebnn.likelihoods.general.terms import Terms
from laplacebnn.model.problem import Problem
from laplacebnn.prediction.linearised import Linearised
from laplacebnn.prediction.route import Route


def names_without_formula(quadratic: LocalQuadratic, fixed: tuple[str, ...]) -> list[str]:
    """Return the likelihood's parameters that are not fixed, and that only a pass over the rows can re-estimate."""
    likelihood = quadratic.model.likelihood
    names = list(likelihood.tuned_parameters)
    if likelihood.has_beta and not quadratic.statistics.hold_at_any_beta:
        names.append("beta")
    return [name for name in names if name not in fixed]


def reestimate(quadratic: LocalQuadratic, problem: Problem, names: list[str]) -> tuple[Likelihood, Tensor]:
    """Take one Newton step on each named parameter. Return the new likelihood, and a guess of its `curvature_scale`."""
    model = quadratic.model
    stencils = [StencilStep(model.likelihood, name, model.device) for name in names]
    linearised = Linearised(quadratic)
    route = Route.of_problem(quadratic, problem)

    def term(batch: Batch) -> list[Tensor]:
        mixture = linearised.outputs(batch.x, route)
        assert mixture.covariances is not None
        output = mixture.means[0].double()
        covariance = mixture.covariances[0].double()
        sums = [sigma_sums(batch.y)]
        for stencil in stencils:
            trials = stencil.terms(batch.y)
            sums.append(stencil.by_value(torch.stack([terms.log_prob_by_beta(output) for terms in trials])))
            sums.append(stencil.by_value(torch.stack([_trace(terms, output, covariance) for terms in trials])))
        return sums

    with torch.no_grad():
        sigmas, *sums = problem.data.sum(term, route.batch_rows)

    likelihood = model.likelihood
    scale = quadratic.curvature_scale
    power = quadratic.curvature_type.beta_power
    # Under an approximate structure gamma may exceed N, where no beta would balance it.
    gamma = torch.minimum(power * quadratic.gamma_by_beta, 0.99 * quadratic.statistics.count)
    for stencil, log_likelihoods, traces in zip(stencils, sums[::2], sums[1::2]):
        # tr(A^-1 H) is gamma, so only its relative change is taken from the rows. That suits any structure.
        elasticity = slope(traces.log()).nan_to_num(0, 0, 0)
        step = stencil.step(log_likelihoods, -stencil.by_value(gamma[None])[0] * elasticity / 2)
        value = stencil.moved(step)
        if stencil.name == "beta":
            value = value.clamp(max=beta_ceiling(sigmas))
        likelihood = likelihood.with_hyperparameters({stencil.name: value})
        scale = scale * (value / stencil.value) ** (power * elasticity)
    return likelihood, scale


def _trace(terms: Terms, output: Tensor, covariance: Tensor) -> Tensor:
    """Return the sum over a batch of tr(S L) for each beta, where S is `covariance` and L the rows' curvature."""
    hessian_sqrt: HessianSqrt = terms.hessian_sqrt(output)
    if isinstance(hessian_sqrt, DiagonalSqrt) or covariance.shape[-1] == 1:
        by_output = covariance.diagonal(dim1=-2, dim2=-1).flatten(1) * hessian_sqrt.diagonal()
    else:
        by_output = (covariance * hessian_blocks(hessian_sqrt, covariance)).sum(-1)
    betas = terms.likelihood.betas(output.device)
    return by_output.reshape(-1, len(betas)).sum(0) * betas
