"""Beyond the range of the training inputs the band widens, and every joint question agrees with it."""

import pickle
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch import nn

import laplacebnn as lb
from laplacebnn.calibration.widening import BEND_FACTOR, fit_widening
from laplacebnn.likelihoods.general.calibration import Calibration, Noise, NoiseTerm, Widening
from laplacebnn.model.problem import Problem
from laplacebnn.prediction.joint import GroupedOutputs
from tests.problems import AS_GIVEN, close, plane, randn

pytestmark = pytest.mark.xdist_group("beyond")
X = torch.linspace(-2, 2, 60, dtype=torch.float64)[:, None]
Y = (2 * X).sin() + 0.1 * randn(60, 1)
OUTSIDE = torch.tensor([[-3.0], [-2.5], [2.5], [3.0]], dtype=torch.float64)


@cache
def fitted():
    return lb.fit(lb.Model(lb.mlp(1, 6, 1, seed=0)), (X, Y))


def textbook(post):
    return replace(post.linearised, calibration=Calibration())


class Formula(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.weight = nn.Parameter(torch.ones((), dtype=torch.float64))
        self.function = function

    def forward(self, x):
        return self.weight * self.function(x)


def widening_of(function, x):
    problem = Problem(lb.Model(Formula(function)), (x, function(x)))
    return fit_widening(problem.model, problem)


@pytest.mark.parametrize("structure", ["full", "kron", "diag"])
def test_the_band_is_the_textbook_s_inside_and_covers_beyond(structure):
    post = fitted()
    if structure != "full":
        post = lb.fit(lb.Model(post.model.to_module()), (X, Y), lb.Laplace(structure=structure, optimizer=None))
    without = replace(post.linearised, calibration=replace(post.calibration, widening=None))
    assert torch.equal(post.predictive(X).variance, without.predictive(X, False).variance)
    beyond = post.predictive(OUTSIDE)
    assert ((beyond.mean - (2 * OUTSIDE).sin()).abs() < 2 * beyond.epistemic_variance.sqrt()).all()
    assert "wider beyond" in repr(post)


def test_a_last_layer_in_float32_is_widened_and_can_select():
    model = lb.Model(fitted().model.to_module().float()).restrict("last_layer")
    post = lb.fit(model, (X, Y), lb.Laplace(structure="kron", optimizer=None))
    assert post.calibration.widening is not None
    assert set(lb.select(post, OUTSIDE, 2).tolist()) == {0, 3}


def test_the_slope_beyond_follows_the_bending_of_each_input():
    x = torch.cat([X, randn(60, 1), torch.ones_like(X)], 1)
    # The slope 2 x of a parabola has the variance 16 / 3 over [-2, 2], and the mean 0.
    slopes = widening_of(lambda x: x[:, :1] ** 2, x).slopes
    assert slopes[0][0] == pytest.approx(BEND_FACTOR * (16 / 3) ** 0.5, rel=0.01)
    assert slopes[1:] == ((0.0,), (0.0,))
    assert widening_of(lambda x: x[:, :1] - 3 * x[:, 1:2], x) is None
    assert widening_of(lambda x: x[:, :1] + 0.01 * x[:, :1] ** 2, x).slopes[0][0] < 0.1


def test_the_widening_does_not_depend_on_the_units():
    x = randn(3000, 2)
    shift, scale = x.new_tensor([1990.0, -3.0]), x.new_tensor([30.0, 0.01])

    def function(x):
        return (x[:, :1] * x[:, 1:]).sin()

    plain = widening_of(function, x)
    moved = widening_of(lambda x: 7 + 100 * function((x - shift) / scale), shift + scale * x)
    close(moved.basis(shift + scale * 3 * x[:20]), 100 * plain.basis(3 * x[:20]), 1e-6)


@pytest.mark.parametrize(
    "prior, method",
    [
        (lb.Prior(1.0), lb.Laplace(optimizer=None)),
        (None, lb.Laplace(optimizer=None, tune=lb.Evidence(fixed="alpha"))),
        (None, lb.Laplace(optimizer=None, tune=None)),
        (None, lb.Laplace(optimizer=None, calibrate=False)),
    ],
)
def test_a_user_who_states_alpha_or_asks_for_the_textbook_gets_no_widening(prior, method):
    assert lb.fit(lb.Model(fitted().model.to_module(), prior=prior), (X, Y), method).calibration.widening is None


def test_linear_and_wide_models_get_none():
    assert lb.fit(lb.Model(lb.mlp(3, (), 1, seed=0)), plane(40)).calibration == Calibration()
    assert lb.fit(lb.Model(lb.wide(1, 1, features=32)), (X, Y)).calibration.widening is None


def test_every_question_agrees_with_a_dense_computation():
    post = lb.fit(lb.Model(lb.mlp(2, 3, 2, seed=0), lb.Gaussian(4.0)), (randn(20, 2), randn(20, 2, seed=1)), AS_GIVEN)
    noise = Noise((0.5, 2.0), (NoiseTerm(1, 0, (0.0, 2.0), (-1.0, 1.0)),))
    widening = Widening((-1.0, -1.0), (1.0, 1.0), ((0.5, 0.7), (1.1, 1.3)))
    linearised = replace(post.linearised, calibration=Calibration(noise=noise, epistemic=3.0, widening=widening))
    x = torch.tensor([[1.5, 0.0], [3.0, -2.0], [-2.0, -1.5], [0.0, 0.0]], dtype=torch.float64)

    profile = torch.stack([torch.ones(4), torch.tensor([0.5, 1, -1, -1]).exp()], 1).double()
    variances = (profile * x.new_tensor([0.5, 2.0])).flatten()
    scale = (3 * profile.clamp(min=1)).sqrt().flatten()
    expected = post.output_covariance(x) * scale * scale[:, None]
    for distances, slopes in (([0.5, 2, 0, 0], (0.5, 0.7)), ([0, 0, 1, 0], (0.5, 0.7)), ([0, 1, 0.5, 0], (1.1, 1.3))):
        expected += torch.kron(x.new_tensor(distances).outer(x.new_tensor(distances)), x.new_tensor(slopes).diag() ** 2)

    predictive = linearised.predictive(x, False)
    close(predictive.epistemic_variance.flatten(), expected.diagonal(), 1e-6)
    close(predictive.aleatoric_variance.flatten(), variances, 1e-6)
    close(linearised.joint(x).covariance(), expected, 1e-6)
    close(GroupedOutputs(post.quadratic, linearised.calibration)(x[None])[1].view(8, 8), expected, 1e-6)
    sampled = linearised.sample_outputs(x, 40_000, seed=0).flatten(1).T.cov()
    assert ((sampled - expected).abs() < 0.03 * expected.diagonal().outer(expected.diagonal()).sqrt()).all()
    [(_, measurements)] = linearised.measurements(x)
    rows = torch.cat([measurements.row(index) for index in range(4)])
    in_noise_units = expected / variances.outer(variances).sqrt()
    close(measurements.solve(rows) @ rows.T, in_noise_units, 1e-6)
    close(measurements.covariances[1], in_noise_units[2:4, 2:4], 1e-6)
    for question in (lambda x: linearised.predictive(x, False).variance, lambda x: linearised.joint(x).covariance()):
        assert torch.autograd.gradcheck(question, (x[:2] + 0.1).requires_grad_(), fast_mode=True)


def test_select_goes_to_each_side_once():
    assert set(lb.select(fitted(), OUTSIDE, 2).tolist()) == {0, 3}


def test_the_widening_survives_saving_and_tuning(tmp_path):
    post = fitted()
    lb.save(post, tmp_path / "file")
    loaded = lb.load(tmp_path / "file")
    for other in (loaded, pickle.loads(pickle.dumps(post)), post.to("cpu")):
        assert other.calibration == post.calibration
        close(other.predictive(OUTSIDE).std, post.predictive(OUTSIDE).std)
    for other in (lb.tune(loaded), lb.tune(post, validation=(X[::2], Y[::2])), lb.tune(post, leave_one_out=(X, Y))):
        assert other.calibration.widening == post.calibration.widening


def test_an_update_takes_the_new_rows_into_the_range():
    x = X[:15] + 4
    updated = fitted().update((x, (2 * x).sin() + 0.1 * randn(15, 1)))
    (low,), (high,) = updated.calibration.widening.low, updated.calibration.widening.high
    assert -2.07 < low <= -2 and x.max() <= high < x.max() + 0.07
    assert torch.equal(updated.predictive(x).variance, textbook(updated).predictive(x, False).variance)
