"""How much of their error the rows of one new group share."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from laplacebnn.calibration.fitting import HeldOut
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.general.mixture import OutputMixture


class Sharing(NamedTuple):
    """The `correlation` of two errors in one group, and the mean `size` of a training row's group."""

    correlation: float = 0.0
    size: float = 1.0

    @classmethod
    def of(cls, held_out: Sequence[HeldOut], groups: Tensor, rows: Tensor) -> "Sharing":
        """Measure it on predictions of these `rows` [m] without their groups, given the `groups` [n] of all rows."""
        errors = torch.cat([_errors(*part) for part in held_out])
        errors = errors / errors.square().mean(0).sqrt().clamp(min=1e-150)
        sums = errors.new_zeros(int(groups.max()) + 1, errors.shape[1]).index_add_(0, groups[rows], errors)
        counts = groups[rows].bincount()
        pairs = errors.shape[1] * (counts * (counts - 1)).sum()
        correlation = ((sums.square().sum() - errors.square().sum()) / pairs).nan_to_num(0, 0, 0).clamp(0, 1)
        return cls(float(correlation), float(groups.bincount()[groups].double().mean()))

    @property
    def design_effect(self) -> float:
        """The factor by which a mean's variance exceeds that of independent rows (Kish 1965)."""
        return 1 + (self.size - 1) * self.correlation


def _errors(mixture: OutputMixture, y: Targets) -> Tensor:
    mean = mixture.mean()
    values = y.values if y.values.ndim > 1 else one_hot(y.values, mean.shape[1])
    return (values - mean).where(y.entry_weights.view(len(mean), -1) > 0, 0)
