"""Predictions with a range, a log scale or several modes, against scipy and against their own samples."""

import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

import laplacebnn as lb
from laplacebnn.likelihoods.general.calibration import Calibration
from laplacebnn.likelihoods.general.mixture import mixture_of
from laplacebnn.likelihoods.general.quantiles import quantile_between
from laplacebnn.likelihoods.shaped import Shaped
from laplacebnn.prediction.predictive import Chunk, Predictive
from tests.problems import close

MEANS, STDS, WEIGHTS = np.array([-0.5, 1.0, 0.2, 1.5]), np.array([0.3, 0.6, 0.2, 0.4]), np.array([0.1, 0.4, 0.2, 0.3])
SHAPES = {
    "plain": {"low": (-math.inf,), "high": (math.inf,)},
    "bounded": {"low": (0.0,), "high": (1.8,)},
    "logs": {"low": (-math.inf,), "high": (math.inf,), "shift": (0.0,), "top": (2.0,)},
    "logs with zeros": {"low": (0.0,), "high": (math.inf,), "shift": (1.0,), "top": (2.0,)},
}


def predictive(shape, rows=1, dof=5.0, **options):
    def by_row(values):
        return torch.tensor(values)[:, None].expand(-1, rows)

    likelihood = Shaped(modes=2, **SHAPES[shape], **options)
    variances = by_row(STDS**2)[..., None]
    mixture = mixture_of(likelihood, by_row(MEANS)[..., None], variances[..., None, None] / 4, Calibration(dof=dof))
    mixture.betas = 1 / (0.75 * variances)
    mixture.log_weights = by_row(np.log(WEIGHTS))
    return Predictive(likelihood, [Chunk.of(mixture)], mixture.means[0, :1], False)


def test_a_bound_has_the_mass_beyond_it():
    parts = stats.t(5, MEANS, STDS)
    expected = [WEIGHTS @ own for own in (parts.cdf(0), parts.pdf(0.7), parts.sf(1.8), 0 * MEANS)]
    close(predictive("bounded", 4).log_prob([0, 0.7, 1.8, 2]).exp(), expected)
    assert predictive("bounded", is_stated=False).log_prob([2.0]).isfinite()
    assert torch.cat(predictive("bounded").interval(0.99)).flatten().tolist() == [0, 1.8]


def test_the_log_scale_is_log_normal_below_its_knee():
    parts = stats.lognorm(STDS, scale=np.exp(MEANS))
    found = predictive("logs", dof=math.inf)
    close([found.log_prob([2.0]).exp().item(), found.cdf(2.0).item()], [WEIGHTS @ parts.pdf(2), WEIGHTS @ parts.cdf(2)])
    close(found.mean.item(), WEIGHTS @ parts.mean(), 2e-3)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_density_the_cdf_the_moments_and_the_samples_agree(shape):
    one = predictive(shape)
    draws = one.sample(200_000, seed=0).flatten().numpy()
    grid = np.linspace(*(end.item() + step for end, step in zip(one.interval(0.9999), (1e-9, -1e-9))), 20_001)
    many = predictive(shape, len(grid))
    cdf = many.cdf(grid).flatten().numpy()
    close(cdf[0] + integrate.cumulative_trapezoid(many.log_prob(grid).exp(), grid, initial=0), cdf, 1e-4)
    close(np.searchsorted(np.sort(draws), grid, side="right") / len(draws), cdf, 4e-3)
    close(one.cdf(one.quantile(0.6)), [[0.6]])
    close(one.mean.item(), draws.mean(), 0.01)
    close(one.std.item(), draws.std(), 0.03)
    assert abs(one.entropy() + predictive(shape, 20_000).log_prob(draws[:20_000]).mean()) < 0.04
    close(pickle.loads(pickle.dumps(one)).mean, one.mean)


def test_only_the_disagreement_of_members_is_epistemic():
    by_member = (WEIGHTS * MEANS).reshape(2, 2).sum(1) / 0.5
    found = predictive("plain", dof=math.inf)
    close(found.epistemic_variance.item(), by_member.var() + WEIGHTS @ STDS**2 / 4, 1e-6)
    assert 0.1 < found.mutual_information() < 0.5


def test_a_limit_and_a_sigma_are_scored_in_the_targets_units():
    found = predictive("logs with zeros")
    close(found.log_prob(lb.Targets([20.0], right_censored=[True])).exp(), 1 - found.cdf(20.0)[0])
    expected = WEIGHTS @ stats.norm.pdf(0.5, MEANS, np.hypot(STDS, 0.3))
    close(predictive("bounded", dof=math.inf).log_prob(lb.Targets([0.5], sigma=0.3)).exp().item(), expected)


@settings(max_examples=30)
@given(st.floats(0, 1e4), st.floats(1e-3, 10), st.floats(1e-6, 1 - 1e-6))
def test_a_mixtures_quantile_has_its_level(distance, width, level):
    means, stds = torch.tensor([[0.0, distance], [1.0, width]], dtype=torch.float64)

    def cdf(y):
        return torch.special.ndtr((y[:, None] - means) / stds).mean(1)

    own = means + stds * stats.norm.ppf(level)
    ends = own.amin(0, True).numpy(), own.amax(0, True).numpy()
    found = quantile_between(lambda y: cdf(torch.from_numpy(y)).numpy(), level, *ends)
    assert abs(cdf(torch.from_numpy(found)) - level) < 1e-5
