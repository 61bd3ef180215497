"""The training rows in one canonical form: in a fixed order, with copies of a row merged into its weight."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from laplacebnn.data.targets import Targets


class Rows(NamedTuple):
    """Distinct standardised rows. `has_replicates` says that equal rows arose by chance, as on a grid of inputs.

    Equal rows are taken for replicates, and not copies, if a tenth of all rows repeat another's inputs with other
    targets. So are equal rows of classes or counts, if no feature takes more than 20 values.
    """

    x: Tensor
    y: Targets
    has_replicates: bool = False

    def take(self, index: Tensor) -> "Rows":
        return self._replace(x=self.x[index], y=self.y[index])


def merge(x: Tensor, y: Targets) -> tuple[Tensor, Tensor, bool]:
    """Return the first row [M] with each distinct (x, y), which of the M each row equals, and `has_replicates`.

    The order depends only on x, and on the order of the rows that share an x.
    """
    inputs = _codes(x)[1]
    known = [f for name, f in y.entrywise().options.items() if name != "weight"]
    parts = [tensor.reshape(len(x), -1).double() for tensor in (inputs, y.values, y.entry_weights > 0, *known)]
    first, codes = _codes(torch.cat(parts, 1))
    order = np.lexsort((first.numpy(), inputs[first].numpy()))
    rank = torch.from_numpy(order).argsort()
    is_replicated = inputs[first].bincount()[inputs] > 1
    weight = y.row_weights
    return first[order], rank[codes], bool(weight[is_replicated].sum() > 0.1 * weight.sum())


def _codes(table: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first [M] of each distinct row, and which of the M each row equals."""
    array = np.ascontiguousarray((table + 0.0).numpy())  # so that -0.0 has the bytes of 0.0
    as_bytes = array.view(np.dtype((np.void, array.itemsize * array.shape[1])))[:, 0]
    _, first, codes = np.unique(as_bytes, return_index=True, return_inverse=True)
    return torch.from_numpy(first), torch.from_numpy(codes)


def distinct_rows(x: Tensor, y: Targets, is_discrete: bool = False) -> Rows:
    """Return the rows with their copies merged. A weight of 2 and a row given twice then make the very same fit.

    A copy is no new measurement: a network that took it for one would see no noise. So unless the rows are
    replicates, their weights are scaled to a mean of 1. `is_discrete` says that the targets are classes or counts.
    """
    first, codes, has_replicates = merge(x, y)
    if is_discrete and not has_replicates:
        values_by_feature = (x.sort(0).values.diff(dim=0) != 0).sum(0) + 1
        has_replicates = bool(values_by_feature.max() <= 20)
    merged = y.map(lambda tensor: tensor[first])
    weight = y.weight
    if weight is None:
        weight = x.new_ones(len(x), *[1] * (len(y.shape) - 1))
    totals = weight.new_zeros(len(first), *weight.shape[1:]).index_add_(0, codes, weight)
    if not has_replicates:
        totals = totals / totals.reshape(len(first), -1).amax(1).mean()
    return Rows(x[first], merged.with_weight(totals), has_replicates)
