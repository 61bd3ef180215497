"""A weight is a frequency: 2 is the row twice, and 0 is no row."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, Subset

import laplacebnn as lb
from tests import reference
from tests.extensions.gamma import Gamma
from tests.problems import AS_GIVEN, blobs, close, plane, randn, small_model, wave

pytestmark = pytest.mark.filterwarnings("ignore:Each row appears:laplacebnn.FitWarning")

ROWS = 40
COUNTS = torch.tensor([2, 0, 1, 3, 1] * 8)


class Wild(lb.Gaussian):
    """Noise with a beta, and with no formula for anything."""

    def distribution(self, output):
        return torch.distributions.Normal(output, self.beta**-0.5)


def case(name):
    """A likelihood, the number of outputs, and targets for `inputs()`."""
    signal = inputs() @ randn(3, 2, seed=1) / 2 + 0.4 * randn(ROWS, 2, seed=2)
    return {
        "Gaussian": (lb.Gaussian(), 2, signal),
        "a beta per output": (lb.Gaussian([5.0, 10.0]), 2, signal),
        "Student-t": (lb.StudentT(), 2, signal),
        "LogNormal": (lb.LogNormal(), 2, signal.exp()),
        "heteroscedastic": (lb.HeteroscedasticGaussian(), 2, signal[:, 0]),
        "Bernoulli": (lb.Bernoulli(), 2, signal > 0),
        "Categorical": (lb.Categorical(), 3, (signal > 0).sum(1)),
        "Poisson": (lb.Poisson(), 2, signal.exp().round()),
        "NegativeBinomial": (lb.NegativeBinomial(), 1, (2 + signal[:, 0] + randn(ROWS, seed=3)).exp().round()),
        "a user's own": (Gamma(3.0), 2, signal.exp()),
        "a user's own noise": (Wild(), 2, signal),
    }[name]


CASES = ["Gaussian", "a beta per output", "Student-t", "LogNormal", "heteroscedastic", "Bernoulli", "Categorical"]
CASES += ["Poisson", "NegativeBinomial", "a user's own", "a user's own noise"]


def inputs():
    return randn(ROWS, 3)


def both_ways(x, y, counts=COUNTS, **known):
    """The data with weights and with NaN under the zeros, and the same data with its rows repeated."""
    rows = torch.arange(len(x)).repeat_interleave(counts)
    holed = y.double().clone()
    holed[counts == 0] = torch.nan
    repeated = lb.Targets(y[rows], **{name: value[rows] for name, value in known.items()})
    return (x, lb.Targets(holed, weight=counts, **known)), (x[rows], repeated)


def assert_same(first, second, x, tolerance=1e-8):
    for name in ("log_evidence", "gamma", "alpha"):
        close(getattr(first, name), getattr(second, name), tolerance)
    close(first.model.betas, second.model.betas, tolerance)
    for name in ("mean", "variance"):
        close(getattr(first.predictive(x), name), getattr(second.predictive(x), name), tolerance)


@pytest.mark.parametrize("name", CASES)
def test_a_tuned_fit_of_every_likelihood(name):
    likelihood, outputs, y = case(name)
    fits = [lb.fit(small_model(3, (), outputs, likelihood, alpha=1.0), data) for data in both_ways(inputs(), y)]
    assert_same(*fits, randn(5, 3, seed=7))


@pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")
@pytest.mark.parametrize("name", ["Gaussian", "Categorical", "heteroscedastic"])
@pytest.mark.parametrize(
    ("curvature", "structure"),
    [
        *(("ggn", structure) for structure in ("full", "kron", "diag", lb.LowRank(100))),
        *(("empirical_fisher", structure) for structure in ("full", "kron", "diag")),
        ("exact", "full"),
    ],
)
@pytest.mark.parametrize("width", [3, 40], ids=["primal", "dual"])
def test_every_structure_and_curvature(name, curvature, structure, width):
    if width > 3 and (curvature == "exact" or structure != "full"):
        width = 5
    likelihood, outputs, y = case(name)
    method = lb.Laplace(curvature=curvature, structure=structure, optimizer=None)
    model = small_model(3, (width,), outputs, likelihood, groups="layer")
    assert_same(*(lb.fit(model, data, method) for data in both_ways(inputs(), y)), randn(5, 3, seed=7))


@pytest.mark.parametrize("structure", ["kron", "diag", "full"])
def test_a_convolution(structure):
    net = nn.Sequential(nn.Conv1d(1, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(4, 3)).double()
    method = lb.Laplace(structure=structure, optimizer=None, tune=None)
    pairs = both_ways(inputs()[:, None], case("Categorical")[2])
    assert_same(*(lb.fit(lb.Model(net, lb.Categorical()), data, method) for data in pairs), randn(5, 1, 3))


@pytest.mark.parametrize("likelihood", [lb.Gaussian(), lb.StudentT()])
@pytest.mark.parametrize("structure", ["full", "diag"])
def test_weights_beside_a_sigma_and_limits(likelihood, structure):
    x, y = plane(ROWS)
    known = {"sigma": 0.1 * randn(ROWS, seed=4).abs(), "left_censored": y[:, 0] < -1, "right_censored": y[:, 0] > 2}
    model = small_model(3, (), 1, likelihood)
    fits = [lb.fit(model, data, lb.Laplace(structure=structure)) for data in both_ways(x, y.clamp(-1, 2), **known)]
    assert_same(*fits, x)


@given(st.lists(st.integers(0, 3), min_size=12, max_size=12).filter(any))
def test_any_whole_weights_are_repeated_rows(counts):
    x, y = wave(12)
    method = lb.Laplace(structure="kron", optimizer=None, tune=None)
    assert_same(*(lb.fit(small_model(), data, method) for data in both_ways(x, y, torch.tensor(counts))), x)


def test_the_search_with_hidden_units():
    x, y = wave(ROWS)
    assert_same(*(lb.fit(small_model(hidden=3, alpha=1.0), data) for data in both_ways(x, y)), x, 1e-6)


def test_tuning_updating_and_comparing():
    x, y = plane(ROWS)
    start = lb.fit(small_model(3, (), alpha=1.0), plane(20, seed=5))
    weighted, repeated = both_ways(x, y)
    assert_same(lb.tune(start.update(weighted)), lb.tune(start.update(repeated)), x)
    assert_same(lb.tune(start, validation=weighted), lb.tune(start, validation=repeated), x, 1e-3)
    for post, pair in ((start, (weighted, repeated)), (classifier(), both_ways(*blobs(ROWS)))):
        first, second = (lb.compare({"fit": post}, data, reference="fit")["fit"] for data in pair)
        assert first == pytest.approx(second)
    rankings = [lb.rank_models({"line": small_model(3, (), alpha=1.0)}, data) for data in (weighted, repeated)]
    assert rankings[0]["line"] == pytest.approx(rankings[1]["line"])


def classifier():
    return lb.fit(small_model(2, (), 3, lb.Categorical()), blobs(30, seed=3))


def test_leave_one_out_leaves_out_one_copy():
    pairs = both_ways(*blobs(ROWS))
    first, second = (lb.tune(lb.fit(classifier().model, data), leave_one_out=data) for data in pairs)
    assert first.calibration.temperature > 1.05
    close(first.calibration.temperature, second.calibration.temperature, 1e-6)


def test_class_weights_change_the_frequencies():
    labels = (torch.arange(200) < 20).double()
    model = small_model(1, (), 1, lb.Bernoulli(), alpha=1e-6)
    post = lb.fit(model, (torch.zeros(200), lb.Targets(labels, weight=1 + 8 * labels)), lb.Laplace(tune=None))
    close(post.predictive(torch.zeros(1)).probs, [[0.5]], 1e-6)


@pytest.mark.parametrize("method", [lb.VI("full_rank"), lb.SVGD(60), lb.HMC(samples=400)], ids=["vi", "svgd", "hmc"])
def test_sampling_methods_find_the_posterior_of_the_repeated_rows(method):
    weighted, (x, y) = both_ways(*plane(ROWS, 1), counts=3 * COUNTS)
    mean, covariance, _ = reference.linear_posterior(x, y.values, 1.0, 10.0)
    draws = lb.fit(small_model(1, (), 1, lb.Gaussian(10.0), alpha=1.0), weighted, method).sample(4000, seed=0)
    std = covariance.diagonal().sqrt()
    assert ((draws.mean(0) - mean.flatten()).abs() < 0.2 * std).all()
    close(draws.std(0), std, 0.15)


def test_minibatches_carry_their_weights():
    weighted, (x, y) = both_ways(*plane(ROWS, 1), counts=3 * COUNTS)
    mean, covariance, _ = reference.linear_posterior(x, y.values, 1.0, 10.0)
    post = lb.fit(small_model(1, ()), weighted, lb.VI("full_rank", batch_size=10))
    close(post.covariance(), covariance, 0.25)
    close(post.model.weights, mean.flatten(), 0.02)


@pytest.mark.parametrize("beta", [4.0, [4.0, 9.0]])
@pytest.mark.parametrize("width", [3, 30], ids=["primal", "dual"])
def test_half_of_a_second_output_is_missing(beta, width):
    x, y = plane(ROWS, 3, 2)
    observed = torch.ones_like(y, dtype=torch.bool)
    observed[::2, 1] = False
    model = small_model(3, (width,), 2, lb.Gaussian(beta), alpha=0.7)
    masked = np.ma.masked_invalid(y.where(observed, torch.nan).numpy())
    post = lb.fit(model, (x, masked), AS_GIVEN)

    output, jacobian = reference.jacobian(model.network, x)
    betas = torch.tensor(beta, dtype=torch.float64).expand(ROWS, 2)[observed]
    rows = jacobian.reshape(ROWS, 2, -1)[observed]
    precision = 0.7 * torch.eye(model.dim, dtype=torch.float64) + rows.T @ (betas[:, None] * rows)
    log_likelihood = torch.distributions.Normal(output.view(ROWS, 2)[observed], betas.rsqrt()).log_prob(y[observed])
    log_det = precision.logdet() - model.dim * np.log(0.7)
    close(post.covariance(), precision.inverse())
    close(post.log_evidence, log_likelihood.sum() - 0.35 * model.weights.square().sum() - log_det / 2)


def test_outputs_with_gaps_and_their_own_hyperparameters_are_separate_fits():
    x, y = plane(ROWS, 3, 2)
    weight = torch.ones_like(y)
    weight[::2, 1] = 0

    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(3, 1).double()
            self.second = nn.Linear(3, 1).double()

        def forward(self, x):
            return torch.cat([self.first(x), self.second(x)], 1)

    both = lb.fit(lb.Model(Two(), lb.Gaussian([10, 10]), lb.Prior(groups="layer")), (x, lb.Targets(y, weight=weight)))
    apart = [lb.fit(small_model(3, (), alpha=1.0), data) for data in ((x, y[:, 0]), (x[1::2], y[1::2, 1]))]
    close(both.beta, [post.beta for post in apart], 1e-7)
    close(both.log_evidence, sum(post.log_evidence for post in apart))


def test_a_missing_row_may_overflow_the_likelihood():
    x = torch.cat([randn(20, 1), torch.tensor([[1e5]])])
    y = torch.cat([x[:20].exp().round(), torch.tensor([[torch.nan]])])
    model = small_model(1, (), 1, lb.Poisson())
    assert_same(lb.fit(model, (x, lb.Targets(y, weight=y.isfinite()))), lb.fit(model, (x[:20], y[:20])), x[:5])


def test_pixels_have_weights_of_their_own():
    net = nn.Conv1d(2, 3, 1).double()
    x, labels = randn(6, 2, 5), torch.arange(30).view(6, 5) % 3
    counts = torch.arange(30).view(6, 5) % 4
    image = lb.fit(lb.Model(net, lb.Categorical()), (x, lb.Targets(labels, weight=counts)), AS_GIVEN)
    pixels = (x.mT.reshape(30, 2, 1), lb.Targets(labels.view(30, 1), weight=counts.flatten()))
    close(image.covariance(), lb.fit(lb.Model(net, lb.Categorical(class_dim=1)), pixels, AS_GIVEN).covariance())


class Rows(torch.utils.data.Dataset):
    def __init__(self, x, targets):
        self.x = x
        self.targets = targets

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row], self.targets[row]


def test_loaders_of_every_kind():
    x, y = plane(ROWS)
    sigma = torch.full((ROWS,), 0.1, dtype=torch.float64)
    sigma[:5] = 0
    weight = COUNTS.clone()
    weight[:5] = 1
    weight[5:10] = 0
    targets = lb.Targets(y, weight=weight, sigma=sigma)
    expected = lb.fit(small_model(3, ()), (x, targets))
    by_row = [(x[row], lb.Targets(y[row], weight=weight[row], sigma=sigma[row])) for row in range(ROWS)]
    loaders = [
        [(x[:5], y[:5]), (x[5:10], lb.Targets(y[5:10], weight=0)), (x[10:], targets[10:])],
        DataLoader(Rows(x, targets), batch_size=7, shuffle=True),
        DataLoader(Subset(by_row, range(ROWS)), batch_size=7),
    ]
    for loader in loaders:
        assert_same(lb.fit(small_model(3, ()), loader), expected, x)
    streamed = lb.fit(expected.model, iter(loaders[0]), AS_GIVEN)
    assert_same(streamed, expected, x)
