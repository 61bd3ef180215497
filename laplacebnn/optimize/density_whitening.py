"""A rough Gaussian fit to a `Density`, by its ELBO on a few fixed draws."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from laplacebnn.core.random import normal
from laplacebnn.model.log_joint import LogJoint
from laplacebnn.optimize.solvers import lbfgs
from laplacebnn.optimize.whitening import Whitening

#: The most coordinates of a density for which a whitening may be a full matrix.
MAX_DENSE_COORDINATES = 500
#: The most coordinates for which finite differences stand in for a missing gradient.
MAX_DIFFERENCED_COORDINATES = 50


def whiten_density(log_joint: LogJoint, dense: bool, start: Tensor) -> Whitening:
    """Whiten a density by the Gaussian with the best ELBO. Unlike a mode, that exists in a funnel and on a kink."""
    size = len(start)
    n_discrete = len(log_joint.model.discrete_ranges)
    if n_discrete or (not log_joint.has_gradient and size > MAX_DIFFERENCED_COORDINATES):
        continuous = start[: size - n_discrete]
        return Whitening(continuous, torch.ones_like(continuous))
    whitening = _best_diagonal_gaussian(log_joint, start)
    max_dense = MAX_DENSE_COORDINATES if log_joint.has_gradient else MAX_DIFFERENCED_COORDINATES
    if dense and 1 < size <= max_dense:
        return _with_correlations(log_joint, whitening)
    return whitening


def nearest_bulk(log_joint: LogJoint, start: Tensor) -> Tensor:
    """Return a point in the bulk of a density that a rough search from `start` reaches."""
    return _best_diagonal_gaussian(log_joint, start, pairs=4, tolerance=0.01).loc


def _best_diagonal_gaussian(log_joint: LogJoint, start: Tensor, pairs: int = 32, tolerance: float = 1e-8) -> Whitening:
    """Maximise the ELBO on a few fixed draws, by rounds of L-BFGS over the mean and the log standard deviations."""
    negative_elbo = partial(_negative_elbo, log_joint, _balanced_noise(start, pairs))
    parameters = _finite_start(negative_elbo, start)
    loss, gradient = negative_elbo(parameters)
    mean, log_std = parameters.chunk(2)
    total_steps = 0
    for steps in (10, 10, 20, 40, 80, 160, 320):
        # The inverse Fisher information of the Gaussian, shrunk where the gradient is steep.
        preconditioner = torch.cat([(2 * log_std).exp(), torch.full_like(start, 0.5)])
        shrinkage = float((gradient * preconditioner.sqrt()).abs().max().clamp(min=1))
        preconditioner /= shrinkage
        previous_loss = loss

        def converged(gradient: Tensor, preconditioned: Tensor, shrinkage: float = shrinkage) -> bool:
            return shrinkage * float(gradient @ preconditioned) < tolerance

        parameters, loss, gradient = lbfgs(negative_elbo, parameters, preconditioner.mul, steps, converged)
        mean, log_std = parameters.chunk(2)
        total_steps += steps
        if log_std.max() > 40 or mean.abs().max() > 1e20:
            raise RuntimeError(
                f"The search for the density's scale diverged by step {total_steps}, so it seems not to be "
                "normalisable. Check the sign of log_prob, give every coordinate a proper prior, and pass support= "
                "for bounded ones."
            )
        if previous_loss - loss < 1e-4 and total_steps > 40:
            break
    return Whitening(mean, log_std.exp())


def _negative_elbo(log_joint: LogJoint, noise: Tensor, parameters: Tensor) -> tuple[float, Tensor]:
    """Return minus the ELBO, up to a constant, and its gradient. `parameters` [2P] is the mean, then ln std."""
    mean, log_std = parameters.chunk(2)
    std = log_std.exp()
    offsets = noise * std
    value, gradient = _value_and_any_grad(log_joint, mean + offsets, std)
    loss = -float(value.mean() + log_std.sum())
    loss_gradient = -torch.cat([gradient.mean(0), (gradient * offsets).mean(0) + 1])
    if not (math.isfinite(loss) and loss_gradient.isfinite().all()):
        return math.inf, loss_gradient
    return loss, loss_gradient


def _finite_start(negative_elbo: Callable[[Tensor], tuple[float, Tensor]], mean: Tensor) -> Tensor:
    """Return the parameters of a Gaussian at `mean` that is narrow enough to have a finite ELBO."""
    for attempt in range(12):
        parameters = torch.cat([mean, torch.full_like(mean, -2.0 * attempt)])
        loss, _ = negative_elbo(parameters)
        if loss < math.inf:
            return parameters
    raise ValueError("log_prob or its gradient is NaN or infinite right beside the start. Pass init= or support=.")


def _with_correlations(log_joint: LogJoint, diagonal: Whitening) -> Whitening:
    """Add correlations to a diagonal whitening, from the mean Hessian, with the damping that gives the best ELBO."""
    noise = _balanced_noise(diagonal.loc, pairs=max(64, 2 * len(diagonal.loc)))
    _, gradient = _value_and_any_grad(log_joint, diagonal(noise), diagonal.scale)
    # Stein's identity: for standard normal u, the mean Hessian of f is E[grad f(u) u'].
    hessian = -diagonal.vjp(gradient).T @ noise / len(noise)
    if not hessian.isfinite().all():
        return diagonal
    eigenvalues, eigenvectors = torch.linalg.eigh((hessian + hessian.T) / 2)
    candidates = [diagonal]
    for damping in (0, 1e-4, 1e-3, 0.01, 0.1, 1):
        if eigenvalues[0] + damping > 0:
            scale = diagonal.scale[:, None] * eigenvectors * (eigenvalues + damping).rsqrt()
            candidates.append(Whitening(diagonal.loc, scale))

    def elbo(candidate: Whitening) -> float:
        return float((log_joint.log_prob(candidate(noise)).mean() + candidate.log_det).nan_to_num(-math.inf))

    return max(candidates, key=elbo)


def _balanced_noise(like: Tensor, pairs: int) -> Tensor:
    """Draw antithetic noise [2 pairs, P] with exactly unit variance, and with no correlation if pairs >= P."""
    noise = normal(like, pairs, len(like))
    noise = torch.linalg.qr(noise).Q if pairs >= len(like) else noise / noise.norm(dim=0)
    return torch.cat([noise, -noise]) * math.sqrt(pairs)


def _value_and_any_grad(log_joint: LogJoint, points: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
    """Return ln p [S] and its gradient [S, P]: autograd's, or else central differences in proportion to `std`."""
    if log_joint.has_gradient:
        return log_joint.value_and_grad(points)
    steps = (1e-3 * std).diag()
    ahead = log_joint.log_prob((points[:, None] + steps).flatten(0, 1))
    behind = log_joint.log_prob((points[:, None] - steps).flatten(0, 1))
    return log_joint.log_prob(points), (ahead - behind).view(points.shape) / (2e-3 * std)
