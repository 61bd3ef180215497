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

    alpha may change, and so may the beta of Gaussian noise.
    """

    def __init__(self, operator: CurvatureOperator, previous: LocalQuadratic) -> None:
        super().__init__(operator)
        self._previous = replace(previous, curvature=previous.curvature.clipped(previous.curvature_scale))
        self._previous_weights = previous.model.weights.double()
        # At the earlier mode, the prior's slope balanced that of the earlier rows.
        self._previous_slope = -previous.model.weight_prior.value_and_grad(self._previous_weights)[1]

    def _earlier_scale(self, model: Model) -> Tensor:
        return self._previous.curvature_scale * model.betas / self._previous.model.betas

    def _earlier_matvec(self, model: Model, vector: Tensor) -> Tensor:
        return self._previous.curvature.matvec(vector[None], self._earlier_scale(model))[0]

    def _earlier_error(self, model: Model, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the earlier rows' term of E at the model's beta, and its gradient [P]."""
        step = weights - self._previous_weights
        slope = self._previous_slope * (model.betas / self._previous.model.betas).mean()
        product = self._earlier_matvec(model, step)
        return model.likelihood.error(self._previous.statistics) + (slope + product / 2) @ step, slope + product

    def _prior_term(self, model: Model, weights: Tensor) -> tuple[Tensor, Tensor]:
        error, gradient = super()._prior_term(model, weights)
        earlier_error, earlier_gradient = self._earlier_error(model, weights)
        return error + earlier_error, gradient + earlier_gradient

    def linearise(self, model: Model, weights: Tensor) -> tuple[float, float, Tensor, Tensor]:
        error, magnitude, gradient, root = super().linearise(model, weights)
        earlier = self._previous.curvature
        assert isinstance(earlier, SquareRootCurvature)
        return error, magnitude, gradient, torch.cat([root, earlier.rows(self._earlier_scale(model))])

    def _expand(self, operator: CurvatureOperator, model: Model) -> LocalQuadratic:
        new = operator.expand(model)
        statistics = self._earlier_statistics(model) + new.statistics
        return replace(new, statistics=statistics, curvature=self._previous.curvature + new.curvature)

    def _earlier_statistics(self, model: Model) -> LossStatistics:
        """Return the earlier rows' loss statistics at the model's weights, as their expansion predicts them."""
        previous = self._previous
        weights = model.weights.double()
        error = self._earlier_error(model, weights)[0]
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
            yield lambda vector: new_rows(vector) + self._earlier_matvec(model, vector)
