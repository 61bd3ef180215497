"""What a structure keeps of the curvature H, and A = diag(alpha) + beta H factorised.

Vectors are the rows of float64 tensors [S, P]. H never includes beta. With one beta for each output it is kept as one
term for each, so `betas` is always a tensor [n_betas].
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.random import normal, redirected_if_foreign, seeded
from laplacebnn.core.saving.serialize import State
from laplacebnn.curvature.heads import HeadCovariance, RootHeadCovariance
from laplacebnn.curvature.jacobians.blocks import FactoredCovariance, Jacobian, grouped_product
from laplacebnn.curvature.jacobians.provider import JacobianProvider
from laplacebnn.likelihoods.general.quadrature import covariance_sqrt
from laplacebnn.model.model import Model
from laplacebnn.priors.gaussian import PriorExpansion

PREDICTION_DRAWS = 32
#: A last layer of up to so many weights may keep a whole root of its covariance.
LARGEST_HEAD_ROOT = 1500
NEEDS_FULL = (
    "A named parameter's error bar depends on its correlations with all the other weights, which this structure drops. "
    'Use structure="full", and restrict the model if it is too large.'
)


class PosteriorPrecision(ABC):
    """A = diag(alpha) + beta H, factorised. The posterior is N(w_MAP, A^-1).

    P counts the free weights, S the vectors, n the rows of a batch and K the directions in one row's outputs.
    """

    #: The numbers that `output_covariance` holds for each output of each row, beyond the Jacobian.
    numel_per_output = 0
    #: The number of `directions`, if they are all that it keeps.
    n_directions: int | None = None

    @cached_property
    def directions(self) -> Tensor:
        """Z [S, P] with Z'Z about A^-1, by which very many outputs are predicted. By default they are fixed draws."""
        with seeded(0, self.variances().device), redirected_if_foreign(self):
            return self.sample(PREDICTION_DRAWS) / PREDICTION_DRAWS**0.5

    @abstractmethod
    def log_det_ratio(self) -> Tensor:
        """Return the scalar ln det A - ln det diag(alpha). Half of it is the evidence's Occam term."""

    @abstractmethod
    def gamma(self) -> tuple[Tensor, Tensor]:
        """Return the diagonal [P] of A^-1 beta H, and the trace [n_betas] of each beta's term.

        Only the diagonal's sum over a prior group is used, so its entries may be spread evenly within a group.
        """

    def gamma_by_beta(self) -> Tensor:
        """Return tr(A^-1 beta H) for each beta's term, [n_betas]. It may take less work than `gamma`."""
        return self.gamma()[1]

    @abstractmethod
    def solve(self, vectors: Tensor) -> Tensor:
        """Return A^-1 v, from [S, P] to [S, P]."""

    @abstractmethod
    def sample(self, count: int) -> Tensor:
        """Return `count` draws [count, P] from N(0, A^-1)."""

    def sample_weights(self, model: Model, count: int) -> Tensor:
        """Draw from the posterior N(w_MAP, A^-1), [count, P], where w_MAP is the model's weights."""
        return self.sample(count).add_(model.weights)

    def log_prob(self, model: Model, matvec: Callable[[Tensor], Tensor], weights: Tensor) -> Tensor:
        """Return the log density [S] of `sample_weights` at weights [S, P]. `matvec` multiplies by beta H."""
        offset = weights - model.weights
        product = matvec(offset) + model.prior_precision * offset
        log_det = self.log_det_ratio() + (model.prior_precision / math.tau).log().sum()
        return (log_det - (offset * product).sum(1)) / 2

    @abstractmethod
    def variances(self) -> Tensor:
        """Return the diagonal of A^-1, [P]."""

    @abstractmethod
    def output_covariance(self, jacobian: Jacobian, block_size: int) -> Tensor:
        """Return the diagonal blocks of J A^-1 J', the covariance of each row's linearised outputs (PRML 5.173).

        Parameters
        ----------
        jacobian : Jacobian
            J [n, K, P], from the curvature's own `jacobians`.
        block_size : int
            1 for the variances alone, and K for the whole covariance.

        Returns
        -------
        Tensor [n, K / block_size, block_size, block_size]
        """

    def factored_output_covariance(self, jacobian: Jacobian) -> FactoredCovariance | None:
        """Return each row's J A^-1 J' as variances [n, C] in a basis that all rows share, or None if there is none.

        `jacobian` is the plain Jacobian [n, C, P] of the outputs.
        """
        return None

    def covariance_root(self) -> Tensor:
        """Return R [P, size] with R R' = A^-1. By default it forms the whole covariance."""
        return covariance_sqrt(self.solve(torch.ones_like(self.variances()).diag()))

    def head_covariance(self, indices: Tensor, has_bias: bool, dtype: torch.dtype) -> HeadCovariance | None:
        """Return the quick form of `output_covariance` where all the weights are a last layer's, or None if too large.

        `indices` [C, I] are those of its block, and `dtype` is that of the result.
        """
        if indices.numel() > LARGEST_HEAD_ROOT or len(indices) ** 2 > 4 * LARGEST_HEAD_ROOT:
            return None
        return RootHeadCovariance(self.covariance_root()[indices], has_bias, dtype)

    def widened(self, directions: Tensor) -> "PosteriorPrecision":
        """Return the precision whose covariance is A^-1 + U'U, for `directions` U [k, P]. Its evidence is still A's."""
        return _Widened(self, directions)


class _Widened(PosteriorPrecision):
    def __init__(self, base: PosteriorPrecision, directions: Tensor) -> None:
        self._base = base
        self._further = directions
        self.numel_per_output = base.numel_per_output + len(directions)
        self.n_directions = base.n_directions

    @cached_property
    def directions(self) -> Tensor:
        return torch.cat([self._base.directions, self._further.to(self._base.directions)])

    def log_det_ratio(self) -> Tensor:
        return self._base.log_det_ratio()

    def gamma(self) -> tuple[Tensor, Tensor]:
        return self._base.gamma()

    def solve(self, vectors: Tensor) -> Tensor:
        return self._base.solve(vectors) + vectors @ self._further.T @ self._further

    def sample(self, count: int) -> Tensor:
        return self._base.sample(count) + normal(self._further, count, len(self._further)) @ self._further

    def log_prob(self, model: Model, matvec: Callable[[Tensor], Tensor], weights: Tensor) -> Tensor:
        # The Woodbury identity (PRML C.7), with F = U A.
        forces = matvec(self._further) + model.prior_precision * self._further
        middle = torch.ones_like(forces[:, 0]).diag() + forces @ self._further.T
        along = (weights - model.weights) @ forces.T
        gain = (along * torch.linalg.solve(middle, along.T).T).sum(1) - middle.logdet()
        return self._base.log_prob(model, matvec, weights) + gain / 2

    def variances(self) -> Tensor:
        return self._base.variances() + self._further.square().sum(0)

    def output_covariance(self, jacobian: Jacobian, block_size: int) -> Tensor:
        blocks = self._base.output_covariance(jacobian, block_size)
        shifts = jacobian.to(torch.float64).jvp(self._further).permute(1, 2, 0)
        return blocks + grouped_product(shifts, shifts, block_size).to(blocks)


class Curvature(ABC):
    """What a structure keeps of H.

    Attributes
    ----------
    jacobians : JacobianProvider
        The operator's provider. Predictions use it too, so that their Jacobians have the same blocks.
    description : str
        For the posterior's summary.
    form : str
        Its name in a saved state, and in the error of `require`.
    is_full : bool
        Whether nothing of H is dropped.
    lacks : tuple of str
        What its posterior cannot give, among "log_evidence", "eigenvalues" and "log_prob".
    is_costly : bool
        Whether each `factor` takes passes over the data, so that a search should try few values.
    tuning_tolerance : float
        The change of ln alpha and ln beta below which re-estimation at fixed weights stops.
    """

    jacobians: JacobianProvider
    description: str
    form: str
    is_full = False
    lacks: tuple[str, ...] = ()
    is_costly = False
    tuning_tolerance = 1e-7

    def require(self, name: str) -> None:
        """Raise a ValueError if its posterior cannot give `name`: "log_evidence", "eigenvalues" or "log_prob"."""
        if name in self.lacks:
            raise ValueError(f'A "{self.form}" posterior has no {name}. Use structure="kron" or "full".')

    @abstractmethod
    def factor(self, prior_precision: Tensor, betas: Tensor) -> PosteriorPrecision:
        """Factorise A = diag(prior_precision) + beta H, given the alpha [P] of each weight and betas [n_betas]."""

    @abstractmethod
    def eigenvalues(self, betas: Tensor) -> Tensor:
        """Return the eigenvalues [at most P] of beta H at betas [n_betas], in any order.

        Negative ones are clipped, and zeros may be left out.
        """

    @abstractmethod
    def matvec(self, vectors: Tensor, betas: Tensor) -> Tensor:
        """Return beta H v [S, P], for vectors [S, P] and betas [n_betas]."""

    def __add__(self, other: Any) -> "Curvature":
        """Return the curvature of both sets of rows, as `update` needs. `other` comes from the same structure."""
        raise TypeError(f"A {type(self).__name__} cannot be added to another, so this posterior cannot be updated.")

    def factor_with_block(
        self, model: Model, expansion: PriorExpansion, prior_precision: Tensor, betas: Tensor
    ) -> PosteriorPrecision:
        """Factorise A = diag(prior_precision) + beta H + the dense block of a prior that is not diagonal.

        `expansion` has the block, at the weights of `model`. The other arguments are as in `factor`.
        """
        raise ValueError(NEEDS_FULL)

    def kept_at(self, prior_precision: Tensor, betas: Tensor) -> "Curvature":
        """Return the curvature that a posterior is to keep and save, at this alpha [P] and betas [n_betas]."""
        return self

    def unclipped_eigenvalues(self, betas: Tensor) -> Tensor:
        """Return the eigenvalues [at most P] of beta H at betas [n_betas], with any negative ones."""
        return self.eigenvalues(betas)

    def clipped(self, betas: Tensor) -> "Curvature":
        """Return this curvature with the negative eigenvalues of beta H set to zero for good, at these betas."""
        return self

    def warnings(self, model: Model, betas: Tensor) -> list[str]:
        """Return the reasons, if any, why this structure may give wrong error bars for this model."""
        return []

    def without_rows(self, n_betas: int) -> "Curvature":
        """Return the same H in a form that has no term for any one training row."""
        return self

    def to_state(self) -> State:
        """Return the tensors and plain values from which `Structure.restore` rebuilds it, to save or to pickle."""
        raise TypeError(f"{type(self).__name__} has no to_state, so this posterior cannot be saved.")
