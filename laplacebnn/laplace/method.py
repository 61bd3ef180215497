"""The Laplace approximation, as a method for `fit`."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from laplacebnn.calibration.training import calibrate_fit
from laplacebnn.core.errors import check_choice, warn
from laplacebnn.core.posterior import Method, Posterior
from laplacebnn.core.runtime import progress_bar
from laplacebnn.core.saving.serialize import SAVED_IF_SET, is_option, loadable_option
from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures import as_structure
from laplacebnn.curvature.types import as_curvature_type
from laplacebnn.data.batch import Batch
from laplacebnn.diagnostics.fit import check_hyperparameters, check_mode, check_sampled_rank, check_structure
from laplacebnn.diagnostics.levels import check_levels, check_separation
from laplacebnn.diagnostics.named import check_enough_points, check_named_parameters, check_profiles
from laplacebnn.diagnostics.residuals import check_chi_square, check_residuals, gamma_share
from laplacebnn.diagnostics.serial import check_serial_correlation
from laplacebnn.evidence.hyperparameters import LearnedParameters, learned_names
from laplacebnn.evidence.learning import LearningFit
from laplacebnn.evidence.likelihood_step import names_without_formula
from laplacebnn.evidence.loop import Evidence, Round, Step
from laplacebnn.evidence.stages import tune_at_fixed_weights
from laplacebnn.evidence.updates import chosen
from laplacebnn.laplace.density import fit_density
from laplacebnn.laplace.dependent import check_takes_links, fit_dependent
from laplacebnn.laplace.fit_info import FitInfo, noise_dof
from laplacebnn.laplace.posterior import LaplacePosterior
from laplacebnn.laplace.replay import sample_replay_rows
from laplacebnn.likelihoods.base import has_own_log_prob
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.noise import DEFAULT_BETA, has_default_beta
from laplacebnn.model.adapting import read_adapted, takes_defaults, without_copies
from laplacebnn.model.data_checks import DataMoments, check_likelihood_fits, typical_sigma
from laplacebnn.model.density import Density
from laplacebnn.model.density_log_joint import DensityLogJoint
from laplacebnn.model.distributed import read_in_user_units, read_problem
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem
from laplacebnn.optimize import as_optimizer, check_optimizer
from laplacebnn.optimize.base import Callback, Optimizer, OptimizeResult
from laplacebnn.optimize.objective import Objective
from laplacebnn.optimize.profiles import find_profiles
from laplacebnn.optimize.stationary import with_stationary_parameters

#: The full structure keeps a matrix for each beta, so more outputs than this share one.
MOST_BETAS = 16


@loadable_option
@dataclass(frozen=True, kw_only=True)
class Laplace(Method):
    """A Gaussian posterior at w_MAP, with precision A = diag(alpha) + beta H (PRML 5.166).

    On a `Density` it takes the exact Hessian at the mode, and tunes nothing.

    Parameters
    ----------
    curvature : "ggn", "exact", "sampled_fisher", "empirical_fisher" or SampledFisher, default "ggn"
        What stands for H. "ggn" is the generalised Gauss-Newton matrix, and "sampled_fisher" a cheap estimate of it
        for many outputs. "exact" is the Hessian with its negative eigenvalues clipped. "empirical_fisher" is the sum
        of the outer products of the rows' gradients.
    structure : "full", "kron", "ekfac", "diag", "matrix_free", "auto", LowRank or Nystrom, default "full"
        What is kept of H: all of it, two Kronecker factors for each layer, the same factors with corrected
        eigenvalues, its diagonal, or only draws from the posterior. "auto" takes the best of "full", "kron" and "diag"
        that fits the memory and a few minutes, and samples the curvature of very many outputs.
    optimizer : "auto", "cg", "lbfgs", "adam", CG, LBFGS, Adam or None, default "auto"
        "auto" is "cg", or "adam" for a non-smooth network, such as one with ReLU. None keeps the weights as given.
        A curve takes only "auto", a Levenberg-Marquardt search, or None.
    tune : Evidence or None, default Evidence()
        How alpha and beta are chosen. None keeps them as given.
    calibrate : bool
        With `tune`, let the predictive depart from the textbook's where the data show that it must: beyond the inputs'
        range, where the noise varies, and for a trained network. Exact copies of rows count once. False always gives
        the textbook's.

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> y = (2 * x).sin() + 0.1 * (40 * x).cos()
    >>> model = lb.Model(lb.mlp(1, 3, 1, seed=0), lb.Gaussian(100.0))
    >>> post = lb.fit(model, (x, y), lb.Laplace(structure="kron", optimizer=None, tune=None))
    >>> post.beta, post.covariance().shape
    (100.0, torch.Size([10, 10]))
    """

    curvature: Any = "ggn"
    structure: Any = "full"
    optimizer: str | Optimizer | None = "auto"
    tune: Evidence | None = field(default_factory=Evidence)
    calibrate: bool = field(default=True, metadata=SAVED_IF_SET)

    def __post_init__(self) -> None:
        as_structure(self.structure).check_options(as_curvature_type(self.curvature), n_betas=1)
        check_optimizer(self.optimizer)
        check_choice("calibrate", self.calibrate, (True, False))
        if isinstance(self.tune, str) and self.tune == "evidence":
            object.__setattr__(self, "tune", Evidence())
        if not isinstance(self.tune, Evidence):
            check_choice("tune", self.tune, ("evidence", None), "or lb.Evidence(...)")
        elif self.tune.learn and (self.optimizer is None or as_curvature_type(self.curvature).is_exact):
            raise ValueError(
                'learn= needs w_MAP in each round, and its Jacobian. Give an optimizer, and curvature="ggn".'
            )

    def operator(self, problem: Problem) -> CurvatureOperator:
        """Return what computes the curvature of `problem` with these options. It refuses a job that is too large."""
        return CurvatureOperator(problem, as_curvature_type(self.curvature), as_structure(self.structure))

    def run(self, model: Any, data: Any, progress: bool) -> Posterior:
        if isinstance(model, Density):
            if not as_structure(self.structure).is_full:
                raise ValueError('A Density has no layers or rows to give a structure. Use structure="full".')
            return fit_density(DensityLogJoint(model, data), search=self.optimizer is not None)
        return self.fit_rows(model, data, progress, takes_links=True)

    def fit_rows(
        self, model: Model, data: Any, progress: bool, earlier: Batch | None = None, takes_links: bool = False
    ) -> LaplacePosterior:
        """Fit a model to `data`, together with any `earlier` rows that an update has kept.

        Rows that depend on each other are refused, unless the caller `takes_links`.
        """
        model = self._with_held_values_stated(model)
        names = [] if self.tune is None or self.optimizer is None else learned_names(model, self.tune.learn)
        learned = LearnedParameters(model, names) if names else None
        problem, as_given = self._read(learned.model if learned else model, data, earlier, takes_links)
        if has_default_beta(model.likelihood):
            problem = self._with_beta_for_each_output(problem)
        if problem.links:
            self.check_noise(problem)
            return fit_dependent(self, problem, progress)
        method, reason = self._chosen(problem)
        posterior = method.fit_problem(problem, learned, progress)
        if earlier is None and self._looks_at_row_order(posterior.provenance.problem):
            check_serial_correlation(as_given, posterior.quadratic.model)
        if method is self:
            return posterior
        info = replace(posterior.info, reason=reason)
        return LaplacePosterior(posterior.quadratic, method, info, posterior.provenance.problem)

    def _looks_at_row_order(self, fitted: Problem | None) -> bool:
        """Return whether to run the network again on the first rows. Frozen layers run only once, but to calibrate."""
        if fitted is not None and fitted.before_features is not None:
            return self.tune is not None and self.calibrate
        return self.tune is not None or self.optimizer is not None

    def _with_held_values_stated(self, model: Model) -> Model:
        """Return a network whose held alpha and beta count as the user's, here and in any later fit of the result."""
        held = {"alpha", "beta"} if self.tune is None else set(self.tune.fixed)
        if not model.defaults.unit_scale:
            return model
        if "alpha" in held and takes_defaults(model) and model.prior.alpha_is_default:
            model = model.replace(alpha=model.prior.alpha)
        return model.replace(beta=model.betas) if "beta" in held and has_default_beta(model.likelihood) else model

    def _read(self, model: Model, data: Any, earlier: Batch | None, takes_links: bool) -> tuple[Problem, Problem]:
        """Return the problem to fit, and that of the rows in the user's order.

        Unless the user has stated or holds alpha, the first is adapted to the data.
        """
        adapts = takes_defaults(model) and self.tune is not None and "alpha" not in self.tune.fixed
        if self.optimizer is None:
            problem = read_problem(model.changed(is_adapted=True) if adapts else model, data)
            return problem, problem
        as_given: list[Problem] = []

        def prepare(problem: Problem) -> Problem:
            as_given.append(problem)
            if problem.links and takes_links:
                check_takes_links(self, problem.model)
            else:
                problem.require_independent_rows()
            problem.data.require_second_pass("the search for w_MAP")
            as_structure(self.structure).check_model(problem.model)
            self._chosen(problem)[0].operator(problem)  # refuses what is too large, before the rows are read
            rows = problem.data.cached()
            if earlier is not None:
                rows = (rows.append_rows(earlier) or rows).cached()
            problem = problem.with_data(rows)
            return without_copies(problem) if adapts and self.calibrate else problem

        if adapts:
            problem = read_adapted(model, data, prepare)
        else:
            problem = prepare(read_in_user_units(model, data).standardised())
        return problem, as_given[0]

    def _chosen(self, problem: Problem) -> tuple["Laplace", str | None]:
        """Return these options with the structure and the curvature that "auto" takes, and its reason."""
        given = as_structure(self.structure)
        curvature_type = as_curvature_type(self.curvature)
        choice = given.choose(problem, curvature_type, searches=self.optimizer is not None)
        if choice.structure is given:
            return self, None
        curvature = self.curvature if choice.curvature_type is curvature_type else choice.curvature_type
        return replace(self, structure=choice.structure.name, curvature=curvature), choice.reason

    def _with_beta_for_each_output(self, problem: Problem) -> Problem:
        """Return the problem with a default beta for each column of y, if the options allow it."""
        model = problem.model
        shape = problem.example_output.shape[1:]
        is_left_open = self.tune is not None and "beta" not in self.tune.fixed
        is_suited = is_option(model.likelihood) and model.defaults.unit_scale and len(shape) == 1
        if not (is_left_open and is_suited and 1 < shape[0] <= MOST_BETAS):
            return problem
        scales = problem.network.ends[-1].scale.double() if problem.network.ends else model.betas.new_ones(shape)
        separate = problem.with_model(model.replace(beta=DEFAULT_BETA / scales.square()))
        try:
            self.operator(separate)
        except ValueError:  # this curvature or structure takes one beta, or has no room for more
            return problem
        return separate

    def fit_problem(self, problem: Problem, learned: LearnedParameters | None, progress: bool) -> LaplacePosterior:
        """Fit rows that are already read, with a structure other than "auto". `learned` is what `learn=` names."""
        structure = as_structure(self.structure)
        structure.check_model(problem.model)
        self.check_noise(problem)
        if self.optimizer is None:
            return self._fit_at_given_weights(problem, progress)
        if not structure.guides_a_search:
            return self._fit_after_search(problem, learned, progress)
        return self._fit_weights(problem, as_optimizer(self.optimizer, problem), learned, progress)

    def _fit_after_search(
        self, problem: Problem, learned: LearnedParameters | None, progress: bool
    ) -> LaplacePosterior:
        """Find the weights, alpha and beta with the structure that "auto" takes. Then compute the given one there."""
        choice = as_structure("auto").choose(problem, as_curvature_type(self.curvature), searches=True)
        guide = replace(self, structure=choice.structure, curvature=choice.curvature_type, calibrate=False)
        found = guide.fit_problem(problem, learned, progress)
        problem = found.provenance.problem
        assert problem is not None
        quadratic = self.operator(problem).expand(found.quadratic.model)
        check_structure(quadratic)
        calibration = UNCALIBRATED if self.tune is None else self.calibration(quadratic, problem)
        return LaplacePosterior(quadratic, self, replace(found.info, calibration=calibration), problem)

    def check_noise(self, problem: Problem) -> None:
        """Check that the model has a noise level, or enough points to estimate one."""
        model = problem.model
        chooses_beta = self.tune is not None and "beta" in chosen(model, self.tune.fixed)
        check_enough_points(problem, chooses_beta)
        if self.tune is not None and "cut" not in self.tune.fixed:
            check_levels(problem)
        if has_default_beta(model.likelihood) and not (chooses_beta or model.defaults.unit_scale):
            warn("beta is held at its default, which knows nothing of the targets' units. Give it, as Gaussian(beta).")

    def _fit_weights(
        self, problem: Problem, optimizer: Optimizer, learned: LearnedParameters | None, progress: bool
    ) -> LaplacePosterior:
        # A last layer's inputs cannot be cached while learned parameters change them.
        objective = Objective(self.operator(problem if learned else problem.cached()))
        moments = DataMoments.of(objective.problem)
        moments.check_scale(objective.problem, holds_prior=self.tune is None or "alpha" in self.tune.fixed)
        if self.tune is not None:
            moments.check_targets_vary(problem.model.likelihood)
        with progress_bar("Fitting", progress, unit=" rounds") as bar:
            mode, tuned, history = self._search(objective, problem.model, optimizer, learned, moments, bar.update)
            start = optimizer.better_start(objective, mode)
            if start is not None:
                model = objective.problem.model.replace(weights=start)
                objective = Objective(self.operator(objective.problem.with_model(model)))
                mode, tuned, history = self._search(objective, model, optimizer, learned, moments, bar.update)
        if self.tune is not None:
            guarded = ("alpha", "beta") if learned and problem.model.defaults.start else ()
            check_hyperparameters(mode.quadratic, tuned, self.tune.fixed + guarded)
        is_curve = "profile" in problem.model.defaults.checks
        mode, stationary = with_stationary_parameters(mode, objective) if is_curve else (mode, [])
        check_separation(objective.problem, mode.quadratic, self.tune)
        check_mode(mode, optimizer.advice)
        is_regular = check_named_parameters(mode.quadratic, stationary)
        info = FitInfo(tuple(history), tuned).after_search(optimizer, mode)
        if start is not None:
            info = replace(info, optimizer=f"{info.optimizer} from another start, since the given one failed")
        if is_curve and is_regular and mode.converged:
            dof = math.inf if self.tune is None else noise_dof(mode.quadratic, self.tune.fixed)
            info = replace(info, profiles=find_profiles(mode.quadratic, objective, dof, stationary))
            check_profiles(mode.quadratic, info.profiles)
        return self._posterior(mode.quadratic, info, objective.problem)

    def _search(
        self,
        objective: Objective,
        model: Model,
        optimizer: Optimizer,
        learned: LearnedParameters | None,
        moments: DataMoments,
        callback: Callback,
    ) -> tuple[OptimizeResult, bool, list[Round]]:
        """Return the mode from the model's weights, whether the hyperparameters converged, and the rounds."""
        if self.tune is None:
            search = optimizer.start(objective, callback)
            mode = search.minimize(search.begin(objective, model))
            return mode, True, [Round.of("mode", mode.quadratic)]
        evidence_fit = LearningFit(objective, optimizer, self.tune, moments, callback)
        mode, tuned = evidence_fit.learn(learned) if learned else evidence_fit.run()
        return mode, tuned, evidence_fit.history

    def _fit_at_given_weights(self, problem: Problem, progress: bool) -> LaplacePosterior:
        if self.tune is not None and "beta" not in self.tune.fixed:
            as_curvature_type(self.curvature).check_beta_can_change(problem.model.likelihood)
        if as_structure(self.structure).takes_many_passes:
            self.operator(problem)  # refuses what is too large, before the rows are read
            problem = problem.cached()
        elif self.tune is not None:
            problem = problem.with_few_features_cached()
        problem.data.progress = progress
        quadratic = self.operator(problem).expand(problem.model)
        problem.data.progress = False
        quadratic.statistics.check_finite()
        history: tuple[Round, ...] = ()
        tuned = True
        if self.tune is not None:
            quadratic, tuned, history = self.tune_expansion(quadratic, self.tune.fixed, problem)
        elif not quadratic.curvature.is_full:
            quadratic = quadratic.for_many_values()  # such a structure has its eigenvalues at hand
            history = (Round.of("mode", quadratic),)
        check_named_parameters(quadratic)
        posterior = self._posterior(quadratic, FitInfo(history, tuned), problem)
        if self.tune is not None:
            has_own_noise = posterior.calibration.noise is not None  # which takes the place of 1/beta
            check_hyperparameters(quadratic, tuned, self.tune.fixed + ("beta",) * has_own_noise)
        return posterior

    def tune_expansion(
        self, quadratic: LocalQuadratic, fixed: tuple[str, ...], problem: Problem | None
    ) -> tuple[LocalQuadratic, bool, tuple[Round, ...]]:
        """Maximise the evidence at fixed weights. Return the new expansion, whether it converged, and the rounds.

        `fixed` names the hyperparameters to hold. `problem` has the training rows, if they are at hand.
        """
        likelihood = quadratic.model.likelihood
        names = names_without_formula(quadratic, fixed)
        if likelihood.has_beta and has_own_log_prob(likelihood) and "beta" not in fixed:
            names.append("beta")  # the curvature of such a likelihood need not be proportional to beta
        if not names:
            return tune_at_fixed_weights(quadratic, fixed, None, lambda current: current)
        expand = self.expansion_from_rows(problem, names)
        return tune_at_fixed_weights(quadratic, fixed, problem, expand)

    def expansion_from_rows(self, problem: Problem | None, names: list[str]) -> Step:
        """Return a function that computes an expansion again, as a new value of one of the named parameters needs."""
        if problem is None or problem.data.one_shot:
            raise ValueError(
                f"Under this likelihood and these targets, a new {names[0]} needs more passes over the training rows, "
                "which are not at hand. Fit again on a list of batches, or hold it with "
                f"Evidence(fixed={tuple(dict.fromkeys(names))!r})."
            )
        operator = self.operator(problem)
        return lambda current: operator.expand(current.model)

    def calibration(self, quadratic: LocalQuadratic, problem: Problem) -> Calibration:
        """Return the correction, if any, to the predictive of a posterior that the evidence has tuned."""
        if not self.calibrate:
            return UNCALIBRATED
        return calibrate_fit(quadratic, problem, self.tune.fixed if self.tune else (), self.optimizer is not None)

    def _posterior(self, quadratic: LocalQuadratic, info: FitInfo, problem: Problem) -> LaplacePosterior:
        """Check the result of a fit, and return its posterior."""
        check_structure(quadratic)
        check_sampled_rank(quadratic, problem)
        info = replace(info, replay_rows=sample_replay_rows(problem), typical_sigma=typical_sigma(problem))
        if self.tune is not None or self.optimizer is not None:
            check_chi_square(quadratic)
            check_likelihood_fits(problem, quadratic.model, lambda: gamma_share(quadratic))
        if self.tune is not None:
            info = replace(info, calibration=self.calibration(quadratic, problem))
            check_residuals(problem, quadratic, self.tune.fixed, self.optimizer is not None, info.calibration)
            info = info.after_tuning(quadratic, self.tune.fixed, problem)
        return LaplacePosterior(quadratic, self, info, None if problem.data.one_shot else problem)
