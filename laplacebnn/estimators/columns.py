"""What is done with each column of a raw table: how it becomes numbers, or why it is left out."""

import datetime
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from laplacebnn.core.errors import warn
from laplacebnn.estimators.frames import DATE, Values, as_text, in_utc

#: A category with more levels than this pools any seen fewer than `RARE` times, and all beyond `MOST_LEVELS`.
FEW_LEVELS = 12
RARE = 3
MOST_LEVELS = 200
NUMBER_AS_TEXT = re.compile(r"\s*[-+−<>(]?\s*[$€£¥]?\s*[-+−]?[.,]?\d[\d.,' \u00a0]*([eE][-+]?\d+)?\s*[%$€£¥)]?\s*")  # noqa: RUF001
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T].+)?")
OTHER_DATE = re.compile(r"\d{1,4}([/-])(\d\d?|[A-Za-z]{3})\1\d{1,4}([ T].+)?|\d\d?\.\d\d?\.\d{4}( .+)?")
NAME_OF_IDENTIFIER = re.compile(r"(.*[_ .])?(?i:id)|.*[a-z]I[Dd]|Unnamed: 0")


class Encoded(NamedTuple):
    """A column's `features` [n, width], and which rows have a value that is `unknown` to the fit."""

    features: ndarray
    unknown: ndarray


@dataclass(frozen=True)
class Column:
    """The base class of what was learned about a column."""

    name: str

    @property
    def indicators(self) -> tuple[bool, ...]:
        """For each feature, whether it only takes the values 0 and 1."""
        return ()

    def encode(self, values: Values) -> Encoded:
        return Encoded(np.empty((len(values.array), 0)), np.zeros(len(values.array), dtype=bool))


@dataclass(frozen=True)
class LeftOutColumn(Column):
    reason: str

    def __str__(self) -> str:
        return f"left out: {self.reason}"


@dataclass(frozen=True)
class NumberColumn(Column):
    """Numbers. A hole takes the value `medians`, and sets a flag if the training rows had `holes`."""

    medians: tuple[float, ...]
    holes: int = 0
    description = "number"

    @classmethod
    def of(cls, values: Values) -> "NumberColumn":
        holes = values.holes
        medians = np.median(cls._numbers(values)[~holes], axis=0)
        return cls(values.name, tuple(medians.tolist()), int(holes.sum()))

    @staticmethod
    def _numbers(values: Values) -> ndarray:
        if values.array.dtype.kind == "f":
            return values.array[:, None]
        if values.is_declared_category or values.holes.all():
            try:
                return np.where(values.holes, "nan", values.array.astype(str)).astype(float)[:, None]
            except ValueError:
                pass
        present = list(map(str, values.array[~values.holes]))
        example = next((item for item in present if not NUMBER_AS_TEXT.fullmatch(item)), present[0])
        raise ValueError(f"Column {values.name!r} of X held numbers in fit, but now holds {example!r}. Convert it.")

    @property
    def indicators(self) -> tuple[bool, ...]:
        return (False,) * len(self.medians) + (True,) * (self.holes > 0)

    def encode(self, values: Values) -> Encoded:
        holes = values.holes
        features = np.where(holes[:, None], self.medians, self._numbers(values))
        if self.holes:
            features = np.column_stack([features, holes])
        return Encoded(features, holes & (self.holes < RARE))

    def __str__(self) -> str:
        return self.description + (f"; {self.holes:,} missing, filled with the median and flagged" * (self.holes > 0))


@dataclass(frozen=True)
class DateColumn(NumberColumn):
    description = "date, as the time, the day of the year, the weekday and the hour"

    @staticmethod
    def _numbers(values: Values) -> ndarray:
        dates = _as_dates(values)
        day = np.timedelta64(1, "D")
        days = (dates - np.datetime64(0, "D")) / day
        day_of_year = (dates.astype("datetime64[D]") - dates.astype("datetime64[Y]")) / day
        hour = (dates - dates.astype("datetime64[D]")) / np.timedelta64(1, "h")
        return np.column_stack([days, day_of_year, (np.floor(days) + 3) % 7, hour])  # day 0 was a Thursday


def _as_dates(values: Values) -> ndarray:
    if values.array.dtype.kind == "M":
        return values.array
    try:
        dates = [None if hole else datetime.datetime.fromisoformat(x) for x, hole in zip(values.array, values.holes)]
    except (ValueError, TypeError) as error:
        raise ValueError(f"Column {values.name!r} of X holds dates, and something else: {error}.") from error
    return np.array([in_utc(date) for date in dates], dtype=DATE)


@dataclass(frozen=True)
class CategoryColumn(Column):
    """Categories, one-hot. A hole is the level "", and the `pooled` levels share a last feature.

    The levels are in the order of their first rows, so their names do not matter. An unknown level is given the mean
    of all rows, `shares`.
    """

    levels: tuple[str, ...]
    pooled: tuple[str, ...]
    shares: tuple[float, ...]

    @classmethod
    def of(cls, values: Values) -> "CategoryColumn":
        counts = Counter(values.array.tolist())
        least = RARE if len(counts) > FEW_LEVELS else 1
        common = {level for level, count in counts.most_common(MOST_LEVELS) if count >= least}
        levels = tuple(level for level in counts if level in common)
        pooled = tuple(level for level in counts if level not in common)
        totals = [counts[level] for level in levels] + [sum(counts[level] for level in pooled)] * bool(pooled)
        return cls(values.name, levels, pooled, tuple(total / len(values.array) for total in totals))

    @property
    def indicators(self) -> tuple[bool, ...]:
        return (True,) * (1 if len(self.shares) == 2 else len(self.shares))

    def encode(self, values: Values) -> Encoded:
        code_of = dict.fromkeys(self.pooled, len(self.levels)) | {level: i for i, level in enumerate(self.levels)}
        text = values.array if values.array.dtype == object else as_text(values.array.tolist())
        codes = np.array([code_of.get(level, -1) for level in text])
        features = np.where(codes[:, None] < 0, self.shares, codes[:, None] == np.arange(len(self.shares)))
        return Encoded(features[:, : len(self.indicators)], codes < 0)

    def __str__(self) -> str:
        known = [level for level in self.levels + self.pooled if level]
        text = f"category with {len(known):,} level" + "s" * (len(known) != 1)
        if self.pooled:
            text += f", of which {len(self.pooled):,} rare ones are pooled"
        return text + "; missing is a further level" * ("" in self.levels + self.pooled)


COLUMNS = {kind.__name__: kind for kind in (LeftOutColumn, NumberColumn, DateColumn, CategoryColumn)}


def choose_column(values: Values) -> Column:
    """Return the treatment that suits a column of training rows."""
    present = values.array[~values.holes]
    if not len(present):
        return LeftOutColumn(values.name, "empty")
    if present.dtype.kind == "M":
        return DateColumn.of(values)
    if present.dtype.kind == "f":
        is_named_so = NAME_OF_IDENTIFIER.fullmatch(values.name) and (present % 1 == 0).all()
        if is_named_so and len(np.unique(present)) == len(present) > FEW_LEVELS:
            return _identifier(values.name, int(present[0]))
        return NumberColumn.of(values)

    levels = list(dict.fromkeys(present.tolist()))
    if len(levels) == 1 and len(present) == len(values.array):
        return LeftOutColumn(values.name, "constant")
    if _share(ISO_DATE, levels) > 0.5:
        return DateColumn.of(values)
    if not values.is_declared_category:
        _check_not_misread(values.name, levels)
    if len(levels) > max(FEW_LEVELS, 0.5 * len(present)):
        return _identifier(values.name, levels[0])
    return CategoryColumn.of(values)


def _share(pattern: re.Pattern[str], levels: Sequence[str]) -> float:
    return sum(bool(pattern.fullmatch(level)) for level in levels) / len(levels)


def _identifier(name: str, example: object) -> LeftOutColumn:
    warn(
        f"Column {name!r} of X is left out. Most of its values differ, such as {str(example)[:40]!r}, so it looks like "
        "an identifier or free text. Drop it, or turn it into numbers or a few categories under another name."
    )
    return LeftOutColumn(name, "an identifier or free text")


def _check_not_misread(name: str, levels: list[str]) -> None:
    """Refuse text that plainly holds numbers or dates, and warn if it may."""
    if _share(OTHER_DATE, levels) > 0.9:
        raise ValueError(
            f"Column {name!r} of X holds dates as text, such as {levels[0]!r}, and the order of day and month is not "
            "certain. Parse them first, as with pandas.to_datetime."
        )
    share = _share(NUMBER_AS_TEXT, levels)
    if share < 0.5:
        return
    numerals = [level for level in levels if NUMBER_AS_TEXT.fullmatch(level)]
    others = [level for level in levels if not NUMBER_AS_TEXT.fullmatch(level)]
    found = f"Column {name!r} of X holds numbers as text, such as {numerals[0]!r}"
    found += f", beside {others[0]!r}" if others else ""
    remedy = "Convert it to numbers, with NaN where one is missing, or give it a categorical dtype."
    if share > 0.9 and len(levels) > FEW_LEVELS:
        raise ValueError(f"{found}. {remedy}")
    warn(f"{found}, and they are not taken as numbers. {remedy}")
