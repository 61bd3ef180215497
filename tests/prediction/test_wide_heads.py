"""A last layer's prediction keeps its covariances factored."""

import math
import pickle

import pytest
import torch

import laplacebnn as lb
from laplacebnn.core import memory
from laplacebnn.core.buffers import BlockStore
from laplacebnn.likelihoods.categorical import pairwise_log_probs
from laplacebnn.prediction import predictive
from tests import reference
from tests.problems import close, randn

CLASSES = 40


def fit_head(structure):
    model = lb.Model(lb.mlp(3, (4,), CLASSES, seed=0), lb.Categorical()).restrict("last_layer")
    method = lb.Laplace(structure=structure, optimizer=None, tune=None)
    return lb.fit(model, (randn(80, 3), torch.arange(80) % CLASSES), method)


def pairwise_by_the_formula(logits, covariance):
    variances = covariance.diagonal(dim1=-2, dim2=-1)
    of_differences = variances[..., None] + variances[..., None, :] - 2 * covariance
    differences = (logits[..., None, :] - logits[..., None]) / (1 + math.pi * of_differences / 8).sqrt()
    return (-differences.logsumexp(-1)).log_softmax(-1)


@pytest.mark.parametrize("structure", ["kron", "diag"])
def test_factored_covariances_give_the_dense_answer(structure, monkeypatch):
    monkeypatch.setattr(memory, "CACHE_NUMEL", 2 * CLASSES**2)
    post, x = fit_head(structure), randn(5, 3, seed=1)
    logits, slopes = reference.jacobian(post.model.to_module(), x)
    slopes = slopes[..., -post.model.dim :]
    expected = pairwise_by_the_formula(logits, slopes @ post.covariance() @ slopes.mT)
    pred = post.predictive(x)
    x.zero_()
    close(pred.probs, expected.exp())
    close(pred.log_prob(torch.arange(5)), expected.diagonal())
    close(pickle.loads(pickle.dumps(pred)).probs, expected.exp())


@pytest.mark.parametrize("structure", ["kron", "diag"])
def test_a_prediction_keeps_two_numbers_for_each_output(structure, monkeypatch):
    kept = []

    class CountingStore(BlockStore):
        def copy(self, tensor):
            kept.append(tensor.numel())
            return super().copy(tensor)

    monkeypatch.setattr(predictive, "BlockStore", CountingStore)
    monkeypatch.delattr(predictive.Chunk, "of")  # which would keep a whole mixture
    monkeypatch.setitem(memory.BATCH_NUMEL, "cpu", 100 * CLASSES**2)
    assert fit_head(structure).predictive(randn(500, 3)).probs.shape == (500, CLASSES)
    assert sum(kept) == 500 * 2 * CLASSES


def test_a_variance_that_overflows_is_refused_at_once():
    model = lb.Model(lb.mlp(3, (), 4, seed=0), lb.Categorical())
    post = lb.fit(model, (randn(8, 3), torch.arange(8) % 4), lb.Laplace(structure="diag", optimizer=None, tune=None))
    with pytest.raises(ValueError, match="NaN or infinite"):
        post.predictive(1e200 * randn(2, 3))


@pytest.mark.parametrize("scale", [1, 3000])
def test_pairwise_probabilities_and_their_gradients_survive_huge_logits(scale):
    logits, root = (scale * randn(2, 5)).requires_grad_(), randn(2, 5, 5, seed=1).requires_grad_()
    found, expected = (rule(logits, root @ root.mT) for rule in (pairwise_log_probs, pairwise_by_the_formula))
    close(found, expected)
    gradients = (torch.autograd.grad(value[:, 0].sum(), (logits, root)) for value in (found, expected))
    for found_gradient, expected_gradient in zip(*gradients):
        close(found_gradient, expected_gradient)
