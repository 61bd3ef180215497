"""How fast a network's function becomes uncertain beyond the range of its training inputs.

Hidden units saturate or turn straight there, and the linearised network is sure that they should. A function that bends
within the range may go on bending, so its slope beyond is taken to be about as uncertain as it is variable within.
"""

import torch
from torch import Tensor
from torch.distributions.transforms import identity_transform

from laplacebnn.calibration.sample import column_ranges, inputs_of, is_table, on_grid, sample_rows
from laplacebnn.core.checks import fixed_direction
from laplacebnn.likelihoods.general.calibration import Widening
from laplacebnn.likelihoods.noise import NoiseLikelihood
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem

#: The slope's standard deviation beyond the range, in units of its standard deviation within.
BEND_FACTOR = 1.25
#: A steady trend may end too. Its slope counts in full once the whole function's share of bending is this large.
CURVED = 0.5
#: With a smaller share of bending than this, the function is linear but for rounding.
STRAIGHT = 1e-3
#: Each input sweeps its range in so many steps, from at most so many rows.
STEPS = 16
ROWS = 32
#: The most products of a weight with a row to spend. A job that this leaves under four rows gets no widening.
BUDGET = 2**32


def can_widen(model: Model) -> bool:
    """Return whether the outputs are logits or locations. A wider logarithm would raise the mean without bound."""
    likelihood = model.likelihood
    is_location = isinstance(likelihood, NoiseLikelihood) and likelihood.transform == identity_transform
    return "range" in model.defaults.checks and (likelihood.is_classification or is_location)


def fit_widening(model: Model, problem: Problem) -> Widening | None:
    """Return the widening of a model that was fitted to `problem`, or None if it is linear in x or cannot have one."""
    if problem.data.one_shot or not is_table(problem) or _affordable_rows(problem) < 4:
        return None
    low, high = column_ranges(problem, inputs_of)
    slopes = _slopes_beyond(model, problem, low, high)
    if not slopes.any():
        return None
    rows = torch.cat([inputs_of(batch)[batch.y.row_weights > 0] for batch in sample_rows(problem, 1024)])
    return _widening(on_grid(low, rows, torch.floor), on_grid(high, rows, torch.ceil), slopes)


def extend_widening(widening: Widening, model: Model, new_rows: Problem, new_share: float) -> Widening:
    """Return the widening once `model` has been fitted to further rows, which are this share of all."""
    low, high = column_ranges(new_rows, inputs_of)
    ends = low.new_tensor([widening.low, widening.high])
    low = on_grid(low, ends, torch.floor).minimum(ends[0])
    high = on_grid(high, ends, torch.ceil).maximum(ends[1])
    # A few new rows cannot stand for all, where the inputs interact.
    earlier = low.new_tensor(widening.slopes).square()
    variances = earlier.lerp(_slopes_beyond(model, new_rows, low, high).square(), new_share)
    return _widening(low, high, variances.sqrt())


def _widening(low: Tensor, high: Tensor, slopes: Tensor) -> Widening:
    return Widening(tuple(low.tolist()), tuple(high.tolist()), tuple(map(tuple, slopes.tolist())))


def _affordable_rows(problem: Problem) -> int:
    columns = inputs_of(problem.example_batch).shape[1]
    return min(ROWS, BUDGET // (columns * (STEPS + 1) * problem.network.module_size))


def _typical_rows(problem: Problem, low: Tensor, width: Tensor) -> Tensor:
    """Return inputs at even quantiles along one irregular direction, whatever the rows' order and units."""
    batches = sample_rows(problem, 1024)
    rows = torch.cat([inputs_of(batch) for batch in batches])
    order = ((rows - low) / width @ fixed_direction(low)).argsort()
    cumulative = torch.cat([y.row_weights for _, y in batches]).double()[order].cumsum(0)
    count = _affordable_rows(problem)
    levels = (torch.arange(count, dtype=torch.float64, device=rows.device) + 0.5) / count
    return rows[order[torch.searchsorted(cumulative, levels * cumulative[-1])]]


def _slopes_beyond(model: Model, problem: Problem, low: Tensor, high: Tensor) -> Tensor:
    """Return the standard deviations [D, C] of the slopes beyond the range."""
    width = (high - low).where(high > low, 1)
    rows = _typical_rows(problem, low, width)
    # By input, row, step and output, in units of the input's whole range.
    sweeps = torch.stack([_sweep(model, problem, rows, column, low, high) for column in range(len(low))])
    slopes = STEPS * sweeps.diff(dim=2)
    bending = slopes.var(2, correction=0).mean(1)
    trend = slopes.mean(2).square().mean(1)
    share = (bending.sum(0) / (bending + trend).sum(0)).sqrt()
    variances = BEND_FACTOR**2 * bending + (share / CURVED).clamp(max=1).square() * trend
    return variances.sqrt().where(share > STRAIGHT, 0).nan_to_num(0, 0) / width[:, None]


@torch.no_grad()
def _sweep(model: Model, problem: Problem, rows: Tensor, column: int, low: Tensor, high: Tensor) -> Tensor:
    """Return the outputs [n, STEPS + 1, C] as one input of these rows goes from its lowest value to its highest."""
    x = rows[:, None].repeat(1, STEPS + 1, 1)
    x[:, :, column] = torch.linspace(low[column], high[column], STEPS + 1, dtype=x.dtype, device=x.device)
    example = problem.example_batch.x
    assert isinstance(example, Tensor)
    output = model.function(model.weights, x.reshape(-1, *example.shape[1:]).to(example))
    return output.double().reshape(len(rows), STEPS + 1, -1)
