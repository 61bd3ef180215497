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
from laplacebnn.core.runtime import differentiable, seeded
from laplacebnn.data.batch import Batch
from laplacebnn.likelihoods.gaussian import NoiseLikelihood
from laplacebnn.model.batched import BatchedNetwork
from laplacebnn.model.density import Density
from laplacebnn.model.distributed import read_problem
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem

#: The numbers in the activations of a default minibatch, below which a step costs little more than its overhead.
STEP_NUMEL = 2**14


class LogJoint(ABC):
    """Points are [S, size], and values are float64.

    Attributes
    ----------
    model : Model or Density
    start : Tensor [size]
    smooth : bool
        Whether there is a gradient.
    hidden : bool
        Whether there are hidden units, whose symmetries make single weights meaningless.
    """

    model: Any
    problem: Problem | None = None
    start: Tensor
    smooth, hidden = True, False
    #: The minibatches in one pass over the data, and how many points one step can take at little extra cost.
    batches, cheap_points = 1.0, 128

    @abstractmethod
    def log_prob(self, points: Tensor, *, minibatch: bool = False) -> Tensor:
        """ln p(y, w) [S], or an unbiased estimate of it from the next minibatch. It is detached."""

    @abstractmethod
    def slope(self, points: Tensor, *, minibatch: bool = False) -> tuple[Tensor, Tensor]:
        """That, and its gradient."""

    def require_gradient(self, method: str) -> None:
        if not self.smooth:
            raise ValueError(
                f"{method} needs a gradient, but the density is discrete, or autograd's gradient of it is missing "
                'or wrong. Write it with torch operations, or use lb.VI("mean_field"), which needs none.'
            )

    @full_precision()
    def elbo(self, draw: Callable[[int], tuple[Tensor, Tensor]], samples: int, seed: int | None) -> float:
        """The mean of ln p - ln q, where `draw` gives points and their ln q."""
        check_count("samples", samples)
        together, total = min(4096, batch_rows(len(self.start), self.start.device)), 0.0
        seed = self.problem.data.common_seed(seed) if self.problem else seed
        with torch.no_grad(), seeded(seed, self.start.device):
            for done in range(0, samples, together):
                points, log_q = draw(min(together, samples - done))
                total += float((self.log_prob(points) - log_q).sum())
        return total / samples


@differentiable()
def make_log_joint(model: Model | Density, data: Any, batch_size: int | None = None) -> LogJoint:
    if isinstance(model, Density):
        return DensityLogJoint(model, data)
    # A loader draws from the generator, which must not make the fit differ from one on the same rows as tensors.
    with seeded(0, model.function.device):
        problem = read_problem(model, data)
        problem.data.require_second_pass("this method")
        return NetworkLogJoint(problem.model, problem.cached(), batch_size)


class NetworkLogJoint(LogJoint):
    problem: Problem

    @differentiable()
    def __init__(self, model: Model, problem: Problem, batch_size: int | None = None) -> None:
        self.model, self.problem, self.start, self.hidden = model, problem, model.weights, not problem.linear
        self._ensemble = BatchedNetwork(problem.network, self.start, problem.example_batch.x, problem.row_numel)
        rows = min(problem.data.rows, batch_size or max(128, STEP_NUMEL // problem.row_numel))
        self.batches, self.cheap_points = problem.data.rows / rows, 2 * STEP_NUMEL // (rows * problem.row_numel)
        self._minibatches = problem.data.minibatches(rows)

    def _values(self, points: Tensor, batch: Batch) -> Tensor:
        output, y = self._ensemble(points, batch.x), batch.y
        if y.ndim > 2 or output.ndim > 3:  # only then can shapes differ from the probe's
            self.model.likelihood.check_shapes(output[0], y)
        each = self.model.likelihood.log_prob(output.flatten(0, 1), y.expand(len(points), *y.shape).flatten(0, 1))
        return each.view(len(points), -1).sum(1, dtype=torch.float64)

    def _slopes_together(self, points: Tensor, batch: Batch) -> list[Tensor]:
        points = points.detach().requires_grad_()
        values = self._values(points, batch)
        return [values.detach(), *torch.autograd.grad(values.sum(), points)]

    def _slopes_in_turn(self, points: Tensor, batch: Batch) -> list[Tensor]:
        each = [self.problem.batch_error(self.model.likelihood, point, batch) for point in points]
        return [-torch.stack(parts) for parts in zip(*each)]

    @cached_property
    def _slopes(self) -> Callable[[Tensor, Batch], list[Tensor]]:
        """A checkpointed block, for one, reads its weights again in the backward pass."""
        trial = torch.stack([self.start, 0.9 * self.start, 0.8 * self.start + 0.01])
        expected = self._slopes_in_turn(trial, self.problem.example_batch)[1]
        try:
            agree = not differ(expected, self._slopes_together(trial, self.problem.example_batch)[1])
        except RuntimeError:
            agree = False
        return self._slopes_together if agree else self._slopes_in_turn

    def _sum(self, term: Callable[[Tensor, Batch], list[Tensor]], points: Tensor, minibatch: bool) -> list[Tensor]:
        if not minibatch:
            return self.problem.sum(lambda batch: term(points, batch), copies=min(len(points), 64))
        return self.problem.data.estimate(lambda batch: term(points, batch), self._minibatches)

    def likelihood_slope(self, points: Tensor, minibatch: bool) -> list[Tensor]:
        return self._sum(self._slopes, points, minibatch)

    def _prior_slope(self, points: Tensor) -> tuple[Tensor, Tensor]:
        offset = self.model.offset(points)
        slope = offset * -self.model.prior_precision
        return (slope * offset).sum(1) / 2 + self._prior_constant, slope

    @cached_property
    def _prior_constant(self) -> Tensor:
        return (self.model.prior_precision / (2 * math.pi)).log().sum() / 2

    @torch.no_grad()
    def log_prob(self, points: Tensor, *, minibatch: bool = False) -> Tensor:
        parts = points.to(self.start).split(64)
        each = [self._sum(lambda some, batch: [self._values(some, batch)], part, minibatch)[0] for part in parts]
        return torch.cat(each) + self._prior_slope(points)[0]

    def slope(self, points: Tensor, *, minibatch: bool = False) -> tuple[Tensor, Tensor]:
        value, gradient = self.likelihood_slope(points, minibatch)
        prior, prior_gradient = self._prior_slope(points.detach())
        return value + prior, gradient.add_(prior_gradient)

    def fit_beta(self, points: Tensor) -> None:
        """Take the beta that maximises the ELBO, given draws from q. For Student-t noise, take one EM step."""
        noise = self.model.likelihood
        assert isinstance(noise, NoiseLikelihood)
        first, *rest = (self.problem.misfit(noise, point) for point in points.detach())
        misfit = sum(rest, first)
        self.model = self.model.replace(beta=(misfit.count / noise.weighted_squares(misfit)).nan_to_num(1.0, 1e30))

    @torch.no_grad()
    def monitored_outputs(self, points: Tensor) -> Tensor:
        """Some outputs [S, n] on the training rows, in which all symmetric copies of a network agree."""
        outputs = self._ensemble(points, self.problem.data.some_rows(32).x).flatten(1)
        return outputs[:, :: max(1, outputs.shape[1] // 64)]


class DensityLogJoint(LogJoint):
    def __init__(self, density: Density, data: Any = None) -> None:
        if data is not None:
            raise ValueError("A Density takes no data. Pass the method by name, as in fit(density, method=lb.HMC()).")
        self.model, self.space, self.start = density, density.space, density.starts[0]
        # More rows than coordinates, so that a sum over the wrong axis shows.
        values = self.space.constrain(self.start.repeat(density.dim + 1 if density.dim < 64 else 3, 1))[0]
        with torch.no_grad():
            found = density.checked_terms(density.log_prob(values), values).sum(1)
        if not found.isfinite().all():
            raise ValueError(
                f"log_prob is {'NaN' if found.isnan().any() else 'infinite'} at the start, {values[0, :8].tolist()}. "
                "Pass init= with a point where it is finite, and support= if it is not defined everywhere."
            )

    def _terms(self, values: Tensor) -> Tensor:
        try:
            result = self.model.log_prob(values.clone())
        except (ValueError, torch.linalg.LinAlgError):
            # A trial step can overflow a scale, which `torch.distributions` refuses. That point is bad, not the rest.
            if len(values) > 1:
                return torch.cat([self._terms(row) for row in values.split(1)])
            return (values[:, :1] * 0 - torch.inf).expand(1, len(self.model.factors or [0]))
        return self.model.checked_terms(result, values)

    def value(self, points: Tensor) -> Tensor:
        """ln p with its graph."""
        if self.space.plain:
            return self._terms(points).sum(1)
        values, log_det = self.space.constrain(points)
        return self._terms(values).sum(1) + log_det

    @torch.no_grad()
    def log_prob(self, points: Tensor, *, minibatch: bool = False) -> Tensor:
        return self.value(points.detach())

    def slope(self, points: Tensor, *, minibatch: bool = False) -> tuple[Tensor, Tensor]:
        points = points.detach().requires_grad_()
        value = self.value(points)
        return value.detach(), torch.autograd.grad(value.sum(), points)[0]

    @cached_property
    def _holders(self) -> Tensor:
        pairs = [(t, p) for t, held in enumerate(self.model.factors) for c in held for p in self.space.places(c)]
        return torch.tensor(sorted(set(pairs)), device=self.start.device).T

    @torch.no_grad()
    def local_log_probs(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """ln p [S], and for each entry of the points the sum of the terms that hold it, [S, size]."""
        values, log_det = self.space.constrain(points)
        terms, (term, place) = self._terms(values), self._holders
        local = torch.zeros_like(points).index_add_(1, place, terms[:, term])
        local[:, : self.space.continuous] += log_det[:, None]
        return terms.sum(1) + log_det, local

    @cached_property
    def smooth(self) -> bool:  # type: ignore[override]
        """Whether autograd agrees with finite differences. It does not, where part of log_prob leaves torch."""
        if self.space.ranges:
            return False
        with seeded(0, self.start.device):
            direction, jitter = self.start.new_empty(2, 8, len(self.start)).normal_()
        points = self.start + 1e-3 * jitter
        try:
            value, gradient = self.slope(points)
        except (RuntimeError, TypeError):
            return False
        expected = (gradient * direction).sum(1)
        for step in (1e-3, 1e-5, 1e-7):
            found = (self.log_prob(points + step * direction) - self.log_prob(points - step * direction)) / (2 * step)
            wrong = (found - expected).abs() > 0.01 * (found.abs() + expected.abs()) + 1e-14 * (1 + value.abs()) / step
            if wrong.sum() <= 2:
                return True
        return False
