"""The calibration that a fit takes from its own training rows."""

from laplacebnn.calibration.confidence import match_confidence
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.model.problem import Problem


def calibrate_fit(quadratic: LocalQuadratic, problem: Problem, fixed: tuple[str, ...], searched: bool) -> Calibration:
    """Return the calibration of a fit by the evidence, which held `fixed`, and `searched` for its weights or not."""
    model = quadratic.model
    if not (model.likelihood.is_classification and "confidence" in model.defaults.checks):
        return UNCALIBRATED
    # At a true mode with the whole curvature, some loss of confidence is MacKay's moderation and is right.
    is_textbook = searched and quadratic.curvature.is_full
    return match_confidence(quadratic, problem, tolerance=0.1 if is_textbook else 0.02)


def calibrate_update(calibration: Calibration, quadratic: LocalQuadratic, new_rows: Problem) -> Calibration:
    """Return the calibration of a posterior that had this one, once it has been updated to `quadratic`."""
    return calibration
