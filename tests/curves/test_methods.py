"""Named priors under VI, SVGD and HMC, and beside a network."""

import math
import pickle

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as d
from torch import nn

import laplacebnn as lb
from tests.curves.problems import around, column, decay, decay_data, fit, line, numpy_decay, on_grid

PARAMETERS = {"height": lb.Parameter(3.0, bounds=(0, 20)), "rate": lb.Parameter(0.3, prior=d.LogNormal(0.0, 1.0))}
HMC = lb.HMC(chains=16, warmup=100, samples=150)


@pytest.mark.parametrize("method", [HMC, lb.VI("full_rank"), lb.SVGD(60)], ids=["hmc", "vi", "svgd"])
def test_each_method_agrees_with_quadrature_and_can_be_saved(method, tmp_path):
    data = decay_data(15, noise=0.5)
    posterior = fit(decay, PARAMETERS, data, method, likelihood=lb.Gaussian(4.0))

    def log_prior(height, rate):
        return stats.lognorm(1).logpdf(rate) - math.log(20)

    log_evidence, means, stds = on_grid(numpy_decay, around(posterior, 0), log_prior, data, 4.0)
    assert (abs(column(posterior, "estimate") - means) < 0.1 * stds).all()
    np.testing.assert_allclose(column(posterior, "std"), stds, rtol=0.08)
    assert posterior.derived(lambda rate: 2 * rate)["std"] == pytest.approx(2 * stds[1], rel=0.08)
    assert float(posterior.predictive([0.0]).mean) == pytest.approx(means[0], abs=0.1 * stds[0])
    assert "is held fixed" in repr(posterior)
    if isinstance(method, lb.VI):
        assert posterior.final_elbo == pytest.approx(log_evidence, abs=0.05)
        assert float(posterior.std()["rate"]) == pytest.approx(stds[1], rel=0.08)
    lb.save(posterior, tmp_path / "curve")
    for loaded in (lb.load(tmp_path / "curve", function=decay), pickle.loads(pickle.dumps(posterior))):
        assert loaded.parameters() == posterior.parameters()


def test_laplaces_elbo_is_near_its_evidence():
    posterior = fit(decay, PARAMETERS, decay_data())
    assert posterior.elbo() == pytest.approx(posterior.log_evidence, abs=0.02)


def test_hmc_integrates_out_a_noise_level_that_was_not_given():
    x = np.linspace(-1, 1, 7)
    data = (x, 1e6 * (x + np.random.default_rng(0).normal(size=7)))
    model = pickle.loads(pickle.dumps(lb.curve(line, {"intercept": 0.0, "slope": 0.0})))
    sampled = lb.fit(model, data, lb.HMC(chains=32, warmup=100, samples=300))
    exact = lb.fit(model, data)  # a line's posterior is the Student-t of its intervals, 1.31 times a Gaussian's
    widths = [column(posterior, "upper") - column(posterior, "lower") for posterior in (sampled, exact)]
    np.testing.assert_allclose(*widths, rtol=0.07)
    assert "integrated out" in repr(sampled)


@pytest.mark.slow
def test_holding_a_poorly_estimated_noise_level_warns():
    with pytest.warns(lb.FitWarning, match="held at its estimate from only"):
        fit(decay, PARAMETERS, decay_data(8), lb.VI("full_rank", batch_size=4))


@pytest.mark.slow
def test_hmc_on_a_numpy_function_whose_mode_is_on_a_bound():
    y = np.array([-0.5, 0.1, -0.2, -0.2])
    level = {"level": lb.Parameter(1.0, bounds=(0, None))}
    method = lb.HMC(warmup=100, samples=300)
    posterior = fit(lambda x, level: level + 0 * x, level, (y, y), method, likelihood=lb.Gaussian(1.0), numpy=True)
    exact = stats.truncnorm(0.4, math.inf, -0.2, 0.5)
    assert posterior.parameters()["level"]["estimate"] == pytest.approx(exact.mean(), rel=0.12)
    assert posterior.parameters()["level"]["std"] == pytest.approx(exact.std(), rel=0.12)


class TrendAndNetwork(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.slope = nn.Parameter(torch.tensor(1.0))
        self.gain = nn.Parameter(torch.tensor(0.0))
        self.net = lb.mlp(3, hidden, 1, seed=0)

    def forward(self, x):
        return self.slope * x[:, :1] + self.gain * x[:, 4:] + self.net(x[:, 1:4])


def hybrid(hidden, slope_prior, rows=80, **options):
    x = torch.randn(rows, 5, dtype=torch.float64)
    y = 2 * x[:, 0] + x[:, 1].tanh() + 8 * x[:, 4] + 0.2 * torch.randn(rows)
    prior = lb.Prior(parameters={"slope": slope_prior, "gain": None}, **options)
    return lb.Model(TrendAndNetwork(hidden).double(), prior=prior), (x, y)


@pytest.mark.filterwarnings("ignore:The evidence is undefined")
@pytest.mark.parametrize("groups", ["all", "tensor"])
def test_the_evidence_tunes_the_rest_of_a_linear_model_at_its_maximum(groups):
    model, (x, y) = hybrid((), d.Normal(1.5, 0.25), groups=groups)
    posterior = lb.fit(model, (x, y))
    design = torch.cat([x[:, [0, 4, 1, 2, 3]], torch.ones(80, 1)], 1).numpy()

    def log_evidence(alpha, beta):
        """The flat prior is the limit of a wide one, times its width."""
        variances = np.array([0.25**2, 1e6, *[1 / float(alpha[0])] * 3, 1 / float(alpha[-1])])
        covariance = design * variances @ design.T + np.eye(80) / beta
        offset = y.numpy() - 1.5 * design[:, 0]
        log_det = np.linalg.slogdet(2 * np.pi * covariance)[1]
        return (math.log(2e6 * math.pi) - log_det - offset @ np.linalg.solve(covariance, offset)) / 2

    best = log_evidence(posterior.alpha, posterior.beta)
    assert posterior.log_evidence == pytest.approx(best, abs=2e-3)
    for factor in (0.9, 1.1):
        assert log_evidence(factor * posterior.alpha, posterior.beta) < best
        assert log_evidence(posterior.alpha, factor * posterior.beta) < best
    assert list(posterior.parameters()) == ["slope", "gain"]
    assert len(posterior.gamma) == len(posterior.groups) + 2


@pytest.mark.parametrize("optimizer", ["cg", "lbfgs", pytest.param("adam", marks=pytest.mark.slow)])
def test_named_parameters_beside_hidden_units_have_the_dense_error_bars(optimizer):
    model, (x, y) = hybrid((4,), d.LogNormal(0.0, 1.0), groups="layer")
    posterior = lb.fit(model, (x, y), lb.Laplace(optimizer=optimizer))
    fitted = posterior.model
    jacobian = torch.autograd.functional.jacobian(lambda w: fitted.function(w, x)[:, 0], fitted.weights)
    slope = posterior.parameters()["slope"]
    prior = torch.cat(
        [torch.tensor([slope["estimate"] ** -2, 0]), posterior.alpha.repeat_interleave(torch.tensor([16, 5]))]
    )
    std = (posterior.beta * jacobian.T @ jacobian + prior.diag()).inverse().diagonal().sqrt()
    np.testing.assert_allclose(column(posterior, "std"), std[:2], rtol=1e-6)
    assert (abs(column(posterior, "estimate") - [2, 8]) < 3.5 * std[:2].numpy()).all()


@pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")
@pytest.mark.parametrize(
    "method", [lb.VI(steps=600), lb.HMC(warmup=60, samples=60, max_leapfrog=16)], ids=["vi", "hmc"]
)
@pytest.mark.slow
def test_sampling_methods_beside_hidden_units(method):
    model, data = hybrid((2,), d.LogNormal(0.0, 1.0))
    laplace = lb.fit(model, data)
    sampled = lb.fit(laplace.model, data, method)
    assert (abs(column(sampled, "estimate") - column(laplace, "estimate")) < column(laplace, "std")).all()
    np.testing.assert_allclose(column(sampled, "std"), column(laplace, "std"), rtol=0.35)


def test_a_subset_keeps_its_named_priors_and_a_plain_network_has_none():
    model, data = hybrid((), d.Normal(0.0, 9.0), groups="tensor", alpha=[1.0, 2.0])
    restricted = model.restrict(["gain", "net.0.bias"])
    assert restricted.prior.parameters == {"gain": None}
    assert restricted.alpha.tolist() == [2.0]
    with pytest.raises(ValueError, match="no named parameters"):
        lb.fit(lb.Model(nn.Linear(5, 1)), data).parameters()
