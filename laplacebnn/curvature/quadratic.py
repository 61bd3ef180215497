"""The quadratic expansion of the error about some weights, and the evidence that follows from it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from laplacebnn.curvature.matrices import Curvature, PosteriorPrecision
from laplacebnn.curvature.types import CurvatureType
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.model.model import Model
from laplacebnn.priors.gaussian import PriorExpansion

#: The cached properties of a `LocalQuadratic` that do not depend on alpha or beta.
_SAME_AT_ALL_VALUES = ("squared_weights", "_eigenvalues", "prior_expansion")


@dataclass(frozen=True, eq=False)
class LocalQuadratic:
    """The error E and the curvature H at the model's weights, from which A, gamma and the evidence follow.

    `statistics` and `curvature` do not depend on alpha or beta, so `at` changes those with no pass over the data.

    Attributes
    ----------
    use_eigenvalues : bool
        Compute gamma and the evidence from the eigenvalues of H, and not by factorising A. Each further value of
        one alpha and one beta then costs O(P).
    stale_scale : Tensor or None
        Set once the likelihood has changed in a way that the sums over rows do not follow. It is then a guess of
        `curvature_scale`, good for a step of the optimiser, and the error is not known until the next pass.
    """

    model: Model
    statistics: LossStatistics
    curvature: Curvature
    curvature_type: CurvatureType
    use_eigenvalues: bool = False
    stale_scale: Tensor | None = None

    def at(self, alpha: Any = None, beta: Any = None) -> "LocalQuadratic":
        """Return the expansion at the same weights, with another alpha [G] or beta [n_betas], or one for all."""
        other = replace(self, model=self.model.replace(alpha=alpha, beta=beta))
        if beta is not None and not self.statistics.hold_at_any_beta:
            return other.with_likelihood(other.model.likelihood, self.curvature_scale)
        vars(other).update({name: value for name, value in vars(self).items() if name in _SAME_AT_ALL_VALUES})
        return other

    def with_hyperparameters(self, values: Mapping[str, Tensor]) -> "LocalQuadratic":
        """Return the expansion at the same weights, with these values of some of `model.hyperparameters()`."""
        other = self.at(values.get("alpha"), values.get("beta"))
        if values.keys() <= {"alpha", "beta"}:
            return other
        return other.with_likelihood(other.model.with_hyperparameters(values).likelihood, other.curvature_scale)

    def with_weights(self, weights: Tensor, statistics: LossStatistics) -> "LocalQuadratic":
        """Return the expansion about other weights, for a model whose curvature does not depend on them."""
        other = replace(self, model=self.model.replace(weights=weights), statistics=statistics)
        vars(other)["precision"] = self.precision
        return other

    def with_likelihood(self, likelihood: Likelihood, stale_scale: Tensor) -> "LocalQuadratic":
        """Return the expansion with other parameters of the likelihood, for which it has to be computed again."""
        return replace(self, model=self.model.changed(likelihood=likelihood), stale_scale=stale_scale)

    def widened(self, directions: Tensor) -> "LocalQuadratic":
        """Return the expansion whose `precision` has the covariance A^-1 + U'U, for error bars alone."""
        other = replace(self)
        vars(other)["precision"] = self.precision.widened(directions)
        return other

    def kept(self) -> "LocalQuadratic":
        """Return the expansion as a posterior keeps it."""
        kept = self.curvature.kept_at(self.model.prior_precision, self.curvature_scale)
        return self if kept is self.curvature else replace(self, curvature=kept)

    @property
    def is_stale(self) -> bool:
        """Whether the sums over the rows are for other parameters of the likelihood than the model has."""
        return self.stale_scale is not None

    def for_many_values(self) -> "LocalQuadratic":
        """Return the same expansion, set up to be evaluated at many hyperparameters."""
        is_isotropic = len(self.model.groups) == len(self.curvature_scale) == 1 and self.model.weight_prior.is_diagonal
        use_eigenvalues = is_isotropic and "eigenvalues" not in self.curvature.lacks
        return self if use_eigenvalues == self.use_eigenvalues else replace(self, use_eigenvalues=use_eigenvalues)

    @cached_property
    def curvature_scale(self) -> Tensor:
        """The factor [n_betas] on H in A: beta, for all but the empirical Fisher."""
        return self.curvature_type.scale(self.model) if self.stale_scale is None else self.stale_scale

    @cached_property
    @torch.inference_mode(False)  # a later prediction may need these tensors in a graph
    def precision(self) -> PosteriorPrecision:
        """A = diag(alpha) + beta H (PRML 5.166), factorised."""
        return self.factor(self.model.prior_precision)

    def factor(self, diagonal: Tensor) -> PosteriorPrecision:
        """Factorise A with this diagonal [P] in the place of alpha."""
        if self.prior_expansion is None:
            return self.curvature.factor(diagonal, self.curvature_scale)
        return self.curvature.factor_with_block(self.model, self.prior_expansion, diagonal, self.curvature_scale)

    @cached_property
    def prior_expansion(self) -> PriorExpansion | None:
        """What the prior adds to diag(alpha), if anything."""
        return self.model.weight_prior.expand(self.model.weights)

    def matvec(self, vector: Tensor) -> Tensor:
        """Return beta H v, for one vector [P]."""
        return self.curvature.matvec(vector[None], self.curvature_scale)[0]

    @cached_property
    def squared_weights(self) -> Tensor:
        """w'w of each group, with w measured from the prior's mean."""
        prior = self.model.weight_prior
        return prior.grouping.sum(prior.offset(self.model.weights).double().square())

    @cached_property
    def error(self) -> float:
        """E of PRML 5.176, with the likelihood's constants."""
        assert not self.is_stale
        error = self.model.likelihood.error(self.statistics) + self.model.alpha @ self.squared_weights / 2
        return float(error) + (self.prior_expansion.error if self.prior_expansion else 0.0)

    @property
    def checksum(self) -> str:
        """A checksum of the error and the curvature, to compare across ranks."""
        if "eigenvalues" in self.curvature.lacks:  # then it keeps nothing of H to multiply by
            return f"error {self.error:.9g}, gamma {float(self.gamma.sum()):.9g}"
        ones = self.model.prior_precision.new_ones(self.model.dim)
        return f"error {self.error:.9g}, curvature {float(self.matvec(ones).sum()):.9g}"

    @cached_property
    @torch.inference_mode(False)
    def _eigenvalues(self) -> Tensor:
        return self.curvature.eigenvalues(torch.ones_like(self.curvature_scale))

    @cached_property
    def _gamma_and_log_det_ratio(self) -> tuple[Tensor, Tensor]:
        """Both from the eigenvalues, for one alpha and one beta (PRML 5.179)."""
        ratios = self._eigenvalues * (self.curvature_scale / self.model.alpha)
        shifted = 1 + ratios
        return ratios.div_(shifted).sum().reshape(1), shifted.log_().sum()

    @cached_property
    def _gammas(self) -> tuple[Tensor, Tensor]:
        if self.use_eigenvalues:
            total = self._gamma_and_log_det_ratio[0]
            return total, total
        if len(self.model.groups) == 1 and self.prior_expansion is None:
            by_beta = self.precision.gamma_by_beta()
            return by_beta.sum().clamp(min=0).reshape(1), by_beta
        by_weight, by_beta = self.precision.gamma()
        return self.model.weight_prior.gammas(by_weight), by_beta

    @property
    def gamma(self) -> Tensor:
        """The number of well-determined weights in each group (PRML 5.179)."""
        return self._gammas[0][: len(self.model.groups)]

    @property
    def all_gammas(self) -> Tensor:
        """`gamma` of each group, followed by the gamma of each weight that is in no group."""
        return self._gammas[0]

    @property
    def gamma_by_beta(self) -> Tensor:
        """The number of weights that the outputs of each beta determine, [n_betas]."""
        return self._gammas[1]

    @cached_property
    def log_evidence(self) -> float:
        """ln p(y | alpha, beta) = -E - (ln det A - ln det diag(alpha)) / 2 (PRML 5.175 and 5.183)."""
        log_det_ratio = self._gamma_and_log_det_ratio[1] if self.use_eigenvalues else self.precision.log_det_ratio()
        return -self.error - float(log_det_ratio) / 2
