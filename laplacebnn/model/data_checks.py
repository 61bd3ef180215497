"""The moments of the training rows, and warnings about data that the prior, start or likelihood does not suit."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from laplacebnn.core.checks import fixed_noise
from laplacebnn.core.errors import warn
from laplacebnn.data.batch import Batch
from laplacebnn.data.targets import Targets
from laplacebnn.data.weights import ALL_ZERO
from laplacebnn.likelihoods.base import Likelihood, cdf_anywhere, is_discrete
from laplacebnn.likelihoods.general.quadrature import invert_cdf
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.likelihoods.general.tails import allowed_range
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.likelihoods.noise import NoiseLikelihood, has_gaussian_noise, target_transform
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem

#: Data whose spread is this many times above or below 1 is far from the scale that the prior and the start assume.
FAR_FROM_UNIT = 15.0
#: A column whose mean lies this many standard deviations from 0, and is well above 1 in size, is far from centred.
LARGEST_OFFSET = 5.0
#: About this many training rows are examined by a check of residuals, or fewer if their inputs are large.
RESIDUAL_ROWS = 2000


def _as_table(values: Tensor) -> Tensor:
    """Return the values in float64. Anything but a table is one column."""
    return values.double().reshape(-1, values.shape[1] if values.ndim == 2 else 1)


def _power_sums(values: Tensor, weight: Tensor | None, origin: Tensor) -> Tensor:
    """Return each column's count and nonzero count, and the sums of its offsets from `origin` and of their squares."""
    table = _as_table(values)
    offsets = table - origin
    if weight is None:
        count = torch.full_like(origin, len(table))
        return torch.stack([count, table.count_nonzero(0).double(), offsets.sum(0), offsets.square().sum(0)])
    weight = weight.double().expand(values.shape).reshape(table.shape)
    weighted = weight * offsets
    return torch.stack([weight.sum(0), (weight * (table != 0)).sum(0), weighted.sum(0), (weighted * offsets).sum(0)])


class ColumnMoments(NamedTuple):
    """For each column: the mean, the mean square, the variance, and whether most of its entries are nonzero."""

    mean: Tensor
    mean_square: Tensor
    variance: Tensor
    dense: Tensor

    @classmethod
    def of_sums(cls, name: str, sums: Tensor, origin: Tensor) -> "ColumnMoments":
        count, nonzero, total, squares = sums
        if not count.any():
            raise ValueError(ALL_ZERO)
        count = count.where(count > 0, 1)
        mean = origin + total / count
        variance = squares / count - (total / count).square()
        mean_square = mean.square() + variance
        if not mean_square.isfinite().all() or ((mean_square == 0) & (nonzero > 0)).any():
            raise ValueError(f"{name} is so far from unit scale that its squares overflow or vanish. Standardise it.")
        varies = variance > 1e-13 * squares / count + 1e-30 * mean_square  # by more than rounding
        return cls(mean, mean_square, variance.where(varies, 0), nonzero > count / 2)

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
        else:
            self.check_offset(name)

    def check_offset(self, name: str) -> None:
        """Warn if a column lies so far from 0, for its spread, that the prior cannot let a bias make up for it."""
        std = self.variance.sqrt()
        is_offset = (std > 0) & (self.mean.abs() > (LARGEST_OFFSET * std).clamp(min=FAR_FROM_UNIT / 4))
        if is_offset.any():
            column = int(is_offset.nonzero()[0])
            warn(
                f"{name} is far from centred (column {column} has a mean of {self.mean[column]:.4g} and a standard "
                f"deviation of {std[column]:.3g}), which can spoil the fit. Standardise its columns."
            )


@dataclass(frozen=True)
class DataMoments:
    """The moments of a network's inputs if they are one real tensor, and of the targets if they have additive noise."""

    inputs: ColumnMoments | None
    targets: ColumnMoments | None

    @classmethod
    def of(cls, problem: Problem, any_targets: bool = False) -> "DataMoments":
        """Take one pass over the rows. `any_targets` asks for those of any likelihood."""
        likelihood = problem.model.likelihood
        x = problem.example_batch.x
        has_inputs = isinstance(x, Tensor) and x.is_floating_point() and not problem.network.has_few_weights
        has_targets = any_targets or isinstance(likelihood, NoiseLikelihood)

        def columns(batch: Any) -> dict[str, tuple[Tensor, Tensor | None]]:
            is_plain = batch.y.weight is None
            found = {}
            if has_inputs:
                found["x"] = (batch.x, None if is_plain else batch.y.row_weights.view(-1, *[1] * (batch.x.ndim - 1)))
            if has_targets:
                values = target_transform(likelihood).inv(batch.y.values)
                found["y"] = (values, None if is_plain else batch.y.entry_weights)
            return found

        # Sums about 0 would lose the spread of a column such as a time in seconds.
        example = columns(problem.data.example_rows(32))
        origins = {name: _as_table(values).median(0).values for name, (values, _) in example.items()}
        sums = problem.sum(lambda batch: [_power_sums(*own, origins[name]) for name, own in columns(batch).items()])
        moments = {name: ColumnMoments.of_sums(name, total, origins[name]) for name, total in zip(origins, sums)}
        return cls(moments.get("x"), moments.get("y"))

    @property
    def target_mean_square(self) -> float:
        return 0.0 if self.targets is None else float(self.targets.mean_square.mean())

    @property
    def target_variance(self) -> float:
        return 0.0 if self.targets is None else float(self.targets.variance.mean())

    def variance_by_beta(self, model: Model) -> Tensor:
        """Return the variance of each beta's targets, [n_betas]. Constant ones give their square, or else 1."""
        if self.targets is None:
            return torch.ones_like(model.betas)
        variance = self.targets.variance.where(self.targets.variance > 0, self.targets.mean_square)
        if ends := model.function.ends:
            variance = ends[1].scale.double().square()  # which leaves out wild values, if the likelihood does
        variance = variance if len(variance) == len(model.betas) else variance.mean().expand(len(model.betas))
        return variance.where(variance > 0, 1)

    def check_scale(self, problem: Problem, holds_prior: bool) -> None:
        """Warn of data that the fit does not standardise, and on which hidden units saturate or a prior misleads."""
        if problem.network.ends:
            return
        for name, moments in (("x", self.inputs), ("y", self.targets)):
            if moments is not None and problem.has_hidden_units:
                moments.check_scale(name)
        has_weight_per_column = problem.linear and "small columns" in problem.model.defaults.checks
        if self.inputs is not None and has_weight_per_column and not (holds_prior or problem.before_features):
            self.inputs.check_offset("x")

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
    output = output.where(likelihood.by_output(y.entry_weights, output) > 0, 0)
    given = likelihood.given(y) if y.conditions else likelihood
    if y.censored is not None and is_discrete(likelihood, output):
        message = given.residual_warning(output, _with_limits_drawn(given, output, y), y.entry_weights, gamma_share())
    else:
        message = given.residual_warning(output, y.values, y.entry_weights * y.is_measured, gamma_share())
    if message:
        warn(message)
    return bool(message)


def _with_limits_drawn(likelihood: Likelihood, output: Tensor, y: Targets) -> Tensor:
    """Return counts in which each limit is a draw from what it allows. The measured ones alone are a biased sample."""
    output = output.double()
    values = y.values.double()

    def cdf(counts: Tensor) -> Tensor:
        return cdf_anywhere(likelihood, output, counts)

    low, high = allowed_range(cdf, y, is_discrete=True)
    level = low + (high - low) * torch.special.ndtr(fixed_noise(values, *values.shape))
    drawn = invert_cdf(cdf, level.clamp(1e-12, 1 - 1e-12), values - 1, values, 60, discrete=True).floor()
    return values.where(y.is_measured, drawn)


def explains_little(problem: Problem, model: Model, fitted: LossStatistics) -> bool:
    """Return whether the model, whose statistics are `fitted`, is little better than its mean output would be."""
    likelihood = model.likelihood

    def output_sums(batch: Batch) -> list[Tensor]:
        output = problem.network.run(batch.x)
        weights = batch.y.row_weights.to(output).repeat_interleave(output.shape[1:-1].numel())
        return [weights @ output.flatten(0, -2), weights.sum()]

    def statistics_of_mean(batch: Batch) -> list[LossStatistics]:
        return [terms_of(likelihood, batch.y).statistics(mean_output.expand_as(problem.network.run(batch.x)))]

    with torch.no_grad(), problem.network.use_weights(model.weights):
        total, count = problem.sum(output_sums)
        mean_output = total / count
        (constant,) = problem.sum(statistics_of_mean)
    if likelihood.is_classification or (has_gaussian_noise(likelihood) and fitted.hold_at_any_beta):
        return bool(fitted.total.sum() > constant.total.sum() / 2)  # half of the cross-entropy, or of the variance
    # Halving a Gaussian's variance would gain this much.
    return bool(likelihood.error(constant) - likelihood.error(fitted) < constant.count.sum() * math.log(2) / 2)
