"""The outputs of rows whose groups each have their own effects, and their Jacobian."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from laplacebnn.curvature.jacobians.provider import JacobianProvider
from laplacebnn.data.inputs import Inputs, take_rows
from laplacebnn.dependence.effects import Layout
from laplacebnn.dependence.rows import by_row, side_by_side
from laplacebnn.likelihoods.general.hessian_sqrt import IdentitySqrt
from laplacebnn.networks.formula import FormulaNetwork


class GroupedOutputs:
    """The function of the weights [P] and the effects [G, k] that gives the outputs at `x`.

    Parameters
    ----------
    jacobians : JacobianProvider
    layout : Layout
    x : Inputs
    groups : ndarray [n]
        The group of each row.
    axes : int or None
        A formula may take a parameter with a value for each row, if that has this many further axes of length 1. With
        None it is called for one group at a time. `broadcasting_axes` finds out.
    """

    def __init__(
        self, jacobians: JacobianProvider, layout: Layout, x: Inputs, groups: ndarray, axes: int | None
    ) -> None:
        self._jacobians = jacobians
        self._layout = layout
        self._x = x
        self._groups = groups
        self._axes = axes
        # The last call's weights and shifts, and its results. A search ends where it last looked.
        self._last: tuple[Tensor, ndarray, ndarray, ndarray] | None = None

    @torch.no_grad()
    def __call__(self, weights: Tensor, effects: ndarray) -> tuple[ndarray, ndarray]:
        """Return the output [n, C], and its derivatives [n, C, k + P] by the row's own effects and by the weights.

        A weight that a separate parameter takes the place of has none.
        """
        layout = self._layout
        shifts = effects if layout.weights else effects[:, :0]
        last = self._last
        if last is None or not (torch.equal(last[0], weights) and np.array_equal(last[1], shifts)):
            last = self._last = (weights.clone(), shifts.copy(), *self._evaluate(weights, shifts))
        _, _, output, columns = last
        return output + by_row(effects, self._groups) if effects.size > shifts.size else output, columns

    def _evaluate(self, weights: Tensor, effects: ndarray) -> tuple[ndarray, ndarray]:
        layout = self._layout
        if not layout.weights:
            return self._before_offsets(weights, len(effects))
        weights = weights.clone()
        weights[layout.separate] = weights.new_tensor(effects[:, layout.n_pooled :].mean(0))
        shifts = np.zeros((len(effects), len(weights)))
        shifts[:, layout.weights] = effects
        shifts[:, layout.separate] -= weights[layout.separate].cpu().numpy()
        output, jacobian = (self._by_group if self._axes is None else self._by_row)(weights, shifts)
        # A weight moves every group's value alike, so its column is that of its effects.
        columns = side_by_side(*(jacobian[..., index, None] for index in layout.weights), jacobian)
        columns[..., len(layout.weights) + np.array(layout.separate, dtype=int)] = 0
        return output, columns

    def _before_offsets(self, weights: Tensor, groups: int) -> tuple[ndarray, ndarray]:
        if self._jacobians.network.rows_interact:
            output, jacobian = self._by_group(weights, np.zeros((groups, len(weights))))
        else:
            output, jacobian = _as_arrays(self._jacobians.dense(weights, self._x))
        count = len(self._layout.names)
        units = np.broadcast_to(np.eye(output.shape[1])[:, :count], (*output.shape, count))
        return output, side_by_side(units, jacobian)

    def _by_group(self, weights: Tensor, shifts: ndarray) -> tuple[ndarray, ndarray]:
        order = self._groups.argsort(kind="stable")
        present, starts = np.unique(self._groups[order], return_index=True)
        parts = []
        for group, rows in zip(present, np.split(order, starts[1:])):
            x = take_rows(self._x, torch.from_numpy(rows).to(weights.device))
            parts.append(_as_arrays(self._jacobians.dense(weights + weights.new_tensor(shifts[group]), x)))
        output, jacobian = (np.concatenate(own)[order.argsort()] for own in zip(*parts))
        return output, jacobian

    def _by_row(self, weights: Tensor, shifts: ndarray) -> tuple[ndarray, ndarray]:
        network = self._jacobians.network
        assert isinstance(network, FormulaNetwork) and self._axes is not None
        by_name: dict[str, Any] = {}
        for own in network.slices:
            if own.span.start in self._layout.weights:
                values = shifts[:, own.span][self._groups].reshape(-1, *[1] * self._axes, *own.value.shape)
                by_name[own.name] = values if network.uses_numpy else torch.from_numpy(values).to(weights)
        return _as_arrays(network.shifted(by_name).jacobian(weights, self._x, IdentitySqrt))


def broadcasting_axes(jacobians: JacobianProvider, layout: Layout, x: Inputs, rows: int, weights: Tensor) -> int | None:
    """Return the `axes` with which a formula gives what it does for one group at a time, or None if there are none."""
    if not layout.weights or jacobians.network.rows_interact:
        return None
    chosen = np.linspace(0, rows - 1, 23).astype(np.int64)
    x = take_rows(x, torch.from_numpy(chosen).to(weights.device))
    groups = np.arange(len(chosen)) % 3
    values = weights[layout.weights].cpu().numpy()
    effects = np.where(values != 0, abs(values), 1) * np.array([[1e-3], [2e-3], [4e-3]])
    effects[:, layout.n_pooled :] += values[layout.n_pooled :]
    expected, _ = GroupedOutputs(jacobians, layout, x, groups, None)(weights, effects)
    for axes in (0, 1):
        try:
            found, _ = GroupedOutputs(jacobians, layout, x, groups, axes)(weights, effects)
        except Exception:  # the function may refuse a vector in any way
            continue
        if found.shape == expected.shape and np.allclose(found, expected, rtol=1e-10, atol=0):
            return axes
    return None


def _as_arrays(pair: tuple[Tensor, Tensor]) -> tuple[ndarray, ndarray]:
    output, jacobian = (own.detach().cpu().double().numpy() for own in pair)
    return output, jacobian
