"""The evidence members: networks with one prior each, tuned by the evidence and calibrated by leave-one-out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from laplacebnn.calibration.fitting import HeldOut, calibrate, calibrated
from laplacebnn.calibration.held_out import TRAINING_TEMPERATURES, predict_rows
from laplacebnn.core.buffers import concatenate
from laplacebnn.core.checks import fixed_noise
from laplacebnn.core.errors import check_count, warn
from laplacebnn.core.memory import batch_rows
from laplacebnn.core.random import integers
from laplacebnn.curvature.structures import as_structure
from laplacebnn.data.batch import Batch
from laplacebnn.diagnostics.residuals import NoSignalWarning
from laplacebnn.estimators.encoder import Features
from laplacebnn.estimators.members import SHORT_SEARCH, Member, check_size, choose_method, count_weights, fit_members
from laplacebnn.estimators.relevance import SHUFFLED_ROWS, Effects, shuffle_effects
from laplacebnn.estimators.rows import Rows
from laplacebnn.estimators.scales import Scale
from laplacebnn.estimators.sharing import Sharing
from laplacebnn.evidence.loop import Evidence
from laplacebnn.laplace.method import Laplace
from laplacebnn.laplace.posterior import LaplacePosterior
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.general.mixture import OutputMixture, mixture_of
from laplacebnn.model.model import Model
from laplacebnn.networks.mlp import mlp
from laplacebnn.networks.wide import wide
from laplacebnn.optimize.gauss_newton import CG
from laplacebnn.prediction.linearised import Linearised
from laplacebnn.prediction.measurements import Measurements
from laplacebnn.prediction.mixture import Mixture
from laplacebnn.prediction.predictive import Predictive
from laplacebnn.prediction.sums import Pull
from laplacebnn.priors.prior import Prior

#: The members take these prior groups in turn.
GROUPS = ("ard", "all", "tensor")
#: A member whose log evidence trails the ARD member's by this many nats for each target is fitted again with ARD.
TRAILING = 0.25
#: The folds of whole groups. A classifier that has learned its groups by heart needs a temperature near 0.
GROUP_FOLDS = 4
GROUP_TEMPERATURES = (0.01, 3.0)


class EvidenceMembers:
    """The equal `mixture` of fitted evidence members, which predict standardised targets."""

    def __init__(self, posteriors: Sequence[LaplacePosterior], calibration: Calibration = UNCALIBRATED) -> None:
        self.mixture = Mixture([replace(post.linearised, calibration=calibration) for post in posteriors])
        self.posteriors = posteriors
        self.calibration = calibration

    def predictive(self, features: Features, progress: bool) -> Predictive:
        return self.mixture.predictive(features.x, progress)

    @property
    def count(self) -> int:
        return len(self.posteriors)

    def tangent(self, features: Features) -> tuple[OutputMixture, Pull]:
        """Return a batch's mixture, and the map to each member's gradients, as `Linearised.tangent` does."""
        route = self.mixture.route(features.x)
        mixtures, pulls = zip(*(member.tangent(features.x, route) for member in self.mixture.members))

        def pull(slopes: Tensor) -> Tensor:
            return torch.cat([own(part) for own, part in zip(pulls, slopes.split(1, 1))], 1)

        return OutputMixture.of_members(mixtures), pull

    def solve(self, gradients: Tensor) -> Tensor:
        return torch.cat([own.solve(part) for own, part in zip(self.mixture.members, gradients.split(1, 1))], 1)

    def measurements(self, features: Features) -> list[tuple[float, Measurements]]:
        return self.mixture.measurements(features.x)

    def sample_functions(self, features: Features, count: int) -> OutputMixture:
        """Draw whole functions, and return the distribution of the targets under each in turn, as `count` n rows."""
        x = features.x

        def draw(member: Linearised, count: int) -> Tensor:
            model = member.quadratic.model
            outputs = member.sample_outputs(x, count, int(integers(2**31, 1)))
            mean = concatenate(map(model.to_module(), x.split(batch_rows(model.dim, x.device))), len(x))
            outputs = mean + math.sqrt(self.calibration.variance_factor) * (outputs - mean)
            return torch.stack([outputs, model.betas.expand_as(outputs)], 1)

        outputs, betas = self.mixture.draws(count, draw).unbind(1)
        outputs = outputs.flatten(0, 1)[None]
        likelihood = self.posteriors[0].model.likelihood
        mixture = mixture_of(likelihood, outputs, torch.zeros_like(outputs)[..., None, None], self.calibration)
        mixture.betas = betas.flatten(0, 1)[None]
        return mixture

    def effects(self, x: Tensor | None, cells: Tensor, owners: Tensor, scale: Scale) -> Effects:
        """Return the effects on the best network with ARD. One without has fitted a little chance in every column.

        Without `x` they are measured on the training rows that it has kept, or on standard normal rows.
        """
        columns = cells.shape[1]
        best = max(self.posteriors, key=lambda post: (post.model.weight_prior.grouping.n_inputs, post.log_evidence))
        network: Any = best.model.to_module()
        if not isinstance(network, nn.Sequential):  # its first layer is the fixed frequencies
            assert x is not None
            weights = network.frequencies / network.scales[:, None]
            return shuffle_effects(x, network.phases(x), weights, network.of_phases, owners, columns, scale)
        first: Any = network[0]
        if x is None:
            kept: Any = best.info.replay_rows
            x = fixed_noise(first.weight, SHUFFLED_ROWS, first.in_features) if kept is None else kept.x[:SHUFFLED_ROWS]
        return shuffle_effects(x, first(x), first.weight.T, network[1:], owners, columns, scale)


def is_long(rows: Rows) -> bool:
    """Return whether a table has enough rows for each column that a network cannot gain much by fitting chance."""
    return len(rows.x) >= 5 * rows.x.shape[1]


def default_groups(scale: Scale, full_structure: bool) -> tuple[str, ...]:
    """Return the prior groups of each member, where `n_members` is not given."""
    if not scale.likelihood.is_classification:
        return GROUPS
    return ("ard", "all") if full_structure else ("all",)


@dataclass
class MemberTrainer:
    """Fits the `models` of some rows as they are asked for, and scores the `members` that it has so far.

    `options` has the estimator's `activation`, `n_members`, `structure`, `calibrate`, `n_jobs` and `verbose`.
    """

    rows: Rows
    scale: Scale
    options: Any
    models: list[Model]
    method: Laplace
    learns_scales: bool = False
    members: list[Member] = field(default_factory=list)

    @classmethod
    def of_networks(cls, rows: Rows, scale: Scale, hidden: Any, options: Any, random: np.random.RandomState) -> Self:
        """Return the trainer of networks with these `hidden` layers, which take the prior groups in turn."""

        def new_network() -> Any:
            seed = random.randint(2**31 - 1)
            network: Any = mlp(rows.x.shape[1], hidden, scale.outputs, activation=options.activation, seed=seed)
            signs = scale.output_signs(rows.y)
            with torch.no_grad():
                network[-1].weight *= signs[:, None]
                network[-1].bias *= signs
            return network

        count, features = rows.x.shape
        weights = count_weights(features, hidden, scale.outputs)
        method = choose_method(weights, count, features, scale.outputs, options.structure, options.activation != "relu")
        if options.n_members is None:
            groups = default_groups(scale, as_structure(method.structure).is_full)
        else:
            check_count("n_members", options.n_members)
            groups = (GROUPS * options.n_members)[: options.n_members]
        check_size(weights, len(groups), options.n_jobs)
        networks = [new_network() for _ in groups]
        # The table is standardised already, which a stated alpha tells the fit.
        models = [Model(net, scale.likelihood, Prior(1.0, groups=name)) for net, name in zip(networks, groups)]
        return cls(rows, scale, options, models, method)

    @classmethod
    def of_wide(cls, rows: Rows, scale: Scale, options: Any) -> Self:
        """Return the trainer of one wide network, which learns a length scale for each column."""
        model = Model(wide(rows.x.shape[1], scale.outputs), scale.likelihood, Prior(1.0))
        return cls(rows, scale, options, [model], Laplace(), learns_scales=True)

    @property
    def _posteriors(self) -> list[LaplacePosterior]:
        return [member.posterior for member in self.members]

    @property
    def _takes_a_budget(self) -> bool:
        return as_structure(self.method.structure).is_full and self.method.optimizer == "auto"

    def cut_short(self) -> None:
        """Put a budget on the search, where only a rough fit is wanted."""
        if self._takes_a_budget:
            self.method = replace(self.method, optimizer=CG(max_steps=5), tune=Evidence(max_rounds=60))

    def keep_to_budget(self) -> None:
        """Put a longer budget on the search, and fit two members at most, as a long table calls for."""
        self.models = self.models[:2]
        if self._takes_a_budget:
            self.method = SHORT_SEARCH

    def _fitted(self, models: list[Model]) -> list[Member]:
        return fit_members(models, self.rows[:2], self.method, self.options.n_jobs, bool(self.options.verbose))

    def fit(self, count: int | None = None) -> Self:
        """Fit the members up to `count`, or all of them."""
        self.members += self._fitted(self.models[len(self.members) : count])
        if is_long(self.rows):
            self._refit_trailing_members()
        return self

    def _refit_trailing_members(self) -> None:
        """Replace each member that useless columns misled by a fit with the prior of the first, which has ARD."""
        prior = self.models[0].prior
        least = self.members[0].posterior.log_evidence - TRAILING * float(self.rows.y.entry_weights.sum())
        without_ard = [index for index in range(len(self.members)) if self.models[index].prior.groups != prior.groups]
        trailing = [index for index in without_ard if self.members[index].posterior.log_evidence < least]
        for index, member in zip(trailing, self._fitted([self.models[i].replace(prior=prior) for i in trailing])):
            self.members[index] = member

    def warn(self, has_other_signal: bool = False) -> None:
        """Give the members' warnings, each once. `has_other_signal` says that another kind of member found one."""
        for message, category in dict.fromkeys(warning for member in self.members for warning in member.warnings):
            # One member that found no signal does no harm beside others that did.
            is_constant = not has_other_signal and all((message, category) in m.warnings for m in self.members)
            if category is not NoSignalWarning or is_constant:
                warn(message, category)

    def scored(self, rows: Rows, were_fitted: bool = True) -> tuple[EvidenceMembers, Tensor]:
        """Return the members, calibrated on these rows, and the log density of each row had it not been seen."""
        calibration, log_densities = self._calibrated(self._predicted(rows, were_fitted), TRAINING_TEMPERATURES)
        if were_fitted and self.scale.has_noise:
            widening = self._widening()
            log_densities -= rows.y.is_measured.sum(1) * math.log(widening) / 2
            if self.options.calibrate:
                calibration = replace(calibration, spread=calibration.spread * widening)
        return EvidenceMembers(self._posteriors, calibration), log_densities

    def scored_by_groups(self) -> tuple[EvidenceMembers, Sharing]:
        """Return the members, calibrated for new groups. The first is fitted again without each fold of the groups.

        A leverage cannot stand for that, since a group's own rows have shaped the hidden units that know it.
        """
        groups = self.rows.groups
        assert groups is not None
        held_out = []
        for fold in range(min(self.rows.group_count, GROUP_FOLDS)):
            is_left_out = groups % GROUP_FOLDS == fold
            without = replace(self, rows=self.rows.take(~is_left_out), members=[])
            without.cut_short()
            held_out += without.fit(1)._predicted(self.rows.take(is_left_out), False)  # noqa: SLF001
        calibration = self._calibrated(held_out, GROUP_TEMPERATURES)[0]
        order = (groups % GROUP_FOLDS).argsort(stable=True)
        return EvidenceMembers(self._posteriors, calibration), Sharing.of(held_out, groups, order)

    def _predicted(self, rows: Rows, were_fitted: bool) -> list[HeldOut]:
        mixture = EvidenceMembers(self._posteriors).mixture
        batches = [Batch(rows.x, rows.y)]
        return list(predict_rows(mixture, batches, mixture.route(rows.x), were_fitted, not rows.has_replicates))

    def _calibrated(self, held_out: list[HeldOut], temperatures: tuple[float, float]) -> tuple[Calibration, Tensor]:
        calibration = calibrate(held_out, temperatures)[0] if self.options.calibrate else UNCALIBRATED
        return calibration, torch.cat([mixture.log_prob_of(y) for mixture, y in calibrated(held_out, calibration)])

    def _widening(self) -> float:
        """Return the factor by which leave-one-out understates the variance.

        A row that is left out has still shaped the hidden units, and the more so the larger gamma / N is. On a wide
        table gamma is large because of the columns, which leaving a row out already allows for.
        """
        if self.learns_scales:
            fitted: float = self.rows.x.shape[1]  # the row has helped to choose a length scale for each column
        elif len(self.models[0].function.slices) > 2 and is_long(self.rows):
            fitted = sum(float(member.posterior.gamma.sum()) for member in self.members) / len(self.members)
        else:
            return 1.0
        return (1 - min(fitted / float(self.rows.y.entry_weights.sum()), 0.4)) ** -1.5
