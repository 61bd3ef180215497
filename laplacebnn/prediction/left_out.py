"""What leaving out each training row, or each group of them, would do."""

from typing import NamedTuple

from torch import Tensor

from laplacebnn.data.targets import Targets
from laplacebnn.prediction.predictive import Predictive


class LeftOut(NamedTuple):
    """The result for N rows, in the order in which they were read.

    Attributes
    ----------
    predictive : Predictive
    y : Targets
    influence : Tensor [N, 3]
        Each row's leverage, standardised residual and Cook's distance.
    units : Tensor [N]
        Rows with the same number, from 0, were left out together.
    """

    predictive: Predictive
    y: Targets
    influence: Tensor
    units: Tensor


def check_own_rows(counts: tuple[float, float], errors: tuple[float, float], tolerance: float) -> None:
    """Refuse rows whose number of targets, or whose error at the mode, differs from the fit's, which comes second."""
    remedy = (
        "Pass all the rows that it was fitted on, as they were. After update, fit again. For new rows use lb.compare."
    )
    if abs(counts[0] - counts[1]) > 1e-6 * counts[1]:
        raise ValueError(
            f"data is not the fit's own: it has {counts[0]:,.10g} targets, not {counts[1]:,.10g}. {remedy}"
        )
    if not abs(errors[0] - errors[1]) <= tolerance * (counts[1] + abs(errors[1])):
        raise ValueError(f"data is not the fit's own: its error is {errors[0]:.7g}, not {errors[1]:.7g}. {remedy}")
