"""The deep members: networks stopped early, each with a Laplace posterior over its last layer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Self

import torch
from torch import Tensor

from laplacebnn.core.buffers import concatenate
from laplacebnn.core.memory import batch_rows, check_memory
from laplacebnn.core.random import integers, normal
from laplacebnn.core.saving.serialize import State
from laplacebnn.curvature.jacobians.blocks import DenseBlock, Jacobian, LayerBlock
from laplacebnn.estimators.deep_network import BATCH, DeepNetworks
from laplacebnn.estimators.encoder import Features
from laplacebnn.estimators.forms import FORMS, Form, OneMode
from laplacebnn.estimators.level_effects import LevelEffects
from laplacebnn.estimators.relevance import Effects, changes_in, shuffle_effects
from laplacebnn.estimators.scales import Scale
from laplacebnn.likelihoods.general.calibration import Calibration
from laplacebnn.likelihoods.general.mixture import OutputMixture
from laplacebnn.prediction.measurements import Measurements, expected_directions
from laplacebnn.prediction.predictive import KEPT_BYTES, Chunk, Predictive
from laplacebnn.prediction.sums import Pull


@dataclass(frozen=True)
class DeepMembers:
    """The fitted deep members, which predict standardised targets.

    Attributes
    ----------
    roots : Tensor [K, C, WIDTH + 1, WIDTH + 1]
        For each member and target, R with RR' the covariance of the last layer's weights and bias for its location.
    """

    networks: DeepNetworks
    roots: Tensor
    form: Form
    calibration: Calibration
    levels: Sequence[LevelEffects] = ()

    def in_batches(self, x: Tensor, cells: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield the last layer's inputs, the outputs with the levels' effects, and the variances of those."""
        for own, (hidden, output) in zip(cells.split(BATCH), self.networks.in_batches(x)):
            variances = output.new_zeros(*output.shape[:2], self.roots.shape[1])
            for means, of_column in (levels.at(own) for levels in self.levels):
                output = self.form.shifted(output, means)
                variances += of_column
            yield hidden, output, variances

    def outputs(self, x: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Return the members' outputs [K, n, O], and the variances [K, n, C] of their locations."""
        if len(x) <= BATCH:
            [(hidden, output, of_levels)] = self.in_batches(x, cells)
            return output, self._variances(hidden) + of_levels
        outputs = x.new_empty(len(self.roots), len(x), self.networks.parameters["bias 3"].shape[-1])
        variances = x.new_empty(len(self.roots), len(x), self.roots.shape[1])
        for start, (hidden, output, of_levels) in zip(range(0, len(x), BATCH), self.in_batches(x, cells)):
            outputs[:, start : start + BATCH] = output
            variances[:, start : start + BATCH] = self._variances(hidden) + of_levels
        return outputs, variances

    def _variances(self, hidden: Tensor) -> Tensor:
        """Return the variances [K, n, C] that the last layer gives the locations, given its inputs."""
        return torch.stack([(hidden @ root).square().sum(2) for root in self.roots.unbind(1)], 2)

    def predictive(self, features: Features, progress: bool) -> Predictive:
        """Return the distribution of the targets. Rows beyond `KEPT_BYTES` are computed whenever they are needed."""

        def mixture(x: Tensor, cells: Tensor) -> OutputMixture:
            return self.form.mixture(*self.outputs(x, cells), self.calibration)

        row_numel = 4 * self.form.modes * self.roots.shape[:2].numel()
        step = batch_rows(4 * row_numel, features.x.device)
        kept = max(1, KEPT_BYTES // (8 * row_numel * step))
        batches = list(zip(features.x.split(step), features.cells.split(step)))
        chunks = [Chunk.of(mixture(*batch)) for batch in batches[:kept]]
        chunks += [Chunk(len(batch[0]), partial(mixture, *batch)) for batch in batches[kept:]]
        return Predictive(self.form.likelihood, chunks, chunks[0].mixture().means[0, :1], progress)

    @property
    def count(self) -> int:
        return len(self.roots)

    def tangent(self, features: Features) -> tuple[OutputMixture, Pull]:
        """Return a batch's mixture, and the map to gradients by each member's whitened last layer and effects."""
        hidden, output, of_levels = (torch.cat(own, 1) for own in zip(*self.in_batches(features.x, features.cells)))

        def pull(slopes: Tensor) -> Tensor:
            parts = [torch.einsum("qkci,kcij->qkcj", slopes.mT @ hidden, self.roots)]
            for levels in self.levels:
                index = features.cells[:, levels.column].long() % levels.variances.shape[1]
                sums = slopes.new_zeros(len(slopes), *levels.variances.shape).index_add_(2, index, slopes)
                parts.append(sums * levels.variances.sqrt())
            return torch.cat([part.flatten(2) for part in parts], 2)

        return self.form.mixture(output, self._variances(hidden) + of_levels, self.calibration), pull

    def solve(self, gradients: Tensor) -> Tensor:
        return self.calibration.variance_factor * gradients

    def sample_functions(self, features: Features, count: int) -> OutputMixture:
        """Draw whole functions, and return the distribution of the targets under each in turn, as `count` n rows."""
        rows, outputs = len(features.x), self.roots.shape[1]
        spread = math.sqrt(self.calibration.variance_factor)
        members = integers(len(self.roots), count, device=features.x.device)
        shifts = spread * normal(self.roots, count, outputs, self.roots.shape[-1])
        draws_of = [(members == member).nonzero()[:, 0] for member in range(len(self.roots))]
        own_shifts = [torch.einsum("cij,scj->sci", roots, shifts[own]) for roots, own in zip(self.roots, draws_of)]
        offsets = self.roots.new_zeros(count, rows, outputs)
        for levels in self.levels:
            seen, index = features.cells[:, levels.column].unique(return_inverse=True)
            stds = spread * levels.variances[:, seen.long()][members].sqrt()
            offsets = offsets + (stds * normal(offsets, *stds.shape))[:, index]

        def values(hidden: Tensor, of_all: Tensor) -> Tensor:
            moves = of_all.new_empty(count, hidden.shape[1], outputs)
            for inputs, own, shift in zip(hidden, draws_of, own_shifts):
                moves[own] = (shift @ inputs.T).mT
            return self.form.shifted(of_all[members], moves).transpose(0, 1)

        batches = self.in_batches(features.x, features.cells)
        output = concatenate((values(*batch[:2]) for batch in batches), rows).transpose(0, 1)
        output = self.form.shifted(output, offsets).flatten(0, 1)[None]
        return self.form.mixture(output, output.new_zeros(1, count * rows, outputs), self.calibration)

    def measurements(self, features: Features) -> list[tuple[float, Measurements]]:
        """Return the measurements of one linear model that has the covariance of the members' mixture.

        Its weights are every member's last layer, and then a standard normal factor on each member's departure from
        their mean. The Jacobian by the last layers stays an outer product, which is C times smaller than its entries.
        """
        x = features.x
        members, outputs, size = self.roots.shape[:3]
        row_numel = 2 * members * size + outputs * (members + 8 * outputs)
        check_memory(8 * len(x) * row_numel, x.device, f"The Jacobian of {len(x):,} rows", "Pass fewer.")
        of_layers = torch.arange(outputs * members * size).view(outputs, -1)
        of_members = of_layers.numel() + torch.arange(members)[None]
        jacobians = []
        covariances = []
        for hidden, output, _ in self.in_batches(x, features.cells):
            summary = self.form.summary(output)
            mean = summary[..., :outputs]
            if self.form.has_noise:
                directions = summary[..., outputs:].mean(0).reciprocal().diag_embed()
            else:
                directions = expected_directions(self.form.likelihood, mean.mean(0), None)
            between = directions @ (mean - mean.mean(0)).permute(1, 2, 0) / math.sqrt(members)
            layers = LayerBlock(of_layers, hidden.transpose(0, 1).flatten(1)[:, None], directions[:, :, None])
            jacobians.append(Jacobian([layers, DenseBlock(of_members, between[:, :, None])], *directions.shape[:2]))
            within = directions * self._variances(hidden).mean(0)[:, None] @ directions.mT
            covariances.append(within + between @ between.mT)
        layer_covariances = self.roots @ self.roots.mT / members

        def solve(vectors: Tensor) -> Tensor:
            layers = vectors[:, :-members].unflatten(1, (outputs, members, size))
            solved = torch.einsum("kcij,sckj->scki", layer_covariances, layers)
            return torch.cat([solved.flatten(1), vectors[:, -members:]], 1)

        return [(1.0, Measurements(jacobians, torch.cat(covariances), solve))]

    def effects(self, x: Tensor, cells: Tensor, owners: Tensor, scale: Scale) -> Effects:
        networks = self.networks.to(torch.float32)
        inputs = networks.first_inputs(networks.scaled(x))
        first_layer = networks.first_layer(inputs)

        def outputs(first_layer: Tensor) -> Tensor:
            return networks.last_layer(networks.last_inputs(first_layer))

        def rest(first_layer: Tensor) -> Tensor:
            return self.form.summary(outputs(first_layer)).mean(0)

        layer = (first_layer, networks.parameters["weight 1"])
        effects = shuffle_effects(
            inputs, *layer, rest, owners[networks.used[networks.features_of_inputs]], cells.shape[1], scale
        )
        for levels in self.levels:  # an unknown level has its prior variance already, so only the relevance grows
            means = levels.at(cells)[0]
            own, moved = (
                self.form.summary(self.form.shifted(outputs(first_layer), offsets)).mean(0)
                for offsets in (means, means.roll(1, 1))
            )
            effects.on_mean[levels.column] += changes_in(moved, own, scale)[0]
        # They are added to a variance that the calibration multiplies, and are no part of what that found too small.
        return effects._replace(on_outputs=effects.on_outputs / max(1.0, self.calibration.spread))

    # Saving

    def to_state(self) -> State:
        form = (type(self.form).__name__, dict(vars(self.form)))
        return vars(self) | {
            "networks": {entry.name: getattr(self.networks, entry.name) for entry in fields(self.networks)},
            "form": form,
            "levels": list(map(tuple, self.levels)),
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        networks = DeepNetworks.from_state(state["networks"])
        if "form" in state:
            form = FORMS[state["form"][0]](**state["form"][1])
        else:
            has_noise = networks.parameters["bias 3"].shape[-1] > state["roots"].shape[1]
            form = (OneMode if has_noise else Form)(state["likelihood"])
        levels = [LevelEffects(*own) for own in state.get("levels", ())]
        return cls(networks, state["roots"], form, state["calibration"], levels)
