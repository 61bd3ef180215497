"""The record of how a Laplace fit went."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from laplacebnn.calibration.fitting import can_calibrate
from laplacebnn.core.saving.serialize import State
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.batch import Batch
from laplacebnn.data.targets import Targets
from laplacebnn.evidence.dof import find_variance_slopes
from laplacebnn.evidence.loop import Round
from laplacebnn.evidence.uncertainty import Uncertainty, find_uncertainty
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.model.problem import Problem
from laplacebnn.optimize.base import Optimizer, OptimizeResult
from laplacebnn.optimize.profiles import Profile


@dataclass(frozen=True)
class FitInfo:
    """All that a Laplace posterior holds beside its quadratic expansion and its options.

    Attributes
    ----------
    history : tuple of Round
    hyperparameters_converged, weights_converged : bool
        True also where there was no search.
    optimizer : str or None
        The description of the optimiser, or None where the weights were given.
    gradient_norm : float or None
    replay_rows : Batch or None
        A few of the training rows, by which an update sees whether it forgets them.
    calibration : Calibration
    noise_dof : float
        N - gamma, if the evidence chose beta and the model has named parameters, whose intervals allow for that.
    typical_sigma : float or None
        The root mean square of the targets' known errors, if they had any. A planned measurement is taken to have it.
    reason : str or None
        Why `structure="auto"` chose what it did.
    is_validated : bool
        Whether validation rows chose alpha and beta, which an update then keeps.
    profiles : tuple of Profile
        Both sides of each of a curve's coordinates whose interval is not symmetric.
    chose_beta : bool
        Whether the evidence chose beta.
    uncertainty : Uncertainty or None
        That of the likelihood's estimated parameters, unless they are only the betas of plain Gaussian noise.
    variance_slopes : Tensor [d, K, K] or None
        The change of the named entries' covariance over a standard deviation of the spreads that the evidence chose.
    """

    history: tuple[Round, ...]
    hyperparameters_converged: bool
    weights_converged: bool = True
    optimizer: str | None = None
    gradient_norm: float | None = None
    replay_rows: Batch | None = None
    calibration: Calibration = UNCALIBRATED
    noise_dof: float = math.inf
    typical_sigma: float | None = None
    reason: str | None = None
    is_validated: bool = False
    profiles: tuple[Profile, ...] = ()
    chose_beta: bool = False
    uncertainty: Uncertainty | None = None
    variance_slopes: Tensor | None = None

    def after_search(self, optimizer: Optimizer, result: OptimizeResult) -> "FitInfo":
        """Return this record with the outcome of a search for w_MAP."""
        return replace(
            self,
            optimizer=optimizer.description,
            weights_converged=result.converged,
            gradient_norm=result.gradient_norm,
        )

    @property
    def dof(self) -> float:
        """The degrees of freedom of the named parameters' intervals."""
        matters = self.uncertainty is not None and self.uncertainty.slopes is not None
        return min(self.noise_dof, self.uncertainty.dof if self.uncertainty and matters else math.inf)

    def after_tuning(self, quadratic: LocalQuadratic, fixed: tuple[str, ...], problem: Problem | None) -> "FitInfo":
        """Return this record with the uncertainty of what the evidence chose. `problem` has all the rows, if any.

        A formula's predictions allow for that of beta by Student-t tails.
        """
        model = quadratic.model
        uncertainty = find_uncertainty(quadratic, problem, fixed) or self.uncertainty
        info = replace(self, uncertainty=uncertainty, variance_slopes=find_variance_slopes(quadratic, fixed))
        if not model.likelihood.has_beta or "beta" in fixed:
            return info
        info = replace(info, chose_beta=True)
        if not model.has_named_parameters:
            return info
        # With priors on its parameters, a curve can be fitted to so few points that none is left for the noise.
        dof = noise_dof(quadratic, fixed)
        if uncertainty is not None and uncertainty.slopes is not None:  # a limit says less than a value does
            dof = min(dof, uncertainty.dof)
        has_tails = can_calibrate(model.likelihood) and model.defaults.student_tails
        return replace(info, noise_dof=dof, calibration=Calibration(dof=dof) if has_tails else self.calibration)

    def to_state(self) -> State:
        given = {name: value for name, default in _OPTIONAL.items() if (value := getattr(self, name)) != default}
        if self.profiles:
            given["profiles"] = [list(profile) for profile in self.profiles]
        if self.uncertainty is not None:
            given["uncertainty"] = self.uncertainty.to_state()
        if self.variance_slopes is not None:
            given["variance_slopes"] = self.variance_slopes
        return given | {
            "report": {key: getattr(self, name) for name, key in _REPORT_KEYS.items()},
            "history": [list(entry) for entry in self.history],
            "recalled": None if self.replay_rows is None else _rows_to_state(self.replay_rows),
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        if not isinstance(state["report"]["calibration"], Calibration):
            raise TypeError("The calibration is not a Calibration.")
        return cls(
            history=tuple(Round(*entry) for entry in state["history"]),
            profiles=tuple(Profile(*entry) for entry in state.get("profiles", ())),
            uncertainty=Uncertainty.from_state(state["uncertainty"]) if "uncertainty" in state else None,
            variance_slopes=state.get("variance_slopes"),
            replay_rows=None if state["recalled"] is None else _rows_from_state(*state["recalled"]),
            **{name: state.get(name, default) for name, default in _OPTIONAL.items()},
            **{name: state["report"][key] for name, key in _REPORT_KEYS.items()},
        )


def noise_dof(quadratic: LocalQuadratic, fixed: tuple[str, ...]) -> float:
    """Return N - gamma if the evidence chose beta, and otherwise infinity."""
    return (
        Uncertainty.of_betas(quadratic).dof if quadratic.model.likelihood.has_beta and "beta" not in fixed else math.inf
    )


def _rows_to_state(rows: Batch) -> list[Any]:
    x, y = rows
    return [x, y.values, y.options] if y.options else [x, y.values]


def _rows_from_state(x: Any, values: Any, fields: Any = None) -> Batch:
    return Batch(x, Targets.unchecked(values, fields))


#: The fields that a state holds only where they differ from these values.
_OPTIONAL: dict[str, Any] = {
    "noise_dof": math.inf,
    "typical_sigma": None,
    "reason": None,
    "is_validated": False,
    "chose_beta": False,
}
#: The key of each field in a saved state.
_REPORT_KEYS = {
    "optimizer": "search",
    "weights_converged": "found_mode",
    "hyperparameters_converged": "settled",
    "gradient_norm": "gradient_norm",
    "calibration": "calibration",
}
