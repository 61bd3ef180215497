"""What is done with each column of a raw table: how it becomes numbers, or why it is left out."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy import ndarray

from laplacebnn.core.errors import warn
from laplacebnn.estimators.dates import DATE, as_dates, is_date, is_span_of_years, parse_date, why_uncertain
from laplacebnn.estimators.frames import UNNAMED_INDEX, Values
from laplacebnn.estimators.levels import WHOLE_NUMBER, as_levels, as_retyped

#: A category with more levels than this pools any seen fewer than `RARE` times, and all beyond `MOST_LEVELS`.
FEW_LEVELS = 12
RARE = 3
MOST_LEVELS = 200
#: Where each level gets an effect, a category with more than `MOST_LEVELS` has features only for those seen so often.
COMMON = 30
NUMBER_AS_TEXT = re.compile(r"\s*[-+−<>(]?\s*[$€£¥]?\s*[-+−]?[.,]?\d[\d.,' \u00a0]*([eE][-+]?\d+)?\s*[-%$€£¥)]?\s*")  # noqa: RUF001
ISO_DAY = re.compile(r"\d{4}-\d\d-\d\d([ T].+)?$")
NAME_OF_IDENTIFIER = re.compile(r"(.*[_ .])?(?i:id)|.*[a-z]I[Dd]|index|level_0|")


class Tally(NamedTuple):
    """How much each training row counts: its `weight`, and the number of `separate` measurements that it stands for."""

    weight: ndarray
    separate: ndarray

    @property
    def times_seen(self) -> ndarray:
        """The weights, of which none is below 1. Weights that add up to 1 would otherwise make every level rare."""
        return np.maximum(self.weight, 1)


class Encoded(NamedTuple):
    """A column's `features` [n, width], which rows are `unknown` to the fit, and their `levels`: NaN for a number."""

    features: ndarray
    unknown: ndarray
    levels: ndarray


@dataclass(frozen=True)
class Column:
    """The base class of what was learned about a column."""

    name: str

    @property
    def indicators(self) -> tuple[bool, ...]:
        """For each feature, whether it only takes the values 0 and 1."""
        return ()

    def read(self, values: Values) -> Values:
        """Return a later table's whole column in the terms of the fit, for `encode` to take any rows of."""
        return values

    def encode(self, values: Values) -> Encoded:
        rows = len(values.array)
        return Encoded(np.empty((rows, 0)), np.zeros(rows, dtype=bool), np.zeros(rows))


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
    def of(cls, values: Values, tally: Tally) -> Self:
        holes = values.holes
        medians = tuple(_median(numbers, tally.weight[~holes]) for numbers in cls._numbers(values)[~holes].T)
        return cls(values.name, medians, round(tally.times_seen[holes].sum()))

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
        retyped = {item: as_retyped(item) for item in set(present)}
        if all(map(WHOLE_NUMBER.fullmatch, retyped.values())) and not any("." in item for item in retyped):
            return np.array([[retyped.get(item, "nan")] for item in values.array], dtype=float)  # as True or 01
        example = next((item for item in present if not NUMBER_AS_TEXT.fullmatch(retyped[item])), present[0])
        raise ValueError(f"Column {values.name!r} of X held numbers in fit, but now holds {example!r}. Convert it.")

    @property
    def indicators(self) -> tuple[bool, ...]:
        return (False,) * len(self.medians) + (True,) * (self.holes > 0)

    def encode(self, values: Values) -> Encoded:
        holes = values.holes
        features = np.where(holes[:, None], self.medians, self._numbers(values))
        if self.holes:
            features = np.column_stack([features, holes])
        return Encoded(features, holes & (self.holes < RARE), np.full(len(holes), np.nan))

    def __str__(self) -> str:
        return self.description + (f"; {self.holes:,} missing, filled with the median and flagged" * (self.holes > 0))


def _median(numbers: ndarray, weight: ndarray) -> float:
    """Return the median that the numbers would have if each were repeated as often as its weight says."""
    order = numbers.argsort()
    shares = weight[order].cumsum() / weight.sum()
    lower, upper = numbers[order[shares.searchsorted([0.5 - 1e-10, 0.5 + 1e-10])]]
    return float(lower / 2 + upper / 2)


@dataclass(frozen=True)
class DateColumn(NumberColumn):
    """Dates. `has_zone` says whether the training rows had a time zone, and is None if a file did not record it."""

    has_zone: bool | None = None
    description = "date, as the time, the day of the year, the weekday and the hour"

    @classmethod
    def of(cls, values: Values, tally: Tally) -> Self:
        values = _parsed(values)
        return replace(super().of(values, tally), has_zone=values.has_zone)

    def read(self, values: Values) -> Values:
        values = _parsed(values)
        if self.has_zone not in (None, values.has_zone) and not values.holes.all():
            change = "a time zone in fit, but now has none" if self.has_zone else "no time zone in fit, but now has one"
            remedy = "Give it its zone" if self.has_zone else "Convert it to the fit's local time and drop the zone"
            raise ValueError(f"Column {self.name!r} of X had {change}. {remedy}, as with pandas' dt.tz_localize.")
        return values

    @staticmethod
    def _numbers(values: Values) -> ndarray:
        dates = _parsed(values).array
        day = np.timedelta64(1, "D")
        days = (dates - np.datetime64(0, "D")) / day
        day_of_year = (dates.astype("datetime64[D]") - dates.astype("datetime64[Y]")) / day
        hour = (dates - dates.astype("datetime64[D]")) / np.timedelta64(1, "h")
        return np.column_stack([days, day_of_year, (np.floor(days) + 3) % 7, hour])  # day 0 was a Thursday


def _parsed(values: Values) -> Values:
    """Return the column as dates."""
    if values.array.dtype.kind == "M":
        return values
    if values.holes.all():
        return Values(values.name, np.full(len(values.array), "NaT", dtype=DATE))
    try:
        if values.array.dtype != object:
            raise ValueError(f"it holds the number {values.array[~values.holes][0]:.15g}")
        parsed = {text: parse_date(text) for text in dict.fromkeys(values.array.tolist()) if text.strip()}
    except (ValueError, OverflowError) as error:
        raise ValueError(
            f"Column {values.name!r} of X cannot be read as dates: {error}. Parse it first, as with pandas.to_datetime."
        ) from error
    dates, has_zone = as_dates(values.name, [parsed.get(text) for text in values.array])
    return Values(values.name, dates, has_zone=has_zone)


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
    def of(cls, values: Values, tally: Tally, has_effects: bool = False) -> Self:
        counts = _totals(values, tally.times_seen)
        least = COMMON if len(counts) > MOST_LEVELS and has_effects else RARE if len(counts) > FEW_LEVELS else 1
        common = {level for level, count in counts.most_common(MOST_LEVELS) if count >= least}
        levels = tuple(level for level in counts if level in common)
        pooled = tuple(level for level in counts if level not in common)
        weights = _totals(values, tally.weight)
        totals = [weights[level] for level in levels] + [sum(weights[level] for level in pooled)] * bool(pooled)
        return cls(values.name, levels, pooled, tuple(total / weights.total() for total in totals))

    @property
    def indicators(self) -> tuple[bool, ...]:
        return (True,) * (1 if len(self.shares) == 2 else len(self.shares))

    def read(self, values: Values) -> Values:
        known = dict.fromkeys(self.levels + self.pooled)
        text = as_levels(values, list(known))
        unseen = [level for level in text if level not in known and level.strip()]
        if 2 * len(unseen) > len(text):
            warn(
                f"Column {self.name!r} of X holds levels that the fit never saw in {len(unseen):,} of {len(text):,} "
                f"rows, such as {unseen[0][:40]!r}, where the fit had {next(filter(None, known))[:40]!r}. They are "
                "predicted as an average level, with a wider error bar. Check how the column is spelled."
            )
        return Values(values.name, np.array(text, dtype=object))

    def encode(self, values: Values) -> Encoded:
        code_of = {level: index for index, level in enumerate(self.levels + self.pooled)}
        codes = np.array([code_of.get(level, -1) for level in values.text])
        one_hot = codes.clip(max=len(self.levels))[:, None] == np.arange(len(self.shares))
        features = np.where(codes[:, None] < 0, self.shares, one_hot)
        return Encoded(features[:, : len(self.indicators)], codes < 0, codes.astype(float))

    def __str__(self) -> str:
        known = [level for level in self.levels + self.pooled if level]
        text = f"category with {len(known):,} level" + "s" * (len(known) != 1)
        if self.pooled:
            text += f", of which {len(self.pooled):,} rare ones are pooled"
        return text + "; missing is a further level" * ("" in self.levels + self.pooled)


def _totals(values: Values, weight: ndarray) -> Counter[str]:
    """Return the weight of each level, in the order of their first rows."""
    totals: Counter[str] = Counter()
    for level, own in zip(values.text.tolist(), weight.tolist()):
        totals[level] += own
    return totals


COLUMNS = {kind.__name__: kind for kind in (LeftOutColumn, NumberColumn, DateColumn, CategoryColumn)}


def choose_column(values: Values, tally: Tally | None = None, has_effects: bool = False) -> Column:
    """Return the treatment that suits a column of training rows. Without a `tally`, each counts once.

    `has_effects` says that the fit will give each pooled level an effect of its own.
    """
    tally = tally or Tally(*np.ones((2, len(values.array))))
    if values.is_stored_index:
        return _stored_index(values.name)
    present = values.array[~values.holes]
    if not len(present):
        return LeftOutColumn(values.name, "empty")
    if present.dtype.kind == "M":
        return DateColumn.of(values, tally)
    separate = round(tally.separate[~values.holes].sum())
    if present.dtype.kind == "f":
        is_named_so = NAME_OF_IDENTIFIER.fullmatch(values.name) and (present % 1 == 0).all()
        if is_named_so and (count := len(np.unique(present))) > FEW_LEVELS:
            if count == separate:
                return _identifier(values.name, int(present[0]))
            if count <= 0.5 * separate and values.name not in ("index", "level_0", ""):
                return CategoryColumn.of(values, tally, has_effects)
        return NumberColumn.of(values, tally)

    levels = list(dict.fromkeys(present.tolist()))
    if len(levels) == 1 and len(present) == len(values.array):
        return LeftOutColumn(values.name, "constant")
    # A categorical dtype is the way to keep months or quarters as labels.
    is_a_date = ISO_DAY.match if values.is_declared_category else is_date
    if _share(is_a_date, levels) > 0.5 and not all(map(is_span_of_years, levels)):
        return DateColumn.of(values, tally)
    if not values.is_declared_category:
        _check_not_misread(values.name, levels)
    if len(levels) > max(FEW_LEVELS, 0.5 * separate):
        return _identifier(values.name, levels[0])
    return CategoryColumn.of(values, tally, has_effects)


def _share(test: Callable[[str], object], levels: Sequence[str]) -> float:
    """Return the share of the levels that pass the test, going by an even sample of a thousand or more."""
    sample = levels[:: max(1, len(levels) // 1000)]
    return sum(bool(test(level)) for level in sample) / len(sample)


def _stored_index(name: str) -> LeftOutColumn:
    if not UNNAMED_INDEX.fullmatch(name):
        warn(f"Column {name!r} of X is left out, since it is a stored pandas index. Drop it, or rename it to use it.")
    return LeftOutColumn(name, "a stored pandas index")


def _identifier(name: str, example: object) -> LeftOutColumn:
    warn(
        f"Column {name!r} of X is left out. Most of its values differ, such as {str(example)[:40]!r}, so it looks like "
        "an identifier or free text. Drop it, or turn it into numbers or a few categories under another name."
    )
    return LeftOutColumn(name, "an identifier or free text")


def _check_not_misread(name: str, levels: list[str]) -> None:
    """Refuse text that plainly holds numbers or dates, and warn if it may."""
    if _share(why_uncertain, levels) > 0 and _share(lambda text: why_uncertain(text) or is_date(text), levels) > 0.9:
        example = next(filter(why_uncertain, levels))
        raise ValueError(
            f"Column {name!r} of X holds dates as text, such as {example!r}, and {why_uncertain(example)}. Parse them "
            "first, as with pandas.to_datetime, or give the column a categorical dtype if they are labels."
        )
    share = _share(NUMBER_AS_TEXT.fullmatch, levels)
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
