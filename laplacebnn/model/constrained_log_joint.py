"""The log joint of a model with named priors, over coordinates in which its parameters have no bounds."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from laplacebnn.core.errors import warn
from laplacebnn.data.batch import Batch
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.likelihoods.noise import has_gaussian_noise
from laplacebnn.model.model import Model
from laplacebnn.model.network_log_joint import NetworkLogJoint
from laplacebnn.model.problem import Problem
from laplacebnn.networks.formula import FormulaNetwork

#: With fewer degrees of freedom than this, holding an estimated beta narrows a 95% interval by more than an eighth.
FEW_DOF = 10
#: A start on a bound moves inside by this share of its size.
NUDGE = 1e-10


class ConstrainedLogJoint(NetworkLogJoint):
    """ln p(y, w) plus the log determinant of the map from points to weights.

    Where the model has a `noise_dof`, beta is integrated out under a prior that is flat in its logarithm.
    """

    has_gaussian_prior = False

    def __init__(self, model: Model, problem: Problem, batch_size: int | None = None) -> None:
        super().__init__(model, problem, batch_size)
        assert model.named_priors is not None
        self._named = model.named_priors
        sizes = model.weights[self._named.indices].double().abs()
        inside = self._named.within_bounds(model.weights, NUDGE * sizes.where(sizes > 0, 1))
        self.start = model.unconstrain(inside[None])[0][0]
        self._integrate_beta: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None
        if model.noise_dof < math.inf:
            self._choose_noise(problem.statistics(model.likelihood, model.weights))

    def _choose_noise(self, statistics: LossStatistics) -> None:
        """Integrate beta out where that has a closed form, and otherwise hold it."""
        model = self.model
        likelihood = model.likelihood
        dof = model.noise_dof
        is_gaussian = has_gaussian_noise(likelihood) and statistics.hold_at_any_beta
        if not (is_gaussian and len(model.betas) == 1 and self.n_batches == 1):
            self.model = model.with_noise_dof(math.inf)
            if dof < FEW_DOF:
                warn(
                    f"beta is held at its estimate from only {dof:.1f} degrees of freedom, so the intervals are too "
                    "narrow. Use Laplace, whose intervals allow for that, or give the noise level."
                )
            return
        count = float(statistics.count)
        at_mode = float(model.betas @ statistics.total)
        at_no_error = at_mode - float(likelihood.error(statistics))
        # The prior's level is such that ln Z stays that of the estimated beta, and so comparable with Laplace's.
        level = math.lgamma(count / 2) - math.lgamma(dof / 2) - (count - dof) / 2 * math.log(dof / 2)

        def integrate(log_likelihood: Tensor) -> tuple[Tensor, Tensor]:
            """Return the log-likelihood without beta, and its derivative by the one with beta."""
            squares = (at_no_error - log_likelihood).clamp(min=1e-6 * dof)
            return at_no_error - dof / 2 + level - count / 2 * (2 * squares / dof).log(), count / 2 / squares

        self._integrate_beta = integrate

    def _weights_and_log_prior(self, points: Tensor) -> tuple[Tensor, Tensor]:
        weights, log_det = self.model.constrain(points)
        log_prior = self._named.log_prob(weights[:, self._named.indices].double()) + log_det
        if self.model.groups:
            log_prior = log_prior + self._prior_value_and_grad(weights)[0]
        return weights, log_prior

    @torch.no_grad()
    def log_prob(self, points: Tensor, *, minibatch: bool = False) -> Tensor:
        weights, log_prior = self._weights_and_log_prior(points.to(self.start))
        log_likelihood = self.log_likelihood(weights, minibatch=minibatch)
        if self._integrate_beta is not None:
            log_likelihood, _ = self._integrate_beta(log_likelihood)
        return log_likelihood + log_prior

    @torch.enable_grad()
    def value_and_grad(self, points: Tensor, *, minibatch: bool = False) -> tuple[Tensor, Tensor]:
        points = points.detach().requires_grad_()
        weights, log_prior = self._weights_and_log_prior(points)
        log_likelihood, gradient = self.likelihood_value_and_grad(weights.detach(), minibatch=minibatch)
        if self._integrate_beta is not None:
            log_likelihood, factor = self._integrate_beta(log_likelihood)
            gradient = gradient * factor[:, None]
        (by_points,) = torch.autograd.grad((weights * gradient).sum() + log_prior.sum(), points)
        return log_likelihood + log_prior.detach(), by_points

    def grad(self, points: Tensor) -> Tensor:
        return self.value_and_grad(points)[1]

    def _batch_value_and_grad(self, points: Tensor, batch: Batch) -> list[Tensor]:
        values, gradients = super()._batch_value_and_grad(points, batch)
        network = self.problem.network
        if isinstance(network, FormulaNetwork) and not gradients.sum().isfinite():
            # Its Jacobian mends the NaN that autograd gives at such points as x = 0.
            for row in (values.isfinite() & ~gradients.isfinite().all(1)).nonzero()[:, 0].tolist():
                output, jacobian = network.jacobian(points[row], batch.x)
                score = terms_of(self.model.likelihood, batch.y).score(output)
                gradients[row] = score.flatten() @ jacobian.flatten(0, 1)
        return [values, gradients]

    def fit_beta(self, points: Tensor) -> None:
        self._integrate_beta = None
        super().fit_beta(self.model.constrain(points)[0])

    def monitored(self, points: Tensor) -> Tensor:
        weights, _ = self.model.constrain(points)
        if not self.nonlinear:
            return weights
        return torch.cat([super().monitored(weights), weights[:, self._named.indices]], 1)
