"""The training rows of one process as one table, sorted by group, and the checks of their links."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from laplacebnn.core.errors import warn
from laplacebnn.core.memory import check_memory
from laplacebnn.data.base import BaseData
from laplacebnn.data.batch import concatenate, row_shapes
from laplacebnn.data.graphs import Graph
from laplacebnn.data.inputs import Inputs
from laplacebnn.data.labels import in_order_of_rows
from laplacebnn.data.targets import Targets
from laplacebnn.model.problem import Problem

#: A fit holds about this many copies of the rows' Jacobian.
WORKING_COPIES = 6


@dataclass(frozen=True, eq=False)
class Rows:
    """This process's n rows, in G groups. Without a `group` they are one group, with no label.

    Attributes
    ----------
    x : Inputs
    y : Targets
        In float64, on the CPU.
    starts : ndarray [G + 1]
        Where each group's rows start, and then n.
    labels : list
    position : ndarray [n, D] or None
    covariance : ndarray [n, n] or None
    data : BaseData
        The rows of all processes, through which sums are shared.
    places : ndarray [n]
        Where each row stood as it was given.
    """

    x: Inputs
    y: Targets
    starts: ndarray
    labels: list[Any]
    position: ndarray | None
    covariance: ndarray | None
    data: BaseData
    places: ndarray

    @cached_property
    def groups(self) -> ndarray:
        """The group of each row, [n]."""
        return group_of_rows(self.starts)

    def total(self, *values: Any) -> list[Any]:
        """Return the sum of each value over the processes."""
        return [sum(parts[1:], parts[0]) for parts in zip(*self.data.all_gather([values]))]

    def joined(self, *arrays: ndarray) -> list[ndarray]:
        """Return each array, concatenated over the processes."""
        return [np.concatenate(parts) for parts in zip(*self.data.all_gather([arrays]))]


def group_of_rows(starts: ndarray) -> ndarray:
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def group_sums(values: ndarray, starts: ndarray) -> ndarray:
    """Sum values [n, ...] over each group, none of which is empty."""
    return np.add.reduceat(values.T, starts[:-1], axis=-1).T


def gather_rows(problem: Problem) -> Rows:
    """Read a problem's linked rows. Groups are numbered as they first appear, so that their names change nothing."""
    data = problem.data
    _check_size(problem)
    batches = list(data.batches(data.rows))
    if not all(data.all_gather([bool(batches)])):
        raise ValueError("With a group, every process of a Shard needs some rows. Give each at least one whole group.")
    if isinstance(batches[0].x, Graph) or any(row_shapes(own) != row_shapes(batches[0]) for own in batches):
        raise ValueError("group, position and covariance need a table of rows of one shape, and not graphs.")
    batch = concatenate(batches)
    keeps_order = problem.network.rows_interact
    places = np.arange(len(batch.y))
    if batch.y.may_have_gaps and not keeps_order:
        kept = batch.y.row_weights.nonzero()[:, 0]
        batch = batch.take(kept)
        places = kept.cpu().numpy()
    assert batch.y.links is not None
    table = batch.y.links.table()
    codes = torch.zeros(len(batch.y), dtype=torch.int64, device="cpu") if table.group is None else table.group
    groups = in_order_of_rows(codes).numpy()
    starts = np.append(0, np.bincount(groups).cumsum())
    along = [] if table.position is None or keeps_order else [table.position.numpy()[:, 0]]
    order = np.lexsort([*along, groups])
    x, y = batch.take(torch.from_numpy(order).to(batch.y.device))
    rows = Rows(
        x,
        y.with_links(None).map(torch.Tensor.cpu).cast(torch.float64),
        starts,
        [table.labels[code] for code in codes.numpy()[order[starts[:-1]]]] if table.labels else [],
        None if table.position is None else table.position.numpy()[order],
        None if table.covariance is None else table.covariance.numpy()[np.ix_(order, order)],
        data,
        places[order],
    )
    _check_groups(data.all_gather([rows.labels]))
    return rows


def _check_size(problem: Problem) -> None:
    model = problem.model
    if problem.example_output.ndim != 2:
        raise ValueError("group, position and covariance need one row of outputs for each example.")
    outputs = problem.example_output.shape[1]
    rows = problem.data.rows / len(problem.data.all_gather([None]))
    needed = 8 * WORKING_COPIES * (model.dim + outputs) * (rows * outputs + model.dim)
    what = f"The Jacobian of {rows:,.0f} dependent rows by {model.dim:,} weights"
    check_memory(needed, torch.device("cpu"), what, "Restrict the model to fewer weights, or spread groups by Shard.")


def _check_groups(by_process: Sequence[list[Any]]) -> None:
    labels = [str(label) for own in by_process for label in own]
    if not labels and len(by_process) > 1:
        raise ValueError(
            "Without a group all rows depend on each other, so a Shard cannot divide them. Pass them whole."
        )
    if len(set(labels)) < len(labels):
        raise ValueError(
            f"The group {_first_repeat(labels)[0]!r} has rows on several processes. Keep each group whole on one."
        )
    if len(labels) == 1:
        raise ValueError(f"group has the one label {labels[0]!r} in all rows. Give two or more, or leave group out.")
    folded = [label.casefold() for label in labels]
    if len(set(folded)) < len(folded):
        first, second = _first_repeat(labels, str.casefold)
        warn(f"The labels {first!r} and {second!r} are taken as two groups. If they are one, spell them alike.")


def _first_repeat(labels: list[str], key: Any = str) -> tuple[str, str]:
    seen: dict[str, int] = {}
    index = next(index for index, label in enumerate(labels) if seen.setdefault(key(label), index) != index)
    return labels[seen[key(labels[index])]], labels[index]


def by_row(values: ndarray, groups: ndarray) -> ndarray:
    """Return the values [n, ...] of each row's group, given values [G, ...], in Fortran order."""
    return values.T.take(groups, axis=-1).T


def side_by_side(*columns: ndarray) -> ndarray:
    """Join arrays [n, C, ...] along their last axis, in Fortran order."""
    return np.concatenate(
        [own.T for own in columns], out=np.empty((sum(own.shape[2] for own in columns), *columns[0].T.shape[1:]))
    ).T
