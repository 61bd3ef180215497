"""The stages of a fit by the evidence: which loop runs, with which safeguards, and what follows it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.evidence import retry, safeguards
from laplacebnn.evidence.loop import Evidence, Round, Step, evidence_loop
from laplacebnn.evidence.updates import CONVERGED_CHANGE, FixedPointTest, MacKayUpdate, chosen
from laplacebnn.model.data_checks import DataMoments
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem
from laplacebnn.optimize.base import Callback, Optimizer, OptimizeResult, OptimizerState
from laplacebnn.optimize.objective import Objective


class EvidenceResult(NamedTuple):
    """The search for w_MAP at the chosen alpha and beta, and whether alpha and beta converged."""

    mode: OptimizeResult
    converged: bool


class EvidenceFit:
    """Fits the weights and the hyperparameters together, and keeps the `history` of its rounds."""

    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        options: Evidence,
        moments: DataMoments,
        callback: Callback,
        update: MacKayUpdate | None = None,
    ) -> None:
        self._objective = objective
        self._problem = objective.problem
        self._optimizer = optimizer
        self._options = options
        self._moments = moments
        self._callback = callback
        self.history: list[Round] = []
        # A linear model does not overfit past a peak of the evidence: its fixed point is the peak.
        self._keep_best = options.keep == "best" and self._problem.has_hidden_units
        ceiling = safeguards.beta_ceiling(self._problem.model, moments)
        self._update = update or MacKayUpdate(options.fixed, ceiling, self._problem, not self._problem.has_hidden_units)

    def run(self) -> EvidenceResult:
        """Fit from the problem's model, and once more from a weaker prior if that takes signal for noise."""
        model = self._problem.model
        if "beta" not in self._options.fixed:
            model = safeguards.first_beta(model, self._moments)
        result = self._fit_from(model, "round", self._options.warmup)
        assert result is not None
        start = retry.retry_start(self._problem, result.mode, self._options.fixed, self._moments)
        if start is not None:
            is_better = partial(retry.is_better, self._problem, first=result.mode.quadratic)
            # The weights need a warm-up to grow, or the first re-estimation would shrink them again.
            second = self._fit_from(start, "retry", max(20, self._options.warmup), is_better)
            if second is not None and is_better(second.mode.quadratic):
                result = second
        self._record("mode", result.mode.quadratic)
        return result

    def resume(self, start: LocalQuadratic) -> EvidenceResult:
        """Run the loop on from a mode, with no second start."""
        result = self._fit_from(start.model, "round", warmup=0)
        assert result is not None
        return result

    def _record(self, stage: str, quadratic: LocalQuadratic) -> None:
        is_repeat = self.history and (self.history[-1].stage, self.history[-1].error) == (stage, quadratic.error)
        if not is_repeat:
            self.history.append(Round.of(stage, quadratic))
        self._callback()

    def _fit_from(
        self, model: Model, stage: str, warmup: int, is_better: Callable[[LocalQuadratic], bool] | None = None
    ) -> EvidenceResult | None:
        """Fit from one start. Return None, and save the search for w_MAP, unless the best round `is_better`."""
        optimizer = self._optimizer.start(self._objective, self._callback)
        quadratic = optimizer.begin(self._objective, model)
        for _ in range(warmup):
            quadratic = self._objective.expand_ggn(quadratic.model, optimizer.step(quadratic))
            self._record(stage, quadratic)
        if not self._keep_best:
            return self._to_fixed_point(optimizer, quadratic, stage)
        # The given hyperparameters are only a start, and tied ones are not ARD, so those rounds cannot be the best.
        stop = safeguards.BestRound(skip=safeguards.tied_rounds(self._problem) + 1)
        _, peaked = self._single_steps(optimizer, quadratic, stage, stop, self._options.max_rounds)
        if is_better is not None and not is_better(stop.best):
            return None
        return EvidenceResult(self._finish(optimizer, stop.best), peaked)

    def _single_steps(
        self,
        optimizer: OptimizerState,
        start: LocalQuadratic,
        stage: str,
        stop: Callable[[LocalQuadratic], bool],
        max_rounds: int,
    ) -> tuple[LocalQuadratic, bool]:
        """Run the evidence loop with one step of the optimiser in each round."""
        return evidence_loop(
            start,
            optimize=lambda quadratic: self._objective.expand(quadratic.model, optimizer.step(quadratic)),
            update=safeguards.tie_input_alphas(self._update, safeguards.tied_rounds(self._problem)),
            record=partial(self._record, stage),
            stop=stop,
            max_rounds=max_rounds,
        )

    def _finish(self, optimizer: OptimizerState, best: LocalQuadratic) -> OptimizeResult:
        """Find w_MAP from the best round, and try a firmer prior and fewer inputs."""
        minimize = partial(optimizer.minimize, tolerance=safeguards.loose_tolerance(best))
        result = minimize(best)
        if "alpha" in chosen(best.model, self._options.fixed):
            result = safeguards.climb(result, minimize, self._update, self._record)
            if self._problem.model.weight_prior.grouping.n_inputs > 1 and best.curvature.is_full:
                result = safeguards.prune(result, minimize, self._objective, self._record)
        return result if result.converged else optimizer.minimize(result.quadratic)

    def _to_fixed_point(self, optimizer: OptimizerState, start: LocalQuadratic, stage: str) -> EvidenceResult:
        """Run the textbook loop, which finds w_MAP in every round, until alpha and beta stop changing."""
        max_rounds = self._options.max_rounds
        if self._problem.has_hidden_units:
            rounds = min(safeguards.SINGLE_STEP_ROUNDS, max_rounds - 1)
            start, _ = self._single_steps(optimizer, start, stage, lambda quadratic: False, rounds)
            max_rounds -= rounds
        start = self._update.with_classical_beta(start)
        mode = None

        def optimize(quadratic: LocalQuadratic) -> LocalQuadratic:
            nonlocal mode
            mode = optimizer.minimize(quadratic)
            return mode.quadratic

        # Without hidden units the rounds are exact, so they go on to the limit of rounding.
        stop = FixedPointTest(self._update, CONVERGED_CHANGE if self._problem.has_hidden_units else 1e-10)
        record = partial(self._record, stage)
        evidence_loop(start, optimize=optimize, update=self._update, record=record, stop=stop, max_rounds=max_rounds)
        assert mode is not None
        return EvidenceResult(mode, stop.converged)


def tune_at_fixed_weights(
    start: LocalQuadratic, fixed: tuple[str, ...], problem: Problem | None, expand: Step
) -> tuple[LocalQuadratic, bool, tuple[Round, ...]]:
    """Maximise the evidence over alpha and beta. Return the result, whether it converged, and the rounds.

    `expand` brings the curvature up to date, where it depends on the hyperparameters. Only then is `problem` used.
    """
    if "beta" not in fixed and start.statistics.hold_at_any_beta:
        start.curvature_type.check_beta_can_change(start.model.likelihood)
    start = start.for_many_values()
    update = MacKayUpdate(fixed, problem=problem)
    stop = FixedPointTest(update, 1e-10 if start.use_eigenvalues else start.curvature.tuning_tolerance)
    history = []
    result, _ = evidence_loop(
        start,
        optimize=expand,
        update=safeguards.shorten_by_secant(update),
        record=lambda quadratic: history.append(Round.of("tune", quadratic)),
        stop=stop,
        max_rounds=100,
    )
    return result, stop.converged, tuple(history)
