"""The base class of the likelihoods that have a noise precision beta."""

import copy
import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from laplacebnn.core.errors import positive_values
from laplacebnn.likelihoods.base import Likelihood, match_axes
from laplacebnn.likelihoods.general.fisher import fisher_information
from laplacebnn.likelihoods.general.hessian_sqrt import DiagonalSqrt, HessianSqrt
from laplacebnn.likelihoods.general.statistics import LossStatistics

#: A start that suits standardised targets. A beta that is this very object was not given by the user.
DEFAULT_BETA = 10.0


@dataclass(frozen=True)
class NoiseLikelihood(Likelihood):
    """Additive noise of precision beta: one for all outputs, or one for each.

    The methods here hold for any such distribution. They keep every row's output and target, where a subclass's
    formulas need only sums.
    """

    beta: Any = DEFAULT_BETA
    error_is_linear_in_beta = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "beta_is_default", self.beta is DEFAULT_BETA)
        if self.may_lack_scatter and self.needs_sigma:
            object.__setattr__(self, "beta", math.inf)
            return
        beta = positive_values("beta", self.beta)
        if isinstance(beta, tuple) and len(beta) == 1:
            beta = beta[0]
        object.__setattr__(self, "beta", beta)

    @property
    def needs_sigma(self) -> bool:  # type: ignore[override]
        return isinstance(self.beta, float) and self.beta == math.inf

    @property
    def has_beta(self) -> bool:  # type: ignore[override]
        return not self.needs_sigma

    @property
    def n_betas(self) -> int:
        return len(self.beta) if isinstance(self.beta, tuple) else 1

    def with_beta(self, beta: Any) -> Self:
        # A copy keeps the attributes of a user's subclass, whatever its constructor takes.
        likelihood = copy.copy(self)
        object.__setattr__(likelihood, "beta", beta)
        NoiseLikelihood.__post_init__(likelihood)
        return likelihood

    def betas(self, device: torch.device) -> Tensor:
        if self.needs_sigma:
            return super().betas(device)
        return torch.tensor(self.beta, dtype=torch.float64, device=device).reshape(-1)

    def beta_like(self, tensor: Tensor) -> Tensor:
        """Return beta with the dtype and device of `tensor`, ready to broadcast over outputs."""
        if isinstance(self.beta, Tensor):  # from `with_sigma`
            return self.beta
        if self.n_betas == 1:
            return tensor.new_full((), self.beta)  # a copy from the host would wait for the device
        return tensor.new_tensor(self.beta)

    def with_sigma(self, sigma: Tensor) -> Likelihood:
        """Return a copy whose beta is a tensor, with each target's own precision 1 / (sigma^2 + 1/beta)."""
        scatter = sigma.new_full((), 1 / self.beta) if self.n_betas == 1 else self.beta_like(sigma).reciprocal()
        likelihood = copy.copy(self)
        object.__setattr__(likelihood, "beta", scatter.addcmul(sigma, sigma).reciprocal_())
        return likelihood

    def hessian_sqrt_with_sigma(self, output: Tensor, y: Tensor, sigma: Tensor) -> HessianSqrt:
        noisier: Any = self.with_sigma(sigma)
        share = noisier.beta / self.betas(output.device).to(output)
        return self.hessian_sqrt(output, y).scaled(share.sqrt().expand(output.shape).flatten(1))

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

    def check_curvature(self, output: Tensor, y: Tensor) -> None:
        super().check_curvature(output, y)
        if type(self).hessian_sqrt is not NoiseLikelihood.hessian_sqrt:
            return
        name = type(self).__name__
        if self.n_betas > 1 and self.distribution(output).event_shape:
            raise ValueError(f"The distribution of {name} joins its outputs, so it takes one beta and not several.")
        information = fisher_information(self.distribution, output, y)
        sharper = self.with_beta(4 * self.betas(output.device))
        if (fisher_information(sharper.distribution, output, y) - 4 * information).norm() > 0.2 * information.norm():
            raise ValueError(
                f"{name} inherits a beta, but the scale of its distribution is not self.beta ** -0.5. "
                "Use that scale, or subclass lb.Likelihood, which has no beta."
            )

    def statistics(self, output: Tensor, y: Tensor) -> LossStatistics:
        total = 0 * output.double().reshape(-1, self.n_betas).sum(0)  # zero, unless an output is NaN
        return LossStatistics(total, torch.full_like(total, y.numel() // self.n_betas), [torch.stack([output, y])])

    def weighted_statistics(self, output: Tensor, y: Tensor, weight: Tensor) -> LossStatistics:
        if type(self).statistics is not NoiseLikelihood.statistics:
            raise ValueError(f"{type(self).__name__} has its own statistics, so Targets need its weighted_statistics.")
        total = 0 * output.double().reshape(-1, self.n_betas).sum(0)
        return LossStatistics(total, self.sum_by_beta(weight), [torch.stack([output, y, weight.to(output)])])

    def sum_by_beta(self, by_target: Tensor) -> Tensor:
        """Return the sum of the entries that belong to each beta, [n_betas] in float64."""
        return by_target.reshape(-1, self.n_betas).sum(0, dtype=torch.float64)

    def error(self, statistics: LossStatistics) -> Tensor:
        log_probs = [self._log_likelihood(*rows).sum(dtype=torch.float64) for rows in statistics.rows]
        return statistics.total.sum() - torch.stack(log_probs).sum()

    def _log_likelihood(self, output: Tensor, y: Tensor, weight: Tensor | None = None) -> Tensor:
        if weight is None:
            return self.log_prob(output, y)
        if self.has_own_log_prob or self.distribution(output[:1]).event_shape:  # then a row has only one weight
            return self.log_prob(output, y) * weight.flatten(1)[:, 0]
        return self.log_probs(output, y) * weight

    def error_per_beta(self, output: Tensor, y: Tensor, index: int) -> Tensor:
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
