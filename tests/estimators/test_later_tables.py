"""A later table is read as the first was, however it is spelled or typed, or else the difference is named."""

import io
import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import laplacebnn as lb
from laplacebnn.data.targets import as_targets
from laplacebnn.estimators.encoder import Encoder
from laplacebnn.estimators.frames import read_columns
from tests.problems import close

MONTHS = pd.date_range("2021-01-01", periods=24, freq="MS")
TIMES = pd.date_range("2021-01-02 09:30", periods=24, freq="413h")


def one(values):
    return pd.DataFrame({"c": values})


def fit(table, weight=None, y=None):
    weight = torch.tensor(np.ones(len(table)) if weight is None else weight, dtype=torch.float64)
    targets = None if y is None else as_targets(np.asarray(y)).with_weight(weight)
    return Encoder.fit(read_columns(table), weight, targets)[0]


def read(encoder, table):
    return encoder(encoder.by_name(read_columns(table)))


def linear():
    return lb.BayesianMLPRegressor(hidden=(), n_members=1, target="real", random_state=0)


@pytest.mark.filterwarnings("ignore:.*numbers as text")
@pytest.mark.parametrize(
    ("levels", "later"),
    [
        (["North", "São Paulo", "Straße"], ["NORTH", " são\u00a0 paulo\t", "\ufeffSTRASSE"]),
        (["é", "e", "É"], [unicodedata.normalize("NFD", level) + " " for level in "éeÉ"]),
        (["True", "False", "unknown"], [True, False]),
        (["TRUE", "false", "unknown"], pd.array([True, False])),
        ([True, False, "unknown"], ["True", "FALSE", "unknown"]),
        ([True, False], ["true", "False"]),
        (["01", "010", "1.50", "2A"], [1, 10, 1.5]),
        (["01", "010", "2A"], pd.Categorical([1, 10])),
        (pd.Categorical([1, 10, 2]), ["01", "010"]),
        ([1, 10, 2], ["01", "010"]),
        (["01", None, "2A"], [1, None]),
        (["a", None, "b"], ["A", " "]),
    ],
)
def test_a_respelled_or_retyped_level_is_the_same_level(levels, later):
    table = pd.concat([one(levels)] * 3)
    encoder = fit(table)
    features, unknown, _ = read(encoder, one(later))
    assert torch.equal(features, read(encoder, table[: len(later)]).x) and not unknown.any()
    assert len(features.unique(dim=0)) == len(later)


def test_a_spelling_that_fits_two_levels_is_not_guessed():
    encoder = fit(one(pd.Categorical(["ab", "AB", "01", "1", "1.1"])))
    assert read(encoder, one(["Ab", "001", "1.10", "1", "01", "ab"])).unknown[:, 0].tolist() == [1, 1, 1, 0, 0, 0]
    with pytest.raises(ValueError, match=r"'c'.*'01' or for '1'.*dtype=str"):
        read(encoder, one([1]))


def test_mostly_unseen_levels_draw_one_warning(monkeypatch):
    model = linear().fit(one(list("ab") * 9), np.arange(18) % 2 + 0.1 * np.sin(np.arange(18)))
    monkeypatch.setitem(lb.core.memory.BATCH_NUMEL, "cpu", 150)  # two rows
    model.predict(one(["x", "x", "a", None]))
    with pytest.warns(lb.FitWarning, match=r"'c'.*3 of 4 rows, such as 'x'") as caught:
        model.predict(one(["x", "x", "a", "y"]))
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("dates", "spelled"),
    [
        *[(MONTHS, MONTHS.strftime(form)) for form in ("%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B, %Y", "%Y-%b")],
        *[
            (TIMES.normalize(), TIMES.strftime(form))
            for form in (" %Y-%m-%d ", "%Y/%m/%d", "%Y.%m.%d", "%d %b %Y", "%d-%b-%Y", "%A, %B %d, %Y", "%d%b%Y")
        ],
        *[(TIMES, TIMES.strftime(form)) for form in ("%d %B %Y at %I:%M %p", "%a %b %d %H:%M:%S %Y", "%Y/%m/%d %H:%M")],
        (TIMES.tz_localize("UTC"), TIMES.tz_localize("UTC").tz_convert("Asia/Tokyo").strftime("%d %b %Y %H:%M %z")),
        (MONTHS, MONTHS.strftime("1st of %B %Y").str.upper()),
        *[
            (periods.to_timestamp(), spelled)
            for periods in (TIMES.to_period(frequency) for frequency in ("M", "Q", "W", "h"))
            for spelled in (periods, periods.astype(str))
        ],
    ],
)
def test_every_spelling_of_a_date_is_that_date(dates, spelled):
    expected = read(fit(one(dates)), one(dates)).x
    assert expected.shape == (24, 4)
    for first, later in ((spelled, dates), (dates, spelled)):
        assert torch.equal(read(fit(one(first)), one(later)).x, expected)


def test_months_of_a_categorical_dtype_stay_labels():
    months = MONTHS[:5].to_period()
    encoder = fit(one(pd.Categorical(months)))
    assert torch.equal(read(encoder, one(months)).x, read(encoder, one(months.astype(str))).x)
    assert len(encoder.columns[0].levels) == 5


def test_periods_in_a_pyarrow_table():
    encoder = fit(one(MONTHS))
    assert torch.equal(read(encoder, pa.table(one(MONTHS.to_period()))).x, read(encoder, one(MONTHS)).x)


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("%d/%m/%Y", "order of day and month"),
        (" %m-%d-%y", "order of day and month"),
        ("%d-%b-%y", "which number is the year"),
        ("%b-%y", "which number is the year"),
        ("%d. März %Y", "English"),
        ("%d %b %Y %H:%M IST", "zones as offsets"),
        ("%d %b %Y %H:%M GMT+3", "zones as offsets"),
    ],
)
def test_an_ambiguous_date_is_refused_with_its_cause(form, cause):
    table = one(TIMES.strftime(form))
    for call in (lambda: fit(table), lambda: read(fit(one(TIMES)), table)):
        with pytest.raises(ValueError, match=f"'c'.*{cause}"):
            call()


@pytest.mark.filterwarnings("ignore:.*numbers as text")
@pytest.mark.parametrize("levels", [["May", "June", "July"], ["2009-10", "2010-11", "2012-13"], ["1-2", "3-4", "5-9"]])
def test_what_only_resembles_a_date_is_a_category(levels):
    assert fit(one(levels * 2)).columns[0].levels == tuple(levels)


@pytest.mark.parametrize(
    "form", [one, lambda times: one(times.astype(str)), lambda times: one(times.astype(object)).astype(object)]
)
def test_a_time_zone_on_one_side_is_refused(form):
    zoned = TIMES.tz_localize("Asia/Tokyo")
    for first, later in ((zoned, TIMES), (TIMES, zoned)):
        encoder = Encoder.from_state(fit(form(first)).to_state())
        with pytest.raises(ValueError, match=r"'c' of X had .* time zone in fit"):
            read(encoder, form(later))
        assert read(encoder, one([None])).unknown.all()
    encoder = fit(form(zoned))
    assert torch.equal(read(encoder, form(zoned.tz_convert("Europe/Paris"))).x, read(encoder, form(zoned)).x)
    with pytest.raises(ValueError, match=r"'c'.*with a time zone and times without"):
        fit(pd.concat([form(zoned), form(TIMES)]))


def test_a_series_in_another_order_is_refused():
    table = one(np.sin(np.arange(20)))
    y = table.c + 0.1 * np.cos(7 * np.arange(20))
    model = linear().fit(table, y)
    ordered = table.sort_values("c")
    for call in (
        lambda: linear().fit(ordered, y),
        lambda: linear().fit(ordered, y.to_frame()),
        lambda: lb.BayesianMLPClassifier().fit(ordered, y > 0),
        lambda: model.score(ordered, y),
        lambda: lb.compare({"model": model}, (ordered, y)),
        lambda: lb.fit(lb.Model(lb.mlp(1, (), 1)), (ordered, y)),
    ):
        with pytest.raises(ValueError, match="y and x have different indexes"):
            call()
    with pytest.raises(ValueError, match="sample_weight and x have different indexes"):
        linear().fit(ordered, y.to_numpy(), sample_weight=y.abs())
    assert model.score(table.set_index(table.index // 2), y) == model.score(table, y)


def test_a_stored_index_is_no_feature():
    frame = one(np.arange(20) % 9 / 4).set_index(np.arange(20) ** 2 % 7)
    plain = fit(frame)
    expected = read(plain, frame).x
    unnamed = pa.table(frame)
    named = pa.table(frame.rename_axis("visit"))
    from_csv = pd.read_csv(io.StringIO(frame.to_csv()))
    with pytest.warns(lb.FitWarning, match="stored pandas index") as caught:
        encoders = [fit(table) for table in (unnamed, pl.from_arrow(unnamed), named, from_csv)]
    assert len(caught) == 2
    for encoder in [plain, *encoders]:
        assert all(torch.equal(read(encoder, table).x, expected) for table in (frame, unnamed, named, from_csv))


@pytest.mark.parametrize("kind", [pa.int64(), pa.uint64()])
def test_large_integers_in_pyarrow(kind):
    numbers = [2**62 + 1, None, 3]
    close(np.nan_to_num(read_columns(pa.table({"c": pa.array(numbers, kind)}))[0].array), [2.0**62, 0, 3])


def test_a_weight_counts_as_repeated_rows_in_the_encoder():
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "number": np.where(np.arange(60) == 4, np.nan, random.normal(size=60)),
            "site": [f"site {chr(97 + row % 25)}" for row in range(60)],
            "when": pd.date_range("2020-01-01", periods=60),
            "name": [f"user {row}" for row in range(60)],
            "id": np.arange(60),
        }
    )
    y = random.normal(size=60)
    weight = 1 + 4 * (np.arange(60) % 5 > 2)
    rows = np.arange(60).repeat(weight)
    with pytest.warns(lb.FitWarning, match="left out"):
        weighted = fit(table, weight, y)
        repeated = fit(table.iloc[rows], y=y[rows])
        shrunk = fit(table, np.full(60, 1 / 64), y)
        plain = fit(table, y=y)
    assert weighted.columns == repeated.columns and shrunk.columns == plain.columns
    number, site, _, name, identifier = weighted.columns
    assert number.medians == (table.number.iloc[rows].median(),) and number.holes == 5
    assert len(site.pooled) == 9 and name.indicators == identifier.indicators == ()
    assert len(fit(table[["site"]][:25], np.full(25, 3), y[:25]).columns[0].levels) == 25
