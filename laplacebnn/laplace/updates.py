"""MacKay's re-estimation of alpha and beta (PRML 5.178 and 5.180)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from laplacebnn.core.errors import check_choice, check_count
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.types import check_beta_can_change
from laplacebnn.likelihoods.gaussian import NoiseLikelihood

#: A group with less than this many well-determined weights is switched off, and its alpha rises no further.
PRUNED = 1e-8
#: Below this, a group whose alpha still rises is on its way there, and is left out of the stopping test.
FADING = 1e-3
LARGEST = 1e30


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Choose alpha and beta from the training data by the evidence.

    Parameters
    ----------
    keep : {"best", "last"}
        Re-estimation does not climb the evidence: past a peak the network overfits. "best" takes the round
        with the highest evidence, finds the mode there, and raises alpha while that helps. "last" iterates
        to the textbook fixed point.
    fixed : tuple of {"alpha", "beta"}
        Hyperparameters to hold at their given values.
    warmup : int
        Rounds of weight updates before the first re-estimation.
    max_rounds : int
        The most rounds after the warm-up.
    """

    keep: str = "best"
    fixed: tuple[str, ...] = ()
    warmup: int = 0
    max_rounds: int = 300

    def __post_init__(self) -> None:
        object.__setattr__(self, "fixed", (self.fixed,) if isinstance(self.fixed, str) else tuple(self.fixed))
        check_choice("keep", self.keep, ("best", "last"))
        for name in self.fixed:
            check_choice("fixed", name, ("alpha", "beta"))
        check_count("warmup", self.warmup, minimum=0)
        check_count("max_rounds", self.max_rounds)


class Round(NamedTuple):
    """One entry of a Laplace posterior's history. `stage` is round, retry, climb, prune, mode, tune or update."""

    stage: str
    alpha: Tensor
    beta: float | Tensor | None
    gamma: Tensor
    error: float
    log_evidence: float

    @classmethod
    def of(cls, stage: str, state: LocalQuadratic) -> "Round":
        return cls(stage, state.model.alpha, state.model.beta, state.gamma, state.error, state.log_evidence)


@dataclass(frozen=True)
class Rule:
    """One step of re-estimation, within limits."""

    fixed: tuple[str, ...] = ()
    alpha_floor: Tensor | float = 1 / LARGEST
    beta_ceiling: float = LARGEST

    def alpha(self, state: LocalQuadratic, tie_inputs: bool = False) -> Tensor:
        old, gamma, squares = state.model.alpha, state.gamma.clone(), state.squared_weights.clone()
        if "alpha" in self.fixed:
            return old
        if tie_inputs:
            inputs = slice(state.model.grouping.inputs)
            gamma[inputs], squares[inputs] = gamma[inputs].sum(), squares[inputs].sum()
        # Weights that sit on the prior's mean, or that no output depends on, say nothing about alpha.
        new = (gamma / squares).where((squares > 0) & (gamma > 0), old)
        new = new.where(gamma > PRUNED, new.minimum(old))
        return new.maximum(torch.as_tensor(self.alpha_floor, dtype=new.dtype, device=new.device)).clamp(max=LARGEST)

    def beta(self, state: LocalQuadratic) -> Tensor | None:
        likelihood = state.model.likelihood
        if "beta" in self.fixed or not isinstance(likelihood, NoiseLikelihood):
            return None
        old, gamma, count = state.model.betas, state.source.power * state.gamma_by_beta, state.misfit.count
        squares = likelihood.weighted_squares(state.misfit)
        # Only an approximate structure can have gamma >= N. The EM form has the same fixed point.
        new = torch.where(gamma < count, (count - gamma) / squares, count / (squares + gamma / old))
        return new.where(squares > 0, old).clamp(1 / LARGEST, self.beta_ceiling)

    def __call__(self, state: LocalQuadratic, tie_inputs: bool = False) -> LocalQuadratic:
        return state.at(self.alpha(state, tie_inputs), self.beta(state))


def log_change(old: LocalQuadratic, new: LocalQuadratic) -> Tensor:
    return torch.cat([new.model.alpha / old.model.alpha, new.model.betas / old.model.betas]).log()


def distance(old: LocalQuadratic, new: LocalQuadratic) -> float:
    """The largest relative change, apart from the alphas of groups that are being switched off."""
    change = log_change(old, new)
    fading = (old.gamma < FADING) & (change[: len(old.gamma)] > 0)
    change[: len(old.gamma)][fading] = 0
    return float(change.abs().max())


def tune_at_fixed_weights(state: LocalQuadratic, rule: Rule, history: list[Round]) -> tuple[LocalQuadratic, bool]:
    """The evidence's maximum over alpha and beta, and whether it was reached.

    The weights do not follow, so the plain rule overshoots. Each step is shortened by a secant estimate.
    """
    if "beta" not in rule.fixed:
        check_beta_can_change(state.model.likelihood, state.source)
    state, groups, previous = state.for_many_values(), len(state.model.groups), math.inf
    last_change = last_step = state.scale.new_full((groups + len(state.scale),), math.nan)
    for _ in range(100):
        history.append(Round.of("tune", state))
        proposed = rule(state)
        left = distance(state, proposed)
        # Factors in float32 leave a jitter that no further step removes.
        if left < (1e-10 if state.spectral else 1e-7) or previous <= left < 1e-3:
            return state, True
        change, previous = log_change(state, proposed), left
        share = (last_step / (last_change - change)).nan_to_num(2 / 3).clamp(0.3, 1.0)
        last_change, last_step = change, share * change
        moved = torch.cat([state.model.alpha, state.model.betas]) * last_step.exp()
        state = state.at(moved[:groups], None if state.model.beta is None else moved[groups:])
    return state, left < 1e-3
