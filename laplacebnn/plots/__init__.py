"""Plots of posteriors, estimators and comparisons. Each draws on a new figure or on yours, and returns the axes."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError("The plots need matplotlib. Install it with: pip install matplotlib") from error

from laplacebnn.plots.curves import corner, residuals
from laplacebnn.plots.effects import effect
from laplacebnn.plots.evidence import evidence_history, relevance, spectrum
from laplacebnn.plots.groups import by_group
from laplacebnn.plots.predictions import class_contours, predictive_band
from laplacebnn.plots.scores import calibration, comparison

__all__ = [
    "by_group",
    "calibration",
    "class_contours",
    "comparison",
    "corner",
    "effect",
    "evidence_history",
    "predictive_band",
    "relevance",
    "residuals",
    "spectrum",
]
