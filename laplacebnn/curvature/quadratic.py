"""The quadratic expansion of the error about some weights, and the evidence that follows from it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from laplacebnn.curvature.structures.base import Curvature, PosteriorPrecision
from laplacebnn.curvature.types import Source
from laplacebnn.likelihoods.base import LossStatistics
from laplacebnn.model.model import Model


@dataclass(frozen=True, eq=False)
class LocalQuadratic:
    """The misfit and the curvature at the model's weights. Neither depends on alpha or beta.

    With `spectral`, one spectrum is to serve many values of a single alpha and beta, at O(P) each.
    """

    model: Model
    misfit: LossStatistics
    curvature: Curvature
    source: Source
    spectral: bool = False

    def at(self, alpha: Any = None, beta: Any = None) -> "LocalQuadratic":
        return replace(self, model=self.model.replace(alpha=alpha, beta=beta))

    def for_many_values(self) -> "LocalQuadratic":
        return replace(self, spectral=len(self.model.groups) == len(self.scale) == 1)

    @cached_property
    def scale(self) -> Tensor:
        return self.model.betas**self.source.power

    @cached_property
    def factor(self) -> PosteriorPrecision:
        return self.curvature.factor(self.model.prior_precision, self.scale)

    @cached_property
    def squared_weights(self) -> Tensor:
        """w'w of each group, about the prior's mean."""
        return self.model.grouping.sum(self.model.offset(self.model.weights).double().square())

    @cached_property
    def error(self) -> float:
        """E of PRML 5.176, with the likelihood's constants."""
        return float(self.model.likelihood.error(self.misfit) + self.model.alpha @ self.squared_weights / 2)

    @property
    def signature(self) -> str:
        """What tells it from another, to the rounding of a sum and with no factorisation."""
        direction = self.model.prior_precision.new_ones(1, len(self.model.prior_precision))
        return f"error {self.error:.9g}, curvature {float(self.curvature.matvec(direction, self.scale).sum()):.9g}"

    @cached_property
    def _ratios(self) -> Tensor:
        return self.curvature.spectrum(self.scale / self.model.alpha)

    @cached_property
    def _gammas(self) -> tuple[Tensor, Tensor]:
        if self.spectral:
            total = (self._ratios / (1 + self._ratios)).sum().reshape(1)
            return total, total
        by_weight, by_beta = self.factor.gamma()
        return self.model.grouping.sum(by_weight).clamp(min=0), by_beta

    @property
    def gamma(self) -> Tensor:
        """The number of well-determined weights in each group (PRML 5.179)."""
        return self._gammas[0]

    @property
    def gamma_by_beta(self) -> Tensor:
        return self._gammas[1]

    @cached_property
    def log_evidence(self) -> float:
        """PRML 5.175 and 5.183."""
        log_det_ratio = self._ratios.log1p().sum() if self.spectral else self.factor.log_det_ratio()
        return -self.error - float(log_det_ratio) / 2
