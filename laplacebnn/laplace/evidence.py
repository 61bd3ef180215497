"""The evidence loop: weight updates and re-estimation in turn, with the cures for its known failures."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.laplace.diagnostics import Scales, explains_little
from laplacebnn.laplace.pruning import ALPHA_COST, doubtful_inputs, without_inputs
from laplacebnn.laplace.updates import LARGEST, Evidence, Round, Rule, distance
from laplacebnn.model.model import Model
from laplacebnn.optimize.gauss_newton import TOLERANCE, Mode, Optimizer, Search
from laplacebnn.optimize.objective import Objective

#: Rounds without a gain of `GAIN` nats, after which the evidence is taken to have peaked.
PATIENCE, GAIN = 10, 0.1
TIED_ROUNDS = 10
RETRY_ALPHA, RETRY_BETA, RETRY_WARMUP = 0.01, 100.0, 20
CLIMB_FACTOR, CLIMBS = 1.5, 6
ROUGH_PER_WEIGHT = 0.005
#: `keep="last"` takes one step a round for this long, and then finds the mode in every round.
SINGLE_STEP_ROUNDS = 30


class EvidenceLoop:
    """Fits weights and hyperparameters together.

    Attributes
    ----------
    history : list of Round
    settled : bool
        Whether alpha and beta stopped by the loop's own test, and not by its limit on rounds.
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        options: Evidence,
        scales: Scales,
        tick: Callable[[], object],
    ) -> None:
        self._objective, self._optimizer, self._options = objective, optimizer, options
        self._scales, self._tick = scales, tick
        # Without hidden layers nothing overfits past a peak: the fixed point is the peak.
        self._to_peak = options.keep == "best" and not objective.linear
        ceiling = min(LARGEST, 1e10 / (scales.target_square or 1.0))
        self._rule = Rule(options.fixed, self._output_floor() if self._to_peak else 1 / LARGEST, ceiling)
        self.history: list[Round] = []
        self.settled = True

    def _output_floor(self) -> Tensor:
        """Left free, an output layer's alpha drifts to 0 as its weights grow and the hidden ones shrink."""
        model, layers = self._objective.problem.model, self._objective.problem.network_info.layers
        hidden = torch.ones_like(model.prior_precision)
        for slot in model.function.slices:
            hidden[slot.span] = len(layers) < 2 or slot.layer != layers[-1]
        floor = torch.full_like(model.alpha, 1 / LARGEST)
        return floor.masked_fill(model.grouping.sum(hidden) == 0, min(1.0, 2 / (self._scales.target_square or 1.0)))

    def run(self) -> Mode:
        model = self._objective.problem.model
        mode = self._fit(model, self._options.warmup, "round")
        restart = self._restart(model)
        if restart is not None and explains_little(self._objective.problem, mode.expansion):
            settled, warmup = self.settled, max(RETRY_WARMUP, self._options.warmup)
            second = self._fit(restart, warmup, "retry", to_beat=mode.expansion.log_evidence, rival=mode)
            mode, self.settled = second, settled if second is mode else self.settled
        self._record("mode", mode.expansion)
        return mode

    def _restart(self, model: Model) -> Model | None:
        """A start from which a network that collapsed to a constant has room to find the signal."""
        fixed, spread = self._options.fixed, self._scales.target_variance or 1.0
        alpha = None if "alpha" in fixed else RETRY_ALPHA
        beta = None if "beta" in fixed or model.beta is None else torch.full_like(model.betas, RETRY_BETA / spread)
        if self._objective.linear or (alpha is None and beta is None):
            return None
        return model.replace(alpha=alpha, beta=beta)

    def _record(self, stage: str, state: LocalQuadratic) -> None:
        if not self.history or self.history[-1][::4] != (stage, state.error):
            self.history.append(Round.of(stage, state))
        self._tick()

    def _fit(
        self, model: Model, warmup: int, stage: str, to_beat: float = -math.inf, rival: Mode | None = None
    ) -> Mode:
        search, state = self._optimizer.start(self._objective, self._tick), self._objective.guide(model)
        for _ in range(warmup):
            state = self._objective.guide(state.model, search.round(state))
            self._record(stage, state)
        if self._to_peak:
            state = self._peak(search, state, stage)
            if rival is not None and state.log_evidence <= to_beat:
                return rival
            mode = self._climb(search, state)
        else:
            mode = self._fixed_point(search, state, stage)
        return mode if rival is None or mode.expansion.log_evidence > to_beat else rival

    def _tied_rounds(self, state: LocalQuadratic) -> int:
        """Inputs whose weights are still small would be switched off before they could prove useful."""
        return TIED_ROUNDS if state.model.grouping.inputs > 1 and not self._objective.linear else 0

    def _peak(self, search: Search, state: LocalQuadratic, stage: str) -> LocalQuadratic:
        best, level, last_gain, tied = state, -math.inf, 0, self._tied_rounds(state)
        for number in range(self._options.max_rounds):
            state = self._objective.expand(state.model, search.round(state))
            self._record(stage, state)
            # Given values are only a start, and tied ones are not ARD, so neither may be kept.
            if number <= tied + 1 or state.log_evidence > best.log_evidence:
                best = state
            if number <= tied + 1 or state.log_evidence > level + GAIN:
                level, last_gain = state.log_evidence, number
            self.settled = number - last_gain >= PATIENCE
            if self.settled:
                break
            state = self._rule(state, tie_inputs=number < tied)
        return best

    def _climb(self, search: Search, state: LocalQuadratic) -> Mode:
        """Finishing the search overfits a small, noisy table. A firmer prior may have the higher evidence."""
        # The last fraction of a nat takes most of a search, so only the winner is taken that far.
        rough = max(TOLERANCE, ROUGH_PER_WEIGHT * float(state.gamma.sum()))
        mode = search.finish(state, rough)
        for _ in range(0 if "alpha" in self._options.fixed else CLIMBS):
            state = mode.expansion
            self._record("climb", state)
            trial = search.finish(state.at(CLIMB_FACTOR * state.model.alpha, self._rule.beta(state)), rough)
            if trial.expansion.log_evidence < state.log_evidence + TOLERANCE:
                self._record("climb", trial.expansion)
                break
            mode = trial
        if self._tied_rounds(state) and state.curvature.complete and "alpha" not in self._options.fixed:
            mode = self._prune(search, mode, rough)
        return mode if mode.converged else search.finish(mode.expansion)

    def _prune(self, search: Search, mode: Mode, rough: float) -> Mode:
        """Switch off all the doubtful inputs if the evidence allows, or else the more doubtful half, and so on."""
        groups = doubtful_inputs(mode.expansion)
        while groups:
            trial = search.finish(self._objective.guide(without_inputs(mode.expansion.model, groups)), rough)
            self._record("prune", trial.expansion)
            if trial.expansion.log_evidence > mode.expansion.log_evidence - ALPHA_COST * len(groups):
                return trial
            groups = groups[: len(groups) // 2]
        return mode

    def _fixed_point(self, search: Search, state: LocalQuadratic, stage: str) -> Mode:
        linear, tied, previous = self._objective.linear, self._tied_rounds(state), math.inf
        for number in range(0 if linear else min(SINGLE_STEP_ROUNDS, self._options.max_rounds - 1)):
            state = self._objective.expand(state.model, search.round(state))
            self._record(stage, state)
            state = self._rule(state, tie_inputs=number < tied)
        for _ in range(max(1, self._options.max_rounds - (0 if linear else SINGLE_STEP_ROUNDS))):
            mode = search.finish(state)
            self._record(stage, mode.expansion)
            state = self._rule(mode.expansion)
            left = distance(mode.expansion, state)
            self.settled = left < 1e-3
            # A linear model's rounds are exact, so they go on for as long as they still gain.
            if self.settled and (not linear or left < 1e-10 or left >= previous):
                break
            previous = left
        return mode
