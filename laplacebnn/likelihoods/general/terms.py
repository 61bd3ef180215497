"""The terms of the log-likelihood of one batch, and their derivatives in the network's outputs.

What `Targets` know beside the values enters here and nowhere else, so no structure or method needs to know of it.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.autograd import gradient_at
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.base import Likelihood, is_by_rows, is_discrete
from laplacebnn.likelihoods.general.fisher import derivatives, matrix_sqrt, second_derivative
from laplacebnn.likelihoods.general.hessian_sqrt import DiagonalSqrt, HessianSqrt
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.likelihoods.general.tails import log1m_exp
from laplacebnn.likelihoods.noise import NoiseLikelihood, target_transform, with_error


def terms_of(likelihood: Likelihood, y: Targets) -> "Terms":
    """Return the terms of targets that `read_targets` has prepared."""
    if not y.options:
        return Terms(likelihood, y.values)
    if y.options.keys() == {"weight"}:
        return WeightedTerms(likelihood, y)
    return MeasuredTerms(likelihood, y)


class Terms:
    """The terms ln p(y | output) of plain targets. The methods are those of `Likelihood`, without `y`.

    Each takes the network's `output` [n, ...] on the batch's rows, with C numbers in a row.

    Parameters
    ----------
    likelihood : Likelihood
    values : Tensor [n, ...]
        The targets, as `read_targets` prepares them.
    """

    def __init__(self, likelihood: Likelihood, values: Tensor) -> None:
        self.likelihood = likelihood
        self.values = values

    def log_prob(self, output: Tensor) -> Tensor:
        """Return the sum of each row's terms, [n]."""
        return self.likelihood.log_prob(output, self.values)

    def log_prob_by_beta(self, output: Tensor) -> Tensor:
        """Return the sum of the terms that each beta governs, [n_betas]."""
        n_betas = len(self.likelihood.betas(output.device))
        terms = self.log_prob(output) if n_betas == 1 else self._log_probs(output)
        return terms.reshape(-1, n_betas).sum(0, dtype=torch.float64)

    def _log_probs(self, output: Tensor) -> Tensor:
        """Return each target's term."""
        return self.likelihood.log_probs(output, self.values)

    def score(self, output: Tensor) -> Tensor:
        """Return the gradient of `log_prob` by the output, in its shape."""
        return self.likelihood.score(output, self.values)

    def hessian_sqrt(self, output: Tensor) -> HessianSqrt:
        """Return B, where BB' [C, C] is the curvature of each row's -ln p in its outputs, without the factor beta."""
        return self.likelihood.hessian_sqrt(output, self.values)

    def directions(self, output: Tensor) -> Tensor:
        """Return the directions [n, K, C] of a B that has the factor beta."""
        return self.hessian_sqrt(output).dense() * self._betas(output).sqrt().expand(output.shape).flatten(1)[:, None]

    def _betas(self, output: Tensor) -> Tensor:
        """Return the betas, or 1, ready to broadcast against the output. They may differ from row to row."""
        beta: Any = getattr(self.likelihood, "beta", None)
        return beta if is_by_rows(beta) else self.likelihood.betas(output.device).to(output)

    def statistics(self, output: Tensor) -> LossStatistics:
        """Return the sums from which `Likelihood.error` gives -ln p of the batch."""
        return self.likelihood.statistics(output, self.values)

    def error_per_beta(self, output: Tensor, index: int) -> Tensor:
        """Return the scalar term of -ln p that beta number `index` multiplies. Without a beta it is all of -ln p."""
        if isinstance(self.likelihood, NoiseLikelihood):
            return self.likelihood.error_per_beta(output, self.values, index)
        return -self.log_prob(output).sum()

    def gradient_sqrt(self, output: Tensor) -> HessianSqrt:
        """Return B, where BB' is the outer product of each row's gradient of `error_per_beta`."""
        gradient = gradient_at(lambda variable: self.error_per_beta(variable, 0), output)
        return HessianSqrt(gradient.flatten(1)[:, None])


class WeightedTerms(Terms):
    """The terms w ln p(y | output). The curvature of each is multiplied by its w too."""

    def __init__(self, likelihood: Likelihood, targets: Targets) -> None:
        super().__init__(likelihood, targets.values)
        self.targets = targets
        self.weight = targets.weight

    def _weighted(self, by_output: Tensor) -> Tensor:
        """Multiply a tensor in the shape of the outputs by the weight of each output's target."""
        return by_output if self.weight is None else by_output * self.likelihood.by_output(self.weight, by_output)

    def _harmless(self, output: Tensor) -> Tensor:
        """Return the output with 0 where its target is missing. An overflow there would make the sums NaN."""
        if not self.targets.may_have_gaps:
            return output
        assert self.weight is not None
        return output.where(self.likelihood.by_output(self.weight, output) > 0, 0)

    def log_prob(self, output: Tensor) -> Tensor:
        if self.targets.needs_each_term:
            return self._log_probs(output).reshape(len(output), -1).sum(1)
        return super().log_prob(self._harmless(output)) * self.targets.entry_weights.reshape(len(output), -1)[:, 0]

    def _log_probs(self, output: Tensor) -> Tensor:
        terms = self._unweighted_log_probs(self._harmless(output))
        return terms if self.weight is None else terms * self.weight

    def _unweighted_log_probs(self, output: Tensor) -> Tensor:
        return self.likelihood.log_probs(output, self.values)

    def score(self, output: Tensor) -> Tensor:
        return self._weighted(super().score(self._harmless(output)))

    def hessian_sqrt(self, output: Tensor) -> HessianSqrt:
        return self._scaled(super().hessian_sqrt(self._harmless(output)), self.weight, output)

    def _scaled(self, hessian_sqrt: HessianSqrt, factor: Tensor | None, output: Tensor) -> HessianSqrt:
        """Return the B whose BB' is `factor` times as large, for each target."""
        if factor is None:
            return hessian_sqrt
        return hessian_sqrt.scaled(self.likelihood.by_output(factor.sqrt(), output).expand(output.shape).flatten(1))

    def statistics(self, output: Tensor) -> LossStatistics:
        if isinstance(self.likelihood, NoiseLikelihood):
            return self.likelihood.weighted_statistics(self._harmless(output), self.values, self.targets.entry_weights)
        total = -self.log_prob(output).sum(dtype=torch.float64).reshape(1)
        return LossStatistics(total, self.targets.entry_weights.sum(dtype=torch.float64).reshape(1))

    def error_per_beta(self, output: Tensor, index: int) -> Tensor:
        return -self.log_prob_by_beta(output)[index] / self.likelihood.betas(output.device)[index]

    def gradient_sqrt(self, output: Tensor) -> HessianSqrt:
        # The gradient has the factor w, and the outer product of two copies of a row has it only once.
        inverse = None if self.weight is None else self.weight.reciprocal().where(self.weight > 0, 0)
        return self._scaled(super().gradient_sqrt(output), inverse, output)


class MeasuredTerms(WeightedTerms):
    """The terms of targets of which more than a weight is known.

    A limit's term is the log probability of the tail beyond it, and an interval's that of the interval. Their curvature
    is the observed one, since there is no target to take an expectation over.
    """

    def __init__(self, likelihood: Likelihood, targets: Targets) -> None:
        super().__init__(likelihood, targets)
        self._given = likelihood.given(targets)
        self._censored = targets.censored

    def _log_tails(self, output: Tensor) -> Tensor:
        """Return the term of each limit, and 0 for every other target."""
        assert self._censored is not None
        right = self.targets.right_censored
        upper = torch.zeros_like(self._censored) if right is None else right
        tails = self._given.log_tail(output, self.values, upper)
        if self.targets.width is not None:
            tails = self._log_intervals(output, self.targets.width).where(self.targets.width > 0, tails)
        return tails.where(self._censored, 0)

    def _log_intervals(self, output: Tensor, width: Tensor) -> Tensor:
        """Return the log probability of each interval, as a difference of the two tails that are smaller."""
        low = self.values.double()
        high = low + width
        step = float(is_discrete(self.likelihood, output))
        upper = self._given.log_tail(output.detach(), low, torch.ones_like(low, dtype=torch.bool)) < -math.log(2)
        outer = self._given.log_tail(output, low.where(upper, high), upper)
        inner = self._given.log_tail(output, (high + step).where(upper, low - step).where(width > 0, low), upper)
        return outer + log1m_exp((inner - outer).where(width > 0, -1).clamp(max=-1e-15))

    def _unweighted_log_probs(self, output: Tensor) -> Tensor:
        terms = self._given.log_probs(output, self.values)
        return terms if self._censored is None else self._log_tails(output).where(self._censored, terms)

    def score(self, output: Tensor) -> Tensor:
        if self._censored is None:
            return self._weighted(self._given.score(self._harmless(output), self.values))
        return gradient_at(self._log_probs, output)

    def hessian_sqrt(self, output: Tensor) -> HessianSqrt:
        output = self._harmless(output)
        hessian_sqrt = self._as_measured(output) if self._censored is None else self._with_limits(output)
        return self._scaled(hessian_sqrt, self.weight, output)

    def _as_measured(self, output: Tensor) -> HessianSqrt:
        """Return the likelihood's own B, as if no target were a limit."""
        if self.targets.sigma is None or not isinstance(self._given, NoiseLikelihood):
            return self._given.hessian_sqrt(output, self.values)
        # B leaves out the factor beta, so it takes each target's share of that.
        share = self._given.beta / self._betas(output)
        return self.likelihood.hessian_sqrt(output, self.values).scaled(share.sqrt().expand(output.shape).flatten(1))

    def _with_limits(self, output: Tensor) -> HessianSqrt:
        """Return the B of the limits, whose negative curvature is clipped, and of the measured targets.

        The expected curvature is over all values, but beside limits the measured ones are only those on one side. So
        they too take the observed curvature, if their density is smooth and log-concave.
        """
        assert self._censored is not None
        betas = self._betas(output.double())
        if output.shape != self.values.shape:
            _, hessians = derivatives(lambda variable: -self._log_tails(variable).sum(), output)
            measured = self._scaled(self._as_measured(output), (~self._censored).to(output), output).dense()
            return matrix_sqrt(hessians / betas.to(output) + measured.mT @ measured)
        is_noise = isinstance(self.likelihood, NoiseLikelihood)
        observed = -second_derivative(self._log_tails if is_noise else self._unweighted_log_probs, output) / betas
        curvature = observed.clamp(min=0)
        if is_noise or not (observed > 0)[self.targets.is_measured].all():
            curvature = curvature.where(self._censored, self._as_measured(output).diagonal().view(output.shape))
        return DiagonalSqrt(curvature.sqrt().to(output))

    def statistics(self, output: Tensor) -> LossStatistics:
        """Return statistics that give the right error at the present beta. No sums would give it at any other."""
        likelihood = self.likelihood
        weight = self.targets.entry_weights
        no_rows = Targets.unchecked(self.values[:1], {"weight": torch.zeros_like(weight[:1])})
        empty = WeightedTerms(likelihood, no_rows).statistics(output[:1])
        count = weight.reshape(-1, len(empty.count)).sum(0, dtype=torch.float64)
        statistics = replace(
            empty, total=torch.zeros_like(empty.total), count=count, chi_square=[self._chi_square(output)]
        )
        return with_error(likelihood, statistics, -self._log_probs(output).sum(dtype=torch.float64))

    def _chi_square(self, output: Tensor) -> Tensor:
        """Return the sum of the squared residuals in units of sigma, and their number, over the values with one."""
        sigma = self.targets.sigma
        if sigma is None or output.shape != self.values.shape:
            return output.new_zeros(2, dtype=torch.float64)
        counted = (sigma > 0) if self._censored is None else (sigma > 0) & ~self._censored
        weight = self.targets.entry_weights * counted
        squares = ((target_transform(self.likelihood).inv(self.values) - output) / sigma).square().where(weight > 0, 0)
        return torch.stack([weight * squares, weight]).flatten(1).sum(1, dtype=torch.float64)
