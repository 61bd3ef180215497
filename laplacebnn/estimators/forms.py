"""The forms of a deep member's outputs: what they say of a target, and the loss that they are trained by."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.categorical import Categorical
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.general.mixture import OutputMixture, mixture_of
from laplacebnn.likelihoods.general.terms import terms_of

#: A logistic distribution's scale, for a standard deviation of 1.
LOGISTIC_SCALE = math.sqrt(3) / math.pi
MODES = 4
#: No mode is narrower than this many of the target's standard deviations.
NARROWEST = 0.02


@dataclass(frozen=True)
class Form:
    """The base class, whose C outputs are those of the `likelihood`."""

    likelihood: Likelihood
    #: The components of one member's distribution.
    modes = 1
    #: Whether the outputs give the noise as well as the location.
    has_noise = False

    def loss(self, output: Tensor, y: Targets, widening: float = 1.0) -> Tensor:
        """Return the negative log-likelihood [n] of outputs [n, O] that are made `widening` times less sure."""
        if widening != 1 and self.likelihood.is_classification:
            output = output / widening
        return -terms_of(self.likelihood, y).log_prob(output)

    def error(self, output: Tensor, y: Targets) -> Tensor:
        """Return a measure [n] of what the outputs leave unexplained, which is 0 for a perfect fit."""
        return self.loss(output, y)

    def gradient(self, output: Tensor, y: Targets) -> Tensor:
        """Return the direction [n, O] that training descends along: that of `loss`, with each entry scaled or not."""
        return -terms_of(self.likelihood, y).score(output)

    def newton_terms(self, output: Tensor, y: Targets) -> tuple[Tensor, Tensor]:
        """Return the slope [n, C] of each row's log-likelihood in its locations, and a curvature to step by."""
        # Each logit's step would do the work of the others too.
        factor = output.shape[1] / (output.shape[1] - 1) if isinstance(self.likelihood, Categorical) else 1
        return -self.gradient(output, y), factor * self.curvature(output, y)

    def curvature(self, output: Tensor, y: Targets) -> Tensor:
        """Return the diagonal [n, C] of each row's expected Hessian in the offsets of `shifted`."""
        return terms_of(self.likelihood, y).hessian_sqrt(output).diagonal()

    def shifted(self, output: Tensor, offsets: Tensor) -> Tensor:
        """Return outputs [..., O] whose distribution is moved by `offsets` [..., C]."""
        return output + offsets

    def summary(self, output: Tensor) -> Tensor:
        """Return the C locations of outputs [..., O] and then, if there is a noise, its C standard deviations."""
        return output

    def mixture(self, output: Tensor, variance: Tensor, calibration: Calibration = UNCALIBRATED) -> OutputMixture:
        """Return the distribution of the targets, given outputs [K, n, O] and their locations' variances [K, n, C]."""
        return mixture_of(self.likelihood, output, variance[..., None, None], calibration)


class Head(NamedTuple):
    """A form in training, with the outputs that it `start`s from, and its `weight` in the loss.

    The first departures from those have the `signs`, which flip with y, so that the fit to -y mirrors that to y.
    """

    form: Form
    start: Tensor
    signs: Tensor
    weight: float = 1.0


@dataclass(frozen=True)
class NoisyForm(Form):
    """A form of real targets from `low` to `high`, whose noise has a standard deviation from `floor` to `widest`.

    Without a floor, a repeated value would drive it to 0. Without a ceiling, one member's could swamp the mean at an
    extreme input.
    """

    low: tuple[float, ...] = (-math.inf,)
    high: tuple[float, ...] = (math.inf,)
    floor: float = 1e-3
    widest: float = math.inf
    has_noise = True

    def std(self, output: Tensor, widening: float = 1.0) -> Tensor:
        """Return the noise's standard deviation, given its output."""
        std = output.clamp(max=math.log(self.widest)).exp()
        return (std if widening == 1 else widening * std) + self.floor

    def inside(self, means: Tensor) -> Tensor:
        return means.clamp(*means.new_tensor([self.low, self.high]))


@dataclass(frozen=True)
class OneMode(NoisyForm):
    """C means, and then the logs of their noise's standard deviations."""

    def loss(self, output: Tensor, y: Targets, widening: float = 1.0) -> Tensor:
        mean, log_std = output.chunk(2, -1)
        return _weighted(_Logistic(mean, log_std, y, self, widening).losses(), y).sum(1)

    def gradient(self, output: Tensor, y: Targets) -> Tensor:
        mean, log_std = output.chunk(2, -1)
        noise = _Logistic(mean, log_std, y, self)
        of_means, of_log_stds = (_weighted(slopes, y) for slopes in noise.slopes())
        # Otherwise the mean would follow only the rows that it already fits (Seitzer et al. 2022).
        return _joined(of_means * noise.std / noise.std.mean(), of_log_stds)

    def error(self, output: Tensor, y: Targets) -> Tensor:
        residuals = y.values - output.chunk(2, -1)[0]
        return _weighted(residuals.square().where(y.is_measured, 0), y).sum(1)

    def newton_terms(self, output: Tensor, y: Targets) -> tuple[Tensor, Tensor]:
        mean, log_std = output.chunk(2, -1)
        return -_weighted(_Logistic(mean, log_std, y, self).slopes()[0], y), self.curvature(output, y)

    def curvature(self, output: Tensor, y: Targets) -> Tensor:
        return _precision(self.std(output.chunk(2, -1)[1]), y)

    def shifted(self, output: Tensor, offsets: Tensor) -> Tensor:
        return output + functional.pad(offsets, (0, offsets.shape[-1]))

    def summary(self, output: Tensor) -> Tensor:
        mean, log_std = output.chunk(2, -1)
        return torch.cat([self.inside(mean), self.std(log_std)], -1)

    def mixture(self, output: Tensor, variance: Tensor, calibration: Calibration = UNCALIBRATED) -> OutputMixture:
        mean, log_std = output.chunk(2, -1)
        mixture = super().mixture(mean, variance, calibration)
        mixture.betas = self.std(log_std) ** -2
        return mixture


@dataclass(frozen=True)
class SeveralModes(NoisyForm):
    """A mixture density of one target (Bishop 1994): the means of its modes, their log widths, and their logits.

    A mode beyond a bound is a mass on that bound.
    """

    modes = MODES

    @classmethod
    def head(cls, single: OneMode, y: Targets, sign: Tensor) -> Head:
        """Return a head whose modes start at the quantiles of the targets [n, 1], with the limits of `single`."""
        ordered = sign * (sign * y.values[y.entry_weights > 0]).sort().values
        means = ordered[len(ordered) * (2 * torch.arange(MODES) + 1) // (2 * MODES)]
        means = means - (means < single.low[0] + 1e-4).double() + (means > single.high[0] - 1e-4).double()
        start = torch.cat([means, torch.full((MODES,), -0.7), torch.zeros(MODES)])
        # No mode may close in on one of several tied values.
        floor = max(NARROWEST, _spacing(y.values[y.is_measured]) / 2)
        form = cls(single.likelihood, single.low, single.high, floor, single.widest)
        return Head(form, start, torch.cat([sign.expand(MODES), torch.ones(2 * MODES)]), weight=0.5)

    def _parts(self, output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        means, log_stds, logits = output.chunk(3, -1)
        return means, self.std(log_stds), logits.log_softmax(-1)

    def loss(self, output: Tensor, y: Targets, widening: float = 1.0) -> Tensor:
        means, log_stds, logits = output.chunk(3, -1)
        log_probs = logits.T.log_softmax(0) - _Logistic(means, log_stds, y, self, widening**0.5).losses().T
        return _weighted(-log_probs.logsumexp(0)[:, None], y)[:, 0]

    def gradient(self, output: Tensor, y: Targets) -> Tensor:
        means, log_stds, logits = output.chunk(3, -1)
        noise = _Logistic(means, log_stds, y, self)
        # PRML 5.154 to 5.157. In training the rows run along memory, where a softmax over the first axis is fast.
        weights = logits.T.softmax(0).T
        posterior = (logits - noise.losses()).T.softmax(0).T
        of_means, of_log_stds = noise.slopes()
        # Scaled as in `OneMode`, or the narrowest modes would drown the rest.
        of_means = of_means * noise.std / (MODES * (weights * noise.std).mean())
        return _weighted(_joined(posterior * of_means, posterior * of_log_stds, weights - posterior), y)

    def curvature(self, output: Tensor, y: Targets) -> Tensor:
        _, stds, log_weights = self._parts(output)
        return (log_weights.exp() * _precision(stds, y)).sum(1, keepdim=True)

    def shifted(self, output: Tensor, offsets: Tensor) -> Tensor:
        return output + functional.pad(offsets.expand(*offsets.shape[:-1], MODES), (0, 2 * MODES))

    def summary(self, output: Tensor) -> Tensor:
        means, stds, log_weights = self._parts(output)
        inside = self.inside(means)
        mean = (log_weights.exp() * inside).sum(-1, keepdim=True)
        variance = log_weights.exp() * ((inside - mean).square() + stds.where(inside == means, self.floor).square())
        return torch.cat([mean, variance.sum(-1, keepdim=True).sqrt()], -1)

    def mixture(self, output: Tensor, variance: Tensor, calibration: Calibration = UNCALIBRATED) -> OutputMixture:
        means, stds, log_weights = (part.mT.flatten(0, 1) for part in self._parts(output))
        mixture = super().mixture(means[..., None], variance.repeat_interleave(MODES, 0), calibration)
        mixture.betas = stds[..., None] ** -2
        mixture.log_weights = log_weights - math.log(len(output))
        return mixture


FORMS: dict[str, type[Form]] = {form.__name__: form for form in (Form, OneMode, SeveralModes)}


def _precision(std: Tensor, y: Targets) -> Tensor:
    return y.entry_weights / (std if y.sigma is None else std.hypot(y.sigma)).square()


class _Logistic:
    """Logistic noise about each mean [n, ...], which resists outliers and has a simple cdf."""

    def __init__(self, mean: Tensor, log_std: Tensor, y: Targets, form: NoisyForm, widening: float = 1.0) -> None:
        self.std = form.std(log_std, widening)
        self._floor = form.floor
        self._total = self.std if y.sigma is None else self.std.hypot(y.sigma)
        self._scale = LOGISTIC_SCALE * self._total
        self._z = (y.values - mean) / self._scale
        self._limits = [
            (flags, sign) for flags, sign in ((y.left_censored, -1), (y.right_censored, 1)) if flags is not None
        ]

    def losses(self) -> Tensor:
        """Return -ln p of each target."""
        size = self._z.abs()
        losses = size - (size.sigmoid().square() / self._scale).log()
        for flags, sign in self._limits:
            losses = functional.softplus(sign * self._z).where(flags, losses)
        return losses

    def slopes(self) -> tuple[Tensor, Tensor]:
        """Return the derivatives of `losses` in the mean and in the log of the standard deviation."""
        in_z = (self._z / 2).tanh()
        in_log_scale = 1 - self._z * in_z
        for flags, sign in self._limits:
            in_z = (sign * (sign * self._z).sigmoid()).where(flags, in_z)
            in_log_scale = (-self._z * in_z).where(flags, in_log_scale)
        return -in_z / self._scale, in_log_scale * (self.std - self._floor) * self.std / self._total.square()


def _joined(*parts: Tensor) -> Tensor:
    """Return tables [n, ...] side by side, with their rows along memory."""
    return torch.cat([part.T for part in parts]).T


def _weighted(terms: Tensor, y: Targets) -> Tensor:
    return terms if y.weight is None else terms * y.weight


def _spacing(values: Tensor) -> float:
    """Return the distance to the nearest other value that three in four of the `values` are within."""
    distinct, codes = values.unique(return_inverse=True)
    if len(distinct) < 2:
        return 0.0
    gaps = functional.pad(distinct.diff(), (1, 1), value=math.inf)
    return float(gaps[1:].minimum(gaps[:-1])[codes].kthvalue(math.ceil(0.75 * len(values))).values)
