"""The likelihood for counts or amounts that are often exactly 0."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from laplacebnn.core.random import uniform
from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.base import Likelihood, cdf_anywhere, check_uses, is_by_rows, is_discrete, match_axes
from laplacebnn.likelihoods.general.calibration import Calibration
from laplacebnn.likelihoods.general.fisher import support_of
from laplacebnn.likelihoods.general.hessian_sqrt import DiagonalSqrt, HessianSqrt
from laplacebnn.likelihoods.general.mixture import OutputMixture
from laplacebnn.likelihoods.general.quadrature import mean_and_variance
from laplacebnn.likelihoods.general.tails import TINY

#: A value that every continuous likelihood of the library allows. It stands in where a hurdle's target is 0.
INSIDE = 0.5


@loadable_option
@dataclass(frozen=True)
class ZeroInflated(Likelihood):
    """A target that is 0 with one probability for all rows, and otherwise follows another likelihood.

    Counts have further zeros of their own. A continuous likelihood has none, so the model is then a hurdle.

    Parameters
    ----------
    inner : Likelihood
        Its targets each have one output, which the network gives. Its own parameters are estimated too.
    zero_probability : float
        The fit starts from it.

    Examples
    --------
    >>> lb.ZeroInflated(lb.Poisson(), zero_probability=0.25).distribution(torch.zeros(1, 1)).mean.item()
    0.75
    """

    inner: Likelihood
    zero_probability: float = 0.1
    elementwise = True
    tuned_parameters = ("zero_probability", "noise")  # an instance has the inner one's, with "noise" for a beta
    constraints: ClassVar = {"zero_probability": constraints.unit_interval}

    def __post_init__(self) -> None:
        inner = self.inner
        if not isinstance(inner, Likelihood) or inner.is_classification or isinstance(inner, ZeroInflated):
            raise TypeError(
                f"ZeroInflated takes a likelihood of counts or amounts, such as lb.Poisson(), not {inner!r}."
            )
        if not 0 < self.zero_probability < 1:
            raise ValueError(f"zero_probability must lie strictly between 0 and 1, not {self.zero_probability!r}.")
        own = vars(self)
        own["zero_probability"] = float(self.zero_probability)
        own["tuned_parameters"] = ("zero_probability", *["noise"] * inner.has_beta, *inner.tuned_parameters)
        own["constraints"] = {**inner.constraints, **ZeroInflated.constraints}

    def hyperparameters(self) -> dict[str, Any]:
        values = self.inner.hyperparameters()
        noise = {"noise": values.pop("beta") ** -0.5} if self.inner.has_beta else {}
        return {"zero_probability": self.zero_probability} | noise | values

    def with_hyperparameters(self, values: Mapping[str, Any]) -> Self:
        values = dict(values)
        probability = values.pop("zero_probability", self.zero_probability)
        probability = probability if is_by_rows(probability) else float(probability)
        if "noise" in values and self.inner.has_beta:
            values["beta"] = values.pop("noise") ** -2
        return self._with(inner=self.inner.with_hyperparameters(values), zero_probability=probability)

    def _with(self, **attributes: Any) -> Self:
        likelihood = copy.copy(self)
        vars(likelihood).update(attributes)
        return likelihood

    def _probability(self, output: Tensor) -> Tensor:
        return torch.as_tensor(self.zero_probability, dtype=torch.float64, device=output.device)

    def _is_hurdle(self, output: Tensor) -> bool:
        own = vars(self)
        if "_has_no_counts" not in own:  # to find out takes as long as a log probability does
            own["_has_no_counts"] = not is_discrete(self.inner, output)
        return own["_has_no_counts"]

    def distribution(self, output: Tensor) -> Distribution:
        return _WithZeros(self.inner.distribution(output), self._probability(output).to(output))

    def bind(self, output: Tensor, y: Tensor) -> Likelihood:
        if self.inner.target_shape(output) != output.shape or len(self.inner.betas(output.device)) > 1:
            raise ValueError("ZeroInflated needs a likelihood with one output for each target, and at most one beta.")
        return self

    def targets(self, y: Tensor, output: Tensor) -> Tensor:
        y = match_axes(y, output.shape).to(output.dtype)
        self.inner.targets(self._for_inner(output, y), output)
        return y

    def _for_inner(self, output: Tensor, y: Tensor) -> Tensor:
        return y.where(y != 0, INSIDE) if self._is_hurdle(output) else y

    def given(self, targets: Targets) -> Likelihood:
        check_uses(self, targets, "trials", "exposure")
        return self._with(inner=self.inner.given(targets))

    def _log_parts(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log probability of a further zero, and that of y coming from the inner likelihood."""
        probability = self._probability(output)
        inner = (-probability).log1p() + self.inner.log_probs(output.double(), self._for_inner(output, y.double()))
        return probability.log(), inner

    def log_probs(self, output: Tensor, y: Tensor) -> Tensor:
        of_zero, inner = self._log_parts(output, y)
        return inner.where(y != 0, of_zero if self._is_hurdle(output) else of_zero.logaddexp(inner))

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        return ZeroInflated.log_probs(self, output, y).flatten(1).sum(1)

    def _responsibility(self, output: Tensor, y: Tensor) -> Tensor:
        """Return the probability that each target came from the inner likelihood."""
        if self._is_hurdle(output):
            return (y != 0).to(output)
        of_zero, inner = self._log_parts(output, y)
        return (inner - of_zero).sigmoid().where(y == 0, 1).to(output)

    def score(self, output: Tensor, y: Tensor) -> Tensor:
        share = self._responsibility(output, y)
        return (share * self.inner.score(output, self._for_inner(output, y))).where(share > 0, 0)

    def hessian_sqrt(self, output: Tensor, y: Tensor) -> HessianSqrt:
        inner = self.inner.hessian_sqrt(output, self._for_inner(output, y)).diagonal().view(output.shape)
        inner = inner * self.inner.betas(output.device).to(output)
        if self._is_hurdle(output):
            return DiagonalSqrt(inner.where(y != 0, 0).sqrt())
        # The Fisher information: the inner one's, less what is lost by not knowing where a zero came from.
        zeros = torch.zeros_like(output)
        of_zero, of_inner = self._log_parts(output, zeros)
        lost = of_inner.exp() * (of_zero - of_inner).sigmoid()
        information = (1 - self._probability(output)) * inner - lost * self.inner.score(output, zeros).square()
        return DiagonalSqrt(information.clamp(min=0).sqrt().to(output))

    def cdf(self, output: Tensor, y: Tensor) -> Tensor:
        probability = self._probability(output)
        return probability * (y >= 0) + (1 - probability) * cdf_anywhere(self.inner, output, y)

    def log_tail(self, output: Tensor, y: Tensor, upper: Tensor) -> Tensor:
        probability = self._probability(output)
        inner = (-probability).log1p() + self.inner.log_tail(output, self._for_inner(output, y), upper)
        if self._is_hurdle(output):  # then all of the inner one lies above 0
            inner = inner.where(y != 0, (1 - probability).where(upper, TINY).log())
        return inner.logaddexp(probability.log()).where((y <= 0).where(upper, y >= 0), inner)

    def predictive(self, means: Tensor, covariances: Tensor | None, calibration: Calibration) -> OutputMixture:
        return _MixtureWithZeros(self, means, covariances, calibration)


class _WithZeros(Distribution):
    """A distribution whose draws become 0 with some probability. The likelihood has its own density."""

    arg_constraints: ClassVar = {}

    def __init__(self, inner: Distribution, probability: Tensor) -> None:
        super().__init__(inner.batch_shape, validate_args=False)
        self._inner = inner
        self._probability = probability

    @property
    def support(self) -> Any:
        support = support_of(self._inner)
        return support if support is not None and support.is_discrete else constraints.real

    @property
    def mean(self) -> Tensor:
        return (1 - self._probability) * mean_and_variance(self._inner, self._probability.device)[0]

    @property
    def variance(self) -> Tensor:
        mean, variance = mean_and_variance(self._inner, self._probability.device)
        return (1 - self._probability) * (variance + self._probability * mean.square())

    def sample(self, sample_shape: Any = ()) -> Tensor:
        draws = self._inner.sample(sample_shape)
        return draws * (uniform(self._probability, *draws.shape) >= self._probability)


class _MixtureWithZeros(OutputMixture):
    def quantile(self, level: float) -> Tensor:
        """Bisection only comes near the jump at 0, and an interval must hold that value itself."""
        zeros = torch.zeros_like(self.means[0], dtype=torch.float64)
        below, up_to = (self.cdf(self._as_targets(values)) for values in (zeros - TINY, zeros))
        return super().quantile(level).where((level <= below) | (level > up_to), 0)
