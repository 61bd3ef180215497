"""Bayesian optimisation with `Surrogate`, beside BoTorch's `SingleTaskGP` and random search."""

import os
import statistics
import warnings
from functools import partial

import torch
from botorch import test_functions
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.utils.sampling import draw_sobol_samples
from gpytorch.mlls import ExactMarginalLogLikelihood

import laplacebnn as lb
from benchmarks import measuring

FUNCTIONS = {
    "Branin": test_functions.Branin(negate=True),
    "Hartmann-6": test_functions.Hartmann(6, negate=True),
    "Ackley-5": test_functions.Ackley(5, negate=True),
    "Levy-4": test_functions.Levy(4, negate=True),
}
SEEDS = int(os.environ.get("SEEDS", "10"))
STEPS = 30


def gaussian_process(x, y, bounds):
    model = SingleTaskGP(x, y, input_transform=Normalize(x.shape[1], bounds=bounds))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


MODELS = {"ours": lambda x, y, bounds: lb.Surrogate(x, y), "GP": gaussian_process}


def next_point(make_model, x, y, bounds):
    acquisition = LogExpectedImprovement(make_model(x, y, bounds), y.max())
    # The search runs in the unit cube, as BoTorch advises.
    unit = torch.stack([torch.zeros_like(bounds[0]), torch.ones_like(bounds[0])])
    forward = acquisition.forward
    acquisition.forward = lambda points: forward(torch.lerp(*bounds, points))
    return torch.lerp(*bounds, optimize_acqf(acquisition, unit, q=1, num_restarts=5, raw_samples=256)[0])


def regret(make_model, case):
    """Return how far the best value is from the optimum, after 2d + 2 Sobol points and `steps` more."""
    function, seed, steps = case
    torch.manual_seed(seed)
    x = draw_sobol_samples(function.bounds, 2 * function.dim + 2, 1, seed=seed)[:, 0]
    for _ in range(steps):
        if make_model is None:
            point = torch.lerp(*function.bounds, torch.rand_like(x[:1]))
        else:
            point = next_point(make_model, x, function(x)[:, None], function.bounds)
        x = torch.cat([x, point.clamp(*function.bounds)])
    return float(function.optimal_value - function(x).max())


def regrets(names):
    measuring.print_header("function", "ours", "GP", "random", "our seconds a step", "the GP's", "ratio")
    sides = {name: partial(regret, model) for name, model in (MODELS | {"random": None}).items()}
    for name in names:
        cases = [(FUNCTIONS[name], seed, STEPS) for seed in range(SEEDS)]
        timings = measuring.time_in_turn(sides, cases, repeats=1, warm_up=(FUNCTIONS[name], 0, 1))
        medians = [f"{statistics.median(timing.result for timing in own):.2g}" for own in timings.values()]
        ours, peer = (measuring.mean_seconds(timings[side]) / STEPS for side in MODELS)
        measuring.print_row(name, *medians, f"{ours:.2f}", f"{peer:.2f}", f"{ours / peer:.2f}")


def long_step(rows):
    """One step on many noisy points of Hartmann-6."""
    function = FUNCTIONS["Hartmann-6"]

    def data(count):
        x = draw_sobol_samples(function.bounds, count, 1, seed=0)[:, 0]
        return x, function(x)[:, None] + 0.05 * torch.randn(count, 1), function.bounds

    torch.manual_seed(0)
    sides = {name: lambda case, model=model: next_point(model, *case) for name, model in MODELS.items()}
    ours, peer = (
        own[0].seconds for own in measuring.time_in_turn(sides, [data(rows)], repeats=1, warm_up=data(20)).values()
    )
    print(f"One step at {rows:,} points: {ours:.1f} s, and the GP {peer:.1f} s, which is {peer / ours:.1f} times that.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    [names] = measuring.chosen([*FUNCTIONS, "long"])
    regrets([name for name in names if name in FUNCTIONS])
    if "long" in names:
        long_step(5000)
