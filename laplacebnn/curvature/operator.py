"""One pass over the data that gives the misfit and the curvature, in the structure that was asked for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.errors import TooLargeError
from laplacebnn.core.memory import batch_rows, check_memory
from laplacebnn.core.runtime import seeded
from laplacebnn.curvature.jacobians.blocks import Jacobian, LayerBlock
from laplacebnn.curvature.jacobians.provider import JacobianProvider
from laplacebnn.curvature.products import HESSIAN_CHUNK, check_second_derivatives, curvature_product, exact_hessian
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.base import Curvature
from laplacebnn.curvature.structures.block_diagonal import Blockwise, Diagonal, Kronecker
from laplacebnn.curvature.structures.dual import Dual, compact, stacked
from laplacebnn.curvature.structures.full import Full, outer_products
from laplacebnn.curvature.structures.low_rank import LowRank, Truncated, lanczos
from laplacebnn.curvature.types import EmpiricalFisher, SampledFisher, Source
from laplacebnn.data.batch import Batch
from laplacebnn.likelihoods.base import LossStatistics
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem

# A factorisation holds the matrix, a scaled copy, its factor, the inverse and one product of them.
WORKING_COPIES = 5
MAX_BACKWARD_PASSES = 4096


def check_combination(source: Source, structure: Any, betas: int = 1) -> None:
    low_rank = isinstance(structure, LowRank)
    if source.exact and structure in ("kron", "diag"):
        raise ValueError(f'The exact Hessian has no "{structure}" form. Use curvature="ggn", or structure="full".')
    if isinstance(source, SampledFisher) and low_rank:
        raise ValueError('LowRank needs the same curvature on every pass, and not a sampled one. Use curvature="ggn".')
    if betas > 1 and (low_rank or isinstance(source, SampledFisher | EmpiricalFisher)):
        raise ValueError(
            f"A beta per output cannot be told apart in {structure if low_rank else 'the ' + source.description}. "
            'Use one beta, or curvature="ggn" with structure="full", "kron" or "diag".'
        )


class _NoFactorsError(ValueError):
    def __init__(self, layer: str) -> None:
        super().__init__(f'The layer {layer!r} has no Kronecker form on some of these rows. Use structure="diag".')
        self.layer = layer


class CurvatureOperator:
    """Measures a problem's curvature at any weights. A job that cannot fit is refused when this is made.

    `past` is a curvature that the results will be added to, and so sets their layout.
    """

    def __init__(self, problem: Problem, source: Source, structure: Any, past: Curvature | None = None) -> None:
        self.problem, self.source, self.structure, self.past = problem, source, structure, past
        model, probe = problem.model, problem.example_batch
        self._parts = len(model.betas)
        check_combination(source, structure, self._parts)
        if source.exact or isinstance(structure, LowRank):
            problem.data.require_second_pass("the exact Hessian" if source.exact else "LowRank")
        self.jacobians = past.jacobians if past else JacobianProvider.verified(problem.network, model.weights, probe.x)
        # The same directions on every pass, so that two evidences differ by more than their noise.
        self._seed = int(torch.randint(2**31, (), device="cpu")) if isinstance(source, SampledFisher) else None
        root = source.root(model.likelihood, problem.example_output, probe.y)
        self._count, self._separable = root.count, root.by_position(1) is not None
        self._cost = self.jacobians.numel(model.weights, probe.x, self._separable)
        self._outputs = problem.example_output[0].numel() // self._cost.positions
        self._dual = False
        self._check_size()
        if source.exact:
            check_second_derivatives(problem, model)

    def _check_size(self) -> None:
        size, device, cost = self.problem.network.size, self.problem.network.device, self._cost
        if isinstance(self.structure, LowRank):
            what = f"A search for {self.structure.rank:,} eigenvectors of {size:,} weights"
            check_memory(32 * size * min(size, self.structure.basis), device, what, 'Lower the rank, or use "kron".')
            return
        if self.structure == "full":
            self._check_full_size()
        elif self.structure == "kron":
            sides = [
                side for layer in self.jacobians.layers if layer.factored for c in layer.indices for side in c.shape
            ]
            needed = self.problem.network.dtype.itemsize * WORKING_COPIES * sum(side**2 for side in sides)
            what = f"Kronecker factors with up to {max(sides, default=0):,} rows"
            check_memory(needed, device, what, 'Use structure="diag", or restrict the model to other layers.')
        if not self.source.exact:
            what = f"The Jacobian of one row, {self._count:,} output directions by {size:,} weights,"
            several = len({slot.layer for slot in self.problem.network.slices}) > 1
            remedy = 'Use curvature="sampled_fisher"' + (
                ", or restrict the model to its last layer." if several else "."
            )
            if cost.direction and self._count > MAX_BACKWARD_PASSES:
                raise TooLargeError(f"{what} needs more than {MAX_BACKWARD_PASSES:,} backward passes. {remedy}")
            each = cost.direction + (0 if self.structure == "kron" else cost.squaring)
            check_memory(16 * (cost.inputs + self._count * each), device, what, remedy)

    def _check_full_size(self) -> None:
        size, cost, rows = self.problem.network.size, self._cost, self.problem.data.expected_rows
        needed = 8 * (WORKING_COPIES + 2 * self._parts - 2) * size**2
        if rows is not None and not self.source.exact and not isinstance(self.past, Full):
            earlier = self.past.rows.rows * self.past.rows.count if isinstance(self.past, Dual) else 0
            targets = earlier + rows * self._count
            self._dual = targets < size
            if self._dual:
                kept = cost.inputs + self._count * (cost.direction + (size if cost.squaring else self._outputs))
                needed = 8 * (WORKING_COPIES * targets**2 + 2 * rows * kept)
        remedy = 'Use structure="kron" or "diag" with curvature="ggn", or restrict the model to fewer weights.'
        what = f"The full Hessian of {size:,} weights ({size:,} x {size:,})"
        check_memory(needed, self.problem.network.device, what, remedy)

    def __call__(self, model: Model) -> LocalQuadratic:
        if isinstance(self.structure, LowRank):
            measure = self._low_rank
        else:
            measure = self._exact if self.source.exact else self._full if self.structure == "full" else self._blockwise
        with seeded(self._seed, self.problem.network.device):
            return LocalQuadratic(model, *measure(model), self.source)

    def _sum(self, model: Model, term: Callable[[Jacobian], list[Any]], row_numel: int) -> list[Any]:
        """The misfit, then the sum of `term`, which takes `row_numel` for each row, over the batches' Jacobians."""
        problem, likelihood, weights = self.problem, model.likelihood, model.weights
        floats = problem.row_numel + self._cost.inputs + self._count * self._cost.direction + row_numel

        def batch_term(batch: Batch) -> list[Any]:
            def directions(output: Tensor) -> Any:
                likelihood.check_shapes(output, batch.y)
                return self.source.root(likelihood, output, batch.y)

            output, jacobian = self.jacobians(weights, batch.x, directions)
            return [likelihood.misfit(output, batch.y), *term(jacobian)]

        return problem.data.sum(batch_term, batch_rows(floats, weights.device))

    def _full(self, model: Model) -> tuple[LossStatistics, Curvature]:
        if self._dual:
            floats = self._count * (self._cost.squaring + self._outputs)
            misfit, kept = self._sum(model, lambda jacobian: [[compact(jacobian)]], floats)
            return misfit, Dual(self.jacobians, stacked(kept))
        floats = self._count * self.problem.network.size
        misfit, matrices = self._sum(model, lambda jacobian: [outer_products(jacobian, self._parts)], floats)
        return misfit, Full(self.jacobians, matrices, self.jacobians.order)

    def _exact(self, model: Model) -> tuple[LossStatistics, Curvature]:
        misfit = self.problem.misfit(model.likelihood, model.weights)
        hessians = self.problem.sum(lambda batch: [exact_hessian(self.problem, model, batch)], HESSIAN_CHUNK)[0]
        order = self.jacobians.order
        return misfit, Full(self.jacobians, hessians[:, order][:, :, order], order, indefinite=True)

    def _blockwise(self, model: Model) -> tuple[LossStatistics, Curvature]:
        kron, jacobians = self.structure == "kron", self.jacobians
        factored = [layer if kron and layer.factored else None for layer in jacobians.layers for _ in layer.indices]
        factored += [None] * bool(jacobians.rest)

        def term(jacobian: Jacobian) -> list[Tensor]:
            sums = []
            for block, layer in zip(jacobian.blocks, factored):
                if layer is None:
                    sums.append(block.squares(self._parts))
                elif isinstance(block, LayerBlock):
                    sums += block.factors(self._parts)
                else:
                    raise _NoFactorsError(layer.name)
            return sums

        try:
            misfit, *sums = self._sum(model, term, 0 if kron else self._count * self._cost.squaring)
        except _NoFactorsError as error:
            if self.past or self.problem.data.one_shot:
                raise
            self.jacobians = jacobians.without(error.layer)
            self._cost = self.jacobians.numel(model.weights, self.problem.example_batch.x, self._separable)
            return self._blockwise(model)
        taken = iter(sums)
        pieces = [
            Kronecker(indices, next(taken), next(taken), next(taken)) if layer else Diagonal(indices, next(taken))
            for indices, layer in zip(jacobians.indices, factored)
        ]
        return misfit, Blockwise(jacobians, pieces, self._kronecker_description() if kron else "diagonal")

    def _kronecker_description(self) -> str:
        slots = [slot for layer in self.jacobians.layers if not layer.factored for slot in layer.slices]
        names = list(dict.fromkeys(slot.layer or slot.name for slot in slots + self.jacobians.rest))
        shown = ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
        return "Kronecker factors" + (f", with diagonal blocks for {shown}" if names else "")

    def _low_rank(self, model: Model) -> tuple[LossStatistics, Curvature]:
        options, weights = self.structure, model.weights
        misfit = self.problem.misfit(model.likelihood, weights)
        if not misfit.total.isfinite().all():
            raise ValueError("The network's output is NaN or infinite on some rows. Check x and the network.")

        def by_jacobians(vectors: Tensor) -> Tensor:
            vectors = vectors.to(weights)
            floats = len(vectors) * (self._cost.direction + self._count) + self._count * self._outputs
            return self._sum(model, lambda jacobian: [jacobian.vjp(jacobian.jvp(vectors))], floats)[1].double()

        if self.source.exact or self._count > 4 * options.block:
            scale = model.betas**self.source.power
            with curvature_product(self.problem, model, self.source, self.jacobians) as product:
                rows = lanczos(lambda vectors: torch.stack(list(map(product, vectors))) / scale, options, weights)
        else:
            rows = lanczos(by_jacobians, options, weights)
        return misfit, Truncated.of(self.jacobians, rows)
