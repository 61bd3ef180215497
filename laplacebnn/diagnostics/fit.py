"""Signs that a fit may mislead, each with its warning."""

import torch
from torch import Tensor

from laplacebnn.core.errors import ConvergenceWarning, warn
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.types import SampledFisher
from laplacebnn.data.inputs import Inputs, take_rows
from laplacebnn.evidence.updates import MOST_GAMMA_SHARE, chosen
from laplacebnn.likelihoods.general.mixture import mixture_of
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem
from laplacebnn.networks.batched import BatchedNetwork
from laplacebnn.optimize.base import Optimizer, OptimizeResult


def check_mode(result: OptimizeResult, advice: str = Optimizer.advice) -> None:
    """Warn if the search for w_MAP did not converge. `advice` is the `Optimizer.advice` of that search."""
    if not result.converged:
        warn(
            f"The search for w_MAP did not converge: the gradient norm is {result.gradient_norm:.3g}, and about "
            f"{result.remaining:.3g} nats remain. {advice}",
            ConvergenceWarning,
        )


def check_hyperparameters(quadratic: LocalQuadratic, converged: bool, fixed: tuple[str, ...]) -> None:
    """Warn if the search for alpha and beta did not converge, or if the data cannot determine them."""
    if not converged:
        warn(
            "alpha and beta did not converge: they were still changing in the last round. "
            "See the history, and raise Evidence(max_rounds=).",
            ConvergenceWarning,
        )
    if "gamma" not in quadratic.model.defaults.checks:  # Student-t intervals allow for a poorly determined beta
        return
    if "alpha" in chosen(quadratic.model, fixed) and not quadratic.squared_weights.any():
        warn("The weights equal the prior's mean, so they say nothing about alpha, which was left as given.")
    if not quadratic.model.likelihood.has_beta or "beta" in fixed:
        return
    gamma = quadratic.gamma_by_beta
    count = quadratic.statistics.count
    if (gamma > MOST_GAMMA_SHARE * count).any():
        warn(
            f"gamma = {gamma.sum():.1f} is close to the number of targets, {count.sum():.0f}, or above it, so beta "
            'is poorly determined. Use more rows or fewer weights, or give beta with Evidence(fixed=("beta",)).'
        )


def check_sampled_rank(quadratic: LocalQuadratic, problem: Problem) -> None:
    """Warn if the data determine nearly every sampled direction, since they then determine others that were missed."""
    curvature_type = quadratic.curvature_type
    if not (isinstance(curvature_type, SampledFisher) and quadratic.curvature.is_full):
        return
    rows = problem.data.expected_rows
    is_sampled = curvature_type.samples < problem.example_output[0].numel()
    if rows and is_sampled and quadratic.gamma.sum() > 0.9 * rows * curvature_type.samples:
        warn(
            f"The sampled curvature has only {rows * curvature_type.samples:,} directions, and the data determine "
            "nearly all of them. So gamma is too small and the error bars too wide. Use more samples, or "
            'structure="kron" or "matrix_free".'
        )


def check_structure(quadratic: LocalQuadratic) -> None:
    """Pass on the structure's own warnings."""
    for message in quadratic.curvature.warnings(quadratic.model, quadratic.curvature_scale):
        warn(message)


@torch.no_grad()
def check_linearity(model: Model, network: BatchedNetwork, weights: Tensor, x: Inputs) -> None:
    """Warn if sampled `weights` [S, P] predict at `x` quite unlike they do in the linearised network."""
    x = take_rows(x, slice(32))  # a few rows and samples are enough to judge by
    weights = weights[:32]
    step = torch.finfo(model.dtype).eps ** (1 / 3)
    nudges = step * (weights - model.weights)
    sampled, ahead, behind = network(torch.cat([weights, model.weights + nudges, model.weights - nudges]), x).chunk(3)
    linearised = (ahead + behind) / 2 + (ahead - behind) / (2 * step)

    def target_means(outputs: Tensor) -> Tensor:
        return mixture_of(model.likelihood, outputs.flatten(0, 1)[None], None).mean().unflatten(0, outputs.shape[:2])

    squared_error = (target_means(sampled) - target_means(linearised)).square().mean(0)
    variance = mixture_of(model.likelihood, linearised, None).variance_components().sum(-1)
    if squared_error.sum() > variance.sum() / 2:
        warn(
            "The network is far from linear over the posterior's width, so sampled weights predict badly. Leave "
            "samples= out for the linearised predictive, or draw linearised functions with sample_outputs."
        )
