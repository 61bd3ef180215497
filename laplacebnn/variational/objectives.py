"""Estimates of the ELBO whose gradients are unbiased.

Each takes q, the log joint, the number of draws and an inverse temperature. For annealing, the inverse temperature
multiplies ln p in the gradient. The value is always that of the ELBO itself.
"""

import torch
from torch import Tensor

from laplacebnn.model.log_joint import LogJoint
from laplacebnn.variational.family import Approximation
from laplacebnn.variational.gaussian import GaussianApproximation
from laplacebnn.variational.training import with_gradient


def closed_form(q: Approximation, log_joint: LogJoint, count: int, inverse_temperature: float = 1.0) -> Tensor:
    """Estimate E_q[ln p(y | w)] from draws, and subtract the exact KL(q || prior). It does not anneal."""
    assert isinstance(q, GaussianApproximation)
    points, mean, variances, half_log_det = q.draw_with_moments(count)
    log_likelihood, gradient = log_joint.likelihood_value_and_grad(points, minibatch=True)
    kl = log_joint.kl_to_prior(mean, variances, half_log_det)
    return with_gradient(log_likelihood.mean(), (points * gradient).sum() / count) - kl


def pathwise(q: Approximation, log_joint: LogJoint, count: int, inverse_temperature: float = 1.0) -> Tensor:
    """Average ln p - ln q over reparameterised draws. With one draw it is the estimator of Suyama, section 5.7."""
    points, log_q = q.draw(count, paired=True)
    log_p, gradient = log_joint.value_and_grad(points, minibatch=True)
    elbo = (log_p - log_q).mean()
    surrogate = (inverse_temperature * (points * gradient).sum(1) - log_q).mean()
    return with_gradient(elbo, surrogate)


def score_function(q: Approximation, log_joint: LogJoint, count: int, inverse_temperature: float = 1.0) -> Tensor:
    """Average ln p - ln q, with the gradient of black-box VI (Ranganath et al. 2014), which needs no grad ln p.

    Where both q and p factorise, each coordinate's gradient uses only the terms that depend on that coordinate.
    """
    with torch.no_grad():
        points = q.draw(count).points
    log_q_parts = q.log_probs(points)
    log_q = log_q_parts.sum(1)
    q_factorises = log_q_parts.shape == points.shape
    if q_factorises and log_joint.has_factors:
        log_p, local_log_p = log_joint.local_log_probs(points)
        signal = inverse_temperature * local_log_p - log_q_parts
    else:
        log_p = log_joint.log_prob(points, minibatch=True)
        signal = (inverse_temperature * log_p - log_q)[:, None]
    elbo = (log_p - log_q).mean()
    surrogate = (log_q_parts * subtract_baseline(signal)).sum() / count
    return with_gradient(elbo, surrogate)


def subtract_baseline(signal: Tensor) -> Tensor:
    """Subtract from each draw's signal [S, ...] the mean of the other draws, and detach the result.

    A baseline that included the draw itself would bias the gradient.
    """
    return (signal - signal.mean(0)).detach() * (len(signal) / (len(signal) - 1))
