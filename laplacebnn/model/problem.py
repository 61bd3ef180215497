"""A model together with its data: checked, and ready for sums of the error."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.checks import fixed_noise
from laplacebnn.core.errors import warn
from laplacebnn.core.memory import batch_rows, memory_limit
from laplacebnn.core.saving.serialize import is_option
from laplacebnn.data.base import BaseData
from laplacebnn.data.batch import Batch, concatenate, content_hash, row_shapes
from laplacebnn.data.dataset import Data
from laplacebnn.data.inputs import Inputs, check_inputs, row_size, tensors_of
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.general.reading import check_curvature, check_has_noise, check_shapes, read_targets
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.model.binding import bound, for_inputs, with_last_layer_confirmed
from laplacebnn.model.model import Model, standardised
from laplacebnn.networks.fastest import FastestPass
from laplacebnn.networks.inspection.independence import check_rows_independent, sample_size
from laplacebnn.networks.inspection.labels import check_labels_shifted, check_labels_unread
from laplacebnn.networks.inspection.tracing import InputCast, example_rows, find_input_cast, trace_network
from laplacebnn.networks.last_layer import example_features, features
from laplacebnn.networks.passes import Pass


def check_columns(fitted_on: Sequence[str] | None, columns: tuple[str, ...] | None) -> None:
    """Refuse a data frame whose column names differ from those that the model was fitted on."""
    if fitted_on and columns and columns != tuple(fitted_on):
        raise ValueError(
            f"x has the columns {list(columns)}, but the model was fitted on {list(fitted_on)}. "
            "Pass the same columns in the same order."
        )


def check_links(model: Model, links: Sequence[str]) -> None:
    """Refuse rows that lack the links which the model needs."""
    if model.by_group is not None and "group" not in links:
        raise ValueError(
            f"{model.by_group.names[0]!r} has by_group, but the rows have no group. Pass lb.Targets(y, group=labels)."
        )
    if getattr(model.likelihood, "correlation", None) is not None and "position" not in links:
        raise ValueError(f"{model.likelihood!r} needs each row's position. Pass lb.Targets(y, position=times).")


def check_token_labels(model: Model, batch: Batch) -> None:
    """Refuse a batch, as it was read, whose labels a fit of this language model would refuse."""
    network = model.function
    if network.rows_interact or batch.y.values.ndim != 2 or not model.likelihood.is_classification:
        return
    check_labels_unread(network, model.weights, model.likelihood, batch)
    batch = batch.take(slice(8))
    cast, _ = find_input_cast(network, model.weights, batch.x)
    sample = Batch(cast(batch.x), batch.y.map(lambda tensor: tensor.to(network.device)))
    check_labels_shifted(network, model.weights, model.likelihood, sample)


@torch.no_grad()
def is_linear(model: Model, x: Inputs) -> bool:
    """Return whether the outputs at `x` are linear in the weights, as a second difference along one direction shows."""
    weights = model.weights
    step = fixed_noise(weights, len(weights))
    behind, middle, ahead = (model.function(weights + side * step, x) for side in (-1, 0, 1))
    eps = torch.finfo(weights.dtype).eps
    rounding = eps**0.6 * (ahead - behind).abs().max() + 16 * eps * ahead.abs().max()
    return bool((ahead + behind - 2 * middle).abs().max() <= rounding)


@dataclass(frozen=True)
class _PrepareBatch:
    """Checks a batch, and gives it the dtype, device and shape that the network and the likelihood take."""

    cast: InputCast
    likelihood: Likelihood
    example_output: Tensor
    columns: tuple[str, ...] | None

    def __call__(self, batch: Batch, first_row: int) -> Batch:
        x = check_inputs(self.cast(batch.x), first_row, self.columns)
        y = read_targets(self.likelihood, batch.y, self.example_output, first_row)
        check_has_noise(self.likelihood, y, first_row)
        y = y if batch.y.links is None else y.with_links(batch.y.links.map(lambda rows: rows.to(y.device)))
        return Batch(x, y.map(lambda tensor: tensor.clone() if tensor.is_inference() else tensor))


class Problem:
    """The training rows, and the network to run on them. Each call is given its own weights and likelihood.

    Attributes
    ----------
    model : Model
        The model as given, with the options that the data decide filled in.
    network : Network
    data : Data
    example_batch : Batch
        A few rows, on which fast paths are checked and sizes are measured.
    example_output : Tensor
        The network's output on them, at the starting weights.
    network_info : NetworkInfo
    before_features : Problem or None
        Where the rows are a last layer's cached inputs, the problem on the user's own rows.
    """

    before_features: "Problem | None" = None

    def __init__(self, model: Model, source: Any, columns: tuple[str, ...] | None = None) -> None:
        data = Data(source)
        data.columns = data.columns or columns
        check_columns(model.columns, data.columns)
        check_links(model, data.first.y.link_names)

        model = for_inputs(model, data.first.x, data.columns)
        whole = data.keeps_batches = model.function.rows_interact
        check_labels_unread(model.function, model.weights, model.likelihood, data.first)
        cast, output = find_input_cast(model.function, model.weights, data.first.x)
        example_inputs = cast(example_rows(data.first.x, whole))
        model = with_last_layer_confirmed(model, example_inputs)
        model = bound(model, model.likelihood.bind(output, data.first.y.values), data.columns, example_inputs)
        if model.function.class_dim != -1:
            output = model.function(model.weights, example_inputs)
        data.prepare = _PrepareBatch(cast, model.likelihood, output, data.columns)
        first = data.example_rows(64)

        self.model = model
        self.network = model.function
        self.data: BaseData = data
        example_y = first.y.map(lambda tensor: tensors_of(example_rows(tensor, whole))[0])
        self.example_batch = Batch(example_rows(first.x, whole), example_y)
        self.example_output = output
        model.likelihood.hyperparameters()  # refuses those that are not positive
        check_shapes(model.likelihood, output, self.example_batch.y.values)
        check_curvature(model.likelihood, output, self.example_batch.y.values)
        self.network_info = trace_network(model.function, model.weights, self.example_batch.x)
        if not whole:
            sample = data.example_rows(sample_size(model.function, self.row_numel))
            check_rows_independent(model.function, model.weights, sample.x)
            check_labels_shifted(model.function, model.weights, model.likelihood, sample)
        if self.network_info.outputs_probabilities and model.likelihood.is_classification:
            message = "The network ends in a softmax or sigmoid, but logits are expected. Remove that last step."
            if is_option(model.likelihood):
                raise ValueError(message)
            warn(message)  # a user's own likelihood may mean to take probabilities

    @property
    def links(self) -> tuple[str, ...]:
        """Which of "group", "position" and "covariance" the rows have."""
        return self.example_batch.y.link_names

    def require_independent_rows(self) -> "Problem":
        """Return this problem, unless its rows have links, which only a fit by `Laplace` takes."""
        if self.links:
            raise ValueError(
                f"These rows have a {self.links[0]}, which only lb.fit with lb.Laplace() and its optimizer takes. "
                f"Use that on all the rows, or leave {self.links[0]} out to take them as independent."
            )
        return self

    def cached(self, ordered: bool = True) -> "Problem":
        """Return the same problem, ready for many passes: with its rows, or its last layer's inputs, in memory."""
        problem = self._on_last_layer_features() or self
        return problem.with_data(problem.data.cached(ordered))

    def with_few_features_cached(self) -> "Problem":
        """Return the problem of a free last layer on its cached inputs, if there are few rows, or else this one.

        A check on a sample of those rows would otherwise run the frozen layers a second time on most of them.
        """
        if self.data.one_shot or example_features(self.network, self.model.weights, self.example_batch.x) is None:
            return self
        if (self.data.expected_rows or math.inf) > 4096:
            return self
        return self._on_last_layer_features() or self

    def with_data(self, data: BaseData) -> "Problem":
        """Return the same problem on other rows, which are already prepared."""
        problem = copy.copy(self)
        problem.data = data
        return problem

    def with_model(self, model: Model) -> "Problem":
        """Return the same problem for its model at other hyperparameters."""
        problem = copy.copy(self)
        problem.model = model
        return problem

    def with_start(self, model: Model) -> "Problem":
        """Return the problem of the same rows for the `standardised` form of a model with other weights or units."""
        problem = self.with_model(standardised(model))
        problem.network = problem.model.function
        problem.example_output = problem.network(problem.model.weights, self.example_batch.x)
        for outdated in ("passes", "linear"):
            vars(problem).pop(outdated, None)
        return problem

    def standardised(self) -> "Problem":
        """Return the problem on which a fit works."""
        return self if self.model.unit_map is None else self.with_start(self.model)

    @torch.no_grad()
    def _on_last_layer_features(self) -> "Problem | None":
        """Return the problem of the last layer alone, if only that is free and its inputs fit in memory."""
        network = self.network
        weights = self.model.weights
        example = example_features(network, weights, self.example_batch.x)
        if example is None:
            return None

        def to_features(batch: Batch) -> Batch | None:
            x = features(network, weights, batch.x)
            return None if x is None else Batch(x, batch.y)

        most_rows = memory_limit(network.device) / 4 / (row_size(example) * weights.element_size())
        data = self.data.map_batches(to_features, batch_rows(self.row_numel, network.device), most_rows)
        if data is None:
            return None
        problem = self.with_data(data)
        problem.before_features = self
        problem.example_batch = Batch(example, self.example_batch.y)
        for outdated in ("passes", "row_numel"):
            vars(problem).pop(outdated, None)
        problem.network_info = replace(self.network_info, row_numel=2 * self.example_output[0].numel())
        return problem

    @cached_property
    def linear(self) -> bool:
        """Whether the outputs are linear in the free weights."""
        if not self.model.defaults.may_have_hidden_units:
            return False  # a step could leave a parameter's range, and nothing depends on the answer
        return is_linear(self.model, self.example_batch.x)

    @property
    def has_hidden_units(self) -> bool:
        """Whether this is a nonlinear network, with its symmetries and many modes."""
        return self.model.defaults.may_have_hidden_units and not self.linear

    @cached_property
    def passes(self) -> FastestPass:
        return FastestPass(self.network, self.model.weights, self.example_batch.x)

    @cached_property
    def row_numel(self) -> int:
        """About how many numbers a backward pass holds for each row."""
        return self.network_info.row_numel + row_size(self.example_batch.x)

    def sum(self, term: Callable[[Batch], list[Any]], copies: int = 1) -> list[Any]:
        """Sum `term` over batches that are small enough for this many `copies` of the network's activations."""
        return self.data.sum(term, batch_rows(copies * self.row_numel, self.network.device))

    def sample(self, count: int) -> list[Batch]:
        """Return batches with about `count` of the rows, chosen by a hash of their content and not by their order.

        It takes a pass over the data, without the network. One-shot data gives rows of its first batch.
        """
        if self.data.one_shot or self.network.rows_interact:
            return [self.data.example_rows(count)]
        if self.data.full_batch is not None and count >= self.data.rows:
            return [self.data.full_batch]
        share = count / self.data.rows

        def term(batch: Batch) -> list[Any]:
            chosen = (content_hash(batch) < share).nonzero()[:, 0]
            return [[batch.take(chosen)] if len(chosen) else []]

        return self.sum(term)[0]

    def minibatch_rows(self, wanted: int) -> int:
        """Return the rows of a minibatch: as many as `wanted`, or those of a whole batch if they affect each other."""
        return min(self.data.rows, len(self.example_batch.y) if self.network.rows_interact else wanted)

    def split(self, batch: Batch, rows: int) -> list[Batch]:
        """Return the batch in pieces of at most so many rows, or whole if its rows affect each other."""
        if self.network.rows_interact:
            return [batch]
        return [batch.take(slice(start, start + rows)) for start in range(0, len(batch.y), rows)]

    def sample_outputs(self, weights: Tensor, count: int) -> tuple[Batch, Tensor] | None:
        """Return about `count` of the rows as one batch, and their outputs. It is None if the rows differ in shape."""
        batches = self.sample(min(count, batch_rows(row_size(self.example_batch.x), weights.device)))
        if not batches or any(row_shapes(batch) != row_shapes(batches[0]) for batch in batches):
            return None
        batch = concatenate(batches)
        pieces = self.split(batch, batch_rows(self.row_numel, weights.device))
        with torch.no_grad():
            return batch, torch.cat([self.network(weights, piece.x) for piece in pieces])

    def linearise(self, likelihood: Likelihood, weights: Tensor, batch: Batch, plain_kernels: bool = False) -> Pass:
        """Return the batch's pass at weights [P], once its output is seen to match the targets."""
        found = self.passes(weights, batch.x, plain_kernels)
        self.check_output(likelihood, found.output, batch)
        return found

    def check_output(self, likelihood: Likelihood, output: Tensor, batch: Batch) -> None:
        """Refuse targets that do not match the output. Those of the example's shapes are known to."""
        if output.shape[1:] != self.example_output.shape[1:] or batch.y.shape[1:] != self.example_batch.y.shape[1:]:
            check_shapes(likelihood, output, batch.y.values)

    def statistics(self, likelihood: Likelihood, weights: Tensor) -> LossStatistics:
        """Return the loss statistics of all rows at these weights."""

        def term(batch: Batch) -> list[LossStatistics]:
            return [terms_of(likelihood, batch.y).statistics(self.output_at(likelihood, weights, batch))]

        return self.sum(term)[0]

    def has_limits(self) -> bool:
        """Return whether any target may be censored. It takes a pass over the rows."""
        (count,) = self.sum(lambda batch: [batch.y.values.new_tensor(batch.y.censored is not None)])
        return bool(count)

    def output_at(self, likelihood: Likelihood, weights: Tensor, batch: Batch) -> Tensor:
        """Return the output at weights [P], with no graph."""
        output = self.passes.output(weights, batch.x)
        self.check_output(likelihood, output, batch)
        return output

    def value_and_grad(self, likelihood: Likelihood, weights: Tensor, batch: Batch) -> list[Tensor]:
        """Return ln p(y | w) of one batch, and its gradient [P]."""
        terms = terms_of(likelihood, batch.y)
        found = self.linearise(likelihood, weights, batch)
        value = terms.log_prob(found.output).sum(dtype=torch.float64)
        return [value, found.vjp(terms.score(found.output)).to(weights.dtype)]

    def grad(self, likelihood: Likelihood, weights: Tensor, batch: Batch) -> Tensor:
        """Return the gradient [P] of ln p(y | w) of one batch."""
        found = self.linearise(likelihood, weights, batch)
        return found.vjp(terms_of(likelihood, batch.y).score(found.output)).to(weights.dtype)
