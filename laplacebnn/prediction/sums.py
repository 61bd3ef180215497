"""Weighted sums over rows of the predicted mean, or of new targets, with their joint uncertainty.

A total is such a sum, and so is an effect: that of one table, less that of another. Each batch adds to the sum's
gradient g by the weights, and its variance is then g'A^-1 g. So nothing is ever held of rows by rows.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from scipy import optimize, special
from torch import Tensor

from laplacebnn.core.devices import CPU
from laplacebnn.core.memory import batch_rows
from laplacebnn.data.inputs import Inputs, count_rows
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.general.mixture import OutputMixture

#: Each of a row's Q outputs or classes has a sum of its own, which takes a backward pass.
MOST_SUMS = 1000

#: Maps the slopes [Q, K, n, ...] of the sums in the outputs of K members to their gradients [Q, K, D].
Pull: TypeAlias = Callable[[Tensor], Tensor]


class Term(NamedTuple):
    """Inputs `x` that stand for the rows from `start` on, and the `weights` [n] of those in the sum."""

    x: Any
    weights: Tensor
    start: int = 0

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + len(self.weights))

    def in_batches(self, batches: Iterable[Inputs], count: Callable[[Any], int] = count_rows) -> Iterator["Term"]:
        """Yield a term for each of the batches into which `x` was cut."""
        done = 0
        for batch in batches:
            yield Term(batch, self.weights[done : done + count(batch)], self.start + done)
            done += count(batch)


class Question(NamedTuple):
    """A sum to be found.

    Attributes
    ----------
    terms : callable
        It yields the `Term`s, as often as it is called.
    known : Targets [N, ...]
        The trials, exposure, group and position of the rows. Its values mean nothing.
    of_targets : bool
        Whether the sum is of new targets, noise included, and not of their means.
    """

    terms: Callable[[], Iterable[Term]]
    known: Targets
    of_targets: bool


class Gaussians(NamedTuple):
    """The distribution of Q sums: a mixture with `weights` [K], of Student-ts or Gaussians that are each [K, Q]."""

    weights: Tensor
    means: Tensor
    variances: Tensor
    dofs: Tensor

    @classmethod
    def equal(cls, means: Tensor, variances: Tensor, dofs: Any = math.inf) -> "Gaussians":
        means = means.to(CPU, torch.float64)
        return cls(torch.full_like(means[:, 0], 1 / len(means)), means, variances.to(means), 0 * means + dofs)

    @classmethod
    def mixed(cls, parts: Sequence["Gaussians"], weights: Sequence[float]) -> "Gaussians":
        weighted = [part._replace(weights=weight * part.weights) for part, weight in zip(parts, weights)]
        return cls(*map(torch.cat, zip(*weighted)))

    def merged(self, between: float = 1.0) -> "Gaussians":
        """Return one component with the mixture's moments, and this factor on the variance `between` its means."""
        mean = self.weights @ self.means
        variance = self.weights @ (self.variances + between * (self.means - mean).square())
        return Gaussians.equal(mean[None], variance[None], self.dofs.amin(0))

    def plus(self, other: "Gaussians") -> "Gaussians":
        """Return the distribution of these sums plus other, independent ones."""
        first, second = self.merged(), other.merged()
        return Gaussians.equal(first.means + second.means, first.variances + second.variances)

    def summarise(self, level: float) -> Tensor:
        """Return the mean, the standard error and the ends of the central interval, [4, Q]."""
        _, (mean,), (variance,), _ = self.merged()
        if not (mean + variance).isfinite().all():
            raise ValueError("The sum has no finite mean or variance. Check X, and that the likelihood has those.")
        ends = [[self._quantile(own, (1 + side * level) / 2) for own in range(len(mean))] for side in (-1, 1)]
        return torch.stack([mean, variance.sqrt(), *mean.new_tensor(ends)])

    def _quantile(self, index: int, level: float) -> float:
        means, variances, dofs = (own[:, index].numpy() for own in self[1:])
        scales = np.sqrt(variances).clip(min=1e-150)
        own = means + scales * special.stdtrit(dofs, level)

        def excess(value: float) -> float:
            return self.weights.numpy() @ special.stdtr(dofs, (value - means) / scales) - level

        if not excess(own.min()) < 0 < excess(own.max()):
            return float(own.min() if excess(own.min()) >= 0 else own.max())
        return optimize.brentq(excess, own.min(), own.max(), xtol=1e-9 * np.ptp(own) + 1e-300)


class Sum:
    """Adds up a question's terms under each of K `members`, which have equal shares of a mixture's components.

    Attributes
    ----------
    noise : Tensor [K, Q]
        The variance that independent noise gives.
    """

    def __init__(self, question: Question, members: int = 1) -> None:
        self._question = question
        self._has_noise = question.of_targets
        self._members = members
        self._values: Any = 0.0
        self._gradients: Any = 0.0
        self.noise: Any = 0.0

    def add(
        self,
        mixture: OutputMixture,
        term: Term,
        pull: Pull | None = None,
        finish: Callable[[OutputMixture, slice], OutputMixture] = lambda mixture, _: mixture,
    ) -> Tensor:
        """Add a batch, and return each row's weight times its noise's standard deviation, [K, n, Q].

        Without `pull` the members are points. `finish` is as in `Predictive.mapped`.
        """
        if (outputs := mixture.means[0, 0].numel()) > MOST_SUMS:
            raise ValueError(f"A row has {outputs:,} outputs, and sums take {MOST_SUMS:,}. Use sample_outputs.")
        numel = finish(mixture.take(slice(1)), slice(1)).row_numel("variance_components" if self._has_noise else "mean")
        step = batch_rows(4 * numel, mixture.means.device)
        conditions = self._question.known[term.rows].conditions
        parts = []
        for start in range(0, mixture.rows, step):
            rows = slice(start, start + step)
            part = mixture.take(rows)
            shifts = part.means.new_zeros(self._members, *part.means.shape[1:], dtype=torch.float64)
            with torch.set_grad_enabled(pull is not None):
                shifts.requires_grad_(pull is not None)
                part.means = part.means + shifts.repeat_interleave(len(part.means) // self._members, 0)
                part = finish(part, rows)
                part.conditions = {name: own[rows].to(shifts) for name, own in conditions.items()}
                parts.append(self._add(part.apart(self._members), term.weights[rows, None].to(shifts), shifts))
        stds, slopes = zip(*parts)
        if pull is not None:
            # The temperature multiplies the logits' mean, and not their uncertainty.
            self._gradients = self._gradients + pull(torch.cat(slopes, 2) / mixture.calibration.temperature)
        return torch.cat(stds, 1)

    def _add(self, apart: OutputMixture, weights: Tensor, shifts: Tensor) -> tuple[Tensor, Any]:
        means = apart.mean().reshape(self._members, len(weights), -1)
        values = (weights * means).sum(1)
        slopes = None
        if shifts.requires_grad:
            slopes = torch.stack([torch.autograd.grad(own, shifts, retain_graph=True)[0] for own in values.sum(0)])
        with torch.no_grad():
            stds = torch.zeros_like(means)
            if self._has_noise:
                stds = weights * apart.variance_components()[..., 1].reshape(means.shape).sqrt()
            self._values = self._values + values
            self.noise = self.noise + stds.square().sum(1)
        return stds, slopes

    def result(self, solve: Callable[[Tensor], Tensor] | None = None, dofs: Any = math.inf) -> Gaussians:
        """Return a component for each member. `solve` multiplies gradients [Q, K, D] by their covariance."""
        of_weights = 0 if solve is None else (self._gradients * solve(self._gradients)).sum(2).T.clamp(min=0)
        return Gaussians.equal(self._values, of_weights + self.noise, dofs)
