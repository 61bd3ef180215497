"""Estimates of the ELBO whose gradients are unbiased. `heat` scales ln p in the gradient, for annealing."""

import torch
from torch import Tensor

from laplacebnn.model.log_joint import DensityLogJoint, LogJoint, NetworkLogJoint
from laplacebnn.variational.family import Approximation
from laplacebnn.variational.gaussian import GaussianApproximation
from laplacebnn.variational.training import with_gradient


def closed_form(q: Approximation, target: LogJoint, count: int, heat: float = 1.0) -> Tensor:
    """The expected log-likelihood from draws, less the exact KL(q || prior)."""
    assert isinstance(q, GaussianApproximation) and isinstance(target, NetworkLogJoint)
    points, mean, variances, log_width = q.draw_with_moments(count)
    value, gradient = target.likelihood_slope(points, minibatch=True)
    precision, offset = target.model.prior_precision, target.model.offset(mean)
    squares = (torch.addcmul(variances, offset, offset) * precision).sum()
    divergence = 0.5 * squares - log_width - 0.5 * (len(precision) + precision.log().sum())
    return with_gradient(value.mean(), (points * gradient).sum() / count) - divergence


def centred(signal: Tensor) -> Tensor:
    """Each draw's signal less the mean of the others. A baseline that held the draw itself would be biased."""
    return (signal - signal.mean(0)).detach() * (len(signal) / (len(signal) - 1))


def pathwise(q: Approximation, target: LogJoint, count: int, heat: float = 1.0) -> Tensor:
    """ln p - ln q at reparameterised draws. With one draw it is the estimator of Suyama, section 5.7."""
    points, log_q = q.draw(count, paired=True)
    value, gradient = target.slope(points, minibatch=True)
    return with_gradient((value - log_q).mean(), (heat * (points * gradient).sum(1) - log_q).mean())


def score_function(q: Approximation, target: LogJoint, count: int, heat: float = 1.0) -> Tensor:
    """Black-box VI (Ranganath et al. 2014). Where q and p factorise, each coordinate sees only its own terms."""
    with torch.no_grad():
        points = q.draw(count).points
    parts = q.log_probs(points)
    log_q = parts.sum(1)
    if isinstance(target, DensityLogJoint) and target.model.factors and parts.shape == points.shape:
        value, local = target.local_log_probs(points)
        signal = heat * local - parts
    else:
        value = target.log_prob(points, minibatch=True)
        signal = (heat * value - log_q)[:, None]
    return with_gradient((value - log_q).mean(), (parts * centred(signal)).sum() / count)
