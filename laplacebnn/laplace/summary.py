"""The labelled lines of a Laplace posterior's summary."""

import math
from collections.abc import Callable

from numpy import ndarray
from torch import Tensor

from laplacebnn.core.posterior import listed, outcome
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.diagnostics.residuals import reduced_chi_square
from laplacebnn.laplace.fit_info import FitInfo
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.noise import needs_sigma
from laplacebnn.model.model import Model


def search_lines(
    quadratic: LocalQuadratic, info: FitInfo, structure: str, clipped: Callable[[], int]
) -> dict[str, str]:
    """Return the lines on the curvature and the weights. `clipped` counts the Hessian's negative eigenvalues."""
    lines = {"curvature": f"{quadratic.curvature_type.description}, {quadratic.curvature.description}"}
    if quadratic.curvature_type.is_exact:
        lines["curvature"] += f", {clipped()} negative eigenvalues clipped"
    if info.reason is not None:
        lines["structure"] = f'"{structure}" was chosen: {info.reason}'
    searched = f"by {info.optimizer}, {outcome(info.weights_converged)}"
    return lines | {"weights": "as given" if info.optimizer is None else searched}


def hyperparameter_lines(quadratic: LocalQuadratic, info: FitInfo, tuned: dict[str, str]) -> dict[str, str]:
    """Return the lines on alpha and beta, around those on the likelihood's `tuned` parameters."""
    model = quadratic.model
    lines = {"alpha": _format_by_group(model.groups, model.alpha)} if len(model.alpha) else {}
    lines |= tuned
    chi_square, dof = reduced_chi_square(quadratic)
    if needs_sigma(model.likelihood):
        lines["beta"] = "inf (sigma is all the noise)"
        lines["reduced chi-square"] = f"{chi_square:.3g} on {dof:,.1f} degrees of freedom"
    elif model.likelihood.has_beta:
        scale = "noise scale" if math.isnan(dof) else "scatter beyond sigma"
        lines["beta"] = f"{listed(model.betas)} ({scale} {listed(model.betas.rsqrt())})"
    if lines and not info.hyperparameters_converged:
        lines["alpha" if "alpha" in lines else list(lines)[-1]] += " (NOT converged)"
    return lines


def evidence_lines(quadratic: LocalQuadratic, has_evidence: bool) -> dict[str, str]:
    model = quadratic.model
    evidence = f"{quadratic.log_evidence:,.2f}" if has_evidence else "not available"
    if flat := model.weight_prior.improper:
        evidence = f"undefined, with a flat prior on {', '.join(flat)}"
    gamma = f"{quadratic.all_gammas.sum():,.1f} of {model.dim:,} weights are well determined"
    return {"gamma": gamma, "log evidence": evidence}


def departure_lines(model: Model, info: FitInfo, dofs: ndarray | None) -> dict[str, str]:
    """Return the lines on how the predictive and the intervals, which have these `dofs`, depart from the textbook's."""
    lines = {}
    if dofs is not None and dofs.min() < 1e6:
        estimated = ", ".join(info.uncertainty.names) if info.uncertainty else "beta"
        reason = "" if info.variance_slopes is not None else f", since {estimated} is estimated"
        ends = dict.fromkeys(f"{dof:,.1f}" if dof < 1e6 else "over a million" for dof in (dofs.min(), dofs.max()))
        lines["intervals"] = f"Student-t with {' to '.join(ends)} degrees of freedom{reason}"
    if info.calibration not in (UNCALIBRATED, Calibration(dof=info.noise_dof)):
        lines["calibration"] = str(info.calibration)
    elif model.likelihood.is_classification and "confidence" in model.defaults.checks:
        lines["calibration"] = "none: the textbook predictive"
    return lines


def _format_by_group(names: tuple[str, ...], values: Tensor) -> str:
    if len(names) == 1:
        return listed(values)
    if len(names) > 6:
        return f"{values.min():.4g} to {values.max():.4g} over {len(names)} groups"
    return ", ".join(f"{name}: {value:.4g}" for name, value in zip(names, values.tolist()))
