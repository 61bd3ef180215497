"""A structure: the option that computes a `Curvature`, which in turn gives a `PosteriorPrecision`."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from laplacebnn.core.saving.serialize import State
from laplacebnn.curvature.jacobians.provider import JacobianProvider
from laplacebnn.curvature.matrices import NEEDS_FULL, Curvature, PosteriorPrecision
from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.types import CurvatureType
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem

#: A factorisation holds the matrix, a scaled copy, its factor, the inverse and one product of them.
WORKING_COPIES = 5

__all__ = ["Curvature", "PosteriorPrecision", "Structure"]  # the three classes that a new structure needs


class Choice(NamedTuple):
    """The structure and the curvature type of a fit, with the reason if the user left them open."""

    structure: "Structure"
    curvature_type: CurvatureType
    reason: str | None = None


class Structure(ABC):
    """An option for `Laplace(structure=)`, which computes a `Curvature`."""

    name: ClassVar[str]
    #: Whether its curvatures keep all of H.
    is_full = False
    #: Whether `compute` reads the data more than once.
    takes_many_passes = False
    #: Whether its factorisations can precondition a search for w_MAP. If not, another structure finds the weights.
    guides_a_search = True

    def choose(self, problem: Problem, curvature_type: CurvatureType, searches: bool) -> Choice:
        """Return the structure and the curvature type with which to fit `problem`. By default nothing changes.

        `curvature_type` is the user's, and `searches` says that the fit is to find the weights too.
        """
        return Choice(self, curvature_type)

    def refuse_several_betas(self, n_betas: int) -> None:
        """Raise a ValueError for more than one beta. It is for `check_options` to call."""
        if n_betas > 1:
            raise ValueError(
                f'A beta per output cannot be told apart in the "{self.name}" structure. '
                'Use one beta, or structure="full", "kron" or "diag".'
            )

    def refuse_update(self, operator: CurvatureOperator) -> None:
        """Raise a ValueError if the operator is to add rows to an earlier curvature. It is for `check` to call."""
        if operator.previous is not None:
            raise ValueError(f'The "{self.name}" structure cannot be updated. Fit again on all rows, or use "kron".')

    def check_options(self, curvature_type: CurvatureType, n_betas: int) -> None:
        """Raise a ValueError for a curvature type, or a number of betas, that this structure cannot serve.

        By default it refuses the exact Hessian, which is not of the form J'J.
        """
        if curvature_type.is_exact:
            raise ValueError(f'The exact Hessian has no "{self.name}" form. Use curvature="ggn", or structure="full".')

    def check_model(self, model: Model) -> None:
        """Refuse a model whose posterior this structure cannot hold."""
        if not model.weight_prior.is_diagonal:
            raise ValueError(NEEDS_FULL)

    def check_operator(self, operator: CurvatureOperator) -> None:
        """Run the checks of a new operator's options, data and size."""
        self.check_options(operator.curvature_type, operator.n_betas)
        if self.takes_many_passes:
            operator.problem.data.require_second_pass(type(self).__name__)
        self.check(operator)

    def check(self, operator: CurvatureOperator) -> None:
        """Raise a TooLargeError if the operator's sizes would not fit in memory, before any pass over the data."""
        operator.check_jacobian_size()

    @abstractmethod
    def compute(self, operator: CurvatureOperator, model: Model) -> tuple[LossStatistics, Curvature]:
        """Return the loss statistics of all rows, and what is kept of H = sum over the rows of J'BB'J.

        Parameters
        ----------
        operator : CurvatureOperator
            Its `sum` adds up a function of each batch's B'J [n, K, P], and its `matvec` multiplies vectors by H.
        model : Model
            Its weights [P] are where H is taken. H leaves beta out.
        """

    def restore(self, state: State, jacobians: JacobianProvider) -> Curvature:
        """Rebuild a curvature from the `state` that its `to_state` gave, and the loaded network's `jacobians`."""
        raise TypeError(f"{type(self).__name__} has no restore, so this posterior cannot be loaded.")


def cholesky_of_identity_plus(matrix: Tensor) -> Tensor:
    """Return the lower Cholesky factor of I + matrix, for a matrix that is positive semidefinite up to rounding."""
    shifted = matrix.clone()
    shifted.diagonal().add_(1)
    lower, failed = torch.linalg.cholesky_ex(shifted)
    if not failed:
        return lower
    # The eigenvalues span more than 1e16, so rounding has pushed the smallest below -1.
    eigenvalues, eigenvectors = torch.linalg.eigh(matrix)
    upper = torch.linalg.qr((eigenvectors * (1 + eigenvalues.clamp(min=0)).sqrt()).T, mode="r").R
    return upper.T * upper.diagonal().sign()
