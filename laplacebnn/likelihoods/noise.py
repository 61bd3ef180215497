"""The base class of the likelihoods that have a noise precision beta."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.distributions.transforms import Transform, identity_transform

from laplacebnn.core.errors import positive_values
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.base import FORMULAS, Likelihood, check_uses, has_own_log_prob, is_by_rows, match_axes
from laplacebnn.likelihoods.general.hessian_sqrt import DiagonalSqrt, HessianSqrt
from laplacebnn.likelihoods.general.statistics import LossStatistics

#: A start that suits standardised targets. A beta that is this very object was not given by the user.
DEFAULT_BETA = 10.0

#: alpha stays between the inverse of this and this.
LARGEST = 1e30


@dataclass(frozen=True)
class NoiseLikelihood(Likelihood):
    """Additive noise of precision beta: one for all outputs, or one for each.

    The methods here hold for any such distribution. They keep every row's output and target, where a subclass's
    formulas need only sums.
    """

    beta: Any = DEFAULT_BETA
    #: Whether the user left beta out.
    beta_is_default = False
    #: Whether the noise is Gaussian, so that -ln p is beta times a sum of squares, plus a constant. Only then may beta
    #: be infinite, to say that the targets' sigma is all the noise.
    is_gaussian = False
    #: The map from the scale on which the noise is added to that of the targets.
    transform: ClassVar[Transform] = identity_transform
    _formulas = (*FORMULAS, "is_gaussian", "weighted_statistics", "error_per_beta", "sum_of_squares")

    def __post_init__(self) -> None:
        object.__setattr__(self, "beta_is_default", self.beta is DEFAULT_BETA)
        if self.is_gaussian and self.needs_sigma:
            object.__setattr__(self, "beta", math.inf)
            return
        beta = positive_values("beta", self.beta)
        if isinstance(beta, tuple) and len(beta) == 1:
            beta = beta[0]
        object.__setattr__(self, "beta", beta)

    @property
    def needs_sigma(self) -> bool:
        """Whether beta is infinite, so that the targets' sigma is all the noise."""
        return isinstance(self.beta, float) and self.beta == math.inf

    @property
    def has_beta(self) -> bool:  # type: ignore[override]
        return not self.needs_sigma

    @property
    def n_betas(self) -> int:
        """The number of betas: 1, or the number of outputs."""
        return len(self.beta) if isinstance(self.beta, tuple) else 1

    def with_beta(self, beta: Any) -> Self:
        """Return a copy with this beta: a number, or one for each output."""
        # A copy keeps the attributes of a user's subclass, whatever its constructor takes.
        likelihood = copy.copy(self)
        object.__setattr__(likelihood, "beta", beta)
        if not is_by_rows(beta):
            NoiseLikelihood.__post_init__(likelihood)
        return likelihood

    def hyperparameters(self) -> dict[str, Any]:
        return ({"beta": self.beta} if self.has_beta else {}) | super().hyperparameters()

    def with_hyperparameters(self, values: Mapping[str, Any]) -> Self:
        likelihood = super().with_hyperparameters({name: value for name, value in values.items() if name != "beta"})
        return likelihood.with_beta(values["beta"]) if "beta" in values else likelihood

    def betas(self, device: torch.device) -> Tensor:
        if self.needs_sigma:
            return super().betas(device)
        return torch.tensor(self.beta, dtype=torch.float64, device=device).reshape(-1)

    def beta_like(self, tensor: Tensor) -> Tensor:
        """Return beta with the dtype and device of `tensor`, ready to broadcast over outputs."""
        if isinstance(self.beta, Tensor):  # one for each row
            return self.beta
        if self.n_betas == 1:
            return tensor.new_full((), self.beta)  # a copy from the host would wait for the device
        return tensor.new_tensor(self.beta)

    def given(self, targets: Targets) -> Likelihood:
        """With a sigma, return a copy whose beta is each target's own precision 1 / (sigma^2 + 1/beta)."""
        check_uses(self, targets, "sigma")
        sigma = targets.sigma
        if sigma is None:
            return self
        scatter = sigma.new_full((), 1 / self.beta) if isinstance(self.beta, float) else 1 / self.beta_like(sigma)
        likelihood = copy.copy(self)
        object.__setattr__(likelihood, "beta", scatter.addcmul(sigma, sigma).reciprocal_())
        return likelihood

    def bind(self, output: Tensor, y: Tensor) -> Likelihood:
        if self.n_betas not in (1, output.shape[-1]):
            raise ValueError(
                f"beta has {self.n_betas} values, but the network has {output.shape[-1]} outputs. "
                "Give one beta, or one per output."
            )
        return self

    def target_shape(self, output: Tensor) -> torch.Size:
        return output.shape

    def targets(self, y: Tensor, output: Tensor) -> Tensor:
        return match_axes(y, output.shape).to(output.dtype)

    def hessian_sqrt(self, output: Tensor, y: Tensor) -> HessianSqrt:
        with_beta = super().hessian_sqrt(output, y)
        if self.n_betas == 1:
            return HessianSqrt(with_beta.dense() / self.beta**0.5)
        # Each beta needs a direction of its own. `check_curvature` has seen that the outputs are independent.
        return DiagonalSqrt((with_beta.diagonal().view(output.shape) / self.beta_like(output)).sqrt())

    def statistics(self, output: Tensor, y: Tensor) -> LossStatistics:
        total = 0 * output.double().reshape(-1, self.n_betas).sum(0)  # zero, unless an output is NaN
        return LossStatistics(total, torch.full_like(total, y.numel() // self.n_betas), [torch.stack([output, y])])

    def weighted_statistics(self, output: Tensor, y: Tensor, weight: Tensor) -> LossStatistics:
        """Return `statistics` with a weight on each target, in the shape of `y`."""
        if type(self).statistics is not NoiseLikelihood.statistics:
            raise ValueError(f"{type(self).__name__} has its own statistics, so Targets need its weighted_statistics.")
        total = 0 * output.double().reshape(-1, self.n_betas).sum(0)
        return LossStatistics(total, self.sum_by_beta(weight), [torch.stack([output, y, weight.to(output)])])

    def sum_by_beta(self, by_target: Tensor) -> Tensor:
        """Return the sum of the entries that belong to each beta, [n_betas] in float64."""
        return by_target.reshape(-1, self.n_betas).sum(0, dtype=torch.float64)

    def error(self, statistics: LossStatistics) -> Tensor:
        log_probs = [self._log_likelihood(*rows).sum(dtype=torch.float64) for rows in statistics.rows]
        return statistics.total.sum() - sum(log_probs)

    def _log_likelihood(self, output: Tensor, y: Tensor, weight: Tensor | None = None) -> Tensor:
        if weight is None:
            return self.log_prob(output, y)
        if has_own_log_prob(self) or self.distribution(output[:1]).event_shape:  # then a row has only one weight
            return self.log_prob(output, y) * weight.flatten(1)[:, 0]
        return self.log_probs(output, y) * weight

    def error_per_beta(self, output: Tensor, y: Tensor, index: int) -> Tensor:
        """Return the term of -ln p(y | w) that beta number `index` multiplies, up to a constant."""
        if self.n_betas > 1:
            raise ValueError(f'{type(self).__name__} has no formula for each beta\'s Hessian. Use curvature="ggn".')
        return -self.log_prob(output, y).sum() / self.beta_like(output)

    def sum_of_squares(self, statistics: LossStatistics) -> Tensor:
        """Return (N + 2 dE / d ln beta) / beta, which for Gaussian noise is the sum of squared errors.

        With it, PRML 5.180 has its fixed point where the evidence is stationary in beta.
        """
        betas = self.betas(statistics.total.device)
        step = torch.finfo(statistics.rows[0].dtype).eps ** (1 / 3)
        derivatives = []
        for direction in torch.ones_like(betas).diag():
            ahead = self.with_beta(betas * (step * direction).exp()).error(statistics)
            behind = self.with_beta(betas * (-step * direction).exp()).error(statistics)
            derivatives.append((ahead - behind) / (2 * step))
        return (statistics.count + 2 * torch.stack(derivatives)) / betas

    def best_betas(self, statistics: LossStatistics) -> Tensor:
        """Return N / `sum_of_squares`, the most likely betas [n_betas]. For other noise it is one step of EM."""
        return (statistics.count / self.sum_of_squares(statistics)).nan_to_num(1.0, posinf=LARGEST)


def as_noise(likelihood: Likelihood) -> NoiseLikelihood:
    """Return a likelihood that is known to have additive noise, as that class."""
    assert isinstance(likelihood, NoiseLikelihood)
    return likelihood


def needs_sigma(likelihood: Likelihood) -> bool:
    """Return whether the targets' known sigma is all their noise."""
    return isinstance(likelihood, NoiseLikelihood) and likelihood.needs_sigma


def has_default_beta(likelihood: Likelihood) -> bool:
    return isinstance(likelihood, NoiseLikelihood) and likelihood.beta_is_default


def has_gaussian_noise(likelihood: Likelihood) -> bool:
    return isinstance(likelihood, NoiseLikelihood) and likelihood.is_gaussian


def target_transform(likelihood: Likelihood) -> Transform:
    """Return the map from outputs with their noise to targets."""
    return likelihood.transform if isinstance(likelihood, NoiseLikelihood) else identity_transform


def with_error(likelihood: Likelihood, statistics: LossStatistics, error: Tensor) -> LossStatistics:
    """Return statistics of the same rows, shifted so that they give this `error`."""
    change = error - likelihood.error(statistics)
    if not has_gaussian_noise(likelihood):
        return replace(statistics, total=statistics.total + change / len(statistics.total))
    # Each output's sum of squares changes by the same factor.
    shares = statistics.total.clamp(min=1e-200)
    return replace(statistics, total=statistics.total + change * shares / (likelihood.betas(error.device) @ shares))


def beta_in_range(beta: Tensor, dtype: torch.dtype) -> Tensor:
    """Return beta within the range that a network of this dtype can work with. Targets may be in any units."""
    largest = 1e200 if dtype == torch.float64 else LARGEST
    return beta.clamp(1 / largest, largest)


def without_targets(likelihood: Likelihood, statistics: LossStatistics) -> LossStatistics:
    """Return statistics that keep no row's target. Where those are needed, the result holds only at this beta."""
    if not isinstance(likelihood, NoiseLikelihood) or type(likelihood).statistics is not NoiseLikelihood.statistics:
        return statistics
    sums = replace(statistics, rows=[], chi_square=statistics.chi_square or [statistics.total.new_zeros(2)])
    return with_error(likelihood, sums, likelihood.error(statistics))
