"""`select` against greedy choices by dense determinants."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import laplacebnn as lb
from laplacebnn.selection import designs_of, greedy_picks
from tests.problems import blobs, wave

AS_GIVEN = {"optimizer": None, "tune": None}


def picks_and_gains(posterior, candidates, count, targets=None):
    return zip(*greedy_picks(designs_of(posterior, candidates, count, targets), count))


@settings(max_examples=8)
@given(st.integers(0, 1000), st.integers(1, 3), st.sampled_from([3, 30]), st.sampled_from(["full", "diag"]))
def test_the_gain_of_a_batch_is_the_change_in_ln_det_a(seed, outputs, rows, structure):
    torch.manual_seed(seed)
    x, candidates = torch.randn(rows + 20, 4, dtype=torch.float64).split([rows, 20])
    model = lb.Model(nn.Linear(4, outputs, bias=False).double(), lb.Gaussian(3.0), lb.Prior(0.5))
    posterior = lb.fit(model, (x, torch.randn(rows, outputs)), lb.Laplace(structure=structure, **AS_GIVEN))
    picks, gains = picks_and_gains(posterior, candidates, 7)
    before = posterior.covariance().inverse()[:4, :4]
    after = before + 3 * candidates[list(picks)].T @ candidates[list(picks)]
    assert sum(gains) == pytest.approx(outputs * float(after.logdet() - before.logdet()) / 2)
    assert len(set(picks)) == 7 and list(gains) == sorted(gains, reverse=True)


def test_a_quadratic_is_measured_at_its_ends_and_its_middle():
    model = lb.curve(lambda x, a, b, c: a + b * x + c * x**2, dict.fromkeys("abc", 0.0), lb.Gaussian(100.0))
    posterior = lb.fit(model, (np.linspace(-1, 1, 4), np.zeros(4)), lb.Laplace(tune=None))
    grid = np.linspace(-1, 1, 11).repeat(20)
    assert set(grid[lb.select(posterior, grid, 30)].round(9)) == {-1, 0, 1}


def dense_information(precision, measured, target):
    """Return what observing `measured` w with unit noise tells about `target` w."""
    before, after = (target @ matrix.inverse() @ target.T for matrix in (precision, precision + measured.T @ measured))
    return (before.logdet() - after.logdet()) / 2


@pytest.mark.parametrize("has_targets", [False, True])
@pytest.mark.parametrize("task", ["one output", "two noise levels", "classes", "known errors"])
def test_picks_equal_a_dense_greedy_search(task, has_targets):
    x, y = blobs(25) if task == "classes" else wave(25)
    likelihood, outputs, y = {
        "one output": (lb.Gaussian(30.0), 1, y),
        "two noise levels": (lb.Gaussian([30.0, 2.0]), 2, torch.cat([y.view(25, 1)] * 2, 1)),
        "classes": (lb.Categorical(), 3, y),
        "known errors": (lb.Gaussian(50.0), 1, lb.Targets(y, sigma=0.1)),
    }[task]
    posterior = lb.fit(lb.Model(lb.mlp(2, 3, outputs, seed=0), likelihood), (x, y), lb.Laplace(**AS_GIVEN))
    inputs = torch.randn(16, 2, dtype=torch.float64)
    model = posterior.model
    rows = torch.autograd.functional.jacobian(lambda w: model.function(w, inputs), model.weights)
    if task == "classes":
        p = model.function(model.weights, inputs).softmax(1)
        values, vectors = torch.linalg.eigh(p.diag_embed() - p[:, :, None] * p[:, None])
        rows = (vectors * values.clamp(min=0).sqrt()[:, None]).mT[:, 1:] @ rows
    else:
        rows = rows * (1 / model.betas + 0.01 * (task == "known errors")).rsqrt()[:, None]

    precision = posterior.covariance().inverse()
    targets = rows[12:] if has_targets else [torch.eye(model.dim).double()]
    picks, gains = picks_and_gains(posterior, inputs[:12], 4, inputs[12:] if has_targets else None)
    for step, (pick, gain) in enumerate(zip(picks, gains)):
        expected = {
            index: float(sum(dense_information(precision, rows[index], target) for target in targets)) / len(targets)
            for index in set(range(12)) - set(picks[:step])
        }
        assert pick == max(expected, key=expected.get)
        assert gain == pytest.approx(expected[pick], rel=1e-5)
        precision = precision + rows[pick].T @ rows[pick]


@pytest.mark.slow
def test_an_estimator_picks_in_a_gap_and_spreads_its_batch():
    random = np.random.default_rng(0)
    area = np.r_[random.uniform(0, 30, 35), random.uniform(70, 100, 35)]
    frame = pd.DataFrame({"area": area, "kind": random.choice(["a", "b"], 70)})
    fitted = lb.BayesianMLPRegressor(target="real", random_state=0).fit(
        frame, np.sin(area / 8) + random.normal(0, 0.05, 70)
    )
    pool = pd.DataFrame({"kind": "a", "area": np.repeat(np.linspace(1, 99, 50), 2)})
    for targets in (None, pool):
        chosen = pool["area"].iloc[lb.select(fitted, pool, 3, targets)]
        assert 30 < chosen.iloc[0] < 70 and chosen.nunique() == 3


def test_bad_input():
    posterior = lb.fit(lb.Model(lb.mlp(2, (), 1, seed=0)), wave(25))
    assert sorted(lb.select(posterior, torch.zeros(3, 2), 3).tolist()) == [0, 1, 2]
    with pytest.raises(ValueError, match="only 3 candidates"):
        lb.select(posterior, torch.zeros(3, 2), 4)
    with pytest.raises(ValueError, match="3 input column"):
        lb.select(posterior, torch.zeros(5, 3), 1)
    with pytest.raises(TypeError, match="Laplace posterior or a fitted estimator"):
        lb.select(posterior.model, torch.zeros(5, 2), 1)
