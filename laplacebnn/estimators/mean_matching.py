"""Making the mean of the predictions that of the targets.

A fit by likelihood follows the bulk of the rows, and the mean of a skewed target lies in the tail. On the log scale
this does the work of Duan's (1983) smearing.
"""

from dataclasses import replace

import torch
from torch import Tensor

from laplacebnn.estimators.deep import DeepMembers
from laplacebnn.estimators.rows import Rows
from laplacebnn.estimators.scales import Real
from laplacebnn.estimators.stack import Stack

#: The gap between the means is measured on at most this many rows, and the shift that closes it on this many.
GAP_ROWS = 20_000
SHIFT_ROWS = 1000
#: The shift may cost this many nats a row for each squared standard error of the gap, up to the second figure. So a few
#: wild targets cannot move all the predictions.
BUDGET = (0.01, 0.1)
STEP = 0.05


@torch.no_grad()
def with_mean_matched(stack: Stack, rows: Rows) -> tuple[Stack, bool]:
    """Return the stack with a `shift`, and whether its mean is then within two standard errors of the targets'.

    The `rows` are up to `GAP_ROWS` in a random order, with the user's own targets.
    """
    if not isinstance(stack.scale, Real) or rows.y.censored is not None:  # limits have no mean to match
        return stack, True
    assert stack.scale.range is not None
    is_least_squares = not isinstance(stack.other, DeepMembers) and stack.scale.name == "real"
    if is_least_squares and stack.scale.range.ends.isinf().all():  # which has the right mean already
        return stack, True
    scale, units = stack.scale.at_unit_size()
    unit_stack = replace(stack, scale=scale)

    def means(shift: Tensor | None, count: int) -> Tensor:
        features = rows.features.take(slice(count))
        return replace(unit_stack, shift=shift).predictive(features, 0 * features.cells, False).mean

    y = rows.y
    weight = y.entry_weights / y.entry_weights.sum(0)
    first = means(None, len(y))
    errors = units(y.values) - first
    gap = (weight * errors).sum(0)
    variance = (weight * (errors - gap)).square().sum(0)

    own_weight = weight[:SHIFT_ROWS] / weight[:SHIFT_ROWS].sum(0)

    def change(shift: Tensor) -> Tensor:
        return (own_weight * (means(shift, SHIFT_ROWS) - first[:SHIFT_ROWS])).sum(0)

    shift = STEP * gap.sign()
    for _ in range(3):  # the secant through 0
        shift = (shift * gap / change(shift)).nan_to_num(0).clamp(-1, 1)
    # A shift of d scales costs d^2 / 2 nats.
    most = (2 * (BUDGET[0] * gap.square() / variance).nan_to_num(0).clamp(max=BUDGET[1])).sqrt()
    # Rounded, so that the targets' units do not matter.
    shift = (256 * shift.clamp(-most, most)).round() / 256
    return replace(stack, shift=shift), not ((gap - change(shift)).square() > 4 * variance).any()
