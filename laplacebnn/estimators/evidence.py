"""The evidence members: networks with one prior each, tuned by the evidence and calibrated by leave-one-out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from laplacebnn.calibration.fitting import HeldOut, calibrated, fit_calibration
from laplacebnn.calibration.held_out import TRAINING_TEMPERATURES, leave_one_out_mixture
from laplacebnn.core.checks import fixed_noise
from laplacebnn.core.devices import CPU
from laplacebnn.core.errors import check_count, warn
from laplacebnn.core.memory import batch_rows
from laplacebnn.core.random import integers
from laplacebnn.curvature.structures import as_structure
from laplacebnn.data.batch import Batch
from laplacebnn.diagnostics.residuals import NoSignalWarning
from laplacebnn.estimators.members import Member, choose_method, fit_members
from laplacebnn.estimators.relevance import SHUFFLED_ROWS, Effects, shuffle_effects
from laplacebnn.estimators.rows import Rows
from laplacebnn.estimators.scales import Scale
from laplacebnn.evidence.loop import Evidence
from laplacebnn.laplace.method import Laplace
from laplacebnn.laplace.posterior import LaplacePosterior
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.general.mixture import OutputMixture
from laplacebnn.model.model import Model
from laplacebnn.networks.mlp import mlp
from laplacebnn.networks.wide import Wide, wide
from laplacebnn.optimize.gauss_newton import CG
from laplacebnn.prediction.linearised import covariance_numel, linearised_mixture, linearised_predictive
from laplacebnn.prediction.measurements import Measurements
from laplacebnn.prediction.predictive import Predictive
from laplacebnn.priors.prior import Prior

#: The members take these prior groups in turn.
GROUPS = ("ard", "all", "tensor")
#: A member whose log evidence trails the ARD member's by this many nats for each target is fitted again with ARD.
TRAILING = 0.25
ROWS_PER_COLUMN = 5
BRIEF_STEPS = 5
BRIEF_ROUNDS = 60


@dataclass(frozen=True)
class EvidenceMembers:
    """The fitted evidence members, which predict standardised targets."""

    posteriors: Sequence[LaplacePosterior]
    calibration: Calibration

    def predictive(self, x: Tensor, progress: bool) -> Predictive:
        return linearised_predictive([post.quadratic for post in self.posteriors], x, progress, self.calibration)

    def sample_functions(self, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Draw whole functions [count, n, C], and return them with the variance of the noise on each value."""
        factor = self.calibration.variance_factor
        members = integers(len(self.posteriors), count)
        outputs = x.new_empty(count, len(x), self.posteriors[0].model.to_module()(x[:1]).shape[1])
        noise = torch.empty_like(outputs)
        for index, post in enumerate(self.posteriors):
            if (own := members == index).any():
                mean = post.model.to_module()(x)
                draws = post.sample_outputs(x, int(own.sum()), seed=int(integers(2**31, 1)))
                outputs[own] = mean + math.sqrt(factor) * (draws - mean)
                noise[own] = factor / post.model.likelihood.betas(x.device)
        return outputs, noise

    def measurements(self, x: Tensor) -> list[tuple[float, Measurements]]:
        return [(1 / len(self.posteriors), post._measurements(x)[0][1]) for post in self.posteriors]

    def effects(self, x: Tensor | None, owners: Tensor, columns: int, scale: Scale) -> Effects:
        """Return the effects on the best network with ARD. One without has fitted a little chance in every column.

        Without `x` they are measured on the training rows that it has kept, or on standard normal rows.
        """
        best = max(self.posteriors, key=lambda post: (post.model.grouping.n_inputs, post.log_evidence))
        network: Any = best.model.to_module()
        if isinstance(network, Wide):
            assert x is not None
            weights = network.frequencies / network.scales[:, None]
            return shuffle_effects(x, network.phases(x), weights, network.of_phases, owners, columns, scale)
        first = network[0]
        if x is None:
            kept: Any = best.info.replay_rows
            x = fixed_noise(first.weight, SHUFFLED_ROWS, first.in_features) if kept is None else kept.x[:SHUFFLED_ROWS]
        return shuffle_effects(x, first(x), first.weight.T, network[1:], owners, columns, scale)


def is_long(rows: Rows) -> bool:
    """Return whether a table has enough rows for each column that a network cannot gain much by fitting chance."""
    return len(rows.x) >= ROWS_PER_COLUMN * rows.x.shape[1]


def default_groups(scale: Scale, full_structure: bool) -> tuple[str, ...]:
    """Return the prior groups of each member, where `n_members` is not given."""
    if not scale.likelihood.is_classification:
        return GROUPS
    return ("ard", "all") if full_structure else ("all",)


class EvidenceFit:
    """Evidence members of some rows, which are fitted when they are asked for.

    `options` has the estimator's `activation`, `n_members`, `structure`, `calibrate`, `n_jobs` and `verbose`.
    """

    def __init__(self, rows: Rows, scale: Scale, hidden: Any, options: Any, random: np.random.RandomState) -> None:
        self.rows = rows
        self.scale = scale
        self.options = options
        self.members: list[Member] = []

        def new_network() -> Any:
            seed = random.randint(2**31 - 1)
            network: Any = mlp(rows.x.shape[1], hidden, scale.outputs, activation=options.activation, seed=seed)
            signs = scale.output_signs(rows.y)[: scale.outputs]
            with torch.no_grad():
                network[-1].weight *= signs[:, None]
                network[-1].bias *= signs
            return network

        networks = [new_network()]
        weights = sum(parameter.numel() for parameter in networks[0].parameters())
        smooth = options.activation != "relu"
        count, features = rows.x.shape
        self.method: Laplace = choose_method(weights, count, features, scale.outputs, options.structure, smooth=smooth)
        if options.n_members is None:
            groups = default_groups(scale, as_structure(self.method.structure).is_full)
        else:
            check_count("n_members", options.n_members)
            groups = (GROUPS * options.n_members)[: options.n_members]
        networks += [new_network() for _ in groups[1:]]
        self.models = [Model(net, scale.likelihood, Prior(groups=name)) for net, name in zip(networks, groups)]

    def briefly(self) -> "EvidenceFit":
        """Put a budget on the search, where only a rough fit is wanted."""
        if as_structure(self.method.structure).is_full and self.method.optimizer == "auto":
            self.method = replace(
                self.method, optimizer=CG(max_steps=BRIEF_STEPS), tune=Evidence(max_rounds=BRIEF_ROUNDS)
            )
        return self

    def _fitted(self, models: list[Model]) -> list[Member]:
        return fit_members(models, self.rows[:2], self.method, self.options.n_jobs, bool(self.options.verbose))

    def fit(self, count: int | None = None) -> "EvidenceFit":
        """Fit the members up to `count`, or all of them."""
        self.members += self._fitted(self.models[len(self.members) : count])
        if is_long(self.rows):
            self._refit_trailing_members()
        return self

    def _refit_trailing_members(self) -> None:
        """Replace each member that useless columns misled by a fit with the prior of the first, which has ARD."""
        prior = self.models[0].prior
        least = self.members[0].posterior.log_evidence - TRAILING * float(self.rows.y.entry_weights.sum())
        trailing = [
            index
            for index, member in enumerate(self.members)
            if self.models[index].prior.groups != prior.groups and member.posterior.log_evidence < least
        ]
        for index, member in zip(trailing, self._fitted([self.models[i].replace(prior=prior) for i in trailing])):
            self.members[index] = member

    def warn(self) -> None:
        """Give the members' warnings, each once."""
        for message, category in dict.fromkeys(warning for member in self.members for warning in member.warnings):
            # One member that found no signal does no harm beside others that did.
            if category is not NoSignalWarning or all((message, category) in m.warnings for m in self.members):
                warn(message, category)

    def scored(self, rows: Rows, were_fitted: bool = True) -> tuple[EvidenceMembers, Tensor]:
        """Return the members, calibrated on these rows, and the log density of each row had it not been seen."""
        posteriors = [member.posterior for member in self.members]
        held_out = self._held_out(rows, were_fitted)
        calibration = UNCALIBRATED
        if self.options.calibrate:
            calibration = fit_calibration(held_out, TRAINING_TEMPERATURES)[0]
        log_densities = torch.cat([mixture.log_prob_of(y) for mixture, y in calibrated(held_out, calibration)])
        if were_fitted and self.scale.has_noise:
            widening = self._widening()
            log_densities -= rows.y.is_measured.sum(1) * math.log(widening) / 2
            if self.options.calibrate:
                calibration = replace(calibration, spread=calibration.spread * widening)
        return EvidenceMembers(posteriors, calibration), log_densities

    def _held_out(self, rows: Rows, were_fitted: bool) -> list[HeldOut]:
        """Return the predictions of the rows in their order, by leave-one-out if they `were_fitted`."""
        quadratics = [member.posterior.quadratic for member in self.members]
        step = batch_rows(covariance_numel(quadratics[0], rows.x[:1], self.scale.outputs), CPU)
        held_out = []
        for index in torch.arange(len(rows.x)).split(step):
            batch = Batch(rows.x[index], rows.y[index])
            mixtures = [
                leave_one_out_mixture(quadratic, batch, not rows.has_replicates)
                if were_fitted
                else linearised_mixture(quadratic, batch.x)
                for quadratic in quadratics
            ]
            held_out.append(HeldOut(OutputMixture.of_members(mixtures), batch.y))
        return held_out

    def _widening(self) -> float:
        """Return the factor by which leave-one-out understates the variance.

        A row that is left out has still shaped the hidden units, and the more so the larger gamma / N is. On a wide
        table gamma is large because of the columns, which leaving a row out already allows for.
        """
        has_hidden_layer = len(self.models[0].function.slices) > 2
        if not (has_hidden_layer and is_long(self.rows)):
            return 1.0
        gamma = sum(float(member.posterior.gamma.sum()) for member in self.members) / len(self.members)
        return self._widening_for(gamma)

    def _widening_for(self, fitted: float) -> float:
        """Return that factor, where a row that is left out has helped to choose this many parameters."""
        return (1 - min(fitted / float(self.rows.y.entry_weights.sum()), 0.4)) ** -1.5


class WideFit(EvidenceFit):
    """One wide network with learned length scales, which is scored and calibrated as the evidence members are."""

    def __init__(self, rows: Rows, scale: Scale, options: Any) -> None:
        self.rows = rows
        self.scale = scale
        self.options = options
        self.members = []
        self.method = Laplace()
        self.models = [Model(wide(rows.x.shape[1], scale.outputs), scale.likelihood)]

    def _widening(self) -> float:
        """Return the factor for the length scales, which the row that is left out has helped to choose."""
        return self._widening_for(self.rows.x.shape[1])
