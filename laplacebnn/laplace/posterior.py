"""The result of the Laplace approximation."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.devices import full_precision
from laplacebnn.core.errors import check_count
from laplacebnn.core.memory import check_memory
from laplacebnn.core.posterior import Posterior, listed, outcome
from laplacebnn.core.runtime import differentiable, progress_bar, seeded
from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.full import Full
from laplacebnn.curvature.types import check_beta_can_change
from laplacebnn.data.batch import Batch
from laplacebnn.data.distributed import synchronized
from laplacebnn.data.inputs import as_tensor
from laplacebnn.laplace.diagnostics import check_mode, check_output, check_structure
from laplacebnn.laplace.updates import Round
from laplacebnn.laplace.updating import continued_mode, recall
from laplacebnn.model.distributed import read_problem
from laplacebnn.model.problem import Problem
from laplacebnn.optimize.adam import check_optimizer, chosen_optimizer
from laplacebnn.optimize.sequential import Continued
from laplacebnn.prediction.forecast import Calibration
from laplacebnn.prediction.joint import JointOutputs
from laplacebnn.prediction.linearised import UNCALIBRATED, linearised, sampled
from laplacebnn.prediction.predictive import Predictive
from laplacebnn.prediction.sampled import training_log_joint


@dataclass(frozen=True)
class Report:
    """How a fit went. `search` names the optimiser, or is None where the weights were given.

    `recalled` is a few of the rows, by which an update sees that it forgets.
    """

    search: str | None
    found_mode: bool
    settled: bool
    gradient_norm: float | None
    history: tuple[Round, ...]
    recalled: Batch | None = None
    calibration: Calibration = UNCALIBRATED


class LaplacePosterior(Posterior):
    """N(w_MAP, A^-1). Every value is for the weights, alpha and beta that `model` holds.

    Attributes
    ----------
    model : Model
    converged : bool
        Whether the searches for the weights and for the hyperparameters, where there were any, converged.
    gradient_norm : float or None
        Of E at the returned weights, if they were searched for.
    history : tuple of Round
        The stage, alpha, beta, gamma, error and log evidence of each round.
    calibration : Calibration
        The `temperature`, or the Student-t's `spread` and `dof`, that `tune` fitted for the linearised predictive.
    """

    gaussian = True

    def __init__(self, state: LocalQuadratic, method: Any, report: Report, problem: Problem | None = None) -> None:
        self._state, self._method, self._report, self._problem = state, method, report, problem
        self.model, self.gradient_norm = state.model, report.gradient_norm
        self.calibration = report.calibration
        self.converged = report.found_mode and report.settled
        self.history = report.history or (Round.of("mode", state),)

    @property
    def gamma(self) -> Tensor:
        """The number of well-determined weights in each group."""
        return self._state.gamma.clone()

    @property
    def groups(self) -> tuple[str, ...]:
        """The names of the prior's groups."""
        return self.model.groups

    @property
    def log_evidence(self) -> float:
        """ln p(y | alpha, beta), without a term for the symmetries of hidden units."""
        return self._state.log_evidence

    @full_precision()
    def log_evidence_at(self, *, alpha: Any = None, beta: Any = None) -> float:
        """The log evidence at other hyperparameters, with the same weights and curvature."""
        if beta is not None:
            check_beta_can_change(self.model.likelihood, self._state.source)
        return self._state.for_many_values().at(alpha, beta).log_evidence

    @property
    def eigenvalues(self) -> Tensor:
        """The P eigenvalues of beta H, largest first. Those of the exact Hessian are given before clipping."""
        curvature, scale = self._state.curvature, self._state.scale
        exact = isinstance(curvature, Full) and curvature.indefinite
        values = curvature.signed_spectrum(scale) if exact else curvature.spectrum(scale)  # type: ignore[attr-defined]
        size = self.model.function.size
        return torch.cat([values, values.new_zeros(max(0, size - len(values)))]).sort(descending=True).values[:size]

    @property
    def clipped(self) -> int:
        """How many negative eigenvalues of the exact Hessian were taken as zero."""
        if not self._state.source.exact:
            return 0
        values = self.eigenvalues
        return int((values < -10 * torch.finfo(self.model.function.dtype).eps * values.abs().max()).sum())

    @full_precision()
    def sample(self, n: int, *, seed: int | None = None) -> Tensor:
        """Draw weights, of shape [n, P]."""
        check_count("n", n)
        weights = self.model.weights
        check_memory(24 * n * len(weights), weights.device, f"{n:,} weight samples", "Draw fewer at a time.")
        with seeded(seed, weights.device):
            return self._state.factor.sample(n).add_(weights).to(weights.dtype)

    @full_precision()
    def log_prob(self, weights: Any) -> Tensor:
        """The log density at weights of shape [..., P]."""
        state, precision = self._state, self.model.prior_precision
        weights = as_tensor(weights, "weights").to(precision)
        if weights.shape[-1] != len(precision):
            raise ValueError(f"weights must have shape (..., {len(precision)}), not {tuple(weights.shape)}.")
        offset = (weights - self.model.weights).reshape(-1, len(precision))
        distance = (offset * (state.curvature.matvec(offset, state.scale) + precision * offset)).sum(1)
        log_det = state.factor.log_det_ratio() + (precision / (2 * math.pi)).log().sum()
        return ((log_det - distance) / 2).reshape(weights.shape[:-1])

    @property
    def _centre(self) -> Tensor:
        return self.model.weights

    def elbo(self, *, samples: int = 1000, seed: int | None = 0, data: Any = None) -> float:
        """This Gaussian's lower bound on the log evidence, by Monte Carlo, over the training rows or those of `data`.

        It runs sampled weights through the network itself, so with hidden units it can lie far below `log_evidence`.
        """

        def draw(count: int) -> tuple[Tensor, Tensor]:
            weights = self.sample(count)
            return weights, self.log_prob(weights)

        return training_log_joint(self.model, self._problem, data).elbo(draw, samples, seed)

    @full_precision()
    def covariance(self, name: str | None = None) -> Tensor:
        """A^-1, of shape [P, P], or its block for the flattened parameter of that name."""
        size, device = self.model.function.size, self.model.function.device
        places = self.model.by_name(torch.arange(size, device=device))
        if name is not None and name not in places:
            raise ValueError(f"There is no free parameter {name!r}. They are: {', '.join(places)}.")
        index = torch.cat([place.flatten() for key, place in places.items() if name in (None, key)])
        what = f"The covariance of {len(index):,} weights"
        check_memory(16 * len(index) ** 2, device, what, "Name one parameter, or use std().")
        units = (torch.nn.functional.one_hot(rows, size).double() for rows in index.split(max(1, 2**22 // size)))
        covariance = torch.cat([self._state.factor.solve(rows)[:, index] for rows in units])
        return (covariance + covariance.T) / 2

    @full_precision()
    def std(self) -> dict[str, Tensor]:
        """The standard deviation of each weight, by parameter name and in that parameter's shape."""
        return self.model.by_name(self._state.factor.variances().sqrt())

    def predictive(self, x: Any, *, samples: int | None = None, seed: int = 0, progress: bool = True) -> Predictive:
        """The distribution of the targets at `x`, from the network linearised at w_MAP (PRML 5.172).

        Parameters
        ----------
        x : tensor, array, data frame, a tuple or dict of them, or a loader of batches
        samples : int, optional
            Run this many sampled weights through the network instead. Under a Gauss-Newton posterior
            that can be far worse, since it is wide in directions that only the linearised network ignores.
        """
        if samples is None:
            return linearised(self._state, x, progress, self.calibration)
        return sampled(self.model, self.sample, x, samples, seed, progress)

    def output_covariance(self, x: Any) -> Tensor:
        """The joint covariance J A^-1 J' of the linearised outputs at `x`, flattened to [N C, N C], without noise."""
        return JointOutputs(self._state, x).covariance()

    def sample_outputs(self, x: Any, n: int, *, seed: int | None = None) -> Tensor:
        """Draw whole functions: the linearised outputs [n, N, ...], joint over the rows of `x`, without noise."""
        return JointOutputs(self._state, x).sample(n, seed)

    @differentiable()
    def update(
        self, data: Any, *, optimizer: Any = "auto", seed: int | None = 0, progress: bool = True
    ) -> "LaplacePosterior":
        """The posterior after more rows, at the same alpha and beta. Its evidence is that of all rows so far.

        The earlier rows enter by their quadratic term, so they are not needed. Kronecker factors add factor by
        factor, and `LowRank` is cut back to its rank; the other structures add exactly. That term takes the present
        weights as their mode, and holds only near them, so a few recalled rows guard against forgetting.

        Parameters
        ----------
        optimizer : as in `Laplace`
            "auto" takes the fit's own, if it had one. None adds the rows' curvature at the present weights.
        """
        check_optimizer(optimizer)
        optimizer = (self._method.optimizer or "auto") if optimizer == "auto" else optimizer
        past, report, structure = self._state, self._report, self._method.structure
        call = {"optimizer": optimizer, "posterior": past.signature}
        with (
            synchronized(data, seed, self.model.device, call),
            progress_bar("Updating", progress, unit=" rounds") as bar,
        ):
            problem = read_problem(self.model, data)
            if optimizer is not None:
                problem.data.require_second_pass("the search for w_MAP")
                CurvatureOperator(problem, past.source, structure, past.curvature)  # refuses what cannot fit
                problem = problem.cached()
            if optimizer is None:
                state = Continued(CurvatureOperator(problem, past.source, structure, past.curvature), past).expand(
                    problem.model
                )
                report = replace(report, search=None, gradient_norm=None)
            else:
                chosen = chosen_optimizer(optimizer, problem)
                mode = continued_mode(past, problem, structure, chosen, report.recalled, bar.update)
                check_mode(mode)
                state, found = mode.expansion, mode.converged
                report = replace(report, search=chosen.description, found_mode=found, gradient_norm=mode.gradient_norm)
            recalled = recall(problem, report.recalled, float(past.misfit.count.sum() / state.misfit.count.sum()))
        check_output(state)
        check_structure(state)
        history = (*self.history, Round.of("update", state))
        return LaplacePosterior(state, self._method, replace(report, history=history, recalled=recalled))

    def _summary(self) -> tuple[str, dict[str, str]]:
        state, report = self._state, self._report
        curvature = f"{state.source.description}, {state.curvature.description}"
        if state.source.exact:
            curvature += f", {self.clipped} negative eigenvalues clipped"
        search = "as given"
        if report.search is not None:
            search = f"by {report.search}, {outcome(report.found_mode)}, gradient norm {report.gradient_norm:.2g}"
        lines = {"curvature": curvature, "weights": search, "alpha": _by_group(self.groups, self.alpha)}
        if not report.settled:
            lines["alpha"] += " (NOT converged)"
        if self.beta is not None:
            scale = self.model.betas
            lines["beta"] = f"{listed(scale)} (noise scale {listed(scale.rsqrt())})"
        lines["gamma"] = f"{self.gamma.sum():,.1f} of {self.model.function.size:,} weights are well determined"
        lines["log evidence"] = f"{self.log_evidence:,.2f}"
        if self.calibration != UNCALIBRATED:
            lines["calibration"] = str(self.calibration)
        return "Laplace", lines


def _by_group(names: tuple[str, ...], values: Tensor) -> str:
    if len(names) == 1:
        return listed(values)
    if len(names) > 6:
        return f"{values.min():.4g} to {values.max():.4g} over {len(names)} groups"
    return ", ".join(f"{name}: {value:.4g}" for name, value in zip(names, values.tolist()))
