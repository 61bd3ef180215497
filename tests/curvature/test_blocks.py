"""The shortcuts in a Jacobian's blocks, against the products written out in full."""

import pytest
import torch
from torch import nn

import laplacebnn as lb
from laplacebnn.core import memory
from laplacebnn.curvature.jacobians import provider
from laplacebnn.curvature.jacobians.blocks import DenseBlock, Jacobian, LayerBlock, symmetric_product
from tests import reference
from tests.problems import AS_GIVEN, blobs, close, randn


def layer_block(rows, count, positions, outputs, inputs):
    indices = torch.arange(outputs * inputs).view(outputs, inputs)
    block = LayerBlock(indices, randn(rows, positions, inputs), randn(rows, count, positions, outputs, seed=1))
    return block, torch.einsum("nkto,nti->nkoi", block.g, block.a)


@pytest.mark.parametrize("shape", [(5, 200), (130, 96), (130, 97), (1700, 401)])
def test_a_symmetric_product_in_strips_and_pieces(shape):
    rows = randn(*shape)
    close(symmetric_product(rows), rows.T @ rows, 1e-13)
    close(symmetric_product(rows.T.contiguous().T), rows.T @ rows, 1e-13)


@pytest.mark.parametrize(("count", "outputs", "inputs"), [(1, 30, 9), (3, 17, 16), (2, 8, 33)])
def test_the_gram_matrix_from_distinct_pairs(count, outputs, inputs, monkeypatch):
    monkeypatch.setattr(memory, "CACHE_NUMEL", 1)  # so that the rows come in several pieces
    block, dense = layer_block(300, count, 1, outputs, inputs)
    other = DenseBlock(torch.arange(5)[None], randn(300, count, 1, 5, seed=2))
    assert block.has_quick_gram
    rows = torch.cat([other.values.flatten(2), dense.flatten(2), other.values.flatten(2)], 2).flatten(0, 1)
    close(Jacobian([other, block, other], 300, count).gram(), rows.T @ rows, 1e-13)


@pytest.mark.parametrize("positions", [1, 5])
@pytest.mark.parametrize("n_betas", [1, 2])
def test_the_diagonal_of_the_gram_matrix(positions, n_betas, monkeypatch):
    monkeypatch.setattr(memory, "CACHE_NUMEL", 200)
    block, dense = layer_block(7, 6, positions, 3, 4)
    expected = torch.stack([dense[:, beta::n_betas].square().sum((0, 1)) for beta in range(n_betas)])
    close(block.gram_diagonal(n_betas), expected, 1e-13)


@pytest.mark.parametrize(("positions", "inputs"), [(2, 4), (5, 4), (7, 9), (7, 4)])
def test_a_covariance_is_the_same_whichever_side_is_rotated_first(positions, inputs):
    block, dense = layer_block(4, 2, positions, 3, inputs)
    left, right, variances = randn(3, 3, seed=2), randn(inputs, inputs, seed=3), randn(3, inputs, seed=4).square()
    rotated = dense.flatten(2) @ torch.kron(left, right)
    close(block.covariance(variances, left, right, 2)[:, 0], (rotated * variances.flatten()) @ rotated.mT, 1e-13)


@pytest.mark.parametrize("hooked", [False, True])
def test_only_a_plain_perceptron_goes_without_hooks(hooked, monkeypatch):
    x, labels = blobs(30)
    net = lb.mlp(2, (4, 3), 3, seed=0)
    if hooked:
        net[0].register_forward_hook(lambda module, args, output: 2 * output)
    monkeypatch.delattr(provider, "written_out_blocks" if hooked else "record_blocks")
    post = lb.fit(lb.Model(net, lb.Categorical()), (x, labels), AS_GIVEN)
    assert not post.quadratic.curvature.jacobians.other_parameters
    curvature = reference.gauss_newton(net, x, reference.cross_entropy(labels))
    covariance = torch.linalg.inv(curvature + torch.eye(len(curvature)))
    close(post.covariance(), covariance)
    close(post.predictive(x).output_variance, reference.output_variance(net, x, covariance))


def test_a_perceptron_with_no_bias_keeps_no_view_of_the_inputs():
    x = randn(3, 8)
    post = lb.fit(lb.Model(nn.Linear(8, 1, bias=False).double()), (x, randn(3, 1)), AS_GIVEN)
    before = post.covariance()
    x.zero_()
    close(post.covariance(), before)
