"""From a user's table to the standardised features that the networks take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from laplacebnn.core.devices import CPU
from laplacebnn.core.memory import check_memory
from laplacebnn.core.saving.serialize import State
from laplacebnn.estimators.columns import COLUMNS, Column, choose_column
from laplacebnn.estimators.frames import Values
from laplacebnn.estimators.preprocessing import Standardizer


class Features(NamedTuple):
    """A table's features `x` [n, D], and which of its cells [n, columns] are `unknown` to the fit."""

    x: Tensor
    unknown: Tensor


@dataclass(frozen=True)
class Encoder:
    """The treatment of each column, and the standardisation of the features that they give."""

    columns: Sequence[Column]
    standardizer: Standardizer

    @classmethod
    def fit(cls, table: list[Values], weight: Tensor) -> tuple["Encoder", Tensor]:
        """Return the encoder of these training rows, and their features on the standardizer's grid."""
        columns = [choose_column(values) for values in table]
        indicators = torch.tensor([flag for column in columns for flag in column.indicators], device=CPU)
        if not len(indicators):
            raise ValueError("X has no column to learn from: each is empty, constant, an identifier or free text.")
        features = _encode(columns, table).x
        mean, scale = Standardizer.of(features, signed=True, weight=weight[:, None])
        # Dividing a feature that is 0 or 1 by its standard deviation would blow up a rare level.
        standardizer = Standardizer(mean, scale.where(~indicators, 0.5 * scale.sign()))
        return cls(columns, standardizer), standardizer.for_fitting(features)

    @property
    def owners(self) -> Tensor:
        """The index of the column that each feature comes from."""
        return torch.tensor([i for i, column in enumerate(self.columns) for _ in column.indicators], device=CPU)

    def __call__(self, table: list[Values]) -> Features:
        features, unknown = _encode(self.columns, table)
        return Features(self.standardizer(features), unknown)

    def to_state(self) -> State:
        columns = [(type(column).__name__, dict(vars(column))) for column in self.columns]
        return {"columns": columns, "standardizer": tuple(self.standardizer)}

    @classmethod
    def from_state(cls, state: State) -> "Encoder":
        return cls([COLUMNS[kind](**fields) for kind, fields in state["columns"]], Standardizer(*state["standardizer"]))

    def by_name(self, table: list[Values]) -> list[Values]:
        """Return a frame's columns in the order of the fit. A column that the fit left out need not be there."""
        given = {values.name: values for values in table}
        names = {column.name for column in self.columns}
        faults = []
        if new := [name for name in given if name not in names]:
            faults.append(f"has the new columns {new[:8]}")
        if missing := [column.name for column in self.columns if column.indicators and column.name not in given]:
            faults.append(f"lacks the columns {missing[:8]}")
        if faults:
            raise ValueError(
                f"The feature names should match those that were passed during fit, but X {' and '.join(faults)}. "
                "Rename its columns, or select those of feature_names_in_."
            )
        return [given.get(column.name, table[0]) for column in self.columns]


def _encode(columns: Sequence[Column], table: list[Values]) -> Features:
    rows = len(table[0].array)
    width = sum(len(column.indicators) for column in columns)
    check_memory(32 * rows * width, CPU, f"A table of {rows:,} rows and {width:,} features", "Pass fewer rows.")
    features, unknown = zip(*(column.encode(values) for column, values in zip(columns, table)))
    return Features(torch.from_numpy(np.hstack(features)), torch.from_numpy(np.column_stack(unknown)))
