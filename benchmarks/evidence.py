"""A default fit and prediction, against laplace-torch's `marglik_training`.

`python -m benchmarks.evidence speed yacht` runs a part. The tables are `speed`, `long` and `quality`.
"""

import logging
import warnings
from functools import cache, partial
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

#: Yacht and energy helped to set the defaults of `fit`, and the others did not.
SETS = ("yacht", "energy", "concrete", "boston")
TIMED_SPLITS = 3
SCORED_SPLITS = 10
HIDDEN = 50
#: The default of `marglik_training`, and a longer run that shows what more time buys it.
PEER_EPOCHS = 300
LONG_EPOCHS = 1000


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


def tuned_options(epochs, batches):
    """Return options that suit these tables better than the peer's defaults do."""
    return {
        "hessian_structure": "full",
        "optimizer_kwargs": {"lr": 0.01, "fused": True},
        "scheduler_cls": torch.optim.lr_scheduler.CosineAnnealingLR,
        "scheduler_kwargs": {"T_max": epochs * batches},
        "marglik_frequency": min(epochs, 50),
        "n_hypersteps": 50,
    }


def peer(case, tuned):
    """Return the test log-likelihood, in the original units, from the same first weights in the same float64."""
    *arrays, log_scale = table(case.name, case.split)
    x, y, x_test, y_test = map(torch.from_numpy, arrays)
    net = lb.mlp(x.shape[1], (case.hidden,), 1, seed=case.split)
    torch.manual_seed(case.split)
    loader = Batches(x, y[:, None], 128, shuffle=True)
    options = tuned_options(case.peer_epochs, len(loader)) if tuned else {}
    posterior, *_ = marglik_training(
        net, loader, likelihood="regression", backend=AsdlGGN, n_epochs=case.peer_epochs, **options
    )
    mean, variance = posterior(x_test)
    spread = (variance[:, 0] + posterior.sigma_noise**2).sqrt()
    return torch.distributions.Normal(mean, spread).log_prob(y_test[:, None]).mean().item() - log_scale


def print_speed(names):
    sides = {"ours": ours, "laplace-torch": partial(peer, tuned=False), "tuned": partial(peer, tuned=True)}
    print_header("set", *(f"{side}: {column}" for side in sides for column in ("seconds", "log-likelihood")))
    for name in names:
        cases = [load(name, split) for split in range(TIMED_SPLITS)]
        small = cases[0]._replace(hidden=2, peer_epochs=1)
        cells = []
        for timings in time_in_turn(sides, cases, repeats=1, warm_up=small).values():
            cells += [f"{mean_seconds(timings):.1f}", f"{np.mean([timing.result for timing in timings]):.2f}"]
        print_row(name, *cells)


def print_long(names):
    print_header("set", f"the tuned peer after {LONG_EPOCHS:,} epochs: log-likelihood", "its time over ours")
    for name in names:
        cases = [load(name, split)._replace(peer_epochs=LONG_EPOCHS) for split in range(TIMED_SPLITS)]
        sides = {"ours": ours, "peer": partial(peer, tuned=True)}
        own, peers = time_in_turn(sides, cases, repeats=1, warm_up=cases[0]._replace(peer_epochs=60)).values()
        score = np.mean([timing.result for timing in peers])
        print_row(name, f"{score:.2f}", f"{mean_seconds(peers) / mean_seconds(own):.1f}")


def print_quality(names):
    print_header("set", "splits", "test log-likelihood", "standard error")
    for name in names:
        scores = [ours(load(name, split)) for split in range(SCORED_SPLITS)]
        print_row(name, SCORED_SPLITS, f"{np.mean(scores):.3f}", f"{stats.sem(scores):.3f}")


def main():
    tables = {"speed": print_speed, "long": print_long, "quality": print_quality}
    table_names, set_names = chosen(tables, SETS)
    torch.set_default_dtype(torch.float64)
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="laplace|asdl|torch")
    for name in table_names:
        tables[name](set_names)
        print()


if __name__ == "__main__":
    main()
