"""The kinds of member that predict one set of rows, with their weights and the scale of their target."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from laplacebnn.core.buffers import concatenate
from laplacebnn.core.devices import CPU
from laplacebnn.core.memory import batch_rows
from laplacebnn.core.random import normal
from laplacebnn.core.saving.serialize import State, UserCode, restore
from laplacebnn.estimators.deep import DeepMembers
from laplacebnn.estimators.deep_network import WIDTH
from laplacebnn.estimators.encoder import Features
from laplacebnn.estimators.evidence import EvidenceMembers
from laplacebnn.estimators.relevance import Effects
from laplacebnn.estimators.scales import SCALES, Scale
from laplacebnn.estimators.sharing import Sharing
from laplacebnn.likelihoods.gaussian import GaussianMixture, noise_scale
from laplacebnn.likelihoods.general.mixture import OutputMixture
from laplacebnn.prediction.mixture import Mixture
from laplacebnn.prediction.predictive import Chunk, Predictive
from laplacebnn.prediction.stacked import StackedPredictive


@dataclass(frozen=True)
class Stack:
    """The evidence members, and deep members or one wide network. Either kind is None if it has no weight.

    Real targets are moved by `shift` [C] times their noise's scale, which matches their mean. `sharing` is for a
    stack of new groups. The methods take the `newness` [n, columns] of the rows, as `novelty` gives it.
    """

    scale: Scale
    evidence: EvidenceMembers | None
    other: DeepMembers | EvidenceMembers | None = None
    other_weight: float = 0.0
    effects: Any = None
    shift: Tensor | None = None
    sharing: Sharing = Sharing()  # noqa: RUF009

    @classmethod
    def of(cls, scale: Scale, evidence: EvidenceMembers | None, other: Any = None, other_weight: float = 0.0) -> Self:
        """Return the stack, with no `effects` yet. A kind of member that earned no weight is not kept."""
        return cls(scale, evidence if other_weight < 1 else None, other if other_weight > 0 else None, other_weight)

    @property
    def mixture(self) -> Mixture:
        kinds = [(self.evidence, 1 - self.other_weight), (self.other, self.other_weight)]
        return Mixture(*map(list, zip(*(pair for pair in kinds if pair[1] > 0))))

    @torch.no_grad()
    def with_effects(self, x: Tensor | None, cells: Tensor, owners: Tensor) -> Self:
        """Return the stack with the kinds' effects on these rows, averaged with their weights."""
        kinds = zip(self.mixture.members, self.mixture.weights)
        weighted = [[weight * part for part in kind.effects(x, cells, owners, self.scale)] for kind, weight in kinds]
        effects = Effects(*(torch.stack(parts).sum(0) for parts in zip(*weighted)))
        if series := getattr(self.scale, "series", None):  # a row of another series is at least as far as any other
            effects.on_mean[series.levels.columns] += 2
        return replace(self, effects=effects)

    def with_average_effects(self, columns: Tensor) -> Self:
        """Return the stack in which a new value in these `columns` (a mask) matters as in the average other one."""
        on_outputs = self.effects.on_outputs
        average = on_outputs[~columns].mean(0).nan_to_num(0)
        return replace(self, effects=self.effects._replace(on_outputs=on_outputs.where(~columns[:, None], average)))

    def in_user_units(self, mixture: OutputMixture, cells: Tensor) -> OutputMixture:
        if self.shift is not None:
            assert isinstance(mixture, GaussianMixture)
            noise = mixture.average((mixture.calibration.spread * mixture.noise_variances()).sqrt())
            mixture = copy.copy(mixture)
            mixture.means = mixture.means + self.shift * noise
        return self.scale.in_user_units(mixture, cells)

    def predictive(self, features: Features, newness: Tensor, progress: bool) -> Predictive:
        """Return the distribution of the user's targets."""
        variances = newness.square() @ self.effects.on_outputs

        def finished(mixture: OutputMixture, rows: slice) -> OutputMixture:
            return self.in_user_units(mixture.widened(variances[rows]), features.cells[rows])

        predictive = self.mixture.predictive(features, progress).mapped(finished)
        return StackedPredictive([predictive], [1.0], True) if self.scale.never_negative else predictive

    def moments(self, features: Features, newness: Tensor, progress: bool, with_std: bool) -> Tensor:
        """Return the predictive's mean and perhaps its standard deviation, [n, 1 or 2, C]."""
        # Plain units are put back last, since a variance in the user's units may overflow where these two do not.
        scale, (shift, factor) = self.scale.at_unit_size()
        predictive = replace(self, scale=scale).predictive(features, newness, progress)
        mean = shift + factor * predictive.mean
        if target_range := getattr(self.scale, "range", None):
            mean = mean.clamp(*target_range.ends)
        return torch.stack([mean, noise_scale(shift, factor) * predictive.std] if with_std else [mean], 1)

    def sample_means(self, features: Features, newness: Tensor, count: int) -> Tensor:
        """Draw whole functions E[y | x, w], [n, count, C]."""
        effects = self.effects.on_outputs
        # Beside its values, a draw has a last layer for each output, and a slope for each column.
        step = batch_rows(self.scale.outputs * (4 * WIDTH + len(effects) + 32 * len(newness)), CPU)

        def draw_batch(kind: Any, count: int) -> Tensor:
            mixture = kind.sample_functions(features, count)
            offsets = newness @ (effects.sqrt() * normal(newness, count, *effects.shape))
            mixture.means = mixture.means + offsets.flatten(0, 1)
            mixture = self.in_user_units(mixture, features.cells.repeat(count, 1))
            predictive = Predictive(mixture.likelihood, [Chunk.of(mixture)], mixture.means[0, :1], False)
            return predictive.mean.view(offsets.shape)

        def draw(kind: Any, count: int) -> Tensor:
            return concatenate((draw_batch(kind, min(step, count - done)) for done in range(0, count, step)), count)

        return self.mixture.draws(count, draw).transpose(0, 1)

    def __str__(self) -> str:
        kinds = []
        if self.evidence is not None:
            kinds.append((f"{len(self.evidence.posteriors)} tuned by the evidence", 1 - self.other_weight))
        if isinstance(self.other, DeepMembers):
            modes = f", each a mixture of {self.other.form.modes}" * (self.other.form.modes > 1)
            kinds.append((f"{len(self.other.roots)} deep{modes}", self.other_weight))
        elif self.other is not None:
            kinds.append(("1 wide", self.other_weight))
        return ", ".join(kind + f" (weight {weight:.2f})" * (len(kinds) > 1) for kind, weight in kinds)

    def to_state(self) -> State:
        state: State = {"members": [], "deep": None, "wide": None}
        if self.evidence is not None:
            state["members"] = [posterior.to_state() for posterior in self.evidence.posteriors]
            state["calibration"] = self.evidence.calibration
        if isinstance(self.other, DeepMembers):
            state |= {"deep": self.other.to_state(), "deep_weight": self.other_weight}
        elif self.other is not None:
            state["wide"] = (self.other.posteriors[0].to_state(), self.other.calibration, self.other_weight)
        return state | {
            "scale": (self.scale.name, self.scale.to_state()),
            "effects": tuple(self.effects),
            "shift": self.shift,
            "sharing": tuple(self.sharing),
        }

    @classmethod
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        posteriors = [restore(member, user_code) for member in state["members"]]
        evidence = EvidenceMembers(posteriors, state["calibration"]) if posteriors else None
        other: Any = None
        weight = 0.0
        if state.get("deep"):
            other, weight = DeepMembers.from_state(state["deep"]), state["deep_weight"]
        if state.get("wide"):
            posterior, calibration, weight = state["wide"]
            other = EvidenceMembers([restore(posterior, {})], calibration)
        name, scale = state["scale"]
        return cls(
            SCALES[name].from_state(scale),
            evidence,
            other,
            weight,
            state["effects"] and Effects(*state["effects"]),
            state.get("shift"),
            Sharing(*state.get("sharing", ())),
        )
