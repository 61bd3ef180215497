"""The training rows in one canonical form: in a fixed order, with copies of a row merged into its weight."""

from typing import NamedTuple

from torch import Tensor

from laplacebnn.data.copies import merge
from laplacebnn.data.targets import Targets


class Rows(NamedTuple):
    """Distinct standardised rows. `has_replicates` says that equal rows arose by chance, as on a grid of inputs.

    `merge` tells replicates from copies. Equal rows of classes or counts are replicates too, if no feature takes more
    than 20 values.
    """

    x: Tensor
    y: Targets
    has_replicates: bool = False

    def take(self, index: Tensor) -> "Rows":
        return self._replace(x=self.x[index], y=self.y[index])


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
