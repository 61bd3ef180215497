"""The inputs of a prediction, checked and cut into batches."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.memory import check_memory, reuse_freed_memory
from laplacebnn.data.graphs import Graph, is_graph
from laplacebnn.data.inputs import (
    Inputs,
    as_inputs,
    check_inputs,
    column_names,
    count_rows,
    is_array,
    map_inputs,
    row_size,
    take_rows,
    tensors_of,
)
from laplacebnn.data.loaders import split_batch
from laplacebnn.data.sampling import as_loader, one_pass
from laplacebnn.model.model import Model
from laplacebnn.model.problem import check_columns
from laplacebnn.networks.inspection.labels import check_decoder_inputs
from laplacebnn.networks.inspection.tracing import activation_numel, example_rows, find_input_cast


def _is_loader(x: Any) -> bool:
    """Return whether `x` yields batches, as opposed to being the inputs themselves."""
    if is_graph(x):
        return False
    if not isinstance(x, list):
        is_table = hasattr(x, "shape") or hasattr(x, "__array__")
        return isinstance(x, Iterable) and not isinstance(x, tuple | Mapping | str | range) and not is_table
    first = x[0] if x else None
    if isinstance(first, tuple | list) and len(first) > 0:
        return is_array(first[0]) or is_graph(first[0]) or _holds_arrays(first[0])
    return isinstance(first, Mapping) or is_graph(first) or len(getattr(first, "shape", ())) > 1


def _holds_arrays(x: Any) -> bool:
    return isinstance(x, Mapping) or (isinstance(x, tuple | list) and len(x) > 0 and is_array(x[0]))


class InputBatches:
    """One pass over the inputs `x`, which may be a loader.

    Attributes
    ----------
    example_inputs, example_output
        The first few rows, and the network's output on them.
    n_outputs : int
        The size of one row's output.
    needs_graph : bool
        Whether the results are to be differentiable with respect to the inputs.
    rows : int or None
        The number of rows, if it is known beforehand.
    row_numel : int
        About how many numbers a backward pass holds for each row.
    """

    def __init__(self, model: Model, x: Any, grad_enabled: bool) -> None:
        x = as_loader(x, ordered=True)
        is_loader = _is_loader(x)
        if is_loader:
            stream: Iterator[Any] = (split_batch(batch)[0] for batch in one_pass(x))
        else:
            stream = iter([split_batch(x)[0] if isinstance(x, Mapping) else x])
        raw = next(stream, None)
        if raw is None:
            raise ValueError("x has no rows. Pass at least one example.")
        self._columns = column_names(raw)
        self._whole = model.function.rows_interact
        first = as_inputs(raw)
        check_columns(model.columns, self._columns)
        model.function.check_kind_of_inputs(first)
        check_decoder_inputs(model.example, first)
        self.needs_graph = grad_enabled and any(tensor.requires_grad for tensor in tensors_of(first))
        self._network = model.function
        self._cast, self.example_output = find_input_cast(model.function, model.weights, first)

        def with_rows(inputs: Inputs) -> Inputs:
            """Only the network can tell whether a graph's outputs are its nodes' or its own."""
            if not isinstance(inputs, Graph):
                return inputs
            with torch.no_grad():
                return inputs.with_tensors(inputs, rows=len(model.function(model.weights, self._cast(inputs))))

        first = with_rows(first)
        self._stream = itertools.chain([first], (with_rows(as_inputs(raw)) for raw in stream))
        self.n_outputs = self.example_output[0].numel()
        self.rows = None if is_loader else count_rows(first)
        self.example_inputs = self._cast(example_rows(first, self._whole))
        self.row_numel = activation_numel(model.function, model.weights, self.example_inputs) + row_size(first)

    def batches(self, row_numel: float, kept_numel: int = 0) -> Iterator[Inputs]:
        """Yield checked batches, small enough for work that takes `row_numel` numbers for each row.

        A caller that keeps `kept_numel` float64 numbers of each row's Jacobian is refused more rows than fit in memory.
        """
        rows = self._network.batch_rows(row_numel)
        reuse_freed_memory()
        done = 0
        for given in self._stream:
            if not self.needs_graph:
                given = map_inputs(Tensor.detach, given)
            step = count_rows(given) if self._whole else max(1, rows * row_size(self.example_inputs) // row_size(given))
            for start in range(0, count_rows(given), step):
                if kept_numel:
                    what = f"The Jacobian of {self.rows or done:,} rows"
                    check_memory(8 * kept_numel * (self.rows or done), self._network.device, what, "Pass fewer.")
                with torch.set_grad_enabled(self.needs_graph):
                    x = self._cast(take_rows(given, slice(start, start + step)))
                yield check_inputs(x, done, self._columns)
                done += count_rows(x)
