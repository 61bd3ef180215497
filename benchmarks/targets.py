"""What a weight and a sigma on every row add to the time and the memory of a fit."""

import warnings
from functools import partial

import numpy as np

import laplacebnn as lb
from benchmarks.datasets import standardised, uci
from benchmarks.measuring import in_fresh_process, mean_seconds, print_header, print_row, time_in_turn, with_peak_memory
from benchmarks.scaling import FEW_ROWS, SIZES, protein

SETS = ("boston", "concrete", "energy")
SPLITS = 8


def plain(x, y):
    return x, y


def measured(x, y):
    """Weights near 1 and a small sigma, so that both fits solve about the same problem."""
    rng = np.random.default_rng(0)
    return x, lb.Targets(y, weight=rng.uniform(0.9, 1.1, len(y)), sigma=rng.uniform(0.005, 0.02, len(y)))


def fit(prepare, data, method=None):
    warnings.simplefilter("ignore", lb.FitWarning)
    return lb.fit(lb.Model(lb.mlp(data[0].shape[1], 50, 1, seed=0)), prepare(*data), method, progress=False)


def memory(prepare, rows):
    method = lb.Laplace(optimizer=lb.CG(max_steps=1), tune=lb.Evidence(max_rounds=2))
    fit(prepare, protein(FEW_ROWS), method)
    return with_peak_memory(fit, prepare, protein(rows), method)[1]


def main():
    sides = {prepare: partial(fit, prepare) for prepare in (plain, measured)}
    print_header("set", "plain y, s", "weights and sigma, s", "ratio")
    for name in SETS:
        splits = [standardised(*uci(name, split))[:2] for split in range(SPLITS)]
        first, second = map(mean_seconds, time_in_turn(sides, splits, repeats=1).values())
        print_row(name, f"{first:.2f}", f"{second:.2f}", f"{second / first:.2f}")
    print()
    print_header("rows of protein", "plain y, peak MiB", "weights and sigma")
    for rows in SIZES:
        print_row(f"{rows:,}", *(f"{in_fresh_process(memory, prepare, rows):.0f}" for prepare in sides))


if __name__ == "__main__":
    main()
