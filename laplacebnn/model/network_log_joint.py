"""The log joint of a `Model` on its training rows."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.runtime import differentiable
from laplacebnn.data.batch import Batch
from laplacebnn.likelihoods.general.reestimation import StencilStep, beta_ceiling, sigma_sums
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.likelihoods.general.terms import Terms, terms_of
from laplacebnn.likelihoods.noise import as_noise
from laplacebnn.model.log_joint import LogJoint, chains_within
from laplacebnn.model.model import Model
from laplacebnn.model.noise_integral import Integral, beta_integral
from laplacebnn.model.problem import Problem
from laplacebnn.networks.batched import BatchedNetwork

#: The numbers in the activations of a default minibatch, below which a step costs little more than its overhead.
STEP_NUMEL = 2**14
#: The most weight vectors that `log_prob` sends through the network at once.
MAX_STACKED_POINTS = 64


class NetworkLogJoint(LogJoint):
    """ln p(y | w) + ln p(w) of a `Model` on its training rows, over the points of its prior.

    Where the model has a `noise_dof`, beta is integrated out.
    """

    problem: Problem

    @differentiable()
    def __init__(self, model: Model, problem: Problem, batch_size: int | None = None) -> None:
        self.model = model
        self.problem = problem
        self._prior = model.weight_prior
        self.has_gaussian_prior = self._prior.is_diagonal
        self.start = self._prior.starting_point(model.weights)
        self.nonlinear = problem.has_hidden_units
        self._network = BatchedNetwork(problem.network, model.weights, problem.example_batch.x, problem.row_numel)
        if batch_size is None:
            batch_size = max(128, STEP_NUMEL // problem.row_numel)
        rows = problem.minibatch_rows(batch_size)
        self.n_batches = problem.data.rows / rows
        self.activation_numel = rows * problem.row_numel
        self.cheap_points = 2 * STEP_NUMEL // self.activation_numel
        if self._network.is_batched:
            # With fewer activations than this in all chains, a leapfrog step costs little more than its overhead.
            self.free_chains = chains_within(2**17 / (problem.data.rows * problem.row_numel))
        self._minibatches = problem.data.minibatches(rows)

        self._beta_integral: Integral | None = None
        if model.noise_dof < math.inf:
            statistics = problem.statistics(model.likelihood, model.weights)
            self._beta_integral = beta_integral(model, statistics, has_minibatches=self.n_batches > 1)
            if self._beta_integral is None:
                self.model = model.changed(noise_dof=math.inf, held_dofs=(model.noise_dof,))

    @torch.no_grad()
    def log_prob(self, points: Tensor, *, minibatch: bool = False) -> Tensor:
        def term(weights: Tensor, batch: Batch) -> list[Tensor]:
            output = self._network(weights, batch.x)
            return [_sum_by_point(self._terms(output, batch), output)]

        prior = self._prior.at(points.to(self.start))
        chunks = prior.weights.split(MAX_STACKED_POINTS)
        log_likelihood = torch.cat([self._sum_over_rows(term, chunk, minibatch)[0] for chunk in chunks])
        if self._beta_integral is not None:
            log_likelihood, _ = self._beta_integral(log_likelihood)
        return log_likelihood + prior.log_prob()

    def value_and_grad(self, points: Tensor, *, minibatch: bool = False) -> tuple[Tensor, Tensor]:
        prior = self._prior.at(points)
        log_likelihood, gradient = self.likelihood_value_and_grad(prior.weights, minibatch=minibatch)
        if self._beta_integral is not None:
            log_likelihood, factor = self._beta_integral(log_likelihood)
            gradient = gradient * factor[:, None]
        return log_likelihood + prior.log_prob(), prior.pull_back(gradient)

    def grad(self, points: Tensor) -> Tensor:
        if self._beta_integral is not None:
            return self.value_and_grad(points)[1]
        prior = self._prior.at(points)
        (gradient,) = self._sum_over_rows(partial(self._batch_grad, with_value=False), prior.weights, minibatch=False)
        return prior.pull_back(gradient)

    def likelihood_value_and_grad(self, points: Tensor, *, minibatch: bool = False) -> tuple[Tensor, Tensor]:
        gradient, value = self._sum_over_rows(self._batch_grad, points.detach(), minibatch)
        return value, gradient

    def kl_to_prior(self, mean: Tensor, variances: Tensor, half_log_det: Tensor) -> Tensor:
        precision = self.model.prior_precision
        offset = self._prior.offset(mean)
        expected_squares = (torch.addcmul(variances, offset, offset) * precision).sum()
        return 0.5 * expected_squares - half_log_det - 0.5 * (len(precision) + precision.log().sum())

    def fit_beta(self, points: Tensor) -> None:
        likelihood = self.model.likelihood
        self._beta_integral = None
        weights, _ = self.model.constrain(points.detach())
        first, *rest = (self.problem.statistics(likelihood, vector) for vector in weights)
        statistics = sum(rest, first)
        if statistics.hold_at_any_beta:
            self.model = self.model.replace(beta=as_noise(likelihood).best_betas(statistics))
            return
        for _ in range(3):
            self.model = self.model.replace(beta=self._newton_step_on_beta(weights))

    @torch.no_grad()
    def _newton_step_on_beta(self, points: Tensor) -> Tensor:
        """Return a better beta for targets with a sigma or limits, for which there is no formula."""
        stencil = StencilStep(self.model.likelihood, "beta", self.model.device)

        def term(batch: Batch) -> list[Tensor]:
            output = self._network(points, batch.x).flatten(0, 1)
            y = batch.y.repeated(len(points))
            return [stencil.log_likelihoods(output, y) / len(points), sigma_sums(batch.y)]

        log_likelihoods, sums = self.problem.sum(term, copies=len(points))
        return stencil.moved(stencil.step(log_likelihoods)).clamp(max=beta_ceiling(sums))

    @torch.no_grad()
    def monitored(self, points: Tensor) -> Tensor:
        """With hidden units, return some outputs on training rows, since symmetric copies of a network share them."""
        weights, _ = self._prior.constrain(points)
        if not self.nonlinear:
            return weights
        outputs = self._network(weights, self.problem.data.example_rows(32).x).flatten(1)
        stride = max(1, outputs.shape[1] // 64)
        return torch.cat([outputs[:, ::stride], weights[:, self._prior.precision == 0]], 1)

    @torch.no_grad()
    def predictive_fit(self, points: Tensor) -> tuple[Tensor, LossStatistics]:
        """Return -ln p of the rows under the mixture over `points`, and the statistics of its mean output."""
        likelihood = self.model.likelihood
        weights, _ = self.model.constrain(points)

        def term(batch: Batch) -> list[Any]:
            output = self._network(weights, batch.x)
            by_row = self._log_probs(points, output, batch._replace(y=batch.y.unweighted())).logsumexp(0)
            error = -(by_row - math.log(len(points))) @ batch.y.row_weights.double()
            return [error, terms_of(likelihood, batch.y).statistics(output.mean(0))]

        error, statistics = self.problem.sum(term, copies=len(points))
        return error, statistics

    def _log_probs(self, points: Tensor, output: Tensor, batch: Batch) -> Tensor:
        """Return ln p [S, n] of a batch's rows, given the outputs [S, n, ...] of S points."""
        return self._terms(output, batch).log_prob(output.flatten(0, 1)).view(len(output), -1).double()

    def _sum_over_rows(
        self, term: Callable[..., list[Tensor]], points: Tensor, minibatch: bool, copies: int = 1
    ) -> list[Tensor]:
        """Sum `term(points, batch)` over all rows, or estimate that sum from the next minibatch."""
        if minibatch:
            return self.problem.data.estimate(lambda batch: term(points, batch), self._minibatches)
        return self.problem.sum(lambda batch: term(points, batch), copies * min(len(points), MAX_STACKED_POINTS))

    def _terms(self, output: Tensor, batch: Batch) -> Terms:
        """Return the terms of a batch's outputs [S, n, ...] at S points, which they take flattened to [S n, ...]."""
        self.problem.check_output(self.model.likelihood, output[0], batch)
        return terms_of(self.model.likelihood, batch.y.repeated(len(output)))

    def _batch_grad(self, weights: Tensor, batch: Batch, with_value: bool = True) -> list[Tensor]:
        """Return the gradient [S, P] of one batch's ln p(y | w), and then its value [S]."""
        # VI's one draw takes fewer operations, unless autograd's gradient may need to be mended.
        if len(weights) == 1 and not self.problem.network.has_few_weights:
            if not with_value:
                return [self.problem.grad(self.model.likelihood, weights[0], batch)[None]]
            value, gradient = self.problem.value_and_grad(self.model.likelihood, weights[0], batch)
            return [gradient[None], value[None]]
        output, vjp = self._network.linearise(weights, batch.x)
        terms = self._terms(output, batch)
        gradient = vjp(terms.score(output.flatten(0, 1)).view(output.shape))
        return [gradient, _sum_by_point(terms, output)] if with_value else [gradient]


def _sum_by_point(terms: Terms, output: Tensor) -> Tensor:
    return terms.log_prob(output.flatten(0, 1)).view(len(output), -1).sum(1, dtype=torch.float64)
