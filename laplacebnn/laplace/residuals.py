"""Checks of a fit's residuals, for signs that the model does not suit the data."""

import math

import torch
from torch import Tensor

from laplacebnn.core.errors import FitWarning, warn
from laplacebnn.core.memory import batch_rows
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.batch import Batch, concatenate, content_hash, row_shapes
from laplacebnn.data.inputs import row_size
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.model.data_checks import FAR_FROM_UNIT
from laplacebnn.model.problem import Problem

#: About this many training rows are examined, or fewer if their inputs are large.
RESIDUAL_ROWS = 2000
#: A sign counts only if it lies this many standard errors from what chance would give.
SIGNIFICANT = 3.5
#: The factor by which error bars must be off before a warning is worth giving.
MISLEADING = 1.5
#: The factor by which outliers must have widened the error bars.
OUTLIER_FACTOR = 4.0
#: A fit whose outputs vary by less than this share of the targets' variance is a constant.
CONSTANT_SHARE = 0.01


class NoSignalWarning(FitWarning):
    """The fit is a constant."""


def check_residuals(problem: Problem, quadratic: LocalQuadratic, fixed: tuple[str, ...], searched: bool) -> None:
    """Check a fit by the evidence. `fixed` names what it held, and `searched` says that it found the weights too."""
    model = quadratic.model
    chose_prior_and_weights = searched and "alpha" not in fixed
    if problem.example_output.ndim != 2 or not (model.likelihood.has_beta or chose_prior_and_weights):
        return
    batches = problem.sample(min(RESIDUAL_ROWS, batch_rows(row_size(problem.example_batch.x), model.device)))
    if not batches or any(row_shapes(batch) != row_shapes(batches[0]) for batch in batches):
        return
    batch = concatenate(batches)
    with torch.no_grad():
        pieces = torch.arange(len(batch.y), device=model.device).split(batch_rows(problem.row_numel, model.device))
        output = torch.cat([problem.network(model.weights, batch.take(rows).x) for rows in pieces])
    if chose_prior_and_weights and problem.linear and isinstance(batch.x, Tensor) and batch.x.ndim == 2:
        _check_small_columns(model.likelihood, batch.x.double(), output, batch.y)
    if not model.likelihood.has_beta:
        return
    if chose_prior_and_weights and not problem.linear:
        check_signal(output, batch.y)
    if "beta" not in fixed:
        residuals = (batch.y - output).double()
        _check_repeats(batch)
        if len(model.betas) == 1:
            _check_noise_by_output(residuals, float(quadratic.gamma.sum()) / float(quadratic.statistics.count.sum()))
        if model.likelihood.error_is_linear_in_beta:
            _check_outliers(residuals)


def check_signal(output: Tensor, y: Tensor) -> None:
    """Warn if the outputs [n, C] are all but constant where the targets [n, C] are not."""
    if len(y) > 1 and output.var(0).sum() < CONSTANT_SHARE * y.var(0).sum():
        warn(
            "The fit is a constant: it explains all of y as noise. If y does depend on x, there are too few rows to "
            "show how, and the epistemic variance is far too small. Add rows, or fix a known noise level with "
            'Gaussian(beta) and Evidence(fixed=("beta",)).',
            NoSignalWarning,
        )


@torch.enable_grad()
def _check_small_columns(likelihood: Likelihood, x: Tensor, output: Tensor, y: Tensor) -> None:
    """Warn if a linear model leaves out an input in small units, whose weight would have to be larger than the others.

    This is a score test: the correlation of that input with the gradient of the log-likelihood in the outputs.
    """
    std = x.std(0)
    small = ((std > 0) & (std * FAR_FROM_UNIT < max(1.0, float(std.max())))).nonzero()[:, 0]
    if not len(small):
        return
    output = output.detach().requires_grad_()
    scores = torch.autograd.grad(likelihood.log_prob(output, y).sum(), output)[0].double()
    columns = (x[:, small] - x[:, small].mean(0)) / std[small]
    z = (columns.T @ scores / scores.norm(dim=0)).nan_to_num(0).abs()
    # The largest of many is larger by chance.
    if z.max().square() > SIGNIFICANT**2 + 2 * math.log(z.numel()):
        column = int(small[z.amax(1).argmax()])
        warn(
            f"Column {column} of x has a standard deviation of {std[column]:.3g}, far from unit scale or from the "
            "other columns', so the prior holds its weight near 0 although the data call for it. Standardise x."
        )


def _check_noise_by_output(residuals: Tensor, gamma_share: float) -> None:
    """Warn if outputs that share one beta have clearly different noise."""
    degrees_of_freedom = len(residuals) * (1 - gamma_share)
    if residuals.shape[1] == 1 or degrees_of_freedom < 1:
        return
    std = residuals.square().mean(0).sqrt()
    log_ratios = (std / residuals.square().mean().sqrt()).log().abs()
    standard_error = (2 * degrees_of_freedom) ** -0.5
    if log_ratios.max() > max(math.log(MISLEADING), (SIGNIFICANT + 1) * standard_error):
        warn(
            f"The outputs share one beta, but their residuals have standard deviations from {std.min():.3g} to "
            f"{std.max():.3g}, so their error bars are wrong. Give one beta per output: "
            f"Gaussian([10.0] * {residuals.shape[1]})."
        )


def _check_outliers(residuals: Tensor) -> None:
    """Warn if a few residuals have set a Gaussian noise level far above that of the other nine tenths."""
    if len(residuals) < 30:
        return
    # A Gaussian has nine tenths of its mass within 1.645 standard deviations.
    bulk = residuals.abs().quantile(0.9, dim=0) / 1.645
    factor = (residuals.square().mean(0).sqrt() / bulk).nan_to_num(0, 0).max()
    if factor > OUTLIER_FACTOR:
        warn(
            f"A few outliers make the noise level {factor:.2g} times that of most rows, and with it the error bars. "
            "Check y for errors and codes for missing values, or use StudentT()."
        )


def _check_repeats(batch: Batch) -> None:
    """Warn if most rows are exact copies. Real replicates would have the same inputs and other targets."""
    rows = len(batch.y)
    distinct = len((1e6 * content_hash(batch)).round().unique())
    distinct_inputs = len((1e6 * content_hash(batch._replace(y=0 * batch.y))).round().unique())
    if 10 <= distinct < 0.6 * rows and distinct < 1.1 * distinct_inputs:
        warn(
            f"Each row appears about {rows / distinct:.1f} times with the very same target. Copies count as "
            "independent measurements, so the noise level and the error bars are too small. Drop the repeats."
        )
