"""A log density over a flat vector: all that VI, SVGD and HMC see of a `Model` or a `Density`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.checks import differ
from laplacebnn.core.devices import full_precision
from laplacebnn.core.errors import check_count
from laplacebnn.core.memory import batch_rows
from laplacebnn.core.random import normal, redirected, seeded
from laplacebnn.core.runtime import differentiable
from laplacebnn.data.batch import Batch
from laplacebnn.data.targets import Y, repeated, row_weights, unweighted, values_of
from laplacebnn.likelihoods.reestimation import StencilStep, beta_ceiling, sigma_sums
from laplacebnn.likelihoods.statistics import LossStatistics
from laplacebnn.likelihoods.terms import terms_of
from laplacebnn.model.batched import BatchedNetwork
from laplacebnn.model.data_checks import DataMoments
from laplacebnn.model.density import Density
from laplacebnn.model.distributed import read_problem
from laplacebnn.model.model import Model
from laplacebnn.model.perceptron import ForwardPass
from laplacebnn.model.problem import Problem

#: The numbers in the activations of a default minibatch, below which a step costs little more than its overhead.
STEP_NUMEL = 2**14
MIN_BATCH_ROWS = 128
#: The most weight vectors that `log_prob` sends through the network at once.
MAX_STACKED_POINTS = 64
#: The most draws that an estimate of the ELBO holds at once.
MAX_ELBO_DRAWS = 4096
#: The training rows whose outputs are monitored, and about how many of those outputs are kept.
MONITORED_ROWS = 32
MONITORED_OUTPUTS = 64
#: The steps that `fit_beta` takes where it has no formula.
NEWTON_STEPS = 3

_BatchTerm = Callable[[Tensor, Batch], list[Tensor]]


class LogJoint(ABC):
    """The unnormalised log posterior ln p(y, w), as a function of points w [S, P]. Its values are float64.

    Whatever a method does differently for a network and for a density follows from the attributes below.

    Attributes
    ----------
    model : Model or Density
    problem : Problem or None
        The network with its training rows. A density has none.
    start : Tensor [P]
        The point at which a search starts.
    starts : Tensor [n, P] or None
        A density's starting points, over which chains and particles spread. The first is `start`.
    has_gradient : bool
        Whether `value_and_grad` can be used.
    nonlinear : bool
        Whether this is a network with hidden units, whose symmetries make single weights meaningless.
    can_anneal : bool
        Whether VI may fade ln p in. Tempering a network's likelihood would undo the fit that it starts from.
    has_gaussian_prior : bool
        Whether `likelihood_value_and_grad` and `kl_to_prior` can be used.
    has_factors : bool
        Whether `local_log_probs` can be used.
    n_batches : float
        The number of minibatches in one pass over the data.
    cheap_points : int
        How many points one step can evaluate at little more than the cost of one.
    activation_numel : int
        The numbers that a minibatch's gradient holds for each point, where that is known.
    """

    model: Any
    problem: Problem | None = None
    start: Tensor
    starts: Tensor | None = None
    has_gradient = True
    nonlinear = False
    can_anneal = False
    has_gaussian_prior = False
    has_factors = False
    n_batches = 1.0
    cheap_points = 128
    activation_numel = 0

    @abstractmethod
    def log_prob(self, points: Tensor, *, minibatch: bool = False) -> Tensor:
        """Return ln p(y, w) [S], detached. With `minibatch`, return an unbiased estimate from the next minibatch."""

    @abstractmethod
    def value_and_grad(self, points: Tensor, *, minibatch: bool = False) -> tuple[Tensor, Tensor]:
        """Return `log_prob` [S] and its gradient [S, P], both detached."""

    def grad(self, points: Tensor) -> Tensor:
        """Return the gradient [S, P] alone, over all rows."""
        return self.value_and_grad(points)[1]

    def likelihood_value_and_grad(self, points: Tensor, *, minibatch: bool = False) -> tuple[Tensor, Tensor]:
        """Return ln p(y | w) [S] and its gradient [S, P], without the prior."""
        raise NotImplementedError

    def kl_to_prior(self, mean: Tensor, variances: Tensor, half_log_det: Tensor) -> Tensor:
        """Return KL(q || prior) for a Gaussian q with this mean [P], marginal variances [P] and ln det(Sigma) / 2."""
        raise NotImplementedError

    def local_log_probs(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return ln p [S], and for each entry of the points the sum of the terms that depend on it, [S, P]."""
        raise NotImplementedError

    def fit_beta(self, points: Tensor) -> None:
        """Give `model` the beta that maximises the ELBO, from draws of q. For Student-t noise, take one EM step."""
        raise NotImplementedError

    def monitored(self, points: Tensor) -> Tensor:
        """Return the quantities [S, n] by which to judge whether chains agree. By default they are the points."""
        return points

    def require_gradient(self, method: str) -> None:
        """Raise an error that names `method`, if there is no gradient."""
        if not self.has_gradient:
            raise ValueError(
                f"{method} needs a gradient, but the density is discrete, or autograd's gradient of it is missing "
                'or wrong. Write it with torch operations, or use lb.VI("mean_field"), which needs none.'
            )

    @full_precision()
    def elbo(self, draw: Callable[[int], tuple[Tensor, Tensor]], samples: int, seed: int | None) -> float:
        """Estimate E_q[ln p - ln q] from `samples` draws. `draw(count)` returns points [count, P] and their ln q."""
        check_count("samples", samples)
        chunk = min(MAX_ELBO_DRAWS, batch_rows(len(self.start), self.start.device))
        if self.problem is not None:
            seed = self.problem.data.common_seed(seed)
        total = 0.0
        with torch.no_grad(), seeded(seed, self.start.device):
            for done in range(0, samples, chunk):
                points, log_q = draw(min(chunk, samples - done))
                total += float((self.log_prob(points) - log_q).sum())
        return total / samples


@differentiable()
def make_log_joint(model: Model | Density, data: Any, batch_size: int | None = None) -> LogJoint:
    """Return the log joint of a model. `data` is what `fit` takes, or the `Problem` of an earlier fit."""
    if isinstance(model, Density):
        return DensityLogJoint(model, data)
    if isinstance(data, Problem):
        return NetworkLogJoint(model, data, batch_size)
    # A loader draws from the generator, which must not make the fit differ from one on the same rows as tensors.
    with seeded(0, model.device):
        problem = read_problem(model, data)
        problem.data.require_second_pass("this method")
        problem = problem.cached()
        if not problem.linear:
            DataMoments.of(problem).check_scale()
        return NetworkLogJoint(problem.model, problem, batch_size)


class NetworkLogJoint(LogJoint):
    """ln p(y | w) + ln p(w) of a `Model` on its training rows."""

    problem: Problem
    has_gaussian_prior = True

    @differentiable()
    def __init__(self, model: Model, problem: Problem, batch_size: int | None = None) -> None:
        self.model = model
        self.problem = problem
        self.start = model.weights
        self.nonlinear = not problem.linear
        self._network = BatchedNetwork(problem.network, self.start, problem.example_batch.x, problem.row_numel)
        if batch_size is None:
            batch_size = max(MIN_BATCH_ROWS, STEP_NUMEL // problem.row_numel)
        rows = min(problem.data.rows, batch_size)
        self.n_batches = problem.data.rows / rows
        self.activation_numel = rows * problem.row_numel
        self.cheap_points = 2 * STEP_NUMEL // self.activation_numel
        self._alpha = model.prior_precision.to(self.start)
        self._minibatches = problem.data.minibatches(rows)

    @torch.no_grad()
    def log_prob(self, points: Tensor, *, minibatch: bool = False) -> Tensor:
        def term(chunk: Tensor, batch: Batch) -> list[Tensor]:
            return [self._log_likelihood(chunk, batch)]

        chunks = points.to(self.start).split(MAX_STACKED_POINTS)
        log_likelihood = torch.cat([self._sum_over_rows(term, chunk, minibatch)[0] for chunk in chunks])
        log_prior, _ = self._prior_value_and_grad(points)
        return log_likelihood + log_prior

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
            beta = statistics.count / likelihood.sum_of_squares(statistics)
            self.model = self.model.replace(beta=beta.nan_to_num(nan=1.0, posinf=1e30))
            return
        for _ in range(NEWTON_STEPS):
            self.model = self.model.replace(beta=self._newton_step_on_beta(points.detach()))

    @torch.no_grad()
    def _newton_step_on_beta(self, points: Tensor) -> Tensor:
        """Return a better beta for targets with a sigma or limits, for which there is no formula."""
        stencil = StencilStep(self.model.likelihood, "beta", self.model.device)

        def term(batch: Batch) -> list[Tensor]:
            output = self._network(points, batch.x).flatten(0, 1)
            y = repeated(batch.y, len(points))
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
            by_row = self._log_likelihood_by_row(output, unweighted(batch.y)).double().logsumexp(0)
            error = -(by_row - math.log(len(points))) @ row_weights(batch.y).double()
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

    def _log_likelihood_by_row(self, output: Tensor, y: Y) -> Tensor:
        """Return ln p(y | output) [S, n], given the outputs [S, n, ...] at S points."""
        likelihood = self.model.likelihood
        if len(y.shape) > 2 or output.ndim > 3:  # only then can the shapes differ from the example batch's
            likelihood.check_shapes(output[0], values_of(y))
        return terms_of(likelihood, repeated(y, len(output))).log_prob(output.flatten(0, 1)).view(len(output), -1)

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
        scores = terms_of(self.model.likelihood, repeated(batch.y, len(output))).score(output.flatten(0, 1))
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
        points = torch.stack([self.start, 0.9 * self.start, 0.8 * self.start + 0.01])
        _, expected = self._looped_value_and_grad(points, self.problem.example_batch)
        try:
            _, found = self._stacked_value_and_grad(points, self.problem.example_batch)
        except RuntimeError:
            return self._looped_value_and_grad
        return self._looped_value_and_grad if differ(expected, found) else self._stacked_value_and_grad

    def _prior_value_and_grad(self, points: Tensor) -> tuple[Tensor, Tensor]:
        offset = self.model.offset(points)
        gradient = offset * -self.model.prior_precision
        return (gradient * offset).sum(1) / 2 + self._log_prior_at_mean, gradient

    @cached_property
    def _log_prior_at_mean(self) -> Tensor:
        return (self.model.prior_precision / (2 * math.pi)).log().sum() / 2


class DensityLogJoint(LogJoint):
    """The log of a `Density` in its unconstrained coordinates, with the Jacobian."""

    can_anneal = True

    def __init__(self, density: Density, data: Any = None) -> None:
        if data is not None:
            raise ValueError("A Density takes no data. Pass the method by name, as in fit(density, method=lb.HMC()).")
        self.model = density
        self.starts = density.starts
        self.start = density.starts[0]
        self.has_factors = bool(density.factors)
        self._check_start()

    @torch.no_grad()
    def _check_start(self) -> None:
        """Check that the user's function gives a finite result of the right shape at the start."""
        density = self.model
        # The number of rows differs from the number of coordinates, so that a sum over the wrong axis shows.
        rows = density.dim + 1 if density.dim < 64 else 3
        values, _ = density.constrain(self.start.repeat(rows, 1))
        with redirected(density.log_prob):
            log_prob = density.check_terms(density.log_prob(values), values).sum(1)
        if not log_prob.isfinite().all():
            fault = "NaN" if log_prob.isnan().any() else "infinite"
            raise ValueError(
                f"log_prob is {fault} at the start, {values[0, :8].tolist()}. "
                "Pass init= with a point where it is finite, and support= if it is not defined everywhere."
            )

    @torch.no_grad()
    def log_prob(self, points: Tensor, *, minibatch: bool = False) -> Tensor:
        return self.model.unconstrained_log_prob(points.detach())

    def value_and_grad(self, points: Tensor, *, minibatch: bool = False) -> tuple[Tensor, Tensor]:
        points = points.detach().requires_grad_()
        value = self.model.unconstrained_log_prob(points)
        (gradient,) = torch.autograd.grad(value.sum(), points)
        return value.detach(), gradient

    @torch.no_grad()
    def local_log_probs(self, points: Tensor) -> tuple[Tensor, Tensor]:
        values, log_det = self.model.constrain(points)
        terms = self.model.log_terms(values)
        term_index, point_index = self._dependencies
        local = torch.zeros_like(points).index_add_(1, point_index, terms[:, term_index])
        local[:, : self.model.space.n_continuous] += log_det[:, None]
        return terms.sum(1) + log_det, local

    @cached_property
    def _dependencies(self) -> Tensor:
        """The pairs [2, n] of a term and an entry of the point on which that term depends."""
        pairs = {
            (term, index)
            for term, coordinates in enumerate(self.model.factors)
            for coordinate in coordinates
            for index in self.model.space.point_indices(coordinate)
        }
        return torch.tensor(sorted(pairs), device=self.start.device).T

    @cached_property
    def has_gradient(self) -> bool:  # type: ignore[override]
        """Whether autograd agrees with finite differences. It does not where part of log_prob leaves torch."""
        if self.model.discrete_ranges:
            return False
        with seeded(0, self.start.device):
            directions, jitter = normal(self.start, 2, 8, len(self.start))
        points = self.start + 1e-3 * jitter
        try:
            value, gradient = self.value_and_grad(points)
        except (RuntimeError, TypeError):
            return False
        by_autograd = (gradient * directions).sum(1)
        for step in (1e-3, 1e-5, 1e-7):
            ahead = self.log_prob(points + step * directions)
            behind = self.log_prob(points - step * directions)
            by_difference = (ahead - behind) / (2 * step)
            rounding = 1e-14 * (1 + value.abs()) / step
            tolerance = 0.01 * (by_difference.abs() + by_autograd.abs()) + rounding
            # Two of the eight may disagree, since a difference can cross a kink.
            if ((by_difference - by_autograd).abs() > tolerance).sum() <= 2:
                return True
        return False
