"""Raw columns, as the estimators' encoder reads them."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import laplacebnn as lb
from laplacebnn.estimators.columns import choose_column
from laplacebnn.estimators.encoder import Encoder
from laplacebnn.estimators.frames import read_columns
from tests.problems import close

ROWS = np.arange(40)
COLUMNS = {
    "number": [None if row % 9 == 0 else row**0.5 for row in range(40)],
    "whole": [None if row == 3 else row % 5 for row in range(40)],
    "flag": [None if row == 5 else row % 2 == 0 for row in range(40)],
    "colour": [("red", "green", "blue", None)[row * row % 7 % 4] for row in range(40)],
    "when": [
        None if row == 7 else datetime.datetime(2020, 1, 1) + datetime.timedelta(hours=77 * row) for row in range(40)
    ],
    "lasted": [datetime.timedelta(minutes=row % 11) for row in range(40)],
    "empty": [None] * 40,
}
FRAME = pd.DataFrame(COLUMNS)


def encoder(table):
    return Encoder.fit(read_columns(table), torch.ones(len(table), dtype=torch.float64))


def column(values, name="c"):
    return choose_column(read_columns(pd.DataFrame({name: values}))[0])


@pytest.mark.parametrize(
    "table",
    [
        pl.DataFrame(COLUMNS),
        pl.DataFrame(COLUMNS).with_columns(pl.col("colour").cast(pl.Categorical)),
        pa.table(COLUMNS),
        FRAME.convert_dtypes(),
        FRAME.convert_dtypes(dtype_backend="pyarrow"),
        FRAME.astype({"colour": "category"}),
        FRAME.astype(object),
        FRAME.astype(object).to_numpy(),
        FRAME.set_index(ROWS[::-1]),
        FRAME.assign(when=FRAME.when.dt.strftime("%Y-%m-%d %H:%M")),
        FRAME.assign(when=FRAME.when.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
        FRAME.assign(whole=[item if item is None else Decimal(item) for item in COLUMNS["whole"]]),
        FRAME.assign(colour=FRAME.colour.map({"red": "z", "green": "a", "blue": "m"}), number=FRAME.number * -1e6),
        FRAME.assign(colour=FRAME.colour.map({"red": 3, "green": 1, "blue": 2}).astype("category")),
    ],
)
def test_every_form_of_a_table_gives_the_same_features(table):
    expected, found = encoder(FRAME)[1].x, encoder(table)[1].x
    assert expected.shape == (40, 15) and torch.equal(found, expected)


def test_a_date_gives_its_parts():
    dates = pd.to_datetime(["2024-02-29 06:30", "1969-12-28 23:00"])
    features = column(dates).encode(read_columns(pd.DataFrame({"c": dates}))[0]).features
    close(features[:, 1:], np.column_stack([dates.day_of_year - 1, dates.day_of_week, [6.5, 23]]))


def test_unknown_values_are_marked_and_take_a_central_value():
    fitted = encoder(FRAME)[0]
    new = FRAME[1:3].assign(colour=["mauve", "red"], lasted=pd.NaT, number=np.nan, empty="anything")
    x, unknown, _ = fitted(read_columns(new))
    assert unknown.tolist() == [[0, 0, 0, 1, 0, 1, 0], [0, 0, 0, 0, 0, 1, 0]]
    close(x[0, fitted.owners == 3], np.zeros(3))


@settings(max_examples=20)
@given(
    st.lists(st.integers(0, 30), min_size=70, max_size=200).map(lambda levels: [0, 1, *levels]),
    st.permutations(range(31)),
)
def test_the_names_of_levels_do_not_matter_and_rare_ones_are_pooled(levels, renamed):
    first, second = (pd.DataFrame({"c": [f"k{names[level]}" for level in levels]}) for names in (range(31), renamed))
    assert torch.equal(encoder(first)[1].x, encoder(second)[1].x)
    counts = first.c.value_counts()
    assert set(encoder(first)[0].columns[0].pooled) == set(counts.index[(counts < 3) & (len(counts) > 12)])


@pytest.mark.parametrize(
    ("name", "values"),
    [("c", [f"user-{row}" for row in ROWS]), ("c", [f"A remark on item {row % 30}." for row in ROWS]), ("RowId", ROWS)],
)
def test_identifiers_and_free_text_are_left_out(name, values):
    with pytest.warns(lb.FitWarning, match=f"'{name}' of X is left out"):
        assert column(values, name).indicators == ()
    assert column(ROWS, "acid").indicators == (False,)


@pytest.mark.parametrize("pattern", ["{},5", "{}%", "${}.00", "1 {:03}", "{}", "<{}", "{}.5-"])
def test_numbers_as_text_are_never_silently_categories(pattern):
    with pytest.raises(ValueError, match="'c' of X holds numbers as text, such as"):
        column([pattern.format(row) for row in ROWS])
    few = [pattern.format(row % 3) for row in ROWS]
    with pytest.warns(lb.FitWarning, match="'c' of X holds numbers as text.*beside 'n/a'"):
        column([*few, "n/a"])
    assert len(column(pd.Categorical(few)).levels) == 3


def test_a_table_with_nothing_to_learn_from():
    with pytest.raises(ValueError, match="no column to learn from"):
        encoder(FRAME[["empty"]])
