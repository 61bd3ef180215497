"""Real targets of any shape: noise on the plain or the log scale, with several modes, inside a range."""

import copy
import math
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache

import numpy as np
import torch
from scipy import special
from torch import Tensor, distributions
from torch.distributions import Distribution

from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.gaussian import Gaussian, GaussianMixture
from laplacebnn.likelihoods.general.calibration import Calibration
from laplacebnn.likelihoods.general.mixture import DRAWS, OutputMixture
from laplacebnn.likelihoods.general.quadrature import sobol_normal
from laplacebnn.likelihoods.general.quantiles import (
    Marginal,
    as_array,
    cdf_of_errors,
    student_cdf,
    student_quantile,
    student_quantiles,
)
from laplacebnn.likelihoods.general.tails import TINY
from laplacebnn.likelihoods.noise import NoiseLikelihood

#: The trapezoid rule of the moments has these many nodes, out to this many standard normal units.
NODES = 49
REACH = 7.2
#: exp(Student-t) has no mean. So y grows only linearly with z beyond a knee, which is this many scales of the noise
#: above a component's mean, and at least `LEAST_KNEE`.
KNEE = 4.0
LEAST_KNEE = 1.5
#: A value beyond a bound that was only inferred has this share of the density that it would have without the bound.
LEAK = 1e-3


@loadable_option
@dataclass(frozen=True)
class Shaped(NoiseLikelihood):
    """A likelihood for predictions alone: y = clip(z, low, high), or clip(exp(z) - shift, low, high), for noisy z.

    All that lies beyond a bound is a mass on that bound, whose `log_prob` is the log of a probability.

    Attributes
    ----------
    low, high : tuple of float
        The bounds of each output, which may be infinite.
    is_stated : bool
        Whether the bounds are certain.
    shift : tuple of float, or None for the plain scale
    top : tuple of float
        The largest z that was seen. No knee is higher, unless the row's mean is near it or beyond.
    modes : int
        How many components in a row belong to one member of a committee.
    """

    _: KW_ONLY
    low: tuple[float, ...]
    high: tuple[float, ...]
    is_stated: bool = True
    shift: tuple[float, ...] | None = None
    top: tuple[float, ...] = (math.inf,)
    modes: int = 1
    elementwise = True

    def distribution(self, output: Tensor) -> Distribution:
        """Return the distribution of z."""
        return distributions.Normal(output, self.beta_like(output).rsqrt(), validate_args=False)

    def predictive(self, means: Tensor, covariances: Tensor | None, calibration: Calibration) -> OutputMixture:
        return ShapedMixture(self, means, covariances, calibration)


def at_bounds_as_limits(y: Targets, low: Tensor, high: Tensor) -> Targets:
    """Return targets in which each value on a bound is a limit of z, unless it is a limit already."""
    is_exact = y.is_measured
    limits = {"left_censored": is_exact & (y.values == low), "right_censored": is_exact & (y.values == high)}
    added = {name: flags | y.options.get(name, False) for name, flags in limits.items() if flags.any()}
    return y.with_values(y.values, **added)


def shifted_logarithms(y: Targets, shift: Tensor) -> Targets:
    """Return the targets as ln(y + shift). A sigma or a width in the units of y becomes a relative one."""
    values = (y.values.double() + shift).clamp(min=TINY)
    options = {} if y.sigma is None else {"sigma": y.sigma / values}
    if y.width is not None:
        options["width"] = (y.width / values).log1p()
    return y.with_values(values.log(), **options)


_gaussian = lru_cache(maxsize=16)(Gaussian)


@lru_cache(maxsize=16)
def _trapezoid_rule(dof: float) -> np.ndarray:
    """Return the weights and the nodes [2, NODES] of a standard Student-t, which are even on the normal scale."""
    scores = np.linspace(-REACH, REACH, NODES)
    nodes = [-np.sign(score) * student_quantile(special.ndtr(-abs(score)), dof) for score in scores]
    return np.stack([special.softmax(-(scores**2) / 2), nodes])


class ShapedMixture(OutputMixture):
    """A `GaussianMixture` over z, seen as a distribution of y."""

    likelihood: Shaped
    by_quadrature = ()

    def row_numel(self, method: str) -> int:
        is_moment = method in ("mean", "variance_components")
        return self._latent.row_numel(method) + self.means[:, 0].numel() * (8 * NODES if is_moment else 8)

    # Between z and y

    @property
    def _latent(self) -> GaussianMixture:
        latent = self.under(_gaussian(self.likelihood.beta))
        assert isinstance(latent, GaussianMixture)
        return latent

    @property
    def _bounds(self) -> tuple[Tensor, Tensor]:
        return self.means.new_tensor(self.likelihood.low), self.means.new_tensor(self.likelihood.high)

    def _knees(self) -> Tensor:
        own = (KNEE * (self.calibration.spread * self._latent.noise_variances()).sqrt()).clamp(min=LEAST_KNEE)
        # No row constrains a mode of little weight, which could otherwise make most of the mean.
        highest = (self.output_mean() + LEAST_KNEE).clamp(min=self.means.new_tensor(self.likelihood.top))
        return own.minimum(highest - self.means)

    def _values(self, errors: Tensor, components: Tensor | None = None) -> Tensor:
        """Return y where z is `errors` above the mean of each component, or of these `components` [S, n]."""

        def own(values: Tensor) -> Tensor:
            return values if components is None else self._of_components(values, components)

        if self.likelihood.shift is None:
            return (own(self.means) + errors).clamp(*self._bounds)
        knees = own(self._knees())
        values = (own(self.means) + errors.minimum(knees)).exp() * (1 + (errors - knees).relu())
        return (values - values.new_tensor(self.likelihood.shift)).clamp(*self._bounds)

    def _on_latent_scale(self, y: Targets) -> tuple[GaussianMixture, Targets, Tensor]:
        """Return a mixture and targets whose errors are those of z, with each component's ln dz/dy [M, n, C]."""
        latent = self._latent
        if self.likelihood.shift is None:
            return latent, y, torch.zeros_like(self.means)
        logs = shifted_logarithms(y, self.means.new_tensor(self.likelihood.shift))
        beyond = (logs.values - self.means - self._knees()).clamp(0, 300)
        latent.means = self.means - (beyond.expm1() - beyond)
        return latent, logs, beyond - logs.values

    # Moments

    def _quadrature(self) -> tuple[Tensor, Tensor]:
        """Return the weights [K] and the values of y [K, M, n, C] that give each component's moments."""
        weights, nodes = self.means.new_tensor(_trapezoid_rule(self.calibration.dof), dtype=torch.float64)
        return weights, self._values(nodes.view(-1, 1, 1, 1) * self._latent.scales())

    def mean(self) -> Tensor:
        return self.average(torch.tensordot(*self._quadrature(), 1)).clamp(*self._bounds)

    def variance_components(self) -> Tensor:
        weights, values = self._quadrature()
        means = torch.tensordot(weights, values, 1)
        variances = torch.tensordot(weights, (values - means).square(), 1)
        of_weights = self.component_variances()
        shares = (of_weights / (of_weights + self._latent.noise_variances())).nan_to_num(0)
        by_member = means
        if (modes := self.likelihood.modes) > 1:
            assert self.log_weights is not None
            mode_weights = self.log_weights.unflatten(0, (-1, modes)).softmax(1)[..., None]
            by_member = (mode_weights * means.unflatten(0, (-1, modes))).sum(1).repeat_interleave(modes, 0)
        epistemic = self.average(shares * variances + (by_member - self.average(means)).square())
        aleatoric = self.average((1 - shares) * variances + (means - by_member).square())
        return torch.stack([epistemic, aleatoric], -1)

    # Densities

    def log_prob(self, y: Tensor) -> Tensor:
        return self.log_prob_of_targets(Targets.unchecked(y))

    def log_prob_of_targets(self, y: Targets) -> Tensor:
        low, high = self._bounds
        y = y.with_values(y.values.double())
        is_outside = (y.is_measured & ((y.values < low) | (y.values > high))).any(1)
        is_impossible = is_outside if self.likelihood.is_stated else torch.zeros_like(is_outside)
        if self.likelihood.shift is not None:
            shifted = y.values + y.values.new_tensor(self.likelihood.shift)
            is_impossible = is_impossible | (y.is_measured & (shifted <= 0)).any(1)
        y = at_bounds_as_limits(y, low, high)
        latent, targets, log_slopes = self._on_latent_scale(y)
        log_weights = -math.log(len(self.means)) if self.log_weights is None else self.log_weights
        latent.log_weights = log_weights + log_slopes.where(y.is_measured, 0).sum(2)
        log_probs = latent.log_prob_of_targets(targets) if targets.options else latent.log_prob(targets.values)
        return (log_probs + is_outside * math.log(LEAK)).where(~is_impossible, -math.inf)

    def cdf(self, y: Targets) -> Tensor:
        low, high = self._bounds
        latent, targets, _ = self._on_latent_scale(y)
        errors = ((targets.values - latent.means) / latent.scales(targets.sigma)).nan_to_num(math.inf)
        below = self.average(student_cdf(errors, self.calibration.dof))
        return below.where(y.values >= low, 0).where(y.values < high, 1)

    @torch.no_grad()
    def marginal(self) -> Marginal:
        dof = self.calibration.dof
        low, high = np.array([self.likelihood.low, self.likelihood.high])
        shift = self.likelihood.shift
        scales = self._latent.scales()
        means = as_array(self.means)
        knees = means if shift is None else as_array(self._knees())
        of_errors = cdf_of_errors(scales, dof, self.log_weights)

        def cdf(y: np.ndarray) -> np.ndarray:
            if shift is None:
                errors = y[:, None] - means
            else:
                errors = np.log(np.maximum(y + shift, TINY))[:, None] - means
                errors = np.minimum(errors, knees) + np.expm1(np.minimum(np.maximum(errors - knees, 0), 300))
            return np.where(y < high, of_errors(errors) * (y >= low), 1)

        return Marginal(cdf, lambda levels: self._values(student_quantiles(levels, dof, scales) * scales))

    def sample(self, count: int) -> Tensor:
        components = self._draw_components(count)
        return self._values(self._latent.draw_errors(components), components).transpose(0, 1)

    def entropy(self) -> Tensor:
        return self.entropy_from(self._standard_errors())

    def mutual_information(self) -> Tensor:
        errors = self._standard_errors()
        members = [
            slice(first, first + self.likelihood.modes) for first in range(0, len(self.means), self.likelihood.modes)
        ]
        of_noise = torch.stack([self._noise_of(member).entropy_from(errors[:, member]) for member in members])
        return (self.entropy_from(errors) - of_noise.mean(0)).clamp(min=0)

    def _standard_errors(self) -> Tensor:
        """Return quasi-random errors [S, M, 1, C] of each component, in units of its scale."""
        components, _, outputs = self.means.shape
        count = 2 ** max(2, int(math.log2(DRAWS / components)))
        scores = sobol_normal(outputs, self.means.device)
        scores = scores[torch.arange(components * count, device=scores.device) % len(scores)]
        errors = student_quantile(torch.special.ndtr(scores), self.calibration.dof)
        return errors.view(components, count, 1, outputs).transpose(0, 1)

    def entropy_from(self, errors: Tensor) -> Tensor:
        """Return the mean of -ln p(y) over these standard errors [S, M, 1, C]."""
        scales = self._latent.scales()
        log_probs = [torch.stack(list(map(self.log_prob, self._values(own * scales)))) for own in errors]
        return -self.average(torch.stack(log_probs).mean(0).nan_to_num(neginf=0))

    def _noise_of(self, member: slice) -> "ShapedMixture":
        """Return one member's components, with its weights taken as known."""
        noise = copy.copy(self)
        noise.means = self.means[member]
        noise.covariances = None
        noise.betas = 1 / self._latent.noise_variances()[member]
        noise.log_weights = None if self.log_weights is None else self.log_weights[member].log_softmax(0)
        return noise
