"""The log joint of a `Density`."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.random import normal, redirected, seeded
from laplacebnn.model.density import Density
from laplacebnn.model.log_joint import LogJoint, chains_within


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
    def free_chains(self) -> int:  # type: ignore[override]
        """The count follows from what autograd keeps of one point and of two. A timing would differ between runs."""
        if not self.has_gradient:
            return chains_within(0)
        try:
            one, two = (self._saved_sizes(count) for count in (1, 2))
        except RuntimeError:  # torch.func refuses such hooks
            return chains_within(0)
        loops_over_rows = len(two) > len(one)
        # The overhead around one saved tensor takes about as long as arithmetic on 10,000 numbers.
        return chains_within(0 if loops_over_rows else 10_000 * len(one) / max(1, sum(two) - sum(one)))

    @torch.enable_grad()
    def _saved_sizes(self, count: int) -> list[int]:
        sizes = []

        def record(tensor: Tensor) -> Tensor:
            sizes.append(tensor.numel())
            return tensor

        with seeded(0, self.start.device), torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            self.model.unconstrained_log_prob(self.start.repeat(count, 1).requires_grad_())
        return sizes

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
