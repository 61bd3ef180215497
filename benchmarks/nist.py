"""NIST's nonlinear regression problems, from both starts: how many digits are right, and the time beside lmfit's."""

import gc
import json
import math
import statistics
import warnings
from functools import partial

import numpy as np
import torch
from scipy import optimize

import laplacebnn as lb
from benchmarks import measuring
from benchmarks.datasets import data_folder

#: The peers' options for stopping only where rounding leaves nothing to gain.
TIGHT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}
MOST_EVALUATIONS = 10_000


def problems():
    return json.loads((data_folder() / "nist.json").read_text())


def as_function(problem, library):
    """Return the problem's formula as a function of x and its parameters, in torch or in numpy."""
    names = {name: getattr(library, name) for name in ("exp", "cos", "sin", "arctan", "pi")}
    return eval(f"lambda x, {', '.join(problem['estimate'])}: {problem['formula']}", names)


def digits(found, certified):
    """Return the fewest digits on which two dicts of numbers agree."""
    errors = [abs(found[name] / value - 1) for name, value in certified.items()]
    return -math.log10(max(*errors, 1e-16)) if all(map(math.isfinite, errors)) else 0.0


def fit(problem, function, start, numpy):
    """Return the estimates, their standard deviations and the noise."""
    data = (np.array(problem["x"]), np.array(problem["y"]))
    posterior = lb.fit(lb.curve(function, start, numpy=numpy), data, progress=False)
    table = posterior.parameters()
    return *({name: table[name][column] for name in table} for column in ("estimate", "std")), posterior.beta**-0.5


def all_digits(problem, estimates, stds, noise):
    return (
        digits(estimates, problem["estimate"]),
        digits(stds, problem["std"]),
        digits({0: noise}, {0: problem["noise"]}),
    )


def by_curve_fit(problem, function, start, **options):
    x, y = np.array(problem["x"]), np.array(problem["y"])
    estimates, covariance = optimize.curve_fit(function, x, y, list(start.values()), **options)
    noise = np.sqrt(np.sum((function(x, *estimates) - y) ** 2) / (len(y) - len(start)))
    return dict(zip(start, estimates)), dict(zip(start, np.sqrt(covariance.diagonal()))), noise


def by_lmfit(problem, function, start, **options):
    import lmfit

    result = lmfit.Model(function).fit(np.array(problem["y"]), x=np.array(problem["x"]), **start, **options)
    stds = {name: parameter.stderr or math.nan for name, parameter in result.params.items()}
    return result.best_values, stds, result.redchi**0.5


def certified():
    """A pass is 6 digits in the estimates, and 4 in the rest (Lanczos1's 2)."""
    cases = [
        (name, problem, {library: as_function(problem, library) for library in (np, torch)}, start)
        for name, problem in problems().items()
        for start in problem["starts"]
    ]

    def side(solver, library, case):
        _, problem, functions, start = case
        try:
            return solver(problem, functions[library], start)
        except (RuntimeError, ValueError):  # a peer ran out of steps, or overflowed
            return None

    def passes(case, timing):
        name, problem, _, _ = case
        estimates, *spreads = all_digits(problem, *timing.result) if timing.result else (0, 0)
        return estimates >= 6 and min(spreads) >= (2 if name == "Lanczos1" else 4)

    central = TIGHT | {"method": "trf", "jac": "3-point", "max_nfev": MOST_EVALUATIONS}
    # lmfit's own step for finite differences is too coarse for six digits.
    tight_lmfit = {"max_nfev": MOST_EVALUATIONS, "fit_kws": TIGHT | {"epsfcn": None}}
    sides = {
        "`curve_fit`": partial(side, by_curve_fit, np),
        "`curve_fit`, tight": partial(side, partial(by_curve_fit, maxfev=MOST_EVALUATIONS, **TIGHT), np),
        "`curve_fit`, tight, central differences": partial(side, partial(by_curve_fit, **central), np),
        "lmfit": partial(side, by_lmfit, np),
        "lmfit, tight": partial(side, partial(by_lmfit, **tight_lmfit), np),
        "laplacebnn, torch": partial(side, partial(fit, numpy=False), torch),
        "laplacebnn, numpy": partial(side, partial(fit, numpy=True), np),
    }
    gc.freeze()  # or the collection before each of these many short runs would take minutes in all
    timings = measuring.time_in_turn(sides, cases, repeats=3, warm_up=cases[-3])
    medians = {name: statistics.median(timing.seconds for timing in own) for name, own in timings.items()}
    measuring.print_header("solver", f"passes of {len(cases)}", "median ms", "times lmfit's")
    for name, own in timings.items():
        ratio = medians[name] / medians["lmfit"]
        measuring.print_row(name, sum(map(passes, cases, own)), f"{1e3 * medians[name]:.1f}", f"{ratio:.1f}")


def long_decay(rows):
    t = np.linspace(0, 5, rows)
    y = 5 * np.exp(-0.7 * t) + 1 + 0.1 * np.random.default_rng(0).normal(size=rows)
    return {"x": t, "y": y, "formula": "a * exp(-b * x) + c", "estimate": {"a": 3.0, "b": 0.3, "c": 0.0}}


def fit_long(problem):
    model = lb.curve(as_function(problem, torch), problem["estimate"])
    return lb.fit(model, (problem["x"], problem["y"]), progress=False)


def memory_of_long(rows):
    fit_long(long_decay(100))
    return measuring.with_peak_memory(fit_long, long_decay(rows))[1]


def scaling():
    """A decay with an offset, on ever more points. The memory is beyond the user's own arrays."""
    sizes = (10**5, 10**6, 10**7)
    sides = {"ours": fit_long, "lmfit": lambda case: by_lmfit(case, as_function(case, np), case["estimate"])}
    timings = measuring.time_in_turn(sides, list(map(long_decay, sizes)), repeats=1, warm_up=long_decay(100))
    measuring.print_header("points", "seconds", "lmfit's", "MiB")
    for rows, ours, peer in zip(sizes, *timings.values()):
        memory = measuring.in_fresh_process(memory_of_long, rows)
        measuring.print_row(f"{rows:,}", f"{ours.seconds:.2f}", f"{peer.seconds:.2f}", f"{memory:.0f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    measuring.print_chosen_tables({"certified": certified, "scaling": scaling})
