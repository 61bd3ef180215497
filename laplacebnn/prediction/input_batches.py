"""Inputs to predict at, checked and cut into batches."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.memory import batch_rows
from laplacebnn.curvature.products import check_input_derivatives
from laplacebnn.data.dataset import as_loader, split_batch
from laplacebnn.data.inputs import (
    Inputs,
    as_inputs,
    column_names,
    count_rows,
    is_array,
    map_inputs,
    row_size,
    take_rows,
    tensors_of,
)
from laplacebnn.model.model import Model
from laplacebnn.model.problem import check_columns, check_inputs
from laplacebnn.model.tracing import activation_numel, example_rows, find_input_cast


def _is_loader(x: Any) -> bool:
    if isinstance(x, list):
        first = x[0] if x else None
        pair = isinstance(first, tuple | list) and len(first) > 0 and (is_array(first[0]) or _is_nested(first[0]))
        return pair or isinstance(first, Mapping) or len(getattr(first, "shape", ())) > 1
    return isinstance(x, Iterable) and not isinstance(x, tuple | Mapping | str | range) and not hasattr(x, "shape")


def _is_nested(x: Any) -> bool:
    return isinstance(x, Mapping) or (isinstance(x, tuple | list) and len(x) > 0 and is_array(x[0]))


class InputBatches:
    """One pass over the inputs.

    Attributes
    ----------
    probe, example : the first rows, and the network's output on them
    graph : bool
        Whether the answers are to be differentiable by the inputs.
    rows : int or None
        How many there are, if that is known beforehand.
    """

    def __init__(self, model: Model, x: Any, grad_enabled: bool, linearised: bool = True) -> None:
        x = as_loader(x)
        loader = _is_loader(x)
        stream = (split_batch(batch)[0] for batch in x) if loader else iter([_without_labels(x)])
        raw = next(stream, None)
        if raw is None:
            raise ValueError("x has no rows. Pass at least one example.")
        self._columns, first = column_names(raw), as_inputs(raw)
        check_columns(model, self._columns)
        self._stream = itertools.chain([first], map(as_inputs, stream))
        self.graph = grad_enabled and any(tensor.requires_grad for tensor in tensors_of(first))
        self.rows = None if loader else count_rows(first)
        self._reader, self.example = find_input_cast(model.function, model.weights, first)
        self.example_batch = self._reader(example_rows(first))
        if self.graph and linearised:
            check_input_derivatives(model, self.example_batch)
        self.row_numel = activation_numel(model.function, model.weights, self.example_batch) + row_size(first)

    def batches(self, row_numel: float) -> Iterator[Inputs]:
        done, rows = 0, batch_rows(row_numel, self.example.device)
        for given in self._stream:
            step = max(1, rows * row_size(self.example_batch) // row_size(given))
            for start in range(0, count_rows(given), step):
                x = take_rows(given if self.graph else map_inputs(Tensor.detach, given), slice(start, start + step))
                with torch.set_grad_enabled(self.graph):
                    x = check_inputs(self._reader(x), done, self._columns)
                done += count_rows(x)
                yield x


def _without_labels(x: Any) -> Any:
    return split_batch(x)[0] if isinstance(x, Mapping) else x
