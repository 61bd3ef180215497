"""Choosing alpha, beta and a calibration on held-out rows."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from laplacebnn.core.memory import batch_rows, check_memory, memory_limit
from laplacebnn.curvature.jacobians.blocks import Jacobian
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.types import check_beta_can_change
from laplacebnn.likelihoods.gaussian import Gaussian
from laplacebnn.likelihoods.hessian_sqrt import IdentitySqrt
from laplacebnn.model.distributed import read_problem
from laplacebnn.prediction.calibration import VALIDATION_TEMPERATURES, Scored, calibrate, least_on_log_scale, loss
from laplacebnn.prediction.forecast import Calibration
from laplacebnn.prediction.linearised import jacobian_floats, jacobian_forecast, output_group

#: The loss often flattens as alpha grows and the error bars vanish. Losses this close, in nats over all the rows,
#: cannot be told apart, and the widest error bars among them are kept.
TIE = 0.5
DECADES = range(-4, 9)


class Trial(NamedTuple):
    state: LocalQuadratic
    calibration: Calibration
    loss: float


class Validation:
    """Held-out rows, with their Jacobians kept if there is room."""

    def __init__(self, state: LocalQuadratic, data: Any, tick: Callable[[], object]) -> None:
        self._state, self._problem, self._tick = state, read_problem(state.model, data), tick
        problem, device = self._problem, state.model.function.device
        example, rows = problem.example_output[0], problem.data.expected_rows
        group = output_group(state.model.likelihood, example)
        what = "The covariances of the validation rows"
        check_memory(8 * (rows or 0) * example.numel() * group, device, what, "Pass fewer rows.")
        self._rows = batch_rows(
            problem.row_numel + jacobian_floats(state, problem.example_batch.x, example.numel()), device
        )
        cost = state.curvature.jacobians.numel(state.model.weights, problem.example_batch.x)
        held = (cost.inputs + example.numel() * (cost.direction + 1)) * example.element_size()
        self._kept = list(self._jacobians()) if (rows or 0) * held < min(memory_limit(device) / 4, 2e9) else None

    def _jacobians(self) -> Iterable[tuple[Tensor, Jacobian, Tensor]]:
        model = self._state.model
        for batch in self._problem.data.batches(self._rows):
            output, jacobian = self._state.curvature.jacobians(model.weights, batch.x, IdentitySqrt)
            model.likelihood.check_shapes(output, batch.y)
            yield output, jacobian, batch.y

    @torch.no_grad()
    def trial(self, state: LocalQuadratic, calibration: Calibration | None = None) -> Trial:
        """The loss at these hyperparameters, with the given calibration or else the best."""
        rows = [Scored(jacobian_forecast(state, *found), y) for *found, y in self._kept or self._jacobians()]  # type: ignore[arg-type]
        rows = self._problem.data.all_gather(rows)
        self._tick()
        state = replace(state)  # without its factor, which is large
        if calibration is None:
            return Trial(state, *calibrate(rows, VALIDATION_TEMPERATURES))
        return Trial(state, calibration, loss(rows, calibration))


def _along(trial: Callable[[float], Trial], factors: list[float]) -> list[Trial]:
    """Trials at these factors, and then between the neighbours of the best."""
    trials = {factor: trial(factor) for factor in factors}
    best = min(factors, key=lambda factor: trials[factor].loss)
    least_on_log_scale(lambda factor: trials.setdefault(factor, trial(factor)).loss, best / 10, best * 10)
    return [trials[factor] for factor in sorted(trials)]


def tune_on_validation(
    state: LocalQuadratic, calibration: Calibration, fixed: tuple[str, ...], data: Any, tick: Callable[[], object]
) -> Trial:
    """The groups' alphas keep their ratios. The result is never worse on these rows than what was given."""
    validation = Validation(state, data, tick)
    before, best = validation.trial(state, calibration), validation.trial(state)
    tune_beta = state.model.beta is not None and "beta" not in fixed
    # Standardizer a Gaussian's alpha and beta together scales its predictive variance, as the calibration does.
    by_spread = isinstance(state.model.likelihood, Gaussian) and state.source.power == 1 and "alpha" not in fixed
    for _ in range(2 if tune_beta and not by_spread else 1):
        if tune_beta and not by_spread:
            check_beta_can_change(state.model.likelihood, state.source)
            best = min(_scaling(validation, best.state, "beta", range(-3, 4)), key=lambda trial: trial.loss)
        if "alpha" not in fixed:
            trials = _scaling(validation, best.state, "alpha", DECADES)
            least = min(trial.loss for trial in trials)
            best = next(trial for trial in trials if trial.loss <= max(least, min(least + TIE, before.loss)))
    if not best.loss < before.loss or not math.isfinite(best.loss):
        return before
    if tune_beta and by_spread:
        model, spread = best.state.model, best.calibration.spread
        state = best.state.at(model.alpha / spread, model.betas / spread)
        return Trial(state, replace(best.calibration, spread=1.0), best.loss)
    return best


def _scaling(validation: Validation, state: LocalQuadratic, name: str, decades: range) -> list[Trial]:
    value = state.model.alpha if name == "alpha" else state.model.betas
    return _along(lambda factor: validation.trial(state.at(**{name: value * factor})), [10.0**d for d in decades])
