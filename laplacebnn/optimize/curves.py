"""E of many curves that are in memory, at many points in one call."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from laplacebnn.core.memory import cache_rows
from laplacebnn.curvature.structures.square_root import positive_root
from laplacebnn.data.batch import Batch
from laplacebnn.data.inputs import Inputs, map_inputs, take_rows, tensors_of
from laplacebnn.likelihoods.general.coordinates import LikelihoodCoordinates
from laplacebnn.model.model import Model
from laplacebnn.networks.curves import Curves, quickest_curves
from laplacebnn.networks.formula import FormulaNetwork
from laplacebnn.optimize.misfits import Expansion, Misfit, misfit_of, of_curves
from laplacebnn.optimize.points import PointObjective, checked
from laplacebnn.optimize.trust_region import LinearSystem

EPSILON = float(np.finfo(float).eps)


class CurveObjective(PointObjective):
    """B curves of one formula.

    Parameters
    ----------
    x : Inputs [B, n, ...]
        An input that the curves share is expanded, with no copy.
    is_tolerant : bool
        Whether an error in the user's function counts as an infinite E at that point, and is not raised.
    """

    def __init__(self, model: Model, curves: Curves, x: Inputs, misfit: Misfit, is_tolerant: bool) -> None:
        super().__init__(model)
        self.curves = curves
        self.x = x
        self.misfit = misfit
        self.is_tolerant = is_tolerant
        self.n_outputs = misfit.y.shape[1] * misfit.shape.numel()
        # A pass over a block's outputs then stays in the cache, and still takes longer than its call.
        per_curve = self.n_outputs * (2 + model.dim) * (4 if model.uses_numpy else 1)
        self._block = cache_rows(per_curve, model.device) if misfit.is_vectorised else 1

    @classmethod
    def of_rows(cls, model: Model, rows: Batch, shape: torch.Size, is_wild: bool = False) -> "CurveObjective":
        """Return that of one curve's prepared rows, whose outputs have this `shape`.

        `is_wild` says that it is for many points, some of which may be far from any that the function was meant for.
        """
        network = model.function
        assert isinstance(network, FormulaNetwork)
        coordinates = LikelihoodCoordinates(model.likelihood, (), model.device)
        misfit = misfit_of(rows.y.map(lambda tensor: tensor[None]), shape, coordinates, coordinates.start[None])
        curves = quickest_curves(network, model.weights, rows.x, is_wild)
        return cls(model, curves, map_inputs(lambda tensor: tensor[None], rows.x), misfit, is_wild)

    def take(self, which: ndarray, points: Tensor) -> "CurveObjective":
        """Return the objective of these curves alone, with these `points` [b, k] for their likelihoods."""
        misfit = self.misfit
        x = map_inputs(lambda tensor: of_curves(tensor, which), self.x)
        y = misfit.y.map(lambda tensor: of_curves(tensor, which))
        own = type(misfit)(y, misfit.shape, misfit.coordinates, points)
        return CurveObjective(self.model, self.curves, x, own, self.is_tolerant)

    def in_blocks(self, work: Callable[..., Sequence[ndarray]], which: ndarray, *arrays: ndarray) -> Sequence[ndarray]:
        """Join the results of `work(which, x, *arrays)` on blocks of the curves."""
        if len(which) <= self._block:
            return work(which, map_inputs(lambda tensor: of_curves(tensor, which), self.x), *arrays)
        blocks = (slice(start, start + self._block) for start in range(0, len(which), self._block))
        results = [self.in_blocks(work, which[block], *(array[block] for array in arrays)) for block in blocks]
        return list(map(np.concatenate, zip(*results)))

    def outputs(self, weights: ndarray, x: Inputs) -> Tensor:
        """Return `Curves.outputs`."""
        with torch.no_grad():
            return self._run(self.curves.outputs, (), weights, x)

    def linearised(self, weights: ndarray, x: Inputs, mends: bool = False) -> Tensor:
        """Return `Curves.linearise`, or `mended`."""
        return self._run(self.curves.mended if mends else self.curves.linearise, (weights.shape[1] + 1,), weights, x)

    def _run(self, method: Callable[..., Tensor], leading: tuple[int, ...], weights: ndarray, x: Inputs) -> Tensor:
        """Return a result [*leading, b, M] of the `curves`. If tolerant, it is NaN where the function raises."""
        try:
            return method(weights, x)
        except Exception:  # the user's function may fail in any way
            if not self.is_tolerant:
                raise
        if len(weights) == 1:
            return self.coordinates.low.new_full((*leading, 1, self.n_outputs), math.nan)
        halves = (slice(len(weights) // 2), slice(len(weights) // 2, None))
        return torch.cat([self._run(method, leading, weights[half], take_rows(x, half)) for half in halves], -2)

    def values(self, points: ndarray, which: ndarray) -> ndarray:
        def work(which: ndarray, x: Inputs, weights: ndarray) -> list[ndarray]:
            return [self.misfit.errors(self.outputs(weights, x), which)]

        (errors,) = self.in_blocks(work, which, self.weights(points))
        prior_error = self._flat_error
        if prior_error is None:
            prior_error = self.prior.errors_at(self.as_tensor(points)).cpu().numpy()
        with np.errstate(all="ignore"):
            return np.fmin(errors + prior_error, np.inf)

    def _expand(self, which: ndarray, x: Inputs, weights: ndarray) -> Expansion:
        expansion = self.misfit.expand(self.linearised(weights, x), which)
        if not math.isfinite(expansion.gradient.sum()):
            (faulty,) = (np.isfinite(expansion.error) & ~np.isfinite(expansion.gradient.sum(1))).nonzero()
            if len(faulty):
                mended = self.linearised(weights[faulty], take_rows(x, self.as_tensor(faulty)), mends=True)
                for array, own in zip(expansion, self.misfit.expand(mended, which[faulty])):
                    array[faulty] = own
        return expansion

    @np.errstate(all="ignore")
    def linearise(self, points: ndarray, which: ndarray) -> LinearSystem:
        error, magnitude, gradient, root = self.in_blocks(self._expand, which, self.weights(points))
        prior_error = self._flat_error
        if prior_error is None:
            *expansion, hessian = self.prior.expand_at(self.as_tensor(points))
            parts = (*expansion, positive_root(hessian.nan_to_num(0, 0, 0)))
            prior_error, slope, tangent, prior_root = (part.cpu().numpy() for part in parts)
            gradient = np.einsum("bk,bkp->bp", gradient, tangent) + slope
            root = np.concatenate([root @ tangent, prior_root], 1)
        rounding = 4 * EPSILON * (magnitude + abs(prior_error))
        return checked(LinearSystem(points.copy(), error + prior_error, rounding, gradient, root))

    @cached_property
    def _flat_error(self) -> Any:
        """The prior's term of E if that is a constant, or else None."""
        return None if self.prior.has_distributions else float(self.prior.errors_at(self.coordinates.low[None]))

    @cached_property
    def columns(self) -> Tensor:
        """The inputs as one table [B, n, D], or [1, n, D] if the curves share them all."""
        tensors = tensors_of(self.x)
        if not any(tensor.stride(0) for tensor in tensors):
            tensors = [tensor[:1] for tensor in tensors]
        return torch.cat([own.reshape(*own.shape[:2], -1).to(self.coordinates.low) for own in tensors], 2)

    @cached_property
    def order(self) -> Tensor:
        """The indices [B or 1, n] that sort each curve's points by their inputs."""
        return self.as_tensor(np.lexsort(self.columns.cpu().numpy().transpose(2, 0, 1)[::-1]))
