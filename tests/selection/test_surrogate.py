"""`Surrogate` against a dense reference, and inside the real BoTorch."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
from botorch.acquisition import LogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.acquisition.multi_objective.logei import qLogExpectedHypervolumeImprovement
from botorch.acquisition.objective import ExpectationPosteriorTransform, ScalarizedPosteriorTransform
from botorch.models import ModelList
from botorch.optim import optimize_acqf
from botorch.utils.multi_objective.box_decompositions import FastNondominatedPartitioning

import laplacebnn as lb
from laplacebnn.core.errors import TooLargeError
from tests.problems import wave

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
BOUNDS = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)


def bowl(x, centre=0.3):
    return -(x - centre).square().sum(-1, keepdim=True)


@pytest.mark.parametrize(("structure", "rows"), [("full", 4), ("full", 30), ("kron", 30), ("diag", 30)])
@pytest.mark.parametrize("q", [1, 3])
@pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")
def test_the_joint_covariance_and_its_gradient_equal_a_dense_reference(structure, rows, q):
    x, y = wave(rows)
    network = lb.mlp(2, 3, 2, seed=0)
    method = lb.Laplace(structure=structure, optimizer=None, tune=None)
    posterior = lb.fit(lb.Model(network, lb.Gaussian([10.0, 4.0])), (x, torch.cat([y, -y], 1)), method)
    points = torch.randn(2, 4, q, 2, dtype=torch.float64, requires_grad=True)
    found = lb.Surrogate.from_posterior(posterior).posterior(points, observation_noise=True)

    by_name = torch.func.jacrev(lambda weights: torch.func.functional_call(network, weights, points))(
        dict(network.named_parameters())
    )
    jacobian = torch.cat([part.flatten(4) for part in by_name.values()], -1).flatten(2, 3)
    expected = (
        jacobian @ posterior.covariance() @ jacobian.mT + torch.tensor([0.1, 0.25] * q, dtype=torch.float64).diag()
    )
    torch.testing.assert_close(found.mean, network(points))
    torch.testing.assert_close(found.distribution.covariance_matrix, expected)
    gradients = [
        torch.autograd.grad(matrix.sin().sum(), points)[0]
        for matrix in (found.distribution.covariance_matrix, expected)
    ]
    torch.testing.assert_close(*gradients)


def test_two_fitted_outputs_are_independent_and_in_the_users_units():
    x = torch.rand(15, 2, dtype=torch.float64)
    y = torch.cat([1e6 * bowl(x) + 7, 1e-6 * bowl(x, 0.7)], 1)
    model = copy.deepcopy(lb.Surrogate(x, y))
    torch.testing.assert_close(model.posterior(x).mean / y.std(0), y / y.std(0), atol=0.02, rtol=0)
    points = torch.rand(3, 2, dtype=torch.float64)
    joint = model.posterior(points).distribution.covariance_matrix
    second = model.posteriors[1].output_covariance(points) * y[:, 1].var(correction=0)
    torch.testing.assert_close(joint[1::2, 1::2], second, rtol=1e-5, atol=0)
    torch.testing.assert_close(model.posterior(points, [1]).distribution.covariance_matrix, second, rtol=1e-5, atol=0)
    assert not joint[::2, 1::2].any()
    summed = model.posterior(
        points, posterior_transform=ScalarizedPosteriorTransform(torch.tensor([1.0, 0.0]).double())
    )
    torch.testing.assert_close(summed.variance[:, 0], joint.diagonal()[::2])


def best_points(acquisition, q=1):
    return optimize_acqf(acquisition, BOUNDS, q=q, num_restarts=2, raw_samples=64, sequential=True)[0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::botorch.exceptions.BotorchWarning")
def test_botorchs_acquisitions_find_the_optimum():
    x = torch.rand(14, 2, dtype=torch.float64)
    model = lb.Surrogate(x, bowl(x))
    assert bowl(best_points(LogExpectedImprovement(model, bowl(x).max()))) > -0.01
    noisy = lb.Surrogate(x, bowl(x), torch.full((14, 1), 1e-4))
    assert bowl(best_points(qLogNoisyExpectedImprovement(noisy, x), q=2)).max() > -0.02
    assert float(
        noisy.posterior(x[:1], observation_noise=True).variance - noisy.posterior(x[:1]).variance
    ) == pytest.approx(1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::botorch.exceptions.BotorchWarning")
def test_hypervolume_improvement_picks_from_the_pareto_set():
    x = torch.rand(20, 2, dtype=torch.float64)
    y = torch.cat([bowl(x), bowl(x, 0.7)], 1)
    reference = torch.tensor([-0.5, -0.5], dtype=torch.float64)
    partitioning = FastNondominatedPartitioning(reference, y)
    points = best_points(qLogExpectedHypervolumeImprovement(lb.Surrogate(x, y), reference, partitioning), q=2)
    assert (points[:, 0] - points[:, 1]).abs().max() < 0.1 and (points - 0.5).abs().max() < 0.25


@pytest.mark.parametrize("case", ["one point", "repeats", "constant", "float32", "no noise"])
def test_degenerate_data_are_less_certain_away_from_the_points(case):
    x = torch.rand(1 if case == "one point" else 6, 2, dtype=torch.float32 if case == "float32" else torch.float64)
    x = x.repeat(3, 1) if case in ("repeats", "no noise") else x
    y = torch.full((6, 1), 5.0) if case == "constant" else bowl(x)
    model = lb.Surrogate(x, y, 0 * y if case == "no noise" else None)
    near, far = model.posterior(x), model.posterior(x + 20)
    assert near.mean.dtype == x.dtype and (near.variance < far.variance).all()
    torch.testing.assert_close(near.mean, y.to(x), atol=0.05, rtol=0)


def wrapped(seed=0, rows=30):
    """Return a surrogate whose two outputs are correlated."""
    x, y = wave(rows)
    model = lb.Model(lb.mlp(2, 3, 2, seed=seed), lb.Gaussian(10.0))
    method = lb.Laplace(optimizer=None, tune=None)
    return lb.Surrogate.from_posterior(lb.fit(model, (x, torch.cat([y, -y], 1)), method))


def assert_same(found, expected):
    torch.testing.assert_close(found.mean, expected.mean)
    torch.testing.assert_close(found.distribution.covariance_matrix, expected.distribution.covariance_matrix)


def test_transforms_get_the_mean_and_the_covariance_in_their_own_layout():
    model, points = wrapped(), torch.randn(5, 3, 2, dtype=torch.float64)
    plain = model.posterior(points)
    covariance = plain.distribution.covariance_matrix.view(5, 3, 2, 3, 2)
    averaged = model.posterior(points, posterior_transform=ExpectationPosteriorTransform(3))
    torch.testing.assert_close(averaged.mean, plain.mean.mean(1, keepdim=True))
    torch.testing.assert_close(averaged.distribution.covariance_matrix, covariance.mean((1, 3)))
    weights = torch.tensor([2.0, -1.0], dtype=torch.float64)
    summed = model.posterior(points, posterior_transform=ScalarizedPosteriorTransform(weights))
    expected = torch.einsum("bicjd,c,d->bij", covariance, weights, weights)
    torch.testing.assert_close(summed.distribution.covariance_matrix, expected)


def test_a_transform_gets_x_if_it_takes_it():
    model, points = wrapped(), torch.randn(3, 2, dtype=torch.float64)
    assert model.posterior(points, posterior_transform=lambda posterior, X=None: X) is points
    variance = model.posterior(points, posterior_transform=lambda posterior: posterior.variance)
    torch.testing.assert_close(variance, model.posterior(points).variance)


def test_integer_points_are_real_numbers():
    model, points = wrapped(), torch.tensor([[1, 0], [2, -1]])
    assert_same(*(model.posterior(own, observation_noise=True) for own in (points, points.double())))


@pytest.mark.parametrize("kind", ["fitted", "wrapped"])
def test_a_state_dict_and_a_pickle_hold_the_whole_fit(kind):
    x, points = torch.rand(6, 2, dtype=torch.float64), torch.rand(3, 2, dtype=torch.float64)
    if kind == "fitted":
        source, other = lb.Surrogate(x, 5 + 9 * bowl(x)), lb.Surrogate(x[:1], bowl(x[:1]))
    else:
        source, other = wrapped(), wrapped(seed=1, rows=4)
    file = io.BytesIO()
    torch.save(ModelList(source).state_dict(), file)
    ModelList(other).load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for restored in (other, pickle.loads(pickle.dumps(source))):
        assert_same(*(own.posterior(points, observation_noise=True) for own in (restored, source)))


def test_a_pickle_holds_nothing_but_its_posteriors():
    model = wrapped(rows=4)
    assert b"DualCurvature" not in pickle.dumps(model)
    assert len(pickle.dumps(model)) < len(pickle.dumps(model.posteriors)) + 1000


@pytest.mark.parametrize("shape", [(30_000, 2), (2000, 500, 2)])
def test_too_many_joint_points_are_refused(shape, monkeypatch):
    monkeypatch.setenv("LAPLACEBNN_MEMORY_GB", "8")
    with pytest.raises(TooLargeError, match="unsqueeze"):
        wrapped().posterior(torch.zeros(shape))


def test_bad_input():
    x = torch.rand(5, 2, dtype=torch.float64)
    with pytest.raises(ValueError, match="same rows"):
        lb.Surrogate(x, bowl(x)[:4])
    with pytest.raises(ValueError, match=r"\(..., q, 2\)"):
        lb.Surrogate(x, bowl(x)).posterior(torch.rand(1, 3))


@pytest.mark.slow
def test_a_missing_extra_gives_the_install_command():
    code = "import sys; sys.modules['botorch'] = None; import laplacebnn as lb; lb.Surrogate"
    assert "pip install botorch" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
