"""The curvature of any likelihood in a network's outputs, for those that have no formula for it."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, kl_divergence

from laplacebnn.core.autograd import gradient_of
from laplacebnn.core.random import redirected, seeded
from laplacebnn.core.runtime import differentiable
from laplacebnn.likelihoods.general.hessian_sqrt import HessianSqrt

#: The targets drawn for each row, where the Fisher information is estimated by Monte Carlo.
FISHER_DRAWS = 512

DistributionOf: TypeAlias = Callable[[Tensor], Distribution]


def support_of(distribution: Distribution) -> Any:
    """Return the distribution's support, or None if it does not say."""
    try:
        return distribution.support
    except NotImplementedError:
        return None


def matrix_sqrt(hessians: Tensor) -> HessianSqrt:
    """Return B, where BB' is each of `hessians` [rows, C, C] with its negative eigenvalues clipped."""
    eigenvalues, eigenvectors = torch.linalg.eigh(hessians)
    return HessianSqrt((eigenvectors * eigenvalues.clamp(min=0).sqrt()[:, None]).mT)


@differentiable()
def fisher_information(distribution_of: DistributionOf, output: Tensor, y: Tensor) -> Tensor:
    """Return the Fisher information [rows, C, C] of `distribution_of(output)` in each row's outputs.

    A distribution that cannot be sampled gives the observed information at `y`.
    """
    output = output.detach()
    fisher = _fisher_from_divergence(distribution_of, output)
    if fisher is not None:
        return fisher
    try:
        return _fisher_from_draws(distribution_of, output)
    except NotImplementedError:
        return derivatives(lambda variable: -distribution_of(variable).log_prob(y).sum(), output)[1]


@differentiable()
def hessian_of_own_log_prob(
    distribution_of: DistributionOf, log_prob: Callable[[Tensor, Tensor], Tensor], output: Tensor, y: Tensor
) -> Tensor:
    """Return [rows, C, C]: the Fisher information where `log_prob` is the distribution's, and elsewhere its Hessian."""
    gradient, hessian = derivatives(lambda variable: -log_prob(variable, y).sum(), output)
    try:
        expected = derivatives(lambda variable: -distribution_of(variable).log_prob(y).sum(), output)
    except (ValueError, RuntimeError, IndexError):  # targets that only `log_prob` understands
        return hessian
    own = torch.cat([gradient, hessian.flatten(1)], 1)
    theirs = torch.cat([expected[0], expected[1].flatten(1)], 1)
    same = (own - theirs).norm(dim=1) <= torch.finfo(own.dtype).eps ** 0.5 * theirs.norm(dim=1)
    if not same.any():
        return hessian
    return fisher_information(distribution_of, output, y).where(same[:, None, None], hessian)


def derivatives(function: Callable[[Tensor], Tensor], output: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients [rows, C] and Hessians [rows, C, C] of a sum with one term for each row of `output`."""
    variable = output.detach().clone().requires_grad_()

    gradient = gradient_of(function(variable), variable, create_graph=True).flatten(1)
    return gradient.detach(), torch.stack([gradient_of(entry, variable).flatten(1) for entry in gradient.sum(0)], 1)


@differentiable()
def second_derivative(function: Callable[[Tensor], Tensor], output: Tensor) -> Tensor:
    """Return the second derivative, in float64, of a function that acts on each entry of `output` alone."""
    variable = output.detach().double().clone().requires_grad_()
    return gradient_of(gradient_of(function(variable).sum(), variable, create_graph=True).sum(), variable)


def _fisher_from_divergence(distribution_of: DistributionOf, output: Tensor) -> Tensor | None:
    """Return the Hessian of KL(p || q) at q = p, or None where torch has no such divergence that can be trusted."""
    if not _has_smooth_divergence(distribution_of(output.clone().requires_grad_()), output.device):
        return None
    fixed = distribution_of(output)
    try:
        _, fisher = derivatives(lambda variable: kl_divergence(fixed, distribution_of(variable)).sum(), output)
    except NotImplementedError:
        return None
    return fisher if fisher.isfinite().all() else None


def _has_smooth_divergence(distribution: Any, device: torch.device) -> bool:
    """Return whether torch's KL divergence has the right second derivatives in this distribution's parameters."""
    # torch would give a user's subclass the divergence of its parent.
    if not type(distribution).__module__.startswith("torch.distributions."):
        return False
    # Autograd sees no curvature at the kink of this one.
    if isinstance(distribution, distributions.Laplace):
        return False
    if isinstance(distribution, distributions.TransformedDistribution):
        # Equal transforms are cancelled, along with any dependence of theirs on the outputs.
        with seeded(0, device), redirected():
            value = distribution.base_dist.sample()
        for transform in distribution.transforms:
            value = transform(value)
        if value.requires_grad:
            return False
    return not hasattr(distribution, "base_dist") or _has_smooth_divergence(distribution.base_dist, device)


def _fisher_from_draws(distribution_of: DistributionOf, output: Tensor) -> Tensor:
    """Return the mean outer product of the score, over targets drawn with fixed seeds."""
    estimates = []
    for seed, rows in enumerate(output.split(256)):
        repeated = rows.repeat_interleave(FISHER_DRAWS, 0).requires_grad_()
        distribution = distribution_of(repeated)
        with seeded(seed, output.device), redirected():
            # A copy, since a transform that caches its last result would skip the inverse and its gradient.
            targets = distribution.sample().detach().clone()
        score = torch.autograd.grad(distribution.log_prob(targets).sum(), repeated)[0]
        score = score.reshape(len(rows), FISHER_DRAWS, -1)
        estimates.append(score.mT @ score / FISHER_DRAWS)
    return torch.cat(estimates)
