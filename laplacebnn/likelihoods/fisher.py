"""The Fisher information of any distribution in a network's outputs, for likelihoods with no formula for it."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, kl_divergence

from laplacebnn.core.random import redirected, seeded
from laplacebnn.core.runtime import differentiable
from laplacebnn.likelihoods.hessian_sqrt import HessianSqrt

#: The targets drawn for each row, where the Fisher information is estimated by Monte Carlo.
FISHER_DRAWS = 512

DistributionOf: TypeAlias = Callable[[Tensor], Distribution]


def fisher_sqrt(distribution_of: DistributionOf, output: Tensor) -> HessianSqrt:
    """Return B, where BB' [rows, C, C] is the Fisher information of `distribution_of(output)` in each row's outputs."""
    with differentiable():
        fisher = _fisher_from_divergence(distribution_of, output.detach())
        if fisher is None:
            fisher = _fisher_from_draws(distribution_of, output.detach())
    eigenvalues, eigenvectors = torch.linalg.eigh(fisher)
    return HessianSqrt((eigenvectors * eigenvalues.clamp(min=0).sqrt()[:, None]).mT)


def _fisher_from_divergence(distribution_of: DistributionOf, output: Tensor) -> Tensor | None:
    """Return the Hessian of KL(p || q) at q = p, or None unless torch has that divergence and it is smooth."""
    variable = output.clone().requires_grad_()
    fixed = distribution_of(output)
    if isinstance(getattr(fixed, "base_dist", fixed), distributions.Laplace):
        return None  # autograd sees no curvature at the kink of its divergence
    try:
        divergence = kl_divergence(fixed, distribution_of(variable)).sum()
    except NotImplementedError:
        return None
    gradient = torch.autograd.grad(divergence, variable, create_graph=True)[0].flatten(1).sum(0)
    columns = [torch.autograd.grad(entry, variable, retain_graph=True)[0].flatten(1) for entry in gradient]
    fisher = torch.stack(columns, 1)
    return fisher if fisher.isfinite().all() else None


def _fisher_from_draws(distribution_of: DistributionOf, output: Tensor) -> Tensor:
    """Return the mean outer product of the score, over targets drawn with fixed seeds."""
    estimates = []
    for seed, rows in enumerate(output.split(256)):
        repeated = rows.repeat_interleave(FISHER_DRAWS, 0).requires_grad_()
        distribution = distribution_of(repeated)
        with seeded(seed, output.device), redirected():
            log_prob = distribution.log_prob(distribution.sample()).sum()
        score = torch.autograd.grad(log_prob, repeated)[0].reshape(len(rows), FISHER_DRAWS, -1)
        estimates.append(score.mT @ score / FISHER_DRAWS)
    return torch.cat(estimates)
