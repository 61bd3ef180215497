import pytest
import torch

import laplacebnn as lb
from tests.problems import AS_GIVEN, close, small_model, wave


@pytest.fixture(scope="module")
def trained():
    return lb.fit(small_model(), wave(), lb.Laplace(tune=None)).model.to_module()


@pytest.mark.parametrize("groups", ["all", "tensor", "ard"])
def test_tune_finds_the_maximum_and_keeps_the_weights(trained, groups):
    post = lb.fit(lb.Model(trained, prior=lb.Prior(groups=groups)), wave(), AS_GIVEN)
    tuned = lb.tune(post)
    assert torch.equal(tuned.model.weights, post.model.weights)
    assert (post.beta, post.alpha.unique().tolist()) == (10.0, [1.0])
    for factor in (0.95, 1.05):
        assert tuned.log_evidence_at(beta=tuned.beta * factor) < tuned.log_evidence
        for unit in torch.eye(len(tuned.alpha)):
            assert tuned.log_evidence_at(alpha=tuned.alpha * factor**unit) < tuned.log_evidence + 1e-7


def test_log_evidence_at_equals_a_fit_there_and_changes_nothing(trained):
    post = lb.fit(lb.Model(trained), wave(), AS_GIVEN)
    before = repr(post)
    there = lb.fit(lb.Model(trained, lb.Gaussian(50.0), lb.Prior(2.0)), wave(), AS_GIVEN)
    close(post.log_evidence_at(alpha=2.0, beta=50.0), there.log_evidence)
    assert repr(post) == before
    with pytest.raises(AttributeError, match="immutable"):
        post.alpha = 3.0


@pytest.mark.parametrize("structure", ["full", "kron", "diag"])
def test_the_history_starts_with_the_untuned_posterior(structure):
    post = lb.fit(small_model(), wave(), lb.Laplace(structure=structure, optimizer=None, tune=None))
    tuned = lb.tune(post)
    precision = torch.linalg.inv(post.covariance())
    for first in (tuned.history[0], post.history[0]):
        assert first.stage == "mode"
        close(first.gamma.sum(), post.model.dim - post.covariance().trace())
        close(first.log_evidence, -first.error - precision.logdet() / 2)


@pytest.mark.parametrize("structure", ["full", "kron", "diag"])
def test_a_posterior_first_used_in_inference_mode_still_gives_gradients(structure):
    post = lb.fit(small_model(), wave(), lb.Laplace(structure=structure, optimizer=None, tune=None))
    with torch.inference_mode():
        post.std()
    x = wave(3)[0].requires_grad_()
    post.predictive(x).variance.sum().backward()
    assert x.grad.abs().sum() > 0
