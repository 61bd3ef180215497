"""Corrections to a predictive distribution that are fitted to rows it has not seen."""

import math
from dataclasses import dataclass

from laplacebnn.core.saving.serialize import loadable_option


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
