"""New hyperparameters for a fitted posterior, with the same weights and curvature."""

import math
from dataclasses import replace
from typing import Any

import torch

from laplacebnn.calibration.training import calibrate_fit, calibrate_on_request
from laplacebnn.calibration.validation import tune_on_validation
from laplacebnn.core.errors import warn
from laplacebnn.core.runtime import differentiable, progress_bar
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.distributed import synchronized
from laplacebnn.diagnostics.fit import check_hyperparameters, check_structure
from laplacebnn.evidence.likelihood_step import names_without_formula
from laplacebnn.evidence.loop import Evidence, Round, Step
from laplacebnn.laplace.posterior import LaplacePosterior
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration


@differentiable()
def tune(
    posterior: LaplacePosterior,
    evidence: Evidence | None = None,
    *,
    validation: Any = None,
    leave_one_out: Any = None,
    progress: bool = True,
) -> LaplacePosterior:
    """Return a new posterior with the same weights and curvature. By default alpha and beta maximise the evidence.

    Parameters
    ----------
    posterior : the result of a Laplace fit
        It is left as it is.
    evidence : Evidence, optional
        Its `fixed` says what to hold. By default that is what the fit held.
    validation : data, optional
        Choose alpha, beta and a calibration for the highest log-likelihood of these held-out rows instead.
        The calibration is a temperature for classes, and Student-t tails for Gaussian noise. Any widening is kept.
    leave_one_out : data, optional
        Keep alpha and beta, and fit only the calibration, to these training rows, each predicted as if left out.
        It is the step that a fit takes by default, with Student-t tails too.
    progress : bool
        Show a bar once the work has lasted more than a moment.

    Returns
    -------
    LaplacePosterior

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> y = 2 * x + 0.1 * torch.sin(50 * x)
    >>> post = lb.fit(lb.Model(lb.mlp(1, (), 1, seed=0)), (x, y))
    >>> held_out = (x + 0.05, 2 * (x + 0.05) + 0.1 * torch.cos(70 * x))
    >>> tuned = lb.tune(post, validation=held_out)
    >>> bool(tuned.predictive(held_out[0]).log_prob(held_out[1]).mean() > 1)
    True
    """
    if not isinstance(posterior, LaplacePosterior):
        raise TypeError(f"tune needs the result of a Laplace fit, not a {type(posterior).__name__}.")
    posterior.require_independent_rows("tune")
    if validation is not None and leave_one_out is not None:
        raise ValueError("Pass validation or leave_one_out, not both: each sets the whole calibration.")
    if evidence is not None and not isinstance(evidence, Evidence):
        raise TypeError("evidence must be lb.Evidence(...). Pass data by keyword: validation= or leave_one_out=.")
    if evidence is not None and evidence.learn:
        raise ValueError("tune keeps the curvature, which learn= would change. Pass it to fit, in Laplace(tune=).")
    fixed = (evidence or posterior.method.tune or Evidence()).fixed
    quadratic = posterior.quadratic
    device = posterior.model.device
    info = posterior.info
    rounds: tuple[Round, ...] = ()
    if leave_one_out is not None:
        with synchronized(leave_one_out, 0, device, quadratic.checksum):
            calibration = calibrate_on_request(quadratic, leave_one_out, posterior.method.optimizer is not None)
        info = replace(info, calibration=replace(calibration, widening=posterior.calibration.widening))
    elif validation is not None:
        with (
            synchronized(validation, 0, device, (fixed, quadratic.checksum)),
            progress_bar("Tuning", progress, unit=" trials") as bar,
        ):
            quadratic, calibration, _ = tune_on_validation(
                quadratic, posterior.calibration, fixed, validation, bar.update, _expansion_for_beta(posterior, fixed)
            )
        if quadratic.curvature.is_costly:
            check_structure(quadratic)
        info = replace(info, hyperparameters_converged=True, calibration=calibration, is_validated=True)
        rounds = (Round.of("tune", quadratic),)
    else:
        quadratic, converged, rounds = posterior.method.tune_expansion(quadratic, fixed, posterior.provenance.problem)
        check_hyperparameters(quadratic, converged, fixed)
        calibration = _calibration_after_tuning(posterior, quadratic, fixed)
        info = replace(info, hyperparameters_converged=converged, calibration=calibration, is_validated=False)
        info = info.after_tuning(quadratic, fixed, posterior.provenance.problem)
        if "beta" in fixed and quadratic.model.defaults.student_tails:  # then nothing has changed
            info = replace(info, calibration=posterior.calibration)
    earlier = posterior.info.history
    if not earlier and quadratic.use_eigenvalues:  # tuning has found those, so they are the cheaper way
        earlier = (Round.of("mode", posterior.quadratic.for_many_values()),)
    info = replace(info, history=(*(earlier or posterior.history), *rounds))
    tuned = LaplacePosterior(quadratic, posterior.method, info, posterior.provenance.problem)
    tuned.provenance.seconds = posterior.provenance.seconds
    return tuned


def _expansion_for_beta(posterior: LaplacePosterior, fixed: tuple[str, ...]) -> Step:
    """Return a function that brings an expansion up to date with a new beta. Refuse if that needs missing rows."""
    if "beta" not in names_without_formula(posterior.quadratic, fixed):
        return lambda quadratic: quadratic
    return posterior.method.expansion_from_rows(posterior.provenance.problem, ["beta"])


def _calibration_after_tuning(
    posterior: LaplacePosterior, tuned: LocalQuadratic, fixed: tuple[str, ...]
) -> Calibration:
    """Return the calibration that a fit would give. Without the training rows, keep what still holds."""
    method = posterior.method
    if (problem := posterior.provenance.problem) is not None:
        return calibrate_fit(tuned, problem, fixed, method.optimizer is not None) if method.calibrate else UNCALIBRATED
    kept = posterior.calibration
    if kept.epistemic == 1:  # then any tails came from an earlier tuning, and not from the fit
        kept = replace(kept, spread=1.0, dof=math.inf)
    depends_on_alpha = kept.temperature != 1 or kept.epistemic != 1
    if not depends_on_alpha or torch.allclose(tuned.model.alpha, posterior.alpha, rtol=0.01):
        return kept
    what = "temperature" if kept.temperature != 1 else "rescaling"
    warn(
        f"The {what} was set at another alpha, and this posterior no longer holds its training rows, so the {what} is "
        "dropped and the predictive may be too sure or too unsure. Pass validation= or leave_one_out=."
    )
    return Calibration(widening=kept.widening)
