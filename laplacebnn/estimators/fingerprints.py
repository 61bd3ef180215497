"""Recognising the rows of a later table whose values in some columns are those of training rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

#: Values within about this many standard deviations are equal, which allows for float32 and for other units.
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Fingerprints:
    """Each known combination of values in some `columns`, as three numbers in `points` [G, 3].

    Those are the fractional parts of fixed sums of the values. Near values give near points.
    """

    columns: tuple[int, ...]
    points: Tensor

    @classmethod
    def of(cls, columns: tuple[int, ...], cells: Tensor) -> "Fingerprints":
        """Return the fingerprints of the distinct rows of `cells[:, columns]`, in their sorted order."""
        return cls(columns, _points(cells[:, columns].unique(dim=0)))

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.points.numpy(), boxsize=1.0)

    def find(self, cells: Tensor) -> Tensor:
        """Return the index of each row's fingerprint, [n], which is G if it has none."""
        points = _points(cells[:, self.columns])
        if len(points) > 1:
            return torch.from_numpy(self._tree.query(points.numpy(), p=np.inf, distance_upper_bound=TOLERANCE)[1])
        # One row needs no tree, and can then be traced.
        gaps = (points - self.points).abs()
        distances = gaps.minimum(1 - gaps).amax(1)
        return distances.argmin(0, keepdim=True).where(distances.amin(0) <= TOLERANCE, len(self.points))

    def to_state(self) -> tuple[tuple[int, ...], Tensor]:
        return self.columns, self.points


def _points(cells: Tensor) -> Tensor:
    # Irregular factors from 0.5 to 1, which files rely on.
    factors = 0.75 + 0.25 * np.sin(np.arange(1, 3 * cells.shape[1] + 1) ** 2.0).reshape(-1, 3)
    return cells.detach().clamp(-1e12, 1e12) @ torch.from_numpy(factors) % 1 % 1
