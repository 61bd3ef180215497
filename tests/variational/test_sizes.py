"""A count of draws that memory cannot hold is refused by name."""

import pytest
import torch

import laplacebnn as lb
from tests.problems import randn, small_model, wave

pytestmark = pytest.mark.filterwarnings("ignore::laplacebnn.ConvergenceWarning")
TOO_MANY = 10**12


@pytest.mark.parametrize("family", ["mean_field", "planar", "gp"])
def test_the_draws_of_a_step(family):
    with pytest.raises(MemoryError, match="Lower samples"):
        lb.fit(lb.Density(lambda z: -z.square().sum(1), 2), method=lb.VI(family, samples=TOO_MANY))


@pytest.mark.parametrize("method", [lb.VI(samples=100, batch_size=5000), lb.SVGD(100, batch_size=5000)])
def test_the_activations_of_a_step_count(method, monkeypatch):
    monkeypatch.setenv("LAPLACEBNN_MEMORY_GB", "0.01")
    with pytest.raises(MemoryError, match=r"100 (samples|particles)"):
        lb.fit(small_model(), wave(5000), method)


def test_a_prediction_from_particles():
    with pytest.raises(MemoryError, match="Lower samples"):
        lb.fit(small_model(hidden=()), wave(), lb.SVGD(steps=2)).predictive(randn(2, 2), samples=TOO_MANY)


def test_an_autoencoders_draws():
    x = randn(20, 3)
    vae = lb.variational.VAE(2, likelihood="gaussian", steps=2).fit(x)
    for draw in (lambda n: vae.encode(x, samples=n), lambda n: vae.sample(x, n), vae.generate):
        with pytest.raises(MemoryError, match=r"Lower (n|samples)"):
            draw(TOO_MANY)


def test_the_simulations_of_a_step():
    method = lb.variational.LikelihoodFree(torch.distributions.Normal(0.0, 1.0), lambda theta: theta, samples=TOO_MANY)
    with pytest.raises(MemoryError, match="Lower samples"):
        method.fit(randn(5, 1))
