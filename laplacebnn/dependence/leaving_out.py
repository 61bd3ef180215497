"""Leaving out each group of dependent rows, or each row of one correlated series, with h held."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.functional import one_hot

from laplacebnn.core.devices import CPU
from laplacebnn.core.errors import TooLargeError, collect_warnings
from laplacebnn.core.memory import batch_rows
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.batch import concatenate
from laplacebnn.data.targets import Targets
from laplacebnn.dependence.conditioned import Conditioned
from laplacebnn.dependence.predicting import Predictor
from laplacebnn.dependence.residuals import same
from laplacebnn.dependence.rows import gather_rows, side_by_side
from laplacebnn.dependence.terms import row_terms
from laplacebnn.dependence.whitening import choose_whitener
from laplacebnn.likelihoods.general.mixture import OutputMixture, mixture_of
from laplacebnn.likelihoods.noise import target_transform
from laplacebnn.model.distributed import read_in_user_units
from laplacebnn.prediction.left_out import LeftOut, check_own_rows
from laplacebnn.prediction.predictive import Chunk, Predictive

#: Leaving out each row of one series takes time in the square of its rows.
MOST_SERIES_ROWS = 10_000


class Deletions:
    """The expansion of a fit's own `data` at its mode, from which any part can be taken out again."""

    def __init__(self, quadratic: LocalQuadratic, conditioned: Conditioned, predictor: Predictor, data: Any) -> None:
        model = quadratic.model
        if conditioned.layout.separate:
            raise ValueError(
                f"{conditioned.layout.names[-1]!r} is separate, so a group that is left out has no value of it. "
                'Make it by_group="pooled".'
            )
        problem = read_in_user_units(model, data)
        if not problem.links or tuple(own for own in problem.links if own != "covariance") != conditioned.links:
            had = " and a ".join(conditioned.links) or "covariance"
            raise ValueError(f"data is not the fit's own, whose lb.Targets had a {had}. Pass those.")
        problem = problem.with_data(problem.data.cached(ordered=False))
        with collect_warnings():  # the fit has given them
            rows = gather_rows(problem)
        self._groups = conditioned.find(rows.labels) if rows.labels else np.zeros(1, dtype=np.int64)
        self._best = best = conditioned.nodes[0]
        whitener = choose_whitener(conditioned.correlation, rows, model.likelihood)
        self._terms = row_terms(model.likelihood, rows, whitener, best.correlation)
        self._output, self._columns = predictor.linearised(rows.x, rows.groups, self._groups)
        self._expansion = self._terms.expand(self._output, self._columns)
        count, error = rows.total(float(rows.y.entry_weights.sum()), float(self._expansion.errors.sum()))
        counts = count, float(quadratic.statistics.count.sum())
        check_own_rows(counts, (error, error if conditioned.error is None else conditioned.error), 1e-4)
        self._rows = rows
        self._given = concatenate(list(problem.data.batches(problem.data.rows)))
        self._model = model
        self._conditioned = conditioned
        self._predictor = predictor
        self._gamma = float(quadratic.all_gammas.sum())

    def of_groups(self, predict: Callable[[Any], Predictive]) -> LeftOut:
        """Return each row as one of a new group, with its own taken out of the weights. `predict` does the first."""
        x, y = self._given
        codes, known, _ = self._predictor.read_links(len(y), y.group, None)
        k = len(self._conditioned.layout.names)
        columns = self._predictor.linearised(x, 0 * codes, np.array([-1]))[1][..., k:]
        shifts, variances = np.zeros((2, *columns.shape[:2]))
        influence = np.zeros((len(y), 3))
        local = {group: index for index, group in enumerate(self._groups.tolist())}
        for rows in same(codes):
            if (index := local.get(known[codes[rows[0]]])) is not None:  # or all its targets are missing
                step, growth, influence[rows, 0], influence[rows, 2] = self._without(index, k)
                shifts[rows] = columns[rows] @ step
                variances[rows] = (columns[rows] @ growth * columns[rows]).sum(2)

        def moved(mixture: OutputMixture, rows: slice) -> OutputMixture:
            result = copy.copy(mixture)
            result.means = mixture.means + mixture.means.new_tensor(shifts[rows])
            return result.widened(mixture.means.new_tensor(variances[rows]))

        predictive = predict(x).mapped(moved).given(y.conditions)
        influence[:, 1] = _residuals(predictive, y).cpu().numpy()
        return LeftOut(predictive, y, torch.from_numpy(influence), torch.from_numpy(codes))

    def _without(self, index: int, k: int) -> tuple[ndarray, ndarray, float, float]:
        """Return the weights' step and the growth of their covariance without a group, its leverage and Cook's D."""
        _, _, gradients, rows, starts = self._expansion
        z, x = np.split(rows[starts[index] : starts[index + 1]], [k], 1)
        covariance = self._best.covariance
        own = covariance @ x.T @ (x - z @ self._best.follow[self._groups[index]])
        widened = np.linalg.solve((1 + 1e-9) * np.eye(len(own)) - own, covariance)
        step = widened @ gradients[index, k:]
        return step, widened - covariance, own.trace(), step @ np.linalg.solve(covariance, step) / self._gamma

    def of_series(self) -> LeftOut:
        """Return each row given all the others, by the diagonal of the inverse covariance of the targets.

        This is equation 5.12 of Rasmussen and Williams (2006).
        """
        y = self._given.y
        if len(y) > MOST_SERIES_ROWS:
            raise TooLargeError(f"Rows are left out of a series of up to {MOST_SERIES_ROWS:,}. This has {len(y):,}.")
        if len(self._rows.y) < len(y):
            raise ValueError("data has rows with no target. Drop them, as their positions show the gaps.")
        shape = self._output.shape
        step = batch_rows(4 * self._output.size, CPU)
        parts = [
            self._of_entries(np.arange(self._output.size)[start:][:step]) for start in range(0, self._output.size, step)
        ]
        back = self._rows.places.argsort()
        precision, score, explained = (
            torch.from_numpy(np.concatenate(own).reshape(shape)[back]).to(y.device) for own in zip(*parts)
        )
        left = (precision - explained).clamp(min=1e-9 * precision)
        likelihood = self._model.likelihood
        means = target_transform(likelihood).inv(y.values) - score / left
        noise = likelihood.has_beta * (1 / precision - (0 if y.sigma is None else y.sigma.square()))
        variances = 1 / left - noise - (0 if y.sigma is None else y.sigma.square())
        mixture = mixture_of(likelihood, means[None], variances.clamp(min=0)[None, ..., None, None])
        mixture.betas = 1 / noise[None]
        predictive = Predictive(likelihood, [Chunk.of(mixture)], means[:1].to(self._model.dtype), False)
        cook = ((score / left).square() * explained).sum(1) / self._gamma
        influence = torch.stack([(explained / precision).sum(1), _length(score * left.rsqrt()), cook], 1)
        return LeftOut(predictive, y, influence.cpu(), torch.arange(len(y), device=CPU))

    def _of_entries(self, entries: ndarray) -> tuple[ndarray, ndarray, ndarray]:
        """Return these entries of diag V^-1, of V^-1 r and of diag V^-1 J A^-1 J'V^-1. V is the noise's covariance."""
        units = np.zeros((self._output.size, len(entries)))
        units[entries, np.arange(len(entries))] = 1
        found = self._terms.expand(self._output, side_by_side(units.reshape(*self._output.shape, -1)))
        crossed = found.rows.T @ self._expansion.rows
        return (found.rows**2).sum(0), -found.gradients[0], (crossed @ self._best.covariance * crossed).sum(1)


def _residuals(predictive: Predictive, y: Targets) -> Tensor:
    values = y.values if y.values.ndim > 1 else one_hot(y.values, predictive.mean.shape[1])
    std = predictive.std if y.sigma is None else predictive.std.hypot(y.sigma)
    return _length(((values - predictive.mean) / std).where(y.entry_weights.view(len(y), -1) > 0, 0))


def _length(residuals: Tensor) -> Tensor:
    """Return the one residual of each row, or the length of its several."""
    return residuals[:, 0] if residuals.shape[1] == 1 else residuals.norm(dim=1)
