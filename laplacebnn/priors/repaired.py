"""Subclasses that stand in for those of torch's classes which would fail as part of a prior."""

import math
from typing import Any

import torch
from torch import Tensor, distributions

from laplacebnn.priors.ranges import range_of

TorchInverse: Any = type(distributions.ExpTransform().inv)
#: Older releases of torch lack it.
TorchGeneralizedPareto: Any = getattr(distributions, "GeneralizedPareto", distributions.Distribution)


class Inverse(TorchInverse):
    """The inverse of a transform. torch's forgets what it inverts when it is copied or pickled."""

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))


class GeneralizedPareto(TorchGeneralizedPareto):
    """torch's has a density only in the default dtype."""

    def log_survival_function(self, value: Tensor) -> Tensor:
        z = (value - self.loc) / self.scale
        is_exponential = self.concentration == 0
        concentration = self.concentration.where(~is_exponential, 1)
        return -z.where(is_exponential, torch.log1p(concentration * z) / concentration)

    def log_prob(self, value: Tensor) -> Tensor:
        return (1 + self.concentration) * self.log_survival_function(value) - self.scale.log()


class MixtureSameFamily(distributions.MixtureSameFamily):
    """A mixture in which each component counts only within its own range. torch's extends their formulas beyond it."""

    def log_prob(self, value: Tensor) -> Tensor:
        value, low, high = self._by_component(value)
        inside = (low <= value) & (value <= high)
        terms = self.component_distribution.log_prob(value.where(inside, value.detach()))  # no NaN in the gradient
        terms = terms.where(inside.reshape(*terms.shape, -1).all(-1), -math.inf)
        return (terms + self.mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)

    def cdf(self, value: Tensor) -> Tensor:
        value, low, high = self._by_component(value)
        shares = self.component_distribution.cdf(value).where(value > low, 0).where(value < high, 1)
        return (shares * self.mixture_distribution.probs).sum(-1)

    def _by_component(self, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        low, high = range_of(self.component_distribution, value.device)
        return value.unsqueeze(-1 - len(self.event_shape)), low, high
