"""Time per round and working memory of the evidence loop, as the rows of protein grow tenfold."""

import warnings
from functools import partial

import numpy as np

import laplacebnn as lb
from benchmarks.datasets import standardised, uci
from benchmarks.measuring import DEVICE, in_fresh_process, print_header, print_row, time_in_turn, with_peak_memory

ROUNDS = 10
SIZES = (4_500, 45_000)
#: More rows than weights, so that a warm-up takes the same path as a large fit.
FEW_ROWS = 600


def protein(rows):
    x, y, x_test, y_test = uci("protein", 0)
    x, y = np.concatenate([x, x_test])[:rows], np.concatenate([y, y_test])[:rows]
    return standardised(x, y, x, y)[:2]


def fit(data, rounds, structure="full", device=DEVICE):
    """Two such fits differ by their rounds of warm-up alone."""
    warnings.simplefilter("ignore", lb.FitWarning)
    tune = lb.Evidence(warmup=rounds, max_rounds=1, fixed=("alpha", "beta"))
    method = lb.Laplace(structure=structure, optimizer=lb.CG(max_steps=1), tune=tune)
    return lb.fit(lb.Model(lb.mlp(9, (50,), 1, seed=0).to(device)), data, method, progress=False)


def memory(rows):
    fit(protein(FEW_ROWS), 1)
    return with_peak_memory(fit, protein(rows), 1)[1]


def main():
    sides = {rows: partial(fit, protein(rows)) for rows in SIZES}
    timings = time_in_turn(sides, [1, 1 + ROUNDS], repeats=2)
    print_header("rows", "ms per round", "microseconds per row", "peak working memory, MiB")
    for rows, (shorter, longer) in timings.items():
        seconds = (longer.seconds - shorter.seconds) / ROUNDS
        peak = in_fresh_process(memory, rows)
        print_row(f"{rows:,}", f"{1e3 * seconds:.0f}", f"{1e6 * seconds / rows:.1f}", f"{peak:.0f}")


if __name__ == "__main__":
    main()
