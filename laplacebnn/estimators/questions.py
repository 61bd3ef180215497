"""Effects and totals of an estimator, on the columns of a raw table."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from laplacebnn.core.devices import CPU, on_cpu
from laplacebnn.core.memory import batch_rows
from laplacebnn.core.messages import abridged
from laplacebnn.data.labels import read_labels
from laplacebnn.estimators.columns import CategoryColumn, Column, DateColumn
from laplacebnn.estimators.dates import DATE
from laplacebnn.estimators.deep import DeepMembers
from laplacebnn.estimators.deep_network import MEMBERS, WIDTH
from laplacebnn.estimators.encoder import Encoder, Features
from laplacebnn.estimators.frames import Values, read_columns
from laplacebnn.estimators.groups import is_identifier
from laplacebnn.estimators.levels import as_levels
from laplacebnn.estimators.new_groups import NewGroups, anonymous
from laplacebnn.estimators.relevance import novelty
from laplacebnn.estimators.stack import Stack
from laplacebnn.likelihoods.general.mixture import OutputMixture
from laplacebnn.prediction.sums import Gaussians, Pull, Question, Sum, Term
from laplacebnn.questions.asked import Asked, Varied, days_as_dates, find_column, read_known, read_number

#: The deep networks are rough in each number, so a slope is taken over this many standard deviations on each side.
SLOPE_STEP = 0.1
#: A last layer knows how sure a function's level is, but a column's effect is shaped by the layers below it too. Only
#: the deep members' disagreement shows that, and they share most of their rows. So it counts this many times.
DISAGREEMENT = 3.0


class StackSum:
    """Adds up a question's terms under one stack. Its rows have these `groups` [N], which matter if they are new."""

    def __init__(self, stack: Stack, question: Question, groups: Tensor) -> None:
        self._stack = stack
        self._groups = groups
        self._of_targets = question.of_targets
        self._sums = [Sum(question, kind.count) for kind in stack.mixture.members]
        self._by_group: list[Tensor] = []
        self._shared = len(stack.effects.on_outputs.flatten()) + stack.scale.outputs
        self.has_rows = False

    def add(self, features: Features, newness: Tensor, term: Term) -> None:
        stack = self._stack
        variances = newness.square() @ stack.effects.on_outputs
        series = getattr(stack.scale, "series", None)
        is_new_series = 0 * newness[:, :1] if series is None else series.at(features.cells)[2].double()

        def finish(mixture: OutputMixture, rows: slice) -> OutputMixture:
            return stack.in_user_units(mixture.widened(variances[rows]), features.cells[rows])

        def with_novelty(pull: Pull, slopes: Tensor) -> Tensor:
            """All rows share the slope of each column beyond its range, and the level of a new series."""
            by_column = (newness.T @ slopes * stack.effects.on_outputs.sqrt()).flatten(2)
            return torch.cat([pull(slopes), by_column, (is_new_series * slopes).sum(2)], 2)

        for index, (kind, own) in enumerate(zip(stack.mixture.members, self._sums)):
            mixture, pull = kind.tangent(features)
            stds = own.add(mixture, term, partial(with_novelty, pull), finish)
            if not self.has_rows:
                self._by_group.append(stds.new_zeros(len(stds), int(self._groups.max()) + 1, stds.shape[2]))
            self._by_group[index].index_add_(1, self._groups[term.rows], stds)
        self.has_rows = True

    def result(self) -> Gaussians:
        """Return a component for each kind of member."""
        sharing = self._stack.sharing
        parts = []
        for kind, own, by_group in zip(self._stack.mixture.members, self._sums, self._by_group):
            own.noise = own.noise.lerp(by_group.square().sum(1), sharing.correlation)
            is_deep_effect = isinstance(kind, DeepMembers) and not self._of_targets
            parts.append(own.result(partial(self._solve, kind)).merged(DISAGREEMENT if is_deep_effect else 1))
        return Gaussians.mixed(parts, self._stack.mixture.weights)

    def _solve(self, kind: Any, gradients: Tensor) -> Tensor:
        own, shared = gradients[..., : -self._shared], gradients[..., -self._shared :]
        solved = self._stack.sharing.design_effect * kind.solve(own)
        return torch.cat([solved, kind.calibration.variance_factor * shared], 2)


class AskedTable(Asked):
    """An estimator's parts, with the columns of X in the order of the fit."""

    @on_cpu()
    def __init__(
        self,
        X: Any,
        table: list[Values],
        options: dict[str, Any],
        encoder: Encoder,
        stack: Stack,
        groups: NewGroups | None,
        ranges: tuple[Tensor, Tensor] | None,
    ) -> None:
        if options["position"] is not None or (groups is None and options["group"] is not None):
            name = "group" if options["position"] is None else "position"
            raise ValueError(f"This estimator's fit had no {name}, so it cannot predict by one. Leave {name} out.")
        self.x = [column.read(values) for column, values in zip(encoder.columns, table)]
        rows = len(table[0].array)
        self.known = read_known(X, rows, options | {"group": None})
        stack.scale.likelihood.given(self.known[:1])
        self._encoder = encoder
        self._stack = stack
        self._groups = groups
        self._ranges = ranges
        self._key = groups.known.columns if groups and groups.known else ()
        if options["group"] is not None:
            self._codes = read_labels(options["group"], rows)[1]
        else:
            self._codes = _codes([self.x[index] for index in self._key], rows)

    def sums(self, question: Question) -> Gaussians:
        groups = self._groups
        return self._sums(question, groups.is_new if groups and groups.known else partial(_all, False))

    @on_cpu()
    def _sums(self, question: Question, is_new: Callable[[Features], Tensor]) -> Gaussians:
        stacks = [self._stack, *([self._groups.stack] if self._groups and self._groups.stack else [])]
        sums = [StackSum(stack, question, self._codes) for stack in stacks]
        for part in self._batches(question):
            new = is_new(part.x)
            for own, rows in zip(sums, (~new, new)):
                if rows.any():  # the other stack's rows have no weight here
                    features = part.x if own is sums[0] else anonymous(part.x, self._encoder, self._key)
                    newness = novelty(features, self._encoder.owners, self._ranges)
                    own.add(features, newness, part._replace(weights=part.weights * rows))
        first, *second = [own.result() for own in sums if own.has_rows]
        return first.plus(*second) if second else first

    def _batches(self, question: Question) -> Iterator[Term]:
        width = 4 * len(self._encoder.owners) + 4 * MEMBERS * WIDTH + 256 * self._stack.scale.outputs**2
        if self._stack.evidence is not None:
            width += self._stack.scale.outputs * self._stack.evidence.posteriors[0].model.dim
        for term in question.terms():
            yield from term.in_batches(self._encoder.batches(term.x, batch_rows(width, CPU)), lambda own: len(own.x))

    @on_cpu()
    def varied(self, column: Any) -> Varied:
        columns = self._encoder.columns
        index = find_column(column, [own.name for own in columns], len(columns))
        own = columns[index]
        if not own.indicators or self._encoder.constant_columns[index]:
            reason = "constant" if own.indicators else own
            raise ValueError(f"The fit learned nothing of the column {own.name!r}, which was {reason}.")
        given = self.x[index]
        is_category = isinstance(own, CategoryColumn)
        is_date = isinstance(own, DateColumn)
        values = given.array if is_category else _as_numbers(own, given)

        def replaced(rows: slice, values: ndarray) -> list[Values]:
            changed = Values(
                own.name, days_as_dates(values).astype(DATE) if is_date else values, has_zone=given.has_zone
            )
            return [changed if place == index else other.rows(rows) for place, other in enumerate(self.x)]

        # What is the same throughout a group can be learned only from whole groups.
        is_name = index in self._key and is_identifier(own)
        is_trait = bool(self._key) and not is_name and _is_constant_in(self._codes, given)
        sums = partial(self._sums, is_new=partial(_all, is_trait))
        spread = abs(float(self._encoder.standardizer.scale[self._encoder.owners == index][0]))
        step = None if is_category else _step(values, spread, is_date)
        return Varied(own.name, values, partial(_read, own), replaced, sums, self.known, step, is_date=is_date)


def _as_numbers(column: Column, values: Values) -> ndarray:
    """Return a column's numbers, or its dates as days since 1970, with NaN for a hole."""
    return np.where(values.holes, np.nan, column.encode(values).features[:, 0])


def _all(value: bool, features: Features) -> Tensor:
    return torch.full((len(features.x),), value)


def _codes(columns: list[Values], rows: int) -> Tensor:
    """Return a number [rows] for each combination of the columns' values."""
    parts = [np.unique(values.array, return_inverse=True)[1] for values in columns]
    return torch.from_numpy(np.unique([np.zeros(rows, dtype=int), *parts], axis=1, return_inverse=True)[1].ravel())


def _is_constant_in(groups: Tensor, values: Values) -> bool:
    return _codes([values, Values("", groups.numpy())], len(groups)).max() == groups.unique().numel() - 1


def _step(values: ndarray, spread: float, is_date: bool) -> float:
    """Return a slope's step. Among a few recurring values it reaches the next one, and for dates keeps the weekday."""
    step = SLOPE_STEP * spread
    distinct = np.unique(values[~np.isnan(values)])
    if 2 <= len(distinct) <= len(values) / 2:
        step = max(step, float(np.median(np.diff(distinct))))
    unit = 7 if spread > 14 else 1
    return unit * max(1, round(step / unit)) if is_date and spread > 2 else step


def _read(column: Column, value: Any) -> Any:
    """Return one of the user's values as `Varied` holds it."""
    if not isinstance(column, CategoryColumn | DateColumn):
        return read_number(value, column.name)
    given = read_columns(np.array([[value]], dtype=object))[0]._replace(name=column.name)
    if isinstance(column, DateColumn):
        return read_number(_as_numbers(column, column.read(given))[0], column.name)
    known = column.levels + column.pooled
    (level,) = as_levels(given, known)
    if level not in known:
        raise ValueError(f"{column.name!r} has no level {value!r}. Its levels are {abridged(map(repr, known))}.")
    return level
