"""Planar and radial flows: their maps, their densities, and what they reach."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import laplacebnn as lb
from laplacebnn.variational import Planar, Radial
from tests.densities import ENERGIES, conjugate, u1
from tests.problems import close, randn, small_model, wave

FAMILIES = st.sampled_from([Planar(3), Radial(3)])
brief = pytest.mark.filterwarnings("ignore::laplacebnn.ConvergenceWarning")


@given(FAMILIES, st.integers(1, 4), st.sampled_from([0.0, 1.0, 4.0, 30.0]), st.integers(0, 99))
def test_at_hostile_parameters_the_determinant_is_positive_and_autograds(family, dim, size, seed):
    z = randn(5, dim, seed=seed + 100)
    raw = size * randn(*family.identity(z[0]).shape, seed=seed)
    jacobians = torch.func.vmap(torch.func.jacrev(lambda row: family.forward(raw, row[None])[0][0]))(z)
    (sign, expected), (image, log_det) = jacobians.slogdet(), family.forward(raw, z)
    assert (sign == 1).all() and (log_det - expected).abs().max() < 1e-5
    assert (family.inverse(raw, image) - z).abs().max() < (1e-6 if size < 30 else 1e-3)


@given(FAMILIES, st.integers(1, 4))
def test_a_new_flow_is_the_identity(family, dim):
    z = randn(5, dim)
    image, log_det = family.forward(family.identity(z[0]), z)
    close(image, z)
    assert log_det.abs().max() < 1e-12


@brief
@pytest.mark.parametrize("family", [Planar(4), Radial(4)], ids=str)
def test_the_density_integrates_to_one_and_describes_the_samples(family):
    post, axis = lb.fit(lb.Density(u1, 2), method=lb.VI(family, steps=300)), torch.linspace(-7, 7, 300).double()
    grid = torch.cartesian_prod(axis, axis)
    mass = post.log_prob(grid).exp() * (axis[1] - axis[0]) ** 2
    close(mass.sum(), 1.0, 0.01)
    close(mass @ grid.square(), post.sample(100_000).square().mean(0), 0.02)
    close(post.flow.inverse(post.flow.forward(grid[::999])[0]), grid[::999])


def divergence(energy, family):
    log_prob, ln_z = ENERGIES[energy]
    return ln_z - lb.fit(lb.Density(log_prob, 2), method=lb.VI(family)).elbo(samples=50_000)


@pytest.mark.slow
def test_eight_radial_layers_fit_the_ring():
    assert -0.01 < divergence("U1", Radial(8)) < 0.1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The approximation fails its check")
@pytest.mark.parametrize(("energy", "limit"), [("U1", 0.05), ("U2", 0.05), ("U3", 0.15), ("U4", 0.15)])
def test_the_papers_energies(energy, limit):
    deep, shallow, plain = (divergence(energy, family) for family in (Planar(32), Planar(2), "mean_field"))
    assert -0.01 < deep < limit and deep < shallow < plain


@brief
@pytest.mark.parametrize("family", ["planar", "radial"])
@pytest.mark.parametrize("problem", [conjugate(), (small_model(), wave(40))], ids=["exact", "tanh"])
@pytest.mark.slow
def test_a_flow_on_a_laplace_posterior_is_no_worse(family, problem):
    model, data = problem
    base = lb.fit(model, data, lb.Laplace(tune=None))
    gain = lb.fit(base.model, data, lb.VI(family, base=base, steps=400)).elbo(samples=5000) - base.elbo(samples=5000)
    assert gain > 20 if len(model.weights) > 6 else abs(gain) < 0.002


@brief
def test_a_base_needs_only_sample_and_log_prob():
    gamma = torch.distributions.Gamma(torch.tensor([2.0]).double(), 1.0)
    density = lb.Density(lambda z: gamma.log_prob(z)[:, 0], 1, support=torch.distributions.constraints.positive)
    base = torch.distributions.LogNormal(torch.zeros(1).double(), 2.0)
    post = lb.fit(density, method=lb.VI(Planar(4), base=base, steps=800))
    assert -0.01 < post.elbo(samples=20_000) < 0.003 and post.log_prob([[-1.0]]) == -torch.inf
    close(post.log_prob([[1.0], [3.0]]), gamma.log_prob(torch.tensor([1.0, 3.0])), 0.05)
    with pytest.raises(ValueError, match="base gives"):
        lb.fit(lb.Density(u1, 2), method=lb.VI("planar", base=post))
