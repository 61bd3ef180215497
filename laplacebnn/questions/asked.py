"""The rows that a question is about, and the column that an effect varies."""

import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from laplacebnn.core.devices import CPU
from laplacebnn.core.messages import abridged
from laplacebnn.data.inputs import Inputs, as_inputs, check_inputs, column_names, count_rows, take_rows
from laplacebnn.data.targets import Targets, in_order_of, variable_names
from laplacebnn.model.model import Model
from laplacebnn.model.problem import check_columns
from laplacebnn.networks.inspection.tracing import find_input_cast
from laplacebnn.prediction.sums import Gaussians, Question, Term

#: A table with one column changed is built this many rows at a time.
TERM_ROWS = 2**15


@dataclass
class Varied:
    """One column of N rows, which an effect sets to other values.

    Attributes
    ----------
    name : str
    values : ndarray [N, ...]
        Floats with NaN for a hole, dates as days since 1970, or the names of levels.
    read : callable
        Maps one of the user's values to such a one, or refuses it.
    replaced : callable
        Maps a slice of the rows, and other values for them, to the inputs of a `Term`.
    sums : callable
        Answers a `Question` of such terms.
    step : ndarray, float or None
        The step of a slope's differences. It is None for a category.
    dtype : numpy dtype
        The one to which the values are rounded on their way into the fit.
    """

    name: str
    values: ndarray
    read: Callable[[Any], Any]
    replaced: Callable[[slice, ndarray], Any]
    sums: Callable[[Question], Gaussians]
    known: Targets
    step: Any = None
    dtype: Any = np.float64
    is_date: bool = False
    term_rows: int = TERM_ROWS

    def sum_at(self, *settings: tuple[Any, Any]) -> Gaussians:
        """Return the sum of the predicted means over each of these pairs of values and weights, by row or for all."""
        count = len(self.values)

        def terms() -> Iterator[Term]:
            for start in range(0, count, self.term_rows):
                rows = slice(start, start + self.term_rows)
                for values, weights in settings:
                    x = self.replaced(
                        rows, np.broadcast_to(np.asarray(values, self.values.dtype), self.values.shape)[rows]
                    )
                    yield Term(x, torch.tensor(np.broadcast_to(weights, count)[rows], device=CPU), start)

        return self.sums(Question(terms, self.known, of_targets=False))

    def neighbours(self) -> tuple[ndarray, ndarray]:
        """Return a value below each row's and one above. At an end of the column's range, one is the row's own."""
        values = np.nan_to_num(self.values, nan=np.nanmin(self.values))
        low, high = values - self.step, values + self.step
        if values.ndim == 1:
            margin = 1e-3 * self.step
            is_first, is_last = low < values.min() - margin, high > values.max() + margin
            low, high = np.where(is_first & ~is_last, values, low), np.where(is_last & ~is_first, values, high)
        return low.astype(self.dtype).astype(float), high.astype(self.dtype).astype(float)


class Asked:
    """A posterior with the rows of X, and what is `known` of them.

    Attributes
    ----------
    x
        The inputs of a `Term` of all the rows.
    labels : list or None
        The name of each class, where the fit knows them.
    """

    labels: list[Any] | None = None

    def __init__(self, fitted: Any, X: Any, options: dict[str, Any]) -> None:
        self._fitted = fitted
        self._model: Model = fitted.model
        check_columns(self._model.columns, column_names(X))
        self.x: Any = check_inputs(as_inputs(X), 0, column_names(X))
        self._names = variable_names(X) or self._model.columns or ()
        fitted.check_links(group=options["group"], position=options["position"])
        self.known = read_known(X, count_rows(self.x), options)
        self._model.likelihood.given(self.known[:1])  # refuses an option that it cannot use

    def sums(self, question: Question) -> Gaussians:
        return self._fitted.sums(question)

    def varied(self, column: Any) -> Varied:
        """Return a column of a table, or one of several named inputs."""
        x = self.x
        if isinstance(x, tuple):
            raise ValueError("column cannot name one of a tuple of inputs. Pass one table, or a dict of inputs.")
        key = list(x)[find_column(column, list(x), len(x))] if isinstance(x, dict) else None
        tensor: Tensor = x if key is None else x[key]
        width = 1 if tensor.ndim == 1 else tensor.shape[-1]
        if key is not None and width > 1:
            raise ValueError(f"x[{key!r}] has {width} columns. Pass the one to vary as an input of its own.")
        index = 0 if key else find_column(column, self._names, width)
        name = key or (self._names[index] if self._names else f"x{index}" if width > 1 else "x")
        place: Any = slice(None) if tensor.ndim == 1 else (..., index)
        values = tensor[place].detach().cpu().double().numpy()
        rows = len(values) if self._model.function.rows_interact else TERM_ROWS

        def replaced(rows: slice, values: ndarray, dtype: torch.dtype = torch.float64) -> Inputs:
            own = tensor[rows].to(dtype, copy=True).detach()
            own[place] = own.new_tensor(values)
            return own if key is None else take_rows(x, rows) | {key: own}  # type: ignore[operator]

        is_number = bool((values % 1).any()) or self._accepts(replaced(slice(rows), values[:rows] + 0.25))
        changed = replaced if is_number else partial(replaced, dtype=tensor.dtype)

        def read(value: Any) -> float:
            number = read_number(value, name)
            if not (is_number or number.is_integer()):
                raise ValueError(f"{name!r} holds the indices of a category, and {value!r} is no level of it.")
            return number

        dtype = np.float64 if self._model.dtype == torch.float64 else np.float32
        step = _step(values, torch.finfo(self._model.dtype).eps) if is_number else None
        return Varied(name, values, read, changed, self.sums, self.known, step, dtype, term_rows=rows)

    def _accepts(self, x: Inputs) -> bool:
        """Return whether the network runs on `x`. One that indexes by a column refuses fractions there."""
        try:
            find_input_cast(self._model.function, self._model.weights, x)
        except (ValueError, TypeError):
            return False
        return True


def ask(fitted: Any, X: Any, **options: Any) -> Asked:
    """Return the rows of X as `fitted` reads them. The `options` are their trials, exposure, group and position."""
    if hasattr(fitted, "asked"):
        return fitted.asked(X, options)
    if not isinstance(getattr(fitted, "model", None), Model):
        kind = type(fitted).__name__
        raise TypeError(f"Pass the posterior that lb.fit gave for a Model, or a fitted estimator, not a {kind}.")
    return Asked(fitted, X, options)


def read_known(X: Any, rows: int, options: dict[str, Any]) -> Targets:
    """Return the options of the rows of X as `Question` takes them."""
    given = {name: value for name, value in in_order_of(X, **options).items() if value is not None}
    shapes = [np.shape(given[name])[1:] for name in ("trials", "exposure") if name in given]
    return Targets(torch.zeros((), device=CPU).expand(rows, *max([(1,), *shapes])), **given)


def find_column(column: Any, names: Sequence[str], width: int) -> int:
    """Return the index of a column that is given by its name, or by its index."""
    if str(column) in names:
        return list(names).index(str(column))
    if isinstance(column, numbers.Integral) and not isinstance(column, bool) and -width <= int(column) < width:
        return int(column) % width
    choices = f"one of {abridged(map(repr, names))}, or " * bool(names)
    raise ValueError(f"X has no column {column!r}. Choose {choices}an index from 0 to {width - 1}.")


def read_number(value: Any, name: str) -> float:
    if isinstance(value, str) or np.ndim(value) or value is None or not np.isfinite(float(value)):
        raise ValueError(f"{name!r} holds numbers, and {value!r} is not a finite one.")
    return float(value)


def days_as_dates(days: ndarray) -> ndarray:
    """Return the dates that lie so many days after the start of 1970."""
    return (86_400e3 * days).round().astype("datetime64[ms]")


def _step(values: ndarray, eps: float) -> Any:
    """Return the step at which rounding and curvature err alike. Positive values may span many decades."""
    scale = values.std() or abs(values).max() or 1.0
    if values.ndim == 1 and values.min() > 0:
        scale = values.clip(eps ** (1 / 3) * scale, scale)
    return np.maximum(eps ** (1 / 3) * scale, 8 * eps * abs(values))
