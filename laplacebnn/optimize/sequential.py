"""The error of new rows, with an earlier posterior in the place of the prior."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.products import Matvec
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.square_root import SquareRootCurvature
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.likelihoods.noise import needs_sigma, with_error
from laplacebnn.model.model import Model
from laplacebnn.optimize.objective import Objective


class SequentialObjective(Objective):
    """E of all rows, in which the earlier rows and the prior are replaced by their quadratic expansion, `previous`.

    alpha and beta cannot change.
    """

    def __init__(self, operator: CurvatureOperator, previous: LocalQuadratic) -> None:
        super().__init__(operator)
        self._previous = replace(previous, curvature=previous.curvature.clipped(previous.curvature_scale))
        self._previous_weights = previous.model.weights.double()
        self._previous_prior = previous.model.weight_prior.value_and_grad(self._previous_weights)

    def _prior_term(self, model: Model, weights: Tensor) -> tuple[Tensor, Tensor]:
        # The prior stays exact. At the earlier mode its slope balanced that of the earlier rows.
        step = weights - self._previous_weights
        error, gradient = super()._prior_term(model, weights)
        before, slope = self._previous_prior
        of_rows = self._previous.matvec(step)
        return self._previous.error + (of_rows / 2 - slope) @ step + (error - before), of_rows + (gradient - slope)

    def linearise(self, model: Model, weights: Tensor) -> tuple[float, float, Tensor, Tensor]:
        error, magnitude, gradient, root = super().linearise(model, weights)
        earlier = self._previous.curvature
        assert isinstance(earlier, SquareRootCurvature)
        return error, magnitude, gradient, torch.cat([root, earlier.rows(self._previous.curvature_scale)])

    def _expand(self, operator: CurvatureOperator, model: Model) -> LocalQuadratic:
        new = operator.expand(model)
        statistics = self._earlier_statistics(model) + new.statistics
        return replace(new, statistics=statistics, curvature=self._previous.curvature + new.curvature)

    def _earlier_statistics(self, model: Model) -> LossStatistics:
        """Return the earlier rows' loss statistics at the model's weights, as their expansion predicts them."""
        previous = self._previous
        weights = model.weights.double()
        error = self._prior_term(model, weights)[0] - super()._prior_term(model, weights)[0]
        statistics = previous.statistics
        if len(previous.curvature_scale) > 1:
            # Each output gets its own quadratic term. Its gradient was not kept, so `with_error` shares out the rest.
            step = (weights - self._previous_weights)[None]
            one_beta_each = torch.ones_like(previous.curvature_scale).diag()
            terms = torch.stack([(previous.curvature.matvec(step, betas) * step).sum() for betas in one_beta_each])
            statistics = replace(statistics, total=statistics.total + terms / 2)
        if statistics.chi_square and needs_sigma(model.likelihood):
            rise = 2 * (error - model.likelihood.error(statistics))
            statistics = replace(statistics, chi_square=[*statistics.chi_square, torch.stack([rise, 0 * rise])])
        return with_error(model.likelihood, statistics, error)

    def holds_whole_ggn(self, quadratic: LocalQuadratic) -> bool:
        # A sum of two curvatures has one scale, so the earlier one must be linear in beta too.
        return super().holds_whole_ggn(quadratic) and self._previous.curvature_type.beta_power == 1

    @contextmanager
    def ggn_matvec(self, model: Model) -> Iterator[Matvec]:
        with super().ggn_matvec(model) as new_rows:
            yield lambda vector: new_rows(vector) + self._previous.matvec(vector)
