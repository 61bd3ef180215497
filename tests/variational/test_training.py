"""Runs that go wrong, and options that are refused."""

import pytest
import torch
from torch.distributions import constraints

import laplacebnn as lb
from laplacebnn.variational.training import Schedule, train
from tests.densities import u1
from tests.problems import blobs, small_model, wave


def test_a_run_that_is_cut_short_warns():
    with pytest.warns(lb.ConvergenceWarning, match="step 40. Raise steps"):
        assert not lb.fit(small_model(), wave(), lb.VI(steps=40)).converged


def test_a_steady_climb_is_not_taken_for_a_plateau():
    point = torch.zeros((), requires_grad=True)
    with pytest.warns(lb.ConvergenceWarning):
        train("VI", [([point], 1.0)], lambda step: point + torch.randn(()), Schedule(rate=0.01, most=1500), False)


@pytest.mark.parametrize("spike", [1e30, torch.nan])
def test_one_wild_gradient_does_no_harm(spike):
    point = torch.zeros((), dtype=torch.float64, requires_grad=True)

    def objective(step):
        return -(point - 3).square() * (spike if step == 5 else 1)

    run = train("VI", [([point], 1.0)], objective, Schedule(rate=0.05, cooling=100), False)
    assert run.converged and abs(point - 3) < 0.01


@pytest.mark.parametrize("method", [lb.VI(), lb.SVGD()], ids=["vi", "svgd"])
def test_a_run_that_turns_to_nan_names_the_step_and_the_remedy(method):
    calls = iter(range(10**6))
    density = lb.Density(lambda z: -z.square().sum(1) * (1 if next(calls) < 700 else torch.nan), 2)
    with pytest.raises(RuntimeError, match=r"from step \d+. Lower learning_rate"):
        lb.fit(density, method=method)


def test_an_undeclared_bound_is_never_passed_over():
    density = lb.Density(lambda z: (2 * z.log() - z).sum(1), 1, init=[2.0])
    with pytest.raises((RuntimeError, lb.ConvergenceWarning), match="support="):
        lb.fit(density, method=lb.VI())


@pytest.mark.parametrize(
    "method", [lb.VI(), lb.HMC(), pytest.param(lb.Laplace(), marks=pytest.mark.slow)], ids=["vi", "hmc", "laplace"]
)
def test_an_improper_density_is_refused(method):
    with pytest.raises((RuntimeError, ValueError), match=r"normalisable|no peak"):
        lb.fit(lb.Density(lambda z: -z[:, 0].square() + z[:, 1], 2), method=method)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lb.VI("gaussian"), "Choose one of"),
        (lambda: lb.VI(steps=0), "steps"),
        (lambda: lb.SVGD(1), "particles"),
        (lambda: lb.HMC(acceptance=1), "acceptance"),
        (lambda: lb.VI(base=torch.distributions.Normal(0, 1)), "Only a flow"),
        (lambda: lb.fit(lb.Density(u1, 2), wave(), lb.VI()), "takes no data"),
        (lambda: lb.fit(small_model(), iter([wave()]), lb.VI()), "one-shot"),
        (lambda: lb.fit(lb.Density(u1, 2, support=constraints.boolean), method=lb.VI("planar")), "mean_field"),
        (lambda: lb.fit(small_model(2, (), 3, lb.Categorical()), blobs(), lb.VI(learn_beta=True)), "has a finite beta"),
        (lambda: lb.fit(small_model(2, (800, 800)), None, lb.VI("full_rank")), "GB of memory.*mean_field"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
