"""Jobs whose time is overhead: one row, an export, one curve and many curves. `restarts` is an ablation."""

import copy
import gc
import warnings
from functools import partial
from unittest import mock

import lmfit
import numpy as np
import torch
from catboost import CatBoostRegressor
from laplace import Laplace
from scipy import optimize
from torch import nn

import laplacebnn as lb
from benchmarks.batches import Batches
from benchmarks.datasets import uci
from benchmarks.measuring import print_chosen_tables, print_header, print_row, time_in_turn
from laplacebnn.optimize.restarts import Residuals

REPEATS = 7
CURVES = 100_000
#: The peers' loops are timed on this many of the curves.
LOOPED = 1000


def milliseconds(sides, calls):
    """Return the time of one call of each function, as the best of `REPEATS` runs of so many `calls`."""

    def repeated(function, _):
        for _ in range(calls):
            function()

    timings = time_in_turn({name: partial(repeated, side) for name, side in sides.items()}, [None], repeats=REPEATS)
    return [1e3 * timing.seconds / calls for [timing] in timings.values()]


class Deep(nn.Module):
    """A module with a forward pass of its own."""

    def __init__(self, outputs):
        super().__init__()
        self.first = nn.Linear(8, 64)
        self.second = nn.Linear(64, 64)
        self.head = nn.Linear(64, outputs)

    def forward(self, x):
        return self.head(self.second(self.first(x).relu()).relu())


def time_one_row(network, outputs, structure):
    x = torch.randn(500, 8)
    y = network(x).detach() + 0.1 * torch.randn(500, 1) if outputs == 1 else torch.randint(outputs, (500,))
    peer = Laplace(copy.deepcopy(network), "regression" if outputs == 1 else "classification", "last_layer", structure)
    peer.fit(Batches(x, y, 500))
    model = lb.Model(network, lb.Gaussian() if outputs == 1 else lb.Categorical()).restrict("last_layer")
    post = lb.fit(model, (x, y), lb.Laplace(structure=structure, optimizer=None), progress=False)
    row = x[:1]

    def ours():
        predictive = post.predictive(row)
        return (predictive.mean, predictive.std) if outputs == 1 else predictive.probs

    times = milliseconds({"ours": ours, "peer": partial(peer, row)}, 300)
    module = lb.export(post)
    with torch.no_grad():
        for rows in (row, x):
            times += milliseconds({"export": partial(module, rows), "forward": partial(network, rows)}, 300)
    return times


def one_row():
    torch.manual_seed(0)
    networks = {
        "8-50-1": (nn.Sequential(nn.Linear(8, 50), nn.Tanh(), nn.Linear(50, 1)), 1),
        "8-64-64-1": (Deep(1), 1),
        "8-64-64-10, classes": (Deep(10), 10),
    }
    columns = ("`predictive`, ms", "over laplace-torch", "export, ms", "over a forward pass", "on 500 rows")
    print_header("network", "structure", *columns)
    for name, (network, outputs) in networks.items():
        for structure in ("full", "kron"):
            ours, peer, exported, forward, on_many, forward_on_many = time_one_row(network, outputs, structure)
            ratios = (f"{ours / peer:.2f}", f"{exported:.3f}", f"{exported / forward:.1f}")
            print_row(name, structure, f"{ours:.2f}", *ratios, f"{on_many / forward_on_many:.1f}")


def estimator():
    X, y, *_ = uci("concrete", 0)
    model = lb.BayesianMLPRegressor(random_state=0, verbose=False).fit(X, y)
    peer = CatBoostRegressor(loss_function="RMSEWithUncertainty", verbose=0, allow_writing_files=False, thread_count=1)
    peer.fit(X, y)
    sides = {
        "`predict_interval`": partial(model.predict_interval, X[:1]),
        "`predict`": partial(model.predict, X[:1]),
        "CatBoost's `predict`": partial(peer.predict, X[:1], thread_count=1),
    }
    print_header(*sides)
    print_row(*(f"{time:.2f} ms" for time in milliseconds(sides, 50)))


def peak(library, x, height, centre, width, floor):
    return height * library.exp(-0.5 * ((x - centre) / width) ** 2) + floor


def torch_peak(x, height, centre, width, floor):
    return peak(torch, x, height, centre, width, floor)


def numpy_peak(x, height, centre, width, floor):
    return peak(np, x, height, centre, width, floor)


def curves():
    """A peak of four parameters on 64 points."""
    random = np.random.default_rng(0)
    x = np.linspace(-5, 5, 64)
    truth = random.uniform([2, -1, 0.7, 0], [4, 1, 1.4, 1], (CURVES, 4))
    Y = numpy_peak(x, *truth.T[..., None]) + 0.1 * random.normal(size=(CURVES, len(x)))
    start = {"height": 2.0, "centre": 0.0, "width": 1.2, "floor": 0.2}
    models = {"torch": lb.curve(torch_peak, start), "numpy": lb.curve(numpy_peak, start, numpy=True)}
    peer = lmfit.Model(numpy_peak)
    parameters = peer.make_params(**start)
    loops = {
        "lmfit": lambda Y: [peer.fit(y, parameters, x=x) for y in Y[:LOOPED]],
        "`curve_fit`": lambda Y: [optimize.curve_fit(numpy_peak, x, y, list(start.values())) for y in Y[:LOOPED]],
        "`fit`": lambda Y: [lb.fit(models["torch"], (x, y)) for y in Y[: LOOPED // 5]],
    }
    batched = {
        f"`fit_each`, {name}": lambda Y, model=model: lb.fit_each(model, (x, Y), progress=False)
        for name, model in models.items()
    }
    timings = time_in_turn(loops | batched, [Y], repeats=2, warm_up=Y[:20])
    each = {name: 1e3 * timing.seconds / len(timing.result) for name, [timing] in timings.items()}
    print_header("", "ms a curve", "times as fast as lmfit", "as `curve_fit`")
    for name, time in each.items():
        print_row(name, f"{time:.3f}", f"{each['lmfit'] / time:.2f}", f"{each['`curve_fit`'] / time:.2f}")
    fits = timings["`fit_each`, torch"][0].result
    errors = [(fits.estimate[name] - own) / fits.std[name] for name, own in zip(start, truth.T)]
    print(f"\n{fits.tally()}. Within two standard deviations of the truth: {np.mean(np.abs(errors) < 2):.1%}")


#: A formula, the ranges of its true parameters, and one start for all the curves.
SHAPES = {
    "Lorentzian": (lambda x, a, c, w: a / (1 + ((x - c) / w) ** 2), [(2, 4), (1, 9), (0.1, 0.3)], [1, 5, 0.2]),
    "damped wave": (lambda x, a, k, f: a * (-k * x).exp() * (f * x).sin(), [(2, 4), (0.1, 0.3), (1, 8)], [1, 0.2, 3]),
    "logistic step": (lambda x, a, c, s: a * (s * (x - c)).sigmoid(), [(2, 4), (1, 9), (2, 8)], [1, 1, 10]),
    "saturation": (lambda x, a, k: a * x / (k + x), [(2, 4), (0.2, 5)], [1, 1]),
}


def restarts():
    """The share of 300 curves that are fitted at least as well as by their true parameters."""
    random = np.random.default_rng(1)
    x = torch.linspace(0, 10, 100, dtype=torch.float64)
    print_header("formula", "with restarts", "without", "time over that without")
    for name, (function, ranges, start) in SHAPES.items():
        truth = torch.tensor(random.uniform(*np.transpose(ranges), (300, len(start))))
        noise = torch.tensor(0.1 * random.normal(size=(300, len(x))))
        Y = function(x, *truth.T[..., None]) + noise
        model = lb.curve(function, dict(zip(function.__code__.co_varnames[1:], map(float, start))))

        def with_restarts(Y, model=model):
            return lb.fit_each(model, (x, Y), progress=False)

        def without(Y):
            with mock.patch.object(Residuals, "call_for_restart", lambda _, failed: np.zeros_like(failed)):
                return with_restarts(Y)

        both = [timing for [timing] in time_in_turn({1: with_restarts, 0: without}, [Y], repeats=1).values()]
        fitted = (function(x, *(torch.tensor(own)[:, None] for own in t.result.estimate.values())) for t in both)
        shares = (((Y - own).square().sum(1) <= noise.square().sum(1)).double().mean() for own in fitted)
        print_row(name, *(f"{share:.0%}" for share in shares), f"{both[0].seconds / both[1].seconds:.1f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    gc.freeze()
    print_chosen_tables({"one_row": one_row, "estimator": estimator, "curves": curves, "restarts": restarts})
