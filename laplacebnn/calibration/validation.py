"""Choosing alpha, beta and a calibration on held-out rows."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from laplacebnn.calibration.fitting import HeldOut, calibrate, can_calibrate, held_out_loss, minimize_on_log_scale
from laplacebnn.calibration.held_out import predict_rows
from laplacebnn.core.memory import check_memory, memory_limit
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.evidence.loop import Step
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.general.reading import check_shapes
from laplacebnn.model.distributed import read_problem
from laplacebnn.optimize.base import Callback
from laplacebnn.prediction.linearised import Linearised
from laplacebnn.prediction.route import Route

VALIDATION_TEMPERATURES = (0.1, 10.0)
#: The loss often flattens as alpha grows and the error bars vanish. Losses this close, in nats over all the rows,
#: cannot be told apart, and the widest error bars among them are kept.
TIE = 0.5
#: The powers of ten by which alpha and beta are multiplied in the search.
ALPHA_DECADES = range(-4, 9)
BETA_DECADES = range(-3, 4)


class Trial(NamedTuple):
    """Hyperparameters and a calibration, with the negative log-likelihood of the validation rows under them."""

    quadratic: LocalQuadratic
    calibration: Calibration
    loss: float


class ValidationSet:
    """Held-out rows. Their Jacobians do not depend on alpha or beta, so they are kept if there is room."""

    def __init__(self, quadratic: LocalQuadratic, data: Any, callback: Callback, expand: Step) -> None:
        model = quadratic.model
        problem = read_problem(model, data)
        self._problem = problem
        self._callback = callback
        self._expand = expand
        self._route = route = Route.of_problem(quadratic, problem)
        example = problem.example_output[0]
        rows = problem.data.expected_rows or 0
        is_variances = route.by_products and not model.likelihood.is_classification
        needed = 8 * rows * example.numel() * (1 if is_variances else Linearised(quadratic).block_size(example))
        check_memory(needed, model.device, "The covariances of the validation rows", "Pass fewer rows.")
        row_bytes = (route.kept.inputs + example.numel() * (route.kept.per_direction + 1)) * example.element_size()
        self._kept = []
        if route.by_products or rows * row_bytes < min(memory_limit(model.device) / 4, 2e9):
            self._kept = [((x, *route.linearise(quadratic, x)), y) for x, y in problem.data.batches(route.batch_rows)]

    @torch.no_grad()
    def trial(self, quadratic: LocalQuadratic, calibration: Calibration = UNCALIBRATED, refit: bool = True) -> Trial:
        """Return the loss at these hyperparameters and this calibration. `refit` chooses its temperature or tails."""
        if quadratic.is_stale:
            quadratic = self._expand(quadratic)
        linearised = Linearised(quadratic, calibration)
        batches = [HeldOut(linearised.from_jacobian(*kept), y) for kept, y in self._kept]
        if not batches:
            batches = list(predict_rows(linearised, self._problem.data.batches(self._route.batch_rows), self._route))
        for mixture, y in batches:
            check_shapes(mixture.likelihood, mixture.means[0], y.values)
        batches = self._problem.data.all_gather(batches)
        self._callback()
        quadratic = replace(quadratic)  # a copy without the factorised A, which is large
        if not refit:
            return Trial(quadratic, calibration, held_out_loss(batches, calibration.of_targets))
        best, loss = calibrate(batches, VALIDATION_TEMPERATURES)
        return Trial(
            quadratic, replace(calibration, temperature=best.temperature, spread=best.spread, dof=best.dof), loss
        )

    def scan(self, quadratic: LocalQuadratic, name: str, decades: range) -> list[Trial]:
        """Try "alpha" or "beta" times these powers of ten, then near the best. Return all trials, smallest first."""
        value = quadratic.model.alpha if name == "alpha" else quadratic.model.betas
        trials: dict[float, Trial] = {}

        def loss_at(factor: float) -> float:
            if factor not in trials:
                trials[factor] = self.trial(quadratic.at(**{name: value * factor}))
            return trials[factor].loss

        if self._route.by_products or quadratic.curvature.is_costly:
            # Each trial takes many passes, so go up or else down, by powers of ten, only while that gains.
            power = 0
            for step in (1, -1):
                while power + step in decades and loss_at(10.0 ** (power + step)) < loss_at(10.0**power) - TIE:
                    power += step
                if power:
                    break
        else:
            best = min((10.0**decade for decade in decades), key=loss_at)
            minimize_on_log_scale(loss_at, best / 10, best * 10)
        return [trials[factor] for factor in sorted(trials)]


def tune_on_validation(
    quadratic: LocalQuadratic,
    calibration: Calibration,
    fixed: tuple[str, ...],
    data: Any,
    callback: Callback,
    expand: Step,
) -> Trial:
    """Return the best trial on `data`, or the given values if none is better. The groups' alphas keep their ratios.

    `expand` computes an expansion again from the training rows, where a new beta leaves it stale.
    """
    validation = ValidationSet(quadratic, data, callback, expand)
    given = validation.trial(quadratic, calibration, refit=False)
    best = validation.trial(quadratic)
    likelihood = quadratic.model.likelihood
    tune_alpha = "alpha" not in fixed
    tune_beta = likelihood.has_beta and "beta" not in fixed
    # Dividing alpha and beta by one factor multiplies the predictive variance by it, as a calibration's spread does.
    # The spread that is fitted in every trial then gives beta, with no search.
    is_proportional = quadratic.curvature_type.beta_power == 1 and quadratic.statistics.hold_at_any_beta
    beta_from_spread = tune_alpha and tune_beta and can_calibrate(likelihood) and is_proportional
    scan_beta = tune_beta and not beta_from_spread
    if scan_beta:
        quadratic.curvature_type.check_beta_can_change(likelihood)
    for _ in range(2 if scan_beta else 1):
        if scan_beta:
            best = min(validation.scan(best.quadratic, "beta", BETA_DECADES), key=lambda trial: trial.loss)
        if tune_alpha:
            best = widest_of_best(validation.scan(best.quadratic, "alpha", ALPHA_DECADES), given.loss)
    if beta_from_spread:
        model = best.quadratic.model
        spread = best.calibration.spread
        rescaled = best.quadratic.at(model.alpha / spread, model.betas / spread)
        best = Trial(rescaled, replace(best.calibration, spread=1.0), best.loss)
    if calibration.widening is not None:  # the search left it out, so that the spread gave beta
        best = validation.trial(best.quadratic, replace(best.calibration, widening=calibration.widening), refit=False)
    rescaled_noise = [] if calibration.noise is None else [validation.trial(quadratic, calibration)]
    return min([given, best, *rescaled_noise], key=lambda trial: trial.loss)


def widest_of_best(trials: list[Trial], given_loss: float) -> Trial:
    """Return the trial with the smallest alpha among those that tie for the least loss, and beat `given_loss`."""
    least = min(trial.loss for trial in trials)
    highest_allowed = max(least, min(least + TIE, given_loss))
    return next(trial for trial in trials if trial.loss <= highest_allowed)
