"""The deep members: networks stopped early, each with a Laplace posterior over its last layer."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from laplacebnn.calibration.fitting import HeldOut, fit_calibration, held_out_loss, minimize_on_log_scale
from laplacebnn.core.random import integers, normal
from laplacebnn.core.saving.serialize import State
from laplacebnn.estimators.deep_network import MEMBERS, DeepNetworks
from laplacebnn.estimators.deep_training import Folds, train
from laplacebnn.estimators.relevance import Effects, shuffle_effects
from laplacebnn.estimators.rows import Rows
from laplacebnn.estimators.scales import Scale, noise_std
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.general.mixture import OutputMixture, mixture_of
from laplacebnn.prediction.measurements import Measurements, expected_directions
from laplacebnn.prediction.predictive import Chunk, Predictive

#: The rows that go through the networks at a time.
BATCH = 512
#: The log of the noise is shrunk towards its mean by the best of these factors. At 0 it is the same on every row.
NOISE_EXPONENTS = (0.0, 0.4, 0.7, 1.0, 1.25)
TEMPERATURES = (0.3, 3.0)
#: Well-separated classes leave hardly any curvature, so the best of these factors narrows the last layer's posterior.
COVARIANCE_FACTORS = (1.0, 0.1, 0.01, 0.001)
ALPHA_UPDATES = 20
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
        cls, rows: Rows, scale: Scale, steps: int, scored: Tensor, calibrate: bool, progress: bool
    ) -> tuple[Self, Tensor]:
        """Return the members, and the log density of each of the `scored` rows under the one that left it out."""
        folds = Folds.of(rows)
        networks = train(rows, scale, folds, steps, progress).to(torch.float64)
        members = cls(networks, _last_layer_roots(networks, rows, scale, folds), scale.likelihood, UNCALIBRATED)
        held_out = rows.take(scored)
        output, variance = members._outputs(held_out.x)
        own = (folds.of_row[scored], torch.arange(len(scored)))
        own_output = output[own][None]
        own_variance = variance[own][None]

        def batches(members: DeepMembers, output: Tensor) -> list[HeldOut]:
            return [HeldOut(members._mixture(output, own_variance), held_out.y)]

        if scale.has_noise:
            members, own_output = members._with_best_noise(own_output, own_variance, held_out)
        if scale.likelihood.is_classification:
            factor = min(
                COVARIANCE_FACTORS, key=lambda factor: members._least_loss(own_output, factor * own_variance, held_out)
            )
            members = replace(members, roots=math.sqrt(factor) * members.roots)
            own_variance = factor * own_variance
        for name in members.likelihood.tuned_parameters:

            def with_value(value: float, members: Self = members, name: str = name) -> Self:
                return replace(members, likelihood=members.likelihood.with_hyperparameters({name: value}))

            def loss(value: float) -> float:
                return held_out_loss(batches(with_value(value), own_output), UNCALIBRATED)

            members = with_value(minimize_on_log_scale(loss, 0.01, 1e4)[0])
        if calibrate:
            found = batches(members, own_output)
            members = replace(members, calibration=fit_calibration(found, TEMPERATURES)[0])
        log_densities = members._mixture(own_output, own_variance).log_prob_of(held_out.y)
        if calibrate and scale.has_noise:
            # One member's error includes its chance departure from the others. Their average is free of that, and
            # their mixture adds it to the variance once more.
            factor = 1 - _chance_share(output, held_out, folds.training_weight[:, scored] > 0)
            spread = members.calibration.spread * factor**NARROWING
            members = replace(members, calibration=replace(members.calibration, spread=spread))
            log_densities -= held_out.y.is_measured.sum(1) * math.log(factor) / 2
        return members, log_densities

    def _least_loss(self, output: Tensor, variance: Tensor, held_out: Rows) -> float:
        """Return the negative log-likelihood of the rows under the best calibration."""
        mixture = self._mixture(output, variance)
        return fit_calibration([HeldOut(mixture, held_out.y)], TEMPERATURES)[1]

    def _with_best_noise(self, output: Tensor, variance: Tensor, held_out: Rows) -> tuple[Self, Tensor]:
        """Return the members, and their held-out `output`, with the noise varying as much as those rows bear out."""
        count = variance.shape[-1]
        centre = output[0, :, count:].mean(0)

        def shrunk(tensor: Tensor, exponent: float, centre: Tensor | float = centre) -> Tensor:
            return torch.cat([tensor[..., :count], centre + exponent * (tensor[..., count:] - centre)], -1)

        def loss(exponent: float) -> float:
            # A varying noise must pay for the one parameter that it adds, as in Akaike's criterion.
            return self._least_loss(shrunk(output, exponent), variance, held_out) + (exponent > 0)

        exponent = min(NOISE_EXPONENTS, key=loss)
        parameters = dict(self.networks.parameters)
        parameters["weight 3"] = shrunk(parameters["weight 3"], exponent, 0.0)
        parameters["bias 3"] = shrunk(parameters["bias 3"], exponent)
        return replace(self, networks=replace(self.networks, parameters=parameters)), shrunk(output, exponent)

    # Predicting

    def _outputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the members' outputs [K, n, ...], and the variances [K, n, C] of the first C."""
        outputs = []
        variances = []
        for batch in x.split(BATCH):
            hidden = self.networks.hidden(self.networks.scaled(batch))
            outputs.append(self.networks.last_layer(hidden))
            by_output = [(_with_ones(hidden) @ root).square().sum(2) for root in self.roots.unbind(1)]
            variances.append(torch.stack(by_output, 2))
        return torch.cat(outputs, 1), torch.cat(variances, 1)

    def _mixture(self, output: Tensor, variance: Tensor) -> OutputMixture:
        count = variance.shape[-1]
        mixture = mixture_of(self.likelihood, output[..., :count], variance[..., None, None], self.calibration)
        if output.shape[-1] > count:
            mixture.betas = noise_std(output[..., count:]) ** -2
        return mixture

    def predictive(self, x: Tensor, progress: bool) -> Predictive:
        mixture = self._mixture(*self._outputs(x))
        return Predictive(self.likelihood, [Chunk.of(mixture)], mixture.means[0, :1], progress)

    def sample_functions(self, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Draw whole functions [count, n, C], and return them with the variance of the noise on each value."""
        outputs = self.roots.shape[1]
        members = integers(len(self.roots), count, device=x.device)
        shifts = (self.roots[members] @ normal(self.roots, count, outputs, self.roots.shape[-1], 1))[..., 0].mT
        shifts = shifts * math.sqrt(self.calibration.variance_factor)
        values = []
        for batch in x.split(BATCH):
            hidden = self.networks.hidden(self.networks.scaled(batch))
            output = self.networks.last_layer(hidden)[members]
            for member in range(len(self.roots)):
                output[members == member, :, :outputs] += _with_ones(hidden[member]) @ shifts[members == member]
            values.append(output)
        output = torch.cat(values, 1)
        return output[..., :outputs], self.calibration.variance_factor * noise_std(output[..., -outputs:]).square()

    def measurements(self, x: Tensor) -> list[tuple[float, Measurements]]:
        """Return the measurements of one linear model that has the covariance of the members' mixture."""
        members, outputs = self.roots.shape[:2]
        batches = []
        for batch in x.split(BATCH):
            hidden = self.networks.hidden(self.networks.scaled(batch))
            output = self.networks.last_layer(hidden)
            mean = output[..., :outputs]
            within = torch.einsum("kni,kcij->nckj", _with_ones(hidden), self.roots).flatten(2)
            # Each output has its own last layer, but they share the members' disagreement.
            within = within.mT.diag_embed().permute(0, 2, 3, 1).flatten(2)
            features = torch.cat([(mean - mean.mean(0)).permute(1, 2, 0), within], 2) / math.sqrt(members)
            if output.shape[-1] > outputs:
                batches.append(features / noise_std(output[..., outputs:]).mean(0)[..., None])
            else:
                batches.append(expected_directions(self.likelihood, mean.mean(0), None) @ features)
        return [(1.0, Measurements.of_features(batches))]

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


def _with_ones(hidden: Tensor) -> Tensor:
    return torch.nn.functional.pad(hidden, (0, 1), value=1.0)


def _last_layer_roots(networks: DeepNetworks, rows: Rows, scale: Scale, folds: Folds) -> Tensor:
    """Return `DeepMembers.roots`, from each member's own rows. Each output's alpha is chosen by the evidence."""
    size = networks.parameters["weight 3"].shape[1] + 1
    hessian = rows.x.new_zeros(MEMBERS, scale.outputs, size, size)
    share = folds.training_weight / rows.y.row_weights
    for index in torch.arange(len(rows.x)).split(BATCH):
        hidden = networks.hidden(networks.scaled(rows.x[index]))
        output = networks.last_layer(hidden).flatten(0, 1)
        curvature = scale.curvature(output, rows.y[index.repeat(MEMBERS)]).unflatten(0, (MEMBERS, -1))
        hidden = _with_ones(hidden)
        for column, by_row in enumerate(curvature.unbind(2)):
            hessian[:, column] += hidden.mT @ (hidden * (share[:, index] * by_row)[..., None])

    eigenvalues, vectors = torch.linalg.eigh(hessian)
    eigenvalues = eigenvalues.clamp(min=0)
    weights = torch.cat([networks.parameters["weight 3"], networks.parameters["bias 3"]], 1)
    squared_weights = weights[..., : scale.outputs].square().sum(1)[..., None]
    alpha = torch.ones_like(squared_weights)
    for _ in range(ALPHA_UPDATES):  # PRML 3.91 and 3.92
        gamma = (eigenvalues / (eigenvalues + alpha)).sum(2, keepdim=True)
        alpha = (gamma / squared_weights).clamp(1e-6, 1e6)
    return vectors * (eigenvalues + alpha).rsqrt()[:, :, None]
