"""`Surrogate` against a dense reference, and inside the real BoTorch."""

import copy
import subprocess
import sys

import pytest
import torch
from botorch.acquisition import LogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.acquisition.multi_objective.logei import qLogExpectedHypervolumeImprovement
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.optim import optimize_acqf
from botorch.utils.multi_objective.box_decompositions import FastNondominatedPartitioning

import laplacebnn as lb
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
