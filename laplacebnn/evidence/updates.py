"""MacKay's re-estimation of alpha and beta (PRML 5.178 and 5.180), and the test that it has reached a fixed point."""

import math
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.evidence.likelihood_step import Reestimate, names_without_formula, reestimate
from laplacebnn.evidence.loop import Step
from laplacebnn.likelihoods.noise import LARGEST, as_noise, beta_in_range, has_gaussian_noise
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem
from laplacebnn.priors.product import as_product

#: A group with a gamma below this, and an alpha that still rises, is on its way to being switched off.
FADING_GAMMA = 1e-3
#: beta is poorly determined once gamma is this share of the number of targets.
MOST_GAMMA_SHARE = 0.8
#: On standardised data, the prior lets the inputs explain at least this share of the targets' variance.
LEAST_PRIOR_VARIANCE = 0.2
#: alpha and beta have converged once one more update would change their logarithms by less than this.
CONVERGED_CHANGE = 1e-3


@dataclass(frozen=True)
class MacKayUpdate:
    """One re-estimation at fixed weights. Calling it returns the expansion with the new alpha and beta.

    Attributes
    ----------
    fixed : tuple of str
    beta_ceiling : float or Tensor [n_betas]
    problem : Problem, optional
        The training rows. A parameter of the likelihood that has no formula needs them, and leaves the result stale.
    weights_follow : bool
        Whether each round finds w_MAP, so that such a parameter can take its step together with the weights.
    """

    fixed: tuple[str, ...] = ()
    beta_ceiling: Tensor | float = math.inf
    problem: Problem | None = None
    weights_follow: bool = False
    #: The last pass over the rows, since the test for a fixed point asks for the same update as the loop.
    _passes: WeakKeyDictionary[LocalQuadratic, Reestimate] = field(default_factory=WeakKeyDictionary)

    def __call__(self, quadratic: LocalQuadratic) -> LocalQuadratic:
        alpha = self.alpha(quadratic.model.alpha, quadratic.gamma, quadratic.squared_weights)
        return self.with_alpha(quadratic, alpha)

    def with_alpha(self, quadratic: LocalQuadratic, alpha: Tensor) -> LocalQuadratic:
        """Return the expansion with this alpha, and with the likelihood's parameters re-estimated."""
        if "alpha" not in self.fixed:
            alpha = alpha.minimum(alpha_ceiling(quadratic.model))
        names = names_without_formula(quadratic, self.fixed)
        if not names:
            return quadratic.at(alpha, self.beta(quadratic))
        if quadratic not in self._passes:
            assert self.problem is not None
            self._passes[quadratic] = reestimate(quadratic, self.problem, names, self.weights_follow)
        likelihood, scale, weights = self._passes[quadratic]
        if "beta" in names:
            likelihood = as_noise(likelihood).with_beta(self._in_range(likelihood.betas(alpha.device), quadratic))
        elif (beta := self.beta(quadratic)) is not None:
            likelihood = as_noise(likelihood).with_beta(beta)
            scale = scale * (beta / quadratic.model.betas) ** quadratic.curvature_type.beta_power
        stale = quadratic.at(alpha).with_likelihood(likelihood, scale)
        return stale if weights is None else replace(stale, model=stale.model.replace(weights=weights))

    def alpha(self, old: Tensor, gamma: Tensor, squared_weights: Tensor) -> Tensor:
        """Return alpha = gamma / w'w for each group (PRML 5.178)."""
        if "alpha" in self.fixed:
            return old
        # Weights that sit on the prior's mean, or that no output depends on, say nothing about alpha.
        new = (gamma / squared_weights).where((squared_weights > 0) & (gamma > 0), old)
        return new.clamp(1 / LARGEST, LARGEST)

    def beta(self, quadratic: LocalQuadratic) -> Tensor | None:
        """Return beta = (N - gamma) / sum (y - t)^2 (PRML 5.180), or None if there is no beta to change."""
        likelihood = quadratic.model.likelihood
        if "beta" in self.fixed or not likelihood.has_beta:
            return None
        old = quadratic.model.betas
        count = quadratic.statistics.count
        gamma = quadratic.curvature_type.beta_power * quadratic.gamma_by_beta
        squares = as_noise(likelihood).sum_of_squares(quadratic.statistics)
        new = ((count - gamma) / squares).where(gamma < count, em_beta(old, count, gamma, squares))
        # A network that fits exactly says nothing about the noise. A formula that does shows that there is none.
        return self._in_range(new.where(squares > 0, old) if quadratic.model.defaults.unit_scale else new, quadratic)

    def with_classical_beta(self, quadratic: LocalQuadratic) -> LocalQuadratic:
        """Return a curve's mode with gamma = P in that formula, if its priors are flat. That saves a round."""
        model = quadratic.model
        is_flat = model.defaults.square_root and not as_product(model.weight_prior).has_distributions
        if not (is_flat and has_gaussian_noise(model.likelihood) and model.likelihood.has_beta):
            return quadratic
        statistics = quadratic.statistics
        if "beta" in self.fixed or not statistics.hold_at_any_beta or len(statistics.count) > 1:
            return quadratic
        beta = (statistics.count - model.dim) / as_noise(model.likelihood).sum_of_squares(statistics)
        return quadratic.at(beta=self._in_range(beta, quadratic)) if beta > 0 else quadratic

    def _in_range(self, beta: Tensor, quadratic: LocalQuadratic) -> Tensor:
        return beta_in_range(beta.clamp(max=self.beta_ceiling), quadratic.model.dtype)


def alpha_ceiling(model: Model) -> Tensor:
    """Return the largest alpha [G] to allow. Only a standardised model has a limit, and ARD's inputs have none.

    Centred targets with a weak signal would send alpha to infinity, and every error bar to 0, even that of their mean.
    """
    ceiling = torch.full_like(model.alpha, math.inf)
    if ends := model.function.ends:
        grouping = model.weight_prior.grouping
        terms = grouping.sum(torch.ones_like(model.prior_precision)).clamp(max=len(ends[0].scale) + 1)
        ceiling[grouping.n_inputs :] = terms[grouping.n_inputs :] / LEAST_PRIOR_VARIANCE
    return ceiling


def em_beta(old: Tensor, count: Tensor, gamma: Tensor, squares: Tensor) -> Tensor:
    """Return the EM form of the rule for beta, which has the same fixed point and stays positive when gamma >= N.

    Only an approximate structure can give such a gamma.
    """
    return count / (squares + gamma / old)


def chosen(model: Model, fixed: tuple[str, ...]) -> dict[str, Tensor]:
    """Return the values of the model's hyperparameters that are not `fixed`."""
    return {name: own.value for name, own in model.hyperparameters().items() if name not in fixed}


def log_change(old: LocalQuadratic, new: LocalQuadratic) -> dict[str, Tensor]:
    """Return the change in the logarithm of each hyperparameter, or in its coordinate if it need not be positive."""
    after = new.model.hyperparameters()
    return {name: after[name].coordinate - own.coordinate for name, own in old.model.hyperparameters().items()}


def largest_change(old: LocalQuadratic, new: LocalQuadratic) -> float:
    """Return the largest change of a log hyperparameter, apart from the alphas that are rising to infinity."""
    change = log_change(old, new)
    if "alpha" in change:
        change["alpha"][(old.gamma < FADING_GAMMA) & (change["alpha"] > 0)] = 0
    return float(torch.cat([*change.values(), old.gamma.new_zeros(1)]).abs().max())


class FixedPointTest:
    """A `stop` for the evidence loop, which is true once `update` hardly changes alpha and beta.

    It stops at a change below `tolerance`, or one below `CONVERGED_CHANGE` that rounding keeps from falling further.
    """

    def __init__(self, update: Step, tolerance: float = CONVERGED_CHANGE) -> None:
        self._update = update
        self._tolerance = tolerance
        self._change = math.inf

    @property
    def converged(self) -> bool:
        return self._change < max(CONVERGED_CHANGE, self._tolerance)

    def __call__(self, quadratic: LocalQuadratic) -> bool:
        previous = self._change
        self._change = largest_change(quadratic, self._update(quadratic))
        return self._change < self._tolerance or (self.converged and self._change >= previous)
