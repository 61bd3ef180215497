"""A model together with its data: checked, and ready for sums of the error."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.errors import warn
from laplacebnn.core.memory import batch_rows, memory_limit
from laplacebnn.data.batch import Batch
from laplacebnn.data.dataset import Data
from laplacebnn.data.inputs import Inputs, check_finite, row_size, tensors_of
from laplacebnn.likelihoods.base import Likelihood, LossStatistics
from laplacebnn.likelihoods.categorical import Bernoulli, Categorical
from laplacebnn.model.last_layer import example_features, features
from laplacebnn.model.model import Model
from laplacebnn.model.tracing import InputCast, example_rows, find_input_cast, trace_network


def check_columns(model: Model, columns: tuple[str, ...] | None) -> None:
    if model.columns and columns and columns != model.columns:
        raise ValueError(
            f"x has the columns {list(columns)}, but the model was fitted on {list(model.columns)}. "
            "Pass the same columns in the same order."
        )


def check_inputs(x: Inputs, first_row: int, columns: tuple[str, ...] | None) -> Inputs:
    for tensor in tensors_of(x):
        check_finite(tensor, "x", first_row, columns)
    return x


@dataclass(frozen=True)
class _Preparation:
    reader: InputCast
    likelihood: Likelihood
    output: Tensor
    columns: tuple[str, ...] | None

    def __call__(self, batch: Batch, first_row: int) -> Batch:
        x = check_inputs(self.reader(batch.x), first_row, self.columns)
        check_finite(batch.y, "y", first_row)
        y = self.likelihood.targets(batch.y.to(self.output.device), self.output)
        return Batch(x, y.clone() if y.is_inference() else y)


class Problem:
    """The rows, and the network to run on them. Weights and hyperparameters come with each question.

    Attributes
    ----------
    model : Model
        The model as given, with what it left to the data filled in.
    probe : Batch
        A few rows, for checks.
    """

    def __init__(self, model: Model, source: Any, columns: tuple[str, ...] | None = None) -> None:
        data = Data(source)
        data.columns = data.columns or columns
        check_columns(model, data.columns)
        reader, output = find_input_cast(model.function, model.weights, data.first.x)
        probe = reader(example_rows(data.first.x))
        model = model.settled(probe)
        model = model.adapted(model.likelihood.adapted(output, data.first.y), data.columns, probe)
        if model.function.class_dim != -1:
            output = model.function(model.weights, probe)
        data.prepare = _Preparation(reader, model.likelihood, output, data.columns)
        first = data.prepare(data.first.take(slice(64)), 0)
        self.example_batch = Batch(example_rows(first.x), tensors_of(example_rows(first.y))[0])
        model.likelihood.check_shapes(output, self.example_batch.y)
        self.network_info = trace_network(model.function, model.weights, self.example_batch.x)
        if self.network_info.squashed and isinstance(model.likelihood, Bernoulli | Categorical):
            warn("The network ends in a softmax or sigmoid, but logits are expected. Remove that last step.")
        self.model, self.network, self.data, self.example_output = model, model.function, data, output

    def cached(self, ordered: bool = True) -> "Problem":
        """The same problem, made ready for many passes."""
        problem = self._on_features() or copy.copy(self)
        problem.data = problem.data.cached(ordered)
        return problem

    @torch.no_grad()
    def _on_features(self) -> "Problem | None":
        """The problem of the head alone, where only that is free and its inputs fit in memory."""
        network, weights = self.network, self.model.weights
        probe = example_features(network, weights, self.example_batch.x)
        if probe is None:
            return None

        def to_features(batch: Batch) -> Batch | None:
            x = features(network, weights, batch.x)
            return None if x is None else Batch(x, batch.y)

        most_rows = memory_limit(network.device) / 4 / (row_size(probe) * weights.element_size())
        data = self.data.mapped(to_features, batch_rows(self.row_numel, network.device), most_rows)
        if data is None:
            return None
        problem = copy.copy(self)
        problem.data, problem.example_batch = data, Batch(probe, self.example_batch.y)
        problem.network_info = replace(self.network_info, row_numel=2 * self.example_output[0].numel())
        return problem

    @cached_property
    def linear(self) -> bool:
        """Whether the outputs are linear in the free weights, so that there is one mode and nothing hidden."""
        weights, x = self.model.weights, self.example_batch.x
        step = torch.arange(1, len(weights) + 1, device=weights.device).to(weights).square().sin()
        with torch.no_grad():
            ahead, behind = (self.network(weights + sign * step, x) for sign in (1, -1))
        bend = (ahead + behind - 2 * self.example_output).abs().max()
        return bool(bend <= torch.finfo(weights.dtype).eps ** 0.6 * max(ahead.abs().max(), behind.abs().max()))

    @property
    def row_numel(self) -> int:
        return self.network_info.row_numel + row_size(self.example_batch.x)

    def sum(self, term: Callable[[Batch], list[Any]], copies: int = 1) -> list[Any]:
        """Sum over batches that leave room for this many copies of the network's activations."""
        return self.data.sum(term, batch_rows(copies * self.row_numel, self.network.device))

    def output(self, likelihood: Likelihood, batch: Batch) -> Tensor:
        """The output at the weights that the network holds, checked against the batch's targets."""
        output = self.network.run(batch.x)
        likelihood.check_shapes(output, batch.y)
        return output

    def misfit(self, likelihood: Likelihood, weights: Tensor) -> LossStatistics:
        with torch.no_grad(), self.network.use_weights(weights):
            return self.sum(lambda batch: [likelihood.misfit(self.output(likelihood, batch), batch.y)])[0]

    def batch_error(self, likelihood: Likelihood, weights: Tensor, batch: Batch) -> list[Tensor]:
        """-ln p(y | w) of one batch, and its gradient."""
        weights = weights.detach().requires_grad_()
        with self.network.use_weights(weights):
            error = -likelihood.log_prob(self.output(likelihood, batch), batch.y).sum(dtype=torch.float64)
            error.backward()  # and not autograd.grad, which a reentrant checkpoint refuses
        assert weights.grad is not None
        return [error.detach(), weights.grad]

    def error(self, likelihood: Likelihood, weights: Tensor) -> list[Tensor]:
        """-ln p(y | w) of all rows, and its gradient."""
        return self.sum(lambda batch: self.batch_error(likelihood, weights, batch))
