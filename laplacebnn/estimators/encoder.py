"""From a user's table to the standardised features that the networks take."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from laplacebnn.core.devices import CPU
from laplacebnn.core.memory import check_memory
from laplacebnn.core.saving.serialize import State
from laplacebnn.data.copies import merge
from laplacebnn.data.targets import Targets
from laplacebnn.estimators.columns import COLUMNS, CategoryColumn, Column, Tally, choose_column
from laplacebnn.estimators.frames import Values
from laplacebnn.estimators.preprocessing import Standardizer

#: A category with more levels than this gives each an effect.
LONG_LEVELS = 24


class LongColumn(NamedTuple):
    """A long category: its `column`, its number of `levels`, and which `features` [D] are its own."""

    column: int
    levels: int
    features: Tensor


class Features(NamedTuple):
    """A table as numbers.

    Attributes
    ----------
    x : Tensor [n, D]
        The standardised features.
    unknown : Tensor [n, columns]
        Which cells are unlike any of the training rows'.
    cells : Tensor [n, columns]
        One number for each cell, which tells its column's values apart: the index of its level, or -1 for an unknown
        one, or else its first feature.
    """

    x: Tensor
    unknown: Tensor
    cells: Tensor

    def take(self, rows: Tensor | slice) -> "Features":
        return Features(*(tensor[rows] for tensor in self))


@dataclass(frozen=True)
class Encoder:
    """The treatment of each column, and the standardisation of the features that they give."""

    columns: Sequence[Column]
    standardizer: Standardizer

    @classmethod
    def fit(
        cls, table: list[Values], weight: Tensor, y: Targets | None = None, has_effects: bool = False
    ) -> tuple["Encoder", Features]:
        """Return the encoder of these training rows, and their features on the standardizer's grid.

        The targets `y` only serve to tell the copies of a row. `has_effects` is as in `choose_column`.
        """
        tally = _tally(table, weight, y)
        columns = [choose_column(values, tally, has_effects) for values in table]
        indicators = torch.tensor([flag for column in columns for flag in column.indicators], device=CPU)
        if not len(indicators):
            raise ValueError("X has no column to learn from: each is empty, constant, an identifier or free text.")
        features = _encode(columns, table)
        mean, scale = Standardizer.of(features.x, signed=True, weight=weight[:, None])
        # Dividing a feature that is 0 or 1 by its standard deviation would blow up a rare level.
        standardizer = Standardizer(mean, scale.where(~indicators, 0.5 * scale.sign()))
        encoder = cls(columns, standardizer)
        return encoder, encoder._with_x(features, standardizer.for_fitting(features.x))

    def _with_x(self, features: Features, x: Tensor) -> Features:
        """Return the features once they are standardised to `x`."""
        firsts = self.firsts
        unknown = features.unknown
        if (is_constant := self.constant_columns).any():
            has_moved = ~features.x[:, firsts].isclose(self.standardizer.mean[firsts], rtol=1e-6, atol=0)
            unknown = unknown | (is_constant & has_moved)
        return Features(x, unknown, x[:, firsts].where(features.cells.isnan(), features.cells))

    @property
    def long_columns(self) -> list[LongColumn]:
        """The categories with more than `LONG_LEVELS`."""
        categories = [(index, own) for index, own in enumerate(self.columns) if isinstance(own, CategoryColumn)]
        counts = {index: len(own.levels + own.pooled) for index, own in categories}
        return [
            LongColumn(index, count, self.owners == index) for index, count in counts.items() if count > LONG_LEVELS
        ]

    @cached_property
    def constant_columns(self) -> Tensor:
        """Which columns held one number. Any other number there is unknown."""
        varies = self.owners[self.standardizer.scale != 0].bincount(minlength=len(self.columns)) > 0
        return ~varies & (self.owners.bincount(minlength=len(self.columns)) > 0)

    @cached_property
    def owners(self) -> Tensor:
        """The index of the column that each feature comes from."""
        return torch.tensor([i for i, column in enumerate(self.columns) for _ in column.indicators], device=CPU)

    @cached_property
    def firsts(self) -> Tensor:
        """The index of each column's first feature. That of a column with none means nothing."""
        columns = torch.arange(len(self.columns), device=CPU)
        return torch.searchsorted(self.owners, columns).clamp(max=len(self.owners) - 1)

    def __call__(self, table: list[Values]) -> Features:
        return next(self.batches(table, len(table[0].array)))

    def batches(self, table: list[Values], step: int) -> Iterator[Features]:
        """Read a later table, with any error or warning at once, and return its features `step` rows at a time."""
        table = [column.read(values) for column, values in zip(self.columns, table)]

        def batch(start: int) -> Features:
            features = _encode(self.columns, [values.rows(slice(start, start + step)) for values in table])
            return self._with_x(features, self.standardizer(features.x))

        return map(batch, range(0, len(table[0].array), step))

    def to_state(self) -> State:
        columns = [(type(column).__name__, dict(vars(column))) for column in self.columns]
        return {"columns": columns, "standardizer": tuple(self.standardizer)}

    @classmethod
    def from_state(cls, state: State) -> "Encoder":
        return cls([COLUMNS[kind](**fields) for kind, fields in state["columns"]], Standardizer(*state["standardizer"]))

    def by_name(self, table: list[Values]) -> list[Values]:
        """Return a frame's columns in the order of the fit.

        A column that the fit left out need not be there, and a stored index may be new.
        """
        given = {values.name: values for values in table}
        names = {column.name for column in self.columns}
        faults = []
        if new := [values.name for values in table if values.name not in names and not values.is_stored_index]:
            faults.append(f"has the new columns {new[:8]}")
        if missing := [column.name for column in self.columns if column.indicators and column.name not in given]:
            faults.append(f"lacks the columns {missing[:8]}")
        if faults:
            raise ValueError(
                f"The feature names should match those that were passed during fit, but X {' and '.join(faults)}. "
                "Rename its columns, or select those of feature_names_in_."
            )
        return [given.get(column.name, table[0]) for column in self.columns]


def _tally(table: list[Values], weight: Tensor, y: Targets | None) -> Tally:
    """Return how much the rows count, which is the same for a weight of 2 and a row given twice.

    Neither may hide that a column is an identifier. So where a column of mostly distinct numbers shows that equal rows
    are copies, they are one measurement.
    """
    tally = Tally(weight.numpy(), weight.clamp(min=1).numpy())
    if y is None:
        return tally
    codes = np.column_stack([_codes(values) for values in table])
    first, rows, has_replicates = merge(torch.from_numpy(codes).double(), y)
    distinct_numbers = [own.max() + 1 for own, values in zip(codes.T, table) if values.array.dtype != object]
    if has_replicates or 2 * max(distinct_numbers, default=0) <= len(first):
        return tally
    return tally._replace(separate=1 / rows.bincount()[rows].numpy())


def _codes(values: Values) -> np.ndarray:
    """Return the number of each cell among the column's distinct values."""
    if values.array.dtype != object:
        return np.unique(values.array, return_inverse=True)[1]
    codes: dict[str, int] = {}
    return np.array([codes.setdefault(level, len(codes)) for level in values.array.tolist()])


def _encode(columns: Sequence[Column], table: list[Values]) -> Features:
    rows = len(table[0].array)
    width = sum(len(column.indicators) for column in columns)
    check_memory(32 * rows * width, CPU, f"A table of {rows:,} rows and {width:,} features", "Pass fewer rows.")
    parts = zip(*(column.encode(values) for column, values in zip(columns, table)))
    return Features(*(torch.from_numpy(np.column_stack(part)) for part in parts))
