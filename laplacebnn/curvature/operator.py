"""The curvature of a problem at any weights: as sums over the batches' Jacobians, or as products with vectors."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import Tensor

from laplacebnn.core.errors import TooLargeError
from laplacebnn.core.memory import check_memory, memory_limit, reuse_freed_memory
from laplacebnn.core.random import integers, seeded
from laplacebnn.curvature.jacobians.blocks import Jacobian
from laplacebnn.curvature.jacobians.joining import concatenate_jacobians
from laplacebnn.curvature.jacobians.provider import JacobianNumel, JacobianProvider
from laplacebnn.curvature.matrices import Curvature
from laplacebnn.curvature.products import check_second_derivatives, curvature_product
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.types import CurvatureType, SampledFisher
from laplacebnn.data.batch import Batch
from laplacebnn.likelihoods.general.hessian_sqrt import HessianSqrt
from laplacebnn.likelihoods.general.reading import check_shapes
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem

MAX_BACKWARD_PASSES = 4096
#: One product by autograd costs about as much as this many directions of a Jacobian, each a backward pass.
DIRECTIONS_PER_VECTOR = 4
#: The most that the Jacobians of all the rows may take, where they are kept, and the rows of each part.
KEPT_BYTES = 2e9
KEPT_ROWS = 1000


class Computes(Protocol):
    """What an operator asks of a `Structure`, which documents it."""

    def check_operator(self, operator: "CurvatureOperator") -> None: ...

    def compute(self, operator: "CurvatureOperator", model: Model) -> tuple[LossStatistics, Curvature]: ...


class CurvatureOperator:
    """Gives a `Structure` its access to H. Making one refuses a job that is too large, before any work.

    Parameters
    ----------
    problem : Problem
    curvature_type : CurvatureType
    structure : Structure
    previous : Curvature, optional
        In an update, the curvature of the earlier rows. The results are laid out so that they can be added to it.

    Attributes
    ----------
    jacobians : JacobianProvider
    n_betas : int
    n_directions : int
        K, the number of columns of each row's B.
    """

    def __init__(
        self,
        problem: Problem,
        curvature_type: CurvatureType,
        structure: Computes,
        previous: Curvature | None = None,
    ) -> None:
        model = problem.model
        example = problem.example_batch
        self.problem = problem
        self.curvature_type = curvature_type
        self.structure = structure
        self.previous = previous
        self.n_betas = len(model.betas)
        curvature_type.check_betas(self.n_betas)
        if curvature_type.is_exact:
            problem.data.require_second_pass("the exact Hessian")

        if previous is None:
            self.jacobians = JacobianProvider.verified(problem.network, model.weights, example.x)
        else:
            self.jacobians = previous.jacobians
        # Every pass draws the same directions, so that two evidences differ by more than their noise.
        self._seed = int(integers(2**31)) if curvature_type.is_random else None
        hessian_sqrt = curvature_type.hessian_sqrt(terms_of(model.likelihood, example.y), problem.example_output)
        self.n_directions = hessian_sqrt.count
        self._separable = hessian_sqrt.by_position(1) is not None

        structure.check_operator(self)
        if curvature_type.is_exact:
            check_second_derivatives(problem, model)

    def with_type(self, curvature_type: CurvatureType) -> "CurvatureOperator":
        """Return the operator of the same rows and structure, for another approximation to H."""
        return CurvatureOperator(self.problem, curvature_type, self.structure, self.previous)

    def drop_fast_path(self, layer: str) -> None:
        """Take this layer's Jacobian by the general path from now on."""
        self.jacobians = self.jacobians.without(layer)
        vars(self).pop("jacobian_numel", None)

    def expand(self, model: Model) -> LocalQuadratic:
        """Return the quadratic expansion of the error at the model's weights."""
        with seeded(self._seed, model.device):
            statistics, curvature = self.structure.compute(self, model)
        return LocalQuadratic(model, statistics, curvature, self.curvature_type)

    # Sizes

    @cached_property
    def jacobian_numel(self) -> JacobianNumel:
        """The size of one row's Jacobian."""
        return self.jacobians.numel(self.problem.model.weights, self.problem.example_batch.x, self._separable)

    @property
    def n_outputs(self) -> int:
        """The number of outputs in one row of a Jacobian."""
        return self.problem.example_output[0].numel() // self.jacobian_numel.positions

    @cached_property
    def expected_rows(self) -> int | None:
        """The number of training rows, or None where counting would use them up."""
        if self.problem.network.rows_interact and not self.problem.data.one_shot:
            return int(self.problem.sum(lambda batch: [(batch.y.row_weights > 0).sum()])[0])  # the others are skipped
        return self.problem.data.expected_rows

    @property
    def jvp_numel(self) -> int:
        """The numbers that the product of one row's Jacobian with one vector takes."""
        return self.jacobian_numel.per_direction * (not self.jacobians.other_parameters) + self.n_directions

    def prefers_jacobians(self, vectors: int) -> bool:
        """Return whether to multiply so many vectors by H through Jacobians, and not each through the network."""
        if self.curvature_type.is_random:  # the same directions must serve every vector
            return True
        is_few = self.n_directions <= DIRECTIONS_PER_VECTOR * vectors
        return is_few and not (self.curvature_type.is_exact or self.problem.network.rows_interact)

    def check_jacobian_size(self, dense_blocks: bool = True) -> None:
        """Refuse a row whose Jacobian is too large. `dense_blocks` says that a layer's block will be multiplied out."""
        network = self.problem.network
        numel = self.jacobian_numel
        what = f"The Jacobian of one row, {self.n_directions:,} output directions by {network.size:,} weights,"
        remedy = "Restrict the model to fewer weights."
        if self.n_directions > SampledFisher.samples:
            remedy = 'Use curvature="sampled_fisher" with one beta, or structure="auto" or "matrix_free".'
        if numel.per_direction and self.n_directions > MAX_BACKWARD_PASSES:
            raise TooLargeError(f"{what} needs more than {MAX_BACKWARD_PASSES:,} backward passes. {remedy}")
        per_direction = numel.per_direction + (numel.diagonal_workspace if dense_blocks else 0)
        needed = 16 * (numel.inputs + self.n_directions * per_direction)
        if network.rows_interact:
            needed *= int((self.problem.example_batch.y.row_weights > 0).sum())
            what = f"The Jacobian of a batch whose rows affect each other, by {network.size:,} weights,"
            remedy = "Pass smaller batches, or restrict the model to fewer weights."
        check_memory(needed, network.device, what, remedy)

    # Passes over the data

    def sum(self, model: Model, term: Callable[[Jacobian], list[Any]], row_numel: int = 0) -> list[Any]:
        """Sum `term` of each batch's B'J over the data. H is the sum of (B'J)'(B'J).

        Parameters
        ----------
        model : Model
            Has the weights and the likelihood.
        term : callable
            Maps a batch's `Jacobian` [n, K, P] to a list of tensors, which are added, or of lists, which are joined.
        row_numel : int
            The numbers that `term` holds for each row, by which the batches are sized.

        Returns
        -------
        list
            The loss statistics, followed by the sum of each entry of `term`.
        """
        likelihood = model.likelihood
        weights = model.weights
        numel = self.jacobian_numel
        own_numel = self.problem.row_numel + numel.inputs + self.n_directions * numel.per_direction
        # Each batch repeats the overhead of K backward passes, so float32 uses its saving on larger batches.
        row_numel += math.ceil(own_numel * weights.element_size() / 8)

        def batch_term(batch: Batch) -> list[Any]:
            terms = terms_of(likelihood, batch.y)

            def hessian_sqrt(output: Tensor) -> HessianSqrt:
                check_shapes(likelihood, output, batch.y.values)
                return self.curvature_type.hessian_sqrt(terms, output)

            rows = None
            if self.problem.network.rows_interact and batch.y.row_weights.any():
                rows = batch.y.row_weights.nonzero()[:, 0]  # each takes passes of its own, so masked ones are skipped
            output, jacobian = self.jacobians(weights, batch.x, hessian_sqrt, rows=rows)
            if batch.y.weight is not None and rows is None:
                weight = batch.y.row_weights.repeat_interleave(jacobian.rows // len(output))
                jacobian = replace(jacobian, row_weights=weight)
            return [terms.statistics(output), *term(jacobian)]

        reuse_freed_memory()
        return self.problem.data.sum(batch_term, self.problem.network.batch_rows(row_numel))

    def kept_matvec(self, model: Model, block_size: int) -> Callable[[Tensor], Tensor] | None:
        """Return the map of `matvec`, from Jacobians that are computed just once, or None if they are too large."""
        example = self.problem.example_batch
        if not self.prefers_jacobians(block_size) or self.expected_rows is None:
            return None
        directions = partial(self.curvature_type.hessian_sqrt, terms_of(model.likelihood, example.y))
        row_numel = self.jacobians(model.weights, example.x, directions)[1].compact().numel / len(example.y)
        room = min(self.problem.data.all_gather([memory_limit(model.device) / 4, KEPT_BYTES]))
        if self.expected_rows * row_numel * model.dtype.itemsize > room:
            return None
        parts = self.sum(model, lambda jacobian: [[jacobian.compact()]], math.ceil(row_numel))[1]
        # Each product with a part reads and writes all the vectors, which only many rows repay.
        step = math.ceil(KEPT_ROWS / parts[0].rows)
        for start in range(math.ceil(len(parts) / step)):
            parts[start : start + step] = [concatenate_jacobians(parts[start : start + step])]

        def product(vectors: Tensor) -> Tensor:
            vectors = vectors.to(model.dtype)
            return sum((part.vjp(part.jvp(vectors)).double() for part in parts), torch.zeros(()))

        return product

    @contextmanager
    def matvec(self, model: Model, block_size: int) -> Iterator[Callable[[Tensor], Tensor]]:
        """Yield the map from vectors [S, P] to H v without beta, for S up to about `block_size`."""

        def by_jacobians(vectors: Tensor) -> Tensor:
            vectors = vectors.to(model.dtype)
            per_vector = self.jacobian_numel.per_direction + self.n_directions
            row_numel = len(vectors) * per_vector + self.n_directions * self.n_outputs
            return self.sum(model, lambda jacobian: [jacobian.vjp(jacobian.jvp(vectors))], row_numel)[1].double()

        if self.prefers_jacobians(block_size):
            yield by_jacobians
            return
        scale = self.curvature_type.scale(model)
        with curvature_product(self.problem, model, self.curvature_type, self.jacobians) as product:
            yield lambda vectors: product(vectors) / scale
