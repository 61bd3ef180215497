"""The result of the Laplace approximation."""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from laplacebnn.calibration.influence import rows_left_out
from laplacebnn.core.devices import full_precision
from laplacebnn.core.errors import check_choice, check_count, warn
from laplacebnn.core.memory import check_memory
from laplacebnn.core.random import redirected_if_foreign, seeded
from laplacebnn.core.runtime import differentiable
from laplacebnn.core.saving.serialize import State, UserCode, keeps_rows, restore
from laplacebnn.core.table import Table
from laplacebnn.curvature.jacobians.provider import JacobianProvider
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures import as_structure
from laplacebnn.curvature.types import as_curvature_type
from laplacebnn.data.distributed import synchronized
from laplacebnn.data.inputs import as_tensor
from laplacebnn.data.targets import in_order_of
from laplacebnn.diagnostics.fit import check_linearity
from laplacebnn.evidence.loop import Evidence, Round
from laplacebnn.evidence.uncertainty import Uncertainty
from laplacebnn.laplace.fit_info import FitInfo
from laplacebnn.laplace.marginal import JointMarginal, NamedMarginal
from laplacebnn.laplace.summary import departure_lines, evidence_lines, hyperparameter_lines, search_lines
from laplacebnn.laplace.sums import laplace_sums
from laplacebnn.laplace.updating import Update
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.likelihoods.noise import without_targets
from laplacebnn.model.model import standardised
from laplacebnn.model.problem import Problem
from laplacebnn.networks.units import SameUnits
from laplacebnn.optimize import check_optimizer
from laplacebnn.prediction.draws import Draws, sampled_predictive
from laplacebnn.prediction.left_out import LeftOut
from laplacebnn.prediction.linearised import Linearised
from laplacebnn.prediction.parameters import DRAWS, DerivedFunction, NamedValues, PosteriorWithParameters
from laplacebnn.prediction.predictive import Predictive
from laplacebnn.prediction.sampled import training_log_joint
from laplacebnn.prediction.stacked import by_likelihood
from laplacebnn.prediction.sums import Gaussians, Question


class LaplacePosterior(PosteriorWithParameters):
    """The Gaussian N(w_MAP, A^-1) over the P free weights, with A = diag(alpha) + beta H (PRML 5.166).

    H is the curvature of the training rows' error. Every value is for the weights, alpha and beta that `model` holds.
    Where the weights depend on the likelihood's own parameters, as under censoring, every error bar allows for theirs.

    Attributes
    ----------
    model : Model
    converged : bool
        Whether every search converged: for the weights, and for the hyperparameters.
    gradient_norm : float or None
        The norm of the gradient of E at the returned weights, if they were searched for.
    history : tuple of Round
        The stage, alpha, beta, gamma, error and log evidence of each round.
    calibration : Calibration
        How the linearised predictive departs from the textbook's.
    """

    kind = "laplace"
    gaussian = True

    def __init__(self, quadratic: LocalQuadratic, method: Any, info: FitInfo, problem: Problem | None = None) -> None:
        self.quadratic = quadratic.kept()
        self.method = method
        self.info = info
        self.provenance.problem = problem
        self.model = quadratic.model.in_user_units()
        self.converged = info.weights_converged and info.hyperparameters_converged
        self.gradient_norm = info.gradient_norm
        self.calibration = info.calibration

    @cached_property
    def history(self) -> tuple[Round, ...]:  # type: ignore[override]
        # With no search the one entry is made on first use, since its factorisation is of no use to `tune`.
        with full_precision():
            return self.info.history or (Round.of("mode", self.quadratic),)

    @property
    def has_evidence(self) -> bool:
        return "log_evidence" not in self.quadratic.curvature.lacks and not self.model.why_no_evidence

    # The evidence

    @property
    def gamma(self) -> Tensor:
        """The number of well-determined weights in each group, and then in each entry of a named parameter.

        For a group with precision alpha, it is the sum of 1 - alpha (A^-1)_ii over its weights (PRML 5.179).
        """
        return self.quadratic.all_gammas.clone()

    @property
    def groups(self) -> tuple[str, ...]:
        """The names of the prior's groups, in the order of `alpha` and `gamma`."""
        return self.model.groups

    @property
    def log_evidence(self) -> float:
        """ln p(y | alpha, beta) = ln p(y | w_MAP) + ln p(w_MAP) + (P ln 2 pi - ln det A) / 2, in nats (PRML 5.175).

        It has no term for the symmetries of hidden units. A flat prior without two bounds leaves it undefined, up to a
        constant that depends on the units, and it then warns.
        """
        self.quadratic.curvature.require("log_evidence")
        if reason := self.model.why_no_evidence:
            warn(f"{reason} This number compares only noise levels and network priors, not one formula with another.")
        return self.quadratic.log_evidence

    @full_precision()
    def log_evidence_at(self, *, alpha: Any = None, beta: Any = None) -> float:
        """Return the log evidence at other hyperparameters, with the same weights and curvature.

        Parameters
        ----------
        alpha : float or sequence of float, optional
            The prior precision, of all groups or of each. By default it is this posterior's.
        beta : float or sequence of float, optional
            The noise precision, of all outputs or of each. By default it is this posterior's.

        Returns
        -------
        float
        """
        self.quadratic.curvature.require("log_evidence")
        self.require_independent_rows("log_evidence_at")
        if beta is not None and not self.quadratic.statistics.hold_at_any_beta:
            expand = self.method.expansion_from_rows(self.provenance.problem, ["beta"])
            with differentiable(), seeded(0, self.model.device):
                return expand(self.quadratic.at(alpha, beta)).log_evidence
        if beta is not None:
            self.quadratic.curvature_type.check_beta_can_change(self.model.likelihood)
        return self.quadratic.for_many_values().at(alpha, beta).log_evidence

    @property
    def eigenvalues(self) -> Tensor:
        """The eigenvalues [P] of beta H, largest first, in the units of alpha. Exact ones may be negative."""
        values = self.quadratic.curvature.unclipped_eigenvalues(self.quadratic.curvature_scale)
        if not self.quadratic.curvature_type.is_exact:
            values = values.clamp(min=0)
        zeros = values.new_zeros(max(0, self.model.dim - len(values)))
        return torch.cat([values, zeros]).sort(descending=True).values[: self.model.dim]

    @property
    def clipped(self) -> int:
        """How many negative eigenvalues of the exact Hessian were taken as zero."""
        if not self.quadratic.curvature_type.is_exact:
            return 0
        values = self.eigenvalues
        rounding = 10 * torch.finfo(self.model.dtype).eps * values.abs().max()
        return int((values < -rounding).sum())

    # The distribution of the weights

    @cached_property
    @torch.inference_mode(False)
    def marginal(self) -> LocalQuadratic:
        """The expansion whose covariance allows for the uncertainty of the likelihood's parameters."""
        directions = None if self.info.uncertainty is None else self.info.uncertainty.directions
        return self._at_fitted_likelihood if directions is None else self._at_fitted_likelihood.widened(directions)

    @property
    def _at_fitted_likelihood(self) -> LocalQuadratic:
        return self.quadratic

    @property
    def _units(self) -> SameUnits:
        return self.model.unit_map or SameUnits()

    def gaussian_moments(self) -> tuple[Tensor, Tensor]:
        weights = self.quadratic.model.weights
        return weights, self.quadratic.precision.solve(torch.ones_like(self.model.prior_precision).diag())

    def sample(self, n: int, *, seed: int | None = None) -> Tensor:
        """Draw weights w_MAP + A^-1/2 z, with z standard normal.

        Parameters
        ----------
        n : int
            The number of draws.
        seed : int, optional
            The same seed gives the same draws. None draws from torch's global generator.

        Returns
        -------
        Tensor [n, P]
            `model.by_name` splits them into the network's parameters.
        """
        return self._sample(self.marginal, n, seed=seed)

    @full_precision()
    def _sample(self, quadratic: LocalQuadratic, n: int, *, seed: int | None = None) -> Tensor:
        check_count("n", n)
        weights = self.model.weights
        check_memory(24 * n * len(weights), weights.device, f"{n:,} weight samples", "Draw fewer at a time.")
        precision = quadratic.precision
        with seeded(seed, weights.device), redirected_if_foreign(precision):
            return self._units.constrain(precision.sample_weights(self.quadratic.model, n))[0].to(weights.dtype)

    def joint_draws(self, n: int, seed: int | None) -> Draws:
        """Draw weights, together with those parameters of the likelihood on which they depend."""
        uncertainty = self.info.uncertainty
        if uncertainty is None or uncertainty.names == ("beta",):
            weights = self.sample(n, seed=seed)
            return Draws(weights, weights[:, :0].double(), self.model.sampled_coordinates)
        with seeded(seed, self.model.device):
            points, shifts = uncertainty.draws(self.model.likelihood, n)
            given = self._sample(self._at_fitted_likelihood, n)
        weights = given + self._units.times(shifts).to(given)
        weights = weights.where(self.model.unconstrain(weights)[1][:, None], given)  # a shift may cross a bound
        return Draws(weights, points, uncertainty.coordinates(self.model.likelihood))

    def log_prob(self, weights: Any) -> Tensor:
        """Return ln N(weights | w_MAP, A^-1).

        Parameters
        ----------
        weights : Tensor or array [..., P]

        Returns
        -------
        Tensor [...]
        """
        return self._log_prob(self.marginal, weights)

    @full_precision()
    def _log_prob(self, quadratic: LocalQuadratic, weights: Any) -> Tensor:
        quadratic.curvature.require("log_prob")
        weights = as_tensor(weights, "weights").to(self.model.prior_precision)
        if weights.shape[-1] != self.model.dim:
            raise ValueError(f"weights must have shape (..., {self.model.dim}), not {tuple(weights.shape)}.")
        matvec = partial(quadratic.curvature.matvec, betas=quadratic.curvature_scale)
        points, _ = self._units.unconstrain(weights.reshape(-1, self.model.dim))
        log_probs = quadratic.precision.log_prob(quadratic.model, matvec, points) - self._units.log_det
        return log_probs.reshape(weights.shape[:-1])

    def elbo(self, *, samples: int = 1000, seed: int | None = 0, data: Any = None) -> float:
        """Estimate E_q[ln p(y, w) - ln q(w)], the lower bound on the log evidence that this Gaussian q gives.

        It runs sampled weights through the network itself, so with hidden units it can lie far below `log_evidence`.

        Parameters
        ----------
        samples : int
            The number of weight vectors to draw.
        seed : int, optional
            The same seed gives the same draws. None draws from torch's global generator.
        data : optional
            All the training rows. They are needed once the posterior no longer holds them, as after `load`.

        Returns
        -------
        float
        """
        self.quadratic.curvature.require("log_prob")
        self.require_independent_rows("elbo")
        return training_log_joint(self.model, self.provenance.problem, data).elbo(self.points_and_log_q, samples, seed)

    def points_and_log_q(self, count: int) -> tuple[Tensor, Any]:
        # These are compared with the log joint at the fitted likelihood, so they take its parameters as known.
        weights = self._sample(self.quadratic, count)
        points, _ = self.model.unconstrain(weights)
        if "log_prob" in self.quadratic.curvature.lacks:
            return points, None
        return points, self._log_prob(self.quadratic, weights) + self.model.constrain(points)[1]

    @full_precision()
    def covariance(self, name: str | None = None) -> Tensor:
        """Return the covariance A^-1 of the weights, or one parameter's block of it.

        Parameters
        ----------
        name : str, optional
            A name from the network's `named_parameters()`. The block is over its K free entries, flattened.

        Returns
        -------
        Tensor [P, P], or [K, K]
        """
        size = self.model.dim
        indices_by_name = self.model.by_name(torch.arange(size, device=self.model.device))
        if name is not None and name not in indices_by_name:
            raise ValueError(f"There is no free parameter {name!r}. They are: {', '.join(indices_by_name)}.")
        indices = torch.cat([value.flatten() for key, value in indices_by_name.items() if name in (None, key)])
        what = f"The covariance of {len(indices):,} weights"
        check_memory(16 * len(indices) ** 2, self.model.device, what, "Name one parameter, or use std().")
        rows = []
        for chunk in indices.split(max(1, 2**22 // size)):
            columns = self._units.transposed_times(functional.one_hot(chunk, size).double())
            rows.append(self._units.times(self.marginal.precision.solve(columns))[:, indices])
        covariance = torch.cat(rows)
        return (covariance + covariance.T) / 2

    @full_precision()
    def std(self) -> dict[str, Tensor]:
        """Return the standard deviation sqrt((A^-1)_ii) of each weight.

        Returns
        -------
        dict of str to Tensor
            By parameter name, each in its parameter's shape.
        """
        precision = self.marginal.precision
        return self.model.by_name(self._units.variances(precision.variances(), precision.solve).sqrt())

    # Named parameters

    @cached_property
    def _named(self) -> NamedMarginal:
        self.model.named_values(self._central_values())  # refuses a model that has none
        return NamedMarginal(self._at_fitted_likelihood, self.info, self.info.uncertainty)

    @property
    def _uncertainty(self) -> Uncertainty | None:
        """That of all the likelihood's estimated parameters."""
        # An earlier file does not record whether beta was chosen.
        chose_beta = self.info.chose_beta or (self.method.tune is not None and "beta" not in self.method.tune.fixed)
        if self.info.uncertainty is None and chose_beta and self.model.likelihood.has_beta:
            return Uncertainty.of_betas(self.quadratic)
        return self.info.uncertainty

    def _summarise_hyperparameters(self, level: float) -> tuple[list[str], Tensor]:
        names, columns = super()._summarise_hyperparameters(level)
        likelihood = self.model.likelihood
        tune = self.method.tune
        if self.info.uncertainty is None and tune is not None:  # an earlier file did not record that of a dispersion
            columns[1:, [name in set(likelihood.tuned_parameters) - set(tune.fixed) for name in names]] = math.nan
        if self._uncertainty is not None:
            estimated, found = self._uncertainty.summarise(likelihood, level)
            columns[:, [names.index(name) for name in estimated]] = found.cpu()
        return names, columns

    def by_group(self, name: str, level: float = 0.95) -> Table:
        """Refuse, since the fit had no groups. That of `DependentPosterior` gives each group's value."""
        raise ValueError("The fit was given no group. Fit with lb.Targets(y, group=labels).")

    def _central_values(self) -> Tensor:
        return self.model.weights[None]

    def parameter_draws(self, count: int = DRAWS) -> NamedValues:
        return self._named.draws(count)

    def _summarise_parameters(self, level: float) -> tuple[list[str], Tensor]:
        return self._named.summarise(level)

    def _summarise_derived(self, function: DerivedFunction, level: float) -> Tensor:
        if not function.needs_hyperparameters:
            return self._named.summarise_derived(function, level)
        joint = JointMarginal(self._at_fitted_likelihood, self.info, self._uncertainty)
        return joint.summarise_derived(function, level)

    def _correlations(self) -> tuple[list[str], Tensor]:
        return self._named.correlations()

    # Predictions

    @cached_property
    def linearised(self) -> Linearised:
        """The network linearised at w_MAP under this posterior, from which every prediction in closed form comes."""
        return Linearised(self.marginal, self.calibration, self.info.typical_sigma)

    def predictive(
        self,
        x: Any,
        *,
        trials: Any = None,
        exposure: Any = None,
        group: Any = None,
        position: Any = None,
        samples: int | None = None,
        seed: int = 0,
        progress: bool = True,
    ) -> Predictive:
        """Return the distribution of the targets at `x`, from the network linearised at w_MAP (PRML 5.172).

        The outputs are N(y(x, w_MAP), J A^-1 J'), where J is their Jacobian by the weights. The likelihood adds the
        noise, so one output with Gaussian noise has the variance 1/beta + g'A^-1 g.

        Parameters
        ----------
        x : tensor, array, data frame, a tuple or dict of them, or a loader of batches
            N rows of inputs.
        trials, exposure : optional
            Those of each row, as in `Targets`. By default they are 1, for which the mean is a probability or a rate.
        group, position : optional
            After a Laplace fit that was given these, the prediction is conditioned on the training rows of each
            row's group, and on those near its position. With no label, or an unseen one, the row is of a new group.
        samples : int, optional
            Run this many sampled weights through the network instead. A Gauss-Newton posterior is wide in directions
            which only the linearised network ignores, so the result can be far worse. A warning then says so.
        seed : int
            For the sampled weights.
        progress : bool
            Show a bar once the work has lasted more than a moment.

        Returns
        -------
        Predictive

        Examples
        --------
        >>> x = torch.linspace(-1, 1, 20)[:, None]
        >>> y = 2 * x + 0.1 * torch.sin(50 * x)
        >>> post = lb.fit(lb.Model(lb.mlp(1, (), 1, seed=0)), (x, y))
        >>> round(float(post.predictive([[0.5]]).mean), 1)
        1.0
        """
        self.check_links(group=group, position=position)
        if samples is None:
            with seeded(seed, self.model.device):
                predictive = self._linearised_predictive(x, progress, **in_order_of(x, group=group, position=position))
        else:
            self.require_independent_rows("samples=")
            predictive = sampled_predictive(self.model, self.joint_draws, x, samples, seed, progress, check_linearity)
        return predictive.given(in_order_of(x, trials=trials, exposure=exposure))

    def _linearised_predictive(self, x: Any, progress: bool, group: Any, position: Any) -> Predictive:
        uncertainty = self.info.uncertainty
        if uncertainty is None or uncertainty.names == ("beta",):  # Student-t tails allow for that, where it matters
            return self.linearised.predictive(x, progress)
        weights, likelihoods, shifts = uncertainty.nodes(self.quadratic.model.likelihood)
        shifted = replace(self.linearised, quadratic=self.quadratic).shifted_predictive(x, shifts, progress)
        return by_likelihood(shifted, [slice(node, node + 1) for node in range(len(weights))], likelihoods, weights)

    def sums(self, question: Question) -> Gaussians:
        return laplace_sums(question, self.quadratic, self.info, self._uncertainty)

    def left_out(self, data: Any) -> LeftOut:
        return rows_left_out(self.quadratic, self.calibration, data, self.method.optimizer is not None)

    def output_covariance(self, x: Any) -> Tensor:
        """Return the covariance J A^-1 J' of all the linearised outputs at `x` with each other, without noise.

        Parameters
        ----------
        x : tensor, array, data frame, a tuple or dict of them, or a loader of batches
            N rows of inputs.

        Returns
        -------
        Tensor [N C, N C]
            Output c of row n has the index n C + c.
        """
        return self.linearised.joint(x).covariance()

    def sample_outputs(self, x: Any, n: int, *, seed: int | None = None) -> Tensor:
        """Draw whole functions y(x, w_MAP) + J (w - w_MAP): joint over the rows of `x`, and without noise.

        A curve's draws have its Student-t tails. Where its parameters' ranges matter, they are the formula itself.

        Parameters
        ----------
        x : tensor, array, data frame, a tuple or dict of them, or a loader of batches
            N rows of inputs.
        n : int
            The number of functions.
        seed : int, optional
            The same seed gives the same draws. None draws from torch's global generator.

        Returns
        -------
        Tensor [n, N, ...]
            Each draw has the shape of the network's output.
        """
        return self.linearised.sample_outputs(x, n, seed)

    @differentiable()
    def update(
        self, data: Any, *, optimizer: Any = "auto", tune: Any = "auto", seed: int | None = 0, progress: bool = True
    ) -> "LaplacePosterior":
        """Return the posterior after more rows, tuned again. Its evidence is that of all rows so far.

        The earlier rows are not needed. A posterior keeps up to 1,024 of them, and while that is all of them a tuned
        one is fitted again. After that they enter by their quadratic expansion: Kronecker factors add factor by factor,
        `LowRank` is cut back to its rank, and the other structures add exactly. The expansion holds only near the
        present weights, so if the kept rows show that it has failed, they stand in for the earlier ones. A posterior
        that was pickled, or saved without `rows=True`, has none, and warns of an update that it cannot vouch for.

        Parameters
        ----------
        data : as in `fit`
            The new rows alone.
        optimizer : as in `Laplace`
            "auto" takes the fit's own, if it had one. None adds the rows' curvature at the present weights.
        tune : "auto", Evidence or None
            "auto" tunes as the fit did, unless validation rows have been used since. None keeps alpha and beta.
        seed : int or None
            As in `fit`.
        progress : bool
            Show a bar once the work has lasted more than a moment.

        Returns
        -------
        LaplacePosterior
        """
        self.require_independent_rows("update")
        check_optimizer(optimizer)
        if optimizer == "auto":
            optimizer = self.method.optimizer or "auto"
        if not isinstance(tune, Evidence):
            check_choice("tune", tune, ("auto", None), "or lb.Evidence(...)")
            tune = None if tune is None or self.info.is_validated else self.method.tune
        call = {"optimizer": optimizer, "tune": tune, "posterior": self.quadratic.checksum}
        with synchronized(data, seed, self.model.device, call):
            info = replace(self.info, history=self.history)
            quadratic, info = Update(self.quadratic, info, data, self.method, optimizer, tune, progress).run()
        return LaplacePosterior(quadratic, self.method, info)

    def _summary(self) -> tuple[str, dict[str, str]]:
        dofs = self._named.dofs if self.model.has_named_parameters else None
        lines = search_lines(self.quadratic, self.info, as_structure(self.method.structure).name, lambda: self.clipped)
        lines |= hyperparameter_lines(self.quadratic, self.info, self._tuned_parameter_lines())
        return "Laplace", lines | evidence_lines(self.quadratic, self.has_evidence) | departure_lines(
            self.model, self.info, dofs
        )

    def to_state(self) -> State:
        """Return the state, in which the curvature is not factorised, so that it can still be tuned and updated."""
        quadratic = self.quadratic
        statistics = quadratic.statistics
        curvature = quadratic.curvature
        info = replace(self.info, history=self.history)
        if not keeps_rows():
            statistics = without_targets(self.model.likelihood, statistics)
            curvature = curvature.without_rows(len(self.model.betas))
            info = replace(info, replay_rows=None)
        return (
            super().to_state()
            | info.to_state()
            | {
                "method": self.method,
                "fast_layers": [layer.name for layer in quadratic.curvature.jacobians.layers],
                "curvature": curvature.to_state(),
                "misfit": [statistics.total, statistics.count, statistics.rows, statistics.chi_square],
                "spectral": quadratic.use_eigenvalues,
            }
        )

    @classmethod
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        model = standardised(restore(state["model"], user_code))
        method = state["method"]
        jacobians = JacobianProvider(model.function, state["fast_layers"])
        if len(jacobians.layers) != len(state["fast_layers"]):
            raise ValueError("net= is not the network that was saved: its layers are of other types.")
        quadratic = LocalQuadratic(
            model,
            LossStatistics(*state["misfit"]),
            as_structure(method.structure).restore(state["curvature"], jacobians),
            as_curvature_type(method.curvature),
            use_eigenvalues=state["spectral"],
        )
        posterior = cls(quadratic, method, FitInfo.from_state(state))
        posterior.provenance.seconds = state["seconds"]
        return posterior
