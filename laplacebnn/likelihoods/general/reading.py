"""Checking a batch's targets against a likelihood, and giving them the shape and dtype that it takes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from laplacebnn.core.autograd import gradient_at
from laplacebnn.core.checks import differ, fixed_noise
from laplacebnn.data.inputs import check_finite
from laplacebnn.data.target_options import MISSING_REMEDY, RowError, refuse
from laplacebnn.data.targets import Targets, is_by_row
from laplacebnn.likelihoods.base import Likelihood, has_own_log_prob
from laplacebnn.likelihoods.binomial import Binomial
from laplacebnn.likelihoods.classification import has_separate_labels
from laplacebnn.likelihoods.general.fisher import fisher_information, support_of
from laplacebnn.likelihoods.noise import NoiseLikelihood, needs_sigma


def read_targets(likelihood: Likelihood, y: Targets, output: Tensor, first_row: int = 0) -> Targets:
    """Return `y` as `Terms` takes it. `output` is an example of the network's, and may belong to other rows.

    A missing value is replaced by one inside the likelihood's support, since a weight of 0 would not cancel a NaN.
    """
    y = _with_closed_intervals(likelihood, y.map(lambda tensor: tensor.to(output.device)), output)
    filled = _filled(likelihood, y, output)
    check_finite(filled, "y", first_row, remedy=MISSING_REMEDY)
    with _rows_from(first_row):
        values = likelihood.targets(filled, output)
    fields = {name: _fitted(name, field, values, output.dtype) for name, field in y.options.items()}
    if y.may_have_gaps and "sigma" in fields:
        fields["sigma"] = fields["sigma"].where(fields["weight"] > 0, 1)
    if y.may_have_gaps and "trials" in fields:
        fields["trials"] = fields["trials"].where(fields["weight"] > 0, values)
    targets = Targets.unchecked(values, fields, y.may_have_gaps)
    if fields:
        likelihood.given(targets[:1])  # refuses an option that the likelihood cannot use
    if isinstance(getattr(likelihood, "inner", likelihood), Binomial):
        remedy = "Count the successes in y, and all the trials in lb.Targets(y, trials=...)."
        with _rows_from(first_row):
            refuse(values > fields.get("trials", 1), f"y has more successes than trials at {{}}. {remedy}")
    if not fields:
        return targets
    if targets.censored is not None:
        _check_has_tails(likelihood, targets, output)
    if targets.needs_each_term:
        _check_separable(likelihood, targets, output)
    return targets


@contextmanager
def _rows_from(first_row: int) -> Iterator[None]:
    """Let an error count its row from the start of the data, and not of the batch."""
    try:
        yield
    except RowError as error:
        raise RowError(error.template, first_row + error.row) from None


def _with_closed_intervals(likelihood: Likelihood, y: Targets, output: Tensor) -> Targets:
    """Return targets in which an interval that reaches an end of the support, such as (0, 5], is a limit."""
    if y.width is None or likelihood.is_classification:
        return y
    support = support_of(likelihood.distribution(output[:1]))
    is_discrete = support is not None and support.is_discrete
    width = y.width.floor() if is_discrete else y.width
    upper = y.values + width
    below = (width > 0) & (y.values <= getattr(support, "lower_bound", -math.inf))
    above = (width > 0) & ~below & (upper >= (math.inf if is_discrete else getattr(support, "upper_bound", math.inf)))
    options = {"width": width.where(~(below | above), 0)}
    for name, flags in (("left_censored", below), ("right_censored", above)):
        if flags.any():
            options[name] = flags | y.options.get(name, False)
    return y.with_values(upper.where(below, y.values), **options)


def check_has_noise(likelihood: Likelihood, y: Targets, first_row: int = 0) -> None:
    """Refuse a target that has no sigma, if sigma is all the noise that the likelihood has."""
    if not needs_sigma(likelihood):
        return
    lacks_noise = y.entry_weights > 0
    if y.sigma is not None:
        lacks_noise = lacks_noise & (y.sigma == 0)
    if lacks_noise.any():
        row = first_row + int(lacks_noise.nonzero()[0, 0])
        raise ValueError(
            f"beta={math.inf} says that sigma is all the noise, but row {row} has no sigma above 0. "
            "Pass lb.Targets(y, sigma=...), or give a finite beta."
        )


def check_shapes(likelihood: Likelihood, output: Tensor, y: Tensor) -> None:
    """Refuse targets that would broadcast against the output instead of matching it."""
    expected = likelihood.target_shape(output)
    if y.shape != expected:
        raise ValueError(
            f"Each row of y has shape {tuple(y.shape[1:])}, but the network's output of shape "
            f"{tuple(output.shape[1:])} calls for {tuple(expected[1:])} under {type(likelihood).__name__}. "
            "Change the number of outputs, or the targets."
        )


def describe_targets(likelihood: Likelihood, output: Tensor) -> str:
    """Return a phrase, such as "3 classes", that is the same for all likelihoods of one task."""
    shape = tuple(output.shape[1:])
    if has_separate_labels(likelihood):
        return "2 classes" if shape == (1,) else f"labels of shape {shape}"
    if likelihood.is_classification:
        return f"{shape[-1]} classes"
    support = support_of(likelihood.distribution(output))
    kind = "counts" if support is not None and support.is_discrete else "real targets"
    return f"{kind} of shape {tuple(likelihood.target_shape(output)[1:])}"


def check_curvature(likelihood: Likelihood, output: Tensor, y: Tensor) -> None:
    """Refuse a subclass whose curvature would be silently wrong, such as one with a piecewise linear `log_prob`."""
    if has_own_log_prob(likelihood):
        _check_has_curvature(likelihood, output, y)
    if isinstance(likelihood, NoiseLikelihood) and type(likelihood).hessian_sqrt is NoiseLikelihood.hessian_sqrt:
        _check_beta_is_precision(likelihood, output, y)


def _check_has_curvature(likelihood: Likelihood, output: Tensor, y: Tensor) -> None:
    # Outputs near the targets are tried too, since a robust loss is flat only in its tails.
    near = y.to(output) + 1e-3 if y.shape == output.shape else torch.zeros_like(output)
    varies = not torch.equal(likelihood.log_prob(output, y), likelihood.log_prob(near, y))
    if varies and not any(likelihood.hessian_sqrt(trial, y).diagonal().any() for trial in (output, near)):
        raise ValueError(
            f"The log_prob of {type(likelihood).__name__} has no second derivative in the outputs, so it gives no "
            "error bars. Leave log_prob out, and let `distribution` return the matching distribution."
        )


def _check_beta_is_precision(likelihood: NoiseLikelihood, output: Tensor, y: Tensor) -> None:
    name = type(likelihood).__name__
    if likelihood.n_betas > 1 and likelihood.distribution(output).event_shape:
        raise ValueError(f"The distribution of {name} joins its outputs, so it takes one beta and not several.")
    information = fisher_information(likelihood.distribution, output, y)
    sharper = likelihood.with_beta(4 * likelihood.betas(output.device))
    if (fisher_information(sharper.distribution, output, y) - 4 * information).norm() > 0.2 * information.norm():
        raise ValueError(
            f"{name} inherits a beta, but the scale of its distribution is not self.beta ** -0.5. "
            "Use that scale, or subclass lb.Likelihood, which has no beta."
        )


def _filled(likelihood: Likelihood, y: Targets, output: Tensor) -> Tensor:
    """Return the values, with those of a whole row, or else a constant, in the place of each missing one."""
    if not y.may_have_gaps:
        return y.values
    observed = y.entry_weights > 0
    whole_rows = observed.reshape(len(y), -1).all(1).nonzero()[:, 0]
    if len(whole_rows):
        return y.values.where(observed, y.values[whole_rows[0]])
    support = support_of(likelihood.distribution(output[:1]))
    for constant in (1, 0.5, 0, -1):
        if support is None or support.check(output.new_full(likelihood.target_shape(output[:1]), constant)).all():
            break
    return y.values.where(observed, constant)


def _fitted(name: str, field: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return an option with the axes that the likelihood gave the values."""
    if field.is_floating_point():
        field = field.to(dtype)
    rows = field.reshape(len(field), -1)
    if is_by_row(field) or (name == "weight" and (rows == rows[:, :1]).all()):
        return rows[:, 0].view(-1, *[1] * (values.ndim - 1))
    if field.numel() != values.numel():
        raise ValueError(f"{name} differs within a one-hot row of y. Give one for each row.")
    return field.reshape(values.shape)


def _check_has_tails(likelihood: Likelihood, y: Targets, output: Tensor) -> None:
    """Refuse censoring under a likelihood with no cdf that autograd can differentiate."""
    name = type(likelihood).__name__
    message = f"upper, left_censored and right_censored need a cdf with a gradient, and {name} has none."
    if likelihood.is_classification or has_own_log_prob(likelihood):
        raise ValueError(f"{message} Leave them out, or use a likelihood such as Gaussian().")
    values = y.values.flatten()[0].expand(likelihood.target_shape(output[:1]))
    try:
        gradient_at(lambda variable: likelihood.log_tail(variable, values, values > 0), output[:1].clone())
    except RuntimeError as error:  # NotImplementedError is one
        raise ValueError(f"{message} Give it a `cdf` in torch operations.") from error


def _check_separable(likelihood: Likelihood, y: Targets, output: Tensor) -> None:
    """Refuse to treat the targets of a row apart, unless each has a term and outputs of its own."""
    if y.shape[1:].numel() == 1 and not has_own_log_prob(likelihood):
        return
    if has_own_log_prob(likelihood) or not _has_separate_terms(likelihood, y.values, output):
        raise ValueError(
            f"Under {type(likelihood).__name__} a row's targets have no terms of their own, as it has its own log_prob "
            "or joins its outputs. So it takes only one weight for each row, and no sigma or censoring."
        )


@torch.enable_grad()
def _has_separate_terms(likelihood: Likelihood, values: Tensor, output: Tensor) -> bool:
    """Return whether weighting each target's term has the effect of weighting the gradient of its own outputs."""
    if type(likelihood).__module__.startswith("laplacebnn."):
        return True
    output = output[:1].detach().clone().requires_grad_()
    if values.shape[1:] != likelihood.target_shape(output)[1:]:
        return True  # `check_shapes` has the message for that
    terms = likelihood.log_probs(output, values[:1])
    weight = fixed_noise(output, *values[:1].shape)
    if terms.shape != weight.shape:
        return False
    try:
        expected = likelihood.score(output, values[:1]) * likelihood.by_output(weight, output)
    except RuntimeError:
        return False
    return not differ(expected, torch.autograd.grad((weight * terms).sum(), output)[0])
