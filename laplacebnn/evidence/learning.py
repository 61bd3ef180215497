"""Climbing the log evidence in a network's own hyperparameters, together with alpha and beta."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.evidence import safeguards
from laplacebnn.evidence.hyperparameters import Hyperparameters
from laplacebnn.evidence.loop import Evidence, Round, evidence_loop
from laplacebnn.evidence.stages import EvidenceFit, EvidenceResult
from laplacebnn.evidence.updates import MacKayUpdate
from laplacebnn.likelihoods.noise import as_noise, has_gaussian_noise, needs_sigma
from laplacebnn.model.data_checks import DataMoments
from laplacebnn.model.model import Model
from laplacebnn.optimize.base import Callback, Optimizer
from laplacebnn.optimize.objective import Objective

#: L-BFGS stops once a step gains less than this many nats, or this many for each target.
LEAST_GAIN = 1e-3
LEAST_GAIN_PER_TARGET = 1e-4
#: The length of its first step, and the furthest that a hyperparameter may move, in units of its size.
FIRST_LENGTH = 1.0
FURTHEST = 100.0
#: The prior's and the noise's variance stay between these multiples of the targets'.
PRIOR_RANGE = (1e-4, 1e4)
NOISE_RANGE = (1e-7, 10.0)
#: On few rows they would run to those ends, so a wide network has log-normal hyperpriors: a median and a spread.
PRIOR_HYPERPRIOR = (1.0, 1.5)
NOISE_HYPERPRIOR = (3e-3, 2.5)
#: Rprop's first step as a share of a hyperparameter's size, its longest, and its factors (Riedmiller and Braun 1993).
FIRST_STEP = 0.1
LONGEST_STEP = 0.5
GROWTH = 1.2
SHRINKAGE = 0.5
#: After a fall of this many nats, it goes back to the best round with shorter steps.
LARGEST_FALL = 1.0


class LearningFit:
    """Fits the weights, alpha, beta and the learned hyperparameters, and keeps the `history` of its rounds."""

    def __init__(
        self,
        hyperparameters: Hyperparameters,
        objective: Objective,
        optimizer: Optimizer,
        options: Evidence,
        moments: DataMoments,
        callback: Callback,
    ) -> None:
        self._hyperparameters = hyperparameters
        self._objective = objective
        self._optimizer = optimizer
        self._options = options
        self._moments = moments
        self._callback = callback
        self.history: list[Round] = []

    def run(self) -> EvidenceResult:
        start = self._hyperparameters.start_from(self._moments)
        quadratic = self._objective.expand(self._objective.problem.model)
        likelihood = quadratic.model.likelihood
        is_gaussian = self._moments.targets is not None and has_gaussian_noise(likelihood)
        has_closed_form = (
            self._objective.linear
            and is_gaussian
            and self._objective.holds_whole_ggn(quadratic)
            and quadratic.model.named_priors is None
            and (quadratic.statistics.hold_at_any_beta or (needs_sigma(likelihood) and not self._has_limits()))
        )
        result = self._by_lbfgs(start, quadratic) if has_closed_form else self._by_rprop(start)
        self.history.append(Round.of("mode", result.mode.quadratic))
        return result

    def _has_limits(self) -> bool:
        return bool(
            self._objective.problem.sum(
                lambda batch: [batch.tensors[-1].double().new_tensor(batch.y.censored is not None)]
            )[0]
        )

    # A linear model with Gaussian noise, whose evidence and gradient are exact

    def _by_lbfgs(self, start: Tensor, quadratic: LocalQuadratic) -> EvidenceResult:
        """Maximise over the hyperparameters, in units of their sizes, and the logarithms of alpha and beta."""
        hyperparameters = self._hyperparameters
        if not hyperparameters.guards_few_rows:  # then nothing is known of where alpha and beta should start
            quadratic = (
                EvidenceFit(self._objective, self._optimizer, self._options, self._moments, self._callback)
                .run()
                .mode.quadratic
            )
        precisions = _LogPrecisions(
            quadratic.model, self._options.fixed, self._moments, hyperparameters.guards_few_rows
        )
        model = quadratic.model
        count = float(quadratic.statistics.count.sum())
        losses: list[float] = []
        scale = 0.0

        def move_to(vector: np.ndarray) -> tuple[Tensor, Tensor]:
            nonlocal model
            steps, logs = start.new_tensor(vector).split([len(start), len(precisions.start)])
            point = start + hyperparameters.sizes * steps
            hyperparameters.assign(point)
            model = precisions.assign(model, logs)
            return point, logs

        def loss_and_grad(vector: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal model, scale
            point, logs = move_to(vector)
            at_mode = self._at_mode(model)
            model = at_mode.model
            log_prior, gradient = hyperparameters.value_and_grad(point, self._objective.operator, at_mode)
            log_hyperprior, by_logs = precisions.value_and_grad(at_mode, logs)
            self.history.append(Round.of("learn", at_mode))
            self._callback()
            gradient = torch.cat([gradient * hyperparameters.sizes, by_logs])
            # Within bounds, scipy's first step is the gradient itself, so the loss is scaled to make that step short.
            scale = scale or max(1.0, float(gradient.norm()) / FIRST_LENGTH)
            return -(at_mode.log_evidence + log_prior + log_hyperprior) / scale, -gradient.cpu().numpy() / scale

        def stop_if_level(intermediate_result: optimize.OptimizeResult) -> None:
            losses.append(intermediate_result.fun * scale)
            if len(losses) > 2 and losses[-3] - losses[-1] < 2 * max(LEAST_GAIN, LEAST_GAIN_PER_TARGET * count):
                raise StopIteration

        result = optimize.minimize(
            loss_and_grad,
            np.concatenate([np.zeros(len(start)), precisions.start.cpu().numpy()]),
            jac=True,
            method="L-BFGS-B",
            bounds=[(-FURTHEST, FURTHEST)] * len(start) + precisions.bounds,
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

    def _by_rprop(self, start: Tensor) -> EvidenceResult:
        """From an ordinary fit, step by the signs of the gradient, which is too rough here for a line search."""
        objective = self._objective
        first = EvidenceFit(objective, self._optimizer, self._options, self._moments, self._callback)
        quadratic = first.run().mode.quadratic
        self.history = first.history[:-1]
        search = self._optimizer.start(objective, self._callback)
        ceiling = safeguards.beta_ceiling(objective.problem.model, self._moments)
        mackay = MacKayUpdate(self._options.fixed, ceiling, objective.problem)
        rprop = _Rprop(self._hyperparameters, objective, mackay, start)
        _, levelled = evidence_loop(
            quadratic,
            optimize=lambda current: search.minimize(current, safeguards.loose_tolerance(current)).quadratic,
            update=rprop.step,
            record=lambda current: self.history.append(Round.of("learn", current)),
            stop=rprop.has_levelled,
            max_rounds=self._options.max_rounds,
        )
        self._hyperparameters.assign(rprop.best.point)
        return EvidenceResult(search.minimize(objective.expand_ggn(rprop.best.model)), levelled)


class _Visit(NamedTuple):
    """A vector of hyperparameters, the model at its mode, and the log evidence plus hyperprior with its gradient."""

    point: Tensor
    model: Model
    score: float
    gradient: Tensor


class _Rprop:
    """The `stop` and the `update` of an evidence loop that moves the hyperparameters as well as alpha and beta."""

    best: _Visit

    def __init__(self, hyperparameters: Hyperparameters, objective: Objective, mackay: MacKayUpdate, start: Tensor):
        self._hyperparameters = hyperparameters
        self._objective = objective
        self._mackay = mackay
        self._point = start
        self._steps = FIRST_STEP * hyperparameters.sizes
        self._signs = torch.zeros_like(start)
        self._best_scores: list[float] = []

    def has_levelled(self, quadratic: LocalQuadratic) -> bool:
        log_prior, gradient = self._hyperparameters.value_and_grad(self._point, self._objective.operator, quadratic)
        self._latest = _Visit(self._point, quadratic.model, quadratic.log_evidence + log_prior, gradient)
        if not self._best_scores or self._latest.score > self.best.score:
            self.best = self._latest
        self._best_scores.append(self.best.score)
        earlier = self._best_scores[: -safeguards.PATIENCE]
        return bool(earlier) and self.best.score < earlier[-1] + safeguards.GAIN

    def step(self, quadratic: LocalQuadratic) -> LocalQuadratic:
        visit = self._latest
        if visit.score > self.best.score - LARGEST_FALL:
            model = self._mackay(quadratic).model
            agreement = visit.gradient * self._signs
            self._steps = self._steps * torch.where(agreement > 0, GROWTH, torch.where(agreement < 0, SHRINKAGE, 1))
            self._signs = visit.gradient.sign().where(agreement >= 0, 0)
        else:
            visit = self.best
            model = visit.model
            self._steps = SHRINKAGE * self._steps
            self._signs = visit.gradient.sign()
        self._point = visit.point + self._steps.minimum(LONGEST_STEP * self._hyperparameters.sizes) * self._signs
        self._hyperparameters.assign(self._point)
        return self._objective.expand_ggn(model)


class _LogPrecisions:
    """The logarithms of those alphas and betas that are not fixed, each times the targets' variance."""

    def __init__(self, model: Model, fixed: tuple[str, ...], moments: DataMoments, has_hyperpriors: bool) -> None:
        assert moments.targets is not None
        self._tunes_alpha = "alpha" not in fixed
        self._tunes_beta = "beta" not in fixed and model.likelihood.has_beta
        self._counts = [len(model.groups) * self._tunes_alpha, len(model.betas) * self._tunes_beta]
        variance = moments.target_variance or 1.0
        by_beta = moments.targets.variance if len(model.betas) > 1 else model.betas.new_full((1,), variance)
        self._units = self._joined(torch.full_like(model.alpha, variance), by_beta.where(by_beta > 0, variance))

        def for_each(of_alpha: float, of_beta: float) -> Tensor:
            return self._joined(torch.full_like(model.alpha, of_alpha), torch.full_like(model.betas, of_beta))

        least, most = (-for_each(*ends).log() for ends in reversed(list(zip(PRIOR_RANGE, NOISE_RANGE))))
        self._centres = -for_each(PRIOR_HYPERPRIOR[0], NOISE_HYPERPRIOR[0]).log()
        self._spreads = for_each(PRIOR_HYPERPRIOR[1], NOISE_HYPERPRIOR[1])
        self.start = for_each(1.0, 30.0).log()
        if not has_hyperpriors:
            # The features of a user's own network have any size, and so has alpha.
            self._spreads = torch.full_like(self._spreads, math.inf)
            given = (self._joined(model.alpha, model.betas) * self._units).log()
            self.start = given.minimum(for_each(1e4, 1 / NOISE_RANGE[0]).log())  # at alpha = inf nothing has a gradient
            least[: self._counts[0]] = -60
            most[: self._counts[0]] = 60
        self.bounds = list(zip(least.tolist(), most.tolist()))

    def _joined(self, of_alpha: Tensor, of_beta: Tensor) -> Tensor:
        return torch.cat([of_alpha[: self._counts[0]], of_beta[: self._counts[1]]])

    def assign(self, model: Model, logs: Tensor) -> Model:
        alpha, beta = (logs.exp() / self._units).split(self._counts)
        return model.replace(alpha=alpha if self._tunes_alpha else None, beta=beta if self._tunes_beta else None)

    def value_and_grad(self, quadratic: LocalQuadratic, logs: Tensor) -> tuple[float, Tensor]:
        """Return the log hyperprior, and the gradient of that plus the log evidence (PRML 3.89 and 3.94)."""
        model = quadratic.model
        by_alpha = quadratic.gamma - model.alpha * quadratic.squared_weights
        by_beta = quadratic.statistics.count - quadratic.gamma_by_beta
        if self._tunes_beta:
            by_beta = by_beta - model.betas * as_noise(model.likelihood).sum_of_squares(quadratic.statistics)
        z = (logs - self._centres) / self._spreads
        return -float(z @ z) / 2, self._joined(by_alpha, by_beta) / 2 - z / self._spreads
