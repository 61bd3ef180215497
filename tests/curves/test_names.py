"""A data frame's columns by name, and a dot in a parameter's name."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import laplacebnn as lb
from tests.curves.problems import column, fit

RANDOM = np.random.default_rng(0)
TABLE = {"t": np.arange(24.0), "dose": RANDOM.uniform(size=24), "group": np.arange(24) % 2}
Y = 0.5 * TABLE["t"] + 2 * TABLE["dose"] + 0.1 * RANDOM.normal(size=24)
NEW = {"t": np.array([0.5, 30.5]), "dose": np.array([1.0, 2.0]), "group": np.array([1, 0])}


def by_key(x, a, b):
    return a * x["t"] + b * x["dose"]


FUNCTIONS = {
    "keys": (by_key, False),
    "attributes": (lambda x, a, b: a * x.t + b * x.dose * torch.ones(len(x)), False),
    "lists": (lambda x, a, b: x[["t", "dose"]] @ torch.stack([a, b]), False),
    "positions": (lambda x, a, b: a * x[:, 0] + b * x[:, 1], False),
    "numpy": (by_key, True),
    "pandas": (lambda x, a, b: a * x["t"].to_numpy() + b * x.iloc[:, 1], True),
}


@pytest.mark.parametrize(("function", "numpy"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_columns_at_fit_and_at_predict(function, numpy, tmp_path):
    posterior = fit(function, {"a": 1.0, "b": 1.0}, (pd.DataFrame(TABLE), Y), numpy=numpy)
    expected = np.linalg.lstsq(np.c_[TABLE["t"], TABLE["dose"]], Y)[0]
    np.testing.assert_allclose(column(posterior, "estimate"), expected)
    lb.save(posterior, tmp_path / "curve")
    for same in (posterior, lb.load(tmp_path / "curve", function=function)):
        for x in (pd.DataFrame(NEW), pl.DataFrame(NEW), pd.DataFrame(NEW).to_numpy()):
            np.testing.assert_allclose(same.predictive(x).mean[:, 0], by_key(NEW, *expected))


def test_a_dict_may_stand_for_the_frame_and_other_methods_read_it_too():
    data = (pl.DataFrame(TABLE), Y)
    posterior = pickle.loads(pickle.dumps(fit(by_key, {"a": 1.0, "b": 1.0}, data)))
    expected = by_key(NEW, *column(posterior, "estimate"))
    np.testing.assert_allclose(posterior.predictive(dict(reversed(NEW.items()))).mean[:, 0], expected)
    np.testing.assert_allclose(posterior.update((pl.DataFrame(NEW), expected)).model.weights, posterior.model.weights)
    sampled = fit(by_key, {"a": 1.0, "b": 1.0}, data, lb.HMC(chains=4, warmup=60, samples=150))
    np.testing.assert_allclose(sampled.predictive(pl.DataFrame(NEW)).mean[:, 0], expected, atol=0.05)


@pytest.mark.parametrize("numpy", [False, True])
def test_a_column_can_index_a_vector(numpy):
    def grouped(x, a, offset):
        return a * x["t"] + offset[x["group"]]

    posterior = fit(grouped, {"a": 1.0, "offset": [0, 0]}, (pd.DataFrame(TABLE), Y), numpy=numpy)
    a, *offset = np.linalg.lstsq(np.c_[TABLE["t"], np.eye(2)[TABLE["group"]]], Y)[0]
    np.testing.assert_allclose(posterior.predictive(pd.DataFrame(NEW)).mean[:, 0], grouped(NEW, a, np.array(offset)))
    with pytest.raises(ValueError, match="'group' of x must hold whole numbers"):
        posterior.predictive(pd.DataFrame(NEW | {"group": [0.5, 1]}))


def test_a_column_that_is_missing_is_named():
    with pytest.raises(ValueError, match=r"columns \['t', 'dose', 'group'\] by name.*'time'"):
        fit(lambda x, a: a * x["time"], {"a": 1.0}, (pd.DataFrame(TABLE), Y))


def dotted(t, **values):
    return values["line.slope"] * t + values["line"] + values["a.b.c"]


@pytest.mark.parametrize("numpy", [False, True])
def test_a_dot_in_a_name(numpy, tmp_path):
    parameters = {"line.slope": 1.0, "line": lb.Parameter(0.0, bounds=(-9, 9)), "a.b.c": lb.Parameter(0, fixed=True)}
    posterior = fit(dotted, parameters, (TABLE["t"], Y), numpy=numpy)
    lb.save(posterior, tmp_path / "curve")
    for same in (posterior, lb.load(tmp_path / "curve", function=dotted), pickle.loads(pickle.dumps(posterior))):
        assert list(same.parameters()) == list(parameters)
        np.testing.assert_allclose(column(same, "estimate")[:2], np.polyfit(TABLE["t"], Y, 1))
        assert same.derived(lambda slope: slope) == pytest.approx(same.parameters()["line.slope"])
