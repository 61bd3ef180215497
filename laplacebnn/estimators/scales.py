"""The scales on which a target is modelled: real numbers, logarithms, counts, classes or several labels.

Each says what the networks are fitted to, how the deep members are trained, and what a prediction means in the
user's units.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from laplacebnn.data.targets import Targets
from laplacebnn.estimators.preprocessing import Standardizer, canonical_sign
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.bernoulli import Bernoulli
from laplacebnn.likelihoods.categorical import Categorical
from laplacebnn.likelihoods.gaussian import Gaussian, GaussianMixture, noise_scale
from laplacebnn.likelihoods.general.mixture import OutputMixture, mixture_of
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.likelihoods.log_normal import LogScale, logarithms
from laplacebnn.likelihoods.negative_binomial import NegativeBinomial

#: A logistic distribution's scale, for a standard deviation of 1.
LOGISTIC_SCALE = math.sqrt(3) / math.pi


def noise_std(output: Tensor) -> Tensor:
    """Return the standard deviation of the noise, given a deep member's output for it."""
    return output.exp() + 1e-3  # without a floor, a repeated value would drive it to 0


@dataclass(frozen=True)
class Scale:
    """The base class. By default the networks are fitted to the targets as they are."""

    outputs: int
    #: The name that the regressor's `target` and its summary use.
    name: ClassVar[str]
    #: Whether a deep member has a second output for each target, which is the log of its noise's standard deviation.
    has_noise: ClassVar[bool] = False
    #: The likelihood of `for_fitting`'s targets, and the one of the user's own targets if `for_fitting` changes them.
    likelihood: ClassVar[Any]
    user_likelihood: ClassVar[Likelihood | None] = None
    #: Whether intervals stop at 0.
    never_negative = False

    def __str__(self) -> str:
        return f"{self.outputs} {self.name}"

    def output_signs(self, y: Targets) -> Tensor:
        """Return the signs of a network's first outputs. They flip with y, so that the fit to -y mirrors that to y."""
        return torch.ones(self.outputs * (1 + self.has_noise))

    def for_fitting(self, y: Targets) -> Targets:
        return y

    def in_user_units(self, mixture: OutputMixture) -> OutputMixture:
        return mixture

    def first_outputs(self, y: Targets) -> Tensor:
        """Return the constant outputs that a deep member starts from."""
        return torch.zeros(self.outputs * (1 + self.has_noise))

    def loss(self, output: Tensor, y: Targets) -> Tensor:
        """Return the negative log-likelihood [n] of a deep member's outputs [n, ...]."""
        return -terms_of(self.likelihood, y).log_prob(output)

    def less_sure(self, output: Tensor, factor: float) -> Tensor:
        """Return a deep member's outputs with `factor` times the uncertainty."""
        return output / factor

    def curvature(self, output: Tensor, y: Targets) -> Tensor:
        """Return the diagonal [n, C] of each row's expected Hessian in a deep member's first C outputs."""
        return terms_of(self.likelihood, y).hessian_sqrt(output).diagonal()

    def mean(self, output: Tensor) -> Tensor:
        """Return the mean of the fitted targets, given outputs [..., C]."""
        return output


@dataclass(frozen=True)
class Classes(Scale):
    name = "classes"
    likelihood = Categorical()

    def first_outputs(self, y: Targets) -> Tensor:
        counts = y.values.bincount(y.row_weights, self.outputs) + 1
        return (counts.log() - counts.log().mean()).float()

    def mean(self, output: Tensor) -> Tensor:
        return output.softmax(-1)


@dataclass(frozen=True)
class Labels(Scale):
    name = "labels"
    likelihood = Bernoulli()

    def mean(self, output: Tensor) -> Tensor:
        return output.sigmoid()


@dataclass(frozen=True)
class Counts(Scale):
    """Counts, with a negative binomial likelihood."""

    name = "count"
    # The deep members are trained at this dispersion, and then choose their own out of fold.
    likelihood = NegativeBinomial(5.0)

    def __str__(self) -> str:
        return "count, with a negative binomial likelihood"

    def for_fitting(self, y: Targets) -> Targets:
        values = y.values
        _refuse((values < 0) | (values % 1 != 0), y, 'target="count" needs whole numbers from 0')
        return y

    def first_outputs(self, y: Targets) -> Tensor:
        weight = y.entry_weights
        return (((weight * y.values).sum(0) + 1) / weight.sum(0)).log().float()

    def less_sure(self, output: Tensor, factor: float) -> Tensor:
        return output

    def mean(self, output: Tensor) -> Tensor:
        return output.exp()

    def function_values(self, output: Tensor, noise_variance: Tensor) -> Tensor:
        """Return the mean of the user's target, given the outputs and the variance of the noise on them."""
        return output.exp()


@dataclass(frozen=True)
class Real(Scale):
    """Real numbers, standardised. If they are `never_negative`, their intervals stop at 0."""

    standardizer: Standardizer
    never_negative: bool = False
    name = "real"
    has_noise = True
    user_likelihood: ClassVar[Likelihood] = Gaussian()

    @classmethod
    def of(cls, y: Targets, never_negative: bool = False) -> "Real":
        standardizer = Standardizer.of(cls._transformed(y).values, signed=False, weight=y.entry_weights)
        return cls(y.shape[1], standardizer, never_negative)

    @staticmethod
    def _transformed(y: Targets) -> Targets:
        return y

    @property
    def likelihood(self) -> Likelihood:
        return Gaussian([10.0] * self.outputs)

    def __str__(self) -> str:
        return "real, on the plain scale" + "; never negative, so intervals stop at 0" * self.never_negative

    def output_signs(self, y: Targets) -> Tensor:
        values = y.values
        signs = canonical_sign(values, y.entry_weights / y.entry_weights.sum(0)).where(values.any(0), 1).float()
        return torch.cat([signs, torch.ones_like(signs)])

    def for_fitting(self, y: Targets) -> Targets:
        y = self._transformed(y)
        values = self.standardizer.for_fitting(y.values)
        fields = y.options
        if y.sigma is not None:
            fields["sigma"] = Standardizer(0 * self.standardizer.mean, self.standardizer.scale).for_fitting(y.sigma)
        return Targets.unchecked(values, fields, y.may_have_gaps)

    def log_jacobian(self, y: Targets) -> Tensor:
        """Return ln |d fitted / d y| of each target."""
        return -noise_scale(*self.standardizer).log().expand(y.shape)

    def in_user_units(self, mixture: OutputMixture) -> OutputMixture:
        assert isinstance(mixture, GaussianMixture)
        rescaled = mixture.rescaled(*self.standardizer)
        result = mixture_of(self.user_likelihood, rescaled.means, rescaled.covariances, rescaled.calibration)
        result.betas = rescaled.betas
        return result

    def function_values(self, output: Tensor, noise_variance: Tensor) -> Tensor:
        return self.standardizer.mean + self.standardizer.scale * output

    def loss(self, output: Tensor, y: Targets) -> Tensor:
        """Return the loss under logistic noise, which resists outliers and has a simple cdf."""
        mean, log_std = output.chunk(2, -1)
        std = noise_std(log_std)
        # Otherwise the mean would follow only the rows that it already fits (Seitzer et al. 2022).
        pull = (std / std.mean()).detach()
        mean = torch.lerp(mean.detach(), mean, pull)
        if y.sigma is not None:
            std = std.hypot(y.sigma)
        z = (y.values - mean) / (LOGISTIC_SCALE * std)
        losses = functional.softplus(z) + functional.softplus(-z) + std.log()
        for limits, sign in ((y.left_censored, -1), (y.right_censored, 1)):
            if limits is not None:
                losses = functional.softplus(sign * z).where(limits, losses)
        return (losses if y.weight is None else losses * y.weight).sum(-1)

    def less_sure(self, output: Tensor, factor: float) -> Tensor:
        mean, log_std = output.chunk(2, -1)
        return torch.cat([mean, log_std + math.log(factor)], -1)

    def curvature(self, output: Tensor, y: Targets) -> Tensor:
        variance = noise_std(output[:, self.outputs :]).square()
        if y.sigma is not None:
            variance = variance + y.sigma.square()
        return y.entry_weights / variance


@dataclass(frozen=True)
class Positive(Real):
    """Positive numbers, as standardised logarithms."""

    name = "positive"
    user_likelihood = LogScale()

    def __str__(self) -> str:
        return "positive, on the log scale"

    @staticmethod
    def _transformed(y: Targets) -> Targets:
        _refuse(y.values <= 0, y, 'target="positive" needs values above 0')
        return logarithms(y)

    def log_jacobian(self, y: Targets) -> Tensor:
        return super().log_jacobian(y) - y.values.log()

    def function_values(self, output: Tensor, noise_variance: Tensor) -> Tensor:
        logs = super().function_values(output, noise_variance)
        return (logs + noise_variance * self.standardizer.scale.square() / 2).exp()


def _refuse(faults: Tensor, y: Targets, need: str) -> None:
    if faults.any():
        raise ValueError(f"{need}, but y holds {y.values[faults][0]:g}. Choose another target.")


TARGETS = ("auto", "real", "positive", "count")
SCALES: dict[str, type[Scale]] = {scale.name: scale for scale in (Classes, Labels, Counts, Real, Positive)}


def candidate_scales(target: str, y: Targets) -> Sequence[Scale]:
    """Return the scales that the regressor's `target` allows for these targets [n, C]."""
    if target == "count":
        return [Counts(y.shape[1])]
    if target != "auto":
        return [Positive.of(y) if target == "positive" else Real.of(y)]
    values = y.values
    # A known error is added to the true value, and a value below a limit may be negative.
    is_plain = y.sigma is None
    real = Real.of(y, never_negative=is_plain and bool((values >= 0).all()))
    # Over less than a factor of 2, the logarithm is too nearly linear to be worth a trial.
    if is_plain and (values > 0).all() and (values.amax(0) > 2 * values.amin(0)).all():
        return [real, Positive.of(y)]
    return [real]
