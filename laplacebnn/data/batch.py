"""A batch of inputs and targets."""

from typing import NamedTuple

import torch
from torch import Tensor

from laplacebnn.data.inputs import Inputs, map_inputs, take_rows, tensors_of


class Batch(NamedTuple):
    x: Inputs
    y: Tensor

    def take(self, rows: slice | Tensor) -> "Batch":
        return Batch(take_rows(self.x, rows), self.y[rows])

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*tensors_of(self.x), self.y)


def join(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    x = map_inputs(lambda *parts: torch.cat(parts), *(batch.x for batch in batches))
    return Batch(x, torch.cat([batch.y for batch in batches]))


def row_shapes(batch: Batch) -> list[torch.Size]:
    return [tensor.shape[1:] for tensor in batch.tensors]
