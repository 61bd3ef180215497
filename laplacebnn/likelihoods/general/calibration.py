"""Corrections to a predictive distribution that are fitted to rows it has not seen."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from scipy import optimize

from laplacebnn.core.memory import batch_rows
from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.data.targets import Targets

if TYPE_CHECKING:
    from laplacebnn.likelihoods.general.mixture import OutputMixture


@loadable_option
@dataclass(frozen=True)
class Calibration:
    """A correction to the linearised predictive.

    Attributes
    ----------
    temperature : float
        For classes, the factor on the logits.
    spread, dof : float
        For Gaussian noise, the predictive becomes a Student-t with `dof` degrees of freedom, whose squared scale is
        `spread` times the Gaussian's variance.
    """

    temperature: float = 1.0
    spread: float = 1.0
    dof: float = math.inf

    @property
    def variance_factor(self) -> float:
        """The factor on the Gaussian's variance. A Student-t's is its squared scale times dof / (dof - 2)."""
        return self.spread / (1 - 2 / self.dof) if self.dof > 2 else math.inf

    def __str__(self) -> str:
        if self.temperature != 1:
            return f"logits times {self.temperature:.3g}"
        text = "Gaussian tails" if self.dof == math.inf else f"Student-t with {self.dof:.3g} degrees of freedom"
        if self.spread != 1:
            text += f", squared scale times {self.spread:.3g}"
        return text


UNCALIBRATED = Calibration()


class HeldOut(NamedTuple):
    """The prediction for a batch of rows that it has not seen, and their targets."""

    mixture: "OutputMixture"
    y: Targets


def calibrated(batches: Sequence[HeldOut], calibration: Calibration) -> Iterator[HeldOut]:
    """Yield the batches under `calibration`, in parts that are small enough to evaluate."""
    for mixture, y in batches:
        step = batch_rows(mixture.row_numel("log_prob"), y.device)
        for start in range(0, mixture.rows, step):
            rows = slice(start, start + step)
            part = mixture.take(rows)
            part.calibration = calibration
            yield HeldOut(part, y[rows])


def held_out_loss(batches: Sequence[HeldOut], calibration: Calibration) -> float:
    """Return the negative log-likelihood of all the batches under `calibration`, or infinity if it is NaN."""
    total = 0.0
    for mixture, y in calibrated(batches, calibration):
        total -= float((mixture.log_prob_of(y) * y.row_weights).sum(dtype=torch.float64))
    return total if math.isfinite(total) else math.inf


def minimize_on_log_scale(function: Callable[[float], float], low: float, high: float) -> tuple[float, float]:
    """Return the minimiser of `function` between two positive bounds, to a few percent, and the minimum."""
    result = optimize.minimize_scalar(
        lambda log: min(function(math.exp(log)), 1e100),
        bounds=(math.log(low), math.log(high)),
        options={"xatol": 0.03},
    )
    return math.exp(result.x), float(result.fun)
