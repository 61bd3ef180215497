"""Re-estimating a likelihood's parameters h where PRML 5.180 does not apply: with a sigma, limits or a dispersion.

The log evidence's gradient is -dE/dh - tr(A^-1 dH/dh) / 2. Newton's step along it allows for how w_MAP follows h.
Under heavy censoring the two are so correlated that steps in one at a time would take hundreds of rounds.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import constraints

from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.named import NamedPrecision
from laplacebnn.evidence.likelihood_derivatives import LikelihoodDerivatives, Marginal, are_gaps, least_share
from laplacebnn.likelihoods.base import Likelihood, is_discrete
from laplacebnn.likelihoods.general.coordinates import LikelihoodCoordinates
from laplacebnn.likelihoods.general.reestimation import FADING_SLOPE, LONGEST_STEP, beta_ceiling, sigma_sums
from laplacebnn.likelihoods.noise import as_noise
from laplacebnn.model.problem import Problem

#: The parameters have converged once Newton's step is shorter than this many of their standard deviations.
SHORTEST_STEP = 1e-5


class Reestimate(NamedTuple):
    """The new likelihood, a guess of its `curvature_scale`, and the weights if they have moved with it."""

    likelihood: Likelihood
    scale: Tensor
    weights: Tensor | None


def names_without_formula(quadratic: LocalQuadratic, fixed: tuple[str, ...]) -> list[str]:
    """Return the likelihood's parameters that are not fixed, and that only a pass over the rows can re-estimate."""
    likelihood = quadratic.model.likelihood
    names = list(likelihood.tuned_parameters)
    if likelihood.has_beta and not quadratic.statistics.hold_at_any_beta:
        names.append("beta")
    return [name for name in names if name not in fixed]


def reestimate(quadratic: LocalQuadratic, problem: Problem, names: list[str], weights_follow: bool) -> Reestimate:
    """Take one Newton step on the named parameters, and with `weights_follow` on the weights too."""
    model = quadratic.model
    if is_certain_of_every_row(quadratic, problem):  # then the evidence rises without end, as cuts move apart
        return Reestimate(model.likelihood, quadratic.curvature_scale, None)
    derivatives = LikelihoodDerivatives(quadratic, problem, names)
    coordinates = derivatives.coordinates
    gradient, hessian = derivatives.of_error()
    # E is convex in cuts and not in the logarithms of their gaps. So a gap's step is a share of the gap itself.
    is_gap = are_gaps(coordinates)
    hessian -= gradient.where(is_gap, 0).diag()
    slopes = None
    explained = torch.zeros_like(hessian)
    if weights_follow and quadratic.curvature.is_full and not is_on_a_bound(quadratic):
        by_weights, cross = derivatives.by_weights()
        slopes = -quadratic.precision.solve(cross)
        explained = -cross @ slopes.T
        if quadratic.prior_expansion is None:  # a network's search leaves some gradient, which the step would magnify
            gradient += slopes @ (by_weights + model.prior_precision * model.weight_prior.offset(model.weights))

    # tr(A^-1 H) is gamma, so only its relative change is taken from the rows. That suits any structure.
    elasticities = derivatives.elasticities(slopes)
    power = quadratic.curvature_type.beta_power
    # Under an approximate structure gamma may exceed N, where no beta would balance it.
    gamma = torch.minimum(power * quadratic.gamma_by_beta, 0.99 * quadratic.statistics.count)
    slope = -gradient - elasticities @ gamma / 2
    step = newton_step(coordinates, slope, hessian, explained, least_share(quadratic), quadratic.statistics.count.sum())
    likelihood = coordinates.at(coordinates.start + step.log1p().where(is_gap, step))
    if "beta" in names:
        (sigmas,) = problem.sum(lambda batch: [sigma_sums(batch.y)])
        likelihood = as_noise(likelihood).with_beta(likelihood.betas(model.device).clamp(max=beta_ceiling(sigmas)))
    scale = quadratic.curvature_scale * (power * step @ elasticities).clamp(-10, 10).exp()
    if slopes is None or not step.any():
        return Reestimate(likelihood, scale, None)
    return Reestimate(likelihood, scale, _if_better(problem, quadratic, likelihood, step @ slopes))


def is_certain_of_every_row(quadratic: LocalQuadratic, problem: Problem) -> bool:
    """Return whether a flat prior has let discrete targets reach a probability of 0.99, all of them together."""
    model = quadratic.model
    if not model.weight_prior.improper:
        return False
    error = float(model.likelihood.error(quadratic.statistics))
    few_rows = min(1.0, float(quadratic.statistics.count.sum()) / 10)  # small weights make any error small
    return abs(error) < 0.01 * few_rows and is_discrete(model.likelihood, problem.example_output)


def is_on_a_bound(quadratic: LocalQuadratic) -> bool:
    """Return whether a bound holds some named parameter, which then cannot follow the likelihood's."""
    if not isinstance(quadratic.precision, NamedPrecision):
        return False
    gaussian = quadratic.precision.named_gaussian
    return bool(((gaussian.center <= gaussian.low) | (gaussian.center >= gaussian.high)).any())


def newton_step(
    coordinates: LikelihoodCoordinates, slope: Tensor, hessian: Tensor, explained: Tensor, floor: float, count: Tensor
) -> Tensor:
    """Return the step [..., k] up the log evidence, whose gradient is `slope`, for `count` [...] targets.

    `hessian`, `explained` and `floor` are as in `Marginal.of`.
    """
    is_finite = (slope.sum(-1) + (hessian + explained).sum((-2, -1))).isfinite()[..., None]
    # A parameter on its way to a limit stops once it has next to no nats to gain, and has then converged.
    # Where the curvature is negative, it is on its way back from one.
    left = (hessian - explained).diagonal(dim1=-2, dim2=-1)
    moves = ((slope.abs() >= FADING_SLOPE) | (left > 10 * FADING_SLOPE) | (left < 0)) & is_finite
    both = moves[..., None] & moves[..., None, :]
    root = Marginal.of(hessian.where(both, (~moves).diag_embed().to(hessian)), explained.where(both, 0), floor).root
    in_deviations = root.mT @ slope.where(moves, 0)[..., None]
    # Only a step that the weights follow is the whole way to the fixed point.
    is_short = in_deviations.norm(dim=-2) < SHORTEST_STEP
    has_arrived = is_short & explained.flatten(-2).any(-1, keepdim=True) & (left >= 0).all(-1, keepdim=True)
    newton = (root @ in_deviations)[..., 0].where(moves, 0)
    is_log = coordinates.are(constraints.positive)
    is_convex = hessian.diagonal(dim1=-2, dim2=-1) < 0
    newton = (math.exp(LONGEST_STEP / 2) ** slope.sign() - 1).where(is_log & is_convex, newton)

    # For a logarithm u, take Newton's step for a u - b exp(u). For plain Gaussian noise that is MacKay's rule exactly.
    logs = (1 + newton).clamp(math.exp(-LONGEST_STEP), math.exp(LONGEST_STEP)).log()
    # The others keep their direction. A location may be in any units, so the gain for each row limits its step.
    others = newton.where(~is_log, 0)
    limits = [
        others.where(~coordinates.are_locations, 0).abs().amax(-1),
        ((others * slope).sum(-1) / count).abs().sqrt(),
        others.where(are_gaps(coordinates), 0).amin(-1) / -0.9,  # no gap may close
    ]
    step = logs.where(is_log, others / torch.stack(limits).amax(0).clamp(min=1)[..., None])
    return step.where(moves.any(-1, keepdim=True) & ~has_arrived, 0)


def _if_better(problem: Problem, quadratic: LocalQuadratic, likelihood: Likelihood, step: Tensor) -> Tensor | None:
    """Return the weights after this step, if they are within their ranges and suit the new likelihood better."""
    model = quadratic.model
    weights = model.weights + step.to(model.weights)
    if not model.weight_prior.unconstrain(weights[None])[1].all():
        return None
    before, after = (likelihood.error(problem.statistics(likelihood, own)) for own in (model.weights, weights))
    return weights if after < before or (not before.isfinite() and after.isfinite()) else None
