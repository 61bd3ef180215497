"""Climbing the log evidence in a network's own hyperparameters, together with alpha and beta."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize
from torch import Tensor
from torch.distributions import LogNormal

from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.evidence import safeguards
from laplacebnn.evidence.hyperparameters import LearnedParameters, evidence_gradient
from laplacebnn.evidence.loop import Round, evidence_loop
from laplacebnn.evidence.stages import EvidenceFit, EvidenceResult
from laplacebnn.evidence.updates import MacKayUpdate, chosen
from laplacebnn.likelihoods.noise import has_gaussian_noise, needs_sigma
from laplacebnn.model.data_checks import DataMoments
from laplacebnn.model.model import Model
from laplacebnn.optimize.objective import Objective
from laplacebnn.priors.hyperparameter import Hyperparameter, HyperparameterVector


class _Variance(NamedTuple):
    """What is assumed of 1/alpha or 1/beta, in units of the targets' variance.

    It stays between `least` and `most`. On few rows it would run to an end, so a wide network gives it a log-normal
    hyperprior with this `median` and `spread`, and this `start`.
    """

    least: float
    most: float
    median: float
    spread: float
    start: float


VARIANCES = {"alpha": _Variance(1e-4, 1e4, 1.0, 1.5, 1.0), "beta": _Variance(1e-7, 10.0, 3e-3, 2.5, 1 / 30)}


class LearningFit(EvidenceFit):
    """Fits the weights, alpha, beta and a network's learned parameters, and keeps the `history` of its rounds."""

    def learn(self, learned: LearnedParameters) -> EvidenceResult:
        """Fit as `run` does, and move the `learned` parameters up the evidence too. They are left at the best."""
        hyperparameters = learned.start_from(self._moments)
        quadratic = self._objective.expand(self._problem.model)
        likelihood = quadratic.model.likelihood
        has_closed_form = (
            self._objective.linear
            and has_gaussian_noise(likelihood)
            and self._objective.holds_whole_ggn(quadratic)
            and quadratic.prior_expansion is None
            and (quadratic.statistics.hold_at_any_beta or (needs_sigma(likelihood) and not self._problem.has_limits()))
        )
        result = (self._by_lbfgs if has_closed_form else self._by_rprop)(learned, hyperparameters)
        self.history.append(Round.of("mode", result.mode.quadratic))
        return result

    def _sizes(self, vector: HyperparameterVector) -> Tensor:
        """Return how far each coordinate may be expected to move."""
        sizes = vector.start.abs().where(vector.start != 0, 1)
        if self._problem.model.defaults.start is not None and self._moments.targets is not None:
            sizes = torch.full_like(sizes, self._moments.target_variance**0.5 or 1.0)  # they are biases of the outputs
        return sizes.where(~vector.is_mapped, 1)

    # A linear model with Gaussian noise, whose evidence and gradient are exact

    def _by_lbfgs(self, learned: LearnedParameters, hyperparameters: dict[str, Hyperparameter]) -> EvidenceResult:
        """Maximise over the learned parameters, in units of their sizes, and the logarithms of alpha and beta."""
        model = self._problem.model
        if model.defaults.start is None:  # then nothing is known of where alpha and beta should start
            model = self.run().mode.quadratic.model
            self.history.clear()
        precisions, bounds = _precisions(model, self._options.fixed, self._moments)
        vector = HyperparameterVector(hyperparameters | precisions)
        sizes = self._sizes(vector)
        losses: list[float] = []
        scale = 0.0
        count = 0.0

        def move_to(steps: np.ndarray) -> Tensor:
            nonlocal model
            point = vector.start + sizes * sizes.new_tensor(steps)
            values = vector.values(point)
            learned.assign(values)
            model = model.with_hyperparameters({name: values[name] for name in precisions})
            return point

        def loss_and_grad(steps: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal model, scale, count
            point = move_to(steps)
            at_mode = self._at_mode(model)
            model = at_mode.model
            count = float(at_mode.statistics.count.sum())
            by_value = evidence_gradient(at_mode, self._objective.operator, precisions, learned.tensors)
            log_prior, gradient = vector.value_and_grad(point, by_value)
            self.history.append(Round.of("learn", at_mode))
            self._callback()
            gradient = gradient * sizes
            # Within bounds, scipy's first step is the gradient itself, so the loss is scaled to give that length 1.
            scale = scale or max(1.0, float(gradient.norm()))
            return -(at_mode.log_evidence + log_prior) / scale, -gradient.cpu().numpy() / scale

        def stop_if_level(intermediate_result: optimize.OptimizeResult) -> None:
            losses.append(intermediate_result.fun * scale)
            # Two steps have each gained under 1e-4 nats a target, of which at least 10 are counted.
            if len(losses) > 2 and losses[-3] - losses[-1] < 2e-4 * max(10, count):
                raise StopIteration

        result = optimize.minimize(
            loss_and_grad,
            np.zeros(len(sizes)),
            jac=True,
            method="L-BFGS-B",
            bounds=[(-100.0, 100.0)] * (len(sizes) - len(bounds)) + bounds,
            callback=stop_if_level,
            options={"maxiter": self._options.max_rounds, "maxcor": 20, "gtol": 0, "ftol": 0},
        )
        move_to(result.x)
        mode = self._optimizer.start(self._objective, self._callback).minimize(self._objective.expand(model))
        return EvidenceResult(mode, result.nit < self._options.max_rounds)

    def _at_mode(self, model: Model) -> LocalQuadratic:
        """Return the expansion at w_MAP. It is one Newton step away, and has the same curvature."""
        objective = self._objective
        quadratic = objective.expand(model)
        weights = model.weights.double()
        weights = weights - quadratic.precision.solve(objective.value_and_grad(model, weights)[1][None])[0]
        return quadratic.with_weights(weights, objective.problem.statistics(model.likelihood, weights))

    # Any other model

    def _by_rprop(self, learned: LearnedParameters, hyperparameters: dict[str, Hyperparameter]) -> EvidenceResult:
        """From an ordinary fit, step by the signs of the gradient, which is too rough here for a line search."""
        objective = self._objective
        quadratic = self.run().mode.quadratic
        self.history.pop()
        search = self._optimizer.start(objective, self._callback)
        vector = HyperparameterVector(hyperparameters)
        rprop = _Rprop(learned, vector, self._sizes(vector), objective, self._update)
        _, levelled = evidence_loop(
            quadratic,
            optimize=lambda current: search.minimize(current, safeguards.loose_tolerance(current)).quadratic,
            update=rprop.step,
            record=lambda current: self.history.append(Round.of("learn", current)),
            stop=rprop.has_levelled,
            max_rounds=self._options.max_rounds,
        )
        learned.assign(vector.values(rprop.best.point))
        return EvidenceResult(search.minimize(objective.expand_ggn(rprop.best.model)), levelled)


class _Visit(NamedTuple):
    """A vector of hyperparameters, the model at its mode, and the log evidence plus hyperprior with its gradient."""

    point: Tensor
    model: Model
    score: float
    gradient: Tensor


@dataclass
class _Rprop:
    """The `stop` and the `update` of an evidence loop that moves the hyperparameters as well as alpha and beta.

    The steps adapt as in Rprop (Riedmiller and Braun 1993). They start at a tenth of the `sizes`, and may reach half.
    """

    learned: LearnedParameters
    vector: HyperparameterVector
    sizes: Tensor
    objective: Objective
    mackay: MacKayUpdate
    best: _Visit = field(init=False)

    def __post_init__(self) -> None:
        self._point = self.vector.start
        self._steps = 0.1 * self.sizes
        self._signs = torch.zeros_like(self.sizes)
        self._best_scores: list[float] = []

    def has_levelled(self, quadratic: LocalQuadratic) -> bool:
        by_value = evidence_gradient(quadratic, self.objective.operator, (), self.learned.tensors)
        log_prior, gradient = self.vector.value_and_grad(self._point, by_value)
        self._latest = _Visit(self._point, quadratic.model, quadratic.log_evidence + log_prior, gradient)
        if not self._best_scores or self._latest.score > self.best.score:
            self.best = self._latest
        self._best_scores.append(self.best.score)
        earlier = self._best_scores[: -safeguards.PATIENCE]
        return bool(earlier) and self.best.score < earlier[-1] + safeguards.GAIN

    def step(self, quadratic: LocalQuadratic) -> LocalQuadratic:
        visit = self._latest
        if visit.score > self.best.score - 1:
            model = self.mackay(quadratic).model
            agreement = visit.gradient * self._signs
            self._steps = self._steps * torch.where(agreement > 0, 1.2, torch.where(agreement < 0, 0.5, 1))
            self._signs = visit.gradient.sign().where(agreement >= 0, 0)
        else:  # after a fall of a whole nat, go back to the best round with shorter steps
            visit = self.best
            model = visit.model
            self._steps = 0.5 * self._steps
            self._signs = visit.gradient.sign()
        self._point = visit.point + self._steps.minimum(0.5 * self.sizes) * self._signs
        self.learned.assign(self.vector.values(self._point))
        return self.objective.expand_ggn(model)


def _precisions(
    model: Model, fixed: tuple[str, ...], moments: DataMoments
) -> tuple[dict[str, Hyperparameter], list[tuple[float, float]]]:
    """Return alpha and beta, where they are not fixed, and how far the logarithm of each entry may fall and rise."""
    assert moments.targets is not None
    precisions = {}
    bounds = []
    for name, value in chosen(model, fixed).items():
        assumed = VARIANCES[name]
        unit = torch.full_like(value, moments.target_variance or 1.0)
        if name == "beta" and len(value) > 1:
            unit = moments.targets.variance.where(moments.targets.variance > 0, unit)
        lowest = 1 / (assumed.most * unit)
        highest = 1 / (assumed.least * unit)
        if model.defaults.start is not None:
            hyperprior = LogNormal(-(assumed.median * unit).log(), assumed.spread)
            precisions[name] = Hyperparameter(1 / (assumed.start * unit), hyperprior=hyperprior)
        else:
            precisions[name] = Hyperparameter(value.minimum(highest))  # at alpha = inf nothing has a gradient
            if name == "alpha":  # the features of a user's own network have any size
                lowest = math.exp(-60) / unit
                highest = math.exp(60) / unit
        bounds += (torch.stack([lowest, highest], 1) / precisions[name].value[:, None]).log().tolist()
    return precisions, bounds
