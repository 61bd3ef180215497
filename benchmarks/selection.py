"""Active learning beside random choice, the time of `select`, and what the wide network adds to the regressor."""

import copy
import dataclasses
import os
import warnings

import numpy as np
import torch

import laplacebnn as lb
from benchmarks import measuring
from benchmarks.datasets import SMALL_TABLES, small_table, uci

SEEDS = int(os.environ.get("SEEDS", "10"))
FIRST_ROWS = 20
BATCHES = 10
BATCH = 10


def learning_curve(split, seed, rule):
    """Return the test RMSE after each batch, of a wide network whose rows `rule` chooses from the training pool."""
    x, y, x_test, y_test = split
    random = np.random.default_rng(seed)
    pool = random.permutation(len(x))
    labelled, pool = pool[:FIRST_ROWS], pool[FIRST_ROWS:]
    errors = []
    for _ in range(BATCHES + 1):
        posterior = lb.fit(lb.Model(lb.wide(x.shape[1], 1)), (x[labelled], y[labelled]), progress=False)
        errors.append(
            float((posterior.predictive(x_test).mean.flatten() - torch.from_numpy(y_test)).square().mean().sqrt())
        )
        picks = np.asarray(rule(posterior, x[pool]))
        labelled, pool = np.append(labelled, pool[picks]), np.delete(pool, picks)
    return errors


def active():
    rules = {
        "random": lambda posterior, pool: range(BATCH),
        "`select`": lambda posterior, pool: lb.select(posterior, pool, BATCH),
        "with the pool as targets": lambda posterior, pool: lb.select(posterior, pool, BATCH, pool),
    }
    measuring.print_header("table", *rules, "rows with which the last matches random's 120")
    for name in ("yacht", "energy", "concrete"):
        curves = [
            np.array([learning_curve(uci(name, seed), seed, rule) for seed in range(SEEDS)]) for rule in rules.values()
        ]
        cells = [f"{curve[:, -1].mean():.2f} ± {curve[:, -1].std(ddof=1) / SEEDS**0.5:.2f}" for curve in curves]
        reached = np.flatnonzero(curves[-1].mean(0) <= curves[0][:, -1].mean())
        measuring.print_row(name, *cells, FIRST_ROWS + BATCH * reached[0] if len(reached) else "-")


def choose(case):
    posterior, candidates, has_targets = case
    return lb.select(posterior, candidates, 100, candidates[:64] if has_targets else None, progress=False)


def cases_of(count, has_targets):
    torch.manual_seed(0)
    x = torch.randn(200, 6)
    data = (x, x[:, 0].sin() + x[:, 1] * x[:, 2] / 2 + 0.1 * torch.randn(200))
    return lb.fit(lb.Model(lb.mlp(6, 20, 1, seed=0)), data, progress=False), torch.randn(count, 6), has_targets


def memory_of(count, has_targets):
    case = cases_of(count, has_targets)
    choose((case[0], case[1][:200], has_targets))
    return measuring.with_peak_memory(choose, case)[1]


def scaling():
    """100 picks, for a network of 161 weights."""
    measuring.print_header("candidates", "targets", "seconds", "MiB")
    for has_targets in (False, True):
        for count in (10_000, 100_000):
            [timing] = measuring.time_in_turn({"ours": choose}, [cases_of(count, has_targets)], repeats=1)["ours"]
            memory = measuring.in_fresh_process(memory_of, count, has_targets)
            measuring.print_row(f"{count:,}", 64 * has_targets or "none", f"{timing.seconds:.2f}", f"{memory:.0f}")


def committee():
    """The regressor's test log-likelihood on few rows, less that of the same fit without its wide network."""
    measuring.print_header("table", "15 rows", "30 rows")
    every_gain = []
    for name in SMALL_TABLES:
        cells = []
        for rows in (15, 30):
            gains = []
            for seed in range(2, 5):
                x, y, x_test, y_test = small_table(name, seed)
                kept = np.random.default_rng(seed).permutation(len(x))[:rows]
                model = lb.BayesianMLPRegressor(random_state=seed, verbose=False).fit(x[kept], y[kept].flatten())
                without = copy.copy(model)
                without._stack = dataclasses.replace(model._stack, other=None, other_weight=0.0)
                ours, theirs = (float(m.predictive(x_test).log_prob(y_test).mean()) for m in (model, without))
                gains.append(ours - theirs)
            every_gain += gains
            cells.append(f"{np.mean(gains):+.3f}")
        measuring.print_row(name, *cells)
    print(f"\nMean {np.mean(every_gain):+.3f} ± {np.std(every_gain, ddof=1) / len(every_gain) ** 0.5:.3f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    measuring.print_chosen_tables({"active": active, "scaling": scaling, "committee": committee})
