"""The error of the shared weights, with each group's effects at their mode, as the optimisers see it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from laplacebnn.curvature.matrices import Curvature
from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.products import Matvec
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.full import FullCurvature
from laplacebnn.curvature.structures.square_root import SquareRootCurvature, positive_root, triangular
from laplacebnn.dependence.blocks import (
    EffectPrior,
    Eliminated,
    Sums,
    inverse_and_log_det,
    log_det_slope,
    product,
    sandwich,
)
from laplacebnn.dependence.components import Components, ComponentSpace
from laplacebnn.dependence.effects import Effects
from laplacebnn.dependence.outputs import GroupedOutputs, broadcasting_axes
from laplacebnn.dependence.rows import Rows, by_row, group_of_rows
from laplacebnn.dependence.settling import SETTLED, Systems, is_held, settle
from laplacebnn.dependence.terms import Expansion, RowTerms, row_terms
from laplacebnn.dependence.whitening import Whitener
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.likelihoods.general.terms import MeasuredTerms
from laplacebnn.likelihoods.noise import with_error
from laplacebnn.model.model import Model
from laplacebnn.optimize.objective import Objective


class Mode(NamedTuple):
    """The groups' mode at some weights, with the outputs [n, C] and their derivatives [n, C, k + P] there."""

    points: ndarray
    prior: EffectPrior
    output: ndarray
    columns: ndarray
    terms: RowTerms
    expansion: Expansion
    sums: Sums
    eliminated: Eliminated

    @property
    def follow(self) -> ndarray:
        """How the effects fall as the weights rise, [G, k, P]."""
        return product(self.prior.tangent, self.eliminated.follow)

    @property
    def covariances(self) -> ndarray:
        """The covariance [G, k, k] of each group's effects, given the weights."""
        return sandwich(self.prior.tangent, self.eliminated.inverse)


class DependentObjective(Objective):
    """E(w) = min over the effects of -ln p(y, effects | w) - ln p(w). Its curvature is the Schur complement.

    The marginal likelihood also has half the ln det of the groups' blocks. An expansion includes that. The search takes
    it as linear in the weights, with the slope that `retilt` found.
    """

    def __init__(
        self, operator: CurvatureOperator, rows: Rows, space: ComponentSpace, whitener: Whitener | None
    ) -> None:
        super().__init__(operator)
        model = operator.problem.model
        self.rows = rows
        self.space = space
        self.whitener = whitener
        self.effects = Effects(model, space.layout)
        self.axes = broadcasting_axes(operator.jacobians, space.layout, rows.x, len(rows.y), model.weights)
        self.outputs = GroupedOutputs(operator.jacobians, space.layout, rows.x, rows.groups, self.axes)
        self._tilt = self._origin = np.zeros(model.dim)
        # The effects at the best weights so far, from which the next search starts.
        self._warm = self.effects.start(len(rows.starts) - 1)
        self._least = math.inf
        self._last: tuple[ndarray, Tensor, Mode] | None = None

    def terms(self, components: Components) -> RowTerms:
        return row_terms(components.likelihood, self.rows, self.whitener, components.correlation)

    @np.errstate(all="ignore")
    def mode(self, model: Model, weights: Tensor) -> Mode:
        """Return the mode of the effects, at these weights and the model's hyperparameters."""
        point = self.space.point_of(model)
        weights = weights.to(model.dtype)
        is_same_point = self._last is not None and np.array_equal(point, self._last[0])
        if self._last is not None and is_same_point:
            if torch.equal(weights, self._last[1]):
                return self._last[2]
            terms = self._last[2].terms
        else:
            terms = self.terms(self.space.at(point))
            self._least = math.inf
        mode = self._settle(terms, self.space.root(point), weights)
        self._last = (point, weights.clone(), mode)
        if mode.eliminated.error < self._least:
            self._least = mode.eliminated.error
            self._warm = mode.prior.effects
        return mode

    def _settle(self, terms: RowTerms, root: ndarray, weights: Tensor) -> Mode:
        effects = self.effects
        k = len(effects.low)

        def expand(points: ndarray) -> Systems:
            prior = effects.expand(points, root)
            output, columns = self.outputs(weights, prior.effects)
            sums = Sums.of(terms.expand(output, columns[..., :k]), k)
            return Systems(sums.errors + prior.errors, *prior.with_rows(sums))

        points = effects.points(self._warm, root)
        points = settle(expand, points, effects.low, effects.high) if k else points
        prior = effects.expand(points, root)
        output, columns = self.outputs(weights, prior.effects)
        expansion = terms.expand(output, columns)
        sums = Sums.of(expansion, k)
        if effects.layout.separate:
            prior = prior._replace(held=is_held(points, prior.with_rows(sums)[0], effects.low, effects.high))
        return Mode(points, prior, output, columns, terms, expansion, sums, Eliminated.of(sums, prior))

    def retilt(self, model: Model) -> ndarray:
        """Take the slope of half the blocks' ln det at the model's weights, and return how much it changed, [P]."""
        mode = self.mode(model, model.weights)
        earlier = self._tilt
        slope = log_det_slope(mode.terms, mode.output, mode.columns, self.rows.groups, mode.prior, mode.eliminated)
        (self._tilt,) = self.rows.total(slope)
        self._origin = model.weights.cpu().double().numpy()
        return self._tilt - earlier

    @property
    def tilt(self) -> ndarray:
        return self._tilt

    # What the optimisers use

    def value_and_grad(self, model: Model, weights: Tensor) -> tuple[float, Tensor]:
        eliminated = self.mode(model, weights).eliminated
        error, gradient = self.rows.total(eliminated.error, eliminated.gradient)
        error += self._tilt @ (weights.cpu().double().numpy() - self._origin)
        prior_error, prior_gradient = self._prior_term(model, weights)
        error = float(error + prior_error)
        return error if math.isfinite(error) else math.inf, prior_gradient + _like(gradient + self._tilt, weights)

    def value(self, model: Model, weights: Tensor) -> float:
        return self.value_and_grad(model, weights)[0]

    def linearise(self, model: Model, weights: Tensor) -> tuple[float, float, Tensor, Tensor]:
        error, gradient = self.value_and_grad(model, weights)
        if error == math.inf:
            return error, error, gradient, weights.diag()
        mode = self.mode(model, weights)
        # Rounding the outputs moves each whitened residual, which is about 1, by this many times the machine's epsilon.
        moved = np.linalg.norm(mode.terms.expand(mode.output, abs(mode.output)[..., None]).rows, 1)
        unsettled = len(mode.points) * SETTLED / np.finfo(float).eps / 40 * bool(mode.points.size)
        (magnitude,) = self.rows.total(float(abs(mode.sums.errors).sum() + moved + unsettled))
        return error, magnitude + abs(error), gradient, self._root(mode).to(weights.device)

    def _schur_rows(self, mode: Mode) -> Tensor:
        """Return rows whose Gram matrix is this process's part of the Schur complement, with no cancellation."""
        rows = mode.expansion.rows
        k = mode.points.shape[1]
        if not k:
            return torch.from_numpy(rows)
        groups = group_of_rows(mode.expansion.starts)
        left = rows[:, k:].copy(order="F")
        for index, follow in enumerate(mode.follow.swapaxes(0, 1)):
            left -= rows[:, index, None] * by_row(follow, groups)
        of_prior = product(positive_root(torch.from_numpy(mode.prior.precision)).numpy(), mode.eliminated.follow)
        return torch.from_numpy(np.concatenate([left, of_prior.reshape(-1, left.shape[1], order="F")]))

    def _root(self, mode: Mode) -> Tensor:
        (roots,) = self.rows.joined(triangular(self._schur_rows(mode)).numpy())
        return triangular(torch.from_numpy(roots))

    def _expand(self, operator: CurvatureOperator, model: Model) -> LocalQuadratic:
        mode = self.mode(model, model.weights)
        eliminated = mode.eliminated
        log_mass = self.effects.log_mass(mode.points, eliminated.inverse)
        (error,) = self.rows.total(eliminated.error + eliminated.log_det / 2 - log_mass)
        if not math.isfinite(error):
            raise ValueError("The log-likelihood or its gradient is NaN or infinite at the start. Change the start.")
        means, further, log_normaliser = self._separate_means(mode)
        if len(means):
            weights = model.weights
            weights[self.space.layout.separate] = _like(means, weights)
            model = model.replace(weights=weights)
            assert self._last is not None
            self._last = (self._last[0], weights, mode)
        statistics = self._statistics(model, mode, error + log_normaliser)
        return LocalQuadratic(model, statistics, self._curvature(model, mode, further), operator.curvature_type)

    def _separate_means(self, mode: Mode) -> tuple[ndarray, Tensor, float]:
        """Return the separate parameters' means over the groups, which their weights stand for.

        The other results add those to the posterior: the rows of their precision, given the shared weights, and the
        term of E that keeps them out of the evidence.
        """
        layout = self.space.layout
        own = slice(layout.n_pooled, None)
        if not layout.separate:
            return np.zeros(0), torch.from_numpy(mode.sums.by_weights[None][:0]), 0.0
        parts = (mode.prior.effects[:, own], mode.follow[:, own], mode.covariances[:, own, own])
        count, total, follow, covariance = self.rows.total(len(mode.points), *(part.sum(0) for part in parts))
        follow = follow / count
        follow[:, layout.separate] = np.eye(len(total))
        root = positive_root(torch.from_numpy(inverse_and_log_det(covariance[None] / count**2)[0][0]))
        log_normaliser = len(total) * math.log(math.tau) / 2 - float(root.slogdet().logabsdet)
        return total / count, root @ torch.from_numpy(follow), log_normaliser

    def _curvature(self, model: Model, mode: Mode, further: Tensor) -> Curvature:
        """Return H. The first beta stands for all, since only this objective ever changes them."""
        jacobians = self.operator.jacobians
        padding = (0, 0, 0, 0, 0, len(model.betas) - 1)
        if model.defaults.square_root:
            root = triangular(torch.cat([self._root(mode), further])).to(model.device) / model.betas[0].sqrt()
            return SquareRootCurvature(jacobians, torch.nn.functional.pad(root[None], padding))
        rows = self._schur_rows(mode)
        (matrix,) = self.rows.total((rows.T @ rows).numpy())
        matrix = torch.from_numpy(matrix).to(model.device)[jacobians.order][:, jacobians.order] / model.betas[0]
        return FullCurvature(jacobians, torch.nn.functional.pad(matrix[None], padding))

    def _statistics(self, model: Model, mode: Mode, error: float) -> LossStatistics:
        """Return statistics that give this error, and hold at no other beta."""
        y = self.rows.y
        empty = MeasuredTerms(model.likelihood, y[:1]).statistics(torch.from_numpy(mode.output[:1]))
        squares = 2 * mode.sums.errors.sum() * (not model.likelihood.has_beta and y.sigma is not None)
        count, squares = self.rows.total(y.entry_weights.reshape(-1, len(empty.count)).sum(0).numpy(), squares)
        # Where the known errors are all the noise, the whitened residuals have a chi-square.
        is_known = squares > 0 and self.whitener is not None and not mode.points.size
        chi_square = empty.total.new_tensor([squares, count.sum()] if is_known else [0, 0])
        statistics = LossStatistics(0 * empty.total, torch.from_numpy(count).double(), empty.rows, [chi_square])
        statistics = with_error(model.likelihood, statistics, empty.total.new_tensor(error))
        return replace(statistics, total=statistics.total.to(model.device), count=statistics.count.to(model.device))

    @contextmanager
    def ggn_matvec(self, model: Model) -> Iterator[Matvec]:
        yield self.expand(model).matvec


def _like(values: ndarray, weights: Tensor) -> Tensor:
    return torch.from_numpy(values).to(weights.device)
