"""Adding rows to a Laplace posterior, with a check that the earlier ones are not forgotten."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from laplacebnn.calibration.training import calibrate_update
from laplacebnn.core.errors import warn
from laplacebnn.core.runtime import progress_bar
from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures import as_structure
from laplacebnn.data.batch import Batch, concatenate
from laplacebnn.diagnostics.fit import check_hyperparameters, check_mode, check_structure
from laplacebnn.diagnostics.named import check_named_parameters
from laplacebnn.diagnostics.residuals import check_chi_square, gamma_share
from laplacebnn.evidence.loop import Evidence, Round
from laplacebnn.evidence.retry import leaves_structure
from laplacebnn.evidence.stages import EvidenceFit
from laplacebnn.evidence.updates import chosen
from laplacebnn.laplace.fit_info import FitInfo
from laplacebnn.laplace.replay import has_forgotten, has_left_expansion, has_widened, sample_replay_rows
from laplacebnn.likelihoods.noise import NoiseLikelihood, has_gaussian_noise
from laplacebnn.model.data_checks import DataMoments
from laplacebnn.model.distributed import read_problem
from laplacebnn.model.problem import Problem
from laplacebnn.optimize import as_optimizer
from laplacebnn.optimize.base import Callback, Optimizer, OptimizeResult
from laplacebnn.optimize.objective import Objective
from laplacebnn.optimize.sequential import SequentialObjective


@dataclass(frozen=True)
class Update:
    """The adding of `data` to the rows behind the expansion `previous`.

    Attributes
    ----------
    method : Laplace
        The options of the first fit.
    optimizer, tune
        As in `Laplace`, for this update.
    """

    previous: LocalQuadratic
    info: FitInfo
    data: Any
    method: Any
    optimizer: Any
    tune: Evidence | None
    progress: bool

    def run(self) -> tuple[LocalQuadratic, FitInfo]:
        """Return the expansion of all the rows, and the record of the fit."""
        problem = read_problem(self.previous.model, self.data)
        if self.optimizer is None:
            quadratic = self._sequential(problem).expand(problem.model)
            return self._finished(problem, quadratic, replace(self.info, optimizer=None, gradient_norm=None))
        problem.data.require_second_pass("the search for w_MAP")
        problem = problem.cached()
        objective = self._sequential(problem)  # refuses a structure that cannot be updated
        kept = self.info.replay_rows
        can_replay = kept is not None and problem.data.has_full_batch
        is_worth_a_refit = self._tunes_with_weights or self.previous.model.defaults.refits_on_update
        if can_replay and self._has_kept_all and is_worth_a_refit:
            return self._refitted(problem, kept)
        with progress_bar("Updating", self.progress, unit=" rounds") as bar:
            optimizer = as_optimizer(self.optimizer, problem)
            result = optimizer.start(objective, bar.update).minimize(objective.expand_ggn(problem.model))
            info = self.info
            if self._is_sound(result.quadratic):
                result, info = self._tuned_with_weights(objective, optimizer, result, bar.update)
            elif can_replay and (self._has_kept_all or self._kept_share > 2 * gamma_share(self.previous)):
                return self._refitted(problem, kept if self._has_kept_all else self._stand_ins())
            else:
                result = self._replayed(objective, optimizer, result, bar.update)
        check_mode(result, optimizer.advice)
        if kept is None and not problem.linear:
            self._check_unguarded(problem, result.quadratic)
        return self._finished(problem, result.quadratic, info.after_search(optimizer, result))

    @property
    def _kept_share(self) -> float:
        kept = self.info.replay_rows
        if kept is None:
            return 0.0
        return float(kept.y.entry_weights.double().sum() / self.previous.statistics.count.sum())

    @property
    def _has_kept_all(self) -> bool:
        return self._kept_share > 1 - 1e-9

    @property
    def _tunes_with_weights(self) -> bool:
        """Whether to tune as a fit does that finds the weights. A trained network is tuned at fixed weights."""
        return self.tune is not None and self.optimizer is not None and self.method.optimizer is not None

    def _sequential(self, problem: Problem) -> SequentialObjective:
        """Return the error of the rows of `problem`, with the earlier rows' expansion as their prior."""
        previous = self.previous
        structure = as_structure(self.method.structure)
        operator = CurvatureOperator(problem, previous.curvature_type, structure, previous.curvature)
        return SequentialObjective(operator, previous)

    def _is_sound(self, quadratic: LocalQuadratic) -> bool:
        """Return whether the earlier rows' expansion still holds at these weights, as far as the kept rows show."""
        kept = self.info.replay_rows
        if kept is None:
            return True
        # Only the weights are on trial: a noise level that the new rows have raised widens the error bars rightly.
        quadratic = quadratic.with_hyperparameters(chosen(self.previous.model, self._held(quadratic)))
        return not (has_forgotten(self.previous, quadratic.model, kept) or has_widened(self.previous, quadratic, kept))

    def _check_unguarded(self, problem: Problem, quadratic: LocalQuadratic) -> None:
        """Warn if the new rows show a fault that only the earlier ones could have mended."""
        if has_left_expansion(self.previous, quadratic.model, problem):
            fault = "moved the weights too far for the earlier rows' quadratic expansion to hold"
        elif self._tunes_with_weights and problem.has_hidden_units and leaves_structure(problem, quadratic.model, 3):
            fault = "leaves structure in the new rows' residuals, which only a fresh search could find"
        else:
            return
        warn(
            f"The update {fault}, and this posterior holds none of the earlier rows, so it cannot be trusted. "
            "Fit again on all rows, or keep some with lb.save(posterior, path, rows=True)."
        )

    def _held(self, quadratic: LocalQuadratic) -> tuple[str, ...]:
        """Return the hyperparameters that stay: the user's, and any whose re-estimation needs the earlier rows."""
        likelihood = quadratic.model.likelihood
        has_formula = has_gaussian_noise(likelihood) and quadratic.statistics.hold_at_any_beta
        fixed = ("alpha", "beta") if self.tune is None else self.tune.fixed
        return (*fixed, *likelihood.tuned_parameters, *(() if has_formula else ("beta",)))

    def _tuned_with_weights(
        self, objective: Objective, optimizer: Optimizer, result: OptimizeResult, callback: Callback
    ) -> tuple[OptimizeResult, FitInfo]:
        """Run the evidence loop on from a sequential result. Keep its outcome if that is better, and sound."""
        start = result.quadratic
        fixed = self._held(start)
        if self.tune is None or not self._tunes_with_weights or not chosen(start.model, fixed):
            return result, self.info
        options = replace(self.tune, fixed=fixed)
        found = EvidenceFit(objective, optimizer, options, DataMoments.of(objective.problem), callback).resume(start)
        quadratic = found.mode.quadratic
        is_sound = self._is_sound(quadratic)
        if self.info.replay_rows is None and not objective.linear:
            is_sound = not has_left_expansion(self.previous, quadratic.model, objective.problem)
        if not objective.linear and (quadratic.log_evidence < start.log_evidence or not is_sound):
            return result, self.info
        check_hyperparameters(quadratic, found.converged, fixed)
        return found.mode, replace(self.info, hyperparameters_converged=found.converged)

    def _replayed(
        self, objective: Objective, optimizer: Optimizer, result: OptimizeResult, callback: Callback
    ) -> OptimizeResult:
        """Mend an unsound result with too few kept rows to refit on, or warn that it cannot be mended."""
        kept = self.info.replay_rows
        assert kept is not None
        problem = objective.problem
        both = problem.data.append_rows(kept)
        if both is not None and has_forgotten(self.previous, result.quadratic.model, kept):
            # The replayed rows count twice in the search, but once in the result.
            replaying = self._sequential(problem.with_data(both))
            result = optimizer.start(replaying, callback).minimize(replaying.expand_ggn(problem.model))
            result = result._replace(quadratic=objective.expand(result.quadratic.model))
            if not has_widened(self.previous, result.quadratic, kept):
                return result
        warn(
            "The update moved the weights so far that the earlier rows are fitted worse, or have wider error bars than "
            "before. Fit again on all rows."
        )
        return result

    @torch.no_grad()
    def _stand_ins(self) -> Batch:
        """Return the kept rows, weighted up to stand for all the earlier ones.

        Under additive noise each comes with its mirror image in the earlier fit. Their residuals then cancel, so the
        function stays as accurate as all the earlier rows made it, and does not follow the noise of these few.
        """
        kept = self.info.replay_rows
        assert kept is not None
        model = self.previous.model
        y = kept.y
        weight = (y.values.new_ones(len(y), *[1] * (y.values.ndim - 1)) if y.weight is None else y.weight).double()
        y = y.with_weight(weight / self._kept_share)
        if not isinstance(model.likelihood, NoiseLikelihood) or y.censored is not None:
            return Batch(kept.x, y)
        output = model.function(model.weights, kept.x)
        residuals = model.likelihood.transform.inv(y.values) - output
        y = y.with_weight(weight / self._kept_share / 2)
        sides = [y.with_values(model.likelihood.transform(output + sign * residuals)) for sign in (1, -1)]
        return concatenate([Batch(kept.x, side) for side in sides])

    def _refitted(self, problem: Problem, earlier: Batch | None) -> tuple[LocalQuadratic, FitInfo]:
        """Fit the new rows together with the `earlier` ones, from the present weights."""
        tune = self.tune if self._tunes_with_weights else None
        method = replace(self.method, optimizer=self.optimizer, tune=tune)
        fitted = method.fit_rows(self.previous.model.in_user_units(), self.data, self.progress, earlier)
        quadratic = fitted.quadratic
        if tune is None:
            names = ("optimizer", "weights_converged", "gradient_norm", "profiles")
            searched = {name: getattr(fitted.info, name) for name in names}
            return self._finished(problem, quadratic, replace(self.info, **searched), is_checked=True)
        replay_rows = fitted.info.replay_rows if self._has_kept_all else self._replay_rows(problem, quadratic)
        history = (*self.info.history, Round.of("update", quadratic))
        return quadratic, replace(fitted.info, history=history, replay_rows=replay_rows, reason=self.info.reason)

    def _replay_rows(self, problem: Problem, quadratic: LocalQuadratic) -> Batch | None:
        earlier_share = float(self.previous.statistics.count.sum() / quadratic.statistics.count.sum())
        return sample_replay_rows(problem, self.info.replay_rows, earlier_share)

    def _finished(
        self, problem: Problem, quadratic: LocalQuadratic, info: FitInfo, is_checked: bool = False
    ) -> tuple[LocalQuadratic, FitInfo]:
        """Tune at these weights unless the search has tuned, check the result, and complete the record."""
        quadratic.statistics.check_finite()
        fixed = self._held(quadratic)
        if self.tune is not None and not self._tunes_with_weights and chosen(quadratic.model, fixed):
            quadratic, converged, _ = self.method.tune_expansion(quadratic, fixed, None)
            check_hyperparameters(quadratic, converged, fixed)
            info = replace(info, hyperparameters_converged=converged)
        if not is_checked:
            check_structure(quadratic)
            check_chi_square(quadratic)
            check_named_parameters(quadratic)
        info = info.after_tuning(quadratic, fixed, None)
        return quadratic, replace(
            info,
            history=(*info.history, Round.of("update", quadratic)),
            replay_rows=self._replay_rows(problem, quadratic),
            profiles=info.profiles if is_checked else (),  # only a fit to all the rows can trace them
            calibration=calibrate_update(info.calibration, quadratic, problem),
        )
