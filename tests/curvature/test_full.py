import pytest
import torch

import laplacebnn as lb
from tests import reference
from tests.problems import AS_GIVEN, blobs, close, randn, wave


@pytest.mark.parametrize("rows", [4, 30], ids=["dual", "primal"])
@pytest.mark.parametrize("curvature", ["ggn", "exact"])
@pytest.mark.parametrize("task", ["one beta", "a beta per output", "labels", "classes"])
def test_against_the_dense_reference(rows, curvature, task):
    net, (x, labels), y = lb.mlp(2, 4, 3, seed=0), blobs(rows), randn(rows, 3, seed=1)
    flags, binary = (y > 0).double(), torch.nn.BCEWithLogitsLoss(reduction="sum")
    likelihood, y, error = {
        "one beta": (lb.Gaussian(4.0), y, reference.squared_error(y, 4.0)),
        "a beta per output": (lb.Gaussian([4.0, 1.0, 9.0]), y, reference.squared_error(y, [4.0, 1.0, 9.0])),
        "labels": (lb.Bernoulli(), flags, lambda output: binary(output, flags)),
        "classes": (lb.Categorical(), labels, reference.cross_entropy(labels)),
    }[task]
    model = lb.Model(net, likelihood, lb.Prior([0.5, 1.0, 2.0, 3.0, 4.0], groups="ard"))
    post = lb.fit(model, (x, y), lb.Laplace(curvature=curvature, optimizer=None, tune=None))
    values, vectors = torch.linalg.eigh(
        (reference.gauss_newton if curvature == "ggn" else reference.hessian)(net, x, error)
    )
    kept = vectors * values.clamp(min=0) @ vectors.T
    covariance = torch.linalg.inv(kept + model.prior_precision.diag())
    close(post.eigenvalues, values.flip(0))
    close(post.covariance(), covariance)
    close(post.gamma, torch.bincount(model.weight_prior.grouping.index, (covariance @ kept).diagonal()))
    close(post.predictive(x + 1).output_variance, reference.output_variance(net, x + 1, covariance))


def test_float32_stays_finite_at_a_large_beta_and_a_small_alpha():
    x, y = wave(400)
    model = lb.Model(lb.mlp(2, 50, 1, dtype=torch.float32, seed=0), lb.Gaussian(1e4), lb.Prior(0.01))
    post = lb.fit(model, (x, y), AS_GIVEN)
    exact = lb.fit(lb.Model(model.to_module().double(), model.likelihood, model.prior), (x, y), AS_GIVEN)
    close(post.log_evidence, exact.log_evidence, 1e-5)
    close(post.predictive(x).output_variance, exact.predictive(x).output_variance, 1e-3)
