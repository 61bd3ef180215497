"""MacKay's re-estimation of alpha and beta (PRML 5.178 and 5.180), and the test that it has reached a fixed point."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.laplace.evidence import Step

#: alpha and beta stay between the inverse of this and this.
LARGEST = 1e30
#: A group with a gamma below this, and an alpha that still rises, is on its way to being switched off.
FADING_GAMMA = 1e-3
#: alpha and beta have converged once one more update would change their logarithms by less than this.
CONVERGED_CHANGE = 1e-3


@dataclass(frozen=True)
class MacKayUpdate:
    """One re-estimation at fixed weights. Calling it returns the expansion with the new alpha and beta.

    Attributes
    ----------
    fixed : tuple of {"alpha", "beta"}
    beta_ceiling : float
    """

    fixed: tuple[str, ...] = ()
    beta_ceiling: float = LARGEST

    def __call__(self, quadratic: LocalQuadratic) -> LocalQuadratic:
        alpha = self.alpha(quadratic.model.alpha, quadratic.gamma, quadratic.squared_weights)
        return quadratic.at(alpha, self.beta(quadratic))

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
        squares = likelihood.sum_of_squares(quadratic.statistics)
        new = ((count - gamma) / squares).where(gamma < count, em_beta(old, count, gamma, squares))
        return new.where(squares > 0, old).clamp(1 / LARGEST, self.beta_ceiling)


def em_beta(old: Tensor, count: Tensor, gamma: Tensor, squares: Tensor) -> Tensor:
    """Return the EM form of the rule for beta, which has the same fixed point and stays positive when gamma >= N.

    Only an approximate structure can give such a gamma.
    """
    return count / (squares + gamma / old)


def hyperparameters(quadratic: LocalQuadratic) -> Tensor:
    """Return the alphas and then the betas, as one vector."""
    return torch.cat([quadratic.model.alpha, quadratic.model.betas])


def log_change(old: LocalQuadratic, new: LocalQuadratic) -> Tensor:
    return (hyperparameters(new) / hyperparameters(old)).log()


def largest_change(old: LocalQuadratic, new: LocalQuadratic) -> float:
    """Return the largest change of a log hyperparameter, apart from the alphas that are rising to infinity."""
    change = log_change(old, new)
    alpha_change = change[: len(old.gamma)]
    alpha_change[(old.gamma < FADING_GAMMA) & (alpha_change > 0)] = 0
    return float(change.abs().max())


class FixedPointTest:
    """A `stop` for the evidence loop, which is true once `update` hardly changes alpha and beta.

    That is a change below `tolerance`, or one below `CONVERGED_CHANGE` that rounding keeps from falling further.
    """

    def __init__(self, update: Step, tolerance: float = CONVERGED_CHANGE) -> None:
        self._update = update
        self._tolerance = tolerance
        self._change = math.inf

    @property
    def converged(self) -> bool:
        return self._change < CONVERGED_CHANGE

    def __call__(self, quadratic: LocalQuadratic) -> bool:
        previous = self._change
        self._change = largest_change(quadratic, self._update(quadratic))
        return self._change < self._tolerance or (self.converged and self._change >= previous)
