"""Reading the columns of a pandas, polars or pyarrow table, or of an array, into one plain form."""

import datetime
import numbers
import re
from collections import Counter
from decimal import Decimal
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from numpy import ndarray
from sklearn.utils.validation import check_array
from torch import Tensor

from laplacebnn.core.arrays import as_masked, check_no_unit, has_mask
from laplacebnn.data.inputs import column_names
from laplacebnn.estimators.dates import DATE, as_dates

#: What pyarrow and parquet call an index that had no name, and what pandas calls one that it finds in a CSV file.
UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
INDEX_IN_CSV = re.compile(r"Unnamed: 0(\.\d+)*")


class Values(NamedTuple):
    """One column of the user's table.

    Attributes
    ----------
    array : ndarray
        Floats with NaN for a hole, dates with NaT, or strings in an array of objects with "".
    is_declared_category : bool
        Whether the column's own dtype says that it holds categories.
    has_zone : bool
        Whether the dates had a time zone, from which they were converted to UTC.
    is_stored_index : bool
        Whether the column was the index of a pandas frame.
    labels : ndarray or None
        The names of the periods whose starts are the dates.
    """

    name: str
    array: ndarray
    is_declared_category: bool = False
    has_zone: bool = False
    is_stored_index: bool = False
    labels: ndarray | None = None

    @property
    def holes(self) -> ndarray:
        return self.array == "" if self.array.dtype == object else np.isnan(self.array)

    @property
    def text(self) -> ndarray:
        """The cells as the levels of a category."""
        if self.labels is not None:
            return self.labels
        return self.array if self.array.dtype == object else as_text(self.array.tolist())

    def rows(self, index: ndarray | slice) -> "Values":
        return self._replace(array=self.array[index], labels=None if self.labels is None else self.labels[index])


def read_columns(X: Any, min_rows: int = 1) -> list[Values]:
    """Return the columns of a data frame or a two-dimensional array. An array's are named x0, x1 and so on."""
    check_no_unit(X, "X")
    if hasattr(type(X), "colnames"):  # astropy's Table, which narwhals does not read
        X = X.to_pandas(index=False)
    names = column_names(X)
    if names is None:
        table = _as_array(X, min_rows)
        return [_of_array(f"x{index}", column) for index, column in enumerate(table.T)]
    for index, name in enumerate(X.columns if hasattr(X, "iloc") else ()):
        if is_missing(name):
            raise ValueError(f"Column {index} of X, counted from 0, has no name. Name it, or drop it.")
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"X has {count} columns named {name!r}. Rename or drop all but one.")
    is_pandas = hasattr(X, "iloc")
    frame = X if is_pandas else nw.from_native(X, eager_only=True)
    if len(frame) < min_rows or not names:
        raise ValueError(f"X has {len(frame)} sample(s) and {len(names)} column(s), which is too few.")
    indexes = _stored_indexes(X, names)
    if is_pandas:
        columns = map(_of_pandas_series, names, (series for _, series in X.items()))
    else:
        columns = map(_of_series, names, frame.iter_columns())
    return [values._replace(is_stored_index=True) if values.name in indexes else values for values in columns]


def _stored_indexes(X: Any, names: tuple[str, ...]) -> list[Any]:
    """Return the names of the columns that were a pandas index, by the name or by a pyarrow table's record."""
    record = getattr(X.schema, "pandas_metadata", None) if hasattr(type(X), "schema") else None
    by_name = [name for name in names if UNNAMED_INDEX.fullmatch(name) or INDEX_IN_CSV.fullmatch(name)]
    return by_name + (record or {}).get("index_columns", [])


def _as_array(X: Any, min_rows: int) -> ndarray:
    if type(X) is ndarray and X.dtype.kind == "f" and X.ndim == 2 and X.size and len(X) >= min_rows:
        return X  # as `check_array` would, in far longer
    X = as_masked(X)
    if isinstance(X, Tensor):
        X = X.detach().cpu().double().numpy()
    elif isinstance(X, list | tuple):
        X = np.ma.array(list(map(as_masked, X))) if any(map(has_mask, X)) else np.array(X, dtype=object)
    table = check_array(X, dtype=None, ensure_all_finite=False, ensure_min_samples=min_rows, input_name="X")
    if np.ma.is_masked(X):
        table = table.astype(object)
        table[np.ma.getmaskarray(X)] = None
    return table


def _of_pandas_series(name: str, series: Any) -> Values:
    """Read plain numbers and text as they are. On a few rows, pandas' operations take longer than the networks."""
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf":
        return _of_array(name, series.to_numpy())
    if series.dtype.name in ("str", "string"):
        return _of_objects(name, series.tolist())
    return _of_series(name, nw.from_native(series, series_only=True))


def _of_series(name: str, series: Any) -> Values:
    dtype = series.dtype
    if dtype.is_numeric() or dtype == nw.Boolean:
        filled = series.fill_null(False if dtype == nw.Boolean else 0) if series.null_count() else series
        is_long = dtype == nw.Int64 or dtype == nw.UInt64  # pyarrow refuses to round these
        floats = (filled if is_long else filled.cast(nw.Float64)).to_numpy().astype(np.float64)
        return _of_array(name, np.where(series.is_null().to_numpy(), np.nan, floats))
    if dtype == nw.Datetime:
        naive = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None) if dtype.time_zone else series
        if (array := naive.to_numpy()).dtype.kind == "M":
            return Values(name, array.astype(DATE), has_zone=bool(dtype.time_zone))
    native = series.to_native()
    # pyarrow alone would give a period as its number.
    is_period = getattr(getattr(native, "type", None), "extension_name", None) == "pandas.period"
    items = native.to_pandas().tolist() if is_period else series.to_list()
    if dtype == nw.Categorical or dtype == nw.Enum:
        return Values(name, as_text(items), is_declared_category=True)
    return _of_objects(name, items)


def _of_array(name: str, array: ndarray) -> Values:
    if array.dtype.kind == "M":
        return Values(name, array.astype(DATE))
    if array.dtype.kind not in "biuf":
        return _of_objects(name, list(array) if array.dtype.kind == "m" else array.tolist())
    floats = array.astype(np.float64)
    if np.isinf(floats).any():
        row = int(np.isinf(floats).argmax())
        raise ValueError(f"Column {name!r} of X holds infinity at row {row}. Make it NaN if the value is missing.")
    return Values(name, floats)


def _of_objects(name: str, items: list[Any]) -> Values:
    """Return Python objects as numbers or as dates if they all are, and otherwise as text."""
    items = [None if is_missing(item) else item for item in items]
    kinds = {type(item) for item in items} - {type(None)}
    for kind in kinds:
        if issubclass(kind, dict | list | set | tuple | ndarray | complex):
            raise TypeError(f"Column {name!r} of X holds a {kind.__name__}: an argument must be a string or a number.")
    if kinds and all(issubclass(kind, datetime.timedelta | np.timedelta64) for kind in kinds):
        return Values(name, np.array(items, dtype="timedelta64[us]") / np.timedelta64(1, "s"))
    if all(issubclass(kind, numbers.Real | np.bool_ | Decimal) for kind in kinds):
        return _of_array(name, np.array(items, dtype=np.float64))
    if all(issubclass(kind, datetime.date | np.datetime64) for kind in kinds):
        dates, has_zone = as_dates(name, items)
        return Values(name, dates, has_zone=has_zone)
    if all(kind.__name__ == "Period" for kind in kinds):
        return Values(name, as_dates(name, [item and item.start_time for item in items])[0], labels=as_text(items))
    if all(issubclass(kind, datetime.time) for kind in kinds):
        hours = [item and item.hour + item.minute / 60 + item.second / 3600 for item in items]
        return Values(name, np.array(hours, dtype=np.float64))
    return Values(name, as_text(items))


def is_missing(item: Any) -> bool:
    """Return whether a cell is None, NaN, NaT or pandas' NA."""
    return item is None or type(item).__name__ == "NAType" or (item != item) is True or (item != item) is np.True_


def as_text(items: Any) -> ndarray:
    """Return labels as strings, with "" for a hole. 1, 1.0 and True are one label, as they are in Python."""

    def spelled(item: Any) -> str:
        if is_missing(item):
            return ""
        is_whole = isinstance(item, numbers.Real | np.bool_) and float(item).is_integer()
        return str(int(item)) if is_whole else str(item)

    return np.array([spelled(item) for item in items], dtype=object)
