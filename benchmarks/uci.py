"""The regressor on its defaults over the standard UCI splits, beside three baselines.

`python -m benchmarks.uci yacht,energy regressor` runs a part.
"""

import sys
import warnings
from functools import partial

import numpy as np
from scipy import stats

import laplacebnn as lb
from benchmarks.baselines import deep_ensemble, gaussian_process, ridge
from benchmarks.datasets import FOLDERS, standardised, uci
from benchmarks.measuring import mean_seconds, print_header, print_row, time_in_turn

SPLITS = 20
LARGE_SPLITS = {"kin8nm": 2, "power": 2, "naval": 1, "protein": 1}
#: The Gaussian process costs the cube of its rows, so it is given a random subset, and fewer splits.
PROCESS_ROWS, PROCESS_SPLITS = 1000, 5


def regressor(x, y, x_test, y_test):
    """Each test row's log-likelihood, error, and whether it is in the 95% interval."""
    predictive = lb.BayesianMLPRegressor(random_state=0, verbose=False).fit(x, y).predictive(x_test)
    lower, upper = (end[:, 0].numpy() for end in predictive.interval(0.95))
    return predictive.log_prob(y_test), predictive.mean[:, 0].numpy() - y_test, (lower <= y_test) & (y_test <= upper)


def on_standardised(baseline, most_rows=None):
    def scores(*split):
        x, y, x_test, y_test, log_scale = standardised(*split)
        rows = np.random.default_rng(0).permutation(len(x))[:most_rows]
        mean, std = baseline(x[rows], y[rows], x_test)
        error = mean - y_test
        return stats.norm.logpdf(error, scale=std) - log_scale, error * np.exp(log_scale), abs(error) < 1.96 * std

    return scores


METHODS = {
    "regressor": regressor,
    "ridge": on_standardised(ridge),
    "process": on_standardised(gaussian_process, PROCESS_ROWS),
    "ensemble": on_standardised(deep_ensemble),
}


def summary(method, split):
    """The mean log-likelihood, the RMSE and the coverage."""
    log_probs, errors, inside = METHODS[method](*split)
    return float(log_probs.mean()), np.sqrt(np.mean(errors**2)), inside.mean()


def few_rows(split, count=40):
    """Return a split that is small enough for a warm-up."""
    x, y, x_test, y_test = split
    rows = np.random.default_rng(0).permutation(len(x))[:count]
    return x[rows], y[rows], x_test[:count], y_test[:count]


def timed_summaries(methods, splits):
    """Return each method's timings on the splits. The result of each is its `summary`."""
    sides = {method: partial(summary, method) for method in methods}
    return time_in_turn(sides, splits, repeats=1, warm_up=few_rows(splits[0]))


def main(names=None, methods=None):
    warnings.simplefilter("ignore", lb.FitWarning)
    methods = methods.split(",") if methods else list(METHODS)
    print_header("set", "method", "splits", "log-likelihood", "RMSE", "coverage", "seconds")
    for name in names.split(",") if names else FOLDERS:
        splits = [uci(name, split) for split in range(LARGE_SPLITS.get(name, SPLITS))]
        timings = timed_summaries(methods, splits[:PROCESS_SPLITS])
        if rest := splits[PROCESS_SPLITS:]:
            for method, more in timed_summaries([method for method in methods if method != "process"], rest).items():
                timings[method] += more
        for method, side in timings.items():
            rows = np.array([timing.result for timing in side])
            log_likelihood, rmse, coverage = rows.mean(0)
            error = f" ± {stats.sem(rows[:, 0]):.2f}" if len(rows) > 1 else ""
            cells = f"{log_likelihood:.3f}{error}", f"{rmse:.3g}", f"{coverage:.1%}", f"{mean_seconds(side):.1f}"
            print_row(name, method, len(rows), *cells)


if __name__ == "__main__":
    main(*sys.argv[1:])
