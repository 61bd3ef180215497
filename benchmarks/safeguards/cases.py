"""The data of the ablation: real tables, and made-up cases on which the plain evidence loop is known to fail."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn import datasets

from benchmarks.datasets import FOLDERS, csv_table, data_folder, uci

TEST_ROWS = 1000
NOISE_COLUMNS = 8


class Split(NamedTuple):
    """Standardised rows. `classes` is 0 for regression."""

    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    classes: int


def frame(file, target, transform=lambda y: y):
    table = pd.read_csv(data_folder() / "tables" / file).dropna()
    y = table.pop(target).to_numpy()
    return pd.get_dummies(table, drop_first=True).to_numpy(float), transform(y)


def last_column(*tables):
    table = np.concatenate(tables)
    return table[:, :-1], table[:, -1]


def noisy(function, inputs=1, limit=2.0):
    """The function of uniform inputs within the limit, with noise of 0.1."""
    random = np.random.default_rng(0)
    x = random.uniform(-limit, limit, (3000, inputs))
    return x, function(*x.T) + 0.1 * random.normal(size=3000)


def noiseless_plane():
    x = np.random.default_rng(0).normal(size=(3000, 3))
    return x, x @ [1.0, -2.0, 0.5]


REGRESSION = {
    **{name: lambda name=name: uci(name, 0)[:2] for name in FOLDERS},
    "airfoil": lambda: frame("airfoil.csv", "target"),
    "hitters": lambda: frame("hitters.csv", "Salary", np.log),
    "diabetes": lambda: datasets.load_diabetes(return_X_y=True),
    "mcycle": lambda: last_column(csv_table("mcycle")),
    "snelson": lambda: last_column(csv_table("snelson")),
    "Friedman": lambda: datasets.make_friedman1(3000, 5, noise=0.05, random_state=0),
    "sin 8x": lambda: noisy(lambda x: np.sin(8 * x), limit=1.7),
    "chirp": lambda: noisy(lambda x: x**2 / 2 + 0.3 * np.sin(2 * (x + 2) ** 1.7)),
    "spikes": lambda: noisy(lambda x: 2 * np.tanh(x) + 0.8 * np.cos(2.5 * x) ** 8),
    "stairs": lambda: noisy(lambda x: np.floor(1.5 * x)),
    "furrows": lambda: noisy(lambda u, v: u + np.sin(v) + 0.4 * np.cos(6 * u), inputs=2),
    "ripple on a sine": lambda: noisy(lambda x: np.sin(x) + 0.3 * np.sin(8 * x)),
    "ripple on a line": lambda: noisy(lambda x: x + 0.25 * np.sin(10 * x)),
    "ripple on a rise": lambda: noisy(lambda x: np.exp(x / 2) + 0.3 * np.cos(7 * x + 1)),
    "ripple on a vee": lambda: noisy(lambda x: np.abs(x) + 0.4 * np.sin(9 * x)),
    "faint slope": lambda: noisy(lambda u, v: 0.01 * u, inputs=2),
    "plane": noiseless_plane,
}
CLASSIFICATION = {
    "credit": lambda: frame("credit.csv", "Status"),
    "pima": lambda: last_column(csv_table("pima_train"), csv_table("pima_test")),
    "ripley": lambda: last_column(csv_table("ripley_synth_train"), csv_table("ripley_synth_test")),
    "cancer": lambda: datasets.load_breast_cancer(return_X_y=True),
    "iris species": lambda: datasets.load_iris(return_X_y=True),
    "cultivars": lambda: datasets.load_wine(return_X_y=True),
    "digits": lambda: datasets.load_digits(return_X_y=True),
}


@cache
def whole_table(name):
    return (REGRESSION | CLASSIFICATION)[name]()


def standardise(train, test):
    mean = train.mean(0)
    std = np.where(train.std(0) > 1e-10, train.std(0), 1)
    return (train - mean) / std, (test - mean) / std


def load(name, rows, seed):
    """Return a random split with at most this many training rows. "name+noise" adds useless columns."""
    base = name.removesuffix("+noise")
    x, y = whole_table(base)
    random = np.random.default_rng(seed)
    order = random.permutation(len(x))
    rows = min(rows, max(len(x) - TEST_ROWS, int(0.75 * len(x))))
    train = order[:rows]
    test = order[rows : rows + TEST_ROWS]
    if name != base:
        x = np.hstack([x, random.normal(size=(len(x), NOISE_COLUMNS))])
    x_train, x_test = standardise(x[train], x[test])
    if base in CLASSIFICATION:
        labels, y = np.unique(y, return_inverse=True)
        return Split(x_train, y[train], x_test, y[test], len(labels))
    y_train, y_test = standardise(y[train, None], y[test, None])
    return Split(x_train, y_train, x_test, y_test, 0)
