"""Several inputs together, loaders, and sampled weights."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import laplacebnn as lb
from tests import reference
from tests.problems import AS_GIVEN, blobs, close, plane, randn, small_model


@pytest.mark.parametrize("subset", ["*", "last_layer"])
@pytest.mark.parametrize(
    ("structure", "rows"), [("full", 3), ("full", 30), ("kron", 30), ("diag", 30), (lb.LowRank(25), 10)], ids=str
)
def test_joint_outputs_match_the_dense_reference(structure, rows, subset):
    model = small_model(2, (4,), 3, lb.Categorical())
    post = lb.fit(model.restrict(subset), blobs(rows), lb.Laplace(structure=structure, optimizer=None, tune=None))
    x = randn(4, 2, seed=5)[[0, 1, 2, 3, 3]]  # a repeated row makes the covariance singular
    output, slopes = reference.jacobian(model.network, x)
    slopes = slopes.flatten(0, 1)[:, -len(post.model.weights) :]
    expected = slopes @ post.covariance() @ slopes.T
    close(post.output_covariance(x), expected)
    close(post.output_covariance(DataLoader(x, batch_size=2)), expected)
    draws = post.sample_outputs(DataLoader(x, batch_size=2), 20_000, seed=0)
    assert ((draws.mean(0) - output).flatten().abs() < 0.03 * expected.diagonal().sqrt()).all()
    close(draws.flatten(1).T.cov(), expected, 0.04)
    close(draws[:, 3], draws[:, 4])


def test_a_seed_fixes_the_function_wherever_it_is_read():
    post, x = lb.fit(small_model(3), plane(), AS_GIVEN), randn(6, 3, seed=5)
    close(post.sample_outputs(x[:2], 3, seed=1), post.sample_outputs(x, 3, seed=1)[:, :2])


def test_joint_outputs_are_differentiable_by_the_inputs():
    post, x = lb.fit(small_model(3), plane(), AS_GIVEN), randn(2, 3, seed=5).requires_grad_()
    assert torch.autograd.gradcheck(post.output_covariance, x)
    assert torch.autograd.gradcheck(lambda x: post.sample_outputs(x, 2, seed=0), x)


def test_a_joint_covariance_that_cannot_fit_is_refused():
    with pytest.raises(MemoryError, match="Pass fewer"):
        lb.fit(small_model(3), plane(), AS_GIVEN).output_covariance(randn(300_000, 3))


@pytest.mark.parametrize("samples", [None, 20])
def test_a_loader_predicts_as_its_rows_do(samples):
    x, y = blobs(23)
    post = lb.fit(small_model(2, (4,), 3, lb.Categorical()), (x, y), AS_GIVEN)
    expected = post.predictive(x, samples=samples)
    loaders = [DataLoader(x, batch_size=11), DataLoader(TensorDataset(x, y), batch_size=5), TensorDataset(x)]
    for loader in [*loaders, iter(x.split(7)), list(x.split(7))]:
        pred = post.predictive(loader, samples=samples)
        close(pred.probs, expected.probs)
        close(pred.log_prob(y), expected.log_prob(y))


@pytest.mark.parametrize("subset", ["*", "last_layer"])
@pytest.mark.filterwarnings("ignore:The network is far from linear")
def test_sampled_weights_run_through_the_network_itself(subset):
    x, y = plane(outputs=2)
    post = lb.fit(small_model(3, outputs=2).restrict(subset), (x, y), AS_GIVEN)
    outputs = torch.stack([post.model.replace(weights=w).to_module()(x) for w in post.sample(30, seed=4)]).detach()
    pred = post.predictive(x, samples=30, seed=4)
    close(pred.mean, outputs.mean(0))
    close(pred.variance, outputs.var(0, correction=0) + 0.1)
    densities = torch.distributions.Normal(outputs, 0.1**0.5).log_prob(y).sum(-1).exp()
    close(pred.log_prob(y), densities.mean(0).log())
