"""The Laplace approximation, as a method for `fit`."""

from dataclasses import dataclass, field
from typing import Any

from laplacebnn.core.errors import check_choice
from laplacebnn.core.posterior import Method
from laplacebnn.core.runtime import progress_bar
from laplacebnn.curvature.operator import CurvatureOperator, check_combination
from laplacebnn.curvature.structures.low_rank import LowRank
from laplacebnn.curvature.types import SOURCES, Source, check_beta_can_change
from laplacebnn.laplace.density import DensityLaplace, fit_density
from laplacebnn.laplace.diagnostics import Scales, check_hyperparameters, check_mode, check_output, check_structure
from laplacebnn.laplace.evidence import EvidenceLoop
from laplacebnn.laplace.posterior import LaplacePosterior, Report
from laplacebnn.laplace.updates import Evidence, Round, Rule, tune_at_fixed_weights
from laplacebnn.laplace.updating import recall
from laplacebnn.model.density import Density
from laplacebnn.model.distributed import read_problem
from laplacebnn.model.log_joint import DensityLogJoint
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem
from laplacebnn.optimize.adam import check_optimizer, chosen_optimizer
from laplacebnn.optimize.gauss_newton import TOLERANCE, Optimizer
from laplacebnn.optimize.objective import Objective


@dataclass(frozen=True, kw_only=True)
class Laplace(Method):
    """A Gaussian posterior at w_MAP, with precision A = diag(alpha) + beta H (PRML 5.166).

    On a `Density` it takes the exact Hessian at the mode, and tunes nothing.

    Parameters
    ----------
    curvature : "ggn", "exact", "sampled_fisher", "empirical_fisher" or SampledFisher, default "ggn"
        H is the generalised Gauss-Newton matrix, the exact Hessian with its negative eigenvalues clipped, a
        cheap estimate of the first for many outputs, or the sum of the rows' squared gradients.
    structure : "full", "kron", "diag" or LowRank, default "full"
        What is kept of H: all of it, two Kronecker factors for each layer, its diagonal, or its top eigenpairs.
    optimizer : "auto", "cg", "lbfgs", "adam", CG, LBFGS, Adam or None, default "auto"
        "auto" is "cg", or "adam" for a network with kinks, such as ReLU. None keeps the weights as given.
    tune : Evidence or None
        None keeps alpha and beta as given.
    """

    curvature: Any = "ggn"
    structure: Any = "full"
    optimizer: str | Optimizer | None = "auto"
    tune: Evidence | None = field(default_factory=Evidence)

    def __post_init__(self) -> None:
        if not isinstance(self.curvature, Source):
            check_choice("curvature", self.curvature, SOURCES, "or lb.SampledFisher(samples)")
        if not isinstance(self.structure, LowRank):
            check_choice("structure", self.structure, ("full", "kron", "diag"), "or lb.LowRank(rank)")
        check_combination(self._source, self.structure)
        check_optimizer(self.optimizer)
        if isinstance(self.tune, str) and self.tune == "evidence":
            object.__setattr__(self, "tune", Evidence())
        if not isinstance(self.tune, Evidence):
            check_choice("tune", self.tune, ("evidence", None), "or lb.Evidence(...)")

    @property
    def _source(self) -> Source:
        return self.curvature if isinstance(self.curvature, Source) else SOURCES[self.curvature]

    def _meter(self, problem: Problem) -> CurvatureOperator:
        return CurvatureOperator(problem, self._source, self.structure)

    def run(self, model: Model | Density, data: Any, progress: bool) -> LaplacePosterior | DensityLaplace:
        if isinstance(model, Density):
            if self.structure != "full":
                raise ValueError('A Density has no layers or rows to give a structure. Use structure="full".')
            return fit_density(DensityLogJoint(model, data), search=self.optimizer is not None)
        problem = read_problem(model, data)
        if self.optimizer is None:
            return self._at_given_weights(problem, progress)
        problem.data.require_second_pass("the search for w_MAP")
        self._meter(problem)  # refuses what cannot fit, before the rows are read
        objective = Objective(self._meter(problem.cached()))
        optimizer = chosen_optimizer(self.optimizer, problem)
        with progress_bar("Fitting", progress, unit=" rounds") as bar:
            if self.tune is None:
                # The exact Hessian is indefinite at any distance from the mode.
                tolerance = TOLERANCE * (1e-3 if self.curvature == "exact" else 1)
                mode = optimizer.start(objective, bar.update).finish(objective.guide(problem.model), tolerance)
                history, settled = [Round.of("mode", mode.expansion)], True
            else:
                scales = Scales.of(objective.problem)
                scales.check(objective.linear)
                loop = EvidenceLoop(objective, optimizer, self.tune, scales, bar.update)
                mode, history, settled = loop.run(), loop.history, loop.settled
                check_hyperparameters(mode.expansion, settled, self.tune.fixed)
        check_mode(mode)
        check_structure(mode.expansion)
        report = Report(
            optimizer.description,
            mode.converged,
            settled,
            mode.gradient_norm,
            tuple(history),
            recall(objective.problem),
        )
        return LaplacePosterior(mode.expansion, self, report, objective.problem)

    def _at_given_weights(self, problem: Problem, progress: bool) -> LaplacePosterior:
        if self.tune is not None and "beta" not in self.tune.fixed:
            check_beta_can_change(problem.model.likelihood, self._source)
        if isinstance(self.structure, LowRank) and not problem.data.one_shot:
            self._meter(problem)
            problem = problem.cached()
        problem.data.progress = progress
        state, history, settled = self._meter(problem)(problem.model), list[Round](), True
        check_output(state)
        if self.tune is not None:
            state, settled = tune_at_fixed_weights(state, Rule(self.tune.fixed), history)
            check_hyperparameters(state, settled, self.tune.fixed)
        check_structure(state)
        report = Report(None, True, settled, None, tuple(history), recall(problem))
        return LaplacePosterior(state, self, report, None if problem.data.one_shot else problem)
