"""The Laplace approximation for rows that have a group, a position or a covariance."""

from dataclasses import replace
from typing import Any

import torch

from laplacebnn.calibration.training import widening_of_fit
from laplacebnn.core.runtime import progress_bar
from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.structures import as_structure
from laplacebnn.curvature.structures.full import Full
from laplacebnn.curvature.types import GGN, as_curvature_type
from laplacebnn.dependence.checks import correlation_of
from laplacebnn.dependence.components import ComponentSpace
from laplacebnn.dependence.effects import Layout
from laplacebnn.dependence.fitting import DependentFit
from laplacebnn.dependence.objective import DependentObjective
from laplacebnn.dependence.result import conclude
from laplacebnn.dependence.rows import gather_rows
from laplacebnn.dependence.whitening import choose_whitener
from laplacebnn.diagnostics.fit import check_hyperparameters, check_mode
from laplacebnn.diagnostics.named import check_named_parameters
from laplacebnn.diagnostics.residuals import check_chi_square
from laplacebnn.evidence import safeguards
from laplacebnn.laplace.dependent_posterior import DependentPosterior
from laplacebnn.laplace.fit_info import FitInfo
from laplacebnn.likelihoods.general.calibration import Calibration
from laplacebnn.model.data_checks import DataMoments, typical_sigma
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem
from laplacebnn.optimize import as_optimizer
from laplacebnn.optimize.adam import Adam
from laplacebnn.optimize.gauss_newton import CG


def check_takes_links(method: Any, model: Model) -> None:
    """Refuse options of `Laplace` that cannot take dependent rows."""
    faults = {
        "this structure": as_structure(method.structure).name not in ("full", "auto"),
        "this curvature": not as_curvature_type(method.curvature).is_ggn,
        "Adam": method.optimizer == "adam" or isinstance(method.optimizer, Adam),
        "tune=None": method.tune is None,
        "learned parameters": bool(method.tune and (method.tune.learn or model.defaults.learn)),
    }
    if fault := next((name for name, is_faulty in faults.items() if is_faulty), None):
        raise ValueError(
            f"Rows with a group, a position or a covariance cannot be fitted with {fault}. Use lb.Laplace() with its "
            'defaults, which has structure="full". To hold beta or alpha, use Evidence(fixed=).'
        )


def fit_dependent(method: Any, problem: Problem, progress: bool) -> DependentPosterior:
    """Fit a problem whose rows have links, with these options of `Laplace`."""
    model = problem.model
    options = method.tune
    rows = gather_rows(problem)
    correlation = correlation_of(model, rows)
    whitener = choose_whitener(correlation, rows, model.likelihood)
    layout = Layout.of(model, problem.example_output.shape[1], bool(rows.labels))
    _check_enough_rows(problem, layout, rows.total(len(rows.labels))[0])
    moments = DataMoments.of(problem)
    moments.check_scale(problem, holds_prior="alpha" in options.fixed)
    moments.check_targets_vary(model.likelihood)
    ceiling = float(torch.as_tensor(safeguards.beta_ceiling(model, moments)).max())
    space = ComponentSpace(model, options.fixed, correlation, layout, ceiling)
    objective = DependentObjective(CurvatureOperator(problem, GGN(), Full()), rows, space, whitener)
    optimizer = as_optimizer(method.optimizer, problem)
    optimizer = CG() if isinstance(optimizer, Adam) else optimizer  # a minibatch would cut through the groups
    with progress_bar("Fitting", progress, unit=" rounds") as bar:
        fit = DependentFit(objective, optimizer, options, moments, bar.update)
        mode, converged = fit.run()
    result = conclude(objective, mode.quadratic, fit.progress.root)
    quadratic = replace(mode.quadratic, model=mode.quadratic.model.changed(dependence=None))

    check_hyperparameters(quadratic, converged, options.fixed + ("beta",))
    check_mode(mode, optimizer.advice)
    check_named_parameters(quadratic)
    check_chi_square(quadratic)
    info = FitInfo(tuple(fit.history), converged, typical_sigma=typical_sigma(problem)).after_search(optimizer, mode)
    widening = widening_of_fit(quadratic.model, problem, options.fixed) if method.calibrate else None
    info = replace(
        info,
        calibration=Calibration(widening=widening),
        chose_beta="beta" in space.coordinates.names,
        uncertainty=result.uncertainty,
        variance_slopes=result.variance_slopes,
    )
    return DependentPosterior(quadratic, replace(method, structure="full"), info, result.dependence)


def _check_enough_rows(problem: Problem, layout: Layout, groups: int) -> None:
    model = problem.model
    if not layout.separate or model.by_group is None:
        return
    flat = model.dim + (groups - 1) * len(layout.separate)
    count = problem.data.rows * problem.example_output.shape[1]
    if model.why_no_evidence and count <= flat:
        raise ValueError(
            f"There are {count} points, which are too few for {flat} parameters in all the groups. Add points, share "
            'some parameters, or make them by_group="pooled".'
        )
