"""Recognising the rows of a later table whose values in some columns are those of training rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy import ndarray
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
        return cls(columns, torch.from_numpy(_points(cells[:, columns].unique(dim=0))))

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.points.numpy(), boxsize=1.0)

    def find(self, cells: Tensor) -> Tensor:
        """Return the index of each row's fingerprint, [n], which is G if it has none."""
        points = _points(cells[:, self.columns])
        return torch.from_numpy(self._tree.query(points, p=np.inf, distance_upper_bound=TOLERANCE)[1])

    def to_state(self) -> tuple[tuple[int, ...], Tensor]:
        return self.columns, self.points


def _points(cells: Tensor) -> ndarray:
    # Irregular factors from 0.5 to 1, which files rely on.
    factors = 0.75 + 0.25 * np.sin(np.arange(1, 3 * cells.shape[1] + 1) ** 2.0).reshape(-1, 3)
    return cells.numpy(force=True).clip(-1e12, 1e12) @ factors % 1 % 1
