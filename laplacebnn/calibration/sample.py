"""The training rows on which a calibration is found, chosen whatever their order and their units."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from laplacebnn.data.batch import Batch, content_hash
from laplacebnn.data.targets import is_by_row
from laplacebnn.likelihoods.general.calibration import as_columns
from laplacebnn.model.problem import Problem

#: The steps of a grid to one standard deviation.
GRID_STEPS = 32


def is_table(problem: Problem) -> bool:
    """Return whether the inputs are one table of real numbers."""
    x = problem.example_batch.x
    return isinstance(x, Tensor) and x.is_floating_point() and x.ndim <= 2


def inputs_of(batch: Any) -> Tensor:
    """Return the inputs [n, D] of a batch of a table."""
    return as_columns(batch.x)


def column_ranges(problem: Problem, columns: Callable[[Batch], Tensor]) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest of each of the `columns` of the rows that count, or of a one-shot's first."""

    def term(batch: Batch) -> list[Any]:
        values = columns(batch)
        counted = batch.y.row_weights[:, None] > 0
        return [[torch.stack([values.where(counted, torch.inf).amin(0), values.where(counted, -torch.inf).amax(0)])]]

    parts = term(problem.data.example_rows(2**16)) if problem.data.one_shot else problem.sum(term)
    lows, highs = torch.stack(parts[0], 1)
    return lows.amin(0), highs.amax(0)


def on_grid(values: Tensor, rows: Tensor, rounding: Callable[[Tensor], Tensor] = torch.round) -> Tensor:
    """Round to a grid that follows the mean and the spread of `rows` [n, ...], so that no row's own value is kept."""
    centre = rows.mean(0)
    step = rows.std(0, correction=0) / GRID_STEPS
    return (centre + step * rounding((values - centre) / step)).where(step > 0, values)


def sample_rows(problem: Problem, count: int) -> list[Batch]:
    """Return `Problem.sample`, except that a shift or a scale of a table's columns does not change the choice."""
    if problem.data.one_shot or not is_table(problem) or problem.data.rows <= count:
        return problem.sample(count)

    def columns(batch: Batch) -> Tensor:
        return torch.cat([inputs_of(batch), batch.y.values.reshape(len(batch.y), -1)[:, :1]], 1)

    low, high = column_ranges(problem, columns)
    width = (high - low).where(high > low, 1)
    share = count / problem.data.rows

    def term(batch: Batch) -> list[Any]:
        scaled = (columns(batch) - low) / width
        hashes = content_hash(Batch(scaled, batch.y.with_values(scaled[:, -1])))
        chosen = (hashes < share).nonzero()[:, 0]
        return [[batch.take(chosen)] if len(chosen) else []]

    return problem.sum(term)[0]


def as_repeats(batches: list[Batch], most: int) -> list[Batch]:
    """Return the rows with whole weights written out as repeats, unless that makes more than `most`."""
    weights = [y.row_weights for _, y in batches]
    are_counts = all(y.weight is not None and is_by_row(y.weight) for _, y in batches)
    if not are_counts or sum(own.sum() for own in weights) > most or any((own % 1).any() for own in weights):
        return batches
    repeats = (batch.take(torch.repeat_interleave(own.long())) for batch, own in zip(batches, weights) if own.any())
    return [Batch(x, y.with_weight(torch.ones_like(y.entry_weights))) for x, y in repeats]
