"""Checks of a fit's residuals, for signs that the model does not suit the data."""

import math

import torch
from scipy import special
from torch import Tensor

from laplacebnn.core.errors import FitWarning, warn
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.batch import Batch, content_hash
from laplacebnn.evidence.updates import chosen
from laplacebnn.likelihoods.general.calibration import Calibration
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.likelihoods.noise import has_gaussian_noise, needs_sigma, target_transform
from laplacebnn.model.data_checks import FAR_FROM_UNIT, RESIDUAL_ROWS
from laplacebnn.model.problem import Problem

#: A sign counts only if it lies this many standard errors from what chance would give.
SIGNIFICANT = 3.5
#: The factor by which error bars must be off before a warning is worth giving.
MISLEADING = 1.5
#: A chi-square is implausible if a more extreme one has this probability.
IMPLAUSIBLE = 1e-3


class NoSignalWarning(FitWarning):
    """The fit is a constant."""


def check_residuals(
    problem: Problem, quadratic: LocalQuadratic, fixed: tuple[str, ...], searched: bool, calibration: Calibration
) -> None:
    """Check a fit by the evidence. `fixed` names what it held, and `searched` says that it found the weights too."""
    model = quadratic.model
    chose_prior_and_weights = searched and "alpha" in chosen(model, fixed)
    if problem.example_output.ndim != 2 or not (model.likelihood.has_beta or chose_prior_and_weights):
        return
    sample = problem.sample_outputs(model.weights, RESIDUAL_ROWS)
    if sample is None:
        return
    batch, output = sample
    has_weight_per_column = problem.linear and "small columns" in model.defaults.checks and not problem.network.ends
    if chose_prior_and_weights and has_weight_per_column and isinstance(batch.x, Tensor) and batch.x.ndim == 2:
        _check_small_columns(batch.x.double(), terms_of(model.likelihood, batch.y).score(output).double())
    if not model.likelihood.has_beta:
        return
    # The other checks take each row once, and only the rows whose values were all measured.
    whole = batch.y.is_measured.all(1)
    y = target_transform(model.likelihood).inv(batch.y.values)[whole]
    output = output[whole]
    if chose_prior_and_weights and not problem.linear:
        check_signal(output, y)
    if "beta" not in fixed and quadratic.statistics.hold_at_any_beta:
        residuals = (y - output).double()
        if not batch.y.options and not problem.network.rows_interact:
            _check_repeats(batch)
        if len(model.betas) == 1 and calibration.noise is None:
            _check_noise_by_output(residuals, gamma_share(quadratic))
        if has_gaussian_noise(model.likelihood):
            _check_outliers(residuals)


def gamma_share(quadratic: LocalQuadratic) -> float:
    """Return gamma / N: the share of the residuals' variance that the fit has taken up."""
    return float(quadratic.all_gammas.sum()) / float(quadratic.statistics.count.sum())


def reduced_chi_square(quadratic: LocalQuadratic) -> tuple[float, float]:
    """Return chi-square / dof, and the degrees of freedom dof = N - gamma. Both are NaN if no value has a sigma."""
    if quadratic.statistics.hold_at_any_beta:
        return math.nan, math.nan
    chi_square, count = torch.stack(quadratic.statistics.chi_square).sum(0).tolist()
    if not count:
        return math.nan, math.nan
    dof = count * (1 - gamma_share(quadratic))
    return chi_square / dof if dof > 0 else math.nan, dof


def check_chi_square(quadratic: LocalQuadratic) -> None:
    """Warn if the residuals are implausibly large for sigma as all the noise, or implausibly small for it at all."""
    ratio, dof = reduced_chi_square(quadratic)
    if not dof >= 1:
        return
    found = f"The reduced chi-square is {ratio:.3g} on {dof:,.1f} degrees of freedom"
    # With many points the least excess is implausible, so it must also be large.
    if needs_sigma(quadratic.model.likelihood) and special.chdtrc(dof, ratio * dof) < IMPLAUSIBLE and ratio > 1.2:
        warn(
            f"{found}, so the points scatter more than sigma allows, or the model misses something, and the error bars "
            "are too narrow. Give a finite beta, as in Gaussian(), and the evidence chooses the further scatter."
        )
    if special.chdtr(dof, ratio * dof) < IMPLAUSIBLE and ratio < 1 / MISLEADING:
        warn(
            f"{found}, so the points scatter less than sigma says, and the error bars are too wide. Check that sigma "
            "is a standard deviation, in the units of the targets."
        )


def check_signal(output: Tensor, y: Tensor) -> None:
    """Warn if the outputs [n, C] are all but constant where the targets [n, C] are not."""
    y = y.clamp(*y.quantile(y.new_tensor([0.05, 0.95]), dim=0)) if len(y) else y  # a robust fit ignores wild ones
    if len(y) > 1 and output.var(0).sum() < 0.01 * y.var(0).sum():
        warn(
            "The fit is a constant: it explains all of y as noise. If y does depend on x, there are too few rows to "
            "show how, and the epistemic variance is far too small. Add rows, or fix a known noise level with "
            'Gaussian(beta) and Evidence(fixed=("beta",)).',
            NoSignalWarning,
        )


def _check_small_columns(x: Tensor, scores: Tensor) -> None:
    """Warn if a linear model leaves out an input in small units, whose weight would have to be larger than the others.

    This is a score test: the correlation of that input with the gradient of the log-likelihood in the outputs.
    """
    std = x.std(0)
    small = ((std > 0) & (std * FAR_FROM_UNIT < max(1.0, float(std.max())))).nonzero()[:, 0]
    if not len(small):
        return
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
    """Warn if a few residuals have set a Gaussian noise level far above the level of the other nine tenths."""
    if len(residuals) < 30:
        return
    # A Gaussian has nine tenths of its mass within 1.645 standard deviations.
    bulk = residuals.abs().quantile(0.9, dim=0) / 1.645
    factor = (residuals.square().mean(0).sqrt() / bulk).nan_to_num(0, 0).max()
    if factor > 4.0:
        warn(
            f"A few outliers make the noise level {factor:.2g} times that of most rows, and with it the error bars. "
            "Check y for errors and codes for missing values, or use StudentT()."
        )


def _check_repeats(batch: Batch) -> None:
    """Warn if most rows are exact copies. Real replicates would have the same inputs and other targets."""
    rows = len(batch.y)
    if len(batch.y.values[:, 0].unique()) >= 0.6 * rows:
        return
    hashes = content_hash(batch)  # those of a sample from many rows are all small
    distinct = len((1e6 * hashes / hashes.max()).round().unique())
    distinct_inputs = len((1e6 * content_hash(batch._replace(y=batch.y.map(torch.zeros_like)))).round().unique())
    if 10 <= distinct < 0.6 * rows and distinct < 1.1 * distinct_inputs:
        warn(
            f"Each row appears about {rows / distinct:.1f} times with the very same target. Copies count as "
            "independent measurements, so the noise level and the error bars are too small. Drop the repeats."
        )
