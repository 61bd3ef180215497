"""Signs that a fit may mislead, each with its warning."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from laplacebnn.core.errors import ConvergenceWarning, warn
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.batch import Batch
from laplacebnn.likelihoods.base import LossStatistics
from laplacebnn.model.problem import Problem
from laplacebnn.optimize.base import OptimizeResult

#: Data whose spread is this many times above or below 1 is far from the scale that the prior and the start assume.
FAR_FROM_UNIT = 15.0


def _power_sums(values: Tensor) -> Tensor:
    """Return the count, sum and sum of squares [3, columns] of each column. Anything but a table is one column."""
    values = values.double().reshape(-1, values.shape[1] if values.ndim == 2 else 1)
    return torch.stack([torch.full_like(values[0], len(values)), values.sum(0), values.square().sum(0)])


class ColumnMoments(NamedTuple):
    """The mean square and the variance of each column."""

    mean_square: Tensor
    variance: Tensor

    @classmethod
    def of_sums(cls, sums: Tensor) -> "ColumnMoments":
        count, total, squares = sums
        mean_square = squares / count
        variance = mean_square - (total / count).square()
        return cls(mean_square, variance.where(variance > 1e-13 * mean_square, 0))


@dataclass(frozen=True)
class DataMoments:
    """The moments of the inputs if they are one real tensor, and of the targets if they have additive noise."""

    inputs: ColumnMoments | None
    targets: ColumnMoments | None

    @classmethod
    def of(cls, problem: Problem) -> "DataMoments":
        x = problem.example_batch.x
        wanted = (isinstance(x, Tensor) and x.is_floating_point(), problem.model.likelihood.has_beta)

        def term(batch: Any) -> list[Any]:
            return [_power_sums(values) if flag else [] for values, flag in zip(batch, wanted)]

        return cls(*(ColumnMoments.of_sums(sums) if flag else None for sums, flag in zip(problem.sum(term), wanted)))

    @property
    def target_mean_square(self) -> float:
        return 0.0 if self.targets is None else float(self.targets.mean_square.mean())

    @property
    def target_variance(self) -> float:
        return 0.0 if self.targets is None else float(self.targets.variance.mean())

    def check(self, linear: bool) -> None:
        """Warn of a constant target and, unless the model is linear, of data far from unit scale."""
        if self.targets is not None and not self.targets.variance.all():
            warn("The target is constant, so there is no noise level to estimate and its error bars mean little.")
        if not linear:
            # One rare flag among the inputs is harmless, but every target matters.
            _check_scale("x", self.inputs, torch.median)
            _check_scale("y", self.targets, torch.min)


def _check_scale(name: str, moments: ColumnMoments | None, typical: Callable[[Tensor], Tensor]) -> None:
    """Warn if any column is too large, or the `typical` standard deviation of the columns is too small."""
    if moments is None or not moments.variance.any():
        return
    varies = moments.variance > 0
    largest = moments.mean_square[varies].sqrt().max()
    std = moments.variance[varies].sqrt()
    if largest > FAR_FROM_UNIT or typical(std) < 1 / FAR_FROM_UNIT:
        warn(
            f"{name} is far from unit scale (root mean square up to {largest:.3g}, standard deviation "
            f"down to {std.min():.3g}), which can spoil the fit. Standardise its columns."
        )


def explains_little(problem: Problem, quadratic: LocalQuadratic) -> bool:
    """Return whether the fit is little better than its own mean output would be."""
    likelihood = quadratic.model.likelihood

    def output_sums(batch: Batch) -> list[Tensor]:
        output = problem.network.run(batch.x).flatten(0, -2)
        return [output.sum(0), output.new_tensor(len(output))]

    def statistics_of_mean(batch: Batch) -> list[LossStatistics]:
        return [likelihood.statistics(mean_output.expand_as(problem.network.run(batch.x)), batch.y)]

    with torch.no_grad(), problem.network.use_weights(quadratic.model.weights):
        total, count = problem.sum(output_sums)
        mean_output = total / count
        (constant,) = problem.sum(statistics_of_mean)
    return likelihood.explains_little(quadratic.statistics, constant)


def check_mode(result: OptimizeResult) -> None:
    """Warn if the search for w_MAP did not converge."""
    if not result.converged:
        warn(
            f"The search for w_MAP did not converge: the gradient norm is {result.gradient_norm:.3g}, and about "
            f"{result.remaining:.3g} nats remain. Raise the optimizer's max_steps, standardise the data, or try "
            "another optimizer.",
            ConvergenceWarning,
        )


def check_hyperparameters(quadratic: LocalQuadratic, converged: bool, fixed: tuple[str, ...]) -> None:
    """Warn if the search for alpha and beta did not converge, or if the data cannot determine them."""
    if not converged:
        warn(
            "alpha and beta did not converge: they were still changing in the last round. "
            "See the history, and raise Evidence(max_rounds=).",
            ConvergenceWarning,
        )
    if "alpha" not in fixed and not quadratic.squared_weights.any():
        warn("The weights equal the prior's mean, so they say nothing about alpha, which was left as given.")
    if not quadratic.model.likelihood.has_beta or "beta" in fixed:
        return
    gamma = quadratic.gamma_by_beta
    count = quadratic.statistics.count
    if (gamma > 0.8 * count).any():
        warn(
            f"gamma = {gamma.sum():.1f} is close to the number of targets, {count.sum():.0f}, or above it, so beta "
            'is poorly determined. Use more rows or fewer weights, or give beta with Evidence(fixed=("beta",)).'
        )


def check_structure(quadratic: LocalQuadratic) -> None:
    """Pass on the structure's own warnings."""
    for message in quadratic.curvature.warnings(quadratic.model, quadratic.curvature_scale):
        warn(message)
