"""The error E as a search for w_MAP sees it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.products import Product, curvature_product
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.types import Source
from laplacebnn.data.batch import Batch
from laplacebnn.model.model import Model


class Objective:
    """E and its derivatives. Vectors are float64, and `model` gives the hyperparameters."""

    def __init__(self, meter: CurvatureOperator) -> None:
        self.problem, self.linear, self._meter = meter.problem, meter.problem.linear, meter
        self._guide = (
            meter if meter.source.guides else CurvatureOperator(meter.problem, Source(), meter.structure, meter.past)
        )

    def _measured(self, meter: CurvatureOperator, model: Model) -> LocalQuadratic:
        return meter(model)

    def expand(self, model: Model, weights: Tensor | None = None) -> LocalQuadratic:
        """With the curvature that was asked for."""
        return self._measured(self._meter, model if weights is None else model.replace(weights=weights))

    def guide(self, model: Model, weights: Tensor | None = None) -> LocalQuadratic:
        """With a Gauss-Newton curvature, which is positive and so gives steps that go downhill."""
        return self._measured(self._guide, model if weights is None else model.replace(weights=weights))

    def as_guide(self, expansion: LocalQuadratic) -> LocalQuadratic:
        return expansion if expansion.source is self._guide.source else self.guide(expansion.model)

    def as_asked(self, expansion: LocalQuadratic) -> LocalQuadratic:
        return expansion if expansion.source is self._meter.source else self.expand(expansion.model)

    def _penalty(self, model: Model, weights: Tensor) -> tuple[Tensor, Tensor]:
        offset = model.offset(weights)
        slope = model.prior_precision * offset
        return slope @ offset / 2, slope

    def error(self, model: Model, weights: Tensor) -> float:
        misfit = self.problem.misfit(model.likelihood, weights)
        return float(model.likelihood.error(misfit) + self._penalty(model, weights)[0])

    def slope(self, model: Model, weights: Tensor) -> tuple[float, Tensor]:
        """E and its gradient."""
        error, gradient = self.problem.error(model.likelihood, weights)
        penalty, penalty_slope = self._penalty(model, weights)
        return float(error + penalty), gradient + penalty_slope

    def estimated_slope(self, model: Model, weights: Tensor, minibatches: Iterator[Batch]) -> Tensor:
        def term(batch: Batch) -> list[Tensor]:
            return self.problem.batch_error(model.likelihood, weights, batch)[1:]

        return self._penalty(model, weights)[1].add_(*self.problem.data.estimate(term, minibatches))

    def _stored(self, guide: LocalQuadratic, matrix_free: bool) -> bool:
        return guide.curvature.complete and type(guide.source) is Source and not matrix_free

    @contextmanager
    def product(self, guide: LocalQuadratic, matrix_free: bool) -> Iterator[Product]:
        """v -> beta H v for the whole Gauss-Newton H, also where the structure keeps only part of it."""
        if self._stored(guide, matrix_free):
            yield lambda vector: guide.curvature.matvec(vector[None], guide.scale)[0]
        else:
            with curvature_product(self.problem, guide.model, Source(), self._guide.jacobians) as product:
                yield product
