"""Series of very different scale in one table, each of which is standardised on its own."""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import pad

from laplacebnn.estimators.fingerprints import Fingerprints

#: A series needs this many rows for a scale of its own, and a column of series this many for each on average.
FEWEST_ROWS = 10
MEAN_ROWS = 20
#: Their scales are tried if that gains this many nats a row over one scale for all, with no inputs.
LEAST_GAIN = 0.5


class Series(NamedTuple):
    """The mean and the standard deviation [G + 1] of each level of one column. The last stand for an unknown level."""

    levels: Fingerprints
    means: Tensor
    stds: Tensor

    @classmethod
    def find(cls, cells: Tensor, y: Tensor) -> "Series | None":
        """Return the series of the column whose levels differ most in the spread of standardised targets [n]."""
        best, best_gain = None, LEAST_GAIN
        for column, own in enumerate(cells.T):
            _, codes, counts = own.unique(return_inverse=True, return_counts=True)
            if not 2 <= len(counts) <= len(y) / MEAN_ROWS:
                continue
            means = codes.bincount(y) / counts
            variances = codes.bincount((y - means[codes]).square()) / (counts - 1).clamp(min=1)
            has_scale = (counts >= FEWEST_ROWS) & (variances > 1e-24)
            means, variances = means.where(has_scale, 0), variances.where(has_scale, 1)
            gain = float(variances[codes].mean().log() - variances[codes].log().mean()) / 2
            if gain > best_gain:
                levels = Fingerprints.of((column,), cells)
                best, best_gain = cls(levels, pad(means, (0, 1)), pad(variances.sqrt(), (0, 1), value=1.0)), gain
        return best

    def at(self, cells: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean and the standard deviation of each row's series, and whether that is unknown, each [n, 1]."""
        index = self.levels.find(cells)[:, None]
        return self.means[index], self.stds[index], index == len(self.means) - 1
