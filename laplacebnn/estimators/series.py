"""Series of very different scale in one table, each of which is standardised on its own."""

from typing import NamedTuple

import torch
from scipy import stats
from torch import Tensor
from torch.nn.functional import pad

from laplacebnn.estimators.fingerprints import Fingerprints
from laplacebnn.likelihoods.general.calibration import hat_functions

#: A series needs this many rows for a scale of its own, and a column of series this many for each on average.
FEWEST_ROWS = 10
MEAN_ROWS = 20
#: Their scales are tried if that gains this many nats a row over one scale for all, with no inputs.
LEAST_GAIN = 0.5
#: So many numbers are taken as an order if they have this rank correlation with their series' means.
FEWEST_ORDERED = 5
ORDERED = 0.8


class Series(NamedTuple):
    """The mean and the standard deviation [G + 1] of each level of one column. The last stand for an unknown level.

    Where the levels are numbers along which the target rises or falls, such as doses, they are kept as `values` [G].
    Another number then takes its scale from those beside it.
    """

    levels: Fingerprints
    means: Tensor
    stds: Tensor
    values: Tensor | None = None

    @classmethod
    def find(cls, cells: Tensor, y: Tensor) -> "Series | None":
        """Return the series of the column whose levels differ most in the spread of standardised targets [n]."""
        best, best_gain = None, LEAST_GAIN
        for column, own in enumerate(cells.T):
            values, codes, counts = own.unique(return_inverse=True, return_counts=True)
            if not 2 <= len(counts) <= len(y) / MEAN_ROWS:
                continue
            means = codes.bincount(y) / counts
            variances = codes.bincount((y - means[codes]).square()) / (counts - 1).clamp(min=1)
            has_scale = (counts >= FEWEST_ROWS) & (variances > 1e-24)
            means, variances = means.where(has_scale, 0), variances.where(has_scale, 1)
            gain = float(variances[codes].mean().log() - variances[codes].log().mean()) / 2
            if gain > best_gain:
                levels = Fingerprints.of((column,), cells)
                # Numbers are centred, and a category's levels count from 0.
                is_ordered = values[0] < 0 and has_scale.sum() >= FEWEST_ORDERED
                is_ordered = is_ordered and abs(stats.spearmanr(values[has_scale], means[has_scale])[0]) >= ORDERED
                stds = pad(variances.sqrt(), (0, 1), value=1.0)
                best = cls(levels, pad(means, (0, 1)), stds, values if is_ordered else None)
                best_gain = gain
        return best

    def at(self, cells: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean and the standard deviation of each row's series, and whether that is unknown, each [n, 1]."""
        if self.values is not None:
            hats = hat_functions(cells[:, self.levels.columns], self.values)
            return hats @ self.means[:-1], hats @ self.stds[:-1], torch.zeros_like(hats[..., 0], dtype=torch.bool)
        index = self.levels.find(cells)[:, None]
        return self.means[index], self.stds[index], index == len(self.means) - 1
