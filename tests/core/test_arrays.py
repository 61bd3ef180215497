"""Arrays of other libraries: a mask is honoured, and a unit is refused."""

import numpy as np
import pandas as pd
import pytest
import torch

import laplacebnn as lb
from tests.problems import close

X = np.linspace(0, 5, 40)
BAD = np.arange(40) % 10 == 9
Y = np.where(BAD, 0, 1 + 2 * X + 0.1 * np.random.default_rng(0).normal(size=40))
LINE = lb.curve(lambda x, a, b: a + b * x, {"a": 0.0, "b": 1.0})


class Carrying(np.ndarray):
    """An array with further attributes, which numpy knows nothing of."""


def carrying(values, **attributes):
    array = np.asarray(values).view(Carrying)
    vars(array).update(attributes)
    return array


def astropy(name):
    return pytest.importorskip(f"astropy.{name}")


def slow(maker, name):
    return pytest.param(maker, id=name, marks=pytest.mark.slow)


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
@pytest.mark.parametrize(
    "masked",
    [
        lambda values: carrying(values, mask=BAD),
        lambda values: torch.masked.masked_tensor(torch.tensor(values), torch.tensor(~BAD)),
        slow(lambda values: astropy("utils.masked").Masked(values, mask=BAD), "Masked"),
        slow(lambda values: astropy("table").MaskedColumn(values, mask=BAD), "MaskedColumn"),
        slow(lambda values: astropy("table").Table({"a": np.ma.array(values, mask=BAD)}), "Table"),
        slow(lambda values: astropy("nddata").NDDataArray(values, mask=BAD), "NDDataArray"),
    ],
)
def test_a_masked_target_is_left_out_and_a_masked_input_is_refused(masked):
    slope, intercept = np.polyfit(X[~BAD], Y[~BAD], 1)
    for y in (masked(Y), lb.Targets(masked(Y))):
        close(lb.fit(LINE, (X, y)).model.weights, [intercept, slope], 1e-7)
    with pytest.raises(ValueError, match=r"masked entry.*row 9"):
        lb.fit(LINE, (masked(X), Y))
    with pytest.raises(ValueError, match=r"sigma is NaN.*row 9"):
        lb.Targets(Y, sigma=masked(1 + X))
    regressor = lb.BayesianMLPRegressor((), n_members=1, target="real", random_state=0)
    close(regressor.fit(X[:, None], masked(Y)).predict([[2.0]]).ravel(), [intercept + 2 * slope], 1e-3)


@pytest.mark.parametrize(
    "in_km",
    [
        lambda values: carrying(values, unit="km"),
        lambda values: [carrying(value, units="km") for value in values],
        slow(lambda values: values * astropy("units").km, "Quantity"),
        slow(lambda values: list(values * astropy("units").km), "list of quantities"),
        slow(lambda values: astropy("table").Column(values, unit="km"), "Column"),
        slow(lambda values: astropy("table").QTable({"a": values * astropy("units").km}), "QTable"),
        slow(lambda values: astropy("utils.masked").Masked(values * astropy("units").km, mask=False), "Masked"),
        slow(lambda values: pytest.importorskip("pint").Quantity(values, "km"), "pint"),
        slow(lambda values: pytest.importorskip("xarray").DataArray(values, attrs={"units": "km"}), "xarray"),
    ],
)
def test_a_unit_is_refused_wherever_it_enters(in_km):
    post = lb.fit(LINE, (X, Y))
    regressor = lb.BayesianMLPRegressor((), n_members=1, target="real")
    calls = [
        lambda: lb.fit(LINE, (in_km(X), Y)),
        lambda: lb.fit(LINE, (X, in_km(Y))),
        lambda: post.predictive(in_km(X)),
        lambda: post.predictive(X).log_prob(in_km(Y)),
        lambda: lb.Targets(Y, sigma=in_km(1 + X)),
        lambda: lb.Gaussian(in_km(1 + X)),
        lambda: lb.curve(lambda x, a: a * x, {"a": in_km(X[:1])}),
        lambda: regressor.fit(in_km(X), Y),
        lambda: regressor.fit(X[:, None], in_km(Y)),
        lambda: regressor.fit(X[:, None], Y, sample_weight=in_km(1 + X)),
        lambda: lb.BayesianMLPClassifier().fit(X[:, None], in_km(BAD * 1.0)),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"carries the unit (km|kilometer)"):
            call()


def test_a_column_or_a_date_is_not_taken_for_a_unit_or_a_mask():
    frame = pd.DataFrame({"unit": X, "units": X**2, "mask": BAD * 1.0})
    model = lb.Model(lb.mlp(3, (), 1, seed=0))
    close(lb.fit(model, (frame, Y)).model.weights, lb.fit(model, (frame.to_numpy(), Y)).model.weights)
    days = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=40)})
    assert lb.BayesianMLPRegressor((), n_members=1, target="real").fit(days, X + 0.1 * Y).score(days, X + 0.1 * Y) > 0.9


@pytest.mark.slow
def test_a_quantity_with_no_dimension_is_its_numbers():
    close(lb.fit(LINE, (X * astropy("units").one, Y)).model.weights, lb.fit(LINE, (X, Y)).model.weights)
