"""The log joint of a `Model` on its training rows."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.checks import differ, nearby
from laplacebnn.core.runtime import differentiable
from laplacebnn.data.batch import Batch
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.general.reading import check_shapes
from laplacebnn.likelihoods.general.reestimation import StencilStep, beta_ceiling, sigma_sums
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.likelihoods.noise import as_noise
from laplacebnn.model.log_joint import LogJoint, chains_within
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem
from laplacebnn.networks.batched import BatchedNetwork
from laplacebnn.networks.perceptron import ForwardPass

#: The numbers in the activations of a default minibatch, below which a step costs little more than its overhead.
STEP_NUMEL = 2**14
MIN_BATCH_ROWS = 128
#: The numbers in the activations of all chains, below which a leapfrog step costs little more than its overhead.
FREE_NUMEL = 2**17
#: The most weight vectors that `log_prob` sends through the network at once.
MAX_STACKED_POINTS = 64
#: The training rows whose outputs are monitored, and about how many of those outputs are kept.
MONITORED_ROWS = 32
MONITORED_OUTPUTS = 64
#: The steps that `fit_beta` takes where it has no formula.
NEWTON_STEPS = 3

_BatchTerm = Callable[[Tensor, Batch], list[Tensor]]


class NetworkLogJoint(LogJoint):
    """ln p(y | w) + ln p(w) of a `Model` on its training rows."""

    problem: Problem
    has_gaussian_prior = True

    @differentiable()
    def __init__(self, model: Model, problem: Problem, batch_size: int | None = None) -> None:
        self.model = model
        self.problem = problem
        self.start = model.weights
        self.nonlinear = problem.has_hidden_units
        self._network = BatchedNetwork(problem.network, self.start, problem.example_batch.x, problem.row_numel)
        if batch_size is None:
            batch_size = max(MIN_BATCH_ROWS, STEP_NUMEL // problem.row_numel)
        if problem.network.rows_interact:
            batch_size = len(problem.example_batch.y)
        rows = min(problem.data.rows, batch_size)
        self.n_batches = problem.data.rows / rows
        self.activation_numel = rows * problem.row_numel
        self.cheap_points = 2 * STEP_NUMEL // self.activation_numel
        if self._network.is_batched:
            self.free_chains = chains_within(FREE_NUMEL / (problem.data.rows * problem.row_numel))
        self._alpha = model.prior_precision.to(self.start)
        self._minibatches = problem.data.minibatches(rows)

    @torch.no_grad()
    def log_prob(self, points: Tensor, *, minibatch: bool = False) -> Tensor:
        return self.log_likelihood(points, minibatch=minibatch) + self._prior_value_and_grad(points)[0]

    @torch.no_grad()
    def log_likelihood(self, weights: Tensor, *, minibatch: bool = False) -> Tensor:
        """Return ln p(y | w) [S] at weights [S, P]."""

        def term(chunk: Tensor, batch: Batch) -> list[Tensor]:
            return [self._log_likelihood(chunk, batch)]

        chunks = weights.to(self.start).split(MAX_STACKED_POINTS)
        return torch.cat([self._sum_over_rows(term, chunk, minibatch)[0] for chunk in chunks])

    def value_and_grad(self, points: Tensor, *, minibatch: bool = False) -> tuple[Tensor, Tensor]:
        log_likelihood, gradient = self.likelihood_value_and_grad(points, minibatch=minibatch)
        log_prior, prior_gradient = self._prior_value_and_grad(points.detach())
        return log_likelihood + log_prior, gradient.add_(prior_gradient)

    def grad(self, points: Tensor) -> Tensor:
        (gradient,) = self._sum_over_rows(self._batch_grad, points, minibatch=False)
        return gradient.addcmul_(self.model.offset(points.detach()), self._alpha, value=-1)

    def likelihood_value_and_grad(self, points: Tensor, *, minibatch: bool = False) -> tuple[Tensor, Tensor]:
        value, gradient = self._sum_over_rows(self._batch_value_and_grad, points, minibatch)
        return value, gradient

    def kl_to_prior(self, mean: Tensor, variances: Tensor, half_log_det: Tensor) -> Tensor:
        precision = self.model.prior_precision
        offset = self.model.offset(mean)
        expected_squares = (torch.addcmul(variances, offset, offset) * precision).sum()
        return 0.5 * expected_squares - half_log_det - 0.5 * (len(precision) + precision.log().sum())

    def fit_beta(self, points: Tensor) -> None:
        likelihood = self.model.likelihood
        first, *rest = (self.problem.statistics(likelihood, point) for point in points.detach())
        statistics = sum(rest, first)
        if statistics.hold_at_any_beta:
            self.model = self.model.replace(beta=as_noise(likelihood).best_betas(statistics))
            return
        for _ in range(NEWTON_STEPS):
            self.model = self.model.replace(beta=self._newton_step_on_beta(points.detach()))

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
        if not self.nonlinear:
            return points
        outputs = self._network(points, self.problem.data.example_rows(MONITORED_ROWS).x).flatten(1)
        stride = max(1, outputs.shape[1] // MONITORED_OUTPUTS)
        return outputs[:, ::stride]

    @torch.no_grad()
    def predictive_fit(self, points: Tensor) -> tuple[Tensor, LossStatistics]:
        """Return -ln p of the rows under the mixture over `points`, and the statistics of its mean output."""
        likelihood = self.model.likelihood

        def term(batch: Batch) -> list[Any]:
            output = self._network(points, batch.x)
            by_row = self._log_likelihood_by_row(output, batch.y.unweighted()).double().logsumexp(0)
            error = -(by_row - math.log(len(points))) @ batch.y.row_weights.double()
            return [error, terms_of(likelihood, batch.y).statistics(output.mean(0))]

        error, statistics = self.problem.sum(term, copies=len(points))
        return error, statistics

    def _sum_over_rows(self, term: _BatchTerm, points: Tensor, minibatch: bool) -> list[Tensor]:
        """Sum `term(points, batch)` over all rows, or estimate that sum from the next minibatch."""
        if minibatch:
            return self.problem.data.estimate(lambda batch: term(points, batch), self._minibatches)
        return self.problem.sum(lambda batch: term(points, batch), copies=min(len(points), MAX_STACKED_POINTS))

    def _log_likelihood(self, points: Tensor, batch: Batch) -> Tensor:
        """Return ln p(y | w) [S] of one batch."""
        return self._log_likelihood_by_row(self._network(points, batch.x), batch.y).sum(1, dtype=torch.float64)

    def _log_likelihood_by_row(self, output: Tensor, y: Targets) -> Tensor:
        """Return ln p(y | output) [S, n], given the outputs [S, n, ...] at S points."""
        likelihood = self.model.likelihood
        if len(y.shape) > 2 or output.ndim > 3:  # only then can the shapes differ from the example batch's
            check_shapes(likelihood, output[0], y.values)
        return terms_of(likelihood, y.repeated(len(output))).log_prob(output.flatten(0, 1)).view(len(output), -1)

    def _batch_grad(self, points: Tensor, batch: Batch) -> list[Tensor]:
        if len(points) == 1:
            return [self.problem.grad(self.model.likelihood, points[0], batch).unsqueeze(0)]
        if forward := self.problem.forward_pass(points, batch):
            return [self._backpropagate(forward, batch)]
        return self._autograd_value_and_grad(points, batch)[1:]

    def _batch_value_and_grad(self, points: Tensor, batch: Batch) -> list[Tensor]:
        if len(points) == 1:
            return [part.unsqueeze(0) for part in self.problem.value_and_grad(self.model.likelihood, points[0], batch)]
        if forward := self.problem.forward_pass(points, batch):
            values = self._log_likelihood_by_row(forward.output, batch.y).sum(1, dtype=torch.float64)
            return [values, self._backpropagate(forward, batch)]
        return self._autograd_value_and_grad(points, batch)

    def _backpropagate(self, forward: ForwardPass, batch: Batch) -> Tensor:
        output = forward.output
        scores = terms_of(self.model.likelihood, batch.y.repeated(len(output))).score(output.flatten(0, 1))
        return forward.vjp(scores.view(output.shape))

    def _stacked_value_and_grad(self, points: Tensor, batch: Batch) -> list[Tensor]:
        points = points.detach().requires_grad_()
        values = self._log_likelihood(points, batch)
        (gradient,) = torch.autograd.grad(values.sum(), points)
        return [values.detach(), gradient]

    def _looped_value_and_grad(self, points: Tensor, batch: Batch) -> list[Tensor]:
        values, gradients = zip(*(self.problem.value_and_grad(self.model.likelihood, point, batch) for point in points))
        return [torch.stack(values), torch.stack(gradients)]

    @cached_property
    def _autograd_value_and_grad(self) -> _BatchTerm:
        """The stacked gradient if it is right on the example batch, or else the slower loop over points.

        It is wrong, for one, where a checkpointed block reads its weights again in the backward pass.
        """
        weights = self.model.weights
        points = torch.stack([weights, 0.9 * weights, 0.8 * weights + 0.01])
        if self.problem.network.is_formula:
            points = nearby(weights)
        _, expected = self._looped_value_and_grad(points, self.problem.example_batch)
        try:
            _, found = self._stacked_value_and_grad(points, self.problem.example_batch)
        except RuntimeError:
            return self._looped_value_and_grad
        return (
            self._looped_value_and_grad
            if differ(expected.nan_to_num(0, 0, 0), found.nan_to_num(0, 0, 0))
            else self._stacked_value_and_grad
        )

    def _prior_value_and_grad(self, points: Tensor) -> tuple[Tensor, Tensor]:
        offset = self.model.offset(points)
        gradient = offset * -self.model.prior_precision
        return (gradient * offset).sum(1) / 2 + self._log_prior_at_mean, gradient

    @cached_property
    def _log_prior_at_mean(self) -> Tensor:
        precision = self.model.prior_precision
        return (precision[precision > 0] / (2 * math.pi)).log().sum() / 2
