"""The error of new rows, with an earlier posterior in the place of the prior."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.products import Product, curvature_product
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.types import Source
from laplacebnn.model.model import Model
from laplacebnn.optimize.objective import Objective


class Continued(Objective):
    """E of all rows, in which the earlier ones are their quadratic expansion. alpha and beta cannot change."""

    def __init__(self, meter: CurvatureOperator, past: LocalQuadratic) -> None:
        super().__init__(meter)
        self._past = replace(past, curvature=past.curvature.positive(past.scale))
        self._centre = past.model.weights.double()

    def _past_times(self, vector: Tensor) -> Tensor:
        return self._past.curvature.matvec(vector[None], self._past.scale)[0]

    def _penalty(self, model: Model, weights: Tensor) -> tuple[Tensor, Tensor]:
        step = weights - self._centre
        slope = self._past_times(step) + model.prior_precision * step
        return self._past.error + slope @ step / 2, slope

    def _measured(self, meter: CurvatureOperator, model: Model) -> LocalQuadratic:
        past, new, weights = self._past, meter(model), model.weights.double()
        # What the earlier rows' error has become at these weights.
        rise = self._penalty(model, weights)[0] - super()._penalty(model, weights)[0]
        earlier = past.misfit
        if len(past.scale) > 1:
            # Each output's own share. Its slope at the old weights was not kept, and is left to `with_error`.
            step, units = (weights - self._centre)[None], torch.ones_like(past.scale).diag()
            shares = torch.stack([(past.curvature.matvec(step, unit) * step).sum() for unit in units])
            earlier = replace(earlier, total=earlier.total + shares / 2)
        misfit = model.likelihood.with_error(earlier, rise) + new.misfit
        return replace(new, misfit=misfit, curvature=past.curvature.plus(new.curvature))

    @contextmanager
    def product(self, guide: LocalQuadratic, matrix_free: bool) -> Iterator[Product]:
        if self._stored(guide, matrix_free) and self._past.source.power == 1:
            with super().product(guide, matrix_free) as product:
                yield product
        else:
            with curvature_product(self.problem, guide.model, Source(), self._guide.jacobians) as product:
                yield lambda vector: product(vector) + self._past_times(vector)
