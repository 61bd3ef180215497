"""Carrying all of `Features` in their standardised x alone, which is what an exported estimator is given.

The numbers do not show a hole that has no flag, a new value in a constant column, or which pooled level a row has. So
such a cell's first feature is moved by a mark, far too small to change a prediction.
"""

import numpy as np
import torch
from torch import Tensor

from laplacebnn.estimators.columns import CategoryColumn, NumberColumn
from laplacebnn.estimators.encoder import Encoder, Features

#: A pooled level is moved by this, times its number from 1.
STEP = 2.0**-46
#: An unknown number is moved by so many steps, which no rounding of a real one is likely to match.
UNKNOWN = 4093


def marked(encoder: Encoder, features: Features) -> Tensor:
    """Return the features' x with its marks."""
    x = features.x.clone()
    for index, (column, first) in enumerate(zip(encoder.columns, encoder.firsts.tolist())):
        if isinstance(column, CategoryColumn):
            x[:, first] += STEP * (features.cells[:, index] + 1 - len(column.levels)).clamp(min=0)
        elif isinstance(column, NumberColumn):
            x[:, first] += UNKNOWN * STEP * features.unknown[:, index].double()
    return x


def unmarked(encoder: Encoder, x: Tensor) -> Features:
    """Return the features that a `marked` x stands for. A pooled level that has lost its mark is unknown."""
    cells = x[:, encoder.firsts]
    is_number = torch.tensor([isinstance(column, NumberColumn) for column in encoder.columns])
    medians = x.new_zeros(len(encoder.owners))
    medians[encoder.firsts[is_number]] = x.new_tensor([c.medians[0] for c in encoder.columns if hasattr(c, "medians")])
    unknown = is_number & ((cells - encoder.standardizer(medians)[encoder.firsts]) / STEP).round().eq(UNKNOWN)
    cells = cells.where(is_number, 0)
    for index, column in enumerate(encoder.columns):
        if isinstance(column, CategoryColumn):
            levels = _levels(encoder, index, column, x)[:, None]
            is_own = torch.arange(len(encoder.columns)) == index
            cells = levels.where(is_own, cells)
            unknown = unknown | (is_own & (levels < 0))
    return Features(x, unknown, cells)


def _levels(encoder: Encoder, index: int, column: CategoryColumn, x: Tensor) -> Tensor:
    """Return the index [n] of each row's level, or -1."""
    own = (encoder.owners == index).nonzero()[:, 0]
    raw = x.new_zeros(len(column.shares) + 1, x.shape[1])
    raw[:, own] = x.new_tensor(np.vstack([np.eye(len(column.shares)), column.shares])[:, : len(own)])
    patterns = encoder.standardizer(raw)[:, own]
    nearest = (patterns.square().sum(1) - 2 * x[:, own] @ patterns.T).argmin(1).to(x)
    common = len(column.levels)
    mark = (x[:, own[:1]][:, 0] - patterns[common, 0]) / STEP
    number = mark.round()
    is_pooled = ((mark - number).abs() < 0.25) & (number >= 1) & (number <= len(column.pooled))
    return nearest.where(nearest < common, (common - 1 + number).where(is_pooled, -1))
