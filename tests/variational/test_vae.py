import copy
import dataclasses
import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Bernoulli, MultivariateNormal, Normal
from torch.utils.data import DataLoader, TensorDataset

import laplacebnn as lb
from laplacebnn.data import dataset
from laplacebnn.variational import VAE, Planar, Radial
from laplacebnn.variational.autoencoder import Autoencoder
from laplacebnn.variational.unlabelled import Rows
from laplacebnn.variational.vae import FittedVAE

BITS = (torch.rand(40, 6, generator=torch.Generator().manual_seed(0)) < 0.3).double()
POSTERIORS = ["diagonal", Planar(3), Radial(3)]


class Product(nn.Module):
    def forward(self, z):
        return z[:, :1] * z[:, 1:]


def brief(x=BITS, seed=0, **options):
    with pytest.warns(lb.ConvergenceWarning, match="Raise steps"):
        return VAE(2, **{"steps": 4, "hidden": 8, "batch_size": 16} | options).fit(x, seed=seed, progress=False)


def product_gaps(seed=0, **options):
    """From ln p(x), a 1-D integral over z1, to the ELBO and to the importance-sampled estimate."""
    torch.manual_seed(seed)
    z1, z2, noise = torch.randn(3, 6000, 1)
    x, x_test = (z1 * z2 + 0.3 * noise).split(5000)
    grid = torch.linspace(-8, 8, 801)
    joint = Normal(0, (grid**2 + 0.09).sqrt()).log_prob(x_test) + Normal(0, 1).log_prob(grid)
    exact = joint.logsumexp(1) + math.log(0.02)
    vae = VAE(2, decoder=Product(), likelihood=lb.Gaussian(1 / 0.09), **options).fit(x, seed=seed, progress=False)
    return (exact - vae.elbo(x_test, samples=50)).mean(), (exact - vae.log_prob(x_test)).mean()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_on_the_defaults_a_planar_posterior_nearly_closes_the_gap_to_a_known_likelihood(seed):
    bound, sampled = product_gaps(seed, posterior="planar")
    assert 0 < bound < 0.22
    assert -0.01 < sampled < 0.05


@pytest.mark.slow
def test_a_diagonal_posterior_leaves_that_gap_open():
    assert 0.6 < product_gaps()[0] < 1


def test_a_frozen_linear_decoder_gives_the_exact_posterior_and_likelihood():
    decoder = nn.Linear(2, 3, bias=False).requires_grad_(False)
    weight = decoder.weight.copy_(torch.tensor([[1.0, 0.5], [1.0, -0.5], [0.0, 0.5]]))
    exact = MultivariateNormal(torch.zeros(3), weight @ weight.T + torch.eye(3) / 4)
    options = VAE(2, decoder=decoder, likelihood=lb.Gaussian(4.0), hidden=(), learning_rate=0.03, steps=800)
    vae, x = options.fit(exact.sample((1000,)), progress=False), exact.sample((200,))
    covariance = (torch.eye(2) + 4 * weight.T @ weight).inverse()
    mean = 4 * x @ weight @ covariance
    assert vae.converged
    assert torch.equal(vae.network.decoder.weight, weight)
    assert torch.allclose(vae.encode(x), mean, atol=0.06)
    assert torch.allclose(vae.reconstruct(x), mean @ weight.T, atol=0.08)
    assert torch.allclose((vae.sample(x, 100) - mean).std((0, 1)), covariance.diag().sqrt(), rtol=0.04)
    assert torch.allclose(vae.log_prob(x), exact.log_prob(x), atol=0.06)
    assert (vae.elbo(x) - exact.log_prob(x)).mean().abs() < 0.02
    assert torch.allclose(vae.generate(20_000).T.cov(), exact.covariance_matrix, atol=0.05)


@pytest.mark.parametrize("posterior", POSTERIORS)
def test_importance_sampling_agrees_with_quadrature_under_a_bent_posterior(posterior):
    decoder = nn.Linear(2, 6).double()
    vae, x = brief(posterior=posterior, decoder=decoder, batch_size=512), BITS[:4]
    with torch.no_grad():
        vae.network.head.weight.normal_(0, 0.2)
        vae.network.head.bias[2:4] = 1.5
        vae.network.head.bias[4:] += 0.5
        z = torch.cartesian_prod(*[torch.linspace(-6, 6, 61).double()] * 2)
        given_z = Bernoulli(logits=vae.network.decoder(z)[:, None]).log_prob(x).sum(-1)
    exact = (given_z + Normal(0, 1).log_prob(z).sum(-1, True)).logsumexp(0) + 2 * math.log(0.2)
    assert torch.allclose(vae.log_prob(x, samples=30_000), exact, atol=0.04)
    assert (vae.elbo(x, samples=2000) < exact - 0.1).all()


@pytest.mark.slow
def test_the_defaults_learn_columns_of_any_scale_and_their_noise():
    scales = torch.tensor([1e-3, 1.0, 1e3, 10.0, 0.1])
    exact = MultivariateNormal(100 * scales, (1 + 0.09 * torch.eye(5)) * scales.outer(scales))
    vae, x = VAE(1, likelihood="gaussian").fit(exact.sample((1000,)), progress=False), exact.sample((500,))
    assert vae.converged
    assert -0.03 < (exact.log_prob(x) - vae.log_prob(x, samples=50)).mean() < 0.1
    assert torch.allclose(vae.network.noise, 0.3 * scales, rtol=0.2)


def test_a_constant_column_is_exact_from_the_start():
    x = torch.randn(50, 3, dtype=torch.float64).index_fill(1, torch.tensor(2), 0.1)
    vae = brief(x, likelihood="gaussian")
    assert torch.equal(vae.reconstruct(x, samples=2)[:, 2], x[:, 2])
    assert vae.network.noise[2] == 1e-3
    assert vae.log_prob(x).isfinite().all()


def test_held_out_rows_stop_it_from_memorising_noise():
    x, x_test = (torch.rand(260, 40) < 0.5).float().split([60, 200])
    stopped = VAE(8).fit(x, progress=False)
    assert stopped.converged
    assert stopped.log_prob(x_test, samples=50).mean() > 40 * math.log(0.5) - 1.5


@pytest.mark.parametrize("likelihood", ["bernoulli", "gaussian", lb.Gaussian(2.0)])
@pytest.mark.parametrize("shape", [(), (1,), (2, 1, 3)])
def test_rows_keep_their_shape(shape, likelihood):
    x = torch.randint(2, (20, *shape), dtype=torch.uint8)
    vae = brief(x.numpy(), likelihood=likelihood, posterior="planar")
    assert vae.reconstruct(x).shape == vae.generate(20).shape == vae.decode(vae.encode(x)).shape == x.shape
    assert vae.log_prob(x[:1], samples=3).shape == vae.elbo(x[:1]).shape == (1,)
    assert vae.sample(x, 3).shape == (3, 20, 2)
    assert vae.encode(x).dtype == torch.float32


def test_every_form_of_data_gives_the_same_fit_and_the_seed_decides_it():
    pairs, state = TensorDataset(BITS, torch.arange(40)), torch.get_rng_state()
    history = brief().history
    forms = [BITS.numpy(), BITS.tolist(), pairs, DataLoader(pairs, 7), pairs.tensors, iter(BITS.split(9))]
    for form in [*forms, [{"pixels": BITS, "labels": BITS[:, 0]}]]:
        assert brief(form).history == history
    with torch.inference_mode():
        assert brief(BITS.clone()).history == history
    assert brief(seed=1).history != history
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("limit", [0, 2**20], ids=["streamed", "kept"])
@given(count=st.integers(10, 60), size=st.integers(1, 9), loaded=st.integers(1, 20))
def test_held_out_rows_never_train(limit, count, size, loaded):
    rows = Rows(DataLoader(torch.arange(count).float()[:, None], loaded, shuffle=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dataset, "MAX_CACHED_BYTES", limit)
        rows.cache()
    batches, held = rows.split(count, size, hold=True)
    seen = torch.stack(list(itertools.islice(batches, 20 * count // size))).unique()
    assert len(held) == count // 10
    assert sorted([*seen.tolist(), *held.flatten().tolist()]) == list(range(count))


def test_no_network_sees_more_than_a_few_batches(monkeypatch):
    monkeypatch.setattr(dataset, "MAX_CACHED_BYTES", 0)
    decoder, sizes, x = nn.Linear(2, 6), [], BITS.repeat(20, 1)
    decoder.register_forward_pre_hook(lambda module, z: sizes.append(len(z[0])))
    vae = brief([x], decoder=decoder)
    assert max(sizes) == 16
    vae.log_prob(x[:33], samples=300), vae.reconstruct(x), vae.generate(1000)
    assert max(sizes) == 8 * 16
    with pytest.raises(ValueError, match="one-shot"):
        VAE(2).fit(iter([x]))


def test_the_users_modules_are_copied_and_a_state_dict_rebuilds_the_fit():
    encoder = nn.Sequential(nn.Conv1d(2, 4, 2), nn.BatchNorm1d(4), nn.Dropout(0.5)).double()
    decoder = nn.Sequential(nn.Linear(2, 6), nn.BatchNorm1d(6)).double().requires_grad_(False)
    x, before = BITS.float().reshape(-1, 2, 3), copy.deepcopy([encoder.state_dict(), decoder.state_dict()])
    vae = brief(x, encoder=encoder, decoder=decoder, posterior="radial", likelihood="gaussian")
    torch.testing.assert_close([encoder.state_dict(), decoder.state_dict()], before, rtol=0, atol=0)
    torch.testing.assert_close(vae.network.decoder.state_dict(), before[1], rtol=0, atol=0)
    assert encoder.training and decoder.training and encoder[0].weight.grad is None
    assert not torch.equal(vae.network.encoder[0].weight, encoder[0].weight)
    assert torch.allclose(vae.encode(x)[5:6], vae.encode(x[5:6]))
    network = Autoencoder(vae.options, (2, 3), x.double())
    network.load_state_dict(vae.network.state_dict())
    assert torch.equal(FittedVAE(vae.options, network.eval(), (), False, None).log_prob(x), vae.log_prob(x))


def test_options_and_results_are_immutable():
    vae = brief(posterior=Planar(3))
    assert "planar flow of 3 layers; NOT converged after 4 steps" in repr(vae)
    with pytest.raises(AttributeError, match="immutable"):
        vae.converged = True
    with pytest.raises(dataclasses.FrozenInstanceError):
        vae.options.latent = 3


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (BITS / 2, {}, r"0 or 1, but row 0 holds 0.5.*gaussian"),
        (BITS.index_fill(0, torch.tensor(37), math.nan), {"batch_size": 8}, "NaN.*row 37"),
        (BITS[:0], {}, "no rows"),
        (iter([]), {}, "no rows"),
        (BITS[:, :0], {}, "no values"),
        (BITS[:5], {}, "too few.*set steps"),
        (np.array([["a", "b"]]), {}, "text"),
        ([BITS, BITS[:, :2]], {}, "one shape"),
        ([{"a": BITS, "b": BITS}], {}, "one tensor"),
        (BITS, {"decoder": nn.Linear(2, 5)}, r"shape \(5,\).*\(6,\)"),
        (BITS, {"decoder": nn.Linear(3, 6)}, r"decoder must take.*\[rows, 2\]"),
        (BITS, {"encoder": nn.Linear(5, 4)}, r"encoder must take.*\[rows, 6\]"),
        (BITS, {"encoder": nn.GRU(6, 4)}, "tuple.*features"),
        (BITS, {"encoder": nn.Flatten(0)}, r"shape \(18,\) for 3 rows"),
        (BITS, {"encoder": nn.Linear(6, 4), "decoder": nn.Linear(2, 6).double()}, "one dtype"),
        (BITS, {"likelihood": lb.Gaussian([1.0, 2.0])}, "2 values.*6 columns"),
        (BITS, {"likelihood": lb.Categorical()}, "Unknown likelihood"),
        (BITS, {"posterior": "full_rank"}, "Unknown posterior.*planar"),
        (BITS, {"hidden": (8, 0)}, "hidden"),
        (BITS, {"steps": 0}, "steps"),
        (BITS, {"learning_rate": -1}, "learning_rate"),
    ],
)
def test_bad_input_names_what_was_expected(x, options, message):
    with pytest.raises(ValueError, match=message):
        VAE(2, **options).fit(x, progress=False)


def test_bad_queries_name_what_was_expected():
    vae = brief()
    for query, message in [
        (lambda: vae.encode(BITS[0]), r"fitted to \(6,\)"),
        (lambda: vae.log_prob(BITS - 1), "0 or 1"),
        (lambda: vae.log_prob(BITS, samples=0), "samples"),
        (lambda: vae.decode(BITS), r"\[rows, 2\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            query()
    with pytest.raises(TypeError, match="Module"):
        VAE(2, decoder=torch.sin)
