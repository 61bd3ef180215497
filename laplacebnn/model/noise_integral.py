"""Integrating an estimated beta out of the log joint, under a prior that is flat in its logarithm."""

import math
from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor

from laplacebnn.core.errors import warn
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.model.model import Model

#: Maps the log-likelihood [S] at the estimated beta to that without beta, and to its derivative by the first.
Integral: TypeAlias = Callable[[Tensor], tuple[Tensor, Tensor]]


def beta_integral(model: Model, statistics: LossStatistics, has_minibatches: bool) -> Integral | None:
    """Return the integral over beta, given the statistics at the mode, or None if a step sees only some rows."""
    likelihood = model.likelihood
    dof = model.noise_dof
    if has_minibatches or not statistics.hold_at_any_beta:
        if dof < 10:  # holding beta then narrows a 95% interval by more than an eighth
            warn(
                f"beta is held at its estimate from only {dof:.1f} degrees of freedom, so the intervals are too "
                "narrow. Leave batch_size out, or give the noise level."
            )
        return None
    count = float(statistics.count)
    at_no_error = float(model.betas @ statistics.total) - float(likelihood.error(statistics))
    # The prior's level is such that ln Z stays that of the estimated beta, and so comparable with Laplace's.
    level = math.lgamma(count / 2) - math.lgamma(dof / 2) - (count - dof) / 2 * math.log(dof / 2)

    def integrate(log_likelihood: Tensor) -> tuple[Tensor, Tensor]:
        squares = (at_no_error - log_likelihood).clamp(min=1e-6 * dof)
        return at_no_error - dof / 2 + level - count / 2 * (2 * squares / dof).log(), count / 2 / squares

    return integrate
