"""What ties rows to each other: their groups, their positions, and any known covariance of their errors."""

import datetime
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from laplacebnn.core.devices import CPU
from laplacebnn.data.inputs import as_tensor
from laplacebnn.data.labels import merged_labels, read_labels
from laplacebnn.data.target_options import refuse

LINKS = ("group", "position", "covariance")


class LinkTable(NamedTuple):
    """The links of the N rows of one `Targets`, on the CPU.

    Attributes
    ----------
    identity : str
        It is the same in a copy, such as a loader's worker makes.
    labels : tuple
    group : Tensor [N] or None
        Indices into `labels`.
    position : Tensor [N, D] or None
    covariance : Tensor [N, N] or None
    """

    identity: str
    labels: tuple[Any, ...]
    group: Tensor | None
    position: Tensor | None
    covariance: Tensor | None

    @classmethod
    def read(cls, rows: int, group: Any, position: Any, covariance: Any = None) -> "LinkTable":
        labels, codes = ((), None) if group is None else read_labels(group, rows)
        position = None if position is None else _read_position(position, rows)
        covariance = None if covariance is None else _read_covariance(covariance, rows)
        return cls(uuid.uuid4().hex, labels, codes, position, covariance)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in LINKS if getattr(self, name) is not None)

    @property
    def size(self) -> int:
        return len(getattr(self, self.names[0]))


class Links(NamedTuple):
    """The links of some rows, as each one's index `rows` [n, 1, ...] into the `tables`, laid end to end.

    So selecting rows copies no covariance, and two selections that are joined again keep the covariance between them.
    """

    tables: tuple[LinkTable, ...]
    rows: Tensor

    @property
    def names(self) -> tuple[str, ...]:
        """Which of `LINKS` were given."""
        return self.tables[0].names

    def map(self, function: Callable[[Tensor], Tensor]) -> "Links":
        return self._replace(rows=function(self.rows))

    def table(self, names: Sequence[str] = LINKS) -> LinkTable:
        """Return these links of these very rows, in their order. Rows from different tables have no covariance."""
        rows = self.rows.reshape(self.rows.shape[:1].numel(), -1)[:, 0].cpu()
        tables: Any = self.tables
        wanted = set(names) & set(self.names)
        labels: tuple[Any, ...] = ()
        group = position = covariance = None
        if "group" in wanted:
            labels, merged = merged_labels([label for table in tables for label in table.labels])
            firsts = np.cumsum([0, *(len(table.labels) for table in tables)]).tolist()
            group = torch.from_numpy(merged)[torch.cat([own.group + first for own, first in zip(tables, firsts)])[rows]]
        if "position" in wanted:
            position = torch.cat([table.position for table in tables])[rows]
        if "covariance" in wanted:
            covariance = torch.block_diag(*(table.covariance for table in tables))[rows][:, rows]
        return LinkTable("", labels, group, position, covariance)


def join_links(parts: Sequence[Links | None]) -> Links | None:
    """Concatenate links along their rows."""
    if all(part is None for part in parts):
        return None
    present = [part for part in parts if part is not None]
    if len(present) < len(parts) or len({part.names for part in present}) > 1:
        raise ValueError("Only some batches have a group, a position or a covariance. Give all of them the same ones.")
    tables = {table.identity: table for part in present for table in part.tables}
    firsts = dict(zip(tables, np.cumsum([0, *(table.size for table in tables.values())]).tolist()))
    rows = []
    for part in present:
        ends = part.rows.new_tensor([table.size for table in part.tables]).cumsum(0)
        shifts = part.rows.new_tensor([firsts[table.identity] + table.size for table in part.tables]) - ends
        rows.append(part.rows + shifts[torch.searchsorted(ends, part.rows.contiguous(), right=True)])
    return Links(tuple(tables.values()), torch.cat(rows))


def _read_position(value: Any, rows: int) -> Tensor:
    """Return positions [rows, D] in float64. Dates and durations become days."""
    if not isinstance(value, Tensor):
        value = _in_days(value)
    position = as_tensor([value] if np.ndim(value) == 0 else value, "position").detach()
    if len(position) != rows or position.ndim > 2:
        raise ValueError(f"position has shape {tuple(position.shape)}, but must be ({rows},) or ({rows}, dimensions).")
    position = position.to(CPU, torch.float64, copy=True).reshape(rows, -1)
    refuse(~position.isfinite(), "position is NaN or infinite at {}. Give it a value, or drop that row.")
    return position


def _in_days(value: Any) -> Any:
    array = np.asarray(value)
    if array.dtype == object and array.size and isinstance(array.flat[0], datetime.date):
        array = array.astype("datetime64[us]")
    if array.dtype.kind not in "mM":
        return value
    return (array - np.datetime64("1970-01-01") if array.dtype.kind == "M" else array) / np.timedelta64(1, "D")


def _read_covariance(value: Any, rows: int) -> Tensor:
    given = as_tensor(value, "covariance").detach()
    if given.shape != (rows, rows):
        raise ValueError(
            f"covariance has shape {tuple(given.shape)}, but must be ({rows}, {rows}). For a diagonal, give sigma."
        )
    covariance = given.to(CPU, torch.float64)
    refuse(~covariance.isfinite(), "covariance is NaN or infinite at {}. Give it a value, or drop that row.")
    scale = covariance.diagonal().abs().sqrt()
    refuse((covariance - covariance.T).abs() > 1e-5 * scale * scale[:, None], "covariance is not symmetric at {}.")
    covariance = (covariance + covariance.T) / 2
    if failed_at := int(torch.linalg.cholesky_ex(covariance).info):
        raise ValueError(
            f"covariance is not positive definite, from row {failed_at - 1} on. Check that it holds variances and "
            "covariances, and that no row repeats another."
        )
    return covariance
