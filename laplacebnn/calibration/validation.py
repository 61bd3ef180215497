"""Choosing alpha, beta and a calibration on held-out rows."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from laplacebnn.calibration.fitting import HeldOut, can_calibrate, fit_calibration, held_out_loss, minimize_on_log_scale
from laplacebnn.core.memory import check_memory, memory_limit
from laplacebnn.curvature.jacobians.blocks import Jacobian
from laplacebnn.curvature.jacobians.products import ProductJacobian
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.targets import Targets
from laplacebnn.evidence.loop import Step
from laplacebnn.likelihoods.general.calibration import Calibration
from laplacebnn.likelihoods.general.reading import check_shapes
from laplacebnn.model.distributed import read_problem
from laplacebnn.optimize.base import Callback
from laplacebnn.prediction.linearised import (
    covariance_block,
    covariance_numel,
    linearise,
    mixture_from_jacobian,
    predicts_by_products,
)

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
        self._model = model
        self._problem = problem
        self._quadratic = quadratic
        self._callback = callback
        self._expand = expand
        example = problem.example_output[0]
        rows = problem.data.expected_rows or 0
        self._by_products = predicts_by_products(quadratic, problem.example_batch.x, example.numel())
        is_variances = self._by_products and not model.likelihood.is_classification
        needed = 8 * rows * example.numel() * (1 if is_variances else covariance_block(model.likelihood, example))
        check_memory(needed, model.device, "The covariances of the validation rows", "Pass fewer rows.")
        row_numel = problem.row_numel + covariance_numel(quadratic, problem.example_batch.x, example.numel())
        self._batch_rows = problem.network.batch_rows(row_numel)
        numel = quadratic.curvature.jacobians.numel(model.weights, problem.example_batch.x)
        row_bytes = (numel.inputs + example.numel() * (numel.per_direction + 1)) * example.element_size()
        has_room = self._by_products or rows * row_bytes < min(memory_limit(model.device) / 4, 2e9)
        self._kept = list(self._jacobians()) if has_room else None

    def _jacobians(self) -> Iterable[tuple[Tensor, Jacobian | ProductJacobian, Targets]]:
        """Yield each batch's output, Jacobian and targets."""
        for batch in self._problem.data.batches(self._batch_rows):
            output, jacobian = linearise(self._quadratic, batch.x, self._by_products)
            check_shapes(self._model.likelihood, output, batch.y.values)
            yield output, jacobian, batch.y

    @torch.no_grad()
    def trial(self, quadratic: LocalQuadratic, calibration: Calibration | None = None) -> Trial:
        """Return the loss at these hyperparameters, with the given calibration or else the best one."""
        if quadratic.is_stale:
            quadratic = self._expand(quadratic)
        batches = [
            HeldOut(mixture_from_jacobian(quadratic, output, jacobian), y)
            for output, jacobian, y in self._kept or self._jacobians()
        ]
        batches = self._problem.data.all_gather(batches)
        self._callback()
        quadratic = replace(quadratic)  # a copy without the factorised A, which is large
        if calibration is None:
            return Trial(quadratic, *fit_calibration(batches, VALIDATION_TEMPERATURES))
        return Trial(quadratic, calibration, held_out_loss(batches, calibration))

    def scan(self, quadratic: LocalQuadratic, name: str, decades: range) -> list[Trial]:
        """Try "alpha" or "beta" times these powers of ten, then near the best. Return all trials, smallest first."""
        value = quadratic.model.alpha if name == "alpha" else quadratic.model.betas
        trials: dict[float, Trial] = {}

        def loss_at(factor: float) -> float:
            if factor not in trials:
                trials[factor] = self.trial(quadratic.at(**{name: value * factor}))
            return trials[factor].loss

        if self._by_products or quadratic.curvature.is_costly:
            # Each trial takes many passes, so go up or else down, by powers of ten, only while that gains.
            decade = 0
            for step in (1, -1):
                while decade + step in decades and loss_at(10.0 ** (decade + step)) < loss_at(10.0**decade) - TIE:
                    decade += step
                if decade:
                    break
            return [trials[factor] for factor in sorted(trials)]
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
    given = validation.trial(quadratic, calibration)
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
    if not best.loss < given.loss or not math.isfinite(best.loss):
        return given
    if beta_from_spread:
        model = best.quadratic.model
        spread = best.calibration.spread
        rescaled = best.quadratic.at(model.alpha / spread, model.betas / spread)
        return Trial(rescaled, replace(best.calibration, spread=1.0), best.loss)
    return best


def widest_of_best(trials: list[Trial], given_loss: float) -> Trial:
    """Return the trial with the smallest alpha among those that tie for the least loss, and beat `given_loss`."""
    least = min(trial.loss for trial in trials)
    highest_allowed = max(least, min(least + TIE, given_loss))
    return next(trial for trial in trials if trial.loss <= highest_allowed)
