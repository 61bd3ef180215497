"""Estimates of the ELBO whose gradients are unbiased.

Each takes q, the log joint, the number of draws and an inverse temperature. For annealing, the inverse temperature
multiplies ln p in the gradient. The value is always that of the ELBO itself.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from laplacebnn.model.log_joint import LogJoint
from laplacebnn.variational.family import SMALLEST_RHO, SOFTPLUS_SCALE, UNIT_RHO, Approximation
from laplacebnn.variational.gaussian import DiagonalGaussian, GaussianApproximation
from laplacebnn.variational.training import with_gradient


def closed_form(q: Approximation, log_joint: LogJoint, count: int, inverse_temperature: float = 1.0) -> Tensor:
    """Estimate E_q[ln p(y | w)] from draws, and subtract the exact KL(q || prior). It does not anneal."""
    assert isinstance(q, GaussianApproximation)
    points, mean, variances, half_log_det = q.draw_with_moments(count)
    log_likelihood, gradient = log_joint.likelihood_value_and_grad(points, minibatch=True)
    kl = log_joint.kl_to_prior(mean, variances, half_log_det)
    return with_gradient(log_likelihood.mean(), (points * gradient).sum() / count) - kl


class MeanFieldElbo:
    """The estimate of `closed_form` for one diagonal q, with its gradient written out. A call sets that gradient."""

    def __init__(self, q: DiagonalGaussian, log_joint: LogJoint) -> None:
        whitening = q.whitening
        self._shift, self._rho = q.shift_and_rho.detach()
        self._mean_per_shift = whitening.scale * whitening.reach
        self._std_per_softplus = whitening.scale * SOFTPLUS_SCALE
        self._unit_rho = whitening.loc.new_full((), UNIT_RHO)
        alpha = log_joint.model.prior_precision
        self._alpha = alpha.to(whitening.loc)
        self._constant = (len(alpha) + alpha.log().sum()) / 2

    def __call__(self, q: Any, log_joint: LogJoint, count: int, inverse_temperature: float = 1.0) -> Tensor:
        rho = self._rho.add(self._unit_rho).clamp_(min=SMALLEST_RHO)
        std = softplus(rho).mul_(self._std_per_softplus)
        mean = q.whitening.loc.addcmul(self._mean_per_shift, self._shift)
        noise = q.whitening.noise(count, paired=True)
        log_likelihood, gradient = log_joint.likelihood_value_and_grad(mean.addcmul(std, noise), minibatch=True)

        offset = log_joint.model.weight_prior.offset(mean)
        by_mean = _mean_of_rows(gradient).addcmul(self._alpha, offset, value=-1)
        by_std = _mean_of_rows(gradient.mul_(noise)).addcmul_(self._alpha, std, value=-1).add_(std.reciprocal())
        by_rho = by_std.mul_(self._std_per_softplus).mul_(rho.sigmoid_())
        q.shift_and_rho.grad = torch.stack([by_mean.mul_(self._mean_per_shift), by_rho])

        twice_kl = offset.square().addcmul_(std, std).mul_(self._alpha).sub_(std.log(), alpha=2)
        elbo = self._constant.sub(twice_kl.sum(dtype=torch.float64), alpha=0.5)
        return elbo.add_(_mean_of_rows(log_likelihood))


def _mean_of_rows(values: Tensor) -> Tensor:
    return values[0] if len(values) == 1 else values.mean(0)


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
