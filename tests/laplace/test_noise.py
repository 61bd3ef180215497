"""Noise that plainly varies gets a predictive that varies, and even noise keeps the textbook's."""

from functools import cache

import pytest
import torch
from scipy import stats

import laplacebnn as lb
from laplacebnn.calibration.noise import Residuals, fit_noise
from laplacebnn.likelihoods.general.calibration import Calibration
from tests.problems import close, randn

pytestmark = pytest.mark.xdist_group("noise")


def noise_std(x):
    return 0.2 * (0.7 * x[:, 1:2].clamp(-2, 2)).exp()


def fanning(rows, seed=0):
    x = randn(rows, 3, seed=seed)
    return x, x[:, :1] + noise_std(x) * randn(rows, 1, seed=seed + 100)


def line(outputs=1, **parts):
    return lb.Model(lb.mlp(3, (), outputs, seed=0), **parts)


@cache
def fitted():
    return lb.fit(line(), fanning(1500))


def fit_to(x, residuals):
    ones = torch.ones_like(residuals)
    return fit_noise(Residuals(x, x[:, :1].sin(), residuals.square(), 0 * ones, ones), ones[0], None)


def test_the_noise_s_profile_is_recovered():
    post = fitted()
    x, _ = fanning(500, seed=1)
    ratios = post.predictive(x).aleatoric_variance.sqrt() / noise_std(x)
    assert ratios.log().abs().mean() < 0.07
    assert "varying with input 1" in repr(post) and len(post.calibration.noise.terms) == 1


def test_noise_in_proportion_to_the_prediction_is_found():
    x = randn(1000, 3).clamp(-2, 2)
    mean = 7 + x.sum(1, keepdim=True)
    post = lb.fit(line(), (x, mean * (1 + 0.02 * mean * randn(1000, 1, seed=1))))
    assert [term.column for term in post.calibration.noise.terms] == [None]


@pytest.mark.parametrize("dof", [2, 1000])
def test_even_noise_is_left_alone_whatever_its_tails(dof):
    draws = torch.tensor(stats.t(dof).rvs((100, 80, 1), random_state=0))
    assert sum(fit_to(randn(80, 3, seed=seed), draws[seed]) != Calibration() for seed in range(100)) <= 2


def test_a_few_outliers_with_the_neighbours_that_they_drag_are_not_taken_for_a_profile():
    x = torch.linspace(-2, 2, 100, dtype=torch.float64)[:, None]
    residuals = randn(100, 1)
    residuals[80:] -= 2.5
    assert fit_to(x, residuals).noise is not None
    residuals[[20, 85, 95]] = 25
    assert fit_to(x, residuals).noise is None


def test_the_profile_does_not_depend_on_the_units():
    x, y = fanning(300)
    plain, moved = fit_to(x, y - x[:, :1]), fit_to(2000 + 30 * x, y - x[:, :1])
    close(moved.noise.variances(2000 + 30 * x, y), plain.noise.variances(x, y), 1e-8)


def test_what_the_user_states_is_used_as_stated():
    data = fanning(300)
    assert lb.fit(line(), data).calibration.noise is not None
    assert lb.fit(line(prior=lb.Prior(1.0)), data).calibration == Calibration()
    for method in (lb.Laplace(calibrate=False), lb.Laplace(tune=lb.Evidence(fixed="beta"))):
        assert lb.fit(line(), data, method).calibration == Calibration()


@pytest.mark.filterwarnings("ignore:The outputs share one beta")
def test_outputs_that_share_a_beta_get_their_own_levels_and_gaps_do_not_count():
    x = randn(600, 3)
    y = x[:, :2] + x.new_tensor([0.1, 0.4]) * randn(600, 2, seed=1)
    y[::3, 0] = torch.nan
    post = lb.fit(line(2, likelihood=lb.Gaussian(5.0)), (x, lb.Targets(y, weight=~y.isnan())))
    expected = (y - x[:, :2]).square().nanmean(0).sqrt().tolist()
    assert post.predictive(x).aleatoric_variance.sqrt()[0].tolist() == pytest.approx(expected, rel=0.03)


def test_an_update_keeps_a_profile_only_while_the_new_rows_follow_it():
    post = fitted()
    assert post.update(fanning(200, seed=2)).calibration.noise == post.calibration.noise
    x, y = fanning(200, seed=2)
    assert post.update((x * x.new_tensor([1, -1, 1]), y)).calibration.noise is None


def test_the_profile_survives_saving_and_tuning(tmp_path):
    post = fitted()
    lb.save(post, tmp_path / "file")
    assert lb.tune(lb.load(tmp_path / "file")).calibration == post.calibration
    x, y = held_out = fanning(300, seed=3)
    tuned = lb.tune(post, validation=held_out)
    assert tuned.calibration.noise == post.calibration.noise
    assert tuned.predictive(x).log_prob(y).sum() >= post.predictive(x).log_prob(y).sum()
