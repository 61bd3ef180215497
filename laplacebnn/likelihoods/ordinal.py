"""The likelihood for ratings on an ordered scale."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution
from torch.nn import functional

from laplacebnn.core.errors import check_count
from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.data.target_options import refuse
from laplacebnn.likelihoods.base import Likelihood, match_axes
from laplacebnn.likelihoods.general.calibration import Calibration
from laplacebnn.likelihoods.general.coordinates import Rising
from laplacebnn.likelihoods.general.hessian_sqrt import DiagonalSqrt, HessianSqrt
from laplacebnn.likelihoods.general.mixture import OutputMixture
from laplacebnn.likelihoods.general.tails import log1m_exp

#: It stands for the infinite cuts below the first level and above the last, and keeps the gradients finite.
FAR = 1e30


@loadable_option
@dataclass(frozen=True)
class Ordinal(Likelihood):
    """Ratings from 0 to levels - 1, with P(y <= k) = sigmoid(cut[k + 1] - output): the proportional odds model.

    The cuts take the place of an intercept, so give a curve none. A prediction's `probs` are those of the levels.

    Parameters
    ----------
    levels : int
    cut : sequence of float, optional
        The levels - 1 rising cuts from which the fit starts. By default they make the levels equally likely.

    Examples
    --------
    >>> lb.Ordinal(4).distribution(torch.zeros(1, 1)).probs.flatten().tolist()
    [0.25, 0.25, 0.25, 0.25]
    """

    levels: int
    cut: Any = None
    elementwise = True
    tuned_parameters = ("cut",)
    constraints: ClassVar = {"cut": Rising()}

    def __post_init__(self) -> None:
        check_count("levels", self.levels, minimum=2)
        object.__setattr__(self, "levels", int(self.levels))
        even = [math.log(level / (self.levels - level)) for level in range(1, self.levels)]
        object.__setattr__(self, "cut", tuple(map(float, even if self.cut is None else self.cut)))
        if len(self.cut) != self.levels - 1:
            raise ValueError(f"{self.levels} levels have {self.levels - 1} cuts, but cut has {len(self.cut)}.")
        self.hyperparameters()  # refuses cuts that do not rise

    def _cuts(self, output: Tensor) -> Tensor:
        """Return the cuts [..., levels + 1] below and above every level."""
        cuts = torch.as_tensor(self.cut, dtype=torch.float64, device=output.device)
        return functional.pad(functional.pad(cuts, (1, 0), value=-FAR), (0, 1), value=FAR)

    def _around(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cuts below and above each rating, less its output."""
        cuts = self._cuts(output).expand(*y.shape, -1)
        levels = y.long()
        below, above = cuts.gather(-1, torch.stack([levels, levels + 1], -1).clamp(0, self.levels)).unbind(-1)
        return below - output, above - output

    def distribution(self, output: Tensor) -> Distribution:
        cuts = self._cuts(output) - output[..., None]
        return _Ratings(logits=_log_between(cuts[..., :-1], cuts[..., 1:]).to(output.dtype), validate_args=False)

    def targets(self, y: Tensor, output: Tensor) -> Tensor:
        y = match_axes(y, output.shape).to(output.dtype)
        refuse(
            (y < 0) | (y >= self.levels) | (y != y.floor()),
            f"Ordinal({self.levels}) takes the levels 0 to {self.levels - 1}, but y holds another value at {{}}. "
            "Number the levels from 0, so subtract 1 from a scale that starts at 1.",
        )
        return y

    def log_probs(self, output: Tensor, y: Tensor) -> Tensor:
        return _log_between(*self._around(output, y))

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        return Ordinal.log_probs(self, output, y).flatten(1).sum(1)

    def score(self, output: Tensor, y: Tensor) -> Tensor:
        below, above = self._around(output, y)
        return (below.sigmoid() - (-above).sigmoid()).to(output.dtype)

    def hessian_sqrt(self, output: Tensor, y: Tensor) -> HessianSqrt:
        """Return the observed curvature, which is always positive, and with which a shift of all cuts costs nothing."""
        below, above = (cut.sigmoid() * (-cut).sigmoid() for cut in self._around(output, y))
        return DiagonalSqrt((below + above).sqrt().to(output.dtype))

    def cdf(self, output: Tensor, y: Tensor) -> Tensor:
        return self._around(output, y.floor())[1].sigmoid()

    def log_tail(self, output: Tensor, y: Tensor, upper: Tensor) -> Tensor:
        below, above = self._around(output, y)
        return functional.logsigmoid((-below).where(upper, above))

    def predictive(self, means: Tensor, covariances: Tensor | None, calibration: Calibration) -> OutputMixture:
        return _RatingMixture(self, means, covariances, calibration)


def _log_between(below: Tensor, above: Tensor) -> Tensor:
    """Return ln(sigmoid(above) - sigmoid(below)), with no cancellation."""
    return functional.logsigmoid(above) + functional.logsigmoid(-below) + log1m_exp((below - above).clamp(min=-700))


class _Ratings(distributions.Categorical):
    """Classes that are numbers, and so have moments."""

    @property
    def _levels(self) -> Tensor:
        return torch.arange(self.probs.shape[-1], device=self.probs.device).to(self.probs)

    @property
    def mean(self) -> Tensor:
        return self.probs @ self._levels

    @property
    def variance(self) -> Tensor:
        return (self.probs * (self._levels - self.mean[..., None]).square()).sum(-1)


class _RatingMixture(OutputMixture):
    likelihood: Ordinal
    by_quadrature = (*OutputMixture.by_quadrature, "probs")

    def row_numel(self, method: str) -> int:
        return super().row_numel(method) * self.likelihood.levels

    def probs(self) -> Tensor:
        """Return [n, levels], or [n, C, levels] for several ratings in a row."""
        outputs, weights = self._quadrature_rule()
        ratings: Any = self._distribution(outputs)
        return torch.tensordot(weights, ratings.probs.unflatten(0, (len(outputs), -1)), 1).squeeze(1)
