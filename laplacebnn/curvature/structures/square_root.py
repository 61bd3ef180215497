"""The full curvature as H = R'R, from QR factorisations of the Jacobian.

A formula's Jacobian is often nearly singular. Forming J'J would square its condition number.
"""

from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.saving.serialize import State
from laplacebnn.curvature.jacobians.blocks import Jacobian, split_by_beta
from laplacebnn.curvature.jacobians.provider import JacobianProvider
from laplacebnn.curvature.matrices import Curvature, PosteriorPrecision
from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.structures.named import ROOT_ERROR, DenseCurvature, ToPoints, with_ridge
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.model.model import Model


def triangular(rows: Tensor) -> Tensor:
    """Return the upper triangular R [..., P, P] with R'R = rows'rows, for any number of rows [..., n, P]."""
    missing = max(0, rows.shape[-1] - rows.shape[-2])
    return torch.linalg.qr(torch.nn.functional.pad(rows, (0, 0, 0, missing)) if missing else rows, mode="r").R


def positive_root(matrices: Tensor) -> Tensor:
    """Return R [..., P, P] such that R'R is the matrix with its negative eigenvalues clipped, whatever its units."""
    units = matrices.diagonal(dim1=-2, dim2=-1).abs().sqrt()
    units = units.where(units > 0, 1)[..., None, :]
    eigenvalues, eigenvectors = torch.linalg.eigh(matrices / units / units.mT)
    return eigenvalues.clamp(min=0).sqrt()[..., None] * eigenvectors.mT * units


def compute_square_root(operator: CurvatureOperator, model: Model) -> tuple[LossStatistics, Curvature]:
    def term(jacobian: Jacobian) -> list[Any]:
        by_beta = split_by_beta(jacobian.matrix(), operator.n_betas)
        return [[torch.stack([triangular(rows.flatten(0, 1)) for rows in by_beta])]]

    statistics, roots = operator.sum(model, term, 2 * operator.n_directions * model.dim)
    root = roots[0] if len(roots) == 1 else triangular(torch.cat(roots, 1))
    return statistics, SquareRootCurvature(operator.jacobians, root[..., operator.jacobians.order.argsort()])


class SquareRootCurvature(DenseCurvature):
    """H as one square root [n_betas, P, P] for each beta, with the weights in their own order."""

    form = "square root"

    def __init__(self, jacobians: JacobianProvider, roots: Tensor) -> None:
        self.jacobians = jacobians
        self.roots = roots

    def rows(self, betas: Tensor) -> Tensor:
        """Return R [n_betas P, P], where R'R is beta H."""
        return (self.roots * betas.sqrt()[:, None, None]).flatten(0, 1)

    def upper_factor(self, to_points: ToPoints, diagonal: Tensor, betas: Tensor) -> tuple[Tensor, Tensor]:
        rows = to_points(self.rows(betas))
        diagonal = with_ridge(diagonal, ROOT_ERROR**2 * rows.square().sum(0))
        return triangular(torch.cat([rows, diagonal.sqrt().diag()])), diagonal

    def factor(self, prior_precision: Tensor, betas: Tensor) -> PosteriorPrecision:
        raise TypeError("This curvature belongs to a model whose every parameter has a named prior.")

    def eigenvalues(self, betas: Tensor) -> Tensor:
        return torch.linalg.svdvals(self.rows(betas)).square()

    def matvec(self, vectors: Tensor, betas: Tensor) -> Tensor:
        rows = self.rows(betas)
        return vectors @ rows.T @ rows

    def __add__(self, other: "SquareRootCurvature") -> Curvature:
        return SquareRootCurvature(self.jacobians, triangular(torch.cat([self.roots, other.roots], 1)))

    def to_state(self) -> State:
        return {"form": self.form, "roots": self.roots}
