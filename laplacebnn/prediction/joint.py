"""The linearised network's outputs at several inputs together."""

from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.errors import check_count
from laplacebnn.core.memory import batch_rows, check_memory
from laplacebnn.core.runtime import differentiable, seeded
from laplacebnn.curvature.jacobians.blocks import Jacobian
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.likelihoods.hessian_sqrt import IdentitySqrt
from laplacebnn.prediction.input_batches import InputBatches
from laplacebnn.prediction.linearised import jacobian_floats


class JointOutputs:
    """The outputs at x and their Jacobians, in factored form."""

    def __init__(self, state: LocalQuadratic, x: Any) -> None:
        grad_enabled, model = torch.is_grad_enabled(), state.model
        self._state, self._jacobians, outputs = state, list[Jacobian](), list[Tensor]()
        with differentiable():
            feed = InputBatches(model, x, grad_enabled)
            size = feed.example[0].numel()
            cost = state.curvature.jacobians.numel(model.weights, feed.example_batch)
            held = 8 * (cost.inputs + size * (cost.direction + size // cost.positions))
            for batch in feed.batches(feed.row_numel + jacobian_floats(state, feed.example_batch, size)):
                rows = feed.rows or sum(map(len, outputs))
                check_memory(rows * held, feed.example.device, f"The Jacobian of {rows:,} rows", "Pass fewer.")
                with torch.set_grad_enabled(feed.graph):
                    output, jacobian = state.curvature.jacobians(model.weights, batch, IdentitySqrt, feed.graph)
                    self._jacobians.append(jacobian.to(torch.float64))
                outputs.append(output)
        self._output = torch.cat(outputs)
        pushing = len(outputs[0]) * (cost.direction + size)
        self._together = batch_rows(model.function.size + pushing, self._output.device)

    def _push(self, vectors: Tensor) -> Tensor:
        return torch.cat([jacobian.jvp(vectors).flatten(1) for jacobian in self._jacobians], 1)

    def _as_given(self, values: Tensor) -> Tensor:
        """Flat outputs [S, N C] in the network's own shape, with the classes back on their axis."""
        values, axis = values.view(-1, *self._output.shape), self._state.model.function.class_dim
        return values.movedim(-1, axis + 1) if axis >= 0 and values.ndim > 3 else values

    def covariance(self) -> Tensor:
        size, device = self._output.numel(), self._output.device
        check_memory(32 * size**2, device, f"The covariance of {size:,} outputs", "Pass fewer rows, or draw samples.")
        rows = []
        for jacobian in self._jacobians:
            count = jacobian.rows * jacobian.count
            for chosen in torch.arange(count, device=device).split(self._together):
                units = torch.nn.functional.one_hot(chosen, count).double().view(-1, jacobian.rows, jacobian.count)
                rows.append(self._push(self._state.factor.solve(jacobian.vjp(units))))
        order = self._as_given(torch.arange(size, device=device)).flatten()
        covariance = torch.cat(rows)[order][:, order]
        return (covariance + covariance.T) / 2

    def sample(self, count: int, seed: int | None) -> Tensor:
        check_count("n", count)
        what = f"{count:,} samples of {self._output.numel():,} outputs"
        check_memory(16 * count * self._output.numel(), self._output.device, what, "Draw fewer.")
        sizes = [min(self._together, count - start) for start in range(0, count, self._together)]
        with seeded(seed, self._output.device):
            moves = torch.cat([self._push(self._state.factor.sample(size)).to(self._output) for size in sizes])
        return self._as_given(moves + self._output.flatten())
