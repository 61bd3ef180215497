"""The default fit's 95% interval beyond the range of the inputs, with the widening and without it."""

import warnings
from dataclasses import replace

import numpy as np

import laplacebnn as lb
from benchmarks.measuring import print_header, print_row
from benchmarks.safeguards.cases import standardise, whole_table

#: Every other function and split set the widening's constant. The rest did not.
FUNCTIONS = {
    "sin 2x": (1, lambda a: np.sin(2 * a)),
    "cos 1.5x + x / 2": (1, lambda a: np.cos(1.5 * a) + a / 2),
    "x^2 / 2": (1, lambda a: a**2 / 2),
    "x^3 / 5": (1, lambda a: a**3 / 5),
    "tanh 2x": (1, lambda a: np.tanh(2 * a)),
    "bump": (1, lambda a: 2 * np.exp(-(a**2))),
    "exp(x / 2)": (1, lambda a: np.exp(a / 2)),
    "x sin 2x": (1, lambda a: a * np.sin(2 * a)),
    "sin a cos b": (2, lambda a, b: 2 * np.sin(a) * np.cos(b)),
    "ab / 2 + sin a": (2, lambda a, b: a * b / 2 + np.sin(a)),
    "sin(a + b) + c^2 / 4": (3, lambda a, b, c: np.sin(a + b) + c**2 / 4),
    "distance in 3": (3, lambda a, b, c: 2 * np.sqrt(1 + a**2 + b**2 + c**2)),
    "3 of 5 inputs": (5, lambda a, b, c, d, e: np.sin(1.5 * a) + b * c / 3),
    "sum over 5": (5, lambda a, b, c, d, e: np.cos(a) + np.tanh(b + c) + d**2 / 4 + e / 3),
}
ROWS = (20, 100, 500)
#: A table, and the input whose top 13% is held out. Where values tie, all of the highest is held out.
SPLITS = {
    "yacht, Froude number": ("yacht", 5),
    "yacht, length over beam": ("yacht", 4),
    "energy, compactness": ("energy", 0),
    "energy, wall area": ("energy", 2),
    "concrete, cement": ("concrete", 0),
    "concrete, water": ("concrete", 3),
    "concrete, age": ("concrete", 7),
    "boston, rooms": ("boston", 5),
    "boston, crime": ("boston", 0),
    "boston, lower status": ("boston", 12),
}


def function_rows(name, rows, seed):
    """Training rows in [-2, 2], and test rows of which one input lies 0.5 to 1.5 beyond that."""
    inputs, function = FUNCTIONS[name]
    random = np.random.default_rng(seed)
    x = random.uniform(-2, 2, (rows + 400, inputs))
    beyond = random.choice([-1, 1], 400) * random.uniform(2.5, 3.5, 400)
    x[np.arange(rows, rows + 400), random.integers(inputs, size=400)] = beyond
    y = (function(*x.T) + 0.1 * random.normal(size=len(x)))[:, None]
    return *standardise(x[:rows], x[rows:]), *standardise(y[:rows], y[rows:])


def table_rows(name, column):
    x, y = whole_table(name)
    beyond = x[:, column] > np.quantile(x[:, column], 0.87)
    if not beyond.any():
        beyond = x[:, column] == x[:, column].max()
    return *standardise(x[~beyond], x[beyond]), *standardise(y[~beyond, None], y[beyond, None])


def scores(x, x_test, y, y_test, hidden, seed=0):
    """The coverage and the log-likelihood of the test rows, without the widening and then with it."""
    with warnings.catch_warnings(action="ignore", category=lb.FitWarning):
        posterior = lb.fit(lb.Model(lb.mlp(x.shape[1], hidden, 1, seed=seed)), (x, y), progress=False)
    found = []
    for calibration in (replace(posterior.calibration, widening=None), posterior.calibration):
        predictive = replace(posterior.linearised, calibration=calibration).predictive(x_test, progress=False)
        lower, upper = (end.numpy() for end in predictive.interval(0.95))
        found += [np.mean((lower < y_test) & (y_test < upper)), float(predictive.log_prob(y_test).mean())]
    return found


def print_scores(what, found):
    print_header(what, "without: coverage", "log-likelihood", "default: coverage", "log-likelihood")
    rows = list(found.values())
    means = {"mean of those that set it": rows[::2], "mean of the others": rows[1::2], "mean of all": rows}
    for name, values in (found | {name: np.mean(part, 0) for name, part in means.items()}).items():
        print_row(name, *(f"{value:.2f}" for value in values))


def main():
    by_function = {
        name: np.mean([scores(*function_rows(name, rows, seed), 20, seed) for seed, rows in enumerate(ROWS)], 0)
        for name in FUNCTIONS
    }
    print_scores("function", by_function)
    print_scores("table and input", {name: scores(*table_rows(*split), 50) for name, split in SPLITS.items()})


if __name__ == "__main__":
    main()
