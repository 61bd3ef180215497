"""The record of how a Laplace fit went."""

from dataclasses import dataclass, replace
from typing import Any, Self

from laplacebnn.core.serialize import State
from laplacebnn.data.batch import Batch
from laplacebnn.data.targets import Targets, assemble, given_fields
from laplacebnn.laplace.evidence import Round
from laplacebnn.likelihoods.calibration import UNCALIBRATED, Calibration
from laplacebnn.optimize.base import Optimizer, OptimizeResult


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
    """

    history: tuple[Round, ...]
    hyperparameters_converged: bool
    weights_converged: bool = True
    optimizer: str | None = None
    gradient_norm: float | None = None
    replay_rows: Batch | None = None
    calibration: Calibration = UNCALIBRATED

    def after_search(self, optimizer: Optimizer, result: OptimizeResult) -> "FitInfo":
        """Return this record with the outcome of a search for w_MAP."""
        return replace(
            self,
            optimizer=optimizer.description,
            weights_converged=result.converged,
            gradient_norm=result.gradient_norm,
        )

    def to_state(self) -> State:
        return {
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
            replay_rows=None if state["recalled"] is None else _rows_from_state(*state["recalled"]),
            **{name: state["report"][key] for name, key in _REPORT_KEYS.items()},
        )


def _rows_to_state(rows: Batch) -> list[Any]:
    x, y = rows
    return [x, y.values, given_fields(y)] if isinstance(y, Targets) else [x, y]


def _rows_from_state(x: Any, values: Any, fields: Any = None) -> Batch:
    return Batch(x, assemble(values, fields) if fields else values)


#: The key of each field in a saved state.
_REPORT_KEYS = {
    "optimizer": "search",
    "weights_converged": "found_mode",
    "hyperparameters_converged": "settled",
    "gradient_norm": "gradient_norm",
    "calibration": "calibration",
}
