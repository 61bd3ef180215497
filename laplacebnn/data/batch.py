"""A batch of inputs and targets."""

from typing import NamedTuple

import torch
from torch import Tensor

from laplacebnn.core.checks import fixed_direction
from laplacebnn.data.inputs import Inputs, map_inputs, take_rows, tensors_of
from laplacebnn.data.targets import Targets, join


class Batch(NamedTuple):
    """Inputs and targets, with one row per example."""

    x: Inputs
    y: Targets

    def take(self, rows: slice | Tensor) -> "Batch":
        """Return the rows that a slice or an index tensor selects."""
        return Batch(take_rows(self.x, rows), self.y[rows])

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Every input tensor, followed by the targets and by what is known of them."""
        return (*tensors_of(self.x), self.y.values, *self.y.options.values())


def concatenate(batches: list[Batch]) -> Batch:
    """Concatenate batches along their rows. A single batch is returned without a copy."""
    if len(batches) == 1:
        return batches[0]
    x = map_inputs(lambda *parts: torch.cat(parts), *(batch.x for batch in batches))
    return Batch(x, join([batch.y for batch in batches]))


def row_shapes(batch: Batch) -> list[torch.Size]:
    """Return the shape of one row of each tensor. Batches can be joined only if these are equal."""
    return [tensor.shape[1:] for tensor in (*tensors_of(batch.x), batch.y.values)]


def projection(batch: Batch) -> Tensor:
    """Return each row's inputs and values, projected on a fixed and irregular direction, [n]."""
    key = torch.zeros(len(batch.y), dtype=torch.float64, device=batch.y.device)
    for tensor in (*tensors_of(batch.x), batch.y.values):
        rows = tensor.reshape(len(key), -1).double()
        key = 3**0.5 * key + rows @ fixed_direction(rows[0])
    return key


def content_hash(batch: Batch) -> Tensor:
    """Return a number in [0, 1) for each row, which looks random and depends only on the row's inputs and values."""
    return (1e4 * projection(batch).asinh()).remainder(1)
