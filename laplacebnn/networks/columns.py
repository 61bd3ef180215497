"""A data frame's columns, as a curve's function takes them by name."""

from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Columns(Mapping[str, Any]):
    """Columns of tensors or arrays, read as `x["time"]`, `x.time` or `x[["time", "dose"]]`. Its length is the rows'."""

    def __init__(self, columns: dict[str, Any]) -> None:
        self._columns = columns

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, list):
            return self._columns[key]
        chosen = [self._columns[name] for name in key]
        return torch.stack(chosen, 1) if isinstance(chosen[0], Tensor) else np.stack(chosen, 1)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_columns", ()):
            raise AttributeError(f"x has no column {name!r}")
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))


class Frame(NamedTuple):
    """How a table of numbers becomes the function's x.

    Attributes
    ----------
    names : sequence of str
    indices : sequence of str
        The columns that the function needs as integers.
    is_pandas : bool
        Whether it needs a pandas frame, for methods such as `iloc` and `to_numpy`.
    """

    names: Sequence[str]
    indices: Sequence[str]
    is_pandas: bool

    def of(self, x: Any) -> Any:
        """Return the named columns of a tensor or an array [n, D], or of a dict of them."""
        if isinstance(x, tuple) or (isinstance(x, dict) and not set(self.names) <= set(x)):
            raise ValueError(f"x needs the columns {list(self.names)}, as in the fit. Pass a data frame or a dict.")
        columns = {name: x[name] if isinstance(x, dict) else x[:, place] for place, name in enumerate(self.names)}
        for name in self.indices:
            column = columns[name]
            if (column != column.round()).any():
                raise ValueError(f"The column {name!r} of x must hold whole numbers, since the function indexes by it.")
            columns[name] = column.long() if isinstance(column, Tensor) else column.astype(int)
        if not self.is_pandas:
            return Columns(columns)
        import pandas

        return pandas.DataFrame(columns)


def ways_to_read(names: Sequence[str], x: Tensor, numpy: bool) -> list[Frame]:
    """Return the ways to give a function the columns of x [n, D], those with the fewest integers first."""
    whole = tuple(name for name, column in zip(names, x.double().T) if (column == column.round()).all())
    pairs = [(first, second) for place, first in enumerate(whole[:8]) for second in whole[:place]]
    choices = dict.fromkeys([(), *((name,) for name in whole), *pairs, whole])
    kinds = (False, True) if numpy and find_spec("pandas") else (False,)
    return [Frame(tuple(names), indices, is_pandas) for is_pandas in kinds for indices in choices]
