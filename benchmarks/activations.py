"""Test log-likelihood of a ReLU network beside a tanh one, both on the defaults."""

from functools import partial

import numpy as np

import laplacebnn as lb
from benchmarks.datasets import standardised, uci
from benchmarks.measuring import mean_seconds, print_header, print_row, time_in_turn

SPLITS = 5


def score(activation, case):
    seed, hidden, (x, y, x_test, y_test, log_scale) = case
    model = lb.Model(lb.mlp(x.shape[1], (hidden,), 1, activation=activation, seed=seed))
    return lb.fit(model, (x, y), progress=False).predictive(x_test).log_prob(y_test).mean().item() - log_scale


def main():
    print_header("set", "tanh", "seconds", "ReLU", "seconds")
    sides = {activation: partial(score, activation) for activation in ("tanh", "relu")}
    rows = []
    for name in ("yacht", "energy", "concrete", "boston"):
        splits = [standardised(*uci(name, split)) for split in range(SPLITS)]
        cases = [(seed, 50, split) for seed, split in enumerate(splits)]
        row = []
        for side in time_in_turn(sides, cases, repeats=1, warm_up=(0, 2, splits[0])).values():
            row += [np.mean([timing.result for timing in side]), mean_seconds(side)]
        rows.append(row)
        print_row(name, *(f"{value:.2f}" for value in row))
    print_row("mean", *(f"{value:.2f}" for value in np.mean(rows, 0)))


if __name__ == "__main__":
    main()
