"""The moments of the training rows, and warnings about data that the prior, start or likelihood does not suit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from laplacebnn.core.errors import warn
from laplacebnn.data.weights import ALL_ZERO
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.noise import NoiseLikelihood, target_transform
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem

#: Data whose spread is this many times above or below 1 is far from the scale that the prior and the start assume.
FAR_FROM_UNIT = 15.0
#: About this many training rows are examined by a check of residuals, or fewer if their inputs are large.
RESIDUAL_ROWS = 2000


def _power_sums(values: Tensor, weight: Tensor | None) -> Tensor:
    """Return each column's count, nonzero count, sum and sum of squares. Anything but a table is one column."""
    table = values.double().reshape(-1, values.shape[1] if values.ndim == 2 else 1)
    if weight is None:
        count = torch.full_like(table[0], len(table))
        return torch.stack([count, table.count_nonzero(0).double(), table.sum(0), table.square().sum(0)])
    weight = weight.double().expand(values.shape).reshape(table.shape)
    weighted = weight * table
    return torch.stack([weight.sum(0), (weight * (table != 0)).sum(0), weighted.sum(0), (weighted * table).sum(0)])


class ColumnMoments(NamedTuple):
    """For each column: the mean, the mean square, the variance, and whether most of its entries are nonzero."""

    mean: Tensor
    mean_square: Tensor
    variance: Tensor
    dense: Tensor

    @classmethod
    def of_sums(cls, name: str, sums: Tensor) -> "ColumnMoments":
        count, nonzero, total, squares = sums
        if not squares.isfinite().all() or ((squares == 0) & (nonzero > 0)).any():
            raise ValueError(f"{name} is so far from unit scale that its squares overflow or vanish. Standardise it.")
        if not count.any():
            raise ValueError(ALL_ZERO)
        count = count.where(count > 0, 1)
        mean_square = squares / count
        variance = mean_square - (total / count).square()
        return cls(total / count, mean_square, variance.where(variance > 1e-13 * mean_square, 0), nonzero > count / 2)

    def check_scale(self, name: str) -> None:
        """Warn if a column is far too large or too small. Among larger ones, a rare flag's small spread is harmless."""
        varies = self.variance > 0
        if not varies.any():
            return
        largest = self.mean_square[varies].sqrt().max()
        std = self.variance[varies].sqrt()
        too_small = std < 1 / FAR_FROM_UNIT
        if largest > FAR_FROM_UNIT or (too_small & self.dense[varies]).any() or std.median() < 1 / FAR_FROM_UNIT:
            warn(
                f"{name} is far from unit scale (root mean square up to {largest:.3g}, standard deviation "
                f"down to {std.min():.3g}), which can spoil the fit. Standardise its columns."
            )


@dataclass(frozen=True)
class DataMoments:
    """The moments of the inputs if they are one real tensor, and of the targets if they have additive noise."""

    inputs: ColumnMoments | None
    targets: ColumnMoments | None

    @classmethod
    def of(cls, problem: Problem) -> "DataMoments":
        x = problem.example_batch.x
        likelihood = problem.model.likelihood
        wanted = {"x": isinstance(x, Tensor) and x.is_floating_point(), "y": isinstance(likelihood, NoiseLikelihood)}

        def term(batch: Any) -> list[Any]:
            is_plain = batch.y.weight is None
            sums: list[Any] = [[], []]
            if wanted["x"]:
                by_row = None if is_plain else batch.y.row_weights.view(-1, *[1] * (batch.x.ndim - 1))
                sums[0] = _power_sums(batch.x, by_row)
            if wanted["y"]:
                by_target = None if is_plain else batch.y.entry_weights
                sums[1] = _power_sums(target_transform(likelihood).inv(batch.y.values), by_target)
            return sums

        sums = zip(wanted, problem.sum(term))
        return cls(*(ColumnMoments.of_sums(name, total) if wanted[name] else None for name, total in sums))

    @property
    def target_mean_square(self) -> float:
        return 0.0 if self.targets is None else float(self.targets.mean_square.mean())

    @property
    def target_variance(self) -> float:
        return 0.0 if self.targets is None else float(self.targets.variance.mean())

    def check_scale(self) -> None:
        """Warn of data far from unit scale, on which hidden units saturate or stay idle."""
        for name, moments in (("x", self.inputs), ("y", self.targets)):
            if moments is not None:
                moments.check_scale(name)

    def check_targets_vary(self, likelihood: Likelihood) -> None:
        if likelihood.has_beta and self.targets is not None and not self.targets.variance.all():
            warn("The target is constant, so there is no noise level to estimate and its error bars mean little.")


def typical_sigma(problem: Problem) -> float | None:
    """Return the root mean square of the known errors of some training targets, or None if they have none."""
    if problem.example_batch.y.sigma is None:
        return None
    y: Any = (problem.data.sample_rows(RESIDUAL_ROWS) or problem.data.example_rows(RESIDUAL_ROWS)).y
    weight = y.entry_weights.double()
    return float(((weight * y.sigma.double().square()).sum() / weight.sum()).sqrt().nan_to_num(0))


def check_likelihood_fits(problem: Problem, model: Model, gamma_share: Callable[[], float] = lambda: 0.0) -> bool:
    """Give the likelihood's own warning about the residuals at the model's weights, and return whether it had one."""
    likelihood = model.likelihood
    if type(likelihood).residual_warning is Likelihood.residual_warning:
        return False
    sample = problem.sample_outputs(model.weights, RESIDUAL_ROWS)
    if sample is None:
        return False
    (_, y), output = sample
    weight = y.entry_weights * y.is_measured
    message = likelihood.residual_warning(output.where(weight > 0, 0), y.values, weight, gamma_share())
    if message:
        warn(message)
    return bool(message)
