"""The sums over rows from which the error follows."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from laplacebnn.data.weights import ALL_ZERO


@dataclass(frozen=True)
class LossStatistics:
    """Sums over some rows from which their negative log-likelihood follows at any beta.

    Attributes
    ----------
    total : Tensor [n_betas]
        Half the sum of squared errors for Gaussian noise. With no beta, the negative log-likelihood itself.
    count : Tensor [n_betas]
        The number of scalar targets, N, or the sum of their weights.
    rows : list of Tensor
        What a likelihood whose error is not linear in beta must keep of every row, such as its squared residual.
    chi_square : list of Tensor [2]
        Empty, unless some targets have a sigma or a limit. Then the sums hold only at the beta that they were taken
        at. The entries add up to the sum of (residual / sigma)^2, and the number of its terms.
    """

    total: Tensor
    count: Tensor
    rows: list[Tensor] = field(default_factory=list)
    chi_square: list[Tensor] = field(default_factory=list)

    def __add__(self, other: "LossStatistics") -> "LossStatistics":
        chi_square = self.chi_square + other.chi_square
        if len(chi_square) > 1:
            chi_square = [torch.stack(chi_square).sum(0)]
        return LossStatistics(self.total + other.total, self.count + other.count, self.rows + other.rows, chi_square)

    @property
    def hold_at_any_beta(self) -> bool:
        return not self.chi_square

    def check_not_empty(self) -> None:
        if not self.count.any():
            raise ValueError(ALL_ZERO)

    def check_finite(self) -> None:
        self.check_not_empty()
        if not self.total.isfinite().all():
            raise ValueError("The network's output is NaN or infinite on some rows. Check x and the network.")
