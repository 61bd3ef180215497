"""What a curve refuses, and what it warns of."""

import math

import numpy as np
import pytest
import torch
from scipy import optimize
from torch import distributions as d

import laplacebnn as lb
from tests.curves.problems import column, decay, decay_data, fit, numpy_decay

START = {"height": 3.0, "rate": 0.3}

BAD_PARAMETERS = {
    "has no argument 'tau'": START | {"tau": 1.0},
    "needs 'rate'": {"height": 1.0},
    "x as its first argument": START | {"t": 1.0},
    "'rate' starts at -1": START | {"rate": lb.Parameter(-1, bounds=(0, None))},
    "'rate' starts at 0": START | {"rate": lb.Parameter(0, prior=d.LogNormal(0.0, 1.0))},
    r"'rate\[1\]' starts at 3": START | {"rate": lb.Parameter([1, 3], prior=d.Uniform(0.0, 2.0))},
    "'rate' must have low below high": START | {"rate": lb.Parameter(1, bounds=(2, 0))},
    "'rate' is discrete": START | {"rate": lb.Parameter(1, prior=d.Poisson(1.0))},
    "'rate' has shape": START | {"rate": lb.Parameter(1, prior=d.Normal(torch.zeros(2), 1.0))},
    "'rate' has no mass": START | {"rate": lb.Parameter(-1, prior=d.HalfNormal(1.0), bounds=(-2, -1))},
    "start of 'rate' must be finite": START | {"rate": math.nan},
    "start of 'rate' must be a number": START | {"rate": "fast"},
    "nothing to infer": {name: lb.Parameter(1, fixed=True) for name in START},
}


@pytest.mark.parametrize(("message", "parameters"), BAD_PARAMETERS.items())
def test_bad_parameters(message, parameters):
    with pytest.raises((ValueError, TypeError), match=message):
        lb.curve(decay, parameters)


BAD_FUNCTIONS = {
    "NaN or infinite at its start, at row 8": lambda t, height, rate: height * (1 - t).sqrt() * rate,
    r"returned shape \(\) for 40 points": lambda t, height, rate: decay(t, height, rate).sum(),
    r"returned shape \(39,\)": lambda t, height, rate: decay(t, height, rate)[1:],
    r"output of shape \(40,\)": lambda t, height, rate: decay(t[:, None] + t, height, rate),
    "calls numpy.*numpy=True": numpy_decay,
    "loses the gradient of 'rate'.*numpy=True": lambda t, height, rate: height * math.exp(-rate) ** t,
    "returns a ndarray.*numpy=True": lambda t, height, rate: np.asarray(t) * float(height * rate),
    "other values each time": lambda t, height, rate: decay(t, height, rate) + torch.randn_like(t),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("message", "function"), BAD_FUNCTIONS.items())
def test_bad_functions(message, function):
    with pytest.raises(ValueError, match=message):
        fit(function, START, decay_data())


@pytest.mark.parametrize("rows", [1, 2])
def test_too_few_points(rows):
    with pytest.raises(ValueError, match=r"too few for 2 parameters with flat priors \('height', 'rate'\)"):
        fit(decay, START, decay_data(rows))


@pytest.mark.parametrize(
    ("method", "remedy"), [(lb.Laplace(structure="diag"), 'structure="full"'), (lb.Laplace(optimizer="adam"), '"auto"')]
)
def test_options_that_do_not_suit_a_curve(method, remedy):
    with pytest.raises(ValueError, match=remedy):
        fit(decay, START, decay_data(), method)


def test_a_default_beta_that_is_held():
    with pytest.warns(lb.FitWarning, match="held at its default"):
        fit(decay, START, decay_data(), lb.Laplace(tune=None))


@pytest.mark.parametrize("library", [np, torch])
def test_parameters_that_the_data_cannot_tell_apart(library):
    def product(t, gain, height, rate):
        return gain * height * library.exp(-rate * t)

    with pytest.warns(lb.FitWarning, match="cannot tell 'gain', 'height' apart"):
        posterior = fit(product, {"gain": 1.0} | START, decay_data(), numpy=library is np)
    assert posterior.parameters()["gain"]["std"] > 1e3
    assert column(posterior, "std")[2] == pytest.approx(column(fit(decay, START, decay_data()), "std")[1], rel=0.02)


def test_a_parameter_with_no_effect():
    with pytest.warns(lb.FitWarning, match="say nothing about 'idle'"):
        posterior = fit(lambda t, height, rate, idle: decay(t, height, rate), START | {"idle": 1.0}, decay_data())
    assert posterior.parameters()["idle"]["std"] > 1e9


@pytest.mark.parametrize("start", [0.0, 0.3, 0.6])
def test_a_parameter_that_ends_on_a_bound(start):
    data = decay_data()
    with pytest.warns(lb.FitWarning, match="'rate' ended on a bound"):
        posterior = fit(decay, START | {"rate": lb.Parameter(start, bounds=(0, 0.6))}, data)
    expected, _ = optimize.curve_fit(lambda t, height: numpy_decay(t, height, 0.6), *data)
    np.testing.assert_allclose(column(posterior, "estimate"), [*expected, 0.6], rtol=1e-7)
    assert posterior.parameters()["rate"]["upper"] == 0.6 > posterior.parameters()["rate"]["lower"]
    assert posterior.sample(100, seed=0)[:, 1].max() <= 0.6


def test_a_posterior_far_from_gaussian():
    t = np.linspace(0, 5, 12)
    y = numpy_decay(t, 5, 5) + 0.4 * np.random.default_rng(0).normal(size=12)
    with pytest.warns(lb.FitWarning, match="posterior of 'rate' is far from Gaussian"):
        fit(decay, START, (t, y))


def test_a_start_on_the_end_of_a_priors_range_moves_inside():
    posterior = fit(decay, START | {"rate": lb.Parameter(0, prior=d.HalfNormal(10.0))}, decay_data())
    assert posterior.parameters()["rate"]["estimate"] == pytest.approx(0.7, abs=0.03)


def test_loading_needs_the_same_function_and_a_prior_that_is_not_torchs(tmp_path):
    class Own(d.Normal):
        pass

    model = lb.curve(decay, START | {"rate": lb.Parameter(0.3, prior=Own(1.0, 1.0))})
    posterior = lb.fit(model, decay_data())
    path = tmp_path / "curve"
    lb.save(posterior, path)
    with pytest.raises(ValueError, match="function="):
        lb.load(path)
    with pytest.raises(ValueError, match="not the function that was saved"):
        lb.load(path, function=lambda t, height, rate: height / (1 + rate * t), prior=model.prior)
    with pytest.raises(ValueError, match="Own of 'rate'"):
        lb.load(path, function=decay)
    assert lb.load(path, net=model.network, prior=model.prior).parameters() == posterior.parameters()
