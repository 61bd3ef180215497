"""The error E (PRML 5.176) and its derivatives, as an optimiser sees them."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.products import Matvec, curvature_product
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.square_root import triangular
from laplacebnn.curvature.types import GGN
from laplacebnn.data.batch import Batch
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.model.model import Model


class Objective:
    """E = -ln p(y | w) + w'diag(alpha) w / 2. Vectors are float64 [P], and each call's `model` gives alpha and beta.

    Optimisers always step by the Gauss-Newton matrix, which is positive and so leads downhill, even where the
    posterior is to use another curvature. Hence there are two kinds of expansion.

    Attributes
    ----------
    problem : Problem
    operator : CurvatureOperator
        Computes the curvature that the user asked for.
    linear : bool
        Whether the network is linear in its free weights.
    """

    def __init__(self, operator: CurvatureOperator) -> None:
        self.problem = operator.problem
        self.linear = operator.problem.linear
        self.operator = operator
        self._ggn_operator = operator if operator.curvature_type.estimates_ggn else operator.with_type(GGN())

    def expand(self, model: Model, weights: Tensor | None = None) -> LocalQuadratic:
        """Expand E about `weights`, by default the model's, with the curvature that the user asked for."""
        return self._expand(self.operator, model if weights is None else model.replace(weights=weights))

    def expand_ggn(self, model: Model, weights: Tensor | None = None) -> LocalQuadratic:
        """Expand E about `weights`, by default the model's, with the Gauss-Newton curvature."""
        return self._expand(self._ggn_operator, model if weights is None else model.replace(weights=weights))

    def as_ggn(self, quadratic: LocalQuadratic) -> LocalQuadratic:
        """Return `quadratic` if it has the Gauss-Newton curvature, or else expand again."""
        if quadratic.curvature_type is self._ggn_operator.curvature_type:
            return quadratic
        return self.expand_ggn(quadratic.model)

    def as_requested(self, quadratic: LocalQuadratic) -> LocalQuadratic:
        """Return `quadratic` if it has the curvature that the user asked for, or else expand again."""
        if quadratic.curvature_type is self.operator.curvature_type:
            return quadratic
        return self.expand(quadratic.model)

    def _expand(self, operator: CurvatureOperator, model: Model) -> LocalQuadratic:
        return operator.expand(model)

    def _prior_term(self, model: Model, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rest of E, beside the error of the problem's rows, and its gradient [P]."""
        return model.weight_prior.value_and_grad(weights)

    def value(self, model: Model, weights: Tensor) -> float:
        """Return E over all rows at weights [P]."""
        statistics = self.problem.statistics(model.likelihood, weights)
        return float(model.likelihood.error(statistics) + self._prior_term(model, weights)[0])

    def value_and_grad(self, model: Model, weights: Tensor) -> tuple[float, Tensor]:
        """Return E over all rows at weights [P], and its gradient [P]."""
        log_likelihood, gradient = self.problem.sum(partial(self.problem.value_and_grad, model.likelihood, weights))
        prior_error, prior_gradient = self._prior_term(model, weights)
        return float(prior_error - log_likelihood), prior_gradient.sub_(gradient)

    def linearise(self, model: Model, weights: Tensor) -> tuple[float, float, Tensor, Tensor]:
        """Return E, the size of its terms, which sets its rounding, its gradient [P], and R with R'R = beta H.

        It takes one pass, with the whole Jacobian of each batch, so it suits few weights.
        """

        def term(batch: Batch) -> list[Any]:
            terms = terms_of(model.likelihood, batch.y)
            output, jacobian = self._ggn_operator.jacobians.dense(weights, batch.x)
            log_probs = terms.log_prob(output).double()
            error = -log_probs.sum()
            if not math.isfinite(error):
                return [weights.new_full((2,), math.inf), torch.zeros_like(weights), [weights.diag()]]
            score = terms.score(output).flatten().double()
            magnitude = score.abs() @ output.flatten().abs().double() + log_probs.abs().sum()
            rows = (terms.directions(output).double() @ jacobian).flatten(0, 1)
            return [torch.stack([error, magnitude]), score @ jacobian.flatten(0, 1), [triangular(rows)]]

        sums, gradient, roots = self.problem.sum(term, copies=1 + len(weights) // len(model.function.slices))
        error, magnitude = sums.tolist()
        prior_error, prior_gradient = self._prior_term(model, weights)
        root = roots[0] if len(roots) == 1 else triangular(torch.cat(roots))
        return error + float(prior_error), magnitude + abs(float(prior_error)), prior_gradient - gradient, root

    def minibatch_grad(self, model: Model, weights: Tensor, minibatches: Iterator[Batch]) -> Tensor:
        """Return an unbiased estimate [P] of the gradient of E at weights [P], from the next minibatch."""

        def term(batch: Batch) -> list[Tensor]:
            return [self.problem.grad(model.likelihood, weights, batch)]

        (gradient,) = self.problem.data.estimate(term, minibatches)
        return self._prior_term(model, weights)[1].sub_(gradient)

    def holds_whole_ggn(self, quadratic: LocalQuadratic) -> bool:
        """Return whether the curvature of `quadratic` is the whole Gauss-Newton H."""
        return quadratic.curvature.is_full and quadratic.curvature_type.is_ggn

    def ggn_matvec(self, model: Model) -> AbstractContextManager[Matvec]:
        """Return a context that yields v -> beta H v for the whole Gauss-Newton H, by passes through the network."""
        return curvature_product(self.problem, model, GGN(), self._ggn_operator.jacobians)
