"""The evidence loop for dependent rows: the weights and the effects by an optimiser, and h by Newton's method."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.dependence import search
from laplacebnn.dependence.marginal import MarginalError
from laplacebnn.dependence.objective import DependentObjective
from laplacebnn.dependence.rows import Rows
from laplacebnn.evidence import safeguards
from laplacebnn.evidence.loop import Evidence, Round, evidence_loop
from laplacebnn.evidence.stages import EvidenceFit, EvidenceResult
from laplacebnn.evidence.updates import CONVERGED_CHANGE, MacKayUpdate, largest_change
from laplacebnn.likelihoods.noise import beta_in_range, target_transform
from laplacebnn.model.data_checks import DataMoments
from laplacebnn.model.model import Model
from laplacebnn.optimize.base import Callback, Optimizer
from laplacebnn.optimize.objective import Objective

#: The most Newton steps in h on one linearisation. With hidden units, whose weights are still on their way, it is 1.
NEWTON_STEPS = 50
#: The loop has converged once a round gains less than this many nats.
CONVERGED_GAIN = 1e-7


@dataclass
class Progress:
    """What one search in h passes to the next.

    Attributes
    ----------
    root : ndarray [d, d]
    gain : float
        The nats that it gained, and that the new tilt promises.
    step : ndarray [d] or None
    share : float
        How much of each step is taken.
    """

    root: ndarray
    gain: float = math.inf
    step: ndarray | None = None
    share: float = 1.0


@dataclass(frozen=True, kw_only=True)
class DependentUpdate(MacKayUpdate):
    """MacKay's rule for alpha, and Newton's steps for h. `fixed` has all the likelihood's parameters."""

    objective: DependentObjective
    progress: Progress
    steps: int

    def with_alpha(self, quadratic: LocalQuadratic, alpha: Tensor) -> LocalQuadratic:
        objective = self.objective
        progress = self.progress
        error = MarginalError(objective, quadratic)
        found = search.minimise(error, error.point, progress.root, self.steps, objective.space.are_locations)
        step = found.point - error.point
        # Each linearisation of a formula may overshoot the last. Shorter steps have the same fixed point.
        if progress.step is not None and self.steps > 1 and step @ progress.step < -0.5 * progress.step @ progress.step:
            progress.share /= 2
        progress.step = step
        point = error.point + progress.share * step
        model = objective.space.with_point(super().with_alpha(quadratic, alpha).model, point)
        if not error.mode.terms.is_quadratic and self.steps > 1:
            model = _moved(objective, model, error.weights_at(point))
        change = objective.retilt(model) @ error.root
        progress.root = found.root
        progress.gain = found.gain + change @ change / 2
        return objective.expand(model)


def _moved(objective: DependentObjective, model: Model, step: ndarray) -> Model:
    """Return the model after this step in its weights, unless that leaves their ranges or the formula's."""
    weights = model.weights + model.weights.new_tensor(step)
    is_possible = model.weight_prior.unconstrain(weights[None])[1].all() and objective.value(model, weights) < math.inf
    return model.replace(weights=weights) if is_possible else model


class DependentFit:
    """Fits the weights, the effects and the hyperparameters, and keeps the `history` of its rounds."""

    def __init__(
        self,
        objective: DependentObjective,
        optimizer: Optimizer,
        options: Evidence,
        moments: DataMoments,
        callback: Callback,
    ) -> None:
        self._objective = objective
        self._space = objective.space
        self._optimizer = optimizer
        self._options = options
        self._moments = moments
        self._callback = callback
        self.history: list[Round] = []
        self.progress = Progress(0.05 * np.eye(self._space.size))

    def _update(self, steps: int) -> DependentUpdate:
        fixed = (*self._options.fixed, *self._objective.problem.model.likelihood.hyperparameters())
        return DependentUpdate(fixed, objective=self._objective, progress=self.progress, steps=steps)

    def run(self) -> EvidenceResult:
        return self._with_hidden_units() if self._objective.problem.has_hidden_units else self._to_fixed_point()

    def _to_fixed_point(self) -> EvidenceResult:
        """Alternate between the mode, and the best h for the model linearised there (Lindstrom and Bates 1990)."""
        model = self._objective.problem.model
        if "beta" not in self._options.fixed:
            model = safeguards.first_beta(model, self._moments)
        optimizer = self._optimizer.start(self._objective, self._callback)
        mode = optimizer.minimize(self._objective.expand(self._without_spread(model)))
        update = self._update(NEWTON_STEPS)
        following = self._first_components(mode.quadratic.model)

        def optimize(quadratic: LocalQuadratic) -> LocalQuadratic:
            nonlocal mode
            mode = optimizer.minimize(quadratic)
            return mode.quadratic

        def stop(quadratic: LocalQuadratic) -> bool:
            nonlocal following
            following = update(quadratic)
            alpha_change = largest_change(quadratic, quadratic.at(following.model.alpha))
            return self.progress.gain < CONVERGED_GAIN and alpha_change < CONVERGED_CHANGE / 100

        _, converged = evidence_loop(
            following,
            optimize=optimize,
            update=lambda quadratic: following,
            record=partial(self._record, "round"),
            stop=stop,
            max_rounds=self._options.max_rounds,
        )
        self._record("mode", mode.quadratic)
        return EvidenceResult(mode, converged or self.progress.gain < CONVERGED_CHANGE)

    def _record(self, stage: str, quadratic: LocalQuadratic) -> None:
        self.history.append(Round.of(stage, quadratic))
        self._callback()

    def _with_hidden_units(self) -> EvidenceResult:
        """Go on from a fit that takes the rows as independent, with all the safeguards of such a fit."""
        arguments = (self._optimizer, self._options, self._moments, self._callback)
        plain = EvidenceFit(Objective(self._objective.operator), *arguments)
        start = self._without_spread(plain.run().mode.quadratic.model)
        fit = EvidenceFit(self._objective, *arguments, self._update(steps=1))
        result = fit.resume(self._first_components(start))
        self.history = fit.history
        self._record("mode", result.mode.quadratic)
        return result

    def _without_spread(self, model: Model) -> Model:
        """Return the model with no spread between the groups, and with little correlation."""
        point = np.append(self._correlation_starts()[0], self._space.spreads(0.0))
        return model.changed(dependence=torch.from_numpy(point))

    def _correlation_starts(self) -> list[ndarray]:
        correlation = self._space.correlation
        return [np.zeros(0)] if correlation is None else correlation.starts(*_spacing_and_extent(self._objective.rows))

    def _first_components(self, model: Model) -> LocalQuadratic:
        """Return the expansion at the best of a few values of h, given a fit with no spread between the groups."""
        objective = self._objective
        space = self._space
        rows = objective.rows
        output = objective.mode(model, model.weights).output
        if "beta" in space.coordinates.names:
            residuals = target_transform(model.likelihood).inv(rows.y.values).numpy() - output
            weights = rows.y.entry_weights.numpy()
            sums = (own.reshape(-1, len(model.betas)).sum(0) for own in (weights, weights * residuals**2))
            count, squares = rows.total(*sums)
            beta = beta_in_range(torch.from_numpy(count) / torch.from_numpy(squares), model.dtype)
            model = model.replace(beta=beta.clamp(max=math.exp(space.highest[: space.n_likelihood].min())))
        pooled = slice(space.layout.n_pooled)
        zz = objective.mode(model, model.weights).sums.zz
        information, count = rows.total(zz.sum(0)[pooled, pooled], len(rows.y))
        space.scale_to(information / count)
        error = MarginalError(objective, objective.expand(model))
        sizes = (0.2, 0.7) if space.layout.n_pooled else (0.0,)
        own = error.point[: space.n_likelihood]
        starts = [
            np.concatenate([own, start, space.spreads(size)]) for start in self._correlation_starts() for size in sizes
        ]
        return objective.expand(space.with_point(model, min(starts, key=error)))


def _spacing_and_extent(rows: Rows) -> tuple[float, float]:
    """Return the typical distance between neighbouring rows, and the largest extent of a group."""
    assert rows.position is not None
    ends = (own.reduceat(rows.position, rows.starts[:-1]) for own in (np.maximum, np.minimum))
    extents = np.linalg.norm(next(ends) - next(ends), axis=1)
    spacings = extents / np.diff(rows.starts) ** (1 / rows.position.shape[1])
    extents, spacings = rows.joined(extents, spacings)
    return (float(np.median(spacings[spacings > 0])), float(extents.max())) if extents.any() else (1.0, 1.0)
