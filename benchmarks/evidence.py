"""A default fit and prediction, against laplace-torch's `marglik_training`.

`python -m benchmarks.evidence speed yacht` runs a part. The tables are `speed` and `quality`.
"""

import logging
import warnings
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from laplace import marglik_training
from laplace.curvature import AsdlGGN
from scipy import stats

import laplacebnn as lb
from benchmarks.batches import Batches
from benchmarks.datasets import standardised, uci
from benchmarks.measuring import chosen, mean_seconds, print_header, print_row, time_in_turn

SETS = ("yacht", "energy", "concrete")
TIMED_SPLITS = 3
SCORED_SPLITS = 10
HIDDEN = 50
PEER_EPOCHS = 1000


class Case(NamedTuple):
    name: str
    split: int
    hidden: int
    peer_epochs: int


@cache
def table(name, split):
    return standardised(*uci(name, split))


def load(name, split):
    table(name, split)  # read now, so that neither side is timed on the files
    return Case(name, split, HIDDEN, PEER_EPOCHS)


def ours(case):
    """Return the test log-likelihood, in the original units."""
    x, y, x_test, y_test, log_scale = table(case.name, case.split)
    net = lb.mlp(x.shape[1], (case.hidden,), 1, seed=case.split)
    posterior = lb.fit(lb.Model(net), (x, y), progress=False)
    return posterior.predictive(x_test).log_prob(y_test).mean().item() - log_scale


def peer(case):
    """Return the test log-likelihood, in the original units, from the same first weights in the same float64."""
    *arrays, log_scale = table(case.name, case.split)
    x, y, x_test, y_test = map(torch.from_numpy, arrays)
    net = lb.mlp(x.shape[1], (case.hidden,), 1, seed=case.split)
    torch.manual_seed(case.split)
    loader = Batches(x, y[:, None], 128, shuffle=True)
    posterior, *_ = marglik_training(
        net,
        loader,
        likelihood="regression",
        hessian_structure="full",
        backend=AsdlGGN,
        n_epochs=case.peer_epochs,
        optimizer_kwargs={"lr": 0.01, "fused": True},
        scheduler_cls=torch.optim.lr_scheduler.CosineAnnealingLR,
        scheduler_kwargs={"T_max": case.peer_epochs * len(loader)},
        marglik_frequency=min(case.peer_epochs, 50),
        n_hypersteps=50,
    )
    mean, variance = posterior(x_test)
    spread = (variance[:, 0] + posterior.sigma_noise**2).sqrt()
    return torch.distributions.Normal(mean, spread).log_prob(y_test[:, None]).mean().item() - log_scale


def print_speed(names):
    print_header("set", "seconds", "laplace-torch", "ratio", "test log-likelihood", "laplace-torch")
    for name in names:
        cases = [load(name, split) for split in range(TIMED_SPLITS)]
        small = cases[0]._replace(hidden=2, peer_epochs=1)
        timings = time_in_turn({"ours": ours, "peer": peer}, cases, repeats=1, warm_up=small)
        seconds, their_seconds = map(mean_seconds, timings.values())
        scores = (f"{np.mean([timing.result for timing in side]):.2f}" for side in timings.values())
        print_row(name, f"{seconds:.2f}", f"{their_seconds:.1f}", f"{their_seconds / seconds:.1f}x", *scores)


def print_quality(names):
    print_header("set", "splits", "test log-likelihood", "standard error")
    for name in names:
        scores = [ours(load(name, split)) for split in range(SCORED_SPLITS)]
        print_row(name, SCORED_SPLITS, f"{np.mean(scores):.3f}", f"{stats.sem(scores):.3f}")


def main():
    tables = {"speed": print_speed, "quality": print_quality}
    table_names, set_names = chosen(tables, SETS)
    torch.set_default_dtype(torch.float64)
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="laplace|asdl|torch")
    for name in table_names:
        tables[name](set_names)
        print()


if __name__ == "__main__":
    main()
