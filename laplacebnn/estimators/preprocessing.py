"""Standardising columns, in a way that does not depend on their units."""

from typing import NamedTuple

from torch import Tensor

#: Standardised values are rounded to multiples of this. A search amplifies rounding errors, and only on such a grid
#: does a table in other units give the very same numbers, and so the same fit.
GRID = 2.0**-18


class Standardizer(NamedTuple):
    """Maps each column to z = (column - mean) / scale.

    `scale` is the standard deviation, or 0 for a constant column. With `signed`, its sign makes the skew of z
    positive, so that a column and its negative give the same fit.
    """

    mean: Tensor
    scale: Tensor

    @classmethod
    def of(cls, table: Tensor, signed: bool, weight: Tensor) -> "Standardizer":
        """Return the standardizer of a table whose rows, or entries, have these weights."""
        share = weight / weight.sum(0).clamp(min=1e-300)
        size = table.abs().amax(0).clamp(min=1e-300)
        table = table / size  # so that squares neither overflow nor vanish
        mean = table[0] + (share * (table - table[0])).sum(0)  # which is exact for a constant
        std = (share * (table - mean).square()).sum(0).sqrt()
        scale = std * size
        if signed:
            scale = scale * canonical_sign((table - mean) / std, share)
        return cls(mean * size, scale.where(std > 1e-14, 0))

    def __call__(self, table: Tensor) -> Tensor:
        return ((table - self.mean) / self.scale).where(self.scale != 0, 0)

    def for_fitting(self, table: Tensor) -> Tensor:
        """Return the standardised table, rounded to the grid."""
        return on_grid(self(table))


def on_grid(table: Tensor) -> Tensor:
    """Round a table in place. Adding 0.0 turns -0.0 into 0.0."""
    return table.div_(GRID).round_().mul_(GRID).add_(0.0)


def canonical_sign(z: Tensor, share: Tensor) -> Tensor:
    """Return the sign of each standardised column's skew or, if it is symmetric, of its first entry off the mean.

    `share` is each row's weight, and adds up to 1.
    """
    first = z.gather(0, (z.abs() > 0.01).byte().argmax(0, keepdim=True))[0]
    skew = (share * z.pow(3)).sum(0)
    return skew.where(skew.abs() > 1e-4, first).sign()
