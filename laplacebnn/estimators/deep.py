"""The deep members: networks stopped early, each with a Laplace posterior over its last layer."""

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import Self

import torch
from torch import Tensor

from laplacebnn.calibration.fitting import HeldOut, calibrate, held_out_loss, minimize_on_log_scale
from laplacebnn.core.buffers import concatenate
from laplacebnn.core.memory import batch_rows, check_memory
from laplacebnn.core.random import integers, normal
from laplacebnn.core.saving.serialize import State
from laplacebnn.curvature.jacobians.blocks import DenseBlock, Jacobian, LayerBlock
from laplacebnn.estimators.deep_network import BATCH, MEMBERS, DeepNetworks
from laplacebnn.estimators.deep_training import Folds, train
from laplacebnn.estimators.relevance import Effects, shuffle_effects
from laplacebnn.estimators.rows import Rows
from laplacebnn.estimators.scales import Scale, noise_std
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.general.mixture import OutputMixture, mixture_of
from laplacebnn.likelihoods.negative_binomial import NegativeBinomial
from laplacebnn.prediction.measurements import Measurements, expected_directions
from laplacebnn.prediction.predictive import KEPT_BYTES, Chunk, Predictive

#: The log of the noise is shrunk towards its mean by the best of these factors. At 0 it is the same on every row.
NOISE_EXPONENTS = (0.0, 0.4, 0.7, 1.0, 1.25)
TEMPERATURES = (0.3, 3.0)
#: Well-separated classes leave hardly any curvature, so the best of these factors narrows the last layer's posterior.
COVARIANCE_FACTORS = (1.0, 0.1, 0.01, 0.001)
#: The squared scale is multiplied by 1 - `_chance_share` to this power, and that share is at most `MOST_CHANCE`.
NARROWING = 1.5
MOST_CHANCE = 0.5


@dataclass(frozen=True)
class DeepMembers:
    """The fitted deep members, which predict standardised targets.

    Attributes
    ----------
    roots : Tensor [K, C, WIDTH + 1, WIDTH + 1]
        For each member and output, R with RR' the covariance of the last layer's weights and bias.
    """

    networks: DeepNetworks
    roots: Tensor
    likelihood: Likelihood
    calibration: Calibration

    @classmethod
    def fit(
        cls, rows: Rows, scale: Scale, steps: int, scored: Tensor, calibrated: bool, progress: bool
    ) -> tuple[Self, Tensor]:
        """Return the members, and the log density of each of the `scored` rows under the one that left it out."""
        folds = Folds.of(rows)
        networks = train(rows, scale, folds, steps, progress).to(torch.float64)
        members = cls(networks, _last_layer_roots(networks, rows, scale, folds), scale.likelihood, UNCALIBRATED)
        y = rows.y[scored]
        own = (folds.of_row[scored][None], torch.arange(len(scored)))
        outputs, variances = members.outputs(rows.x[scored])
        output = outputs[own]
        variance = variances[own]
        likelihood = scale.likelihood
        roots = members.roots

        def held_out(likelihood: Likelihood, output: Tensor, variance: Tensor) -> list[HeldOut]:
            return [HeldOut(_mixture(likelihood, output, variance), y)]

        def least_loss(output: Tensor, variance: Tensor) -> float:
            return calibrate(held_out(likelihood, output, variance), TEMPERATURES)[1]

        if scale.has_noise:
            centre = output[0, :, scale.outputs :].mean(0)
            # A varying noise must pay for the one parameter that it adds, as in Akaike's criterion.
            exponent = min(NOISE_EXPONENTS, key=lambda e: least_loss(_shrunk(output, e, centre), variance) + (e > 0))
            output = _shrunk(output, exponent, centre)
            networks.parameters["weight 3"] = _shrunk(networks.parameters["weight 3"], exponent, 0 * centre)
            networks.parameters["bias 3"] = _shrunk(networks.parameters["bias 3"], exponent, centre)
        if likelihood.is_classification:
            factor = min(COVARIANCE_FACTORS, key=lambda factor: least_loss(output, factor * variance))
            roots = math.sqrt(factor) * roots
            variance = factor * variance
        if isinstance(likelihood, NegativeBinomial):

            def loss_at(dispersion: float) -> float:
                return held_out_loss(held_out(NegativeBinomial(dispersion), output, variance), UNCALIBRATED)

            likelihood = NegativeBinomial(minimize_on_log_scale(loss_at, 0.01, 1e4)[0])
        calibration = calibrate(held_out(likelihood, output, variance), TEMPERATURES)[0] if calibrated else UNCALIBRATED
        log_densities = _mixture(likelihood, output, variance, calibration).log_prob_of(y)
        if calibrated and scale.has_noise:
            # One member's error includes its chance departure from the others. Their average is free of that, and
            # their mixture adds it to the variance once more.
            factor = 1 - _chance_share(outputs, rows.take(scored), folds.training_weight[:, scored] > 0)
            calibration = replace(calibration, spread=calibration.spread * factor**NARROWING)
            log_densities -= y.is_measured.sum(1) * math.log(factor) / 2
        return cls(networks, roots, likelihood, calibration), log_densities

    def outputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the members' outputs [K, n, ...], and the variances [K, n, C] of the first C."""
        outputs = x.new_empty(len(self.roots), len(x), self.networks.parameters["bias 3"].shape[-1])
        variances = x.new_empty(len(self.roots), len(x), self.roots.shape[1])
        for start, (hidden, output) in zip(range(0, len(x), BATCH), self.networks.in_batches(x)):
            outputs[:, start : start + BATCH] = output
            variances[:, start : start + BATCH] = self._variances(hidden)
        return outputs, variances

    def _variances(self, hidden: Tensor) -> Tensor:
        """Return the variances [K, n, C] of the outputs, given the last layer's inputs."""
        return torch.stack([(hidden @ root).square().sum(2) for root in self.roots.unbind(1)], 2)

    def predictive(self, x: Tensor, progress: bool) -> Predictive:
        """Return the distribution of the targets. Rows beyond `KEPT_BYTES` are computed whenever they are needed."""

        def mixture(rows: Tensor) -> OutputMixture:
            return _mixture(self.likelihood, *self.outputs(rows), self.calibration)

        row_numel = 4 * self.roots.shape[:2].numel()
        step = batch_rows(4 * row_numel, x.device)
        kept = max(1, KEPT_BYTES // (8 * row_numel * step))
        batches = x.split(step)
        chunks = [Chunk.of(mixture(rows)) for rows in batches[:kept]]
        chunks += [Chunk(len(rows), partial(mixture, rows)) for rows in batches[kept:]]
        return Predictive(self.likelihood, chunks, chunks[0].mixture().means[0, :1], progress)

    def sample_functions(self, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Draw whole functions [count, n, C], and return them with the variance of the noise on each value."""
        outputs = self.roots.shape[1]
        members = integers(len(self.roots), count, device=x.device)
        shifts = normal(self.roots, count, outputs, self.roots.shape[-1]) * math.sqrt(self.calibration.variance_factor)
        draws_of = [(members == member).nonzero()[:, 0] for member in range(len(self.roots))]
        own_shifts = [torch.einsum("cij,scj->sci", roots, shifts[own]) for roots, own in zip(self.roots, draws_of)]

        def values(hidden: Tensor, of_all: Tensor) -> Tensor:
            output = of_all[members]
            for inputs, own, shift in zip(hidden, draws_of, own_shifts):
                output[own, :, :outputs] += (shift @ inputs.T).mT
            return output.transpose(0, 1)

        output = concatenate(starmap(values, self.networks.in_batches(x)), len(x)).transpose(0, 1)
        return output[..., :outputs], self.calibration.variance_factor * noise_std(output[..., -outputs:]).square()

    def measurements(self, x: Tensor) -> list[tuple[float, Measurements]]:
        """Return the measurements of one linear model that has the covariance of the members' mixture.

        Its weights are every member's last layer, and then a standard normal factor on each member's departure from
        their mean. The Jacobian by the last layers stays an outer product, which is C times smaller than its entries.
        """
        members, outputs, size = self.roots.shape[:3]
        row_numel = 2 * members * size + outputs * (members + 8 * outputs)
        check_memory(8 * len(x) * row_numel, x.device, f"The Jacobian of {len(x):,} rows", "Pass fewer.")
        of_layers = torch.arange(outputs * members * size).view(outputs, -1)
        of_members = of_layers.numel() + torch.arange(members)[None]
        jacobians = []
        covariances = []
        for hidden, output in self.networks.in_batches(x):
            mean = output[..., :outputs]
            if output.shape[-1] > outputs:
                directions = noise_std(output[..., outputs:]).mean(0).reciprocal().diag_embed()
            else:
                directions = expected_directions(self.likelihood, mean.mean(0), None)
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

    def effects(self, x: Tensor, owners: Tensor, columns: int, scale: Scale) -> Effects:
        networks = self.networks.to(torch.float32)
        inputs = networks.first_inputs(networks.scaled(x))

        def rest(first_layer: Tensor) -> Tensor:
            output = networks.last_layer(networks.last_inputs(first_layer))
            if scale.has_noise:
                output[..., scale.outputs :] = noise_std(output[..., scale.outputs :])
            return output.mean(0)

        layer = (networks.first_layer(inputs), networks.parameters["weight 1"])
        return shuffle_effects(inputs, *layer, rest, owners[networks.features_of_inputs], columns, scale)

    # Saving

    def to_state(self) -> State:
        return vars(self) | {"networks": dict(vars(self.networks))}

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(DeepNetworks(**state["networks"]), state["roots"], state["likelihood"], state["calibration"])


def _chance_share(output: Tensor, rows: Rows, trained: Tensor) -> float:
    """Return the share of a member's squared error that is variance between members, on rows that they `trained` on."""
    mean, log_std = output.chunk(2, -1)
    counts = trained[..., None] * rows.y.is_measured / trained.sum(0)[:, None]
    residuals = (rows.y.values - mean) / noise_std(log_std).mean(0)
    squares = (counts * residuals.square()).sum(0)
    between = (squares - (counts * residuals).sum(0).square()) * (MEMBERS - 1) / (MEMBERS - 2)
    # An outlier is the same for all members, and would swamp the sums.
    weight = rows.y.row_weights[:, None] / (squares + 4 * squares[squares > 0].median())
    return float(((weight * between).sum() / (weight * squares).sum()).nan_to_num(0).clamp(max=MOST_CHANCE))


def _mixture(
    likelihood: Likelihood, output: Tensor, variance: Tensor, calibration: Calibration = UNCALIBRATED
) -> OutputMixture:
    """Return the distribution of the targets, given the result of `DeepMembers.outputs`."""
    count = variance.shape[-1]
    mixture = mixture_of(likelihood, output[..., :count], variance[..., None, None], calibration)
    if output.shape[-1] > count:
        mixture.betas = noise_std(output[..., count:]) ** -2
    return mixture


def _shrunk(output: Tensor, exponent: float, centre: Tensor) -> Tensor:
    """Return outputs [..., 2 C] whose last C, the logs of the noise, are `exponent` times as far from `centre`."""
    mean, log_std = output.chunk(2, -1)
    return torch.cat([mean, centre + exponent * (log_std - centre)], -1)


def _last_layer_roots(networks: DeepNetworks, rows: Rows, scale: Scale, folds: Folds) -> Tensor:
    """Return `DeepMembers.roots`, from each member's own rows. Each output's alpha is chosen by the evidence.

    These are the posteriors that `Laplace(optimizer=None)` gives for K C linear models, found here as one batch.
    """
    size = networks.parameters["weight 3"].shape[1] + 1
    hessian = rows.x.new_zeros(MEMBERS, scale.outputs, size, size)
    share = folds.training_weight / rows.y.row_weights
    for index, (hidden, output) in zip(torch.arange(len(rows.x)).split(BATCH), networks.in_batches(rows.x)):
        curvature = scale.curvature(output.flatten(0, 1), rows.y[index.repeat(MEMBERS)]).unflatten(0, (MEMBERS, -1))
        for column, by_row in enumerate(curvature.unbind(2)):
            hessian[:, column] += hidden.mT @ (hidden * (share[:, index] * by_row)[..., None])

    eigenvalues, vectors = torch.linalg.eigh(hessian)
    eigenvalues = eigenvalues.clamp(min=0)
    weights = torch.cat([networks.parameters["weight 3"], networks.parameters["bias 3"]], 1)
    squared_weights = weights[..., : scale.outputs].square().sum(1)[..., None]
    alpha = torch.ones_like(squared_weights)
    for _ in range(20):  # PRML 3.91 and 3.92
        gamma = (eigenvalues / (eigenvalues + alpha)).sum(2, keepdim=True)
        alpha = (gamma / squared_weights).clamp(1e-6, 1e6)
    return vectors * (eigenvalues + alpha).rsqrt()[:, :, None]
