"""NIST's nonlinear regression problems, from both starts: how many digits are right, and the time beside lmfit's."""

import json
import math
import os
from pathlib import Path

import numpy as np

import laplacebnn as lb


def problems():
    return json.loads((Path(os.environ["LAPLACEBNN_DATA"]) / "nist.json").read_text())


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
