"""The inputs of a prediction, checked and cut into batches."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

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
from laplacebnn.networks.inspection.tracing import InputCast, activation_numel, example_rows, find_input_cast
from laplacebnn.networks.network import Network

#: Up to so many rows, the time of a prediction is overhead and not arithmetic.
FEW_ROWS = 64
#: A network remembers this many shapes of input, of which sequences may have any number.
MOST_FORMS = 256


class InputForm(NamedTuple):
    """What running a network shows of all inputs with the same dtypes and the same shape of a row.

    Attributes
    ----------
    cast : InputCast
    example_output : Tensor
    row_numel : int
        About how many numbers a backward pass holds for each row.
    routes : WeakKeyDictionary
        The `Route` of each expansion that has predicted such rows.
    """

    cast: InputCast
    example_output: Tensor
    row_numel: int
    routes: WeakKeyDictionary[Any, Any]

    @classmethod
    def of(cls, model: Model, x: Inputs) -> "InputForm":
        """Return the form of `x`. The network runs only the first time, unless its rows affect each other."""
        network = model.function
        forms = {} if network.rows_interact else _FORMS.setdefault(network, {})
        layout = tuple((tensor.dtype, tensor.shape[1:]) for tensor in tensors_of(x))
        key = (type(x), tuple(x) if isinstance(x, dict) else (), layout)
        form = forms.get(key)
        if form is None:
            cast, output = find_input_cast(network, model.weights, x)
            x = _with_rows(model, cast, x)
            activations = activation_numel(network, model.weights, cast(example_rows(x, network.rows_interact)))
            if len(forms) >= MOST_FORMS:
                forms.clear()
            form = forms[key] = cls(cast, output, activations + row_size(x), WeakKeyDictionary())
        return form


_FORMS: WeakKeyDictionary[Network, dict[Any, InputForm]] = WeakKeyDictionary()


def _with_rows(model: Model, cast: InputCast, x: Inputs) -> Inputs:
    """Return a graph with its number of rows. Only the network can tell whether its outputs are its nodes'."""
    if not isinstance(x, Graph):
        return x
    with torch.no_grad():
        return x.with_tensors(x, rows=len(model.function(model.weights, cast(x))))


def _is_loader(x: Any) -> bool:
    """Return whether `x` yields batches, as opposed to being the inputs themselves."""
    if isinstance(x, Tensor) or is_graph(x):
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
    form : InputForm
    example_output : Tensor
        The network's output on a few such rows.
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
        self.form = InputForm.of(model, first)
        self._cast, self.example_output, self.row_numel, _ = self.form
        self._first = _with_rows(model, self._cast, first)
        self._stream = itertools.chain([self._first], (_with_rows(model, self._cast, as_inputs(raw)) for raw in stream))
        self.n_outputs = self.example_output.shape[1:].numel()
        self.rows = None if is_loader else count_rows(self._first)

    @property
    def example_inputs(self) -> Inputs:
        """The first few rows."""
        return self._cast(example_rows(self._first, self._whole))

    @property
    def has_few_rows(self) -> bool:
        return self.rows is not None and self.rows <= FEW_ROWS

    def as_one_batch(self, row_numel: float) -> Inputs | None:
        """Return all the rows, checked, if they are few and need no graph. `batches` can still be read."""
        if not self.has_few_rows or self.needs_graph:
            return None
        if self.rows != 1 and count_rows(self._first) > self._network.batch_rows(row_numel):
            return None
        return check_inputs(self._cast(self._first), 0, self._columns)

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
            count = count_rows(given)
            step = count if self._whole else max(1, rows * row_size(self._first) // row_size(given))
            for start in range(0, count, step):
                if kept_numel:
                    what = f"The Jacobian of {self.rows or done:,} rows"
                    check_memory(8 * kept_numel * (self.rows or done), self._network.device, what, "Pass fewer.")
                with torch.set_grad_enabled(self.needs_graph):
                    x = self._cast(given if count <= step else take_rows(given, slice(start, start + step)))
                yield check_inputs(x, done, self._columns)
                done += count_rows(x)
