"""From trained deep networks to members: the posterior of their last layer, and their calibration out of fold."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from laplacebnn.calibration.fitting import HeldOut, calibrate, held_out_loss, minimize_on_log_scale
from laplacebnn.data.targets import Targets
from laplacebnn.estimators.deep import DeepMembers
from laplacebnn.estimators.deep_network import BATCH, MEMBERS
from laplacebnn.estimators.deep_training import Folds, Trained, Trainer
from laplacebnn.estimators.forms import Form, OneMode
from laplacebnn.estimators.rows import Rows
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.negative_binomial import NegativeBinomial

#: The log of the noise is shrunk towards its mean by the best of these factors. At 0 it is the same on every row.
NOISE_EXPONENTS = (0.0, 0.4, 0.7, 1.0, 1.25)
TEMPERATURES = (0.3, 3.0)
#: Well-separated classes leave hardly any curvature, so the best of these factors narrows the last layer's posterior.
COVARIANCE_FACTORS = (1.0, 0.1, 0.01, 0.001)
#: The squared scale is multiplied by 1 - `_chance_share` to this power, and that share is at most `MOST_CHANCE`.
NARROWING = 1.5
MOST_CHANCE = 0.5
#: Several modes must gain this many nats over all the rows, and this many for each.
MODES_COST = (6.0, 0.01)


class Scored(NamedTuple):
    """Members, and the prediction of some rows by the one that left each out, with their log densities."""

    members: DeepMembers
    log_densities: Tensor
    held_out: HeldOut


def fit_members(trainer: Trainer, scored: Tensor, calibrated: bool) -> Scored:
    """Return the members in the form that best predicts the `scored` rows."""
    rows = trainer.rows
    weight = rows.y.row_weights[scored]
    # A group's rows are worth little more than one in telling how a new group will differ.
    per_measurement = len(rows.x) / rows.group_count

    def merit(candidate: Scored) -> float:
        cost = max(MODES_COST[0] * per_measurement, MODES_COST[1] * float(weight.sum()))
        return float(weight @ candidate.log_densities) - cost * (candidate.members.form.modes > 1)

    candidates = [_OutOfFold(own, rows, trainer.folds, scored) for own in trainer.best.values()]
    results = [candidate.calibrated(per_measurement) for candidate in candidates]
    best = max(range(len(results)), key=lambda index: merit(results[index]))
    members, log_densities, held_out = results[best]
    if not calibrated:
        return candidates[best].scored(UNCALIBRATED)
    if members.form.has_noise and rows.groups is None:
        # One member's error includes its chance departure from the others. Their average is free of that, and
        # their mixture adds it to the variance once more.
        summaries = members.form.summary(members.outputs(rows.x[scored], rows.cells[scored])[0])
        factor = 1 - _chance_share(summaries, rows.y[scored], trainer.folds.training_weight[:, scored] > 0)
        members = replace(
            members, calibration=replace(members.calibration, spread=members.calibration.spread * factor**NARROWING)
        )
        log_densities = log_densities - rows.y[scored].is_measured.sum(1) * math.log(factor) / 2
    return Scored(members, log_densities, held_out)


class _OutOfFold:
    """The members of one form as they are tuned, with the output and its variance at rows that each left out."""

    def __init__(self, trained: Trained, rows: Rows, folds: Folds, scored: Tensor) -> None:
        outputs = rows.y.shape[1] if trained.form.has_noise else trained.networks.parameters["bias 3"].shape[-1]
        size = trained.networks.parameters["weight 3"].shape[1] + 1
        no_roots = rows.x.new_zeros(MEMBERS, outputs, size, size)
        members = DeepMembers(trained.networks, no_roots, trained.form, UNCALIBRATED, trained.effects)
        self.members = replace(members, roots=_last_layer_roots(members, rows, folds))
        self.y = rows.y[scored]
        own = (folds.of_row[scored][None], torch.arange(len(scored)))
        self.output, self.variance = (part[own] for part in self.members.outputs(rows.x[scored], rows.cells[scored]))

    def _held_out(self, form: Form, output: Tensor, variance: Tensor) -> list[HeldOut]:
        return [HeldOut(form.mixture(output, variance), self.y)]

    def _calibrate(self, output: Tensor, variance: Tensor) -> tuple[Calibration, float]:
        return calibrate(self._held_out(self.members.form, output, variance), TEMPERATURES)

    def calibrated(self, per_measurement: float) -> Scored:
        form = self.members.form
        if isinstance(form, OneMode):
            self._shrink_noise(per_measurement)
        if form.likelihood.is_classification:
            self._narrow_last_layer()
        if isinstance(form.likelihood, NegativeBinomial):
            self._choose_dispersion()
        calibration = self._calibrate(self.output, self.variance)[0]
        if form.modes > 1:  # or the calibration would narrow the modes below their floor
            calibration = replace(calibration, spread=max(calibration.spread, 1 - 2 / calibration.dof))
        return self.scored(calibration)

    def scored(self, calibration: Calibration) -> Scored:
        mixture = self.members.form.mixture(self.output, self.variance, calibration)
        return Scored(
            replace(self.members, calibration=calibration), mixture.log_prob_of(self.y), HeldOut(mixture, self.y)
        )

    def _shrink_noise(self, cost: float) -> None:
        """Choose how far the noise varies. That must pay the `cost` of one parameter, as in Akaike's criterion."""
        centre = self.output[0].chunk(2, -1)[1].mean(0)

        def shrunk(output: Tensor, exponent: float) -> Tensor:
            mean, log_std = output.chunk(2, -1)
            return torch.cat([mean, centre + exponent * (log_std - centre)], -1)

        best = min(
            NOISE_EXPONENTS,
            key=lambda own: self._calibrate(shrunk(self.output, own), self.variance)[1] + cost * (own > 0),
        )
        self.output = shrunk(self.output, best)
        networks = self.members.networks.with_last_layer(lambda last: shrunk(last, best))
        self.members = replace(self.members, networks=networks)

    def _narrow_last_layer(self) -> None:
        factor = min(COVARIANCE_FACTORS, key=lambda own: self._calibrate(self.output, own * self.variance)[1])
        levels = [own._replace(variances=factor * own.variances) for own in self.members.levels]
        self.members = replace(self.members, roots=math.sqrt(factor) * self.members.roots, levels=levels)
        self.variance = factor * self.variance

    def _choose_dispersion(self) -> None:
        def loss_at(dispersion: float) -> float:
            return held_out_loss(
                self._held_out(Form(NegativeBinomial(dispersion)), self.output, self.variance), UNCALIBRATED
            )

        self.members = replace(self.members, form=Form(NegativeBinomial(minimize_on_log_scale(loss_at, 0.01, 1e4)[0])))


def _chance_share(summaries: Tensor, y: Targets, trained: Tensor) -> float:
    """Return the share of a member's squared error that is variance between members, on rows that they `trained` on."""
    mean, std = summaries.chunk(2, -1)
    counts = trained[..., None] * y.is_measured / trained.sum(0)[:, None]
    residuals = (y.values - mean) / std.mean(0)
    squares = (counts * residuals.square()).sum(0)
    between = (squares - (counts * residuals).sum(0).square()) * (MEMBERS - 1) / (MEMBERS - 2)
    # An outlier is the same for all members, and would swamp the sums.
    weight = y.row_weights[:, None] / (squares + 4 * squares[squares > 0].median())
    return float(((weight * between).sum() / (weight * squares).sum()).nan_to_num(0).clamp(max=MOST_CHANCE))


def _last_layer_roots(members: DeepMembers, rows: Rows, folds: Folds) -> Tensor:
    """Return `DeepMembers.roots`, from each member's own rows. Each output's alpha is chosen by the evidence.

    These are the posteriors that `Laplace(optimizer=None)` gives for K C linear models, found here as one batch.
    """
    hessian = torch.zeros_like(members.roots)
    share = folds.training_weight / rows.y.row_weights
    for index, (hidden, output, _) in zip(
        torch.arange(len(rows.x)).split(BATCH), members.in_batches(rows.x, rows.cells)
    ):
        curvature = members.form.curvature(output.flatten(0, 1), rows.y[index.repeat(MEMBERS)])
        for column, by_row in enumerate(curvature.unflatten(0, (MEMBERS, -1)).unbind(2)):
            hessian[:, column] += hidden.mT @ (hidden * (share[:, index] * by_row)[..., None])

    eigenvalues, vectors = torch.linalg.eigh(hessian)
    eigenvalues = eigenvalues.clamp(min=0)
    parameters = members.networks.parameters
    weights = torch.cat([parameters["weight 3"], parameters["bias 3"]], 1)[..., : hessian.shape[1] * members.form.modes]
    squared_weights = weights.square().sum(1).view(MEMBERS, hessian.shape[1], -1).mean(2, keepdim=True)
    alpha = torch.ones_like(squared_weights)
    for _ in range(20):  # PRML 3.91 and 3.92
        gamma = (eigenvalues / (eigenvalues + alpha)).sum(2, keepdim=True)
        alpha = (gamma / squared_weights).clamp(1e-6, 1e6)
    return vectors * (eigenvalues + alpha).rsqrt()[:, :, None]
