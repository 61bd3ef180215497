"""The linearised network's outputs at several inputs, as one joint Gaussian."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from laplacebnn.core.errors import check_count
from laplacebnn.core.memory import batch_rows, check_memory
from laplacebnn.core.random import normal, redirected_if_foreign, seeded
from laplacebnn.core.runtime import differentiable
from laplacebnn.curvature.products import check_input_derivatives
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.named import NamedPrecision
from laplacebnn.data.inputs import Inputs
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.general.hessian_sqrt import IdentitySqrt
from laplacebnn.networks.batched import BatchedNetwork
from laplacebnn.prediction.route import read_inputs


def _corrected(covariance: Tensor, scale: Tensor, basis: Tensor) -> Tensor:
    """Return J A^-1 J' [..., n C, n C] with the `scale` [..., n, C] and `basis` [..., n, C, K] of `RowCorrections`."""
    scale = scale.flatten(-2)
    by_output = torch.einsum("...nck,...mck->...nmc", basis, basis).diag_embed(dim1=-3, dim2=-1)
    return covariance * scale[..., None] * scale[..., None, :] + by_output.reshape(covariance.shape)


class JointOutputs:
    """The C outputs at each of the N rows of `x`, and their Jacobian, which is kept batch by batch in factored form."""

    def __init__(self, quadratic: LocalQuadratic, x: Any, calibration: Calibration = UNCALIBRATED) -> None:
        self._quadratic = quadratic
        self._jacobians = []
        is_curve = quadratic.model.defaults.student_tails
        self._dof = calibration.dof if is_curve else math.inf
        #: A curve's inputs, batch by batch.
        self._batches: list[Inputs] = []
        outputs = []
        corrections = []
        grad_enabled = torch.is_grad_enabled()
        with differentiable():
            inputs, route = read_inputs(quadratic, x, grad_enabled)
            n_outputs = inputs.n_outputs
            kept = route.kept
            kept_numel = kept.inputs + n_outputs * (kept.per_direction + n_outputs // kept.positions)
            for batch in inputs.batches(route.row_numel, kept_numel):
                output, jacobian = route.linearise(quadratic, batch)
                outputs.append(output)
                if is_curve:
                    self._batches.append(batch)
                self._jacobians.append(jacobian.to(torch.float64))
                if calibration.corrects_rows:
                    with torch.set_grad_enabled(route.needs_graph):
                        corrections.append(calibration.at(batch, output)[:2])
        self._output = torch.cat(outputs)
        self._example_inputs = inputs.example_inputs
        self._row_numel = inputs.row_numel
        #: The scale and the basis of the calibration's corrections, with each position of a row as a row of its own.
        self._corrections = [torch.cat(parts).flatten(0, self._output.ndim - 2) for parts in zip(*corrections)]
        # How many weight vectors to multiply by the Jacobians at once.
        vector_numel = quadratic.model.dim + len(outputs[0]) * (kept.per_direction + n_outputs)
        self._chunk_size = batch_rows(vector_numel, quadratic.model.device)

    def _jvp(self, vectors: Tensor) -> Tensor:
        """Return J v, from [S, P] to [S, N C]."""
        return torch.cat([jacobian.jvp(vectors).flatten(1) for jacobian in self._jacobians], 1)

    def _in_network_shape(self, values: Tensor) -> Tensor:
        """Reshape flat outputs [S, N C] as the network gives them, with the classes back on their own axis."""
        values = values.view(-1, *self._output.shape)
        class_dim = self._quadratic.model.function.class_dim
        if class_dim >= 0 and values.ndim > 3:
            return values.movedim(-1, class_dim + 1)
        return values

    def covariance(self) -> Tensor:
        """Return J A^-1 J' [N C, N C], in the order of the network's flattened output."""
        size = self._output.numel()
        device = self._output.device
        check_memory(32 * size**2, device, f"The covariance of {size:,} outputs", "Pass fewer rows, or draw samples.")
        rows = []
        for jacobian in self._jacobians:
            count = jacobian.rows * jacobian.count
            for chunk in torch.arange(count, device=device).split(self._chunk_size):
                units = functional.one_hot(chunk, count).double().view(-1, jacobian.rows, jacobian.count)
                rows.append(self._jvp(self._quadratic.precision.solve(jacobian.vjp(units))))
        order = self._in_network_shape(torch.arange(size, device=device)).flatten()
        covariance = _corrected(torch.cat(rows), *self._corrections) if self._corrections else torch.cat(rows)
        covariance = covariance[order][:, order]
        return (covariance + covariance.T) / 2

    def at(self, weights: Tensor) -> Tensor:
        """Return y(x, w_MAP) + J (w - w_MAP) [S, N, ...] at weights [S, P], with any classes last."""
        steps = (weights - self._quadratic.model.weights).double()
        offsets = torch.cat([self._jvp(chunk) for chunk in steps.split(self._chunk_size)])
        return offsets.view(-1, *self._output.shape).to(self._output) + self._output

    def _offsets(self, count: int) -> Tensor:
        """Draw f - y(x, w_MAP), [count, N C]. Named parameters keep their ranges, and a curve's have its tails."""
        precision = self._quadratic.precision
        model = self._quadratic.model
        if not isinstance(precision, NamedPrecision):
            return self._jvp(precision.sample(count))
        weights, _ = precision.sample_with_tails(count, self._dof, strata=count)
        linear = self._jvp(weights - model.weights)
        if not (self._batches and precision.feels_ranges):
            return linear
        # What a range promises, such as a curve that never rises, holds for the formula and not for its tangent.
        network = BatchedNetwork(model.function, model.weights, self._example_inputs, self._row_numel)
        exact = torch.cat([network(weights, batch).flatten(1) for batch in self._batches], 1) - self._output.flatten()
        return exact.where(exact.isfinite().all(1, keepdim=True), linear)

    def sample(self, count: int, seed: int | None) -> Tensor:
        """Draw y(x, w_MAP) + J (w - w_MAP) with the calibration's corrections, [count, N, ...]."""
        check_count("n", count)
        what = f"{count:,} samples of {self._output.numel():,} outputs"
        check_memory(16 * count * self._output.numel(), self._output.device, what, "Draw fewer.")
        offsets = []
        with seeded(seed, self._output.device), redirected_if_foreign(self._quadratic.precision):
            for start in range(0, count, self._chunk_size):
                offset = self._offsets(min(self._chunk_size, count - start))
                if self._corrections:
                    scale, basis = self._corrections
                    slopes = normal(basis, len(offset), *basis.shape[1:])
                    offset = offset * scale.flatten() + torch.einsum("nck,sck->snc", basis, slopes).flatten(1)
                offsets.append(offset.to(self._output))
        return self._in_network_shape(torch.cat(offsets) + self._output.flatten())


class GroupedOutputs:
    """The joint Gaussian of the linearised outputs within each of many small groups of inputs.

    It is called again and again by a search over the inputs, so it checks the network only once.
    """

    @differentiable()
    def __init__(self, quadratic: LocalQuadratic, calibration: Calibration = UNCALIBRATED) -> None:
        example = quadratic.model.example
        if not isinstance(example, Tensor) or example.ndim > 2 or quadratic.model.function.rows_interact:
            raise ValueError("This needs a model whose inputs are one table, with rows that do not affect each other.")
        self._quadratic = quadratic
        self._calibration = calibration
        self._row_shape = example.shape[1:]
        self.n_inputs = self._row_shape.numel()
        inputs, route = read_inputs(quadratic, example.new_ones(3, *self._row_shape, dtype=torch.float64), False)
        self.n_outputs = inputs.n_outputs
        self._row_numel = route.row_numel
        self._example_inputs = inputs.example_inputs
        self._checked_gradient = False

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean [B, q, C] and the covariance [B, q, C, q, C] at x [B, q, d], with a gradient if x has."""
        quadratic = self._quadratic
        model = quadratic.model
        needs_graph = torch.is_grad_enabled() and x.requires_grad
        size = x.shape[1]
        row_numel = self._row_numel + (size > 1) * self.n_outputs * (2 * model.dim + size * self.n_outputs)
        means = []
        covariances = []
        with differentiable():
            if needs_graph and not self._checked_gradient:
                check_input_derivatives(model, self._example_inputs)
                self._checked_gradient = True
            with torch.set_grad_enabled(needs_graph):
                for groups in x.to(model.device, model.dtype).split(batch_rows(size * row_numel, model.device)):
                    rows = groups.reshape(-1, *self._row_shape)
                    output, jacobian = quadratic.curvature.jacobians(model.weights, rows, IdentitySqrt, needs_graph)
                    jacobian = jacobian.to(torch.float64).grouped(jacobian.rows // len(groups))
                    covariance = quadratic.precision.output_covariance(jacobian, jacobian.count)[:, 0]
                    if self._calibration.corrects_rows:
                        corrections = self._calibration.at(rows, output)[:2]
                        covariance = _corrected(covariance, *(part.unflatten(0, (-1, size)) for part in corrections))
                    covariances.append(covariance)
                    means.append(output.double().reshape(len(groups), size, -1))
                covariance = torch.cat(covariances)
                return torch.cat(means), ((covariance + covariance.mT) / 2).view(len(x), size, -1, size, self.n_outputs)
