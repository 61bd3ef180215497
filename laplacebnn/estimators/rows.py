"""The training rows in one canonical form: in a fixed order, with copies of a row merged into its weight."""

from typing import NamedTuple

import torch
from torch import Tensor

from laplacebnn.data.copies import merge
from laplacebnn.data.labels import in_order_of_rows
from laplacebnn.data.targets import Targets
from laplacebnn.estimators.encoder import Features


class Rows(NamedTuple):
    """Distinct standardised rows. `has_replicates` says that equal rows arose by chance, as on a grid of inputs.

    `merge` tells replicates from copies. Equal rows of classes or counts are replicates too, if no feature takes more
    than 20 values. `cells` are those of `Features`, and `groups` [n] numbers the groups that are held out whole.
    """

    x: Tensor
    y: Targets
    has_replicates: bool
    cells: Tensor
    groups: Tensor | None = None

    @property
    def group_count(self) -> int:
        return len(self.x) if self.groups is None else int(self.groups.max()) + 1

    @property
    def features(self) -> Features:
        return Features(self.x, self.cells.isnan(), self.cells)

    def take(self, index: Tensor) -> "Rows":
        groups = None if self.groups is None else in_order_of_rows(self.groups[index])
        return Rows(self.x[index], self.y[index], self.has_replicates, self.cells[index], groups)


def distinct_rows(features: Features, y: Targets, groups: Tensor | None = None, is_discrete: bool = False) -> Rows:
    """Return the rows with their copies merged. A weight of 2 and a row given twice then make the very same fit.

    A copy is no new measurement: a network that took it for one would see no noise. So unless the rows are
    replicates, their weights are scaled to a mean of 1. `is_discrete` says that the targets are classes or counts.
    """
    x = features.x
    labels = features.cells if groups is None else torch.cat([features.cells, groups[:, None]], 1)
    first, codes, has_replicates = merge(torch.cat([x, labels], 1), y)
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
    return Rows(
        x[first],
        merged.with_weight(totals),
        has_replicates,
        features.cells[first],
        None if groups is None else groups[first],
    )
