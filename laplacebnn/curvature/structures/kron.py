"""The Kronecker-factored structure (Martens and Grosse 2015)."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from laplacebnn.core.memory import check_memory
from laplacebnn.curvature.jacobians.blocks import Jacobian, LayerBlock
from laplacebnn.curvature.jacobians.provider import JacobianProvider
from laplacebnn.curvature.matrices import Curvature
from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.structures.base import WORKING_COPIES
from laplacebnn.curvature.structures.block_diagonal import BlockStructure, CurvatureBlock, Eigenbasis
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.model.model import Model


def _eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the float64 eigenvalues and the eigenvectors of a semidefinite matrix, whose zero rows stay exact.

    Rounding would give a dead unit a curvature of eps times the largest, and LAPACK can fail on so many zeros.
    """
    live = matrix.diagonal().nonzero()[:, 0]
    if len(live) == len(matrix):
        eigenvalues, eigenvectors = torch.linalg.eigh(matrix)
        return eigenvalues.double().clamp(min=0), eigenvectors
    eigenvalues = matrix.new_zeros(len(matrix), dtype=torch.float64)
    eigenvectors = torch.diag(matrix.new_ones(len(matrix)))
    eigenvalues[live], eigenvectors[live[:, None], live] = _eigh(matrix[live][:, live])
    return eigenvalues, eigenvectors


@dataclass(frozen=True, eq=False)
class KroneckerBlock(CurvatureBlock):
    """One layer's block of H, as the Kronecker product of the sum of g g' and the mean of a a'.

    a is the layer's input, and g is the gradient at its output.

    Attributes
    ----------
    indices : Tensor [O, I]
    output_sum : Tensor [n_betas, O, O]
    input_sum : Tensor [I, I]
    count : Tensor
        The number of terms in `input_sum`, or the sum of their weights.
    """

    output_sum: Tensor
    input_sum: Tensor
    count: Tensor

    @cached_property
    def _input_mean(self) -> Tensor:
        return self.input_sum / self.count.where(self.count > 0, 1)

    @cached_property
    def _input_eigh(self) -> tuple[Tensor, Tensor]:
        return _eigh(self._input_mean)

    @cached_property
    def _unscaled_output_eigh(self) -> tuple[Tensor, Tensor]:
        return _eigh(self.output_sum[0])

    def _output_eigh(self, betas: Tensor) -> tuple[Tensor, Tensor]:
        if len(betas) > 1:
            return _eigh(torch.tensordot(betas.to(self.output_sum), self.output_sum, 1))
        eigenvalues, eigenvectors = self._unscaled_output_eigh
        return betas * eigenvalues, eigenvectors

    def eigenvalues(self, betas: Tensor) -> Tensor:
        return torch.outer(self._output_eigh(betas)[0], self._input_eigh[0])

    def eigenbasis(self, prior_precision: Tensor, betas: Tensor) -> Eigenbasis:
        output_values, left = self._output_eigh(betas)
        prior_variance = 1 / prior_precision[self.indices[0]]
        if (prior_variance == prior_variance[0]).all():
            input_values, right = self._input_eigh
            ratio = torch.outer(output_values * prior_variance[0], input_values)
            return Eigenbasis(self.indices, ratio, prior_variance[0], left, right)
        # Scaling the input factor by the prior gives an alpha for each input with no further approximation.
        prior_std = prior_variance.sqrt()
        input_values, right = _eigh(self._input_mean * prior_std * prior_std[:, None])
        right = (right * prior_std[:, None]).to(left)
        return Eigenbasis(self.indices, torch.outer(output_values, input_values), 1.0, left, right)

    def gamma(self, basis: Eigenbasis, prior_precision: Tensor, betas: Tensor) -> tuple[Tensor, Tensor]:
        assert basis.left is not None and basis.right is not None
        determined = basis.ratio / (1 + basis.ratio)
        # The share of each input in each eigenvector of the input factor.
        input_shares = basis.right.double().square() * (basis.prior_variance * prior_precision[self.indices[0], None])
        by_weight = (input_shares @ determined.sum(0) / len(self.indices)).expand(self.indices.shape)
        if len(betas) == 1:
            return by_weight, determined.sum().reshape(1)
        # The share of each beta in each eigenvalue of the output factor.
        beta_shares = (betas[:, None] * ((self.output_sum @ basis.left) * basis.left).sum(1)).clamp(min=1e-300)
        return by_weight, beta_shares / beta_shares.sum(0) @ determined.sum(1)

    def matvec(self, matrices: Tensor, betas: Tensor) -> Tensor:
        return torch.tensordot(betas, self.output_sum.double(), 1) @ matrices @ self._input_mean.double()

    def warning(self, prior_precision: Tensor, betas: Tensor) -> str | None:
        if self.input_sum.dtype != torch.float32:
            return None
        resolution = 1 / torch.finfo(torch.float32).eps
        alpha = float(prior_precision[self.indices[0]].min())
        # The Frobenius norms bound the largest eigenvalue, with no factorisation.
        largest = float(betas @ self.output_sum.flatten(1).norm(dim=1).double() * self._input_mean.norm())
        if largest <= resolution * alpha:
            return None
        return (
            f"The curvature is over {resolution:.0e} times alpha = {alpha:.3g}, which Kronecker factors in float32 "
            "cannot resolve, so error bars may be several times off. Use network.double(), or a larger alpha."
        )


class _NoFactorsError(ValueError):
    """A layer had Kronecker factors on the example batch, but not on a later one."""

    def __init__(self, layer: str) -> None:
        super().__init__(f'The layer {layer!r} has no Kronecker form on some of these rows. Use structure="diag".')
        self.layer = layer


class Kronecker(BlockStructure):
    """Keep two Kronecker factors for each linear or convolutional layer, and the diagonal for other weights."""

    name = "kron"
    factored_block: ClassVar[type[CurvatureBlock]] = KroneckerBlock

    def check(self, operator: CurvatureOperator) -> None:
        network = operator.problem.network
        sides = operator.jacobians.kronecker_sides
        needed = network.dtype.itemsize * WORKING_COPIES * sum(side**2 for side in sides)
        what = f"Kronecker factors with up to {max(sides, default=0):,} rows"
        check_memory(needed, network.device, what, 'Use structure="diag", or restrict the model to other layers.')
        operator.check_jacobian_size(dense_blocks=False)

    def compute(self, operator: CurvatureOperator, model: Model) -> tuple[LossStatistics, Curvature]:
        jacobians = operator.jacobians
        # For each block, the name of its layer if it has factors, or else None.
        factored = [
            layer.name if layer.has_kronecker_factors else None for layer in jacobians.layers for _ in layer.indices
        ]
        if jacobians.other_parameters:
            factored.append(None)

        def term(jacobian: Jacobian) -> list[Tensor]:
            sums = []
            for block, layer in zip(jacobian.blocks, factored):
                if layer is None:
                    sums.append(block.gram_diagonal(operator.n_betas))
                elif isinstance(block, LayerBlock):
                    sums += block.kronecker_factors(operator.n_betas, jacobian.row_weights)
                else:
                    raise _NoFactorsError(layer)
            return sums

        try:
            statistics, *sums = operator.sum(model, term)
        except _NoFactorsError as error:
            if operator.previous is not None or operator.problem.data.one_shot:
                raise
            # Start again, with a diagonal block for that layer.
            operator.drop_fast_path(error.layer)
            return self.compute(operator, model)
        remaining = iter(sums)
        tensors = [list(itertools.islice(remaining, 1 if layer is None else 3)) for layer in factored]
        return statistics, self.of_sums(jacobians, tensors, _describe(jacobians))


def _describe(jacobians: JacobianProvider) -> str:
    """Return the summary's line, which names the layers that have no factors."""
    unfactored = [own for layer in jacobians.layers if not layer.has_kronecker_factors for own in layer.slices]
    names = list(dict.fromkeys(own.layer or own.name for own in unfactored + jacobians.other_parameters))
    description = "Kronecker factors"
    if names:
        description += f", with diagonal blocks for {', '.join(map(repr, names[:5]))}"
    if len(names) > 5:
        description += f" and {len(names) - 5} more"
    return description
