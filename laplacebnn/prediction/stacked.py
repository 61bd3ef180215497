"""A weighted mixture of predictions that come from different kinds of model, or from different likelihoods."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from laplacebnn.core.buffers import concatenate
from laplacebnn.core.random import seeded, uniform
from laplacebnn.core.runtime import differentiable_on
from laplacebnn.core.saving.serialize import State, Stateful, UserCode
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.base import Likelihood, is_discrete
from laplacebnn.likelihoods.classification import has_separate_labels
from laplacebnn.likelihoods.general.mixture import OutputMixture, mixture_of
from laplacebnn.likelihoods.general.quadrature import invert_cdf
from laplacebnn.likelihoods.general.quantiles import as_array, mixture_quantiles, quantile_between
from laplacebnn.likelihoods.noise import NoiseLikelihood
from laplacebnn.prediction.predictive import Predictive

#: The draws from each part behind what their disagreement adds to the entropy.
DRAWS = 64


class StackedPredictive(Predictive):
    """The mixture of `parts` for the same rows, with `weights` that add up to 1.

    `stops_at_zero` is for regressors of format 2. The mass below 0 then counts as 0 in quantiles and samples, except
    in a row whose mean is over a standard deviation below 0.
    """

    kind = "stacked_predictive"

    def __init__(self, parts: Sequence[Predictive], weights: Sequence[float], stops_at_zero: bool = False) -> None:
        super().__init__(parts[0].likelihood, (), parts[0].example_output, False, parts[0].conditions)
        self._parts = parts
        self._weights = weights
        self._stops_at_zero = stops_at_zero

    def __len__(self) -> int:
        return len(self._parts[0])

    def mapped(self, function: Any) -> Predictive:
        return StackedPredictive([part.mapped(function) for part in self._parts], self._weights)

    def given(self, conditions: Mapping[str, Any]) -> Predictive:
        parts = [part.given(conditions) for part in self._parts]
        return self if parts == list(self._parts) else StackedPredictive(parts, self._weights, self._stops_at_zero)

    def shares(self) -> list[tuple[float, Iterator[OutputMixture]]]:
        return [
            (weight * share, own) for weight, part in zip(self._weights, self._parts) for share, own in part.shares()
        ]

    def cdf(self, y: Any) -> Tensor:
        below = super().cdf(y)
        if not self._stops_at_zero:
            return below
        return below.where((self._as_values(y).values >= 0) | (self.mean + self.std <= 0), 0)

    def evaluate(self, method: str, *arguments: Any, y: Targets | None = None, copies: int = 1) -> Tensor:
        with differentiable_on(self.example_output.device):
            result = self._joint_quantiles(*arguments) if method == "quantiles" else None
            if result is None:
                results = [part.evaluate(method, *arguments, y=y, copies=copies) for part in self._parts]
                result = results[0] if len(results) == 1 else self._combine(method, results, *arguments)
        if not (self._stops_at_zero and method in ("quantiles", "sample")):
            return result
        return result.clamp(min=0).where((self.mean + self.std > 0)[:, None], result)

    def _joint_quantiles(self, levels: Sequence[float]) -> Tensor | None:
        """Return the quantiles by one search over the components of all parts, or None unless each has a marginal."""
        if len(self._parts) == 1:
            return None
        weights, streams = zip(*self.shares())
        batches = _aligned(streams, lambda mixture: self._step(mixture, "quantiles", len(streams) * len(levels)))
        by_batch: Iterator[Any] = ([mixture.marginal() for mixture in batch] for batch in batches)
        first = next(by_batch)
        if None in first:
            return None
        found = (mixture_quantiles(marginals, weights, levels) for marginals in itertools.chain([first], by_batch))
        return concatenate(found, len(self)).to(self.example_output.dtype)

    def _combine(self, method: str, results: list[Tensor], *arguments: Any) -> Tensor:
        match method:
            case "log_prob_of":
                return self._log_average(results)
            case "output_variance":
                return self._average(results) + self._disagreement(lambda part: part.output_mean)
            case "variance_components":
                between = self._disagreement(lambda part: part.mean)
                return self._average(results) + torch.stack([between, 0 * between], -1)
            case "entropy" | "mutual_information":
                return self._average(results) + self._information_about_part()
            case "quantiles" if not self.likelihood.is_classification:
                return torch.stack(list(map(self._quantile, torch.stack(results).unbind(2), *arguments)), 1)
            case "sample":
                return self._pick(results)
        return self._average(results)

    def _average(self, values: Sequence[Tensor]) -> Tensor:
        return torch.stack([weight * value for weight, value in zip(self._weights, values)]).sum(0)

    def _log_average(self, log_values: Sequence[Tensor]) -> Tensor:
        # A part whose likelihood is for positive targets has NaN at a negative one.
        stacked = torch.stack(list(log_values), -1).nan_to_num(-math.inf, math.inf, -math.inf)
        return (stacked + stacked.new_tensor(self._weights).log()).logsumexp(-1)

    def _disagreement(self, mean_of: Callable[[Predictive], Tensor]) -> Tensor:
        """Return the variance between the parts' means."""
        means = [mean_of(part) for part in self._parts]
        return self._average([(mean - self._average(means)).square() for mean in means])

    def _quantile(self, of_parts: Tensor, level: float) -> Tensor:
        discrete = is_discrete(self.likelihood, self.example_output)

        def cdf(y: Tensor) -> Tensor:
            targets = Targets.unchecked(y.floor() if discrete else y, self.conditions)
            with seeded(0, y.device):
                return self._average([part.evaluate("cdf", y=targets) for part in self._parts])

        # The mixture's quantile lies between those of its parts.
        if isinstance(self.likelihood, NoiseLikelihood) and not discrete:
            low, high = as_array(of_parts.amin(0)), as_array(of_parts.amax(0))
            found = quantile_between(lambda y: as_array(cdf(torch.from_numpy(y).to(of_parts.device))), level, low, high)
            return of_parts.new_tensor(found)
        quantile = invert_cdf(cdf, level, of_parts.amin(0) - int(discrete), of_parts.amax(0), 36, discrete)
        return quantile.floor() if discrete else quantile

    def _pick(self, samples: list[Tensor]) -> Tensor:
        """Return each of the samples [N, count, ...] from a part that is drawn for it."""
        position = uniform(self.example_output, *samples[0].shape[:2])
        position = position.view(*position.shape, *[1] * (samples[0].ndim - 2))
        result = samples[0]
        for index in range(1, len(samples)):
            result = samples[index].where(position >= sum(self._weights[:index]), result)
        return result

    def _information_about_part(self) -> Tensor:
        """Return what a row's targets tell about which part they came from, [N]."""
        if self.likelihood.is_classification:
            return (self._label_entropy(self.probs) - self._average([p.entropy() for p in self._parts])).clamp(min=0)
        excess = []
        for index, part in enumerate(self._parts):
            draws = part.evaluate("sample", DRAWS, copies=4 * DRAWS).unbind(1)
            log_probs = [
                torch.stack([other.evaluate("log_prob_of", y=Targets.unchecked(y, self.conditions)) for y in draws])
                for other in self._parts
            ]
            excess.append((log_probs[index] - self._log_average(log_probs)).nanmean(0))
        return self._average(excess).clamp(min=0)

    def _label_entropy(self, probs: Tensor) -> Tensor:
        if has_separate_labels(self.likelihood):
            probs = torch.cat([probs, 1 - probs], 1)
        return torch.special.entr(probs).sum(1)

    def to_state(self) -> State:
        entries = {"parts": self._parts, "weights": self._weights, "stops_at_zero": self._stops_at_zero}
        return Stateful.to_state(self) | entries

    @classmethod
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        return cls(state["parts"], state["weights"], state["stops_at_zero"])


def _aligned(
    streams: Sequence[Iterator[OutputMixture]], most_rows: Callable[[OutputMixture], int]
) -> Iterator[list[OutputMixture]]:
    """Yield the same rows of each stream together, though their batches may end at different rows."""
    heads = [next(stream) for stream in streams]
    while heads[0] is not None:
        rows = min(1 if head.rows == 1 else min(head.rows, most_rows(head)) for head in heads)
        yield [head if head.rows == rows else head.take(slice(rows)) for head in heads]
        rests: list[Any] = [head.take(slice(rows, None)) if head.rows > rows else None for head in heads]
        heads = [rest or next(stream, None) for rest, stream in zip(rests, streams)]  # type: ignore[misc]


def by_likelihood(
    predictive: Predictive, groups: Sequence[slice], likelihoods: Sequence[Likelihood], weights: Sequence[float]
) -> Predictive:
    """Return the prediction in which each group of the components has a likelihood of its own."""

    def part(group: slice, likelihood: Likelihood) -> Predictive:
        def take(mixture: OutputMixture, rows: slice) -> OutputMixture:
            covariances = None if mixture.covariances is None else mixture.covariances[group]
            return mixture_of(likelihood, mixture.means[group], covariances, mixture.calibration)

        return predictive.mapped(take)

    return StackedPredictive(list(map(part, groups, likelihoods)), weights)
